"""A Messages request as the chat request that gives the same prompt. Texts and pictures stay bytes throughout."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from dandyroll_gateway.wire.body import Fields, decode_fields, raw
from dandyroll_gateway.wire.errors import ApiError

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
