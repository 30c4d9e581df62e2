"""What has been seen of one choice."""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from dandyroll_engine.arrays import Ints
from dandyroll_engine.carrier import Generation
from dandyroll_engine.rebuild import ALTERNATIVES
from dandyroll_gateway.wire.workload import SAMPLE_CHARACTERS, observed_workload

NO_VALUE = -9999.0
"""vLLM's floor, which also stands for a missing entry."""

WIDTH = ALTERNATIVES + 1
_PADDING = [-math.inf] * WIDTH


class Track:
    def __init__(self) -> None:
        self.tokens = array("i")
        self.logprobs = array("f")
        self.alternatives = array("f")
        """WIDTH for each token, where they are wanted."""
        self.prompt: Sequence[int] = ()
        self.text = ""
        """The start of the answer, for its workload label."""
        self.answer_start = 0
        self.answer_end: int | None = None
        """Set once a tool call begins."""
        self.visible_end = 0
        """Where the latest text of the answer ended."""
        self.finish_reason: str | None = None

    def add(self, tokens: list[int], logprobs: list[float], alternatives: list[list[float]] | None) -> None:
        """Log-probabilities that do not pair off with the tokens count as unknown."""
        if len(logprobs) != len(tokens):
            logprobs, alternatives = [NO_VALUE] * len(tokens), None if alternatives is None else [[]] * len(tokens)
        self.tokens.fromlist(tokens)
        self.logprobs.fromlist(logprobs)
        if alternatives is not None:
            self.alternatives.fromlist([value for row in alternatives for value in (row + _PADDING)[:WIDTH]])

    def add_text(self, text: str) -> None:
        if len(self.text) < SAMPLE_CHARACTERS:
            self.text += text[:SAMPLE_CHARACTERS]

    @property
    def workload(self) -> str:
        return observed_workload(self.text, self.answer_end is not None)

    def generation(self) -> Generation:
        """With the log-probabilities as the backend reported them."""
        tokens: Ints = np.array(self.tokens, np.int64)
        logprobs = np.array(self.logprobs, np.float64)
        logprobs[logprobs <= NO_VALUE] = np.nan
        end = len(tokens) if self.answer_end is None else min(self.answer_end, len(tokens))
        return Generation(tokens, logprobs, min(self.answer_start, end), end, np.array(self.prompt, np.int64))
