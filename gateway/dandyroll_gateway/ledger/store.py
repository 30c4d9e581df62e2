"""Where things stand in Redis. Every write can be repeated without harm, which is what makes delivery exact.

dandyroll:tenants                   set of the tenants that have records
dandyroll:minutes:TENANT            their minutes (since 1970), each scored by when it expires
dandyroll:r:TENANT:MINUTE           hash of the records of the requests that began in that minute
dandyroll:lost:TENANT:MINUTE        hash of counts of the records that a full spool dropped
dandyroll:served:first, :last       every configuration ever served, scored by time; never expire
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.fingerprints import queue_writes
from dandyroll_gateway.ledger.key_history import FIRST_USED, LAST_USED
from dandyroll_gateway.ledger.record import field_of, minute_of, time_of
from dandyroll_gateway.ledger.record_json import as_json

TENANTS = "dandyroll:tenants"
FIRST_SERVED, LAST_SERVED = "dandyroll:served:first", "dandyroll:served:last"


def minutes_key(tenant: str) -> str:
    return f"dandyroll:minutes:{tenant}"


def records_key(tenant: str, minute: int) -> str:
    return f"dandyroll:r:{tenant}:{minute}"


def lost_key(tenant: str, minute: int) -> str:
    return f"dandyroll:lost:{tenant}:{minute}"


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
    """Then `value` is no record but a decimal count of dropped ones."""
    key_fingerprint: str | None = None
    """From `key_history.key_fingerprint`, where a mark was applied."""

    @property
    def key(self) -> str:
        return (lost_key if self.lost else records_key)(self.tenant, minute_of(self.field))

    @property
    def expires(self) -> float:
        return time_of(self.field) + self.retention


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


def write(client: Client, entries: Sequence[Entry]) -> None:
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
            queue_writes(pipeline, entry.tenant, entry.field, entry.fingerprints, entry.expires)
    for key, group in by_key.items():
        tenant, expires = group[0].tenant, math.ceil(max(entry.expires for entry in group))
        pipeline.sadd(TENANTS, tenant)
        pipeline.zadd(minutes_key(tenant), {str(minute_of(group[0].field)): expires}, gt=True)
        pipeline.zremrangebyscore(minutes_key(tenant), 0, time.time())
        pipeline.hset(key, mapping={entry.field: entry.value for entry in group})
        pipeline.expireat(key, expires, nx=True)
        pipeline.expireat(key, expires, gt=True)
    pipeline.execute()


def holds(client: Client, batches: Sequence[Sequence[Entry]]) -> list[bool]:
    """Whether each written batch is still there; a failover or a crash can undo the latest writes."""
    now = time.time()
    witnesses = [{entry.key: entry.field for entry in batch if entry.expires > now} for batch in batches]
    pipeline = client.pipeline(transaction=False)
    for fields in witnesses:
        for key, field in fields.items():
            pipeline.hexists(key, field)  # one command wrote all of the key's fields
    found = iter(pipeline.execute())
    return [sum(next(found) for _ in fields) == len(fields) for fields in witnesses]


def read_receipt(client: Client, tenant: str, request_id: str, *, scores: bool) -> list[dict[str, Any]]:
    """The records of one request, or none."""
    first = field_of(request_id, 0)
    key = records_key(tenant, minute_of(first))
    if (value := client.hget(key, first)) is None:
        return []
    choices = as_json(tenant, first, value, scores=False)["choices"]
    fields = [field_of(request_id, choice) for choice in range(choices)]
    values = zip(fields, client.hmget(key, fields), strict=True)
    return [as_json(tenant, field, value, scores=scores) for field, value in values if value]


def read_served(client: Client) -> list[Served]:
    """Oldest first."""
    last = dict(client.zrange(LAST_SERVED, 0, -1, withscores=True))
    served = []
    for member, first in client.zrange(FIRST_SERVED, 0, -1, withscores=True):
        tenant, model, tokenizer, mark = msgspec.json.decode(member)
        served.append(Served(tenant, model, tokenizer, Watermark(**mark), first, last.get(member, first)))
    return served
