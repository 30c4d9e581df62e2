"""Green list: favour a keyed share of the vocabulary. Unlike the other schemes, it distorts the output."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Words
from dandyroll_engine.schemes.base import Scheme, cumulants

# How the tokens that were not drawn usually share the remaining probability, and the mass that truncation takes
# from their end. Fitted to SmolLM2-135M. Untruncated, a hard list does better still: all is green.
_RIVALS = np.array([0.55, 0.17, 0.09, 0.06, 0.04, 0.03, 0.03, 0.03])
_CUT_OFF = 0.1


@dataclass(frozen=True)
class Greenlist(Scheme):
    gamma: float
    delta: float
    """Infinite for the hard list."""

    score_step = 1.0

    def scores(self, words: Words) -> Floats:
        return self.outcomes(words).astype(np.float64)

    def z_score(self, score: Floats, scored: Ints) -> Floats:
        return (score - self.gamma * scored) / np.sqrt(self.gamma * (1 - self.gamma) * np.maximum(scored, 1))

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        return binomial_tail(score, scored, self.gamma)

    def score_cumulants(self, p: Floats) -> Floats:
        return cumulants(np.arange(2.0), self.typical_probabilities(p))

    def outcomes(self, words: Words) -> Ints:
        return (words[..., 0, :] < int(self.gamma * 2**32)).astype(np.int64)

    def outcome_probabilities(self, p: Floats) -> Floats:
        return self._among(np.ones((len(p), 1)), p)

    def typical_probabilities(self, p: Floats) -> Floats:
        kept = np.outer(1 - p, _RIVALS[::-1].cumsum()[::-1]) > _CUT_OFF
        kept[:, 0] = True
        return self._among(kept * _RIVALS / (kept @ _RIVALS)[:, None], p)

    def _among(self, rivals: Floats, p: Floats) -> Floats:
        """Red or green, by Bayes' rule from the chance of being drawn under every colouring."""
        colourings = np.array(list(itertools.product((0, 1), repeat=rivals.shape[1])))
        chances = np.where(colourings, self.gamma, 1 - self.gamma).prod(axis=1)
        weights = np.array([max(math.exp(-self.delta), 1e-100), 1])  # above 0, so that all red is the ordinary draw
        own = np.outer(p, weights)[..., None]
        drawn = (own / (own + ((1 - p)[:, None] * rivals @ weights[colourings].T)[:, None])) @ chances
        joint: Floats = drawn * [1 - self.gamma, self.gamma]
        return np.asarray(joint / joint.sum(axis=1, keepdims=True))


def binomial_tail(successes: Floats, trials: Ints, chance: float) -> Floats:
    """The exact chance of that many successes or more."""
    return np.where(successes > 0, special.betainc(successes, trials - successes + 1, chance), 1.0)
