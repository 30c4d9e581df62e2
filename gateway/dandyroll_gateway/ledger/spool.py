"""The spool: records from before they go to Redis until they are sealed and well after they have arrived, and seals.

All workers share one SQLite file, so any of them delivers and seals what a dead one left behind. The spool is the
writer whose id the seals bear. Its ages are monotonic, so that no jump of the clock holds a batch back.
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
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dandyroll_gateway.ledger import legacy, signing
from dandyroll_gateway.ledger.seals import Head, Seal, sha256
from dandyroll_gateway.ledger.store import UNKNOWN_TENANT, Entry, loss

SENT_AT_ONCE = 20
"""Batches."""

_NAME, _EARLIER_NAMES = "spool-3.sqlite", ("spool-1.sqlite", "spool-2.sqlite")

# `since` is when a row was last sent, by the monotonic clock. `settled` is when its seal was made, by Redis's.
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


class DamagedBatchError(SpoolError):
    """It has been given up, so the next attempt gets further."""


@dataclass(slots=True)
class Batch:
    id: int
    entries: list[Entry]
    stamps: dict[str, bytes] | None = None
    """By tenant, once it has been sent under a signing key."""
    settled: float | None = None
    """When it was sealed, by Redis's clock. With no signing key, when it was sent."""


class SpooledSeal(NamedTuple):
    id: int
    token: bytes
    seal: Seal


class Spool:
    """A spool in a state folder, or with no folder, in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._file = folder, folder and _SpoolFile(folder)
        self._memory = _open_database(":memory:")
        if not folder:
            self._memory.executescript(_SCHEMA)
        self._mutex = threading.RLock()
        self._checked: sqlite3.Connection | None = None
        self._lost = 0

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._mutex, self._file.connected() if self._file else nullcontext(self._memory) as database:
                if database is not self._checked:
                    place = self._file.place if self._file else "memory"
                    with _transaction(database):
                        if database.execute("SELECT place FROM writer").fetchone() != (place,):
                            _begin_new_chains(database)
                            database.execute("UPDATE writer SET place = ?", (place,))
                    self._checked = database
                yield database
        except (sqlite3.Error, OSError) as error:
            raise SpoolError(getattr(error, "strerror", None) or str(error)) from None

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._database() as database:
            return database.execute(statement, values).fetchall()

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """One worker at a time delivers and seals, so that Redis gets everything in order."""
        with ExitStack() as stack:
            if self._folder:
                try:
                    self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    fcntl.flock(stack.enter_context((self._folder / "delivery.lock").open("w")), fcntl.LOCK_EX)
                except OSError as error:
                    raise SpoolError(error.strerror) from None
            yield

    def append(self, entries: list[Entry]) -> None:
        with self._database() as database:
            _insert(database, entries)

    def unsent_batches(self) -> list[Batch]:
        return self._batches("sent = false", most=SENT_AT_ONCE)

    def sent_batches(self) -> Iterator[list[Batch]]:
        return self._in_pages("sent = true")

    def unsealed_batches(self) -> Iterator[list[Batch]]:
        return self._in_pages("unsealed")

    def settled_batches(self, age: float, most: int) -> list[Batch]:
        """The oldest that wait for no seal, and were sent at least `age` seconds ago."""
        oldest = f"id IN (SELECT id FROM batches WHERE sent = true ORDER BY id LIMIT {most})"
        return self._batches(f"{oldest} AND NOT unsealed AND {_older_than(age)}", most=most)

    def _in_pages(self, condition: str) -> Iterator[list[Batch]]:
        after = 0
        while batches := self._batches(f"{condition} AND id > {after}", most=20):
            yield batches
            after = batches[-1].id

    def _batches(self, condition: str, most: int) -> list[Batch]:
        columns = "id, stamps, settled, checksum, entries"
        rows = self._query(f"SELECT {columns} FROM batches WHERE {condition} ORDER BY id LIMIT ?", most)
        batches = []
        for batch, stamps, settled, checksum, packed in rows:
            try:
                known = stamps and msgspec.msgpack.decode(stamps, type=dict[str, bytes])
                batches.append(Batch(batch, _intact_entries(packed, checksum) or [], known, settled))
            except (msgspec.DecodeError, TypeError, ValueError):
                batches.append(Batch(batch, []))
        if damaged := [batch.id for batch in batches if not batch.entries]:
            self._give_up(damaged)
            raise DamagedBatchError
        return batches

    def _give_up(self, damaged: list[int]) -> None:
        lost = 0
        with self._database() as database, _transaction(database):
            rows = _for_each(
                database, "DELETE FROM batches", damaged, ending="RETURNING sent, unsealed, records, tenants"
            )
            for sent, unsealed, records, tenants in rows:
                if unsealed:  # no seal could agree with what Redis has of it
                    _begin_new_chains(database)
                if not sent:
                    counts = {UNKNOWN_TENANT: records}
                    with suppress(msgspec.DecodeError, TypeError, ValueError):
                        counts = msgspec.msgpack.decode(tenants, type=dict[str, int])
                    if counts:
                        _insert(database, [loss(*item) for item in counts.items()])
                    lost += sum(counts.values())
        self._lost += lost
        log.error("the spool was damaged", extra={"fields": {"cause": "a batch fails its checksum", "lost": lost}})

    def mark_sent(self, batches: Iterable[Batch], now: float) -> None:
        """Those that have been given stamps now wait for their seal."""
        rows = [
            (time.monotonic(), batch.stamps and msgspec.msgpack.encode(batch.stamps), now, batch.id)
            for batch in batches
        ]
        with self._database() as database, _transaction(database):
            database.executemany(
                "UPDATE batches SET sent = true, since = ?1, unsealed = ?2 IS NOT NULL, stamps = ?2, settled = ?3"
                " WHERE id = ?4",
                rows,
            )

    def mark_resent(self, batches: Iterable[Batch], seals: Iterable[SpooledSeal] = ()) -> None:
        with self._database() as database:
            _for_each(database, f"UPDATE batches SET since = {time.monotonic()}", [batch.id for batch in batches])
            _for_each(database, f"UPDATE seals SET since = {time.monotonic()}", [seal.id for seal in seals])

    def resend_unstamped(self) -> None:
        """Queue again what was sent without a signing key, so that it is sealed after all."""
        self._query("UPDATE batches SET sent = false WHERE sent = true AND stamps IS NULL")

    def remove(self, batches: Iterable[Batch], seals: Iterable[SpooledSeal] = ()) -> None:
        with self._database() as database:
            _for_each(database, "DELETE FROM batches", [batch.id for batch in batches])
            _for_each(database, "DELETE FROM seals", [seal.id for seal in seals])

    def unsent_seals(self) -> list[SpooledSeal]:
        return self._seals("since IS NULL")

    def sent_seals(self, age: float = 0) -> list[SpooledSeal]:
        """Those that were sent at least `age` seconds ago."""
        return self._seals(_older_than(age) if age else "since IS NOT NULL")

    def _seals(self, condition: str) -> list[SpooledSeal]:
        rows = self._query(f"SELECT id, checksum, token FROM seals WHERE {condition} ORDER BY id")
        if damaged := [number for number, checksum, token in rows if not _is_intact(token, checksum)]:
            with self._database() as database:
                _for_each(database, "DELETE FROM seals", damaged)
            log.error("the spool was damaged", extra={"fields": {"cause": "a seal fails its checksum", "lost": 0}})
            raise DamagedBatchError
        return [SpooledSeal(number, token, signing.read_unverified(token, Seal)) for number, _, token in rows]

    def heads(self, tenants: Iterable[str]) -> tuple[str, dict[str, Head]]:
        """The writer's id, and how far its chains for these tenants have come."""
        with self._database() as database:
            [writer] = database.execute("SELECT id FROM writer").fetchone()
            rows = {
                name: database.execute("SELECT head FROM chains WHERE tenant = ?", (name,)).fetchone()
                for name in tenants
            }
            try:
                return writer, {
                    name: msgspec.json.decode(row[0], type=Head) if row else Head() for name, row in rows.items()
                }
            except msgspec.DecodeError:
                raise sqlite3.DatabaseError("a chain's head cannot be read") from None

    def open_chains(self) -> list[str]:
        return [tenant for [tenant] in self._query("SELECT tenant FROM chains WHERE open")]

    def add_seals(self, seals: Mapping[bytes, Seal], *, cover_batches: bool) -> None:
        """Sync seals to disk before anyone sees them, so that no number is ever signed twice."""
        heads = [
            (one.tenant, one.open, msgspec.json.encode(Head(one.number, sha256(token), one.time, one.began, one.open)))
            for token, one in seals.items()
        ]
        with self._database() as database:
            database.execute("PRAGMA synchronous = FULL")
            try:
                with _transaction(database):
                    [writer] = database.execute("SELECT id FROM writer").fetchone()
                    if any(seal.writer != writer for seal in seals.values()):
                        raise SpoolError("it was replaced")
                    if cover_batches:
                        settled = max((seal.time for seal in seals.values()), default=None)
                        database.execute("UPDATE batches SET unsealed = false, settled = ? WHERE unsealed", (settled,))
                    if cover_batches or not database.execute("SELECT 1 FROM chains WHERE open").fetchall():
                        database.execute("UPDATE writer SET sealed_at = ?", (time.monotonic(),))
                    database.executemany("REPLACE INTO chains VALUES (?, ?, ?)", heads)
                    _insert_seals(database, seals)
            finally:
                database.execute("PRAGMA synchronous = NORMAL")

    def abandon_chains(self) -> None:
        with self._database() as database, _transaction(database):
            _begin_new_chains(database)

    @property
    def seconds_since_sealing(self) -> float:
        return float(abs(time.monotonic() - self._query("SELECT sealed_at FROM writer")[0][0]))

    @property
    def seconds_unsealed(self) -> float:
        """The age of the oldest batch that was delivered and has no seal yet."""
        [[oldest]] = self._query("SELECT min(since) FROM batches WHERE unsealed")
        return 0 if oldest is None else max(0.0, time.monotonic() - float(oldest))

    @property
    def unsealed(self) -> int:
        return int(self._query("SELECT total(records) FROM batches WHERE unsealed")[0][0])

    @property
    def unsent(self) -> int:
        records = int(self._query("SELECT total(records) FROM batches WHERE sent = false")[0][0])
        if self._file:
            with self._mutex:
                self._file.note_unsent(records)
        return records

    @property
    def size(self) -> int:
        """Bytes in use."""
        pages = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count"
        return int(self._query(f"{pages}, pragma_page_size")[0][0])

    @property
    def lost(self) -> int:
        """Records that this process found damaged."""
        return self._lost + (self._file.lost if self._file else 0)

    def close(self, lost: int = 0) -> None:
        """Close it, and leave word of the `lost` records for the next start to report."""
        if self._file:
            self._file.close()
            if lost:
                self._file.note_lost(lost)
        self._memory.close()


def _begin_new_chains(database: sqlite3.Connection) -> None:
    """Become a new writer. The old chains stay open, and what they had not sealed goes again under a new stamp."""
    database.execute("UPDATE batches SET sent = false, unsealed = false, stamps = NULL WHERE unsealed")
    database.execute("DELETE FROM chains")
    database.execute("UPDATE writer SET id = ?", (secrets.token_hex(8),))


def _older_than(age: float) -> str:
    """A condition on `since`. A time in the future is from before a reboot."""
    return f"since NOT BETWEEN {time.monotonic() - age} AND {time.monotonic()}"


def _for_each(database: sqlite3.Connection, statement: str, ids: list[int], ending: str = "") -> list[Any]:
    return (
        database.execute(f"{statement} WHERE id IN ({','.join('?' * len(ids))}) {ending}", ids).fetchall()
        if ids
        else []
    )


def _is_damage(error: sqlite3.Error) -> bool:
    return not getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(_NOT_DAMAGE)


def _open_database(path: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False)


@contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield


def _insert(database: sqlite3.Connection, entries: list[Entry]) -> int:
    """Add a batch, and return its id."""
    tenants = Counter[str]()
    for entry in entries:
        tenants[entry.tenant] += int(entry.value) if entry.lost else 1
    packed = msgspec.msgpack.encode(entries)
    row = sum(tenants.values()), msgspec.msgpack.encode(tenants), zlib.crc32(packed), packed
    return (
        database.execute("INSERT INTO batches (records, tenants, checksum, entries) VALUES (?,?,?,?)", row).lastrowid
        or 0
    )


def _insert_seals(database: sqlite3.Connection, tokens: Iterable[bytes]) -> None:
    database.executemany(
        "INSERT INTO seals (checksum, token) VALUES (?, ?)", ((zlib.crc32(one), one) for one in tokens)
    )


def _is_intact(content: Any, checksum: Any) -> bool:
    return isinstance(content, bytes) and zlib.crc32(content) == checksum


def _intact_entries(packed: Any, checksum: Any) -> list[Entry] | None:
    return msgspec.msgpack.decode(packed, type=list[Entry]) if _is_intact(packed, checksum) else None


class _SpoolFile:
    """Opens the file, and replaces one that is damaged or of an earlier version with what can be saved of it."""

    def __init__(self, folder: Path) -> None:
        self.lost = 0
        self._folder, self._path = folder, folder / _NAME
        self._earlier = [folder / name for name in _EARLIER_NAMES]
        self._lock: int | None = None
        self._database: sqlite3.Connection | None = None
        self._inode = 0

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        """The database, which no worker replaces while the block runs."""
        try:
            while True:
                with self._locked(fcntl.LOCK_SH):
                    if self._database and self._inode == self._current_inode():
                        yield self._database
                        return
                with self._locked(fcntl.LOCK_EX):
                    self._open()
        except sqlite3.Error as error:
            if _is_damage(error):
                with self._locked(fcntl.LOCK_EX):
                    if self._inode == self._current_inode():
                        self._replace()
            raise

    @property
    def place(self) -> str:
        """A text that changes with a copy of the file, and with a reboot, which may undo the last transactions."""
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {self._path.stat().st_dev} {self._inode}"

    def _current_inode(self) -> int:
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

    def _read_note(self) -> tuple[int, int]:
        unsent, lost = _NOTE.unpack(os.pread(self._lock or 0, _NOTE.size, 0).ljust(_NOTE.size, b"\0"))
        return unsent, lost

    def note_unsent(self, records: int) -> None:
        """Note the number outside the file, so that it is known how many were lost if the file is."""
        with suppress(OSError), self._locked(fcntl.LOCK_SH) as lock:
            os.pwrite(lock, records.to_bytes(8, "little"), 0)

    def note_lost(self, records: int) -> None:
        """Note a loss for the next start to report."""
        with suppress(OSError), self._locked(fcntl.LOCK_EX) as lock:
            unsent, lost = self._read_note()
            os.pwrite(lock, _NOTE.pack(unsent, lost + records), 0)

    def _open(self) -> None:
        self.close()
        if not self._current_inode() or any(map(Path.exists, self._earlier)) or _damage(self._path):
            self._replace()
        database = _open_database(self._path)
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        unsent, lost = self._read_note()
        if lost:
            _insert(database, [loss(UNKNOWN_TENANT, lost)])
        os.pwrite(self._lock or 0, _NOTE.pack(unsent, 0), 0)
        self._database, self._inode = database, self._current_inode()

    def _replace(self) -> None:
        """Copy what can be read to a new file. It is a new writer, which stamps anew what was not sealed."""
        self.close()
        draft, (first, second) = self._folder / f".{_NAME}", self._earlier
        draft.unlink(missing_ok=True)
        damaged = {path: cause for path in (*self._earlier, self._path) if (cause := _damage(path))}
        with closing(_open_database(draft)) as database:
            database.executescript(_SCHEMA)
            with _transaction(database):
                lost = max(_copy_version_1(first, database), first in damaged)  # it kept no count outside the file
                unsent = _copy(second, database) + _copy(self._path, database)
                if lost := lost + max(0, self._read_note()[0] - unsent):
                    _insert(database, [loss(UNKNOWN_TENANT, lost)])
        for path in (self._path, *self._earlier):
            if path in damaged:
                path.replace(path.with_suffix(".damaged"))
            _unlink_journals(path)
            if path == self._path:
                draft.replace(path)
            else:
                path.unlink(missing_ok=True)
        self.lost += lost
        if damaged or lost:
            fields = {"cause": "; ".join(damaged.values()) or "records are unreadable or gone", "lost": lost}
            log.error("the spool was damaged", extra={"fields": fields})

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None


def _unlink_journals(path: Path) -> None:
    for ending in ("-wal", "-shm"):
        Path(f"{path}{ending}").unlink(missing_ok=True)


def _damage(path: Path) -> str | None:
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        with closing(_open_database(path)) as database:
            database.execute("SELECT id, sent, since, records, entries FROM batches LIMIT 0")
            [verdict] = database.execute("PRAGMA integrity_check(1)").fetchone()
    except (sqlite3.Error, UnicodeError) as error:
        if isinstance(error, sqlite3.Error) and not _is_damage(error):
            raise
        verdict = str(error)
    return None if verdict == "ok" else f"{path}: {verdict.splitlines()[-1]}"


def _readable_rows(path: Path, columns: str, table: str = "batches") -> Iterator[Any]:
    """The rows that can be read, one at a time, so that a bad page costs only its own batches."""
    if not path.exists():
        return
    with closing(_open_database(path)) as database:
        ids = set()
        for order in ("ASC", "DESC"):
            with suppress(sqlite3.DatabaseError, UnicodeError):
                database.execute("PRAGMA writable_schema = ON")  # or a file that was cut short is refused whole
                for [batch] in database.execute(f"SELECT id FROM {table} NOT INDEXED ORDER BY id {order}"):
                    ids.add(batch)
        for batch in sorted(ids):
            with suppress(sqlite3.DatabaseError):
                yield from database.execute(f"SELECT {columns} FROM {table} WHERE id = ?", (batch,)).fetchall()


def _copy(path: Path, database: sqlite3.Connection) -> int:
    """Copy a spool of version 2 or 3. Returns how many of the records that were not yet sent it saved."""
    unsent, is_current = 0, path.name == _NAME
    columns = f"sent, unsealed, stamps, {'settled' if is_current else 'NULL'}, records, checksum, entries"
    for sent, unsealed, stamps, settled, records, checksum, packed in _readable_rows(path, columns):
        if not (entries := _intact_entries(packed, checksum)):
            continue
        if not is_current and (tokens := legacy.spooled_seals(packed)):
            _insert_seals(database, tokens)
            continue
        # Version 2 queued a sealed batch again if Redis had lost it. It keeps its stamps, and is looked for.
        state = bool(sent or stamps), bool(unsealed), stamps, settled, _insert(database, entries)
        database.execute("UPDATE batches SET sent = ?, unsealed = ?, stamps = ?, settled = ? WHERE id = ?", state)
        unsent += 0 if sent else records
    _insert_seals(database, (row[0] for row in _readable_rows(path, "token, checksum", "seals") if _is_intact(*row)))
    return unsent


def _copy_version_1(path: Path, database: sqlite3.Connection) -> int:
    """Returns how many records were lost with batches that cannot be read."""
    lost = 0
    for sent, records, packed in _readable_rows(path, "sent, records, entries"):
        if entries := legacy.spooled_entries(packed):
            state = bool(sent), b"\x80" if sent else None, _insert(database, entries)  # what it sent stays unsealed
            database.execute("UPDATE batches SET sent = ?, stamps = ? WHERE id = ?", state)
        elif not sent:
            lost += records
    return lost


def problems(folder: Path) -> list[str]:
    """What is wrong with the spool in this state folder."""
    first, *later = paths = [folder / name for name in (*_EARLIER_NAMES, _NAME)]
    if not (found := list(filter(None, map(_damage, paths)))):
        unreadable = sum(not _is_intact(*row) for path in later for row in _readable_rows(path, "entries, checksum"))
        unreadable += sum(not legacy.spooled_entries(*row) for row in _readable_rows(first, "entries"))
        found = [f"{folder}: {unreadable} of the spool's batches cannot be read"] if unreadable else []
    return [f"{cause}. `dandyroll serve` saves what it can, and counts the rest as lost" for cause in found]
