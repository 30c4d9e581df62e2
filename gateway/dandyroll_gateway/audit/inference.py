"""What the sums show beyond chance: how much text detection needs, and backends that did not mark as they should."""

import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import groupby
from statistics import NormalDist

from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, TESTS
from dandyroll_gateway.audit.query import filter_for
from dandyroll_gateway.audit.report import BackendTokens, Curve, Incident, Need, Point, Scope, utc
from dandyroll_gateway.ledger.aggregate import Aggregate, Sum
from dandyroll_gateway.ledger.backend_tokens import Count
from dandyroll_gateway.ledger.record import STATUSES

GOAL = 0.95
"""The detection rate for which the report gives the length needed."""

ENOUGH = 20
"""The fewest responses from which the report draws a conclusion."""

_FALSE_MISSING = 0.001
"""A marked response is called `missing` at most this often."""

_FORECAST_ERROR = 0.05

_SURPRISE = 7
"""In nats: chance does this less than once in a thousand times."""

_ODDS_ERROR = 3
"""In nats: room for binned and estimated probabilities."""

_MAX_STRETCHES = 5
"""A fault that comes and goes more often than this is one incident."""

_UNDER_WAY, _ABANDONED, _FEW_TOKENS = 120, 0.02, 500
"""A backend counts tokens that no record has: those of so many seconds of replies that have not ended, and a share
that it generated after a client had left."""

_NORMAL = NormalDist()
_MISSING = STATUSES.index("missing")


def wilson(successes: float, trials: int) -> tuple[float, float]:
    """The 95% interval of a share."""
    z, share = _NORMAL.inv_cdf(0.975), successes / trials
    centre = (successes + z**2 / 2) / (trials + z**2)
    reach = z * math.sqrt(max(0, successes * (1 - share)) + z**2 / 4) / (trials + z**2)
    return min(share, max(0.0, centre - reach)), max(share, min(1.0, centre + reach))


def differ(one: tuple[float, int], other: tuple[float, int]) -> bool:
    """Whether two shares, each as successes and trials, differ beyond chance: their intervals do not meet."""
    if min(one[1], other[1]) < ENOUGH:
        return False
    lower, higher = sorted((wilson(*one), wilson(*other)))
    return lower[1] < higher[0]


def curves(sums: Sum) -> Iterator[Curve]:
    """Detection against scored tokens, for each test and number of candidate keys."""
    for row, test in enumerate(TESTS):
        for column, candidates in enumerate(CANDIDATES):
            figures = sums["reached"][1:], sums["detected"][1:, row, column], sums["forecast"][1:, row, column]
            points = [
                Point(tokens, int(count), int(found), found / count, *wilson(found, int(count)), forecast / count)
                for tokens, count, found, forecast in zip(CHECKPOINTS, *(one.tolist() for one in figures), strict=True)
                if count
            ]
            yield Curve(test, candidates, points, need(points))


def need(points: list[Point]) -> Need | None:
    """The length at which the forecast reaches GOAL. It is capped by what was observed, and never extrapolated."""
    rates = [(point.scored_tokens, min(point.forecast, point.high)) for point in points if point.responses >= ENOUGH]
    if not rates:
        return None
    below = [index for index, (_, rate) in enumerate(rates) if rate < GOAL]
    if not below:
        return Need("at_most", rates[0][0])
    if below[-1] == len(rates) - 1:
        return Need("more_than", rates[-1][0])
    # Evidence grows with the root of the length, so the curve is nearly straight on these scales.
    (start, low), (end, high) = rates[below[-1] : below[-1] + 2]
    z_low, z_goal, z_high = (_NORMAL.inv_cdf(min(max(rate, 1e-3), 0.998)) for rate in (low, GOAL, high))
    root = math.sqrt(start) + (math.sqrt(end) - math.sqrt(start)) * (z_goal - z_low) / (z_high - z_low)
    return Need("about", 5 * math.ceil(root**2 / 5))


def incidents(aggregate: Aggregate, scope: Scope) -> list[Incident]:
    """Backends and times at which the mark was missing, or weaker than forecast. The gravest comes first."""

    def incident(
        kind: str, backend: str, span: tuple[float, float], *counts: float, **filters: str | list[str]
    ) -> Incident:
        (first, last), (responses, observed, expected) = map(utc, span), counts
        query = filter_for(scope, backend=backend, since=first, until=last + timedelta(milliseconds=1), **filters)
        return Incident(kind, backend, first, last, int(responses), int(observed), float(expected), query)

    found = []
    for backend, places in groupby(sorted(aggregate.backends), key=lambda place: place[0]):
        periods = [aggregate.backends[place] for place in places]
        for sums in _bad_stretches(periods, _surprise_of_missing):
            counts = _asked(sums), sums["statuses"][_MISSING], _FALSE_MISSING * _asked(sums)
            found.append(incident("missing", backend, sums.missing_span, *counts, status="missing"))
        for sums in _bad_stretches(periods, lambda sums: _worst_test(sums)[0]):
            counts = sums["reached"][0], *_worst_test(sums)[1:]
            found.append(
                incident(
                    "weaker", backend, sums.span, *counts, status=["marked", "weak"], entropy=["exact", "estimated"]
                )
            )
    return sorted(found, key=lambda one: -abs(one.observed - one.expected))


def token_gap(aggregate: Aggregate, backend: str, count: Count) -> BackendTokens:
    """Sets a backend's own count beside the records of the same time, or of a somewhat longer one."""
    periods = range(int((count.first - _UNDER_WAY) // aggregate.period), int(count.last // aggregate.period) + 1)
    sums = Sum(sums for (name, period), sums in aggregate.backends.items() if name == backend and period in periods)
    recorded = int(max(sums["status_tokens"].sum(), sums["usage"][2]))
    excess = count.generated - count.probes - recorded
    allowed = _FEW_TOKENS + recorded * (_ABANDONED + min(1, _UNDER_WAY / (count.last - count.first)))
    times = utc(count.first), utc(count.last)
    return BackendTokens(backend, *times, count.generated, count.probes, recorded, excess if excess > allowed else 0)


def _bad_stretches(periods: list[Sum], surprise: Callable[[Sum], float]) -> list[Sum]:
    """Runs of poor periods that are beyond chance. A fault too faint for any one run shows over all periods."""
    stretches, rest = [], []
    for poor, group in groupby(periods, key=lambda period: surprise(period) > 0):
        run = list(group)
        if poor and max(map(surprise, (Sum(run), *run))) > _SURPRISE:
            stretches.append(Sum(run))
        else:
            rest += run
    return [Sum(periods)] if surprise(Sum(rest)) > _SURPRISE or len(stretches) > _MAX_STRETCHES else stretches


def _asked(sums: Sum) -> int:
    """Responses for which the backend was to apply the mark."""
    return sums.applied + int(sums["statuses"][_MISSING])


def _surprise_of_missing(sums: Sum) -> float:
    """High for too many `missing` records, and for a few that are too clearly unmarked to be chance.

    The second finds a backend that was taken out at once. Under sound marking the odds against the mark average at
    most 1, so Markov's inequality bounds their mean.
    """
    asked, odds = _asked(sums), sums["missing_odds"]
    too_clear = math.log(odds / asked) - _ODDS_ERROR if odds else 0
    return max(_surprise(sums["statuses"][_MISSING], asked, _FALSE_MISSING), too_clear)


def _worst_test(sums: Sum) -> tuple[float, float, float]:
    """The surprise, detections and forecast of the test that falls furthest short of its forecast."""
    responses = sums["reached"][0]
    return max(
        (
            _surprise(responses - detected, responses, 1 - forecast / (responses or 1) + _FORECAST_ERROR),
            detected,
            forecast,
        )
        for detected, forecast in zip(sums["detected"][0, :, 0], sums["forecast"][0, :, 0], strict=True)
    )


def _surprise(events: float, trials: float, rate: float) -> float:
    """Minus the log of Chernoff's bound on so many events, which holds also where the trials' rates differ."""
    if events <= trials * rate:
        return 0
    pairs = (events, trials * rate), (trials - events, trials * (1 - rate))
    return sum(seen * math.log(seen / expected) for seen, expected in pairs if seen)
