"""Where things stand in Redis. Every write can be repeated without harm, which is what makes delivery exact.

dandyroll:tenants                   set of the tenants that have records
dandyroll:minutes:TENANT            sorted set of minutes (since 1970); see `Minutes`
dandyroll:r:TENANT:MINUTE           hash of the records of the requests that began in that minute
dandyroll:lost:TENANT               hash of counts of the records that were lost; the tenant is empty where unknown
dandyroll:seals:TENANT              hash of the seals that no checkpoint has counted yet, by stamp
dandyroll:checkpoints:, :blob:      see checkpoint.py
dandyroll:served:first, :last       every configuration ever served, scored by time; never expire

Records have no time to live, since a wrong clock would end it. Upkeep deletes them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.fingerprints import queue_writes
from dandyroll_gateway.ledger.key_history import FIRST_USED, LAST_USED
from dandyroll_gateway.ledger.record import FIELD, minute_of, time_of
from dandyroll_policies.config import TENANT_NAME_PATTERN

TENANTS = "dandyroll:tenants"
FIRST_SERVED, LAST_SERVED = "dandyroll:served:first", "dandyroll:served:last"
UNKNOWN_TENANT = ""

_CLOCK = "dandyroll:clock"
_INHERITED = "dandyroll:inherited"
_ARRIVED = 10**10


def records_key(tenant: str, minute: int) -> str:
    return f"dandyroll:r:{tenant}:{minute}"


def lost_key(tenant: str) -> str:
    return f"dandyroll:lost:{tenant}"


def seals_key(tenant: str) -> str:
    return f"dandyroll:seals:{tenant}"


class Entry(msgspec.Struct, array_like=True, frozen=True):
    """A record on its way to Redis. Spools on disk hold these: add fields at the end, with defaults."""

    tenant: str
    field: bytes
    value: bytes
    retention: float
    served: str | None = None
    """From `served_member`, where a mark was applied."""
    fingerprints: bytes = b""
    lost: bool = False
    """Then `value` is no record but a decimal count of lost ones."""
    key_fingerprint: str | None = None
    """From `key_history.key_fingerprint`, where a mark was applied."""
    seal: bool = False
    """Then `value` is a signed seal, and `field` its stamp."""

    @property
    def is_record(self) -> bool:
        return not (self.lost or self.seal)

    @property
    def key(self) -> str:
        if self.is_record:
            return records_key(self.tenant, minute_of(self.field))
        return (lost_key if self.lost else seals_key)(self.tenant)


class Served(NamedTuple):
    tenant: str
    model: str
    tokenizer: str
    watermark: Watermark
    first: float
    last: float
    """Unix times."""


def served_member(tenant: str, model: str, tokenizer: str, mark: Watermark) -> str:
    return msgspec.json.encode([tenant, model, tokenizer, msgspec.Raw(mark.to_json())]).decode()


def redis_time(client: Client) -> float:
    """Read off an expiry, since a restricted user may not call TIME. It fails where a record could not be written."""
    pipeline = client.pipeline(transaction=False)
    pipeline.execute_command("SET", _CLOCK, b"", "PX", 60_000)
    pipeline.execute_command("PEXPIRETIME", _CLOCK)
    return float(pipeline.execute()[1] / 1000 - 60)


def write(client: Client, entries: Sequence[Entry], now: float = 0) -> None:
    """Retention runs from `now`, by Redis's clock, for a record whose own time is earlier."""
    by_key: dict[str, list[Entry]] = defaultdict(list)
    served: dict[str, list[float]] = defaultdict(list)
    keys: dict[str, list[float]] = defaultdict(list)
    for entry in entries:
        by_key[entry.key].append(entry)
        if entry.served:
            served[entry.served].append(time_of(entry.field))
        if entry.key_fingerprint:
            keys[entry.key_fingerprint].append(time_of(entry.field))

    pipeline = client.pipeline(transaction=False)
    for times, first, last in ((served, FIRST_SERVED, LAST_SERVED), (keys, FIRST_USED, LAST_USED)):
        if times:
            pipeline.zadd(first, {member: min(seen) for member, seen in times.items()}, lt=True)
            pipeline.zadd(last, {member: max(seen) for member, seen in times.items()}, gt=True)
    for entry in entries:
        if entry.fingerprints:
            expires = max(now, time_of(entry.field)) + entry.retention
            queue_writes(pipeline, entry.tenant, entry.field, entry.fingerprints, expires)
    if tenants := {group[0].tenant for group in by_key.values()} - {UNKNOWN_TENANT}:
        pipeline.sadd(TENANTS, *tenants)
    for key, group in by_key.items():
        if group[0].is_record:
            newest = max(entry.field for entry in group)
            Minutes(pipeline, group[0].tenant).note_arrival(minute_of(newest), max(now, time_of(newest)))
        pipeline.hset(key, mapping={entry.field: entry.value for entry in group})
    pipeline.execute()


def holds(client: Client, batches: Iterable[Sequence[Entry]]) -> list[bool]:
    """Whether each written batch is still there; a failover or a crash can undo the latest writes."""
    witnesses = [{entry.key: entry.field for entry in batch} for batch in batches]
    pipeline = client.pipeline(transaction=False)
    for fields in witnesses:
        for key, field in fields.items():
            pipeline.hexists(key, field)  # one command wrote all of the key's fields
    found = iter(pipeline.execute())
    return [sum(next(found) for _ in fields) == len(fields) for fields in witnesses]


class Minutes:
    """The minutes in which a tenant has records that no checkpoint has counted.

    A minute's score is _ARRIVED plus the time at which its last record arrived. A lower one comes from version 0.1,
    which gave each minute a time to live and a hash of losses.
    """

    def __init__(self, client: Client, tenant: str) -> None:
        self._client, self._tenant, self._key = client, tenant, f"dandyroll:minutes:{tenant}"

    def _scored(self, low: str, high: str) -> dict[int, float]:
        listed = self._client.zrangebyscore(self._key, low, high, withscores=True)
        return {int(minute): score for minute, score in listed if minute.isdigit() and len(minute) < 9}

    def __contains__(self, minute: int) -> bool:
        return self._client.zscore(self._key, str(minute)) is not None

    def arrivals(self) -> dict[int, float]:
        return {minute: max(60 * minute, score - _ARRIVED) for minute, score in self._scored("-inf", "+inf").items()}

    def note_arrival(self, minute: int, time: float) -> None:
        self._client.zadd(self._key, {str(minute): _ARRIVED + time}, gt=True)

    def drop(self, records: Mapping[int, int], now: float) -> None:
        """Each of these minutes has so many `records`, all counted. One that has just got more stays."""
        pipeline = self._client.pipeline(transaction=False)
        for minute in records:
            pipeline.zrem(self._key, str(minute))
            pipeline.hlen(records_key(self._tenant, minute))
        for (minute, counted), found in zip(records.items(), pipeline.execute()[1::2], strict=True):
            if found != counted:
                self.note_arrival(minute, now)

    def inherited(self) -> dict[int, float]:
        """Those of version 0.1, each with the time at which it would expire."""
        return self._scored("-inf", f"({_ARRIVED}")

    def inherited_losses(self, minutes: Iterable[int]) -> dict[bytes, bytes]:
        pipeline = self._client.pipeline(transaction=False)
        for minute in minutes:
            pipeline.hgetall(f"{lost_key(self._tenant)}:{minute}")
        return {field: count for counts in pipeline.execute() for field, count in counts.items()}

    def adopt(self, minutes: Sequence[int]) -> None:
        """Take inherited minutes under upkeep, so that a changed retention reaches them."""
        pipeline = self._client.pipeline(transaction=False)
        pipeline.set(_INHERITED, b"", ex=3600)
        if losses := self.inherited_losses(minutes):
            pipeline.hset(lost_key(self._tenant), mapping=losses)
        for minute in minutes:
            pipeline.persist(records_key(self._tenant, minute))
            pipeline.zadd(self._key, {str(minute): _ARRIVED + 60 * (minute + 1)}, gt=True)
        pipeline.execute()


def was_inherited(client: Client) -> bool:
    """Whether version 0.1 has lately written here."""
    return bool(client.exists(_INHERITED)) or any(Minutes(client, name).inherited() for name in read_tenants(client))


def execute_reads(pipeline: Client, instead: object) -> list[Any]:
    """A key that someone has given another type counts as removed, which the seals then show."""
    replies = pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
            raise reply
    return [instead if isinstance(reply, Exception) else reply for reply in replies]


def read_hash(client: Client, key: str) -> dict[bytes, bytes]:
    return dict(*execute_reads(client.pipeline(transaction=False).hgetall(key), instead={}))


def read_tenants(client: Client) -> set[str]:
    names = (name.decode(errors="replace") for name in client.smembers(TENANTS))
    return {name for name in names if re.fullmatch(TENANT_NAME_PATTERN, name)}


def read_losses(client: Client, tenant: str) -> list[tuple[float, int]]:
    """When, and how many records. Their labels went with them."""
    minutes = Minutes(client, tenant)
    counts = read_hash(client, lost_key(tenant)) | minutes.inherited_losses(minutes.inherited())
    return [(time_of(field), int(count)) for field, count in counts.items() if is_field(field) and count.isdigit()]


def is_field(name: bytes) -> bool:
    return len(name) == FIELD.itemsize and minute_of(name) < 10**8


def read_served(client: Client) -> list[Served]:
    """Oldest first."""
    last = dict(client.zrange(LAST_SERVED, 0, -1, withscores=True))
    served = []
    for member, first in client.zrange(FIRST_SERVED, 0, -1, withscores=True):
        tenant, model, tokenizer, mark = msgspec.json.decode(member)
        served.append(Served(tenant, model, tokenizer, Watermark(**mark), first, last.get(member, first)))
    return served
