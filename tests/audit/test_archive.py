"""Sealed records move to Parquet exactly once, and are read from there as before."""

import multiprocessing
import time
from collections import Counter
from contextlib import suppress

import duckdb
import httpx
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from dandyroll_gateway.audit import service
from dandyroll_gateway.audit.query import Paging
from dandyroll_gateway.ledger.reading.reader import MovedError, Reader, ReadPass
from dandyroll_gateway.ledger.records.record import request_id_of
from dandyroll_gateway.ledger.records.selection import EVERYTHING, Selection
from dandyroll_gateway.ledger.storage.archive import Archive
from dandyroll_harness.gateway import write_config, write_tenant
from dandyroll_harness.processes import dandyroll, free_port, running, wait_until
from dandyroll_harness.tools import tool
from dandyroll_harness.traffic import (
    DAY,
    deliver,
    entry,
    keep_up,
    keep_up_until_killed,
    marked,
    mixed_entries,
    row,
    sealing_folder,
)
from dandyroll_policies.config import load_config
from tests.audit.tampering import audited


def source_of(folder):
    return service.Source(
        load_config(folder, need="settings").settings.redis, folder, load_config(folder, need="settings").settings
    )


def every_record(folder):
    records, more, *_ = service.records(source_of(folder), EVERYTHING, Paging(1000))
    assert not more
    return records


def in_redis(client):
    return sum(client.hlen(key) for key in client.scan_iter("dandyroll:r:*"))


def in_files(folder):
    """Ids, with how often each is there."""
    return Counter(id for [id] in duckdb.sql(f"SELECT id FROM '{folder}/archive/*/*/*.parquet'").fetchall())


def archiving(folder, url="archive", after="1d"):
    settings = load_config(folder, need="settings").settings
    return write_config(
        folder, [], {}, redis=settings.redis, seals={"every": "0.1s"}, archive={"url": url, "after": after}
    )


@pytest.fixture
def sealed(tmp_path, redis_url):
    """Six hours of records, two days ago, and some of the last hour. There is no archive yet."""
    folder = sealing_folder(tmp_path / "config", redis_url)
    old = list(mixed_entries(200, 6 * 3600, until=time.time() - 2 * DAY))
    deliver(folder, old, per_seal=70)
    deliver(folder, mixed_entries(40, 3600, seed=1))
    keep_up(folder)
    return folder


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    port = free_port()
    credentials = {"AWS_ACCESS_KEY_ID": "dandyroll", "AWS_SECRET_ACCESS_KEY": "only-for-this-test"}
    for name, value in (credentials | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    env = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), credentials.values(), strict=True))
    command = [tool("minio"), "server", tmp_path / "s3", "--address", f"127.0.0.1:{port}", "--quiet"]
    with running(command, tmp_path / "minio.log", env | {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}) as server:

        def answers():
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/minio/health/cluster").status_code == 200

        wait_until(answers, 120)
        server.url = f"s3://audit/ledger?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
        server.files, _ = fs.FileSystem.from_uri(server.url + "&allow_bucket_creation=true")
        server.files.create_dir("audit")
        yield server


def check_move(folder, client, url):
    records, (_, report) = every_record(folder), audited(folder)
    keep_up(archiving(folder, url))
    assert in_redis(client) == 40
    status, after = audited(folder)
    assert status == 0 and after["seals"] == report["seals"] and after["total"] == report["total"]
    assert every_record(folder) == records
    oldest = records[-1]
    [receipt] = service.receipt(source_of(folder), [oldest["tenant"]], oldest["id"], True)
    assert receipt == oldest | {"seal": "intact", "traceable": oldest["cause"] == "detectable"}
    assert service.receipt(source_of(folder), ["initech"], oldest["id"], True) == []
    return records


def test_a_folder_takes_old_records_and_duckdb_reads_them(sealed, client):
    old = check_move(sealed, client, "archive")[40:]
    query = "SELECT tenant, status, count(*), sum(tokens) FROM '{}/archive/*/*/*.parquet' GROUP BY ALL"
    found = {
        (tenant, status): (number, tokens)
        for tenant, status, number, tokens in duckdb.sql(query.format(sealed)).fetchall()
    }
    groups = {kind: [r["tokens"] for r in old if (r["tenant"], r["status"]) == kind] for kind in found}
    assert found == {kind: (len(tokens), sum(tokens)) for kind, tokens in groups.items()}
    assert in_files(sealed) == Counter(record["id"] for record in old)


def test_a_list_reads_only_the_hours_whose_totals_hold_what_is_asked_for(sealed, rng, monkeypatch):
    rare = entry(row(marked(rng, 40, 0.5)), time.time() - 2 * DAY - 3600, rng, workload="rare")
    deliver(sealed, [rare])
    keep_up(archiving(sealed))
    records, opened, read = every_record(sealed), set(), Archive.records
    monkeypatch.setattr(Archive, "records", lambda self, file, *times: opened.add(times) or read(self, file, *times))

    def listed(**wanted):
        return service.records(source_of(sealed), Selection(**wanted), Paging(1000))[0]

    assert listed(workloads=("none",)) == [] and not opened
    assert [record["id"] for record in listed(workloads=("rare",))] == [request_id_of(rare.field)]
    assert [until - since <= 3600 for since, until in opened] == [True]
    for cause, workload in {(record["cause"], record["workload"]) for record in records}:
        expected = [record for record in records if (record["cause"], record["workload"]) == (cause, workload)]
        assert listed(causes=(cause,), workloads=(workload,)) == expected


@pytest.mark.slow
def test_a_real_s3_server_takes_them_too_and_its_absence_is_no_tampering(sealed, client, bucket):
    check_move(sealed, client, bucket.url)
    names = [file.path for file in bucket.files.get_file_info(fs.FileSelector("audit", recursive=True))]
    bucket.files.delete_file(next(name for name in names if name.endswith(".parquet")))
    assert {found["kind"] for found in audited(sealed)[1]["tampering"]} == {"removed", "file_changed"}
    bucket.kill()
    down = dandyroll("audit", "--config", sealed, check=False)
    assert down.returncode == 1 and "archive: " in down.stderr


def test_late_records_join_an_archived_hour_and_retention_empties_the_archive(sealed, client):
    keep_up(archiving(sealed))
    deliver(sealed, late := list(mixed_entries(30, 6 * 3600, seed=2, until=time.time() - 2 * DAY)))
    assert audited(sealed)[1]["total"]["responses"] == 270
    keep_up(sealed)
    ids = in_files(sealed)
    assert (ids.total(), len(ids), in_redis(client)) == (230, 230, 40) and request_id_of(late[0].field) in ids
    for name in ("acme", "globex"):
        write_tenant(sealed, name, watermark="off", retention="1.5d")
    keep_up(sealed)
    status, report = audited(sealed)
    assert (status, report["total"]["responses"], sum(gone["responses"] for gone in report["expired"])) == (0, 40, 230)
    assert not [path for path in (sealed / "archive").rglob("*") if path.is_file() and path.parent.name != "_id"]


@pytest.mark.parametrize(
    "deed", ["row removed", "status changed", "readable name changed", "cut", "deleted", "copied", "seals deleted"]
)
def test_tampering_with_the_archive_is_located_to_its_file(sealed, deed):
    keep_up(archiving(sealed))
    file = max((sealed / "archive/acme").rglob("*.parquet"), key=lambda path: path.stat().st_size)
    table = pq.read_table(file)

    def with_column(name, value):
        return table.set_column(table.column_names.index(name), name, [[value] * len(table)])

    {
        "row removed": lambda: pq.write_table(table.slice(1), file),
        "status changed": lambda: pq.write_table(with_column("status", "unchecked"), file),
        "readable name changed": lambda: pq.write_table(with_column("model", "another"), file),
        "cut": lambda: file.write_bytes(file.read_bytes()[:-100]),
        "deleted": file.unlink,
        "copied": lambda: file.with_stem(file.stem + "x").write_bytes(file.read_bytes()),
        "seals deleted": file.with_suffix(".seals").unlink,
    }[deed]()
    found = service.report(source_of(sealed), EVERYTHING).tampering
    hours = [moment.timestamp() // 3600 for moment in table["time"].to_pylist()]
    [changed] = (one for one in found if one.kind == "file_changed")
    assert changed.detail.startswith(f"acme/{file.parent.name}/{file.stem}") and {one.tenant for one in found} == {
        "acme"
    }
    assert (changed.first.timestamp() // 3600, changed.last.timestamp() // 3600) == (min(hours), max(hours))
    for one in found:
        assert one.kind == "seals_removed" or min(hours) <= one.first.timestamp() // 3600 <= max(hours)
    if deed == "row removed":
        assert (found[0].kind, found[0].count) == ("removed", 1)


@pytest.mark.slow
def test_replicas_that_race_and_are_killed_half_way_move_each_record_once(sealed, client):
    """A replica that finds the work done ends before its step, so more work is added until six have been killed."""
    context, killed = multiprocessing.get_context("forkserver"), 0
    context.set_forkserver_preload(["dandyroll_harness.traffic", "dandyroll_gateway.ledger.records.parquet"])
    archiving(sealed)
    for seed in range(2, 7):
        deliver(sealed, mixed_entries(100, 6 * 3600, seed, until=time.time() - seed * DAY), per_seal=30)
        records = every_record(sealed)
        for steps in ((1, 4), (6, 7), (7, 8), (8, 9), (9, 11), (10, 3), (-1, -1, -1)):
            replicas = [context.Process(target=keep_up_until_killed, args=(sealed, step)) for step in steps]
            for replica in replicas:
                replica.start()
            for replica in replicas:
                replica.join()
                killed += replica.exitcode == 9
            assert service.report(source_of(sealed), EVERYTHING).tampering == []
            assert every_record(sealed) == records
        if killed >= 6:
            break
    keep_up(sealed)
    assert killed >= 6
    assert in_redis(client) == 40
    assert in_files(sealed) == Counter(record["id"] for record in records[40:])


def test_a_reader_that_maintenance_overtakes_misses_no_record_or_says_so(sealed, client):
    with service.opened(source_of(archiving(sealed))) as (_, site):
        between_days, within_a_day = ReadPass(Reader(client, site=site)), ReadPass(Reader(client, site=site))
    within_a_day.on_seals = lambda verified: keep_up(sealed)
    with pytest.raises(MovedError):
        list(within_a_day.pages())
    assert sum(len(page.rows) for page in between_days.pages()) == 240 and not between_days.findings()


def test_the_archive_is_still_read_after_redis_has_lost_everything(sealed, client):
    keep_up(archiving(sealed))
    client.flushall()
    status, report = audited(sealed)
    assert (status, report["total"]["responses"]) == (4, 200)


def test_a_record_takes_under_150_bytes_at_a_million_a_year(tmp_path, redis_url, rng):
    """A day of one of two tenants, with a seal an hour. No two are alike, which would flatter the compression."""
    folder, day = archiving(sealing_folder(tmp_path, redis_url)), (time.time() // DAY - 3) * DAY
    rows = (row(marked(rng, int(rng.integers(20, 450)), rng.uniform(0.1, 0.6))) for _ in range(1370))
    entries = [entry(one, day + 63 * index, rng, backend=f"gpu-{index % 4}") for index, one in enumerate(rows)]
    for part in (entries[:57], entries[57:114], entries[114:]):  # each move joins the day's file
        deliver(folder, part, per_seal=57)
        keep_up(folder)
    size = sum(path.stat().st_size for path in (folder / "archive").rglob("*") if path.is_file())
    print(f"{size / 1370:.0f} bytes a record")
    assert in_files(folder).total() == 1370 and size < 150 * 1370
