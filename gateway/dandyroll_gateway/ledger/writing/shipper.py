"""Takes one spool's records to Redis, seals them, and forgets both once Redis has kept them for a while."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.record import STATUS_BYTE, minute_of
from dandyroll_gateway.ledger.seals import NO_STAMP, Part, Seal, Stamp, leaf, stamp_of, stamped
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.checkpoint import read_horizon, read_published
from dandyroll_gateway.ledger.storage.connection import Client
from dandyroll_gateway.ledger.storage.store import Entry
from dandyroll_gateway.ledger.writing.spool import BATCHES_AT_ONCE, BaseSpool, SpooledBatch, SpooledSeal
from dandyroll_policies.settings import Settings

MOST_IN_A_SEAL = 20_000
"""A seal is made early once this many records wait for one. Sealing them holds up streams for a few milliseconds."""

_SEAL_CHECK_EVERY = 0.5
_CONFIRMED_AT_ONCE = 100
_CLOCK_STEP = 300
"""Times never fall within a chain. If Redis's clock is set back further than this, new chains begin."""

log = logging.getLogger(__name__)


class Shipper:
    def __init__(self, spool: BaseSpool, config_folder: Path, settings: Settings) -> None:
        self._spool, self._folder, self._settings = spool, config_folder, settings
        self._key: Ed25519PrivateKey | None = None
        self._key_problem, self._started = "", time.monotonic()
        self._last_sent: tuple[list[SpooledBatch], list[SpooledSeal]] | None = None
        """None until this process has seen that Redis has what the spool takes for sent."""
        self._next_seal_check = 0.0

    def step(self, client: Client, now: float, *, stopping: bool = False) -> bool:
        """Do what is due at `now`, by Redis's clock. Returns whether there may be more."""
        checks_seals, spool = stopping or time.monotonic() >= self._next_seal_check, self._spool
        with spool.delivering():
            if checks_seals:
                self._read_key()
            # Redis loses its newest writes first, so if it still has our last write, it has the earlier ones.
            if self._last_sent is None or not _holds(client, *self._last_sent):
                self._resend_lost(client, now)
            busy = self._send(client, now)
            if not checks_seals:
                return busy
            crowded, closing = spool.size > self._settings.spool.size / 2, stopping and not busy
            is_time = spool.seconds_since_sealing >= self._settings.seals.every
            if is_time or crowded or closing or spool.unsealed >= MOST_IN_A_SEAL:
                busy |= self._seal(client, now, closing=closing)
            more = self._drop_confirmed(client, now, crowded)
            self._next_seal_check = 0 if more else time.monotonic() + _SEAL_CHECK_EVERY
            return busy or more

    @property
    def seconds_unsealed(self) -> float:
        """How long a delivered record has waited for its seal. With an unreadable key, the time since the start."""
        return time.monotonic() - self._started if self._key_problem and not self._key else self._spool.seconds_unsealed

    def _read_key(self) -> None:
        """Follow the key's file. The last good key stays in use, whatever becomes of the file."""
        try:
            key, self._key_problem = signing.signing_key(self._folder / "keys"), ""
        except signing.SigningError as error:
            if self._key_problem != str(error):
                log.error("the signing key cannot be read", extra={"fields": {"cause": str(error)}})
            key, self._key_problem = None, str(error)
        if key and not self._key:
            self._spool.resend_unstamped()
        self._key = key or self._key

    def _send(self, client: Client, now: float) -> bool:
        """Stamp and deliver the next batches. Returns whether more may be waiting."""
        unsent = self._spool.unsent_batches()
        self._spool.remove(sealed_elsewhere := _look_for(client, unsent)[1])
        batches = [batch for batch in unsent if batch not in sealed_elsewhere]
        if self._key and (tenants := set[str]().union(*(batch.tenants for batch in batches))):
            writer, heads = self._spool.heads(tenants)
            if closed := {tenant: () for tenant, head in heads.items() if not head.open}:
                # An empty seal opens each closed chain.
                if not self._add_seals(closed, set(closed), now, settle_batches=False):
                    return True
                writer, heads = self._spool.heads(tenants)
            stamps = {tenant: Stamp(writer, head.number + 1).packed() for tenant, head in heads.items()}
            for batch in batches:
                batch.stamps = {tenant: stamps[tenant] for tenant in batch.tenants} or None
        self._send_seals(client, now)  # a record may be in Redis only once its chain is open there
        if batches:
            store.write(client, [entry for batch in batches for entry in _as_delivered(batch)], now)
            self._spool.mark_sent(batches, now)
            self._last_sent = batches[-1:], []
        return len(unsent) >= BATCHES_AT_ONCE

    def _send_seals(self, client: Client, now: float) -> None:
        if seals := self._spool.unsent_seals():
            store.write(client, [], now, {one.token: one.seal for one in seals})
            self._spool.touch([], seals)
            self._last_sent = [], seals[-1:]

    def _seal(self, client: Client, now: float, *, closing: bool) -> bool:
        """Seal from the spool's own copies, once Redis has them all. Returns whether there is more to do."""
        if not (tenants := self._spool.open_chains()) and not self._spool.unsealed:
            return False
        statuses: dict[str, dict[int, dict[bytes, int]]] = {tenant: defaultdict(dict) for tenant in tenants}
        losses: Counter[tuple[str, int]] = Counter()
        for batches in self._spool.sent_batches(only_unsealed=True):
            for batch in self._resend_unsealed(client, now, batches):
                if not batch.tenants <= statuses.keys():  # stamped just as another worker replaced the spool
                    self._spool.abandon_chains()
                    return True
                for entry in (entry for entry in _as_delivered(batch) if entry.tenant != store.UNKNOWN_TENANT):
                    in_minute = statuses[entry.tenant][minute_of(entry.field)]
                    if entry.lost:
                        losses[entry.tenant, minute_of(entry.field)] += int(entry.value)
                    else:
                        in_minute[leaf(entry.field, entry.value)] = entry.value[STATUS_BYTE]
        parts = {
            tenant: tuple(Part.of(minute, own, losses[tenant, minute]) for minute, own in sorted(minutes.items()))
            for tenant, minutes in statuses.items()
        }
        left_open = set() if closing else {tenant for tenant in parts if parts[tenant]}
        if not self._add_seals(parts, left_open, now, settle_batches=True):
            return True
        self._send_seals(client, now)
        return False

    def _add_seals(
        self, parts: Mapping[str, tuple[Part, ...]], left_open: set[str], now: float, *, settle_batches: bool
    ) -> bool:
        """Add the next seal to each of these tenants' chains. Returns False if new chains had to begin instead."""
        writer, heads = self._spool.heads(parts)
        if not self._key or any(head.time > now + _CLOCK_STEP for head in heads.values()):
            self._spool.abandon_chains()
            return False
        seals = []
        for tenant, head in heads.items():
            place, when = (tenant, writer, head.number + 1, head.sha256), max(int(now), head.time)
            seals.append(Seal(*place, when, head.began or when, tenant in left_open, parts[tenant]))
        self._spool.add_seals({signing.sign(seal, self._key): seal for seal in seals}, settle_batches=settle_batches)
        return True

    def _drop_confirmed(self, client: Client, now: float, crowded: bool) -> bool:
        """Forget what Redis has kept for long enough. Returns whether there may be more."""
        age = self._settings.spool.confirm_after / (10 if crowded else 1)
        batches = self._spool.settled_batches(age, _CONFIRMED_AT_ONCE)
        if not self._key and not crowded:
            tenants = {tenant for batch in batches if batch.stamps is None for tenant in batch.tenants}
            if any(read_published(client, tenant, {}).signers for tenant in tenants):
                return False  # other replicas seal, so these wait here until this one has the key too
        more = len(batches) == _CONFIRMED_AT_ONCE
        seals = [] if more else self._spool.sent_seals(age)  # a seal stays for as long as its records do
        if not _holds(client, batches, seals):
            self._resend_lost(client, now)
            return True
        self._spool.remove(batches, seals)
        return more

    def _resend_lost(self, client: Client, now: float) -> None:
        """Send again whatever Redis lacks.

        Records that may have expired are not sent. Those that may have been archived are sent once and then leave the
        spool, or they would return after every move.
        """
        archived = now - self._settings.archive.after if self._settings.archive else 0

        @cache
        def horizon(tenant: str) -> float:
            keys = signing.trusted_keys(self._folder / "keys")
            return read_horizon(client, tenant, keys, self._folder / self._settings.state)

        def may_be_moved(tenants: Iterable[str], settled: float) -> bool:
            return settled < max([archived, *map(horizon, tenants)])

        for batches in self._spool.sent_batches():
            self._resend_unsealed(client, now, [batch for batch in batches if batch.unsealed])
            missing, _ = _look_for(client, [batch for batch in batches if not batch.unsealed])
            entries = ((batch.settled or now, entry) for batch in missing for entry in _as_delivered(batch))
            store.write(client, [entry for when, entry in entries if entry.lost or when >= horizon(entry.tenant)], now)
            self._spool.touch(missing)
            self._spool.remove(batch for batch in missing if may_be_moved(batch.tenants, batch.settled or now))
        seals = _missing_seals(client, self._spool.sent_seals())
        store.write(client, [], now, {one.token: one.seal for one in seals})
        self._spool.touch([], seals)
        self._spool.remove([], [one for one in seals if may_be_moved([one.seal.tenant], one.seal.time)])
        self._last_sent = [], []

    def _resend_unsealed(self, client: Client, now: float, batches: list[SpooledBatch]) -> list[SpooledBatch]:
        """Make Redis hold these batches, which are not sealed yet. Returns those that are still ours to seal."""
        missing, sealed_elsewhere = _look_for(client, batches)
        store.write(client, [entry for batch in missing for entry in _as_delivered(batch)], now)
        self._spool.touch(missing)
        self._spool.remove(sealed_elsewhere)
        return [batch for batch in batches if batch not in sealed_elsewhere]


def _as_delivered(batch: SpooledBatch) -> list[Entry]:
    """Return a batch's entries with their stamps."""
    if not (stamps := batch.stamps):
        return batch.entries
    return [
        entry if entry.lost else msgspec.structs.replace(entry, value=stamped(entry.value, stamps[entry.tenant]))
        for entry in batch.entries
    ]


def _look_for(client: Client, batches: list[SpooledBatch]) -> tuple[list[SpooledBatch], list[SpooledBatch]]:
    """Find the batches that Redis lacks, and those that a copy of this spool has delivered and sealed.

    One command writes all that a batch has for a key, so one of those records speaks for the others.
    """
    samples = [(batch, entry) for batch in batches for entry in {one.key: one for one in batch.entries}.values()]
    values = store.execute_reads(client, (("HGET", entry.key, entry.field) for _, entry in samples))
    missing, sealed_elsewhere = set[SpooledBatch](), set[SpooledBatch]()
    is_sealed = cache(partial(_is_sealed, client))
    for (batch, entry), value in zip(samples, values, strict=True):
        if value is None:
            missing.add(batch)
        elif not entry.lost and stamp_of(value) != (batch.stamps or {}).get(entry.tenant, NO_STAMP):
            # A rollback can put a copy's stamp back on records that we sealed, and that the copy's seal left out.
            is_ours = bool(batch.stamps) and not batch.unsealed
            is_theirs = is_sealed(entry.tenant, minute_of(entry.field), stamp_of(value), counted=is_ours)
            (sealed_elsewhere if is_theirs else missing).add(batch)
    return [batch for batch in batches if batch in missing], list(sealed_elsewhere - missing)


def _is_sealed(client: Client, tenant: str, minute: int, stamp: bytes, *, counted: bool) -> bool:
    """Return whether Redis has the stamp's seal and, if `counted`, no more of the minute's records than it names."""
    [token] = store.execute_reads(client, [("HGET", store.seals_key(tenant, minute // 60), stamp)])
    if not (token and counted and (seal := signing.parse(token, Seal))):
        return bool(token)
    stamps = (stamp_of(value) for (_, values), _ in store.read_records(client, tenant, [minute]) for value in values)
    return sum(one == stamp for one in stamps) <= sum(part.records for part in seal.parts if part.minute == minute)


def _missing_seals(client: Client, seals: list[SpooledSeal]) -> list[SpooledSeal]:
    """Return the seals that Redis lacks under any of their hours."""
    places = [(one, store.seals_key(one.seal.tenant, hour)) for one in seals for hour in one.seal.hours]
    held = store.execute_reads(client, (("HEXISTS", key, one.seal.stamp.packed()) for one, key in places))
    return list({one.id: one for (one, _), is_held in zip(places, held, strict=True) if not is_held}.values())


def _holds(client: Client, batches: list[SpooledBatch], seals: list[SpooledSeal]) -> bool:
    return not _look_for(client, batches)[0] and not _missing_seals(client, seals)
