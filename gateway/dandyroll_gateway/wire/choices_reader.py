"""Chat and completions replies, or their chunks, into tracks."""

from bisect import bisect_right
from collections import defaultdict
from functools import cache
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw, Struct

from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_gateway.wire.tap import Needs, Usage, strict_json
from dandyroll_gateway.wire.track import NO_VALUE, Track

_PROMPT_TAIL = MAX_HISTORY + 16


class Alternative(Struct, gc=False):
    logprob: float | None = None


class Scored(Struct, gc=False):
    logprob: float | None = None
    top_logprobs: list[Alternative] | None = None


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


_decode_replies = msgspec.json.Decoder(list[Reply]).decode
_decode_ids = msgspec.json.Decoder(list[int] | None).decode


def read(payloads: list[bytes], tracks: defaultdict[int, Track], needs: Needs) -> Usage | None:
    """Returns the last usage among them, if any."""
    document = b"[%b]" % b",".join(payloads)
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
            _read_choice(choice, track, needs.alternatives)
            if (message := choice.message) and (message.reasoning or message.reasoning_content or message.tool_calls):
                _find_parts(message, texts()[position], track)
    return usage


def _read_choice(choice: Choice, track: Track, with_alternatives: bool) -> None:
    before = len(track.tokens)
    if choice.token_ids:
        logprobs = choice.logprobs or Logprobs()
        track.add(choice.token_ids, _sampled(logprobs), _alternatives(logprobs) if with_alternatives else None)
        message = choice.delta or choice.message
        track.add_text((message.content if message else choice.text) or "")
    track.finish_reason = choice.finish_reason or track.finish_reason
    if delta := choice.delta:
        if delta.reasoning or delta.reasoning_content:
            track.answer_start = len(track.tokens)
        if delta.tool_calls and track.answer_end is None:
            # The parser held the call's opening tokens back; they lie after the last visible text.
            track.answer_end = max(track.answer_start, track.visible_end)
        if delta.content and choice.token_ids:
            if track.answer_start and track.visible_end < track.answer_start:
                track.answer_start = max(track.answer_start, before)  # past the held-back end of the reasoning
            track.visible_end = len(track.tokens)


def _sampled(logprobs: Logprobs) -> list[float]:
    values = [entry.logprob for entry in logprobs.content] if logprobs.content else logprobs.token_logprobs or []
    return [NO_VALUE if value is None else value for value in values]


def _alternatives(logprobs: Logprobs) -> list[list[float]]:
    if logprobs.content:
        return [[other.logprob or 0.0 for other in entry.top_logprobs or ()] for entry in logprobs.content]
    return [[value or 0.0 for value in (entry or {}).values()] for entry in logprobs.top_logprobs or ()]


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
