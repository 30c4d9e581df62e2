"""Takes old hours out of Redis: into the archive, and in the end out of both. None of it needs free memory."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import compress

from msgspec.structs import replace

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.maintenance.summariser import step_deadline
from dandyroll_gateway.ledger.reading.snapshot import Hour, Snapshot, by_day, files_of
from dandyroll_gateway.ledger.records.record import Page, Stored, in_hours, minute_of, page_of, subset
from dandyroll_gateway.ledger.seals import Countersignature, Seal, Stamp, leaf, sha256, stamp_of
from dandyroll_gateway.ledger.storage import fingerprints, store
from dandyroll_gateway.ledger.storage.archive import DamagedFileError, FilePair, unpack_seals
from dandyroll_gateway.ledger.storage.checkpoint import Checkpoint, Expired, Expiry
from dandyroll_gateway.ledger.storage.connection import Client

SMALL_FILE, SMALL_FILE_RECORDS = 4 * 10**6, 30_000
"""A file of fewer bytes is merged into the day's next file. A move stops adding hours once it has this many records."""

Save = Callable[[Checkpoint], None]
"""Makes a checkpoint the snapshot's, and keeps it in the witness and, if there is room, in Redis."""


def last_arrival(hour: Hour, now: float) -> float:
    """Return the time from which an hour ages. It is infinite if the hour was not checked, or may yet be sealed."""
    if not (summary := hour.summary):
        return math.inf
    times = [3600 * hour.number, *(run.head.time for run in hour.runs), *(summary.span or ())]
    # The index is believed only of unsealed records, and not about the future.
    if summary.unsealed and hour.arrival and hour.arrival <= now + 60:
        times.append(math.inf if summary.waiting and hour.arrival > now - 3600 else hour.arrival)
    return float(max(times))


def expire(snapshot: Snapshot, horizon: float, now: float, save: Save) -> set[int]:
    """Delete from Redis the hours whose last arrival was before the horizon, and return them.

    The checkpoint first gets the new horizon and the hours' counts, so that no reader takes the deletion for tampering.
    The hours are deleted even if it could be saved nowhere, since a full Redis must be able to free itself.
    """
    due = [hour for hour in snapshot.hours.values() if last_arrival(hour, now) < horizon]
    filled = [hour for hour in due if not hour.is_empty]
    if filled or any(finding.last < horizon for finding in snapshot.missing_seals()):
        kept = snapshot.hours.keys() - {hour.number for hour in due}
        expiry = _expiry_after(snapshot.checkpoint.expiry, filled, horizon, now)
        expiry = replace(expiry, kept_since=min([horizon, *(3600.0 * number for number in kept)]))
        save(snapshot.checkpoint.merge(Checkpoint(snapshot.tenant, expiry=expiry)))
    arrivals = store.read_arrivals(snapshot.client, snapshot.tenant) if due else {}
    for hour in due:
        delete = _delete_hour if arrivals.get(hour.number) in (hour.arrival, None) else _delete_sealed_in_snapshot
        delete(snapshot.client, snapshot.tenant, hour)
    if filled:
        save(snapshot.checkpoint)  # a Redis that was full may have room for it now
    return {hour.number for hour in due}


def _expiry_after(earlier: Expiry, hours: list[Hour], horizon: float, now: float) -> Expiry:
    """Add the hours' counts to an expiry. An hour from before the earlier horizon has been counted already."""
    days = dict(earlier.days)
    for hour in hours:
        if hour.summary and hour.summary.statuses and last_arrival(hour, now) >= earlier.horizon:
            start, day = 3600 * hour.number, hour.number // 24
            known = days.get(day, Expired({}, start, 0))
            statuses = dict(Counter(known.statuses) + Counter(hour.summary.statuses))
            days[day] = Expired(statuses, min(known.first, start), max(known.last, start + 3599))
    ends = (min(horizon, 3600 * (hour.number + 1)) for hour in hours)
    return Expiry(max(horizon, earlier.horizon), max([earlier.before, *ends]), days)


def _delete_hour(client: Client, tenant: str, hour: Hour) -> None:
    keys = *(store.records_key(tenant, minute) for minute in hour.minutes), store.seals_key(tenant, hour.number)
    totals = "HDEL", store.totals_key(tenant, hour.number // 24), hour.summary.totals if hour.summary else ""
    store.execute_reads(client, [*(("UNLINK", key) for key in keys), totals])
    fingerprints.delete_hour(client, tenant, hour.number)
    store.unlist_hours(client, tenant, [hour.number] if hour.arrival is not None else [])


def _delete_sealed_in_snapshot(client: Client, tenant: str, hour: Hour) -> None:
    """In an hour that has just been written to, keep what is new, and delete the sealed records that were counted."""
    stamps = {Stamp(run.writer, n).packed() for run in hour.runs for n in range(run.first, run.head.number + 1)}
    for (fields, values), _ in store.read_records(client, tenant, sorted(hour.minutes)):
        store.delete_records(client, tenant, compress(fields, (stamp_of(value) in stamps for value in values)))


class Archiver:
    """Moves a snapshot's old hours from Redis to the archive, and deletes the `expired` ones there."""

    def __init__(self, snapshot: Snapshot, archive_id: str, expired: set[int], save: Save) -> None:
        self._snapshot, self._archive_id, self._expired, self._save = snapshot, archive_id, expired, save
        self._client, self._tenant, self._archive = snapshot.client, snapshot.tenant, snapshot.archive

    def run(self, arrived_before: float, now: float) -> bool:
        """Move the hours whose last arrival was before that time. Returns whether there may be more to do."""
        deadline, changed = step_deadline(self._snapshot), False
        for day, hours in by_day(self._snapshot.hours.values()):
            if time.monotonic() > deadline and changed:
                break
            living = [hour for hour in hours if hour.number not in self._expired and not hour.is_empty]
            files = []
            for file in files_of(hours):
                if file.hours[0] in self._expired and not any(hour.number in file.hours for hour in living):
                    self._archive.remove(file)
                    changed = True
                else:
                    files.append(file)
            moving, records = [], 0
            for hour in living if self._snapshot.site.keys else ():
                is_due = records < SMALL_FILE_RECORDS and last_arrival(hour, now) < arrived_before
                if is_due and hour.summary and (hour.summary.seals_to_move or hour.summary.records_to_move):
                    moving.append(hour)
                    records += hour.summary.records if hour.summary.records_to_move else 0
            try:
                if (merged := self._to_merge(hours, files, moving)) or moving:
                    changed |= self._move_and_merge(merged, moving)
            except DamagedFileError:  # the day's next check will name the file, which is then left alone
                self._client.hdel(store.summaries_key(self._tenant), day)
        return changed

    def _to_merge(self, hours: list[Hour], files: list[FilePair], moving: list[Hour]) -> list[FilePair]:
        """Return the sound files that hold expired or repeated records, or that the `moving` hours should join."""
        summaries = {hour.number: hour.summary for hour in hours if hour.summary}
        damaged = {one.detail for summary in summaries.values() for one in summary.findings}
        in_damaged = {number for file in files if file.name in damaged for number in file.hours}
        files = [file for file in files if file.name not in damaged and summaries.keys() >= set(file.hours)]
        touched = {hour.number for hour in moving if summaries[hour.number].records_to_move}
        for number, summary in summaries.items():
            is_repeated = summary.repeats and sum(number in file.hours for file in files if file.size) > 1
            # A damaged file keeps its expired records until all its hours have expired.
            has_expired = number in self._expired and summary.statuses and number not in in_damaged
            if is_repeated or has_expired:
                touched.add(number)
        merged = []
        for file in files:
            if not touched.isdisjoint(file.hours) or (moving and (file.size or 0) < SMALL_FILE):
                if not self._archive.damage(file):
                    merged.append(file)
                elif file.size:
                    raise DamagedFileError
                elif file.modified < time.time() - 3600:  # before that, another replica may be writing its records
                    merged.append(file)
        return merged

    def _move_and_merge(self, merged: list[FilePair], moving: list[Hour]) -> bool:
        """Write these files and hours as one file, and only then delete them. Returns whether anything changed."""
        snapshot, client, tenant = self._snapshot, self._client, self._tenant
        in_redis = store.read_seals(client, tenant, [hour.number for hour in moving])
        verified = snapshot.read_seals(moving).values()
        hours = {*in_redis, *(number for file in merged for number in file.hours)} - self._expired
        archived = [token for file in merged for token in unpack_seals(self._archive.seals(file))]
        tokens = dict.fromkeys(token for one in verified for token in (*one.seals, *one.countersignatures))
        tokens |= dict.fromkeys(_seals_of(hours, archived))
        seals = (seal for one in verified for seal in one.seals.values())
        sealed = {(seal.stamp.packed(), part.minute) for seal in seals for part in seal.parts}
        moved: list[bytes] = []

        def sources() -> Iterator[Stored]:
            """Yield the files' records that have not expired, and then Redis's that are sealed and readable."""
            for file in merged:
                yield from (in_hours(stored, hours) for stored in self._archive.records(file, 0, math.inf))
            minutes = [minute for hour in moving for minute in sorted(hour.minutes)]
            for stored, _ in store.read_records(client, tenant, minutes):
                unreadable = {name for name, _ in page_of(tenant, *stored)[1]}
                groups = ((name, (stamp_of(value), minute_of(name))) for name, value in zip(*stored, strict=True))
                stored = subset(stored, [group in sealed and name not in unreadable for name, group in groups])
                yield stored
                moved.extend(stored[0])

        if hours:
            span = range(min(hours), max(hours) + 1)
            # Noted first, so that no replica takes the bare mount point of an archive with files for a new archive.
            until = max(3600.0 * span.stop, snapshot.checkpoint.archive[0])
            self._save(replace(snapshot.checkpoint, archive=(until, self._archive_id)))
            self._archive.add(tenant, span, _full_pages(tenant, sources(), may_repeat=bool(merged)), tokens)
        store.delete_records(client, tenant, moved)
        names = {hour: [name for name, token in held.items() if token in tokens] for hour, held in in_redis.items()}
        commands = [("HDEL", store.seals_key(tenant, hour), *names[hour]) for hour in names if names[hour]]
        store.execute_reads(client, commands)
        for file in merged:
            self._archive.remove(file)
        store.unlist_hours(client, tenant, in_redis)
        has_expired = any(self._expired.intersection(file.hours) for file in merged)
        return bool(moved or commands) or len(merged) > 1 or has_expired


def _seals_of(hours: set[int], tokens: list[bytes]) -> list[bytes]:
    """Return the tokens that are seals of these hours, or that countersign one."""
    seals = {sha256(one): one for one in tokens if (seal := signing.parse(one, Seal)) and seal.hours & hours}
    countersigned = {token: signing.parse(token, Countersignature) for token in tokens}
    return [*seals.values(), *(token for token, one in countersigned.items() if one and seals.keys() & one.seals)]


def _full_pages(tenant: str, sources: Iterable[Stored], *, may_repeat: bool) -> Iterator[Page]:
    """Yield each record once, in full pages: a page becomes a row group, and a small one compresses badly."""
    seen: set[bytes] = set()
    fields: list[bytes] = []
    values: list[bytes] = []
    for stored in sources:
        if may_repeat:
            fresh = {one: record for record in zip(*stored, strict=True) if (one := leaf(*record)) not in seen}
            seen.update(fresh)
            stored = [field for field, _ in fresh.values()], [value for _, value in fresh.values()]
        fields += stored[0]
        values += stored[1]
        if len(fields) >= store.PAGE:
            yield page_of(tenant, fields, values)[0]
            fields, values = [], []
    yield page_of(tenant, fields, values)[0]
