"""Calibration: cut unmarked texts into passages, and see how often each candidate fires on them."""

from collections.abc import Iterator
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
    """Collects the p-values of different passages, under those of the candidates that have one tokenizer."""

    def __init__(self, candidates: list[Candidate], tokenizer: str | None, length: int, options: dict[str, Any]):
        self._detector = Detector([each for each in candidates if each.tokenizer == tokenizer], **options)
        self._tokenizer, self._length = tokenizer, length
        self._sources: dict[int, str] = {}  # by the hash of each passage
        self._p_values: list[Floats] = []

    def add(self, source: str, content: str | list[int]) -> None:
        for passage in passages_of(Tokens(content, self._tokenizer).ids, self._length):
            if (digest := hash(passage.tobytes())) not in self._sources:
                tested: str | Ints = passage
                if self._detector.scorer and self._tokenizer:  # a scorer may have another vocabulary
                    tested = load_tokenizer(self._tokenizer).decode(passage.tolist())
                self._sources[digest] = source
                self._p_values.append(self._detector.p_values(tested))

    def calibrations(self) -> Iterator[tuple[str, Calibration]]:
        """Yield each candidate's key id and calibration, or refuse a sample that is plainly marked."""
        candidates, rescored = self._detector.candidates, self._detector.scorer is not None
        table = np.reshape(self._p_values, (-1, len(candidates)))
        for candidate, p_values in zip(candidates, table.T, strict=True):
            if p_values.min(initial=1) * max(1, table.size) < _BEYOND_CHANCE:
                raise DetectionError(
                    f"{list(self._sources.values())[p_values.argmin()]} carries the mark of {candidate.mark.key} "
                    f"(p = {p_values.min():.1g}); calibrate on unmarked text only"
                )
            yield candidate.mark.key, measure(p_values, candidate.mark, self._tokenizer, rescored=rescored)
