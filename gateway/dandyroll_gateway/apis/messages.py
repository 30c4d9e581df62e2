"""Anthropic's Messages API.

vLLM's own route returns no token ids or log-probabilities. So the request becomes the chat request that gives the same
prompt, and the reply is translated back. Texts and pictures stay JSON bytes throughout.
"""

import re
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from dandyroll_gateway.apis.completions import ChatRequest, ChoicesFilter, Message, Reply, ReplyChoice, decode_reply
from dandyroll_gateway.apis.request import ChatTemplate, ModelRequest
from dandyroll_gateway.wire.body import NULL, Body, Fields, Json, decode_fields, encode, raw, split_body
from dandyroll_gateway.wire.errors import ERROR_TYPES, ApiError, backend_error
from dandyroll_gateway.wire.filter import DONE, Capture, ResponseFilter, leniently, named_event
from dandyroll_gateway.wire.tokens import Cached, Usage

Read = TypeVar("Read")

MAX_VALUES = 250_000
"""The most list items and fields in a body. Lower than for other APIs, since every block is read."""

_SAME_IN_CHAT = (
    "model", "max_tokens", "stream", "temperature", "top_p", "top_k",
    "min_tokens", "watermarking", "cache_salt", "vllm_xargs", "chat_template_kwargs",
)  # fmt: skip
_KNOWN = frozenset((
    *_SAME_IN_CHAT, "messages", "system", "stop_sequences", "metadata", "tools", "tool_choice", "output_config",
    "thinking", "cache_control",
))  # fmt: skip
_REFUSED = ("mcp_servers", "container", "thread", "resumption", "output_format")
"""Fields without which the reply would answer another question. Other unknown ones are only reported."""

_ERROR_TYPES = ERROR_TYPES | {413: "request_too_large", 503: "overloaded_error"}
_FINISHED = ("stop", "tool_calls", "length")
"""With any other finish reason, such as `abort` when vLLM shuts down, the reply is only part of an answer."""

_EMPTY, _NO_FIELDS, _SYSTEM = Raw(b'""'), Raw(b"{}"), Raw(b'"system"')
_BILLING_NOTE = b'"x-anthropic-billing-header'
"""Starts a system text that coding agents vary in every request. vLLM drops it, as it defeats the prefix cache."""


class _AnthropicRoute(ModelRequest):
    id_headers = ("x-request-id", "request-id")

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return encode({"type": "error", "error": {"type": kind, "message": str(error)}})

    @classmethod
    def error_event(cls, error: ApiError) -> bytes:
        return named_event("error", cls.error_body(error))


class CountTokensRequest(_AnthropicRoute):
    operation = "tokenize"
    prompt_fields = ()  # vLLM reads no `uuid` here, and a tool's input may have one


class MessagesRequest(_AnthropicRoute, ChatRequest):
    api = "messages"
    backend_path = "/v1/chat/completions"
    quick_bytes = 64_000

    @classmethod
    def backend_body(cls, data: bytes) -> Body:
        body = split_body(data, MAX_VALUES)
        ignored = body.fields.keys() - _KNOWN
        chat = _as_chat(body.fields, ignored)
        return Body(chat, msgspec.structs.replace(body.shape, uuids=0), tuple(sorted(ignored)))

    def capture_fields(self, alternatives: int | None) -> Json:
        return super().capture_fields(alternatives) | self.side_channel_fields(1)

    def side_channel_fields(self, choices: int) -> Json:
        # A streamed message has its usage in the first event as well as the last.
        usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}} if self.stream else {}
        return {"include_reasoning": True, **usage}

    def template_fields(self, fields: Json, template: ChatTemplate) -> Json:
        changes: Json = {}
        if fields.get("reasoning_effort") == Raw(b'"none"'):
            changes["reasoning_effort"] = template.disabled_thinking_effort
        turns = msgspec.json.decode(fields["messages"], type=list[Fields]) if template.system_first else []
        if any(turn["role"] == _SYSTEM for turn in turns[1:]):
            system = {"role": _SYSTEM, "content": _joined(turn["content"] for turn in turns if turn["role"] == _SYSTEM)}
            changes["messages"] = raw([system, *(turn for turn in turns if turn["role"] != _SYSTEM)])
        return changes

    def response_filter(self, capture: Capture) -> ResponseFilter:
        return _MessagesFilter(capture)


# The request, as far as it is read.


class _Source(Struct, gc=False):
    type: str = "base64"
    media_type: str = "image/jpeg"
    data: Raw = _EMPTY
    url: Raw = _EMPTY
    content: Raw = _EMPTY


class _Tool(Struct, gc=False):
    name: str = ""
    type: str | None = None
    description: Raw = NULL
    input_schema: Raw = _NO_FIELDS
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: Raw = NULL


class _ToolChange(Struct, gc=False):
    name: str = ""
    definition: _Tool | None = None


class _Block(Struct, gc=False):
    type: str
    text: Raw = _EMPTY
    thinking: Raw = _EMPTY
    source: _Source | str | None = None
    title: Raw = NULL
    context: Raw = NULL
    citations: Raw = NULL
    id: str | None = None
    name: str | None = None
    input: Raw = _NO_FIELDS
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: Raw = _EMPTY
    is_error: bool | None = None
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


class _OutputConfig(Struct):
    effort: str | None = None
    format: Fields | None = None


_decode_blocks = msgspec.json.Decoder(list[_Block]).decode


def _as_chat(fields: Fields, ignored: set[str]) -> Fields:
    """Translate a request. What has no place in a chat prompt is refused, or else named in `ignored`."""

    def read(name: str, shape: type[Read]) -> Read | None:
        try:
            return None if fields.get(name, NULL) == NULL else msgspec.json.decode(fields[name], type=shape)
        except msgspec.ValidationError as error:
            place = str(error).partition(" - at `$")[2].rstrip("`")  # what comes before it may quote the request
            raise _invalid(f"`{name}{place}` is not as the Messages API defines it.") from None

    for name in ("model", "messages", "max_tokens"):
        if fields.get(name, NULL) == NULL:
            raise _invalid(f"`{name}` is required.")
    try:
        for name in _REFUSED:
            if name in fields and msgspec.json.decode(fields[name]):
                raise _unsupported("The field", name)
        messages, system = read("messages", list[_Message]) or [], fields.get("system", NULL)
        turns = _system_turns(system if _is_string(system) else _system_text(system))
        turns += (turn for message in messages for turn in _turns(message, ignored))
        tools = _tools_in_effect(read("tools", list[_Tool]), messages)
        chat: Json = {
            "messages": turns,
            "max_completion_tokens": fields["max_tokens"],
            "stop": fields.get("stop_sequences"),
            "user": (read("metadata", Fields) or {}).get("user_id"),
            **_prefill_fields(turns[-1] if turns else {}),
            **_tool_fields(tools, read("tool_choice", _ToolChoice), ignored),
            **_reasoning_fields(read("output_config", _OutputConfig), read("thinking", _Thinking)),
        }
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise _invalid("A message's content or a tool's schema is not as the Messages API defines it.") from None
    same = {name: fields[name] for name in _SAME_IN_CHAT if name in fields}
    return same | {name: raw(value) for name, value in chat.items() if value not in (None, NULL)}


def _blocks(content: Raw) -> list[_Block]:
    if content == NULL:
        return []
    return [_Block("text", content)] if _is_string(content) else _decode_blocks(content)


def _system_text(content: Raw, also: tuple[str, ...] = ()) -> Raw:
    """Join a system prompt's text. It may hold other blocks only of the types in `also`."""
    texts = []
    for block in _blocks(content):
        if block.type != "text" and block.type not in also:
            raise _unsupported("In a system prompt, a block of type", block.type)
        if memoryview(block.text)[: len(_BILLING_NOTE)].tobytes() != _BILLING_NOTE:
            texts.append(block.text)
    return _joined(texts)


def _system_turns(text: Raw) -> list[Json]:
    return [] if text == _EMPTY else [{"role": "system", "content": text}]


def _turns(message: _Message, ignored: set[str]) -> Iterator[Json]:
    """Yield the chat turns for one message. Each tool result is a turn of its own."""
    if message.role == "system":
        yield from _system_turns(_system_text(message.content, also=("tool_addition", "tool_removal")))
        return
    if _is_string(message.content):
        yield {"role": message.role, "content": message.content}
        return
    parts, calls, thoughts = list[Json](), [], []
    for block in _blocks(message.content):
        match message.role, block.type:
            case "assistant", "thinking":
                thoughts.append(block.thinking)
            case "assistant", "tool_use":
                arguments = _NO_FIELDS if block.input == NULL else block.input
                function = {"name": block.name or "", "arguments": str(arguments, "utf-8")}
                calls.append({"id": block.id or "call", "type": "function", "function": function})
            case "user", "tool_result":
                yield from _tool_result(block, ignored)
            case _, "redacted_thinking" | "tool_reference":
                ignored.add(block.type)
            case _:
                parts += (part for part in _parts(block, ignored) if part.get("text") not in (_EMPTY, NULL))
    turn: Json = {"reasoning": _joined(thoughts)} if thoughts else {}
    turn |= {"tool_calls": calls} if calls else {}
    if parts:
        turn["content"] = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
    if parts or message.role != "user":
        yield {"role": message.role} | turn


def _parts(block: _Block, ignored: set[str]) -> list[Json]:
    """Return the texts and pictures in a block. A document or search result is its heading, then its content."""
    if len(block.citations) > len(NULL):
        ignored.add("citations")
    match block.type, block.source:
        case "text", _:
            return [{"type": "text", "text": block.text}]
        case "image", _Source(type="url", url=url):
            return [{"type": "image_url", "image_url": {"url": url}}]
        case "image", _Source(type="base64", media_type=kind, data=data):
            return [{"type": "image_url", "image_url": {"url": _joined((raw(f"data:{kind};base64,"), data))}}]
        case "document", _Source(type="text", data=content) | _Source(type="content", content=content):
            heading = block.title, block.context
        case "search_result", str(address):
            heading, content = (block.title, raw(address)), block.content
        case "image" | "document", _Source(type=kind):
            raise _unsupported(f"In a block of type `{block.type}`, a source of type", kind)
        case _:
            raise _unsupported("In this place or form, a block of type", block.type)
    texts = [{"type": "text", "text": text} for text in heading if text != NULL]
    inner = _blocks(content)
    if nested := next((each.type for each in inner if each.type not in ("text", "image")), None):
        raise _unsupported(f"Inside a `{block.type}`, a block of type", nested)
    return texts + [part for each in inner for part in _parts(each, ignored)]


def _tool_result(result: _Block, ignored: set[str]) -> Iterator[Json]:
    """Yield the tool's turn, and then a user's turn with its pictures, since a tool's cannot hold any."""
    parts, references = list[Json](), list[Json]()
    for block in _blocks(result.content):
        if block.type == "tool_reference" and (name := block.tool_name or block.name):
            references.append({"type": "tool_reference", "name": name})
        else:
            parts += _parts(block, ignored)
    if result.is_error:
        ignored.add("is_error")
    text = _joined((part["text"] for part in parts if "text" in part), rb"\n")
    if references and text != _EMPTY:
        references.append({"type": "text", "text": text})
    yield {"role": "tool", "tool_call_id": result.tool_use_id or "", "content": references or text}
    if pictures := [part for part in parts if "image_url" in part]:
        yield {"role": "user", "content": pictures}


def _prefill_fields(last: Json) -> Json:
    """Assistant text that comes last is the start of the reply, which the model continues."""
    if last.get("role") != "assistant" or last.get("content", _EMPTY) == _EMPTY or "tool_calls" in last:
        return {}
    return {"continue_final_message": True, "add_generation_prompt": False}


def _tools_in_effect(declared: list[_Tool] | None, messages: list[_Message]) -> list[_Tool]:
    """Apply the system turns that add and remove tools, since a chat template takes one list."""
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


def _tool_fields(tools: list[_Tool], choice: _ToolChoice | None, ignored: set[str]) -> Json:
    choice = choice or _ToolChoice("auto")
    if not tools:
        if choice.type in ("any", "tool"):
            raise _invalid("`tool_choice` demands a tool, and there is none.")
        return {}
    if any(tool.input_examples != NULL for tool in tools):
        ignored.add("input_examples")
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "tools": [{"type": "function", "function": _function(tool)} for tool in tools],
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _function(tool: _Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise _unsupported("A tool of type", tool.type)
    if not tool.name:
        raise _invalid("A tool needs a `name`.")
    schema: Json = decode_fields(tool.input_schema)
    schema.setdefault("type", "object")
    options = {"strict": tool.strict, "defer_loading": tool.defer_loading}
    return {"name": tool.name, "description": tool.description, "parameters": schema} | options


def _reasoning_fields(output: _OutputConfig | None, thinking: _Thinking | None) -> Json:
    fields: Json = {"reasoning_effort": output and output.effort}
    if output and output.format and output.format.get("schema", NULL) != NULL:
        schema = {"name": "json_schema", "schema": output.format["schema"]}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    if thinking and thinking.type == "enabled":
        fields["thinking_token_budget"] = thinking.budget_tokens
    elif thinking and thinking.type != "adaptive":
        fields["reasoning_effort"] = "none"
    return fields


def _is_string(json: Raw) -> bool:
    return memoryview(json)[0] == ord('"')


def _joined(strings: Iterable[Raw], separator: bytes = b"") -> Raw:
    """Concatenate JSON strings without decoding them."""
    given = [string for string in strings if string != NULL]
    if not all(map(_is_string, given)):
        raise _invalid("A content block's text must be a string.")
    if len(given) == 1:
        return given[0]
    insides = [piece for string in given for piece in (memoryview(separator), memoryview(string)[1:-1])]
    return Raw(b"".join((b'"', *insides[1:], b'"')))


def _invalid(message: str) -> ApiError:
    return ApiError(400, "invalid_value", message)


def _unsupported(what: str, name: str) -> ApiError:
    """Return a 400. It quotes the name only if that looks like one of the API's, and not like a user's text."""
    shown = name if re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name) else "unknown"
    return ApiError(400, "unsupported_parameter", f"{what} `{shown}` cannot be given to this model.")


# The reply.


class _ReplyBlock(Struct):
    """A content block of a streamed reply. `head` is its first event's content, and `pieces` its text or arguments."""

    head: Json
    pieces: list[str] = []
    sent: int | None = None
    """How many pieces have gone out; None until the block has been started."""


class _MessagesFilter(ChoicesFilter):
    """Turns a chat reply into a message, and its chunks into a message's events."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._begun, self._index = False, 0
        self._last: ReplyChoice[Any] = ReplyChoice()
        self._queue: deque[_ReplyBlock] = deque()
        """Blocks go out one at a time, while chat may interleave them. The first is open, and the others wait."""
        self._calls: dict[int, _ReplyBlock] = {}

    def _whole(self, body: bytes) -> bytes:
        reply = self._read_whole(self._without_prompt(body))
        choice = reply.choices[0] if reply.choices else ReplyChoice()
        message, content, inputs = choice.message or Message(), list[Json](), []
        if thinking := message.reasoning or message.reasoning_content:
            content.append({"type": "thinking", "thinking": thinking, "signature": uuid.uuid4().hex})
        if message.content:
            content.append({"type": "text", "text": message.content})
        for call in message.tool_calls or ():
            name, arguments = (call.function.name, call.function.arguments) if call.function else (None, None)
            inputs.append(_as_json(arguments or "{}"))
            content.append({"type": "tool_use", "id": call.id, "name": name, "input": inputs[-1] or {}})
        ending = {name: value for name, value in _ending(choice, inputs).items() if value}
        self.failed = choice.finish_reason not in _FINISHED or (ending["stop_reason"] == "tool_use" and not all(inputs))
        return encode(_message(reply, content or [{"type": "text", "text": ""}]) | ending)

    def _event(self, event: bytes, data: bytes) -> bytes:
        if data == DONE:
            # An unfinished reply does not count as ended, so the relay ends it with an error event.
            self.ended = self.failed or self._last.finish_reason in _FINISHED
            return _framed("message_stop") if self.ended and not self.failed else b""
        self._read_later(data := self._without_prompt(data))
        return b"".join(self._translated(leniently(decode_reply, data), data))

    def _translated(self, chunk: Reply[Any], data: bytes) -> Iterator[bytes]:
        if chunk.error is not None:
            self.failed = True
            yield from self._flush(closing=True)
            code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
            yield MessagesRequest.error_event(backend_error(code if isinstance(code, int) else 500, data))
        elif not self._begun:
            self._begun = True
            yield _framed("message_start", message=_message(chunk, []) | {"stop_reason": None, "stop_sequence": None})
        if chunk.choices:
            self._last = chunk.choices[0]
            self._enqueue(self._last.delta or Message())
            yield from self._flush()
        elif chunk.usage and self._last.finish_reason in _FINISHED:
            yield from self._flush(closing=True)
            inputs = [_as_json("".join(call.pieces)) for call in self._calls.values()]
            yield _framed("message_delta", delta=_ending(self._last, inputs), usage=_usage(chunk.usage))

    def _enqueue(self, delta: Message) -> None:
        for kind, text in (("thinking", delta.reasoning or delta.reasoning_content), ("text", delta.content)):
            if text:
                if not self._queue or self._queue[-1].head["type"] != kind:
                    self._queue.append(_ReplyBlock({"type": kind, kind: ""}))
                self._queue[-1].pieces.append(text)
        for call in delta.tool_calls or ():
            if not (block := self._calls.get(call.index)):
                block = _ReplyBlock({"type": "tool_use", "id": None, "name": None, "input": {}})
                self._queue.append(self._calls.setdefault(call.index, block))
            block.head["id"] = block.head["id"] or call.id
            block.head["name"] = block.head["name"] or (call.function and call.function.name)
            if call.function and call.function.arguments:
                block.pieces.append(call.function.arguments)

    def _flush(self, *, closing: bool = False) -> Iterator[bytes]:
        """Send what is new in the open block. It closes when another waits, unless it is an unfinished tool call."""
        while self._queue:
            block = self._queue[0]
            kind = block.head["type"]
            if block.sent is None:
                if kind == "tool_use" and not (block.head["name"] or closing):
                    return
                yield _framed("content_block_start", index=self._index, content_block=block.head)
            name, key = ("input_json_delta", "partial_json") if kind == "tool_use" else (f"{kind}_delta", kind)
            for piece in block.pieces[block.sent :]:
                yield _framed("content_block_delta", index=self._index, delta={"type": name, key: piece})
            block.sent = len(block.pieces)
            if not closing and (len(self._queue) == 1 or (kind == "tool_use" and not _is_whole(block.pieces))):
                return
            if kind == "thinking":
                signature = {"type": "signature_delta", "signature": uuid.uuid4().hex}
                yield _framed("content_block_delta", index=self._index, delta=signature)
            yield _framed("content_block_stop", index=self._index)
            self._queue.popleft()
            self._index += 1


def _as_json(arguments: str) -> Raw | None:
    try:
        return msgspec.json.decode(arguments, type=Raw)
    except msgspec.DecodeError:
        return None


def _is_whole(arguments: list[str]) -> bool:
    return bool(arguments) and "}" in arguments[-1] and _as_json("".join(arguments)) is not None


def _ending(choice: ReplyChoice[Any], inputs: list[Raw | None]) -> Json:
    """Return why the message stopped. A tool call that a stop string cut short must not be run."""
    if choice.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if isinstance(choice.stop_reason, str) and not (inputs and inputs[-1]):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
    return {"stop_reason": "tool_use" if inputs else "end_turn", "stop_sequence": None}


def _framed(event: str, /, **fields: Any) -> bytes:
    return named_event(event, encode({"type": event, **fields}))


def _message(reply: Reply[Any], content: list[Json]) -> Json:
    head: Json = {"id": reply.id, "type": "message", "role": "assistant"}
    return head | {"content": content, "model": reply.model, "usage": _usage(reply.usage or Usage())}


def _usage(usage: Usage) -> dict[str, int]:
    """Return Anthropic's usage, which counts cached tokens apart from the input."""
    cached = usage.prompt_tokens_details or Cached()
    counts = {
        "cache_read_input_tokens": cached.cached_tokens,
        "cache_creation_input_tokens": cached.created_cache_tokens,
    }
    known = {name: count for name, count in counts.items() if count is not None}
    uncached = max(0, usage.prompt_tokens - sum(known.values()))
    return {"input_tokens": uncached, "output_tokens": usage.completion_tokens or 0, **known}
