"""A run on one machine: rows are read in order, examined in batches on every core, and written in that order.

Memory does not grow with the input. Groups are sorted on disk, and a journal lets an interrupted run go on.
"""

import hashlib
import itertools
import multiprocessing
import os
import pickle
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.attribution.groups import Member, Position, gather, members_of
from dandyroll_gateway.attribution.result import Failure
from dandyroll_gateway.attribution.search import Search, TextGroup
from dandyroll_gateway.backends.scorer import BackendScorer
from dandyroll_gateway.corpus.formats import Format
from dandyroll_gateway.corpus.storage import Input, is_url
from dandyroll_gateway.documents.rows import Row
from dandyroll_gateway.jobs import process_pool

LARGE = 1000
"""A run of more rows than this is large."""

_ALONE_SECONDS = 2
"""About what other processes take to start."""

_SMALL_BATCH, _LARGE_BATCH, _BATCH_CHARACTERS = 32, 2000, 1_000_000
_SCORER_REQUESTS = 2
"""The most scoring requests that all workers together send at once, since the backends also serve tenants."""

_JOURNAL = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS outputs (identity, output)
"""


class RowBatch(NamedTuple):
    items: list[Row | TextGroup]
    end: Position


class Output(msgspec.Struct):
    """What came of a batch."""

    end: Position
    data: bytes
    size: int
    """The bytes of input that its rows stood for."""
    examined: int
    found: int
    screened: int
    errors: list[str]


@dataclass
class CorpusRun:
    """All that a process needs to do its part of a run."""

    inputs: Sequence[Input]
    open_search: Callable[[], AbstractContextManager[Search]]
    format: Format
    text_field: str | None
    jsonl: bool
    has_groups: bool
    group_by: str | None
    """The field that names a row's group. With groups and no field, all rows make one."""
    keep: str | None
    """To write the "marked" or the "unmarked" rows in place of results."""
    screen: bool | None
    use_backends: bool | None
    """If this or `screen` is None, the size decides: a large run is screened, and sends no text to a backend."""
    large: bool = False
    """Whether the run is known to be large from the start. A pipe turns out large only as it is read."""

    @property
    def is_piped(self) -> bool:
        return any(each.size is None for each in self.inputs)

    def rows(self, numbers: Iterable[int]) -> Iterator[Member]:
        """Read the inputs with these numbers."""
        for number in numbers:
            for line, row in enumerate(self.inputs[number].rows(self.text_field, self.jsonl), start=1):
                yield Position("", number, line), row

    def batches(self, members: Iterable[Member], after: Position, strays: int = 0) -> Iterator[RowBatch]:
        """Make groups of sorted members, and cut all that comes after a position into batches."""
        most = _LARGE_BATCH if self.large else _SMALL_BATCH
        most = 1 if self.is_piped else most  # whoever writes a pipe's next row may be waiting for an answer
        batch, size = list[Row | TextGroup](), 0
        for end, item in gather(members, strays):
            if end <= after:
                continue
            batch.append(item)
            if isinstance(item, Row):
                item.fields = item.fields if self.keep else {}
                size += len(item.file.data if item.file else item.text or item.hints.get("token_ids") or "")
                size += sum(len(value) for value in item.fields.values() if isinstance(value, str | bytes))
            else:
                size += sum(map(len, item.contents.values()))
            if len(batch) == most or size > _BATCH_CHARACTERS:
                yield RowBatch(batch, end)
                batch, size = [], 0
        if batch:
            yield RowBatch(batch, end)


class BatchRunner:
    """Examines a job's batches, and encodes their results."""

    def __init__(self, job: CorpusRun, search: Search) -> None:
        self._job, self._search = job, search
        self._for_large = search if job.use_backends else replace(search, scorers={})

    def examine(self, batch: RowBatch) -> Output:
        job = self._job
        large = job.large or batch.end.row > LARGE
        search = self._for_large if large else self._search
        screen = large and not (job.use_backends or search.options.get("scorer")) if job.screen is None else job.screen
        results = [search.examine_item(item, screen) for item in batch.items]
        answers, rows = [answer for answer, _ in results], [item for item in batch.items if isinstance(item, Row)]
        if job.keep:
            wanted = ("watermarked",) if job.keep == "marked" else ("not_watermarked", "uncertain")
            kept = [row for row, answer in zip(rows, answers, strict=True) if answer.verdict in wanted]
        data = job.format.encode_rows(kept) if job.keep else job.format.encode_results(results)
        errors = [f"{answer.source}: {answer.error}" for answer in answers if isinstance(answer, Failure)]
        found = sum(answer.verdict == "watermarked" for answer in answers)
        screened = sum(getattr(answer, "doubt", None) == "screened" for answer in answers)
        size = sum(row.size for row in rows)
        return Output(batch.end, data, size, len(answers) - len(errors), found, screened, errors)


def run_here(job: CorpusRun, search: Search, on_read: Callable[[int], None], after: Position) -> Iterator[Output]:
    """Examine all that comes after a position: in this process at first, and on every core if that takes a while.

    Groups need all rows to be read first. Meanwhile `on_read` gets the size of each.
    """
    rows = job.rows(range(0 if job.has_groups else after.input, len(job.inputs)))
    waiting = job.batches(_sorted(members_of(rows, job.group_by), on_read) if job.has_groups else rows, after)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A local model uses every core by itself.
    may_spread = cores > 1 and not job.is_piped and isinstance(search.options.get("scorer"), BackendScorer | None)
    worker, until = BatchRunner(job, search), None
    for batch in waiting:
        if may_spread and until and time.monotonic() > until:
            yield from _spread(job, itertools.chain([batch], waiting), cores)
            return
        yield worker.examine(batch)
        until = until or time.monotonic() + _ALONE_SECONDS  # the first batch also loads what all need


def _sorted(members: Iterable[Member], on_read: Callable[[int], None]) -> Iterator[Member]:
    with closing(sqlite3.connect("")) as database:  # a temporary file that no other process can open
        database.execute("CREATE TABLE members (name, number, line, row)")
        for position, row in members:
            database.execute("INSERT INTO members VALUES (?, ?, ?, ?)", (*position, pickle.dumps(row)))
            on_read(row.size)
        for *place, pickled in database.execute("SELECT * FROM members ORDER BY name, number, line"):
            yield Position(*place), pickle.loads(pickled)


def _spread(job: CorpusRun, waiting: Iterable[RowBatch], cores: int) -> Iterator[Output]:
    pool = process_pool(cores, start_worker, job, multiprocessing.get_context("spawn").Semaphore(_SCORER_REQUESTS))
    running: deque[Future[Output]] = deque()
    try:
        for batch in waiting:
            running.append(pool.submit(examine_in_worker, batch))
            if len(running) > 3 * cores:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    except BrokenProcessPool:
        raise DetectionError("a worker process died, perhaps for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


_held_open = ExitStack()
_worker: BatchRunner | None = None


def start_worker(job: CorpusRun, turns: Any = None) -> None:
    """Give this process its worker, unless it has one. The search stays open, since a process serves only one job."""
    global _worker
    BackendScorer.turns = turns or nullcontext()
    _worker = _worker or BatchRunner(job, _held_open.enter_context(job.open_search()))


def examine_in_worker(batch: RowBatch) -> Output:
    assert _worker
    return _worker.examine(batch)


@contextmanager
def journaled(
    run_after: Callable[[Position], Iterable[Output]], watch: Callable[[Output], object], output: str, identity: object
) -> Iterator[Iterator[Output]]:
    """Complete a run in a hidden file beside its `output`, and yield its outputs. `watch` sees each as it comes.

    Only a run with the same `identity` takes up what the file holds. For a URL, the file lies in the current folder.
    It is deleted when the block ends well, or if it holds nothing.
    """
    name, digest = Path(output.partition("?")[0]), hashlib.sha256(repr((output, identity)).encode()).digest()
    path, worth_keeping = (Path() if is_url(output) else name.parent) / f".{name.name}.partial", True

    def stored() -> Iterator[Output]:
        rows = database.execute("SELECT output FROM outputs ORDER BY rowid")
        return (msgspec.msgpack.decode(packed, type=Output) for (packed,) in rows)

    try:
        path.touch(0o600)
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.executescript(_JOURNAL)
            database.execute("DELETE FROM outputs WHERE identity != ?", [digest])
            after, worth_keeping = Position(), False
            for each in stored():
                after, worth_keeping = each.end, True
                watch(each)
            for each in run_after(after):
                database.execute("INSERT INTO outputs VALUES (?, ?)", [digest, msgspec.msgpack.encode(each)])
                worth_keeping = True
                watch(each)
            yield stored()
            worth_keeping = False
    except sqlite3.Error as error:
        raise DetectionError(f"{path}: {error}. If no other run is writing it, make room or delete it") from None
    except OSError as error:
        raise (OSError(error.errno, error.strerror, str(name)) if error.filename == str(path) else error) from None
    finally:
        if not worth_keeping:
            path.unlink()
