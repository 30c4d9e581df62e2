"""Every test of one text under one group of candidates, with each test's share of the false-positive rate."""

from collections.abc import Iterator

import numpy as np

from dandyroll_engine.arrays import Floats, Keys
from dandyroll_engine.carrier.text_test import text_p_values
from dandyroll_engine.detect.candidates import Group, first_uses, words_at
from dandyroll_engine.detect.rescoring import Belief, Freedom, WeightedTest
from dandyroll_engine.detect.result import Span, Test
from dandyroll_engine.detect.spans import SEARCHED_FROM, SHORTEST, Windows
from dandyroll_engine.detect.tokens import Tokens

_SPANS_SHARE = 0.2
_WEIGHTED_SHARE = 0.8
"""Of what the spans leave. The text-only test keeps the rest, in case the scorer is far off."""

_WORDS_AT_ONCE = 2**14
"""Keys are tried in batches of about this many words, which stay in the processor's cache."""


class Trial:
    def __init__(
        self, group: Group, tokens: Tokens, spans: bool | None, reading: tuple[Freedom, Belief] | None
    ) -> None:
        self.group, self.tokens = group, tokens
        self.positions = first_uses(tokens.ids, group.width)
        self.shares: dict[Test, float] = {"text": 1.0}
        self.windows = self.weighted = None
        if (len(tokens.ids) >= SEARCHED_FROM if spans is None else spans) and len(self.positions) >= SHORTEST:
            self.windows = Windows(len(self.positions))
            self.shares = {"text": 1 - _SPANS_SHARE, "spans": _SPANS_SHARE}
        if reading:
            self.weighted = WeightedTest(group, tokens.ids, self.positions, *reading)
            self.shares[self.weighted.test] = self.shares["text"] * _WEIGHTED_SHARE
            self.shares["text"] *= 1 - _WEIGHTED_SHARE

        step = _WORDS_AT_ONCE // (len(tokens.ids) + 1) + 1
        if len(group.candidates) <= step:
            self._raw = self._run(group.subkeys)
        else:
            batches = [self._run(group.subkeys[at : at + step]) for at in range(0, len(group.candidates), step)]
            self._raw = {test: np.concatenate([batch[test] for batch in batches]) for test in self.shares}
        self.p_values: Floats = self._raw["text"]
        """Each candidate's, corrected for the tests and windows."""
        if len(self.shares) > 1:
            self.p_values = np.min([self._raw[test] / share for test, share in self.shares.items()], axis=0)

    def _run(self, subkeys: Keys) -> dict[Test, Floats]:
        scheme = self.group.scheme
        words = words_at(subkeys, self.tokens.ids, self.group.width, self.positions)
        raw: dict[Test, Floats] = {"text": text_p_values(scheme, words)}
        if self.windows:
            raw["spans"] = self.windows.p_values(scheme, scheme.scores(words))
        if self.weighted:
            raw[self.weighted.test] = self.weighted.p_values(subkeys)
        return raw

    def best_test(self, index: int) -> tuple[Test, float]:
        """And its p-value before any correction."""
        best: Test = "text"
        if len(self.shares) > 1:
            best = min(self.shares, key=lambda test: self._raw[test][index] / self.shares[test])
        return best, self._raw[best].item(index) / (self.windows.total if self.windows and best == "spans" else 1)

    def spans(self, index: int, level: float) -> Iterator[Span]:
        """Those under `level`, with p-values corrected as `p_values` are."""
        if self.windows:
            _, scheme, width, _, subkeys = self.group
            words = words_at(subkeys[index : index + 1], self.tokens.ids, width, self.positions)[0]
            for start, end, p_value in self.windows.stretches(scheme, words, level * _SPANS_SHARE):
                # A reply's first tokens are the context of its first keyed one.
                first = int(self.positions[start]) - width
                last = int(self.positions[end - 1]) + 1 if end < len(self.positions) else len(self.tokens.ids)
                yield self.span(index, p_value / _SPANS_SHARE, first, last)

    def span(self, index: int, p_value: float, start: int, end: int) -> Span:
        return Span(
            self.group.candidates[index].mark.key, p_value, start, end, *self.tokens.characters([(start, end)])[0]
        )
