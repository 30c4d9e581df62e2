"""The test that weighs each token by how free the model was, given a scorer's reading of the text.

It is the likelihood ratio of `carrier.informed_test`, with the scorer's probabilities in place of recorded ones.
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
from dandyroll_engine.detect.pairs import distinct_pairs, one_a_context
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


class ScorerTrust(NamedTuple):
    """How far to believe the scorer."""

    test: Test
    share: float
    """Of the tokens that were about as free as they look."""
    blur: float
    """The scale of the error in its log-odds."""


WITH_PROMPT = ScorerTrust("informed", share=0.92, blur=0.25)
WITHOUT_PROMPT = ScorerTrust("rescored", share=0.92, blur=0.7)

_INTACT = np.array([1, 0.5, 0.15, 0.02])
"""A token and its context are what the model wrote with about one of these chances."""


class Rivals(NamedTuple):
    tokens: Ints
    chances: Floats


class Draws(NamedTuple):
    """What the sampler chose from, a row a token."""

    logprobs: Floats
    rivals: Rivals | None = None
    """None where the scorer has another vocabulary."""


class ReadVersion(NamedTuple):
    """A version of a text that a scorer has read."""

    ids: Ints
    draws: Draws
    chance: float
    unedited: Floats
    """For each token, the chance that nobody put it in."""
    guesses: Floats | None = None
    """In a repaired version, below 1 where we put a word in: the chance that it is the right one."""

    def intact(self, width: int) -> Floats:
        """That each token and its context are as the model wrote them. Our own guess is no evidence."""
        right = self.unedited.clip(0.01) * (1 if self.guesses is None else np.sqrt(self.guesses))
        intact: Floats = np.exp(np.convolve(np.log(right), np.ones(width + 1))[: len(right)])
        return intact if self.guesses is None else intact * (self.guesses == 1)


def sampled(reading: Reading, sampling: Sampling) -> Draws:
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
    return Draws(tempered - np.log(mass), Rivals(reading.rivals, rivals / mass[:, None]))


def transferred(draws: Draws, from_edges: Floats, to_edges: Floats) -> Draws:
    """Spread each token's surprisal over its characters, and gather it under another tokenizer."""
    totals = np.append(0, draws.logprobs.cumsum())
    return Draws(np.diff(np.interp(to_edges, from_edges, totals)))


class RescoredTest:
    """For one text and one group of candidates. Where versions share a context, the first one's token counts."""

    def __init__(self, group: Group, versions: list[ReadVersion], trust: ScorerTrust) -> None:
        pairs = distinct_pairs([each.ids for each in versions], [each.chance for each in versions], group.width)
        pairs = one_a_context(pairs, group.width)
        chances = (
            pairs.chances.clip(max=1) * np.concatenate([each.intact(group.width) for each in versions])[pairs.positions]
        )
        self.test, self._group, self._tokens = trust.test, group, pairs.tokens
        logprobs, rivals = np.concatenate([each.draws.logprobs for each in versions]), None
        known = [each.draws.rivals for each in versions if each.draws.rivals]
        if known and isinstance(group.scheme, Gumbel | DualKeyGumbel):
            rivals = Rivals(
                np.concatenate([each.tokens for each in known]), np.concatenate([each.chances for each in known])
            )
        if rivals:
            against = rivals.chances.sum(axis=1) + 1e-300
            logprobs = logprobs - np.logaddexp(logprobs, np.log(against))
            rivals = Rivals(rivals.tokens, rivals.chances / against[:, None])
        bins = surprisal_bins(logprobs[pairs.positions])
        doubts = (chances[:, None] < np.sqrt(_INTACT[:-1] * _INTACT[1:])).sum(axis=1)
        self.positions, self._bins = pairs.positions[bins > 0], (bins + BINS * doubts)[bins > 0]
        self._race = rivals and (rivals.tokens[self.positions], rivals.chances[self.positions])
        self._terms, self._weakest = _tables(group.scheme, bool(rivals), trust)
        self._counts = np.bincount(self._bins, minlength=len(self._weakest))
        self._null = Null(self._terms, self._counts)

    def outcomes(self, subkeys: Keys) -> Ints:
        """(candidates, positions)"""
        where = subkeys, self._tokens, self._group.width, self.positions
        return race_outcomes(*where, *self._race) if self._race else self._group.scheme.outcomes(words_at(*where))

    def p_values(self, outcomes: Ints) -> Floats:
        return self._null.p_values(self._terms.values[self._bins, outcomes].sum(axis=1))

    def log_ratios(self, outcomes: Ints) -> Floats:
        """For spans, with no doubts: what a person wrote looks like edits, and must count against the mark."""
        return np.asarray(self._terms.log_ratios[self._bins % BINS, outcomes])

    def power(self, level: float) -> float:
        """The chance of a p-value under `level`, had the text been marked as weakly as _LEAST_TRUST allows."""
        return power(self._counts, self._weakest, self._null.threshold(level)) if len(self._bins) else 0.0


@lru_cache(maxsize=64)
def _tables(scheme: Scheme, races: bool, trust: ScorerTrust) -> tuple[Terms, Floats]:
    if races:
        marked = race_probabilities(trust.blur, scheme.second_share if isinstance(scheme, DualKeyGumbel) else None)
    else:
        marked = scheme.typical_probabilities(BIN_PROBABILITIES)
    shifts = np.concatenate([intact * (marked - marked[0]) for intact in _INTACT])
    terms = Terms(marked[0] + trust.share * shifts)
    return terms, cumulants(terms.values.astype(float), marked[0] + _LEAST_TRUST * shifts)
