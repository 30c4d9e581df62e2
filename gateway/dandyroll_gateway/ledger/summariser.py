"""Rebuilds what only makes reading quick: the index of hours, and each hour's summary and totals."""

import math
import random
import time
import zlib
from collections import Counter, defaultdict

import numpy as np
from redis.exceptions import OutOfMemoryError

from dandyroll_gateway.ledger import signing, store
from dandyroll_gateway.ledger.aggregate import LAYOUT, Totals
from dandyroll_gateway.ledger.checkpoint import Signer
from dandyroll_gateway.ledger.record import minutes_of, page_of
from dandyroll_gateway.ledger.seals import NO_STAMP, Countersignature, Stamp, sha256
from dandyroll_gateway.ledger.snapshot import (
    Check,
    Hour,
    HourSummary,
    Snapshot,
    Summary,
    by_day,
    files_of,
    subset,
    summaries_key,
    totals_key,
)

_BUSY_HOUR = 20_000
"""An hour with more records is summarised only once it has ended."""

_DOUBTED_AT_ONCE = 24


def step_deadline(snapshot: Snapshot) -> float:
    """A backlog is worked off in steps, so that it holds up no other task. Each is worth the snapshot that it takes."""
    return time.monotonic() + max(5, 20 * snapshot.seconds_taken)


def mend_indexes(snapshot: Snapshot) -> None:
    client, tenant = snapshot.client, snapshot.tenant

    def is_in_redis(hour: Hour) -> bool:
        commands = (("EXISTS", store.records_key(tenant, minute)) for minute in hour.minutes)
        return bool(hour.seals_in_redis) or any(store.execute_reads(client, commands, 0))

    for hour in snapshot.hours.values():
        if hour.arrival is None and is_in_redis(hour):
            store.execute_writes(client, [("HSETNX", store.hours_key(tenant), hour.number, 3600 * hour.number)])
            hour.arrival, hour.summary = 3600 * hour.number, None
    if snapshot.hours and tenant not in store.read_tenants(client):
        store.execute_writes(client, [("SADD", store.TENANTS, tenant)])


class Summariser:
    """Checks the hours of a snapshot that have changed, oldest first, and gives each its summary."""

    def __init__(self, snapshot: Snapshot, signer: Signer, busy_hours: range) -> None:
        """The `busy_hours` are still being written."""
        self._snapshot, self._signer, self._busy_hours = snapshot, signer, busy_hours
        self._client, self._tenant = snapshot.client, snapshot.tenant
        self.done_until = math.inf
        """Hours from this time on may be left for the next round."""
        self.is_behind = False

    def run(self, *, thorough: bool) -> None:
        """If Redis is full it raises at the end, and the summaries in the snapshot still serve to delete."""
        snapshot, deadline, failure = self._snapshot, step_deadline(self._snapshot), None
        days = dict(by_day(snapshot.hours.values()))
        self._doubt(days, thorough)
        for day, hours in days.items():
            if not (
                stale := [one for one in hours if not one.summary and not (one.files and snapshot.archive_problem)]
            ):
                continue
            if time.monotonic() > deadline and not snapshot.legacy:
                self.done_until = min(self.done_until, 86_400 * day)
                self.is_behind |= not failure and bool(self._signer.key or not snapshot.site.keys)
                break
            for hour in stale:  # its time in the index was read after the scan, and may be that of a new minute
                if hour.arrival is not None:
                    hour.minutes = range(60 * hour.number, 60 * (hour.number + 1))
            check = Check(snapshot, stale)
            try:
                if self._countersign(check):  # which changes the hours again
                    self.done_until, self.is_behind = min(self.done_until, 86_400 * day), True
                    continue
            except OutOfMemoryError as error:
                failure = error
            ended = [hour for hour in stale if not self._is_busy(hour, check)]
            totals = self._check(check if ended == stale else Check(snapshot, ended), ended) if ended else {}
            try:
                if self._signer.may_write and not failure:
                    self._store(day, hours, totals)
            except OutOfMemoryError as error:
                failure = error
        for name in snapshot.summary_tokens if self._signer.may_write else ():
            if not (name.isdigit() and int(name) in days):
                commands = [("UNLINK", totals_key(self._tenant, int(name)))] if name.isdigit() else []
                store.execute_reads(self._client, [*commands, ("HDEL", summaries_key(self._tenant), name)], 0)
        if failure:
            raise failure

    def _doubt(self, days: dict[int, list[Hour]], thorough: bool) -> None:
        """Forget the summaries that an earlier key signed, whose totals are damaged, or whose alarm may be over."""
        snapshot, summaries = self._snapshot, self._snapshot.summaries
        stored = store.execute_reads(self._client, (("HKEYS", totals_key(self._tenant, day)) for day in summaries), [])
        sampled = random.sample(sorted(summaries), min(_DOUBTED_AT_ONCE, len(summaries))) if thorough else ()
        alarming = []
        for (day, summary), names in zip(summaries.items(), stored, strict=True):
            digests = list(filter(None, (summary.totals, *(hour.totals for hour in summary.hours.values()))))
            is_damaged = not set(names).issuperset(map(str.encode, digests))
            is_damaged = is_damaged or (day in sampled and not all(snapshot.read_totals(day, digests)))
            is_superseded = self._signer.supersedes({signing.signer(snapshot.summary_tokens.get(b"%d" % day, b""))})
            for hour in days.get(day, ()):
                is_readable = not (hour.files and snapshot.archive_problem)
                if is_superseded or (is_damaged and is_readable):
                    hour.summary = None
                elif is_readable and hour.summary and not all(map(snapshot.acknowledged, hour.summary.findings)):
                    alarming.append(hour)
        for hour in random.sample(alarming, min(len(alarming), _DOUBTED_AT_ONCE if thorough else 2)):
            hour.summary = None

    def _is_busy(self, hour: Hour, check: Check) -> bool:
        parts = (part for seal in check.seals[hour.number].seals.values() for part in seal.parts)
        return hour.number in self._busy_hours and sum(part.records for part in parts) > _BUSY_HOUR

    def _countersign(self, check: Check) -> bool:
        """Vouch with the newest key for seals that only earlier keys vouch for. Returns whether there were any."""
        commands = []
        for number, verified in check.seals.items():
            names = [run.head.sha256 for run in verified.runs]
            if names := [name for name in names if self._signer.supersedes(verified.vouched_by[name])]:
                token = signing.sign(Countersignature(names), self._signer.key)
                commands.append(store.hset(store.seals_key(self._tenant, number), {sha256(token): token}))
                commands.append(("HSETNX", store.hours_key(self._tenant), number, 3600 * number))
        store.execute_writes(self._client, commands)
        return bool(commands)

    def _check(self, check: Check, hours: list[Hour]) -> dict[int, Totals]:
        """Give each hour its summary. Returns the totals of those in which every record is sealed and sound."""
        snapshot, totals = self._snapshot, dict[int, Totals]()
        spans: dict[int, list[float]] = defaultdict(list)
        unsealed, to_move = Counter[int](), set[int]()
        for batch in check.batches():
            page, unreadable = page_of(self._tenant, *subset(batch.stored, batch.first_seen))
            numbers, sound = minutes_of(batch.stored[0]) // 60, np.array(batch.sealed, bool)
            if damaged := {name for name, _ in unreadable}:
                sound &= [name not in damaged for name in batch.stored[0]]
            unsealed.update(numbers[~sound].tolist())
            to_move.update(np.unique(numbers[sound]).tolist() if batch.in_redis else ())
            times = page.fields["milliseconds"] / 1000
            for number in np.unique(times // 3600).astype(int).tolist():
                own = times // 3600 == number
                part = Totals.of(page.where(own))
                totals[number] = Totals.merge([totals[number], part]) if number in totals else part
                spans[number] += float(times[own].min()), float(times[own].max())
        findings, in_redis = check.findings(), snapshot.seals_in_redis(hours)
        for hour in hours:
            number, verified = hour.number, check.seals[hour.number]
            waiting = {stamp for stamp, minute in check.checker.waiting if minute // 60 == number} - {NO_STAMP}
            hour.runs = verified.runs
            hour.summary = HourSummary(
                snapshot.version_of(hour),
                verified.runs,
                statuses=dict(totals[number].statuses) if number in totals else {},
                span=(min(spans[number]), max(spans[number])) if number in spans else None,
                findings=[one for one in findings if one.first // 3600 <= number <= one.last // 3600],
                unsealed=unsealed[number],
                waiting=sorted({Stamp.unpacked(stamp).writer for stamp in waiting}),
                seals_to_move=not {*verified.seals, *verified.countersignatures}.isdisjoint(in_redis[number].values()),
                records_to_move=number in to_move or (number, True) in check.repeated,
                repeats=(number, False) in check.repeated,
            )
            if hour.summary.findings or unsealed[number] or not self._signer.key:
                totals.pop(number, None)
        return totals

    def _store(self, day: int, hours: list[Hour], totals: dict[int, Totals]) -> None:
        key, blobs = totals_key(self._tenant, day), {}

        def stored(summed: Totals) -> str:
            if (content := summed.encode()) is None:
                return ""
            blob = zlib.compress(content, 1)
            blobs[digest := sha256(blob)[:32]] = blob
            return digest

        summaries = {hour.number: hour.summary for hour in hours if hour.summary and (hour.files or not hour.is_empty)}
        earlier = [one.totals for number, one in summaries.items() if one.totals and number not in totals]
        for number, summed in totals.items():
            summaries[number].totals = stored(summed)
        summary = Summary(self._tenant, day, LAYOUT, [file.version for file in files_of(hours)], summaries)
        parts = [*totals.values(), *self._snapshot.read_totals(day, earlier)]
        if parts and all(parts) and all(one.totals or not (one.statuses or one.findings) for one in summaries.values()):
            summary.totals = stored(Totals.merge(list(filter(None, parts))))
        commands = [store.hset(key, blobs)] if blobs else []
        commands.append(store.hset(summaries_key(self._tenant), {day: signing.sign(summary, self._signer.key)}))
        store.execute_writes(self._client, commands)

        named = {name.encode() for name in (summary.totals, *(one.totals for one in summaries.values()))}
        [names] = store.execute_reads(self._client, [("HKEYS", key)], [])
        store.execute_reads(self._client, [("HDEL", key, name) for name in set(names) - named], 0)
        empty = (hour.number for hour in hours if hour.is_empty and hour.arrival is not None)
        store.unlist_hours(self._client, self._tenant, empty)
