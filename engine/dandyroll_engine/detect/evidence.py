"""The evidence in the versions of a copied text, and its weighted test without a scorer.

Each distinct pair of a context and a token counts once. Which pairs there are depends on the text alone, so on
unmarked text their keyed values are still independent, and adding a version needs no correction.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Keys, Mask
from dandyroll_engine.carrier.p_values import BIN_PROBABILITIES
from dandyroll_engine.contexts import NEVER, repeat_distances
from dandyroll_engine.detect.candidates import Family, first_uses, words_at
from dandyroll_engine.detect.tokens import load_tokenizer, piece_of
from dandyroll_engine.jit import compiled
from dandyroll_engine.schemes import Scheme, cumulants

_STEPS_A_NAT = 32
_ROUNDING = 1e-12
"""More than the transform's error, and than the mass outside the range that it covers."""

_TILTS = np.geomspace(0.01, 30, 24)


_STARTS_A_WORD, _OTHER, _SEEN_BEFORE = 0.6, 0.2, 0.5
"""The chance that a token was a free choice, and the factor on it where the same two tokens stood earlier."""

_FREE_SHARES = np.append(0, np.geomspace(0.02, _STARTS_A_WORD, 11))

_FREEST = -np.log(BIN_PROBABILITIES[1:])
FREE_TOKENS: Floats = np.append(0, _FREEST * np.exp(-_FREEST) / (_FREEST * np.exp(-_FREEST)).sum())
"""The share of each surprisal bin among tokens whose surprisal is exponential, with a mean of 1 nat."""


class Pairs(NamedTuple):
    tokens: Ints
    """The versions, one after the other."""
    positions: Ints
    """Where each pair's token stands in `tokens`, in rising order."""
    chances: Floats
    """The chance that the model wrote each pair: the sum over the versions that hold it."""


def distinct_pairs(versions: Sequence[Ints], chances: Sequence[float], width: int) -> Pairs:
    tokens, starts = np.concatenate(versions), np.cumsum([0, *map(len, versions)])
    uses = [first_uses(ids, width) + start for ids, start in zip(versions, starts, strict=False)]
    weights = np.repeat(chances, list(map(len, uses)))
    return Pairs(tokens, *_merged(tokens, width, np.concatenate(uses), weights))


def one_a_context(pairs: Pairs, width: int) -> Pairs:
    """Keep the first pair of each context. A Gumbel replay reads rivals' values too, so two would be dependent."""
    contexts = _first_places(repeat_distances(pairs.tokens, width))[pairs.positions]
    kept = np.sort(np.unique(contexts, return_index=True)[1])
    return Pairs(pairs.tokens, pairs.positions[kept], pairs.chances[kept])


@compiled
def _first_places(distances: Ints) -> Ints:
    places = np.arange(len(distances))
    for place, distance in enumerate(distances):
        if distance != NEVER:
            places[place] = places[place - distance]
    return places


@compiled
def _merged(tokens: Ints, width: int, positions: Ints, weights: Floats) -> tuple[Ints, Floats]:
    # A pair is the context, one token wider, of the position after it.
    firsts = _first_places(repeat_distances(np.append(tokens, 0), width + 1))
    slots, count = np.full(len(firsts), -1), 0
    kept, sums = np.empty_like(positions), np.zeros(len(positions))
    for index, position in enumerate(positions):
        first = firsts[position + 1]
        if slots[first] < 0:
            slots[first], kept[count], count = count, position, count + 1
        sums[slots[first]] += weights[index]
    return kept[:count], sums[:count]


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
        """The same in nats, shifted so that rounding leaves them true likelihood ratios."""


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
        """The tail at each sum. Chernoff's bound takes over where rounding hides it."""
        bounds = np.exp(np.minimum(0, (self._cgf - sums[:, None] * _TILTS / _STEPS_A_NAT).min(axis=1)))
        return np.asarray(np.minimum(bounds, self._tails.take(sums - self._lowest, mode="clip")))

    def threshold(self, level: float) -> float:
        """The least sum whose p-value is under `level`."""
        bound = ((self._cgf - np.log(level)) / _TILTS).min() * _STEPS_A_NAT
        return float(min(bound, self._lowest + (self._tails > level).sum()) if level > _ROUNDING else bound)


@lru_cache(maxsize=16)
def _log_transforms(terms: Terms, size: int) -> Floats:
    masses = [np.bincount(row % size, terms.chances, size) for row in terms.values]
    return np.log(np.fft.rfft(masses) + 1e-300)


class CopyTest:
    """The test of a copied text. Guesses add noise, so each pair is weighted by what it is likely to carry."""

    def __init__(self, family: Family, pairs: Pairs, free_shares: Floats) -> None:
        self._family, self._pairs, self.terms = family, pairs, _terms(family.scheme)
        self.bins = np.searchsorted(1.2 * _FREE_SHARES, pairs.chances * free_shares[pairs.positions])
        self.null = Null(self.terms, np.bincount(self.bins, minlength=len(_FREE_SHARES)))

    def values(self, subkeys: Keys) -> Ints:
        """Each pair's term under each key: (keys, pairs)."""
        words = words_at(subkeys, self._pairs.tokens, self._family.width, self._pairs.positions)
        return self.terms.values[self.bins, self._family.scheme.outcomes(words)]

    def p_values(self, subkeys: Keys) -> Floats:
        return self.null.p_values(self.values(subkeys).sum(axis=1))


def free_shares(ids: Ints, tokenizer: str) -> Floats:
    """The chance that each token of one version was a free choice, with no model to ask."""
    shapes = _known_shapes(tokenizer)
    for token in set(ids[~shapes[0, ids]].tolist()):
        piece = piece_of(tokenizer, token)
        shapes[:, token] = True, piece[:1] == " ", piece.lstrip(" ")[:1].isalpha(), piece[-1:].isalpha()
    _, after_space, starts_with_letter, ends_with_letter = shapes[:, ids]
    starts_a_word = starts_with_letter & (after_space | ~np.roll(ends_with_letter, 1))
    seen = repeat_distances(np.append(ids, 0), 2)[1:] != NEVER
    return np.where(starts_a_word, _STARTS_A_WORD, _OTHER) * np.where(seen, _SEEN_BEFORE, 1)


@lru_cache(maxsize=16)
def _known_shapes(tokenizer: str) -> Mask:
    """A table of each token's shape. It is filled as tokens are met, since decoding them all takes a second."""
    return np.zeros((4, load_tokenizer(tokenizer).full_size), bool)


@lru_cache(maxsize=64)
def _terms(scheme: Scheme) -> Terms:
    outcomes = scheme.typical_probabilities(BIN_PROBABILITIES)
    return Terms(outcomes[0] + _FREE_SHARES[:, None] * (FREE_TOKENS @ outcomes - outcomes[0]))
