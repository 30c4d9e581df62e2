"""Records leave the request path here: to the spool within TICK, and from there to Redis.

Two threads do that, so that a frozen Redis holds up neither requests nor the spool.
"""

import itertools
import logging
import sqlite3
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.connection import Client, connect, describe
from dandyroll_gateway.ledger.record import field_of, new_request_id
from dandyroll_gateway.ledger.spool import Spool
from dandyroll_gateway.ledger.store import Entry
from dandyroll_policies.settings import SpoolSettings

TICK = 0.05
REDIS_TIMEOUT = 2.0

log = logging.getLogger(__name__)


class Writer:
    def __init__(self, url: str, folder: Path, settings: SpoolSettings) -> None:
        self.full = False
        self.redis_up = True
        self.lost = self.depth = 0
        self.fill = 0.0
        self._url, self._settings = url, settings
        self._client: Client = None
        self._queue: deque[list[Entry]] = deque()
        self._losses: deque[tuple[str, float, int]] = deque()
        self._unreported_losses: Counter[tuple[str, float]] = Counter()
        self._stopping, self._appended = threading.Event(), threading.Event()
        self._inlet, self._outlet = Spool(folder), Spool(folder)
        self._threads = [
            threading.Thread(target=loop, daemon=True) for loop in (self._keep_spooling, self._keep_sending)
        ]
        self._spool_queue()  # it may be full from the start
        for thread in self._threads:
            thread.start()

    @property
    def refusing(self) -> bool:
        return self.full and self._settings.when_full == "refuse"

    def add(self, entries: list[Entry]) -> None:
        """The records of one request, which arrive together."""
        self._queue.append(entries)

    def lose(self, tenant: str, retention: float, count: int) -> None:
        """Count records that could not be built."""
        self._losses.append((tenant, retention, count))

    def close(self) -> None:
        """Spool everything and try to deliver it. What Redis does not take waits for the next start."""
        self._stopping.set()
        self._appended.set()
        for thread in self._threads:
            thread.join()
        self._spool_queue()
        deadline = time.monotonic() + 10
        while self._attempt(self._send) and time.monotonic() < deadline:
            pass
        if unsent := self._inlet.unsent:
            log.warning("records wait in the spool", extra={"fields": {"records": unsent}})
        self._inlet.close()
        self._outlet.close()

    def _keep_spooling(self) -> None:
        for tick in itertools.count():
            if self._stopping.wait(TICK):
                return
            if self._queue or self._losses or self.full:
                self._spool_queue()
            if tick % 20 == 0:
                with suppress(sqlite3.Error):
                    self.depth, self.fill = self._inlet.unsent, self._inlet.size / self._settings.size

    def _spool_queue(self) -> None:
        entries = [entry for _ in range(len(self._queue)) for entry in self._queue.popleft()]
        for tenant, retention, count in (self._losses.popleft() for _ in range(len(self._losses))):
            self._unreported_losses[tenant, retention] += count
            self.lost += count
        if self.full and not self.refusing and not self._stopping.is_set():
            self._unreported_losses.update((entry.tenant, entry.retention) for entry in entries)
            self.lost, entries = self.lost + len(entries), []
        else:
            entries += self._loss_reports()
        try:
            if entries:
                self._inlet.append(entries)
                self._appended.set()
            full, cause = self._inlet.size >= self._settings.size, "it has reached spool.size"
        except sqlite3.Error as error:
            self._queue.appendleft(entries)
            full, cause = True, str(error)
        if full != self.full:
            self.full = full
            if full:
                log.error("the spool is full", extra={"fields": {"cause": cause, "action": self._settings.when_full}})
            else:
                log.info("the spool has room again")

    def _loss_reports(self) -> list[Entry]:
        losses, self._unreported_losses = self._unreported_losses, Counter()
        return [
            Entry(tenant, field_of(new_request_id(), 0), b"%d" % count, retention, lost=True)
            for (tenant, retention), count in losses.items()
        ]

    def _keep_sending(self) -> None:
        next_confirmation = 0.0
        while not self._stopping.is_set():
            self._appended.clear()
            busy = self._attempt(self._send)
            if self.redis_up and time.monotonic() >= next_confirmation:
                more = self._attempt(self._confirm)
                busy, next_confirmation = busy or more, 0 if more else time.monotonic() + 0.5
            if not self.redis_up:
                self._stopping.wait(0.25)
            elif not busy:
                self._appended.wait(0.5)

    def _attempt(self, step: Callable[[], bool]) -> bool:
        """Whether there may be more to do. One line is logged for each change of state, not for each failure."""
        try:
            if not self.redis_up or self._client is None:
                self._client = connect(self._url, timeout=REDIS_TIMEOUT)  # afresh: the topology may have changed
                self._client.ping()
            more = step()
        except Exception as error:  # whatever it is, this thread must go on
            if self.redis_up:
                log.error("records are not reaching Redis; spooling", extra={"fields": {"cause": describe(error)}})
            self.redis_up = False
            return False
        if not self.redis_up:
            log.info("records are reaching Redis again")
        self.redis_up = True
        return more

    def _send(self) -> bool:
        batches = self._outlet.claim(sent=False)
        sent = False
        try:
            if batches:
                store.write(self._client, [entry for batch in batches.values() for entry in batch])
            sent = True
        finally:
            self._outlet.mark(list(batches), sent=sent)
        return bool(batches)

    def _confirm(self) -> bool:
        """Forget the batches that Redis still has a while after it took them, and send the others again."""
        crowded = self._outlet.size > self._settings.size / 2
        age = self._settings.confirm_after / (10 if crowded else 1)
        batches = self._outlet.claim(sent=True, age=age, most=100)
        if batches:
            held = dict(zip(batches, store.holds(self._client, list(batches.values())), strict=True))
            self._outlet.remove([batch for batch in held if held[batch]])
            self._outlet.mark([batch for batch in held if not held[batch]], sent=False)
        return len(batches) == 100
