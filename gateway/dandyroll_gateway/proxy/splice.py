"""Move a stream from a backend to a client without waking a task for each chunk.

Most of what a relayed chunk costs is the wake-up, not the bytes. So while both sides keep up, a
chunk is read, filtered and written inside the event loop's own read callback. The request's task wakes
only when the stream ends or the client falls behind.
"""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from aiohttp import HttpVersion11, ServerDisconnectedError, web

from dandyroll_gateway.proxy.transport import KEEP_ALIVE, KEEP_ALIVE_SECONDS, Upstream

_CLIENT_BUFFER, _LARGE_READ = 64 * 1024, 32 * 1024


class ClientStalledError(ConnectionResetError):
    """The client stopped reading, and was cut off."""


class Splice(asyncio.Protocol):
    """Passes each read of the backend's stream through `feed`, and writes the result to the client."""

    def __init__(self, upstream: Upstream, request: web.Request, feed: Callable[[bytes], bytes]) -> None:
        if request.transport is None:
            raise ConnectionResetError
        self.first_chunk_at = 0.0
        self._upstream, self._content, self._request, self._feed = upstream, upstream.content, request, feed
        self._client = request.transport
        self._chunked = request.version >= HttpVersion11
        plain = upstream.headers.get("Transfer-Encoding") == "chunked" and "Content-Encoding" not in upstream.headers
        self._chunk_end = (b"\n\n\r\n",) if plain else ()
        self._between_chunks, self._reads = False, 0
        self._seconds_unwritten = 0.0
        """About how long the client has been sent nothing."""
        self._stopped: asyncio.Future[Exception | None]
        self._source: asyncio.Transport
        self._parser: asyncio.Protocol

    async def run(self, idle: float) -> None:
        """Stream to the end. After `idle` seconds, a silent backend is a TimeoutError and an unread stream a stall."""
        while True:
            if not self._pass_on():
                await self._wait_for_client(idle)  # meanwhile aiohttp fills its own buffer, then stops reading
            elif self._content.at_eof():
                return
            else:
                await self._stand_in(idle)

    def _pass_on(self) -> bool:
        """Empty aiohttp's buffer, which can make it parse more. Returns whether the client keeps up."""
        keeps_up = self._client.get_write_buffer_size() <= _CLIENT_BUFFER
        while keeps_up and (read := self._content.read_nowait()):
            keeps_up = self._send(read)
        return keeps_up

    def _send(self, read: bytes) -> bool:
        """Filter and write one read. Returns whether the client keeps up."""
        self._reads += 1
        if self._client.is_closing():
            raise ConnectionResetError
        if data := self._feed(read):
            self._client.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
            self._seconds_unwritten = 0
            if not self.first_chunk_at:
                self.first_chunk_at = time.monotonic()
        return self._client.get_write_buffer_size() <= _CLIENT_BUFFER

    async def _wait_for_client(self, idle: float) -> None:
        try:
            async with asyncio.timeout(idle):
                await self._request.writer.drain()
        except TimeoutError:
            self._client.abort()
            raise ClientStalledError from None

    async def _stand_in(self, idle: float) -> None:
        """Take aiohttp's place on the backend's socket, and hand it the reads that need parsing."""
        connection = self._upstream.connection
        if connection.transport is None:
            raise ServerDisconnectedError
        self._source, self._parser = connection.transport, cast(asyncio.Protocol, connection.protocol)
        self._stopped = asyncio.get_running_loop().create_future()
        self._between_chunks = False
        self._source.set_protocol(self)
        try:
            await self._watch(idle)
        finally:
            self._stop()

    async def _watch(self, idle: float) -> None:
        """Wait for `_stop`, and poll for silence, since a timer that each chunk had to reset would cost too much."""
        interval, silence = min(idle / 4, KEEP_ALIVE_SECONDS / 3), 0.0
        while True:
            reads = self._reads
            await asyncio.wait([self._stopped], timeout=interval)
            if self._stopped.done():
                break
            silence = silence + interval if self._reads == reads else 0
            if silence >= idle:
                raise TimeoutError
            self._seconds_unwritten += interval
            # The filter returns whole events, so a comment can go in at any time.
            if self._seconds_unwritten >= KEEP_ALIVE_SECONDS and not self._client.is_closing():
                self._client.write(b"%x\r\n%b\r\n" % (len(KEEP_ALIVE), KEEP_ALIVE) if self._chunked else KEEP_ALIVE)
                self._seconds_unwritten = 0
        if error := self._stopped.result():
            raise error

    def data_received(self, data: bytes) -> None:
        size, _, rest = data.partition(b"\r\n")
        between_chunks, self._between_chunks = self._between_chunks, data.endswith(self._chunk_end)
        try:
            if between_chunks and self._between_chunks and size == b"%x" % (len(rest) - 2):
                # Exactly one HTTP chunk, as nearly every read is. It would leave the parser as it found it.
                going = self._send(rest[:-2])
            else:
                self._parser.data_received(data)
                going = self._pass_on() and not self._content.is_eof()
            if not going:
                self._stop()
            elif len(data) > _LARGE_READ:  # the loop would read megabytes more before any other stream's turn
                self._source.pause_reading()
                asyncio.get_running_loop().call_soon(self._read_on, self._source)
        except Exception as error:
            self._stop(error)

    @staticmethod
    def _read_on(source: asyncio.Transport) -> None:
        if not source.is_closing():
            source.resume_reading()

    def eof_received(self) -> bool | None:
        return self._parser.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop()
        self._parser.connection_lost(exc)

    def _stop(self, error: Exception | None = None) -> None:
        """Give the socket back to aiohttp, and wake the request's task."""
        if self._stopped.done():
            return
        self._source.set_protocol(self._parser)
        self._stopped.set_result(error)
