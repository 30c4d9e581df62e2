"""The exact null distribution of a sum of log likelihood ratios.

A race is won or lost, so a few tokens give a lumpy sum, on which a saddlepoint approximation fails.
Rounded to a lattice, the terms can be convolved instead, with one Fourier transform.
"""

from functools import lru_cache

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.schemes.base import cumulants

_STEPS_A_NAT = 32
_ROUNDING = 1e-12
"""More than the transform's error, and than the mass outside the range that it covers."""

_TILTS = np.geomspace(0.01, 30, 24)


class Terms:
    """A token's term for each bin and outcome, in steps of the lattice."""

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
    """For a text with `counts` tokens in each bin."""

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
        """Chernoff's bound takes over where rounding hides the tail."""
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
