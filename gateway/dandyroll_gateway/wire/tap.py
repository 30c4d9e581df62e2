"""A tap stands in a reply: it keeps the tokens, and passes on what the client asked for."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from dandyroll_gateway.wire.sse import EventTooLargeError, Framer, events_in
from dandyroll_gateway.wire.track import Track

Decoded = TypeVar("Decoded")

LARGE = 2 * 10**6
"""A reply or event of more bytes is tapped in another process, since that would hold up other streams."""

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, json.JSONDecodeError, EventTooLargeError, OverflowError)
"""Raised for a reply that cannot be audited, and so is not passed on."""


class Needs(NamedTuple):
    """What the record needs beside ids and log-probabilities."""

    alternatives: bool = False
    prompt: bool = False
    text: bool = False
    """All of it, for served match."""


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int = -1
    completion_tokens: int | None = None


class LargeEventError(Exception):
    """`feed` has left these bytes for `events`, and goes on after them."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces


class Tap:
    """By itself, the tap of a reply that never came."""

    def __init__(self, needs: Needs) -> None:
        self.needs = needs
        self.tracks: defaultdict[int, Track] = defaultdict(partial(Track, needs.text))
        self.usage = Usage()
        self.ended = False
        """The backend said that the reply is over, well or badly."""
        self.failed = False
        self.has_ids = True
        self._framer = Framer()

    def feed(self, data: bytes) -> bytes:
        """Bytes of a stream in, whole events out."""
        if self._framer.pending > LARGE:
            if pieces := self._framer.feed_in_pieces(data):
                raise LargeEventError(pieces)
            return b""
        events = self._framer.feed(data)
        return self._event(events[0]) if len(events) == 1 else b"".join(map(self._event, events))

    def events(self, data: bytes) -> bytes:
        events = events_in(data)
        del data  # perhaps the last hold on many megabytes
        return b"".join(map(self._event, events))

    def whole(self, body: bytes) -> bytes:
        """A reply that is not streamed."""
        raise NotImplementedError

    def _event(self, event: bytes) -> bytes:
        """The event for the client, with its blank line, or nothing."""
        raise NotImplementedError

    def settle(self) -> None:
        """Bring `tracks` and `usage` up to date."""

    def error_event(self, event: bytes) -> bytes:
        """The API's error event, fitted to the events before it."""
        return event


def leniently(decode: Callable[[bytes], Decoded], data: bytes) -> Decoded:
    """Python's JSON writers can emit NaN and -Infinity for a log-probability; those become null."""
    try:
        return decode(data)
    except msgspec.DecodeError:
        return decode(msgspec.json.encode(json.loads(data)))
