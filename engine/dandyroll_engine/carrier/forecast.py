"""The chance that a test finds the mark, from the surprisal of the tokens alone.

A sum of scores is taken to follow the shifted Gamma that has its first three cumulants.
"""

import math

import numpy as np

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.jit import compiled


@compiled
def interpolate(x: float, xs: Floats, ys: Floats) -> float:
    """Interpolate one value. numba's np.interp allocates arrays, which would double the cost of a record."""
    above = 0
    while above < len(xs) and xs[above] <= x:
        above += 1
    if above == 0 or above == len(xs):
        return float(ys[min(above, len(xs) - 1)])
    return float(ys[above - 1] + (ys[above] - ys[above - 1]) * (x - xs[above - 1]) / (xs[above] - xs[above - 1]))


@compiled
def _standardised(mean: float, variance: float, third: float) -> tuple[float, float, float]:
    """Turn three cumulants into the mean, the standard deviation and a skewness that the formulas can take."""
    deviation = math.sqrt(max(variance, 1e-18))
    skew = third / deviation**3
    return mean, deviation, math.copysign(min(max(abs(skew), 1e-6), 3.0), skew)


@compiled
def power(counts: Ints, cumulants: Floats, threshold: float) -> float:
    """Return the chance that the sum over marked tokens with these bin counts passes `threshold`."""
    mean = variance = third = 0.0
    for index, count in enumerate(counts):
        mean += count * cumulants[index, 0]
        variance += count * cumulants[index, 1]
        third += count * cumulants[index, 2]
    mean, deviation, skew = _standardised(mean, variance, third)
    z = 6 / skew * (np.cbrt(1 + skew * (threshold - mean) / deviation / 2) - 1) + skew / 6
    return 0.5 * math.erfc(z / math.sqrt(2))


@compiled
def text_power(counts: Ints, score_cumulants: Floats, score_step: float, z: float) -> float:
    """Return the power of the text-only test at the false-positive rate whose z-score is `z`."""
    scored = 0
    for count in counts:
        scored += count
    if scored == 0:
        return 0.0
    null = score_cumulants[0]
    mean, deviation, skew = _standardised(scored * null[0], scored * null[1], scored * null[2])
    quantile = 2 / skew * ((1 + skew * z / 6 - skew**2 / 36) ** 3 - 1)
    return power(counts, score_cumulants, mean + deviation * quantile + score_step / 2)


@compiled
def informed_power(counts: Ints, marked_cumulants: Floats, curve: tuple[Floats, Floats], z: float) -> float:
    """Return the power of the informed test, given its `null_curve`, at the rate whose z-score is `z`."""
    statistics, z_scores = curve
    return power(counts, marked_cumulants, interpolate(z, z_scores, statistics)) if z < z_scores[-1] else 0.0
