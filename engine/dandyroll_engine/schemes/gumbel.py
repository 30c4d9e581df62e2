"""Gumbel-max: draw the token with the highest logit - ln(-ln u).

Unmarked, the drawn token's u is uniform. Marked, it is Beta(1/p, 1).
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Words
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import uniforms
from dandyroll_engine.schemes.base import Scheme

# Classes of u, evenly spaced in log-odds: a rare token's u crowds against 1.
_EDGES = special.expit(np.arange(-4.5, 12.1, 0.5))
_EDGE_WORDS = (_EDGES * 2**32).astype(np.uint32)


@dataclass(frozen=True)
class Gumbel(Scheme):
    def scores(self, words: Words) -> Floats:
        return exponentials(words)[..., 0, :]

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        return gamma_tail(score, scored)

    def score_cumulants(self, p: Floats) -> Floats:
        columns = [(-1) ** n * (special.polygamma(n, 1 + 1 / p) - special.polygamma(n, 1)) for n in range(3)]
        return np.stack(columns, axis=1)

    def outcomes(self, words: Words) -> Ints:
        return classes(words)[..., 0, :]

    def outcome_probabilities(self, p: Floats) -> Floats:
        return np.asarray(np.diff(_EDGES ** (1 / p[:, None]), prepend=0, append=1))


def classes(words: Words) -> Ints:
    return _edges_passed(words.ravel()).reshape(words.shape)


@compiled
def _edges_passed(words: Words) -> Ints:
    """Counting vectorises, where a binary search would mispredict at each step."""
    counts = np.zeros(len(words), np.int32)
    for edge in _EDGE_WORDS:
        for index in range(len(words)):
            counts[index] += words[index] >= edge
    return counts.astype(np.int64)


def exponentials(words: Words) -> Floats:
    """-ln(1 - u), which is Exp(1) on unmarked text."""
    return -np.log(1 - uniforms(words))


def gamma_tail(score: Floats, shape: Floats | Ints) -> Floats:
    return np.where(shape > 0, special.gammaincc(shape, score), 1.0)
