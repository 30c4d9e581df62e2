"""Marked stretches of a mixed text. Indices here count scored tokens.

Whether there is one is decided on a fixed grid of windows, each of which is paid for. Where it
starts and ends is then estimated, which costs nothing more because it decides nothing.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Mask, Words
from dandyroll_engine.carrier.informed_test import BIN_PROBABILITIES
from dandyroll_engine.detect.reach import FREE_TOKENS
from dandyroll_engine.jit import compiled
from dandyroll_engine.schemes import Scheme

SHORTEST = 32
SEARCHED_FROM = 512
"""Below this many tokens a marked passage weighs enough in the test of the whole text."""

_SWITCH_NATS = 6.0
"""The evidence that it takes to open or close a span."""


class Stretch(NamedTuple):
    start: int
    end: int
    p_value: float
    """Of the best window in it, corrected for all windows."""


class Windows:
    """Sizes double from SHORTEST, and windows of one size start a quarter of it apart."""

    def __init__(self, length: int) -> None:
        self.sizes = SHORTEST << np.arange((length // SHORTEST).bit_length())
        self.counts = -((self.sizes - length) // (self.sizes // 4)) + 1
        self.total = int(self.counts.sum())
        self._costs = self.counts * len(self.sizes)  # every size gets an equal share

    def p_values(self, scheme: Scheme, scores: Floats) -> Floats:
        """That of the best window, corrected for them all, for each row of `scores`."""
        return np.asarray((scheme.p_value(_peaks(scores, self.sizes), self.sizes) * self._costs).min(axis=1))

    def stretches(self, scheme: Scheme, words: Words, level: float) -> list[Stretch]:
        """For one key, those that cover two thirds of a window whose p-value is under `level`.

        Failing that, the best window itself, if it is under `level`.
        """
        scores = scheme.scores(words)
        totals, peaks = np.append(0, scores.cumsum()), _peaks(scores[None], self.sizes)[0]
        peak_p_values = scheme.p_value(peaks, self.sizes) * self._costs
        best = (peak_p_values + 1e-300).argmin()
        marked = _likeliest_path(_log_ratios(scheme, peaks[best] / self.sizes[best])[scheme.outcomes(words)])
        found = []
        for start, end in np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).tolist():
            fitting = self.sizes[2 * self.sizes <= 3 * (end - start)]
            sums = np.array([_best_within(totals, size, start, end)[0] for size in fitting])
            p_values = scheme.p_value(sums, fitting) * self._costs[: len(fitting)]
            found.append(Stretch(start, end, float(p_values.min(initial=np.inf))))
        first = _best_within(totals, self.sizes[best], 0, len(scores))[1]
        window = Stretch(first, first + int(self.sizes[best]), float(peak_p_values[best]))
        return [stretch for stretch in found if stretch.p_value <= level] or [window] * (window.p_value <= level)


@compiled
def _peaks(scores: Floats, sizes: Ints) -> Floats:
    length = scores.shape[1]
    peaks, totals = np.empty((len(scores), len(sizes))), np.zeros(length + 1)
    for row in range(len(scores)):
        total = 0.0
        for index, score in enumerate(scores[row]):
            total += score
            totals[index + 1] = total
        for column, size in enumerate(sizes):
            peaks[row, column] = _best_within(totals, size, 0, length)[0]
    return peaks


@compiled
def _best_within(totals: Floats, size: int, start: int, end: int) -> tuple[float, int]:
    """The highest sum and where it starts. The last window of the grid is moved back to end with the text."""
    best, where, step, last = 0.0, 0, size // 4, len(totals) - 1 - size
    for place in range(max(0, start - size) // step * step, min(end, last + step), step):
        first = min(place, last)
        if 3 * (min(first + size, end) - max(first, start)) >= 2 * size and totals[first + size] - totals[first] > best:
            best, where = totals[first + size] - totals[first], first
    return best, where


def _log_ratios(scheme: Scheme, mean_score: float) -> Floats:
    """Each outcome's evidence for a mark about as strong as in the best window, which luck has flattered."""
    ratios, unmarked_mean, free_mean = _free_token(scheme)
    free_share = np.clip(0.85 * (mean_score - unmarked_mean) / (free_mean - unmarked_mean), 0.05, 0.9)
    return np.asarray(np.log1p(free_share * (ratios - 1)))


@lru_cache(maxsize=64)
def _free_token(scheme: Scheme) -> tuple[Floats, float, float]:
    outcomes, means = scheme.typical_probabilities(BIN_PROBABILITIES), scheme.score_cumulants(BIN_PROBABILITIES)[:, 0]
    return FREE_TOKENS @ outcomes / outcomes[0], means[0], float(FREE_TOKENS @ means)


@compiled
def _likeliest_path(log_ratios: Floats) -> Mask:
    """Viterbi's algorithm for two states, which needs only the lead of marked over unmarked."""
    leads, lead = np.empty(len(log_ratios)), 0.0
    for index, log_ratio in enumerate(log_ratios):
        leads[index] = lead = min(max(lead, -_SWITCH_NATS), _SWITCH_NATS) + log_ratio
    marked, state = np.empty(len(leads), np.bool_), lead > 0
    for index in range(len(leads) - 1, -1, -1):
        if abs(leads[index]) > _SWITCH_NATS:
            state = leads[index] > 0
        marked[index] = state
    return marked
