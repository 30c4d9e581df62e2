"""The Responses API.

A stock vLLM sends token ids only with the finished response. Its streams carry log-probabilities for visible text
alone, and a reply with no text has none. A log-probability that cannot be paired with its token counts as unknown.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from pydantic import Field

from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_gateway.apis.logprobs import Scored, Spelt, alternatives_of, decode_entries, first_alternatives
from dandyroll_gateway.apis.request import Capture, GenerationRequest
from dandyroll_gateway.wire.body import decode_fields, encode
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import RecordNeeds, ResponseFilter, Usage, leniently
from dandyroll_gateway.wire.sse import END, named_event, payload
from dandyroll_gateway.wire.tokens import TokenBuffer

Json = dict[str, Any]

_LOGPROBS = "message.output_text.logprobs"
_FINISHED, _FAILED = ("response.completed", "response.incomplete"), ("response.failed", "error")


class ResponsesRequest(GenerationRequest):
    api = "responses"
    operation = "chat"
    prompt_fields = ("input",)

    max_output_tokens: int | None = None
    include: list[str] | None = Field(default=None, fail_fast=True)
    top_logprobs: int | None = Field(default=0, ge=-1)
    enable_response_messages: bool = False
    background: bool | None = None
    previous_response_id: str | None = None

    @classmethod
    def error_event(cls, error: ApiError) -> bytes:
        # Both the API's own error event and the `error` key on which OpenAI's client raises.
        fields = msgspec.json.decode(error.body)
        return named_event("error", encode(fields["error"] | fields | {"type": "error", "sequence_number": 0}))

    @property
    def own_alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if _LOGPROBS in (self.include or ()) else None

    @property
    def longest_reply(self) -> int | None:
        return self.max_output_tokens

    @property
    def previous_backend_tag(self) -> str | None:
        return None if self.previous_response_id is None else self.previous_response_id.rpartition("_")[2]

    def naming_fields(self, request_id: str, tag: str) -> dict[str, Any]:
        return {"request_id": f"{self.request_id or f'resp_{request_id}'}_{tag}"}

    def capture_fields(self, alternatives: int | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"enable_response_messages": True, "include_reasoning": True}
        if alternatives is not None:
            fields |= {"include": sorted({*(self.include or ()), _LOGPROBS}), "top_logprobs": alternatives}
        return fields

    def side_channel_fields(self, choices: int) -> dict[str, Any] | None:
        return {"include_reasoning": True}

    def check(self) -> None:
        if self.background:
            message = "Background responses are not served: their output could not be audited."
            raise ApiError(400, "unsupported_parameter", message, param="background")

    def response_filter(self, capture: Capture) -> ResponseFilter:
        wanted = Wanted(bool(self.stream), self.include_reasoning, self.enable_response_messages, self.own_alternatives)
        return ResponsesFilter(wanted, capture.needs)


class Wanted(NamedTuple):
    """What the client itself asked to see."""

    stream: bool
    reasoning: bool = True
    messages: bool = False
    alternatives: int | None = None


class ResponsesFilter(ResponseFilter):
    """Removes what the client did not ask for, and numbers the remaining events again."""

    def __init__(self, wanted: Wanted, needs: RecordNeeds) -> None:
        super().__init__(needs)
        self._wanted, self._reader = wanted, _TokenReader(needs, streamed=wanted.stream)
        self._own_alternatives = wanted.alternatives if wanted.reasoning else None
        self._sent = 0
        self._hidden_items: set[int] = set()

    def _whole(self, body: bytes) -> bytes:
        self._read(response := leniently(opened, body))
        self._restore_response(response)
        return encode(response)

    def settle(self) -> None:
        if not self.buffers and self._reader.seen.tokens:
            self.buffers[0], self.has_ids = self._reader.seen, False

    def error_event(self, event: bytes) -> bytes:
        return self._event(event.removesuffix(END))  # for its place in the sequence

    def _event(self, event: bytes) -> bytes:
        if (data := payload(event)) is None or data == b"[DONE]":
            return event + END
        fields = leniently(opened, data)
        kind = fields.get("type", "error")
        if kind == "response.output_text.delta":
            self._reader.read_delta(fields)
        elif kind in _FINISHED:
            self._read(fields.get("response") or {})
        elif kind in _FAILED:
            self.ended = self.failed = True
        return self._framed(fields) if self._restore_event(fields) else b""

    def _read(self, response: Json) -> None:
        usage = response.get("usage") or {}
        self.usage, self.ended = Usage(usage.get("input_tokens", -1), usage.get("output_tokens")), True
        self.has_ids = self._reader.read_response(response, self.buffers[0])

    def _framed(self, fields: Json) -> bytes:
        fields["sequence_number"], self._sent = self._sent, self._sent + 1
        return named_event(fields.get("type", "error"), encode(fields))

    def _restore_event(self, fields: Json) -> bool:
        """Restore an event in place. Returns False if the client is not to see it."""
        if not self._wanted.reasoning and "output_index" in fields:
            index = fields["output_index"]
            if fields.get("item", {}).get("type") == "reasoning":
                self._hidden_items.add(index)
            if index in self._hidden_items:
                return False
            fields["output_index"] -= sum(hidden < index for hidden in self._hidden_items)
        if "response" in fields:
            self._restore_response(fields["response"])
        for holder in (fields, fields.get("part", {}), *text_parts([fields.get("item", {})])):
            self._restore_logprobs(holder)
        return True

    def _restore_response(self, response: Json) -> None:
        if not self._wanted.messages:
            response |= dict.fromkeys(response.keys() & {"input_messages", "output_messages"})
        if "top_logprobs" in response:
            response["top_logprobs"] = self._wanted.alternatives
        if not self._wanted.reasoning:
            response["output"] = [item for item in listed(response, "output") if item["type"] != "reasoning"]
        for part in text_parts(listed(response, "output")):
            self._restore_logprobs(part)

    def _restore_logprobs(self, holder: Json) -> None:
        if len(holder.get("logprobs", b"")) <= len(b"null"):
            return
        if self._own_alternatives is None:
            holder["logprobs"] = [] if "delta" in holder else None
        elif self._own_alternatives >= 0:
            holder["logprobs"] = first_alternatives(holder["logprobs"], self._own_alternatives)


class _RawMessage(msgspec.Struct):
    """gpt-oss sends messages of another kind, without tokens."""

    message: str = ""
    tokens: list[int] | None = None


class _TokenReader:
    """Collects a response's log-probabilities, and pairs them with the ids that come at its end."""

    def __init__(self, needs: RecordNeeds, *, streamed: bool) -> None:
        self.seen = TokenBuffer(needs.text)
        """The log-probabilities so far, under stand-in ids."""
        self._needs, self._streamed = needs, streamed
        self._first_gap: int | None = None
        """Where pairing becomes unsafe: a character of several tokens has only its last token's log-probability."""

    def read_delta(self, event: Json) -> None:
        if self._first_gap is None and not event.get("delta", "").isascii():
            self._first_gap = len(self.seen.tokens)
        self._note(event)
        self.seen.add_text(event.get("delta", ""))

    def _note(self, holder: Json) -> None:
        entries, count = _decode_scored(holder.get("logprobs", b"null")) or [], len(self.seen.tokens)
        stand_ins, sampled = list(range(count, count + len(entries))), [entry.logprob for entry in entries]
        self.seen.add(stand_ins, sampled, alternatives_of(entries) if self._needs.alternatives else None)

    def read_response(self, response: Json, buffer: TokenBuffer) -> bool:
        """Fill the buffer from the finished response. Returns whether it had ids; if not, the buffer has stand-ins."""
        output, usage = listed(response, "output"), response.get("usage") or {}
        parts, kinds = text_parts(output), {item.get("type") for item in output}
        for part in () if self._streamed else parts:
            self._note(part)
        messages = _decode_messages(response.get("output_messages", b"null")) or []
        ids = [token for message in messages for token in message.tokens or ()]
        tokens = ids or list(range(usage.get("output_tokens") or len(self.seen.tokens)))
        stopped = response.get("status") == "completed"

        paired = self._paired(len(tokens), only_text=kinds == {"message"}, stopped=stopped)
        buffer.tokens.fromlist(tokens[:paired])
        buffer.logprobs = self.seen.logprobs[:paired]
        buffer.alternatives = self.seen.alternatives[: paired * ALTERNATIVES]
        buffer.add(tokens[paired:], [], [] if self._needs.alternatives else None)
        buffer.add_text(answer := "".join(part.get("text", "") for part in parts))
        for item in output if self._needs.text else ():
            if item.get("type") == "reasoning":
                buffer.reasoning_texts += (part.get("text", "") for part in listed(item, "content"))
            buffer.tool_texts += (str(msgspec.json.decode(item[name])) for name in item.keys() & {"arguments", "input"})
        if self._needs.prompt:
            prompts = _decode_messages(response.get("input_messages", b"null")) or ()
            buffer.prompt = [token for message in prompts for token in message.tokens or ()][-2 * MAX_HISTORY :]

        buffer.answer_start = (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0
        if called_tool := bool(kinds - {"message", "reasoning"}):
            buffer.answer_end = buffer.answer_start + self._answer_tokens(buffer, parts, answer, messages)
        buffer.finish_reason = "length" if not stopped else "tool_calls" if called_tool else "stop"
        buffer.closing_tokens = int(stopped)
        return bool(ids)

    def _paired(self, count: int, *, only_text: bool, stopped: bool) -> int:
        """How many of the first log-probabilities surely belong to the first tokens."""
        seen = len(self.seen.tokens)
        if count == seen:
            return seen
        if count < seen or not only_text:
            return 0
        if self._first_gap is not None:
            return self._first_gap
        return seen if stopped and count == seen + 1 else 0  # a stream says nothing of the end-of-text token

    def _answer_tokens(self, buffer: TokenBuffer, parts: list[Json], answer: str, messages: list[_RawMessage]) -> int:
        """Count the tokens of the text before a tool call. Without log-probabilities, estimate from its length."""
        if not answer:
            return 0
        if self._streamed and self.seen.tokens:
            return len(self.seen.tokens)
        texts = [entry.text for part in parts for entry in _decode_spelt(part.get("logprobs", b"null")) or ()]
        if len(texts) == len(buffer.tokens):
            located = TokenBuffer()
            located.find_parts(texts[buffer.answer_start :], "", answer, called_tool=True)
            return located.answer_end or 0
        characters = sum(len(message.message) for message in messages)
        return len(buffer.tokens) * len(answer) // characters if characters else len(texts)


_decode_scored = msgspec.json.Decoder(list[Scored] | None).decode
_decode_spelt = msgspec.json.Decoder(list[Spelt] | None).decode
_decode_messages = msgspec.json.Decoder(list[_RawMessage] | None).decode


def opened(data: bytes | Raw) -> Json:
    """Decode the fields of a response or event that are read. The others, log-probabilities among them, stay bytes."""
    fields: Json = decode_fields(data)
    for name in fields.keys() & _OPENERS.keys():
        fields[name] = _OPENERS[name](fields[name])
    return fields


def _opened_items(data: Raw) -> list[Json] | Raw:
    """A tool's `output` can also be a text, or null."""
    return [opened(item) for item in decode_entries(data) or ()] if memoryview(data)[0] == ord("[") else data


_OPENERS: dict[str, Callable[[Raw], Any]] = {
    **dict.fromkeys(("response", "item", "part"), opened),
    **dict.fromkeys(("output", "content"), _opened_items),
    **dict.fromkeys(("type", "status", "delta", "text", "usage", "output_index"), msgspec.json.decode),
}


def listed(holder: Json, name: str) -> list[Json]:
    items = holder.get(name)
    return items if isinstance(items, list) else []


def text_parts(items: Iterable[Json]) -> list[Json]:
    return [part for item in items if item.get("type") == "message" for part in listed(item, "content")]
