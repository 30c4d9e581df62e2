"""Batches of records on disk, from before they go to Redis until well after they have arrived.

One SQLite file serves all workers, so any of them delivers what a dead one left behind.
"""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from dandyroll_gateway.ledger.store import Entry

_LEASE = 5.0
"""Seconds for which a claimed batch is left to its claimant. Two deliveries do no harm."""

_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS batches (
        id INTEGER PRIMARY KEY AUTOINCREMENT, sent INTEGER, since REAL, records INTEGER, entries BLOB
    );
    CREATE INDEX IF NOT EXISTS queue ON batches (sent, since, records);
"""
_decode = msgspec.msgpack.Decoder(list[Entry]).decode


class Spool:
    """One for each thread."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._database = sqlite3.connect(folder / "spool-1.sqlite", isolation_level=None, check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def append(self, entries: Sequence[Entry]) -> None:
        row = len(entries), msgspec.msgpack.encode(entries)
        self._database.execute("INSERT INTO batches VALUES (NULL, false, 0, ?, ?)", row)

    def claim(self, *, sent: bool, age: float = 0, most: int = 20) -> dict[int, list[Entry]]:
        """Batches that have been waiting, to be sent or to be confirmed, for `age` seconds."""
        now = time.time()
        due = "SELECT id FROM batches WHERE sent = ? AND since <= ? ORDER BY since LIMIT ?"
        if not self._database.execute(due, (sent, now - age, 1)).fetchall():  # without taking the write lock
            return {}
        claim = f"UPDATE batches SET since = ? WHERE id IN ({due}) RETURNING id, entries"
        rows = self._database.execute(claim, (now - age + _LEASE, sent, now - age, most)).fetchall()
        return {batch: _decode(entries) for batch, entries in rows}

    def mark(self, batches: Sequence[int], *, sent: bool) -> None:
        self._for_each("UPDATE batches SET sent = ?, since = ?", batches, sent, time.time() if sent else 0)

    def remove(self, batches: Sequence[int]) -> None:
        self._for_each("DELETE FROM batches", batches)

    def _for_each(self, statement: str, batches: Sequence[int], *values: float) -> None:
        if batches:
            self._database.execute(f"{statement} WHERE id IN ({','.join('?' * len(batches))})", (*values, *batches))

    @property
    def size(self) -> int:
        """Bytes in use."""
        pages = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count"
        return int(self._database.execute(f"{pages}, pragma_page_size").fetchone()[0])

    @property
    def unsent(self) -> int:
        return int(self._database.execute("SELECT total(records) FROM batches WHERE sent = false").fetchone()[0])

    def close(self) -> None:
        self._database.close()
