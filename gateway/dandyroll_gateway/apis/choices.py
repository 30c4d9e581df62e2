"""What chat and completions share: the request's fields, the response filter, and the reading of tokens."""

from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Raw, Struct
from pydantic import Field

from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.apis.logprobs import Scored, Spelt, alternatives_of, decode_entries
from dandyroll_gateway.apis.request import Capture, GenerationRequest, Lax
from dandyroll_gateway.wire.body import Fields, decode_fields, encode, raw
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import RecordNeeds, ResponseFilter, Usage, leniently
from dandyroll_gateway.wire.sse import DATA, END, payload
from dandyroll_gateway.wire.tokens import TokenBuffer, Values, padded
from dandyroll_policies.decision import Intent

NULL = Raw(b"null")
_PROMPT_TAIL = MAX_HISTORY + 16
_READ_AFTER_BYTES = 16_000  # reading chunks in bulk costs a third of reading each as it comes
_CHUNK = b'data: {"id"'
_IDS, _PROMPT_IDS = b'"token_ids":[', b'"prompt_token_ids":['
_BETWEEN = (b"", b'"stop_reason":null,"prompt_token_ids":null,')


class StreamOptions(Lax):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesRequest(GenerationRequest):
    n: int | None = Field(default=None, ge=1)
    max_tokens: int | None = None
    use_beam_search: bool = False
    stream_options: StreamOptions | None = None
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
    def wants_usage_chunk(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def choices(self, fields: Fields) -> int:
        return self.n or 1

    def intent(self, defaults: Sampling) -> Intent:
        plain = super().intent(defaults)
        return Intent(plain.sampling, self.n or 1, self.use_beam_search, plain.opt_out)

    def capture_fields(self, alternatives: int | None) -> dict[str, Any]:
        if self.stream and not self.wants_usage_chunk:
            return {"return_token_ids": True, "stream_options": {"include_usage": True}}
        return {"return_token_ids": True}

    def side_channel_fields(self, choices: int) -> dict[str, Any] | None:
        # The side channel covers one prompt, and its parts are found by the text that the client gets.
        plain = self.include_reasoning and not (self.echo or self.use_beam_search)
        return {} if plain and choices == (self.n or 1) else None

    def chunking_fields(self, tokens: int) -> dict[str, Any]:
        return {"stream_interval": max(tokens, self.stream_interval or 1)} if self.stream and tokens > 1 else {}

    def check(self) -> None:
        if self.logprob_token_ids and self.own_alternatives is None:
            raise ApiError(400, "invalid_value", "`logprob_token_ids` needs `logprobs`.", param="logprob_token_ids")


class PassiveFilter(ResponseFilter):
    """Used with the side channel. The reply passes unchanged, and its text is read in bulk."""

    def __init__(self, needs: RecordNeeds) -> None:
        super().__init__(needs)
        self._unread: list[bytes] = []
        self._unread_bytes = 0

    def settle(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        if unread:
            self.usage = read(unread, self.buffers, self.needs) or self.usage

    def _whole(self, body: bytes) -> bytes:
        self._keep(body)
        self.settle()
        self.ended = True
        return body

    def _event(self, event: bytes) -> bytes:
        if event.startswith(_CHUNK):
            self._keep(event[6:])
        elif (data := payload(event)) == b"[DONE]":
            self.ended = True
        elif data:
            self.failed = self.failed or "error" in leniently(decode_fields, data)
            self._keep(data)
        return event + END

    def _keep(self, data: bytes) -> None:
        self._unread.append(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _READ_AFTER_BYTES:
            self.settle()


class ChoicesFilter(PassiveFilter):
    """Removes from a reply what the capture fields put into it."""

    def __init__(self, request: ChoicesRequest, capture: Capture, *, hides_reasoning: bool = False) -> None:
        super().__init__(capture.needs)
        self._request, self._fingerprint, self._hides_reasoning = request, capture.fingerprint, hides_reasoning
        # Ids and log-probabilities would spell out the reasoning.
        self._keeps_ids = bool(request.return_token_ids) and not hides_reasoning
        self._own_alternatives = None if hides_reasoning else request.own_alternatives
        self._streams_prompt_ids = False
        self._trims = self._own_alternatives != capture.alternatives and not request.logprob_token_ids
        self._wants_text_only = self._own_alternatives is None and not (
            self._keeps_ids or hides_reasoning or request.echo
        )

    def _trimmed(self, logprobs: Fields, count: int) -> Fields:
        """Return the log-probabilities with no more alternatives than the client asked for."""
        raise NotImplementedError

    def _amend(self, choice: Fields) -> None:
        """Undo what else our fields did to a choice."""

    def _whole(self, body: bytes) -> bytes:
        body = super()._whole(self._without_prompt(body))
        if self._wants_text_only and len(self.buffers) == 1:
            body = _nulled(body, b'"logprobs":{', body.rfind(b'},"finish_reason":'))
            start = body.rfind(_IDS)
            plain = _nulled(body, _IDS, body.find(b"]", start), start)
            if b'"logprobs":null' in plain and b'"token_ids":null' in plain and _PROMPT_IDS not in plain:
                return plain
        return self._restored(body) or b""

    def _without_prompt(self, data: bytes) -> bytes:
        """Remove the prompt's ids before anything parses them, since they can be most of a reply."""
        if self._wants_text_only and not self.needs.prompt and (start := data.rfind(_PROMPT_IDS)) > 0:
            return _nulled(data, _PROMPT_IDS, data.find(b"]", start), start)
        return data

    def _event(self, event: bytes) -> bytes:
        if self._wants_text_only and (passed := _blanked_token_chunk(event)):
            data = event[6:]
        elif (found := payload(event)) is None or found == b"[DONE]":
            self.ended = self.ended or found is not None
            return event + END
        else:
            restored = self._restored(data := self._without_prompt(found))
            passed = b"".join((DATA, restored, END)) if restored else b""
        self._keep(data)
        return passed

    def _restored(self, data: bytes) -> bytes | None:
        """The reply or chunk as it would have been without our fields; None if it would not have been sent."""
        reply, request = leniently(decode_fields, data), self._request
        if "error" in reply:
            self.failed = True
            return data
        choices = _decode_choices(reply.get("choices") or b"[]")
        if request.stream and not request.wants_usage_chunk:
            if not choices and "usage" in reply:
                return None
            if self._fingerprint and any(choice.get("finish_reason", NULL) != NULL for choice in choices):
                reply["system_fingerprint"] = raw(self._fingerprint)  # we moved it to the usage chunk
        if not request.return_token_ids:
            blank(reply, "prompt_token_ids")
        kept = [choice for choice in choices if self._restore(choice)]
        if choices and not kept:
            return None
        return encode(reply | {"choices": kept} if choices else reply)

    def _restore(self, choice: Fields) -> bool:
        """Restore one choice in place. Returns False if it exists only to carry what we asked for."""
        if not self._keeps_ids:
            blank(choice, "token_ids")
            if not self._streams_prompt_ids:
                blank(choice, "prompt_token_ids")
        if self._own_alternatives is None:
            blank(choice, "logprobs")
        elif self._trims and choice.get("logprobs", NULL) != NULL:
            choice["logprobs"] = raw(self._trimmed(decode_fields(choice["logprobs"]), self._own_alternatives))
        self._amend(choice)
        carries = self._keeps_ids or self._own_alternatives is not None
        return carries or choice.get("delta") != Raw(b"{}") or choice.get("finish_reason", NULL) != NULL


def blank(fields: Fields, name: str) -> None:
    if name in fields:
        fields[name] = NULL


def _blanked_token_chunk(event: bytes) -> bytes | None:
    """A shortcut for the chunk that makes up nearly all of a stream, in vLLM's own spelling.

    No JSON string can hold these patterns, since its quotes are escaped.
    """
    head, _, rest = event.partition(b'"logprobs":{')
    _, found, tail = rest.partition(b'},"finish_reason":null,')
    between, _, ids = tail.partition(b'"token_ids":[')
    if not found or between not in _BETWEEN or ids.lstrip(b"0123456789,") != b"]}]}" or not head.startswith(DATA):
        return None
    if head.endswith(b'"delta":{},'):
        return None
    return b'%b"logprobs":null,"finish_reason":null,%b"token_ids":null}]}\n\n' % (head, between)


def _nulled(data: bytes, opening: bytes, last: int, after: int = 0) -> bytes:
    """The same shortcut for a long value that begins with `opening` and ends at `last`."""
    start, view = data.find(opening, after), memoryview(data)
    return b"".join((view[:start], opening[:-1], b"null", view[last + 1 :])) if 0 < start < last else data


# A reply or chunk, as far as it is read.


class Logprobs(Struct, gc=False):
    content: list[Scored] | None = None  # chat
    token_logprobs: list[float | None] | None = None  # completions
    top_logprobs: Raw = Raw(b"null")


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


class _ChoiceJson(Struct, gc=False):
    index: int = 0
    delta: Message | None = None
    message: Message | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = Raw()
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class _ReplyJson(Struct, gc=False):
    choices: list[_ChoiceJson] = []
    usage: Usage | None = None
    prompt_token_ids: Raw = Raw()


class _Spellings(Struct, gc=False):
    content: list[Spelt] | None = None
    tokens: list[str] | None = None


class _SpeltChoice(Struct, gc=False):
    index: int = 0
    logprobs: _Spellings | None = None


class _SpeltReply(Struct, gc=False):
    choices: list[_SpeltChoice] = []


_NO_LOGPROBS = Logprobs()
_decode_choices = msgspec.json.Decoder(list[Fields]).decode
_decode_replies = msgspec.json.Decoder(list[_ReplyJson] | _ReplyJson).decode
_decode_spelt = msgspec.json.Decoder(_SpeltReply).decode
_decode_ids = msgspec.json.Decoder(list[int] | None).decode
_decode_ranks = msgspec.json.Decoder(dict[str, float | None] | None).decode


def read(payloads: list[bytes], buffers: defaultdict[int, TokenBuffer], needs: RecordNeeds) -> Usage | None:
    """Add the tokens of these replies or chunks to the buffers. Returns the last usage among them, if any."""
    replies = leniently(_decode_replies, payloads[0] if len(payloads) == 1 else b"[%b]" % b",".join(payloads))
    usage, token_texts = None, _TokenTexts(payloads)
    for reply in replies if isinstance(replies, list) else [replies]:
        usage = reply.usage or usage
        for choice in reply.choices:
            buffer, tokens, message = buffers[choice.index], choice.token_ids, choice.delta or choice.message
            if needs.prompt and (prompt := _decode_ids(choice.prompt_token_ids or reply.prompt_token_ids or b"null")):
                buffer.prompt = prompt[-_PROMPT_TAIL:]
            if tokens:
                logprobs = choice.logprobs or _NO_LOGPROBS
                sampled = [entry.logprob for entry in logprobs.content or ()] or logprobs.token_logprobs or []
                buffer.add(tokens, sampled, _alternatives(logprobs) if needs.alternatives else None)
            if text := message.content if message else choice.text:
                buffer.add_text(text)
            if needs.text and message and (message.reasoning or message.reasoning_content or message.tool_calls):
                _keep_other_texts(message, buffer)
            if choice.delta:
                _follow_parts(choice.delta, len(tokens or ()), buffer)
            elif message and ((reasoning := message.reasoning or message.reasoning_content) or message.tool_calls):
                texts = token_texts.of(choice.index)
                buffer.find_parts(texts, reasoning or "", text or "", called_tool=bool(message.tool_calls))
            if choice.finish_reason:
                buffer.finish_reason, stop = choice.finish_reason, choice.stop_reason
                if isinstance(stop, str):
                    buffer.closing_tokens = _tokens_that_spell(stop, token_texts.of(choice.index))
                else:
                    buffer.closing_tokens = int(choice.finish_reason in ("stop", "tool_calls"))
    return usage


def _alternatives(logprobs: Logprobs) -> Values:
    if logprobs.content:
        return alternatives_of(logprobs.content)
    entries = decode_entries(logprobs.top_logprobs) or ()
    return padded([list((_decode_ranks(entry) or {}).values()) for entry in entries])


def _keep_other_texts(message: Message, buffer: TokenBuffer) -> None:
    buffer.reasoning_texts.append(message.reasoning or message.reasoning_content or "")
    buffer.tool_texts += (call.function.arguments or "" for call in message.tool_calls or () if call.function)


def _follow_parts(delta: Message, count: int, buffer: TokenBuffer) -> None:
    """Update where the answer starts and ends. A parser holds back the tokens that open and close a part."""
    seen = len(buffer.tokens)
    if delta.reasoning or delta.reasoning_content:
        buffer.answer_start = seen
    if delta.tool_calls and buffer.answer_end is None:
        buffer.answer_end = max(buffer.answer_start, buffer.visible_end)
    if delta.content and count:
        if buffer.visible_end < buffer.answer_start:
            buffer.answer_start = max(buffer.answer_start, seen - count)
        buffer.visible_end = seen


class _TokenTexts:
    """The text of each token. Few replies need it, so it is parsed when first asked for."""

    def __init__(self, payloads: list[bytes]) -> None:
        self._unread = iter(payloads)
        self._texts: dict[int, list[str]] = {}

    def of(self, index: int) -> list[str]:
        for unread in self._unread:
            for choice in leniently(_decode_spelt, unread).choices:
                if logprobs := choice.logprobs:
                    texts = logprobs.tokens or [entry.text for entry in logprobs.content or ()]
                    self._texts.setdefault(choice.index, []).extend(texts)
        return self._texts.get(index, [])


def _tokens_that_spell(stop: str, texts: list[str]) -> int:
    """How many of the last tokens make up the stop string. Without their texts, the most that it can be."""
    tail = ""
    for count, text in enumerate(reversed(texts[-len(stop) - 16 :]), 1):
        if stop in (tail := text + tail):
            return count
    return len(stop)
