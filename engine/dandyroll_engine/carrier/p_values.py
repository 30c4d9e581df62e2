"""The two tests for a mark in token ids: from the text alone, and informed by how free the model was.

The informed statistic is the log likelihood ratio of marked against unmarked. It ignores the tokens that had no choice,
which drown the text-only test. Tokens are grouped into bins by surprisal, so its null distribution depends on a text
only through the bin counts, and a saddlepoint approximation of it is a sum of precomputed rows. The test is valid
whenever the probabilities do not depend on the key under test. Wrong ones cost power, not false positives.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Words
from dandyroll_engine.contexts import scored_positions
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import text_words, uniform
from dandyroll_engine.schemes import DualKeyGumbel, Gumbel, Scheme, cumulants

_LEAST_SURPRISAL, _BIN_RATIO, BINS = 0.01, 1.2, 40

BIN_PROBABILITIES: Floats = np.append(1, np.exp(-_LEAST_SURPRISAL * _BIN_RATIO ** np.arange(0.5, BINS - 1)))
"""The probability that stands for each bin. Bin 0 holds the tokens that carry nothing."""

_LEAST_PROBABILITY = 0.03
"""A rarer token is weighed as one of this probability. Its own term would be all but constant on
unmarked text, and the saddlepoint would take that constant for a rare event."""

_TILTS = np.concatenate((-np.geomspace(20, 0.02, 10), np.geomspace(0.02, 100, 38)))


class TextTest(NamedTuple):
    score: float
    scored_tokens: int
    p_value: float


def text_test(tokens: Ints, scheme: Scheme, secret: int, width: int, *, padded: bool = False) -> TextTest:
    """Test token ids for a mark under one key. With `padded`, the score is that of vLLM's detector."""
    scored = scored_positions(tokens, width, padded=padded)
    score = scheme.scores(text_words(scheme.subkeys(secret), tokens, width)) @ scored
    count = np.count_nonzero(scored)
    return TextTest(float(score), int(count), float(scheme.p_value(score, np.asarray(count))))


def text_p_values(scheme: Scheme, words: Words) -> Floats:
    """Return a p-value for each key of `words`, (keys, subkeys, tokens). Every token is scored.

    The Gumbel schemes take a shortcut, which shows in a corpus of short rows.
    """
    scored = words.shape[2]
    if type(scheme) is Gumbel and scored:
        return np.asarray(special.gammaincc(float(scored), _exponential_sums(words, 0.0)))
    if type(scheme) is DualKeyGumbel:
        return scheme.p_value(_exponential_sums(words, scheme.second_share), np.array([scored]))
    return scheme.p_value(scheme.scores(words).sum(axis=1), np.array([scored]))


@compiled
def _exponential_sums(words: Words, second_share: float) -> Floats:
    """Return the sum of -ln(1 - u), with one logarithm for each 32 tokens; their product cannot underflow."""
    sums = np.zeros(len(words))
    for key in range(len(words)):
        for subkey in range(words.shape[1]):
            row, share = words[key, subkey], second_share if subkey else 1 - second_share
            for start in range(0, len(row), 32):
                product = 1.0
                for word in row[start : start + 32]:
                    product *= 1 - np.float64(uniform(word))
                sums[key] -= share * math.log(product)
    return sums


@compiled
def surprisal_bins(logprobs: Floats) -> Ints:
    """Return each token's bin. NaN, for a token that is unkeyed or of unknown probability, falls into bin 0."""
    bins = np.zeros(len(logprobs), np.int64)
    for position, logprob in enumerate(logprobs):
        if -logprob >= _LEAST_SURPRISAL:
            bins[position] = int(min(BINS - 1, 1 + math.log(-logprob / _LEAST_SURPRISAL) / math.log(_BIN_RATIO)))
    return bins


class Tables(NamedTuple):
    """What is precomputed for a scheme, a row a surprisal bin."""

    log_ratios: Floats
    """(bins, outcomes): a token's term in the statistic."""
    null_cgf: Floats
    """(bins, 3 * tilts): that term's cumulant generating function, then its first two derivatives."""
    marked_cumulants: Floats
    """(bins, 3): its mean, variance and third central moment on marked text."""
    score_cumulants: Floats
    """(bins, 3): the same for the text-only score."""


@lru_cache(maxsize=256)
def tables(scheme: Scheme, trust: float) -> Tables:
    """Precompute the informed test of a scheme for each surprisal bin.

    `trust` is the chance that a token is keyed and its probability right. Below 1,
    a single edited or unkeyed token cannot sink the result.
    """
    marked = scheme.outcome_probabilities(np.maximum(BIN_PROBABILITIES, _LEAST_PROBABILITY))
    unmarked = marked[0]
    log_ratios = np.log1p(trust * (marked / unmarked - 1))
    return Tables(
        log_ratios,
        np.stack([_cgf(row, unmarked) for row in log_ratios]),
        cumulants(log_ratios, scheme.typical_probabilities(BIN_PROBABILITIES)),
        scheme.score_cumulants(BIN_PROBABILITIES),
    )


def _cgf(values: Floats, chances: Floats) -> Floats:
    exponents = _TILTS[:, None] * values
    peak = exponents.max(axis=1)
    weights = chances * np.exp(exponents - peak[:, None])
    total = weights.sum(axis=1)
    mean = weights @ values / total
    variance = (weights * (values - mean[:, None]) ** 2).sum(axis=1) / total
    return np.concatenate([peak + np.log(total), mean, variance])


@compiled
def null_curve(counts: Ints, null_cgf: Floats) -> tuple[Floats, Floats]:
    """Rising values of the statistic, and the z-score of each on unmarked text (Barndorff-Nielsen's r*)."""
    tilts = len(_TILTS)
    sums, z_scores = np.zeros(3 * tilts), np.zeros(tilts)
    for index in range(1, BINS):
        if counts[index]:
            row = null_cgf[index]
            for column in range(len(row)):
                sums[column] += counts[index] * row[column]
    cgf, statistics, variances = sums[:tilts], sums[tilts : 2 * tilts], sums[2 * tilts :]
    highest = -40.0
    for index, tilt in enumerate(_TILTS):
        w = math.copysign(math.sqrt(2 * max(0.0, tilt * statistics[index] - cgf[index])), tilt)
        v = tilt * math.sqrt(variances[index])
        # At the ends of the support the formula turns back, or is undefined; hold the last good value.
        if v * w > 1e-12 and (tilt > 0 or v < -0.3 or v / w > 0.5):
            highest = max(highest, w + math.log(v / w) / w)
        z_scores[index] = highest
    return statistics, z_scores
