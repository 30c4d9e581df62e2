"""A response filter keeps a reply's tokens for the record, and passes on only what the client asked for."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from dandyroll_engine.side_channel import COMMENT
from dandyroll_gateway.wire.sse import EventTooLargeError, Framer, events_in
from dandyroll_gateway.wire.tokens import SideChannel, TokenBuffer

Decoded = TypeVar("Decoded")

LARGE = 2 * 10**6
"""A reply or event of more bytes is filtered in another process, since that would hold up other streams."""

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, json.JSONDecodeError, EventTooLargeError, OverflowError)
"""Raised for a reply that cannot be audited, and so is not passed on."""


class RecordNeeds(NamedTuple):
    """What the record needs beside ids and log-probabilities."""

    alternatives: bool = False
    prompt: bool = False
    text: bool = False
    """All of the text, for served match or to find its parts among the side channel's tokens."""
    side_channel: bool = False
    """The ids and log-probabilities come beside the reply."""


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int = -1
    completion_tokens: int | None = None


class LargeEventError(Exception):
    """Raised by `feed` for a very large event. Pass its pieces to `events`, and then go on feeding."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces


class ResponseFilter:
    """Base class. Also used when the backend sent nothing."""

    def __init__(self, needs: RecordNeeds) -> None:
        self.needs = needs
        self.buffers: defaultdict[int, TokenBuffer] = defaultdict(partial(TokenBuffer, needs.text))
        self.usage = Usage()
        self.ended = False
        """The backend said that the reply is over, well or badly."""
        self.failed = False
        self.has_ids = True
        self._framer, self._side_channel, self._awaits_tokens = Framer(), SideChannel(), needs.side_channel

    def feed(self, data: bytes) -> bytes:
        """Take the next bytes of a stream, and return the whole events for the client."""
        if self._framer.pending > LARGE:
            if pieces := self._framer.feed_in_pieces(data):
                raise LargeEventError(pieces)
            return b""
        events = self._framer.feed(data)
        if len(events) == 1 and not events[0].startswith(COMMENT):
            return self._event(events[0])
        return b"".join(map(self._event_or_piece, events))

    def events(self, data: bytes) -> bytes:
        """Filter bytes that are known to be whole events."""
        events = events_in(data)
        del data  # perhaps the last hold on many megabytes
        return b"".join(map(self._event_or_piece, events))

    def whole(self, body: bytes) -> bytes:
        """Filter a reply that is not streamed."""
        body = self._side_channel.taken_from(body)
        reply = self._whole(body)
        self.close()  # now, while this may be in a process of its own
        return reply

    def close(self) -> None:
        """Finish the buffers, since nothing more will come."""
        try:
            self.settle()
        finally:
            if self._awaits_tokens:
                self._take_tokens()

    def _take_tokens(self) -> None:
        choices, self._awaits_tokens = self._side_channel.take(), False
        self.has_ids = bool(choices) or not self.ended
        for choice in choices:
            self.buffers[choice.index].take_tokens(choice)
        if choices and self.usage.completion_tokens is None:
            all_ended = all(choice.closing_tokens is not None for choice in choices)
            tokens = sum(choice.count for choice in choices)
            self.usage = Usage(choices[0].prompt_tokens or -1, tokens if all_ended else None)

    def _event_or_piece(self, event: bytes) -> bytes:
        if not event.startswith(COMMENT):
            return self._event(event)
        self._side_channel.add(event)
        return b""

    def _whole(self, body: bytes) -> bytes:
        raise NotImplementedError

    def _event(self, event: bytes) -> bytes:
        """The event for the client, with its blank line, or nothing."""
        raise NotImplementedError

    def settle(self) -> None:
        """Bring `buffers` and `usage` up to date."""

    def error_event(self, event: bytes) -> bytes:
        """Fit the API's error event to the events before it."""
        return event


def leniently(decode: Callable[[bytes], Decoded], data: bytes) -> Decoded:
    """Python's JSON writers can emit NaN and -Infinity for a log-probability; those become null."""
    try:
        return decode(data)
    except msgspec.DecodeError:
        return decode(msgspec.json.encode(json.loads(data)))
