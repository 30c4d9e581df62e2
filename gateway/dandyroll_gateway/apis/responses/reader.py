"""A response, or an event of its stream, into a track.

vLLM sends the ids only with the finished response. Its streams carry log-probabilities for visible
text alone, and a reply with no text has none. What cannot be paired with its token counts as unknown.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Raw

from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_gateway.apis.logprobs import Scored, Spelt, alternatives_of, decode_entries
from dandyroll_gateway.wire.body import decode_fields
from dandyroll_gateway.wire.tap import Needs
from dandyroll_gateway.wire.track import Track

Json = dict[str, Any]


class _RawMessage(msgspec.Struct):
    """gpt-oss sends messages of another kind, without tokens."""

    message: str = ""
    tokens: list[int] | None = None


_decode_scored = msgspec.json.Decoder(list[Scored] | None).decode
_decode_spelt = msgspec.json.Decoder(list[Spelt] | None).decode
_decode_messages = msgspec.json.Decoder(list[_RawMessage] | None).decode


def opened(data: bytes | Raw) -> Json:
    """With the fields that are read decoded. The others, log-probabilities among them, stay bytes."""
    fields: Json = decode_fields(data)
    for name in fields.keys() & _OPENERS.keys():
        fields[name] = _OPENERS[name](fields[name])
    return fields


def _opened_items(data: Raw) -> list[Json] | Raw:
    """A tool's `output` can also be a text, or null."""
    return [opened(item) for item in decode_entries(data) or ()] if memoryview(data)[0] == ord("[") else data


_OPENERS: dict[str, Callable[[Raw], Any]] = {
    **dict.fromkeys(("response", "item", "part"), opened),
    **dict.fromkeys(("output", "content"), _opened_items),
    **dict.fromkeys(("type", "status", "delta", "text", "usage", "output_index"), msgspec.json.decode),
}


def listed(holder: Json, name: str) -> list[Json]:
    items = holder.get(name)
    return items if isinstance(items, list) else []


def text_parts(items: Iterable[Json]) -> list[Json]:
    return [part for item in items if item.get("type") == "message" for part in listed(item, "content")]


class Reader:
    def __init__(self, needs: Needs, *, streamed: bool) -> None:
        self.seen = Track(needs.text)
        """The log-probabilities so far, under stand-in ids."""
        self._needs, self._streamed = needs, streamed
        self._first_gap: int | None = None
        """A character of several tokens comes with the log-probability of its last alone."""

    def read_delta(self, event: Json) -> None:
        if self._first_gap is None and not event.get("delta", "").isascii():
            self._first_gap = len(self.seen.tokens)
        self._note(event)
        self.seen.add_text(event.get("delta", ""))

    def _note(self, holder: Json) -> None:
        entries, count = _decode_scored(holder.get("logprobs", b"null")) or [], len(self.seen.tokens)
        stand_ins, sampled = list(range(count, count + len(entries))), [entry.logprob for entry in entries]
        self.seen.add(stand_ins, sampled, alternatives_of(entries) if self._needs.alternatives else None)

    def read_response(self, response: Json, track: Track) -> bool:
        """Returns whether it had the tokens' ids. If not, the track has stand-ins."""
        output, usage = listed(response, "output"), response.get("usage") or {}
        parts, kinds = text_parts(output), {item.get("type") for item in output}
        for part in () if self._streamed else parts:
            self._note(part)
        messages = _decode_messages(response.get("output_messages", b"null")) or []
        ids = [token for message in messages for token in message.tokens or ()]
        tokens = ids or list(range(usage.get("output_tokens") or len(self.seen.tokens)))
        stopped = response.get("status") == "completed"

        paired = self._paired(len(tokens), only_text=kinds == {"message"}, stopped=stopped)
        track.tokens.fromlist(tokens[:paired])
        track.logprobs = self.seen.logprobs[:paired]
        track.alternatives = self.seen.alternatives[: paired * ALTERNATIVES]
        track.add(tokens[paired:], [], [] if self._needs.alternatives else None)
        track.add_text(answer := "".join(part.get("text", "") for part in parts))
        for item in output if self._needs.text else ():
            if item.get("type") == "reasoning":
                track.reasoning_texts += (part.get("text", "") for part in listed(item, "content"))
            track.tool_texts += (str(msgspec.json.decode(item[name])) for name in item.keys() & {"arguments", "input"})
        if self._needs.prompt:
            prompts = _decode_messages(response.get("input_messages", b"null")) or ()
            track.prompt = [token for message in prompts for token in message.tokens or ()][-2 * MAX_HISTORY :]

        track.answer_start = (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0
        if called_tool := bool(kinds - {"message", "reasoning"}):
            track.answer_end = track.answer_start + self._answer_tokens(track, parts, answer, messages)
        track.finish_reason = "length" if not stopped else "tool_calls" if called_tool else "stop"
        track.closing_tokens = int(stopped)
        return bool(ids)

    def _paired(self, count: int, *, only_text: bool, stopped: bool) -> int:
        """How many of the first log-probabilities surely belong to the first tokens."""
        seen = len(self.seen.tokens)
        if count == seen:
            return seen
        if count < seen or not only_text:
            return 0
        if self._first_gap is not None:
            return self._first_gap
        return seen if stopped and count == seen + 1 else 0  # a stream says nothing of the end-of-text token

    def _answer_tokens(self, track: Track, parts: list[Json], answer: str, messages: list[_RawMessage]) -> int:
        """Of the text that stands before a tool call. Without log-probabilities, its share of the characters."""
        if not answer:
            return 0
        if self._streamed and self.seen.tokens:
            return len(self.seen.tokens)
        texts = [entry.text for part in parts for entry in _decode_spelt(part.get("logprobs", b"null")) or ()]
        if len(texts) == len(track.tokens):
            located = Track()
            located.find_parts(texts[track.answer_start :], "", answer, called_tool=True)
            return located.answer_end or 0
        characters = sum(len(message.message) for message in messages)
        return len(track.tokens) * len(answer) // characters if characters else len(texts)
