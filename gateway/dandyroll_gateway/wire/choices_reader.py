"""Chat and completions replies, or their chunks, into tracks."""

from bisect import bisect_right
from collections import defaultdict
from functools import cache
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw, Struct

from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_gateway.wire.tap import Needs, Usage, strict_json
from dandyroll_gateway.wire.track import Track, Values, padded

_PROMPT_TAIL = MAX_HISTORY + 16


class Alternative(Struct, gc=False):
    logprob: float | None = None


class Scored(Struct, gc=False):
    logprob: float | None = None
    top_logprobs: tuple[Alternative, ...] = ()


class Logprobs(Struct, gc=False):
    content: list[Scored] | None = None  # chat
    token_logprobs: list[float | None] | None = None  # completions
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Message(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Raw] | None = None


class Choice(Struct, gc=False):
    index: int = 0
    delta: Message | None = None
    message: Message | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = Raw()
    finish_reason: str | None = None


class Reply(Struct, gc=False):
    choices: list[Choice] = []
    usage: Usage | None = None
    prompt_token_ids: Raw = Raw()


_NO_LOGPROBS = Logprobs()
_decode_replies = msgspec.json.Decoder(list[Reply]).decode
_decode_ids = msgspec.json.Decoder(list[int] | None).decode


def read(payloads: list[bytes], tracks: defaultdict[int, Track], needs: Needs) -> Usage | None:
    """Returns the last usage among them, if any."""
    document = b"".join((b"[", b",".join(payloads), b"]"))
    try:
        replies = _decode_replies(document)
    except msgspec.DecodeError:
        replies = _decode_replies(document := strict_json(document))
    usage, texts = None, cache(lambda: _token_texts(document))
    for reply in replies:
        usage = reply.usage or usage
        for position, choice in enumerate(reply.choices):
            track = tracks[choice.index]
            if needs.prompt and (prompt := _decode_ids(choice.prompt_token_ids or reply.prompt_token_ids or b"null")):
                track.prompt = prompt[-_PROMPT_TAIL:]
            if tokens := choice.token_ids:
                _read_tokens(choice, tokens, track, needs.alternatives)
            track.finish_reason = choice.finish_reason or track.finish_reason
            if choice.delta:
                _follow_parts(choice.delta, len(tokens or ()), track)
            elif (message := choice.message) and (message.reasoning or message.reasoning_content or message.tool_calls):
                _find_parts(message, texts()[position], track)
    return usage


def _read_tokens(choice: Choice, tokens: list[int], track: Track, with_alternatives: bool) -> None:
    logprobs, message = choice.logprobs or _NO_LOGPROBS, choice.delta or choice.message
    entries = logprobs.content
    sampled = [entry.logprob for entry in entries] if entries else logprobs.token_logprobs or []
    text = message.content if message else choice.text
    track.add(tokens, sampled, _alternatives(logprobs) if with_alternatives else None, text or "")


def _alternatives(logprobs: Logprobs) -> Values:
    if not (entries := logprobs.content):
        return padded([list((entry or {}).values()) for entry in logprobs.top_logprobs or ()])
    values = [other.logprob for entry in entries for other in entry.top_logprobs]
    if len(values) == len(entries) * ALTERNATIVES:
        return values
    return padded([[other.logprob for other in entry.top_logprobs] for entry in entries])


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


def _token_texts(document: bytes) -> list[list[str]]:
    """For each choice of a whole reply."""
    choices = msgspec.json.decode(document)[0]["choices"]
    return [list(map(_text, (choice.get("logprobs") or {}).get("content") or ())) for choice in choices]


def _text(entry: dict[str, Any]) -> str:
    # `token` may be an id, at the client's wish.
    return bytes(entry["bytes"]).decode(errors="replace") if entry.get("bytes") else str(entry.get("token"))


def _find_parts(message: Message, texts: list[str], track: Track) -> None:
    """A whole reply says nothing of which tokens are which, so look for its parts in their text."""
    spelt, ends = "".join(texts), list(accumulate(map(len, texts)))
    reasoning, answer = (message.reasoning or message.reasoning_content or "").strip(), (message.content or "").strip()
    start = max(spelt.find(reasoning[:40]), 0) + len(reasoning)
    if answer:
        start = max(spelt.find(answer[:40], start), start)
    if reasoning:
        track.answer_start = bisect_right(ends, start) if answer or message.tool_calls else len(track.tokens)
    if message.tool_calls:
        track.answer_end = bisect_right(ends, start + len(answer)) if answer else track.answer_start
