"""A response's tokens and log-probabilities, reduced to its entropy, both tests and their forecasts.

Each is worked out for several views of the response: its PARTS, and then its answer up to each of the CHECKPOINTS.
The kernels here use plain loops and are handed their arrays, which keeps a gateway's first start short (see `jit`).
"""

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
from dandyroll_engine.schemes import DualKeyGumbel, Gumbel, Scheme, scheme_of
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

_TRUST = 0.95
"""The chance, as the informed test takes it, that a token was keyed and its probability is right."""

_SHARE_OF_A_KEY = 0.37
"""The share of tokens that each key marks under speculative decoding, with a typical drafter."""

_Z_SCORES = -special.ndtri(LEVEL / np.array(CANDIDATES))
_ANSWER = PARTS.index("answer")
_VIEWS = len(PARTS) + len(CHECKPOINTS)
_TOKENS, _SCORED = BINS, BINS + 1  # a view's counts, after those of its surprisal bins
_NATS, _SCORE, _LOG_RATIO = range(3)  # a view's sums
_REASONING, _OPENING, _REPEATED, _UNKNOWN, _CERTAIN, _CARRYING = range(len(FATES))


class Generation(NamedTuple):
    """One choice. Its tokens are reasoning, then the answer, then tool calls; any may be empty."""

    tokens: Ints
    logprobs: Floats
    """The log-probabilities in the distribution that was sampled; NaN where unknown."""
    answer_start: int
    answer_end: int
    prompt: Ints
    """Needed only for the dedup scope `all`."""
    text_end: int | None = None
    """Where the tokens begin that no text holds: the end-of-text token, or a stop string. No part has them."""


def summarise(generation: Generation, mark: Watermark, secret: int, *, speculative: bool | None = False) -> Summary:
    """Measure one choice's entropy, test it for the mark, and forecast its detection.

    `speculative` says whether a stock vLLM decoded with drafts, and is None if that is not known.
    """
    tokens, logprobs, answer_start, answer_end, prompt, text_end = generation
    scheme, trust = _speculated(mark) if speculative and mark.scheme in STOCK_SCHEMES else (scheme_of(mark), _TRUST)
    width = mark.context_width
    history = history_before(prompt, width, mark.dedup)
    distances = repeat_distances(np.concatenate((history, tokens)), width)[len(history) :]
    words = text_words(scheme.subkeys(secret), tokens, width)

    carrier, fates, repeated, histogram = _classify(logprobs, distances, width, answer_start)
    end = len(tokens) if text_end is None else text_end
    start, middle = min(answer_start, end), min(answer_end, end)
    bounds = np.array([0, len(tokens), start, middle, 0, start, middle, end])  # all, answer, reasoning, tool calls
    log_ratios = tables(scheme, trust).log_ratios
    counts, sums = np.zeros((_VIEWS, BINS + 2), np.int64), np.zeros((_VIEWS, 3))
    _add_up(bounds, carrier, distances, width, scheme.scores(words), scheme.outcomes(words), log_ratios, counts, sums)
    p_values, forecasts = _tests_and_forecasts(counts, sums, scheme, trust)
    counted, scored, nats = counts[:, _TOKENS], counts[:, _SCORED], sums[:, _NATS]
    summary = Summary(counted, scored, nats, p_values, forecasts, fates, repeated, histogram, sums[0, _LOG_RATIO])
    if speculative is None and mark.scheme == "dual_key_gumbel" and summary.finding == "missing":
        # Drafts would make a sound mark look missing, so it must be missing on that reading too.
        return summary._replace(log_ratio=summarise(generation, mark, secret, speculative=True).log_ratio)
    return summary


def compile_forecasts() -> None:
    """Compile the last step of `summarise` alone, while another process compiles the steps before it."""
    _tests_and_forecasts(np.zeros((_VIEWS, BINS + 2), np.int64), np.zeros((_VIEWS, 3)), Gumbel(), _TRUST)


def _speculated(mark: Watermark) -> tuple[Scheme, float]:
    """Return a scheme as it behaves when stock vLLM decodes with drafts, and the informed test's trust in it.

    A response shows neither a token's role nor the drafter's probabilities. So each token is taken to be marked in the
    usual way under one of the keys, or else not at all. The informed test trusts only as much of that as every drafter
    tried delivers, which keeps a marked response from being called `missing`. See docs/detection-accuracy.md.
    """
    if mark.scheme == "dual_key_gumbel":
        return _SpeculatedDualKey(mark.alpha), 0.8
    return _SpeculatedGumbel(), 0.4


@dataclass(frozen=True)
class _SpeculatedDualKey(DualKeyGumbel):
    """An accepted draft won under the first key, but among the drafter's probabilities.

    A token that replaces a draft won under the second key, among what the drafter underrated. Alpha plays no part.
    """

    def score_cumulants(self, p: Floats) -> Floats:
        return self.mixed_cumulants(p, np.array([_SHARE_OF_A_KEY, _SHARE_OF_A_KEY, 1 - 2 * _SHARE_OF_A_KEY]))

    def outcome_probabilities(self, p: Floats) -> Floats:
        return _diluted(DualKeyGumbel(0.5), p, 2 * _SHARE_OF_A_KEY)


@dataclass(frozen=True)
class _SpeculatedGumbel(Gumbel):
    """Accepted drafts are not keyed at all."""

    def score_cumulants(self, p: Floats) -> Floats:
        return DualKeyGumbel(second_share=0).mixed_cumulants(p, np.array([_SHARE_OF_A_KEY, 0, 1 - _SHARE_OF_A_KEY]))

    def outcome_probabilities(self, p: Floats) -> Floats:
        return _diluted(Gumbel(), p, _SHARE_OF_A_KEY)


def _diluted(scheme: Scheme, p: Floats, share: float) -> Floats:
    return share * scheme.outcome_probabilities(p) + (1 - share) * scheme.outcome_probabilities(np.ones(1))


def _tests_and_forecasts(counts: Ints, sums: Floats, scheme: Scheme, trust: float) -> tuple[Floats, Floats]:
    p_values, forecasts = np.empty((_VIEWS, len(TESTS))), np.zeros((_VIEWS, len(TESTS), len(CANDIDATES)))
    _fill_tests(counts, sums, *tables(scheme, trust)[1:], scheme.score_step, p_values, forecasts)
    p_values[:, 0] = scheme.p_value(sums[:, _SCORE], counts[:, _SCORED])
    return p_values, forecasts


@compiled
def _classify(logprobs: Floats, distances: Ints, width: int, answer_start: int) -> tuple[Floats, Ints, int, Ints]:
    """Return the log-probabilities, with 0 where a token can carry no mark, and the counts that say why."""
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
def _add_up(
    bounds: Ints, carrier: Floats, distances: Ints, width: int, scores: Floats, outcomes: Ints, log_ratios: Floats,
    counts: Ints, sums: Floats,
) -> None:  # fmt: skip
    """Fill each view's row of `counts` and `sums`. `bounds` holds the start and end of each part."""
    bins = surprisal_bins(carrier)
    for part in range(len(PARTS)):
        start, end, reached = bounds[2 * part], bounds[2 * part + 1], 0
        for position in range(start + width, end):
            if position - distances[position] >= start + width:  # its context stood earlier in this part
                continue
            counts[part, _SCORED] += 1
            counts[part, bins[position]] += 1
            sums[part, _NATS] -= carrier[position]
            sums[part, _SCORE] += scores[position]
            sums[part, _LOG_RATIO] += log_ratios[bins[position], outcomes[position]]
            if part == _ANSWER and reached < len(CHECKPOINTS) and counts[part, _SCORED] == CHECKPOINTS[reached]:
                view, reached = len(PARTS) + reached, reached + 1
                for column in range(counts.shape[1]):
                    counts[view, column] = counts[part, column]
                for column in range(sums.shape[1]):
                    sums[view, column] = sums[part, column]
                counts[view, _TOKENS] = position + 1 - start
        counts[part, _TOKENS] = end - start


@compiled
def _fill_tests(
    counts: Ints, sums: Floats, null_cgf: Floats, marked_cumulants: Floats, score_cumulants: Floats, score_step: float,
    p_values: Floats, forecasts: Floats,
) -> None:  # fmt: skip
    """Fill in each view's informed p-value and its forecasts for both tests."""
    for view in range(len(counts)):
        p_values[view, 1] = 1.0
        if not counts[view, _SCORED]:
            continue
        if view == _ANSWER and counts[view, _TOKENS] == counts[0, _TOKENS]:  # usually the answer is all there is
            p_values[view, 1] = p_values[0, 1]
            for test in range(len(TESTS)):
                for column in range(len(CANDIDATES)):
                    forecasts[view, test, column] = forecasts[0, test, column]
            continue
        bins = counts[view][:BINS]
        curve = null_curve(bins, null_cgf)
        p_values[view, 1] = 0.5 * math.erfc(interpolate(sums[view, _LOG_RATIO], curve[0], curve[1]) / math.sqrt(2))
        for column in range(len(CANDIDATES)):
            forecasts[view, 0, column] = text_power(bins, score_cumulants, score_step, _Z_SCORES[column])
            forecasts[view, 1, column] = informed_power(bins, marked_cumulants, curve, _Z_SCORES[column])
