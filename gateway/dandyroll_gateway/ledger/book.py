"""One tenant's ledger at one moment: its checkpoint, the seals since, and where its records lie."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

from dandyroll_gateway.ledger import signing, store
from dandyroll_gateway.ledger.archive import Archive, ArchiveError, index_name, seals_name
from dandyroll_gateway.ledger.checkpoint import (
    Checkpoint,
    Day,
    Hour,
    Tampering,
    checkpoint_names,
    decode_day,
    read_blobs,
    stored_checkpoints,
    unpack,
)
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.page import Stored
from dandyroll_gateway.ledger.record import minute_of, time_of
from dandyroll_gateway.ledger.scan import scan
from dandyroll_gateway.ledger.seals import NO_STAMP, Head, Seal, Stamp, stamp_of
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError, Statement
from dandyroll_gateway.ledger.witness import Witness, Witnessed
from dandyroll_policies.config import tenant_files
from dandyroll_policies.settings import Settings


@dataclass(frozen=True)
class Site:
    """What a ledger has outside Redis."""

    keys: PublicKeys = field(default_factory=dict)
    """With none, no signature is checked."""
    witness: Witness | None = None
    archive: Archive | None = None
    tenants: frozenset[str] = frozenset()
    """Those that are configured."""

    @classmethod
    def of(cls, folder: Path, settings: Settings) -> Self:
        archive = Archive(settings.archive.url, folder) if settings.archive else None
        tenants = frozenset(path.stem for path in tenant_files(folder))
        return cls(signing.trusted_keys(folder / "keys"), Witness(folder / settings.state), archive, tenants)

    def all_tenants(self, client: Client) -> list[str]:
        return sorted(store.read_tenants(client) | self.tenants | (self.witness.tenants() if self.witness else set()))

    def read(self, token: bytes, kind: type[Statement]) -> Statement:
        if not signing.is_signed(token):
            raise SigningError("it is not signed")
        return signing.read_verified(token, kind, self.keys) if self.keys else signing.read_unverified(token, kind)


REDIS_ALONE = Site()


class MovedError(Exception):
    def __init__(self) -> None:
        super().__init__("records were archived or expired while they were being read; try again")


class Link(NamedTuple):
    """A seal of the tail."""

    seal: Seal
    token: bytes
    faults: tuple[Tampering, ...] = ()
    """In the chain, between the seal before and this one."""


class Tail(NamedTuple):
    chains: dict[str, list[Link]]
    forged: list[Tampering]

    @property
    def links(self) -> list[Link]:
        return [link for chain in self.chains.values() for link in chain]


class Book:
    def __init__(self, client: Client, tenant: str, site: Site) -> None:
        self.client, self.tenant, self.site = client, tenant, site
        self.witnessed = site.witness.read(tenant) if site.witness else None  # first, so that it is never the newer
        self.faults: list[Tampering] = []
        """Of the index, as far as it has been read."""
        self.foreign = False
        """Whether Redis has a checkpoint that these keys do not verify."""
        self.checkpoint, self.token = Checkpoint(tenant), b""
        self._days: dict[int, Day | None] = {}
        stored = stored_checkpoints(client, tenant)
        self._names = set(stored)
        self._choose_checkpoint(stored.values())
        self.is_counted: Callable[[bytes], bool] = cache(lambda stamp: self.checkpoint.covers(Stamp.unpacked(stamp)))

    def _choose_checkpoint(self, tokens: Iterable[bytes]) -> None:
        for token in tokens:
            if found := self._read_checkpoint(token):
                if (signing.is_signed(token), found.number) > (self.signed, self.checkpoint.number):
                    self.checkpoint, self.token = found, token
            else:
                self.foreign = True
                detail = "a checkpoint was changed, or signed with an unknown key"
                self.faults.append(Tampering("index_damaged", time.time(), time.time(), detail=detail))
        token = (self.witnessed or Witnessed()).checkpoint.encode()
        known = self._read_checkpoint(token) if token and token != self.token else None
        if known and (not self.signed or known.number > self.checkpoint.number):
            self.checkpoint, self.token = known, token
            detail = f"checkpoint {known.number} is gone"
            self.faults.append(Tampering("index_damaged", known.time, known.time, detail=detail))

    def _read_checkpoint(self, token: bytes) -> Checkpoint | None:
        with suppress(SigningError):
            if signing.is_signed(token):
                found = self.site.read(token, Checkpoint)
            else:  # anyone could have written it, so it vouches for no record
                found = signing.read_unverified(token, Checkpoint)
                found.heads, found.days, found.tampering = {}, {}, []
            return found if found.tenant == self.tenant else None
        return None

    @property
    def signed(self) -> bool:
        return bool(self.token) and signing.is_signed(self.token)

    def refreshed(self) -> "Book":
        """Itself, unless upkeep has added a checkpoint."""
        if checkpoint_names(self.client, self.tenant) == self._names:
            return self
        return Book(self.client, self.tenant, self.site)

    @cached_property
    def tail(self) -> Tail:
        return self.read_tail()

    def read_tail(self) -> Tail:
        """Afresh."""
        found: dict[str, dict[int, Link]] = defaultdict(dict)
        forged = []
        for name, token in store.read_hash(self.client, store.seals_key(self.tenant)).items():
            if len(name) == len(NO_STAMP) and self.is_counted(name):
                continue
            if (seal := self._read_seal(token)) and seal.stamp.packed() == name:
                found[seal.writer][seal.number] = Link(seal, token)
            else:
                forged.append(Tampering("seal_forged", self.checkpoint.time or time.time(), time.time(), 1))
        lacking = set()
        for token in map(str.encode, (self.witnessed or Witnessed()).seals.values()):
            seal = self._read_seal(token)
            if seal and not self.checkpoint.covers(seal.stamp) and seal.number not in found[seal.writer]:
                found[seal.writer][seal.number] = Link(seal, token)
                lacking.add(seal.stamp)
        return Tail({writer: self._chain(writer, links, lacking) for writer, links in found.items()}, forged)

    def _read_seal(self, token: bytes) -> Seal | None:
        with suppress(SigningError, ValueError, OverflowError):
            seal = self.site.read(token, Seal)
            return seal if seal.tenant == self.tenant and 0 < seal.number < 2**32 and len(seal.writer) == 16 else None
        return None

    def _chain(self, writer: str, links: dict[int, Link], lacking: set[Stamp]) -> list[Link]:
        chain, head = [], self.checkpoint.heads.get(writer, Head())
        for _, (seal, token, _) in sorted(links.items()):
            faults = []
            first, last = head.number + 1, seal.number - (seal.stamp not in lacking)
            times = sorted((head.time or seal.began, seal.time))
            if first <= last:
                detail = f"number {first}{f' to {last}' * (last > first)} of writer {writer}"
                faults.append(Tampering("seals_removed", times[0], times[1], last - first + 1, detail))
            elif seal.previous != head.sha256:
                faults.append(Tampering("seal_forged", times[0], times[1], 1, f"the chain of writer {writer} forks"))
            chain.append(Link(seal, token, tuple(faults)))
            head = Head.of(seal, token)
        return chain

    def heads(self, tail: Tail) -> dict[str, Head]:
        return self.checkpoint.heads | {writer: Head.of(*chain[-1][:2]) for writer, chain in tail.chains.items()}

    @cached_property
    def arrivals(self) -> dict[int, float]:
        return store.Minutes(self.client, self.tenant).arrivals()

    @cached_property
    def open_minutes(self) -> dict[int, set[int]]:
        """By day: those that may have records which the checkpoint has not counted."""
        by_day = defaultdict(set)
        for minute in (*self.arrivals, *(part.minute for link in self.tail.links for part in link.seal.parts)):
            by_day[minute // 1440].add(minute)
        return dict(by_day)

    @cached_property
    def expired_before(self) -> float:
        """Version 0.1 let records expire without a trace, but for the dates of what was served."""
        if self.token or self.tail.chains:
            return self.checkpoint.expired_before
        served = [use for use in store.read_served(self.client) if use.tenant == self.tenant]
        alive = (
            minute for minute in sorted(self.arrivals) if self.client.exists(store.records_key(self.tenant, minute))
        )
        kept_from = 60 * next(alive, 0) or max((use.last + 1 for use in served), default=0)
        return kept_from if any(use.first < min(kept_from, time.time() - 1) for use in served) else 0

    def losses(self) -> Counter[int]:
        """By minute."""
        counts: Counter[int] = Counter()
        for when, count in store.read_losses(self.client, self.tenant):
            counts[int(when // 60)] += count
        return counts

    def blobs(self, digests: Sequence[str]) -> list[bytes | None]:
        """None for one that was changed or removed."""
        found = list(map(unpack, digests, read_blobs(self.client, self.tenant, digests)))
        if None in found and self.refreshed() is not self:
            raise MovedError
        return found

    def load_days(self, days: Iterable[int]) -> None:
        """In one round trip."""
        wanted = [day for day in days if day in self.checkpoint.days and day not in self._days]
        for day, content in zip(wanted, self.blobs([self.checkpoint.days[day] for day in wanted]), strict=True):
            if content is None:
                self.note_damage(86_400 * day, 86_400, "a day's index")
                copy = self.site.archive.read(index_name(self.tenant, day)) if self.site.archive else None
                content = unpack(self.checkpoint.days[day], copy)
            self._days[day] = decode_day(content) if content else None

    def day(self, day: int) -> Day | None:
        """None if its index cannot be read."""
        self.load_days([day])
        return self._days.get(day, Day())

    def hours(self, day: int) -> dict[int, Hour]:
        return (self.day(day) or Day()).hours

    def note_damage(self, start: float, seconds: int, detail: str) -> None:
        if (fault := Tampering("index_damaged", start, start + seconds - 1, detail=detail)) not in self.faults:
            self.faults.append(fault)

    def counted_seals(self, hours: dict[int, Hour]) -> dict[int, list[bytes] | None]:
        """By hour. None where some cannot be read."""
        digests = [hour.seals for hour in hours.values() if hour.seals]
        in_redis = dict(zip(digests, self.blobs(digests), strict=True))
        seals: dict[int, list[bytes] | None] = {}
        for number, hour in hours.items():
            blobs = [unpack(file.seals, self.archive.read(seals_name(file))) for file in hour.files]
            blobs += [in_redis[hour.seals]] if hour.seals else []
            seals[number] = None if None in blobs else [token for blob in blobs if blob for token in blob.split()]
            if seals[number] is None:
                self.note_damage(3600 * number, 3600, "the seals of an hour")
        return seals

    @property
    def archive(self) -> Archive:
        if not self.site.archive:
            raise ArchiveError(f"some records of {self.tenant} are archived, and dandyroll.yaml names no `archive`")
        return self.site.archive

    def is_spare(self, field: bytes, value: bytes) -> bool:
        """Whether Redis's copy only waits to be deleted."""
        through = self.checkpoint.spare_hours.get(minute_of(field) // 60)
        return through is not None and (time_of(field) <= through or self.is_counted(stamp_of(value)))

    def in_redis(self, minutes: Sequence[int], uncounted_only: Collection[int] = ()) -> Iterator[tuple[Stored, float]]:
        """As `scan`, less spare copies, and less the counted records of the hours that are `uncounted_only`."""
        narrowed = {*uncounted_only, *self.checkpoint.spare_hours}.intersection(minute // 60 for minute in minutes)
        for (fields, values), share in scan(self.client, self.tenant, minutes):
            if narrowed:
                wanted = [
                    not self.is_spare(field, value)
                    and not (minute_of(field) // 60 in uncounted_only and self.is_counted(stamp_of(value)))
                    for field, value in zip(fields, values, strict=True)
                ]
                fields, values = list(compress(fields, wanted)), list(compress(values, wanted))
            yield (fields, values), share

    def check_unmoved(self, hours: dict[int, Hour], minutes_read: Counter[int]) -> None:
        """Raises MovedError if upkeep deleted records of these hours from Redis before they were all read."""
        if (fresh := self.refreshed()) is self:
            return
        for number, hour in hours.items():
            now = fresh.hours(number // 24).get(number)
            moved = hour.in_redis and (now is None or now.files != hour.files)
            if moved and sum(minutes_read[60 * number + minute] for minute in range(60)) < hour.in_redis:
                raise MovedError
