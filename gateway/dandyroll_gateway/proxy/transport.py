"""Move bodies and event streams between client and backend, in pieces and never waiting for ever."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Literal, NamedTuple

import aiohttp
from aiohttp import HttpVersion11, StreamReader, web

from dandyroll_gateway.apis.request import GenerationRequest, ModelRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.wire.body import PIECE, Pieces, encode_in_pieces, in_pieces
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.sse import KEEP_ALIVE, KEEP_ALIVE_SECONDS

REQUEST_ID = web.RequestKey("request_id", str)
REPLY_HEADERS = web.RequestKey("reply_headers", dict[str, str])
"""For whichever reply the request gets."""
ERROR_BODY: web.RequestKey[Callable[[ApiError], bytes]] = web.RequestKey("error_body")
"""Set where errors do not have OpenAI's shape."""


async def read_pieces(content: StreamReader, grew: Callable[[int], None], pause: float, total: float) -> list[bytes]:
    """`grew` is told the size so far. Raises TimeoutError after a `pause`, or when `total` seconds are over."""
    pieces, size, deadline = [], 0, time.monotonic() + total
    while not content.at_eof():
        if not (piece := content.read_nowait()):
            async with asyncio.timeout(min(pause, deadline - time.monotonic())):
                piece = await content.readany()
        elif size > PIECE:  # a compressed body unpacks without ever waiting
            await asyncio.sleep(0)
        pieces.append(piece)
        grew(size := size + len(piece))
    return pieces


async def joined(pieces: list[bytes]) -> bytes:
    large = sum(map(len, pieces)) > 4 * PIECE  # then `join` lets go of the interpreter
    return await asyncio.to_thread(b"".join, pieces) if large else b"".join(pieces)


async def one_by_one(pieces: Pieces) -> AsyncIterator[bytes | memoryview]:
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)


async def deliver(http: web.Request, reply: web.StreamResponse) -> web.StreamResponse:
    """Send a large reply now, while it still counts as its tenant's. aiohttp would wait for its reader for ever."""
    if not (type(reply) is web.Response and isinstance(reply.body, bytes) and len(reply.body) > PIECE):
        return reply
    stream = web.StreamResponse(status=reply.status, headers=reply.headers)
    stream.content_length = len(reply.body)
    with suppress(ConnectionError):  # the client left
        await stream.prepare(http)
        await write(http, stream, reply.body)
    return stream


async def write(http: web.Request, stream: web.StreamResponse, data: bytes) -> None:
    """Raises ConnectionError if the client leaves, or is cut off for not reading."""
    gateway = http.app[GATEWAY]
    timeouts = gateway.config.settings.timeouts
    try:
        async with asyncio.timeout(timeouts.idle):
            async for piece in one_by_one(in_pieces(data)):
                async with asyncio.timeout(timeouts.stall):
                    await stream.write(piece)
    except TimeoutError:
        gateway.metrics.count_error("client_timeout")
        if http.transport:
            http.transport.abort()
        raise ConnectionResetError from None


Cause = Literal["dropped", "unreachable", "overloaded", "logprobs", "wording"]
"""The last two are of our making: log-probabilities that only the gateway asked for, and a translated request."""


class Failure(NamedTuple):
    backend: Backend
    cause: Cause


class NotTakenError(Exception):
    """The backend generated nothing and the client has had nothing, so the request can be sent again."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


def stopped() -> ApiError:
    return ApiError(503, "gateway_stopped", "The gateway shut down before the reply was complete.")


async def post(
    session: aiohttp.ClientSession, backend: Backend, path: str, fields: Mapping[str, Any], headers: dict[str, str]
) -> aiohttp.ClientResponse:
    if session.closed:
        raise stopped()
    pieces, headers = encode_in_pieces(fields), backend.headers | headers
    if len(pieces) > 1:
        headers["Content-Length"] = str(sum(map(len, pieces)))
    data = one_by_one(pieces) if len(pieces) > 1 else aiohttp.BytesPayload(pieces[0], content_type="application/json")
    cause: Cause
    try:
        response = await session.request(
            "POST", backend.url_of(path), data=data, headers=headers, ssl=backend.tls, allow_redirects=False
        )
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        cause = "unreachable"
    except aiohttp.ClientError:
        cause = "dropped"
    else:
        if response.status not in (401, 502, 503) and response.status // 100 != 3:
            return response
        cause = "overloaded" if response.status == 503 else "unreachable"
        response.close()
    if session.closed:
        raise stopped()
    backend.suspect()
    raise NotTakenError(cause)


_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """It begins with the backend's reply, or sooner if that takes so long that a load balancer might give up."""

    def __init__(self, http: web.Request, request: GenerationRequest) -> None:
        self.reply = web.StreamResponse(headers=_HEADERS)
        if http.version < HttpVersion11:  # only the connection's end can end the reply
            self.reply.force_close()
        self._http, self._request = http, request

    def __enter__(self) -> None:
        self._http[EVENT_STREAM], self._waiting = self, asyncio.create_task(self._keep_alive())

    def __exit__(self, *_: object) -> None:
        self._waiting.cancel()
        if not self.reply.prepared:
            del self._http[EVENT_STREAM]

    async def _keep_alive(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self.reply.prepare(self._http)
                await self.reply.write(KEEP_ALIVE)

    async def begin(self) -> web.StreamResponse:
        self._waiting.cancel()
        await self.reply.prepare(self._http)
        return self.reply

    async def end_with(self, error: ApiError) -> web.StreamResponse:
        """For an error that came after the status had gone out."""
        with suppress(ConnectionError):
            await self.reply.write(self._request.error_event(error))
        return self.reply


EVENT_STREAM: web.RequestKey[EventStream] = web.RequestKey("event_stream", EventStream)


def kept_alive(http: web.Request, request: ModelRequest) -> AbstractContextManager[object]:
    """Gives a request for a stream its EVENT_STREAM."""
    generation = request.generation
    return EventStream(http, generation) if generation and generation.stream else nullcontext()
