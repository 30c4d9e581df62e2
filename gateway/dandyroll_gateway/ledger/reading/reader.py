"""Reads records from Redis and the archive as one, and always checks them against their seals.

A Reader holds the selected tenants' snapshots. A ReadPass goes through them, with a DayCheck for each day.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dandyroll_gateway.ledger.reading.snapshot import Hour, Inventory, Site, Snapshot, by_day, files_of
from dandyroll_gateway.ledger.records.aggregate import Totals
from dandyroll_gateway.ledger.records.record import (
    VERSION,
    Page,
    Stored,
    UnknownVersionError,
    field_of,
    in_hours,
    minute_of,
    page_of,
    subset,
    time_of,
)
from dandyroll_gateway.ledger.records.selection import EVERYTHING, Selection
from dandyroll_gateway.ledger.seals import Checker, Finding, Stamp, VerifiedSeals, sha256
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.archive import ArchiveError, DamagedFileError, day_folder
from dandyroll_gateway.ledger.storage.checkpoint import Acknowledgement, read_horizon
from dandyroll_gateway.ledger.storage.connection import Client

Progress = Callable[[float], None]
"""Called with the share that has been read."""

TakeTotals = Callable[[str, Totals, int, int], bool]
"""Called with a tenant's totals, their start and their length in seconds. Returns whether they replace the records."""

REDIS_ALONE = Site()


def no_progress(share: float) -> None:
    pass


class MovedError(Exception):
    def __init__(self) -> None:
        super().__init__("records were archived or expired while they were being read; try again")


class Found(NamedTuple):
    tenant: str
    finding: Finding
    acknowledgement: Acknowledgement | None


class Reader:
    """The selected tenants' ledgers at one moment."""

    def __init__(
        self, client: Client, selection: Selection = EVERYTHING, site: Site = REDIS_ALONE, *, scan: bool = False
    ) -> None:
        """Take the snapshots. With `scan`, look at every key of Redis, however many there are."""
        self.client, self.selection, self.site = client, selection, site
        inventory = Inventory(client, site, selection.tenants, scan=scan)
        self.snapshots = {tenant: inventory.snapshot(tenant) for tenant in inventory.tenants}
        for snapshot in self.snapshots.values():
            if snapshot.needs_absent_archive(selection.since):
                raise ArchiveError(snapshot.archive_problem)

    def hours(self, tenant: str, selection: Selection) -> list[Hour]:
        """Return the tenant's hours that the selection's time touches."""
        snapshot, first, end = self.snapshots[tenant], selection.since // 3600, selection.until / 3600
        return [hour for number, hour in snapshot.hours.items() if first <= number < end and snapshot.can_read(hour)]

    def spans(self) -> Iterator[tuple[float, float]]:
        """Yield, for each hour that may have selected records, times between which they lie."""
        since, until = self.selection.since, self.selection.until
        for hour in (hour for tenant in self.snapshots for hour in self.hours(tenant, self.selection)):
            if hour.summary:
                span = hour.summary.span
            else:
                minutes = hour.all_minutes if hour.files else hour.minutes
                span = (60 * min(minutes), 60 * max(minutes) + 59.999) if minutes else None
            if span and span[0] < until and span[1] >= since:
                yield max(span[0], since), min(span[1], until)

    @property
    def seconds(self) -> float:
        """The length of the whole minutes that the selected records may span."""
        firsts, lasts = zip(*list(self.spans()) or [(0, 0)], strict=True)
        return float(60 * (max(lasts) // 60 - min(firsts) // 60 + 1))

    @property
    def summarised(self) -> int:
        """About how many records of the range have been summarised."""
        hours = (hour for tenant in self.snapshots for hour in self.hours(tenant, self.selection))
        return sum(hour.summary.records for hour in hours if hour.summary)

    def lost(self) -> Iterator[tuple[str, float, int]]:
        """Yield the tenant, time and number of the records that the gateway reported as lost."""
        losses = {tenant: snapshot.losses for tenant, snapshot in self.snapshots.items()}
        losses[store.UNKNOWN_TENANT] = store.read_losses(self.client, store.lost_key(store.UNKNOWN_TENANT))
        for tenant, counts in losses.items():
            for name, count in counts.items():
                if self.selection.since <= time_of(name) < self.selection.until:
                    yield tenant, time_of(name), count

    def request(self, request_id: str) -> tuple[Page, list[str]] | None:
        """Return the records of one request in the selection's time, and what the seals say of each."""
        first = field_of(request_id, 0)
        for tenant, snapshot in self.snapshots.items():
            if hours := self.hours(tenant, self.selection):
                check = DayCheck(snapshot, hours, time_of(first), time_of(first) + 0.0005)
                records = (record for chunk in check.chunks() for record in chunk.page.stored())
                found = dict(sorted((field, value) for field, value in records if field[:-2] == first[:-2]))
                check.findings()  # which raises if maintenance has moved them
                if found:
                    page, _ = page_of(tenant, list(found), list(found.values()))
                    return page, [check.checker.state_of(*record) for record in found.items()]
        return None


class ReadPass:
    """One pass over a reader's records, and what it found. Its counts are of whole minutes, before any filter."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.seals = self.sealed = self.unsealed = self.in_totals = 0
        self.unreadable: list[tuple[str, float]] = []
        """The tenant and time of each record that is damaged."""
        self.on_seals: Callable[[VerifiedSeals], None] = lambda verified: None
        self.on_repeats: Callable[[str, Stored], None] = lambda tenant, stored: None
        """Called with the records that have the id of an earlier one, which a copied state folder can cause."""
        self._later_version: int | None = None
        self._found: dict[str, dict[str, Finding]] = defaultdict(dict)
        self._hours_read: dict[str, set[int]] = defaultdict(set)

    def pages(
        self, progress: Progress = no_progress, take_totals: TakeTotals | None = None, window: Selection | None = None
    ) -> Iterator[Page]:
        """Yield the selected records, tenant by tenant and roughly oldest first.

        A `window` narrows the selection. The totals of an hour that it cuts are then offered too, to rule it out.
        """
        reader, selection = self.reader, window or self.reader.selection
        work = [(tenant, *day) for tenant in reader.snapshots for day in by_day(reader.hours(tenant, selection))]
        for done, (tenant, day, hours) in enumerate(work):
            if take_totals:
                hours = self._offer_totals(tenant, day, hours, EVERYTHING if window else selection, take_totals)
            check = self._check_of(tenant, hours, selection)
            if check and check.shrunk and check.has_moved():  # as happens during a long export
                reader.snapshots[tenant] = Inventory(reader.client, reader.site, [tenant]).snapshot(tenant)
                check = self._check_of(tenant, hours, selection)
            for page, share in self._read(tenant, check, selection) if check else ():
                if len(page.rows):
                    yield page
                progress((done + share) / len(work))

    def _offer_totals(
        self, tenant: str, day: int, hours: list[Hour], within: Selection, take: TakeTotals
    ) -> list[Hour]:
        """Offer the day's totals, or else each hour's, and return the hours that must still be read."""
        snapshot = self.reader.snapshots[tenant]
        shown = snapshot.acknowledged_hours  # these are read, so that their findings show
        whole = {
            hour.number: hour.summary
            for hour in hours
            if hour.summary and within.includes(3600 * hour.number, 3600) and hour.number not in shown
        }
        taken = {number for number, summary in whole.items() if not summary.statuses and not summary.findings}
        if (summary := snapshot.summaries.get(day)) and summary.totals and whole.keys() == summary.hours.keys():
            [totals] = snapshot.read_totals(day, [summary.totals])
            if totals and take(tenant, totals, 86_400 * day, 86_400):
                taken = set(whole)
        digests = {number: one.totals for number, one in whole.items() if one.totals and number not in taken}
        for number, totals in zip(digests, snapshot.read_totals(day, list(digests.values())), strict=True):
            if totals and take(tenant, totals, 3600 * number, 3600):
                taken.add(number)
        self.in_totals += sum(whole[number].records for number in taken)
        return [hour for hour in hours if hour.number not in taken]

    def _check_of(self, tenant: str, hours: list[Hour], selection: Selection) -> "DayCheck | None":
        """Return a check of these hours as the latest snapshot has them, or None if it has none of them."""
        snapshot = self.reader.snapshots[tenant]
        hours = [snapshot.hours[hour.number] for hour in hours if hour.number in snapshot.hours]
        return DayCheck(snapshot, hours, selection.since, selection.until) if hours else None

    def _read(self, tenant: str, check: "DayCheck", selection: Selection) -> Iterator[tuple[Page, float]]:
        for verified in check.seals.values():
            self.on_seals(verified)
        for chunk in check.chunks():
            if chunk.repeats[0]:
                self.on_repeats(tenant, chunk.repeats)
            for name, value in chunk.unreadable:
                if selection.since <= time_of(name) < selection.until:
                    self.unreadable.append((tenant, time_of(name)))
                    if value and value[0] > VERSION:
                        self._later_version = value[0]
            yield chunk.page.where(selection.among(chunk.page)), chunk.progress
        self._found[tenant] |= {finding.subject: finding for finding in check.findings()}
        self._hours_read[tenant].update(number for number in check.seals if selection.includes(3600 * number, 3600))
        sealed, unsealed = check.checker.counts()
        self.seals += len(check.seals_in_range)
        self.sealed += sealed
        self.unsealed += unsealed

    def findings(self) -> list[Found]:
        """Return all that is known to differ from the seals in the selection's time, found now or earlier."""
        selection = self.reader.selection
        found = [
            Found(tenant, finding, snapshot.acknowledgement_of(finding))
            for tenant, snapshot in self.reader.snapshots.items()
            for finding in snapshot.findings(self._found[tenant], self._hours_read[tenant])
            if finding.last >= selection.since and finding.first < selection.until
        ]
        if self._later_version and not found:
            raise UnknownVersionError(self._later_version)
        return found


def without_echoes(findings: Iterable[Found]) -> list[Found]:
    """Leave out an hour's shortfall of seals where a gap in a chain tells the same more exactly."""
    findings = list(findings)
    gaps = [one for one in findings if one.finding.kind == "seals_removed" and one.finding.detail]

    def is_echo(found: Found) -> bool:
        return (found.finding.kind, found.finding.detail) == ("seals_removed", "") and any(
            (gap.tenant, gap.acknowledgement) == (found.tenant, found.acknowledgement)
            and gap.finding.first <= found.finding.last + 300
            and found.finding.first <= gap.finding.last
            for gap in gaps
        )

    return [found for found in findings if not is_echo(found)]


class Chunk(NamedTuple):
    """Some records as a DayCheck read them."""

    page: Page
    unreadable: list[tuple[bytes, bytes]]
    repeats: Stored
    """The records that have the id and choice of an earlier one. They are checked, but left out of the page."""
    fields: list[bytes]
    sealed: list[bool]
    """For each of `fields` (readable, unreadable and repeated alike), whether a seal names its stamp and minute."""
    in_redis: bool
    progress: float


class DayCheck:
    """Reads some hours of one day, from the archive and then from Redis, and compares them with their seals."""

    def __init__(self, snapshot: Snapshot, hours: Sequence[Hour], since: float = 0, until: float = math.inf) -> None:
        """Prepare to read the whole minutes that the time from `since` to `until` touches."""
        self._snapshot, self._day, self._files = snapshot, hours[0].number // 24, files_of(hours)
        if not all(map(snapshot.can_read, hours)):
            raise ArchiveError(snapshot.archive_problem)
        self._first = max(60 * hours[0].number, int(since // 60))
        self._end = math.ceil(min(60 * (hours[-1].number + 1), until / 60))
        self._damage: dict[str, str | None] = {}
        self._scattered = {one.number for one in hours if sum(bool(f.size) for f in one.files) + bool(one.minutes) > 1}
        self._seen: dict[bytes, set[int]] = defaultdict(set)
        """In the scattered hours, which lie in more than one place: under each field, the hashes of its values."""
        self.copies: set[tuple[int, bool]] = set()
        """Pairs of an hour and `in_redis`, one for each place where an exact copy of a record was met."""
        self.seals = snapshot.read_seals(hours)
        self.shrunk = [hour for hour in hours if len(self.seals[hour.number].seals) < hour.seals]
        """The hours that have fewer seals than in the snapshot."""
        self.checker = Checker(snapshot.may_lack_seal, snapshot.checkpoint.expiry.horizon)
        self.seals_in_range: set[Stamp] = set()
        self._minutes = {minute for hour in hours for minute in hour.minutes if self._first <= minute < self._end}
        for hour in hours:
            minutes = range(max(self._first, 60 * hour.number), min(self._end, 60 * (hour.number + 1)))
            for seal in self.seals[hour.number].seals.values():
                if self.checker.expect(seal, minutes.__contains__) or (not seal.parts and seal.time // 60 in minutes):
                    self.seals_in_range.add(seal.stamp)
                if not hour.files:  # its records may have come after the keys were scanned
                    self._minutes.update(part.minute for part in seal.parts if part.minute in minutes)

    def chunks(self) -> Iterator[Chunk]:
        """Yield each record once, though a move that was cut short may have left it in two places."""
        snapshot = self._snapshot
        for file in self._files:
            self._damage[file.stem] = snapshot.archive.damage(file)
            try:
                for stored in snapshot.archive.records(file, 60 * self._first, 60 * self._end):
                    yield self._chunk(in_hours(stored, self.seals), in_redis=False, progress=0)
            except DamagedFileError:
                self._damage[file.stem] = self._damage[file.stem] or "unsound"
        for stored, progress in store.read_records(snapshot.client, snapshot.tenant, sorted(self._minutes)):
            yield self._chunk(stored, in_redis=True, progress=progress)

    def _chunk(self, stored: Stored, *, in_redis: bool, progress: float) -> Chunk:
        firsts, repeats = stored, (list[bytes](), list[bytes]())
        # A file holds a field twice if two writers sealed the record.
        if self._scattered or (not in_redis and len(set(stored[0])) < len(stored[0])):
            distinct, is_first, seen_here = [], [], defaultdict[bytes, set[int]](set)
            for name, value in zip(*stored, strict=True):
                hour = minute_of(name) // 60
                known = (self._seen if hour in self._scattered else seen_here)[name]
                distinct.append(hour not in self._scattered or hash(value) not in known)
                if distinct[-1]:
                    is_first.append(not known)
                else:
                    self.copies.add((hour, in_redis))
                known.add(hash(value))
            stored = subset(stored, distinct)
            firsts, repeats = subset(stored, is_first), subset(stored, [not first for first in is_first])
        page, unreadable = page_of(self._snapshot.tenant, *firsts)
        return Chunk(page, unreadable, repeats, stored[0], self.checker.see(*stored), in_redis, progress)

    def findings(self) -> list[Finding]:
        """Return what differs from the seals, once all was read. Raises MovedError if maintenance is the cause."""
        found = list(self.checker.findings(self._snapshot.lost_by_minute))
        acknowledged = self._snapshot.acknowledgement_of
        lacking = {one.first // 3600 for one in found if one.kind == "removed" and not acknowledged(one)}
        for file in self._files:
            if damage := self._damage.get(file.stem):
                times = 3600 * file.hours[0], 3600 * file.hours[-1] + 3599
                finding = Finding("file_changed", *times, 1, f"{file.name} {damage}", file.name)
                # A pair is written seals first. Unless records are newly lacking, seals alone are a write cut short.
                if file.size is not None or lacking.intersection(file.hours) or acknowledged(finding):
                    found.append(finding)
        for number, verified in self.seals.items():
            start = 3600 * number
            found += (Finding("seal_forged", start, start + 3599, 1, sha256(token)) for token in verified.forged)
        if (found or self.shrunk) and self.has_moved():
            raise MovedError
        for hour in self.shrunk:
            hour.runs = self.seals[hour.number].runs
        return found

    def has_moved(self) -> bool:
        """Return whether some of the day has been archived or has expired since the snapshot."""
        snapshot, site = self._snapshot, self._snapshot.site
        horizon = read_horizon(snapshot.client, snapshot.tenant, site.keys, site.state_folder)
        if horizon > max(snapshot.checkpoint.expiry.horizon, 60 * self._first):
            return True
        if not site.archive or snapshot.archive_problem:
            return False
        folder = day_folder(snapshot.tenant, self._day)
        before = {file.version for file in snapshot.files if file.stem.startswith(folder)}
        return before != {file.version for file in site.archive.files(folder)}
