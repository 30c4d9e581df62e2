"""Chat and completions replies, or their chunks, into tracks."""

from collections import defaultdict

import msgspec
from msgspec import Raw, Struct

from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_gateway.apis.logprobs import Scored, Spelt, alternatives_of, decode_entries
from dandyroll_gateway.wire.tap import Needs, Usage, leniently
from dandyroll_gateway.wire.track import Track, Values, padded

_PROMPT_TAIL = MAX_HISTORY + 16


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


class Choice(Struct, gc=False):
    index: int = 0
    delta: Message | None = None
    message: Message | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = Raw()
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Reply(Struct, gc=False):
    choices: list[Choice] = []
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
_decode_replies = msgspec.json.Decoder(list[Reply] | Reply).decode
_decode_spelt = msgspec.json.Decoder(_SpeltReply).decode
_decode_ids = msgspec.json.Decoder(list[int] | None).decode
_decode_ranks = msgspec.json.Decoder(dict[str, float | None] | None).decode


def read(payloads: list[bytes], tracks: defaultdict[int, Track], needs: Needs) -> Usage | None:
    """Returns the last usage among them, if any."""
    replies = leniently(_decode_replies, payloads[0] if len(payloads) == 1 else b"[%b]" % b",".join(payloads))
    usage, token_texts = None, _TokenTexts(payloads)
    for reply in replies if isinstance(replies, list) else [replies]:
        usage = reply.usage or usage
        for choice in reply.choices:
            track, tokens, message = tracks[choice.index], choice.token_ids, choice.delta or choice.message
            if needs.prompt and (prompt := _decode_ids(choice.prompt_token_ids or reply.prompt_token_ids or b"null")):
                track.prompt = prompt[-_PROMPT_TAIL:]
            if tokens:
                logprobs = choice.logprobs or _NO_LOGPROBS
                sampled = [entry.logprob for entry in logprobs.content or ()] or logprobs.token_logprobs or []
                track.add(tokens, sampled, _alternatives(logprobs) if needs.alternatives else None)
            if text := message.content if message else choice.text:
                track.add_text(text)
            if needs.text and message and (message.reasoning or message.reasoning_content or message.tool_calls):
                _keep_other_texts(message, track)
            if choice.delta:
                _follow_parts(choice.delta, len(tokens or ()), track)
            elif message and ((reasoning := message.reasoning or message.reasoning_content) or message.tool_calls):
                texts = token_texts.of(choice.index)
                track.find_parts(texts, reasoning or "", text or "", called_tool=bool(message.tool_calls))
            if choice.finish_reason:
                track.finish_reason, stop = choice.finish_reason, choice.stop_reason
                if isinstance(stop, str):
                    track.closing_tokens = _tokens_that_spell(stop, token_texts.of(choice.index))
                else:
                    track.closing_tokens = int(choice.finish_reason in ("stop", "tool_calls"))
    return usage


def _alternatives(logprobs: Logprobs) -> Values:
    if logprobs.content:
        return alternatives_of(logprobs.content)
    entries = decode_entries(logprobs.top_logprobs) or ()
    return padded([list((_decode_ranks(entry) or {}).values()) for entry in entries])


def _keep_other_texts(message: Message, track: Track) -> None:
    track.reasoning_texts.append(message.reasoning or message.reasoning_content or "")
    track.tool_texts += (call.function.arguments or "" for call in message.tool_calls or () if call.function)


def _follow_parts(delta: Message, count: int, track: Track) -> None:
    """`count` tokens came with this delta. A parser holds back the tokens that open and close a part."""
    seen = len(track.tokens)
    if delta.reasoning or delta.reasoning_content:
        track.answer_start = seen
    if delta.tool_calls and track.answer_end is None:
        track.answer_end = max(track.answer_start, track.visible_end)
    if delta.content and count:
        if track.visible_end < track.answer_start:
            track.answer_start = max(track.answer_start, seen - count)
        track.visible_end = seen


class _TokenTexts:
    """Few replies need them, so they are read apart, when first asked for."""

    def __init__(self, payloads: list[bytes]) -> None:
        self._unread = iter(payloads)
        self._texts: dict[int, list[str]] = {}

    def of(self, index: int) -> list[str]:
        for payload in self._unread:
            for choice in leniently(_decode_spelt, payload).choices:
                if logprobs := choice.logprobs:
                    texts = logprobs.tokens or [entry.text for entry in logprobs.content or ()]
                    self._texts.setdefault(choice.index, []).extend(texts)
        return self._texts.get(index, [])


def _tokens_that_spell(stop: str, texts: list[str]) -> int:
    """Counted from the end. Where their texts are not at hand, the most that it can be."""
    tail = ""
    for count, text in enumerate(reversed(texts[-len(stop) - 16 :]), 1):
        if stop in (tail := text + tail):
            return count
    return len(stop)
