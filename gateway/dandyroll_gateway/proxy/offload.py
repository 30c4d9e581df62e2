"""Long jobs, such as reports and detection, run in other processes at low priority, so streams never wait."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from dandyroll_gateway.wire.errors import ApiError

Result = TypeVar("Result")

_PROCESSES, _QUEUE = 2, 32


class Offloader:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._waiting = 0

    async def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._waiting >= _QUEUE:
            raise ApiError(
                503, "server_is_overloaded", "Too many reports or detections are waiting. Try again shortly."
            )
        pool = self._pool = self._pool or ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("spawn"), _begin)
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
        except BrokenProcessPool:
            self._pool = None
            raise ApiError(503, "job_failed", "The process that ran this job died. Try again.") from None
        finally:
            self._waiting -= 1

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        for process in multiprocessing.active_children():
            process.kill()


def _begin() -> None:
    os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()


def end_with_parent() -> None:
    """In a child of `multiprocessing`: get a SIGTERM when the parent is gone, however it went."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
