"""A report on the ledger itself: its figures, what has been lost or has expired, and what the seals say."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from dandyroll_gateway.audit import report
from dandyroll_gateway.audit.build import build_report
from dandyroll_gateway.audit.query import filter_for, scope_of
from dandyroll_gateway.audit.report import utc
from dandyroll_gateway.ledger.aggregate import Aggregate, Totals, aggregate, period_for
from dandyroll_gateway.ledger.checker import RECORD_FAULTS
from dandyroll_gateway.ledger.checkpoint import Tampering
from dandyroll_gateway.ledger.reader import Progress, Reader
from dandyroll_gateway.ledger.reading import Findings
from dandyroll_gateway.ledger.record import STATUSES, UnknownVersionError
from dandyroll_gateway.ledger.selection import Selection

ALWAYS_CHECKED = 100_000
"""A range with no more records than this is read whole, which takes about a second."""


def survey(reader: Reader, progress: Progress = lambda share: None, *, full: bool = False) -> report.Report:
    large, seconds = reader.counted > ALWAYS_CHECKED, reader.seconds
    period = max(period_for(seconds), 3600 if large and seconds > 3 * 3600 else 0)  # no finer than the totals
    readings: list[Findings] = []

    def read(counted: Aggregate) -> None:
        def take_totals(tenant: str, stored: bytes, start: int, seconds: int) -> bool:
            totals = Totals.decode(stored)
            return totals is not None and counted.add_totals(tenant, totals, start, seconds)

        readings.append(Findings())
        for page in reader.pages(progress, readings[-1], take_totals if large and not full else None):
            counted.add_page(page)

    counted = aggregate(reader.selection, period, read)
    return build_report(counted, state_of(reader, readings[-1]))


def state_of(reader: Reader, findings: Findings) -> report.LedgerState:
    """After a reading."""
    if findings.later_version and not findings.tampering:
        raise UnknownVersionError(findings.later_version)
    sealing = [book for book in reader.books.values() if book.signed or book.tail.chains]
    sealed = findings.sealed or findings.in_totals or findings.seals
    seals = report.Seals(
        check="quick" if findings.in_totals else "full" if sealed else "none",
        seals=findings.seals,
        records=findings.sealed,
        in_totals=findings.in_totals,
        unsealed=findings.unsealed,
        signatures=bool(reader.site.keys),
        witnessed=bool(sealing) and all(book.witnessed for book in sealing),
    )
    damaged = ((tenant, when, 1) for tenant, when in findings.unreadable if tenant not in findings.tampering)
    tampering = [
        _published(fault, tenant, reader.selection)
        for tenant, faults in findings.tampering.items()
        for fault in _joined(faults)
    ]
    return report.LedgerState(_losses([*reader.lost(), *damaged]), list(_expired(reader)), seals, tampering)


def _losses(losses: list[tuple[str, float, int]]) -> list[report.Loss]:
    groups = ((tenant, list(group)) for tenant, group in groupby(sorted(losses), key=lambda loss: loss[0]))
    return [
        report.Loss(tenant, sum(count for *_, count in group), utc(group[0][1]), utc(group[-1][1]))
        for tenant, group in groups
    ]


def _expired(reader: Reader) -> Iterator[report.Expired]:
    selection = reader.selection
    for tenant, book in reader.books.items():
        if book.expired_before > selection.since:
            statuses: Counter[str] = Counter()
            for day in book.checkpoint.expired.values():
                if day.last >= selection.since and day.first < selection.until:
                    statuses.update(day.statuses)
            counts: dict[str, int] = {status: statuses[status] for status in STATUSES}
            yield report.Expired(tenant, utc(book.expired_before), statuses.total(), counts)


def _joined(faults: list[Tampering]) -> list[Tampering]:
    """Those of one kind that touch in time become one."""
    joined: list[Tampering] = []
    for fault in sorted(faults, key=lambda fault: (fault.kind, fault.detail, fault.first)):
        last = joined[-1] if joined else None
        if last and (last.kind, last.detail) == (fault.kind, fault.detail) and fault.first <= last.last + 1:
            gone = dict(Counter(last.gone) + Counter(fault.gone))
            joined[-1] = Tampering(
                last.kind, last.first, max(last.last, fault.last), last.count + fault.count, last.detail, gone
            )
        else:
            joined.append(fault)
    return sorted(joined, key=lambda fault: (fault.kind not in RECORD_FAULTS, fault.first))


def _published(fault: Tampering, tenant: str, selection: Selection) -> report.Tampering:
    gone = ", ".join(f"{count:,} {status}" for status, count in fault.gone.items())
    listed = filter_for(scope_of(Selection((tenant,), since=fault.first, until=fault.last + 1)))
    times = utc(fault.first), utc(fault.last)
    return report.Tampering(fault.kind, tenant, *times, fault.count, f"gone: {gone}" if gone else fault.detail, listed)


def may_be_in_transit(found: report.Report) -> bool:
    """Just after a failover, what Redis forgot is on its way back, and the ledger has gaps for a moment."""
    return any(fault.last.timestamp() > time.time() - 900 for fault in found.tampering)
