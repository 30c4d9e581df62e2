"""Long jobs, such as reports and detections, run in other processes, so streams never wait. Tenants take turns."""

import asyncio
import math
import multiprocessing
import os
import signal
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TypeVar

from dandyroll_gateway.wire.errors import ApiError

Result = TypeVar("Result")

_PROCESSES, _PROCESSES_OF_A_TENANT = 3, 2


class Jobs:
    def __init__(self, *, niceness: int = 0, most_of_a_tenant: float = math.inf) -> None:
        self._niceness, self._most = niceness, most_of_a_tenant
        self._pool: ProcessPoolExecutor | None = None
        self._unfinished: Counter[str] = Counter()
        # A job queues for a process only once it has one of its tenant's turns, so no tenant fills that queue.
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_PROCESSES_OF_A_TENANT)
        )
        self._processes = asyncio.Semaphore(_PROCESSES)

    async def run(self, tenant: str, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._unfinished[tenant] >= self._most:
            message = f"{self._most} of your reports or detections are under way. Let some finish."
            raise ApiError(429, "too_many_jobs", message, headers={"retry-after": "1"})
        self._unfinished[tenant] += 1
        try:
            async with self._turns[tenant], self._processes:
                return await self._run(function, *arguments)
        finally:
            self._unfinished[tenant] -= 1

    async def _run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        context = multiprocessing.get_context("spawn")
        pool = self._pool = self._pool or ProcessPoolExecutor(_PROCESSES, context, _begin, (self._niceness,))
        try:
            job = asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
            return await asyncio.shield(job)
        except BrokenProcessPool:
            self._pool = None if self._pool is pool else self._pool
            raise ApiError(503, "job_failed", "The process that ran this job died. Try again.") from None
        except asyncio.CancelledError:  # the process works on, so a client that hangs up gets no extra turn
            with suppress(Exception):
                await job
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        for process in multiprocessing.active_children():
            process.kill()


def _begin(niceness: int) -> None:
    os.nice(niceness)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()


def end_with_parent() -> None:
    """In a child of `multiprocessing`: get a SIGTERM when the parent is gone, however it went."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
