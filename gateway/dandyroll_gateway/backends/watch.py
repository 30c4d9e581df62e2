"""When each probe of a backend runs. They overlap, so one that waits in the engine's queue holds up no other."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from dandyroll_gateway.backends.examiner import Examiner
from dandyroll_gateway.vllm.probe import ProbeError

HEALTH_INTERVAL, ROUTINE_INTERVAL = 2.0, 20.0
_LEAST_INTERVAL, _FIRST_RETRY, _LONGEST_RETRY = 0.25, 1.0, 30.0
_MOST_UNANSWERED = 3
"""A probe that is late keeps its place in the queue. Another is sent all the same, in case it was lost."""

log = logging.getLogger(__name__)


class Watch:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner, self._backend = examiner, examiner.backend
        self._examining: set[asyncio.Task[None]] = set()
        self._confirming: set[asyncio.Task[None]] = set()
        self._next_routine = self._next_retry = 0.0
        self._retry_interval = _FIRST_RETRY
        self._reported: list[str] | None = None

    async def run(self) -> None:
        backend = self._backend
        try:
            while True:
                backend.changed.clear()
                await self._surviving("watch", self._step)
                await asyncio.sleep(_LEAST_INTERVAL)
                with suppress(TimeoutError):
                    await asyncio.wait_for(backend.changed.wait(), HEALTH_INTERVAL)
        finally:
            self._abandon_probes()
            await self._examiner.client.close()

    async def _step(self) -> None:
        backend = self._backend
        await self._examiner.check_health()
        if not backend.up:
            self._abandon_probes()
            return
        now = time.monotonic()
        retry = now >= self._next_retry and bool(backend.failed or backend.faults.keys() & {"traits", "examine"})
        if not self._examining and (retry or not backend.examined):
            self._start(self._examining, "examine", partial(self._examine, retry))
        suspected = backend.evidence.suspects and now >= backend.trusted_until and not self._confirming
        if not backend.verified:
            self._next_routine = now + ROUTINE_INTERVAL
            backend.faults.pop("confirm", None)
        elif (suspected or now >= self._next_routine) and len(self._confirming) < _MOST_UNANSWERED:
            self._next_routine = now + ROUTINE_INTERVAL
            self._start(self._confirming, "confirm", self._confirm)

    async def _examine(self, retry: bool) -> None:
        self._retry_interval = min(2 * self._retry_interval, _LONGEST_RETRY) if retry else _FIRST_RETRY
        try:
            await self._examiner.examine(retry=retry)
        except Exception:
            self._backend.examined = True
            raise
        finally:
            self._next_retry = time.monotonic() + self._retry_interval
            if not self._backend.problems:
                self._retry_interval = _FIRST_RETRY

    async def _confirm(self) -> None:
        proved = False
        try:
            proved = await self._examiner.confirm()
        finally:
            if not proved:  # a busy or dying backend is not failed, but its last proof is running out
                self._next_routine = min(self._next_routine, time.monotonic() + HEALTH_INTERVAL)

    def _start(self, group: set[asyncio.Task[None]], name: str, job: Callable[[], Awaitable[None]]) -> None:
        group.add(task := asyncio.create_task(self._surviving(name, job)))
        task.add_done_callback(group.discard)

    def _abandon_probes(self) -> None:
        for task in self._examining | self._confirming:
            task.cancel()
        self._next_retry, self._retry_interval = 0, _FIRST_RETRY

    async def _surviving(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        """A job's failure stands as a problem of the backend until that job next succeeds."""
        backend = self._backend
        try:
            await job()
            backend.faults.pop(name, None)
        except ProbeError as error:
            backend.faults[name] = f"its probe failed: {error}"
        except Exception as error:
            problem = f"its probe broke with {type(error).__name__}"
            if backend.faults.get(name) != problem:
                log.exception("a probe broke", extra={"fields": {"backend": backend.name}})
            backend.faults[name] = problem
        self._report()

    def _report(self) -> None:
        backend, problems = self._backend, self._backend.problems
        if problems != self._reported and (backend.examined or "watch" in backend.faults):
            self._reported = problems
            level, message = (logging.ERROR, "failed") if problems else (logging.INFO, "passed")
            fields = {"backend": backend.name, "problems": problems[:10]}
            log.log(level, f"a backend {message} its probe", extra={"fields": fields})
