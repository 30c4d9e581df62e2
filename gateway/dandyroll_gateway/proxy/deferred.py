"""Work that can wait a moment. Jobs advance in step, so that each step's code stays in the processor's cache."""

import asyncio
import logging
from collections.abc import Iterator

_DELAY, _MOST = 0.02, 24

Job = Iterator[None]
"""A generator that yields between its steps."""

log = logging.getLogger(__name__)


class Deferred:
    def __init__(self) -> None:
        self._jobs: list[Job] = []

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        if len(self._jobs) == 1:
            asyncio.get_running_loop().call_later(_DELAY, self.run)
        elif len(self._jobs) == _MOST:  # more would hold up streams
            asyncio.get_running_loop().call_soon(self.run)

    def run(self) -> None:
        jobs, self._jobs = self._jobs, []
        while jobs:
            jobs = [job for job in jobs if _advance(job)]


def _advance(job: Job) -> bool:
    """Whether it has more to do."""
    try:
        next(job)
    except StopIteration:
        return False
    except Exception:  # the other jobs must go on
        log.exception("a record could not be made")
        return False
    return True
