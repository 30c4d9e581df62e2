"""Gumbel-max under two derived keys, with a coin for each token, so that one prompt gives many texts."""

from dataclasses import dataclass

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Keys, Words
from dandyroll_engine.prf import dual_keys
from dandyroll_engine.schemes.base import Scheme
from dandyroll_engine.schemes.gumbel import Gumbel, classes, exponentials, gamma_tail

_SINGLE = Gumbel()
_UNMARKED = np.ones(1)
_NULL_OUTCOMES = _SINGLE.outcome_probabilities(_UNMARKED)


@dataclass(frozen=True)
class DualKeyGumbel(Scheme):
    alpha: float
    """The chance of the second key, and its weight in the score."""

    def subkeys(self, key: int) -> Keys:
        return dual_keys(key)

    def scores(self, words: Words) -> Floats:
        return np.asarray(np.array([1 - self.alpha, self.alpha]) @ exponentials(words))

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        # The Gamma with the sum's mean and variance, as in vLLM.
        variance = (1 - self.alpha) ** 2 + self.alpha**2
        return gamma_tail(score / variance, scored / variance)

    def score_cumulants(self, p: Floats) -> Floats:
        marked, unmarked = _SINGLE.score_cumulants(p), _SINGLE.score_cumulants(_UNMARKED)
        first, second = np.power.outer([1 - self.alpha, self.alpha], [1, 2, 3])
        cases = np.stack([first * marked + second * unmarked, first * unmarked + second * marked])
        means, variances, thirds = np.moveaxis(cases, 2, 0)
        chances = np.array([1 - self.alpha, self.alpha])
        shifts = means - chances @ means
        moments = means, variances + shifts**2, thirds + 3 * shifts * variances + shifts**3
        return np.stack([chances @ moment for moment in moments], axis=1)

    def outcomes(self, words: Words) -> Ints:
        each = classes(words)
        return each[..., 0, :] * _NULL_OUTCOMES.size + each[..., 1, :]

    def outcome_probabilities(self, p: Floats) -> Floats:
        first = _SINGLE.outcome_probabilities(p)[:, :, None] * _NULL_OUTCOMES
        both: Floats = (1 - self.alpha) * first + self.alpha * first.swapaxes(1, 2)
        return both.reshape(len(p), -1)
