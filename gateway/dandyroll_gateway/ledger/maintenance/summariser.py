"""Rebuilds what only makes reading quick: the index of hours, and each hour's summary and totals."""

import math
import random
import time
import zlib
from collections import Counter, defaultdict

import numpy as np
from redis.exceptions import OutOfMemoryError

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.reading.reader import DayCheck
from dandyroll_gateway.ledger.reading.snapshot import DaySummary, Hour, HourSummary, Snapshot, by_day, files_of
from dandyroll_gateway.ledger.records.aggregate import LAYOUT, Totals
from dandyroll_gateway.ledger.records.record import minutes_of
from dandyroll_gateway.ledger.seals import NO_STAMP, Countersignature, Stamp, sha256
from dandyroll_gateway.ledger.storage import store

_BUSY_HOUR = 20_000
"""An hour with more records than this is summarised only once it has ended."""

_RECHECKED_AT_ONCE = 24
"""In a thorough round, the days whose totals are read back, and the hours with a finding that are checked again."""


def step_deadline(snapshot: Snapshot) -> float:
    """When to stop working off a backlog, so that other tasks get their turn. A slow snapshot earns a longer step."""
    return time.monotonic() + max(5, 20 * snapshot.seconds_taken)


def mend_indexes(snapshot: Snapshot) -> None:
    """List the tenant and its hours in Redis's indexes again, if they are missing there."""
    client, tenant = snapshot.client, snapshot.tenant
    for hour in (hour for hour in snapshot.hours.values() if hour.arrival is None):
        commands = (("EXISTS", store.records_key(tenant, minute)) for minute in hour.minutes)
        if hour.seals_in_redis or any(store.execute_reads(client, commands)):
            store.execute_writes(client, [("HSETNX", store.hours_key(tenant), hour.number, 3600 * hour.number)])
            hour.arrival, hour.summary = 3600 * hour.number, None
    if snapshot.hours and tenant not in store.read_tenants(client):
        store.execute_writes(client, [("SADD", store.TENANTS, tenant)])


class Summariser:
    """Checks the hours of a snapshot that have changed, oldest first, and gives each its summary."""

    def __init__(self, snapshot: Snapshot, own: signing.OwnKey, busy_hours: range, *, may_write: bool) -> None:
        """The `busy_hours` are still being written. Unless it `may_write`, summaries go only into the snapshot."""
        self._snapshot, self._own, self._busy_hours, self._may_write = snapshot, own, busy_hours, may_write
        self._client, self._tenant = snapshot.client, snapshot.tenant
        self._full: OutOfMemoryError | None = None
        self.done_until = 0.0
        """Hours from this time on may lack a summary. Expiry must not pass it, or their records would go uncounted."""
        self.is_behind = False

    def run(self, *, thorough: bool) -> None:
        """Summarise. A full Redis is an error only at the end, since retention needs the summaries to make room."""
        snapshot, deadline = self._snapshot, step_deadline(self._snapshot)
        days = dict(by_day(snapshot.hours.values()))
        self._drop_suspect_summaries(days, thorough)
        self.done_until = math.inf
        for day, hours in days.items():
            if not (stale := [hour for hour in hours if not hour.summary and snapshot.can_read(hour)]):
                continue
            # Until the day is done, also if its check raises, expiry stops short of it.
            before_this_day, self.done_until = self.done_until, min(self.done_until, 86_400 * day)
            if time.monotonic() > deadline and not snapshot.legacy.exists:
                self.is_behind |= not self._full and bool(self._own.key or not snapshot.site.keys)
                break
            for hour in stale:  # the index was read after the scan, so it may tell of a minute that the scan missed
                if hour.arrival is not None:
                    hour.minutes = hour.all_minutes
            if self._countersign(check := DayCheck(snapshot, stale)):  # which changes the hours again
                self.is_behind = True
                continue
            ended = [hour for hour in stale if not self._is_busy(hour, check)]
            totals = self._summarise(check if ended == stale else DayCheck(snapshot, ended), ended) if ended else {}
            if self._may_write and not self._full:
                self._store(day, hours, totals)
            self.done_until = before_this_day
        for name in snapshot.summary_tokens if self._may_write else ():
            if not (name.isdigit() and int(name) in days):  # the day is gone, or the name is junk
                commands = [("UNLINK", store.totals_key(self._tenant, int(name)))] if name.isdigit() else []
                store.execute_reads(self._client, [*commands, ("HDEL", store.summaries_key(self._tenant), name)])
        if self._full:
            raise self._full

    def _write(self, commands: list[store.Command]) -> bool:
        """Run the commands, and return whether Redis had room for them."""
        try:
            store.execute_writes(self._client, commands)
        except OutOfMemoryError as error:
            self._full = error
            return False
        return True

    def _drop_suspect_summaries(self, days: dict[int, list[Hour]], thorough: bool) -> None:
        """Forget each summary that an earlier key signed or whose totals are damaged, and a few with a finding."""
        snapshot, summaries = self._snapshot, self._snapshot.summaries
        commands = (("HKEYS", store.totals_key(self._tenant, day)) for day in summaries)
        sampled = random.sample(sorted(summaries), min(_RECHECKED_AT_ONCE, len(summaries))) if thorough else ()
        alarming = []
        for (day, summary), names in zip(
            summaries.items(), store.execute_reads(self._client, commands, []), strict=True
        ):
            is_damaged = not set(names).issuperset(map(str.encode, summary.digests))
            is_damaged = is_damaged or (day in sampled and not all(snapshot.read_totals(day, summary.digests)))
            is_superseded = self._own.supersedes({signing.signer(snapshot.summary_tokens.get(b"%d" % day, b""))})
            for hour in days.get(day, ()):
                findings = hour.summary.findings if hour.summary else ()
                if is_superseded or (is_damaged and snapshot.can_read(hour)):
                    hour.summary = None
                elif snapshot.can_read(hour) and not all(map(snapshot.acknowledgement_of, findings)):
                    alarming.append(hour)
        for hour in random.sample(alarming, min(len(alarming), _RECHECKED_AT_ONCE if thorough else 2)):
            hour.summary = None

    def _is_busy(self, hour: Hour, check: DayCheck) -> bool:
        parts = (part for seal in check.seals[hour.number].seals.values() for part in seal.parts)
        return hour.number in self._busy_hours and sum(part.records for part in parts) > _BUSY_HOUR

    def _countersign(self, check: DayCheck) -> bool:
        """Vouch with the newest key for seals that only earlier keys vouch for. Returns whether it stored anything."""
        commands = []
        for number, verified in check.seals.items():
            heads = (run.head.sha256 for run in verified.runs)
            if names := [name for name in heads if self._own.supersedes(verified.vouched_by[name])]:
                token = signing.sign(Countersignature(names), self._own.key)
                commands.append(store.hset(store.seals_key(self._tenant, number), {sha256(token): token}))
                commands.append(("HSETNX", store.hours_key(self._tenant), number, 3600 * number))
        return bool(commands) and self._write(commands)

    def _summarise(self, check: DayCheck, hours: list[Hour]) -> dict[int, Totals]:
        """Give each hour its summary. Returns the totals of the hours in which every record is sealed and sound."""
        totals: dict[int, Totals] = {}
        spans: dict[int, list[float]] = defaultdict(list)
        unsealed, to_move = Counter[int](), set[int]()
        for chunk in check.chunks():
            numbers, sound = minutes_of(chunk.fields) // 60, np.array(chunk.sealed, bool)
            if damaged := {name for name, _ in chunk.unreadable}:
                sound &= [name not in damaged for name in chunk.fields]
            unsealed.update(numbers[~sound].tolist())
            to_move.update(np.unique(numbers[sound]).tolist() if chunk.in_redis else ())
            times = chunk.page.fields["milliseconds"] / 1000
            for number in np.unique(times // 3600).astype(int).tolist():
                own = times // 3600 == number
                part = Totals.of(chunk.page.where(own))
                totals[number] = Totals.merge([totals[number], part]) if number in totals else part
                spans[number] += float(times[own].min()), float(times[own].max())
        findings, in_redis = check.findings(), store.read_seals(self._client, self._tenant, check.seals)
        for hour in hours:
            number, verified = hour.number, check.seals[hour.number]
            waiting = {stamp for stamp, minute in check.checker.waiting if minute // 60 == number} - {NO_STAMP}
            hour.runs = verified.runs
            hour.summary = HourSummary(
                self._snapshot.version_of(hour),
                verified.runs,
                statuses=dict(totals[number].statuses) if number in totals else {},
                span=(min(spans[number]), max(spans[number])) if number in spans else None,
                findings=[one for one in findings if one.first // 3600 <= number <= one.last // 3600],
                unsealed=unsealed[number],
                waiting=sorted({Stamp.unpacked(stamp).writer for stamp in waiting}),
                seals_to_move=not {*verified.seals, *verified.countersignatures}.isdisjoint(in_redis[number].values()),
                records_to_move=number in to_move or (number, True) in check.copies,
                repeats=(number, False) in check.copies,
            )
            if hour.summary.findings or unsealed[number] or not self._own.key:
                totals.pop(number, None)
        return totals

    def _store(self, day: int, hours: list[Hour], totals: dict[int, Totals]) -> None:
        """Sign and store the day's summary with the new totals, and delete the totals that it no longer names."""
        key, blobs = store.totals_key(self._tenant, day), {}

        def add_blob(summed: Totals) -> str:
            if (content := summed.encode()) is None:  # too many labels
                return ""
            blob = zlib.compress(content, 1)
            blobs[digest := sha256(blob)[:32]] = blob
            return digest

        summaries = {hour.number: hour.summary for hour in hours if hour.summary and (hour.files or not hour.is_empty)}
        earlier = [one.totals for number, one in summaries.items() if one.totals and number not in totals]
        for number, summed in totals.items():
            summaries[number].totals = add_blob(summed)
        summary = DaySummary(self._tenant, day, LAYOUT, [file.version for file in files_of(hours)], summaries)
        parts = [*totals.values(), *self._snapshot.read_totals(day, earlier)]
        if parts and all(parts) and all(one.totals or not (one.statuses or one.findings) for one in summaries.values()):
            summary.totals = add_blob(Totals.merge(list(filter(None, parts))))
        commands = [store.hset(key, blobs)] if blobs else []
        commands.append(store.hset(store.summaries_key(self._tenant), {day: signing.sign(summary, self._own.key)}))
        if self._write(commands):
            [names] = store.execute_reads(self._client, [("HKEYS", key)], [])
            unused = set(names).difference(map(str.encode, summary.digests))
            store.execute_reads(self._client, [("HDEL", key, name) for name in unused])
            empty = (hour.number for hour in hours if hour.is_empty and hour.arrival is not None)
            store.unlist_hours(self._client, self._tenant, empty)
