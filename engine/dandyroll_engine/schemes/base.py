"""What every scheme tells the tests and forecasts about itself."""

from abc import ABC, abstractmethod

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Keys, Words


class Scheme(ABC):
    """`words` is always (..., subkeys, tokens): the PRF's word for each token under each of `subkeys`.

    `p` is a vector of probabilities with which tokens were sampled. A token with p = 1 had no
    choice, so that case is also the null hypothesis.
    """

    score_step = 0.0
    """The gap between possible sums of scores, where they are discrete."""

    def subkeys(self, secret: int) -> Keys:
        return np.array([secret], np.uint64)

    @abstractmethod
    def scores(self, words: Words) -> Floats:
        """Each token's term in the text-only test: (..., tokens)."""

    @abstractmethod
    def p_value(self, score: Floats, scored: Ints) -> Floats:
        """The chance that `scored` unmarked tokens sum to `score` or more, element by element."""

    @abstractmethod
    def score_cumulants(self, p: Floats) -> Floats:
        """Mean, variance and third central moment of a marked token's score: (len(p), 3)."""

    @abstractmethod
    def outcomes(self, words: Words) -> Ints:
        """Each token's keyed values, reduced to one of a few classes for the informed test: (..., tokens)."""

    @abstractmethod
    def outcome_probabilities(self, p: Floats) -> Floats:
        """How a marked token falls into those classes: (len(p), classes).

        Where that depends on how the other tokens shared 1 - p, this is the case of a single rival. It
        leaves the faintest mark, so a faint mark is never taken for a missing one.
        """

    def typical_probabilities(self, p: Floats) -> Floats:
        """The same among the rivals that a language model usually has, for forecasts."""
        return self.outcome_probabilities(p)


def cumulants(values: Floats, chances: Floats) -> Floats:
    """Mean, variance and third central moment of each row."""
    mean = (chances * values).sum(axis=1)
    central = [(chances * (values - mean[:, None]) ** power).sum(axis=1) for power in (2, 3)]
    return np.stack([mean, *central], axis=1)
