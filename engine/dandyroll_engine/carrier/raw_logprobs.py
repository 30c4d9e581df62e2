"""Estimate a token's sampled log-probability from raw ones, which come before temperature and truncation.

Only the likeliest few alternatives are known. The mass that they leave is taken to fall off as a
power of the rank, with the exponent that makes it add up.
"""

import math

import numpy as np

from dandyroll_engine.arrays import Floats
from dandyroll_engine.jit import compiled
from dandyroll_engine.sampling import Sampling

ALTERNATIVES = 4
"""How many alternatives to ask a backend for. Each costs about 70 bytes a token on the wire."""

_VOCABULARY = 100_000.0


def needs_alternatives(sampling: Sampling) -> bool:
    """Return whether these settings are not greedy, yet make the sampled log-probabilities differ from the raw ones."""
    return not sampling.greedy and sampling != Sampling()


def sampled_logprobs(raw: Floats, alternatives: Floats, sampling: Sampling) -> Floats:
    """Estimate each token's log-probability after temperature and truncation.

    `alternatives` has a row a token, in vLLM's order: the sampled one, then the others by rank. NaN fills short rows.
    """
    return _rebuild(raw, alternatives, *sampling) if needs_alternatives(sampling) else raw


@compiled
def _rebuild(raw: Floats, alternatives: Floats, temperature: float, top_p: float, top_k: int, min_p: float) -> Floats:
    result = raw.copy()
    ranked = np.empty(alternatives.shape[1] + 1)
    for position, own in enumerate(raw):
        known = _rank(own, alternatives[position, 1:], ranked)
        if known and not math.isnan(own):
            mass = _kept_mass(ranked[:known], own, 1 / temperature, top_p, top_k or _VOCABULARY, min_p)
            result[position] = min(0.0, (own - ranked[0]) / temperature - math.log(mass))
    return result


@compiled
def _rank(own: float, others: Floats, ranked: Floats) -> int:
    """Fill `ranked` with the top ranks, in order, and count them. A sample below them all is left out."""
    known, placed = 0, False
    for other in others:
        if not placed and own >= other:
            ranked[known], known, placed = own, known + 1, True
        if not math.isnan(other):
            ranked[known], known = other, known + 1
    return known


@compiled
def _kept_mass(ranked: Floats, own: float, power: float, top_p: float, top_k: float, min_p: float) -> float:
    """Return the tempered mass that survives truncation, in units of the likeliest token's."""
    head, left, weight = 0.0, 1.0, 1.0
    for rank, logprob in enumerate(ranked):
        weight = math.exp((logprob - ranked[0]) * power)
        left -= math.exp(logprob)
        head += weight if rank < top_k and weight >= min_p else 0.0
    total = head
    if left > 1e-6 and len(ranked) < top_k and weight >= min_p:
        total += weight * _tail(len(ranked), math.exp(ranked[-1]) / left, power, top_k, min_p / weight)
    if top_p >= 1:
        return total
    kept = 0.0
    for logprob in ranked:
        kept += math.exp((logprob - ranked[0]) * power)
        if kept >= top_p * total and logprob <= own:
            return kept
    return max(top_p * total, min(kept, total))


@compiled
def _tail(known: int, last_over_left: float, power: float, top_k: float, floor: float) -> float:
    """Return the tempered mass beyond rank `known`, in units of that rank's."""
    # p(r) = p(known) * (r / known) ** -slope; the sum is the integral less half a first term.
    slope = 1 + known / (1 / last_over_left + 0.5)
    decay = slope * power
    end = min(top_k / known, floor ** (-1 / decay) if floor > 0 else np.inf)
    integral = math.log(end) if abs(decay - 1) < 1e-9 else (1 - end ** (1 - decay)) / (decay - 1)
    return max(0.0, float(known * integral - 0.5 * (1 - end**-decay)))
