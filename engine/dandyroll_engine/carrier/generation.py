"""A response's tokens and log-probabilities, reduced to its entropy, both tests and their forecasts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.carrier.forecast import informed_power, interpolate, text_power
from dandyroll_engine.carrier.p_values import BINS, null_curve, surprisal_bins, tables
from dandyroll_engine.contexts import MAX_HISTORY, history_before, repeat_distances
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import text_words
from dandyroll_engine.schemes import Scheme, scheme_of
from dandyroll_engine.schemes.dual_key_gumbel import DualKeyGumbel
from dandyroll_engine.schemes.gumbel import Gumbel
from dandyroll_engine.summary import (
    CANDIDATES,
    CHECKPOINTS,
    FATES,
    LEVEL,
    NEAR_CERTAIN,
    PARTS,
    SURPRISAL_EDGES,
    TESTS,
    Summary,
)
from dandyroll_engine.watermark import STOCK_SCHEMES, Watermark

# What speculative decoding in stock vLLM leaves of a mark. The plugin's text is the same with and without it.
#
# Under `dual_key_gumbel`, an accepted draft won under the first key, but among the drafter's
# probabilities. A token that replaces a draft won under the second key, among what the drafter
# underrated. Alpha plays no part. Under `gumbel`, accepted drafts are not keyed at all.
#
# A response shows neither a token's role nor the drafter's probabilities. So each token is taken to be
# marked in the usual way under one of the keys, or else not at all, in shares that are typical of real
# drafters. The informed test trusts only part of those shares, as much as every drafter tried delivers,
# which keeps a marked response from being called `missing`.
# docs/detection-accuracy.md has the measurements.

_UNMARKED = np.ones(1)
_SHARE_OF_A_KEY = 0.37


def speculated(mark: Watermark) -> tuple[Scheme, float]:
    """One of the STOCK_SCHEMES as it then behaves, and the trust to put in it. The text-only test is unchanged."""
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


TRUST = 0.95

_Z_SCORES = -special.ndtri(LEVEL / np.array(CANDIDATES))
_ANSWER = PARTS.index("answer")
_REASONING, _OPENING, _REPEATED, _UNKNOWN, _CERTAIN, _CARRYING = range(len(FATES))


class Generation(NamedTuple):
    """One choice. Its tokens are reasoning, then the answer, then tool calls; any may be empty."""

    tokens: Ints
    logprobs: Floats
    """Of the distribution that was sampled; NaN where unknown."""
    answer_start: int
    answer_end: int
    prompt: Ints
    """Needed only for the dedup scope `all`."""
    text_end: int | None = None
    """Where the tokens begin that no text holds: the end-of-text token, or a stop string. No part has them."""


def summarise(generation: Generation, mark: Watermark, secret: int, *, speculative: bool | None = False) -> Summary:
    """`speculative` says whether a stock vLLM decoded with drafts, and is None if that is not known."""
    tokens, logprobs, answer_start, answer_end, prompt, text_end = generation
    scheme, trust = speculated(mark) if speculative and mark.scheme in STOCK_SCHEMES else (scheme_of(mark), TRUST)
    width = mark.context_width
    history = history_before(prompt, width, mark.dedup)
    distances = repeat_distances(np.concatenate((history, tokens)), width)[len(history) :]
    words = text_words(scheme.subkeys(secret), tokens, width)

    carrier, fates, repeated, histogram = _classify(logprobs, distances, width, answer_start)
    end = len(tokens) if text_end is None else text_end
    start, middle = min(answer_start, end), min(answer_end, end)
    bounds = np.array([0, len(tokens), start, middle, 0, start, middle, end])
    counted, scored, nats, scores, log_ratios, p_values, forecasts = _read_views(
        bounds, carrier, distances, width, scheme.scores(words), scheme.outcomes(words),
        *tables(scheme, trust), scheme.score_step,
    )  # fmt: skip
    p_values[:, 0] = scheme.p_value(scores, scored)
    summary = Summary(counted, scored, nats, p_values, forecasts, fates, repeated, histogram, log_ratios[0])
    if speculative is None and mark.scheme == "dual_key_gumbel" and summary.finding == "missing":
        # Drafts would make a sound mark look missing, so it must be missing on that reading too.
        return summary._replace(log_ratio=summarise(generation, mark, secret, speculative=True).log_ratio)
    return summary


@compiled
def _classify(logprobs: Floats, distances: Ints, width: int, answer_start: int) -> tuple[Floats, Ints, int, Ints]:
    """Log-probabilities with 0 where a token can carry nothing new, and the counts that say why."""
    carrier = np.zeros(len(logprobs))
    fates = np.zeros(len(FATES), np.int64)
    histogram = np.zeros(len(SURPRISAL_EDGES) + 1, np.int64)
    repeated = 0
    for position, logprob in enumerate(logprobs):
        if position < width:
            fate = _OPENING
        elif distances[position] <= MAX_HISTORY:
            fate, repeated = _REPEATED, repeated + 1
        elif math.isnan(logprob):
            fate = _UNKNOWN
        else:
            fate, carrier[position] = _CERTAIN if -logprob < NEAR_CERTAIN else _CARRYING, min(logprob, 0.0)
        fates[_REASONING if position < answer_start else fate] += 1
        if not math.isnan(logprob):
            bucket = 0
            for edge in SURPRISAL_EDGES:
                bucket += -logprob >= edge
            histogram[bucket] += 1
    return carrier, fates, repeated, histogram


@compiled
def _read_views(
    bounds: Ints, carrier: Floats, distances: Ints, width: int, scores: Floats, outcomes: Ints,
    log_ratios: Floats, null_cgf: Floats, marked_cumulants: Floats, score_cumulants: Floats, score_step: float,
) -> tuple[Ints, Ints, Floats, Floats, Floats, Floats, Floats]:  # fmt: skip
    views = len(PARTS) + len(CHECKPOINTS)
    tokens, scored = np.zeros(views, np.int64), np.zeros(views, np.int64)
    counts = np.zeros((views, BINS), np.int64)
    sums = np.zeros((3, views))
    nats, score, log_ratio = sums[0], sums[1], sums[2]
    bins = surprisal_bins(carrier)

    for part in range(len(PARTS)):
        start, end = bounds[2 * part], bounds[2 * part + 1]
        tokens[part], reached = end - start, 0
        for position in range(start + width, end):
            if position - distances[position] >= start + width:
                continue
            scored[part] += 1
            counts[part, bins[position]] += 1
            nats[part] -= carrier[position]
            score[part] += scores[position]
            log_ratio[part] += log_ratios[bins[position], outcomes[position]]
            if part == _ANSWER and reached < len(CHECKPOINTS) and scored[part] == CHECKPOINTS[reached]:
                view, reached = len(PARTS) + reached, reached + 1
                tokens[view], scored[view] = position + 1 - start, scored[part]
                counts[view], sums[:, view] = counts[part], sums[:, part]

    p_values = np.ones((views, len(TESTS)))
    forecasts = np.zeros((views, len(TESTS), len(CANDIDATES)))
    for view in range(views):
        if not scored[view]:
            continue
        if view == _ANSWER and tokens[view] == tokens[0]:  # the usual case: there is nothing but the answer
            p_values[view], forecasts[view] = p_values[0], forecasts[0]
            continue
        curve = null_curve(counts[view], null_cgf)
        p_values[view, 1] = 0.5 * math.erfc(interpolate(log_ratio[view], curve[0], curve[1]) / math.sqrt(2))
        for column, z in enumerate(_Z_SCORES):
            forecasts[view, 0, column] = text_power(counts[view], score_cumulants, score_step, z)
            forecasts[view, 1, column] = informed_power(counts[view], marked_cumulants, curve, z)
    return tokens, scored, nats, score, log_ratio, p_values, forecasts
