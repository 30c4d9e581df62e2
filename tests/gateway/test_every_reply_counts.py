"""Every reply is recorded or counted as lost: with a full disk, a damaged spool, a wrong clock or a dead server."""

import json
import os
import shutil
import signal
import threading
import time

import psutil
import pytest

from dandyroll_gateway.ledger.reading.reader import Reader
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.writing import shipper
from dandyroll_gateway.ledger.writing.writer import Writer
from dandyroll_harness.calls import chat, many, receipt
from dandyroll_harness.gateway import gateway, write_config, write_tenant
from dandyroll_harness.havoc import Clock, limit_files, spoil_a_batch, spool_of
from dandyroll_harness.processes import dandyroll, redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_harness.traffic import DAY, deliver, keep_up, mixed_entries
from dandyroll_policies.settings import Settings

MARK = {"key": "acme-1", "scheme": "gumbel"}
AOF = ("--appendonly", "yes")


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    keys = write_config(tmp_path_factory.mktemp("backend"), [], {"acme": {"watermark": MARK}}) / "keys"
    with scripted_backend(keys, "plugin") as backend:
        yield backend


@pytest.fixture
def configure(tmp_path, backend):
    def write(retention="90d", **settings):
        backends, tenants = (
            [{"url": backend.url, "watermark": "plugin"}],
            {"acme": {"watermark": MARK, "retention": retention}},
        )
        create_signing_key(write_config(tmp_path / "config", backends, tenants, **settings) / "keys")
        return tmp_path / "config"

    return write


def recorded_and_lost(folder):
    """The audit must find no tampering."""
    report = json.loads(dandyroll("audit", "--config", folder, "--format", "json").stdout)
    return report["total"]["responses"], sum(loss["records"] for loss in report["lost"])


def in_redis(url):
    with connect(url) as client:
        return sum(client.hlen(key) for key in client.keys("dandyroll:r:*"))


@pytest.mark.parametrize("when_full", ["refuse", "serve"])
async def test_with_a_full_disk_records_still_reach_redis(configure, redis_url, when_full):
    with gateway(configure(redis=redis_url, spool={"when_full": when_full})) as running:
        _, ids = await many([running.url], 10, 1)
        wait_until(lambda: in_redis(redis_url) == 10)
        limit_files(running, 20_000)
        statuses, _ = await many([running.url], 300, 4)
        running.stop()
    assert statuses == {200: 300} and running.logged("the spool cannot be written; using memory")
    assert recorded_and_lost(running.folder) == (len(ids) + 300, 0)


async def test_with_neither_disk_nor_redis_requests_are_refused_and_the_loss_is_reported(configure, tmp_path):
    with redis_server(tmp_path, *AOF) as server, gateway(configure(redis=server.url)) as running:
        limit_files(running, 20_000)
        server.kill()
        _, ids = await many([running.url], 5000, 4, until=lambda: running.logged("the spool is full"))
        assert chat(running).status_code == running.http("any").get("/readyz").status_code == 503
        running.stop()
        [line] = running.logged("records are lost: neither the disk nor Redis took them")
        with redis_server(tmp_path, *AOF, port=server.port), gateway(running.folder) as again:
            again.stop()
            assert recorded_and_lost(running.folder) == (len(ids) - line["records"], line["records"])


def _cut(folder, share):
    os.truncate(spool_of(folder), int(spool_of(folder).stat().st_size * share))


@pytest.mark.parametrize("damage", ["one bad byte", "cut short", "emptied"])
@pytest.mark.slow
async def test_a_damaged_spool_costs_only_what_was_damaged_and_that_is_counted(configure, tmp_path, damage):
    with redis_server(tmp_path, *AOF) as server, gateway(configure(redis=server.url)) as running:
        server.kill()
        for _ in range(40):
            await many([running.url], 5, 5)
            time.sleep(0.06)
        running.stop()
    if damage == "one bad byte":
        most_lost = spoil_a_batch(running.folder)
    else:
        most_lost = {"cut short": 150, "emptied": 200}[damage]
        _cut(running.folder, {"cut short": 0.7, "emptied": 0}[damage])
    with redis_server(tmp_path, *AOF, port=server.port):
        if damage != "emptied":
            check = dandyroll("check", "--config", running.folder, check=False)
            assert check.returncode == 1 and "spool" in check.stdout
        with gateway(running.folder) as again:
            wait_until(lambda: again.logged("the spool was damaged"))
            again.stop()
        recorded, lost = recorded_and_lost(running.folder)
    assert recorded + lost == 200 and 0 < lost <= most_lost
    assert not again.logged("records are not reaching Redis; spooling")


@pytest.mark.parametrize("days", [8, -8])
@pytest.mark.slow
async def test_a_clock_that_jumps_loses_no_record(configure, redis_url, tmp_path, days):
    clock = Clock(tmp_path)
    with gateway(configure("7d", redis=redis_url, seals={"every": "0.2s"}), env=clock.env) as running:
        await many([running.url], 30, 4)
        clock.jump(days * DAY)
        await many([running.url], 10, 1)
        time.sleep(2)  # maintenance has its turns
        clock.jump(0)
        running.stop()
    assert recorded_and_lost(running.folder) == (40, 0)


def test_a_start_with_every_clock_ahead_lets_nothing_expire(configure, redis_url, monkeypatch):
    deliver(folder := configure("7d", redis=redis_url, seals={"every": "0.1s"}), mixed_entries(60, DAY))
    keep_up(folder)
    before, true_time = in_redis(redis_url), time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: true_time() + 8 * DAY)
        patch.setattr(store, "redis_time", lambda client: time.time())
        keep_up(folder)
    assert in_redis(redis_url) == before == 60


def test_a_shorter_retention_reaches_records_that_exist_and_the_report_says_so(configure, redis_url):
    with gateway(configure(redis=redis_url, seals={"every": "0.2s"})) as running:
        assert receipt(running, chat(running))["status"] == "marked"
        write_tenant(running.folder, "acme", watermark=MARK, retention="1s")
        wait_until(lambda: not in_redis(redis_url), 60)
        said = dandyroll("audit", "--config", running.folder, "--since", "1y").stdout
    assert "have expired: 1 response (1 marked)" in said


def test_usage_adds_up_over_choices_and_a_long_label_is_kept_whole(configure, redis_url):
    label = "customer-support/" + "x" * 111
    with gateway(configure(redis=redis_url)) as running:
        reply = chat(running, n=3, extra_headers={"x-dandyroll-workload": label})
        usage = {name: reply.json()["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
        assert receipt(running, reply)["usage"] == usage
    lines = dandyroll("audit", "--config", running.folder, "--records", "--workload", label).stdout.splitlines()
    records = list(map(json.loads, lines))
    assert [record["workload"] for record in records] == [label] * 3
    assert {name: sum(record["usage"][name] for record in records) for name in usage} == usage


def test_a_users_requests_are_listed_though_only_a_pseudonym_is_stored(configure, redis_url):
    folder = configure(redis=redis_url)
    (folder / "pseudonyms.secret").write_text("x" * 32)
    write_tenant(folder, "acme", watermark=MARK, pseudonyms=True)
    with gateway(folder) as running, running.http("auditor-token-of-acme") as http:
        ann, *_ = (
            receipt(running, chat(running, **user)) for user in ({"user": "ann@example.com"}, {"user": "bob"}, {})
        )
        for query in ({"user": "ann@example.com"}, {"pseudonym": ann["user"]}):
            assert [record["id"] for record in http.get("/v1/records", params=query).json()["data"]] == [ann["id"]]
    report = dandyroll("audit", "--config", folder, "--user", "ann@example.com").stdout
    assert report.startswith("1 response") and ann["user"] in report and "ann@" not in report


@pytest.mark.parametrize("fate", ["killed with its keeper", "socket cleaned away"])
@pytest.mark.slow
def test_the_embedded_server_comes_back_and_readiness_says_when_it_is_away(configure, fate):
    with gateway(configure()) as running, running.http("any") as http:
        receipt(running, chat(running))
        socket = (running.folder / "state/redis/socket").readlink()
        server = psutil.Process(connect(f"unix://{socket}").info()["process_id"])
        if fate == "socket cleaned away":
            shutil.rmtree(socket.parent)
        else:
            server.send_signal(signal.SIGSTOP)
            try:
                wait_until(lambda: http.get("/readyz").status_code == 503)
            finally:
                server.parent().kill()
                server.kill()
        reply = chat(running)
        wait_until(socket.exists)
        wait_until(lambda: http.get("/readyz").status_code == 200)
        auditor = running.http("auditor-token-of-acme")
        wait_until(lambda: auditor.get(f"/v1/receipts/{reply.headers['x-request-id']}").status_code == 200)
        running.stop()
    assert recorded_and_lost(running.folder) == (2, 0)


def test_a_fault_of_ours_ends_no_thread_and_fails_readiness_while_it_lasts(tmp_path, redis_url, monkeypatch, caplog):
    broken, as_delivered = threading.Event(), shipper._as_delivered
    monkeypatch.setattr(shipper, "_as_delivered", lambda batch: 1 / 0 if broken.is_set() else as_delivered(batch))
    broken.set()
    writer = Writer(redis_url, tmp_path, Settings(redis=redis_url))
    writer.add(list(mixed_entries(5, 60)))
    writer.lose("acme", 2)
    wait_until(lambda: writer.problem)
    broken.clear()
    wait_until(lambda: not writer.problem and in_redis(redis_url) == 5)
    writer.close()
    assert [record.message for record in caplog.records] == ["the record writer failed"]
    assert writer.lost == sum(count for *_, count in Reader(connect(redis_url)).lost()) == 2
