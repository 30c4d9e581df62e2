"""From a text and the candidate marks to a verdict, with a p-value that pays for everything tried."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats
from dandyroll_engine.detect import rescoring
from dandyroll_engine.detect.calibration import Calibration
from dandyroll_engine.detect.candidates import Candidate, grouped
from dandyroll_engine.detect.reach import POWER, assumed_nats, tokens_needed
from dandyroll_engine.detect.rescoring import Belief, Freedom
from dandyroll_engine.detect.result import Detection, DetectionError, Span, Verdict
from dandyroll_engine.detect.scorer import Prompt, Scorer
from dandyroll_engine.detect.tokenizer_files import load_tokenizer, same_vocabulary
from dandyroll_engine.detect.tokens import Content, Tokens
from dandyroll_engine.detect.trial import Trial
from dandyroll_engine.sampling import Sampling

DEFAULT_ALPHA = 0.001

_FOUND: tuple[Verdict, str] = (
    "watermarked",
    "A model wrote some or all of this under the key that is named. "
    "That does not show who asked for it, or that nobody edited it.",
)
_ABSENT = "A mark on the whole text would have been found{}. That does not show that a person wrote it."


class Hints(NamedTuple):
    """What is known of how the text was generated. Wrong hints cost power, never false positives."""

    prompt: Prompt | None = None
    sampling: Sampling | None = None


_NO_HINTS = Hints()


class Detector:
    def __init__(
        self,
        candidates: Iterable[Candidate],
        *,
        scorer: Scorer | None = None,
        alpha: float = DEFAULT_ALPHA,
        spans: bool | None = None,
        min_entropy: float | None = None,
    ) -> None:
        """`alpha` is the false-positive rate. `spans` are searched for in long texts unless it is set.

        `min_entropy`, in nats a token, is the least that `not_watermarked` must rule out where there is no scorer.
        """
        self._groups = grouped(candidates)
        self.candidates = [candidate for group in self._groups for candidate in group.candidates]
        if not self.candidates:
            raise DetectionError("there is no candidate key to look for")
        if not 1e-30 <= alpha < 1 or not (min_entropy is None or min_entropy > 0):
            raise DetectionError("alpha is a rate from 1e-30 to below 1, and min_entropy is above 0")
        self.scorer, self.alpha, self._spans, self._min_entropy = scorer, alpha, spans, min_entropy
        self._calibrations: list[dict[int, Calibration]] = [
            {
                index: calibration
                for index, candidate in enumerate(group.candidates)
                if (calibration := candidate.calibration(rescored=scorer is not None))
            }
            for group in self._groups
        ]
        calibrations = (calibration for group in self._calibrations for calibration in group.values())
        self._strictest_level = min(map(self._level, (None, *calibrations)))

    def detect(self, content: Content, hints: Hints = _NO_HINTS) -> Detection:
        trials, count = self._trials(content, hints), len(self.candidates)
        p_value, spans, windows = math.inf, [], 0
        for trial, calibrations in zip(trials, self._calibrations, strict=True):
            p_values = _calibrated(trial.p_values, calibrations)
            if p_values[lowest := int(p_values.argmin())] * count < p_value:
                p_value, best, index, calibrated = p_values.item(lowest) * count, trial, lowest, lowest in calibrations
            if trial.windows:
                windows += trial.windows.total * len(p_values)
                for found in np.flatnonzero(p_values * count <= self.alpha).tolist():
                    spans += self._locate(trial, found, p_values.item(found) * count, calibrations.get(found))

        test, uncorrected = best.best_test(index)
        verdict, reason = _FOUND if p_value <= self.alpha else self._absent(trials, content, hints)
        result = Detection(
            verdict, min(p_value, 1.0), None, None, len(best.positions), len(best.tokens.ids), reason, self.alpha,
            test, uncorrected, count, windows, p_value / uncorrected if uncorrected else count, calibrated,
            spans and _apart(spans),
        )  # fmt: skip
        if verdict == "watermarked":
            winner = best.group.candidates[index]
            result.key, result.scheme = winner.mark.key, winner.mark.scheme
            result.tenants, result.models = winner.tenants, winner.models
        return result

    def p_values(self, content: Content, hints: Hints = _NO_HINTS) -> Floats:
        """What each of `candidates` would get alone, before calibration."""
        return np.concatenate([trial.p_values for trial in self._trials(content, hints)]).clip(max=1)

    def _trials(self, content: Content, hints: Hints) -> list[Trial]:
        """A text is tokenized, and read by the scorer, once for each tokenizer."""
        prepared: dict[str | None, tuple[Tokens, tuple[Freedom, Belief] | None]] = {}
        readings: dict[bytes, Freedom] = {}
        trials = []
        for group in self._groups:
            if group.tokenizer not in prepared:
                tokens = Tokens(content, group.tokenizer)
                prepared[group.tokenizer] = tokens, self._read(content, tokens, group.tokenizer, hints, readings)
            tokens, reading = prepared[group.tokenizer]
            trials.append(Trial(group, tokens, self._spans, reading))
        return trials

    def _read(
        self, content: Content, tokens: Tokens, tokenizer: str | None, hints: Hints, readings: dict[bytes, Freedom]
    ) -> tuple[Freedom, Belief] | None:
        if self.scorer is None or not len(tokens.ids):
            return None
        own = tokens
        if tokenizer and not same_vocabulary(tokenizer, self.scorer.tokenizer):
            if not isinstance(content, str):
                return None
            own = Tokens(content, self.scorer.tokenizer)
        prompt, sampling = hints.prompt or None, hints.sampling
        if (name := own.ids.tobytes()) not in readings:
            context = self.scorer.context(prompt)
            ids = np.append(context, own.ids)
            if ids.min() < 0 or ids.max() >= load_tokenizer(self.scorer.tokenizer).full_size:
                raise DetectionError(f"a token id is not in the vocabulary of the scorer {self.scorer.name}")
            assumed = rescoring.USUAL_SAMPLING if sampling is None or sampling.greedy else sampling
            readings[name] = rescoring.sampled(self.scorer.read(context, own.ids), assumed)
        if own is not tokens:
            return rescoring.transferred(readings[name], own.edges(), tokens.edges()), rescoring.RESCORED
        return readings[name], rescoring.INFORMED if prompt and sampling else rescoring.RESCORED

    def _locate(self, trial: Trial, index: int, p_value: float, calibration: Calibration | None) -> list[Span]:
        """Where no window stands out, the evidence is spread over the whole text."""
        spans = list(trial.spans(index, self._level(calibration)))
        for span in spans:
            span.p_value = (calibration.adjusted(span.p_value) if calibration else span.p_value) * len(self.candidates)
        return spans or [trial.span(index, p_value, 0, len(trial.tokens.ids))]

    def _level(self, calibration: Calibration | None) -> float:
        """The p-value that one candidate must reach."""
        level = self.alpha / len(self.candidates)
        return calibration.threshold(level) if calibration else level

    def _absent(self, trials: list[Trial], content: Content, hints: Hints) -> tuple[Verdict, str]:
        """A mark under any of the candidates must have been within reach."""
        if hints.sampling and hints.sampling.greedy:
            return "uncertain", "No mark was found, but greedy sampling leaves no room for one."
        ground, level = " with the freedom that the scorer saw", self._strictest_level
        for trial in trials:
            scored = len(trial.positions)
            if trial.weighted:
                if trial.weighted.power(level * trial.shares[trial.weighted.test]) < POWER:
                    return (
                        "uncertain",
                        "No mark was found, but the text is too short or too predictable to rule one out.",
                    )
                continue
            temperature = hints.sampling and hints.sampling.temperature
            nats = self._min_entropy or assumed_nats(content, len(trial.tokens.ids), temperature)
            if scored < (needed := tokens_needed(trial.group.scheme, nats, level * trial.shares["text"])):
                return "uncertain", (
                    f"No mark was found, but {scored:,} scored tokens are too few to rule one out. "
                    f"That takes {needed:,} for this kind of text, or fewer with a scorer."
                )
            ground = f" if the model had {nats:.2g} nats of entropy a token or more"
        return "not_watermarked", _ABSENT.format(ground)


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
