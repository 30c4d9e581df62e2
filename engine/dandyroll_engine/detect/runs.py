"""The tests of one text under one family of candidates, and each test's share of the false-positive rate."""

from collections.abc import Callable, Iterator

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Keys
from dandyroll_engine.carrier.p_values import text_p_values
from dandyroll_engine.detect.candidates import Family, first_uses, words_at
from dandyroll_engine.detect.evidence import CopyTest, distinct_pairs
from dandyroll_engine.detect.rescoring import RescoredTest
from dandyroll_engine.detect.sample import Sample
from dandyroll_engine.detect.scorer import Scorer
from dandyroll_engine.detect.spans import (
    SEARCHED_FROM,
    SHORTEST,
    scan_p_values,
    scanned_stretches,
    starts_tried,
    windows_over,
)
from dandyroll_engine.detect.verdict import Span, Test

_SCORER_SHARE = 0.8
"""Re-scoring's share of the false-positive rate. The plain tests keep the rest, since the scorer may be far off."""

_WORDS_AT_ONCE = 2**14
"""Keys are tried in batches of about this many words, which stay in the processor's cache."""


class TestRun:
    """The p-values of one sample under each key of a family."""

    def __init__(self, family: Family, sample: Sample, spans: bool | None, scorer: Scorer | None) -> None:
        """Run the tests that need no scorer. If there is a `scorer`, its share is kept for `rescore`."""
        self.family, self.sample, self.scorer, ids = family, sample, scorer, sample.likeliest.ids
        self.positions = first_uses(ids, family.width)
        self.searched = (len(ids) >= SEARCHED_FROM if spans is None else spans) and len(self.positions) >= SHORTEST
        self._spans_share = self.searched * (0.1 if len(ids) < 2 * SEARCHED_FROM else 0.2)
        self.windows = windows_over(len(self.positions)) if self.searched else None
        self.shares: dict[Test, float] = {}
        self.rescored: RescoredTest | None = None
        self._raw: dict[Test, Floats] = {}
        self._copy_test = None
        if len(sample.versions) > 1:
            pairs = distinct_pairs([version.ids for version in sample.versions], sample.chances, family.width)
            self._copy_test = CopyTest(family, pairs, np.concatenate(sample.free_shares))
        self._run(self._without_scorer, "text", "spans", 1 - _SCORER_SHARE if scorer else 1)

    def rescore(self) -> None:
        if self.scorer:
            versions = self.sample.read_by(self.scorer, self.family.tie_margin)
            trust = self.sample.trust_in(self.scorer)
            self.rescored = RescoredTest(self.family, versions, trust)
            # Spans are places in the likeliest version.
            whole = next(each for each in versions if each.ids is self.sample.likeliest.ids)._replace(chance=1)
            self._outliner = RescoredTest(self.family, [whole], trust) if versions[1:] else self.rescored
            self._run(self._with_scorer, trust.test, "rescored_spans", _SCORER_SHARE)

    def _run(self, tests: Callable[[Keys], list[Floats]], whole: Test, parts: Test, share: float) -> None:
        subkeys, step = self.family.subkeys, _WORDS_AT_ONCE // (len(self.sample.likeliest.ids) + 1) + 1
        batches = [tests(subkeys[at : at + step]) for at in range(0, len(subkeys), step)]
        shares = share * (1 - self._spans_share), share * self._spans_share
        for test, own_share, columns in zip((whole, parts), shares, zip(*batches, strict=True), strict=False):
            self.shares[test], self._raw[test] = own_share, np.concatenate(columns)
            corrected = self._raw[test] / own_share
            self.p_values: Floats = corrected if test == "text" else np.minimum(self.p_values, corrected)
            """Each candidate's p-value, corrected for the tests and windows."""

    def _without_scorer(self, subkeys: Keys) -> list[Floats]:
        scheme = self.family.scheme
        words = words_at(subkeys, self.sample.likeliest.ids, self.family.width, self.positions)
        whole = self._copy_test.p_values(subkeys) if self._copy_test else text_p_values(scheme, words)
        return [whole, self.windows.p_values(scheme, scheme.scores(words))] if self.windows else [whole]

    def _with_scorer(self, subkeys: Keys) -> list[Floats]:
        assert self.rescored
        found = [self.rescored.p_values(outcomes := self.rescored.outcomes(subkeys))]
        if self.searched:
            outcomes = outcomes if self._outliner is self.rescored else self._outliner.outcomes(subkeys)
            found.append(scan_p_values(self._outliner.log_ratios(outcomes)))
        return found

    def best_test(self, index: int) -> tuple[Test, float]:
        """The test with the strongest evidence for one candidate, and its p-value before any correction."""
        best = min(self.shares, key=lambda test: self._raw[test].item(index) / self.shares[test])
        places = starts_tried(len(self._outliner.positions)) if best == "rescored_spans" else 1
        return best, self._raw[best].item(index) / (self.windows.total if self.windows and best == "spans" else places)

    def spans(self, index: int, level: float) -> Iterator[Span]:
        """The spans of one candidate that are under `level`. A mark that cannot be located has none."""
        _, scheme, width, candidates, subkeys = self.family
        tokens, subkeys, located = self.sample.likeliest, subkeys[index : index + 1], []
        edges = tokens.sentence_edges()

        def sentences(positions: Ints) -> Ints | None:
            return None if edges is None else np.searchsorted(edges, positions, "right")

        if self.rescored:
            positions, share = self._outliner.positions, self.shares.get("rescored_spans", 1)
            log_ratios = self._outliner.log_ratios(self._outliner.outcomes(subkeys))[0]
            stretches = scanned_stretches(log_ratios, sentences(positions))
            located = [each for each in stretches if each.p_value <= level * share]
        if not located and len(self.positions) >= SHORTEST:
            positions, share = self.positions, self.shares.get("spans", 1)
            free_shares = next((shares[positions] for shares in self.sample.free_shares), None)
            words = words_at(subkeys, tokens.ids, width, positions)[0]
            stretches = windows_over(len(positions)).stretches(scheme, words, free_shares, sentences(positions))
            located = [each for each in stretches if each.p_value <= level * share]

        def in_tokens(start: int, end: int) -> tuple[int, int]:
            # A reply's first tokens are the context of its first keyed one.
            first = int(positions[start]) - width if start else 0
            return first, int(positions[end - 1]) + 1 if end < len(positions) else len(tokens.ids)

        def in_sentences(start: int, end: int) -> tuple[int, int]:
            first, last = in_tokens(start, end)
            if edges is None or start == end:
                return (first, last) if start < end else (first, first)
            opening, closing = np.searchsorted(edges, positions[[start, end - 1]], "right")
            return max(first, int(edges[opening - 1])), min(last, int(edges[closing]))

        parts = [(stretch, in_sentences(*sure)) for stretch in located for sure in stretch.sure]
        places = tokens.characters([bounds for stretch, sure in parts for bounds in (sure, in_tokens(*stretch.outer))])
        for (stretch, bounds), sure, outer in zip(parts, places[::2], places[1::2], strict=True):
            yield Span(candidates[index].mark.key, stretch.p_value / share, *bounds, *sure, *outer)
