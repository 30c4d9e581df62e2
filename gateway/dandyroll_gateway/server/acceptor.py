"""Take connections from the socket that all workers share.

The event loop by itself takes one in each turn, and a saturated worker's turns are long. Here the
number grows for as long as some are left waiting. It starts at one, so that idle workers get equal shares.
"""

import asyncio
import select
import socket
from collections.abc import Callable
from contextlib import suppress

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
