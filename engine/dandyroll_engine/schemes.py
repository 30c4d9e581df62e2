"""The four schemes as statistics: each one's score, its null distribution, and what marking does to it.

The draws themselves are in `kernels`.
"""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Keys, Words
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import dual_keys, uniforms
from dandyroll_engine.watermark import Watermark


class Scheme(ABC):
    """What a scheme tells the tests and forecasts about itself.

    `words` is always (..., subkeys, tokens): the PRF's word for each token under each of `subkeys`.
    `p` is a vector of probabilities with which tokens were sampled. A token with p = 1 had no
    choice, so that case is also the null hypothesis.
    """

    score_step = 0.0
    """The gap between possible sums of scores, where they are discrete."""

    def subkeys(self, secret: int) -> Keys:
        return np.array([secret], np.uint64)

    @abstractmethod
    def scores(self, words: Words) -> Floats:
        """Return each token's term in the text-only test: (..., tokens)."""

    @abstractmethod
    def p_value(self, score: Floats, scored: Ints) -> Floats:
        """Return the chance that `scored` unmarked tokens sum to `score` or more, element by element."""

    @abstractmethod
    def score_cumulants(self, p: Floats) -> Floats:
        """Mean, variance and third central moment of a marked token's score: (len(p), 3)."""

    @abstractmethod
    def outcomes(self, words: Words) -> Ints:
        """Return each token's keyed values, reduced to one of a few classes for the informed test: (..., tokens)."""

    @abstractmethod
    def outcome_probabilities(self, p: Floats) -> Floats:
        """Return how a marked token falls into those classes: (len(p), classes).

        Where that depends on how the other tokens shared 1 - p, this is the case of a single rival. It
        leaves the faintest mark, so a faint mark is never taken for a missing one.
        """

    def typical_probabilities(self, p: Floats) -> Floats:
        """Return the chances of those classes among the rivals that a language model usually has, for forecasts."""
        return self.outcome_probabilities(p)


def cumulants(values: Floats, chances: Floats) -> Floats:
    """Mean, variance and third central moment of each row."""
    mean = (chances * values).sum(axis=1)
    central = [(chances * (values - mean[:, None]) ** power).sum(axis=1) for power in (2, 3)]
    return np.stack([mean, *central], axis=1)


def scheme_of(mark: Watermark) -> Scheme:
    match mark.scheme:
        case "gumbel":
            return Gumbel()
        case "dual_key_gumbel":
            return DualKeyGumbel(mark.alpha)
        case "synthid":
            return SynthID(mark.layers)
        case "greenlist":
            return Greenlist(mark.gamma, math.inf if mark.hard else mark.delta)


# Classes of u, evenly spaced in log-odds: a rare token's u crowds against 1.
_EDGES = special.expit(np.arange(-4.5, 12.1, 0.5))
_EDGE_WORDS = (_EDGES * 2**32).astype(np.uint32)


@dataclass(frozen=True)
class Gumbel(Scheme):
    """Draws the token with the highest logit - ln(-ln u). That token's u is uniform unmarked, Beta(1/p, 1) marked."""

    def scores(self, words: Words) -> Floats:
        return _exponentials(words)[..., 0, :]

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        return np.where(scored > 0, special.gammaincc(scored, score), 1.0)

    def score_cumulants(self, p: Floats) -> Floats:
        columns = [(-1) ** n * (special.polygamma(n, 1 + 1 / p) - special.polygamma(n, 1)) for n in range(3)]
        return np.stack(columns, axis=1)

    def outcomes(self, words: Words) -> Ints:
        return _classes(words)[..., 0, :]

    def outcome_probabilities(self, p: Floats) -> Floats:
        return np.asarray(np.diff(_EDGES ** (1 / p[:, None]), prepend=0, append=1))


def _classes(words: Words) -> Ints:
    return _edges_passed(words.ravel()).reshape(words.shape)


@compiled
def _edges_passed(words: Words) -> Ints:
    """Counting vectorises, where a binary search would mispredict at each step."""
    counts = np.zeros(len(words), np.int32)
    for edge in _EDGE_WORDS:
        for index in range(len(words)):
            counts[index] += words[index] >= edge
    return counts.astype(np.int64)


def _exponentials(words: Words) -> Floats:
    """-ln(1 - u), which is Exp(1) on unmarked text."""
    return -np.log(1 - uniforms(words))


_SINGLE, _UNMARKED = Gumbel(), np.ones(1)
_NULL_OUTCOMES = _SINGLE.outcome_probabilities(_UNMARKED)


@dataclass(frozen=True)
class DualKeyGumbel(Scheme):
    """Gumbel-max under two derived keys, with a coin for each token, so that one prompt gives many texts."""

    second_share: float
    """The chance of the second key, and its weight in the score. A mark calls it `alpha`, as vLLM does."""

    def subkeys(self, secret: int) -> Keys:
        return dual_keys(secret)

    def scores(self, words: Words) -> Floats:
        return np.asarray(np.array([1 - self.second_share, self.second_share]) @ _exponentials(words))

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        # vLLM takes the Gamma with the sum's mean and variance, which is too small in the far tail.
        tails = np.array(score, np.float64, order="C")
        _to_tails(tails.reshape(-1), np.asarray(scored, np.int64).ravel(), self.second_share)
        return tails

    def score_cumulants(self, p: Floats) -> Floats:
        return self.mixed_cumulants(p, np.array([1 - self.second_share, self.second_share, 0]))

    def mixed_cumulants(self, p: Floats, chances: Floats) -> Floats:
        """Return the score's cumulants, given the `chances` of a draw under the first key, the second or none."""
        marked, unmarked = _SINGLE.score_cumulants(p), _SINGLE.score_cumulants(np.ones_like(p))
        first, second = np.power.outer([1 - self.second_share, self.second_share], [1, 2, 3])
        cases = [first * marked + second * unmarked, first * unmarked + second * marked, (first + second) * unmarked]
        means, variances, thirds = np.moveaxis(np.stack(cases), 2, 0)
        shifts = means - chances @ means
        moments = means, variances + shifts**2, thirds + 3 * shifts * variances + shifts**3
        return np.stack([chances @ moment for moment in moments], axis=1)

    def outcomes(self, words: Words) -> Ints:
        each = _classes(words)
        return each[..., 0, :] * _NULL_OUTCOMES.size + each[..., 1, :]

    def outcome_probabilities(self, p: Floats) -> Floats:
        return self.joint_probabilities(_SINGLE.outcome_probabilities(p), _NULL_OUTCOMES)

    def joint_probabilities(self, marked: Floats, unmarked: Floats) -> Floats:
        """Return the chances of both keys' classes together, from those under the key that drew and under the other."""
        first = marked[:, :, None] * unmarked
        both: Floats = (1 - self.second_share) * first + self.second_share * first.swapaxes(1, 2)
        return both.reshape(len(marked), -1)


@compiled
def _to_tails(scores: Floats, counts: Ints, second_share: float) -> None:
    """Replace each score by its p-value. `counts` holds one count, or one for each column of the flattened scores."""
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


# How the tokens that were not drawn usually share the remaining probability, and the mass that truncation takes
# from their end. Fitted to SmolLM2-135M. Untruncated, a hard list does better still: all is green.
_RIVALS = np.array([0.55, 0.17, 0.09, 0.06, 0.04, 0.03, 0.03, 0.03])
_CUT_OFF = 0.1


@dataclass(frozen=True)
class Greenlist(Scheme):
    """Favours a keyed share of the vocabulary. Unlike the other schemes, it distorts the output."""

    gamma: float
    delta: float
    """Infinite for the hard list."""

    score_step = 1.0

    def scores(self, words: Words) -> Floats:
        return self.outcomes(words).astype(np.float64)

    def z_score(self, score: Floats, scored: Ints) -> Floats:
        return (score - self.gamma * scored) / np.sqrt(self.gamma * (1 - self.gamma) * np.maximum(scored, 1))

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        return _binomial_tail(score, scored, self.gamma)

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


def _binomial_tail(successes: Floats, trials: Ints, chance: float) -> Floats:
    """Return the exact chance of that many successes or more."""
    return np.where(successes > 0, special.betainc(successes, trials - successes + 1, chance), 1.0)


_STAGES = (0, 5, 14)
"""The informed test counts the ones in the layers from each of these to the next."""

_GRID = np.concatenate(([0], special.expit(np.arange(-24, 10, 0.2)), [1]))

# The strongest rival's lead in the first layer, and how fast it takes the rest. Fitted to SmolLM2-135M's stories.
_LEAD, _LEAD_GROWTH = 0.6, 0.07


@dataclass(frozen=True)
class SynthID(Scheme):
    """A tournament: 2**layers samples meet in pairs, and in layer l the higher g-value, bit 31 - l, wins.

    Unmarked, a token's g-values are fair coins. A layer multiplies its probability p by 1 + g - (the mass
    with g = 1), so the winner has more ones: most in the first layers, before one token takes the lead.
    """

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
        """Return the mean, or weighted mean, of the g-values: 0.5 on unmarked text."""
        return np.asarray(score / (np.maximum(scored, 1) * sum(self._weights)))

    def p_value(self, score: Floats, scored: Ints) -> Floats:
        if not self.weighted:
            return _binomial_tail(score, scored * self.layers, 0.5)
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
    """Return what each value of each byte of a word adds to the weighted sum, the highest byte first."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0)
    return np.asarray(np.pad(weights, (0, 32 - len(weights))).reshape(4, 8) @ bits, np.int64)


@compiled
def _look_up(words: Words, sums: Ints) -> Ints:
    result = np.empty(len(words), np.int64)
    for i, word in enumerate(words):
        result[i] = sums[0, word >> 24] + sums[1, word >> 16 & 255] + sums[2, word >> 8 & 255] + sums[3, word & 255]
    return result


def _sum_probabilities(weights: tuple[int, ...], lead: float, p: Floats) -> Floats:
    """Return the distribution of the weighted sum of g-values of a winner that began with probability p.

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
