"""Reads the ledger for a report: the figures, what was lost or has expired, and what the seals say."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from dandyroll_gateway.audit import report
from dandyroll_gateway.audit.build import build_report, compare
from dandyroll_gateway.audit.query import filter_for, range_before, scope_of
from dandyroll_gateway.audit.report import utc
from dandyroll_gateway.ledger.aggregate import Aggregate, aggregate, period_for
from dandyroll_gateway.ledger.archive import ArchiveError
from dandyroll_gateway.ledger.backend_tokens import Count, read_counts
from dandyroll_gateway.ledger.causes import ALPHA
from dandyroll_gateway.ledger.reader import Found, Progress, Reader, Reading, no_progress, without_echoes
from dandyroll_gateway.ledger.record import STATUSES, UnknownVersionError, stored_backend
from dandyroll_gateway.ledger.seals import RECORD_FINDINGS
from dandyroll_gateway.ledger.selection import EVERYTHING, Selection

ALWAYS_CHECKED = 100_000
"""A range with no more records than this is read whole, which takes about a second."""

_ONE_PERIOD = 86_400 * 10**6


def read_report(reader: Reader, progress: Progress = no_progress, *, full: bool = False) -> report.Report:
    """The report on the reader's selection. With `full`, stored totals never stand in for records."""
    large, seconds = reader.summarised > ALWAYS_CHECKED, reader.seconds
    period = max(period_for(seconds), 3600 if large and seconds > 3 * 3600 else 0)  # no finer than the totals
    readings: list[Reading] = []

    def read(counted: Aggregate) -> None:
        readings.append(Reading(reader))
        for page in readings[-1].pages(progress, counted.add_totals if large and not full else None):
            counted.add_page(page)

    counted = aggregate(reader.selection, period, read)
    state = state_of(readings[-1])
    result = build_report(counted, state, _backend_counts(reader, state))
    if (before := _report_before(reader, result.workloads)) and before.total.responses:
        result.previous = compare(result, before)
    return result


def _backend_counts(reader: Reader, state: report.LedgerState) -> dict[str, Count]:
    """A backend counts all tenants' tokens, so only a report of all its records can be set beside it."""
    selection = reader.selection
    if selection._replace(since=0, until=math.inf, backends=(), alpha=ALPHA) != EVERYTHING:
        return {}
    since = max([selection.since, *(gone.before.timestamp() for gone in state.expired)])
    counts, wanted = read_counts(reader.client, since, selection.until), set(map(stored_backend, selection.backends))
    return {backend: count for backend, count in counts.items() if backend in wanted or not wanted}


def _report_before(reader: Reader, workloads: Iterable[str]) -> report.Report | None:
    """The report on the range before, from the same snapshots and from totals. None if it cannot be read."""
    selection = range_before(reader.selection)
    if not selection or any(one.needs_absent_archive(selection.since) for one in reader.snapshots.values()):
        return None
    earlier = copy.copy(reader)
    earlier.selection = selection
    since, until = 3600 * math.ceil(selection.since / 3600), selection.until // 3600 * 3600
    if earlier.summarised > ALWAYS_CHECKED and since + 3 * 3600 <= until:  # only whole hours have totals
        earlier.selection = selection._replace(since=since, until=until)
    reading, counted = Reading(earlier), Aggregate(earlier.selection, _ONE_PERIOD, workloads)
    with suppress(UnknownVersionError, ArchiveError):
        for page in reading.pages(take_totals=counted.add_totals):
            counted.add_page(page)
        return build_report(counted, state_of(reading))
    return None


def state_of(reading: Reading) -> report.LedgerState:
    """What a finished reading says beside its records."""
    reader, tampering = reading.reader, published(reading.findings())
    sealing = [snapshot for snapshot in reader.snapshots.values() if snapshot.heads]
    seals = report.Seals(
        check="quick" if reading.in_totals else "full" if reading.sealed or reading.seals else "none",
        seals=reading.seals,
        records=reading.sealed,
        in_totals=reading.in_totals,
        unsealed=reading.unsealed,
        signatures=bool(reader.site.keys),
        witnessed=bool(sealing) and all(snapshot.witnessed for snapshot in sealing),
    )
    tampered = {found.tenant for found in tampering}
    damaged = ((tenant, when, 1) for tenant, when in reading.unreadable if tenant not in tampered)
    return report.LedgerState(_losses([*reader.lost(), *damaged]), list(_expired(reader)), seals, tampering)


def _losses(losses: list[tuple[str, float, int]]) -> list[report.Loss]:
    groups = ((tenant, list(group)) for tenant, group in groupby(sorted(losses), key=lambda loss: loss[0]))
    return [
        report.Loss(tenant, sum(count for *_, count in group), utc(group[0][1]), utc(group[-1][1]))
        for tenant, group in groups
    ]


def _expired(reader: Reader) -> Iterator[report.Expired]:
    selection = reader.selection
    for tenant, snapshot in reader.snapshots.items():
        if (expiry := snapshot.checkpoint.expiry).before > selection.since:
            statuses: Counter[str] = Counter()
            for day in expiry.days.values():
                if day.last >= selection.since and day.first < selection.until:
                    statuses.update(day.statuses)
            counts: dict[str, int] = {status: statuses[status] for status in STATUSES}
            yield report.Expired(tenant, utc(expiry.before), statuses.total(), counts)


def published(findings: Iterable[Found]) -> list[report.Tampering]:
    """Findings as a report shows them. Those of one kind that touch in time become one, and new ones come first."""

    def kind_of(found: Found) -> tuple[str, str, str, float]:
        return found.tenant, found.finding.kind, found.finding.detail, getattr(found.acknowledgement, "time", 0)

    joined: list[Found] = []
    for found in sorted(without_echoes(findings), key=lambda found: (kind_of(found), found.finding.first)):
        if joined and kind_of(joined[-1]) == kind_of(found) and found.finding.first <= joined[-1].finding.last + 1:
            one, other = joined.pop().finding, found.finding
            gone = dict(Counter(one.gone) + Counter(other.gone))
            whole = replace(one, last=max(one.last, other.last), count=one.count + other.count, gone=gone)
            found = found._replace(finding=whole)
        joined.append(found)
    joined.sort(
        key=lambda one: (
            bool(one.acknowledgement),
            one.tenant,
            one.finding.kind not in RECORD_FINDINGS,
            one.finding.first,
        )
    )
    return list(map(_as_tampering, joined))


def _as_tampering(found: Found) -> report.Tampering:
    tenant, finding, known = found
    gone = ", ".join(f"{count:,} {status}" for status, count in finding.gone.items())
    return report.Tampering(
        finding.kind,
        tenant,
        utc(finding.first),
        utc(finding.last),
        finding.count,
        f"gone: {gone}" if gone else finding.detail,
        filter_for(scope_of(Selection((tenant,), since=finding.first, until=finding.last + 1))),
        report.Acknowledgement(known.by, known.reason, utc(int(known.time))) if known else None,
    )
