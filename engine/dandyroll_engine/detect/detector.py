"""From a text and the candidate marks to a verdict, with a p-value that pays for everything tried."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats
from dandyroll_engine.detect.calibration import Calibration
from dandyroll_engine.detect.candidates import Candidate, grouped
from dandyroll_engine.detect.evidence import POWER, assumed_nats, tokens_needed
from dandyroll_engine.detect.exhibit import Exhibit, Hints
from dandyroll_engine.detect.rescoring import least_temperature
from dandyroll_engine.detect.result import Detection, DetectionError, Span, Verdict
from dandyroll_engine.detect.scorer import Scorer
from dandyroll_engine.detect.tokens import Content, check_length
from dandyroll_engine.detect.trial import Trial
from dandyroll_engine.normalization.garbled import looks_garbled
from dandyroll_engine.normalization.versions import Version, versions_of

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


DEFAULT_ALPHA = 0.001
MOST_TOKENS_ON_CALL = 8192
"""A longer text is not given to a scorer that is only on call."""

_FOUND = Judgement(
    "watermarked",
    "A model wrote some or all of this under the key that is named. "
    "That does not show who asked for it, or that nobody edited it.",
)
_NO_HINTS = Hints()


class Detector:
    def __init__(
        self,
        candidates: Iterable[Candidate],
        *,
        scorer: Scorer | None = None,
        on_call: Mapping[str | None, Scorer] | None = None,
        alpha: float = DEFAULT_ALPHA,
        spans: bool | None = None,
        min_entropy: float | None = None,
    ) -> None:
        """`alpha` is the false-positive rate. `spans` are searched for in long texts unless it is set.

        `scorer` reads every text. Without it, one that is `on_call` for a candidate's tokenizer reads those that the
        text alone leaves open. `min_entropy`, in nats a token, is the least that `not_watermarked` must rule out
        where no scorer has read.
        """
        self._groups = grouped(candidates)
        self.candidates = [candidate for group in self._groups for candidate in group.candidates]
        if not self.candidates:
            raise DetectionError("there is no candidate key to look for")
        if not 1e-30 <= alpha < 1 or not (min_entropy is None or min_entropy > 0):
            raise DetectionError("alpha is a rate from 1e-30 to below 1, and min_entropy is above 0")
        self.scorer, self.alpha, self._spans, self._min_entropy = scorer, alpha, spans, min_entropy
        self._on_call = on_call or {}
        self._calibrations: list[dict[int, Calibration]] = [
            {
                index: calibration
                for index, candidate in enumerate(group.candidates)
                if (calibration := candidate.calibration(rescored=bool(scorer) or group.tokenizer in self._on_call))
            }
            for group in self._groups
        ]
        calibrations = (calibration for group in self._calibrations for calibration in group.values())
        self._strictest_level = min(map(self._level, (None, *calibrations)))

    def detect(self, content: Content, hints: Hints = _NO_HINTS) -> Detection:
        versions, count = _versions(content), len(self.candidates)
        trials, failure = self._trials(content, versions, hints)
        p_value, best, index, calibrated = self._strongest(trials)
        test, uncorrected = best.best_test(index)
        verdict, reason, missable = _FOUND
        if p_value > self.alpha:
            text = versions[0].text if versions else None
            verdict, reason, missable = absence(trials, text, hints, p_value, self._strictest_level, self._min_entropy)
        result = Detection(
            verdict, min(p_value, 1.0), None, None, len(best.positions), len(best.exhibit.likeliest.ids),
            reason + failure, self.alpha, test, uncorrected, count,
            sum(trial.windows.total * len(trial.p_values) for trial in trials if trial.windows),
            p_value / uncorrected if uncorrected else count, calibrated, [],
            scorer=next((trial.scorer.name for trial in (best, *trials) if trial.scorer and trial.rescored), None),
            restored=len(versions) > 1, missable_tokens=missable,
        )  # fmt: skip
        if verdict == "watermarked":
            winner = best.group.candidates[index]
            result.key, result.scheme = winner.mark.key, winner.mark.scheme
            result.tenants, result.models = winner.tenants, winner.models
            result.spans = [] if self._spans is False else self._located(trials)
        return result

    def p_values(self, content: Content, hints: Hints = _NO_HINTS) -> Floats:
        """What each of `candidates` would get alone, before calibration."""
        trials, _ = self._trials(content, _versions(content), hints)
        return np.concatenate([trial.p_values for trial in trials]).clip(max=1)

    def _trials(self, content: Content, versions: list[Version], hints: Hints) -> tuple[list[Trial], str]:
        """And a sentence, if a scorer on call failed. The tests without it then have the whole rate."""
        tokenizers = dict.fromkeys(group.tokenizer for group in self._groups)
        exhibits = {tokenizer: Exhibit(content, versions, tokenizer, hints) for tokenizer in tokenizers}
        scorers = {tokenizer: self._scorer_of(tokenizer, exhibit) for tokenizer, exhibit in exhibits.items()}
        trials = [Trial(each, exhibits[each.tokenizer], self._spans, scorers[each.tokenizer]) for each in self._groups]
        if not any(scorers.values()) or (not self.scorer and self._is_settled(trials)):
            return trials, ""
        try:
            for trial in trials:
                trial.rescore()
        except DetectionError as error:
            if self.scorer:
                raise
            trials = [Trial(group, exhibits[group.tokenizer], self._spans, None) for group in self._groups]
            return trials, f" It was not re-scored: {error}."
        return trials, ""

    def _scorer_of(self, tokenizer: str | None, exhibit: Exhibit) -> Scorer | None:
        short = len(exhibit.likeliest.ids) <= MOST_TOKENS_ON_CALL
        scorer = self.scorer or (self._on_call.get(tokenizer) if short else None)
        try:
            return scorer if scorer and exhibit.can_be_read_by(scorer) else None
        except DetectionError:  # its tokenizer cannot be loaded, which token ids do not otherwise need
            if self.scorer:
                raise
            return None

    def _is_settled(self, trials: list[Trial]) -> bool:
        """A mark that was found in part of a text is not: a scorer outlines it better."""
        p_value, best, index, _ = self._strongest(trials)
        return p_value <= self.alpha and best.best_test(index)[0] == "text"

    def _strongest(self, trials: list[Trial]) -> tuple[float, Trial, int, bool]:
        """The least p-value after every correction, whose it is, and whether it was calibrated."""
        strongest = math.inf, trials[0], 0, False
        for trial, calibrations in zip(trials, self._calibrations, strict=True):
            p_values = _calibrated(trial.p_values, calibrations)
            index = int(p_values.argmin())
            if (p_value := p_values.item(index) * len(self.candidates)) < strongest[0]:
                strongest = p_value, trial, index, index in calibrations
        return strongest

    def _located(self, trials: list[Trial]) -> list[Span]:
        spans, count = [], len(self.candidates)
        for trial, calibrations in zip(trials, self._calibrations, strict=True):
            for index in np.flatnonzero(_calibrated(trial.p_values, calibrations) * count <= self.alpha).tolist():
                calibration = calibrations.get(index)
                for span in trial.spans(index, self._level(calibration)):
                    span.p_value = (calibration.adjusted(span.p_value) if calibration else span.p_value) * count
                    spans.append(span)
        return _apart(spans)

    def _level(self, calibration: Calibration | None) -> float:
        """The p-value that one candidate must reach."""
        level = self.alpha / len(self.candidates)
        return calibration.threshold(level) if calibration else level


def _versions(content: Content) -> list[Version]:
    if not isinstance(content, str):
        return []
    check_length(content)
    return versions_of(content)


def _calibrated(p_values: Floats, calibrations: dict[int, Calibration]) -> Floats:
    if calibrations:
        p_values = p_values.copy()
        for index, calibration in calibrations.items():
            p_values[index] = calibration.adjusted(p_values[index])
    return p_values


def _apart(spans: list[Span]) -> list[Span]:
    """In the order of the text. One key may be found under two tokenizers or schemes; the stronger find stays."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: span.bounds):
        if not kept or kept[-1].key != span.key or kept[-1].bounds[1] <= span.bounds[0]:
            kept.append(span)
        elif span.p_value < kept[-1].p_value:
            kept[-1] = span
    return kept
