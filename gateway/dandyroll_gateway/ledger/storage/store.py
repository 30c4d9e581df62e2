"""Records and seals in Redis. Every write can be repeated without harm, which is what makes delivery exact.

Evidence                                Each hash belongs to one tenant. Minutes and hours are counted from 1970.
dandyroll:r:TENANT:MINUTE               the records of the requests that began in that minute
dandyroll:s:TENANT:HOUR                 the seals of that hour's records, by stamp
dandyroll:lost:TENANT                   counts of records that were lost; the tenant is empty where it is unknown
dandyroll:served:first, :last           every configuration that was ever served, scored by its first and last use

Indexes and caches                      `scan_keys` finds the evidence without them, and maintenance rebuilds them.
dandyroll:tenants                       a set of names
dandyroll:hours:TENANT                  for each hour that has evidence in Redis, the time of the last write
dandyroll:summaries:TENANT              for each day, a signed summary of what maintenance found in its hours
dandyroll:totals:TENANT:DAY             the totals that the summary names, by digest

Records have no time to live, since a wrong clock would end it. Maintenance deletes them.
"""

import re
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, TypeVar

import msgspec
from redis.exceptions import OutOfMemoryError, ResponseError

from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.records.record import FIELD, Stored, field_at, is_field, minute_of, time_of
from dandyroll_gateway.ledger.seals import Seal
from dandyroll_gateway.ledger.storage import fingerprints
from dandyroll_gateway.ledger.storage.connection import Client
from dandyroll_policies.config import TENANT_NAME_PATTERN

TENANTS = "dandyroll:tenants"
FIRST_SERVED, LAST_SERVED = "dandyroll:served:first", "dandyroll:served:last"
FIRST_USED, LAST_USED = "dandyroll:keys:first", "dandyroll:keys:last"
UNKNOWN_TENANT = ""

PAGE = 24_000
"""Records that are held in memory at a time, give or take a ROUND."""

ROUND = 8192
"""Records asked for in one round trip. Redis serves nobody else for the few milliseconds that it takes."""

_MAX_MINUTES_AT_ONCE = 512
_CLOCK = "dandyroll:clock"
_KEY = re.compile(rb"dandyroll:(r|s|p|blob):(%b):(\d{1,8}|[0-9a-f]{64})" % TENANT_NAME_PATTERN.encode())

Command = tuple[Any, ...]
Item = TypeVar("Item")


def records_key(tenant: str, minute: int) -> str:
    return f"dandyroll:r:{tenant}:{minute}"


def seals_key(tenant: str, hour: int) -> str:
    return f"dandyroll:s:{tenant}:{hour}"


def lost_key(tenant: str) -> str:
    return f"dandyroll:lost:{tenant}"


def hours_key(tenant: str) -> str:
    return f"dandyroll:hours:{tenant}"


def summaries_key(tenant: str) -> str:
    return f"dandyroll:summaries:{tenant}"


def totals_key(tenant: str, day: int) -> str:
    return f"dandyroll:totals:{tenant}:{day}"


def is_tenant(name: str) -> bool:
    return bool(re.fullmatch(TENANT_NAME_PATTERN, name))


class Entry(msgspec.Struct, array_like=True, frozen=True):
    """A record on its way to Redis. Spools on disk hold these, so add fields at the end, with defaults."""

    tenant: str
    field: bytes
    value: bytes
    retention: float
    """Kept for the spool's format. Expiry follows the tenant's present retention."""
    served: str | None = None
    """From `served_member`, where a mark was applied."""
    fingerprints: bytes = b""
    lost: bool = False
    """If set, `value` is not a record but a decimal count of lost ones."""
    key_fingerprint: str | None = None
    """From `key_history.key_fingerprint`, where a mark was applied."""

    @property
    def key(self) -> str:
        return lost_key(self.tenant) if self.lost else records_key(self.tenant, minute_of(self.field))


def loss(tenant: str, count: int) -> Entry:
    """Return an entry which says that so many of the tenant's records were lost."""
    return Entry(tenant, field_at(time.time()), b"%d" % count, 0, lost=True)


def count_records(entries: Iterable[Entry]) -> Counter[str]:
    """Return how many records these entries hold, or report as lost, for each tenant."""
    counts = Counter[str]()
    for entry in entries:
        counts[entry.tenant] += int(entry.value) if entry.lost else 1
    return counts


class Served(NamedTuple):
    """A configuration that marked text, and the Unix times of its first and last use."""

    tenant: str
    model: str
    tokenizer: str
    watermark: Watermark
    first: float
    last: float


def served_member(tenant: str, model: str, tokenizer: str, mark: Watermark) -> str:
    return msgspec.json.encode([tenant, model, tokenizer, msgspec.Raw(mark.to_json())]).decode()


def read_served(client: Client) -> list[Served]:
    """Return every configuration that was served, oldest first."""
    served = []
    for member, first, last in read_uses(client, FIRST_SERVED, LAST_SERVED):
        tenant, model, tokenizer, mark = msgspec.json.decode(member)
        served.append(Served(tenant, model, tokenizer, Watermark(**mark), first, last))
    return served


def read_uses(client: Client, first_key: str, last_key: str) -> list[tuple[str, float, float]]:
    """Return the members of a pair of sorted sets, oldest first, each with the times of its first and last use."""
    last, first = (dict(client.zrange(key, 0, -1, withscores=True)) for key in (last_key, first_key))
    return [(member.decode(), when, last.get(member, when)) for member, when in first.items()]


def redis_time(client: Client) -> float:
    """Return Redis's clock, read off an expiry, since a restricted user may not call TIME. A full Redis fails."""
    pipeline = client.pipeline(transaction=False)
    pipeline.execute_command("SET", _CLOCK, b"", "PX", 60_000)
    pipeline.execute_command("PEXPIRETIME", _CLOCK)
    return float(pipeline.execute()[1] / 1000 - 60)


def execute_writes(client: Client, commands: Sequence[Command]) -> None:
    """Run commands whose first argument is a key. A key of the wrong type holds nothing of ours, and is replaced."""
    for command, reply in zip(commands, _pipelined(client, commands), strict=True):
        if isinstance(reply, Exception):
            try:
                client.execute_command(*command)  # an earlier command may have replaced it already
            except ResponseError:
                client.delete(command[1])
                client.execute_command(*command)


def execute_reads(client: Client, commands: Iterable[Command], instead: Any = None) -> list[Any]:
    """Run commands that read or delete. A key of the wrong type counts as removed, and gives `instead`."""
    return [instead if isinstance(reply, Exception) else reply for reply in _pipelined(client, commands)]


def _pipelined(client: Client, commands: Iterable[Command]) -> list[Any]:
    if not (commands := list(commands)):
        return []
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    replies: list[Any] = pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
            raise reply
    return replies


def read_hash(client: Client, key: str) -> dict[bytes, bytes]:
    return dict(*execute_reads(client, [("HGETALL", key)], {}))


def hset(key: str, fields: Mapping[Any, Any]) -> Command:
    return "HSET", key, *chain.from_iterable(fields.items())


def write(client: Client, entries: Sequence[Entry], now: float = 0, seals: Mapping[bytes, Seal] = {}) -> None:
    """Store records, then seals, then each hour's time of last write: `now`, or a record's own later time."""
    hashes: dict[str, dict[bytes, bytes]] = defaultdict(dict)
    arrivals: dict[str, dict[int, float]] = defaultdict(dict)
    uses: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    commands: list[Command] = []
    for entry in entries:
        hashes[entry.key][entry.field], start = entry.value, time_of(entry.field)
        if not entry.lost:
            hours, hour = arrivals[entry.tenant], int(start // 3600)
            hours[hour] = max(hours.get(hour, now), start)
        if entry.served:
            uses[FIRST_SERVED, LAST_SERVED, entry.served].append(start)
        if entry.key_fingerprint:
            uses[FIRST_USED, LAST_USED, entry.key_fingerprint].append(start)
        if entry.fingerprints:
            commands += fingerprints.write_commands(entry.tenant, entry.field, entry.fingerprints)
    for token, seal in seals.items():
        for hour in seal.hours:
            hashes[seals_key(seal.tenant, hour)][seal.stamp.packed()] = token
            arrivals[seal.tenant].setdefault(hour, max(now, seal.time))

    for (first, last, member), times in uses.items():
        commands += ("ZADD", first, "LT", min(times), member), ("ZADD", last, "GT", max(times), member)
    commands += (hset(key, fields) for key, fields in hashes.items())
    # The index comes last, so that its time changes after the evidence has.
    commands += (hset(hours_key(tenant), hours) for tenant, hours in arrivals.items())
    if tenants := {*arrivals, *(entry.tenant for entry in entries)} - {UNKNOWN_TENANT}:
        commands.append(("SADD", TENANTS, *tenants))
    execute_writes(client, commands)


def try_write(client: Client) -> None:
    """Write, read and remove a scratch record with the commands that delivery uses. Raises what Redis raises."""
    key = f"dandyroll:check:{secrets.token_hex(8)}"
    redis_time(client)
    try:
        execute_writes(client, [hset(key, {0: 0}), ("SADD", f"{key}:s", 0), ("ZADD", f"{key}:z", "GT", 0, 0)])
        client.hget(key, 0)
    finally:
        execute_reads(client, [("UNLINK", key + ending) for ending in ("", ":s", ":z")])


def read_tenants(client: Client) -> set[str]:
    [names] = execute_reads(client, [("SMEMBERS", TENANTS)], ())
    return set(filter(is_tenant, (name.decode(errors="replace") for name in names)))


def read_arrivals(client: Client, tenant: str) -> dict[int, float]:
    """Return the time of the last write to each hour, from the index. A time that is not a number reads as 0."""
    listed = read_hash(client, hours_key(tenant)).items()
    return {
        int(hour): float(when) if re.fullmatch(rb"\d{1,11}(\.\d+)?", when) else 0
        for hour, when in listed
        if hour.isdigit() and len(hour) < 7
    }


def unlist_hours(client: Client, tenant: str, hours: Iterable[int]) -> None:
    """Drop these hours from the index, and put back any of which Redis still has something."""
    index = hours_key(tenant)
    for hour in hours:
        keys = seals_key(tenant, hour), *(records_key(tenant, 60 * hour + minute) for minute in range(60))
        commands = ("HGET", index, hour), ("HDEL", index, hour), *(("EXISTS", key) for key in keys)
        arrival, _, *left = execute_reads(client, commands)
        if any(left):
            with suppress(OutOfMemoryError):  # the next scan finds it
                execute_writes(client, [("HSETNX", index, hour, arrival or 3600 * hour)])


def read_losses(client: Client, *keys: str) -> dict[bytes, int]:
    """Return counts of lost records, each under a field that tells its time."""
    counts = (item for found in execute_reads(client, (("HGETALL", key) for key in keys), {}) for item in found.items())
    return {name: int(count) for name, count in counts if is_field(name) and count.isdigit() and len(count) < 19}


def read_seals(client: Client, tenant: str, hours: Collection[int]) -> dict[int, dict[bytes, bytes]]:
    """Return each hour's hash of tokens, unverified."""
    found = execute_reads(client, (("HGETALL", seals_key(tenant, hour)) for hour in hours), {})
    return dict(zip(hours, found, strict=True))


def delete_records(client: Client, tenant: str, fields: Iterable[bytes]) -> None:
    commands = []
    for minute, same in groupby(sorted(fields), minute_of):
        while part := list(islice(same, ROUND)):
            commands.append(("HDEL", records_key(tenant, minute), *part))
    execute_reads(client, commands)


def memory_fill(client: Client) -> float | None:
    """Return the share of `maxmemory` that is in use. None if there is no limit, or this user may not ask."""
    try:
        memory = client.info("memory")
    except ResponseError:
        return None
    nodes = [memory] if "used_memory" in memory else memory.values()
    return max((node["used_memory"] / node["maxmemory"] for node in nodes if node["maxmemory"]), default=None)


@dataclass(slots=True)
class TenantKeys:
    """What a scan found of one tenant."""

    minutes: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    """For each hour that has records, seals or fingerprints, the minutes that have records."""
    blobs: list[bytes] = field(default_factory=list)
    """The keys in which version 0.2 kept seals and totals."""


def scan_keys(client: Client, tenant: str = "*") -> dict[str, TenantKeys]:
    """Return what each tenant has in Redis, found by a walk over all keys and so without any index."""
    found: dict[str, TenantKeys] = defaultdict(TenantKeys)
    for match in filter(None, map(_KEY.fullmatch, client.scan_iter(f"dandyroll:*:{tenant}:*", count=5000))):
        kind, own, name = match[1], found[match[2].decode()], match[3]
        if kind == b"blob":
            own.blobs.append(match[0])
        elif kind == b"r" and len(name) < 9:
            own.minutes[int(name) // 60].add(int(name))
        elif len(name) < 7:
            own.minutes.setdefault(int(name), set())
    return found


def read_records(client: Client, tenant: str, minutes: Sequence[int]) -> Iterator[tuple[Stored, float]]:
    """Yield pages of the records of these minutes, roughly in their order, each with the share that has been read."""
    fields: list[bytes] = []
    values: list[bytes] = []
    rounds = _rounds(client, tenant, minutes)
    for replies, read in _one_ahead(rounds) if len(minutes) > 4 else rounds:
        for found in replies:
            fields += found
            values += found.values()
        if fields and (len(fields) >= PAGE or read == len(minutes)):
            yield (fields, values), read / len(minutes)
            fields, values = [], []


@dataclass(slots=True)
class _Walk:
    """An HSCAN through one minute's hash."""

    key: str
    cursor: int = 0
    seen: set[bytes] = field(default_factory=set)

    def advance(self, cursor: int, found: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Take the answer to one HSCAN, and return its new records. Redis may give a field in two answers."""
        self.cursor = cursor
        has_junk = found and (set(map(len, found)) != {FIELD.itemsize} or not is_field(max(found)))
        if has_junk or (self.seen and not self.seen.isdisjoint(found)):
            found = {name: value for name, value in found.items() if is_field(name) and name not in self.seen}
        self.seen.update(found if cursor else ())
        return found

    @property
    def share(self) -> float:
        """How far the walk has come. Redis counts a cursor up from its highest bit."""
        return int(f"{self.cursor:064b}"[::-1], 2) / 2**64


def _rounds(client: Client, tenant: str, minutes: Sequence[int]) -> Iterator[tuple[list[dict[bytes, bytes]], float]]:
    """Yield each round trip's records, and the minutes read so far. A trip takes many quiet minutes or a busy one."""
    untouched = (_Walk(records_key(tenant, minute)) for minute in minutes)
    begun: list[_Walk] = []
    width, finished = 4, 0
    while walks := list(islice(chain(begun, untouched), width)):
        size = b"%d" % (ROUND // len(walks))  # bytes, since encoding is much of what a quiet minute costs
        commands = (("HSCAN", walk.key.encode(), b"%d" % walk.cursor, b"COUNT", size) for walk in walks)
        answers = execute_reads(client, commands, (0, {}))
        replies = [walk.advance(*answer) for walk, answer in zip(walks, answers, strict=True)]
        unfinished = [walk for walk in walks if walk.cursor]
        begun, finished = unfinished + begun[width:], finished + len(walks) - len(unfinished)
        busy = 2 * len(unfinished) > len(walks)
        width = max(1, width // 2) if busy else min(4 * width, _MAX_MINUTES_AT_ONCE)
        yield replies, finished + sum(walk.share for walk in begun)


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Fetch each item in a thread, so that Redis works on the next round while we work on this one."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
