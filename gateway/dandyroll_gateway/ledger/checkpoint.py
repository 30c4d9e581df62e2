"""A tenant's checkpoint: one signed statement from which all its totals, older seals and archive files hang by digest.

Upkeep changes the ledger only by adding the next checkpoint, which one replica alone can do. What that makes obsolete
is deleted later. So a kill at any point leaves nothing but spare copies.
"""

import secrets
import zlib
from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec
from msgspec import Struct, field

from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.seals import Head, Stamp, sha256
from dandyroll_gateway.ledger.store import execute_reads, read_hash

_SALT = 8

Counts = dict[str, int]
"""Of records, by status."""


class Tampering(Struct, frozen=True):
    kind: Literal[
        "removed", "added", "changed", "seals_removed", "seal_forged", "index_damaged", "file_changed", "loss_hidden"
    ]
    first: float
    last: float
    """The Unix times between which it lies."""
    count: int = 0
    detail: str = ""
    gone: Counts = field(default_factory=dict)


class File(Struct, frozen=True):
    name: str
    sha256: str
    records: int
    seals: str
    """The digest of the blob beside it."""


class Hour(Struct, omit_defaults=True):
    """What the seals up to the checkpoint's heads cover of one hour. Its strings are the digests of blobs."""

    statuses: Counts = field(default_factory=dict)
    last: float = 0
    """When its last record arrived."""
    minutes: int = 0
    """A bit for each that has records."""
    totals: str | None = None
    seals: str | None = None
    in_redis: int = 0
    """Records. Like `seals`, this is of the part that is not in `files`."""
    files: list[File] = field(default_factory=list)


def minutes_in(hour: int, bits: int) -> list[int]:
    return [60 * hour + minute for minute in range(60) if bits >> minute & 1]


class Day(Struct):
    hours: dict[int, Hour] = field(default_factory=dict)
    totals: str | None = None


class Expired(Struct):
    statuses: Counts
    first: float
    last: float


class Checkpoint(Struct):
    """Days and hours are counted from 1970, in UTC."""

    tenant: str
    number: int = 0
    time: float = 0
    retention: float = 0
    sealed_since: float = 0
    """A record from before this time may lack a seal."""
    heads: dict[str, Head] = field(default_factory=dict)
    """By writer: the last seal that is counted in `days`. Later ones are the tail."""
    days: dict[int, str] = field(default_factory=dict)
    expired: dict[int, Expired] = field(default_factory=dict)
    """By day."""
    expired_before: float = 0
    policies: list[tuple[float, str]] = field(default_factory=list)
    """Since when each was in force, and its blob."""
    tampering: list[Tampering] = field(default_factory=list)
    spare_hours: dict[int, float] = field(default_factory=dict)
    """Redis may still have copies of their counted records, and of all others up to the time given."""
    spare_blobs: list[str] = field(default_factory=list)
    version: int = 1

    def covers(self, stamp: Stamp) -> bool:
        return stamp.writer in self.heads and stamp.number <= self.heads[stamp.writer].number


def _checkpoints_key(tenant: str) -> str:
    return f"dandyroll:checkpoints:{tenant}"


def _blob_key(tenant: str, digest: str) -> str:
    return f"dandyroll:blob:{tenant}:{digest}"


def stored_checkpoints(client: Client, tenant: str) -> dict[bytes, bytes]:
    """By name, and unverified."""
    return read_hash(client, _checkpoints_key(tenant))


def checkpoint_names(client: Client, tenant: str) -> set[bytes]:
    """They change when a checkpoint is added."""
    return set(*execute_reads(client.pipeline(transaction=False).hkeys(_checkpoints_key(tenant)), instead=()))


def add_checkpoint(client: Client, tenant: str, number: int, token: bytes) -> bool:
    """Whether nobody was quicker. Then it drops the earlier ones."""
    key = _checkpoints_key(tenant)
    client.hsetnx(key, number, token)
    stored = client.hgetall(key)
    if stored.get(b"%d" % number) != token or any(name.isdigit() and int(name) > number for name in stored):
        return False
    if earlier := stored.keys() - {b"%d" % number}:
        client.hdel(key, *earlier)
    return True


def pack(content: bytes) -> tuple[str, bytes]:
    """A blob and, first, its digest. No two are alike, so deleting one never takes another with it."""
    blob = secrets.token_bytes(_SALT) + zlib.compress(content)
    return sha256(blob), blob


def unpack(digest: str, blob: bytes | None) -> bytes | None:
    """None if it is not the blob with that digest."""
    return zlib.decompress(blob[_SALT:]) if blob and sha256(blob) == digest else None


def write_blobs(client: Client, tenant: str, blobs: Mapping[str, bytes]) -> None:
    pipeline = client.pipeline(transaction=False)
    for digest, blob in blobs.items():
        pipeline.set(_blob_key(tenant, digest), blob)
    pipeline.execute()


def read_blobs(client: Client, tenant: str, digests: Iterable[str]) -> list[bytes | None]:
    """Unverified."""
    pipeline = client.pipeline(transaction=False)
    for digest in digests:
        pipeline.get(_blob_key(tenant, digest))
    return execute_reads(pipeline, instead=None)


def delete_blobs(client: Client, tenant: str, digests: Iterable[str]) -> None:
    pipeline = client.pipeline(transaction=False)
    for digest in digests:
        pipeline.unlink(_blob_key(tenant, digest))
    pipeline.execute()


encode_day = msgspec.json.encode
decode_day = msgspec.json.Decoder(Day).decode
