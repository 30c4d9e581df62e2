"""One worker: an event loop that serves the supervisor's socket until it is told to drain."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import prometheus_client
import uvloop
from aiohttp import web

from dandyroll_gateway.console import routes as console
from dandyroll_gateway.proxy.gateway import Gateway, open_gateway
from dandyroll_gateway.routes.app import build_app
from dandyroll_gateway.server.acceptor import accept_forever
from dandyroll_gateway.server.reload import follow
from dandyroll_gateway.server.warm import warm
from dandyroll_policies.config import Config

log = logging.getLogger(__name__)

_HEAD_START = 5.0
"""For this long, a new worker leaves connections to the others while it probes the backends."""
_GRACE = 1.0
"""For this long after it stops accepting, a worker still answers on open connections, and closes each as it does."""


def work(config: Config, redis_url: str, listener: socket.socket, supervisor: Connection) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a stream takes two
    for collector in (
        prometheus_client.GC_COLLECTOR,
        prometheus_client.PLATFORM_COLLECTOR,
        prometheus_client.PROCESS_COLLECTOR,
    ):
        prometheus_client.REGISTRY.unregister(collector)
    warm(config)
    uvloop.run(_serve(config, redis_url, listener, supervisor))


async def _serve(config: Config, redis_url: str, listener: socket.socket, supervisor: Connection) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def report() -> None:
        with suppress(OSError):
            supervisor.send(list(prometheus_client.REGISTRY.collect()))

    def answer_supervisor() -> None:
        try:
            supervisor.recv()
        except (EOFError, OSError):  # it was killed
            loop.remove_reader(supervisor.fileno())
            stop.set()
        else:
            report()

    loop.add_signal_handler(signal.SIGTERM, stop.set)
    async with open_gateway(config, redis_url) as gateway:
        (app := build_app(gateway)).add_routes(console.routes)
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=3600,
            shutdown_timeout=1,
        )
        await runner.setup()
        await _until(lambda: gateway.fleet.started, _HEAD_START)
        assert runner.server
        accepting = gateway.keep_running("accept", partial(accept_forever, listener, runner.server))
        gateway.keep_running("reload", partial(follow, gateway))
        gateway.keep_running("connections", partial(_close_silent_connections, gateway, runner))
        loop.add_reader(supervisor.fileno(), answer_supervisor)
        report()
        gc.freeze()

        await stop.wait()
        gateway.draining = True
        log.info("draining", extra={"fields": {"requests": gateway.in_flight}})
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        if runner.server.connections:
            await asyncio.sleep(_GRACE)
        await _until(lambda: not gateway.in_flight, gateway.config.settings.timeouts.drain)
        await gateway.session.close()  # what is still open ends with an error, and a record
        await runner.cleanup()
        await gateway.recorder.close()
        report()


async def _close_silent_connections(gateway: Gateway, runner: web.AppRunner) -> None:
    while runner.server:
        patience = gateway.config.settings.timeouts.stall
        if closed := gateway.connections.close_silent(runner.server.connections, patience):
            gateway.metrics.count_error("client_timeout", closed)
        await asyncio.sleep(min(patience / 4, 5))


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while not condition():
                await asyncio.sleep(0.02)
