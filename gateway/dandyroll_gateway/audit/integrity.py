"""Backends and periods in which the mark was missing, or weaker than forecast, beyond what chance explains."""

import math
from collections.abc import Callable
from datetime import datetime, timedelta
from itertools import groupby

from dandyroll_gateway.audit.filters import filter_for
from dandyroll_gateway.audit.report import Incident, Scope
from dandyroll_gateway.audit.tally import Tally
from dandyroll_gateway.audit.totals import Totals, combined, utc
from dandyroll_gateway.ledger.record import STATUSES

FALSE_MISSING = 0.001
"""A marked response is called `missing` at most this often."""

FORECAST_ERROR = 0.05

_SURPRISE = 7
"""In nats: chance does this less than once in a thousand times."""

_ODDS_ERROR = 3
"""In nats: room for binned and estimated probabilities."""

_MAX_STRETCHES = 5
"""A fault that comes and goes more often is one incident."""


def incidents(tally: Tally, scope: Scope) -> list[Incident]:
    """The gravest first."""
    found = []
    for backend, places in groupby(sorted(tally.backends), key=lambda place: place[0]):
        periods = {period: tally.backends[backend, period] for _, period in places}
        for stretch in _stretches(periods, _lack):
            totals = combined(periods[period] for period in stretch)
            ends = [end for period in stretch for end in tally.missing.get((backend, period), ())]
            asked, lacking = _asked(totals), int(totals["statuses"][STATUSES.index("missing")])
            times = utc(min(ends)), utc(max(ends))
            listed = _filter(scope, backend, *times, status="missing")
            found.append(Incident("missing", backend, *times, asked, lacking, FALSE_MISSING * asked, listed))
        for stretch in _stretches(periods, _weakness):
            totals = combined(periods[period] for period in stretch)
            _, detected, forecast = _worst_test(totals)
            times = utc(totals.first), utc(totals.last)
            listed = _filter(scope, backend, *times, status=["marked", "weak"], entropy=["exact", "estimated"])
            found.append(Incident("weaker", backend, *times, int(totals["reached"][0]), detected, forecast, listed))
    return sorted(found, key=lambda incident: -abs(incident.observed - incident.expected))


def _filter(scope: Scope, backend: str, first: datetime, last: datetime, **others: str | list[str]) -> str:
    return filter_for(scope, backend=backend, since=first, until=last + timedelta(milliseconds=1), **others)


def _stretches(periods: dict[int, Totals], surprise: Callable[[Totals], float]) -> list[list[int]]:
    """Runs of poor periods that are beyond chance. A fault too faint for any one run shows over all the rest."""

    def is_bad(stretch: list[int]) -> bool:
        return surprise(combined(periods[period] for period in stretch)) > _SURPRISE

    stretches, rest = [], []
    for poor, group in groupby(periods, key=lambda period: surprise(periods[period]) > 0):
        run = list(group)
        if poor and (is_bad(run) or any(is_bad([period]) for period in run)):
            stretches.append(run)
        else:
            rest += run
    if is_bad(rest) or len(stretches) > _MAX_STRETCHES:
        return [list(periods)]
    return stretches


def _asked(totals: Totals) -> int:
    """Responses for which the backend was to apply the mark."""
    return totals.applied + int(totals["statuses"][STATUSES.index("missing")])


def _lack(totals: Totals) -> float:
    """Too many `missing` records, or a few too plain for chance, which is all that a backend taken out at once leaves.

    Under sound marking the odds against the mark average at most 1, so Markov's inequality bounds their mean.
    """
    asked, odds = _asked(totals), totals["missing_odds"]
    too_plain = math.log(odds / asked) - _ODDS_ERROR if odds else 0
    return max(_excess(totals["statuses"][STATUSES.index("missing")], asked, FALSE_MISSING), too_plain)


def _weakness(totals: Totals) -> float:
    return _worst_test(totals)[0] if totals["reached"][0] else 0


def _worst_test(totals: Totals) -> tuple[float, int, float]:
    """Surprise, detections and forecast. On long texts, only the text-only test still shows a loss."""
    responses = totals["reached"][0]
    return max(
        (
            _excess(responses - detected, responses, 1 - forecast / responses + FORECAST_ERROR),
            int(detected),
            float(forecast),
        )
        for detected, forecast in zip(totals["detected"][0, :, 0], totals["forecast"][0, :, 0], strict=True)
    )


def _excess(events: float, trials: float, rate: float) -> float:
    """Minus the log of Chernoff's bound on so many events, which holds also where the trials' rates differ."""
    if events <= trials * rate:
        return 0
    pairs = (events, trials * rate), (trials - events, trials * (1 - rate))
    return sum(seen * math.log(seen / expected) for seen, expected in pairs if seen)
