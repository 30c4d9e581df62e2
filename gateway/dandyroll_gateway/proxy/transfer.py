"""Move bodies of any size in and out, in pieces between which other streams go on, and never wait for ever."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from aiohttp import StreamReader, web

from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.wire.body import PIECE, Pieces, in_pieces
from dandyroll_gateway.wire.errors import ApiError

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
