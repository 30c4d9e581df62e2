"""Every test of one text under one group of candidates, with each test's share of the false-positive rate."""

from collections.abc import Callable, Iterator

import numpy as np

from dandyroll_engine.arrays import Floats, Keys
from dandyroll_engine.carrier.p_values import text_p_values
from dandyroll_engine.detect.candidates import Group, first_uses, words_at
from dandyroll_engine.detect.evidence import CopyTest, distinct_pairs
from dandyroll_engine.detect.exhibit import Exhibit
from dandyroll_engine.detect.rescoring import RescoredTest
from dandyroll_engine.detect.result import Span, Test
from dandyroll_engine.detect.scorer import Scorer
from dandyroll_engine.detect.spans import (
    SEARCHED_FROM,
    SHORTEST,
    scan_p_values,
    scanned_stretches,
    starts_tried,
    windows_over,
)

_SCORER_SHARE = 0.8
"""The tests without it keep the rest: they come first, and the scorer may be far off."""

_WORDS_AT_ONCE = 2**14
"""Keys are tried in batches of about this many words, which stay in the processor's cache."""


class Trial:
    def __init__(self, group: Group, exhibit: Exhibit, spans: bool | None, scorer: Scorer | None) -> None:
        """Runs the tests that need no scorer, and leaves `scorer` its share for `rescore`."""
        self.group, self.exhibit, self.scorer, ids = group, exhibit, scorer, exhibit.likeliest.ids
        self.positions = first_uses(ids, group.width)
        self.searched = (len(ids) >= SEARCHED_FROM if spans is None else spans) and len(self.positions) >= SHORTEST
        self._spans_share = self.searched * (0.1 if len(ids) < 2 * SEARCHED_FROM else 0.2)
        self.windows = windows_over(len(self.positions)) if self.searched else None
        self.shares: dict[Test, float] = {}
        self.rescored: RescoredTest | None = None
        self._raw: dict[Test, Floats] = {}
        self._copy_test = None
        if len(exhibit.versions) > 1:
            pairs = distinct_pairs([version.ids for version in exhibit.versions], exhibit.chances, group.width)
            self._copy_test = CopyTest(group, pairs, np.concatenate(exhibit.free_shares))
        self._run(self._without_scorer, "text", "spans", 1 - _SCORER_SHARE if scorer else 1)

    def rescore(self) -> None:
        if self.scorer:
            versions = self.exhibit.read_by(self.scorer, self.group.tie_margin)
            trust = self.exhibit.trust_in(self.scorer)
            self.rescored = RescoredTest(self.group, versions, trust)
            # Spans are places in the likeliest version.
            whole = next(each for each in versions if each.ids is self.exhibit.likeliest.ids)._replace(chance=1)
            self._outliner = RescoredTest(self.group, [whole], trust) if versions[1:] else self.rescored
            self._run(self._with_scorer, trust.test, "rescored_spans", _SCORER_SHARE)

    def _run(self, tests: Callable[[Keys], list[Floats]], whole: Test, parts: Test, share: float) -> None:
        subkeys, step = self.group.subkeys, _WORDS_AT_ONCE // (len(self.exhibit.likeliest.ids) + 1) + 1
        batches = [tests(subkeys[at : at + step]) for at in range(0, len(subkeys), step)]
        shares = share * (1 - self._spans_share), share * self._spans_share
        for test, own_share, columns in zip((whole, parts), shares, zip(*batches, strict=True), strict=False):
            self.shares[test], self._raw[test] = own_share, np.concatenate(columns)
            corrected = self._raw[test] / own_share
            self.p_values: Floats = corrected if test == "text" else np.minimum(self.p_values, corrected)
            """Each candidate's, corrected for the tests and windows."""

    def _without_scorer(self, subkeys: Keys) -> list[Floats]:
        scheme = self.group.scheme
        words = words_at(subkeys, self.exhibit.likeliest.ids, self.group.width, self.positions)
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
        """And its p-value before any correction."""
        best = min(self.shares, key=lambda test: self._raw[test].item(index) / self.shares[test])
        places = starts_tried(len(self._outliner.positions)) if best == "rescored_spans" else 1
        return best, self._raw[best].item(index) / (self.windows.total if self.windows and best == "spans" else places)

    def spans(self, index: int, level: float) -> Iterator[Span]:
        """Those under `level`, with p-values corrected as `p_values` are. A mark that cannot be located has none."""
        _, scheme, width, candidates, subkeys = self.group
        tokens, subkeys, located = self.exhibit.likeliest, subkeys[index : index + 1], []
        if self.rescored:
            positions, share = self._outliner.positions, self.shares.get("rescored_spans", 1)
            stretches = scanned_stretches(self._outliner.log_ratios(self._outliner.outcomes(subkeys))[0])
            located = [stretch for stretch in stretches if stretch.p_value <= level * share]
        if not located and len(self.positions) >= SHORTEST:
            positions, share = self.positions, self.shares.get("spans", 1)
            free_shares = next((shares[positions] for shares in self.exhibit.free_shares), None)
            words = words_at(subkeys, tokens.ids, width, positions)[0]
            stretches = windows_over(len(positions)).stretches(scheme, words, free_shares)
            located = [stretch for stretch in stretches if stretch.p_value <= level * share]

        def in_tokens(start: int, end: int) -> tuple[int, int]:
            # A reply's first tokens are the context of its first keyed one.
            first = int(positions[start]) - width if start else 0
            return first, int(positions[end - 1]) + 1 if end < len(positions) else len(tokens.ids)

        bounds = [in_tokens(*ends) for stretch in located for ends in (stretch[:2], stretch[2:4])]
        characters = tokens.characters(bounds)
        for stretch, ends, sure, outer in zip(located, bounds[::2], characters[::2], characters[1::2], strict=True):
            yield Span(candidates[index].mark.key, stretch.p_value / share, *ends, *sure, *outer)
