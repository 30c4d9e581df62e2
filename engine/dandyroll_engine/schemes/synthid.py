"""SynthID's tournament: 2**layers samples meet in pairs, and in layer l the higher g-value, bit 31 - l, wins.

Unmarked, a token's g-values are fair coins. A layer multiplies its probability p by 1 + g - (the mass
with g = 1), so the winner has more ones: most in the first layers, before one token takes the lead.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Words
from dandyroll_engine.jit import compiled
from dandyroll_engine.schemes.base import Scheme, cumulants
from dandyroll_engine.schemes.greenlist import binomial_tail

_STAGES = (0, 5, 14)
"""The informed test counts the ones in the layers from each of these to the next."""

_GRID = np.concatenate(([0], special.expit(np.arange(-24, 10, 0.2)), [1]))

# The strongest rival's lead in the first layer, and how fast it takes the rest. Fitted to SmolLM2-135M's stories.
_LEAD, _LEAD_GROWTH = 0.6, 0.07


@dataclass(frozen=True)
class SynthID(Scheme):
    layers: int
    weighted: bool = True
    """Score the layers with the weights `layers` down to 1, not equally. It finds more."""

    score_step = 1.0

    @property
    def _weights(self) -> tuple[int, ...]:
        return tuple(range(self.layers, 0, -1)) if self.weighted else (1,) * self.layers

    @property
    def _places(self) -> tuple[int, ...]:
        """Weights whose sum is a number with each stage's count of ones as a digit."""
        places: list[int] = []
        for layer in range(self.layers):
            places.append(sum(places) + 1 if layer in _STAGES else places[-1])
        return tuple(places)

    def scores(self, words: Words) -> Floats:
        return _weighted_ones(words, self._weights).astype(np.float64)

    def mean_score(self, score: Floats, scored: Ints) -> Floats:
        """The mean, or weighted mean, of the g-values: 0.5 on unmarked text."""
        return np.asarray(score / (np.maximum(scored, 1) * sum(self._weights)))

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        if not self.weighted:
            return binomial_tail(score, scored * self.layers, 0.5)
        # A sum of fair coins has lighter tails than the normal, so this errs on the safe side.
        weights = np.array(self._weights)
        z = (2 * score - 1 - scored * weights.sum()) / np.sqrt(np.maximum(scored, 1) * (weights @ weights))
        return np.where(scored > 0, special.ndtr(-z), 1.0)

    def score_cumulants(self, p: Floats) -> Floats:
        chances = _sum_probabilities(self._weights, _LEAD, p)
        return cumulants(np.arange(chances.shape[1], dtype=np.float64), chances)

    def outcomes(self, words: Words) -> Ints:
        return _weighted_ones(words, self._places)

    def outcome_probabilities(self, p: Floats) -> Floats:
        return _sum_probabilities(self._places, 1.0, p)

    def typical_probabilities(self, p: Floats) -> Floats:
        return _sum_probabilities(self._places, _LEAD, p)


def _weighted_ones(words: Words, weights: tuple[int, ...]) -> Ints:
    first = np.ascontiguousarray(words[..., 0, :])
    return _look_up(first.ravel(), _byte_sums(weights)).reshape(first.shape)


@lru_cache(maxsize=128)
def _byte_sums(weights: tuple[int, ...]) -> Ints:
    """What each value of each byte of a word adds to the weighted sum, the highest byte first."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0)
    return np.asarray(np.pad(weights, (0, 32 - len(weights))).reshape(4, 8) @ bits, np.int64)


@compiled
def _look_up(words: Words, sums: Ints) -> Ints:
    result = np.empty(len(words), np.int64)
    for i, word in enumerate(words):
        result[i] = sums[0, word >> 24] + sums[1, word >> 16 & 255] + sums[2, word >> 8 & 255] + sums[3, word & 255]
    return result


def _sum_probabilities(weights: tuple[int, ...], lead: float, p: Floats) -> Floats:
    """The distribution of the weighted sum of g-values of a winner that began with probability p.

    Works back from the last layer. `wins[i, s]` is the chance that a token which now has probability
    _GRID[i] goes on to win, with a sum of s over the remaining layers.
    """
    wins = _GRID[:, None]
    for layer, weight in reversed(list(enumerate(weights))):
        swing = (1 - (1 - lead) * (1 - _LEAD_GROWTH) ** layer) / 2
        following, wins = wins, np.zeros((len(_GRID), wins.shape[1] + weight))
        for g in (0, 1):
            for rivals_with_one in (0.5 - swing, 0.5 + swing):
                after = _GRID * (1 + (1 - _GRID) * (g - rivals_with_one))
                wins[:, g * weight : g * weight + following.shape[1]] += _rows_at(after, following) / 4
    return _rows_at(p, wins) / p[:, None]


def _rows_at(p: Floats, table: Floats) -> Floats:
    place = np.interp(p, _GRID, np.arange(len(_GRID)))
    below = np.minimum(place.astype(int), len(_GRID) - 2)
    share = (place - below)[:, None]
    return np.asarray(table[below] * (1 - share) + table[below + 1] * share)
