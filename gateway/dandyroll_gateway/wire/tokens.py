"""The tokens and text of each choice, as collected from a reply or from the plugin's side channel."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence

import msgspec
import numpy as np

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.carrier import Generation
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.side_channel import COMMENT, Piece
from dandyroll_gateway.wire.sse import END

NO_VALUE = -9999.0
"""vLLM's lowest log-probability, which also stands for a missing one."""
SAMPLE_CHARACTERS = 2000
"""How much of an answer is kept to tell its workload."""

Values = list[float | None]

_PADDING: Values = [None] * ALTERNATIVES
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{"]|\d+\s*,))')
_CODE_LINE = re.compile(r"\s*(def |class |import |from \S+ import |return\b|#include|SELECT |[\w.\[\]]+ [+-]?= )")
_CODE_ENDINGS = (";", "{", "}", "):")
_decode = msgspec.json.Decoder(Piece).decode


class Choice(msgspec.Struct, frozen=True):
    """One finished choice of a reply."""

    tokens: Sequence[int]
    logprobs: Sequence[float]
    """As the backend reported them."""
    alternatives: Sequence[float]
    """ALTERNATIVES for each token, where they were needed."""
    prompt: Sequence[int]
    answer_start: int
    answer_end: int | None
    """None unless a tool was called."""
    closing_tokens: int
    text: str
    """The answer, or its start."""
    all_text: str
    """The reasoning, the answer and the tools' arguments, if the buffer kept them."""
    finish_reason: str | None

    @property
    def workload(self) -> str:
        return observed_workload(self.text[:SAMPLE_CHARACTERS], called_tool=self.answer_end is not None)

    def generation(self) -> Generation:
        tokens, prompt = np.array(self.tokens, np.int64), np.array(self.prompt, np.int64)
        end = len(tokens) if self.answer_end is None else min(self.answer_end, len(tokens))
        text_end = max(len(tokens) - self.closing_tokens, 0)
        return Generation(tokens, _known(self.logprobs), min(self.answer_start, end), end, prompt, text_end)

    def alternatives_by_token(self) -> Floats:
        return _known(self.alternatives).reshape(-1, ALTERNATIVES)


class TokenBuffer:
    """Collects one choice while its reply passes."""

    def __init__(self, keeps_all_text: bool = False) -> None:
        self.keeps_all_text = keeps_all_text
        """If false, only the start of the answer is kept."""
        self.tokens = array("i")
        self.logprobs = array("f")
        self.alternatives = array("f")
        self.prompt: Sequence[int] = ()
        self.answer_start = 0
        self.answer_end: int | None = None
        """Set once a tool call begins."""
        self.visible_end = 0
        """Where the latest text of the answer ended."""
        self.closing_tokens = 0
        """How many of the last tokens are in no text: the end-of-text token, or a stop string."""
        self.finish_reason: str | None = None
        self.reasoning_texts: list[str] = []
        self.tool_texts: list[str] = []
        self._texts: list[str] = []
        self._characters = 0

    def add(self, tokens: list[int], logprobs: Values, alternatives: Values | None) -> None:
        """Append tokens. Log-probabilities that do not pair off with them count as unknown."""
        count = len(tokens)
        self.tokens.fromlist(tokens)
        _extend(self.logprobs, logprobs if len(logprobs) == count else [None] * count)
        if alternatives is not None:
            _extend(self.alternatives, alternatives if len(alternatives) == count * ALTERNATIVES else _PADDING * count)

    def add_text(self, text: str) -> None:
        if self._characters < SAMPLE_CHARACTERS or self.keeps_all_text:
            self._texts.append(text)
            self._characters += len(text)

    def find_parts(self, token_texts: list[str], reasoning: str, answer: str, *, called_tool: bool) -> None:
        """Find where the answer starts and ends among the tokens, by searching for its text in theirs."""
        ends = np.cumsum([len(text) for text in token_texts])
        self._find_parts("".join(token_texts), ends, reasoning, answer, called_tool)

    def _find_parts(self, spelt: str, ends: Ints, reasoning: str, answer: str, called_tool: bool) -> None:
        """`ends` holds the length of the text after each token. No step loops over tokens, as streams wait for this."""
        reasoning, answer = reasoning.strip(), answer.strip()
        start = max(spelt.find(reasoning[:40]), 0) + len(reasoning)
        if answer:
            start = max(spelt.find(answer[:40], start), start)
        if reasoning:
            self.answer_start = bisect_right(ends, start) if answer or called_tool else len(self.tokens)
        if called_tool:
            self.answer_end = bisect_right(ends, start + len(answer)) if answer else self.answer_start

    def take_tokens(self, piece: Piece) -> None:
        """Take all tokens from the side channel. The texts, which tell the parts, have come from the reply."""
        self.tokens, self.logprobs = array("i", piece.tokens), array("f", piece.logprobs)
        self.prompt = array("i", piece.prompt)
        reasoning, called_tool = "".join(self.reasoning_texts), self.answer_end is not None
        self.answer_start, self.closing_tokens = 0, piece.closing_tokens or 0
        if reasoning or called_tool:
            ends = np.minimum(np.frombuffer(piece.ends, np.int32), len(piece.text))  # a stop string cuts the text back
            self._find_parts(piece.text, ends, reasoning, "".join(self._texts), called_tool)

    def choice(self) -> Choice:
        text = all_text = "".join(self._texts)
        if self.keeps_all_text:
            all_text = "\n".join(("".join(self.reasoning_texts), text, "".join(self.tool_texts)))
        bounds = self.answer_start, self.answer_end, self.closing_tokens
        return Choice(
            self.tokens, self.logprobs, self.alternatives, self.prompt, *bounds, text, all_text, self.finish_reason
        )


class SideChannel:
    """Collects the pieces in which the plugin sends tokens beside a reply."""

    def __init__(self) -> None:
        self._pieces: dict[int, list[Piece]] = {}

    def add(self, comment: bytes | memoryview) -> None:
        piece = _decode(comment[len(COMMENT) :])
        self._pieces.setdefault(piece.index, []).append(piece)

    def taken_from(self, body: bytes) -> bytes:
        """Take the pieces from the front of a reply that is not streamed, and return the rest."""
        start = 0
        while body.startswith(COMMENT, start) and (end := body.find(b"\n", start)) > 0:
            self.add(memoryview(body)[start:end])
            start = end + len(END)
        return body[start:]

    def take(self) -> list[Piece]:
        """Return one joined piece for each choice, and forget them."""
        choices, self._pieces = self._pieces.values(), {}
        return [_joined(pieces) if len(pieces) > 1 else pieces[0] for pieces in choices]


def padded(rows: Sequence[Values]) -> Values:
    """ALTERNATIVES values for each row, in one list."""
    return [value for row in rows for value in (row + _PADDING)[:ALTERNATIVES]]


def observed_workload(answer: str, called_tool: bool) -> str:
    """Label the kind of output from the start of the answer."""
    if called_tool:
        return "tool_call"
    if _JSON.match(answer) or answer.startswith("```json", max(answer.find("`"), 0)):
        return "json"
    if "```" in answer:
        return "code"
    lines = [line for line in answer.split("\n") if line.strip()]
    if len(lines) < 2:
        return "prose"
    code = sum(line.rstrip().endswith(_CODE_ENDINGS) or bool(_CODE_LINE.match(line)) for line in lines)
    return "code" if code >= 2 and code >= 0.3 * len(lines) else "prose"


def _extend(target: "array[float]", values: Values) -> None:
    try:
        target.fromlist(values)  # type: ignore[arg-type]
    except TypeError:  # looking for None first would double the cost
        target.fromlist([NO_VALUE if value is None else value for value in values])


def _known(values: Sequence[float]) -> Floats:
    known = np.array(values, np.float64)
    known[known <= NO_VALUE] = np.nan
    return known


def _joined(pieces: list[Piece]) -> Piece:
    return msgspec.structs.replace(
        pieces[0],
        tokens=b"".join([piece.tokens for piece in pieces]),
        logprobs=b"".join([piece.logprobs for piece in pieces]),
        text="".join([piece.text for piece in pieces]),
        ends=b"".join([piece.ends for piece in pieces]),
        closing_tokens=pieces[-1].closing_tokens,
    )
