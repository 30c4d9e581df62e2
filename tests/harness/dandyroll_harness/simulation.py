"""Writers, maintenance and readers in one process, against a real Redis, under a simulated clock and seeded faults.

python -m dandyroll_harness.simulation FIRST_SEED COUNT

Each schedule is held to a model that looks at Redis and the archive directly:

- Every record that exists is reported once.
- With no loss there is no alarm, and after an acknowledgement there is none until something else changes.
- Every edit of a sealed record is found.
- Nothing is deleted early, and all that is overdue is deleted.
"""

import itertools
import logging
import os
import random
import secrets
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
from redis.exceptions import OutOfMemoryError

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.maintenance.maintainer import Maintainer, acknowledge
from dandyroll_gateway.ledger.reading.reader import Reader, ReadPass
from dandyroll_gateway.ledger.reading.snapshot import Site
from dandyroll_gateway.ledger.records.record import STATUS_BYTE, field_at, field_of, minute_of, time_of
from dandyroll_gateway.ledger.seals import NO_STAMP, stamp_of, stamped
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.archive import Archive, ArchiveError, FilePair, unpack_seals
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.writing.shipper import Shipper
from dandyroll_gateway.ledger.writing.spool import Spool
from dandyroll_harness.gateway import write_config
from dandyroll_harness.processes import redis_server
from dandyroll_harness.traffic import entry, mixed_rows
from dandyroll_policies.config import load_config

HOUR, TENANT = 3600, "acme"
INDEXES = ("hours", "summaries", "totals", "checkpoint", "tenants", "lease")
STEPS = {
    "serve": 30, "wait": 22, "maintain": 12, "audit": 8, "roll_back": 5, "fill_redis": 3, "move_archive": 3,
    "restart": 5, "leave": 2, "join": 3, "lose_state": 2, "copy_state": 2, "rotate_key": 3, "distrust_keys": 1,
    "damage_index": 5, "interrupt": 8, "edit": 5,
}  # fmt: skip
"""Each with its weight."""


class Killed(BaseException):
    pass


class Replica:
    def __init__(self, world, folder):
        self.world, self.folder, self.running = world, folder, False
        if not folder.exists():
            shutil.copytree(world.template, folder)

    def start(self):
        config = self.world.config
        self.config = replace(config, folder=self.folder)
        self.spool, self.running = Spool(self.folder / "state"), True
        self.shipper = Shipper(self.spool, self.folder, config.settings)
        self.maintainer = Maintainer(self.config, config.settings.redis)
        return self

    def stop(self, cleanly):
        if cleanly:
            self.ship(stopping=True)
            self.maintainer.witness()
        self.spool.close()
        self.running = False

    def ship(self, stopping=False):
        with suppress(OutOfMemoryError):
            while self.shipper.step(self.world.client, store.redis_time(self.world.client), stopping=stopping):
                pass

    def maintain(self):
        for _ in range(20):
            if not self.maintainer.round(leased=False):
                break
        else:
            raise AssertionError("maintenance never ends")
        expected = ("OutOfMemoryError",) * self.world.full + ("archive: ",) * self.world.archive_away
        assert all(cause.startswith(expected) for cause in self.maintainer.problems.values()), self.maintainer.problems

    def reader(self):
        return Reader(self.world.client, site=Site.of(self.folder, self.config.settings))


class World:
    def __init__(self, seed, client, url, scratch):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.client, self.scratch, self.log = client, scratch, []
        self.now = 1_800_000_000 + self.random.uniform(0, 24 * HOUR)
        self.retention = self.random.choice([3 * HOUR, 30 * HOUR, 100 * HOUR])
        self.archive, self.template = scratch / "archive", scratch / "template"
        after = self.random.choice([None, "10m", "2h"])
        tenants = {TENANT: {"watermark": "off", "retention": f"{self.retention}s"}}
        archive = after and {"url": str(self.archive), "after": after}
        self.config = load_config(write_config(self.template, [], tenants, redis=url, archive=archive))
        (self.template / "keys").mkdir(exist_ok=True)
        signing.create_signing_key(self.template / "keys")
        self.full = self.archive_away = False
        self.replicas, self.backups = [], []

        self.served = {}
        """Each record that a replica took, with no stamp, and when it did."""
        self.delivered, self.seals = {}, {}
        """All that ever reached Redis: under each field the stamps that it bore, and under each token its seal."""
        self.may_have_lost = self.is_edited = False
        self.acknowledged = None
        """The damage when it was last acknowledged."""
        self.ever_acknowledged = set()

    def observe_writes(self, write):
        def observed(client, entries, now=0, seals={}):  # noqa: B006
            write(client, entries, now, seals)
            self.seals |= seals
            for one in entries:
                self.delivered.setdefault(one.field, set()).add(stamp_of(one.value))

        return observed

    @property
    def running(self):
        return [replica for replica in self.replicas if replica.running]

    def any_replica(self):
        return self.random.choice(self.running)

    def run(self, steps):
        self.join()
        self.any_replica().maintain()
        for name in self.random.choices(list(STEPS), list(STEPS.values()), k=steps):
            self.now += self.random.uniform(0.6, 3)
            self.log.append(f"{self.now:.0f} {name}")
            getattr(self, name)()
        self.finish()

    # What happens

    def serve(self, replica=None):
        """Some requests began long ago, as after an outage."""
        replica, rows = replica or self.any_replica(), mixed_rows(12)
        ages = [self.random.choice([1, 1, 1, 100, 2 * HOUR]) for _ in range(self.random.randint(1, 4))]
        entries = [entry(self.random.choice(rows)[1], self.now - age, self.rng) for age in ages]
        self.served |= {one.field: (one.value, self.now) for one in entries}
        replica.spool.append(entries)
        if self.random.random() < 0.9:
            replica.ship()
        if self.random.random() < 0.4:
            self.backups.append((self.now, {key: self.client.dump(key) for key in self.client.keys("*")}))

    def wait(self, seconds=None):
        seconds = seconds or self.random.choice([5, 25, 61, 61, 130, 1000, HOUR, 3 * HOUR, 20 * HOUR])
        for part in filter(None, (min(seconds, 61), seconds - min(seconds, 61))):
            self.now += part
            for replica in self.running:
                replica.ship()

    def maintain(self):
        replica = self.any_replica()
        self.random.choice([replica.maintain, replica.maintain, replica.maintainer.witness])()

    def interrupt(self):
        """In the middle of a round, the replica is killed, or another delivers and does a round of its own."""
        self.wait(self.random.choice([1, 700, 3 * HOUR]))
        replica, other = self.any_replica(), self.any_replica()
        in_archive = self.random.random() < 0.6
        calls, moment = itertools.count(), self.random.randrange(6 if in_archive else 50)

        def interrupted(function):
            def call(*arguments):
                if next(calls) == moment:
                    self.log.append(f"  at call {moment}, of {function.__name__}")
                    if other is replica:
                        raise Killed
                    self.now += 0.01
                    self.serve(other)
                    other.maintain()
                return function(*arguments)

            return call

        targets = (
            [(Archive, "write"), (Archive, "delete"), (Archive, "damage")] if in_archive else [(store, "_pipelined")]
        )
        with ExitStack() as stack, suppress(Killed):
            for target, name in targets:
                stack.enter_context(patch.object(target, name, interrupted(getattr(target, name))))
            replica.maintainer.round(leased=False)

    def roll_back(self):
        if self.backups and not self.full:
            taken, dumps = self.backups[-1] if self.random.random() < 0.7 else self.random.choice(self.backups)
            self.client.flushall()
            for key, dump in dumps.items():
                self.client.restore(key, 0, dump)
            self.backups = [backup for backup in self.backups if backup[0] <= taken]
            self.may_have_lost |= self.now - taken >= self.config.settings.spool.confirm_after
            self.acknowledged = None
            self.log.append(f"  by {self.now - taken:.0f} s")

    def fill_redis(self):
        self.full = not self.full
        self.client.config_set("maxmemory", int(self.full))

    def move_archive(self):
        """The mount goes, and leaves its bare mount point, or comes back."""
        away = self.scratch / "unmounted"
        if self.archive_away:
            assert not list(self.archive.iterdir()), "it wrote onto the bare mount point"
            self.archive.rmdir()
            away.rename(self.archive)
            self.archive_away = False
        elif list(self.archive.rglob("*.parquet")):
            self.archive.rename(away)
            self.archive.mkdir()
            self.archive_away = True

    def restart(self):
        (replica := self.any_replica()).stop(cleanly=self.random.random() < 0.5)
        replica.start()

    def leave(self):
        if len(self.running) > 1:
            self.any_replica().stop(cleanly=self.random.random() < 0.5)

    def join(self):
        stopped = [replica for replica in self.replicas if not replica.running]
        if not stopped:
            self.replicas += (stopped := [Replica(self, self.scratch / f"replica-{len(self.replicas)}")])
        self.random.choice(stopped).start()
        self.acknowledged = None  # its witness may know of more

    def lose_state(self):
        (replica := self.any_replica()).stop(cleanly=False)
        shutil.rmtree(replica.folder / "state", ignore_errors=True)
        self.may_have_lost, self.acknowledged = True, None
        replica.start()

    def copy_state(self):
        original, folder = self.any_replica(), self.scratch / f"replica-{len(self.replicas)}"
        shutil.copytree(original.folder, folder)
        self.replicas.append(Replica(self, folder).start())

    def rotate_key(self, everywhere=False):
        """Every replica gets the public key first. Some get the private one only later."""
        signing.rotate_signing_key(self.template / "keys")
        for replica in self.replicas:
            for name in [signing.PUBLIC_FILE, *[signing.PRIVATE_FILE] * (everywhere or self.random.random() < 0.6)]:
                shutil.copy(self.template / "keys" / name, replica.folder / "keys" / name)

    def distrust_keys(self):
        """The manual's steps after a leak. No backup from before is of use afterwards."""
        self.heal()
        self.rotate_key(everywhere=True)
        self.wait(61)
        self.any_replica().maintain()
        newest = signing.read_signing_key(self.template / "keys").public_key()
        for folder in (self.template, *(replica.folder for replica in self.replicas)):
            (folder / "keys" / signing.PUBLIC_FILE).write_bytes(signing.public_pem({"": newest}))
        self.backups.clear()

    def damage_index(self):
        if self.full or self.archive_away:
            return
        for replica in self.running:  # the checkpoint alone is no cache, but a witness has it too
            replica.maintain()
        for name in self.random.sample(INDEXES, self.random.randint(1, 3)):
            for key in self.client.keys(f"dandyroll:{name}*"):
                fields = self.client.hkeys(key) if self.client.type(key) == b"hash" else []
                match self.random.choice(["delete", "retype", "junk"] if fields else ["delete", "retype"]):
                    case "delete":
                        self.client.delete(key)
                    case "retype":
                        self.client.set(key, "junk")
                    case "junk":
                        junk = self.random.choice([b"junk", b"0", b"99999999999"])
                        self.client.hset(key, self.random.choice([b"x", *sorted(fields)]), junk)
        if self.random.random() < 0.5:
            self.check_reading(self.any_replica())

    def edit(self):
        """Someone with no signing key changes a sealed record. It must show, until it is acknowledged."""
        self.heal()
        replica = self.any_replica()
        replica.maintain()
        before = {repr(found.finding) for found in self.check_reading(replica)}
        earlier = self.damage(horizon := self.horizon(replica))
        if not (deed := self.tamper(horizon)):
            return
        self.log.append(f"  {deed}")
        self.may_have_lost, self.is_edited, self.acknowledged = True, True, None
        if self.random.random() < 0.3:
            self.client.delete(*(key for name in INDEXES for key in self.client.keys(f"dandyroll:{name}*")))
        # A rollback can undo an acknowledged loss, and the same loss again is still acknowledged.
        is_repeat = set() < self.damage(horizon) - earlier <= self.ever_acknowledged
        shown = [found for found in self.check_reading(replica) if repr(found.finding) not in before]
        assert any(is_repeat or not found.acknowledgement for found in shown), f"nothing shows of {deed}"
        replica.maintain()
        if self.random.random() < 0.7:
            for one in self.running:  # a gap at the end of a chain may show only with its next seal
                self.serve(one)
            self.wait(130)
            for one in self.running:
                one.maintain()
            acknowledge(replica.reader(), signing.read_signing_key(replica.folder / "keys"), "an operator", "known")
            self.acknowledged = self.damage(self.horizon(replica))
            self.ever_acknowledged |= self.acknowledged
            assert all(found.acknowledgement for found in self.check_reading(replica))

    def tamper(self, horizon):
        whole = self.stored_seals() - {token for token, _ in self.missing_copies(horizon)}  # the others alarm already
        sealed = {seal.stamp.packed(): seal for token, seal in self.seals.items() if token in whole}
        victims = sorted(
            (field, value, place)
            for field, value, place in self.stored_records()
            if time_of(field) // HOUR * HOUR >= horizon and (value is None or stamp_of(value) in sealed)
            if field in self.served and sum(field == other for other, *_ in self.stored_records()) == 1
        )
        if not victims:
            return None
        field, value, place = self.random.choice(victims)
        if value is None:
            table = pq.read_table(place)
            kept = [
                field_of(*name) != field
                for name in zip(*table.select(["id", "choice"]).to_pydict().values(), strict=True)
            ]
            pq.write_table(table.filter(kept), place)
            return "a row removed from the archive"
        match deed := self.random.choice(["changed", "removed", "copied", "removed with its seal"]):
            case "changed":
                self.client.hset(
                    place, field, value[:STATUS_BYTE] + bytes([(value[STATUS_BYTE] + 1) % 6]) + value[STATUS_BYTE + 1 :]
                )
            case "removed":
                self.client.hdel(place, field)
            case "copied":
                self.client.hset(place, field_at(time_of(field) + 0.0001), value)
            case _:
                for other, own, key in self.stored_records():
                    if own and stamp_of(own) == stamp_of(value):
                        self.client.hdel(key, other)
                for hour in sealed[stamp_of(value)].hours:
                    self.client.hdel(store.seals_key(TENANT, hour), stamp_of(value))
        return deed

    def heal(self):
        """Redis has room, the archive is there, and every replica has delivered."""
        if self.full:
            self.fill_redis()
        if self.archive_away:
            self.move_archive()
        while len(self.running) < len(self.replicas):
            self.join()
        self.wait(1)

    # The model

    def stored_records(self):
        """The field, value and place of each. Of one in the archive it gives no value."""
        keys = self.client.keys("dandyroll:r:*")
        found = [(field, value, key) for key in keys for field, value in self.client.hgetall(key).items()]
        for path in sorted(self.archive.rglob("*.parquet")):
            names = pq.ParquetFile(path).read(["id", "choice"], use_threads=False).to_pydict().values()
            found += [(field_of(*name), None, path) for name in zip(*names, strict=True)]
        return found

    def stored_seals(self):
        tokens = {token for key in self.client.keys("dandyroll:s:*") for token in self.client.hvals(key)}
        return tokens.union(*(unpack_seals(path.read_bytes()) for path in self.archive.rglob("*.seals")))

    def missing_copies(self, horizon):
        """A seal is stored under each hour of its records. These are the tokens and hours that lack their copy."""
        keys = self.client.keys("dandyroll:s:*")
        held = {(token, int(key.rpartition(b":")[2])) for key in keys for token in self.client.hvals(key)}
        for path in self.archive.rglob("*.seals"):
            hours = FilePair(str(path.relative_to(self.archive).with_suffix(""))).hours
            held.update(itertools.product(unpack_seals(path.read_bytes()), hours))
        living = {token: seal for token, seal in self.seals.items() if seal.time >= horizon}
        return {(token, hour) for token, seal in living.items() for hour in seal.hours} - held

    def horizon(self, replica):
        snapshot = replica.reader().snapshots[TENANT]
        assert snapshot.checkpoint.expiry.horizon <= self.now - self.retention, "something expired early"
        return snapshot.checkpoint.expiry.horizon

    def damage(self, horizon):
        """How the stored evidence differs from what was sealed since the horizon."""
        records, tokens = self.stored_records(), self.stored_seals()
        living = {seal.stamp.packed() for seal in self.seals.values() if seal.time >= horizon}
        sealed = {field for field, stamps in self.delivered.items() if stamps & living}
        # While a record is stored, also past the horizon, the seal of every stamp that it has borne must be too.
        living.update(*(self.delivered.get(field, set()) | {stamp_of(value)} for field, value, _ in records if value))
        return {
            *(token for token, seal in self.seals.items() if seal.stamp.packed() in living and token not in tokens),
            *self.missing_copies(horizon),
            *(sealed - {field for field, *_ in records}),
            *(field for field, *_ in records if field not in self.served),
            *(
                (field, value)
                for field, value, _ in records
                if value and stamped(value, NO_STAMP) != self.served.get(field, [0])[0]
            ),
        }

    def check_reading(self, replica):
        """Returns the findings."""
        stored = {field for field, *_ in self.stored_records()}
        read_pass = ReadPass(reader := replica.reader())
        read = Counter(field for page in read_pass.pages() for field, _ in page.stored())
        assert read == Counter(stored), f"{len(stored)} records exist, and {read.total()} were read"
        if not self.may_have_lost:
            taken, quick = [], ReadPass(reader)
            pages = quick.pages(take_totals=lambda tenant, totals, *period: not taken.append(totals.statuses.total()))
            assert sum(len(page.rows) for page in pages) + sum(taken) == len(stored), "the quick count differs"
        return read_pass.findings()

    def audit(self):
        self.wait(1)
        for replica in self.running:
            replica.maintain()
        replica = self.any_replica()
        if self.archive_away:
            with suppress(ArchiveError):
                replica.reader()
            return
        findings = self.check_reading(replica)
        alarms = [found.finding for found in findings if not found.acknowledgement]
        damage = self.damage(self.horizon(replica))
        assert not alarms or ((damage or self.is_edited) and damage != self.acknowledged), alarms

    def finish(self):
        self.log.append("finish")
        self.heal()
        self.wait(130)
        self.audit()
        if not self.may_have_lost:
            due = {field for field, (_, when) in self.served.items() if when >= self.now - self.retention}
            assert due <= {field for field, *_ in self.stored_records()}, "a record was lost"
        for is_last in (False, True):
            self.wait(self.retention + 2 * HOUR if is_last else self.random.uniform(1.1 * HOUR, self.retention))
            if is_last and self.random.random() < 0.5:
                self.fill_redis()
            (replica := self.any_replica()).maintain()
            arrivals = Counter()
            for seal in self.seals.values():
                for hour in seal.hours:
                    arrivals[hour] = max(arrivals[hour], seal.time)
            for field, value, _ in self.stored_records():
                if value and stamp_of(value) in {seal.stamp.packed() for seal in self.seals.values()}:
                    hour = minute_of(field) // 60
                    last = max(arrivals[hour], HOUR * (hour + 1)) + 2 * HOUR * self.may_have_lost
                    assert self.may_have_lost or last >= self.now - self.retention, "a record is overdue"
        assert not self.stored_records() and not self.stored_seals(), "something outlived its retention"
        assert not self.check_reading(replica), "a finding outlived its period"
        replica.maintain()
        assert not replica.reader().snapshots[TENANT].checkpoint.heads or self.full, "a writer is remembered"


def simulate(seed, url, steps=40):
    """Run one schedule on the Redis at `url`, which it empties. Returns what happened."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        client, real_time = stack.enter_context(connect(url)), store.redis_time
        client.config_set("maxmemory", 0)
        client.flushall()
        world = World(seed, client, url, scratch)
        names = random.Random(seed)
        for target, name, replacement in (
            (time, "time", lambda: world.now),
            (time, "monotonic", lambda: world.now),
            (store, "redis_time", lambda client: real_time(client) and world.now),
            (store, "write", world.observe_writes(store.write)),
            (secrets, "token_hex", lambda size: names.randbytes(size).hex()),
            (os, "fsync", lambda descriptor: None),
        ):
            stack.enter_context(patch.object(target, name, replacement))
        stack.callback(lambda: [replica.spool.close() for replica in world.running])
        try:
            world.run(steps)
        except Exception as error:
            error.add_note(f"seed {seed}, retention {world.retention}:\n" + "\n".join(world.log))
            raise
        return world.log


def main(first, count):
    logging.disable()
    failed = []
    with tempfile.TemporaryDirectory() as scratch, redis_server(Path(scratch)) as server:
        for seed in range(first, first + count):
            try:
                simulate(seed, server.url)
            except Exception:
                traceback.print_exc(limit=-3)
                failed.append(seed)
            if (seed - first) % 50 == 49:
                print(f"{seed - first + 1} schedules; failed: {failed}", flush=True)
    print(f"{count} schedules; failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
