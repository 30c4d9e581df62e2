"""What speculative decoding in stock vLLM leaves of a mark. The plugin's text is the same with and without it.

Under `dual_key_gumbel`, an accepted draft won under the first key, but among the drafter's
probabilities. A token that replaces a draft won under the second key, among what the drafter
underrated. Alpha plays no part. Under `gumbel`, accepted drafts are not keyed at all.

A response shows neither a token's role nor the drafter's probabilities. So each token is taken to be
marked in the usual way under one of the keys, or else not at all, in shares that are typical of real
drafters. The informed test trusts only part of those shares, as much as every drafter tried delivers,
which keeps a marked response from being called `missing`.
docs/detection-accuracy.md has the measurements.
"""

from dataclasses import dataclass

import numpy as np

from dandyroll_engine.arrays import Floats
from dandyroll_engine.schemes import DualKeyGumbel, Gumbel, Scheme
from dandyroll_engine.watermark import Watermark

_UNMARKED = np.ones(1)
_SHARE_OF_A_KEY = 0.37


def speculated(mark: Watermark) -> tuple[Scheme, float]:
    """Return a stock scheme as it behaves under speculation, and the share of it that the informed test trusts."""
    if mark.scheme == "dual_key_gumbel":
        return _SpeculatedDualKey(mark.alpha), 0.8
    return _TargetOnlyGumbel(), 0.4


@dataclass(frozen=True)
class _SpeculatedDualKey(DualKeyGumbel):
    def score_cumulants(self, p: Floats) -> Floats:
        marked, unmarked = Gumbel().score_cumulants(p), Gumbel().score_cumulants(_UNMARKED)
        a, b = np.power.outer([1 - self.second_share, self.second_share], [1, 2, 3])
        return _mixture([a * marked + b * unmarked, a * unmarked + b * marked], (a + b) * unmarked)

    def outcome_probabilities(self, p: Floats) -> Floats:
        return _diluted(DualKeyGumbel(0.5), p, 2 * _SHARE_OF_A_KEY)


@dataclass(frozen=True)
class _TargetOnlyGumbel(Gumbel):
    def score_cumulants(self, p: Floats) -> Floats:
        return _mixture([Gumbel().score_cumulants(p)], Gumbel().score_cumulants(_UNMARKED))

    def outcome_probabilities(self, p: Floats) -> Floats:
        return _diluted(Gumbel(), p, _SHARE_OF_A_KEY)


def _diluted(scheme: Scheme, p: Floats, share: float) -> Floats:
    return share * scheme.outcome_probabilities(p) + (1 - share) * scheme.outcome_probabilities(_UNMARKED)


def _mixture(keyed: list[Floats], unkeyed: Floats) -> Floats:
    """The first three cumulants of a score that has those of one of the cases."""
    cases = [*((_SHARE_OF_A_KEY, case) for case in keyed), (1 - _SHARE_OF_A_KEY * len(keyed), unkeyed)]
    first, second, third = sum(share * _raw_moments(*case.T) for share, case in cases)  # type: ignore[misc]
    return np.stack([first, second - first**2, third - 3 * first * second + 2 * first**3], axis=1)


def _raw_moments(mean: Floats, variance: Floats, third: Floats) -> Floats:
    return np.stack([mean, variance + mean**2, third + 3 * mean * variance + mean**3])
