"""In vLLM's API server: collect each request's tokens for the side channel, where the engine's outputs arrive.

The engine is told to compute log-probabilities, and the rest of the API server is not, so it decodes and renders none.
"""

import copy
import dataclasses
import math
from array import array
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import OutputProcessor

from dandyroll_engine.side_channel import FIRST_PIECE_TOKENS, PIECE_TOKENS, Piece

_PROMPT_TAIL = 8192 + 16  # as far back as dedup looks, and the widest context


class Collector:
    """Gathers the side channel of one HTTP request. `due` holds the choices that have a piece to send."""

    def __init__(self, *, with_prompt: bool) -> None:
        self.with_prompt = with_prompt
        self.choices: list[_ChoiceTokens] = []
        self.due: dict[_ChoiceTokens, None] = {}

    def take(self, *, everything: bool = False) -> bytes:
        choices, self.due = self.choices if everything else self.due, {}
        return b"".join(piece.as_comment() for choice in choices if (piece := choice.next_piece()))


current: ContextVar[Collector | None] = ContextVar("dandyroll_collector", default=None)


class _ChoiceTokens:
    """Buffers one choice's tokens, and cuts them into pieces."""

    def __init__(self, collector: Collector, state: Any) -> None:
        self._collector, self._index, self._detokenizer = collector, state.request_index, state.detokenizer
        self._tokens, self._logprobs = array("i"), array("f")
        self._ends = array("i", [0])
        """Where the text ended before the first token, and after each."""
        self._sent, self._due_at = 0, FIRST_PIECE_TOKENS
        self._extras: dict[str, Any] = {"prompt_tokens": state.prompt_len}
        if collector.with_prompt:
            self._extras["prompt"] = array("i", (state.prompt_token_ids or [])[-_PROMPT_TAIL:]).tobytes()

    def add(self, tokens: list[int], rows: Any, first_row: int) -> None:
        end = len(getattr(self._detokenizer, "output_text", ""))
        if rows is not None and first_row + len(tokens) > len(rows):
            rows = None  # an exception here would stop the engine
        for row, token in enumerate(tokens, first_row):
            self._tokens.append(token)
            self._logprobs.append(math.nan if rows is None else rows.item(row, 0))
            self._ends.append(end)
        if len(tokens) > 1:
            self._spread(len(tokens))
        if len(self._tokens) >= self._due_at:
            self._collector.due[self] = None

    def _spread(self, count: int) -> None:
        """Share a step's text evenly among its tokens, where it had several, as with accepted drafts."""
        start, end = self._ends[-count - 1], self._ends[-1]
        self._ends[-count:] = array("i", (start + (end - start) * number // count for number in range(1, count + 1)))

    def finish(self) -> None:
        length, ends = self._ends[-1], self._ends
        shown = next(number for number, end in enumerate(ends) if end >= length)  # a stop string cuts the text back
        self._extras["closing_tokens"] = len(self._tokens) - shown + (ends[shown] > length)
        self._collector.due[self] = None

    def next_piece(self) -> Piece | None:
        start, extras = self._sent, self._extras
        if start == len(self._tokens) and not (start and "closing_tokens" in extras):
            return None
        self._sent, self._due_at, self._extras = len(self._tokens), len(self._tokens) + PIECE_TOKENS, {}
        tokens, logprobs, ends = self._tokens[start:], self._logprobs[start:], self._ends[start + 1 :]
        text = getattr(self._detokenizer, "output_text", "")[self._ends[start] : self._ends[-1]]
        return Piece(self._index, tokens.tobytes(), logprobs.tobytes(), text, ends.tobytes(), **extras)


class _CollectingProcessor(LogprobsProcessor):  # type: ignore[misc]
    __slots__ = ("choice",)

    def update_from_output(self, output: Any, *packed: Any) -> None:
        # 0.36 passes the whole step's log-probabilities and this output's number. Earlier versions pass neither.
        if packed:
            lists = packed[0]
            first_row = lists.cu_num_generated_tokens[packed[1]] if lists else 0
        else:
            lists, first_row = output.new_logprobs, 0
            if self.num_logprobs is None:
                output.new_logprobs = None
        self.choice.add(output.new_token_ids, lists.logprobs if lists else None, first_row)
        LogprobsProcessor.update_from_output(self, output, *packed)


@cache
def install() -> None:
    """Hook vLLM's output processor, once, so that each request feeds the `current` collector."""
    add_request, finish_request = OutputProcessor.add_request, OutputProcessor._finish_request

    @wraps(add_request)
    def add_and_collect(processor: Any, request: Any, *rest: Any, **options: Any) -> None:
        add_request(processor, request, *rest, **options)
        if (collector := current.get()) is None or request.sampling_params is None:
            return
        state = processor.request_states[request.request_id]
        stock = state.logprobs_processor
        ours = _CollectingProcessor(**{field.name: getattr(stock, field.name) for field in dataclasses.fields(stock)})
        ours.choice, state.logprobs_processor = _ChoiceTokens(collector, state), ours
        collector.choices.append(ours.choice)
        if stock.num_logprobs is None:
            request.sampling_params = copy.copy(request.sampling_params)  # the choices of a request share theirs
            request.sampling_params.logprobs = 0

    @wraps(finish_request)
    def finish_collecting(processor: Any, state: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(state.logprobs_processor, _CollectingProcessor):
            state.logprobs_processor.choice.finish()
        return finish_request(processor, state, *rest, **options)

    OutputProcessor.add_request, OutputProcessor._finish_request = add_and_collect, finish_collecting
