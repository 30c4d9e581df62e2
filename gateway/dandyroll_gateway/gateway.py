"""What the routes of one worker share, and the authentication of their callers."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakSet

import aiohttp
from aiohttp import web

from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.identity import identify
from dandyroll_gateway.jobs import Jobs
from dandyroll_gateway.ledger.writing.writer import Writer
from dandyroll_gateway.limiter import Limiter
from dandyroll_gateway.recorder import Recorder
from dandyroll_gateway.telemetry import Metrics, Traces
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config

log = logging.getLogger(__name__)


class Gateway:
    """The state of one worker. Every route reaches it as `request.app[GATEWAY]`."""

    def __init__(self, config: Config, redis_url: str) -> None:
        settings = config.settings
        self.config, self.redis_url = config, redis_url
        self.draining = False
        self.in_flight = 0
        self.held_bytes: Counter[str] = Counter()
        """The memory that each tenant's open requests have reserved."""
        self.authenticated: WeakSet[web.RequestHandler] = WeakSet()
        """The connections on which someone has authenticated. They may stay idle."""
        self.fleet, self.limiter, self.jobs = Fleet(), Limiter(redis_url), Jobs()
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
        self.fleet.adopt(config)
        self.keep_running("limits", self.limiter.run)
        self.keep_running("token counts", partial(self.fleet.store_token_counts, redis_url))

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

    async def aclose(self) -> None:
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


async def authenticate(http: web.Request, *, for_verdict: bool = False) -> Caller:
    """Return the request's caller, or raise ApiError. A verdicts-only token needs `for_verdict`."""
    gateway = http.app[GATEWAY]
    caller = await identify(gateway.config, http.headers, for_verdict=for_verdict)
    gateway.authenticated.add(http.protocol)
    return caller
