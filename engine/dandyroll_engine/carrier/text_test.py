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
from dandyroll_engine.schemes.dual_key_gumbel import DualKeyGumbel, two_key_tails
from dandyroll_engine.schemes.gumbel import Gumbel


class TextTest(NamedTuple):
    score: float
    scored_tokens: int
    p_value: float


def text_test(tokens: Ints, scheme: Scheme, secret: int, width: int, *, padded: bool = False) -> TextTest:
    """With `padded`, the score is that of vLLM's detector."""
    scored = scored_positions(tokens, width, padded=padded)
    score = scheme.scores(text_words(scheme.subkeys(secret), tokens, width)) @ scored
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
        return two_key_tails(_exponential_sums(words, scheme.second_share), scored, scheme.second_share)
    return scheme.p_value(scheme.scores(words).sum(axis=1), np.array([scored]))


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
