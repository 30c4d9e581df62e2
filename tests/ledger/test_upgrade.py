"""What version 0.2.0 stored opens whole, before and after maintenance has rewritten it."""

import csv
import gzip
import io
import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import msgspec
import pytest

from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.served_match import find_matches
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.selection import EVERYTHING
from dandyroll_gateway.ledger.writing.shipper import Shipper
from dandyroll_gateway.ledger.writing.spool import Spool
from dandyroll_harness.commands import invoke
from dandyroll_harness.traffic import deliver, keep_up, mixed_entries, sealing_folder
from dandyroll_policies.config import load_config
from tests.audit.tampering import audited

RELEASED = Path(__file__).parents[1] / "data/released-0.2.0"


@pytest.fixture
def restore(tmp_path, redis_url, client):
    def restored(name):
        folder = shutil.copytree(RELEASED / name, tmp_path / name)
        with (folder / "dandyroll.yaml").open("a") as settings:
            settings.write(f"redis: {redis_url}\n")
        for command in msgspec.msgpack.decode(gzip.decompress((folder / "redis.msgpack.gz").read_bytes())):
            client.execute_command(*command)
        return folder

    return restored


def by_id(records):
    return {record["id"]: record for record in records}


def earlier_keys(client):
    return [key for name in ("blob", "seals", "minutes", "f", "i") for key in client.keys(f"dandyroll:{name}:*")]


def test_its_ledger_archive_and_fingerprints_read_as_they_did(restore, client):
    folder = restore("healthy")
    released = by_id(map(json.loads, gzip.decompress((RELEASED / "records.jsonl.gz").read_bytes()).splitlines()))
    then = json.loads(ZipFile(RELEASED / "bundle.zip").read("report.json"))
    catalogue, text = Catalogue(folder, load_config(folder).keys, []), " ".join(f"word{n}" for n in range(80))
    for is_rewritten in (False, True):
        assert bool(earlier_keys(client)) != is_rewritten
        assert by_id(map(json.loads, invoke("audit", "--config", folder, "--records").stdout.splitlines())) == released
        status, report = audited(folder)
        assert (status, report["lost"], report["expired"]) == (0, then["lost"], then["expired"])
        assert (report["seals"]["records"], report["seals"]["witnessed"]) == (34, True)
        assert [match.words for match in find_matches(client, catalogue, ["acme"], text, EVERYTHING)[0]] == [80]
        assert not keep_up(folder).problems


def test_its_csv_has_the_same_cells(restore):
    def cells(text):
        def number(cell):
            try:
                return float(cell)
            except ValueError:
                return cell

        return sorted((list(map(number, row)) for row in csv.reader(io.StringIO(text))), key=lambda row: row[0])

    now = invoke("audit", "--config", restore("healthy"), "--records", "--format", "csv").stdout
    assert cells(now) == cells((RELEASED / "records.csv").read_text())


def test_its_spool_is_delivered_and_sealed(restore, client):
    folder = restore("healthy")
    shipper = Shipper(Spool(folder / "state"), folder, load_config(folder).settings)
    while shipper.step(client, time.time(), stopping=True):
        pass
    records = by_id(map(json.loads, invoke("audit", "--config", folder, "--records").stdout.splitlines()))
    assert records.keys() >= set(json.loads((RELEASED / "spooled.json").read_text()))
    assert audited(folder)[1]["seals"]["records"] == 43 and not (folder / "state/spool-2.sqlite").exists()


def test_a_spool_of_the_first_version_is_delivered_and_its_unreadable_batch_is_counted(tmp_path, redis_url, client):
    folder, entries = sealing_folder(tmp_path / "config", redis_url), list(mixed_entries(6, 60))
    (folder / "state").mkdir()
    with closing(sqlite3.connect(folder / "state/spool-1.sqlite")) as spool, spool:
        spool.execute("CREATE TABLE batches (id INTEGER PRIMARY KEY, sent, since, records, entries)")
        batches = [(6, msgspec.msgpack.encode(entries)), (2, b"junk")]
        spool.executemany("INSERT INTO batches VALUES (NULL, false, 0, ?, ?)", batches)
    deliver(folder, [])
    status, report = audited(folder)
    assert (status, report["seals"]["records"], [loss["records"] for loss in report["lost"]]) == (0, 6, [2])
    assert not (folder / "state/spool-1.sqlite").exists()


def test_its_witness_still_shows_what_redis_has_lost(restore, client):
    folder = restore("healthy")
    client.delete("dandyroll:seals:acme", max(client.keys("dandyroll:r:acme:*")))
    status, report = audited(folder)
    assert status == 4 and "seals_removed" in {found["kind"] for found in report["tampering"]}


def test_its_bundle_verifies_and_so_does_a_new_one_once_its_keys_are_distrusted(restore):
    folder = restore("healthy")
    public = folder / "keys/signing.pub"
    assert "Good bundle" in invoke("verify", RELEASED / "bundle.zip", "--public-key", public).stderr
    signing.rotate_signing_key(folder / "keys")
    invoke("ledger", "maintain", "--config", folder)
    public.write_bytes(signing.public_pem({"": signing.read_signing_key(folder / "keys").public_key()}))
    invoke("audit", "--config", folder, "--bundle", folder / "new.zip")
    assert "34 responses" in invoke("verify", folder / "new.zip", "--public-key", public).stdout


def test_its_stuck_ledger_shows_every_record_and_can_be_brought_back_to_health(restore, client):
    """That version deleted some seals for good, so their records stay unsealed."""
    folder = restore("stuck")
    for _ in range(2):
        status, report = audited(folder, "--full")
        assert (status, report["total"]["responses"], report["seals"]["unsealed"]) == (4, 38, 30)
        keep_up(folder)
    invoke("ledger", "acknowledge", "--config", folder, "--reason", "A failover under 0.2.0")
    status, report = audited(folder)
    assert (status, report["total"]["responses"], earlier_keys(client)) == (0, 38, [])
