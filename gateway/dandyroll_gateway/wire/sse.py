"""Server-sent events, framed on bytes so that the result does not depend on where reads fall."""

MAX_EVENT_BYTES = 256 * 10**6
"""A Responses stream ends with every log-probability in one event: 220 MB for 128,000 tokens with 20 alternatives."""

DATA = b"data: "
END = b"\n\n"
KEEP_ALIVE, KEEP_ALIVE_SECONDS = b": keep-alive" + END, 15.0
"""Load balancers close a stream that is silent for long."""


class EventTooLargeError(ValueError):
    pass


class Framer:
    __slots__ = ("_after_cr", "_partial", "pending")

    def __init__(self) -> None:
        self.pending = 0
        """The size of the event that has begun and not ended."""
        self._partial: list[bytes] = []
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, with LF for line ends and without their blank line."""
        if not self.pending and not self._after_cr and data.endswith(END) and 13 not in data:
            return data[:-2].split(END)
        return events_in(b"".join(self.feed_in_pieces(data)))

    def feed_in_pieces(self, data: bytes) -> list[bytes]:
        """Like `feed`, but return the events in the pieces in which they came, so that a long one is not copied."""
        if not (data := self._without_cr(data)):
            return []
        end = data.rfind(END) + 2
        if end == 1 and not (self._partial and self._partial[-1].endswith(b"\n") and data.startswith(b"\n")):
            self._partial.append(data)
            self.pending += len(data)
            if self.pending > MAX_EVENT_BYTES:
                raise EventTooLargeError
            return []
        pieces, rest = [*self._partial, data[:end]], data[end:]
        self._partial, self.pending = [rest] if rest else [], len(rest)
        return pieces

    def _without_cr(self, data: bytes) -> bytes:
        if not data or not (self._after_cr or 13 in data):
            return data
        start = self._after_cr and data.startswith(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data[start:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def events_in(data: bytes) -> list[bytes]:
    """Split bytes that end with a blank line into events."""
    return data.split(END)[:-1]


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def payload(event: bytes) -> bytes | None:
    """An event's data, or None for a comment such as a keep-alive."""
    lines = [line[5 + line.startswith(DATA) :] for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None
