"""A selection of records, from Redis and the archive as one, together with what the seals say of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.aggregate import Totals
from dandyroll_gateway.ledger.archive import ArchiveError
from dandyroll_gateway.ledger.checkpoint import Acknowledgement
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.record import VERSION, Page, Stored, UnknownVersionError, page_of, time_of
from dandyroll_gateway.ledger.seals import Finding, VerifiedSeals
from dandyroll_gateway.ledger.selection import EVERYTHING, Selection
from dandyroll_gateway.ledger.snapshot import Catalog, Check, Hour, Site, Snapshot, by_day, subset

Progress = Callable[[float], None]
"""Is told the share that has been read."""

TakeTotals = Callable[[str, Totals, int, int], bool]
"""Is offered a tenant's totals, with their start and length in seconds. Returns whether they replace the records."""

REDIS_ALONE = Site()


def no_progress(share: float) -> None:
    pass


class Found(NamedTuple):
    tenant: str
    finding: Finding
    acknowledgement: Acknowledgement | None


class Reader:
    """The selected tenants' ledgers at one moment."""

    def __init__(
        self, client: Client, selection: Selection = EVERYTHING, site: Site = REDIS_ALONE, *, scan: bool = False
    ) -> None:
        """With `scan` it looks at every key of Redis, however many there are."""
        self.client, self.selection, self.site = client, selection, site
        catalog = Catalog(client, site, selection.tenants, scan=scan)
        self.snapshots = {tenant: catalog.snapshot(tenant) for tenant in catalog.tenants}
        for snapshot in self.snapshots.values():
            if snapshot.needs_absent_archive(selection.since):
                raise ArchiveError(snapshot.archive_problem)

    def hours(self, tenant: str, selection: Selection) -> list[Hour]:
        """Those that the selection's time touches."""
        snapshot, first, end = self.snapshots[tenant], selection.since // 3600, selection.until / 3600
        hours = [hour for number, hour in snapshot.hours.items() if first <= number < end]
        return [hour for hour in hours if not hour.files] if snapshot.archive_problem else hours

    def spans(self) -> Iterator[tuple[float, float]]:
        """For each hour that may have selected records, times between which they lie."""
        since, until = self.selection.since, self.selection.until
        for hour in (hour for tenant in self.snapshots for hour in self.hours(tenant, self.selection)):
            if hour.summary:
                span = hour.summary.span
            elif hour.files:
                span = 3600 * hour.number, 3600 * hour.number + 3599.999
            else:
                span = (60 * min(hour.minutes), 60 * max(hour.minutes) + 59.999) if hour.minutes else None
            if span and span[0] < until and span[1] >= since:
                yield max(span[0], since), min(span[1], until)

    @property
    def seconds(self) -> float:
        """No two of the records are further apart."""
        firsts, lasts = zip(*list(self.spans()) or [(0, 0)], strict=True)
        return float(60 * (max(lasts) // 60 - min(firsts) // 60 + 1))

    @property
    def summarised(self) -> int:
        """About how many records of the range have been summarised."""
        hours = (hour for tenant in self.snapshots for hour in self.hours(tenant, self.selection))
        return sum(sum(hour.summary.statuses.values()) for hour in hours if hour.summary)

    def lost(self) -> Iterator[tuple[str, float, int]]:
        """The tenant, time and number of the records that the gateway reported as lost."""
        unknown = store.read_losses(self.client, store.lost_key(store.UNKNOWN_TENANT))
        losses = {tenant: snapshot.losses for tenant, snapshot in self.snapshots.items()}
        for tenant, counts in (losses | {store.UNKNOWN_TENANT: unknown}).items():
            for name, count in counts.items():
                if self.selection.since <= time_of(name) < self.selection.until:
                    yield tenant, time_of(name), count


class Reading:
    """Reads records, always checking them, and keeps what it found. Its counts are of whole minutes, unfiltered."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.seals = self.sealed = self.unsealed = self.in_totals = 0
        self.unreadable: list[tuple[str, float]] = []
        """The tenant and time of each record that is damaged."""
        self.on_seals: Callable[[VerifiedSeals], None] = lambda verified: None
        self.on_repeats: Callable[[str, Stored], None] = lambda tenant, stored: None
        """Is given the records that have the id of an earlier one, which a copied state folder can cause."""
        self._later_version: int | None = None
        self._found: dict[str, dict[str, Finding]] = defaultdict(dict)
        self._hours_read: set[tuple[str, int]] = set()

    def pages(
        self,
        progress: Progress = no_progress,
        take_totals: TakeTotals | None = None,
        window: Selection | None = None,
    ) -> Iterator[Page]:
        """The selected records, tenant by tenant and roughly oldest first.

        A `window` narrows the selection. The totals of an hour that it cuts are then offered too, to rule it out.
        """
        reader, selection = self.reader, window or self.reader.selection
        work = [(tenant, *day) for tenant in reader.snapshots for day in by_day(reader.hours(tenant, selection))]
        for done, (tenant, day, hours) in enumerate(work):
            if take_totals:
                taken = self._offer_totals(
                    reader.snapshots[tenant], day, hours, EVERYTHING if window else selection, take_totals
                )
                hours = [hour for hour in hours if hour.number not in taken]
            if check := self._begin_check(tenant, hours, selection):
                for page, share in self._read(reader.snapshots[tenant], check, selection):
                    if len(page.rows):
                        yield page
                    progress((done + share) / len(work))

    def _begin_check(self, tenant: str, hours: list[Hour], selection: Selection) -> Check | None:
        """If maintenance has moved the hours since the snapshot, as during a long export, it takes a new one."""
        reader, check = self.reader, None
        for is_last_try in (False, True):
            snapshot = reader.snapshots[tenant]
            if not (hours := [snapshot.hours[hour.number] for hour in hours if hour.number in snapshot.hours]):
                return None
            check = Check(snapshot, hours, selection.since, selection.until)
            if is_last_try or not (check.shrunk and check.has_moved()):
                break
            reader.snapshots[tenant] = Catalog(reader.client, reader.site, [tenant]).snapshot(tenant)
        return check

    def _offer_totals(
        self, snapshot: Snapshot, day: int, hours: list[Hour], selection: Selection, take: TakeTotals
    ) -> set[int]:
        """Returns the hours that need not be read. One with an acknowledged finding must be, so that it shows."""
        acknowledged = snapshot.acknowledged.hours
        whole = {
            hour.number: hour.summary
            for hour in hours
            if hour.summary and selection.includes(3600 * hour.number, 3600) and hour.number not in acknowledged
        }
        taken = {number for number, summary in whole.items() if not summary.statuses and not summary.findings}
        summary, tenant = snapshot.summaries.get(day), snapshot.tenant
        if summary and summary.totals and whole.keys() == summary.hours.keys():
            [totals] = snapshot.read_totals(day, [summary.totals])
            taken = set(whole) if totals and take(tenant, totals, 86_400 * day, 86_400) else taken
        digests = {number: one.totals for number, one in whole.items() if one.totals and number not in taken}
        for number, totals in zip(digests, snapshot.read_totals(day, list(digests.values())), strict=True):
            if totals and take(tenant, totals, 3600 * number, 3600):
                taken.add(number)
        self.in_totals += sum(sum(whole[number].statuses.values()) for number in taken)
        return taken

    def _read(self, snapshot: Snapshot, check: Check, selection: Selection) -> Iterator[tuple[Page, float]]:
        tenant = snapshot.tenant
        for verified in check.seals.values():
            self.on_seals(verified)
        for batch in check.batches():
            if batch.first_seen and not all(batch.first_seen):
                self.on_repeats(tenant, subset(batch.stored, [not first for first in batch.first_seen]))
            page, unreadable = page_of(tenant, *subset(batch.stored, batch.first_seen))
            for name, value in unreadable:
                if selection.since <= time_of(name) < selection.until:
                    self.unreadable.append((tenant, time_of(name)))
                    self._later_version = value[0] if value and value[0] > VERSION else self._later_version
            yield page.where(selection.among(page)), batch.progress
        self._found[tenant] |= {finding.subject: finding for finding in check.findings()}
        self._hours_read.update((tenant, number) for number in check.seals if selection.includes(3600 * number, 3600))
        sealed, unsealed = check.checker.counts()
        self.seals += len(check.bearing)
        self.sealed += sealed
        self.unsealed += unsealed

    def findings(self) -> list[Found]:
        """All that is known to differ from the seals in the selection's time, whether it was read now or earlier."""
        result: list[Found] = []
        selection = self.reader.selection
        for tenant, snapshot in self.reader.snapshots.items():
            unread = (hour for hour in snapshot.hours.values() if (tenant, hour.number) not in self._hours_read)
            known = {one.subject: one for hour in unread if hour.summary for one in hour.summary.findings}
            found = [*(known | self._found[tenant]).values(), *snapshot.chain_findings(), *snapshot.strange_files()]
            result += (Found(tenant, finding, snapshot.acknowledged(finding)) for finding in found)
        result = [one for one in result if one.finding.last >= selection.since and one.finding.first < selection.until]
        if self._later_version and not result:
            raise UnknownVersionError(self._later_version)
        return result


def without_echoes(findings: Iterable[Found]) -> list[Found]:
    """Leaves out an hour's shortfall of seals where a gap in a chain tells the same more exactly."""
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
