"""Answer each input in order: in this process at first, and on every core if that takes a while."""

import itertools
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

from dandyroll_gateway.attribution.result import Examined
from dandyroll_gateway.attribution.search import Search
from dandyroll_gateway.cli._detecting import open_search
from dandyroll_gateway.documents.rows import Row
from dandyroll_gateway.jobs import end_with_parent
from dandyroll_gateway.ledger.signing import read_signing_key
from dandyroll_gateway.vllm.scorer import BackendScorer

_ALONE_SECONDS = 2
"""About what other processes take to start."""

_BATCH, _BATCH_BYTES = 32, 500_000
_SCORER_REQUESTS = 2
"""At once, however many cores there are: the backends also serve tenants."""


class Task(NamedTuple):
    """All that another process needs to examine inputs as this one does."""

    given: dict[str, Any]
    options: dict[str, Any]
    defaults: dict[str, Any]
    sign: bool


class Examiner:
    def __init__(self, task: Task, search: Search) -> None:
        self._task, self._search = task, search
        search.signing_key = read_signing_key(search.catalogue.keys_folder) if task.sign else None

    def one(self, found: Row) -> Examined:
        return self._search.examine_row(found, self._task.defaults)

    def all(self, inputs: Iterator[Row], *, may_spread: bool) -> Iterator[Examined]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        until = None
        for found in inputs:
            if may_spread and cores > 1 and until and time.monotonic() > until:
                yield from self._spread(itertools.chain([found], inputs), cores)
                return
            yield self.one(found)
            until = until or time.monotonic() + _ALONE_SECONDS  # the first also loads what all need

    def _spread(self, inputs: Iterable[Row], cores: int) -> Iterator[Examined]:
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(cores, context, _begin, (self._task, context.Semaphore(_SCORER_REQUESTS)))
        running: deque[Future[list[Examined]]] = deque()
        try:
            for batch in _batches(inputs):
                running.append(pool.submit(_examine, batch))
                if len(running) > 3 * cores:
                    yield from running.popleft().result()
            for future in running:
                yield from future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _batches(inputs: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    for found in inputs:
        batch.append(found)
        if len(batch) == _BATCH or sum(each.size for each in batch) > _BATCH_BYTES:
            yield batch
            batch = []
    yield batch


_held_open = ExitStack()
_examiner: Examiner


def _begin(task: Task, turns: Any) -> None:
    global _examiner
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    BackendScorer.turns = turns
    _examiner = Examiner(task, _held_open.enter_context(open_search(task.given, **task.options)))


def _examine(batch: list[Row]) -> list[Examined]:
    return list(map(_examiner.one, batch))
