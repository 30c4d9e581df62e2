"""Whatever is done to a sealed ledger without the signing key shows, and nothing else does."""

import shutil
import time
from datetime import datetime

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_gateway.audit import gather
from dandyroll_gateway.audit.bundle import agrees
from dandyroll_gateway.audit.gather import read_report
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.maintenance.maintainer import Maintainer
from dandyroll_gateway.ledger.reading.reader import Reader
from dandyroll_gateway.ledger.reading.snapshot import Site
from dandyroll_gateway.ledger.records.record import field_at, time_of
from dandyroll_gateway.ledger.records.selection import EVERYTHING, Selection
from dandyroll_gateway.ledger.seals import Stamp, stamped
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.gateway import write_tenant
from dandyroll_harness.processes import dandyroll, redis_server
from dandyroll_harness.traffic import DAY, deliver, entry, keep_up, mixed_entries, mixed_rows, sealing_folder
from dandyroll_policies.config import load_config
from tests.audit.recount import check_report, report_and_records
from tests.audit.tampering import ON_RECORDS, audited, forge, remove_with_records, stored_seals


def report_of(folder, client, selection=EVERYTHING, **options):
    return read_report(
        Reader(client, selection, Site.of(folder, load_config(folder, need="settings").settings)), **options
    )


def kinds(report):
    return {found.kind for found in report.tampering}


def witness_only(folder):
    """As a gateway does when it stops."""
    config = load_config(folder)
    Maintainer(config, config.settings.redis).witness()


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    """Three writers' records: older ones that maintenance has summarised, and newer ones that the witness has seen."""
    scratch = tmp_path_factory.mktemp("sealed")
    with redis_server(scratch) as server, connect(server.url) as client:
        folder, entries = sealing_folder(scratch / "config", server.url), list(mixed_entries(800, 3 * DAY))
        deliver(folder, entries[:600:2], per_seal=100)
        deliver(folder, entries[1:600:2], "other-state", per_seal=100)
        keep_up(folder)
        deliver(folder, entries[600:700], per_seal=25)
        deliver(folder, entries[700:], "third-state", per_seal=25)
        witness_only(folder)
        acme = [one for one in entries if one.tenant == "acme"]
        yield (
            folder,
            client,
            {key: client.dump(key) for key in client.scan_iter()},
            {"counted": acme[50], "tail": acme[-20]},
        )


@pytest.fixture
def ledger(pristine):
    folder, client, dumps, _ = pristine
    client.flushall()
    for key, dump in dumps.items():
        client.restore(key, 0, dump)
    return folder, client


def test_an_untouched_ledger_passes_and_equals_a_recount(ledger):
    report, records = report_and_records(ledger[0])
    check_report(report, records)
    assert report["tampering"] == []
    expected = {"check": "full", "records": 800, "unsealed": 0, "signatures": True, "witnessed": True}
    assert expected.items() <= report["seals"].items()


@pytest.mark.parametrize("where", ["counted", "tail"])
@pytest.mark.parametrize("deed", ON_RECORDS)
def test_a_record_changed_added_or_removed_is_located_to_its_minute(ledger, pristine, deed, where):
    (folder, client), victim, (kind, act) = ledger, pristine[3][where], ON_RECORDS[deed]
    act(client, victim.key, victim.field, client.hget(victim.key, victim.field))
    report = report_of(folder, client)
    assert kind in kinds(report)
    minute = time_of(victim.field) // 60 * 60
    assert {(found.tenant, found.first.timestamp(), found.last.timestamp()) for found in report.tampering} == {
        ("acme", minute, minute + 59)
    }
    for elsewhere in (Selection(("globex",)), Selection(since=minute + 60), Selection(until=minute)):
        assert report_of(folder, client, elsewhere).tampering == []


def test_the_command_says_what_vanished_and_exits_with_4(ledger):
    folder, client = ledger
    missing = report_and_records(folder, "--tenant", "acme", "--status", "missing")[1][0]
    client.delete(store.records_key("acme", int(datetime.fromisoformat(missing["time"]).timestamp() // 60)))
    for options in ([], ["--records"], ["--fail-under", "100"], [folder / "report.html"]):
        result = dandyroll("audit", "--config", folder, *options, check=False)
        said = result.stderr if options[:1] not in ([], ["--fail-under"]) else result.stdout
        assert result.returncode == 4
        assert missing["time"][:16].replace("T", " ") in said and "1 record removed (gone: 1 missing)" in said


def test_deleting_any_key_but_the_records_hides_none_and_alarms_only_if_it_held_seals(ledger, pristine):
    folder, client = ledger
    whole, dumps = report_of(folder, client).total, pristine[2]
    by_hour = sorted(key for key in dumps if b":s:" in key or b":totals:" in key)
    for key in [key for key in dumps if b":r:" not in key and key not in by_hour] + by_hour[::24]:
        client.delete(key)
        report = report_of(folder, client)
        assert report.total == whole and bool(report.tampering) == (b":s:" in key), key
        client.restore(key, 0, dumps[key])


def test_an_emptied_redis_is_noticed(ledger):
    ledger[1].flushall()
    status, report = audited(ledger[0])
    assert status == 4 and {found["tenant"] for found in report["tampering"]} == {"acme", "globex"}


@pytest.mark.parametrize("which", ["a whole chain", "the newest", "one in the middle"])
def test_seals_removed_with_their_records_are_named(ledger, which):
    folder, client = ledger
    writer = max(stored_seals(client), key=lambda seal: seal.time).writer
    chain = [seal for seal in stored_seals(client) if seal.writer == writer]
    removed = {"a whole chain": chain, "the newest": chain[-2:], "one in the middle": chain[2:3]}[which]
    remove_with_records(client, removed)
    tampering = report_of(folder, client).tampering
    [found] = (one for one in tampering if one.detail)
    hours = {hour for seal in removed for hour in seal.hours}
    assert all(
        one.kind == "seals_removed" and one.first.timestamp() // 3600 in hours for one in tampering if not one.detail
    )
    assert (found.kind, found.count) == ("seals_removed", len(removed)) and writer in found.detail
    assert found.first.timestamp() <= removed[0].time <= found.last.timestamp()


def test_without_a_witness_the_report_says_what_it_cannot_see(ledger, tmp_path):
    shutil.copy(ledger[0] / "dandyroll.yaml", tmp_path)
    assert "No signature was checked" in dandyroll("audit", "--config", tmp_path).stdout
    (tmp_path / "keys").mkdir()
    shutil.copy(ledger[0] / "keys/signing.pub", tmp_path / "keys")
    assert "removal of the newest seals would not show" in dandyroll("audit", "--config", tmp_path).stdout


@pytest.mark.parametrize("key", [Ed25519PrivateKey.generate(), None], ids=["another key", "no key"])
def test_a_seal_cannot_be_forged(ledger, key):
    folder, client = ledger
    seal = next(seal for seal in stored_seals(client) if seal.parts)
    remove_with_records(client, [seal])
    forge(client, seal, key, parts=())
    assert "seal_forged" in kinds(report_of(folder, client))


def test_a_ledger_cannot_be_rolled_back(client, redis_url, tmp_path):
    folder, entries = sealing_folder(tmp_path, redis_url), list(mixed_entries(40, 3600))
    deliver(folder, entries[:20])
    keep_up(folder)
    dumps = {key: client.dump(key) for key in client.scan_iter()}
    deliver(folder, entries[20:])
    keep_up(folder)
    client.flushall()
    for key, dump in dumps.items():
        client.restore(key, 0, dump)
    assert "seals_removed" in kinds(report_of(folder, client))
    keep_up(folder)  # which goes on, and does not make it good
    assert "seals_removed" in kinds(report_of(folder, client))


def test_a_record_may_wait_for_its_seal_only_while_its_chain_is_open(client, redis_url, tmp_path, rng):
    folder, first = sealing_folder(tmp_path, redis_url), entry(mixed_rows()[0][1], time.time() - DAY, rng)
    deliver(folder, [first], stop=False)
    keep_up(folder)
    head = Reader(client).snapshots["acme"].heads.popitem()
    awaited = stamped(first.value, Stamp(head[0], head[1].number + 1).packed())
    store.write(client, [store.Entry("acme", field_at(time.time() - DAY), awaited, 0)])
    report = report_of(folder, client)
    assert (report.tampering, report.seals.unsealed) == ([], 1)
    deliver(folder, [])
    assert kinds(report_of(folder, client)) == {"added"}


def test_a_count_of_lost_records_cannot_be_hidden(client, redis_url, tmp_path):
    folder = sealing_folder(tmp_path, redis_url)
    deliver(folder, [store.Entry("acme", field_at(time.time() - DAY), b"12", 0, lost=True)])
    keep_up(folder)
    assert [loss.records for loss in report_of(folder, client).lost] == [12]
    client.delete(store.lost_key("acme"))
    assert [(found.kind, found.count) for found in report_of(folder, client).tampering] == [("loss_hidden", 12)]


def test_records_from_before_seals_are_unsealed_and_no_fault(client, redis_url, tmp_path):
    folder, entries = sealing_folder(tmp_path, redis_url), list(mixed_entries(60, DAY))
    store.write(client, entries[:40])
    assert report_of(folder, client).seals.check == "none"
    deliver(folder, entries[40:])
    keep_up(folder)
    report = report_of(folder, client)
    assert (report.tampering, report.seals.unsealed, report.seals.records) == ([], 40, 20)


def test_what_an_earlier_signing_key_sealed_stays_good(client, redis_url, tmp_path):
    folder, entries = sealing_folder(tmp_path, redis_url), list(mixed_entries(60, DAY))
    for part in (entries[:20], entries[20:40]):
        deliver(folder, part)
        signing.rotate_signing_key(folder / "keys")
        keep_up(folder)
    deliver(folder, entries[40:])
    report = report_of(folder, client)
    assert (report.tampering, report.seals.records, len(signing.trusted_keys(folder / "keys"))) == ([], 60, 3)


def test_maintenance_remembers_what_it_found_for_the_quick_report(client, redis_url, tmp_path, monkeypatch):
    monkeypatch.setattr(gather, "ALWAYS_CHECKED", 0)
    folder = sealing_folder(tmp_path, redis_url, spool={"confirm_after": "0.01s"})
    deliver(folder, entries := list(mixed_entries(100, 3 * DAY)))
    client.hdel(entries[9].key, entries[9].field)
    keep_up(folder)
    for full in (False, True):
        report = report_of(folder, client, full=full)
        assert [(found.kind, found.count) for found in report.tampering] == [("removed", 1)]
        assert report.seals.check == ("full" if full else "quick")


@pytest.mark.parametrize("days", [0.3, 5, 70])
def test_a_quick_report_equals_a_full_one_and_reads_few_records(client, redis_url, tmp_path, monkeypatch, days):
    monkeypatch.setattr(gather, "ALWAYS_CHECKED", 0)
    folder, entries = sealing_folder(tmp_path, redis_url), list(mixed_entries(2000, days * DAY))
    deliver(folder, entries[::2])
    keep_up(folder)
    deliver(folder, entries[1:1900:2], "late-state")
    keep_up(folder)
    deliver(folder, entries[1901::2], "late-state")
    since = time.time() - days * DAY * 0.8
    for selection in (
        EVERYTHING,
        Selection(("acme",), ("smol",), since=since),
        Selection(workloads=("code",), callers=("web",)),
    ):
        quick, full = (report_of(folder, client, selection, full=full) for full in (False, True))
        assert (quick.seals.check, full.seals.check) == ("quick", "full")
        # An hour that has changed since it was summarised is read whole, and the shortest range has 280 records in one.
        assert (
            quick.seals.records < (200 if days > 1 else 700)
            and quick.seals.records + quick.seals.in_totals == full.seals.records
        )
        assert quick.total.responses > 100
        full.seals, full.generated = quick.seals, quick.generated
        assert agrees(*(msgspec.json.decode(msgspec.json.encode(report)) for report in (quick, full)))


def test_retention_reaches_existing_records_both_ways_and_leaves_their_counts(client, redis_url, tmp_path):
    folder, entries = sealing_folder(tmp_path, redis_url, retention="1d"), list(mixed_entries(200, 10 * DAY))
    store.write(client, entries[:50])
    deliver(folder, entries[50:], per_seal=1)
    for name in ("acme", "globex"):
        write_tenant(folder, name, watermark="off", retention="30d")
    keep_up(folder)
    before = report_of(folder, client, Selection(("acme",)))
    assert before.expired == [] and report_of(folder, client).total.responses == 200

    write_tenant(folder, "acme", watermark="off", retention="4d")
    keep_up(folder)
    after = report_of(folder, client, Selection(("acme",)))
    [gone] = after.expired
    assert after.tampering == [] and time.time() - 4.5 * DAY < gone.before.timestamp() <= after.first.timestamp()
    assert after.first.timestamp() > time.time() - 4 * DAY - 3600
    assert {
        status: gone.statuses[status] + count for status, count in after.total.statuses.items()
    } == before.total.statuses
    assert sum(client.hlen(key) for key in client.keys("dandyroll:r:acme:*")) == after.total.responses
    assert report_of(folder, client, Selection(since=time.time() - 3 * DAY)).expired == []
    assert f"have expired: {gone.responses} responses" in dandyroll("audit", "--config", folder).stdout
