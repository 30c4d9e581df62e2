"""One tenant's next checkpoint: count the new seals' records, archive old hours, and let the oldest expire."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import deepcopy
from itertools import compress, takewhile

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_gateway.ledger import signing, store
from dandyroll_gateway.ledger.aggregate import Totals
from dandyroll_gateway.ledger.archive import index_name
from dandyroll_gateway.ledger.book import Book, Link
from dandyroll_gateway.ledger.checker import Checker
from dandyroll_gateway.ledger.checkpoint import (
    Day,
    Expired,
    Hour,
    Tampering,
    add_checkpoint,
    delete_blobs,
    encode_day,
    minutes_in,
    pack,
    write_blobs,
)
from dandyroll_gateway.ledger.page import Page, minutes_of, page_of
from dandyroll_gateway.ledger.record import STATUS_BYTE, STATUSES, time_of
from dandyroll_gateway.ledger.seals import NO_STAMP, Head, Stamp, stamp_of

MOST_HOURS = 48
"""Archived or expired in one revision, which keeps a backlog from holding up everything else."""

_MOST_FAULTS = 1000


class Count:
    """What a reading found of some seals' records."""

    def __init__(self) -> None:
        self.faults: list[Tampering] = []
        self.sums: dict[int, Totals | None] = {}
        self.statuses: dict[int, Counter[str]] = defaultdict(Counter)
        """By hour, as are `sums`."""
        self.records: Counter[int] = Counter()
        """By minute, whatever their seals."""
        self.still_open: set[int] = set()


class Revision:
    def __init__(self, book: Book, now: float) -> None:
        self._book, self._now = book, now
        self.next = deepcopy(book.checkpoint)
        self.next.spare_hours, self.next.spare_blobs = {}, []
        self.next.expired_before = book.expired_before
        self.behind = False
        """Whether it left work for the next."""
        self._days: dict[int, Day] = {}
        self._blobs: dict[str, bytes] = {}
        self._contents: dict[str, bytes] = {}
        self._done_minutes: dict[int, int] = {}

    def _hours(self, day: int) -> dict[int, Hour]:
        return self._days[day].hours if day in self._days else self._book.hours(day)

    def _hour_to_change(self, hour: int) -> Hour:
        day = hour // 24
        if day not in self._days:
            self._days[day] = deepcopy(self._book.day(day)) or Day()
        return self._days[day].hours.setdefault(hour, Hour())

    def _read(self, digest: str | None, what: str, hour: int) -> bytes | None:
        if digest is None or digest in self._contents:
            return self._contents.get(digest or "")
        if (content := self._book.blobs([digest])[0]) is None:
            self._book.note_damage(3600 * hour, 3600, what)
        return content

    def _replace(self, old: str | None, content: bytes | None) -> str | None:
        """Returns the new blob's digest."""
        if old and not self._blobs.pop(old, None):
            self.next.spare_blobs.append(old)
        if content is None:
            return None
        digest, blob = pack(content)
        self._blobs[digest], self._contents[digest] = blob, content
        return digest

    def note_policy(self, policy: bytes, since: float) -> None:
        history = self.next.policies
        if not history or self._book.blobs([history[-1][1]]) != [policy]:
            history.append((since, self._replace(None, policy) or ""))

    def count_seals(self, settled: float) -> None:
        """A gap in what was sealed after the time `settled` may be a failover's, and is given time to fill."""
        tail = self._book.tail
        links = tail.links
        if (count := self._count(links)).faults:
            settled -= 86_400 * bool(tail.forged)  # a rotated public key may not have reached this replica yet
            links = [
                link for chain in tail.chains.values() for link in takewhile(lambda one: one.seal.time < settled, chain)
            ]
            count = self._count(links)
        self.next.tampering += count.faults

        tokens: dict[int, dict[bytes, None]] = defaultdict(dict)
        for seal, token, _ in links:
            self.next.heads[seal.writer] = Head.of(seal, token)
            for minute in [part.minute for part in seal.parts] or [seal.time // 60]:
                tokens[minute // 60][token] = None
                hour = self._hour_to_change(minute // 60)
                hour.minutes |= bool(seal.parts) << minute % 60
                hour.last = max(hour.last, self._book.arrivals.get(minute, seal.time))
        for number, sealed in tokens.items():
            hour = self._hour_to_change(number)
            earlier = self._read(hour.seals, "the seals of an hour", number)
            hour.seals = self._replace(hour.seals, b"\n".join([earlier or b"", *sealed]))
            if number in count.sums:
                before = [Totals.decode(self._read(hour.totals, "totals", number))] if hour.statuses else []
                self._store_sums(hour, _merged([*before, count.sums[number]]))
                hour.statuses = dict(Counter(hour.statuses) + count.statuses[number])
                hour.in_redis += count.statuses[number].total()
        self._done_minutes = {minute: n for minute, n in count.records.items() if minute not in count.still_open}

    def _store_sums(self, period: Hour | Day, summed: Totals | None) -> None:
        period.totals = self._replace(period.totals, summed.encode() if summed else None)

    def _count(self, links: list[Link]) -> Count:
        book, checker, count = self._book, Checker(), Count()
        for link in links:
            checker.expect(link.seal, lambda minute: True)
        stamps = {link.seal.stamp.packed() for link in links}
        for (fields, values), _ in book.in_redis(sorted(checker.minutes)):
            minutes, found = minutes_of(fields).tolist(), list(map(stamp_of, values))
            count.records.update(minutes)
            waiting = {stamp for stamp in set(found) - stamps if not book.is_counted(stamp)}
            count.still_open.update(compress(minutes, map(waiting.__contains__, found)))
            new = list(map(stamps.__contains__, found))
            fields, values = list(compress(fields, new)), list(compress(values, new))
            checker.see(fields, values)
            page, _ = page_of(book.tenant, fields, values)
            hours = page.fields["milliseconds"] // 3_600_000
            for hour in np.unique(hours).tolist():
                part = page.where(hours == hour)
                earlier = [count.sums[hour]] if hour in count.sums else []
                count.sums[hour] = _merged([*earlier, Totals.of(part)])
                count.statuses[hour] += Counter(
                    dict(zip(STATUSES, np.bincount(part.rows["status"]).tolist(), strict=False))
                )
        strays = (Tampering("added", 60 * minute, 60 * minute + 59, n) for (_, minute), n in checker.strays.items())
        broken = (fault for link in links for fault in link.faults)
        count.faults = [*checker.faults(), *strays, *broken, *checker.hidden_losses(book.losses)]
        return count

    def _older_than(self, time: float) -> Iterator[tuple[int, Hour]]:
        days = sorted(day for day in self.next.days.keys() | self._days.keys() if 86_400 * day < time)
        for day in days:
            yield from sorted((number, hour) for number, hour in self._hours(day).items() if hour.last < time)

    def archive(self, before: float) -> None:
        """The hours whose last record arrived before that time."""
        self._book.load_days(self.next.days)
        due = [number for number, hour in self._older_than(before) if hour.seals]
        self.behind |= len(due) > MOST_HOURS
        for number in due[:MOST_HOURS]:
            known = self._hours(number // 24)[number]
            _, seals = pack(self._read(known.seals, "the seals of an hour", number) or b"")
            pages = self._counted_pages(minutes_in(number, known.minutes))
            file = self._book.archive.add(self._book.tenant, number, self.next.number + 1, pages, seals)
            hour = self._hour_to_change(number)
            hour.files.append(file)
            hour.seals, hour.in_redis = self._replace(hour.seals, None), 0
            self.next.spare_hours[number] = 0

    def _counted_pages(self, minutes: list[int]) -> Iterator[Page]:
        for (fields, values), _ in self._book.in_redis(minutes):
            stamps = list(map(stamp_of, values))
            counted = {stamp for stamp in set(stamps) if self.next.covers(Stamp.unpacked(stamp))}
            wanted = list(map(counted.__contains__, stamps))
            yield page_of(self._book.tenant, list(compress(fields, wanted)), list(compress(values, wanted)))[0]

    def expire(self, before: float) -> None:
        """The hours whose last record arrived before that time. Their counts by status stay."""
        book, open_minutes = self._book, defaultdict(list)
        for minute in book.arrivals:
            open_minutes[minute // 60].append(minute)
        due = {number for number, _ in self._older_than(before)}
        due |= {number for number in open_minutes if 3600 * number < before and number not in self._hours(number // 24)}
        for day in [day for day in self.next.days if 86_400 * (day + 1) < before and book.day(day) is None]:
            due.update(range(24 * day, 24 * (day + 1)))
        due -= {
            part.minute // 60
            for link in book.tail.links
            if not self.next.covers(link.seal.stamp)
            for part in link.seal.parts
        }
        due = {number for number in due if all(book.arrivals[minute] < before for minute in open_minutes[number])}
        self.behind |= len(due) > MOST_HOURS
        for number in sorted(due)[:MOST_HOURS]:
            if (unsealed := self._unsealed(open_minutes[number])) is not None:
                self._expire_hour(number, *unsealed)
                self.next.expired_before = max(self.next.expired_before, min(before, 3600 * (number + 1)))

    def _unsealed(self, minutes: list[int]) -> tuple[Counter[str], float] | None:
        """Their statuses, and the time of the last. None while a writer may yet seal some."""
        statuses, last = Counter[str](), 0.0
        recent = any(self._book.arrivals[minute] > self._now - 3600 for minute in minutes)
        for stored, _ in self._book.in_redis(sorted(minutes)):
            for field, value in zip(*stored, strict=True):
                if (stamp := stamp_of(value)) == NO_STAMP or not self.next.covers(Stamp.unpacked(stamp)):
                    if stamp != NO_STAMP and recent:
                        return None
                    status = value[STATUS_BYTE] if len(value) > STATUS_BYTE else len(STATUSES)
                    statuses.update(STATUSES[status : status + 1])
                    last = max(last, time_of(field))
        return statuses, last

    def _expire_hour(self, number: int, unsealed: Counter[str], last_unsealed: float) -> None:
        hour, day = self._hour_to_change(number), number // 24
        del self._days[day].hours[number]
        self._replace(hour.seals, None)
        self._replace(hour.totals, None)
        self.next.spare_hours[number] = last_unsealed
        if statuses := unsealed + Counter(hour.statuses):
            known = self.next.expired.get(day, Expired({}, 3600 * number, 0))
            times = min(known.first, 3600 * number), max(known.last, 3600 * number + 3599)
            self.next.expired[day] = Expired(dict(statuses + Counter(known.statuses)), *times)

    def commit(self, key: Ed25519PrivateKey | None) -> bool:
        """Whether there was anything new, and no other replica was quicker."""
        book, checkpoint = self._book, self.next
        for number, day in self._days.items():
            if {n: hour.totals for n, hour in day.hours.items()} != {
                n: hour.totals for n, hour in book.hours(number).items()
            }:
                parts = [
                    Totals.decode(self._read(hour.totals, "totals", n))
                    for n, hour in day.hours.items()
                    if hour.statuses
                ]
                self._store_sums(day, _merged(parts))
            if digest := self._replace(checkpoint.days.pop(number, None), encode_day(day) if day.hours else None):
                checkpoint.days[number] = digest
        checkpoint.tampering += [fault for fault in book.faults if fault not in checkpoint.tampering]
        del checkpoint.tampering[_MOST_FAULTS:]
        if checkpoint == book.checkpoint and book.signed == bool(key):
            return False

        checkpoint.number, checkpoint.time = checkpoint.number + 1, self._now
        write_blobs(book.client, book.tenant, self._blobs)
        if not add_checkpoint(book.client, book.tenant, checkpoint.number, signing.sign(checkpoint, key)):
            delete_blobs(book.client, book.tenant, self._blobs)
            return False
        store.Minutes(book.client, book.tenant).drop(self._done_minutes, self._now)
        for number, day in self._days.items():
            if book.site.archive and any(hour.files for hour in day.hours.values()):
                book.archive.write(index_name(book.tenant, number), self._blobs[checkpoint.days[number]])
        return True


def _merged(parts: list[Totals | None]) -> Totals | None:
    known = [part for part in parts if part is not None]
    return Totals.merge(known) if known and len(known) == len(parts) else None
