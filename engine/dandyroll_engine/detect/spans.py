"""Marked passages in a mixed text.

Whether there is one is decided by a search that pays for every place it tries. Where it starts and ends is then
estimated, which costs nothing more because it decides nothing.
Indices count only scored tokens, until `outline` turns them into places in the text.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Mask, Words
from dandyroll_engine.carrier.p_values import BIN_PROBABILITIES
from dandyroll_engine.detect.tokens import Tokens
from dandyroll_engine.detect.verdict import Span
from dandyroll_engine.detect.weighted import FREE_TOKENS
from dandyroll_engine.jit import compiled
from dandyroll_engine.schemes import Scheme
from dandyroll_engine.watermark import Watermark

SHORTEST = 32
"""The smallest window."""

SEARCHED_FROM = 256
"""Below this many tokens a marked passage weighs enough in the test of the whole text."""

_SWITCH = 0.002
"""The chance, at each token, that a marked passage begins or ends."""

_SURE, _POSSIBLE = 0.97, 0.1
"""A token's chance of being marked must pass the first for a span's sure part, and the second for its outer bounds."""

_SENTENCE_NATS = 2.0
"""The evidence that a sentence needs of its own to be sure. About 2% of unmarked sentences reach it, at worst."""

_LEAST_FREE_SHARE = 0.5
"""Taking a mark for fainter than this would let its outline spread far over unmarked text."""

_STARTS_APART = 16
"""The search with a scorer starts at every so many tokens."""


class SpanEvidence(NamedTuple):
    """What a search saw under one key."""

    positions: Ints
    """Where each scored token stands in the text."""
    log_ratios: Floats
    """Each scored token's log likelihood ratio of marked against unmarked."""
    p_value: Callable[[int, int], float]
    """The p-value of the best place that the search tried between a start and an end, corrected for all places."""


class Windows:
    """The search without a scorer. Sizes double from SHORTEST, and windows of one size start a quarter of it apart."""

    def __init__(self, length: int) -> None:
        self.sizes = SHORTEST << np.arange((length // SHORTEST).bit_length())
        counts = -((self.sizes - length) // (self.sizes // 4)) + 1
        self.total = int(counts.sum())
        self._costs = counts * len(self.sizes)  # every size gets an equal share

    def p_values(self, scheme: Scheme, scores: Floats) -> Floats:
        """Return the p-value of the best window, corrected for them all, for each row of `scores`."""
        return np.asarray((scheme.p_value(_peaks(scores, self.sizes), self.sizes) * self._costs).min(axis=1))

    def evidence(self, scheme: Scheme, words: Words, positions: Ints, free_shares: Floats) -> SpanEvidence:
        """Return the evidence in one key's words. A window vouches for a stretch that covers two thirds of it."""
        scores = scheme.scores(words)
        totals, peaks = np.append(0, scores.cumsum()), _peaks(scores[None], self.sizes)[0]
        best = (scheme.p_value(peaks, self.sizes) * self._costs + 1e-300).argmin()

        def p_value(start: int, end: int) -> float:
            sums = np.array([_best_within(totals, size, start, end) for size in self.sizes])
            return float((scheme.p_value(sums, self.sizes) * self._costs).min())

        # Assume a mark a little weaker than in the best window, since that window was also lucky.
        ratios, unmarked_mean, free_mean = _free_token(scheme)
        share = 0.85 * (peaks[best] / self.sizes[best] - unmarked_mean) / (free_mean - unmarked_mean)
        shares = np.minimum(0.9, max(share, _LEAST_FREE_SHARE) * (free_shares / free_shares.mean()))
        return SpanEvidence(positions, np.log1p(shares * (ratios[scheme.outcomes(words)] - 1)), p_value)


windows_over = lru_cache(maxsize=1024)(Windows)


def starts_tried(length: int) -> int:
    return max(1, -(-length // _STARTS_APART))


def scan_p_values(log_ratios: Floats) -> Floats:
    """Return the p-value of the best stretch, corrected for all starts, for each row of log likelihood ratios.

    From one start, their sum on unmarked text ever reaches x with a chance of at most exp(-x) (Ville's inequality).
    """
    gains: Floats = np.array([_best_gain(row) for row in log_ratios])
    return np.exp(-gains) * starts_tried(log_ratios.shape[1])


def scan_evidence(log_ratios: Floats, positions: Ints) -> SpanEvidence:
    """Return the evidence that a scorer gives for one key."""

    def p_value(start: int, end: int) -> float:
        gain = _best_gain(log_ratios[start - start % _STARTS_APART : end])
        return math.exp(-gain) * starts_tried(len(log_ratios))

    return SpanEvidence(positions, log_ratios, p_value)


def outline(evidence: SpanEvidence, tokens: Tokens, mark: Watermark, share: float, level: float) -> list[Span]:
    """Return the spans of each passage whose p-value is under `level`, given the search's `share` of the rate.

    A passage is a run of tokens that are more likely marked than not, part of which is sure. A sentence slipped into
    it would borrow its neighbours' evidence, so each sentence of a span must show the mark by itself.
    """
    positions, log_ratios, p_value_within = evidence
    edges, chances = tokens.sentence_edges, _chances_of_a_mark(log_ratios)
    sentences, possible = np.searchsorted(edges, positions, "right"), _runs(chances > _POSSIBLE)

    def in_tokens(start: int, end: int) -> tuple[int, int]:
        # A reply's first tokens are the context of its first keyed one.
        first = int(positions[start]) - mark.context_width if start else 0
        return first, int(positions[end - 1]) + 1 if end < len(positions) else len(tokens.ids)

    def in_sentences(start: int, end: int) -> tuple[int, int]:
        first, last = in_tokens(start, end)
        return max(first, int(edges[sentences[start] - 1])), min(last, int(edges[sentences[end - 1]]))

    spans, bounds = [], []
    for start, end in _runs(chances > 0.5).tolist():
        likely = np.flatnonzero(chances[start:end] > _SURE).tolist()
        if not likely or (p_value := p_value_within(start, end) / share) > level:
            continue
        numbers = sentences[start:end] - sentences[start]
        shows_the_mark = (np.bincount(numbers, log_ratios[start:end]) >= _SENTENCE_NATS)[numbers]
        sure_runs = start + likely[0] + _runs(shows_the_mark[likely[0] : likely[-1] + 1])
        opening, _ = in_tokens(start + likely[0], end)
        outer = in_tokens(*possible[np.searchsorted(possible[:, 1], end)])
        for sure in [in_sentences(*run) for run in sure_runs] or [(opening, opening)]:
            spans.append(Span(mark.key, p_value, *sure))
            bounds += [sure, outer]
    places = iter(tokens.characters(bounds))
    for span in spans:
        span.start, span.end = next(places)
        span.outer_start, span.outer_end = next(places)
    return spans


def _runs(mask: Mask) -> Ints:
    """Return the start and end of each run of True, a row a run."""
    padded = np.concatenate(([False], mask, [False]))
    return np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2)


@compiled
def _chances_of_a_mark(log_ratios: Floats) -> Floats:
    """Return the chance that each token is marked: forward-backward on a chain of two states, computed in odds."""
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
    """Return the highest sum from any start that is tried to any end."""
    best = gain = 0.0
    for index, log_ratio in enumerate(log_ratios):
        gain = (gain if index % _STARTS_APART else max(gain, 0.0)) + log_ratio
        best = max(best, gain)
    return best


@compiled
def _peaks(scores: Floats, sizes: Ints) -> Floats:
    """Return the highest sum of a window of each size: (rows of `scores`, sizes)."""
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
    """Return the highest sum of a window that lies mostly in a stretch. The last window ends with the text."""
    best, step, last = 0.0, size // 4, len(totals) - 1 - size
    for place in range(max(0, start - size) // step * step, min(end, last + step), step):
        first = min(place, last)
        if 3 * (min(first + size, end) - max(first, start)) >= 2 * size:
            best = max(best, totals[first + size] - totals[first])
    return best


@lru_cache(maxsize=64)
def _free_token(scheme: Scheme) -> tuple[Floats, float, float]:
    """Return the likelihood ratio of each outcome of a free token, and the mean scores of unmarked and free tokens."""
    outcomes, means = scheme.typical_probabilities(BIN_PROBABILITIES), scheme.score_cumulants(BIN_PROBABILITIES)[:, 0]
    return FREE_TOKENS @ outcomes / outcomes[0], means[0], float(FREE_TOKENS @ means)
