"""Whether the tests of a text would have found a mark.

Without a scorer the entropy of a text is unknown, so a low figure is assumed and stated.
"""

import bisect
import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats
from dandyroll_engine.carrier.forecast import text_power
from dandyroll_engine.carrier.p_values import BIN_PROBABILITIES
from dandyroll_engine.detect.rescoring import least_temperature
from dandyroll_engine.detect.texts import TestRun
from dandyroll_engine.detect.verdict import Power
from dandyroll_engine.detect.weighted import FREE_TOKENS
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.schemes import Scheme

_POWER = 0.99
"""`not_watermarked` needs at least this chance that a mark would have been found."""

_PROSE_NATS, _OTHER_NATS = 0.4, 0.12
"""Entropy per token. A small model at temperature 0.7 writes stories with 0.9, and Python answers with 0.17."""

_NOT_PROSE = re.compile(r"[][{}()<>=_|\\/`$+^\d]")

_LEFT_IN_A_COPY = 0.7
"""The share of a mark's evidence that normalization recovers from a copied text, at worst."""

_WINDOW_FIT = 1.3
"""A passage may be this much longer than the best window of the grid inside it."""


def power_of(
    runs: Sequence[TestRun], text: str | None, sampling: Sampling | None, level: float, min_entropy: float | None
) -> Power | str:
    """Say which marks every run would have found, or why one of them could have missed a mark on the whole text.

    `text` is the likeliest version, and `level` the p-value that one candidate must reach.
    """
    if not (nats := least_nats(runs, text, sampling, min_entropy)):
        return "greedy sampling leaves no room for one"
    tokens, condition, missable = runs[0].tokens, "with the freedom that the scorer saw", 0
    for run in runs:
        nats_left = nats * (_LEFT_IN_A_COPY if run.restored else 1)
        if run.rescored:
            if run.rescored.power(level * run.share(run.rescored.test)) < _POWER:
                return "the text is too short or too predictable to rule one out"
        else:
            needed, scored = _tokens_needed(run.family.scheme, nats_left, level * run.share("text")), run.scored_tokens
            if scored < needed:
                return f"there is too little text to rule one out. That takes {_how_much(needed, scored)} of this kind"
            condition = f"if the model had {nats:.2g} nats of entropy a token or more"
        missable = max(missable, _shortest_passage(run, nats_left, level) or tokens)
    whole, some = runs[0].wording
    if 2 * missable > tokens:
        part = f"A mark on {some}"
    elif text:
        part = f"A marked passage of under about {max(1, round(missable * len(text.split()) / tokens, -1)):,.0f} words"
    else:
        part = f"A marked passage of under {missable:,} tokens"
    claim = f"A mark on {whole} would have been found {condition}. {part} could have been missed."
    return Power(claim, min(missable, tokens))


def least_nats(
    runs: Sequence[TestRun], text: str | None, sampling: Sampling | None, min_entropy: float | None
) -> float:
    """Return the entropy per token that a denial must rule out without a scorer, or 0 under greedy sampling."""
    temperatures = [least_temperature(sampling, run.family.tie_margin) for run in runs]
    if 0 in temperatures:
        return 0
    return min_entropy or _assumed_nats(text, runs[0].tokens, min(filter(None, temperatures), default=None))


def _assumed_nats(text: str | None, tokens: int, temperature: float | None) -> float:
    """Return a low estimate of the entropy per token with which a model would have written this text.

    Code, data and arithmetic leave less than prose. So do a low temperature, and a script that the tokenizer cuts
    into tokens of under four bytes.
    """
    nats, words = _OTHER_NATS, " ".join((text or "").split())
    if _NOT_PROSE.subn("", words)[1] < 0.02 * len(words):
        nats = max(nats, round(_PROSE_NATS * min(1, len(words.encode()) / max(tokens, 1) / 4), 2))
    return nats * (1 if temperature is None else min(1, temperature / 0.7))


def _how_much(needed: int, scored: int) -> str:
    return f"about {math.ceil(10 * needed / scored) / 10:g} times as much" if 20 * scored > needed else "far more"


def _shortest_passage(run: TestRun, nats: float, level: float) -> int | None:
    """Return the length in tokens from which the search for spans, if it ran, would have found a marked passage."""
    if not run.windows:
        return None
    cost = 1 << run.windows.total.bit_length()  # rounded up, so that the cache of `_tokens_needed` stays small
    scored = _WINDOW_FIT * _tokens_needed(run.family.scheme, nats, level * run.share("spans") / cost)
    return round(scored * run.tokens / run.scored_tokens)


@lru_cache(maxsize=1024)
def _tokens_needed(scheme: Scheme, nats: float, level: float) -> int:
    """Return how many scored tokens a mark of `nats` a token needs for a p-value under `level`, with chance _POWER."""
    return bisect.bisect_left(range(10**9), True, key=lambda n: chance_of_finding(scheme, nats, n, level) >= _POWER)


def chance_of_finding(scheme: Scheme, nats: float, tokens: int, level: float) -> float:
    """Return the chance that a mark of `nats` a token, on so many scored tokens, gets a p-value under `level`."""
    counts = np.array([0, int(tokens)])
    return text_power(counts, _score_cumulants(scheme, nats), scheme.score_step, -special.ndtri(level))


@lru_cache(maxsize=256)
def _score_cumulants(scheme: Scheme, nats: float) -> Floats:
    """Return the cumulants of an unmarked token's score, and the average ones of a marked token's."""
    shares, cumulants = min(nats, 1) * FREE_TOKENS, scheme.score_cumulants(BIN_PROBABILITIES)
    shares[0] = 1 - min(nats, 1)
    return np.stack([cumulants[0], shares @ cumulants])
