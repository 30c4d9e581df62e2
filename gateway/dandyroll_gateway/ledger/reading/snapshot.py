"""One tenant's ledger at one moment: where each hour's records and seals lie, and what is known of them already.

Summaries and their totals are a cache. An hour's summary is used only while the hour is as it was then, and otherwise
the hour is read.
"""

import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import ClassVar, Self

from msgspec import Struct

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.aggregate import LAYOUT, Totals
from dandyroll_gateway.ledger.records.record import minute_of
from dandyroll_gateway.ledger.seals import (
    NO_STAMP,
    Finding,
    Head,
    Run,
    Seal,
    Stamp,
    VerifiedSeals,
    find_gaps,
    newest_heads,
    sha256,
    verify_hour,
)
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.archive import (
    Archive,
    ArchiveContents,
    ArchiveError,
    FilePair,
    not_mounted,
    unpack_seals,
)
from dandyroll_gateway.ledger.storage.checkpoint import (
    Acknowledgement,
    Checkpoint,
    count_seals,
    merge_known,
    read_published,
    read_witness,
    witnessed_tenants,
)
from dandyroll_gateway.ledger.storage.connection import Client
from dandyroll_gateway.ledger.storage.legacy import Legacy
from dandyroll_policies.config import tenant_files
from dandyroll_policies.settings import Settings

CHEAP_SCAN = 50_000
"""A Redis with no more keys than this is scanned at every reading, so that no index is relied on."""


@dataclass(frozen=True)
class Site:
    """What a replica knows of the ledger outside Redis."""

    keys: signing.PublicKeys = field(default_factory=dict)
    """If there are none, no signature is checked."""
    state_folder: Path | None = None
    archive: Archive | None = None
    tenants: frozenset[str] = frozenset()
    """The tenants that are configured."""

    @classmethod
    def of(cls, folder: Path, settings: Settings) -> Self:
        archive = Archive(settings.archive.url, folder) if settings.archive else None
        tenants = frozenset(path.stem for path in tenant_files(folder))
        return cls(signing.trusted_keys(folder / "keys"), folder / settings.state, archive, tenants)


ChangeMarker = tuple[float | None, int, int]
"""What changes whenever an hour does: its time in the index, its number of seals in Redis, and its lost records."""


class HourSummary(Struct, array_like=True):
    """What maintenance found when it last checked an hour."""

    version: ChangeMarker
    runs: list[Run]
    statuses: dict[str, int] = {}
    span: tuple[float, float] | None = None
    """The times of its first and last record."""
    totals: str = ""
    """The digest of its totals. An hour with a finding or with an unsealed record has none, and is always read."""
    findings: list[Finding] = []
    unsealed: int = 0
    waiting: list[str] = []
    """The writers that have yet to seal some of its records."""
    seals_to_move: bool = False
    records_to_move: bool = False
    """Whether Redis has seals, and sealed records, that the archive can take."""
    repeats: bool = False
    """Whether two files of the archive hold the same record."""

    @property
    def records(self) -> int:
        return sum(self.statuses.values())


class DaySummary(Struct):
    """The summaries of one day's hours, and the archive's files at the time."""

    TYP: ClassVar[str] = "dandyroll-summary"

    tenant: str
    day: int
    layout: int
    files: list[tuple[str, int | None, bool]]
    hours: dict[int, HourSummary]
    totals: str = ""
    """The digest of the whole day's totals."""

    @property
    def digests(self) -> list[str]:
        return list(filter(None, (self.totals, *(hour.totals for hour in self.hours.values()))))


@dataclass(slots=True)
class Hour:
    """Where one hour's records and seals lie."""

    number: int
    """Counted from 1970."""
    arrival: float | None
    """The time of the last write to it, by Redis's index."""
    seals_in_redis: int
    files: Sequence[FilePair]
    minutes: Collection[int] = ()
    """The minutes that may have records in Redis."""
    summary: HourSummary | None = None
    """None if there is none, or the hour has changed since."""
    runs: Sequence[Run] = ()

    @property
    def all_minutes(self) -> range:
        return range(60 * self.number, 60 * (self.number + 1))

    @property
    def seals(self) -> int:
        return sum(run.head.number - run.first + 1 for run in self.runs)

    @property
    def is_empty(self) -> bool:
        """Whether it was checked, and has no record, seal or finding."""
        summary = self.summary
        return summary is not None and not (self.runs or summary.statuses or summary.findings or summary.unsealed)


def by_day(hours: Iterable[Hour]) -> Iterator[tuple[int, list[Hour]]]:
    """Group hours that are in order."""
    return ((day, list(group)) for day, group in groupby(hours, lambda hour: hour.number // 24))


def files_of(hours: Iterable[Hour]) -> list[FilePair]:
    return list({file.stem: file for hour in hours for file in hour.files}.values())


class Inventory:
    """Finds the tenants of a ledger, lists their keys and files once, and takes their snapshots."""

    def __init__(self, client: Client, site: Site, tenants: Collection[str] = (), *, scan: bool = False) -> None:
        """It covers all tenants unless some are named. With `scan` it looks at every key of Redis."""
        self._client, self._site = client, site
        self.tenants = sorted(filter(store.is_tenant, set(tenants)))
        self.listing = site.archive.listing(self.tenants) if site.archive else ArchiveContents({}, set())
        self._keys = None
        if scan or client.dbsize() <= CHEAP_SCAN:
            self._keys = store.scan_keys(client, self.tenants[0] if len(self.tenants) == 1 else "*")
        if not tenants:
            known = store.read_tenants(client).union(
                site.tenants, witnessed_tenants(site.state_folder), self._keys or ()
            )
            self.tenants = sorted({*filter(store.is_tenant, known), *self.listing.files})

    def snapshot(self, tenant: str) -> "Snapshot":
        """Take a snapshot. If it seems to lack seals, an index may be wrong or a move under way, so take another."""
        client, site = self._client, self._site
        first = Snapshot(client, tenant, site, self.listing, None if self._keys is None else self._keys[tenant])
        is_unlisted = self._keys is None and not first.hours and not first.checkpoint.time
        if not is_unlisted and all(map(first.acknowledgement_of, first.missing_seals())):
            return first
        listing = site.archive.listing([tenant]) if site.archive else self.listing
        self._keys = store.scan_keys(client)
        return Snapshot(client, tenant, site, listing, self._keys[tenant])


class Snapshot:
    """A tenant's checkpoint, losses, summaries and hours. It reads no record."""

    def __init__(
        self, client: Client, tenant: str, site: Site, listing: ArchiveContents, keys: store.TenantKeys | None
    ) -> None:
        """Without scanned `keys`, it relies on the index of hours."""
        self.client, self.tenant, self.site, started = client, tenant, site, time.monotonic()
        # The checkpoint is read first, so that it never knows of more than the rest can show.
        witness = read_witness(site.state_folder, tenant)
        self.published = read_published(client, tenant, site.keys)
        self.legacy = legacy = Legacy(client, tenant, site.state_folder)
        if legacy.exists:
            keys = keys or store.scan_keys(client, tenant)[tenant]
            legacy.read(site.keys, keys.blobs)
        self.checkpoint = merge_known(tenant, site.keys, witness, self.published.checkpoints + legacy.checkpoints)
        self.witnessed = bool(witness) or legacy.witnessed
        self.losses = store.read_losses(client, store.lost_key(tenant)) | legacy.losses
        self.lost_by_minute, self._lost_by_hour = Counter[int](), Counter[int]()
        for name, count in self.losses.items():
            self.lost_by_minute[minute_of(name)] += count
            self._lost_by_hour[minute_of(name) // 60] += count

        self.summary_tokens = store.read_hash(client, store.summaries_key(tenant))
        self.summaries: dict[int, DaySummary] = {}
        for token in self.summary_tokens.values():
            summary = (
                signing.parse_trusted(token, DaySummary, site.keys) if site.keys else signing.parse(token, DaySummary)
            )
            if summary and (summary.tenant, summary.layout) == (tenant, LAYOUT):
                self.summaries[summary.day] = summary
        self.archive_problem = self._archive_problem(listing)
        self.files = listing.files.get(tenant, [])
        if self.archive_problem:
            self.files = [FilePair(*version) for summary in self.summaries.values() for version in summary.files]
        self.hours = self._find_hours(keys)
        self._follower, self._stamps_asked = Follower(tenant, self.hours.values()), set[bytes]()
        self._later_heads: dict[str, Head] = {}

        # Where no summary speaks for an hour's seals, they are read.
        for _, hours in by_day(hour for hour in self.hours.values() if not hour.summary or hour.summary.findings):
            for hour, verified in zip(hours, self.read_seals(hours).values(), strict=True):
                if hour.summary and hour.summary.runs != verified.runs:
                    hour.summary = None
                hour.runs = verified.runs
        self.seconds_taken = time.monotonic() - started

    def _archive_problem(self, listing: ArchiveContents) -> str | None:
        """Return why the tenant's archive cannot be read, if it cannot."""
        until, archive_id = self.checkpoint.archive
        if until and not self.site.archive:
            return f"some records of {self.tenant} are archived, and dandyroll.yaml names no `archive`"
        is_ours = archive_id in listing.ids if archive_id else self.tenant in listing.files
        if listing.error or is_ours or until <= self.checkpoint.expiry.before:
            return listing.error
        return not_mounted(archive_id, self.tenant)

    def _find_hours(self, keys: store.TenantKeys | None) -> dict[int, Hour]:
        """Return every hour that the index, the scan, the archive or a summary knows of, in order."""
        arrivals = self.legacy.arrivals | store.read_arrivals(self.client, self.tenant)
        in_redis = {*arrivals, *(keys.minutes if keys else ()), *self.legacy.seals}
        files, versions = defaultdict(list), defaultdict(set)
        for file in self.files:
            versions[file.hours.start // 24].add(file.version)
            for number in file.hours:
                files[number].append(file)
        summarised: dict[int, HourSummary] = {}
        for day, summary in self.summaries.items():
            changed = {number for version in versions[day] ^ set(summary.files) for number in FilePair(*version).hours}
            summarised |= {number: hour for number, hour in summary.hours.items() if number not in changed}
            in_redis.update(number for number, hour in summary.hours.items() if hour.version[0] is not None)
        commands = (("HLEN", store.seals_key(self.tenant, number)) for number in in_redis)
        seals = dict(zip(in_redis, store.execute_reads(self.client, commands, 0), strict=True))

        hours = {}
        for number in sorted({*in_redis, *files}):
            hour = hours[number] = Hour(number, arrivals.get(number), seals.get(number, 0), files.get(number, ()))
            if number in in_redis:
                hour.minutes = keys.minutes.get(number, ()) if keys else hour.all_minutes
            is_unindexed = hour.arrival is None and hour.minutes  # so records may have come unnoticed
            known = summarised.get(number)
            if known and known.version == self.version_of(hour) and not is_unindexed and not self.legacy.exists:
                hour.summary, hour.runs = known, known.runs
        return hours

    def version_of(self, hour: Hour) -> ChangeMarker:
        return hour.arrival, hour.seals_in_redis, self._lost_by_hour.get(hour.number, 0)

    @property
    def archive(self) -> Archive:
        if self.archive_problem or not self.site.archive:
            raise ArchiveError(self.archive_problem)
        return self.site.archive

    def can_read(self, hour: Hour) -> bool:
        return not (hour.files and self.archive_problem)

    def needs_absent_archive(self, since: float = 0) -> bool:
        """Return whether the archive cannot be read, and holds records from that time on."""
        return bool(self.archive_problem) and self.checkpoint.archive[0] > max(since, self.checkpoint.expiry.before)

    def read_seals(self, hours: Sequence[Hour]) -> dict[int, VerifiedSeals]:
        """Read and verify each hour's seals, wherever they lie."""
        tokens = {hour.number: list(self.legacy.seals.get(hour.number, ())) for hour in hours}
        listed = [hour.number for hour in hours if hour.minutes or hour.seals_in_redis or hour.arrival is not None]
        for number, found in store.read_seals(self.client, self.tenant, listed).items():
            tokens[number] += found.values()
        vouched = self.legacy.vouched
        for file in () if self.archive_problem else files_of(hours):
            blob = self.archive.seals(file)
            if sha256(blob) in vouched:
                vouched.update(map(sha256, unpack_seals(blob)))
            for token in unpack_seals(blob):
                seal = signing.parse(token, Seal)  # or else it is a countersignature, which goes to every hour
                for number in seal.hours if seal else file.hours:
                    if number in file.hours and number in tokens:
                        tokens[number].append(token)
        return {hour: verify_hour(self.tenant, hour, found, self.site.keys, vouched) for hour, found in tokens.items()}

    def read_totals(self, day: int, digests: Sequence[str]) -> list[Totals | None]:
        """Return the day's totals with these digests, and None for any that were changed or removed."""
        if not digests:
            return []
        [blobs] = store.execute_reads(self.client, [("HMGET", store.totals_key(self.tenant, day), *digests)])
        return [
            Totals.decode(zlib.decompress(blob)) if blob and sha256(blob)[:32] == digest else None
            for digest, blob in zip(digests, blobs or [None] * len(digests), strict=True)
        ]

    @cached_property
    def heads(self) -> dict[str, Head]:
        """The newest seal of each writer, by the hours or by the checkpoint."""
        runs = (run for hour in self.hours.values() for run in hour.runs)
        return newest_heads((*self.checkpoint.heads.items(), *((run.writer, run.head) for run in runs)))

    @property
    def is_known(self) -> bool:
        """Whether the tenant is configured, or once was."""
        return self.tenant in self.site.tenants or bool(self.checkpoint.retention)

    def may_lack_seal(self, stamp: bytes, minute: int) -> bool:
        """Return whether a record that no seal names is from before sealing began, or is waiting for the next seal."""
        if stamp == NO_STAMP:
            if (since := self.checkpoint.sealed_since) is not None:
                return 60 * minute < since
            return self.is_known or not self.site.keys
        writer, number = Stamp.unpacked(stamp)
        if number <= (head := self.heads.get(writer, Head())).number:
            return False
        if number > head.number + head.open and stamp not in self._stamps_asked:
            self._stamps_asked.add(stamp)  # it may have been sealed, or its chain opened, since the snapshot
            news = self._follower.news(self.client, self.site.keys)
            self._later_heads = newest_heads((*self._later_heads.items(), *news.heads.items()))
        head = max(head, self._later_heads.get(writer, head), key=lambda one: one.number)
        return number <= head.number + head.open

    def findings(self, fresh: Mapping[str, Finding] = {}, hours_read: Container[int] = ()) -> list[Finding]:
        """Return all that is known to differ from the seals. In the `hours_read`, only the `fresh` findings count.

        A Parquet file under a name that is not ours is a finding too, since a query over the archive would count it.
        """
        summaries = (hour.summary for hour in self.hours.values() if hour.summary and hour.number not in hours_read)
        by_subject = {finding.subject: finding for summary in summaries for finding in summary.findings} | dict(fresh)
        strange = (file for file in self.files if not file.hours and file.size is not None)
        files = (Finding("file_changed", one.modified, one.modified, 1, str(one.version), one.name) for one in strange)
        return [*by_subject.values(), *self.missing_seals(), *files]

    def missing_seals(self) -> list[Finding]:
        """Find the seals that are gone: from a chain, or from an hour that is known to have had more."""
        checkpoint, horizon = self.checkpoint, self.checkpoint.expiry.horizon
        runs = (run for hour in self.hours.values() for run in hour.runs)
        inherited = (Run(writer, 1, head.began, head) for writer, head in checkpoint.inherited.items())
        found = list(find_gaps((*runs, *inherited), checkpoint.heads, horizon))
        for day, counts in checkpoint.seals.items():
            for number, known in enumerate(counts, 24 * day):
                if known and (start := 3600 * number) >= horizon:
                    gone = known - (self.hours[number].seals if number in self.hours else 0)
                    if gone > 0:
                        subject = f"{number} had {known}"
                        found.append(Finding("seals_removed", start, start + 3599, gone, subject, numbers=(1, gone)))
        unknown_until = checkpoint.archive[0] + 300 if self.needs_absent_archive() else 0  # a seal follows its records
        return [finding for finding in found if finding.first >= unknown_until]

    @cached_property
    def _acknowledged(self) -> dict[str, list[tuple[Finding, Acknowledgement]]]:
        by_subject = defaultdict(list)
        for acknowledgement in self.checkpoint.acknowledgements:
            for finding in acknowledgement.findings:
                by_subject[finding.subject].append((finding, acknowledgement))
        return by_subject

    @cached_property
    def acknowledged_hours(self) -> set[int]:
        return {int(finding.first // 3600) for one in self.checkpoint.acknowledgements for finding in one.findings}

    def acknowledgement_of(self, finding: Finding) -> Acknowledgement | None:
        first, last = finding.numbers
        known = self._acknowledged.get(finding.subject, ())
        return next((one for was, one in known if was.numbers[0] <= first and last <= was.numbers[1]), None)


class Follower:
    """Follows a tenant's newest seals in Redis cheaply, by reading only the hours whose times in the index change."""

    def __init__(self, tenant: str, hours_seen: Iterable[Hour] = ()) -> None:
        self._tenant = tenant
        self._seen: Mapping[int, float | None] = {hour.number: hour.arrival for hour in hours_seen}

    def news(self, client: Client, keys: signing.PublicKeys, also: Iterable[int] = ()) -> Checkpoint:
        """Return a checkpoint of the hours that have changed since the last call, and `also` of these."""
        arrivals = store.read_arrivals(client, self._tenant)
        numbers = {*also, *(number for number, arrival in arrivals.items() if self._seen.get(number) != arrival)}
        found = store.read_seals(client, self._tenant, numbers)
        hours = {number: verify_hour(self._tenant, number, tokens.values(), keys) for number, tokens in found.items()}
        self._seen = arrivals
        counts = count_seals((number, len(verified.seals)) for number, verified in hours.items())
        heads = newest_heads((run.writer, run.head) for verified in hours.values() for run in verified.runs)
        return Checkpoint(self._tenant, verified=True, seals=counts, heads=heads)
