"""Makes the report from an aggregate of records, and compares two reports. No I/O."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, TypeVar

import msgspec

from dandyroll_engine.summary import FATES, SURPRISAL_EDGES
from dandyroll_gateway.audit import inference, report
from dandyroll_gateway.audit.advice import as_sentences, remedies
from dandyroll_gateway.audit.query import filter_for, scope_of
from dandyroll_gateway.audit.report import Change, Figures, Report, share, utc
from dandyroll_gateway.ledger.aggregate import LONG, OBSTACLES, RESPONSE_NATS_EDGES, Aggregate, Sum
from dandyroll_gateway.ledger.backend_tokens import Count
from dandyroll_gateway.ledger.causes import OUTCOMES, UNMARKED
from dandyroll_gateway.ledger.record import STATUSES, choice_of, request_id_of, time_of
from dandyroll_policies.decision import WARNING_LABELS

Name = TypeVar("Name")

_LEAST_CHANGE = 0.03
"""With enough traffic any change of a share is beyond chance. A smaller one than this is not named."""

_MOST_CHANGES = 10


def build_report(aggregate: Aggregate, state: report.LedgerState, counts: Mapping[str, Count] | None = None) -> Report:
    """`counts` are the backends' own, and can be given only if the aggregate holds all the records of its range."""
    scope, whole, keys = scope_of(aggregate.selection), Sum(aggregate.groups.values()), _keys(aggregate)
    total, (first, last) = _figures(whole), map(utc, whole.span) if whole.responses else (None, None)
    workloads = _by(aggregate.groups, lambda group: group.workload)
    periods = _by(aggregate.backends, lambda place: place[1])
    result = Report(
        generated=utc(int(time.time())),
        scope=scope,
        alpha=aggregate.selection.alpha,
        first=first,
        last=last,
        headline=_headline(total),
        total=total,
        groups=[report.Group(*group, _figures(sums)) for group, sums in sorted(aggregate.groups.items())],
        tenants=_each(_by(aggregate.groups, lambda group: group.tenant)),
        models=_each(_by(aggregate.groups, lambda group: group.model)),
        workloads=_each(workloads),
        backends=_each(_by(aggregate.backends, lambda place: place[0])),
        token_histogram_edges=SURPRISAL_EDGES,
        response_histogram_edges=RESPONSE_NATS_EDGES,
        period_seconds=aggregate.period,
        periods=[report.Period(utc(index * aggregate.period), _figures(periods[index])) for index in sorted(periods)],
        keys=keys,
        rotations=_rotations(keys),
        surface={workload: list(inference.curves(sums)) for workload, sums in workloads.items()},
        incidents=inference.incidents(aggregate, scope),
        latest_long_unmarked=[
            report.Example(request_id_of(field), choice_of(field), utc(time_of(field)), *group, tokens, outcome)
            for field, group, tokens, outcome in aggregate.latest_long
        ],
        advice=[],
        usage=[report.Usage(*who, *map(int, aggregate.usage[who])) for who in sorted(aggregate.usage)],
        filters=_filters(scope),
        backend_tokens=[inference.token_gap(aggregate, *item) for item in (counts or {}).items()],
        **msgspec.structs.asdict(state),
    )
    result.remedies = remedies(result, whole)
    result.advice = list(map(as_sentences, result.remedies))
    return result


def _by(table: Mapping[Any, Sum], name_of: Callable[[Any], Name]) -> dict[Name, Sum]:
    """The table's sums added up by name, the largest first."""
    parts = defaultdict(list)
    for place, sums in sorted(table.items()):
        parts[name_of(place)].append(sums)
    return dict(sorted(((name, Sum(group)) for name, group in parts.items()), key=lambda item: -item[1].responses))


def _each(table: Mapping[str, Sum]) -> dict[str, Figures]:
    return {name: _figures(sums) for name, sums in table.items()}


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
    means = share(nats, tokens), share(nats, responses)
    return report.Entropy(int(responses), *means, *(list(map(int, counts)) for counts in histograms))


def _forecast(sums: Sum) -> report.Forecast | None:
    if not (entropy := _entropy(sums["off_entropy"])).responses:
        return None
    obstacles = dict(zip(OBSTACLES, sums["obstacles"].tolist(), strict=True))
    detectable, with_scorer = sums["if_marked"][UNMARKED.index("off")].tolist()
    return report.Forecast(entropy.responses, detectable, with_scorer, obstacles, entropy)


def _headline(total: Figures) -> report.Headline:
    return report.Headline(
        marked_responses=share(total.statuses["marked"], total.responses),
        marked_tokens=share(total.marked_tokens, total.tokens),
        detectable_responses=share(total.outcomes["detectable"], total.responses),
        detectable_tokens=share(total.detectable_tokens, total.tokens),
        biggest_loss=report.biggest_loss(total.outcomes),
        biggest_token_loss=report.biggest_loss(total.token_fates),
        with_scorer=share(total.with_scorer or 0, total.responses),
        if_marked=share(total.if_marked.detectable, total.if_marked.responses) if total.if_marked else None,
    )


def _filters(scope: report.Scope) -> dict[str, str]:
    return {
        **{cause: filter_for(scope, cause=cause) for cause in OUTCOMES},
        **{warning: filter_for(scope, warning=warning) for warning in WARNING_LABELS},
        "long_unmarked": filter_for(scope, cause=UNMARKED, min_tokens=LONG + 1),
        "incomplete": filter_for(scope, complete="false"),
        "estimated": filter_for(scope, entropy=("estimated", "skewed")),
        "skewed": filter_for(scope, entropy="skewed", status=("marked", "weak")),
    }


def _keys(aggregate: Aggregate) -> list[report.Key]:
    keys = (report.Key(*use, sums.responses, *map(utc, sums.span)) for use, sums in aggregate.keys.items())
    return sorted(keys, key=lambda key: (key.tenant, key.model, key.first))


def _rotations(keys: list[report.Key]) -> list[report.Rotation]:
    """Each key's first use where another served the same tenant and model before. Several models make one rotation."""
    earliest: dict[tuple[str, str], report.Rotation] = {}
    for old, new in sorted(pairwise(keys), key=lambda pair: pair[1].first):
        if (old.tenant, old.model) == (new.tenant, new.model) and old.key != new.key:
            earliest.setdefault((new.tenant, new.key), report.Rotation(new.first, new.tenant, old.key, new.key))
    return list(earliest.values())


def compare(now: Report, before: Report) -> report.Comparison:
    """Sets a report beside that of the range before."""
    assert before.scope.since and before.scope.until
    changes = list(_changes(now, before))[:_MOST_CHANGES] if now.total.responses else []
    is_whole = not (before.expired or before.lost or before.tampering)
    return report.Comparison(
        before.scope.since, before.scope.until, before.total.responses, before.headline, is_whole, changes
    )


def _changes(now: Report, before: Report) -> Iterator[Change]:
    """Those of all responses first, and then those of each tenant, model and workload, the largest first."""

    def shares(figures: Figures) -> dict[str, tuple[float, int]]:
        forecast = {"if_marked": (own.detectable, own.responses)} if (own := figures.if_marked) else {}
        return forecast | {cause: (count, figures.responses) for cause, count in figures.outcomes.items()}

    def changed(old: Figures, new: Figures, of: str | None = None, name: str | None = None) -> Iterator[Change]:
        earlier = shares(old)
        for figure, later in shares(new).items():
            wanted = figure in earlier and (of is None or figure in ("detectable", "if_marked"))
            if wanted and inference.differ(earlier[figure], later):
                change = Change(figure, earlier[figure][0] / earlier[figure][1], later[0] / later[1], of, name)
                if abs(change.after - change.before) >= _LEAST_CHANGE:
                    yield change

    yield from changed(before.total, now.total)
    parts: list[Change] = []
    for kind in ("tenant", "model", "workload"):
        olds, news = getattr(before, f"{kind}s"), getattr(now, f"{kind}s")
        names = sorted(olds.keys() | news.keys())
        for name in names if names[1:] else ():
            traffic = [
                (part[name].responses if name in part else 0, whole.total.responses)
                for part, whole in ((olds, before), (news, now))
            ]
            old, new = (count / whole for count, whole in traffic)
            if inference.differ(*traffic) and abs(new - old) >= _LEAST_CHANGE:
                parts.append(Change("traffic", old, new, kind, name))
            if name in olds and name in news:
                parts += changed(olds[name], news[name], kind, name)
    yield from sorted(parts, key=lambda change: -abs(change.after - change.before))
