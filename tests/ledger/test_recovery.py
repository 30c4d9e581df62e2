"""The ledger hides no record, misses no edit and raises no false alarm, and an operator can bring it back to health."""

import getpass
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock
from zipfile import ZipFile

import pytest

from dandyroll_gateway.audit import gather
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.maintenance import summariser
from dandyroll_gateway.ledger.maintenance.maintainer import Maintainer, read_status
from dandyroll_gateway.ledger.maintenance.retention import expire
from dandyroll_gateway.ledger.reading import snapshot
from dandyroll_gateway.ledger.records.record import STATUS_BYTE, STATUSES, request_id_of
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.checkpoint import checkpoint_key
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.writing.shipper import Shipper
from dandyroll_gateway.ledger.writing.spool import Spool
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import write_config, write_tenant
from dandyroll_harness.processes import free_port, redis_server
from dandyroll_harness.tools import tool
from dandyroll_harness.traffic import DAY, deliver, entry, keep_up, mixed_rows, sealing_folder
from dandyroll_policies.config import load_config
from tests.audit.tampering import audited, with_status

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def folder(tmp_path, redis_url):
    return sealing_folder(tmp_path / "config", redis_url)


@pytest.fixture
def requests(rng):
    """Makes so many records, a second apart unless `step` says otherwise, of which the first is `age` seconds old."""

    def make(count, age=600, step=1, tenant="acme"):
        rows, start = mixed_rows(12), time.time() - age
        return [entry(rows[n % len(rows)][1], start + n * step, rng, tenant) for n in range(count)]

    return make


@pytest.fixture
def quick(monkeypatch):
    """Reports take totals and indexes on trust, as on a large ledger."""
    monkeypatch.setattr(gather, "ALWAYS_CHECKED", 0)
    monkeypatch.setattr(snapshot, "CHEAP_SCAN", 0)


def outcome(folder, *options):
    """The audit's exit status and its number of records."""
    status, report = audited(folder, *options)
    return status, report["total"]["responses"]


def dump(client):
    return {key: client.dump(key) for key in client.keys("*")}


def roll_back(client, dumps):
    client.flushall()
    for key, content in dumps.items():
        client.restore(key, 0, content)


def in_redis(client):
    return sum(map(client.hlen, client.keys("dandyroll:r:*")))


def configure(folder, **settings):
    return write_config(folder, [], {}, redis=load_config(folder).settings.redis, **settings)


def ship(spool, folder, client):
    shipper = Shipper(spool, folder, load_config(folder).settings)
    while shipper.step(client, time.time(), stopping=True):
        pass


def test_a_failover_that_undoes_a_witnessed_checkpoint_hides_nothing(folder, client, requests, quick):
    deliver(folder, requests(75, age=DAY))
    keep_up(folder)
    lagging, spool = dump(client), Spool(folder / "state")
    spool.append(requests(500))
    ship(spool, folder, client)
    keep_up(folder)
    roll_back(client, lagging)
    keep_up(folder)  # before the spool has sent anything again
    ship(spool, folder, client)
    assert outcome(folder) == outcome(folder, "--full") == (0, 575)
    write_tenant(folder, "acme", watermark="off", retention="0.001s")
    keep_up(folder)
    assert outcome(folder) == (0, 0) and not in_redis(client)


@pytest.mark.parametrize("own_records", [0, 2])
def test_a_failover_to_the_stamps_of_a_copied_spool_is_no_alarm(folder, client, requests, own_records):
    settings, entries = load_config(folder).settings, requests(3 + own_records, step=0.001)
    original = Spool(folder / "state")
    original.append(entries[:3])
    Shipper(original, folder, settings).step(client, time.time())
    copy = Spool(shutil.copytree(folder / "state", folder / "copy"))
    if own_records:
        copy.append(entries[3:])
    Shipper(copy, folder, settings).step(client, time.time())
    lagging = dump(client)  # every record bears the copy's stamp
    for spool in (original, copy):
        ship(spool, folder, client)
    roll_back(client, lagging)
    for spool in (copy, original):
        ship(spool, folder, client)
    assert outcome(folder, "--full") == (0, len(entries))


@pytest.mark.parametrize("archive", [None, "archive"])
def test_a_quiet_tenant_keeps_its_records_when_a_leaked_key_is_distrusted(folder, client, requests, archive, tmp_path):
    deliver(configure(folder, archive=archive), requests(30, age=2 * DAY, step=300))
    keep_up(folder)
    invoke("keys", "rotate-signing", "--config", folder)
    invoke("ledger", "maintain", "--config", folder)
    public = folder / "keys/signing.pub"
    public.write_bytes(signing.public_pem({"": signing.read_signing_key(folder / "keys").public_key()}))
    client.delete(*client.keys("dandyroll:summaries:*"))
    assert outcome(folder) == (0, 30) and not keep_up(folder).problems
    invoke("audit", "--config", folder, "--bundle", tmp_path / "all.zip")
    assert "30 responses" in invoke("verify", tmp_path / "all.zip", "--public-key", public).stdout


@pytest.mark.parametrize("remedy", ["a shorter retention", "an archive"])
def test_a_full_redis_frees_itself(folder, client, requests, remedy):
    deliver(folder, requests(40, age=3 * DAY))
    deliver(folder, requests(5))
    client.config_set("maxmemory", 1)
    if remedy == "an archive":
        configure(folder, archive="archive")
    else:
        write_tenant(folder, "acme", watermark="off", retention="1d")
    keep_up(folder)
    assert in_redis(client) == 5 and outcome(folder) == (0, 45 if remedy == "an archive" else 5)
    assert read_status(folder / "state").redis_fill > 1


def test_an_hour_that_gets_a_record_while_it_expires_is_counted_once(folder, client, requests, monkeypatch):
    *early, late = requests(4, age=2 * DAY + time.time() % 3600 - 60)
    deliver(folder, early)
    spool, waiting = Spool(folder / "state"), [late]

    def expire_after_a_delivery(*arguments):
        if waiting:
            spool.append([waiting.pop()])
            ship(spool, folder, client)
        return expire(*arguments)

    monkeypatch.setattr(f"{Maintainer.__module__}.expire", expire_after_a_delivery)
    for retention, kept in (("1d", 1), ("0.001s", 0)):
        write_tenant(folder, "acme", watermark="off", retention=retention)
        keep_up(folder)
        status, report = audited(folder)
        assert (status, report["total"]["responses"], report["expired"][0]["responses"]) == (0, kept, 4 - kept)


@pytest.mark.parametrize("step", ["DayCheck", "Summariser._drop_suspect_summaries"])
def test_an_hour_whose_check_fails_is_still_counted_when_it_expires(folder, client, requests, monkeypatch, step):
    deliver(folder, requests(3, age=3 * DAY))
    keep_up(folder)
    deliver(folder, requests(4, age=5 * DAY))
    write_tenant(folder, "acme", watermark="off", retention="0.001s")
    with monkeypatch.context() as failing:
        failing.setattr(f"{summariser.__name__}.{step}", mock.Mock(side_effect=OSError("a passing fault")))
        assert keep_up(folder).problems
    keep_up(folder)
    status, report = audited(folder)
    assert (status, report["total"]["responses"], report["expired"][0]["responses"]) == (0, 0, 7)


def test_nothing_is_written_onto_the_bare_mount_point_of_the_archive(folder, client, requests):
    deliver(configure(folder, archive="archive"), requests(10, age=3 * DAY))
    keep_up(folder)
    (folder / "archive").rename(folder / "mount")
    (folder / "archive").mkdir()
    shutil.rmtree(folder / "state")  # as on a new replica
    deliver(folder, requests(10, age=2 * DAY, tenant="globex"))
    assert "not mounted" in keep_up(folder).problems["opening the archive"]
    assert in_redis(client) == 10 and not list((folder / "archive").iterdir())
    away = invoke("audit", "--config", folder, check=False)
    assert away.exit_code == 1 and "not mounted" in away.stderr
    (folder / "mount").replace(folder / "archive")
    keep_up(folder)
    assert outcome(folder) == (0, 20) and not in_redis(client)


@pytest.mark.parametrize("forgetful", ["replica", "redis"])
def test_a_bare_mount_point_is_known_before_the_first_file_is_archived(folder, client, forgetful):
    keep_up(configure(folder, archive="archive"))
    (folder / "archive").rename(folder / "mount")
    (folder / "archive").mkdir()
    shutil.rmtree(folder / "state") if forgetful == "replica" else client.flushall()
    assert "not mounted" in keep_up(folder).problems["opening the archive"]
    assert not list((folder / "archive").iterdir())
    assert not keep_up(configure(folder, archive="another")).problems and list((folder / "another/_id").iterdir())


def test_an_absent_archive_stops_neither_totals_nor_retention_nor_reports_that_do_not_need_it(
    folder, client, requests, quick
):
    deliver(configure(folder, archive="archive"), requests(10, age=5 * DAY))
    keep_up(folder)
    (folder / "archive").rename(folder / "mount")
    deliver(folder, requests(10, age=3 * DAY))
    deliver(folder, requests(10, age=DAY / 2))
    write_tenant(folder, "acme", watermark="off", retention="2d")
    keep_up(folder)
    status, report = audited(folder, "--since", "4d")
    assert (status, report["seals"]["in_totals"], in_redis(client)) == (0, 10, 10)
    (folder / "mount").rename(folder / "archive")
    keep_up(folder)
    assert not list((folder / "archive").rglob("*.parquet")) and audited(folder)[1]["expired"][0]["responses"] == 20


def test_a_bucket_that_is_away_fails_no_report_while_nothing_was_archived(folder, requests, monkeypatch):
    for name, value in {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    url = f"s3://audit/ledger?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{free_port()}"
    deliver(configure(folder, archive=url), requests(10, age=3 * DAY))
    assert outcome(folder) == (0, 10)


def test_no_number_of_findings_crowds_out_a_later_one(folder, client, requests, quick):
    deliver(folder, earlier := requests(1100, age=3 * DAY, step=120))
    for one in earlier:
        client.hdel(one.key, one.field)
    keep_up(folder)
    deliver(folder, later := requests(5, age=3 * 3600))
    for one in later:
        value = client.hget(one.key, one.field)
        client.hset(one.key, one.field, with_status(value, STATUSES[value[STATUS_BYTE] - 1]))
    keep_up(folder)
    status, report = audited(folder)
    counts = {
        kind: sum(one["count"] for one in report["tampering"] if one["kind"] == kind) for kind in ("removed", "changed")
    }
    assert (status, counts) == (4, {"removed": 1100, "changed": 5})


@pytest.mark.parametrize("index", ["checkpoint", "checkpoints", "hours", "summaries"])
def test_junk_in_an_index_does_not_stop_the_witness(folder, client, requests, index):
    deliver(folder, requests(5, age=30))
    maintainer, before = keep_up(folder), dump(client)
    client.hset(f"dandyroll:{index}:acme", "x", "junk")
    deliver(folder, requests(20, age=25), "a replaced writer's state")
    maintainer.witness()
    roll_back(client, before)
    assert outcome(folder, "--full") == (4, 5)


@pytest.mark.parametrize("damage", ["deleted", "of another type", "junk"])
def test_no_state_of_the_indexes_hides_a_record_and_all_are_rebuilt(folder, client, requests, quick, damage):
    deliver(folder, requests(60, age=2 * DAY, step=600))
    keep_up(folder)
    for key in [
        key for name in ("hours", "summaries", "totals", "tenants") for key in client.keys(f"dandyroll:{name}*")
    ]:
        fields = client.hkeys(key) if client.type(key) == b"hash" else [b"x"]
        client.delete(key)
        if damage != "deleted":
            client.hset(key, mapping=dict.fromkeys(fields, "junk")) if damage == "junk" else client.set(key, "")
    assert outcome(folder) == (0, 60)
    assert len(invoke("audit", "--config", folder, "--records").stdout.splitlines()) == 60
    keep_up(folder)
    assert audited(folder)[1]["seals"]["in_totals"] == 60


def test_records_under_a_tenant_that_was_never_configured_are_a_finding(folder, client, requests):
    deliver(configure(folder, archive="archive"), requests(10, age=3 * DAY))
    keep_up(folder)
    store.write(client, requests(1000, tenant="nobody"))
    shutil.copytree(folder / "archive/acme", folder / "archive/another")
    for _ in range(2):
        status, report = audited(folder)
        found = {(one["tenant"], one["kind"]) for one in report["tampering"]}
        assert status == 4 and {("nobody", "added"), ("another", "file_changed")} <= found
        assert "acme" not in dict(found)
        keep_up(folder)


def test_an_acknowledged_loss_stays_in_sight_until_it_expires_and_a_later_change_alarms(
    folder, client, requests, quick, tmp_path
):
    deliver(folder, entries := requests(30, age=3 * DAY // 60 * 60, step=0.001))
    keep_up(folder)
    client.hdel(entries[0].key, entries[0].field)
    assert outcome(folder, "--full") == (4, 29)
    assert "1 record removed" in invoke("ledger", "acknowledge", "--config", folder, "--reason", "A bad disk").stdout
    for options in ([], ["--full"]):
        status, report = audited(folder, *options)
        [known] = (found["acknowledged"] for found in report["tampering"])
        assert (status, known["by"], known["reason"]) == (0, getpass.getuser(), "A bad disk")
    invoke("audit", "--config", folder, "--bundle", tmp_path / "all.zip")
    assert "A bad disk" in ZipFile(tmp_path / "all.zip").read("report.html").decode()
    assert "A bad disk" in invoke("verify", tmp_path / "all.zip", "--public-key", folder / "keys/signing.pub").stdout
    assert "nothing" in invoke("ledger", "acknowledge", "--config", folder, "--reason", "Again").stdout

    client.hdel(entries[1].key, entries[1].field)
    assert outcome(folder) == (4, 28)
    write_tenant(folder, "acme", watermark="off", retention="1d")
    keep_up(folder)
    assert audited(folder)[1]["tampering"] == []


def test_an_acknowledgement_lasts_while_a_late_record_keeps_its_hour_past_retention(folder, client, requests):
    age = 3 * DAY + time.time() % 3600 - 600
    deliver(folder, [*requests(1, age=4 * DAY), *(entries := requests(3, age))], per_seal=1)
    keep_up(folder)
    client.hset(entries[0].key, entries[0].field, with_status(client.hget(entries[0].key, entries[0].field), "off"))
    with mock.patch("time.time", return_value=time.time() - 2 * DAY):
        invoke("ledger", "acknowledge", "--config", folder, "--reason", "A bad disk")

    deliver(folder, [*requests(1, age), *requests(1)])  # from a replica that was down for three days
    write_tenant(folder, "acme", watermark="off", retention="1d")
    keep_up(folder)
    status, report = audited(folder, "--full")
    assert (status, report["total"]["responses"]) == (0, 5)
    assert [found["acknowledged"]["reason"] for found in report["tampering"]] == ["A bad disk"]


def test_only_a_holder_of_the_signing_key_can_acknowledge_and_must_give_a_reason(folder, client, requests):
    deliver(folder, entries := requests(3))
    client.delete(entries[0].key)
    assert invoke("ledger", "acknowledge", "--config", folder, "--reason", " ", check=False).exit_code == 2
    other = shutil.copytree(folder, folder.with_name("other"), ignore=shutil.ignore_patterns("signing.pem"))
    refused = invoke("ledger", "acknowledge", "--config", other, "--reason", "Mine", check=False)
    assert refused.exit_code == 1 and "signing.pem" in refused.stderr
    signing.rotate_signing_key(other / "keys")  # a key that the gateway does not trust
    invoke("ledger", "acknowledge", "--config", other, "--reason", "Mine")
    assert outcome(folder)[0] == 4


def test_the_manuals_backup_and_restore_bring_the_ledger_back_to_health(tmp_path, requests):
    backup, restore, finish = re.findall(r"```sh\n(.*?)```", (DOCS / "operations.md").read_text(), re.DOTALL)[:3]
    folder, data, port = tmp_path / "config", tmp_path / "redis", free_port()
    places = {"CONFIG": folder, "ARCHIVE": folder / "archive", "BACKUP": tmp_path / "backup", "REDIS_DIR": data}
    env = os.environ | {name: str(path) for name, path in places.items()} | {"REDIS": f"redis://127.0.0.1:{port}"}
    env["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), str(Path(tool("redis-cli")).parent), env["PATH"]))

    def run(script):
        return subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, check=True).stdout

    with redis_server(data, "--appendonly", "yes", "--repl-diskless-sync-delay", 0, port=port) as server:
        deliver(sealing_folder(folder, server.url, archive="archive"), requests(20, age=3 * DAY))
        deliver(folder, requests(10, age=3 * 3600))
        keep_up(folder)
        run(f"set -e\n{backup}")
        deliver(folder, requests(7, age=2 * 3600))
        keep_up(folder)
    shutil.rmtree(folder / "archive")
    run(f"set -e\n{restore}")
    with redis_server(data, "--appendonly", "no", port=port) as server, connect(server.url) as client:
        assert outcome(folder) == (4, 30) and outcome(folder, "--until", "4h") == (0, 20)
        assert "seals removed" in run(finish) and client.config_get("appendonly") == {"appendonly": "yes"}
        deliver(folder, requests(5))
        keep_up(folder)
        status, report = audited(folder)
        assert (status, report["total"]["responses"]) == (0, 35) and report["tampering"]
        assert audited(folder, "--since", "9m")[1]["tampering"] == []


def test_a_replica_that_gets_the_signing_key_late_seals_what_it_delivered_meanwhile(folder, client, requests):
    keep_up(folder)
    late = shutil.copytree(folder, folder.with_name("late"), ignore=shutil.ignore_patterns("signing.*", "state"))
    settings = load_config(configure(late, spool={"confirm_after": "0.001s"})).settings
    shipper = Shipper(spool := Spool(late / "state"), late, settings)
    spool.append(requests(3, age=5))
    for _ in range(2):
        shipper.step(client, time.time(), stopping=True)
        assert not keep_up(late).problems and not keep_up(folder).problems
    assert outcome(folder) == (4, 3)
    shutil.copytree(folder / "keys", late / "keys", dirs_exist_ok=True)
    while shipper.step(client, time.time(), stopping=True):
        pass
    assert outcome(folder) == (0, 3) and audited(folder)[1]["seals"]["records"] == 3


def test_the_status_says_when_seals_fail_and_when_maintenance_last_worked(folder, client, requests):
    deliver(folder, entries := requests(3))
    client.hdel(entries[0].key, entries[0].field)
    maintainer = keep_up(folder)
    worked = read_status(folder / "state")
    assert worked.findings == {"acme": 1, "globex": 0}
    (folder / "keys/signing.pem").write_text("damaged")
    maintainer.round()
    assert read_status(folder / "state").succeeded == worked.succeeded


def test_the_checkpoint_does_not_grow_with_the_writers(folder, client, requests):
    sizes = []
    for writers in (range(2), range(2, 42)):
        for writer in writers:
            deliver(folder, requests(1, age=DAY + time.time() % 3600 - writer - 1), f"state-{writer}")
        keep_up(folder)
        keep_up(folder)
        sizes.append(sum(map(len, client.hvals(checkpoint_key("acme")))))
    assert sizes[1] < sizes[0] + 20 and outcome(folder) == (0, 42)
    key = max(client.keys("dandyroll:s:acme:*"))
    writer = client.hkeys(key)[0][:8]
    client.hdel(key, *(name for name in client.hkeys(key) if name[:8] == writer))
    for records in client.keys("dandyroll:r:*"):
        for field in [field for field, value in client.hgetall(records).items() if writer in value]:
            client.hdel(records, field)
    assert outcome(folder) == (4, 41)


def test_the_manual_says_how_a_versioned_bucket_keeps_to_retention():
    rule = json.loads(re.search(r"```json\n(.*?)```", (DOCS / "archive.md").read_text(), re.DOTALL)[1])["Rules"][0]
    assert rule["NoncurrentVersionExpiration"] == {"NoncurrentDays": 1} and "Days" not in rule["Expiration"]


def test_a_tenant_whose_file_was_removed_stays_readable_and_then_expires(folder, client, requests, monkeypatch):
    write_tenant(folder, "acme", watermark="off", retention="2d")
    deliver(folder, entries := requests(4, age=DAY))
    keep_up(folder)
    (folder / "tenants/acme.yaml").unlink()
    maintainer = Maintainer(config := load_config(folder), config.settings.redis)
    maintainer.round()
    listed = invoke("audit", "--config", folder, "--records").stdout.splitlines()
    assert [json.loads(line)["id"] for line in listed] == [request_id_of(one.field) for one in entries]
    for clock in (time.time, time.monotonic):
        monkeypatch.setattr(time, clock.__name__, lambda true=clock: true() + 1.1 * DAY)
    monkeypatch.setattr(store, "redis_time", lambda client: time.time())
    maintainer.round(leased=False)
    assert not in_redis(client) and audited(folder)[1]["expired"][0]["responses"] == 4
