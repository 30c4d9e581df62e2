"""The text-only test: token ids and a key, nothing else."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Words
from dandyroll_engine.contexts import scored_positions
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import text_words, uniform
from dandyroll_engine.schemes import Scheme
from dandyroll_engine.schemes.dual_key_gumbel import DualKeyGumbel
from dandyroll_engine.schemes.gumbel import Gumbel


class TextTest(NamedTuple):
    score: float
    scored_tokens: int
    p_value: float


def text_test(tokens: Ints, scheme: Scheme, key: int, width: int, *, padded: bool = False) -> TextTest:
    """With `padded`, the result is that of vLLM's detector."""
    scored = scored_positions(tokens, width, padded=padded)
    score = scheme.scores(text_words(scheme.subkeys(key), tokens, width)) @ scored
    count = np.count_nonzero(scored)
    return TextTest(float(score), int(count), float(scheme.p_value(score, np.asarray(count))))


def text_p_values(scheme: Scheme, words: Words) -> Floats:
    """One for each key of `words`, (keys, subkeys, tokens), all of whose tokens count."""
    scored = words.shape[2]
    if not scored:
        return np.ones(len(words))
    if type(scheme) is Gumbel:
        return np.asarray(special.gammaincc(float(scored), _exponential_sums(words, 0.0)))
    if type(scheme) is DualKeyGumbel:
        return _two_key_tails(_exponential_sums(words, scheme.alpha), scored, scheme.alpha)
    return scheme.p_value(scheme.scores(words).sum(axis=1), np.array([scored]))


def tail(scheme: Scheme, score: Floats, scored: Ints) -> Floats:
    """`Scheme.p_value`, but right in the far tail too, where a correction for many keys or windows reads it.

    For two keys, the Gamma that vLLM uses is too small there.
    """
    if not isinstance(scheme, DualKeyGumbel):
        return scheme.p_value(score, scored)
    return _two_key_tails(score, scored, scheme.alpha)


@compiled
def _exponential_sums(words: Words, second_share: float) -> Floats:
    """The sum of -ln(1 - u), with one logarithm for each 32 tokens; their product cannot underflow."""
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
def _two_key_tails(scores: Floats, scored: Ints | int, alpha: float) -> Floats:
    """`scored` is the same for each row of `scores`."""
    counts, tails = (np.zeros(scores.shape, np.int64) + scored).ravel(), np.ones(scores.size)
    for index, score in enumerate(scores.ravel()):
        if counts[index] and score > 0:
            tails[index] = 0.5 * math.erfc(_two_key_z_score(score / counts[index], counts[index], alpha) / math.sqrt(2))
    return tails.reshape(scores.shape)


@compiled
def _two_key_z_score(mean: float, count: int, b: float) -> float:
    """Barndorff-Nielsen's r* for (1 - b) Gamma(count) + b Gamma(count), whose saddlepoint solves a quadratic."""
    if abs(mean - 1) * math.sqrt(count) < 1e-3:  # at the centre the formula is 0 / 0
        mean = 1 - 1e-3 / math.sqrt(count)
    a = 1 - b
    linear = mean - 2 * a * b
    tilt = 2 * (mean - 1) / (linear + math.sqrt(linear**2 - 4 * mean * a * b * (mean - 1)))
    w = math.copysign(math.sqrt(2 * count * (tilt * mean + math.log1p(-a * tilt) + math.log1p(-b * tilt))), tilt)
    v = tilt * math.sqrt(count * ((a / (1 - a * tilt)) ** 2 + (b / (1 - b * tilt)) ** 2))
    return w + math.log(v / w) / w
