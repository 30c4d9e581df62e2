"""One worker: an event loop that serves the supervisor's socket and follows the config until told to drain."""

import asyncio
import gc
import logging
import resource
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import prometheus_client
import uvloop
from aiohttp import web

from dandyroll_gateway import console
from dandyroll_gateway.gateway import Gateway, open_gateway
from dandyroll_gateway.ledger.key_history import commit_keys
from dandyroll_gateway.routes.app import ClientConnection, build_app
from dandyroll_gateway.server.warm import warm, warm_at_start
from dandyroll_policies.config import Config, ConfigWatcher, policy_changes
from dandyroll_policies.files import ConfigError

# Take connections from the socket that all workers share.
#
# The event loop by itself takes one in each turn, and a saturated worker's turns are long. Here the
# number grows for as long as some are left waiting. It starts at one, so that idle workers get equal shares.

_GROWTH, _MOST_AT_ONCE = 16, 4096


async def accept_forever(listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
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
            count = min(count * _GROWTH, _MOST_AT_ONCE) if backlog.poll(0) else 1
    finally:
        loop.remove_reader(listener.fileno())


INTERVAL = 1.0
_NEED_A_RESTART = ("listen", "metrics_listen", "redis", "state", "spool", "seals")

log = logging.getLogger(__name__)


async def follow(gateway: Gateway) -> None:
    """Adopt each change to the config folder, and log it. A bad edit leaves the running config in place."""
    watcher = ConfigWatcher(gateway.config)
    while True:
        await asyncio.sleep(INTERVAL)
        running = gateway.config
        try:
            if (config := await asyncio.to_thread(watcher.poll)) is None:
                continue
            await asyncio.to_thread(warm, config)
            await asyncio.to_thread(commit_keys, config, gateway.redis_url)
            changes = await asyncio.to_thread(list, policy_changes(running, config))
            gateway.adopt(config)
        except Exception as error:  # whatever it is, later edits must still be followed
            gateway.metrics.count_reload(applied=False)
            problems = error.problems[:20] if isinstance(error, ConfigError) else [type(error).__name__]
            log.error("the config was not reloaded", extra={"fields": {"problems": problems}})
            continue
        gateway.metrics.count_reload(applied=True)
        for file, changed in changes:
            log.info("a policy changed", extra={"fields": {"file": file, "changed": changed}})
        waiting = [
            name for name in _NEED_A_RESTART if getattr(config.settings, name) != getattr(running.settings, name)
        ]
        log.info(
            "the config was reloaded", extra={"fields": {"tenants": len(config.tenants), "needs_restart": waiting}}
        )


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
    warm_at_start(config)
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
        console.add_to(app := build_app(gateway))
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await _until(lambda: gateway.fleet.started, _HEAD_START)
        assert runner.server
        accepting = gateway.keep_running(
            "accept", partial(accept_forever, listener, partial(ClientConnection, runner.server))
        )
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
