"""One worker: an event loop that serves the supervisor's socket and follows the config until told to drain."""

import asyncio
import gc
import logging
import resource
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import cast

import uvloop
from aiohttp import web

from dandyroll_gateway import console
from dandyroll_gateway.gateway import Gateway
from dandyroll_gateway.ledger.storage.key_history import commit_keys
from dandyroll_gateway.routes.app import ClientConnection, build_app
from dandyroll_gateway.server.warm import warm, warm_at_start
from dandyroll_policies.config import Config, ConfigWatcher, policy_changes
from dandyroll_policies.files import ConfigError

log = logging.getLogger(__name__)

_HEAD_START = 5.0
"""For this long, a new worker leaves connections to the others while it probes the backends."""
_GRACE = 1.0
"""For this long after it stops accepting, a worker still answers on open connections, and closes each as it does."""
_NEED_A_RESTART = ("listen", "metrics_listen", "redis", "state", "spool", "seals")


def work(config: Config, redis_url: str, listener: socket.socket, supervisor: Connection) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a stream takes two
    warm_at_start(config)
    uvloop.run(_serve(config, redis_url, listener, supervisor))


async def _serve(config: Config, redis_url: str, listener: socket.socket, supervisor: Connection) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def report_metrics() -> None:
        with suppress(OSError):
            supervisor.send(list(gateway.metrics.registry.collect()))

    def answer_supervisor() -> None:
        try:
            supervisor.recv()
            report_metrics()
        except (EOFError, OSError):  # it was killed
            loop.remove_reader(supervisor.fileno())
            stop.set()

    loop.add_signal_handler(signal.SIGTERM, stop.set)
    async with aclosing(Gateway(config, redis_url)) as gateway:
        console.add_to(app := build_app(gateway))
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        server = cast(web.Server, runner.server)
        await _until(lambda: gateway.fleet.started, _HEAD_START)
        accepting = gateway.keep_running("accept", partial(_accept, listener, partial(ClientConnection, server)))
        gateway.keep_running("reload", partial(_follow_config, gateway))
        gateway.keep_running("connections", partial(_close_silent_connections, gateway, server))
        loop.add_reader(supervisor.fileno(), answer_supervisor)
        report_metrics()
        gc.freeze()

        await stop.wait()
        gateway.draining = True
        log.info("draining", extra={"fields": {"requests": gateway.in_flight}})
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        if server.connections:
            await asyncio.sleep(_GRACE)
        await _until(lambda: not gateway.in_flight, gateway.config.settings.timeouts.drain)
        await gateway.session.close()  # what is still open ends with an error, and a record
        await runner.cleanup()
        await gateway.recorder.close()
        report_metrics()


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


async def _accept(listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
    """Take connections from the socket that all workers share.

    The event loop by itself takes one in each turn, and a saturated worker's turns are long. Here the number grows
    for as long as some are left waiting. It starts at one, so that idle workers get equal shares.
    """
    loop, waiting, count = asyncio.get_running_loop(), asyncio.Event(), 1
    opening: set[asyncio.Task[None]] = set()

    async def open_one(connection: socket.socket) -> None:
        with suppress(OSError):  # the client has left already
            await loop.connect_accepted_socket(protocol, connection)

    (backlog := select.poll()).register(listener, select.POLLIN)
    listener.setblocking(False)
    loop.add_reader(listener.fileno(), waiting.set)
    try:
        while True:
            await waiting.wait()
            waiting.clear()
            with suppress(BlockingIOError):  # none is left, or another worker was quicker
                for _ in range(count):
                    with suppress(ConnectionAbortedError):
                        opening.add(task := loop.create_task(open_one(listener.accept()[0])))
                        task.add_done_callback(opening.discard)
            count = min(16 * count, 4096) if backlog.poll(0) else 1
    finally:
        loop.remove_reader(listener.fileno())


async def _close_silent_connections(gateway: Gateway, server: web.Server) -> None:
    """Close idle connections on which nobody has authenticated, since those could be opened without limit."""
    while True:
        patience, now = gateway.config.settings.timeouts.stall, time.monotonic()
        for connection in cast(list[ClientConnection], server.connections):
            if (
                now - connection.idle_since > patience
                and connection not in gateway.authenticated
                and connection.transport
            ):
                connection.transport.abort()
                gateway.metrics.count_error("client_timeout")
        await asyncio.sleep(min(patience / 4, 5))


async def _follow_config(gateway: Gateway) -> None:
    """Adopt each change to the config folder, and log it. A bad edit leaves the running config in place."""
    watcher = ConfigWatcher(gateway.config)
    while True:
        await asyncio.sleep(1)
        old = gateway.config
        try:
            if (new := await asyncio.to_thread(watcher.poll)) is None:
                continue
            await asyncio.to_thread(warm, new)
            await asyncio.to_thread(commit_keys, new, gateway.redis_url)
            changes = await asyncio.to_thread(list, policy_changes(old, new))
            gateway.fleet.adopt(new)
        except Exception as error:  # whatever it is, later edits must still be followed
            gateway.metrics.count_reload(applied=False)
            problems = error.problems[:20] if isinstance(error, ConfigError) else [type(error).__name__]
            log.error("the config was not reloaded", extra={"fields": {"problems": problems}})
            continue
        gateway.config = new  # requests in flight finish under the one that they began with
        gateway.metrics.count_reload(applied=True)
        for file, changed in changes:
            log.info("a policy changed", extra={"fields": {"file": file, "changed": changed}})
        waiting = [name for name in _NEED_A_RESTART if getattr(new.settings, name) != getattr(old.settings, name)]
        log.info("the config was reloaded", extra={"fields": {"tenants": len(new.tenants), "needs_restart": waiting}})
