"""The Responses API.

A stock vLLM sends token ids only with the finished response. Its streams carry log-probabilities for visible text
alone, and a reply with no text has none. A log-probability that cannot be paired with its token counts as unknown.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw
from pydantic import Field

from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_gateway.apis.request import GenerationRequest
from dandyroll_gateway.wire.body import NULL, Json, decode_fields, decode_items, encode
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import DONE, END, Capture, ResponseFilter, leniently, named_event
from dandyroll_gateway.wire.tokens import Choice, Scored, Spelt, Usage, alternatives_of, with_alternatives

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

    def naming_fields(self, request_id: str, tag: str) -> Json:
        return {"request_id": f"{self.request_id or f'resp_{request_id}'}_{tag}"}

    def capture_fields(self, alternatives: int | None) -> Json:
        fields: Json = {"enable_response_messages": True, "include_reasoning": True}
        if alternatives is not None:
            fields |= {"include": sorted({*(self.include or ()), _LOGPROBS}), "top_logprobs": alternatives}
        return fields

    def side_channel_fields(self, choices: int) -> Json | None:
        return {"include_reasoning": True}

    def check(self) -> None:
        if self.background:
            message = "Background responses are not served: their output could not be audited."
            raise ApiError(400, "unsupported_parameter", message, param="background")

    def response_filter(self, capture: Capture) -> ResponseFilter:
        return _ResponsesFilter(self, capture)


class _RawMessage(msgspec.Struct):
    """gpt-oss sends messages of another kind, without tokens."""

    message: str = ""
    tokens: list[int] | None = None


_decode_scored = msgspec.json.Decoder(list[Scored] | None).decode
_decode_spelt = msgspec.json.Decoder(list[Spelt] | None).decode
_decode_messages = msgspec.json.Decoder(list[_RawMessage] | None).decode


class _ResponsesFilter(ResponseFilter):
    """Pairs log-probabilities with ids, removes what the client did not ask for, and numbers the events again."""

    def __init__(self, request: ResponsesRequest, capture: Capture) -> None:
        super().__init__(capture)
        self._request = request
        self._own_alternatives = request.own_alternatives if request.include_reasoning else None
        self._first_gap: int | None = None
        """Where pairing becomes unsafe: a character of several tokens has only its last token's log-probability."""
        self._hidden_items: set[int] = set()
        self._sent = 0

    def _whole(self, body: bytes) -> bytes:
        self._read_response(response := leniently(_opened, body))
        self._restore_response(response)
        return encode(response)

    def _event(self, event: bytes, data: bytes) -> bytes:
        if data == DONE:
            return event + END
        fields = leniently(_opened, data)
        kind = fields.get("type", "error")
        if kind == "response.output_text.delta":
            self._read_delta(fields)
        elif "delta" in fields:  # reasoning or a tool call, which needs a record even if the stream is cut here
            self._read_logprobs({})
        elif kind in _FINISHED:
            self._read_response(fields.get("response") or {})
        elif kind in _FAILED:
            self.ended = self.failed = True
        if not self._restore_event(fields):
            return b""
        fields["sequence_number"], self._sent = self._sent, self._sent + 1
        return named_event(kind, encode(fields))

    def error_event(self, event: bytes) -> bytes:
        return self._filtered(event.removesuffix(END))  # for its place in the sequence

    def _read_delta(self, event: Json) -> None:
        choice, text = self.choices[0], event.get("delta", "")
        if self._first_gap is None and not text.isascii():
            self._first_gap = len(choice.tokens)
        self._read_logprobs(event)
        choice.add_text(text)

    def _read_logprobs(self, holder: Json) -> None:
        """Keep log-probabilities under stand-in ids, since the real ones come only with the finished response."""
        choice, self.has_ids = self.choices[0], False
        entries, count = _decode_scored(holder.get("logprobs", NULL)) or [], len(choice.tokens)
        stand_ins, sampled = list(range(count, count + len(entries))), [entry.logprob for entry in entries]
        choice.add(stand_ins, sampled, alternatives_of(entries) if self.capture.keeps_alternatives else None)

    def _read_response(self, response: Json) -> None:
        """Make the one choice anew from the finished response. If that has no ids, the choice gets stand-ins."""
        capture, output, usage = self.capture, _listed(response, "output"), response.get("usage") or {}
        self.usage, self.ended = Usage(usage.get("input_tokens", -1), usage.get("output_tokens")), True
        parts, kinds = _text_parts(output), {item.get("type") for item in output}
        for part in () if self._request.stream else parts:
            self._read_logprobs(part)
        seen, choice = self.choices[0], Choice(capture.keeps_text)
        messages = _decode_messages(response.get("output_messages", NULL)) or []
        ids = [token for message in messages for token in message.tokens or ()]
        tokens = ids or list(range(usage.get("output_tokens") or len(seen.tokens)))
        stopped = response.get("status") == "completed"

        paired = self._paired(len(seen.tokens), len(tokens), only_text=kinds == {"message"}, stopped=stopped)
        choice.tokens.fromlist(tokens[:paired])
        choice.logprobs, choice.alternatives = seen.logprobs[:paired], seen.alternatives[: paired * ALTERNATIVES]
        choice.add(tokens[paired:], [], [] if capture.keeps_alternatives else None)
        choice.add_text("".join(part.get("text", "") for part in parts))
        for item in output if capture.keeps_text else ():
            if item.get("type") == "reasoning":
                choice.reasoning_texts += (part.get("text", "") for part in _listed(item, "content"))
            choice.tool_texts += (str(msgspec.json.decode(item[name])) for name in item.keys() & {"arguments", "input"})
        if capture.keeps_prompt:
            prompts = _decode_messages(response.get("input_messages", NULL)) or ()
            choice.prompt = [token for message in prompts for token in message.tokens or ()][-2 * MAX_HISTORY :]

        choice.answer_start = (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0
        choice.finish_reason, choice.closing_tokens = "stop" if stopped else "length", int(stopped)
        if kinds - {"message", "reasoning"}:
            streamed = len(seen.tokens) if self._request.stream else 0
            choice.answer_end = choice.answer_start + _answer_tokens(choice, streamed, parts, messages)
            choice.finish_reason = "tool_calls" if stopped else "length"
        self.choices[0], self.has_ids = choice, bool(ids)

    def _paired(self, seen: int, count: int, *, only_text: bool, stopped: bool) -> int:
        """Return how many of the first of `seen` log-probabilities surely belong to the first of `count` tokens."""
        if count == seen:
            return seen
        if count < seen or not only_text:
            return 0
        if self._first_gap is not None:
            return self._first_gap
        return seen if stopped and count == seen + 1 else 0  # a stream says nothing of the end-of-text token

    def _restore_event(self, fields: Json) -> bool:
        """Restore an event in place. Returns False if the client is not to see it."""
        if not self._request.include_reasoning and "output_index" in fields:
            index = fields["output_index"]
            if fields.get("item", {}).get("type") == "reasoning":
                self._hidden_items.add(index)
            if index in self._hidden_items:
                return False
            fields["output_index"] -= sum(hidden < index for hidden in self._hidden_items)
        if "response" in fields:
            self._restore_response(fields["response"])
        for holder in (fields, fields.get("part", {}), *_text_parts([fields.get("item", {})])):
            self._restore_logprobs(holder)
        return True

    def _restore_response(self, response: Json) -> None:
        if not self._request.enable_response_messages:
            response |= dict.fromkeys(response.keys() & {"input_messages", "output_messages"})
        if "top_logprobs" in response:
            response["top_logprobs"] = self._request.own_alternatives
        if not self._request.include_reasoning:
            response["output"] = [item for item in _listed(response, "output") if item["type"] != "reasoning"]
        for part in _text_parts(_listed(response, "output")):
            self._restore_logprobs(part)

    def _restore_logprobs(self, holder: Json) -> None:
        if len(holder.get("logprobs", NULL)) <= len(NULL):
            return
        if self._own_alternatives is None:
            holder["logprobs"] = [] if "delta" in holder else None
        elif self._own_alternatives >= 0:
            holder["logprobs"] = with_alternatives(holder["logprobs"], self._own_alternatives)


def _answer_tokens(choice: Choice, streamed: int, parts: list[Json], messages: list[_RawMessage]) -> int:
    """Count the tokens of the text before a tool call. Without log-probabilities, estimate from its length."""
    if not choice.text:
        return 0
    if streamed:
        return streamed
    texts = [entry.text for part in parts for entry in _decode_spelt(part.get("logprobs", NULL)) or ()]
    if len(texts) == len(choice.tokens):
        located = Choice()
        located.find_parts(texts[choice.answer_start :], "", choice.text, called_tool=True)
        return located.answer_end or 0
    characters = sum(len(message.message) for message in messages)
    return len(choice.tokens) * len(choice.text) // characters if characters else len(texts)


def _opened(data: bytes | Raw) -> Json:
    """Decode the fields of a response or event that are read. The others, log-probabilities among them, stay bytes."""
    fields: Json = decode_fields(data)
    for name in fields.keys() & _OPENERS.keys():
        fields[name] = _OPENERS[name](fields[name])
    return fields


def _opened_items(data: Raw) -> list[Json] | Raw:
    """Decode a list of items. A tool's `output` can also be a text or null, which stays as it is."""
    return [_opened(item) for item in decode_items(data) or ()] if memoryview(data)[0] == ord("[") else data


_OPENERS: dict[str, Callable[[Raw], Any]] = {
    **dict.fromkeys(("response", "item", "part"), _opened),
    **dict.fromkeys(("output", "content"), _opened_items),
    **dict.fromkeys(("type", "status", "delta", "text", "usage", "output_index"), msgspec.json.decode),
}


def _listed(holder: Json, name: str) -> list[Json]:
    items = holder.get(name)
    return items if isinstance(items, list) else []


def _text_parts(items: list[Json]) -> list[Json]:
    return [part for item in items if item.get("type") == "message" for part in _listed(item, "content")]
