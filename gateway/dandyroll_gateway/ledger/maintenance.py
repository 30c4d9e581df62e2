"""The ledger's background work: the witness and checkpoint, summaries, retention and the archive.

Every replica does it, and none leads. Each step can be repeated, cut short or raced, and the failure of one stops no
other. A lease only keeps replicas from doing the same work twice.
"""

import logging
import math
import random
import threading
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace
from redis.exceptions import OutOfMemoryError, ResponseError

from dandyroll_engine.files import atomic_write
from dandyroll_gateway.ledger import fingerprints, key_history, signing, store
from dandyroll_gateway.ledger.aggregate import LAYOUT, Totals
from dandyroll_gateway.ledger.archive import (
    ID_FOLDER,
    Archive,
    ArchiveError,
    DamagedFileError,
    File,
    Listing,
    unpack_seals,
)
from dandyroll_gateway.ledger.checkpoint import (
    Acknowledgement,
    Checkpoint,
    Expired,
    Expiry,
    Witness,
    count_seals,
    merge_known,
    publish,
    read_published,
)
from dandyroll_gateway.ledger.connection import REDIS_FAILURES, Client, connect
from dandyroll_gateway.ledger.reader import Found, Progress, Reader, Reading, no_progress
from dandyroll_gateway.ledger.record import Page, Stored, minute_of, minutes_of, page_of
from dandyroll_gateway.ledger.seals import NO_STAMP, Countersignature, Seal, Stamp, leaf, newest_heads, sha256, stamp_of
from dandyroll_gateway.ledger.signing import SigningError
from dandyroll_gateway.ledger.snapshot import (
    Catalog,
    Check,
    Hour,
    HourSummary,
    MovedError,
    Site,
    Snapshot,
    Summary,
    by_day,
    changed_hours,
    files_of,
    subset,
    summaries_key,
    totals_key,
)
from dandyroll_policies.config import Config, ConfigWatcher
from dandyroll_policies.files import ConfigError
from dandyroll_policies.tenant import Policy, Tenant

SMALL_FILE, SMALL_FILE_RECORDS = 4 * 10**6, 30_000
"""A file of fewer bytes is merged into the day's next one, which takes hours from Redis up to that many records."""

_PROBATION = 3600
"""For this long after a start, a clock that has leapt since the last checkpoint lets nothing more expire."""

_BUSY_HOUR = 20_000
"""An hour with more records is summarised only once it has ended."""

_SECONDS_A_STEP = 5
_ROUNDS_A_SCAN = 30
_HEADS_KEPT = 2 * 3600
_STATUS_FILE = "maintenance.json"

log = logging.getLogger(__name__)


class Status(msgspec.Struct):
    """How a replica's maintenance is doing, for its metrics."""

    succeeded: float
    """When every task of a round last worked. Before the first such round, when the replica started."""
    findings: dict[str, int] = {}
    """By tenant, those that nobody has acknowledged."""
    redis_fill: float | None = None


def read_status(state_folder: Path) -> Status | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((state_folder / _STATUS_FILE).read_bytes(), type=Status)
    return None


@contextmanager
def maintenance(config: Config, redis_url: str) -> Iterator[None]:
    """Maintain the ledger in a thread for as long as the block runs. The keys are committed to first."""
    maintainer, stopping = Maintainer(config, redis_url), threading.Event()
    key_history.commit_keys(config, redis_url)

    def run() -> None:
        next_round = 0.0
        while not stopping.is_set():
            if maintainer.follow_config() or time.monotonic() >= next_round:
                next_round = 0 if maintainer.round() else time.monotonic() + maintainer.interval
            else:
                maintainer.witness()
            stopping.wait(max(0.5, min(maintainer.interval, 10)) if next_round else 0.2)

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield
    finally:
        stopping.set()
        maintainer.witness(timeout=2)
        thread.join(0.5)  # a round may be cut off at any point


class Maintainer:
    def __init__(self, config: Config, redis_url: str) -> None:
        self.config, self._url, self._watcher = config, redis_url, ConfigWatcher(config)
        self.status = Status(time.time())
        self.problems: dict[str, str] = {}
        """The cause of each task that is failing."""
        self._started = time.time(), time.monotonic()
        self._rounds = 0
        self._lease = random.randbytes(8)
        self._arrivals: dict[str, dict[int, float | None]] = defaultdict(dict)
        self._policies: dict[str, str] = {}
        self._time_at_start: dict[str, float] = {}
        self._witnessing = threading.Lock()

    @property
    def interval(self) -> float:
        """The seconds between rounds."""
        settings = self.config.settings
        ages = [tenant.retention for tenant in self.config.tenants.values()]
        ages += [settings.archive.after] if settings.archive else []
        return max(0.2, min(2 * settings.seals.every, *(age / 2 for age in ages), math.inf))

    def follow_config(self) -> bool:
        """Returns whether the config has changed. Like the workers, it keeps the last good one."""
        with suppress(ConfigError, OSError):
            if config := self._watcher.poll():
                self.config = config
                return True
        return False

    @contextmanager
    def task(self, name: str) -> Iterator[None]:
        """Contain a failure, unless Redis cannot be reached. One line is logged for each change of state."""
        try:
            yield
        except MovedError:  # another replica is at it
            pass
        except Exception as error:
            if isinstance(error, REDIS_FAILURES) and not isinstance(error, ResponseError) and name:
                raise
            expected = isinstance(error, (ArchiveError, SigningError, OSError, *REDIS_FAILURES))
            cause = type(error).__name__ if isinstance(error, REDIS_FAILURES) or not expected else str(error)
            if self.problems.get(name) != cause:
                fields = {"cause": cause} | ({"task": name} if name else {})
                log.error("the ledger's maintenance failed", extra={"fields": fields}, exc_info=not expected)
            self.problems[name] = cause
        else:
            if self.problems.pop(name, None):
                log.info("the ledger's maintenance works again", extra={"fields": {"task": name}})

    def witness(self, timeout: float = 10) -> None:
        """Note the newest seals in the witness. It is cheap, and needs nothing but the seals."""
        with self.task(""), connect(self._url, timeout=timeout) as client:
            site, hour = Site.of(self.config.folder, self.config.settings), int(time.time() // 3600)
            for tenant in site.tenants if site.keys else ():
                with self.task(f"witnessing {tenant}"):
                    hours = changed_hours(client, tenant, site.keys, self._arrivals[tenant], (hour - 1, hour))
                    counts = count_seals((number, len(verified.seals)) for number, verified in hours.items())
                    heads = newest_heads((run.writer, run.head) for one in hours.values() for run in one.runs)
                    self.keep(site, Checkpoint(tenant, verified=True, seals=counts, heads=heads))

    def keep(self, site: Site, checkpoint: Checkpoint, retired: Iterable[str] = ()) -> None:
        """Merge a checkpoint into the witness, less the heads of the `retired` writers."""
        witness = Witness(self.config.state_folder)
        with self._witnessing:
            known = witness.read(checkpoint.tenant)
            if site.keys or not (known and known.verified):
                merged = merge_known(checkpoint.tenant, site.keys, known, [checkpoint])
                for writer in retired:
                    if merged.heads.get(writer, None) and merged.heads[writer].time < checkpoint.time - _HEADS_KEPT:
                        del merged.heads[writer]
                witness.write(merged)

    def round(self, *, leased: bool = True) -> bool:
        """Do each task for each tenant. Returns whether there is more to do at once."""
        behind, thorough = False, self._rounds % _ROUNDS_A_SCAN == 0
        with self.task(""), connect(self._url, timeout=10) as client:
            site = Site.of(self.config.folder, self.config.settings)
            catalog = Catalog(client, site, scan=thorough)
            self.status.findings = {name: self.status.findings.get(name, 0) for name in catalog.tenants}
            self.status.redis_fill, archive_id = store.memory_fill(client), self._archive_id(catalog.listing)
            for name in catalog.tenants:
                with self.task(f"reading {name}"):
                    snapshot = catalog.snapshot(name)
                    if store.is_tenant(name):
                        work = _Work(self, snapshot, self._now(client), archive_id, thorough)
                        behind |= work.run(working=not leased or self._take_lease(client, name))
                    self._count_findings(snapshot)
            with self.task("opening the archive"):
                behind |= bool(site.archive and self._open_archive(site.archive, catalog.listing, archive_id))
            self._rounds += 1
        with self.task("committing to the keys"):
            key_history.commit_keys(self.config, self._url)
        self.status.succeeded = self.status.succeeded if self.problems else time.time()
        with suppress(OSError), atomic_write(self.config.state_folder / _STATUS_FILE) as file:
            file.write(msgspec.json.encode(self.status))
        return behind

    def _take_lease(self, client: Client, tenant: str) -> bool:
        key = f"dandyroll:lease:{tenant}"
        with suppress(ResponseError):  # a full Redis is the time to work
            if client.get(key) not in (None, self._lease) and 0 < client.pttl(key) <= 1000 * self.interval:
                return False
            client.set(key, self._lease, px=int(1000 * self.interval))
        return True

    def _now(self, client: Client) -> float:
        """The earliest of three clocks, since one that is ahead would delete records."""
        wall, steady = self._started
        now = min(time.time(), wall + time.monotonic() - steady)
        with suppress(OutOfMemoryError):
            return min(now, store.redis_time(client))
        return now

    def believed_time(self, checkpoint: Checkpoint, now: float) -> float:
        known = self._time_at_start.setdefault(checkpoint.tenant, checkpoint.time or now)
        running = time.monotonic() - self._started[1]
        return now if running > _PROBATION else min(now, known + running + _PROBATION)

    def changed_policy(self, name: str) -> str | None:
        """A tenant's policy, if it is new to this replica. Replicas with different configs would else take turns."""
        if not (tenant := self.config.tenants.get(name)):
            return None
        fields = {*Policy.model_fields, "models", "allowed_models", "retention", "served_match", "pseudonyms"}
        policy = msgspec.json.encode(tenant.model_dump(mode="json", include=fields), order="sorted").decode()
        is_new, self._policies[name] = policy != self._policies.get(name), policy
        return policy if is_new else None

    def _count_findings(self, snapshot: Snapshot) -> None:
        known = {one.subject: one for hour in snapshot.hours.values() if hour.summary for one in hour.summary.findings}
        found = *known.values(), *snapshot.chain_findings(), *snapshot.strange_files()
        alarms = [finding for finding in found if not snapshot.acknowledged(finding)]
        if alarms and not self.status.findings[snapshot.tenant]:
            fields = {"tenant": snapshot.tenant, "kind": alarms[0].kind}
            log.error("the ledger fails its seals", extra={"fields": fields})
        self.status.findings[snapshot.tenant] = len(alarms)

    def _archives_used(self) -> set[str]:
        """The ids of the archives that hold records. One from version 0.2 has an empty id."""
        witness = Witness(self.config.state_folder)
        known = filter(None, map(witness.read, witness.tenants()))
        return {one.archive[1] for one in known if one.archive[0]}

    def _archive_id(self, listing: Listing) -> str | None:
        """The id of the archive, if it is known to be ours."""
        used = self._archives_used() - {""}
        return min(listing.ids & used if used else listing.ids, default=None)

    def _open_archive(self, archive: Archive, listing: Listing, archive_id: str | None) -> bool:
        """Give a new archive its id, and return whether it was new. One that has lost its id is not mounted."""
        note, used = self.config.state_folder / "archive-url", self._archives_used()
        was_opened = note.exists() and note.read_text() == archive.url
        if listing.error:
            raise ArchiveError(listing.error)
        if not archive_id:
            if used - {""} or (not listing.files and (used or was_opened)):
                lacking = f"{ID_FOLDER}/{max(used, default='') or 'ID'}"
                raise ArchiveError(f"archive: it lacks {lacking}, so it is not mounted, or is another archive")
            archive.create_id()
        if not was_opened:
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.write_text(archive.url)
        return not archive_id


class _Work:
    """One round's work on one tenant."""

    def __init__(
        self, owner: Maintainer, snapshot: Snapshot, now: float, archive_id: str | None, thorough: bool
    ) -> None:
        self._owner, self._snapshot, self._now = owner, snapshot, now
        self._archive_id, self._thorough = None if snapshot.archive_problem else archive_id, thorough
        self._client, self._tenant, self._site = snapshot.client, snapshot.tenant, snapshot.site
        self._checked_until = math.inf
        self._behind = self._published = False
        self._retired: set[str] = set()
        self._key: Ed25519PrivateKey | None = None
        with self._task("signing for"):
            self._key = signing.signing_key(owner.config.folder / "keys")
        # A replica without the key must not replace what another has signed.
        self._may_write = bool(self._key) or not (snapshot.published.signers or any(snapshot.heads))

    def _task(self, name: str) -> AbstractContextManager[None]:
        return self._owner.task(f"{name} {self._tenant}")

    def run(self, *, working: bool) -> bool:
        """Returns whether there is more to do at once. Unless `working`, it only keeps the checkpoint."""
        snapshot = self._snapshot
        believed = self._owner.believed_time(snapshot.checkpoint, self._now)
        self._observe()
        if not working:
            return False
        with self._task("indexing"):
            self._mend_indexes()
        with self._task("summarising"):
            self._summarise()
        if snapshot.legacy and self._may_write:
            with self._task("upgrading"):
                snapshot.legacy.rewrite()
                if self._published and not self._behind and not snapshot.needs_absent_archive(0):
                    snapshot.legacy.delete()
                    return True
        expired: set[int] = set()
        with self._task("expiring"):
            expired = self._expire(believed)
        with self._task("archiving"):
            self._tidy_archive(expired)
        with self._task("upgrading the fingerprints of"):
            fingerprints.upgrade(self._client, self._tenant)
        return self._behind

    # The checkpoint

    def _observe(self) -> None:
        """Bring the checkpoint up to date with the seals and the config."""
        snapshot, now = self._snapshot, self._now
        checkpoint, hours = snapshot.checkpoint, snapshot.hours.values()
        counts = count_seals((hour.number, hour.seals) for hour in hours)
        news = Checkpoint(self._tenant, now, seals=counts, heads=snapshot.heads)
        if policy := self._owner.changed_policy(self._tenant):
            news = replace(news, retention=self._owner.config.tenants[self._tenant].retention, policies=[(now, policy)])
        if self._key and checkpoint.sealed_since is None:
            news = replace(news, sealed_since=now if snapshot.is_known and self._has_unstamped_records() else 0)
        if self._archive_id and (ends := [3600.0 * file.hours.stop for file in snapshot.files if file.hours]):
            news = replace(news, archive=(max(checkpoint.archive[0], *ends), self._archive_id))
        checkpoint = replace(checkpoint, time=min(checkpoint.time, now), verified=bool(self._site.keys))
        merged = news.merge(checkpoint)

        # The count of each hour's seals takes over from the head of a writer that has long been idle.
        waiting = {writer for hour in hours if hour.summary for writer in hour.summary.waiting}
        waiting.update(finding.subject for finding in snapshot.chain_findings())
        unchecked = any(hour.minutes and not hour.summary for hour in hours)
        for writer, head in list(merged.heads.items()):
            if head.time < now - _HEADS_KEPT and writer not in waiting and not (head.open and unchecked):
                self._retired.add(writer)
                del merged.heads[writer]
        self._store(merged)

    def _has_unstamped_records(self) -> bool:
        minutes = [minute for hour in self._snapshot.hours.values() for minute in sorted(hour.minutes)]
        pages = store.read_records(self._client, self._tenant, minutes)
        return any(NO_STAMP in map(stamp_of, values) for (_, values), _ in pages)

    def _store(self, checkpoint: Checkpoint) -> None:
        """In the witness first, since a full Redis takes nothing."""
        self._snapshot.checkpoint, self._published = checkpoint, False
        with self._task("witnessing"):
            self._owner.keep(self._site, checkpoint, self._retired)
        with self._task("publishing the checkpoint of"):
            if self._may_write:
                published = read_published(self._client, self._tenant, self._site.keys)
                own = replace(checkpoint, time=0, verified=bool(self._key))
                is_known = [replace(one, time=0) for one in published.checkpoints] == [own]
                if not is_known or len(published.replaceable) > 1 or self._is_superseded(published.signers):
                    replaced = set(published.replaceable) & {*self._snapshot.published.replaceable, *self._own_fields}
                    self._own_fields = [publish(self._client, checkpoint, self._key, replaced)]
                self._published = True

    _own_fields: Iterable[bytes] = ()

    def _is_superseded(self, signers: set[str]) -> bool:
        """Whether only earlier keys signed it, so that it must be signed again before they can be distrusted."""
        newest = signing.newest_key_id(self._owner.config.folder / "keys")
        return bool(self._key) and signing.key_id(self._key.public_key()) == newest and newest not in signers  # type: ignore[union-attr]

    # Indexes and summaries

    def _mend_indexes(self) -> None:
        hours, key = self._snapshot.hours.values(), store.hours_key(self._tenant)
        unlisted = [hour for hour in hours if hour.arrival is None and (hour.seals_in_redis or self._has_records(hour))]
        commands = [("HSETNX", key, hour.number, 3600 * hour.number) for hour in unlisted]
        if self._snapshot.hours and self._tenant not in store.read_tenants(self._client):
            commands.append(("SADD", store.TENANTS, self._tenant))  # type: ignore[arg-type]
        store.execute_writes(self._client, commands)
        for hour in unlisted:
            hour.arrival = 3600 * hour.number

    def _has_records(self, hour: Hour) -> bool:
        commands = (("EXISTS", store.records_key(self._tenant, minute)) for minute in hour.minutes)
        return bool(hour.minutes) and any(store.execute_reads(self._client, commands, 0))

    def _summarise(self) -> None:
        """Check the hours that have changed, oldest first, and store what was found."""
        snapshot, deadline = self._snapshot, time.monotonic() + _SECONDS_A_STEP
        days = dict(by_day(snapshot.hours.values()))
        self._doubt_summaries(days)
        failure = None
        for day, hours in days.items():
            stale = [hour for hour in hours if not hour.summary and not (hour.files and snapshot.archive_problem)]
            known = snapshot.summaries.get(day)
            if not stale and (known or not any(hour.summary for hour in hours)):
                continue
            if time.monotonic() > deadline and not snapshot.legacy:
                self._checked_until, self._behind = 86_400 * day, not failure
                break
            try:
                self._summarise_day(day, hours, stale)
            except OutOfMemoryError as error:  # what was found still serves to delete
                failure = error
        gone = [name for name in snapshot.summary_tokens if not (name.isdigit() and int(name) in days)]
        if gone and self._may_write:
            keys = [totals_key(self._tenant, int(name)) for name in gone if name.isdigit()]
            commands = [("HDEL", summaries_key(self._tenant), *gone), *(("UNLINK", key) for key in keys)]
            store.execute_reads(self._client, commands, 0)
        if failure:
            raise failure

    def _doubt_summaries(self, days: dict[int, list[Hour]]) -> None:
        """Forget the summaries that an earlier key signed, or whose totals are gone."""
        snapshot, summaries = self._snapshot, self._snapshot.summaries
        stored = store.execute_reads(self._client, (("HKEYS", totals_key(self._tenant, day)) for day in summaries), [])
        sampled = random.sample(sorted(summaries), min(24, len(summaries))) if self._thorough else ()
        signers = {name: signing.signer(token) for name, token in snapshot.summary_tokens.items()}
        superseded = {signer for signer in set(signers.values()) if self._is_superseded({signer})}
        for (day, summary), names in zip(list(summaries.items()), stored, strict=True):
            digests = list(filter(None, (summary.totals, *(hour.totals for hour in summary.hours.values()))))
            lost = not set(names).issuperset(map(str.encode, digests))
            lost = lost or (day in sampled and not all(snapshot.read_totals(day, digests)))
            is_superseded = signers.get(b"%d" % day, "") in superseded or b"%d" % day not in signers
            for hour in days.get(day, ()):
                has_alarm = hour.summary and not all(map(snapshot.acknowledged, hour.summary.findings))
                is_readable = not (hour.files and snapshot.archive_problem)
                if is_superseded or (is_readable and (lost or (has_alarm and self._thorough))):
                    hour.summary = None

    def _summarise_day(self, day: int, hours: list[Hour], stale: list[Hour]) -> None:
        totals: dict[int, Totals] = {}
        failure = None
        if stale:
            check = Check(self._snapshot, stale)
            try:
                if self._countersign(check):
                    self._checked_until, self._behind = min(self._checked_until, 86_400 * day), True
                    return
            except OutOfMemoryError as error:
                failure = error
            if ended := [hour for hour in stale if not self._is_busy(hour, check)]:
                totals = self._check(check if ended == stale else Check(self._snapshot, ended), ended)
        if failure:
            raise failure
        if self._may_write:
            self._store_summary(day, hours, totals)

    def _is_busy(self, hour: Hour, check: Check) -> bool:
        parts = (part for seal in check.seals[hour.number].seals.values() for part in seal.parts)
        is_current = 3600 * hour.number <= self._now < 3600 * (hour.number + 1) + 300
        return is_current and self._retention > 3600 and sum(part.records for part in parts) > _BUSY_HOUR

    def _countersign(self, check: Check) -> bool:
        """Vouch with the newest key for seals that only earlier keys vouch for. Returns whether there were any."""
        commands = []
        for number, verified in check.seals.items():
            names = [run.head.sha256 for run in verified.runs]
            if names := [name for name in names if self._is_superseded(verified.vouched_by[name])]:
                token = signing.sign(Countersignature(names), self._key)
                commands.append(store.hset(store.seals_key(self._tenant, number), {sha256(token): token}))
                commands.append(("HSETNX", store.hours_key(self._tenant), number, 3600 * number))
        store.execute_writes(self._client, commands)
        return bool(commands)

    def _check(self, check: Check, hours: list[Hour]) -> dict[int, Totals]:
        """Give each hour its summary. Returns the totals of those in which every record is sealed and sound."""
        snapshot, totals = self._snapshot, dict[int, Totals]()
        spans: dict[int, list[float]] = defaultdict(list)
        unsealed, to_move, unsound = Counter[int](), set[int](), set[int]()
        for batch in check.batches():
            numbers, sealed = minutes_of(batch.stored[0]) // 60, np.array(batch.sealed, bool)
            unsealed.update(numbers[~sealed].tolist())
            page, unreadable = page_of(self._tenant, *subset(batch.stored, batch.first_seen))
            unsound.update(minute_of(name) // 60 for name, _ in unreadable)
            if batch.in_redis:
                movable, _ = page_of(self._tenant, *subset(batch.stored, batch.sealed)) if unreadable else (None, None)
                moved = movable.fields["milliseconds"] // 3_600_000 if movable else numbers[sealed]
                to_move.update(np.unique(moved).tolist())
            times = page.fields["milliseconds"] / 1000
            for number in np.unique(times // 3600).astype(int).tolist():
                own = times // 3600 == number
                part = Totals.of(page.where(own))
                totals[number] = Totals.merge([totals[number], part]) if number in totals else part
                spans[number] += float(times[own].min()), float(times[own].max())
        findings = check.findings()
        in_redis = self._seals_in_redis(hours)
        for hour in hours:
            number, verified = hour.number, check.seals[hour.number]
            waiting = {stamp for stamp, minute in check.checker.waiting if minute // 60 == number} - {NO_STAMP}
            hour.runs = verified.runs
            hour.summary = HourSummary(
                snapshot.version_of(hour),
                verified.runs,
                dict(totals[number].statuses) if number in totals else {},
                (min(spans[number]), max(spans[number])) if number in spans else None,
                "",
                [one for one in findings if one.first // 3600 <= number <= one.last // 3600],
                unsealed[number],
                sorted({Stamp.unpacked(stamp).writer for stamp in waiting}),
                not {*verified.seals, *verified.countersignatures}.isdisjoint(in_redis[number].values()),
                number in to_move or (number, True) in check.repeated,
                (number, False) in check.repeated,
            )
            if hour.summary.findings or unsealed[number] or number in unsound or not self._key:
                totals.pop(number, None)
        return totals

    def _seals_in_redis(self, hours: list[Hour]) -> dict[int, dict[bytes, bytes]]:
        commands = (("HGETALL", store.seals_key(self._tenant, hour.number)) for hour in hours)
        return dict(zip((hour.number for hour in hours), store.execute_reads(self._client, commands, {}), strict=True))

    def _store_summary(self, day: int, hours: list[Hour], totals: dict[int, Totals]) -> None:
        snapshot, blobs = self._snapshot, {}

        def stored(summed: Totals) -> str:
            if (content := summed.encode()) is None:
                return ""
            blob = zlib.compress(content, 1)
            blobs[digest := sha256(blob)[:32]] = blob
            return digest

        kept = [hour for hour in hours if hour.summary and (hour.files or _has_content(hour))]
        summaries = {hour.number: hour.summary for hour in kept if hour.summary}
        earlier = [one.totals for number, one in summaries.items() if one.totals and number not in totals]
        for number, summed in totals.items():
            summaries[number].totals = stored(summed)
        summary = Summary(self._tenant, day, LAYOUT, [file.version for file in files_of(hours)], summaries)
        parts = [*totals.values(), *snapshot.read_totals(day, earlier)]
        if parts and all(parts) and all(one.totals or not (one.statuses or one.findings) for one in summaries.values()):
            summary.totals = stored(Totals.merge(list(filter(None, parts))))
        key, named = totals_key(self._tenant, day), {summary.totals, *(one.totals for one in summaries.values())}
        commands = [store.hset(key, blobs)] if blobs else []
        commands.append(store.hset(summaries_key(self._tenant), {day: signing.sign(summary, self._key)}))
        store.execute_writes(self._client, commands)
        if unused := [name for name in client_keys(self._client, key) if name.decode("latin-1") not in named]:
            self._client.hdel(key, *unused)
        self._drop_from_index([hour for hour in hours if hour.summary and hour not in kept])

    # Retention

    @property
    def _retention(self) -> float:
        """A tenant whose file was removed keeps its last one. One that was never known gets the longest."""
        tenants = self._owner.config.tenants
        if self._tenant in tenants:
            return tenants[self._tenant].retention
        longest = max((tenant.retention for tenant in tenants.values()), default=0)
        return self._snapshot.checkpoint.retention or max(longest, Tenant.model_fields["retention"].default)

    def _last_arrival(self, hour: Hour) -> float:
        """By its seals and records. The index is believed only of unsealed records, and not of the future."""
        if not (summary := hour.summary):
            return math.inf
        times = [3600 * hour.number, *(run.head.time for run in hour.runs), *(summary.span or ())]
        if summary.unsealed and hour.arrival and hour.arrival <= self._now + 60:
            times.append(hour.arrival)
            if summary.waiting and hour.arrival > self._now - 3600:  # its writer may be about to seal
                return math.inf
        return float(max(times))

    def _expire(self, now: float) -> set[int]:
        """Delete from Redis the hours whose last record arrived too long ago, and return them. Their counts stay."""
        snapshot, earlier = self._snapshot, self._snapshot.checkpoint.expiry
        # A replica without the key cannot sign an expiry, so it leaves the others an hour to do it first.
        horizon = min(now - self._retention - 3600 * (not self._may_write), self._checked_until)
        due = [hour for hour in snapshot.hours.values() if self._last_arrival(hour) < horizon]
        filled = [hour for hour in due if _has_content(hour)]
        if filled or any(finding.last < horizon for finding in snapshot.chain_findings()):
            days = dict(earlier.days)
            for hour in filled:
                if hour.summary and hour.summary.statuses and self._last_arrival(hour) >= earlier.horizon:
                    start, day = 3600 * hour.number, hour.number // 24
                    known = days.get(day, Expired({}, start, 0))
                    statuses = dict(Counter(known.statuses) + Counter(hour.summary.statuses))
                    days[day] = Expired(statuses, min(known.first, start), max(known.last, start + 3599))
            ends = (min(horizon, 3600 * (hour.number + 1)) for hour in filled)
            expiry = Expiry(max(horizon, earlier.horizon), max([earlier.before, *ends]), days)
            self._store(replace(snapshot.checkpoint, expiry=expiry).merge(Checkpoint(self._tenant)))
        for day, hours in by_day(
            hour for hour in due if hour.minutes or hour.seals_in_redis or hour.arrival is not None
        ):
            self._delete(day, hours)
        if filled and not self._published:
            self._store(snapshot.checkpoint)
        for hour in filled:
            fingerprints.delete_hour(self._client, self._tenant, hour.number)
        return {hour.number for hour in due}

    def _delete(self, day: int, hours: list[Hour]) -> None:
        """Delete hours from Redis, unless more has just arrived in them. No command here needs free memory."""
        arrivals = store.read_arrivals(self._client, self._tenant)
        hours = [hour for hour in hours if arrivals.get(hour.number) in (hour.arrival, None)]
        commands = [("UNLINK", store.records_key(self._tenant, minute)) for hour in hours for minute in hour.minutes]
        commands += [("UNLINK", store.seals_key(self._tenant, hour.number)) for hour in hours]
        totals = [hour.summary.totals for hour in hours if hour.summary and hour.summary.totals]
        store.execute_reads(self._client, [*commands, ("HDEL", totals_key(self._tenant, day), "", *totals)], 0)
        for hour in hours:
            fingerprints.delete_hour(self._client, self._tenant, hour.number)
        self._drop_from_index(hours)

    def _drop_from_index(self, hours: list[Hour]) -> None:
        """Drop hours that Redis should have nothing of, and list again any in which something has just arrived."""
        key = store.hours_key(self._tenant)
        for hour in hours:
            keys = [store.records_key(self._tenant, 60 * hour.number + minute) for minute in range(60)]
            commands = [("EXISTS", name) for name in (*keys, store.seals_key(self._tenant, hour.number))]
            arrival, _, *left = store.execute_reads(
                self._client, [("HGET", key, hour.number), ("HDEL", key, hour.number), *commands], None
            )
            if any(left):
                store.execute_writes(self._client, [("HSETNX", key, hour.number, arrival or self._now)])

    # The archive

    def _tidy_archive(self, expired: set[int]) -> None:
        """Move old hours from Redis to the archive, and delete the `expired` ones there."""
        snapshot, settings = self._snapshot, self._owner.config.settings.archive
        if snapshot.needs_absent_archive(0):
            raise ArchiveError(snapshot.archive_problem)
        if not (settings and self._archive_id):
            return
        deadline, before = time.monotonic() + _SECONDS_A_STEP, self._now - settings.after
        for day, hours in by_day(snapshot.hours.values()):
            if time.monotonic() > deadline:
                self._behind = True
                return
            living = {
                hour.number for hour in hours if hour.number not in expired and (not hour.summary or _has_content(hour))
            }
            files = []
            for file in files_of(hours):
                if living.isdisjoint(file.hours) and file.hours[0] in expired:
                    snapshot.archive.remove(file)
                    self._behind = True
                else:
                    files.append(file)
            old = (hour for hour in hours if hour.number in living and self._last_arrival(hour) < before)
            moving, records = [], 0
            for hour in old if self._site.keys else ():
                if (summary := hour.summary) and (summary.seals_to_move or summary.records_to_move):
                    if records < SMALL_FILE_RECORDS:
                        moving.append(hour)
                    records += sum(summary.statuses.values()) * summary.records_to_move
            try:
                self._repack(hours, files, moving, expired)
            except DamagedFileError:  # the next check of the day will name the file, which is then left alone
                self._client.hdel(summaries_key(self._tenant), day)

    def _repack(self, hours: list[Hour], files: list[File], moving: list[Hour], expired: set[int]) -> None:
        """Write one file from the `moving` hours and from the day's files that are small or share records with them.

        Only once it has been read back are its sources deleted. A file with expired records is rewritten without them.
        """
        snapshot, summaries = self._snapshot, {hour.number: hour.summary for hour in hours if hour.summary}
        damaged = {one.detail for summary in summaries.values() for one in summary.findings}
        files = [file for file in files if file.name not in damaged and summaries.keys() >= set(file.hours)]
        touched = {number for number in expired if number in summaries and summaries[number].statuses}
        touched.update(hour.number for hour in moving if summaries[hour.number].records_to_move)
        merged = [
            file for file in files if not touched.isdisjoint(file.hours) or (moving and (file.size or 0) < SMALL_FILE)
        ]
        for number, summary in summaries.items():
            sharing = [file for file in files if number in file.hours and file.size]
            merged += [file for file in sharing if summary.repeats and len(sharing) > 1 and file not in merged]
        if not (moving or merged):
            return
        if any(file.size and snapshot.archive.damage(file) for file in merged):
            raise DamagedFileError

        fields = self._seals_in_redis(moving)
        verified = dict(zip(fields, snapshot.read_seals(moving), strict=True))
        tokens = {token: None for one in verified.values() for token in (*one.seals, *one.countersignatures)}
        numbers = {*fields, *(number for file in merged for number in file.hours)} - expired
        tokens |= _living_seals(
            (token for file in merged for token in unpack_seals(snapshot.archive.seals(file))), numbers
        )
        parts = {
            (seal.stamp.packed(), part.minute)
            for one in verified.values()
            for seal in one.seals.values()
            for part in seal.parts
        }
        moved: dict[int, list[bytes]] = defaultdict(list)

        def sources() -> Iterator[Stored]:
            for file in merged:
                for stored in snapshot.archive.records(file, 0, math.inf) if file.size else ():
                    yield subset(stored, [minute // 60 in numbers for minute in minutes_of(stored[0]).tolist()])
            minutes = [
                minute for hour in moving if summaries[hour.number].records_to_move for minute in sorted(hour.minutes)
            ]
            for stored, _ in store.read_records(self._client, self._tenant, minutes):
                names = zip(map(stamp_of, stored[1]), minutes_of(stored[0]).tolist(), strict=True)
                stored = subset(stored, list(map(parts.__contains__, names)))
                unreadable = {name for name, _ in page_of(self._tenant, *stored)[1]}
                yield (stored := subset(stored, [name not in unreadable for name in stored[0]]))
                for name in stored[0]:
                    moved[minute_of(name)].append(name)

        if numbers:
            span = range(min(numbers), max(numbers) + 1)
            snapshot.archive.add(self._tenant, span, _distinct_pages(self._tenant, sources(), bool(merged)), tokens)
            if (
                archive := (3600.0 * span.stop, self._archive_id or "")
            ) > snapshot.checkpoint.archive or not snapshot.checkpoint.archive[1]:
                self._store(
                    replace(snapshot.checkpoint, archive=(max(archive[0], snapshot.checkpoint.archive[0]), archive[1]))
                )
        commands = [
            ("HDEL", store.records_key(self._tenant, minute), *names[start : start + store.ROUND])
            for minute, names in moved.items()
            for start in range(0, len(names), store.ROUND)
        ]
        for number, stored_seals in fields.items():
            names = [name for name, token in stored_seals.items() if token in tokens]
            commands.append(("HDEL", store.seals_key(self._tenant, number), b"", *names))
        store.execute_reads(self._client, commands, 0)
        for file in merged:
            snapshot.archive.remove(file)
        self._behind |= bool(moved or len(merged) != 1 or any(summaries[number].seals_to_move for number in fields))
        with suppress(OutOfMemoryError):
            self._drop_from_index(moving)


def client_keys(client: Client, key: str) -> list[bytes]:
    return list(*store.execute_reads(client, [("HKEYS", key)], []))


def _has_content(hour: Hour) -> bool:
    summary = hour.summary
    return bool(hour.runs or (summary and (summary.statuses or summary.findings or summary.unsealed)))


def _living_seals(tokens: Iterable[bytes], hours: set[int]) -> dict[bytes, None]:
    """The seals of these hours, and their countersignatures."""
    seals, countersignatures = {}, {}
    for token in tokens:
        with suppress(SigningError):
            countersignatures[token] = signing.read_unverified(token, Countersignature).seals
        with suppress(SigningError):
            if not hours.isdisjoint(signing.read_unverified(token, Seal).hours):
                seals[sha256(token)] = token
    kept = (token for token, names in countersignatures.items() if not seals.keys().isdisjoint(names))
    return dict.fromkeys((*seals.values(), *kept))


def _distinct_pages(tenant: str, sources: Iterable[Stored], may_repeat: bool) -> Iterator[Page]:
    """Full pages, since each becomes a row group, and a small one compresses badly."""
    seen: set[bytes] = set()
    fields: list[bytes] = []
    values: list[bytes] = []
    for stored in sources:
        for name, value in zip(*stored, strict=True):
            if may_repeat:
                if (own := leaf(name, value)) in seen:
                    continue
                seen.add(own)
            fields.append(name)
            values.append(value)
        if len(fields) >= store.PAGE:
            yield page_of(tenant, fields, values)[0]
            fields, values = [], []
    yield page_of(tenant, fields, values)[0]


def acknowledge(
    reader: Reader, key: Ed25519PrivateKey, by: str, reason: str, progress: Progress = no_progress
) -> list[Found]:
    """Check every selected record, and sign what differs from the seals as known. Returns what it signed."""
    reading, now = Reading(reader), time.time()
    for _ in reading.pages(progress):
        pass
    found = [one for one in reading.findings() if not one.acknowledgement]
    for tenant, snapshot in reader.snapshots.items():
        if findings := tuple(one.finding for one in found if one.tenant == tenant):
            news = Checkpoint(tenant, acknowledgements=[Acknowledgement(by, reason, now, findings)])
            publish(reader.client, snapshot.checkpoint.merge(news), key, snapshot.published.replaceable)
    return found
