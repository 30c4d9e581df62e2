"""Turns an aggregate of records into the figures of a report. No I/O."""

import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from dandyroll_engine.summary import FATES, SURPRISAL_EDGES
from dandyroll_gateway.audit import inference, report
from dandyroll_gateway.audit.query import filter_for, scope_of
from dandyroll_gateway.audit.report import Figures, Report, utc
from dandyroll_gateway.ledger.records.aggregate import LONG, OBSTACLES, RESPONSE_NATS_EDGES, Aggregate, Sum
from dandyroll_gateway.ledger.records.causes import OUTCOMES, UNMARKED
from dandyroll_gateway.ledger.records.record import STATUSES, choice_of, request_id_of, time_of
from dandyroll_policies.decision import WARNING_LABELS


def build_report(aggregate: Aggregate) -> Report:
    """Make the part of a report that follows from its records alone, which is what a bundle's check recomputes."""
    scope, whole = scope_of(aggregate.selection), Sum(aggregate.groups.values())
    total = _figures(whole)
    first, last = map(utc, whole.span()) if whole.responses else (None, None)
    tenants, models, workloads = (_by(aggregate.groups, position) for position in range(3))
    backends, periods = (_by(aggregate.backends, position) for position in range(2))
    keys = [report.Key(*use, sums.responses, *map(utc, sums.span())) for use, sums in aggregate.keys.items()]
    keys.sort(key=lambda key: (key.tenant, key.model, key.first))
    return Report(
        generated=utc(int(time.time())),
        scope=scope,
        alpha=aggregate.selection.alpha,
        first=first,
        last=last,
        headline=_headline(total),
        total=total,
        groups=[report.GroupFigures(*group, _figures(sums)) for group, sums in sorted(aggregate.groups.items())],
        tenants={name: _figures(sums) for name, sums in tenants.items()},
        models={name: _figures(sums) for name, sums in models.items()},
        workloads={name: _figures(sums) for name, sums in workloads.items()},
        backends={name: _figures(sums) for name, sums in backends.items()},
        token_histogram_edges=SURPRISAL_EDGES,
        response_histogram_edges=RESPONSE_NATS_EDGES,
        period_seconds=aggregate.period,
        periods=[report.Period(utc(index * aggregate.period), _figures(periods[index])) for index in sorted(periods)],
        keys=keys,
        rotations=_rotations(keys),
        surface={workload: list(inference.curves(sums)) for workload, sums in workloads.items()},
        incidents=inference.incidents(aggregate, scope),
        lost=[],
        latest_long_unmarked=[
            report.Example(request_id_of(field), choice_of(field), utc(time_of(field)), *group, tokens, outcome)
            for field, group, tokens, outcome in aggregate.latest_long
        ],
        advice=[],
        usage=[report.CallerUsage(*who, *map(int, aggregate.usage[who])) for who in sorted(aggregate.usage)],
        filters={
            **{cause: filter_for(scope, cause=cause) for cause in OUTCOMES},
            **{warning: filter_for(scope, warning=warning) for warning in WARNING_LABELS},
            "long_unmarked": filter_for(scope, cause=UNMARKED, min_tokens=LONG + 1),
            "incomplete": filter_for(scope, complete="false"),
            "estimated": filter_for(scope, entropy=("estimated", "skewed")),
            "skewed": filter_for(scope, entropy="skewed", status=("marked", "weak")),
        },
    )


def _by(table: Mapping[Any, Sum], position: int) -> dict[Any, Sum]:
    """Add up a table's sums by the name at this position in its keys. The largest comes first."""
    totals: dict[Any, Sum] = defaultdict(Sum)
    for names, sums in sorted(table.items()):
        totals[names[position]].add(sums.vector, sums.times)
    return dict(sorted(totals.items(), key=lambda item: -item[1].responses))


def _figures(sums: Sum) -> Figures:
    tokens, long = sums.counts("outcome_tokens", OUTCOMES), sums.counts("long", OUTCOMES)
    warnings = sums.counts("warnings", WARNING_LABELS)
    return Figures(
        responses=sums.responses,
        tokens=sum(tokens.values()),
        scored_tokens=int(sums["scored"]),
        carrier_nats=round(float(sums["nats"]), 3),
        statuses=sums.counts("statuses", STATUSES),
        marked_tokens=sums.counts("status_tokens", STATUSES)["marked"],
        detectable_tokens=tokens["detectable"],
        outcomes=sums.counts("outcomes", OUTCOMES),
        token_fates={cause: tokens[cause] for cause in (*UNMARKED, "unchecked")} | sums.counts("fates", FATES),
        warnings=warnings,
        long_unmarked={cause: long[cause] for cause in UNMARKED},
        long_weak=int(sums["long_weak"]),
        incomplete=int(sums["incomplete"]),
        estimated=int(sums["estimated"]),
        skewed=int(sums["skewed"]),
        entropy=_entropy(sums["entropy"]),
        matchable=int(sums["matchable"].sum()),
        near_ties=warnings["near-ties"],
        with_scorer=float(sums["with_scorer"].sum()),
        if_marked=_forecast(sums),
    )


def _entropy(columns: Any) -> report.Entropy:
    responses, tokens, nats, *histograms = columns.tolist()
    means = _share(nats, tokens), _share(nats, responses)
    return report.Entropy(int(responses), *means, *(list(map(int, counts)) for counts in histograms))


def _forecast(sums: Sum) -> report.Forecast | None:
    if not (entropy := _entropy(sums["off_entropy"])).responses:
        return None
    obstacles = dict(zip(OBSTACLES, sums["obstacles"].tolist(), strict=True))
    detectable, with_scorer = sums["if_marked"][UNMARKED.index("off")].tolist()
    return report.Forecast(entropy.responses, detectable, with_scorer, obstacles, entropy)


def _headline(total: Figures) -> report.Headline:
    return report.Headline(
        marked_responses=_share(total.statuses["marked"], total.responses),
        marked_tokens=_share(total.marked_tokens, total.tokens),
        detectable_responses=_share(total.outcomes["detectable"], total.responses),
        detectable_tokens=_share(total.detectable_tokens, total.tokens),
        biggest_loss=report.biggest_loss(total.outcomes),
        biggest_token_loss=report.biggest_loss(total.token_fates),
        with_scorer=_share(total.with_scorer or 0, total.responses),
        if_marked=_share(total.if_marked.detectable, total.if_marked.responses) if total.if_marked else None,
    )


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _rotations(keys: list[report.Key]) -> list[report.Rotation]:
    """Find each key's first use where another served the same tenant and model before. Models share a rotation."""
    earliest: dict[tuple[str, str], report.Rotation] = {}
    for old, new in sorted(pairwise(keys), key=lambda pair: pair[1].first):
        if (old.tenant, old.model) == (new.tenant, new.model) and old.key != new.key:
            earliest.setdefault((new.tenant, new.key), report.Rotation(new.first, new.tenant, old.key, new.key))
    return list(earliest.values())
