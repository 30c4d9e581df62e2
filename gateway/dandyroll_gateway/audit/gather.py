"""Reads the ledger for a report: the figures, what was lost or has expired, and what the seals say."""

import copy
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from dandyroll_gateway.audit import inference, report
from dandyroll_gateway.audit.advice import advise
from dandyroll_gateway.audit.build import build_report
from dandyroll_gateway.audit.query import filter_for, range_before, scope_of
from dandyroll_gateway.audit.report import Report, Tampering, utc
from dandyroll_gateway.ledger.reading.reader import Found, Progress, Reader, ReadPass, no_progress, without_echoes
from dandyroll_gateway.ledger.records.aggregate import ALL_TIME, Aggregate
from dandyroll_gateway.ledger.records.record import STATUSES, UnknownVersionError, stored_backend
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.seals import RECORD_FINDINGS
from dandyroll_gateway.ledger.storage.archive import ArchiveError
from dandyroll_gateway.ledger.storage.backend_tokens import read_counts

ALWAYS_CHECKED = 100_000
"""A range with no more records than this is read whole, which takes about a second."""

_MAX_PERIODS = 48
_PERIODS = (10, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 2 * 86_400)


def read_report(reader: Reader, progress: Progress = no_progress, *, full: bool = False) -> Report:
    """Make the report on the reader's selection. With `full`, stored totals never stand in for records."""
    large, seconds = reader.summarised > ALWAYS_CHECKED, reader.seconds
    period = max(period_for(seconds), 3600 if large and seconds > 3 * 3600 else 0)  # no finer than the totals
    counted, read_pass = _count(reader, period, (), large and not full, progress)
    if workloads := counted.crowded_out():
        counted, read_pass = _count(reader, period, workloads, large and not full, progress)
    result = report_of(counted, read_pass, _backend_tokens(reader, counted))
    if (before := _report_before(reader, result.workloads)) and before.total.responses:
        result.previous = inference.compare(result, before)
    return result


def period_for(seconds: float) -> int:
    """Return the length of a period, in a report whose records span that many seconds."""
    weeks = 604_800 * int(seconds // (604_800 * _MAX_PERIODS) + 1)
    return next((period for period in _PERIODS if seconds <= period * _MAX_PERIODS), weeks)


def _count(
    reader: Reader, period: int, workloads: Iterable[str], use_totals: bool, progress: Progress = no_progress
) -> tuple[Aggregate, ReadPass]:
    counted, read_pass = Aggregate(reader.selection, period, workloads), ReadPass(reader)
    for page in read_pass.pages(progress, counted.add_totals if use_totals else None):
        counted.add_page(page)
    return counted, read_pass


def _backend_tokens(reader: Reader, counted: Aggregate) -> Iterator[report.BackendTokens]:
    """Yield each backend's own count beside ours, unless a filter leaves out some of its records."""
    selection = reader.selection
    if selection.filters <= {"since", "until", "backends", "alpha"}:
        since = max([selection.since, *(one.checkpoint.expiry.before for one in reader.snapshots.values())])
        for backend, count in read_counts(reader.client, since, selection.until).items():
            if not selection.backends or backend in map(stored_backend, selection.backends):
                yield inference.token_gap(counted, backend, count)


def _report_before(reader: Reader, workloads: Iterable[str]) -> Report | None:
    """Make the report on the range before, from the same snapshots and from totals. None if it cannot be read."""
    selection = range_before(reader.selection)
    if not selection or any(one.needs_absent_archive(selection.since) for one in reader.snapshots.values()):
        return None
    earlier = copy.copy(reader)
    earlier.selection = selection
    since, until = 3600 * math.ceil(selection.since / 3600), selection.until // 3600 * 3600
    if earlier.summarised > ALWAYS_CHECKED and since + 3 * 3600 <= until:  # only whole hours have totals
        earlier.selection = selection._replace(since=since, until=until)
    try:
        return report_of(*_count(earlier, ALL_TIME, workloads, use_totals=True))
    except (UnknownVersionError, ArchiveError):
        return None


def report_of(counted: Aggregate, read_pass: ReadPass, backend_tokens: Iterable[report.BackendTokens] = ()) -> Report:
    """Make the report on a finished pass: its figures, what it found beside the records, and the advice."""
    reader, result = read_pass.reader, build_report(counted)
    result.tampering = published(read_pass.findings())
    result.expired, result.backend_tokens = list(_expired(reader)), list(backend_tokens)
    sealing = [snapshot for snapshot in reader.snapshots.values() if snapshot.heads]
    check = "full" if read_pass.sealed or read_pass.seals else "none"
    result.seals = report.Seals(
        check="quick" if read_pass.in_totals else check,
        seals=read_pass.seals,
        records=read_pass.sealed,
        in_totals=read_pass.in_totals,
        unsealed=read_pass.unsealed,
        signatures=bool(reader.site.keys),
        witnessed=bool(sealing) and all(snapshot.witnessed for snapshot in sealing),
    )
    tampered = {found.tenant for found in result.tampering}
    damaged = ((tenant, when, 1) for tenant, when in read_pass.unreadable if tenant not in tampered)
    for tenant, losses in groupby(sorted([*reader.lost(), *damaged]), key=lambda loss: loss[0]):
        _, times, counts = zip(*losses, strict=True)
        result.lost.append(report.Loss(tenant, sum(counts), utc(times[0]), utc(times[-1])))
    advise(result, counted, list(_marking(reader)))
    return result


def _marking(reader: Reader) -> Iterator[str]:
    """Yield the tenants whose latest policy in the ledger has a mark."""
    for tenant, snapshot in reader.snapshots.items():
        for _, policy in snapshot.checkpoint.policies[-1:]:
            with suppress(ValueError, LookupError, TypeError):  # with no signing key, it can be anything
                if json.loads(policy)["watermark"]:
                    yield tenant


def _expired(reader: Reader) -> Iterator[report.Expired]:
    selection = reader.selection
    for tenant, snapshot in reader.snapshots.items():
        if (expiry := snapshot.checkpoint.expiry).before > selection.since:
            days = [day for day in expiry.days.values() if day.last >= selection.since and day.first < selection.until]
            counts: dict[str, int] = {status: sum(day.statuses.get(status, 0) for day in days) for status in STATUSES}
            yield report.Expired(tenant, utc(expiry.before), sum(counts.values()), counts)


def published(findings: Iterable[Found]) -> list[Tampering]:
    """Return findings as a report shows them: like ones that touch in time are joined, and new ones come first."""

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
    shown = list(map(_as_tampering, joined))
    shown.sort(key=lambda one: (bool(one.acknowledged), one.tenant, one.kind not in RECORD_FINDINGS, one.first))
    return shown


def _as_tampering(found: Found) -> Tampering:
    tenant, finding, known = found
    gone = ", ".join(f"{count:,} {status}" for status, count in finding.gone.items())
    detail, times = f"gone: {gone}" if gone else finding.detail, (utc(finding.first), utc(finding.last))
    query = filter_for(scope_of(Selection((tenant,), since=finding.first, until=finding.last + 1)))
    acknowledged = report.Acknowledgement(known.by, known.reason, utc(int(known.time))) if known else None
    return Tampering(finding.kind, tenant, *times, finding.count, detail, query, acknowledged)
