"""Calibration: cut unmarked texts into passages, and see how often each candidate fires on them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.detect import Candidate, DetectionError, Detector
from dandyroll_engine.detect.calibration import Calibration, measure
from dandyroll_engine.detect.tokens import Tokens, load_tokenizer

_SHORTEST = 25
_BEYOND_CHANCE = 1e-5
"""A passage this unlikely, after paying for all passages and keys, is marked and would ruin the thresholds."""


def passages_of(tokens: Ints, length: int) -> Iterator[Ints]:
    """Cut a text into passages of `length` tokens. A very short rest is left out."""
    for start in range(0, len(tokens) - min(length, _SHORTEST) + 1, length):
        yield tokens[start : start + length]


class Calibrator:
    """Collects the p-values of different passages under the candidates that share a tokenizer."""

    def __init__(self, candidates: list[Candidate], length: int, options: dict[str, Any]) -> None:
        self._detector, self._tokenizer, self._length = Detector(candidates, **options), candidates[0].tokenizer, length
        self._seen: set[int] = set()
        self._sources: list[str] = []
        self._p_values: list[Floats] = []

    def add(self, source: str, content: str | list[int]) -> None:
        for passage in passages_of(Tokens(content, self._tokenizer).ids, self._length):
            if (digest := hash(passage.tobytes())) not in self._seen:
                self._seen.add(digest)
                self._sources.append(source)
                self._p_values.append(self._detector.p_values(self._for_scorer(passage)))

    def _for_scorer(self, passage: Ints) -> str | Ints:
        """Turn a passage back into text if there is a scorer, since that may have another vocabulary."""
        if self._detector.scorer and self._tokenizer:
            return load_tokenizer(self._tokenizer).decode(passage.tolist())
        return passage

    def calibrations(self) -> Iterator[tuple[Candidate, Calibration]]:
        candidates = self._detector.candidates
        table = np.reshape(self._p_values, (-1, len(candidates)))
        for candidate, p_values in zip(candidates, table.T, strict=True):
            if p_values.min(initial=1) * max(1, table.size) < _BEYOND_CHANCE:
                raise DetectionError(
                    f"{self._sources[p_values.argmin()]} carries the mark of {candidate.mark.key} "
                    f"(p = {p_values.min():.1g}); calibrate on unmarked text only"
                )
            rescored = self._detector.scorer is not None
            yield candidate, measure(p_values, candidate.mark, self._tokenizer, rescored=rescored)


def calibrators_for(candidates: Iterable[Candidate], length: int, options: dict[str, Any]) -> list[Calibrator]:
    """One for each tokenizer."""
    by_tokenizer = defaultdict(list)
    for candidate in candidates:
        by_tokenizer[candidate.tokenizer].append(candidate)
    return [Calibrator(group, length, options) for group in by_tokenizer.values()]
