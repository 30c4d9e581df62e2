"""A request takes its share of its tenant's limits and memory before its body is read, and until it is answered."""

from collections.abc import Callable
from types import TracebackType
from typing import Self

from aiohttp import web

from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.proxy.transfer import REPLY_HEADERS, joined, read_pieces
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller
from dandyroll_policies.tenant import Limits

_OPEN_REQUEST_BYTES = 64_000
"""About what a request takes with no body. Counting it bounds their number too."""


class Ticket:
    """`async with` admits the request, or raises a 429."""

    def __init__(self, http: web.Request, caller: Caller, limits: Limits | None = None) -> None:
        self.caller, self.used_tokens = caller, 0
        self._http, self._gateway, self._tenant, self._limits = http, http.app[GATEWAY], caller.name, limits
        self._bytes = self._reserved_tokens = 0

    async def __aenter__(self) -> Self:
        self.hold(_OPEN_REQUEST_BYTES)
        try:
            if self._limits:
                self._http[REPLY_HEADERS].update(await self._gateway.limiter.admit(self._tenant, self._limits))
        except BaseException:
            self.hold(-self._bytes)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.hold(-self._bytes)
        if self._limits:
            self._gateway.limiter.release(self._tenant, self._reserved_tokens, self.used_tokens)

    def hold(self, size: int) -> None:
        held, limit = self._gateway.held_bytes, self._gateway.config.settings.limits.memory
        if size > 0 and held[self._tenant] + size > limit:
            message = f"Your open requests and unread replies would take more than {limit:,} bytes. Let some finish."
            raise ApiError(429, "too_much_in_flight", message, headers={"retry-after": "1"})
        held[self._tenant] += size
        self._bytes += size

    def room(self, limit: int, too_large: Callable[[int], ApiError], held: int = 0) -> Callable[[int], None]:
        """For a body that grows: a function that is told its size, and holds what that has beyond `held`."""

        def make_room(size: int) -> None:
            nonlocal held
            if size > limit:
                raise too_large(limit)
            if size > held:
                self.hold(size - held)
                held = size

        return make_room

    async def reserve_tokens(self, count: int) -> None:
        if self._limits and self._limits.tokens_per_minute:
            self._http[REPLY_HEADERS].update(await self._gateway.limiter.reserve(self._tenant, self._limits, count))
            self._reserved_tokens = count

    async def read_body(self, limit: int) -> bytes:
        """What the client declares is held at once, so that an upload which cannot fit is refused before it is sent."""
        timeouts, make_room = self._gateway.config.settings.timeouts, self.room(limit, _body_too_large)
        make_room(self._http.content_length or 0)
        try:
            return await joined(await read_pieces(self._http.content, make_room, timeouts.stall, timeouts.idle))
        except TimeoutError:
            message = "The body did not arrive in time."
            raise ApiError(408, "client_timeout", message, headers={"Connection": "close"}) from None


def _body_too_large(limit: int) -> ApiError:
    return ApiError(413, "body_too_large", f"The body is larger than {limit:,} bytes.")
