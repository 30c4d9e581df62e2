"""Records leave the request path here: to the spool within TICK, and from there to Redis.

Two threads do that, so that a frozen Redis holds up neither requests nor the spool. While the disk takes nothing, a
second spool in memory stands in.
"""

import itertools
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import FAILURES, Client, connect, describe
from dandyroll_gateway.ledger.storage.store import Entry
from dandyroll_gateway.ledger.writing.shipper import Shipper
from dandyroll_gateway.ledger.writing.spool import DamagedRowError, MemorySpool, Spool, SpoolError
from dandyroll_policies.settings import Settings

TICK = 0.05
BETWEEN_DELIVERIES = 0.2
"""A delivery costs about the same for one record as for a hundred."""
REDIS_TIMEOUT = 2.0
MOST_IN_MEMORY = 64 * 10**6
"""The bytes that the spool in memory may hold."""

log = logging.getLogger(__name__)


class Writer:
    """One worker's way into the ledger. Its public attributes are for metrics and readiness."""

    def __init__(self, url: str, config_folder: Path, settings: Settings) -> None:
        self.full, self.redis_up = False, True
        self.depth, self.fill, self.seconds_unsealed = 0, 0.0, 0.0
        self._url, self._settings = url, settings
        self._client: Client = None
        self._redis_time = (0.0, -1.0)
        """A reading of Redis's clock, and of the monotonic one beside it."""
        self._queue: deque[list[Entry]] = deque()
        self._losses: deque[Counter[str]] = deque()
        self._dropped = 0
        self._faults: set[str] = set()
        self._stopping, self._appended = threading.Event(), threading.Event()
        self._disk, self._memory = Spool(config_folder / settings.state), MemorySpool()
        self._shippers = [Shipper(spool, config_folder, settings) for spool in (self._disk, self._memory)]
        self._disk_works, self._memory_used = True, False
        self._spool_queue(slow_chores=True)  # it may be full from the start
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._spool_loop, self._send_loop)]
        for thread in self._threads:
            thread.start()

    @property
    def lost(self) -> int:
        return self._dropped + self._disk.lost

    @property
    def refusing(self) -> bool:
        return self.full and self._settings.spool.when_full == "refuse"

    @property
    def problem(self) -> str | None:
        """Why this replica should get no traffic. A shared Redis that is away is no reason: all replicas lack it."""
        if self._faults:
            return "Records cannot be written; the log has the cause."
        if not self.redis_up and not self._settings.redis:
            return "The embedded Redis does not answer."
        return "The spool is full." if self.refusing else None

    def add(self, entries: list[Entry]) -> None:
        """Queue the records of one request, which will reach Redis together."""
        self._queue.append(entries)

    def lose(self, tenant: str, count: int) -> None:
        """Count records that could not be built."""
        self._losses.append(Counter({tenant: count}))

    def close(self) -> None:
        """Spool everything, and try to deliver and seal it. What Redis does not take waits for the next start."""
        self._stopping.set()
        self._appended.set()
        for thread in self._threads:
            thread.join()
        self._spool_queue(slow_chores=True)
        deadline = time.monotonic() + 10
        with self._guarded("sending"):
            while self._deliver() and time.monotonic() < deadline:
                pass
        self._save_memory()
        with suppress(SpoolError):
            if unsent := self._disk.unsent:
                log.warning("records wait in the spool", extra={"fields": {"records": unsent}})
        if lost := self._memory.unsent:
            self._dropped += lost
            log.error("records are lost: neither the disk nor Redis took them", extra={"fields": {"records": lost}})
        self._disk.close(lost)
        self._memory.close()

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Keep a bug from ending a thread. It is logged once, and readiness fails for as long as it lasts."""
        try:
            yield
            self._faults.discard(name)
        except Exception:
            if name not in self._faults:
                log.exception("the record writer failed", extra={"fields": {"while": name}})
            self._faults.add(name)

    def _spool_loop(self) -> None:
        for tick in itertools.count():
            if self._stopping.wait(TICK):
                return
            if (slow_chores := tick % 20 == 0) or self._queue or self.full:
                with self._guarded("spooling"):
                    self._spool_queue(slow_chores=slow_chores)

    def _spool_queue(self, *, slow_chores: bool) -> None:
        """Append the queue to the spool as one batch. The slow chores are to report losses and to count the spool."""
        entries = [entry for _ in range(len(self._queue)) for entry in self._queue.popleft()]
        if self.full and not self.refusing and not self._stopping.is_set():
            self._losses.append(store.count_records(entries))
        else:
            self._append(entries)
        if slow_chores:
            losses = sum((self._losses.popleft() for _ in range(len(self._losses))), Counter[str]())
            self._dropped += losses.total()
            self._append([store.loss(*item) for item in losses.items()])
        self._measure(slow_chores)

    def _append(self, entries: list[Entry]) -> None:
        if not entries:
            return
        try:
            self._disk.append(entries)
            if not self._disk_works:
                log.info("the spool can be written again")
            self._disk_works = True
        except SpoolError as error:
            if self._disk_works:
                log.error("the spool cannot be written; using memory", extra={"fields": {"cause": str(error)}})
            self._disk_works, self._memory_used = False, True
            self._memory.append(entries)
        except Exception:
            self._losses.append(store.count_records(entries))
            raise
        self._appended.set()

    def _measure(self, with_depth: bool) -> None:
        settings, on_disk = self._settings.spool, 0.0
        in_memory, waiting = (self._memory.size, self._memory.unsent) if self._memory_used else (0, 0)
        with suppress(SpoolError):
            on_disk = self._disk.size
            if with_depth:
                self.depth = waiting + self._disk.unsent
                self.seconds_unsealed = max(shipper.seconds_unsealed for shipper in self._shippers)
        self.fill = max(on_disk / settings.size, in_memory / min(settings.size, MOST_IN_MEMORY))
        at_risk = waiting > 0 and not self.redis_up and settings.when_full == "refuse"
        was_full, self.full = self.full, self.fill >= 1 or at_risk
        if self.full and not was_full:
            cause = "it has reached spool.size" if on_disk >= settings.size else "the disk takes nothing"
            log.error("the spool is full", extra={"fields": {"cause": cause, "action": settings.when_full}})
        elif was_full and not self.full:
            log.info("the spool has room again")

    def _send_loop(self) -> None:
        while not self._stopping.is_set():
            had_news, busy = self._appended.is_set(), False
            self._appended.clear()
            with self._guarded("sending"):
                busy = self._deliver()
            if not self.redis_up or self._faults:
                self._stopping.wait(0.25)
            elif not busy:
                self._stopping.wait(BETWEEN_DELIVERIES if had_news else 0)
                self._appended.wait(0.5)

    def _deliver(self) -> bool:
        """Deliver and seal, and return whether there may be more to do. Each change of state is logged once."""
        busy = False
        try:
            now = self._now()
            for shipper in self._shippers if self._memory_used else self._shippers[:1]:
                try:
                    busy |= shipper.step(self._client, now, stopping=self._stopping.is_set())
                except SpoolError as error:  # if it lasts, the next append reports it
                    busy |= isinstance(error, DamagedRowError)
        except FAILURES as error:
            if self.redis_up:
                log.error("records are not reaching Redis; spooling", extra={"fields": {"cause": describe(error)}})
            self.redis_up = False
            self._save_memory()
            return False
        if not self.redis_up:
            log.info("records are reaching Redis again")
        self.redis_up = True
        return busy

    def _now(self) -> float:
        """Return the time by Redis's clock. Reading it also shows an idle gateway whether Redis is there."""
        if not self.redis_up or self._client is None:
            self._client = connect(self._url, timeout=REDIS_TIMEOUT)  # afresh: the topology may have changed
        if not self.redis_up or time.monotonic() - self._redis_time[1] >= 1:
            self._redis_time = store.redis_time(self._client), time.monotonic()
        return self._redis_time[0] + time.monotonic() - self._redis_time[1]

    def _save_memory(self) -> None:
        """Move to the disk what waits in memory, if the disk has room again."""
        with suppress(SpoolError):
            while batches := self._memory.unsent_batches():
                for batch in batches:
                    self._disk.append(batch.entries)
                    self._memory.remove([batch])
