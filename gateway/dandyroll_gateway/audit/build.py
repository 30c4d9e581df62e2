"""From totals to the report."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, TypeVar

from dandyroll_engine.summary import FATES, SURPRISAL_EDGES
from dandyroll_gateway.audit import report
from dandyroll_gateway.audit.advice import as_sentences, remedies
from dandyroll_gateway.audit.curves import curves
from dandyroll_gateway.audit.filters import filter_for
from dandyroll_gateway.audit.integrity import incidents
from dandyroll_gateway.audit.query import other_filters
from dandyroll_gateway.audit.tally import Tally
from dandyroll_gateway.audit.totals import LONG, OUTCOMES, RESPONSE_NATS_EDGES, UNMARKED, Totals, combined, share, utc
from dandyroll_gateway.ledger.record import STATUSES, choice_of, request_id_of, time_of
from dandyroll_gateway.ledger.selection import Selection
from dandyroll_policies.decision import WARNING_LABELS

Name = TypeVar("Name")


def build_report(counted: Tally, state: report.LedgerState) -> report.Report:
    scope = scope_of(counted.selection)
    whole = combined(counted.cells.values())
    total = _figures(whole)
    workloads = _by(counted.cells, lambda cell: cell.workload)
    tenants = _by(counted.cells, lambda cell: cell.tenant)
    periods = _by(counted.backends, lambda place: place[1])
    keys = _keys(counted)
    result = report.Report(
        generated=utc(int(time.time())),
        scope=scope,
        alpha=counted.selection.alpha,
        first=utc(whole.first) if total.responses else None,
        last=utc(whole.last) if total.responses else None,
        headline=_headline(total),
        total=total,
        groups=[report.Group(*cell, _figures(counted.cells[cell])) for cell in sorted(counted.cells)],
        tenants=_each(tenants),
        models=_each(_by(counted.cells, lambda cell: cell.model)),
        workloads=_each(workloads),
        backends=_each(_by(counted.backends, lambda place: place[0])),
        token_histogram_edges=SURPRISAL_EDGES,
        response_histogram_edges=RESPONSE_NATS_EDGES,
        period_seconds=counted.period,
        periods=[report.Period(utc(index * counted.period), _figures(periods[index])) for index in sorted(periods)],
        keys=keys,
        rotations=_rotations(keys),
        surface={workload: curves(totals) for workload, totals in workloads.items()},
        incidents=incidents(counted, scope),
        lost=state.lost,
        latest_long_unmarked=[
            report.Example(request_id_of(field), choice_of(field), utc(time_of(field)), *cell, tokens, outcome)
            for field, cell, tokens, outcome in counted.latest_long
        ],
        advice=[],
        usage=[report.Usage(*who, *map(int, counted.usage[who])) for who in sorted(counted.usage)],
        expired=state.expired,
        seals=state.seals,
        tampering=state.tampering,
        filters=_filters(scope),
    )
    result.remedies = remedies(result, tenants)
    result.advice = list(map(as_sentences, result.remedies))
    return result


def _by(table: Mapping[Any, Totals], name_of: Callable[[Any], Name]) -> dict[Name, Totals]:
    """Largest first."""
    parts = defaultdict(list)
    for place, totals in sorted(table.items()):
        parts[name_of(place)].append(totals)
    return dict(sorted(((name, combined(group)) for name, group in parts.items()), key=lambda item: -item[1].responses))


def _each(table: Mapping[str, Totals]) -> dict[str, report.Figures]:
    return {name: _figures(totals) for name, totals in table.items()}


def _figures(totals: Totals) -> report.Figures:
    tokens, long = totals.counts("outcome_tokens", OUTCOMES), totals.counts("long", OUTCOMES)
    measured, nats = int(totals["reached"][0]), totals["carrier_nats"]
    return report.Figures(
        responses=totals.responses,
        tokens=totals.tokens,
        scored_tokens=int(totals["scored"]),
        carrier_nats=round(float(totals["nats"]), 3),
        statuses=totals.counts("statuses", STATUSES),
        marked_tokens=totals.counts("status_tokens", STATUSES)["marked"],
        detectable_tokens=tokens["detectable"],
        outcomes=totals.counts("outcomes", OUTCOMES),
        token_fates={cause: tokens[cause] for cause in (*UNMARKED, "unchecked")} | totals.counts("fates", FATES),
        warnings=totals.counts("warnings", WARNING_LABELS),
        long_unmarked={cause: long[cause] for cause in UNMARKED},
        long_weak=int(totals["long_weak"]),
        incomplete=int(totals["incomplete"]),
        estimated=int(totals["estimated"]),
        skewed=int(totals["skewed"]),
        matchable=int(totals["matchable"]),
        near_ties=totals.counts("warnings", WARNING_LABELS)["near-ties"],
        entropy=report.Entropy(
            responses=measured,
            nats_per_token=share(nats, totals["carrier_tokens"]),
            nats_per_response=share(nats, measured),
            token_histogram=list(map(int, totals["surprisals"])),
            response_histogram=list(map(int, totals["response_nats"])),
        ),
    )


def _headline(total: report.Figures) -> report.Headline:
    def biggest(counts: dict[str, int], success: str) -> str | None:
        losses = {cause: count for cause, count in counts.items() if count and cause != success}
        return max(losses, key=losses.__getitem__, default=None)

    return report.Headline(
        marked_responses=share(total.statuses["marked"], total.responses),
        marked_tokens=share(total.marked_tokens, total.tokens),
        detectable_responses=share(total.outcomes["detectable"], total.responses),
        detectable_tokens=share(total.detectable_tokens, total.tokens),
        biggest_loss=biggest(total.outcomes, "detectable"),
        biggest_token_loss=biggest(total.token_fates, "carrying"),
    )


def scope_of(selection: Selection) -> report.Scope:
    since, until = selection.since, selection.until
    times = utc(since) if since else None, utc(until) if until < math.inf else None
    return report.Scope(*selection[:4], *times, other_filters(selection))


def _filters(scope: report.Scope) -> dict[str, str]:
    return {
        **{cause: filter_for(scope, cause=cause) for cause in OUTCOMES},
        **{warning: filter_for(scope, warning=warning) for warning in WARNING_LABELS},
        "long_unmarked": filter_for(scope, cause=UNMARKED, min_tokens=LONG + 1),
        "incomplete": filter_for(scope, complete="false"),
        "estimated": filter_for(scope, entropy=("estimated", "skewed")),
        "skewed": filter_for(scope, entropy="skewed", status=("marked", "weak")),
    }


def _keys(counted: Tally) -> list[report.Key]:
    keys = (
        report.Key(*use, totals.responses, utc(totals.first), utc(totals.last)) for use, totals in counted.keys.items()
    )
    return sorted(keys, key=lambda key: (key.tenant, key.model, key.first))


def _rotations(keys: list[report.Key]) -> list[report.Rotation]:
    """A key's first use where another served the same tenant and model before. Several models make one rotation."""
    earliest: dict[tuple[str, str], report.Rotation] = {}
    for old, new in sorted(pairwise(keys), key=lambda pair: pair[1].first):
        if (old.tenant, old.model) == (new.tenant, new.model) and old.key != new.key:
            earliest.setdefault((new.tenant, new.key), report.Rotation(new.first, new.tenant, old.key, new.key))
    return list(earliest.values())
