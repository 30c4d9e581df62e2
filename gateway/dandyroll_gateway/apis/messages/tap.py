"""A chat reply becomes a message, and its chunks become the events of one."""

import uuid
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from dandyroll_gateway.apis.choices import ChoicesRequest
from dandyroll_gateway.apis.choices_reader import Message
from dandyroll_gateway.apis.choices_tap import ChoicesTap
from dandyroll_gateway.apis.messages.errors import backend_error_body
from dandyroll_gateway.apis.request import Audit
from dandyroll_gateway.wire.body import encode
from dandyroll_gateway.wire.sse import END, named_event, payload
from dandyroll_gateway.wire.tap import leniently

Json = dict[str, Any]


class _Cached(Struct, gc=False):
    cached_tokens: int | None = None
    created_cache_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _Choice(Struct, gc=False):
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class _Error(Struct, gc=False):
    code: Any = None


class _Reply(Struct, gc=False):
    id: str = ""
    model: str = ""
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: _Error | None = None


_decode = msgspec.json.Decoder(_Reply).decode


class MessagesTap(ChoicesTap):
    def __init__(self, request: ChoicesRequest, audit: Audit) -> None:
        super().__init__(request, audit)
        self._begun, self._blocks = False, 0
        self._open: str | int | None = None
        """The block under way: `thinking`, `text`, or a tool call's index."""
        self._held_text = ""
        """What came during a tool call, whose block cannot be interrupted."""
        self._arguments: list[str] | None = None
        """Of the latest tool call."""
        self._last = _Choice()

    def _whole(self, body: bytes) -> bytes:
        self._keep(body := self._without_prompt(body))
        self.settle()
        self.ended, reply = True, leniently(_decode, body)
        choice = reply.choices[0] if reply.choices else _Choice()
        message, content = choice.message or Message(), list[Json]()
        if thinking := message.reasoning or message.reasoning_content:
            content.append({"type": "thinking", "thinking": thinking, "signature": uuid.uuid4().hex})
        if message.content:
            content.append({"type": "text", "text": message.content})
        for call in message.tool_calls or ():
            name, arguments = (call.function.name, call.function.arguments) if call.function else (None, None)
            self._arguments = [arguments or "{}"]
            content.append({"type": "tool_use", "id": call.id, "name": name, "input": self._input() or {}})
        ending = {name: value for name, value in self._ending(choice).items() if value}
        return encode(_message(reply, content or [{"type": "text", "text": ""}]) | ending)

    def _event(self, event: bytes) -> bytes:
        if (data := payload(event)) is None:
            return event + END
        if data == b"[DONE]":
            self.ended = True
            return b"" if self.failed else _framed("message_stop")
        self._keep(data := self._without_prompt(data))
        return b"".join(self._translated(leniently(_decode, data), data))

    def _translated(self, chunk: _Reply, data: bytes) -> Iterator[bytes]:
        if chunk.error:
            self.failed = True
            yield from self._close()
            status = chunk.error.code if isinstance(chunk.error.code, int) else 500
            yield named_event("error", backend_error_body(status, data))
        elif not self._begun:
            self._begun = True
            yield _framed("message_start", message=_message(chunk, []) | {"stop_reason": None, "stop_sequence": None})
        if chunk.choices:
            self._last = chunk.choices[0]
            yield from self._deltas(self._last.delta or Message())
        elif chunk.usage:
            yield from self._close()
            yield _framed("message_delta", delta=self._ending(self._last), usage=_usage(chunk.usage))

    def _deltas(self, delta: Message) -> Iterator[bytes]:
        if thinking := delta.reasoning or delta.reasoning_content:
            yield from self._prose("thinking", thinking)
        if delta.content and isinstance(self._open, int):
            self._held_text += delta.content
        elif delta.content:
            yield from self._prose("text", delta.content)
        for call in delta.tool_calls or ():
            if call.function and call.function.name and call.index != self._open:
                block: Json = {"type": "tool_use", "id": call.id, "name": call.function.name, "input": {}}
                yield from self._begin(call.index, block)
                self._arguments = []
            if call.function and call.function.arguments and call.index == self._open and self._arguments is not None:
                self._arguments.append(call.function.arguments)
                yield self._delta(type="input_json_delta", partial_json=call.function.arguments)

    def _prose(self, kind: str, text: str) -> Iterator[bytes]:
        if self._open != kind:
            yield from self._begin(kind, {"type": kind, kind: ""})
        yield self._delta(type=f"{kind}_delta", **{kind: text})

    def _begin(self, what: str | int, block: Json) -> Iterator[bytes]:
        yield from self._close()
        self._open = what
        yield _framed("content_block_start", index=self._blocks, content_block=block)

    def _delta(self, **delta: str) -> bytes:
        return _framed("content_block_delta", index=self._blocks, delta=delta)

    def _close(self) -> Iterator[bytes]:
        if self._open is None:
            return
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=uuid.uuid4().hex)
        yield _framed("content_block_stop", index=self._blocks)
        self._open, self._blocks, text, self._held_text = None, self._blocks + 1, self._held_text, ""
        if text:
            yield from self._prose("text", text)
            yield from self._close()

    def _input(self) -> Raw | None:
        """The latest tool call's, if it is complete."""
        try:
            return msgspec.json.decode("".join(self._arguments or ()), type=Raw)
        except msgspec.DecodeError:
            return None

    def _ending(self, choice: _Choice) -> Json:
        """A tool call that a stop string cut short must not be run."""
        if choice.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(choice.stop_reason, str) and not self._input():
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        return {"stop_reason": "end_turn" if self._arguments is None else "tool_use", "stop_sequence": None}


def _framed(event: str, /, **fields: Any) -> bytes:
    return named_event(event, encode({"type": event, **fields}))


def _message(reply: _Reply, content: list[Json]) -> Json:
    head = {"id": reply.id, "type": "message", "role": "assistant"}
    return head | {"content": content, "model": reply.model, "usage": _usage(reply.usage or _Usage())}


def _usage(usage: _Usage) -> dict[str, int]:
    """Anthropic counts cached tokens apart from the input."""
    cached = usage.prompt_tokens_details or _Cached()
    counts = {
        "cache_read_input_tokens": cached.cached_tokens,
        "cache_creation_input_tokens": cached.created_cache_tokens,
    }
    known = {name: count for name, count in counts.items() if count is not None}
    uncached = max(0, usage.prompt_tokens - sum(known.values()))
    return {"input_tokens": uncached, "output_tokens": usage.completion_tokens or 0, **known}
