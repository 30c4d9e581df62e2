"""Takes one spool's batches to Redis, seals them, and forgets them once Redis has kept them for a while."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_gateway.ledger import signing, store
from dandyroll_gateway.ledger.checkpoint import Checkpoint, stored_checkpoints
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.record import minute_of, time_of
from dandyroll_gateway.ledger.seals import Part, PartInMaking, Seal, Stamp, stamped
from dandyroll_gateway.ledger.spool import SENT_AT_ONCE, Batch, Spool
from dandyroll_gateway.ledger.store import Entry
from dandyroll_policies.settings import Settings

MOST_IN_A_SEAL = 20_000
"""Records, give or take a delivery. Sealing them holds up the streams for a few milliseconds."""

_CHORES_EVERY = 0.5
_CONFIRMED_AT_ONCE = 100

log = logging.getLogger(__name__)


class Courier:
    def __init__(self, spool: Spool, keys_folder: Path, settings: Settings) -> None:
        self._spool, self._keys_folder, self._settings = spool, keys_folder, settings
        self._key: Ed25519PrivateKey | None = None
        self._key_problem = ""
        self._last_sent: list[Entry] | None = None
        """None until this process has seen that Redis has what the spool takes for sent."""
        self._next_chores = 0.0

    def step(self, client: Client, now: float, *, stopping: bool = False) -> bool:
        """Whether there may be more to do. `now` is Redis's time."""
        chores = stopping or time.monotonic() >= self._next_chores
        with self._spool.delivering():
            if chores:
                self._read_key()
            self._notice_loss(client, now)
            busy = self._send(client, now)
            if chores:
                crowded = self._spool.size > self._settings.spool.size / 2
                due = crowded or self._spool.seconds_unsealed >= self._settings.seals.every
                if due or (stopping and not busy) or self._spool.unsealed >= MOST_IN_A_SEAL:
                    busy |= self._seal(client, now, closing=stopping and not busy)
                more = self._confirm(client, now, self._settings.spool.confirm_after / (10 if crowded else 1))
                busy, self._next_chores = busy or more, 0 if more else time.monotonic() + _CHORES_EVERY
        return busy

    def _read_key(self) -> None:
        """The last good one serves on, whatever becomes of the file."""
        try:
            self._key, self._key_problem = signing.signing_key(self._keys_folder) or self._key, ""
        except signing.SigningError as error:
            if self._key_problem != str(error):
                log.error("the signing key cannot be read", extra={"fields": {"cause": str(error)}})
            self._key_problem = str(error)

    def _notice_loss(self, client: Client, now: float) -> None:
        """A crash or a failover undoes Redis's latest writes. They go again before any later one, to leave no gap."""
        if self._last_sent is None or (self._last_sent and not all(store.holds(client, [self._last_sent]))):
            for batches in self._spool.sent_batches():
                self._take_back_lost(client, now, batches)
            self._last_sent = []

    def _send(self, client: Client, now: float) -> bool:
        """Whether more may be waiting."""
        if not (batches := self._spool.unsent_batches()):
            return False
        fresh = [batch for batch in batches if self._key and batch.is_fresh and any(_sealable(batch))]
        if fresh:
            writer, heads = self._spool.heads({entry.tenant for batch in fresh for entry in _sealable(batch)})
            if closed := {tenant: () for tenant, head in heads.items() if not head.open}:
                seals = self._next_seals(closed, set(closed))
                batches.insert(0, self._spool.add_seals(seals, cover_batches=False))
                writer, heads = self._spool.heads(heads)
            stamps = {tenant: Stamp(writer, head.number + 1).packed() for tenant, head in heads.items()}
            for batch in fresh:
                batch.stamps = {entry.tenant: stamps[entry.tenant] for entry in _sealable(batch)}
        entries = [entry for batch in batches for entry in _as_delivered(batch)]
        store.write(client, entries, now)
        self._spool.mark_sent(batches, fresh)
        self._last_sent = entries[-1:]
        return len(batches) >= SENT_AT_ONCE

    def _seal(self, client: Client, now: float, *, closing: bool) -> bool:
        """From the spool's own copies, and only while Redis has them all. Whether there is something to send."""
        if not (tenants := self._spool.open_chains()) and not self._spool.unsealed:
            return False
        if not self._key:
            self._spool.abandon_chains()
            return True
        minutes: dict[str, dict[int, PartInMaking]] = {tenant: defaultdict(PartInMaking) for tenant in tenants}
        for batches in self._spool.unsealed_batches():
            if self._take_back_lost(client, now, batches):
                return True
            for batch in batches:
                for entry in _sealable(batch):
                    if entry.tenant not in minutes:  # stamped just as another worker replaced the spool
                        self._spool.abandon_chains()
                        return True
                    part = minutes[entry.tenant][minute_of(entry.field)]
                    if entry.lost:
                        part.lost += int(entry.value)
                    elif batch.stamps:
                        part.add(entry.field, stamped(entry.value, batch.stamps[entry.tenant]))
        parts = {
            tenant: tuple(part.finished(minute) for minute, part in sorted(found.items()))
            for tenant, found in minutes.items()
        }
        busy = set() if closing else {tenant for tenant in parts if parts[tenant]}
        self._spool.add_seals(self._next_seals(parts, busy), cover_batches=True)
        return True

    def _next_seals(self, parts: Mapping[str, tuple[Part, ...]], left_open: set[str]) -> dict[bytes, Seal]:
        writer, heads = self._spool.heads(parts)
        now = int(time.time())
        seals = (
            Seal(
                tenant, writer, head.number + 1, head.sha256, now, head.began or now, tenant in left_open, parts[tenant]
            )
            for tenant, head in heads.items()
        )
        return {signing.sign(seal, self._key): seal for seal in seals}

    def _confirm(self, client: Client, now: float, age: float) -> bool:
        batches = self._spool.settled_batches(age, _CONFIRMED_AT_ONCE)
        lost = {batch.id for batch in self._take_back_lost(client, now, batches)}
        self._spool.remove(batch for batch in batches if batch.id not in lost)
        return bool(lost) or len(batches) == _CONFIRMED_AT_ONCE

    def _take_back_lost(self, client: Client, now: float, batches: list[Batch]) -> list[Batch]:
        """Those that Redis lacks are to be sent again, less what upkeep has since archived or let expire."""
        held = store.holds(client, (batch.entries for batch in batches))
        doubtful = [batch for batch, found in zip(batches, held, strict=True) if not found]

        @cache
        def checkpoints(tenant: str) -> list[Checkpoint]:
            found = []
            for token in stored_checkpoints(client, tenant).values():
                with suppress(signing.SigningError):
                    found.append(signing.read_verified(token, Checkpoint, signing.trusted_keys(self._keys_folder)))
            return [checkpoint for checkpoint in found if checkpoint.tenant == tenant]

        def is_wanted(entry: Entry, batch: Batch) -> bool:
            if stamp := entry.field if entry.seal else (batch.stamps or {}).get(entry.tenant):
                return not any(checkpoint.covers(Stamp.unpacked(stamp)) for checkpoint in checkpoints(entry.tenant))
            return entry.lost or time_of(entry.field) + entry.retention > now

        for batch in doubtful:
            batch.entries = [entry for entry in batch.entries if is_wanted(entry, batch)]
        held = store.holds(client, (batch.entries for batch in doubtful))
        lost = [batch for batch, found in zip(doubtful, held, strict=True) if not found]
        self._spool.mark_unsent(lost)
        return lost


def _sealable(batch: Batch) -> Iterator[Entry]:
    return (entry for entry in batch.entries if not entry.seal and entry.tenant != store.UNKNOWN_TENANT)


def _as_delivered(batch: Batch) -> list[Entry]:
    if not (stamps := batch.stamps):
        return batch.entries
    return [
        msgspec.structs.replace(entry, value=stamped(entry.value, stamps[entry.tenant])) if entry.is_record else entry
        for entry in batch.entries
    ]
