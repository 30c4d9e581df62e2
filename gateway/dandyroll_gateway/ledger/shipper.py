"""Takes one spool's records to Redis, seals them, and forgets both once Redis has kept them for a while."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_gateway.ledger import signing, store
from dandyroll_gateway.ledger.checkpoint import Witness, merge_known, read_published
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.record import STATUS_BYTE, minute_of
from dandyroll_gateway.ledger.seals import NO_STAMP, Part, Seal, Stamp, leaf, stamp_of, stamped
from dandyroll_gateway.ledger.spool import SENT_AT_ONCE, Batch, Spool, SpooledSeal
from dandyroll_gateway.ledger.store import Entry
from dandyroll_policies.settings import Settings

MOST_IN_A_SEAL = 20_000
"""Records, give or take a delivery. Sealing them holds up the streams for a few milliseconds."""

_CHORES_EVERY = 0.5
_CONFIRMED_AT_ONCE = 100
_CLOCK_STEP = 300
"""Times never fall within a chain. If Redis's clock is set back further than this, new chains begin."""

log = logging.getLogger(__name__)

State = Literal["held", "lost", "taken"]
"""What Redis has of a batch. It is `taken` if a copy of this spool has delivered and sealed it."""


class Shipper:
    def __init__(self, spool: Spool, config_folder: Path, settings: Settings) -> None:
        self._spool, self._settings = spool, settings
        self._keys_folder, self._witness = config_folder / "keys", Witness(config_folder / settings.state)
        self._key: Ed25519PrivateKey | None = None
        self._key_problem, self._started = "", time.monotonic()
        self._last_sent: tuple[list[Batch], list[SpooledSeal]] | None = None
        """None until this process has seen that Redis has what the spool takes for sent."""
        self._next_chores = 0.0

    def step(self, client: Client, now: float, *, stopping: bool = False) -> bool:
        """Do what is due at `now`, by Redis's clock. Returns whether there may be more."""
        chores, spool = stopping or time.monotonic() >= self._next_chores, self._spool
        with spool.delivering():
            if chores:
                self._read_key()
            # A crash or a failover undoes Redis's latest writes, so the last one tells whether to look for the rest.
            if self._last_sent is None or not _holds(client, *self._last_sent):
                self._resend_lost(client, now)
            busy = self._send(client, now)
            if chores:
                crowded = spool.size > self._settings.spool.size / 2
                due = crowded or spool.seconds_since_sealing >= self._settings.seals.every
                if due or (stopping and not busy) or spool.unsealed >= MOST_IN_A_SEAL:
                    busy |= self._seal(client, now, closing=stopping and not busy)
                more = self._confirm(client, now, crowded)
                busy, self._next_chores = busy or more, 0 if more else time.monotonic() + _CHORES_EVERY
        return busy

    @property
    def seconds_unsealed(self) -> float:
        """How long a delivered record has waited for its seal. With an unreadable key, the time since the start."""
        return time.monotonic() - self._started if self._key_problem and not self._key else self._spool.seconds_unsealed

    def _read_key(self) -> None:
        """Follow the key's file. The last good key serves on, whatever becomes of it."""
        try:
            key, self._key_problem = signing.signing_key(self._keys_folder) or self._key, ""
        except signing.SigningError as error:
            if self._key_problem != str(error):
                log.error("the signing key cannot be read", extra={"fields": {"cause": str(error)}})
            self._key_problem = str(error)
            return
        if key and not self._key:
            self._spool.resend_unstamped()
        self._key = key

    def _send(self, client: Client, now: float) -> bool:
        """Stamp and deliver the next batches. Returns whether more may be waiting."""
        batches = self._spool.unsent_batches()
        more, states = len(batches) >= SENT_AT_ONCE, _states(client, batches)
        self._spool.remove(batch for batch, state in zip(batches, states, strict=True) if state == "taken")
        batches = [batch for batch, state in zip(batches, states, strict=True) if state != "taken"]
        if self._key and (tenants := {entry.tenant for batch in batches for entry in _sealable(batch)}):
            writer, heads = self._spool.heads(tenants)
            if closed := {tenant: () for tenant, head in heads.items() if not head.open}:
                if not self._add_seals(closed, set(closed), now, cover_batches=False):
                    return True
                writer, heads = self._spool.heads(tenants)
            for batch in batches:
                own = {entry.tenant for entry in _sealable(batch)}
                batch.stamps = {tenant: Stamp(writer, heads[tenant].number + 1).packed() for tenant in own} or None
        self._send_seals(client, now)  # a record may be there only once its chain is open
        if batches:
            store.write(client, [entry for batch in batches for entry in _as_delivered(batch)], now)
            self._spool.mark_sent(batches, now)
            self._last_sent = batches[-1:], []
        return more

    def _send_seals(self, client: Client, now: float) -> None:
        if seals := self._spool.unsent_seals():
            store.write(client, [], now, {one.token: one.seal for one in seals})
            self._spool.mark_resent([], seals)
            self._last_sent = [], seals[-1:]

    def _seal(self, client: Client, now: float, *, closing: bool) -> bool:
        """Seal from the spool's own copies, once Redis has them all. Returns whether there is more to do."""
        if not (tenants := self._spool.open_chains()) and not self._spool.unsealed:
            return False
        statuses: dict[str, dict[int, dict[bytes, int]]] = {tenant: defaultdict(dict) for tenant in tenants}
        losses: Counter[tuple[str, int]] = Counter()
        for batches in self._spool.unsealed_batches():
            for batch in self._mend(client, now, batches):
                for entry in _as_delivered(batch):
                    if entry.tenant == store.UNKNOWN_TENANT:
                        continue
                    if entry.tenant not in statuses:  # stamped just as another worker replaced the spool
                        self._spool.abandon_chains()
                        return True
                    own = statuses[entry.tenant][minute_of(entry.field)]
                    if entry.lost:
                        losses[entry.tenant, minute_of(entry.field)] += int(entry.value)
                    else:
                        own[leaf(entry.field, entry.value)] = entry.value[STATUS_BYTE]
        parts = {
            tenant: tuple(Part.of(minute, own, losses[tenant, minute]) for minute, own in sorted(minutes.items()))
            for tenant, minutes in statuses.items()
        }
        left_open = set() if closing else {tenant for tenant in parts if parts[tenant]}
        if not self._add_seals(parts, left_open, now, cover_batches=True):
            return True
        self._send_seals(client, now)
        return False

    def _add_seals(
        self, parts: Mapping[str, tuple[Part, ...]], left_open: set[str], now: float, *, cover_batches: bool
    ) -> bool:
        """Add the next seal to each of these tenants' chains. Returns False if new chains had to begin instead."""
        writer, heads = self._spool.heads(parts)
        if not self._key or any(head.time > now + _CLOCK_STEP for head in heads.values()):
            self._spool.abandon_chains()
            return False
        seals = []
        for tenant, head in heads.items():
            when = max(int(now), head.time)
            place = tenant, writer, head.number + 1, head.sha256
            seals.append(Seal(*place, when, head.began or when, tenant in left_open, parts[tenant]))
        self._spool.add_seals({signing.sign(seal, self._key): seal for seal in seals}, cover_batches=cover_batches)
        return True

    def _confirm(self, client: Client, now: float, crowded: bool) -> bool:
        """Forget what Redis has kept for long enough. Returns whether there may be more."""
        age = self._settings.spool.confirm_after / (10 if crowded else 1)
        batches = self._spool.settled_batches(age, _CONFIRMED_AT_ONCE)
        if not self._key and not crowded:
            tenants = {entry.tenant for batch in batches for entry in _sealable(batch) if batch.stamps is None}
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
        """Send again whatever Redis lacks. What maintenance may have moved is not looked for again, and what it
        may have deleted is not sent, so that the two do not undo each other's work."""

        @cache
        def horizon(tenant: str) -> float:
            keys = signing.trusted_keys(self._keys_folder)
            published = read_published(client, tenant, keys).checkpoints
            return merge_known(tenant, keys, self._witness.read(tenant), published).expiry.horizon

        archived = now - self._settings.archive.after if self._settings.archive else 0

        def may_be_moved(tenants: Iterable[str], settled: float) -> bool:
            return settled < max(archived, *map(horizon, tenants))

        unsealed = {batch.id for batches in self._spool.unsealed_batches() for batch in batches}
        for batches in self._spool.sent_batches():
            self._mend(client, now, [batch for batch in batches if batch.id in unsealed])
            settled = [batch for batch in batches if batch.id not in unsealed]
            lost = [batch for batch, state in zip(settled, _states(client, settled), strict=True) if state == "lost"]
            entries = ((batch.settled or now, entry) for batch in lost for entry in _as_delivered(batch))
            store.write(client, [entry for when, entry in entries if entry.lost or when >= horizon(entry.tenant)], now)
            self._spool.mark_resent(lost)
            self._spool.remove(one for one in lost if may_be_moved({e.tenant for e in one.entries}, one.settled or now))
        seals = self._spool.sent_seals()
        lacking = [seal for seal, held in zip(seals, _held_seals(client, seals), strict=True) if not held]
        store.write(client, [], now, {one.token: one.seal for one in lacking})
        self._spool.mark_resent([], lacking)
        self._spool.remove([], [one for one in lacking if may_be_moved([one.seal.tenant], one.seal.time)])
        self._last_sent = [], []

    def _mend(self, client: Client, now: float, batches: list[Batch]) -> list[Batch]:
        """Make Redis hold these batches, which are not sealed yet. Returns those that are still ours to seal."""
        states = _states(client, batches)
        lost, taken = (
            [one for one, state in zip(batches, states, strict=True) if state == s] for s in ("lost", "taken")
        )
        store.write(client, [entry for batch in lost for entry in _as_delivered(batch)], now)
        self._spool.mark_resent(lost)
        self._spool.remove(taken)
        return [batch for batch, state in zip(batches, states, strict=True) if state != "taken"]


def _sealable(batch: Batch) -> Iterator[Entry]:
    return (entry for entry in batch.entries if entry.tenant != store.UNKNOWN_TENANT)


def _as_delivered(batch: Batch) -> list[Entry]:
    if not (stamps := batch.stamps):
        return batch.entries
    return [
        entry if entry.lost else msgspec.structs.replace(entry, value=stamped(entry.value, stamps[entry.tenant]))
        for entry in batch.entries
    ]


def _states(client: Client, batches: list[Batch]) -> list[State]:
    """One command writes all that a batch has for a key, so one of those records speaks for the others."""
    samples = [list({entry.key: entry for entry in batch.entries}.values()) for batch in batches]
    values = iter(store.execute_reads(client, (("HGET", one.key, one.field) for own in samples for one in own), None))

    def state(batch: Batch, entry: Entry, value: bytes | None) -> State:
        if value is None:
            return "lost"
        if entry.lost or (found := stamp_of(value)) == (batch.stamps or {}).get(entry.tenant, NO_STAMP):
            return "held"
        command = "HEXISTS", store.seals_key(entry.tenant, minute_of(entry.field) // 60), found
        return "taken" if any(store.execute_reads(client, [command], False)) else "lost"

    found = [{state(batch, entry, next(values)) for entry in own} for batch, own in zip(batches, samples, strict=True)]
    return ["lost" if "lost" in states else "taken" if "taken" in states else "held" for states in found]


def _held_seals(client: Client, seals: list[SpooledSeal]) -> list[bool]:
    places = [[(store.seals_key(seal.tenant, hour), seal.stamp.packed()) for hour in seal.hours] for *_, seal in seals]
    found = iter(store.execute_reads(client, (("HEXISTS", *place) for own in places for place in own), False))
    return [sum(next(found) for _ in own) == len(own) for own in places]


def _holds(client: Client, batches: list[Batch], seals: list[SpooledSeal]) -> bool:
    return "lost" not in _states(client, batches) and all(_held_seals(client, seals))
