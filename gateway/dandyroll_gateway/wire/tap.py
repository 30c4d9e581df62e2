"""A tap stands in a reply: it keeps the tokens, and passes on what the client asked for."""

import json
from collections import defaultdict
from typing import NamedTuple

import msgspec

from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.sse import END, EventTooLargeError, Framer
from dandyroll_gateway.wire.track import Track


class Needs(NamedTuple):
    """What the record needs beside ids and log-probabilities."""

    alternatives: bool = False
    prompt: bool = False


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int = -1
    completion_tokens: int | None = None


UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, json.JSONDecodeError, EventTooLargeError, OverflowError)
"""Raised for a reply that cannot be audited, and so is not passed on."""


class Tap:
    """By itself, the tap of a reply that never came."""

    def __init__(self, needs: Needs) -> None:
        self.needs = needs
        self.tracks: defaultdict[int, Track] = defaultdict(Track)
        self.usage = Usage()
        self.ended = False
        """The backend said that the reply is over, well or badly."""
        self.failed = False
        self.identified = True
        """False where the backend gave log-probabilities but no ids."""
        self._framer = Framer()

    def feed(self, data: bytes) -> bytes:
        """Bytes of a stream in, whole events out."""
        events = self._framer.feed(data)
        return self._event(events[0]) if len(events) == 1 else b"".join(map(self._event, events))

    def whole(self, body: bytes) -> bytes:
        """A reply that is not streamed."""
        raise NotImplementedError

    def _event(self, event: bytes) -> bytes:
        """The event for the client, with its blank line, or nothing."""
        raise NotImplementedError

    def settle(self) -> None:
        """Bring `tracks` and `usage` up to date."""

    def error_event(self, error: ApiError) -> bytes:
        return b"data: " + error.body + END + b"data: [DONE]" + END


def strict_json(data: bytes) -> bytes:
    """Python's JSON writers can emit NaN and -Infinity for a log-probability; those become null."""
    return msgspec.json.encode(json.loads(data)) if b"NaN" in data or b"Infinity" in data else data
