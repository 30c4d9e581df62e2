"""A response filter keeps a reply's tokens for the record, and passes on only what the client asked for.

Each API has its own subclass. What they share is here: cutting a stream into server-sent events, and taking the
plugin's side channel out of a reply.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from dandyroll_engine.side_channel import COMMENT, Piece
from dandyroll_gateway.wire.tokens import Choice, Usage, joined

Decoded = TypeVar("Decoded")

LARGE = 2 * 10**6
"""A reply or event of more bytes is filtered in another process, since that would hold up other streams."""
MAX_EVENT_BYTES = 256 * 10**6
"""A Responses stream ends with every log-probability in one event: 220 MB for 128,000 tokens with 20 alternatives."""
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, json.JSONDecodeError, OverflowError)
"""Raised for a reply that cannot be audited, and so is not passed on."""

DATA, DONE, END = b"data: ", b"[DONE]", b"\n\n"
_CR, _LF = b"\r\n"
_decode_piece = msgspec.json.Decoder(Piece).decode


class Capture(NamedTuple):
    """How a reply's tokens reach the gateway, and what the record needs beside their ids and log-probabilities."""

    alternatives: int | None = None
    """How many alternatives come with each log-probability in the reply; None for no log-probabilities."""
    side_channel: bool = False
    """The ids and log-probabilities come beside the reply."""
    keeps_alternatives: bool = False
    keeps_prompt: bool = False
    keeps_text: bool = False
    """All of the text is needed, for served match or to find its parts among the side channel's tokens."""
    fingerprint: str | None = None
    """The backend's `system_fingerprint`."""
    prelude: bytes | None = None
    """The backend's reply to `GenerationRequest.prelude`."""


class ResponseFilter:
    """Base class. Also used when the backend sent nothing."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.choices: defaultdict[int, Choice] = defaultdict(partial(Choice, capture.keeps_text))
        self.usage = Usage()
        self.ended = False
        """The backend said that the reply is over, well or badly."""
        self.failed = False
        self.has_ids = True
        self._framer, self._closed = Framer(), False
        self._pieces: defaultdict[int, list[Piece]] = defaultdict(list)

    def feed(self, data: bytes) -> bytes:
        """Take the next bytes of a stream, and return the whole events for the client."""
        event, _, rest = data.partition(b"\n")
        if rest == b"\n" and self._framer.between_events and event.startswith(DATA) and _CR not in event:
            return self._event(event, event[6:])  # exactly one event, as nearly every read is
        return b"".join(map(self._filtered, self._framer.feed(data)))

    def events(self, data: bytes) -> bytes:
        """Filter the bytes of a LargeEventError."""
        events = data.split(END)[:-1]
        del data  # perhaps the last hold on many megabytes
        return b"".join(map(self._filtered, events))

    def whole(self, body: bytes) -> bytes:
        """Filter a reply that is not streamed. Any pieces of the side channel are in front of its JSON."""
        start = 0
        while body.startswith(COMMENT, start) and (end := body.find(b"\n", start)) > 0:
            self._add_piece(memoryview(body)[start:end])
            start = end + len(END)
        body = body[start:]
        reply = self._whole(body)
        self.close()  # now, while this may be in a process of its own
        return reply

    def close(self) -> None:
        """Complete `choices` and `usage`, since nothing more will come."""
        if self._closed:
            return
        self._closed = True
        try:
            self._settle()
        finally:
            if self.capture.side_channel:
                self._take_side_channel()

    def error_event(self, event: bytes) -> bytes:
        """Fit the API's error event to the events before it."""
        return event

    def _filtered(self, event: bytes) -> bytes:
        if event.startswith(DATA) and _LF not in event:
            return self._event(event, event[6:])
        if event.startswith(COMMENT):
            self._add_piece(event)
            return b""
        data = payload(event)
        return event + END if data is None else self._event(event, data)

    def _add_piece(self, comment: bytes | memoryview) -> None:
        piece = _decode_piece(comment[len(COMMENT) :])
        self._pieces[piece.index].append(piece)

    def _take_side_channel(self) -> None:
        pieces = [joined(self._pieces.pop(index)) for index in list(self._pieces)]
        self.has_ids = bool(pieces) or not self.ended
        for piece in pieces:
            self.choices[piece.index].take_tokens(piece)
        if pieces and self.usage.completion_tokens is None:
            all_ended = all(piece.closing_tokens is not None for piece in pieces)
            tokens = sum(piece.count for piece in pieces)
            self.usage = Usage(pieces[0].prompt_tokens or -1, tokens if all_ended else None)

    def _whole(self, body: bytes) -> bytes:
        """Read a reply's JSON, and return the client's."""
        raise NotImplementedError

    def _event(self, event: bytes, data: bytes) -> bytes:
        """Read an event that has this data. Returns any events for the client, each with its blank line."""
        raise NotImplementedError

    def _settle(self) -> None:
        """Bring `choices` and `usage` up to date."""


class LargeEventError(Exception):
    """Raised by `feed` for a LARGE event. Pass its joined pieces to `ResponseFilter.events`, then go on feeding."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces


class Framer:
    """Cuts a stream into server-sent events. It works on bytes, so the result does not depend on where reads fall."""

    def __init__(self) -> None:
        self.between_events = True
        self._partial: list[bytes] = []
        """The pieces of the event that has begun and not ended."""
        self._partial_bytes, self._after_cr = 0, False

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that `data` completes, with LF for line ends and without their blank line."""
        self.between_events = False
        if data and (self._after_cr or _CR in data):
            start, self._after_cr = self._after_cr and data.startswith(b"\n"), data.endswith(b"\r")
            data = data[start:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not data:
            return []
        end = data.rfind(END) + 2  # 1 if `data` holds no blank line, though it may complete one
        if end == 1 and not (self._partial and self._partial[-1].endswith(b"\n") and data.startswith(b"\n")):
            self._partial.append(data)
            self._partial_bytes += len(data)
            if self._partial_bytes > MAX_EVENT_BYTES:
                raise OverflowError("an event does not end")
            return []
        pieces, is_large, rest = [*self._partial, data[:end]], self._partial_bytes > LARGE, data[end:]
        self._partial, self._partial_bytes = [rest] if rest else [], len(rest)
        self.between_events = not (rest or self._after_cr)
        if is_large:
            raise LargeEventError(pieces)
        return b"".join(pieces).split(END)[:-1]


def payload(event: bytes) -> bytes | None:
    """Return an event's data, or None for a comment such as a keep-alive."""
    lines = [line[5 + line.startswith(DATA) :] for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def leniently(decode: Callable[[bytes], Decoded], data: bytes) -> Decoded:
    """Decode JSON in which a log-probability may be NaN or -Infinity, as Python writes them. Those become null."""
    try:
        return decode(data)
    except msgspec.DecodeError:
        return decode(msgspec.json.encode(json.loads(data)))
