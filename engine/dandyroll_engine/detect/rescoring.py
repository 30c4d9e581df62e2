"""The test that weights each token by how free the model was, given a scorer's log-probabilities.

The weights depend on the text alone, so a poor scorer or a wrong prompt costs power and adds no false positives.
"""

import math
from functools import lru_cache

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Keys
from dandyroll_engine.carrier.forecast import power
from dandyroll_engine.carrier.p_values import BIN_PROBABILITIES, BINS, surprisal_bins
from dandyroll_engine.carrier.raw_logprobs import sampled_logprobs
from dandyroll_engine.detect.candidates import Family
from dandyroll_engine.detect.scorer import Reading, TextReading
from dandyroll_engine.detect.verdict import Test
from dandyroll_engine.detect.weighted import Null, Terms, distinct_pairs, one_a_context
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import context_state, token_word, uniform
from dandyroll_engine.sampling import Sampling, near_ties_sampling
from dandyroll_engine.schemes import DualKeyGumbel, Gumbel, Scheme, cumulants

_USUAL_SAMPLING = Sampling(temperature=0.7, top_p=0.98)
"""Assumed where the hints give no sampling."""

_TRUST = 0.92
"""The share of tokens that are taken to be about as free as the scorer says."""

_BLUR = {"informed": 0.25, "rescored": 0.7}
"""The scale of the error in the scorer's log-odds, with the prompt and the sampling settings, and without them."""

_INTACT = np.array([1, 0.5, 0.15, 0.02])
"""A token and its context are what the model wrote with about one of these chances."""

_LEAST_TRUST = 0.15
"""`not_watermarked` must hold if only this share of the tokens that look free were. In edited text the
freest-looking tokens are the edits."""

_COOL = 0.5
"""A request below this temperature was sampled among near ties, or else carries too little for a mistake to matter."""

_SCORER_ERROR, _MOST_OUTSIDE = 0.2, 0.06
"""A scorer that lacks the prompt puts about 3% of a tied text's tokens outside the margin by more than that error."""

_FIRST_EDGE, _STEP, _CLASSES = -9.0, 1 / 3, 44
_EDGES = _FIRST_EDGE + _STEP * np.arange(_CLASSES - 1)
"""The classes into which the lag of a Gumbel replay is rounded."""


class RescoredTest:
    """The test of a text that a scorer read. Where versions share a context, the first one's token counts."""

    def __init__(self, family: Family, text: TextReading) -> None:
        scheme, width, versions, (prompt, asked) = family.scheme, family.width, text.versions, text.hints
        pairs = distinct_pairs([each.ids for each in versions], [each.chance for each in versions], width)
        tokens, positions, chances = one_a_context(pairs, width)

        # What the sampler chose from at each token, and the chance that the token is still the model's.
        draws = [sampled(each.reading, _likely_sampling(each.reading, asked, family.tie_margin)) for each in versions]
        logprobs, rivals, rival_chances = map(np.concatenate, zip(*draws, strict=True))
        if text.ends:  # spread each token's surprisal over its characters, and gather it under the other tokenizer
            scorers_ends, own_ends = text.ends
            logprobs = np.diff(np.interp(own_ends, scorers_ends, np.append(0, logprobs.cumsum())))
        else:
            chances = chances.clip(max=1) * np.concatenate([each.intact(width) for each in versions])[positions]
        replayed = isinstance(scheme, Gumbel | DualKeyGumbel) and not text.ends
        if replayed:  # only the known rivals take part in a replay
            against = rival_chances.sum(axis=1) + 1e-300
            logprobs = logprobs - np.logaddexp(logprobs, np.log(against))
            rival_chances = rival_chances / against[:, None]

        # A token's row in the tables is its surprisal bin, in the block of the nearest chance in _INTACT.
        bins = surprisal_bins(logprobs[positions])
        blocks = (chances[:, None] < np.sqrt(_INTACT[:-1] * _INTACT[1:])).sum(axis=1)
        self.test: Test = "informed" if prompt and asked and not text.ends else "rescored"
        self.scorer, self._family, self._tokens = text.scorer, family, tokens
        self.positions, self._bins = positions[bins > 0], (bins + BINS * blocks)[bins > 0]
        self._rivals = (rivals[self.positions], rival_chances[self.positions]) if replayed else None
        self._terms, self._weakest = _tables(scheme, replayed, _BLUR[self.test])
        self._counts = np.bincount(self._bins, minlength=len(self._weakest))
        self._null = Null(self._terms, self._counts)

    def outcomes(self, subkeys: Keys) -> Ints:
        """Return the class of each token's keyed values: (candidates, positions)."""
        if self._rivals:
            return _replay_outcomes(subkeys, self._tokens, self._family.width, self.positions, *self._rivals)
        return self._family.scheme.outcomes(self._family.words(subkeys, self._tokens, self.positions))

    def p_values(self, outcomes: Ints) -> Floats:
        return self._null.p_values(self._terms.values[self._bins, outcomes].sum(axis=1))

    def log_ratios(self, outcomes: Ints) -> Floats:
        """Return each token's evidence for spans. Edits count in full, so a person's words weigh against the mark."""
        return np.asarray(self._terms.log_ratios[self._bins % BINS, outcomes])

    def power(self, level: float) -> float:
        """Return the chance of a p-value under `level`, had the text been marked as weakly as _LEAST_TRUST allows."""
        return power(self._counts, self._weakest, self._null.threshold(level)) if len(self._bins) else 0.0


@lru_cache(maxsize=64)
def _tables(scheme: Scheme, replayed: bool, blur: float) -> tuple[Terms, Floats]:
    """Return the terms by chance of being intact and by surprisal bin, and their cumulants under the weakest mark."""
    marked = replay_probabilities(blur) if replayed else scheme.typical_probabilities(BIN_PROBABILITIES)
    if replayed and isinstance(scheme, DualKeyGumbel):
        marked = scheme.joint_probabilities(marked, marked[0])
    shifts = np.concatenate([intact * (marked - marked[0]) for intact in _INTACT])
    terms = Terms(marked[0] + _TRUST * shifts)
    return terms, cumulants(terms.values.astype(float), marked[0] + _LEAST_TRUST * shifts)


@compiled
def _replay_outcomes(subkeys: Keys, tokens: Ints, width: int, positions: Ints, rivals: Ints, shares: Floats) -> Ints:
    """Replay each Gumbel-max draw, and return the class of its lag, joint over the subkeys: (candidates, positions).

    Token j gets the time -ln(u_j) / p_j, and the least time is drawn. The lag is the log of the token's -ln u over
    the least time of its rivals, scaled to be Exp(1) too. On unmarked text it is logistic whatever the probabilities
    are. On marked text it is below the token's log-odds against those rivals. That is worth up to -ln p nats, where
    the token's own u is worth -ln p - (1 - p): at p = 0.9, twenty times as much.

    `rivals` and their `shares`, which sum to 1, have a row for each of `positions`.
    """
    outcomes = np.zeros((len(subkeys), len(positions)), np.int64)
    for candidate in range(len(subkeys)):
        for key in subkeys[candidate]:
            for index, position in enumerate(positions):
                state, best = context_state(key, tokens[position - width : position]), np.inf
                for rival in range(rivals.shape[1]):
                    if shares[index, rival] > 0:
                        time = -math.log(np.float64(uniform(token_word(key, state, rivals[index, rival]))))
                        best = min(best, time / shares[index, rival])
                own = -math.log(np.float64(uniform(token_word(key, state, tokens[position]))))
                lag_class = min(max((math.log(own / best) - _FIRST_EDGE) / _STEP + 1, 0), _CLASSES - 1)
                outcomes[candidate, index] = outcomes[candidate, index] * _CLASSES + int(lag_class)
    return outcomes


def replay_probabilities(blur: float) -> Floats:
    """Return how a marked token's lag falls into the classes, for each bin of its chance against its rivals.

    The true log-odds are taken to differ from the scorer's by logistic noise of scale `blur`.
    """
    noise = np.linspace(-12, 12, 97)
    weights = special.expit(noise) * special.expit(-noise)
    chances = special.expit(special.logit(BIN_PROBABILITIES)[:, None] + blur * noise)
    below = np.minimum(1, special.expit(_EDGES)[:, None] / chances[:, None, :]) @ (weights / weights.sum())
    return np.asarray(np.maximum(0, np.diff(below, prepend=0, append=1)))


def sampled(reading: Reading, sampling: Sampling) -> tuple[Floats, Ints, Floats]:
    """Apply temperature and truncation. Return the tokens' log-probabilities, their rivals and the rivals' chances.

    A rival that would have been cut gets a chance of 0.
    """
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
    return tempered - np.log(mass), reading.rivals, rivals / mass[:, None]


def _likely_sampling(reading: Reading, asked: Sampling | None, margin: float | None) -> Sampling:
    """Return the sampling to assume for a text. `margin` is set where its tenant marks among near ties."""
    if margin and (_is_cool(asked) if asked else _looks_tied(reading, margin)):
        return near_ties_sampling(margin)
    return _USUAL_SAMPLING if asked is None or asked.greedy else asked


def least_temperature(asked: Sampling | None, margin: float | None) -> float | None:
    """Return the lowest temperature that the text may have been sampled with: 0 for greedy, and None if unknown."""
    if margin and (asked is None or _is_cool(asked)):
        return margin / 3  # a margin of 1.4 leaves code as much as a temperature of 0.7, and prose half as much
    return asked and (0 if asked.greedy else asked.temperature)


def _is_cool(asked: Sampling) -> bool:
    return asked.greedy or asked.temperature < _COOL


def _looks_tied(reading: Reading, margin: float) -> bool:
    return bool(np.mean(reading.rival_logprobs[:, 0] - reading.logprobs > margin + _SCORER_ERROR) <= _MOST_OUTSIDE)
