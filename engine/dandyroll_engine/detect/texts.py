"""The tests of one text under one family of candidates, and each test's share of the false-positive rate."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import ClassVar, NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats, Keys
from dandyroll_engine.carrier.p_values import text_p_values
from dandyroll_engine.contexts import scored_positions
from dandyroll_engine.detect import spans
from dandyroll_engine.detect.candidates import Family
from dandyroll_engine.detect.rescoring import RescoredTest
from dandyroll_engine.detect.scorer import TextReading
from dandyroll_engine.detect.tokens import Content, Tokens, check_length
from dandyroll_engine.detect.verdict import Span, Test
from dandyroll_engine.detect.weighted import WeightedTest
from dandyroll_engine.normalization.versions import Version, versions_of

_SCORER_SHARE = 0.8
"""Re-scoring's share of the false-positive rate. The plain tests keep the rest, since the scorer may be far off."""

_WORDS_AT_ONCE = 2**14
"""Keys are tried in batches of about this many keyed hashes, which stay in the processor's cache."""


class Text:
    """A text with the versions that a model may have written, or token ids, which have none."""

    def __init__(self, content: Content, versions: Sequence[Version] = ()) -> None:
        """A text is normalized, unless its `versions` are given."""
        if isinstance(content, str) and not versions:
            check_length(content)
            versions = versions_of(content)
        self.content, self.versions = content, versions
        self.likeliest = versions[0].text if versions else None
        self._tokens: dict[str | None, Tokens] = {}

    def tokens(self, tokenizer: str | None) -> Tokens:
        if tokenizer not in self._tokens:
            self._tokens[tokenizer] = Tokens(self.content, tokenizer, self.versions)
        return self._tokens[tokenizer]

    def runs(
        self, families: Sequence[Family], search_spans: bool | None = None, to_be_rescored: Container[str | None] = ()
    ) -> list["SingleRun"]:
        """Run the plain tests. Under the tokenizers in `to_be_rescored`, they leave a scorer its share of the rate."""
        return [
            SingleRun(family, self.tokens(family.tokenizer), search_spans, family.tokenizer in to_be_rescored)
            for family in families
        ]


class TestResult(NamedTuple):
    """What one test gave under each key of a family."""

    p_values: Floats
    """Corrected for the `places`."""
    share: float
    """The test's share of the false-positive rate."""
    places: int = 1
    """How many places in the text it tried."""


@dataclass
class TestRun:
    """The tests of a text or of a group under one family of candidates."""

    wording: ClassVar[tuple[str, str]]
    """What a reason calls all of the input, and some of it."""

    family: Family
    tokens: int
    scored_tokens: int
    """Both counts are of the likeliest version."""
    restored: bool
    results: dict[Test, TestResult] = field(default_factory=dict)
    windows: spans.Windows | None = None
    """Set if spans were searched for."""
    rescored: RescoredTest | None = None
    shares_with_scorer: bool = False
    """Whether a scorer has a share of the false-positive rate, even if the plain tests then made it needless."""

    @property
    def p_values(self) -> Floats:
        """Each candidate's p-value, corrected for the tests and places."""
        return reduce(np.minimum, [result.p_values / result.share for result in self.results.values()])

    def share(self, test: Test) -> float:
        """Return a test's share of the false-positive rate, or 1 if it did not run and so only locates a find."""
        return self.results[test].share if test in self.results else 1

    def best_test(self, key_index: int) -> tuple[Test, float]:
        """Return the test with the strongest evidence for one candidate, and its p-value before any correction."""
        test, result = min(self.results.items(), key=lambda item: item[1].p_values.item(key_index) / item[1].share)
        return test, result.p_values.item(key_index) / result.places


class SingleRun(TestRun):
    """The test of the whole text and the search for spans, first without a scorer and then perhaps with one."""

    wording = "the whole text", "only part of it"

    def __init__(self, family: Family, text: Tokens, search_spans: bool | None, to_be_rescored: bool = False) -> None:
        """Run the plain tests. If `search_spans` is None, spans are searched for only in a long text."""
        self._text, self._positions = text, scored_positions(text.ids, family.width).nonzero()[0]
        super().__init__(family, len(text.ids), len(self._positions), restored=len(text.versions) > 1)
        self._spans_share, self.shares_with_scorer = 0.0, to_be_rescored
        if (
            self.tokens >= spans.SEARCHED_FROM if search_spans is None else search_spans
        ) and self.scored_tokens >= spans.SHORTEST:
            self.windows = spans.windows_over(self.scored_tokens)
            self._spans_share = 0.1 if self.tokens < 2 * spans.SEARCHED_FROM else 0.2
        scheme, weighted = family.scheme, WeightedTest(family, [text]) if self.restored else None

        def tests(subkeys: Keys) -> list[Floats]:
            words = family.words(subkeys, text.ids, self._positions)
            whole = weighted.p_values(subkeys) if weighted else text_p_values(scheme, words)
            return [whole, self.windows.p_values(scheme, scheme.scores(words))] if self.windows else [whole]

        share = 1 - _SCORER_SHARE if to_be_rescored else 1
        self._run(tests, "text", "spans", share, self.windows.total if self.windows else 1)

    def rescore(self, text: TextReading) -> None:
        """Run both tests again, with each token weighted by what a scorer saw."""
        self.rescored = whole = parts = RescoredTest(self.family, text)
        if len(text.versions) > 1:  # spans are places in the likeliest version
            likeliest = next(version for version in text.versions if version.ids is self._text.ids)
            parts = RescoredTest(self.family, text._replace(versions=[likeliest._replace(chance=1)]))
        self._rescored_parts = parts

        def tests(subkeys: Keys) -> list[Floats]:
            outcomes = whole.outcomes(subkeys)
            if not self.windows:
                return [whole.p_values(outcomes)]
            log_ratios = parts.log_ratios(outcomes if parts is whole else parts.outcomes(subkeys))
            return [whole.p_values(outcomes), spans.scan_p_values(log_ratios)]

        self._run(tests, whole.test, "rescored_spans", _SCORER_SHARE, spans.starts_tried(len(parts.positions)))

    def _run(self, tests: Callable[[Keys], list[Floats]], whole: Test, parts: Test, share: float, places: int) -> None:
        """Keep what `tests` gives under all keys: the p-values of the whole text, then those of any search."""
        subkeys, step = self.family.subkeys, _WORDS_AT_ONCE // (self.tokens + 1) + 1
        batches = [tests(subkeys[at : at + step]) for at in range(0, len(subkeys), step)]
        p_values = [np.concatenate(columns) for columns in zip(*batches, strict=True)]
        self.results[whole] = TestResult(p_values[0], share * (1 - self._spans_share))
        if self.windows:
            self.results[parts] = TestResult(p_values[1], share * self._spans_share, places)

    def locate(self, key_index: int, level: float) -> list[Span]:
        """Return the spans of one candidate that are under `level`. A mark that cannot be located has none."""
        family, text, positions = self.family, self._text, self._positions
        mark, subkeys = family.candidates[key_index].mark, family.subkeys[key_index : key_index + 1]
        if self.rescored:
            test = self._rescored_parts
            evidence = spans.scan_evidence(test.log_ratios(test.outcomes(subkeys))[0], test.positions)
            if found := spans.outline(evidence, text, mark, self.share("rescored_spans"), level):
                return found
        if len(positions) < spans.SHORTEST:
            return []
        words, windows = family.words(subkeys, text.ids, positions)[0], spans.windows_over(len(positions))
        evidence = windows.evidence(family.scheme, words, positions, text.free_shares[positions])
        return spans.outline(evidence, text, mark, self.share("spans"), level)
