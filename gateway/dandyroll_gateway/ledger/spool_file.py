"""The spool's SQLite file, which all workers share: opening it, and replacing it with what can be saved of it."""

import fcntl
import logging
import os
import sqlite3
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from dandyroll_gateway.ledger import fingerprints
from dandyroll_gateway.ledger.record import field_at, padded
from dandyroll_gateway.ledger.store import UNKNOWN_TENANT, Entry, is_field

NAME, EARLIER_NAME = "spool-2.sqlite", "spool-1.sqlite"

SCHEMA = """
    CREATE TABLE batches (
        id INTEGER PRIMARY KEY AUTOINCREMENT, sent INTEGER DEFAULT false, since REAL DEFAULT 0,
        unsealed INTEGER DEFAULT false, stamps BLOB, records INTEGER, tenants BLOB, checksum INTEGER, entries BLOB
    );
    CREATE INDEX queue ON batches (sent, id, records);
    CREATE INDEX awaiting_seal ON batches (id, records) WHERE unsealed;
    CREATE TABLE chains (tenant TEXT PRIMARY KEY, open INTEGER, head BLOB);
    CREATE TABLE writer (id TEXT, place TEXT, sealed_at REAL);
    INSERT INTO writer VALUES ('', '', 0);
"""

_NOT_DAMAGE = ("FULL", "IOERR", "BUSY", "LOCKED", "CANTOPEN", "READONLY", "NOMEM", "PERM", "PROTOCOL")
_NOTE = struct.Struct("<QQ")
"""In the lock file, which a full disk still lets us write: records not yet sent, and records known to be lost."""

log = logging.getLogger(__name__)
decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode


def is_damage(error: sqlite3.Error) -> bool:
    return not getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(_NOT_DAMAGE)


def open_database(path: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False)


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield


def insert(database: sqlite3.Connection, entries: list[Entry]) -> int:
    """Returns the batch's id."""
    tenants: dict[str, int] = {}
    for entry in entries:
        if not entry.seal:
            tenants[entry.tenant] = tenants.get(entry.tenant, 0) + (int(entry.value) if entry.lost else 1)
    packed = msgspec.msgpack.encode(entries)
    row = sum(tenants.values()), msgspec.msgpack.encode(tenants), zlib.crc32(packed), packed
    return (
        database.execute("INSERT INTO batches (records, tenants, checksum, entries) VALUES (?,?,?,?)", row).lastrowid
        or 0
    )


def intact_entries(packed: Any, checksum: Any) -> list[Entry] | None:
    return decode_entries(packed) if isinstance(packed, bytes) and zlib.crc32(packed) == checksum else None


def loss(tenant: str, count: int) -> Entry:
    return Entry(tenant, field_at(time.time()), b"%d" % count, 0, lost=True)


class SpoolFile:
    def __init__(self, folder: Path) -> None:
        self.lost = 0
        self._folder, self._path = folder, folder / NAME
        self._lock: int | None = None
        self._database: sqlite3.Connection | None = None
        self._inode = 0

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        """No worker replaces the file meanwhile."""
        try:
            while True:
                with self._locked(fcntl.LOCK_SH):
                    if self._database and self._inode == self._current_inode():
                        yield self._database
                        return
                with self._locked(fcntl.LOCK_EX):
                    self._open()
        except sqlite3.Error as error:
            if is_damage(error):
                with self._locked(fcntl.LOCK_EX):
                    if self._inode == self._current_inode():
                        self._replace()
            raise

    @property
    def place(self) -> str:
        """It changes with a copy of the file, and with a reboot, which may undo the last transactions."""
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
        """So that it is known how many were lost, if the file is."""
        with suppress(OSError), self._locked(fcntl.LOCK_SH) as lock:
            os.pwrite(lock, records.to_bytes(8, "little"), 0)

    def note_lost(self, records: int) -> None:
        """For the next start to report."""
        with suppress(OSError), self._locked(fcntl.LOCK_EX) as lock:
            unsent, lost = self._read_note()
            os.pwrite(lock, _NOTE.pack(unsent, lost + records), 0)

    def _open(self) -> None:
        self.close()
        if not self._current_inode() or (self._folder / EARLIER_NAME).exists() or _damage(self._path):
            self._replace()
        database = open_database(self._path)
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        unsent, lost = self._read_note()
        if lost:
            insert(database, [loss(UNKNOWN_TENANT, lost)])
        os.pwrite(self._lock or 0, _NOTE.pack(unsent, 0), 0)
        self._database, self._inode = database, self._current_inode()

    def _replace(self) -> None:
        """Its writer is a new one, so what the old one had not sealed is sent again, to be stamped anew."""
        self.close()
        draft, earlier = self._folder / f".{NAME}", self._folder / EARLIER_NAME
        draft.unlink(missing_ok=True)
        damaged = {path: cause for path in (earlier, self._path) if (cause := _damage(path))}
        with closing(open_database(draft)) as database:
            database.executescript(SCHEMA)
            with transaction(database):
                unsent = _copy(self._path, database)
                lost = max(0, self._read_note()[0] - unsent) + _copy_earlier(earlier, database)
                lost = max(lost, earlier in damaged)  # it kept no count apart
                if lost:
                    insert(database, [loss(UNKNOWN_TENANT, lost)])
        for path in (self._path, earlier):
            if path in damaged:
                path.replace(path.with_suffix(".damaged"))
            if path == self._path:
                _unlink_journals(path)
                draft.replace(path)
            else:
                path.unlink(missing_ok=True)
                _unlink_journals(path)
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
        with closing(open_database(path)) as database:
            database.execute("SELECT id, sent, since, records, entries FROM batches LIMIT 0")
            [verdict] = database.execute("PRAGMA integrity_check(1)").fetchone()
    except (sqlite3.Error, UnicodeError) as error:
        if isinstance(error, sqlite3.Error) and not is_damage(error):
            raise
        verdict = str(error)
    return None if verdict == "ok" else f"{path}: {verdict.splitlines()[-1]}"


def _readable_rows(path: Path, columns: str) -> Iterator[Any]:
    """One at a time, so that a bad page costs only its own batches."""
    if not path.exists():
        return
    with closing(open_database(path)) as database:
        ids = set()
        for order in ("ASC", "DESC"):
            with suppress(sqlite3.DatabaseError, UnicodeError):
                database.execute("PRAGMA writable_schema = ON")  # or a file that was cut short is refused whole
                for [batch] in database.execute(f"SELECT id FROM batches NOT INDEXED ORDER BY id {order}"):
                    ids.add(batch)
        for batch in sorted(ids):
            with suppress(sqlite3.DatabaseError):
                yield from database.execute(f"SELECT {columns} FROM batches WHERE id = ?", (batch,)).fetchall()


def _copy(path: Path, database: sqlite3.Connection) -> int:
    """Returns how many of the records that were not yet sent it saved."""
    unsent = 0
    for sent, unsealed, stamps, records, checksum, packed in _readable_rows(
        path, "sent, unsealed, stamps, records, checksum, entries"
    ):
        if entries := intact_entries(packed, checksum):
            state = bool(sent), bool(unsealed), stamps, insert(database, entries)
            database.execute("UPDATE batches SET sent = ?, unsealed = ?, stamps = ? WHERE id = ?", state)
            unsent += 0 if sent else records
    return unsent


def _copy_earlier(path: Path, database: sqlite3.Connection) -> int:
    """From a spool of version 1. Returns how many records were lost with batches that cannot be read."""
    lost = 0
    for sent, records, packed in _readable_rows(path, "sent, records, entries"):
        if entries := _plausible_entries(packed):
            database.execute("UPDATE batches SET sent = ? WHERE id = ?", (bool(sent), insert(database, entries)))
        elif not sent:
            lost += records
    return lost


def _plausible_entries(packed: Any) -> list[Entry] | None:
    """Version 1 had no checksums. This much keeps a batch from holding up those behind it."""
    with suppress(msgspec.DecodeError, ValueError, TypeError, IndexError):
        entries = decode_entries(packed)
        for entry in entries:
            int(entry.value) if entry.lost else padded(entry.value)
            msgspec.json.decode(entry.served or "[]")
            if entry.fingerprints:
                fingerprints.decode(entry.fingerprints)
        return entries if all(is_field(entry.field) and 0 < entry.retention < 10**11 for entry in entries) else None
    return None


def problems(folder: Path) -> list[str]:
    """What is wrong with the spool in this state folder."""
    found = [cause for name in (EARLIER_NAME, NAME) if (cause := _damage(folder / name))]
    if not found:
        unreadable = sum(not intact_entries(*row) for row in _readable_rows(folder / NAME, "entries, checksum"))
        unreadable += sum(not _plausible_entries(*row) for row in _readable_rows(folder / EARLIER_NAME, "entries"))
        found = [f"{folder}: {unreadable} of the spool's batches cannot be read"] if unreadable else []
    return [f"{cause}. `dandyroll serve` saves what it can, and counts the rest as lost" for cause in found]
