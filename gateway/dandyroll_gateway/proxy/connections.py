"""A connection on which no one has authenticated may not stay open in silence."""

import math
import time
from collections.abc import Iterable

from aiohttp.web import RequestHandler


class Connections:
    def __init__(self) -> None:
        self._trusted: set[RequestHandler] = set()
        self._silent_since: dict[RequestHandler, float] = {}

    def trust(self, connection: RequestHandler) -> None:
        self._trusted.add(connection)

    def note(self, connection: RequestHandler, *, busy: bool) -> None:
        self._silent_since[connection] = math.inf if busy else time.monotonic()

    def close_silent(self, connections: Iterable[RequestHandler], patience: float) -> int:
        """Forgets those that are not among `connections`, and returns how many it closed."""
        now, still_open = time.monotonic(), set(connections)
        self._trusted &= still_open
        self._silent_since = {each: self._silent_since.get(each, now) for each in still_open - self._trusted}
        overdue = [each.transport for each, since in self._silent_since.items() if now - since > patience]
        for transport in filter(None, overdue):
            transport.abort()
        return len(overdue)
