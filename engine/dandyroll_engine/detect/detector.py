"""From a text and the candidate marks to a verdict, with a p-value that pays for everything tried."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from dandyroll_engine import DetectionError
from dandyroll_engine.arrays import Floats
from dandyroll_engine.detect.calibration import Calibration
from dandyroll_engine.detect.candidates import Candidate, families_of
from dandyroll_engine.detect.groups import Group, GroupDetection, GroupRun
from dandyroll_engine.detect.power import least_nats, power_of
from dandyroll_engine.detect.runs import TestRun
from dandyroll_engine.detect.sample import Hints, Sample
from dandyroll_engine.detect.scorer import Scorer
from dandyroll_engine.detect.tokens import Content, check_length, load_tokenizer, quick_encoder
from dandyroll_engine.detect.verdict import (
    DEFAULT_ALPHA,
    Detection,
    Grounds,
    Span,
    check_alpha,
    decide,
)
from dandyroll_engine.normalization.form import odd_form
from dandyroll_engine.normalization.versions import Version, versions_of

MOST_TOKENS_ON_CALL = 8192
"""A longer text is not given to a fallback scorer."""

EXCLUDED_KEY = "a key outside this search may have marked the text; search more widely, or ask the operator to"

_NO_HINTS = Hints()

_SCREEN_MARGIN, _MARGIN_OF_A_COPY = 10, 200
"""The screen passes a text on at so many times the false-positive rate, since the full tests weigh every version."""

_SCREENED = "A quick screen found no mark. Only the full tests can rule one out."
_USUAL_WORDS = re.compile(r" [a-z]+ [a-z]+ [a-z]+\b")
_ODD_CHARACTER = re.compile(r"[^\n -~\u00b0-\u017f\u2013\u2014\u2018\u2019\u201c\u201d\u2026\u00a3\u20ac]")
_ODD_LINE = re.compile(r"\n(?:[>+a-z]|  |[^\n.:]{1,60}: )")


class _Best(NamedTuple):
    """The candidate with the least p-value after every correction."""

    p_value: float
    run: TestRun
    row: int
    calibrated: bool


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
        self.scorer, self.alpha, self._spans, self._min_entropy = scorer, check_alpha(alpha), spans, min_entropy
        self.untried, self.excluded = tuple(untried), Detector(excluded) if excluded else None
        self._on_call = on_call or {}
        self._calibrations: list[dict[int, Calibration]] = [
            {
                row: calibration
                for row, candidate in enumerate(family.candidates)
                if (calibration := candidate.calibration(rescored=bool(scorer) or family.tokenizer in self._on_call))
            }
            for family in self._families
        ]
        calibrations = (calibration for by_row in self._calibrations for calibration in by_row.values())
        self._strictest_level = min(map(self._level, (None, *calibrations)))

    def detect(self, content: Content, hints: Hints = _NO_HINTS, unread: Sequence[str] = ()) -> Detection:
        """Examine a text or token ids. `unread` describes any parts of the input that are not in `content`."""
        versions = _versions(content)
        runs, warning = self._run_tests(content, versions, hints)
        result = self._conclude(runs, versions[0].text if versions else None, hints, unread, content)
        result.reason += warning
        if result.verdict == "watermarked" and self._spans is not False:
            result.spans = self._locate(runs)
        return result

    def detect_group(
        self, contents: Mapping[str, Content] | Sequence[Content], hints: Hints = _NO_HINTS, unread: Sequence[str] = ()
    ) -> GroupDetection:
        """Examine texts together, without a scorer. They are named by their keys, or by their places from 0."""
        group = Group(contents)
        runs = group.runs(self._families)
        result = self._conclude(runs, group.text, hints, unread, group)
        nats = least_nats(runs, group.text, hints.sampling, self._min_entropy)
        least, strongest = 0, []
        if result.verdict == "watermarked":
            _, run, row, _ = self._best(runs)
            assert isinstance(run, GroupRun)
            least, most, strongest = run.least_marked(row), run.most_marked(row, nats), run.strongest(row, group.names)
        elif result.doubt in ("untried", "odd_form"):
            most = len(group.names)
        else:
            most = max(run.most_marked(None, nats) for run in runs)
        texts = len(group.names)
        share = least / texts, max(least, most, 1) / texts
        return GroupDetection(**asdict(result), texts=texts, marked_share=share, strongest=strongest)

    def screen(self, content: Content) -> Detection | None:
        """Test one version of a text quickly. Return None if `detect` may find a mark, and else `uncertain`."""
        versions = [Version(str(content).strip(), 1)] if _is_plain(content) else _versions(content)
        text, margin = versions[0].text if versions else None, _MARGIN_OF_A_COPY if versions[1:] else _SCREEN_MARGIN
        samples = {
            name: Sample(quick_encoder(name)(text) if text and name else content, [], name, _NO_HINTS)
            for name in self._tokenizers
        }
        best = self._best([TestRun(family, samples[family.tokenizer], self._spans, None) for family in self._families])
        if best.p_value <= margin * max(self.alpha, DEFAULT_ALPHA):
            return None
        return Detection(
            "uncertain", _SCREENED, self.alpha, "screened", min(best.p_value, 1.0), candidates=len(self.candidates),
            scored_tokens=len(best.run.positions), tokens=len(best.run.sample.likeliest.ids),
            p_value_uncorrected=best.run.best_test(best.row)[1],
        )  # fmt: skip

    def _conclude(
        self, runs: Sequence[TestRun], text: str | None, hints: Hints, unread: Sequence[str], content: Content | Group
    ) -> Detection:
        """The detection that test runs amount to. `text` is the likeliest version of what they tested."""
        p_value, best, row, calibrated = self._best(runs)
        count, untried = len(self.candidates), list(self.untried)

        def grounds() -> Grounds:
            if self.excluded and self.excluded.finds(content):
                untried.append(EXCLUDED_KEY)
            form = odd_form(content if isinstance(content, str) else text, self._count_tokens) if text else None
            power = power_of(runs, text, hints.sampling, self._strictest_level, self._min_entropy)
            return Grounds(tuple(unread), form, tuple(untried), power)

        decision = decide(p_value, self.alpha, grounds)
        test, uncorrected = best.best_test(row)
        result = Detection(
            verdict=decision.verdict,
            reason=decision.reason,
            alpha=self.alpha,
            doubt=decision.doubt,
            p_value=min(p_value, 1.0),
            scored_tokens=len(best.positions),
            tokens=len(best.sample.likeliest.ids),
            test=test,
            p_value_uncorrected=uncorrected,
            candidates=count,
            windows=sum(run.windows.total * len(run.p_values) for run in runs if run.windows),
            correction=p_value / uncorrected if uncorrected else count,
            calibrated=calibrated,
            scorer=next((run.scorer.name for run in (best, *runs) if run.scorer and run.rescored), None),
            restored=best.sample.restored,
            missable_tokens=decision.missable_tokens,
            untested=[*unread, *untried],
        )
        if decision.verdict == "watermarked":
            found = best.family.candidates[row]
            result.key, result.scheme, result.tokenizer = found.mark.key, found.mark.scheme, found.tokenizer
            result.parameters = {"context_width": found.mark.context_width, **found.mark.parameters}
            result.tenants, result.models = found.tenants, found.models
        return result

    def finds(self, content: Content | Group) -> bool:
        """Whether the verdict would be `watermarked`."""
        if isinstance(content, Group):
            return self._best(content.runs(self._families)).p_value <= self.alpha
        return self._best(self._run_tests(content, _versions(content), _NO_HINTS)[0]).p_value <= self.alpha

    def p_values(self, content: Content, hints: Hints = _NO_HINTS) -> Floats:
        """The p-value that each of `candidates` would get alone, before calibration."""
        runs, _ = self._run_tests(content, _versions(content), hints)
        return np.concatenate([run.p_values for run in runs]).clip(max=1)

    def _count_tokens(self, text: str) -> int:
        return min(len(load_tokenizer(name).encode(text)) for name in self._tokenizers if name)

    def _run_tests(self, content: Content, versions: list[Version], hints: Hints) -> tuple[list[TestRun], str]:
        """Return a test run for each family, and a warning if a fallback scorer failed."""
        samples = {tokenizer: Sample(content, versions, tokenizer, hints) for tokenizer in self._tokenizers}
        scorers = {tokenizer: self._scorer_of(tokenizer, sample) for tokenizer, sample in samples.items()}
        runs = [TestRun(each, samples[each.tokenizer], self._spans, scorers[each.tokenizer]) for each in self._families]
        if not any(scorers.values()) or (not self.scorer and self._is_settled(runs)):
            return runs, ""
        try:
            for run in runs:
                run.rescore()
        except DetectionError as error:
            if self.scorer:
                raise
            # The plain tests get back the scorer's share of the false-positive rate.
            runs = [TestRun(family, samples[family.tokenizer], self._spans, None) for family in self._families]
            return runs, f" It was not re-scored: {error}."
        return runs, ""

    def _scorer_of(self, tokenizer: str | None, sample: Sample) -> Scorer | None:
        short = len(sample.likeliest.ids) <= MOST_TOKENS_ON_CALL
        scorer = self.scorer or (self._on_call.get(tokenizer) if short else None)
        try:
            return scorer if scorer and sample.can_be_read_by(scorer) else None
        except DetectionError:  # its tokenizer cannot be loaded, which token ids do not otherwise need
            if self.scorer:
                raise
            return None

    def _is_settled(self, runs: list[TestRun]) -> bool:
        """Whether the plain test found a mark on the whole text. A scorer outlines a mark on a part better."""
        best = self._best(runs)
        return best.p_value <= self.alpha and best.run.best_test(best.row)[0] == "text"

    def _best(self, runs: Sequence[TestRun]) -> _Best:
        best = _Best(math.inf, runs[0], 0, False)
        for run, calibrations in zip(runs, self._calibrations, strict=True):
            p_values = _calibrated(run.p_values, calibrations)
            row = int(p_values.argmin())
            if (p_value := p_values.item(row) * len(self.candidates)) < best.p_value:
                best = _Best(p_value, run, row, row in calibrations)
        return best

    def _locate(self, runs: list[TestRun]) -> list[Span]:
        spans, count = [], len(self.candidates)
        for run, calibrations in zip(runs, self._calibrations, strict=True):
            for row in np.flatnonzero(_calibrated(run.p_values, calibrations) * count <= self.alpha).tolist():
                calibration = calibrations.get(row)
                for span in run.spans(row, self._level(calibration)):
                    span.p_value = (calibration.adjusted(span.p_value) if calibration else span.p_value) * count
                    spans.append(span)
        return _without_overlaps(spans)

    def _level(self, calibration: Calibration | None) -> float:
        """The p-value that one candidate must reach."""
        level = self.alpha / len(self.candidates)
        return calibration.threshold(level) if calibration else level


def _versions(content: Content) -> list[Version]:
    if not isinstance(content, str):
        return []
    check_length(content)
    return versions_of(content)


def _is_plain(content: Content) -> bool:
    """Whether this is prose with no sign of a disguise, of wrapping or of a list. It is quicker than guessing."""
    if not isinstance(content, str) or ":\n" in content or 10 * content.count("  ") > content.count(" "):
        return False
    return bool(_USUAL_WORDS.search(content)) and not (_ODD_CHARACTER.search(content) or _ODD_LINE.search(content))


def _calibrated(p_values: Floats, calibrations: dict[int, Calibration]) -> Floats:
    if calibrations:
        p_values = p_values.copy()
        for row, calibration in calibrations.items():
            p_values[row] = calibration.adjusted(p_values[row])
    return p_values


def _without_overlaps(spans: list[Span]) -> list[Span]:
    """Sort the spans. Where one key was found twice, as under two tokenizers, the stronger find stays."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: span.bounds):
        if not kept or kept[-1].key != span.key or kept[-1].bounds[1] <= span.bounds[0]:
            kept.append(span)
        elif span.p_value < kept[-1].p_value:
            kept[-1] = span
    return kept
