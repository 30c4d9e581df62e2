"""What the routes of one worker share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.ledger.writer import Writer
from dandyroll_gateway.proxy.deferred import Deferred
from dandyroll_gateway.proxy.limiter import Limiter
from dandyroll_gateway.proxy.offload import Offloader
from dandyroll_gateway.telemetry.metrics import Metrics
from dandyroll_gateway.telemetry.traces import Traces
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config


class Gateway:
    def __init__(self, config: Config, redis_url: str) -> None:
        settings = config.settings
        self.config, self.redis_url = config, redis_url
        self.draining = False
        self.in_flight = 0
        self.fleet, self.limiter, self.offload = Fleet(), Limiter(redis_url), Offloader()
        self.deferred = Deferred()
        self.writer = Writer(redis_url, config.state_folder, settings.spool)
        self.metrics = Metrics(self.fleet, self.writer, scraped=settings.metrics_listen is not None)
        self.traces = Traces()
        self.session = aiohttp.ClientSession(
            # vLLM closes an idle connection after 5 s.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=settings.timeouts.connect),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "User-Agent"),
            headers={"Accept-Encoding": "identity", "Content-Type": "application/json"},
            read_bufsize=64 * 1024,
        )
        self.adopt(config)

    def adopt(self, config: Config) -> None:
        """Requests in flight finish under the config that they began with."""
        self.fleet.adopt(config)
        self.config = config

    def caller(self, request: web.Request) -> Caller:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (caller := self.config.caller(token.strip())):
            return caller
        message = "This token is not known." if token else "Send your token as `Authorization: Bearer <token>`."
        raise ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


GATEWAY = web.AppKey("gateway", Gateway)


@asynccontextmanager
async def open_gateway(config: Config, redis_url: str) -> AsyncIterator[Gateway]:
    gateway = Gateway(config, redis_url)
    limiting = asyncio.create_task(gateway.limiter.run())
    try:
        yield gateway
    finally:
        await gateway.limiter.exchange()
        limiting.cancel()
        gateway.offload.close()
        await asyncio.gather(limiting, gateway.fleet.close(), gateway.session.close(), return_exceptions=True)
        gateway.writer.close()
        gateway.metrics.close()
        gateway.traces.close()
