"""What the record keeps of a reply: its usage, and the tokens, log-probabilities and text of each choice."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import islice

import msgspec
import numpy as np
from msgspec import Raw, Struct, field

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.carrier import Generation
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.side_channel import Piece
from dandyroll_gateway.wire.body import NULL, decode_items, raw

NO_VALUE = -9999.0
"""vLLM's lowest log-probability, which also stands for a missing one."""
SAMPLE_CHARACTERS = 2000
"""How much of an answer is kept to tell its workload."""

Values = list[float | None]

_PADDING: Values = [None] * ALTERNATIVES
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{"]|\d+\s*,))')
_CODE_LINE = re.compile(r"\s*(def |class |import |from \S+ import |return\b|#include|SELECT |[\w.\[\]]+ [+-]?= )")
_CODE_ENDINGS = (";", "{", "}", "):")


class Cached(Struct, frozen=True, gc=False):
    cached_tokens: int | None = None
    created_cache_tokens: int | None = None


class Usage(Struct, frozen=True, gc=False):
    """A reply's token counts, under the names that chat gives them."""

    prompt_tokens: int = -1
    completion_tokens: int | None = None
    prompt_tokens_details: Cached | None = None


class Choice(Struct):
    """One choice of a reply, which a response filter fills in as the reply passes."""

    keeps_all_text: bool = False
    """If false, only the start of the answer is kept."""
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    """As the backend reported them."""
    alternatives: "array[float]" = field(default_factory=lambda: array("f"))
    """ALTERNATIVES for each token, where the record needs them."""
    prompt: Sequence[int] = ()
    answer_start: int = 0
    """The number of tokens of reasoning."""
    answer_end: int | None = None
    """Set once a tool call begins."""
    visible_end: int = 0
    """Where the latest text of the answer ended."""
    closing_tokens: int = 0
    """How many of the last tokens are in no text: the end-of-text token, or a stop string."""
    finish_reason: str | None = None
    reasoning_texts: list[str] = []
    tool_texts: list[str] = []
    _texts: list[str] = []
    _characters: int = 0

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

    def take_tokens(self, piece: Piece) -> None:
        """Take all tokens from the side channel. The texts, which tell the parts, have come from the reply."""
        self.tokens, self.logprobs = array("i", piece.tokens), array("f", piece.logprobs)
        self.prompt = array("i", piece.prompt)
        reasoning, called_tool = "".join(self.reasoning_texts), self.answer_end is not None
        self.answer_start, self.closing_tokens = 0, piece.closing_tokens or 0
        if reasoning or called_tool:
            ends = np.minimum(np.frombuffer(piece.ends, np.int32), len(piece.text))  # a stop string cuts the text back
            self._find_parts(piece.text, ends, reasoning, self.text, called_tool)

    def with_answer_tokens(self, tokens: list[int]) -> "Choice":
        """Return this choice with only the tokens of its answer, whose log-probabilities are unknown."""
        other = Choice(answer_end=self.answer_end and len(tokens), finish_reason=self.finish_reason)
        other.reasoning_texts, other._texts, other.tool_texts = self.reasoning_texts, self._texts, self.tool_texts
        other.add(tokens, [], None)
        return other

    def find_parts(self, token_texts: list[str], reasoning: str, answer: str, *, called_tool: bool) -> None:
        """Find where the answer starts and ends among the tokens, by searching for its text in theirs."""
        ends = np.cumsum([len(text) for text in token_texts])
        self._find_parts("".join(token_texts), ends, reasoning, answer, called_tool)

    def _find_parts(self, spelt: str, ends: Ints, reasoning: str, answer: str, called_tool: bool) -> None:
        """Set `answer_start` and `answer_end`. `spelt` is all the tokens' text, `ends` its length after each."""
        # No step loops over tokens, as streams wait for this.
        reasoning, answer = reasoning.strip(), answer.strip()
        start = max(spelt.find(reasoning[:40]), 0) + len(reasoning)
        if answer:
            start = max(spelt.find(answer[:40], start), start)
        if reasoning:
            self.answer_start = bisect_right(ends, start) if answer or called_tool else len(self.tokens)
        if called_tool:
            self.answer_end = bisect_right(ends, start + len(answer)) if answer else self.answer_start

    @property
    def text(self) -> str:
        """The answer, or its start."""
        return "".join(self._texts)

    @property
    def all_text(self) -> str:
        """The reasoning, the answer and the tools' arguments. It needs `keeps_all_text`."""
        return "\n".join(("".join(self.reasoning_texts), self.text, "".join(self.tool_texts)))

    @property
    def workload(self) -> str:
        return "tool_call" if self.answer_end is not None else observed_workload(self.text[:SAMPLE_CHARACTERS])

    def generation(self) -> Generation:
        tokens, prompt = np.array(self.tokens, np.int64), np.array(self.prompt, np.int64)
        end = len(tokens) if self.answer_end is None else min(self.answer_end, len(tokens))
        text_end = max(len(tokens) - self.closing_tokens, 0)
        return Generation(tokens, _known(self.logprobs), min(self.answer_start, end), end, prompt, text_end)

    def alternatives_by_token(self) -> Floats:
        return _known(self.alternatives).reshape(-1, ALTERNATIVES)


def _extend(target: "array[float]", values: Values) -> None:
    try:
        target.fromlist(values)  # type: ignore[arg-type]
    except TypeError:  # looking for None first would double the cost
        target.fromlist([NO_VALUE if value is None else value for value in values])


def _known(values: Sequence[float]) -> Floats:
    known = np.array(values, np.float64)
    known[known <= NO_VALUE] = np.nan
    return known


def observed_workload(answer: str) -> str:
    """Label the kind of output from the start of the answer."""
    if _JSON.match(answer) or answer.startswith("```json", max(answer.find("`"), 0)):
        return "json"
    if "```" in answer:
        return "code"
    lines = [line for line in answer.split("\n") if line.strip()]
    if len(lines) < 2:
        return "prose"
    code = sum(line.rstrip().endswith(_CODE_ENDINGS) or bool(_CODE_LINE.match(line)) for line in lines)
    return "code" if code >= 2 and code >= 0.3 * len(lines) else "prose"


def joined(pieces: list[Piece]) -> Piece:
    """Join the pieces in which the side channel sent one choice."""
    return msgspec.structs.replace(
        pieces[0],
        tokens=b"".join([piece.tokens for piece in pieces]),
        logprobs=b"".join([piece.logprobs for piece in pieces]),
        text="".join([piece.text for piece in pieces]),
        ends=b"".join([piece.ends for piece in pieces]),
        closing_tokens=pieces[-1].closing_tokens,
    )


# Lists of log-probabilities, as chat and Responses write them. They can be a hundred times the size of the text, so
# an entry is decoded either for its numbers or, more rarely, for its text.


class _Alternative(Struct, gc=False):
    logprob: float | None = None


class Scored(Struct, gc=False):
    logprob: float | None = None
    top_logprobs: tuple[_Alternative, ...] | None = ()


class Spelt(Struct, gc=False):
    token: str = ""
    spelling: Raw = field(default=NULL, name="bytes")

    @property
    def text(self) -> str:
        """The token's text, from its bytes if the client asked for tokens as ids."""
        if self.token.startswith("token_id:") and (spelling := msgspec.json.decode(self.spelling)):
            return bytes(spelling).decode(errors="replace")
        return self.token


def alternatives_of(entries: Sequence[Scored]) -> Values:
    """Return one flat list of the entries' alternative log-probabilities, cut or padded to ALTERNATIVES each."""
    values = [other.logprob for entry in entries for other in entry.top_logprobs or ()]
    if len(values) == len(entries) * ALTERNATIVES:
        return values
    return padded([[other.logprob for other in entry.top_logprobs or ()] for entry in entries])


def padded(rows: Sequence[Values]) -> Values:
    """ALTERNATIVES values for each row, in one list."""
    return [value for row in rows for value in (row + _PADDING)[:ALTERNATIVES]]


def with_alternatives(entries: Raw, count: int, *, by_token: bool = False) -> Raw:
    """Cut each entry of a JSON list to `count` alternatives. In vLLM a shorter list is a prefix of a longer one.

    `by_token` is for the entries of text completions, which map tokens to log-probabilities.
    """
    if not (items := decode_items(entries)):
        return entries
    for index, item in enumerate(items):  # one at a time, since as objects they would take ten times the memory
        if entry := msgspec.json.decode(item):
            cut = _first_ranks(entry, count) if by_token else entry | {"top_logprobs": entry["top_logprobs"][:count]}
            items[index] = raw(cut)
    return raw(items)


def _first_ranks(entry: dict[str, float | None], count: int) -> dict[str, float | None]:
    """Keep the sampled token, which comes first, and the top `count` alternatives, which may include it."""
    values = [NO_VALUE if value is None else value for value in entry.values()]
    among_them = count > 0 and (len(values) <= count or values[0] >= values[count])
    return dict(islice(entry.items(), count if among_them else count + 1))
