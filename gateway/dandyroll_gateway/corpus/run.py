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
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.attribution.groups import RowGroup, collect, is_stray, members_of
from dandyroll_gateway.attribution.result import Examined, Failure
from dandyroll_gateway.attribution.search import Search
from dandyroll_gateway.backends.scorer import BackendScorer
from dandyroll_gateway.corpus.files import Input, is_url
from dandyroll_gateway.corpus.formats import Format
from dandyroll_gateway.documents.rows import Row
from dandyroll_gateway.jobs import process_pool

LARGE = 1000
"""A run of more rows than this is large."""

_ALONE_SECONDS = 2
"""About what other processes take to start."""

_SMALL_BATCH, _LARGE_BATCH, _BATCH_CHARACTERS = 32, 2000, 1_000_000
_SCORER_REQUESTS = 2
"""At once, however many cores there are, since the backends also serve tenants."""

_JOURNAL = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS outputs (identity, output)
"""

Position = tuple[str, int, int]
"""A place in the order of the results: a group's name, or "" with the numbers of an input and of its row."""

START: Position = "", 0, 0


@dataclass(frozen=True)
class Job:
    """All that a process needs to do its part of a run."""

    inputs: Sequence[Input]
    open_search: Callable[[], AbstractContextManager[Search]]
    hints: dict[str, Any]
    format: Format
    text_field: str | None = None
    jsonl: bool = False
    group_by: str | None = None
    together: bool = False
    keep: str | None = None
    """To write the "marked" or the "unmarked" rows in place of results."""
    screen: bool | None = None
    use_backends: bool | None = None
    """If this or `screen` is None, the size decides: a large run is screened, and sends no text to a backend."""
    large: bool = False
    """Whether the run is known to be large from the start. A pipe turns out large only as it is read."""

    @property
    def has_groups(self) -> bool:
        return bool(self.group_by or self.together)

    @property
    def is_piped(self) -> bool:
        return any(each.size is None for each in self.inputs)

    @property
    def total_bytes(self) -> int | None:
        return None if self.is_piped else sum(each.size or 0 for each in self.inputs)

    def rows(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[Position, Row]]:
        """The rows of all inputs, or of those with these numbers."""
        for number in range(len(self.inputs)) if numbers is None else numbers:
            for line, row in enumerate(self.inputs[number].rows(self.text_field, self.jsonl), start=1):
                yield ("", number, line), row

    def first_rows(self) -> list[Row]:
        """Enough rows to tell a large run, with only the names and types of their fields."""
        rows = itertools.islice((row for _, row in self.rows()), LARGE + 1)
        return [Row(source=row.source, error=row.error, fields=_sketch(row.fields)) for row in rows]

    def members(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[Position, Row]]:
        """The rows, each at a position that has the name of its group."""
        for (_, number, line), row in self.rows(numbers):
            yield from (((name, number, line), member) for name, member in members_of(row, self.group_by))


def _sketch(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value[:0] if isinstance(value, str | bytes) else value for name, value in fields.items()}


class Batch(NamedTuple):
    items: list[Row | RowGroup]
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


def batches(job: Job, items: Iterable[tuple[Position, Row | RowGroup]]) -> Iterator[Batch]:
    """Cut items into batches. A pipe's rows go one by one, since whoever writes the next may wait for an answer."""
    most = 1 if job.is_piped else _LARGE_BATCH if job.large else _SMALL_BATCH
    batch, size = list[Row | RowGroup](), 0
    for end, item in items:
        batch.append(item)
        if isinstance(item, Row):
            item.fields = item.fields if job.keep else {}
            size += len(item.file.data if item.file else item.text or item.hints.get("token_ids") or "")
            size += sum(len(value) for value in item.fields.values() if isinstance(value, str | bytes))
        else:
            size += sum(map(len, item.contents.values()))
        if len(batch) == most or size > _BATCH_CHARACTERS:
            yield Batch(batch, end)
            batch, size = [], 0
    if batch:
        yield Batch(batch, end)


def group_batches(job: Job, members: Iterable[tuple[Position, Row]], strays: int, after: Position) -> Iterator[Batch]:
    """Gather sorted members into batches of groups, leaving out those up to `after`."""

    def items() -> Iterator[tuple[Position, Row | RowGroup]]:
        for name, own in itertools.groupby(members, lambda member: member[0][0]):
            if not name:
                yield from (member for member in own if member[0] > after)
            elif name > after[0]:
                yield (name, 0, 0), collect(name, (row for _, row in own), strays)

    return batches(job, items())


class Worker:
    """Examines a job's batches, and encodes their results."""

    def __init__(self, job: Job, search: Search) -> None:
        self._job, self._search = job, search
        self._for_large = search if job.use_backends else replace(search, scorers={}, _scopes={})

    def examine(self, batch: Batch) -> Output:
        job = self._job
        large = job.large or batch.end[2] > LARGE
        search = self._for_large if large else self._search
        screen = large and not (job.use_backends or search.options.get("scorer")) if job.screen is None else job.screen
        results: list[Examined] = [
            search.examine_row(item, job.hints, screen) if isinstance(item, Row) else item.examine(search, job.hints)
            for item in batch.items
        ]
        answers, rows = [answer for answer, _ in results], [item for item in batch.items if isinstance(item, Row)]
        if job.keep:
            wanted = ("watermarked",) if job.keep == "marked" else ("not_watermarked", "uncertain")
            data = job.format.encode_rows(
                [row for row, each in zip(rows, answers, strict=True) if each.verdict in wanted]
            )
        else:
            data = job.format.encode_results(results)
        errors = [f"{answer.source}: {answer.error}" for answer in answers if isinstance(answer, Failure)]
        found = sum(answer.verdict == "watermarked" for answer in answers)
        screened = sum(getattr(answer, "doubt", None) == "screened" for answer in answers)
        return Output(
            batch.end, data, sum(row.size for row in rows), len(answers) - len(errors), found, screened, errors
        )


def run_here(job: Job, search: Search, on_read: Callable[[int], None], after: Position) -> Iterator[Output]:
    """Examine all that comes after a position: in this process at first, and on every core if that takes a while.

    Groups need all rows to be read first. Meanwhile `on_read` gets the size of each.
    """
    if job.has_groups:
        with closing(sqlite3.connect("")) as database:  # a temporary file that no other process can open
            yield from _examined(job, search, group_batches(job, *_sorted_members(job, database, on_read), after))
    else:
        rows = (each for each in job.rows(range(after[1], len(job.inputs))) if each[0] > after)
        yield from _examined(job, search, batches(job, rows))


def _sorted_members(
    job: Job, database: sqlite3.Connection, on_read: Callable[[int], None]
) -> tuple[Iterator[tuple[Position, Row]], int]:
    """Return the members in the order of their positions, and the number of strays."""
    database.execute("CREATE TABLE members (name, number, line, stray, row)")
    for position, row in job.members():
        stray = is_stray(position[0], row)
        database.execute("INSERT INTO members VALUES (?, ?, ?, ?, ?)", (*position, stray, pickle.dumps(row)))
        on_read(row.size)
    (strays,) = database.execute("SELECT count(*) FROM members WHERE stray").fetchone()
    ordered = database.execute("SELECT name, number, line, row FROM members ORDER BY name, number, line")
    return (((name, number, line), pickle.loads(row)) for name, number, line, row in ordered), strays


def _examined(job: Job, search: Search, waiting: Iterator[Batch]) -> Iterator[Output]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    scorer = search.options.get("scorer")
    # A local model uses every core by itself.
    may_spread = cores > 1 and not job.is_piped and (scorer is None or isinstance(scorer, BackendScorer))
    worker, until = Worker(job, search), None
    for batch in waiting:
        if may_spread and until and time.monotonic() > until:
            yield from _spread(job, itertools.chain([batch], waiting), cores)
            return
        yield worker.examine(batch)
        until = until or time.monotonic() + _ALONE_SECONDS  # the first batch also loads what all need


def _spread(job: Job, waiting: Iterable[Batch], cores: int) -> Iterator[Output]:
    pool = process_pool(cores, _begin, job, multiprocessing.get_context("spawn").Semaphore(_SCORER_REQUESTS))
    running: deque[Future[Output]] = deque()
    try:
        for batch in waiting:
            running.append(pool.submit(_examine, batch))
            if len(running) > 3 * cores:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    except BrokenProcessPool:
        raise DetectionError("a worker process died, perhaps for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


_held_open = ExitStack()
_worker: Worker


def worker_for(job: Job) -> Worker:
    """A worker whose search stays open as long as its process."""
    return Worker(job, _held_open.enter_context(job.open_search()))


def _begin(job: Job, turns: Any) -> None:
    global _worker
    BackendScorer.turns, _worker = turns, worker_for(job)


def _examine(batch: Batch) -> Output:
    return _worker.examine(batch)


class Journal(NamedTuple):
    """The outputs of a run so far."""

    database: sqlite3.Connection
    identity: bytes

    def outputs(self) -> Iterator[Output]:
        stored = self.database.execute("SELECT output FROM outputs ORDER BY rowid")
        return (msgspec.msgpack.decode(output, type=Output) for (output,) in stored)

    def resume(self, run_after: Callable[[Position], Iterable[Output]]) -> Iterator[Output]:
        """Give the outputs that are stored, then store and give those of the rest of the run."""
        after = START
        for output in self.outputs():
            after = output.end
            yield output
        for output in run_after(after):
            self.database.execute("INSERT INTO outputs VALUES (?, ?)", [self.identity, msgspec.msgpack.encode(output)])
            yield output


@contextmanager
def journal_for(output: str, identity: object) -> Iterator[Journal]:
    """Open the hidden file beside a run's output. Only a run with the same `identity` takes up what it holds.

    For a URL it lies in the current folder. It is deleted when the block ends well, or if it holds nothing.
    """
    name, digest = Path(output.partition("?")[0]), hashlib.sha256(repr((output, identity)).encode()).digest()
    path, worth_keeping = (Path() if is_url(output) else name.parent) / f".{name.name}.partial", True
    try:
        path.touch(0o600)
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.executescript(_JOURNAL)
            database.execute("DELETE FROM outputs WHERE identity != ?", [digest])
            try:
                yield Journal(database, digest)
                worth_keeping = False
            except BaseException:
                worth_keeping = bool(database.execute("SELECT 1 FROM outputs").fetchone())
                raise
    except sqlite3.Error as error:
        raise DetectionError(f"{path}: {error}. If no other run is writing it, make room or delete it") from None
    except OSError as error:
        raise (OSError(error.errno, error.strerror, str(name)) if error.filename == str(path) else error) from None
    finally:
        if not worth_keeping:
            path.unlink()
