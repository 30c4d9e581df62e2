"""The client's end of a streamed reply."""

import asyncio
from contextlib import AbstractContextManager, nullcontext, suppress

from aiohttp import HttpVersion11, web

from dandyroll_gateway.apis.request import GenerationRequest, ModelRequest
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.sse import KEEP_ALIVE, KEEP_ALIVE_SECONDS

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
