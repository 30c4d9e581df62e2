"""What has been seen of one choice."""

from array import array
from collections.abc import Sequence

import numpy as np

from dandyroll_engine.arrays import Floats
from dandyroll_engine.carrier import Generation
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_gateway.wire.workload import SAMPLE_CHARACTERS, observed_workload

NO_VALUE = -9999.0
"""vLLM's floor, which also stands for a missing entry."""

Values = list[float | None]

_PADDING: Values = [None] * ALTERNATIVES


def padded(rows: list[Values]) -> Values:
    """ALTERNATIVES values for each row, in one list."""
    return [value for row in rows for value in (row + _PADDING)[:ALTERNATIVES]]


class Track:
    def __init__(self) -> None:
        self.tokens = array("i")
        self.logprobs = array("f")
        self.alternatives = array("f")
        self.prompt: Sequence[int] = ()
        self.text = ""
        """The start of the answer, for its workload label."""
        self.answer_start = 0
        self.answer_end: int | None = None
        """Set once a tool call begins."""
        self.visible_end = 0
        """Where the latest text of the answer ended."""
        self.finish_reason: str | None = None

    def add(self, tokens: list[int], logprobs: Values, alternatives: Values | None, text: str = "") -> None:
        """Log-probabilities that do not pair off with the tokens count as unknown."""
        count = len(tokens)
        self.tokens.fromlist(tokens)
        _extend(self.logprobs, logprobs if len(logprobs) == count else [None] * count)
        if alternatives is not None:
            _extend(self.alternatives, alternatives if len(alternatives) == count * ALTERNATIVES else _PADDING * count)
        if len(self.text) < SAMPLE_CHARACTERS:
            self.text += text[:SAMPLE_CHARACTERS]

    @property
    def workload(self) -> str:
        return observed_workload(self.text, self.answer_end is not None)

    def generation(self) -> Generation:
        """With the log-probabilities as the backend reported them."""
        tokens, prompt = np.array(self.tokens, np.int64), np.array(self.prompt, np.int64)
        end = len(tokens) if self.answer_end is None else min(self.answer_end, len(tokens))
        return Generation(tokens, _known(self.logprobs), min(self.answer_start, end), end, prompt)

    def alternatives_by_token(self) -> Floats:
        return _known(self.alternatives).reshape(-1, ALTERNATIVES)


def _extend(target: "array[float]", values: Values) -> None:
    try:
        target.fromlist(values)  # type: ignore[arg-type]
    except TypeError:  # looking for None first would double the cost
        target.fromlist([NO_VALUE if value is None else value for value in values])


def _known(values: "array[float]") -> Floats:
    known = np.array(values, np.float64)
    known[known <= NO_VALUE] = np.nan
    return known
