"""The two ends of a request, the client's and the backend's.

Large bodies move in pieces, so that other streams go on meanwhile, and every wait has a timeout.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import aiohttp
from aiohttp import EofStream, HttpVersion11, StreamReader, web
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, StreamWriter

from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.gateway import ERROR_PAGE, GATEWAY, Gateway
from dandyroll_gateway.ledger.records.record import new_request_id
from dandyroll_gateway.wire.body import PIECE, Pieces, in_pieces
from dandyroll_gateway.wire.errors import ApiError

log = logging.getLogger(__name__)

Headers = dict[str, str]
Cause = Literal["dropped", "unreachable", "overloaded", "logprobs"]
"""Why a backend did not take a request. `logprobs`: it failed on log-probabilities that only the gateway asked for."""

KEEP_ALIVE, KEEP_ALIVE_SECONDS = b": keep-alive\n\n", 15.0
"""Load balancers close a stream that is silent for long."""

_READ_BUFFER = 64 * 1024
_SSE = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Downstream:
    """The client's end of one request."""

    def __init__(self, gateway: Gateway, http: web.Request, api: type[ModelRequest] = ModelRequest) -> None:
        self.gateway, self.http, self.api, self.id = gateway, http, api, new_request_id()
        self.headers: Headers = dict.fromkeys(api.id_headers, self.id)
        """Sent with any reply, including an error."""
        self.trace_headers: Headers = {}
        """Sent to the backend, so that the client's trace goes on there."""
        self.stream: web.StreamResponse | None = None
        """Set once the status and headers of an event stream have gone out."""
        self._announcement: Headers = {}
        """The headers that describe the watermark. They go out only with status 200."""
        self._keep_alive: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def announce(self, announcement: Headers) -> None:
        """Set the headers that describe the watermark. Fails if a keep-alive has already sent different ones."""
        if self.stream is not None and announcement != self._announcement:
            message = "The backend changed after the watermark headers were sent. Send the request again."
            raise ApiError(503, "backend_changed", message)
        self._announcement = announcement

    def keep_alive(self, expected: Callable[[], Headers]) -> None:
        """Send comments while a stream waits to begin. `expected` gives the announcement if none is made by then."""

        async def send_comments() -> None:
            with suppress(ConnectionError):
                while True:
                    self._announcement = self._announcement or expected()
                    if self._announcement:
                        await (await self._begun()).write(KEEP_ALIVE)
                    await asyncio.sleep(KEEP_ALIVE_SECONDS)

        def start() -> None:
            self._keep_alive = asyncio.create_task(send_comments())

        self._keep_alive = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, start)

    def stop_keep_alive(self) -> None:
        if self._keep_alive:
            self._keep_alive.cancel()
            self._keep_alive = None

    async def begin_stream(self) -> web.StreamResponse:
        self.stop_keep_alive()
        return await self._begun()

    async def _begun(self) -> web.StreamResponse:
        if self.stream is None:
            self.stream = web.StreamResponse(headers=_SSE | self.headers | self._announcement)
            if self.http.version < HttpVersion11:  # only closing the connection can end the reply
                self.stream.force_close()
            await self.stream.prepare(self.http)
        return self.stream

    def response(self, status: int, body: bytes, content_type: str = "application/json") -> web.Response:
        """Make the response for a reply that is not streamed."""
        headers = self.headers | {"Content-Type": content_type} | (self._announcement if status == 200 else {})
        return web.Response(status=status, body=body, headers=headers)

    async def fail(self, cause: Exception) -> web.StreamResponse:
        """Answer with an error in the API's shape: as an event if the stream has begun, else with a status."""
        self.stop_keep_alive()
        error = _api_error(cause, self.id)
        cause.__traceback__ = None  # its frames hold the request's body, in a cycle that would wait for the collector
        self.gateway.metrics.count_refusal(error)
        if self.stream is not None:
            with suppress(ConnectionError):
                await self.stream.write(self.api.error_event(error))
            return self.stream
        if (render := self.http.app.get(ERROR_PAGE)) and (page := await render(self.http, error)) is not None:
            page.headers.update(self.headers)
            return page
        self.headers.update(error.headers)
        return self.response(error.status, self.api.error_body(error))


def _api_error(cause: Exception, request_id: str) -> ApiError:
    if isinstance(cause, ApiError):
        return cause
    if isinstance(cause, web.HTTPException):
        return ApiError(cause.status, cause.reason.lower().replace(" ", "_"), f"{cause.reason}.")
    if isinstance(cause, web.RequestPayloadError):
        message = "The body does not match its Content-Encoding or Transfer-Encoding."
        return ApiError(400, "invalid_body", message, headers={"Connection": "close"})
    log.error("a request failed", exc_info=cause, extra={"fields": {"id": request_id}})
    return ApiError(500, "internal_error", "The gateway failed. Its log has the cause, under this request's id.")


async def send_large(http: web.Request, response: web.StreamResponse) -> web.StreamResponse:
    """Write a response now, with timeouts, if it is large. aiohttp would wait for a stalled reader for ever."""
    if type(response) is not web.Response or not isinstance(response.body, bytes) or len(response.body) <= PIECE:
        return response
    stream = web.StreamResponse(status=response.status, headers=response.headers)
    stream.content_length = len(response.body)
    with suppress(ConnectionError):  # the client left
        await stream.prepare(http)
        await write(http, stream, response.body)
    return stream


async def write(http: web.Request, stream: web.StreamResponse, data: bytes) -> None:
    """Write to a client. Raises ConnectionError if it leaves, or is cut off for not reading."""
    gateway = http.app[GATEWAY]
    timeouts = gateway.config.settings.timeouts
    try:
        async with asyncio.timeout(timeouts.idle):
            for piece in in_pieces(data):
                async with asyncio.timeout(timeouts.stall):
                    await stream.write(piece)
                await asyncio.sleep(0)
    except aiohttp.ClientError:  # aiohttp's word for a closed socket, which callers would take for the backend's
        raise ConnectionResetError from None
    except TimeoutError:
        gateway.metrics.count_error("client_timeout")
        if http.transport:
            http.transport.abort()
        raise ConnectionResetError from None


class NotTakenError(Exception):
    """The backend gave no usable reply and the client has had none of it, so the request can be sent again."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Upstream(NamedTuple):
    """The backend's end of one request, once the reply's headers have come. It must be closed."""

    status: int
    headers: Mapping[str, str]
    content: StreamReader
    connection: Connection

    def close(self) -> None:
        """Return the connection to the pool, or close it if the reply was not read. That aborts the generation."""
        if self.content.at_eof():
            self.connection.release()
        else:
            self.connection.close()


async def post(session: aiohttp.ClientSession, target: aiohttp.ClientRequest, body: Pieces, more: Headers) -> Upstream:
    """Send a body to a backend once, with the headers of `target` and `more`.

    This uses the session's pool and aiohttp's writer and parser directly. `session.post` would build a request, a
    response and a task each time, which is a tenth of all that a request costs the gateway.
    """
    if session.closed or not session.connector:
        raise NotTakenError("unreachable")
    try:
        connection = await session.connector.connect(target, [], session.timeout)
    except (aiohttp.ClientError, OSError):
        raise NotTakenError("unreachable") from None
    try:
        protocol, headers = connection.protocol, target.headers.copy()
        assert protocol is not None
        protocol.set_response_params(read_until_eof=True, read_bufsize=_READ_BUFFER)
        headers.update(more)
        headers["Content-Length"] = str(sum(map(len, body)))
        writer = StreamWriter(protocol, asyncio.get_running_loop())
        await writer.write_headers(f"POST {target.url.raw_path_qs} HTTP/1.1", headers)
        try:
            for piece in body:
                await writer.write(piece)
                if len(body) > 1:
                    await asyncio.sleep(0)
        except ConnectionError:  # it may have answered already, such as with a 413
            protocol.force_close()
        head, content = await protocol.read()
        while head.code < 200:
            head, content = await protocol.read()
        if head.code in (401, 502, 503) or head.code // 100 == 3:
            raise NotTakenError("overloaded" if head.code == 503 else "unreachable")
        return Upstream(head.code, head.headers, content, connection)
    except BaseException as error:
        connection.close()
        if isinstance(error, aiohttp.ClientError | HttpProcessingError | EofStream | OSError):
            raise NotTakenError("dropped") from None
        raise


async def joined(pieces: list[bytes]) -> bytes:
    """Join a body's pieces without holding up the event loop."""
    large = sum(map(len, pieces)) > 4 * PIECE  # then `join` releases the GIL
    return await asyncio.to_thread(b"".join, pieces) if large else b"".join(pieces)
