"""The ledger's background work: it keeps the checkpoint and the witness, and runs the summariser and retention.

Every replica does it, and none leads. Each step can be repeated, cut short or raced, and the failure of one stops no
other. A lease only keeps replicas from doing the same work twice.
"""

import logging
import random
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace
from redis.exceptions import OutOfMemoryError, ResponseError

from dandyroll_engine.files import atomic_write
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.maintenance.retention import Archiver, expire
from dandyroll_gateway.ledger.maintenance.summariser import Summariser, mend_indexes
from dandyroll_gateway.ledger.reading.reader import Found, MovedError, Reader, ReadPass
from dandyroll_gateway.ledger.reading.snapshot import Follower, Inventory, Site, Snapshot
from dandyroll_gateway.ledger.seals import NO_STAMP, sha256, stamp_of
from dandyroll_gateway.ledger.storage import fingerprints, key_history, store
from dandyroll_gateway.ledger.storage.archive import Archive, ArchiveContents, ArchiveError, not_mounted
from dandyroll_gateway.ledger.storage.checkpoint import (
    Acknowledgement,
    Checkpoint,
    count_seals,
    merge_known,
    publish,
    read_published,
    read_witness,
    witnessed_tenants,
    write_witness,
)
from dandyroll_gateway.ledger.storage.connection import REDIS_FAILURES, Client, connect
from dandyroll_policies.config import Config, ConfigWatcher
from dandyroll_policies.files import ConfigError
from dandyroll_policies.tenant import Policy, Tenant

_PROBATION = 3600
"""The seconds after a start during which `believed_time` is capped, and the lead over the checkpoint that it allows."""

_ROUNDS_A_SCAN = 30
"""One round in so many looks at every key of Redis, and at the content of some totals."""

_HEADS_KEPT = 2 * 3600
"""After this long without a seal, a writer's head leaves the checkpoint. The hours' counts of seals take over."""

_OPENED_ARCHIVE = "dandyroll:archive"
"""The key in Redis of the digest of the archive's URL, which may itself hold credentials."""

_STATUS_FILE = "maintenance.json"
_WHOLE_ROUND = ""

log = logging.getLogger(__name__)


class Status(msgspec.Struct):
    """How a replica's maintenance is doing, for its metrics."""

    succeeded: float
    """When every task of a round last worked. Before the first such round, when the replica started."""
    findings: dict[str, int] = {}
    """For each tenant, the number of findings that nobody has acknowledged."""
    redis_fill: float | None = None


def read_status(state_folder: Path) -> Status | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((state_folder / _STATUS_FILE).read_bytes(), type=Status)
    return None


@contextmanager
def maintenance(config: Config, redis_url: str) -> Iterator[None]:
    """Commit to the watermark keys, and then maintain the ledger in a thread for as long as the block runs."""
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
    """One replica's maintenance. A round does every task for every tenant; between rounds it only witnesses."""

    def __init__(self, config: Config, redis_url: str) -> None:
        self.config, self._url, self._watcher = config, redis_url, ConfigWatcher(config)
        self.status = Status(time.time())
        self.problems: dict[str, str] = {}
        """The cause of each task that is failing."""
        self._started = time.time(), time.monotonic()
        self._rounds = 0
        self._tasks_run: set[str] = set()
        self._lease = random.randbytes(8)
        self._followers: dict[str, Follower] = {}
        self._policies: dict[str, str] = {}
        self._time_at_start: dict[str, float] = {}
        self._witnessing = threading.Lock()

    @property
    def interval(self) -> float:
        """The seconds between rounds."""
        settings = self.config.settings
        ages = [tenant.retention for tenant in self.config.tenants.values()]
        ages += [settings.archive.after] if settings.archive else []
        return max(0.2, min(2 * settings.seals.every, *(age / 2 for age in ages)))

    def follow_config(self) -> bool:
        """Adopt a changed config unless it is invalid, as the workers do. Returns whether there was one."""
        with suppress(ConfigError, OSError):
            if config := self._watcher.poll():
                self.config = config
                return True
        return False

    @contextmanager
    def task(self, name: str) -> Iterator[None]:
        """Swallow a task's failure, and log each change of state. A lost Redis connection ends the whole round."""
        self._tasks_run.add(name)
        try:
            yield
        except MovedError:  # another replica is at it
            pass
        except Exception as error:
            if isinstance(error, REDIS_FAILURES) and not isinstance(error, ResponseError) and name != _WHOLE_ROUND:
                raise
            expected = isinstance(error, (ArchiveError, signing.SigningError, OSError, *REDIS_FAILURES))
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
        with self.task(_WHOLE_ROUND), connect(self._url, timeout=timeout) as client:
            site, hour = Site.of(self.config.folder, self.config.settings), int(time.time() // 3600)
            for tenant in site.tenants if site.keys else ():
                with self.task(f"witnessing {tenant}"):
                    follower = self._followers.setdefault(tenant, Follower(tenant))
                    self.update_witness(site, follower.news(client, site.keys, (hour - 1, hour)))

    def update_witness(self, site: Site, checkpoint: Checkpoint, retired: Iterable[str] = ()) -> None:
        """Merge a checkpoint into the witness, less the heads of the `retired` writers."""
        with self._witnessing:
            known = read_witness(self.config.state_folder, checkpoint.tenant)
            if site.keys or not (known and known.verified):
                merged = merge_known(checkpoint.tenant, site.keys, known, [checkpoint])
                for writer in retired:
                    if writer in merged.heads and merged.heads[writer].time < checkpoint.time - _HEADS_KEPT:
                        del merged.heads[writer]
                if merged != known:
                    write_witness(self.config.state_folder, merged)

    def round(self, *, leased: bool = True) -> bool:
        """Do each task for each tenant. Returns whether there is more to do at once."""
        behind, thorough = False, self._rounds % _ROUNDS_A_SCAN == 0
        self._tasks_run = set()
        with self.task(_WHOLE_ROUND), connect(self._url, timeout=10) as client:
            site = Site.of(self.config.folder, self.config.settings)
            inventory = Inventory(client, site, scan=thorough)
            self.status.findings = {name: self.status.findings.get(name, 0) for name in inventory.tenants}
            self.status.redis_fill, archive_id = store.memory_fill(client), self._archive_id(inventory.listing)
            for name in inventory.tenants:
                with self.task(f"reading {name}"):
                    snapshot = inventory.snapshot(name)
                    self._followers[name] = Follower(name, snapshot.hours.values())
                    if store.is_tenant(name):  # a folder in the archive may have any name
                        work = _TenantRound(self, snapshot, self._now(client))
                        behind |= work.run(archive_id, thorough=thorough, leased=leased)
                    self._count_findings(snapshot)
            with self.task("opening the archive"):
                behind |= bool(site.archive and self._open_archive(client, site.archive, inventory.listing))
            self._rounds += 1
        with self.task("committing to the keys"):
            key_history.commit_keys(self.config, self._url)
        self.problems = {name: cause for name, cause in self.problems.items() if name in self._tasks_run}
        self.status.succeeded = self.status.succeeded if self.problems else time.time()
        with suppress(OSError), atomic_write(self.config.state_folder / _STATUS_FILE) as file:
            file.write(msgspec.json.encode(self.status))
        return behind

    def take_lease(self, client: Client, name: str) -> bool:
        """Claim some work for an interval. Returns False if another replica has claimed it."""
        key = f"dandyroll:lease:{name}"
        with suppress(ResponseError):  # a full Redis takes no lease, and needs the work most
            if client.get(key) not in (None, self._lease) and 0 < client.pttl(key) <= 1000 * self.interval:
                return False
            client.set(key, self._lease, px=int(1000 * self.interval))
        return True

    def _now(self, client: Client) -> float:
        """Return the earliest of three clocks, since one that is ahead would delete records."""
        wall, steady = self._started
        now = min(time.time(), wall + time.monotonic() - steady)
        with suppress(OutOfMemoryError):
            return min(now, store.redis_time(client))
        return now

    def believed_time(self, checkpoint: Checkpoint, now: float) -> float:
        """Return `now`, capped soon after a start, so that a clock that has jumped ahead expires nothing early."""
        known = self._time_at_start.setdefault(checkpoint.tenant, checkpoint.time or now)
        running = time.monotonic() - self._started[1]
        return now if running > _PROBATION else min(now, known + running + _PROBATION)

    def changed_policy(self, name: str) -> str | None:
        """Return a tenant's policy if it is new to this replica, so that two configs do not record it by turns."""
        if not (tenant := self.config.tenants.get(name)):
            return None
        fields = {*Policy.model_fields, "models", "allowed_models", "retention", "served_match", "pseudonyms"}
        policy = msgspec.json.encode(tenant.model_dump(mode="json", include=fields), order="sorted").decode()
        is_new, self._policies[name] = policy != self._policies.get(name), policy
        return policy if is_new else None

    def _count_findings(self, snapshot: Snapshot) -> None:
        alarms = [finding for finding in snapshot.findings() if not snapshot.acknowledgement_of(finding)]
        if alarms and not self.status.findings[snapshot.tenant]:
            fields = {"tenant": snapshot.tenant, "kind": alarms[0].kind}
            log.error("the ledger fails its seals", extra={"fields": fields})
        self.status.findings[snapshot.tenant] = len(alarms)

    def _archives_used(self) -> set[str]:
        """Return the ids of the archives that hold records. One from version 0.2 has an empty id."""
        witnesses = (read_witness(self.config.state_folder, one) for one in witnessed_tenants(self.config.state_folder))
        return {witness.archive[1] for witness in witnesses if witness and witness.archive[0]}

    def _archive_id(self, listing: ArchiveContents) -> str | None:
        """Return the id of the archive, if it is known to be ours."""
        used = self._archives_used() - {""}
        return min(listing.ids & used if used else listing.ids, default=None)

    def _open_archive(self, client: Client, archive: Archive, listing: ArchiveContents) -> bool:
        """Give a new archive its id, and return whether it was new. A known one without its id is not mounted.

        The state folder and Redis both note that the URL was opened, so that either can tell a replica.
        """
        if listing.error:
            raise ArchiveError(listing.error)
        note, digest = self.config.state_folder / "archive-url", sha256(archive.url.encode()).encode()
        in_state = note.exists() and note.read_text() == archive.url
        in_redis = store.execute_reads(client, [("GET", _OPENED_ARCHIVE)]) == [digest]
        if is_new := not self._archive_id(listing):
            used = self._archives_used()
            was_opened = in_state or (in_redis and not archive.ids())  # another replica may have just opened it
            if used - {""} or (not listing.files and (used or was_opened)):
                raise ArchiveError(not_mounted(max(used, default="") or "ID"))
            archive.create_id()
        if not in_state:
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.write_text(archive.url)
        if not in_redis:
            with suppress(OutOfMemoryError):
                client.set(_OPENED_ARCHIVE, digest)
        return is_new


class _TenantRound:
    """One round's work on one tenant."""

    def __init__(self, owner: Maintainer, snapshot: Snapshot, now: float) -> None:
        self._owner, self._snapshot, self._now = owner, snapshot, now
        self._client, self._tenant = snapshot.client, snapshot.tenant
        self._retired: set[str] = set()
        self._replaceable, self._is_published = snapshot.published.replaceable, False
        self._own = signing.OwnKey()
        with self._task("signing for"):
            self._own = signing.OwnKey.read(owner.config.folder / "keys")
        # On a sealed ledger, a replica without the key must not replace what another has signed.
        self._may_write = bool(self._own.key) or not (snapshot.published.signers or snapshot.heads)

    def _task(self, name: str) -> AbstractContextManager[None]:
        return self._owner.task(f"{name} {self._tenant}")

    def run(self, archive_id: str | None, *, thorough: bool, leased: bool) -> bool:
        """Do the tasks in order, and return whether there is more to do. Without the lease, only the first is done."""
        owner, snapshot, now = self._owner, self._snapshot, self._now
        believed, retention = owner.believed_time(snapshot.checkpoint, now), self._retention()
        archive_id = None if snapshot.archive_problem else archive_id
        self._update_checkpoint(archive_id)
        if leased and not owner.take_lease(self._client, f"{self._tenant}:{self._own.id}"):
            return False
        with self._task("indexing"):
            mend_indexes(snapshot)
        # Hours still being written: the last for up to five more minutes, and this one if retention exceeds an hour.
        busy_hours = range(int(now - min(300, retention)) // 3600, int(now) // 3600 + (retention > 3600))
        summariser = Summariser(snapshot, self._own, busy_hours, may_write=self._may_write)
        with self._task("summarising"):
            summariser.run(thorough=thorough)
        with self._task("upgrading"):
            fingerprints.upgrade(self._client, self._tenant)
            if snapshot.legacy.exists and self._may_write:
                snapshot.legacy.rewrite()
                if self._is_published and not summariser.is_behind and not snapshot.needs_absent_archive():
                    snapshot.legacy.delete()
                    return True
        expired: set[int] = set()
        with self._task("expiring"):
            grace = 0 if self._may_write else 3600  # a replica that cannot sign an expiry lets the others go first
            expired = expire(snapshot, min(believed - retention - grace, summariser.done_until), now, self._save)
        with self._task("archiving"):
            if snapshot.needs_absent_archive():
                raise ArchiveError(snapshot.archive_problem)
            if archive_id and (settings := owner.config.settings.archive):
                archiver = Archiver(snapshot, archive_id, expired, self._save)
                return archiver.run(now - settings.after, now) or summariser.is_behind
        return summariser.is_behind

    def _retention(self) -> float:
        """Return the tenant's retention. If its file was removed, the last known one, or else the longest of any."""
        tenants = self._owner.config.tenants
        if self._tenant in tenants:
            return tenants[self._tenant].retention
        longest = max([Tenant.model_fields["retention"].default, *(tenant.retention for tenant in tenants.values())])
        return self._snapshot.checkpoint.retention or float(longest)

    def _update_checkpoint(self, archive_id: str | None) -> None:
        """Bring the checkpoint up to date with the seals, the archive and the config."""
        snapshot, now = self._snapshot, self._now
        checkpoint, hours = snapshot.checkpoint, snapshot.hours.values()
        counts = count_seals((hour.number, hour.seals) for hour in hours)
        news = Checkpoint(self._tenant, now, seals=counts, heads=snapshot.heads)
        if policy := self._owner.changed_policy(self._tenant):
            news = replace(news, retention=self._retention(), policies=[(now, policy)])
        if self._own.key and checkpoint.sealed_since is None:
            pages = store.read_records(self._client, self._tenant, [one for hour in hours for one in hour.minutes])
            has_unstamped = snapshot.is_known and any(NO_STAMP in map(stamp_of, values) for (_, values), _ in pages)
            news = replace(news, sealed_since=now if has_unstamped else 0)
        if archive_id and (ends := [3600.0 * file.hours.stop for file in snapshot.files if file.hours]):
            news = replace(news, archive=(max(checkpoint.archive[0], *ends), archive_id))
        merged = news.merge(replace(checkpoint, time=min(checkpoint.time, now)))

        # An idle writer's head stays if records may wait for its next seal, or if its chain has a gap.
        needed = {writer for hour in hours if hour.summary for writer in hour.summary.waiting}
        needed.update(finding.subject for finding in snapshot.missing_seals())
        if any(hour.minutes and not hour.summary for hour in hours):
            needed.update(writer for writer, head in merged.heads.items() if head.open)
        self._retired = {writer for writer, head in merged.heads.items() if head.time < now - _HEADS_KEPT} - needed
        heads = {writer: head for writer, head in merged.heads.items() if writer not in self._retired}
        self._save(replace(merged, heads=heads))

    def _save(self, checkpoint: Checkpoint) -> None:
        """Make a checkpoint the snapshot's, and store it. The witness comes first, since a full Redis takes nothing."""
        site, own = self._snapshot.site, self._own
        self._snapshot.checkpoint, self._is_published = checkpoint, False
        with self._task("witnessing"):
            self._owner.update_witness(site, checkpoint, self._retired)
        with self._task("publishing the checkpoint of"):
            if self._may_write:
                published = read_published(self._client, self._tenant, site.keys)
                timeless = replace(checkpoint, time=0, verified=bool(own.key))
                is_known = [replace(one, time=0) for one in published.checkpoints] == [timeless]
                if not is_known or len(published.replaceable) > 1 or own.supersedes(published.signers):
                    self._replaceable = [publish(self._client, checkpoint, own.key, self._replaceable)]
                self._is_published = True


def acknowledge(reader: Reader, key: Ed25519PrivateKey, by: str, reason: str) -> list[Found]:
    """Check every selected record, and sign what differs from the seals as known. Returns what it signed."""
    read_pass, now = ReadPass(reader), time.time()
    for _ in read_pass.pages():
        pass
    found = [one for one in read_pass.findings() if not one.acknowledgement]
    for tenant, snapshot in reader.snapshots.items():
        if findings := tuple(one.finding for one in found if one.tenant == tenant):
            news = Checkpoint(tenant, acknowledgements=[Acknowledgement(by, reason, now, findings)])
            publish(reader.client, snapshot.checkpoint.merge(news), key, snapshot.published.replaceable)
    return found
