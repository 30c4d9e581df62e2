"""What versions 0.1 and 0.2 stored, read as if it had today's form. Maintenance rewrites it once.

dandyroll:minutes:TENANT            0.1, 0.2: minutes, scored by their expiry, or by _ARRIVED plus their last arrival
dandyroll:lost:TENANT:MINUTE        0.1: counts of lost records
dandyroll:seals:TENANT              0.2: the newest seals
dandyroll:checkpoints:TENANT        0.2: a signed index, which names blobs by their digests
dandyroll:blob:TENANT:DIGEST        0.2: the older seals of an hour, a day's index, totals, or a policy
STATE/witness/TENANT.json           0.2: the newest checkpoint and seals

Earlier records need only padding (`record.padded`), and earlier archive files differ only in their names.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.record import is_field, padded
from dandyroll_gateway.ledger.seals import Head, Seal, newest_heads, sha256
from dandyroll_gateway.ledger.signing import PublicKeys
from dandyroll_gateway.ledger.storage import fingerprints, store
from dandyroll_gateway.ledger.storage.archive import unpack
from dandyroll_gateway.ledger.storage.checkpoint import Checkpoint, Expired, Expiry, count_seals
from dandyroll_gateway.ledger.storage.connection import Client
from dandyroll_gateway.ledger.storage.store import Entry

_KINDS = "minutes", "seals", "checkpoints"
_ARRIVED = 10**10

_STOP, _STOP_SECONDS = b"upgraded", 30 * 86_400
"""A checkpoint that 0.2 cannot read. A replica that still runs 0.2 then goes on delivering, but deletes nothing."""


class _Checkpoint(Struct):
    TYP: ClassVar[str] = "dandyroll-checkpoint"

    tenant: str
    number: int
    time: float
    retention: float
    sealed_since: float
    heads: dict[str, Head]
    days: dict[int, str]
    expired: dict[int, Expired]
    expired_before: float
    policies: list[tuple[float, str]]


class _Witness(Struct):
    checkpoint: str
    seals: dict[str, str]


class Legacy:
    """One tenant's data in the earlier forms. It is empty until it is read."""

    def __init__(self, client: Client, tenant: str, state_folder: Path | None) -> None:
        self._client, self._tenant = client, tenant
        self._keys = minutes, seals, checkpoints = [f"dandyroll:{kind}:{tenant}" for kind in _KINDS]
        self._witness = state_folder and state_folder / "witness" / f"{tenant}.json"
        commands = ("EXISTS", minutes), ("EXISTS", seals), ("HKEYS", checkpoints)
        *others, names = store.execute_reads(client, commands, [])
        self.exists = bool(any(others) or set(names) - {_STOP} or (self._witness and self._witness.exists()))
        self.checkpoints: list[Checkpoint] = []
        self.witnessed = False
        self.seals: dict[int, set[bytes]] = defaultdict(set)
        """The tokens of each hour, not yet verified."""
        self.vouched: set[str] = set()
        """The digests of the seals, and of the archive's files of seals, for which a signed checkpoint vouches."""
        self.arrivals: dict[int, float] = {}
        self.losses: dict[bytes, int] = {}

    def read(self, keys: PublicKeys, blob_keys: list[bytes]) -> None:
        client, (minutes_key, seals_key, checkpoints_key) = self._client, self._keys
        self._newest, self._blob_keys = store.read_hash(client, seals_key), blob_keys
        blobs = {sha256(one): one for one in store.execute_reads(client, (("GET", key) for key in blob_keys)) if one}
        checkpoints = list(store.read_hash(client, checkpoints_key).values())
        if self._witness:
            with suppress(OSError, msgspec.DecodeError):
                witness = msgspec.json.decode(self._witness.read_bytes(), type=_Witness)
                checkpoints.append(witness.checkpoint.encode())
                seals = {one: signing.parse_trusted(one, Seal, keys) for one in map(str.encode, witness.seals.values())}
                heads = newest_heads((seal.writer, Head.of(token, seal)) for token, seal in seals.items() if seal)
                self.checkpoints.append(Checkpoint(self._tenant, verified=bool(keys), heads=heads))
                self.witnessed = True
        for token in checkpoints:
            self._read_checkpoint(token, keys, blobs)

        tokens = list(self._newest.values())
        for name, blob in blobs.items():  # every blob of tokens, whatever the index says of it
            if (content := unpack(blob)).lstrip().startswith(b"ey"):
                tokens += content.split()
                self.vouched.update(map(sha256, content.split()) if name in self.vouched else ())
        for token in tokens:
            if (seal := signing.parse(token, Seal)) and seal.is_of(self._tenant):  # else the gap in its chain will show
                for hour in seal.hours:
                    self.seals[hour].add(token)

        scored = client.zrange(minutes_key, 0, -1, withscores=True) if client.type(minutes_key) == b"zset" else []
        minutes = {int(minute): score for minute, score in scored if minute.isdigit() and len(minute) < 9}
        for minute, score in minutes.items():
            self.arrivals[minute // 60] = max(self.arrivals.get(minute // 60, 0), 60 * (minute + 1), score - _ARRIVED)
        self._expiring = [minute for minute, score in minutes.items() if score < _ARRIVED]
        self._lost_keys = [f"{store.lost_key(self._tenant)}:{minute}" for minute in self._expiring]
        self.losses = store.read_losses(client, *self._lost_keys)
        if not checkpoints and not self.seals:
            self.checkpoints.append(Checkpoint(self._tenant, expiry=Expiry(before=self._expired_before(minutes))))

    def _read_checkpoint(self, token: bytes, keys: PublicKeys, blobs: dict[str, bytes]) -> None:
        signed = signing.is_signed(token)
        old = signing.parse_trusted(token, _Checkpoint, keys) if signed else signing.parse(token, _Checkpoint)
        if not old or old.tenant != self._tenant:
            return
        days = (msgspec.json.decode(unpack(blobs.get(name)) or "{}") for name in old.days.values())
        hours = {int(number): hour for day in days for number, hour in day.get("hours", {}).items()} if signed else {}
        for hour in hours.values():
            self.vouched.update([hour.get("seals", ""), *(file["seals"] for file in hour.get("files", ()))])
        archived_until = max((3600 * (number + 1) for number, hour in hours.items() if hour.get("files")), default=0)
        checkpoint = Checkpoint(
            old.tenant,
            old.time,
            verified=signed and bool(keys),
            seals=count_seals((number, 1) for number in hours),
            heads=old.heads,
            sealed_since=old.sealed_since if signed else None,
            retention=old.retention,
            policies=[(since, unpack(blobs[name]).decode()) for since, name in old.policies if name in blobs],
            expiry=Expiry(old.expired_before, old.expired_before, old.expired),
            archive=(archived_until, ""),
            inherited=old.heads if old.expired_before else {},
        )
        self.checkpoints.append(checkpoint)

    def _expired_before(self, minutes: Iterable[int]) -> float:
        """Return the time before which version 0.1 let records expire. Only the dates of what was served show it."""
        served = [use for use in store.read_served(self._client) if use.tenant == self._tenant]
        alive = (one for one in sorted(minutes) if self._client.exists(store.records_key(self._tenant, one)))
        kept_from = 60 * next(alive, 0) or max((use.last + 1 for use in served), default=0)
        return kept_from if any(use.first < min(kept_from, time.time() - 1) for use in served) else 0

    def rewrite(self) -> None:
        """Store the evidence in today's form. The checkpoint is published like any other."""
        commands: list[store.Command] = [("PERSIST", store.records_key(self._tenant, one)) for one in self._expiring]
        commands += [store.hset(store.lost_key(self._tenant), self.losses)] if self.losses else []
        for hour, seals in self.seals.items():
            commands.append(store.hset(store.seals_key(self._tenant, hour), {sha256(token): token for token in seals}))
        commands += [("HSETNX", store.hours_key(self._tenant), *arrival) for arrival in self.arrivals.items()]
        store.execute_writes(self._client, commands)

    def delete(self) -> None:
        """Delete what has been rewritten. A replica of version 0.2 may have added more meanwhile, which stays."""
        minutes_key, seals_key, checkpoints_key = self._keys
        gone = *self._blob_keys, *self._lost_keys, minutes_key, checkpoints_key
        commands = [("HDEL", seals_key, name) for name in self._newest] + [("UNLINK", key) for key in gone]
        store.execute_reads(self._client, commands)
        stop = store.hset(checkpoints_key, {_STOP: b""}), ("EXPIRE", checkpoints_key, _STOP_SECONDS)
        store.execute_writes(self._client, stop)
        if self._client.type(seals_key) != b"hash":
            self._client.unlink(seals_key)
        if self._witness:
            self._witness.unlink(missing_ok=True)


def spooled_seals(packed: bytes) -> list[bytes]:
    """Return the seals in a batch of spool 2, where each was an entry with a ninth field set."""
    return [fields[2] for fields in msgspec.msgpack.decode(packed) if fields[8:9] == [True]]


def spooled_entries(packed: Any) -> list[Entry] | None:
    """Read a batch of spool 1, which had no checksums. None if it is so damaged that its delivery would fail."""
    with suppress(msgspec.DecodeError, ValueError, TypeError, IndexError):
        entries = msgspec.msgpack.decode(packed, type=list[Entry])
        for entry in entries:
            int(entry.value) if entry.lost else padded(entry.value)
            msgspec.json.decode(entry.served or "[]")
            if entry.fingerprints:
                fingerprints.decode(entry.fingerprints)
        return entries if all(is_field(entry.field) and 0 < entry.retention < 10**11 for entry in entries) else None
    return None
