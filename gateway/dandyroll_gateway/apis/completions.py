"""Chat completions and text completions, whose replies have the same shape: a list of choices."""

import re
from collections import defaultdict
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct
from pydantic import Field

from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.apis.request import GenerationRequest, Lax
from dandyroll_gateway.wire.body import NULL, Fields, Json, decode_fields, decode_items, encode, raw, shape_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import DATA, DONE, END, Capture, ResponseFilter, leniently
from dandyroll_gateway.wire.tokens import (
    Choice,
    Scored,
    Spelt,
    Usage,
    Values,
    alternatives_of,
    padded,
    with_alternatives,
)
from dandyroll_policies.decision import Intent

Logprobs = TypeVar("Logprobs")

_PROMPT_TAIL = MAX_HISTORY + 16
_READ_AFTER_BYTES = 16_000  # reading chunks in bulk costs a third of reading each as it comes
_IDS, _PROMPT_IDS = b'"token_ids":[', b'"prompt_token_ids":['
_BEFORE_IDS = (b"", b'"stop_reason":null,"prompt_token_ids":null,')
_PRELUDE_FIELDS = (
    "model", "prompt", "prompt_embeds", "logprobs", "prompt_logprobs", "logprob_token_ids", "cache_salt", "priority",
    "add_special_tokens", "truncate_prompt_tokens", "truncation_side", "return_tokens_as_token_ids",
)  # fmt: skip


class _StreamOptions(Lax):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _ChoicesRequest(GenerationRequest):
    """What the requests of the two APIs share."""

    n: int | None = Field(default=None, ge=1)
    max_tokens: int | None = None
    use_beam_search: bool = False
    stream_options: _StreamOptions | None = None
    stream_interval: int | None = None
    return_token_ids: bool | None = None
    logprob_token_ids: list[int] | None = Field(default=None, fail_fast=True)
    echo: bool | None = None

    @property
    def longest_reply(self) -> int | None:
        return self.max_tokens

    @property
    def misleads_raw_logprobs(self) -> bool:
        return bool(self.logprob_token_ids) or super().misleads_raw_logprobs  # those replace the alternatives

    @property
    def lacks_usage_chunk(self) -> bool:
        """Whether this is a stream whose client did not ask for the usage."""
        return bool(self.stream) and not (self.stream_options and self.stream_options.include_usage)

    def choices(self, fields: Fields) -> int:
        return self.n or 1

    def check(self) -> None:
        if self.logprob_token_ids and self.own_alternatives is None:
            raise ApiError(400, "invalid_value", "`logprob_token_ids` needs `logprobs`.", param="logprob_token_ids")

    def intent(self, defaults: Sampling) -> Intent:
        plain = super().intent(defaults)
        return Intent(plain.sampling, self.n or 1, self.use_beam_search, plain.opt_out)

    def side_channel_fields(self, choices: int) -> Json | None:
        # The side channel covers one prompt, and its parts are found by the text that the client gets.
        plain = self.include_reasoning and not (self.echo or self.use_beam_search)
        return {} if plain and choices == (self.n or 1) else None

    def capture_fields(self, alternatives: int | None) -> Json:
        if self.lacks_usage_chunk:
            return {"return_token_ids": True, "stream_options": {"include_usage": True}}
        return {"return_token_ids": True}

    def chunking_fields(self, tokens: int) -> Json:
        return {"stream_interval": max(tokens, self.stream_interval or 1)} if self.stream and tokens > 1 else {}


class ChatRequest(_ChoicesRequest):
    api = "chat"
    operation = "chat"
    prompt_fields = ("messages",)

    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=0, ge=-1)
    prompt_logprobs: int | None = None

    @property
    def own_alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def longest_reply(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            message = "when using `top_logprobs`, `logprobs` must be set to true."
            raise ApiError(400, "invalid_value", message, param="top_logprobs")

    def capture_fields(self, alternatives: int | None) -> Json:
        own: Json = {"logprobs": alternatives is not None, "top_logprobs": alternatives or 0, "include_reasoning": True}
        if self.echo and self.prompt_logprobs is None and not self.stream:
            own["prompt_logprobs"] = self.top_logprobs  # vLLM's default with echo, which ours would replace
        return super().capture_fields(alternatives) | own

    def response_filter(self, capture: Capture) -> ResponseFilter:
        if capture.side_channel:
            return ChoicesFilter(capture)
        return _RestoringFilter(self, capture, hides_reasoning=not self.include_reasoning)


class BatchRequest(ChatRequest):
    """Several conversations, each with one choice."""

    returns_prompt_ids = False

    def choices(self, fields: Fields) -> int:
        return shape_of(fields.get("messages", NULL)).children or 1

    def check(self) -> None:
        super().check()
        if self.stream:
            raise ApiError(400, "invalid_value", "A batch cannot be streamed.", param="stream")

    def side_channel_fields(self, choices: int) -> Json | None:
        return None


class CompletionsRequest(_ChoicesRequest):
    """vLLM leaves an `echo` out of the text once token ids are asked for, so a prelude fetches it."""

    api = "completions"
    operation = "text_completion"
    prompt_fields = ("prompt", "prompt_embeds")
    pass_through_fields: ClassVar[Json] = {"echo": True, "max_tokens": 0}

    logprobs: int | None = Field(default=None, ge=-1)

    @property
    def generation(self) -> GenerationRequest | None:
        return None if self.echo and self.max_tokens == 0 else self

    @property
    def own_alternatives(self) -> int | None:
        return self.logprobs

    def choices(self, fields: Fields) -> int:
        prompts = 0
        for prompt in (fields[name] for name in self.prompt_fields if name in fields):
            if not re.match(rb'null|\[\s*\]|""', memoryview(prompt)):
                prompts += shape_of(prompt).children if re.match(rb'\[\s*["\[]', memoryview(prompt)) else 1
        return max(prompts, 1) * (self.n or 1)

    def intent(self, defaults: Sampling) -> Intent:
        return super().intent(defaults)._replace(scoring=bool(self.echo) and self.max_tokens == 1)

    def capture_fields(self, alternatives: int | None) -> Json:
        return super().capture_fields(alternatives) | {"logprobs": alternatives, "echo": False}

    def prelude(self, fields: Json) -> Json | None:
        if not self.echo or self.return_token_ids:
            return None
        return {name: fields[name] for name in _PRELUDE_FIELDS if name in fields} | self.pass_through_fields

    def response_filter(self, capture: Capture) -> ResponseFilter:
        if capture.side_channel:
            return ChoicesFilter(capture)
        return _EchoFilter(self, capture, capture.prelude) if capture.prelude else _RestoringFilter(self, capture)


# A reply, or a chunk of one, as far as it is read. `Logprobs` says how its log-probabilities are decoded.


class Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct, gc=False):
    index: int = 0
    id: str | None = None
    function: Function | None = None


class Message(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class ReplyChoice(Struct, Generic[Logprobs], gc=False):
    index: int = 0
    delta: Message | None = None
    message: Message | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = Raw()
    prompt_logprobs: Raw = NULL
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Reply(Struct, Generic[Logprobs], gc=False):
    id: Raw = Raw(b'""')
    model: Raw = Raw(b'""')
    choices: list[ReplyChoice[Logprobs]] = []
    usage: Usage | None = None
    prompt_token_ids: Raw = NULL
    error: Any = None


class LogprobValues(Struct, gc=False):
    """A choice's log-probabilities, read for their numbers. Chat has `content`, and completions the other two."""

    content: list[Scored] | None = None
    token_logprobs: Values | None = None
    top_logprobs: Raw = NULL

    def alternatives(self) -> Values:
        if self.content:
            return alternatives_of(self.content)
        return padded([list((_decode_ranks(entry) or {}).values()) for entry in decode_items(self.top_logprobs) or ()])


class _Spellings(Struct, gc=False):
    """A choice's log-probabilities, read for their tokens' texts."""

    content: list[Spelt] | None = None
    tokens: list[str] | None = None


_NO_SCORES = LogprobValues()
decode_reply = msgspec.json.Decoder(Reply[LogprobValues]).decode
_decode_chunks = msgspec.json.Decoder(list[Reply[LogprobValues]]).decode
_decode_spelt = msgspec.json.Decoder(Reply[_Spellings]).decode
_decode_choices = msgspec.json.Decoder(list[Fields]).decode
_decode_ids = msgspec.json.Decoder(list[int] | None).decode
_decode_ranks = msgspec.json.Decoder(dict[str, float | None] | None).decode


class ChoicesFilter(ResponseFilter):
    """Reads a reply and passes it on unchanged. With the side channel, nothing more is needed."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._unread: list[bytes] = []
        self._unread_bytes = 0

    def _whole(self, body: bytes) -> bytes:
        self._read_whole(body)
        return body

    def _event(self, event: bytes, data: bytes) -> bytes:
        if data == DONE:
            self.ended = True
        elif data:
            if not data.startswith(b'{"id"') and "error" in leniently(decode_fields, data):
                self.failed = True
            self._read_later(data)
        return event + END

    def _read_whole(self, body: bytes) -> Reply[LogprobValues]:
        reply = leniently(decode_reply, body)
        self._read([reply], [body])
        self.ended = True
        return reply

    def _read_later(self, chunk: bytes) -> None:
        self._unread.append(chunk)
        self._unread_bytes += len(chunk)
        if self._unread_bytes > _READ_AFTER_BYTES:
            self._settle()

    def _settle(self) -> None:
        chunks, self._unread, self._unread_bytes = self._unread, [], 0
        if chunks:
            self._read(leniently(_decode_chunks, b"[%b]" % b",".join(chunks)), chunks)

    def _read(self, replies: list[Reply[LogprobValues]], as_json: list[bytes]) -> None:
        """Add these replies or chunks to `choices`. The last usage among them wins."""
        capture, token_texts = self.capture, _TokenTexts(as_json)
        for reply in replies:
            self.usage = reply.usage or self.usage
            for part in reply.choices:
                choice, message = self.choices[part.index], part.delta or part.message
                if capture.keeps_prompt and (ids := _decode_ids(part.prompt_token_ids or reply.prompt_token_ids)):
                    choice.prompt = ids[-_PROMPT_TAIL:]
                if part.token_ids:
                    scores = part.logprobs or _NO_SCORES
                    sampled = [entry.logprob for entry in scores.content or ()] or scores.token_logprobs or []
                    choice.add(part.token_ids, sampled, scores.alternatives() if capture.keeps_alternatives else None)
                if text := message.content if message else part.text:
                    choice.add_text(text)
                if message:
                    _read_parts(choice, part, message, token_texts)
                if part.finish_reason:
                    choice.finish_reason = part.finish_reason
                    choice.closing_tokens = int(part.finish_reason in ("stop", "tool_calls"))
                    if isinstance(part.stop_reason, str):
                        choice.closing_tokens = _tokens_that_spell(part.stop_reason, token_texts.of(part.index))

    def _without_prompt(self, data: bytes) -> bytes:
        """Remove the prompt's ids before anything parses them, since they can be most of a reply."""
        if not self.capture.keeps_prompt and (start := data.rfind(_PROMPT_IDS)) > 0:
            return _nulled(data, _PROMPT_IDS, data.find(b"]", start), start)
        return data


class _TokenTexts:
    """The text of each token in some replies or chunks. Few need it, so it is parsed when first asked for."""

    def __init__(self, replies: list[bytes]) -> None:
        self._unread = iter(replies)
        self._texts: defaultdict[int, list[str]] = defaultdict(list)

    def of(self, index: int) -> list[str]:
        for reply in self._unread:
            for part in leniently(_decode_spelt, reply).choices:
                if spellings := part.logprobs:
                    self._texts[part.index] += spellings.tokens or [entry.text for entry in spellings.content or ()]
        return self._texts[index]


def _read_parts(choice: Choice, part: ReplyChoice[LogprobValues], message: Message, token_texts: _TokenTexts) -> None:
    """Keep the reasoning and the tools' arguments, and note where the answer starts and ends among the tokens."""
    reasoning, calls = message.reasoning or message.reasoning_content or "", message.tool_calls or ()
    if choice.keeps_all_text and (reasoning or calls):
        choice.reasoning_texts.append(reasoning)
        choice.tool_texts += (call.function.arguments or "" for call in calls if call.function)
    if not part.delta:
        if reasoning or calls:
            choice.find_parts(token_texts.of(part.index), reasoning, message.content or "", called_tool=bool(calls))
        return
    # In a stream, a parser holds back the tokens that open and close a part.
    seen = len(choice.tokens)
    if reasoning:
        choice.answer_start = seen
    if calls and choice.answer_end is None:
        choice.answer_end = max(choice.answer_start, choice.visible_end)
    if message.content and part.token_ids:
        if choice.visible_end < choice.answer_start:
            choice.answer_start = max(choice.answer_start, seen - len(part.token_ids))
        choice.visible_end = seen


def _tokens_that_spell(stop: str, texts: list[str]) -> int:
    """Return how many of the last tokens make up the stop string. Without their texts, the most that it can be."""
    tail = ""
    for count, text in enumerate(reversed(texts[-len(stop) - 16 :]), 1):
        if stop in (tail := text + tail):
            return count
    return len(stop)


class _RestoringFilter(ChoicesFilter):
    """Also removes from a reply what the capture fields put into it."""

    def __init__(self, request: _ChoicesRequest, capture: Capture, *, hides_reasoning: bool = False) -> None:
        super().__init__(capture)
        self._request, self._hides_reasoning = request, hides_reasoning
        # Ids and log-probabilities would spell out hidden reasoning.
        self._shows_ids = self._shows_prompt_ids = bool(request.return_token_ids) and not hides_reasoning
        self._own_alternatives = None if hides_reasoning else request.own_alternatives
        self._has_extra_alternatives = self._own_alternatives != capture.alternatives and not request.logprob_token_ids
        self._shows_tokens = self._shows_ids or self._own_alternatives is not None
        self._shows_text_only = not (self._shows_tokens or hides_reasoning or request.echo)
        """If so, our fields can be cut out of vLLM's compact JSON by byte patterns, without parsing it."""

    def _whole(self, body: bytes) -> bytes:
        self._read_whole(body := self._without_prompt(body) if self._shows_text_only else body)
        if self._shows_text_only and len(self.choices) == 1:
            body = _nulled(body, b'"logprobs":{', body.rfind(b'},"finish_reason":'))
            start = body.rfind(_IDS)
            plain = _nulled(body, _IDS, body.find(b"]", start), start)
            if b'"logprobs":null' in plain and b'"token_ids":null' in plain and _PROMPT_IDS not in plain:
                return plain
        return self._restored(body)

    def _event(self, event: bytes, data: bytes) -> bytes:
        if data == DONE:
            return super()._event(event, data)
        if self._shows_text_only:
            if passed := _blanked_token_chunk(event):
                self._read_later(data)
                return passed
            data = self._without_prompt(data)
        restored = self._restored(data)
        self._read_later(data)
        return restored and b"".join((DATA, restored, END))

    def _restored(self, data: bytes) -> bytes:
        """Return the reply or chunk as it would have been without our fields. Empty if it would not have been sent."""
        reply = leniently(decode_fields, data)
        if "error" in reply:
            self.failed = True
            return data
        choices = _decode_choices(reply.get("choices") or b"[]")
        if self._request.lacks_usage_chunk:
            if not choices and "usage" in reply:
                return b""
            if self.capture.fingerprint and any(map(_is_finished, choices)):
                reply["system_fingerprint"] = raw(self.capture.fingerprint)  # we moved it to the usage chunk
        if not self._request.return_token_ids:
            _blank(reply, "prompt_token_ids")
        if not choices:
            return encode(reply)
        for choice in choices:
            self._restore(choice)
        kept = [each for each in choices if self._shows_tokens or each.get("delta") != Raw(b"{}") or _is_finished(each)]
        return encode(reply | {"choices": kept}) if kept else b""

    def _restore(self, choice: Fields) -> None:
        if not self._shows_ids:
            _blank(choice, "token_ids")
        if not self._shows_prompt_ids:
            _blank(choice, "prompt_token_ids")
        if self._own_alternatives is None:
            _blank(choice, "logprobs")
        elif self._has_extra_alternatives and choice.get("logprobs", NULL) != NULL:
            logprobs = decode_fields(choice["logprobs"])
            for name in logprobs.keys() & {"content", "top_logprobs"}:  # those of chat, and of completions
                logprobs[name] = with_alternatives(logprobs[name], self._own_alternatives, by_token=name != "content")
            choice["logprobs"] = raw(logprobs)
        if self._hides_reasoning:
            _hide_reasoning(choice)


def _is_finished(choice: Fields) -> bool:
    return choice.get("finish_reason", NULL) != NULL


def _blank(fields: Fields, name: str) -> None:
    if name in fields:
        fields[name] = NULL


def _hide_reasoning(choice: Fields) -> None:
    for part in choice.keys() & {"delta", "message"}:
        message = decode_fields(choice[part])
        _blank(message, "reasoning_content")
        if "reasoning" in message or "role" not in message:
            message["reasoning"] = NULL
        choice[part] = raw(message if any(value not in (NULL, Raw(b"[]")) for value in message.values()) else {})


def _blanked_token_chunk(event: bytes) -> bytes | None:
    """Restore the kind of event that makes up nearly all of a stream, without parsing it. None for any other.

    No JSON string can hold these patterns, since its quotes are escaped.
    """
    head, _, rest = event.partition(b'"logprobs":{')
    _, found, tail = rest.partition(b'},"finish_reason":null,')
    between, _, ids = tail.partition(_IDS)
    if not found or between not in _BEFORE_IDS or ids.lstrip(b"0123456789,") != b"]}]}":
        return None
    if head.endswith(b'"delta":{},'):
        return None
    return b'%b"logprobs":null,"finish_reason":null,%b"token_ids":null}]}\n\n' % (head, between)


def _nulled(data: bytes, opening: bytes, last: int, after: int = 0) -> bytes:
    """Replace a long value with null, without parsing it. It begins with `opening`, and ends at `last`."""
    start, view = data.find(opening, after), memoryview(data)
    return b"".join((view[:start], opening[:-1], b"null", view[last + 1 :])) if 0 < start < last else data


class _EchoFilter(_RestoringFilter):
    """Also puts the echo of its prompt, from the prelude, in front of each choice."""

    def __init__(self, request: CompletionsRequest, capture: Capture, prelude: bytes) -> None:
        super().__init__(request, capture)
        self._echoes = msgspec.json.decode(prelude, type=Reply[Fields]).choices
        self._shows_prompt_ids = bool(request.stream)  # as vLLM does with an echo
        self._echo_lengths: dict[int, int] = {}
        """The length of the echo, for each choice that has begun."""

    def _restore(self, choice: Fields) -> None:
        super()._restore(choice)
        index = int(bytes(choice["index"]))
        echo, begins = self._echoes[index // (self._request.n or 1)], index not in self._echo_lengths
        if begins:
            tokens = msgspec.json.decode(echo.logprobs["tokens"]) if echo.logprobs else ()
            self._echo_lengths[index] = sum(map(len, tokens))
            choice["text"] = raw((echo.text or "") + msgspec.json.decode(choice["text"]))
            if "prompt_logprobs" in choice:
                choice["prompt_logprobs"] = echo.prompt_logprobs
        if echo.logprobs and choice.get("logprobs", NULL) != NULL:
            logprobs, shift = decode_fields(choice["logprobs"]), self._echo_lengths[index]
            logprobs["text_offset"] = raw([offset + shift for offset in msgspec.json.decode(logprobs["text_offset"])])
            if begins:
                logprobs = {name: _concatenated(echo.logprobs[name], items) for name, items in logprobs.items()}
            choice["logprobs"] = raw(logprobs)


def _concatenated(*lists: Raw) -> Raw:
    insides = (bytes(memoryview(items)[1:-1]).strip() for items in lists)
    return Raw(b"[%b]" % b",".join(filter(None, insides)))
