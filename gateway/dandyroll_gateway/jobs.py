"""The worker's one process pool. Reports, detections and very large replies run there, so that streams never wait."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from dandyroll_gateway.wire.errors import ApiError

Returned = TypeVar("Returned")

MAX_JOBS = 32
"""The most jobs of one tenant that may be running or waiting."""

_PROCESSES_FOR_JOBS, _PROCESSES_FOR_REPLIES, _TURNS, _NICENESS = 3, 3, 2, 10


class Jobs:
    """Tenants take turns: each uses at most two processes for jobs and two for replies. Processes start on demand."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._unfinished: Counter[str] = Counter()
        self._job_processes = asyncio.Semaphore(_PROCESSES_FOR_JOBS)
        self._turns: defaultdict[tuple[str, str], asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, _TURNS))

    async def run(self, tenant: str, function: Callable[..., Returned], *arguments: Any) -> Returned:
        """Run a report or a detection. Raises a 429 if the tenant has MAX_JOBS already."""
        if self._unfinished[tenant] >= MAX_JOBS:
            message = f"{MAX_JOBS} of your reports or detections are under way. Let some finish."
            raise ApiError(429, "too_many_jobs", message, headers={"retry-after": "1"})
        self._unfinished[tenant] += 1
        try:
            async with self._turns[tenant, "jobs"], self._job_processes:
                return await self._submit(function, *arguments)
        finally:
            self._unfinished[tenant] -= 1

    async def run_for_reply(self, tenant: str, function: Callable[..., Returned], *arguments: Any) -> Returned:
        """Work on a reply that is under way. This is never refused, and never waits behind a job."""
        async with self._turns[tenant, "replies"]:
            return await self._submit(function, *arguments)

    async def _submit(self, function: Callable[..., Returned], *arguments: Any) -> Returned:
        pool = self._pool = self._pool or process_pool(_PROCESSES_FOR_JOBS + _PROCESSES_FOR_REPLIES, os.nice, _NICENESS)
        try:
            job = asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
            return await asyncio.shield(job)
        except BrokenProcessPool:
            if self._pool is pool:  # or another job has replaced it already
                self._pool = None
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


def process_pool(processes: int, initializer: Callable[..., object], *arguments: Any) -> ProcessPoolExecutor:
    """Return a pool of spawned processes that ignore Ctrl-C and end with their parent."""
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _begin, (initializer, arguments))


def _begin(initializer: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    initializer(*arguments)


def end_with_parent() -> None:
    """Make a child of `multiprocessing` get a SIGTERM when its parent is gone, however that happened."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()
