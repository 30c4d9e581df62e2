"""The spool: a SQLite queue that keeps records and seals until they are sealed and Redis has held them for a while.

A batch of records is first unsent, then sent and waiting for its seal, then settled, and at last removed. The spool is
also the writer that the seals name: it has that id, and the head of each tenant's chain. All workers share one file, so
any of them delivers and seals what a dead one left behind. Ages are monotonic, so no jump of the clock holds a batch.
"""

import fcntl
import logging
import os
import secrets
import sqlite3
import struct
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

import msgspec

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.seals import Head, Seal
from dandyroll_gateway.ledger.storage import legacy
from dandyroll_gateway.ledger.storage.store import UNKNOWN_TENANT, Entry, count_records, loss

BATCHES_AT_ONCE = 20

_FILES = "spool-1.sqlite", "spool-2.sqlite", "spool-3.sqlite"
"""By version. The last is the one in use."""

# `since` is when a row was last sent, by the monotonic clock. `place` is where and in which boot the id was chosen.
_SCHEMA = """
    CREATE TABLE batches (
        id INTEGER PRIMARY KEY AUTOINCREMENT, sent INTEGER DEFAULT false, since REAL DEFAULT 0, settled REAL,
        unsealed INTEGER DEFAULT false, stamps BLOB, records INTEGER, tenants BLOB, checksum INTEGER, entries BLOB
    );
    CREATE INDEX queue ON batches (sent, id, records);
    CREATE INDEX awaiting_seal ON batches (id, records, since) WHERE unsealed;
    CREATE TABLE seals (id INTEGER PRIMARY KEY AUTOINCREMENT, since REAL, checksum INTEGER, token BLOB);
    CREATE TABLE chains (tenant TEXT PRIMARY KEY, open INTEGER, head BLOB);
    CREATE TABLE writer (id TEXT, place TEXT, sealed_at REAL);
    INSERT INTO writer VALUES ('', '', 0);
"""

_NOT_DAMAGE = ("FULL", "IOERR", "BUSY", "LOCKED", "CANTOPEN", "READONLY", "NOMEM", "PERM", "PROTOCOL")
_NOTE = struct.Struct("<QQ")
"""In the lock file, which a full disk still lets us write: records not yet sent, and records known to be lost."""

log = logging.getLogger(__name__)


class SpoolError(Exception):
    pass


class DamagedRowError(SpoolError):
    """A batch or a seal failed its checksum. It has been given up, so the next attempt gets further."""


@dataclass(slots=True, eq=False)
class SpooledBatch:
    id: int
    entries: list[Entry]
    stamps: dict[str, bytes] | None
    """By tenant, once it has been sent under a signing key."""
    unsealed: bool
    settled: float | None
    """By Redis's clock, when it was sealed or, until then, when it was first sent."""

    @property
    def tenants(self) -> set[str]:
        return {entry.tenant for entry in self.entries} - {UNKNOWN_TENANT}


class SpooledSeal(NamedTuple):
    id: int
    token: bytes
    seal: Seal


class BaseSpool:
    """The queue itself. A subclass provides the database."""

    def __init__(self) -> None:
        self.lost = 0
        """Records that this process found damaged."""
        self._mutex = threading.RLock()

    def _connected(self) -> AbstractContextManager[Connection]:
        raise NotImplementedError

    def delivering(self) -> AbstractContextManager[object]:
        """Return a lock under which one worker at a time delivers and seals, so that Redis gets everything in order."""
        return nullcontext()

    @contextmanager
    def _database(self) -> Iterator[Connection]:
        try:
            with self._mutex, self._connected() as database:
                yield database
        except (sqlite3.Error, OSError) as error:
            raise SpoolError(getattr(error, "strerror", None) or str(error)) from None

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._database() as database:
            return database.execute(statement, values).fetchall()

    def _apply(self, statement: str, ids: list[int]) -> None:
        if ids:
            self._query(f"{statement} WHERE id IN ({','.join('?' * len(ids))})", *ids)

    def append(self, entries: list[Entry]) -> None:
        with self._database() as database:
            _insert(database, entries)

    def unsent_batches(self) -> list[SpooledBatch]:
        return self._batches("sent = false", BATCHES_AT_ONCE)

    def sent_batches(self, *, only_unsealed: bool = False) -> Iterator[list[SpooledBatch]]:
        """Yield the batches that were sent, a few at a time."""
        condition, after = "unsealed" if only_unsealed else "sent = true", 0
        while batches := self._batches(f"{condition} AND id > {after}", BATCHES_AT_ONCE):
            yield batches
            after = batches[-1].id

    def settled_batches(self, age: float, most: int) -> list[SpooledBatch]:
        """Return the oldest batches that wait for no seal, and were sent at least `age` seconds ago."""
        oldest = f"id IN (SELECT id FROM batches WHERE sent = true ORDER BY id LIMIT {most})"
        return self._batches(f"{oldest} AND NOT unsealed AND {_older_than(age)}", most)

    def _batches(self, condition: str, most: int) -> list[SpooledBatch]:
        columns = "id, stamps, unsealed, settled, checksum, entries"
        rows = self._query(f"SELECT {columns} FROM batches WHERE {condition} ORDER BY id LIMIT ?", most)
        batches, damaged = [], []
        for number, stamps, unsealed, settled, checksum, packed in rows:
            entries, by_tenant = _entries(packed, checksum), _unpacked(stamps, dict[str, bytes])
            if entries and (by_tenant is not None or not stamps):
                batches.append(SpooledBatch(number, entries, by_tenant, unsealed, settled))
            else:
                damaged.append(number)
        if damaged:
            self._give_up(damaged)
            raise DamagedRowError
        return batches

    def _give_up(self, damaged: list[int]) -> None:
        """Remove damaged batches, and queue a report of the loss of those that were not sent."""
        lost = 0
        with self._database() as database, _transaction(database):
            statement = "DELETE FROM batches WHERE id = ? RETURNING sent, unsealed, records, tenants"
            rows = [row for number in damaged for row in database.execute(statement, (number,))]
            for sent, unsealed, records, tenants in rows:
                if unsealed:  # no seal could agree with what Redis has of it
                    _begin_new_chains(database)
                if not sent:
                    counts = _unpacked(tenants, dict[str, int]) or {UNKNOWN_TENANT: records}
                    _insert(database, [loss(*item) for item in counts.items()])
                    lost += sum(counts.values())
        self._report_damage("a batch fails its checksum", lost)

    def _report_damage(self, cause: str, lost: int) -> None:
        self.lost += lost
        log.error("the spool was damaged", extra={"fields": {"cause": cause, "lost": lost}})

    def mark_sent(self, batches: Iterable[SpooledBatch], now: float) -> None:
        """Note a first delivery. The batches that were given stamps now wait for their seal."""
        changes = "sent = true, since = ?1, unsealed = ?2 IS NOT NULL, stamps = ?2, settled = ?3"
        rows = [(time.monotonic(), one.stamps and msgspec.msgpack.encode(one.stamps), now, one.id) for one in batches]
        with self._database() as database, _transaction(database):
            database.executemany(f"UPDATE batches SET {changes} WHERE id = ?4", rows)

    def touch(self, batches: Iterable[SpooledBatch], seals: Iterable[SpooledSeal] = ()) -> None:
        """Note that these batches and seals have just been sent."""
        self._apply(f"UPDATE batches SET since = {time.monotonic()}", [batch.id for batch in batches])
        self._apply(f"UPDATE seals SET since = {time.monotonic()}", [seal.id for seal in seals])

    def remove(self, batches: Iterable[SpooledBatch], seals: Iterable[SpooledSeal] = ()) -> None:
        self._apply("DELETE FROM batches", [batch.id for batch in batches])
        self._apply("DELETE FROM seals", [seal.id for seal in seals])

    def resend_unstamped(self) -> None:
        """Queue again what was sent without a signing key, so that it is sealed after all."""
        self._query("UPDATE batches SET sent = false WHERE sent = true AND stamps IS NULL")

    def unsent_seals(self) -> list[SpooledSeal]:
        return self._seals("since IS NULL")

    def sent_seals(self, age: float = 0) -> list[SpooledSeal]:
        """Return the seals that were sent at least `age` seconds ago."""
        return self._seals(_older_than(age) if age else "since IS NOT NULL")

    def _seals(self, condition: str) -> list[SpooledSeal]:
        rows = self._query(f"SELECT id, checksum, token FROM seals WHERE {condition} ORDER BY id")
        if damaged := [number for number, checksum, token in rows if not _is_intact(token, checksum)]:
            self._apply("DELETE FROM seals", damaged)
            self._report_damage("a seal fails its checksum", 0)
            raise DamagedRowError
        return [SpooledSeal(number, token, signing.read_unverified(token, Seal)) for number, _, token in rows]

    def heads(self, tenants: Iterable[str]) -> tuple[str, dict[str, Head]]:
        """Return the writer's id, and the heads of its chains for these tenants."""
        with self._database() as database:
            [writer] = database.execute("SELECT id FROM writer").fetchone()
            heads = dict(database.execute("SELECT tenant, head FROM chains"))
            try:
                return writer, {name: msgspec.json.decode(heads.get(name, "[]"), type=Head) for name in tenants}
            except msgspec.DecodeError:
                raise sqlite3.DatabaseError("a chain's head cannot be read") from None

    def open_chains(self) -> list[str]:
        return [tenant for [tenant] in self._query("SELECT tenant FROM chains WHERE open")]

    def add_seals(self, seals: Mapping[bytes, Seal], *, settle_batches: bool) -> None:
        """Queue seals, and with `settle_batches`, settle every batch that waits for one."""
        heads = [(seal.tenant, seal.open, msgspec.json.encode(Head.of(token, seal))) for token, seal in seals.items()]
        with self._database() as database, ExitStack() as stack:
            # They are synced to disk before anyone sees them, so that no number is ever signed twice.
            database.execute("PRAGMA synchronous = FULL")
            stack.callback(database.execute, "PRAGMA synchronous = NORMAL")
            stack.enter_context(_transaction(database))
            [writer] = database.execute("SELECT id FROM writer").fetchone()
            if any(seal.writer != writer for seal in seals.values()):
                raise SpoolError("it was replaced")
            if settle_batches:
                settled = max((seal.time for seal in seals.values()), default=None)
                database.execute("UPDATE batches SET unsealed = false, settled = ? WHERE unsealed", (settled,))
            if settle_batches or not database.execute("SELECT 1 FROM chains WHERE open").fetchall():
                database.execute("UPDATE writer SET sealed_at = ?", (time.monotonic(),))
            database.executemany("REPLACE INTO chains VALUES (?, ?, ?)", heads)
            _insert_seals(database, seals)

    def abandon_chains(self) -> None:
        with self._database() as database, _transaction(database):
            _begin_new_chains(database)

    def _number(self, statement: str) -> float:
        return float(self._query(statement)[0][0] or 0)

    @property
    def seconds_since_sealing(self) -> float:
        return abs(time.monotonic() - self._number("SELECT sealed_at FROM writer"))

    @property
    def seconds_unsealed(self) -> float:
        """The age of the oldest batch that was delivered and has no seal yet."""
        return max(0, self._number(f"SELECT {time.monotonic()} - min(since) FROM batches WHERE unsealed"))

    @property
    def unsealed(self) -> int:
        return int(self._number("SELECT total(records) FROM batches WHERE unsealed"))

    @property
    def unsent(self) -> int:
        return int(self._number("SELECT total(records) FROM batches WHERE sent = false"))

    @property
    def size(self) -> float:
        """Bytes in use."""
        tables = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return self._number(f"SELECT (page_count - freelist_count) * page_size FROM {tables}")


class MemorySpool(BaseSpool):
    """Stands in while the disk takes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._memory = _open_database(":memory:")
        self._memory.executescript(_SCHEMA)
        self.abandon_chains()  # which gives it an id
        self.close = self._memory.close

    def _connected(self) -> AbstractContextManager[Connection]:
        return nullcontext(self._memory)


class Spool(BaseSpool):
    """The spool in a state folder. A file that is damaged or of an earlier version is replaced by what can be saved."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._paths = folder, [folder / name for name in _FILES]
        self._path = self._paths[-1]
        self._lock: int | None = None
        self._connection: Connection | None = None
        self._inode, self._is_placed = 0, False

    @contextmanager
    def delivering(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((self._folder / "delivery.lock").open("w")), fcntl.LOCK_EX)
            except OSError as error:
                raise SpoolError(error.strerror) from None
            yield

    @property
    def unsent(self) -> int:
        """It also notes the number outside the file, so that if the file is lost, the loss can be counted."""
        records = super().unsent
        with self._mutex, suppress(OSError), self._locked(fcntl.LOCK_SH) as lock:
            os.pwrite(lock, records.to_bytes(8, "little"), 0)
        return records

    def close(self, lost: int = 0) -> None:
        """Close the file, and leave a note of the `lost` records for the next start to report."""
        if self._connection:
            self._connection.close()
            self._connection = None
        if lost:
            with suppress(OSError), self._locked(fcntl.LOCK_EX) as lock:
                unsent, earlier = _read_note(lock)
                os.pwrite(lock, _NOTE.pack(unsent, earlier + lost), 0)

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        """Yield the database, which no worker replaces while the block runs."""
        try:
            while True:
                with self._locked(fcntl.LOCK_SH):
                    if self._connection and self._inode == self._current_inode():
                        if not self._is_placed:
                            self._note_place(self._connection)
                        yield self._connection
                        return
                with self._locked(fcntl.LOCK_EX) as lock:
                    self._open(lock)
        except sqlite3.Error as error:
            if _is_damage(error):
                with self._locked(fcntl.LOCK_EX) as lock:
                    if self._inode == self._current_inode():
                        self._replace(lock)
            raise

    def _note_place(self, database: Connection) -> None:
        """Become a new writer in a copy of the file, and after a reboot, which may have undone the last seals."""
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        place = f"{boot} {self._path.stat().st_dev} {self._inode}"
        with _transaction(database):
            if database.execute("UPDATE writer SET place = ?1 WHERE place IS NOT ?1", (place,)).rowcount:
                _begin_new_chains(database)
        self._is_placed = True

    def _current_inode(self) -> int:
        """Return the file's inode, or 0 if it is absent or empty."""
        with suppress(FileNotFoundError):
            status = self._path.stat()
            return status.st_ino if status.st_size else 0
        return 0

    @contextmanager
    def _locked(self, kind: int) -> Iterator[int]:
        if self._lock is None:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(self._folder / "spool.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, kind)
        try:
            yield self._lock
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _open(self, lock: int) -> None:
        self.close()
        if not self._current_inode() or any(map(Path.exists, self._paths[:-1])) or _damage(self._path):
            self._replace(lock)
        database = _open_database(self._path)
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        unsent, lost = _read_note(lock)
        if lost:
            _insert(database, [loss(UNKNOWN_TENANT, lost)])
        os.pwrite(lock, _NOTE.pack(unsent, 0), 0)
        self._connection, self._inode, self._is_placed = database, self._current_inode(), False

    def _replace(self, lock: int) -> None:
        """Copy what can be read to a new file. It is a new writer, which stamps anew what was not sealed."""
        self.close()
        draft, (first, second, current) = self._folder / f".{self._path.name}", self._paths
        draft.unlink(missing_ok=True)
        damaged = {path: cause for path in self._paths if (cause := _damage(path))}
        with closing(_open_database(draft)) as database:
            database.executescript(_SCHEMA)
            with _transaction(database):
                lost = max(_copy_version_1(first, database), first in damaged)  # it kept no count outside the file
                saved = _copy(second, database) + _copy(current, database)
                lost += max(0, _read_note(lock)[0] - saved)
                if lost:
                    _insert(database, [loss(UNKNOWN_TENANT, lost)])
        for path in (current, first, second):
            if path in damaged:
                path.replace(path.with_suffix(".damaged"))
            for ending in ("-wal", "-shm"):
                Path(f"{path}{ending}").unlink(missing_ok=True)
            if path == current:
                draft.replace(path)
            else:
                path.unlink(missing_ok=True)
        if damaged or lost:
            self._report_damage("; ".join(damaged.values()) or "records are unreadable or gone", lost)


def problems(folder: Path) -> list[str]:
    """Return what is wrong with the spool in this state folder. It changes nothing."""
    first, *later = paths = [folder / name for name in _FILES]
    if not (found := list(filter(None, map(_damage, paths)))):
        unreadable = sum(not _is_intact(*row) for path in later for row in _readable_rows(path, "entries, checksum"))
        unreadable += sum(not legacy.spooled_entries(*row) for row in _readable_rows(first, "entries"))
        found = [f"{folder}: {unreadable} of the spool's batches cannot be read"] if unreadable else []
    return [f"{cause}. `dandyroll serve` saves what it can, and counts the rest as lost" for cause in found]


def _open_database(path: Path | str) -> Connection:
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False)


@contextmanager
def _transaction(database: Connection) -> Iterator[None]:
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield


def _begin_new_chains(database: Connection) -> None:
    """Become a new writer. The old chains stay open, and what they had not sealed is sent again under a new stamp."""
    database.execute("UPDATE batches SET sent = false, unsealed = false, stamps = NULL WHERE unsealed")
    database.execute("DELETE FROM chains")
    database.execute("UPDATE writer SET id = ?", (secrets.token_hex(8),))


def _older_than(age: float) -> str:
    """Return a condition on `since`. A time in the future is from before a reboot."""
    return f"since NOT BETWEEN {time.monotonic() - age} AND {time.monotonic()}"


def _insert(database: Connection, entries: list[Entry], **state: object) -> None:
    """Add a batch. `state` has the values of any further columns."""
    counts, packed = count_records(entries), msgspec.msgpack.encode(entries)
    row = state | {"records": counts.total(), "tenants": msgspec.msgpack.encode(counts)}
    row |= {"checksum": zlib.crc32(packed), "entries": packed}
    database.execute(f"INSERT INTO batches ({','.join(row)}) VALUES ({','.join('?' * len(row))})", list(row.values()))


def _insert_seals(database: Connection, tokens: Iterable[bytes]) -> None:
    rows = ((zlib.crc32(token), token) for token in tokens)
    database.executemany("INSERT INTO seals (checksum, token) VALUES (?, ?)", rows)


def _is_intact(content: Any, checksum: Any) -> bool:
    return isinstance(content, bytes) and zlib.crc32(content) == checksum


def _unpacked(packed: Any, kind: type) -> Any:
    """Return a cell's MessagePack as that type, or None if it is not one."""
    with suppress(msgspec.DecodeError, TypeError, ValueError):
        return msgspec.msgpack.decode(packed, type=kind)
    return None


def _entries(packed: Any, checksum: Any) -> list[Entry] | None:
    return _unpacked(packed, list[Entry]) if _is_intact(packed, checksum) else None


def _read_note(lock: int) -> tuple[int, ...]:
    return _NOTE.unpack(os.pread(lock, _NOTE.size, 0).ljust(_NOTE.size, b"\0"))


def _is_damage(error: Exception) -> bool:
    return not getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(_NOT_DAMAGE)


def _damage(path: Path) -> str | None:
    """Return what SQLite finds wrong with a file, if anything."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        with closing(_open_database(path)) as database:
            database.execute("SELECT id, sent, since, records, entries FROM batches LIMIT 0")
            [verdict] = database.execute("PRAGMA integrity_check(1)").fetchone()
    except (sqlite3.Error, UnicodeError) as error:
        if not _is_damage(error):
            raise
        verdict = str(error)
    return None if verdict == "ok" else f"{path}: {verdict.splitlines()[-1]}"


def _readable_rows(path: Path, columns: str, table: str = "batches") -> Iterator[Any]:
    """Yield the rows that can be read, one at a time, so that a bad page costs only its own batches."""
    if not path.exists():
        return
    with closing(_open_database(path)) as database:
        ids = set()
        for order in ("ASC", "DESC"):
            with suppress(sqlite3.DatabaseError, UnicodeError):
                database.execute("PRAGMA writable_schema = ON")  # or a file that was cut short is refused whole
                for [number] in database.execute(f"SELECT id FROM {table} NOT INDEXED ORDER BY id {order}"):
                    ids.add(number)
        for number in sorted(ids):
            with suppress(sqlite3.DatabaseError):
                yield from database.execute(f"SELECT {columns} FROM {table} WHERE id = ?", (number,)).fetchall()


def _copy(path: Path, database: Connection) -> int:
    """Copy a spool of version 2 or 3, and return how many unsent records that saved."""
    saved, is_current = 0, path.name == _FILES[-1]
    columns = f"sent, unsealed, stamps, {'settled' if is_current else 'NULL'}, records, checksum, entries"
    for sent, unsealed, stamps, settled, records, checksum, packed in _readable_rows(path, columns):
        if not (entries := _entries(packed, checksum)):
            continue
        if not is_current and (tokens := legacy.spooled_seals(packed)):
            _insert_seals(database, tokens)
            continue
        # Version 2 queued a sealed batch again if Redis had lost it. It keeps its stamps, and is looked for.
        _insert(database, entries, sent=bool(sent or stamps), unsealed=bool(unsealed), stamps=stamps, settled=settled)
        saved += 0 if sent else records
    _insert_seals(database, (row[0] for row in _readable_rows(path, "token, checksum", "seals") if _is_intact(*row)))
    return saved


def _copy_version_1(path: Path, database: Connection) -> int:
    """Copy a spool of version 1, and return how many unsent records could not be read."""
    lost = 0
    for sent, records, packed in _readable_rows(path, "sent, records, entries"):
        # Version 1 had no seals. b"\x80" is an empty map of stamps, so what it sent is not queued for sealing.
        if entries := legacy.spooled_entries(packed):
            _insert(database, entries, sent=bool(sent), stamps=b"\x80" if sent else None)
        elif not sent:
            lost += records
    return lost
