"""What it means that no mark was found. `not_watermarked` clears a text, so it must be earned."""

from typing import NamedTuple

from dandyroll_engine.copies.garbled import looks_garbled
from dandyroll_engine.detect.exhibit import Hints
from dandyroll_engine.detect.power import POWER, assumed_nats, tokens_needed
from dandyroll_engine.detect.result import Verdict
from dandyroll_engine.detect.ties import least_temperature
from dandyroll_engine.detect.trial import Trial

_NEAR_MISS = 0.05
_LEFT_IN_A_COPY = 0.7
"""The share of a mark's evidence that restoring gets back, at worst."""

_WINDOW_FIT = 1.3
"""A passage may be this much longer than the best window of the grid inside it."""


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str
    missable_tokens: int | None = None


def absence(
    trials: list[Trial], text: str | None, hints: Hints, p_value: float, level: float, min_entropy: float | None
) -> Judgement:
    """`text` is the likeliest version, and `level` what one candidate must reach. Each must have had the chance."""
    tokens = len(trials[0].exhibit.likeliest.ids)
    if p_value <= _NEAR_MISS:
        return _uncertain("it was a near miss. Test any suspect part by itself")
    if text and looks_garbled(text, min(len(trial.exhibit.likeliest.ids) for trial in trials)):
        return _uncertain("the text looks encoded or garbled, which would hide one. Decode it, or get a better copy")
    temperatures = [least_temperature(hints.sampling, trial.group.tie_margin) for trial in trials]
    if 0 in temperatures:
        return _uncertain("greedy sampling leaves no room for one")
    nats = min_entropy or assumed_nats(text, tokens, min(filter(None, temperatures), default=None))
    ground, missable = " with the freedom that the scorer saw", 0
    for trial in trials:
        scheme, scored = trial.group.scheme, len(trial.positions)
        left = nats * (_LEFT_IN_A_COPY if len(trial.exhibit.versions) > 1 else 1)
        if trial.rescored:
            if trial.rescored.power(level * trial.shares[trial.rescored.test]) < POWER:
                return _uncertain("the text is too short or too predictable to rule one out")
        elif scored < (needed := tokens_needed(scheme, left, level * trial.shares["text"])):
            return _uncertain(
                f"{scored:,} scored tokens are too few to rule one out. "
                f"That takes {needed:,} for this kind of text, or fewer with a scorer"
            )
        else:
            ground = f" if the model had {nats:.2g} nats of entropy a token or more"
        missable = max(missable, _passage(trial, left, level) if trial.windows else tokens)
    missable = min(missable, tokens)
    size = (
        f"about {max(1, round(missable * len(text.split()) / tokens, -1)):,.0f} words"
        if text
        else f"{missable:,} tokens"
    )
    part = "A mark on only part of it" if missable == tokens else f"A marked passage of under {size}"
    reason = f"A mark on the whole text would have been found{ground}. {part} could have been missed."
    return Judgement("not_watermarked", f"{reason} That does not show that a person wrote it.", missable)


def _passage(trial: Trial, nats: float, level: float) -> int:
    """The tokens from which the search for spans would have found one."""
    assert trial.windows
    cost = 1 << trial.windows.total.bit_length()  # rounded up, so that few levels are ever worked out
    scored = _WINDOW_FIT * tokens_needed(trial.group.scheme, nats, level * trial.shares["spans"] / cost)
    return round(scored * len(trial.exhibit.likeliest.ids) / len(trial.positions))


def _uncertain(cause: str) -> Judgement:
    return Judgement("uncertain", f"No mark was found, but {cause}.")
