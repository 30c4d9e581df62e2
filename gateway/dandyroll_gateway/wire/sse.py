"""Server-sent events, framed on bytes so that the result does not depend on where reads fall."""

MAX_EVENT_BYTES = 64 * 10**6
"""The ids of a million-token prompt take 7 MB."""

DATA = b"data: "
END = b"\n\n"


class EventTooLargeError(ValueError):
    pass


class Framer:
    __slots__ = ("_after_cr", "_partial")

    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes, with LF for line ends and without their blank line."""
        if self._after_cr or 13 in data:
            data = self._without_cr(data)
        if partial := self._partial:
            searched = len(partial) - 1
            partial += data
            if partial.find(END, searched) < 0:
                if len(partial) > MAX_EVENT_BYTES:
                    raise EventTooLargeError
                return []
            data = bytes(partial)
            partial.clear()
        events = data.split(END)
        if rest := events.pop():
            partial += rest
        return events

    def _without_cr(self, data: bytes) -> bytes:
        if not data:
            return data
        start = self._after_cr and data.startswith(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data[start:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def payload(event: bytes) -> bytes | None:
    """An event's data, or None for a comment such as a keep-alive."""
    lines = [line[5:].removeprefix(b" ") for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None
