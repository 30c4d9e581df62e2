"""Marked stretches of a mixed text. Indices here count scored tokens.

Whether there is one is decided by a search that pays for every place it tries. Where it starts and ends is then
estimated, which costs nothing more because it decides nothing.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Mask, Words
from dandyroll_engine.carrier.p_values import BIN_PROBABILITIES
from dandyroll_engine.detect.evidence import FREE_TOKENS
from dandyroll_engine.jit import compiled
from dandyroll_engine.schemes import Scheme

SHORTEST = 32
SEARCHED_FROM = 256
"""Below this many tokens a marked passage weighs enough in the test of the whole text."""

_SWITCH = 0.002
"""The chance, at each token, that a marked stretch begins or ends."""

_SURE, _POSSIBLE = 0.97, 0.1
_SENTENCE_NATS = 2.0
"""The evidence that a sentence needs of its own to be sure. About 2% of unmarked sentences reach it, at worst."""

_LEAST_FREE_SHARE = 0.5
"""Taking a mark for fainter than this would let its outline spread far over unmarked text."""

_STARTS_APART = 16


class Stretch(NamedTuple):
    """A marked passage."""

    sure: list[tuple[int, int]]
    """The start and end of each run of sentences that show the mark. One empty run if none does."""
    outer: tuple[int, int]
    p_value: float
    """That of the best window in it, corrected for all windows."""


@lru_cache(maxsize=1024)
def windows_over(length: int) -> "Windows":
    return Windows(length)


class Windows:
    """The search without a scorer. Sizes double from SHORTEST, and windows of one size start a quarter of it apart."""

    def __init__(self, length: int) -> None:
        self.sizes = SHORTEST << np.arange((length // SHORTEST).bit_length())
        self.counts = -((self.sizes - length) // (self.sizes // 4)) + 1
        self.total = int(self.counts.sum())
        self._costs = self.counts * len(self.sizes)  # every size gets an equal share

    def p_values(self, scheme: Scheme, scores: Floats) -> Floats:
        """The p-value of the best window, corrected for them all, for each row of `scores`."""
        return np.asarray((scheme.p_value(_peaks(scores, self.sizes), self.sizes) * self._costs).min(axis=1))

    def stretches(
        self, scheme: Scheme, words: Words, free_shares: Floats | None, sentences: Ints | None
    ) -> Iterator[Stretch]:
        """The marked passages under one key. A window vouches for a stretch that covers two thirds of it."""
        scores = scheme.scores(words)
        totals, peaks = np.append(0, scores.cumsum()), _peaks(scores[None], self.sizes)[0]
        best = (scheme.p_value(peaks, self.sizes) * self._costs + 1e-300).argmin()

        def p_value(start: int, end: int) -> float:
            sums = np.array([_best_within(totals, size, start, end) for size in self.sizes])
            return float((scheme.p_value(sums, self.sizes) * self._costs).min())

        # Assume a mark a little weaker than in the best window, since that window was also lucky.
        ratios, unmarked_mean, free_mean = _free_token(scheme)
        share = 0.85 * (peaks[best] / self.sizes[best] - unmarked_mean) / (free_mean - unmarked_mean)
        relative = 1 if free_shares is None else free_shares / free_shares.mean()
        shares = np.minimum(0.9, max(share, _LEAST_FREE_SHARE) * relative)
        return _outlined(np.log1p(shares * (ratios[scheme.outcomes(words)] - 1)), sentences, p_value)


def starts_tried(length: int) -> int:
    return max(1, -(-length // _STARTS_APART))


def scan_p_values(log_ratios: Floats) -> Floats:
    """The search with a scorer, for each row of log likelihood ratios.

    From one start, their sum on unmarked text ever reaches x with a chance of at most exp(-x) (Ville's inequality).
    """
    gains: Floats = np.array([_best_gain(row) for row in log_ratios])
    return np.exp(-gains) * starts_tried(log_ratios.shape[1])


def scanned_stretches(log_ratios: Floats, sentences: Ints | None) -> Iterator[Stretch]:
    """The marked passages under one key, from the evidence of a scorer."""

    def p_value(start: int, end: int) -> float:
        gain = _best_gain(log_ratios[start - start % _STARTS_APART : end])
        return math.exp(-gain) * starts_tried(len(log_ratios))

    return _outlined(log_ratios, sentences, p_value)


def _outlined(log_ratios: Floats, sentences: Ints | None, p_value: Callable[[int, int], float]) -> Iterator[Stretch]:
    """Yield each run of tokens that are more likely marked than not, if part of it is sure.

    `sentences` numbers each token's sentence. A sentence slipped into marked text would borrow its neighbours'
    evidence, so each must show the mark by itself.
    """
    chances = _chances_of_a_mark(log_ratios)
    possible = _runs(chances > _POSSIBLE)
    for start, end in _runs(chances > 0.5).tolist():
        if len(likely := np.flatnonzero(chances[start:end] > _SURE)):
            sure = np.zeros(end - start, bool)
            sure[likely[0] : likely[-1] + 1] = True
            if sentences is not None:
                numbers = sentences[start:end] - sentences[start]
                sure &= (np.bincount(numbers, log_ratios[start:end]) >= _SENTENCE_NATS)[numbers]
            runs = [(first, last) for first, last in (start + _runs(sure)).tolist()] or [(start + int(likely[0]),) * 2]
            outer_start, outer_end = possible[np.searchsorted(possible[:, 1], end)].tolist()
            yield Stretch(runs, (outer_start, outer_end), p_value(start, end))


def _runs(mask: Mask) -> Ints:
    padded = np.concatenate(([False], mask, [False]))
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2)


@compiled
def _chances_of_a_mark(log_ratios: Floats) -> Floats:
    """The chance that each token is marked: forward-backward on a chain of two states, computed in odds."""
    ratios, odds, lead = np.exp(log_ratios), np.empty(len(log_ratios)), 1.0
    for index, ratio in enumerate(ratios):
        odds[index] = lead = _after_a_step(lead) * ratio
    lead = 1.0
    for index in range(len(ratios) - 1, -1, -1):
        odds[index] *= lead
        lead = _after_a_step(lead * ratios[index])
    return odds / (1 + odds)


@compiled
def _after_a_step(odds: float) -> float:
    return (odds * (1 - _SWITCH) + _SWITCH) / (odds * _SWITCH + 1 - _SWITCH)


@compiled
def _best_gain(log_ratios: Floats) -> float:
    best = gain = 0.0
    for index, log_ratio in enumerate(log_ratios):
        gain = (gain if index % _STARTS_APART else max(gain, 0.0)) + log_ratio
        best = max(best, gain)
    return best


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
            peaks[row, column] = _best_within(totals, size, 0, length)
    return peaks


@compiled
def _best_within(totals: Floats, size: int, start: int, end: int) -> float:
    """The highest sum of a window that lies mostly in a stretch. The last window ends with the text."""
    best, step, last = 0.0, size // 4, len(totals) - 1 - size
    for place in range(max(0, start - size) // step * step, min(end, last + step), step):
        first = min(place, last)
        if 3 * (min(first + size, end) - max(first, start)) >= 2 * size:
            best = max(best, totals[first + size] - totals[first])
    return best


@lru_cache(maxsize=64)
def _free_token(scheme: Scheme) -> tuple[Floats, float, float]:
    outcomes, means = scheme.typical_probabilities(BIN_PROBABILITIES), scheme.score_cumulants(BIN_PROBABILITIES)[:, 0]
    return FREE_TOKENS @ outcomes / outcomes[0], means[0], float(FREE_TOKENS @ means)
