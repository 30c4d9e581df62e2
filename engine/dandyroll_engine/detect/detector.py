"""From a text and the candidate marks to a verdict, with a p-value that pays for everything tried.

`Detector.detect` is the whole path. A `Text` holds the versions that a model may have written. Each family of
candidates gives a `TestRun` on it, the best candidate of all gives the p-value, and `decide` gives the verdict.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TypeVar

import numpy as np
from msgspec.structs import asdict

from dandyroll_engine import DetectionError
from dandyroll_engine.arrays import Floats
from dandyroll_engine.detect.calibration import Calibration
from dandyroll_engine.detect.candidates import Candidate, families_of
from dandyroll_engine.detect.groups import GroupDetection, GroupTexts
from dandyroll_engine.detect.power import least_nats, power_of
from dandyroll_engine.detect.scorer import RIVALS, Hints, Reading, ReadVersion, Scorer, TextReading, reading_of
from dandyroll_engine.detect.texts import SingleRun, TestRun, Text
from dandyroll_engine.detect.tokens import Content, Tokens, load_tokenizer, quick_encoder
from dandyroll_engine.detect.verdict import DEFAULT_ALPHA, Detection, Grounds, Span, check_alpha, decide
from dandyroll_engine.normalization.form import odd_form
from dandyroll_engine.normalization.versions import Version
from dandyroll_engine.watermark import Watermark

MOST_TOKENS_ON_CALL = 8192
"""A longer text is not given to a fallback scorer."""

_NO_HINTS = Hints()
_EXCLUDED_KEY = "a key outside this search may have marked the text; search more widely, or ask the operator to"

_SCREEN_MARGIN, _MARGIN_OF_A_COPY = 10, 200
"""A text goes on to the full tests if its p-value is within this factor of alpha. A copy has more versions to test."""

_SCREENED = "A quick screen found no mark. Only the full tests can rule one out."
_USUAL_WORDS = re.compile(r" [a-z]+ [a-z]+ [a-z]+\b")
_ODD_CHARACTER = re.compile(r"[^\n -~\u00b0-\u017f\u2013\u2014\u2018\u2019\u201c\u201d\u2026\u00a3\u20ac]")
_ODD_LINE = re.compile(r"\n(?:[>+a-z]|  |[^\n.:]{1,60}: )")


Run = TypeVar("Run", bound=TestRun)


class Detector:
    """Looks for the marks of some candidates. Build one once, and use it for many texts."""

    def __init__(
        self,
        candidates: Iterable[Candidate],
        *,
        scorer: Scorer | None = None,
        on_call: Mapping[str | None, Scorer] | None = None,
        alpha: float = DEFAULT_ALPHA,
        spans: bool | None = None,
        min_entropy: float | None = None,
        untried: Sequence[str] = (),
        excluded: Sequence[Candidate] = (),
    ) -> None:
        """`alpha` is the false-positive rate. Spans are searched for in long texts, unless `spans` says otherwise.

        `scorer` re-scores every text. `on_call` has fallback scorers by tokenizer, for texts that the plain test
        leaves open. `min_entropy`, in nats a token, is the least that a denial must rule out without a scorer.

        `untried` describes keys that should be candidates and are not at hand; then no text is cleared. `excluded`
        are candidates that a result may not name. They are tried only before a text is cleared.
        """
        self._families = families_of(candidates)
        self._tokenizers = dict.fromkeys(family.tokenizer for family in self._families)
        self.candidates = [candidate for family in self._families for candidate in family.candidates]
        if not self.candidates:
            raise DetectionError("there is no candidate key to look for")
        if not (min_entropy is None or min_entropy > 0):
            raise DetectionError("the least entropy must be above 0", "min_entropy")
        self.scorer, self._on_call = scorer, on_call or {}
        self.alpha, self._spans, self._min_entropy = check_alpha(alpha), spans, min_entropy
        self._untried, self._excluded = tuple(untried), Detector(excluded) if excluded else None
        self._places = [
            (at, key_index) for at, family in enumerate(self._families) for key_index in range(len(family.candidates))
        ]
        """For each of `candidates`, the number of its family and its index there."""
        self._calibrated_candidates = [index for index, each in enumerate(self.candidates) if each.calibrations]

    def detect(self, content: Content, hints: Hints = _NO_HINTS, unread: Sequence[str] = ()) -> Detection:
        """Examine a text or token ids. `unread` describes any parts of the input that are not in `content`."""
        text = Text(content)
        runs, warning = self._run_tests(text, hints)
        result = self._conclude(text, runs, hints, unread)
        result.reason += warning
        if result.verdict == "watermarked" and self._spans is not False:
            result.spans = self._locate(runs)
        return result

    def detect_group(
        self, contents: Mapping[str, Content] | Sequence[Content], hints: Hints = _NO_HINTS, unread: Sequence[str] = ()
    ) -> GroupDetection:
        """Examine texts together, without a scorer. They are named by their keys, or by their places from 0."""
        group = GroupTexts(contents)
        runs, texts = group.runs(self._families), len(group.names)
        result = self._conclude(group, runs, hints, unread)
        nats = least_nats(runs, group.likeliest, hints.sampling, self._min_entropy)
        least, most, strongest = 0, texts, []
        if result.verdict == "watermarked":
            _, run, key_index, _ = self._best(runs)
            least, most, strongest = (
                run.least_marked(key_index),
                run.most_marked(nats, key_index),
                run.strongest(key_index, group.names),
            )
        elif result.doubt not in ("untried", "odd_form"):
            most = max(run.most_marked(nats) for run in runs)
        share = least / texts, max(least, most, 1) / texts
        return GroupDetection(**asdict(result), texts=texts, marked_share=share, strongest=strongest)

    def screen(self, content: Content) -> Detection | None:
        """Test one version of a text quickly. Return None if `detect` may find a mark, and else `uncertain`."""
        text = Text(content, _version_if_plain(content))
        tokens = {
            name: Tokens(quick_encoder(name)(text.likeliest) if text.likeliest and name else content, name)
            for name in self._tokenizers
        }
        runs = [SingleRun(family, tokens[family.tokenizer], self._spans) for family in self._families]
        p_value, run, key_index, _ = self._best(runs)
        margin = _MARGIN_OF_A_COPY if len(text.versions) > 1 else _SCREEN_MARGIN
        if p_value <= margin * max(self.alpha, DEFAULT_ALPHA):
            return None
        result = Detection("uncertain", _SCREENED, self.alpha, "screened", min(p_value, 1.0))
        result.tokens, result.scored_tokens = run.tokens, run.scored_tokens
        result.candidates, result.p_value_uncorrected = len(self.candidates), run.best_test(key_index)[1]
        return result

    def p_values(self, content: Content, hints: Hints = _NO_HINTS) -> Floats:
        """Return the p-value that each of `candidates` would get alone, before calibration."""
        runs, _ = self._run_tests(Text(content), hints)
        return np.concatenate([run.p_values for run in runs]).clip(max=1)

    def _run_tests(self, text: Text, hints: Hints) -> tuple[list[SingleRun], str]:
        """Return a test run for each family, and a warning if a fallback scorer failed."""
        scorers = {name: scorer for name in self._tokenizers if (scorer := self._scorer_for(text.tokens(name)))}
        runs = text.runs(self._families, self._spans, to_be_rescored=scorers)
        if not scorers or (not self.scorer and self._is_settled(runs)):
            return runs, ""
        try:
            readings = {name: reading_of(scorer, text.tokens(name), hints) for name, scorer in scorers.items()}
        except DetectionError as error:
            if self.scorer:
                raise
            # The plain tests get back the scorer's share of the false-positive rate.
            return text.runs(self._families, self._spans), f" It was not re-scored: {error}."
        for run in runs:
            if run.family.tokenizer in readings:
                run.rescore(readings[run.family.tokenizer])
        return runs, ""

    def _scorer_for(self, tokens: Tokens) -> Scorer | None:
        """Return the scorer that may read these tokens, if there is one."""
        scorer = self.scorer or (
            self._on_call.get(tokens.tokenizer) if len(tokens.ids) <= MOST_TOKENS_ON_CALL else None
        )
        if not scorer or not len(tokens.ids):
            return None
        try:
            return scorer if tokens.versions or tokens.shares_vocabulary(scorer.tokenizer) else None
        except DetectionError:  # a tokenizer cannot be loaded, which token ids do not otherwise need
            if self.scorer:
                raise
            return None

    def _is_settled(self, runs: list[SingleRun]) -> bool:
        """Return whether the whole-text test found a mark. A mark on a part is still re-scored, to locate it better."""
        p_value, run, key_index, _ = self._best(runs)
        return p_value <= self.alpha and run.best_test(key_index)[0] == "text"

    def _conclude(
        self, text: Text | GroupTexts, runs: Sequence[TestRun], hints: Hints, unread: Sequence[str]
    ) -> Detection:
        """Decide the verdict, and add the statistics behind it."""
        p_value, best, key_index, calibrated = self._best(runs)
        result = decide(p_value, self.alpha, lambda: self._grounds(text, runs, hints, unread))
        result.tokens, result.scored_tokens, result.restored = best.tokens, best.scored_tokens, best.restored
        result.test, result.p_value_uncorrected = best.best_test(key_index)
        result.candidates, result.calibrated = len(self.candidates), calibrated
        result.windows = sum(run.windows.total * len(run.family.candidates) for run in runs if run.windows)
        result.correction = p_value / result.p_value_uncorrected if result.p_value_uncorrected else result.candidates
        result.scorer = next((run.rescored.scorer for run in (best, *runs) if run.rescored), None)
        if result.verdict == "watermarked":
            found = best.family.candidates[key_index]
            result.key, result.scheme, result.tokenizer = found.mark.key, found.mark.scheme, found.tokenizer
            result.parameters = {"context_width": found.mark.context_width, **found.mark.parameters}
            result.tenants, result.models, result.untested = found.tenants, found.models, [*unread, *self._untried]
        return result

    def _grounds(
        self, text: Text | GroupTexts, runs: Sequence[TestRun], hints: Hints, unread: Sequence[str]
    ) -> Grounds:
        """Gather what a denial would rest on."""

        def count_tokens(words: str) -> int:
            return min(len(load_tokenizer(name).encode(words)) for name in self._tokenizers if name)

        untried, excluded = self._untried, self._excluded
        if excluded and excluded._best(text.runs(excluded._families))[0] <= excluded.alpha:
            untried += (_EXCLUDED_KEY,)
        form = odd_form(text.content, count_tokens) if isinstance(text.content, str) else None
        strictest_level = min(map(self._level, [None, *self._calibrations(runs).values()]))
        power = power_of(runs, text.likeliest, hints.sampling, strictest_level, self._min_entropy)
        return Grounds(tuple(unread), form, untried, power)

    def _locate(self, runs: list[SingleRun]) -> list[Span]:
        """Return the spans of every candidate that was found."""
        spans, calibrations = [], self._calibrations(runs)
        for index in np.flatnonzero(self._calibrated(runs) * len(self.candidates) <= self.alpha).tolist():
            (at, key_index), calibration = self._places[index], calibrations.get(index)
            for span in runs[at].locate(key_index, self._level(calibration)):
                alone = calibration.adjusted(span.p_value) if calibration else span.p_value
                span.p_value = alone * len(self.candidates)
                spans.append(span)
        return _without_overlaps(spans)

    def _calibrations(self, runs: Sequence[TestRun]) -> dict[int, Calibration]:
        """Return the calibrations that fit the tests as they ran, with a scorer or without, by candidate."""
        fitting = {
            index: self.candidates[index].calibration(rescored=runs[self._places[index][0]].shares_with_scorer)
            for index in self._calibrated_candidates
        }
        return {index: calibration for index, calibration in fitting.items() if calibration}

    def _calibrated(self, runs: Sequence[TestRun]) -> Floats:
        """Return the p-value that each of `candidates` gets by itself, after its calibration."""
        p_values = np.concatenate([run.p_values for run in runs])
        for index, calibration in self._calibrations(runs).items():
            p_values[index] = calibration.adjusted(p_values[index])
        return p_values

    def _best(self, runs: Sequence[Run]) -> tuple[float, Run, int, bool]:
        """Return the least corrected p-value, its run, its key's index there, and whether it was calibrated."""
        p_values = self._calibrated(runs)
        index = int(p_values.argmin())
        at, key_index = self._places[index]
        return p_values.item(index) * len(self.candidates), runs[at], key_index, index in self._calibrations(runs)

    def _level(self, calibration: Calibration | None) -> float:
        """Return the p-value that a candidate with this calibration must reach by itself."""
        level = self.alpha / len(self.candidates)
        return calibration.threshold(level) if calibration else level


@cache
def warm_detection() -> None:
    """Compile detection's kernels into numba's cache, so that no later process waits for that."""
    ids, candidates = np.arange(100), [Candidate(Watermark(key="any"), secret=0)]
    Detector(candidates).detect(ids)
    (run,) = Text(ids).runs(families_of(candidates), search_spans=True)
    reading = Reading(np.full(100, -1.0), np.zeros((100, RIVALS), np.int64), np.full((100, RIVALS), -3.0))
    run.rescore(TextReading("any", _NO_HINTS, [ReadVersion(ids, 1, reading)]))
    run.locate(0, level=0)


def _version_if_plain(content: Content) -> list[Version]:
    """Return the text as its only version if it is prose with no sign of disguise, wrapping or lists, and else [].

    Looking for those signs is quicker than normalizing.
    """
    if not isinstance(content, str) or ":\n" in content or 10 * content.count("  ") > content.count(" "):
        return []
    is_plain = _USUAL_WORDS.search(content) and not (_ODD_CHARACTER.search(content) or _ODD_LINE.search(content))
    return [Version(content.strip(), 1)] if is_plain else []


def _without_overlaps(spans: list[Span]) -> list[Span]:
    """Sort the spans. Where one key was found twice, as under two tokenizers, the stronger find stays."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: span.bounds):
        if not kept or kept[-1].key != span.key or kept[-1].bounds[1] <= span.bounds[0]:
            kept.append(span)
        elif span.p_value < kept[-1].p_value:
            kept[-1] = span
    return kept
