"""What the routes of one worker share, and the authentication of their callers."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.web import RequestHandler

from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.identity import identify
from dandyroll_gateway.jobs import Jobs
from dandyroll_gateway.ledger.writer import Writer
from dandyroll_gateway.limiter import Limiter
from dandyroll_gateway.recorder import Recorder
from dandyroll_gateway.telemetry import Metrics, Traces
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config

log = logging.getLogger(__name__)


class Connections:
    """Finds idle connections on which nobody has authenticated, since those could be opened without limit."""

    def __init__(self) -> None:
        self._trusted: set[RequestHandler] = set()
        self._silent_since: dict[RequestHandler, float] = {}

    def trust(self, connection: RequestHandler) -> None:
        self._trusted.add(connection)

    def note(self, connection: RequestHandler, *, busy: bool) -> None:
        self._silent_since[connection] = math.inf if busy else time.monotonic()

    def close_silent(self, connections: Iterable[RequestHandler], patience: float) -> int:
        """Close the untrusted connections that have been idle for `patience` seconds, and return how many."""
        now, still_open = time.monotonic(), set(connections)
        self._trusted &= still_open
        self._silent_since = {each: self._silent_since.get(each, now) for each in still_open - self._trusted}
        overdue = [each.transport for each, since in self._silent_since.items() if now - since > patience]
        for transport in filter(None, overdue):
            transport.abort()
        return len(overdue)


class Gateway:
    """The state of one worker. Every route reaches it as `request.app[GATEWAY]`."""

    def __init__(self, config: Config, redis_url: str) -> None:
        settings = config.settings
        self.config, self.redis_url = config, redis_url
        self.draining = False
        self.in_flight = 0
        self.held_bytes: Counter[str] = Counter()
        """The memory that each tenant's open requests have reserved."""
        self.connections, self.fleet, self.limiter = Connections(), Fleet(), Limiter(redis_url)
        self.jobs = Jobs()
        self.writer = Writer(redis_url, config.folder, settings)
        self.metrics = Metrics(self.fleet, self.writer, config)
        self.session = aiohttp.ClientSession(
            # vLLM closes an idle connection after 5 s.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=settings.timeouts.connect),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self.recorder = Recorder(self.writer, self.metrics, self.session)
        self.traces = Traces(self.fleet, stopped=lambda: self.session.closed)
        self._tasks: list[asyncio.Task[None]] = []
        self.adopt(config)

    def adopt(self, config: Config) -> None:
        """Switch to a reloaded config. Requests in flight finish under the one that they began with."""
        self.fleet.adopt(config)
        self.config = config

    def keep_running(self, name: str, loop: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Run a background task until the gateway closes. A failure is logged and counted, and the task restarts."""

        async def restarting() -> None:
            while True:
                try:
                    await loop()
                except Exception:
                    log.exception("a background task failed", extra={"fields": {"task": name}})
                    self.metrics.count_error("internal_error")
                await asyncio.sleep(1)

        self._tasks.append(asyncio.create_task(restarting()))
        return self._tasks[-1]

    async def close(self) -> None:
        await self.recorder.close()
        await self.limiter.exchange()
        for task in self._tasks:
            task.cancel()
        self.jobs.close()
        await asyncio.gather(*self._tasks, self.fleet.close(), self.session.close(), return_exceptions=True)
        self.writer.close()
        self.metrics.close()
        self.traces.close()


GATEWAY = web.AppKey("gateway", Gateway)
ERROR_PAGE: web.AppKey[Callable[[web.Request, ApiError], Awaitable[web.Response | None]]] = web.AppKey("error_page")
"""Optional: renders an error for a browser, or returns None to leave it as JSON."""


@asynccontextmanager
async def open_gateway(config: Config, redis_url: str) -> AsyncIterator[Gateway]:
    gateway = Gateway(config, redis_url)
    gateway.keep_running("limits", gateway.limiter.run)
    gateway.keep_running("token counts", partial(gateway.fleet.store_token_counts, redis_url))
    try:
        yield gateway
    finally:
        await gateway.close()


async def authenticate(http: web.Request, *, for_verdict: bool = False) -> Caller:
    """Return the request's caller, or raise ApiError. A token for verdicts alone passes only `for_verdict`."""
    gateway = http.app[GATEWAY]
    caller = await identify(gateway.config, http.headers, for_verdict=for_verdict)
    gateway.connections.trust(http.protocol)
    return caller
