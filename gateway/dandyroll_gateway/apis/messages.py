"""Anthropic's Messages API. vLLM's own route gives no ids or log-probabilities, so it gets a chat request."""

import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from dandyroll_gateway.apis.chat import ChatRequest
from dandyroll_gateway.apis.choices import ChoicesFilter, ChoicesRequest, Message
from dandyroll_gateway.apis.request import Capture, ModelRequest
from dandyroll_gateway.wire.body import Body, Fields, decode_fields, encode, raw
from dandyroll_gateway.wire.errors import ApiError, backend_error
from dandyroll_gateway.wire.filter import ResponseFilter, leniently
from dandyroll_gateway.wire.sse import END, named_event, payload

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> bytes:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return encode({"type": "error", "error": {"type": kind, "message": str(error)}})


def backend_error_body(status: int, body: bytes) -> bytes:
    return error_body(backend_error(status, body))


Json = dict[str, Any]
Read = TypeVar("Read")

_SAME_IN_CHAT = (
    "model", "max_tokens", "stream", "temperature", "top_p", "top_k",
    "min_tokens", "watermarking", "cache_salt", "vllm_xargs", "chat_template_kwargs",
)  # fmt: skip
_EMPTY, _NULL, _NO_FIELDS = Raw(b'""'), Raw(b"null"), Raw(b"{}")
_BILLING_NOTE = b'"x-anthropic-billing-header'
"""A coding agent's, different in every request. It would defeat the prefix cache."""


class _Source(Struct, gc=False):
    type: str = "base64"
    media_type: str = "image/jpeg"
    data: Raw = _EMPTY
    url: Raw = _EMPTY


class _Tool(Struct, gc=False):
    name: str
    type: Literal["custom"] | None = None
    description: Raw = _NULL
    input_schema: Raw = _NO_FIELDS
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChange(Struct, gc=False):
    name: str = ""
    definition: _Tool | None = None


class _Block(Struct, gc=False):
    type: str
    text: Raw = _EMPTY
    thinking: Raw = _EMPTY
    source: _Source | None = None
    id: str | None = None
    name: str | None = None
    input: Raw = _NO_FIELDS
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: Raw = _EMPTY
    tool: _ToolChange | None = None


class _Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Raw


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=1024)] | None = None


class _Format(Struct):
    schema: Raw = _NULL


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Metadata(Struct):
    user_id: Raw = _NULL


_decode_blocks = msgspec.json.Decoder(list[_Block]).decode


def as_chat(fields: Fields) -> Fields:
    def read(name: str, shape: type[Read]) -> Read | None:
        try:
            return None if fields.get(name, _NULL) == _NULL else msgspec.json.decode(fields[name], type=shape)
        except msgspec.ValidationError as error:
            place = str(error).partition(" - at `$")[2].rstrip("`")  # what comes before it may quote the request
            raise _invalid(f"`{name}{place}` is not as the Messages API defines it.") from None

    for name in ("model", "messages", "max_tokens"):
        if fields.get(name, _NULL) == _NULL:
            raise _invalid(f"`{name}` is required.")
    try:
        messages = read("messages", list[_Message]) or []
        chat: Json = {
            "messages": [*_system(fields.get("system", _NULL)), *(turn for each in messages for turn in _turns(each))],
            "max_completion_tokens": fields["max_tokens"],
            "stop": fields.get("stop_sequences"),
            "user": (read("metadata", _Metadata) or _Metadata()).user_id,
            **_tool_fields(_tools_in_effect(read("tools", list[_Tool]), messages), read("tool_choice", _ToolChoice)),
            **_reasoning_fields(read("output_config", _OutputConfig), read("thinking", _Thinking)),
        }
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise _invalid("A message's content or a tool's schema is not as the Messages API defines it.") from None
    same = {name: fields[name] for name in _SAME_IN_CHAT if name in fields}
    return same | {name: raw(value) for name, value in chat.items() if value not in (None, _NULL)}


def for_a_strict_template(chat: Json) -> Json:
    """Changes for a chat template that wants all system text first, or that cannot turn thinking off."""
    changes: Json = {"reasoning_effort": "low"} if chat.get("reasoning_effort") == Raw(b'"none"') else {}
    turns, system = msgspec.json.decode(chat["messages"], type=list[Fields]), Raw(b'"system"')
    if any(turn["role"] == system for turn in turns[1:]):
        first = {"role": "system", "content": _joined(turn["content"] for turn in turns if turn["role"] == system)}
        changes["messages"] = raw([first, *(turn for turn in turns if turn["role"] != system)])
    return changes


def _blocks(content: Raw) -> list[_Block]:
    if content == _NULL:
        return []
    return [_Block("text", content)] if _is_string(content) else _decode_blocks(content)


def _system(content: Raw) -> Iterator[Json]:
    texts = (block.text for block in _blocks(content) if block.type == "text")
    text = _joined(text for text in texts if memoryview(text)[: len(_BILLING_NOTE)].tobytes() != _BILLING_NOTE)
    if text != _EMPTY:
        yield {"role": "system", "content": text}


def _turns(message: _Message) -> Iterator[Json]:
    """Chat has a turn of its own for each tool's result."""
    if message.role == "system":
        yield from _system(message.content)
        return
    if _is_string(message.content):
        yield {"role": message.role, "content": message.content}
        return
    parts, calls, thoughts = list[Json](), [], []
    for block in _blocks(message.content):
        match block.type:
            case "text" if block.text not in (_EMPTY, _NULL):
                parts.append({"type": "text", "text": block.text})
            case "image" if block.source:
                parts.append(_picture(block.source))
            case "thinking":
                thoughts.append(block.thinking)
            case "tool_use":
                arguments = _NO_FIELDS if block.input == _NULL else block.input
                function = {"name": block.name or "", "arguments": str(arguments, "utf-8")}
                calls.append({"id": block.id or "call", "type": "function", "function": function})
            case "tool_result":
                yield from _tool_result(block)
            case "text" | "image" | "redacted_thinking" | "tool_reference":
                pass
            case _:
                raise _invalid("A content block has a type that vLLM does not take.")
    turn: Json = {"reasoning": _joined(thoughts)} if thoughts else {}
    turn |= {"tool_calls": calls} if calls else {}
    if parts:
        turn["content"] = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
    if parts or message.role != "user":
        yield {"role": message.role} | turn


def _tool_result(result: _Block) -> Iterator[Json]:
    blocks = _blocks(result.content)
    text = _joined((block.text for block in blocks if block.type == "text"), rb"\n")
    parts: list[Json] = [
        {"type": "tool_reference", "name": name}
        for block in blocks
        if block.type == "tool_reference" and (name := block.tool_name or block.name)
    ]
    if parts and text != _EMPTY:
        parts.append({"type": "text", "text": text})
    yield {"role": "tool", "tool_call_id": result.tool_use_id or "", "content": parts or text}
    if pictures := [_picture(block.source) for block in blocks if block.type == "image" and block.source]:
        yield {"role": "user", "content": pictures}


def _picture(source: _Source) -> Json:
    url = source.url if source.type == "url" else _joined((raw(f"data:{source.media_type};base64,"), source.data))
    return {"type": "image_url", "image_url": {"url": url}}


def _tools_in_effect(declared: list[_Tool] | None, messages: list[_Message]) -> list[_Tool]:
    """A system turn may add and remove tools, but a chat template has one list."""
    tools, removed = {tool.name: tool for tool in declared or ()}, set[str]()
    for block in (block for message in messages if message.role == "system" for block in _blocks(message.content)):
        if not block.tool:
            continue
        name = block.tool.definition.name if block.tool.definition else block.tool.name
        if not block.tool.definition and name not in tools:
            raise _invalid("A system turn adds or removes a tool that `tools` does not have.")
        if block.type == "tool_removal":
            removed.add(name)
        else:
            tools[name] = block.tool.definition or msgspec.structs.replace(tools[name], defer_loading=None)
            removed.discard(name)
    return [tool for name, tool in tools.items() if name not in removed]


def _tool_fields(tools: list[_Tool], choice: _ToolChoice | None) -> Json:
    if not tools:
        return {}
    choice = choice or _ToolChoice("auto")
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "tools": [{"type": "function", "function": _function(tool)} for tool in tools],
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _function(tool: _Tool) -> Json:
    schema: Json = decode_fields(tool.input_schema)
    schema.setdefault("type", "object")
    options = {"strict": tool.strict, "defer_loading": tool.defer_loading}
    return {"name": tool.name, "description": tool.description, "parameters": schema} | options


def _reasoning_fields(output: _OutputConfig | None, thinking: _Thinking | None) -> Json:
    fields: Json = {"reasoning_effort": output and output.effort}
    if output and output.format and output.format.schema != _NULL:
        schema = {"name": "json_schema", "schema": output.format.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    if thinking and thinking.type == "enabled":
        fields["thinking_token_budget"] = thinking.budget_tokens
    elif thinking and thinking.type != "adaptive":
        fields["reasoning_effort"] = "none"
    return fields


def _is_string(json: Raw) -> bool:
    return memoryview(json)[0] == ord('"')


def _joined(strings: Iterable[Raw], separator: bytes = b"") -> Raw:
    """JSON strings as one."""
    given = [string for string in strings if string != _NULL]
    if not all(map(_is_string, given)):
        raise _invalid("A content block's text must be a string.")
    if len(given) == 1:
        return given[0]
    insides = [piece for string in given for piece in (memoryview(separator), memoryview(string)[1:-1])]
    return Raw(b"".join((b'"', *insides[1:], b'"')))


def _invalid(message: str) -> ApiError:
    return ApiError(400, "invalid_value", message)


class _Cached(Struct, gc=False):
    cached_tokens: int | None = None
    created_cache_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _ChatChoice(Struct, gc=False):
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class _Error(Struct, gc=False):
    code: Any = None


class _Reply(Struct, gc=False):
    id: str = ""
    model: str = ""
    choices: list[_ChatChoice] = []
    usage: _Usage | None = None
    error: _Error | None = None


_decode = msgspec.json.Decoder(_Reply).decode


class MessagesFilter(ChoicesFilter):
    def __init__(self, request: ChoicesRequest, capture: Capture) -> None:
        super().__init__(request, capture)
        self._begun, self._blocks = False, 0
        self._open: str | int | None = None
        """The block under way: `thinking`, `text`, or a tool call's index."""
        self._held_text = ""
        """What came during a tool call, whose block cannot be interrupted."""
        self._arguments: list[str] | None = None
        """Of the latest tool call."""
        self._last = _ChatChoice()

    def _whole(self, body: bytes) -> bytes:
        self._keep(body := self._without_prompt(body))
        self.settle()
        self.ended, reply = True, leniently(_decode, body)
        choice = reply.choices[0] if reply.choices else _ChatChoice()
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

    def _ending(self, choice: _ChatChoice) -> Json:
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


MAX_VALUES = 250_000
"""Lower than for other APIs, since every block is read."""


class MessagesRequest(ChatRequest):
    api = "messages"
    backend_path = "/v1/chat/completions"
    quick_bytes = 64_000

    @classmethod
    def for_the_backend(cls, body: Body) -> Body:
        if body.shape.values > MAX_VALUES:
            raise ApiError(400, "too_many_values", f"The body holds more than {MAX_VALUES:,} list items and fields.")
        return Body(as_chat(body.fields), msgspec.structs.replace(body.shape, uuids=0))

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return error_body(error)

    @staticmethod
    def backend_error_body(status: int, body: bytes) -> bytes:
        return backend_error_body(status, body)

    @staticmethod
    def error_event(error: ApiError) -> bytes:
        return named_event("error", error_body(error))

    def capture_fields(self, alternatives: int | None) -> dict[str, Any]:
        return super().capture_fields(alternatives) | self._usage_fields

    def side_channel_fields(self, choices: int) -> dict[str, Any] | None:
        return self._usage_fields | {"include_reasoning": True}

    @property
    def _usage_fields(self) -> dict[str, Any]:
        """A message starts with its usage."""
        return {"stream_options": {"include_usage": True, "continuous_usage_stats": True}} if self.stream else {}

    def reworded(self, fields: dict[str, Any]) -> dict[str, Any]:
        return for_a_strict_template(fields)

    def response_filter(self, capture: Capture) -> ResponseFilter:
        return MessagesFilter(self, capture)


class CountTokensRequest(ModelRequest):
    operation = "tokenize"
    prompt_fields = ()  # vLLM reads no `uuid` here, and a tool's input may have one

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return error_body(error)
