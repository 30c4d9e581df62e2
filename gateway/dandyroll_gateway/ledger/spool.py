"""Batches of records, from before they go to Redis until they are sealed and well after they have arrived.

All workers share one spool on disk, so any of them delivers and seals what a dead one left behind. The spool is the
writer whose id the seals bear. Its times are monotonic, so that no jump of the clock holds a batch back.
"""

import fcntl
import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from dandyroll_gateway.ledger.seals import Head, Seal
from dandyroll_gateway.ledger.spool_file import (
    SCHEMA,
    SpoolFile,
    insert,
    intact_entries,
    loss,
    open_database,
    transaction,
)
from dandyroll_gateway.ledger.store import UNKNOWN_TENANT, Entry

SENT_AT_ONCE = 20
"""Batches."""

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

    @property
    def is_fresh(self) -> bool:
        """It holds records, which no seal is to name yet."""
        return self.stamps is None and not self.entries[0].seal


class Spool:
    """Without a folder it is in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._file = folder, folder and SpoolFile(folder)
        self._memory = open_database(":memory:")
        if not folder:
            self._memory.executescript(SCHEMA)
        self._mutex = threading.RLock()
        self._checked: sqlite3.Connection | None = None
        self._lost = 0

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._mutex, self._file.connected() if self._file else nullcontext(self._memory) as database:
                if database is not self._checked:
                    place = self._file.place if self._file else "memory"
                    with transaction(database):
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
                    fcntl.flock(stack.enter_context((self._folder / "delivery.lock").open("w")), fcntl.LOCK_EX)
                except OSError as error:
                    raise SpoolError(error.strerror) from None
            yield

    def append(self, entries: list[Entry]) -> None:
        with self._database() as database:
            insert(database, entries)

    def unsent_batches(self) -> list[Batch]:
        return self._batches("sent = false", most=SENT_AT_ONCE)

    def sent_batches(self) -> Iterator[list[Batch]]:
        return self._in_pages("sent = true")

    def unsealed_batches(self) -> Iterator[list[Batch]]:
        return self._in_pages("unsealed")

    def settled_batches(self, age: float, most: int) -> list[Batch]:
        """Sealed, and sent at least `age` seconds ago."""
        now = time.monotonic()
        oldest = f"id IN (SELECT id FROM batches WHERE sent = true ORDER BY id LIMIT {most})"
        return self._batches(f"{oldest} AND NOT unsealed AND since NOT BETWEEN {now - age} AND {now}", most=most)

    def _in_pages(self, condition: str) -> Iterator[list[Batch]]:
        after = 0
        while batches := self._batches(f"{condition} AND id > {after}", most=20):
            yield batches
            after = batches[-1].id

    def _batches(self, condition: str, most: int) -> list[Batch]:
        columns = "id, stamps, checksum, entries"
        rows = self._query(f"SELECT {columns} FROM batches WHERE {condition} ORDER BY id LIMIT ?", most)
        batches = []
        for batch, stamps, checksum, packed in rows:
            try:
                known = stamps and msgspec.msgpack.decode(stamps, type=dict[str, bytes])
                batches.append(Batch(batch, intact_entries(packed, checksum) or [], known))
            except (msgspec.DecodeError, TypeError, ValueError):
                batches.append(Batch(batch, []))
        if damaged := [batch.id for batch in batches if not batch.entries]:
            self._give_up(damaged)
            raise DamagedBatchError
        return batches

    def _give_up(self, damaged: list[int]) -> None:
        lost = 0
        with self._database() as database, transaction(database):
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
                        insert(database, [loss(*item) for item in counts.items()])
                    lost += sum(counts.values())
        self._lost += lost
        log.error("the spool was damaged", extra={"fields": {"cause": "a batch fails its checksum", "lost": lost}})

    def mark_sent(self, batches: Iterable[Batch], newly_stamped: Iterable[Batch]) -> None:
        with self._database() as database, transaction(database):
            stamps = {batch.id: msgspec.msgpack.encode(batch.stamps) for batch in newly_stamped}
            database.executemany(
                "UPDATE batches SET sent = true, since = ?1, unsealed = unsealed OR ?2 IS NOT NULL,"
                " stamps = coalesce(?2, stamps) WHERE id = ?3",
                [(time.monotonic(), stamps.get(batch.id), batch.id) for batch in batches],
            )

    def mark_unsent(self, batches: Iterable[Batch]) -> None:
        with self._database() as database:
            _for_each(database, "UPDATE batches SET sent = false", [batch.id for batch in batches])

    def remove(self, batches: Iterable[Batch]) -> None:
        with self._database() as database:
            _for_each(database, "DELETE FROM batches", [batch.id for batch in batches])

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

    def add_seals(self, seals: Mapping[bytes, Seal], *, cover_batches: bool) -> Batch:
        """They are on disk before anyone sees them, so that no number is ever signed twice."""
        entries = [Entry(seal.tenant, seal.stamp.packed(), token, 0, seal=True) for token, seal in seals.items()]
        heads = [(seal.tenant, seal.open, msgspec.json.encode(Head.of(seal, token))) for token, seal in seals.items()]
        with self._database() as database:
            database.execute("PRAGMA synchronous = FULL")
            try:
                with transaction(database):
                    [writer] = database.execute("SELECT id FROM writer").fetchone()
                    if any(seal.writer != writer for seal in seals.values()):
                        raise SpoolError("it was replaced")
                    if cover_batches:
                        database.execute("UPDATE batches SET unsealed = false WHERE unsealed")
                    if cover_batches or not database.execute("SELECT 1 FROM chains WHERE open").fetchall():
                        database.execute("UPDATE writer SET sealed_at = ?", (time.monotonic(),))
                    database.executemany("REPLACE INTO chains VALUES (?, ?, ?)", heads)
                    return Batch(insert(database, entries), entries)
            finally:
                database.execute("PRAGMA synchronous = NORMAL")

    def abandon_chains(self) -> None:
        with self._database() as database, transaction(database):
            _begin_new_chains(database)

    @property
    def seconds_unsealed(self) -> float:
        return float(abs(time.monotonic() - self._query("SELECT sealed_at FROM writer")[0][0]))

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
        """The next start reports the `lost` records."""
        if self._file:
            self._file.close()
            if lost:
                self._file.note_lost(lost)
        self._memory.close()


def _begin_new_chains(database: sqlite3.Connection) -> None:
    """The old ones stay open for good, as after a crash. What they had not sealed goes again under a new stamp."""
    database.execute("UPDATE batches SET sent = false, unsealed = false, stamps = NULL WHERE unsealed")
    database.execute("DELETE FROM chains")
    database.execute("UPDATE writer SET id = ?", (secrets.token_hex(8),))


def _for_each(database: sqlite3.Connection, statement: str, ids: list[int], ending: str = "") -> list[Any]:
    return (
        database.execute(f"{statement} WHERE id IN ({','.join('?' * len(ids))}) {ending}", ids).fetchall()
        if ids
        else []
    )
