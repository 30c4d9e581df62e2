"""Whether a response can be traced from its text, why not, and the chance that it would be under other conditions.

Everything here works on arrays of records, and needs neither scipy nor a compiler.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Floats, Ints, Mask
from dandyroll_engine.summary import PARTS, TESTS
from dandyroll_gateway.ledger.records.record import ENTROPIES, STATUSES
from dandyroll_policies.decision import HIGHEST_MIN_P, LOWEST_TOP_P, Warnings
from dandyroll_policies.tenant import Policy

UNMARKED = ("off", "opted_out", "temperature_zero", "other_bypass", "missing")
OUTCOMES = ("detectable", "short", "predictable", "unchecked", *UNMARKED)
"""What became of a response, for someone who holds only its text. The first three had the mark applied."""

ALPHA = 0.001
"""The false-positive rate at which a response counts as detectable, as in `dandyroll detect`."""

SHORT = 50
"""An undetected answer with fewer scored tokens than this counts as `short`, and any other as `predictable`."""

NEAR_TIES_NATS = (0.19, 0.47)
"""The nats that `near_ties` leaves in a scored token of code, and of prose. A greedy reply's record cannot tell."""

SCORE_PER_NAT = (0.03, 0.65)
"""The slope and intercept of the score that a nat adds, against the nats per scored token. Rare tokens add more."""

SCORER_FIT = (-1.96, 1.06, 0.69)
SCORER_FORECAST_FIT = (-1.74, 1.13)
"""Probit coefficients for detection with a scorer. `python -m benchmarks.audit_estimates --fit` prints them.

`verify` recomputes a bundle's estimates, so other coefficients need another version of the bundle.
"""

_ALL, _ANSWER, _TOOL = (PARTS.index(name) for name in ("all", "answer", "tool"))
_MISSING, _BYPASSED, _OFF = (STATUSES.index(name) for name in ("missing", "bypassed", "off"))


def visible(rows: NDArray[np.void], column: str) -> NDArray[Any]:
    """Return a column's values for what a reader is given: the answer, or the tool call where that is longer."""
    values, tool_call = rows[column], rows["tokens"][:, _TOOL] > rows["tokens"][:, _ANSWER]
    return np.where(tool_call, values[:, _TOOL].T, values[:, _ANSWER].T).T


def outcomes_of(rows: NDArray[np.void], alpha: float = ALPHA) -> Ints:
    """Return each record's outcome, as a position in OUTCOMES."""
    status, warnings = rows["status"].copy(), rows["warnings"].copy()
    first_that_holds = {
        "unchecked": status == STATUSES.index("unchecked"),
        "opted_out": (status >= _BYPASSED) & (warnings & Warnings.OPTED_OUT.value > 0),
        "off": status == _OFF,
        "temperature_zero": (status == _BYPASSED) & (warnings & Warnings.TEMPERATURE_ZERO.value > 0),
        "other_bypass": status == _BYPASSED,
        "missing": status == _MISSING,
        "detectable": visible(rows, "evidence")[:, TESTS.index("text")] >= round(-math.log10(alpha), 6),
        "short": visible(rows, "scored") < SHORT,
    }
    numbers = [OUTCOMES.index(name) for name in first_that_holds]
    return np.select(list(first_that_holds.values()), numbers, OUTCOMES.index("predictable"))


def is_skewed(rows: NDArray[np.void]) -> Mask:
    return np.asarray(rows["entropy"] == ENTROPIES.index("skewed"))


def is_greedy(rows: NDArray[np.void]) -> Mask:
    """Return whether a policy found the request unmarkable, or the default policy would have."""
    temperature, top_p, top_k, min_p = rows["sampling"].T
    cold = temperature < Policy.model_fields["unmarkable_below"].default
    return np.asarray(
        (rows["status"] == _BYPASSED) | cold | (top_p <= LOWEST_TOP_P) | (top_k == 1) | (min_p >= HIGHEST_MIN_P)
    )


def has_unknown_entropy(rows: NDArray[np.void]) -> Mask:
    """Return whether each record's log-probabilities were skewed, or mostly absent."""
    return np.asarray(is_skewed(rows) | (rows["histogram"].sum(axis=1) < rows["tokens"][:, _ALL] / 2))


def chances_if_marked(scored: NDArray[Any], nats: NDArray[Any], alpha: float) -> Floats:
    """Return the chance that the default scheme would be found in such texts: a row without a scorer, and one with.

    The first is a normal approximation, corrected for skew, of `dual_key_gumbel`'s score. An unmarked token adds 1
    to it, with a variance of 0.82. Each nat of a marked one adds SCORE_PER_NAT, and 0.28 to the variance.
    """
    z, nats = _z_score(alpha), nats.astype(np.float64)
    per_nat = np.polyval(SCORE_PER_NAT, np.minimum(nats / np.maximum(scored, 1), 1.5))
    margin = per_nat * nats - z * np.sqrt(0.82 * scored) - 0.3 * z**2
    alone = _normal_cdf(margin / np.sqrt(0.82 * scored + 0.28 * nats + 1e-9))
    intercept, slope = SCORER_FORECAST_FIT
    with_scorer = _normal_cdf(intercept + slope * np.sqrt(nats) - z)
    return np.stack((alone, np.maximum(alone, with_scorer)))


def chance_with_scorer(rows: NDArray[np.void], alpha: float) -> Floats:
    """Return the chance that a scorer finds the mark in responses where the text alone does not.

    The gateway's informed test had the true probabilities. A scorer lacks the prompt, but replays each draw.
    """
    intercept, per_evidence, per_nat = SCORER_FIT
    evidence, nats = visible(rows, "evidence")[:, TESTS.index("informed")], visible(rows, "nats")
    roots = np.sqrt(np.nan_to_num(np.array([evidence, nats * ~is_skewed(rows)], np.float64)).clip(0))
    return _normal_cdf(intercept + per_evidence * roots[0] + per_nat * roots[1] - _z_score(alpha))


def _z_score(alpha: float) -> float:
    return -NormalDist().inv_cdf(alpha)


def _normal_cdf(z: Floats) -> Floats:
    """Return the standard normal CDF to within 0.0002, by way of tanh, since numpy has no error function."""
    return np.asarray(0.5 + 0.5 * np.tanh(0.7988 * z * (1 + 0.04417 * z**2)), np.float64)
