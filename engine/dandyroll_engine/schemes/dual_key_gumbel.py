"""Gumbel-max under two derived keys, with a coin for each token, so that one prompt gives many texts."""

import math
from dataclasses import dataclass

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Keys, Words
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import dual_keys
from dandyroll_engine.schemes.base import Scheme
from dandyroll_engine.schemes.gumbel import Gumbel, classes, exponentials

_SINGLE = Gumbel()
_UNMARKED = np.ones(1)
_NULL_OUTCOMES = _SINGLE.outcome_probabilities(_UNMARKED)


@dataclass(frozen=True)
class DualKeyGumbel(Scheme):
    second_share: float
    """The chance of the second key, and its weight in the score. A mark calls it `alpha`, as vLLM does."""

    def subkeys(self, secret: int) -> Keys:
        return dual_keys(secret)

    def scores(self, words: Words) -> Floats:
        return np.asarray(np.array([1 - self.second_share, self.second_share]) @ exponentials(words))

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        # vLLM takes the Gamma with the sum's mean and variance, which is too small in the far tail.
        return two_key_tails(score, scored, self.second_share)

    def score_cumulants(self, p: Floats) -> Floats:
        marked, unmarked = _SINGLE.score_cumulants(p), _SINGLE.score_cumulants(_UNMARKED)
        first, second = np.power.outer([1 - self.second_share, self.second_share], [1, 2, 3])
        cases = np.stack([first * marked + second * unmarked, first * unmarked + second * marked])
        means, variances, thirds = np.moveaxis(cases, 2, 0)
        chances = np.array([1 - self.second_share, self.second_share])
        shifts = means - chances @ means
        moments = means, variances + shifts**2, thirds + 3 * shifts * variances + shifts**3
        return np.stack([chances @ moment for moment in moments], axis=1)

    def outcomes(self, words: Words) -> Ints:
        each = classes(words)
        return each[..., 0, :] * _NULL_OUTCOMES.size + each[..., 1, :]

    def outcome_probabilities(self, p: Floats) -> Floats:
        first = _SINGLE.outcome_probabilities(p)[:, :, None] * _NULL_OUTCOMES
        both: Floats = (1 - self.second_share) * first + self.second_share * first.swapaxes(1, 2)
        return both.reshape(len(p), -1)


def two_key_tails(scores: Floats, scored: Ints | int, second_share: float) -> Floats:
    """Return the p-value of each score. `scored` holds one count, or one for each column of `scores`."""
    tails = np.array(scores, np.float64, order="C")
    _to_tails(tails.reshape(-1), np.asarray(scored, np.int64).ravel(), second_share)
    return tails


@compiled
def _to_tails(scores: Floats, counts: Ints, second_share: float) -> None:
    for index in range(len(scores)):
        score, count = scores[index], counts[index % len(counts)]
        z = _two_key_z_score(score / count, count, second_share) if count and score > 0 else -math.inf
        scores[index] = 0.5 * math.erfc(z / math.sqrt(2))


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
