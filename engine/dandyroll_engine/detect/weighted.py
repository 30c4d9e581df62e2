"""Tests that weight each token by what it is likely to carry: what they count, their terms and their exact null.

They count each distinct pair of a context and a token once, over all versions of a text. Which pairs there are depends
on the text alone, so on unmarked text their keyed values are still independent, and a version needs no correction.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Keys
from dandyroll_engine.carrier.p_values import BIN_PROBABILITIES
from dandyroll_engine.contexts import NEVER, repeat_distances, scored_positions
from dandyroll_engine.detect.candidates import Family
from dandyroll_engine.detect.tokens import FREE_WORD, Tokens
from dandyroll_engine.jit import compiled
from dandyroll_engine.schemes import Scheme, cumulants

_STEPS_A_NAT = 32
_ROUNDING = 1e-12
"""More than the Fourier transform's error, and than the mass outside the range that it covers."""

_TILTS = np.geomspace(0.01, 30, 24)

_FREE_SHARES = np.append(0, np.geomspace(0.02, FREE_WORD, 11))
"""Without a scorer, a pair's bin stands for one of these chances that the model chose its token freely."""

_SURPRISALS = -np.log(BIN_PROBABILITIES[1:])
FREE_TOKENS: Floats = np.append(0, _SURPRISALS * np.exp(-_SURPRISALS) / (_SURPRISALS * np.exp(-_SURPRISALS)).sum())
"""The share of each surprisal bin among tokens whose surprisal is exponential, with a mean of 1 nat."""


class WeightedTest:
    """The test of a copied text or of a group without a scorer. Guessed versions add noise, so pairs are weighted."""

    def __init__(self, family: Family, texts: Sequence[Tokens]) -> None:
        versions = [ids for text in texts for ids in text.ids_by_version]
        self.pairs = distinct_pairs(versions, [chance for text in texts for chance in text.chances], family.width)
        free_shares = np.concatenate([text.free_shares for text in texts])[self.pairs.positions]
        self.bins = np.searchsorted(1.2 * _FREE_SHARES, self.pairs.chances.clip(max=1) * free_shares)
        self._family, self.terms = family, _terms(family.scheme)
        self.null = Null(self.terms, np.bincount(self.bins, minlength=len(_FREE_SHARES)))

    def values(self, subkeys: Keys) -> Ints:
        """Return each pair's term under each key: (keys, pairs)."""
        words = self._family.words(subkeys, self.pairs.tokens, self.pairs.positions)
        return np.asarray(self.terms.values[self.bins, self._family.scheme.outcomes(words)])

    def p_values(self, subkeys: Keys) -> Floats:
        return self.null.p_values(self.values(subkeys).sum(axis=1))


@lru_cache(maxsize=64)
def _terms(scheme: Scheme) -> "Terms":
    outcomes = scheme.typical_probabilities(BIN_PROBABILITIES)
    return Terms(outcomes[0] + _FREE_SHARES[:, None] * (FREE_TOKENS @ outcomes - outcomes[0]))


class Pairs(NamedTuple):
    """The distinct pairs of a context and a token in some versions."""

    tokens: Ints
    """The versions, one after the other."""
    positions: Ints
    """Where each pair's token first stands in `tokens`, in rising order."""
    chances: Floats
    """The chance that the model wrote each pair: the sum over the versions that hold it."""


def distinct_pairs(versions: Sequence[Ints], chances: Sequence[float], width: int) -> Pairs:
    tokens = np.concatenate(versions)
    positions = np.flatnonzero(np.concatenate([scored_positions(ids, width) for ids in versions]))
    weights = np.repeat(chances, list(map(len, versions)))[positions]
    # A pair is the context, one token wider, of the position after it.
    labels = _context_labels(np.append(tokens, 0), width + 1)[positions + 1]
    firsts = _first_of_each(labels)
    sums = np.bincount(labels, weights).astype(float)
    return Pairs(tokens, positions[firsts], sums[labels[firsts]])


def one_a_context(pairs: Pairs, width: int) -> Pairs:
    """Keep the first pair of each context. A Gumbel replay reads rivals' values too, so two would be dependent."""
    firsts = _first_of_each(_context_labels(pairs.tokens, width)[pairs.positions])
    return Pairs(pairs.tokens, pairs.positions[firsts], pairs.chances[firsts])


def _first_of_each(labels: Ints) -> Ints:
    return np.sort(np.unique(labels, return_index=True)[1])


@compiled
def _context_labels(tokens: Ints, width: int) -> Ints:
    """Return, for each position, the first position that has the same context."""
    labels = np.arange(len(tokens))
    for position, distance in enumerate(repeat_distances(tokens, width)):
        if distance != NEVER:
            labels[position] = labels[position - distance]
    return labels


class Terms:
    """A token's log likelihood ratio for each bin and outcome, rounded to steps of a lattice."""

    def __init__(self, marked: Floats) -> None:
        """`marked` holds the chance of each outcome in each bin; bin 0 is unmarked."""
        self.chances = marked[0]
        self.values: Ints = np.rint(_STEPS_A_NAT * np.log(marked / self.chances)).astype(np.int64)
        self.cumulants = cumulants(self.values.astype(float), self.chances)
        exponents = (tilt / _STEPS_A_NAT * self.values for tilt in _TILTS)
        self.cgf = np.stack([special.logsumexp(part, b=self.chances, axis=1) for part in exponents], axis=1)
        in_nats = self.values / _STEPS_A_NAT
        self.log_ratios: Floats = in_nats - np.log(np.exp(in_nats) @ self.chances)[:, None]
        """The `values` in nats, shifted so that rounding leaves them true log likelihood ratios."""


class Null:
    """The exact null distribution of a sum of terms, for a text with `counts` tokens in each bin.

    A few tokens give a lumpy sum, on which a saddlepoint approximation fails. Rounded to a lattice, the terms can be
    convolved with one Fourier transform.
    """

    def __init__(self, terms: Terms, counts: Ints) -> None:
        mean, variance, _ = counts @ terms.cumulants
        self._lowest = int(mean - 10 * variance**0.5) - 10 * _STEPS_A_NAT
        size = 1 << int(22 * variance**0.5 + 60 * _STEPS_A_NAT).bit_length()
        transforms, log_transform = _log_transforms(terms, size), np.zeros(size // 2 + 1, complex)
        for used in np.flatnonzero(counts):  # a matrix product would wake BLAS's threads, which costs more
            log_transform += counts[used] * transforms[used]
        masses = np.roll(np.fft.irfft(np.exp(log_transform)), -self._lowest)
        self._tails = np.maximum(0, masses[::-1].cumsum()[::-1]) + _ROUNDING
        self._cgf = counts @ terms.cgf

    def p_values(self, sums: Ints) -> Floats:
        """Return the tail at each sum. Chernoff's bound takes over where rounding hides it."""
        bounds = np.exp(np.minimum(0, (self._cgf - sums[:, None] * _TILTS / _STEPS_A_NAT).min(axis=1)))
        return np.asarray(np.minimum(bounds, self._tails.take(sums - self._lowest, mode="clip")))

    def threshold(self, level: float) -> float:
        """Return the least sum whose p-value is under `level`."""
        bound = ((self._cgf - np.log(level)) / _TILTS).min() * _STEPS_A_NAT
        return float(min(bound, self._lowest + (self._tails > level).sum()) if level > _ROUNDING else bound)


@lru_cache(maxsize=16)
def _log_transforms(terms: Terms, size: int) -> Floats:
    masses = [np.bincount(row % size, terms.chances, size) for row in terms.values]
    return np.log(np.fft.rfft(masses) + 1e-300)
