"""Outcomes become records a moment after their replies, in batches, and the records go to all who need them."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from aiohttp import ClientSession

from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.ledger.writer import Writer
from dandyroll_gateway.outcome import Outcome, Record
from dandyroll_gateway.proxy.records import records_of
from dandyroll_gateway.proxy.retokenize import lacks_ids, retokenized
from dandyroll_gateway.telemetry.metrics import Metrics
from dandyroll_policies.config import Caller

_DELAY, _BATCH_TOKENS = 0.02, 16_000
"""More tokens at once would hold up streams. An outcome with more is judged in a thread."""
_TOKENS_OF_A_CHOICE = 100
"""What a choice costs however short it is."""

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, writer: Writer, metrics: Metrics) -> None:
        self._writer, self._metrics = writer, metrics
        self._batch: list[tuple[Outcome, Backend]] = []
        self._tokens = 0
        self._in_threads: set[asyncio.Future[list[Record]]] = set()
        self._tokenizing: set[asyncio.Task[None]] = set()

    def add(self, outcome: Outcome, backend: Backend, session: ClientSession) -> None:
        if lacks_ids(outcome):
            self._tokenizing.add(task := asyncio.create_task(self._add_with_ids(outcome, backend, session)))
            task.add_done_callback(self._tokenizing.discard)
        else:
            self._add(outcome, backend)

    async def _add_with_ids(self, outcome: Outcome, backend: Backend, session: ClientSession) -> None:
        try:
            self._add(await retokenized(session, backend, outcome), backend)
        except Exception:
            self.lose(outcome.id, outcome.caller, len(outcome.choices))

    def _add(self, outcome: Outcome, backend: Backend) -> None:
        loop, tokens = asyncio.get_running_loop(), outcome.tokens_seen + _TOKENS_OF_A_CHOICE * len(outcome.choices)
        if tokens > _BATCH_TOKENS:
            self._in_threads.add(future := loop.run_in_executor(None, records_of, outcome))
            future.add_done_callback(self._in_threads.discard)
            future.add_done_callback(lambda done: self._publish(outcome, backend, self._made(outcome, done.result)))
            return
        if not self._batch:
            loop.call_later(_DELAY, self._flush)
        elif self._tokens <= _BATCH_TOKENS < self._tokens + tokens:
            loop.call_soon(self._flush)
        self._batch.append((outcome, backend))
        self._tokens += tokens

    async def close(self) -> None:
        await asyncio.gather(*self._tokenizing)
        self._flush()
        await asyncio.gather(*self._in_threads, return_exceptions=True)

    def _flush(self) -> None:
        batch, self._batch, self._tokens = self._batch, [], 0
        made = [self._made(outcome, partial(records_of, outcome)) for outcome, _ in batch]
        for (outcome, backend), records in zip(batch, made, strict=True):
            self._publish(outcome, backend, records)

    def _made(self, outcome: Outcome, make: Callable[[], list[Record]]) -> list[Record]:
        try:
            return make()
        except Exception:
            self.lose(outcome.id, outcome.caller, len(outcome.choices))
            return []

    def _publish(self, outcome: Outcome, backend: Backend, records: list[Record]) -> None:
        self._writer.add([record.entry for record in records])
        try:
            _tell(backend, outcome, records)
            self._metrics.count_outcome(outcome, records)
        except Exception:  # the other outcomes of the batch must still be recorded
            log.exception("a record could not be counted", extra={"fields": {"id": outcome.id}})

    def lose(self, request_id: str, caller: Caller, count: int) -> None:
        """Call this while handling the exception that was the cause."""
        log.exception("a record could not be made", extra={"fields": {"id": request_id}})
        self._writer.lose(caller.name, count)


def _tell(backend: Backend, outcome: Outcome, records: list[Record]) -> None:
    """What the records say of whether the backend still marks."""
    if not (mark := outcome.decision.mark) or outcome.decision.state != "on":
        return
    for record in records:
        if record.mark is mark and outcome.has_ids:
            backend.observe(mark, record.summary, skewed=record.facts.entropy == "skewed")
        elif record.facts.ending != "client_left":  # another key's mark, or tokens that could not be tested
            backend.suspect(mark.key)
        if record.facts.status == "missing":
            fields = {"id": outcome.id, "tenant": outcome.caller.name, "backend": backend.name, "key": mark.key}
            log.error("a response lacks its mark", extra={"fields": fields})
