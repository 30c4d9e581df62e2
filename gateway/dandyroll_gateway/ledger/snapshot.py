"""One tenant's ledger at one moment: where each hour's records and seals lie, and the one way to read and check them.

dandyroll:summaries:TENANT      for each day, a signed Summary of what maintenance found in its hours
dandyroll:totals:TENANT:DAY     the totals that it names, by digest

Both are a cache. An hour's summary is used only while the hour is as it was then, and otherwise the hour is read.
"""

import math
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, groupby
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from msgspec import Struct

from dandyroll_gateway.ledger import legacy, signing, store
from dandyroll_gateway.ledger.aggregate import LAYOUT, Totals
from dandyroll_gateway.ledger.archive import (
    ID_FOLDER,
    Archive,
    ArchiveError,
    DamagedFileError,
    File,
    Listing,
    day_folder,
    unpack_seals,
)
from dandyroll_gateway.ledger.checkpoint import Acknowledged, Witness, merge_known, read_published
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.record import Stored, minute_of, minutes_of
from dandyroll_gateway.ledger.seals import (
    NO_STAMP,
    Checker,
    Finding,
    Head,
    Run,
    Seal,
    Stamp,
    VerifiedSeals,
    find_gaps,
    find_shortfall,
    newest_heads,
    read_signed,
    sha256,
    verify_seals,
)
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError
from dandyroll_gateway.ledger.store import TenantKeys
from dandyroll_policies.config import tenant_files
from dandyroll_policies.settings import Settings

CHEAP_SCAN = 50_000
"""A Redis with no more keys than this is scanned at every reading, so that no index is relied on."""


@dataclass(frozen=True)
class Site:
    """What a replica knows of the ledger outside Redis."""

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


class Catalog:
    """The tenants of a ledger, and what each has in Redis and in the archive."""

    def __init__(self, client: Client, site: Site, tenants: Collection[str] = (), *, scan: bool = False) -> None:
        """It covers all tenants unless some are named. With `scan` it looks at every key of Redis."""
        self._client, self._site = client, site
        named = sorted(filter(store.is_tenant, set(tenants)))
        self.listing = site.archive.listing(named) if site.archive else Listing({}, set())
        self._keys = None
        if scan or client.dbsize() <= CHEAP_SCAN:
            self._keys = store.scan_keys(client, named[0] if len(named) == 1 else "*")
        if not tenants:
            witnessed = site.witness.tenants() if site.witness else ()
            known = {*store.read_tenants(client), *site.tenants, *witnessed, *(self._keys or ())}
            named = sorted({*filter(store.is_tenant, known), *self.listing.files})
        self.tenants = named

    def snapshot(self, tenant: str) -> "Snapshot":
        """If seals seem to be lacking, it looks again without the indexes, and after any move that was under way."""
        client, site = self._client, self._site
        first = Snapshot(client, tenant, site, self.listing, None if self._keys is None else self._keys[tenant])
        is_unlisted = self._keys is None and not first.hours and not first.checkpoint.time
        if not is_unlisted and all(map(first.acknowledged, first.chain_findings())):
            return first
        listing = site.archive.listing([tenant]) if site.archive else self.listing
        self._keys = store.scan_keys(client)
        return Snapshot(client, tenant, site, listing, self._keys[tenant])


class MovedError(Exception):
    def __init__(self) -> None:
        super().__init__("records were archived or expired while they were being read; try again")


Version = tuple[float | None, int, int]
"""An hour's time in the index, its number of seals in Redis, and its lost records."""


class HourSummary(Struct, array_like=True):
    version: Version
    runs: list[Run]
    statuses: dict[str, int] = {}
    span: tuple[float, float] | None = None
    """The times of its first and last record."""
    totals: str = ""
    """Their digest. An hour with a finding or with an unsealed record has none, and is always read."""
    findings: list[Finding] = []
    unsealed: int = 0
    waiting: list[str] = []
    """The writers that have yet to seal some of its records."""
    seals_to_move: bool = False
    records_to_move: bool = False
    """Whether Redis has seals, and sealed records, that the archive can take."""
    repeats: bool = False
    """Whether two files of the archive hold the same record."""


class Summary(Struct):
    TYP: ClassVar[str] = "dandyroll-summary"

    tenant: str
    day: int
    layout: int
    files: list[tuple[str, int | None, bool]]
    hours: dict[int, HourSummary]
    totals: str = ""
    """The digest of the whole day's."""


def summaries_key(tenant: str) -> str:
    return f"dandyroll:summaries:{tenant}"


def totals_key(tenant: str, day: int) -> str:
    return f"dandyroll:totals:{tenant}:{day}"


@dataclass(slots=True)
class Hour:
    number: int
    """Counted from 1970."""
    arrival: float | None = None
    seals_in_redis: int = 0
    minutes: Collection[int] = ()
    """Those that may have records in Redis."""
    files: tuple[File, ...] = ()
    summary: HourSummary | None = None
    """None if there is none, or the hour has changed since."""
    runs: Sequence[Run] = ()

    @property
    def seals(self) -> int:
        return sum(run.seals for run in self.runs)

    @property
    def is_empty(self) -> bool:
        """Whether it was checked, and has no record, seal or finding."""
        summary = self.summary
        return summary is not None and not (self.runs or summary.statuses or summary.findings or summary.unsealed)


def by_day(hours: Iterable[Hour]) -> Iterator[tuple[int, list[Hour]]]:
    """Groups hours that are in order."""
    return ((day, list(group)) for day, group in groupby(hours, lambda hour: hour.number // 24))


class Snapshot:
    def __init__(self, client: Client, tenant: str, site: Site, listing: Listing, keys: TenantKeys | None) -> None:
        self.client, self.tenant, self.site, started = client, tenant, site, time.monotonic()
        # The checkpoint is read first, so that it never knows of more than the rest can show.
        witnessed = site.witness.read(tenant) if site.witness else None
        self.published = read_published(client, tenant, site.keys)
        self.legacy, state_folder = None, site.witness and site.witness.state_folder
        if legacy.exists(client, tenant, state_folder):
            keys = keys or store.scan_keys(client, tenant)[tenant]
            self.legacy = legacy.Legacy(client, tenant, site.keys, state_folder, keys.blobs)
        known = [*self.published.checkpoints, *(self.legacy.checkpoints if self.legacy else ())]
        self.checkpoint = merge_known(tenant, site.keys, witnessed, known)
        self.witnessed = bool(witnessed or (self.legacy and self.legacy.witnessed))
        self.losses = store.read_losses(client, store.lost_key(tenant)) | (self.legacy.losses if self.legacy else {})
        self.lost_by_minute: Counter[int] = Counter()
        self._lost_by_hour: Counter[int] = Counter()
        for name, count in self.losses.items():
            self.lost_by_minute[minute_of(name)] += count
            self._lost_by_hour[minute_of(name) // 60] += count

        self.summaries: dict[int, Summary] = {}
        self.summary_tokens = store.read_hash(client, summaries_key(tenant))
        for token in self.summary_tokens.values():
            with suppress(SigningError):
                read = read_signed(token, Summary, site.keys) if site.keys else signing.read_unverified(token, Summary)
                if (read.tenant, read.layout) == (tenant, LAYOUT):
                    self.summaries[read.day] = read
        self.archive_problem = self._archive_problem(listing)
        self.files = listing.files.get(tenant, [])
        if self.archive_problem:
            self.files = [File(*version) for summary in self.summaries.values() for version in summary.files]
        self.hours = self._find_hours(keys)
        self._arrivals_seen = {number: hour.arrival for number, hour in self.hours.items()}
        self._stamps_asked: set[bytes] = set()
        self._later_heads: dict[str, Head] = {}
        self._read_runs()
        self.seconds_taken = time.monotonic() - started

    def _archive_problem(self, listing: Listing) -> str | None:
        until, archive_id = self.checkpoint.archive
        if not self.site.archive:
            return (
                f"some records of {self.tenant} are archived, and dandyroll.yaml names no `archive`" if until else None
            )
        is_ours = archive_id in listing.ids if archive_id else self.tenant in listing.files
        if listing.error or is_ours or until <= self.checkpoint.expiry.before:
            return listing.error
        lacking = f"{ID_FOLDER}/{archive_id}" if archive_id else f"the files of {self.tenant}"
        return f"archive: it lacks {lacking}, so it is not mounted, or is another archive"

    def _find_hours(self, keys: TenantKeys | None) -> dict[int, Hour]:
        arrivals = store.read_arrivals(self.client, self.tenant)
        in_redis = {*arrivals, *(keys.minutes if keys else ())}
        files: dict[int, tuple[File, ...]] = defaultdict(tuple)
        versions = defaultdict(set)
        for file in self.files:
            versions[file.hours.start // 24].add(file.version)
            for number in file.hours:
                files[number] += (file,)
        summarised: dict[int, HourSummary] = {}
        for day, summary in self.summaries.items():
            changed = {number for version in versions[day] ^ set(summary.files) for number in File(*version).hours}
            summarised |= {number: hour for number, hour in summary.hours.items() if number not in changed}
            in_redis.update(number for number, hour in summary.hours.items() if hour.version[0] is not None)
        if self.legacy:
            arrivals, summarised = self.legacy.arrivals | arrivals, {}
            in_redis.update(self.legacy.seals)
        commands = (("HLEN", store.seals_key(self.tenant, number)) for number in in_redis)
        seals = dict(zip(in_redis, store.execute_reads(self.client, commands, 0), strict=True))

        hours = {}
        for number in sorted({*in_redis, *files}):
            hour = hours[number] = Hour(number, arrivals.get(number), seals.get(number, 0), (), files.get(number, ()))
            if number in in_redis:
                hour.minutes = keys.minutes.get(number, ()) if keys else range(60 * number, 60 * (number + 1))
            if (known := summarised.get(number)) and known.version == self.version_of(hour):
                # Records that the index does not know of may have come since.
                hour.summary = known if hour.arrival is not None or not hour.minutes else None
                hour.runs = known.runs
        return hours

    def version_of(self, hour: Hour) -> Version:
        return hour.arrival, hour.seals_in_redis, self._lost_by_hour.get(hour.number, 0)

    def _read_runs(self) -> None:
        """Read the seals of the hours whose summaries cannot speak for them."""
        for _, hours in by_day(hour for hour in self.hours.values() if not hour.summary or hour.summary.findings):
            for hour, verified in zip(hours, self.read_seals(hours), strict=True):
                if hour.summary and hour.summary.runs != verified.runs:
                    hour.summary = None
                hour.runs = verified.runs

    def read_seals(self, hours: Sequence[Hour]) -> list[VerifiedSeals]:
        """Each hour's seals, wherever they lie."""
        tokens: dict[int, list[bytes]] = {hour.number: [] for hour in hours}
        vouched = self.legacy.vouched if self.legacy else set()
        listed = [hour.number for hour in hours if hour.minutes or hour.seals_in_redis or hour.arrival is not None]
        commands = (("HVALS", store.seals_key(self.tenant, number)) for number in listed)
        for number, found in zip(listed, store.execute_reads(self.client, commands, []), strict=True):
            tokens[number] += found
        for number in tokens if self.legacy else ():
            tokens[number] += self.legacy.seals.get(number, ()) if self.legacy else ()
        for file in () if self.archive_problem else files_of(hours):
            blob = self.archive.seals(file)
            vouched.update(map(sha256, unpack_seals(blob)) if sha256(blob) in vouched else ())
            for token in unpack_seals(blob):
                try:
                    numbers: Iterable[int] = signing.read_unverified(token, Seal).hours
                except SigningError:  # a countersignature
                    numbers = file.hours
                for number in numbers:
                    if number in file.hours and number in tokens:
                        tokens[number].append(token)
        return [verify_hour(self.tenant, number, found, self.site.keys, vouched) for number, found in tokens.items()]

    def seals_in_redis(self, hours: Sequence[Hour]) -> dict[int, dict[bytes, bytes]]:
        """Each hour's hash of tokens, unverified."""
        commands = (("HGETALL", store.seals_key(self.tenant, hour.number)) for hour in hours)
        return dict(zip((hour.number for hour in hours), store.execute_reads(self.client, commands, {}), strict=True))

    @property
    def archive(self) -> Archive:
        if self.archive_problem or not self.site.archive:
            raise ArchiveError(self.archive_problem)
        return self.site.archive

    def needs_absent_archive(self, since: float) -> bool:
        """Whether the archive cannot be read, and holds records from that time on."""
        return bool(self.archive_problem) and self.checkpoint.archive[0] > max(since, self.checkpoint.expiry.before)

    def read_totals(self, day: int, digests: Sequence[str]) -> list[Totals | None]:
        """None for any that were changed or removed."""
        commands = [("HMGET", totals_key(self.tenant, day), *digests)] if digests else []
        blobs = (blob for found in store.execute_reads(self.client, commands, [None] * len(digests)) for blob in found)
        return [
            Totals.decode(zlib.decompress(blob)) if blob and sha256(blob)[:32] == digest else None
            for digest, blob in zip(digests, blobs, strict=True)
        ]

    @cached_property
    def heads(self) -> dict[str, Head]:
        runs = (run for hour in self.hours.values() for run in hour.runs)
        return newest_heads((*self.checkpoint.heads.items(), *((run.writer, run.head) for run in runs)))

    @cached_property
    def acknowledged(self) -> Acknowledged:
        return Acknowledged(self.checkpoint.acknowledgements)

    def chain_findings(self) -> list[Finding]:
        """Seals that are lacking: from a chain, or from an hour that is known to have had more."""
        horizon = self.checkpoint.expiry.horizon
        runs = (run for hour in self.hours.values() for run in hour.runs)
        inherited = (Run(writer, 1, head.began, head) for writer, head in self.checkpoint.inherited.items())
        found = list(find_gaps((*runs, *inherited), self.checkpoint.heads, horizon))
        for day, counts in self.checkpoint.seals.items():
            for number, known in enumerate(counts, 24 * day):
                if known and 3600 * number >= horizon:
                    present = self.hours[number].seals if number in self.hours else 0
                    found += [find_shortfall(number, known, present)] if present < known else []
        unknown_until = self.checkpoint.archive[0] if self.needs_absent_archive(0) else 0
        return [finding for finding in found if finding.first >= unknown_until + 300 * bool(unknown_until)]

    def strange_files(self) -> list[Finding]:
        """Parquet files that a query over the archive would count, under names that are not ours."""
        strange = (file for file in self.files if not file.hours and file.size is not None)
        return [Finding("file_changed", one.modified, one.modified, 1, str(one.version), one.name) for one in strange]

    def may_lack_seal(self, stamp: bytes, minute: int) -> bool:
        """Whether a record that no seal names is from before sealing began, or is waiting for the next seal."""
        if stamp == NO_STAMP:
            if (since := self.checkpoint.sealed_since) is not None:
                return 60 * minute < since
            return self.is_known or not self.site.keys
        writer, number = Stamp.unpacked(stamp)
        if number <= (head := self.heads.get(writer, Head())).number:
            return False
        if number > head.number + head.open and stamp not in self._stamps_asked:
            self._stamps_asked.add(stamp)  # it may have been sealed, or its chain opened, since the snapshot
            hours = changed_hours(self.client, self.tenant, self.site.keys, self._arrivals_seen)
            heads = ((run.writer, run.head) for verified in hours.values() for run in verified.runs)
            self._later_heads = newest_heads((*self._later_heads.items(), *heads))
        head = max(head, self._later_heads.get(writer, head), key=lambda one: one.number)
        return number <= head.number + head.open

    @property
    def is_known(self) -> bool:
        """Whether the tenant is configured, or once was."""
        return self.tenant in self.site.tenants or bool(self.checkpoint.retention)


def verify_hour(
    tenant: str, hour: int, tokens: Iterable[bytes], keys: PublicKeys, vouched: Collection[str] = ()
) -> VerifiedSeals:
    return verify_seals(tokens, lambda seal: seal.is_of(tenant) and hour in seal.hours, keys, vouched)


def changed_hours(
    client: Client, tenant: str, keys: PublicKeys, seen: dict[int, float | None], also: Iterable[int] = ()
) -> dict[int, VerifiedSeals]:
    """The seals in Redis of the hours whose times in the index differ from those `seen`, which it updates."""
    arrivals = store.read_arrivals(client, tenant)
    numbers = {*also, *(number for number, arrival in arrivals.items() if seen.get(number) != arrival)}
    found = store.execute_reads(client, (("HVALS", store.seals_key(tenant, number)) for number in numbers), [])
    seen.clear()
    seen.update(arrivals)
    return {number: verify_hour(tenant, number, tokens, keys) for number, tokens in zip(numbers, found, strict=True)}


def files_of(hours: Iterable[Hour]) -> list[File]:
    return list({file.stem: file for hour in hours for file in hour.files}.values())


class Batch(NamedTuple):
    """Some records as a Check read them."""

    stored: Stored
    sealed: list[bool]
    """For each, whether a seal names its stamp and minute."""
    first_seen: list[bool] | None
    """For each, False if another record has the same id and choice. None if no other can."""
    in_redis: bool
    progress: float


class Check:
    """Reads some hours of one day, from the archive and then from Redis, and compares them with their seals."""

    def __init__(self, snapshot: Snapshot, hours: Sequence[Hour], since: float = 0, until: float = math.inf) -> None:
        """It reads the whole minutes that the time touches."""
        self._snapshot, self._hours = snapshot, hours
        self._first = max(60 * hours[0].number, int(since // 60))
        self._end = math.ceil(min(60 * (hours[-1].number + 1), until / 60))
        self._files = files_of(hours)
        if self._files and snapshot.archive_problem:
            raise ArchiveError(snapshot.archive_problem)
        self._file_findings: list[Finding] = []
        self._seen: dict[int, dict[bytes, set[int]]] = {
            hour.number: {} for hour in hours if sum(bool(file.size) for file in hour.files) + bool(hour.minutes) > 1
        }
        """For the hours that lie in more than one place: under each field, the hashes of its values."""
        self.repeated: set[tuple[int, bool]] = set()
        """The hours in which a record was met again, each with whether that was in Redis."""
        self.seals = dict(zip((hour.number for hour in hours), snapshot.read_seals(hours), strict=True))
        self.shrunk = [hour for hour in hours if len(self.seals[hour.number].seals) < hour.seals]
        """The hours that have fewer seals than in the snapshot."""
        self.checker = Checker(snapshot.may_lack_seal, snapshot.checkpoint.expiry.horizon)
        self.bearing: set[Stamp] = set()
        """The seals that bear on the time."""
        self._minutes = {minute for hour in hours for minute in hour.minutes if self._first <= minute < self._end}
        for hour in hours:
            minutes = range(max(self._first, 60 * hour.number), min(self._end, 60 * (hour.number + 1)))
            for seal in self.seals[hour.number].seals.values():
                if self.checker.expect(seal, minutes.__contains__) or (not seal.parts and seal.time // 60 in minutes):
                    self.bearing.add(seal.stamp)
                if not hour.files:  # its records may have come after the keys were scanned
                    self._minutes.update(part.minute for part in seal.parts if part.minute in minutes)

    def batches(self) -> Iterator[Batch]:
        """Each distinct record once."""
        snapshot, numbers = self._snapshot, self.seals.keys()
        for file in self._files:
            damage = snapshot.archive.damage(file)
            try:
                for stored in snapshot.archive.records(file, 60 * self._first, 60 * self._end) if file.size else ():
                    wanted = [minute // 60 in numbers for minute in minutes_of(stored[0]).tolist()]
                    yield self._batch(subset(stored, wanted), False, 0)
            except DamagedFileError:
                damage = damage or "unsound"
            if damage:
                times = 3600 * file.hours[0], 3600 * file.hours[-1] + 3599
                self._file_findings.append(Finding("file_changed", *times, 1, f"{file.name} {damage}", file.name))
        for stored, progress in store.read_records(snapshot.client, snapshot.tenant, sorted(self._minutes)):
            yield self._batch(stored, True, progress)

    def _batch(self, stored: Stored, in_redis: bool, progress: float) -> Batch:
        first_seen = None
        if self._seen:
            distinct, first_seen = [], []
            for name, value in zip(*stored, strict=True):
                hour = minute_of(name) // 60
                known = self._seen[hour].setdefault(name, set()) if hour in self._seen else set()
                distinct.append(hash(value) not in known)
                if distinct[-1]:
                    first_seen.append(not known)
                else:
                    self.repeated.add((hour, in_redis))
                known.add(hash(value))
            stored = subset(stored, distinct)
        if not in_redis and len(set(stored[0])) < len(stored[0]):  # two writers sealed it, and one file has both
            firsts = dict(zip(reversed(stored[0]), reversed(range(len(stored[0]))), strict=True))
            earlier = first_seen or [True] * len(stored[0])
            first_seen = [earlier[index] and firsts[name] == index for index, name in enumerate(stored[0])]
        return Batch(stored, self.checker.see(*stored), first_seen, in_redis, progress)

    def findings(self) -> list[Finding]:
        """What differs from the seals, once all was read. Raises MovedError if maintenance is the cause."""
        found = list(self.checker.findings(self._snapshot.lost_by_minute))
        lacking = {finding.first // 3600 for finding in found if finding.kind == "removed"}
        for finding in self._file_findings:  # a pair is written seals first, so seals alone may be a write cut short
            [file] = (file for file in self._files if file.name == finding.detail)
            found += [finding] if file.size is not None or lacking.intersection(file.hours) else []
        found += (finding for number, verified in self.seals.items() for finding in verified.findings(number))
        if (found or self.shrunk) and self.has_moved():
            raise MovedError
        for hour in self.shrunk:
            hour.runs = self.seals[hour.number].runs
        return found

    def has_moved(self) -> bool:
        """Whether some of the day has been archived or has expired since the snapshot."""
        snapshot, site, day = self._snapshot, self._snapshot.site, self._hours[0].number // 24
        known = read_published(snapshot.client, snapshot.tenant, site.keys).checkpoints
        now = merge_known(snapshot.tenant, site.keys, site.witness and site.witness.read(snapshot.tenant), known)
        if now.expiry.horizon > max(snapshot.checkpoint.expiry.horizon, 60 * self._first):
            return True
        if not site.archive or snapshot.archive_problem:
            return False
        folder = day_folder(snapshot.tenant, day)
        before = {file.version for file in snapshot.files if file.stem.startswith(folder)}
        return before != {file.version for file in site.archive.files(folder)}


def subset(stored: Stored, wanted: Sequence[bool] | None) -> Stored:
    if wanted is None or all(wanted):
        return stored
    return list(compress(stored[0], wanted)), list(compress(stored[1], wanted))
