"""What the sums show beyond chance: how much text detection needs, backends at fault, and changes over time."""

import math
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from itertools import groupby, product
from statistics import NormalDist

from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, TESTS
from dandyroll_gateway.audit import report
from dandyroll_gateway.audit.query import filter_for
from dandyroll_gateway.audit.report import Change, Curve, Figures, Incident, Need, Point, Report, utc
from dandyroll_gateway.ledger.records.aggregate import Aggregate, Sum
from dandyroll_gateway.ledger.records.record import STATUSES
from dandyroll_gateway.ledger.storage.backend_tokens import Count

GOAL = 0.95
"""The detection rate for which the report gives the length needed."""

ENOUGH = 20
"""The fewest responses from which the report draws a conclusion."""

_FALSE_MISSING = 0.001  # a marked response is called `missing` at most this often
_FORECAST_ERROR = 0.05  # detection may fall this far short of its forecast with no fault
_SURPRISE = 7  # in nats: chance does this less than once in a thousand times
_ODDS_ERROR = 3  # in nats: room for binned and estimated probabilities
_MAX_STRETCHES = 5  # a fault that comes and goes more often than this is one incident

_UNDER_WAY = 120  # seconds of replies that a backend has counted, and that have no record yet
_ABANDONED = 0.02  # the share of its tokens that a backend may generate after a client has left
_FEW_TOKENS = 500

_LEAST_CHANGE = 0.03  # with enough traffic, any change of a share is beyond chance
_MOST_CHANGES = 10

_NORMAL = NormalDist()
_MISSING = STATUSES.index("missing")
_CONCERNED = {
    "missing": {"status": ["missing"]},
    "weaker": {"status": ["marked", "weak"], "entropy": ["exact", "estimated"]},
}
"""The filters for the records that each kind of incident is about."""


def wilson(successes: float, trials: int) -> tuple[float, float]:
    """Return the 95% interval of a share."""
    z, share = _NORMAL.inv_cdf(0.975), successes / trials
    centre = (successes + z**2 / 2) / (trials + z**2)
    reach = z * math.sqrt(max(0, successes * (1 - share)) + z**2 / 4) / (trials + z**2)
    return min(share, max(0.0, centre - reach)), max(share, min(1.0, centre + reach))


def differ(one: tuple[float, int], other: tuple[float, int]) -> bool:
    """Return whether two shares, each as successes and trials, differ beyond chance: their intervals do not meet."""
    if min(one[1], other[1]) < ENOUGH:
        return False
    lower, higher = sorted((wilson(*one), wilson(*other)))
    return lower[1] < higher[0]


def curves(sums: Sum) -> Iterator[Curve]:
    """Yield detection against scored tokens, for each test and number of candidate keys."""
    for (row, test), (column, candidates) in product(enumerate(TESTS), enumerate(CANDIDATES)):
        figures = sums["reached"][1:], sums["detected"][1:, row, column], sums["forecast"][1:, row, column]
        points = [
            Point(tokens, int(count), int(found), found / count, *wilson(found, int(count)), forecast / count)
            for tokens, count, found, forecast in zip(CHECKPOINTS, *(one.tolist() for one in figures), strict=True)
            if count
        ]
        yield Curve(test, candidates, points, need(points))


def need(points: list[Point]) -> Need | None:
    """Find the length at which the forecast, capped by what was observed, reaches GOAL. Nothing is extrapolated."""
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


def incidents(aggregate: Aggregate, scope: report.ReportFilter) -> list[Incident]:
    """Find the backends and times at which the mark was missing or weaker than forecast, the gravest first."""
    found = []
    for backend, places in groupby(sorted(aggregate.backends), key=lambda place: place[0]):
        periods = [aggregate.backends[place] for place in places]
        for sums in _bad_stretches(periods, _surprise_of_missing):
            first, last = map(utc, sums.span(missing=True))
            asked, missing = _asked(sums), int(sums["statuses"][_MISSING])
            found.append(Incident("missing", backend, first, last, asked, missing, _FALSE_MISSING * asked))
        for sums in _bad_stretches(periods, lambda sums: _worst_test(sums)[0]):
            first, last = map(utc, sums.span())
            _, detected, forecast = _worst_test(sums)
            found.append(Incident("weaker", backend, first, last, int(sums["reached"][0]), int(detected), forecast))
    for one in found:
        until = one.last + timedelta(milliseconds=1)
        one.filter = filter_for(scope, backend=one.backend, since=one.first, until=until, **_CONCERNED[one.kind])
    return sorted(found, key=lambda one: -abs(one.observed - one.expected))


def token_gap(aggregate: Aggregate, backend: str, count: Count) -> report.BackendTokens:
    """Set a backend's own count beside the records of the same time, or of a somewhat longer one."""
    periods = range(int((count.first - _UNDER_WAY) // aggregate.period), int(count.last // aggregate.period) + 1)
    sums = Sum(sums for (name, period), sums in aggregate.backends.items() if name == backend and period in periods)
    recorded = int(max(sums["status_tokens"].sum(), sums["usage"][2]))
    excess = count.generated - count.probes - recorded
    allowed = _FEW_TOKENS + recorded * (_ABANDONED + min(1, _UNDER_WAY / (count.last - count.first)))
    gap = excess if excess > allowed else 0
    return report.BackendTokens(
        backend, utc(count.first), utc(count.last), count.generated, count.probes, recorded, gap
    )


def _bad_stretches(periods: list[Sum], surprise: Callable[[Sum], float]) -> list[Sum]:
    """Find the runs of poor periods that are beyond chance. A fault too faint for any run shows over all periods."""
    stretches, rest = [], []
    for poor, group in groupby(periods, key=lambda period: surprise(period) > 0):
        run = list(group)
        if poor and max(map(surprise, (Sum(run), *run))) > _SURPRISE:
            stretches.append(Sum(run))
        else:
            rest += run
    return [Sum(periods)] if surprise(Sum(rest)) > _SURPRISE or len(stretches) > _MAX_STRETCHES else stretches


def _asked(sums: Sum) -> int:
    """Count the responses for which the backend was to apply the mark."""
    return sums.applied + int(sums["statuses"][_MISSING])


def _surprise_of_missing(sums: Sum) -> float:
    """Return the surprise, in nats, of too many `missing` records, or of a few that are too clearly unmarked.

    The second finds a backend that was taken out at once. Under sound marking the odds against the mark average at
    most 1, so Markov's inequality bounds their mean.
    """
    asked, odds = _asked(sums), sums["missing_odds"]
    too_clear = math.log(odds / asked) - _ODDS_ERROR if odds else 0
    return max(_surprise(sums["statuses"][_MISSING], asked, _FALSE_MISSING), too_clear)


def _worst_test(sums: Sum) -> tuple[float, float, float]:
    """Return the surprise, detections and forecast of the test that falls furthest short of its forecast."""
    responses, tests = sums["reached"][0], []
    for detected, forecast in zip(sums["detected"][0, :, 0].tolist(), sums["forecast"][0, :, 0].tolist(), strict=True):
        rate_of_misses = 1 - forecast / (responses or 1) + _FORECAST_ERROR
        tests.append((_surprise(responses - detected, responses, rate_of_misses), detected, forecast))
    return max(tests)


def _surprise(events: float, trials: float, rate: float) -> float:
    """Minus the log of Chernoff's bound on so many events, which holds also where the trials' rates differ."""
    if events <= trials * rate:
        return 0
    pairs = (events, trials * rate), (trials - events, trials * (1 - rate))
    return sum(seen * math.log(seen / expected) for seen, expected in pairs if seen)


def compare(now: Report, before: Report) -> report.EarlierRange:
    """Set a report beside that of the range before. Changes of all responses come first, then the largest."""
    changes = []
    old_shares = _shares(before, now)
    for (figure, kind, name), new in _shares(now, before).items():
        old = old_shares.get((figure, kind, name))
        if old and differ(old, new) and abs(new[0] / new[1] - old[0] / old[1]) >= _LEAST_CHANGE:
            changes.append(Change(figure, old[0] / old[1], new[0] / new[1], kind, name))
    changes.sort(key=lambda change: -abs(change.after - change.before) if change.of else -math.inf)
    since, until = before.scope.since, before.scope.until
    is_whole = not (before.expired or before.lost or before.tampering)
    assert since and until
    return report.EarlierRange(since, until, before.total.responses, before.headline, is_whole, changes[:_MOST_CHANGES])


def _shares(own: Report, other: Report) -> dict[tuple[str, str | None, str | None], tuple[float, int]]:
    """Return the shares of `own` to compare, as successes and trials, under a Change's `figure`, `of` and `name`."""
    shares: dict[tuple[str, str | None, str | None], tuple[float, int]] = {}

    def add(figures: Figures, outcomes: Iterable[str], kind: str | None = None, name: str | None = None) -> None:
        if figures.if_marked:
            shares["if_marked", kind, name] = figures.if_marked.detectable, figures.if_marked.responses
        for outcome in outcomes:
            shares[outcome, kind, name] = figures.outcomes[outcome], figures.responses

    add(own.total, own.total.outcomes)
    for kind, named in own.breakdowns.items():
        names = sorted(named.keys() | other.breakdowns[kind].keys())
        for name in names if len(names) > 1 else ():
            shares["traffic", kind, name] = named[name].responses if name in named else 0, own.total.responses
            if name in named:
                add(named[name], ["detectable"], kind, name)
    return shares
