"""One reading of one tenant's records, and what its seals say about them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.archive import ArchiveError, UnreadableFileError, day_folder, hour_prefix, start_of
from dandyroll_gateway.ledger.book import Book, MovedError
from dandyroll_gateway.ledger.checker import RECORD_FAULTS, Checker
from dandyroll_gateway.ledger.checkpoint import File, Hour, Tampering, minutes_in
from dandyroll_gateway.ledger.page import Page, Stored, minutes_of, page_of
from dandyroll_gateway.ledger.record import (
    VERSION,
    UnknownVersionError,
    time_of,
)
from dandyroll_gateway.ledger.seals import NO_STAMP, Head, Seal, Stamp
from dandyroll_gateway.ledger.selection import Selection

TakeTotals = Callable[[str, bytes, int, int], bool]
"""Is offered a tenant's totals, with their start and length in seconds. Says whether it took them for the records."""


@dataclass
class Findings:
    """Of one reading. The counts are of whole minutes, whatever the filters."""

    tampering: dict[str, list[Tampering]] = field(default_factory=dict)
    """By tenant."""
    seals: int = 0
    sealed: int = 0
    in_totals: int = 0
    unsealed: int = 0
    unreadable: list[tuple[str, float]] = field(default_factory=list)
    """The tenant and time of each record that is damaged."""
    later_version: int | None = None
    on_seal: Callable[[bytes], None] = lambda token: None
    """Is told each seal that bears on the range, some more than once."""


class Reading:
    """Of one tenant, a day at a time."""

    def __init__(self, book: Book, selection: Selection, findings: Findings | None) -> None:
        self._book, self._selection, self._findings = book, selection, findings
        self._faults: list[Tampering] = []
        self._damage: list[Tampering] = []
        self._hours_read: set[int] = set()

    def refresh(self) -> Book:
        if (fresh := self._book.refreshed()) is not self._book:
            self._damage += self._book.faults
            self._book = fresh
        return fresh

    def day(self, day: int, take_totals: TakeTotals | None) -> Iterator[tuple[Page, float]]:
        book, selection, findings = self._book, self._selection, self._findings
        hours = {number: hour for number, hour in book.hours(day).items() if selection.overlaps(3600 * number, 3600)}
        totalled = self._offer_totals(day, hours, take_totals) if findings or take_totals else set()
        if not findings and selection.statuses:
            totalled |= {number for number, hour in hours.items() if not hour.statuses.keys() & selection.statuses}
        hours = {number: hour for number, hour in hours.items() if number not in totalled}
        self._hours_read |= hours.keys()

        minutes = set(book.open_minutes.get(day, ()) if book.day(day) else range(1440 * day, 1440 * (day + 1)))
        minutes.update(
            minute
            for number, hour in hours.items()
            if hour.in_redis or findings
            for minute in minutes_in(number, hour.minutes)
        )
        checker, blind = Checker(), set()
        if findings:
            blind = self._expect(checker, day, hours, findings)
        read: Counter[int] = Counter()
        for number, hour in sorted(hours.items()):
            for file in hour.files:
                for stored in self._archived(number, file):
                    yield self._page(stored, checker), 0
        for stored, share in book.in_redis(sorted(filter(self._is_read, minutes)), totalled):
            read.update(dict(zip(*np.unique(minutes_of(stored[0]), return_counts=True), strict=True)))
            yield self._page(stored, checker), share
        book.check_unmoved(
            {number: hour for number, hour in hours.items() if selection.includes(3600 * number, 3600)}, read
        )
        if findings:
            self._judge(checker, blind, findings)

    def _is_read(self, minute: int) -> bool:
        return self._selection.overlaps(60 * minute, 60)

    def _offer_totals(self, day: int, hours: dict[int, Hour], take: TakeTotals | None) -> set[int]:
        """The hours that need not be read. Even with no taker, it notes totals that are gone."""
        book, index, taken = self._book, self._book.day(day), set()
        # A report can use only the totals of a whole hour. A list just rules hours out, so a part will do.
        whole = {number for number in hours if not self._findings or self._selection.includes(3600 * number, 3600)}

        def offer(digests: dict[int, str], seconds: int) -> Iterator[int]:
            for number, totals in zip(digests, book.blobs(list(digests.values())), strict=True):
                if totals is None:
                    book.note_damage(seconds * number, seconds, "totals")
                elif take and take(book.tenant, totals, seconds * number, seconds):
                    yield number

        if index and index.totals and whole == index.hours.keys() and list(offer({day: index.totals}, 86_400)):
            taken = whole
        else:
            taken = set(offer({number: totals for number in whole if (totals := hours[number].totals)}, 3600))
        if self._findings:
            self._findings.in_totals += sum(sum(hours[number].statuses.values()) for number in taken)
        return taken

    def _expect(self, checker: Checker, day: int, hours: dict[int, Hour], findings: Findings) -> set[int]:
        """Returns the hours whose seals cannot be read."""
        blind, seals = set() if self._book.day(day) else set(range(24 * day, 24 * (day + 1))), set()

        def expect(seal: Seal, token: bytes, start: int, end: int) -> None:
            bears = checker.expect(seal, lambda minute: start <= minute < end and self._is_read(minute))
            if bears or (not seal.parts and start <= seal.time // 60 < end and self._is_read(seal.time // 60)):
                seals.add(seal.stamp)
                findings.on_seal(token)

        for number, tokens in self._book.counted_seals(hours).items():
            if tokens is None:
                blind.add(number)
            for token in tokens or ():  # the checkpoint's signature covers them
                expect(signing.read_unverified(token, Seal), token, 60 * number, 60 * (number + 1))
        for seal, token, _ in self._book.tail.links:
            expect(seal, token, 1440 * day, 1440 * (day + 1))
        findings.seals += len(seals)
        return blind

    def _archived(self, hour: int, file: File) -> Iterator[Stored]:
        if not file.records:  # the hour had only empty seals
            return
        book, selection = self._book, self._selection
        digest = cache(lambda: book.archive.sha256(file.name))
        since, until = selection.since // 60 * 60, 60 * math.ceil(min(selection.until, 3600 * (hour + 1)) / 60)
        try:
            yield from book.archive.records(file.name, since, until)
        except (UnreadableFileError, ArchiveError):
            if digest() == file.sha256:  # it is the archive that failed, not the file
                raise ArchiveError(f"archive: {file.name} could not be read") from None
            if hour not in book.refreshed().hours(hour // 24):
                raise MovedError from None
            if not self._findings:
                raise ArchiveError(
                    f"archive: {file.name} was changed or removed; run `dandyroll audit --full`"
                ) from None
        if self._findings and digest() != file.sha256:
            self._faults.append(Tampering("file_changed", 3600 * hour, 3600 * hour + 3599, 1, file.name))

    def _page(self, stored: Stored, checker: Checker) -> Page:
        if self._findings:
            checker.see(*stored)
        page, unreadable = page_of(self._book.tenant, *stored)
        for name, value in unreadable:
            if self._selection.since <= time_of(name) < self._selection.until:
                later = value[0] if value and value[0] > VERSION else None
                if self._findings:
                    self._findings.unreadable.append((page.tenant, time_of(name)))
                    self._findings.later_version = later or self._findings.later_version
                elif later:
                    raise UnknownVersionError(later)
        return page.where(self._selection.among(page))

    def _judge(self, checker: Checker, blind: set[int], findings: Findings) -> None:
        book = self._book
        self._faults += checker.faults()
        self._faults += checker.hidden_losses(book.losses)
        findings.sealed += checker.sealed
        known = book.heads(book.tail)
        latest = cache(lambda: (fresh := book.refreshed()).heads(fresh.read_tail()))

        def may_lack_a_seal(packed: bytes, minute: int) -> bool:
            if packed == NO_STAMP:
                return not book.signed or 60 * minute < book.checkpoint.sealed_since
            writer, number = Stamp.unpacked(packed)
            if number <= known.get(writer, Head()).number:
                return minute // 60 in blind
            head = latest().get(writer, Head())  # it may have been sealed, or its chain opened, as we read
            return number <= head.number + head.open

        for (stamp, minute), count in checker.strays.items():
            findings.unsealed += count
            if not may_lack_a_seal(stamp, minute):
                self._faults.append(Tampering("added", 60 * minute, 60 * minute + 59, count))

    def finish(self) -> None:
        if not self._findings:
            return
        book, selection = self._book, self._selection
        noted = [  # what was read has just been checked afresh
            fault
            for fault in book.checkpoint.tampering
            if not (fault.kind in RECORD_FAULTS and fault.first // 3600 in self._hours_read)
        ]
        broken = [fault for link in book.tail.links for fault in link.faults]
        faults = [*self._faults, *broken, *self._strange_files()]
        for fault in (*self._damage, *book.faults, *noted):
            faults += [fault] * (fault not in faults)
        # A seal may cover any earlier time, and one that cannot be read any time at all.
        faults = [
            fault
            for fault in faults
            if fault.last >= selection.since and (fault.first < selection.until or fault.kind.startswith("seal"))
        ]
        if faults := [*faults, *book.tail.forged]:
            self._findings.tampering[book.tenant] = faults

    def _strange_files(self) -> Iterator[Tampering]:
        """A query over the archive would count them. One of an hour that Redis still has may be upkeep's, under way."""
        book = self._book
        if not (book.site.archive and book.checkpoint.days and self._findings) or self._findings.in_totals:
            return
        names = {name for name in book.archive.names(book.tenant) if name.endswith(".parquet")}
        book = book.refreshed()
        busy = [hour_prefix(book.tenant, hour) for hour in book.checkpoint.spare_hours]
        for day in book.checkpoint.days:
            if not self._selection.overlaps(86_400 * day, 86_400) or not book.day(day):
                busy.append(day_folder(book.tenant, day))
                continue
            for number, hour in book.hours(day).items():
                names -= {file.name for file in hour.files}
                busy += [hour_prefix(book.tenant, number)] if hour.seals else []
        for name in sorted(names):
            if not name.startswith(tuple(busy)):
                start = start_of(name) or max(self._selection.since, book.checkpoint.time)
                yield Tampering("file_changed", start, start + 3599, 1, name)
