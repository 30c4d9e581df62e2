"""The ledger's upkeep, which every replica does in the background: totals, archive, retention, and the witness."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import msgspec

from dandyroll_gateway.audit.revision import Revision
from dandyroll_gateway.ledger import fingerprints, signing, store
from dandyroll_gateway.ledger.archive import ArchiveError
from dandyroll_gateway.ledger.book import Book, MovedError, Site
from dandyroll_gateway.ledger.connection import REDIS_FAILURES, Client, connect
from dandyroll_gateway.ledger.scan import scan
from dandyroll_gateway.ledger.seals import NO_STAMP, stamp_of
from dandyroll_gateway.ledger.signing import SigningError
from dandyroll_gateway.ledger.sweep import sweep
from dandyroll_gateway.ledger.witness import Witnessed
from dandyroll_policies.config import SETTINGS_FILE, Config, load_config, tenant_files
from dandyroll_policies.files import ConfigError
from dandyroll_policies.tenant import Policy, Tenant

UPGRADE_TIME = 86_400
"""For this long after sealing begins on a ledger that has unsealed records, older replicas may add more."""

_PROBATION = 3600
"""For this long after a start, a clock that has leapt since the last checkpoint lets nothing more expire."""

log = logging.getLogger(__name__)


@contextmanager
def upkeep(config: Config, redis_url: str) -> Iterator[None]:
    keeper, stopping = Keeper(config, redis_url), threading.Event()

    def run() -> None:
        while True:
            keeper.guarded_round()
            if stopping.wait(keeper.tick):
                return

    (thread := threading.Thread(target=run, daemon=True)).start()
    try:
        yield
    finally:
        stopping.set()
        keeper.witness_last_seals()
        thread.join(0.5)  # a round may be cut off at any point


class Keeper:
    def __init__(self, config: Config, redis_url: str) -> None:
        self._config, self._url = config, redis_url
        self._files: object = None
        self._started = time.time(), time.monotonic()
        self._next_revision = 0.0
        self._seen: dict[str, Witnessed] = {}
        self._policies: dict[str, bytes] = {}
        self._policy_changes: dict[str, float] = {}
        """The times of those that no checkpoint has yet."""
        self._time_at_start: dict[str, float] = {}
        self._problems: dict[str, str] = {}
        self._witnessing = threading.Lock()

    @property
    def interval(self) -> float:
        """Between revisions. What one makes obsolete stays for as long, for readers and failovers."""
        settings = self._config.settings
        ages = [tenant.retention for tenant in self._config.tenants.values()]
        ages += [settings.archive.after] if settings.archive else []
        return max(0.2, min(2 * settings.seals.every, *(age / 2 for age in ages)))

    @property
    def tick(self) -> float:
        return max(0.5, min(self.interval, self._config.settings.spool.confirm_after / 4, 10))

    @contextmanager
    def _reporting(self, subject: str) -> Iterator[None]:
        """Whatever fails, the rest goes on. One line is logged for each change of state."""
        try:
            yield
        except MovedError:  # another replica is at it
            pass
        except Exception as error:
            if isinstance(error, REDIS_FAILURES) and subject:
                raise
            expected = isinstance(error, (ArchiveError, SigningError, OSError, *REDIS_FAILURES))
            cause = type(error).__name__ if isinstance(error, REDIS_FAILURES) or not expected else str(error)
            if self._problems.get(subject) != cause:
                fields = {"cause": cause} | ({"task": subject} if subject else {})
                log.error("the ledger's upkeep failed", extra={"fields": fields}, exc_info=not expected)
            self._problems[subject] = cause
        else:
            if self._problems.pop(subject, None):
                log.info("the ledger's upkeep works again", extra={"fields": {"task": subject}})

    def guarded_round(self) -> None:
        with self._reporting(""), connect(self._url, timeout=10) as client:
            due = self._follow_config() or time.monotonic() >= self._next_revision
            site, behind = Site.of(self._config.folder, self._config.settings), False
            for tenant in site.all_tenants(client):
                if due:
                    with self._reporting(f"revising {tenant}"):
                        behind |= self.revise(client, site, tenant)
                with self._reporting(f"witnessing {tenant}"):
                    self._witness(Book(client, tenant, site), at_once=False)
            if due:
                self._next_revision = time.monotonic() + (0 if behind else self.interval)

    def _follow_config(self) -> bool:
        """Whether it has changed. Like the workers, it keeps the last good one."""
        folder: Path = self._config.folder
        with suppress(ConfigError, FileNotFoundError):
            files = [(path, path.stat().st_mtime_ns) for path in (folder / SETTINGS_FILE, *tenant_files(folder))]
            if files != self._files:
                self._config, self._files = load_config(folder), files
                return True
        return False

    def revise(self, client: Client, site: Site, name: str) -> bool:
        """Whether there is more to do at once."""
        settings, tenant = self._config.settings, self._config.tenants.get(name)
        key, book = signing.signing_key(self._config.folder / "keys"), Book(client, name, site)
        if book.foreign or (book.signed and not key):
            raise SigningError("its checkpoint is signed with a key that this replica lacks")
        now, checkpoint = self._now(client), book.checkpoint
        if tenant and (policy := _policy_of(tenant)) != self._policies.get(name):
            self._policies[name], self._policy_changes[name] = policy, now  # ours only, or replicas would take turns
        if (checkpoint.heads or checkpoint.spare_hours) and abs(now - checkpoint.time) < self.interval:
            return name in self._policy_changes
        sweep(book, now)

        revision = Revision(book, now)
        if key and not book.signed:
            revision.next.policies = []
            revision.next.sealed_since = now + UPGRADE_TIME if _has_unsealed(book) else 0
        if tenant and (name in self._policy_changes or not revision.next.policies):
            revision.note_policy(self._policies[name], since=self._policy_changes.get(name, now))
            revision.next.retention = tenant.retention
        if key:
            revision.count_seals(settled=now - 2 * settings.spool.confirm_after)
        if retention := revision.next.retention:
            _adopt_inherited(book)
            revision.expire(before=self._believed(name, checkpoint.time, now) - retention)
            if checkpoint.retention not in (0, retention):
                fingerprints.change_retention(client, name, retention)
        if key and settings.archive:
            with self._reporting(f"archiving {name}"):
                revision.archive(before=now - settings.archive.after)
        committed = revision.commit(key)
        if committed or revision.next == checkpoint:
            self._policy_changes.pop(name, None)
        if committed and (news := revision.next.tampering[len(checkpoint.tampering) :]):
            log.error("the ledger fails its seals", extra={"fields": {"tenant": name, "kind": news[0].kind}})
        return revision.behind

    def _now(self, client: Client) -> float:
        """The earliest of three clocks, since one that is ahead would delete records."""
        wall, steady = self._started
        return min(time.time(), wall + time.monotonic() - steady, store.redis_time(client))

    def _believed(self, tenant: str, last_checkpoint: float, now: float) -> float:
        known, running = (
            self._time_at_start.setdefault(tenant, last_checkpoint or now),
            time.monotonic() - self._started[1],
        )
        return now if running > _PROBATION else min(now, known + running + _PROBATION)

    def witness_last_seals(self) -> None:
        with self._reporting(""), connect(self._url, timeout=2) as client:
            site = Site.of(self._config.folder, self._config.settings)
            for tenant in site.all_tenants(client):
                self._witness(Book(client, tenant, site), at_once=True)

    def _witness(self, book: Book, *, at_once: bool) -> None:
        """Unless `at_once`, only what Redis has kept since the last round: a failover may undo anything newer."""
        if not (book.site.witness and book.site.keys) or book.foreign:
            return
        newest = {writer: chain[-1] for writer, chain in book.tail.chains.items()}
        seen = Witnessed(
            book.token.decode() * book.signed, {writer: link.token.decode() for writer, link in newest.items()}
        )
        with self._witnessing:
            settled, self._seen[book.tenant] = seen if at_once else self._seen.get(book.tenant), seen
            if settled and seen.has_reached(settled):
                known = book.site.witness.read(book.tenant) or Witnessed()
                if not known.has_reached(settled):
                    book.site.witness.write(book.tenant, known.joined(settled))


def _policy_of(tenant: Tenant) -> bytes:
    """What decides how its output is marked and kept. No token's digest is among that."""
    names = {*Policy.model_fields, "models", "allowed_models", "retention", "served_match", "pseudonyms"}
    return msgspec.json.encode(tenant.model_dump(mode="json", include=names), order="sorted")


def _has_unsealed(book: Book) -> bool:
    """Or whether an earlier version has written for any tenant, and so may yet for this one."""
    if store.was_inherited(book.client):
        return True
    pages = scan(book.client, book.tenant, sorted(book.arrivals))
    return any(NO_STAMP in map(stamp_of, values) for (_, values), _ in pages)


def _adopt_inherited(book: Book) -> None:
    minutes = store.Minutes(book.client, book.tenant)
    inherited = iter(minutes.inherited())
    while part := list(islice(inherited, 5000)):
        minutes.adopt(part)
