"""Detection against scored tokens, for each test and number of candidate keys."""

import math
from statistics import NormalDist

from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, TESTS
from dandyroll_gateway.audit.report import Curve, Need, Point
from dandyroll_gateway.audit.totals import Totals

GOAL = 0.95
ENOUGH = 20
"""Responses at a checkpoint, for a statement about the tokens needed."""

_NORMAL = NormalDist()


def curves(totals: Totals) -> list[Curve]:
    found = []
    for row, test in enumerate(TESTS):
        for column, candidates in enumerate(CANDIDATES):
            figures = totals["reached"][1:], totals["detected"][1:, row, column], totals["forecast"][1:, row, column]
            points = [
                _point(tokens, int(responses), int(detected), float(forecast))
                for tokens, responses, detected, forecast in zip(CHECKPOINTS, *figures, strict=True)
                if responses
            ]
            found.append(Curve(test, candidates, points, need(points)))
    return found


def _point(tokens: int, responses: int, detected: int, forecast: float) -> Point:
    low, high = wilson(detected, responses)
    return Point(tokens, responses, detected, detected / responses, low, high, forecast / responses)


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a share."""
    z = _NORMAL.inv_cdf(0.975)
    centre, reach = successes + z**2 / 2, z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    share = successes / trials
    return min(share, max(0.0, (centre - reach) / (trials + z**2))), max(
        share, min(1.0, (centre + reach) / (trials + z**2))
    )


def need(points: list[Point]) -> Need | None:
    """From the forecast, held to what was observed. It never looks beyond the lengths that were served."""
    rates = [(point.scored_tokens, min(point.forecast, point.high)) for point in points if point.responses >= ENOUGH]
    if not rates:
        return None
    below = [index for index, (_, rate) in enumerate(rates) if rate < GOAL]
    if not below:
        return Need("at_most", rates[0][0])
    if below[-1] == len(rates) - 1:
        return Need("more_than", rates[-1][0])
    # Evidence grows with the root of the length, so the curve is near straight on these scales.
    (start, low), (end, high) = rates[below[-1] : below[-1] + 2]
    z_low, z_goal, z_high = (_NORMAL.inv_cdf(min(max(rate, 1e-3), 0.998)) for rate in (low, GOAL, high))
    root = math.sqrt(start) + (math.sqrt(end) - math.sqrt(start)) * (z_goal - z_low) / (z_high - z_low)
    return Need("about", 5 * math.ceil(root**2 / 5))
