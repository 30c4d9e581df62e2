"""The test that weighs each token by how free the model was, given a scorer's reading of the text.

It is the likelihood ratio of `informed`, with the scorer's probabilities in place of recorded ones.
They depend on the text alone, so a poor scorer or a wrong prompt costs power, never false positives.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Keys
from dandyroll_engine.carrier.forecast import power
from dandyroll_engine.carrier.informed_test import BIN_PROBABILITIES, BINS, surprisal_bins
from dandyroll_engine.carrier.raw_logprobs import sampled_logprobs
from dandyroll_engine.detect.candidates import Group, words_at
from dandyroll_engine.detect.lattice import Null, Terms
from dandyroll_engine.detect.race import race_outcomes, race_probabilities
from dandyroll_engine.detect.result import Test
from dandyroll_engine.detect.scorer import Reading
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.schemes import Scheme
from dandyroll_engine.schemes.base import cumulants
from dandyroll_engine.schemes.dual_key_gumbel import DualKeyGumbel
from dandyroll_engine.schemes.gumbel import Gumbel

USUAL_SAMPLING = Sampling(temperature=0.7, top_p=0.98)
"""Assumed where none is given."""

_LEAST_TRUST = 0.15
"""`not_watermarked` must hold if only this share of the tokens that look free were. In edited text the
freest-looking tokens are the edits."""


class Belief(NamedTuple):
    """How far to believe the scorer."""

    test: Test
    trust: float
    """The chance that a token is unedited and was about as free as it looks."""
    blur: float
    """The scale of the error in its log-odds."""


INFORMED = Belief("informed", trust=0.85, blur=0.25)
RESCORED = Belief("rescored", trust=0.8, blur=0.5)


class Rivals(NamedTuple):
    tokens: Ints
    chances: Floats


class Freedom(NamedTuple):
    """What the sampler chose from, a row a token."""

    logprobs: Floats
    rivals: Rivals | None = None
    """None where the scorer has another vocabulary."""


def sampled(reading: Reading, sampling: Sampling) -> Freedom:
    """Apply temperature and truncation. A rival that would have been cut gets a chance of 0."""
    raw = np.column_stack((reading.logprobs, reading.rival_logprobs))
    tempered = sampled_logprobs(reading.logprobs, raw, Sampling(sampling.temperature))
    chances = np.exp(np.minimum(0, tempered[:, None] + (raw - raw[:, :1]) / sampling.temperature))
    own, rivals = chances[:, :1], chances[:, 1:]
    mass_ahead = rivals.cumsum(axis=1) - rivals + own * (own > rivals)
    rank = np.arange(rivals.shape[1]) + (own > rivals)
    kept = (mass_ahead < sampling.top_p) & (rank < (sampling.top_k or np.inf))
    kept &= rivals >= sampling.min_p * chances.max(axis=1, keepdims=True)
    rivals = rivals * kept
    mass = np.where(kept.all(axis=1), 1, own[:, 0] + rivals.sum(axis=1) + 1e-300)
    return Freedom(tempered - np.log(mass), Rivals(reading.rivals, rivals / mass[:, None]))


def transferred(freedom: Freedom, from_edges: Floats, to_edges: Floats) -> Freedom:
    """Spread each token's surprisal over its characters, and gather it under another tokenizer."""
    totals = np.append(0, freedom.logprobs.cumsum())
    return Freedom(np.diff(np.interp(to_edges, from_edges, totals)))


class WeightedTest:
    """For one text and one group of candidates."""

    def __init__(self, group: Group, tokens: Ints, positions: Ints, freedom: Freedom, belief: Belief) -> None:
        self.test, self._group, self._tokens, logprobs = belief.test, group, tokens, freedom.logprobs
        rivals = freedom.rivals if isinstance(group.scheme, Gumbel | DualKeyGumbel) else None
        if rivals:
            against = rivals.chances.sum(axis=1) + 1e-300
            logprobs = logprobs - np.logaddexp(logprobs, np.log(against))
            rivals = Rivals(rivals.tokens, rivals.chances / against[:, None])
        bins = surprisal_bins(logprobs[positions])
        self._positions, self._bins = positions[bins > 0], bins[bins > 0]
        self._race = rivals and (rivals.tokens[self._positions], rivals.chances[self._positions])
        self._terms, self._weakest = _tables(group.scheme, bool(rivals), belief)
        self._counts = np.bincount(self._bins, minlength=BINS)
        self._null = Null(self._terms, self._counts)

    def p_values(self, subkeys: Keys) -> Floats:
        where = subkeys, self._tokens, self._group.width, self._positions
        outcomes = race_outcomes(*where, *self._race) if self._race else self._group.scheme.outcomes(words_at(*where))
        return self._null.p_values(self._terms.values[self._bins, outcomes].sum(axis=1))

    def power(self, level: float) -> float:
        """The chance of a p-value under `level`, had the text been marked as weakly as _LEAST_TRUST allows."""
        return power(self._counts, self._weakest, self._null.threshold(level)) if len(self._bins) else 0.0


@lru_cache(maxsize=64)
def _tables(scheme: Scheme, races: bool, belief: Belief) -> tuple[Terms, Floats]:
    if races:
        marked = race_probabilities(belief.blur, scheme.alpha if isinstance(scheme, DualKeyGumbel) else None)
    else:
        marked = scheme.typical_probabilities(BIN_PROBABILITIES)
    terms = Terms(marked, belief.trust)
    return terms, cumulants(terms.values.astype(float), marked[0] + _LEAST_TRUST * (marked - marked[0]))
