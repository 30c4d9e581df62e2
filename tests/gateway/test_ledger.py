"""Records reach a real Redis exactly once, whatever becomes of it or of the gateway."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import redis
import trustme

from dandyroll_engine.carrier import summarise
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.records import record
from dandyroll_gateway.ledger.records.record_json import as_json
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.storage.embedded import embedded_server
from dandyroll_harness import toy_model
from dandyroll_harness.calls import chat, many, receipt
from dandyroll_harness.gateway import gateway
from dandyroll_harness.processes import dandyroll, free_port, redis_server, running, wait_until
from dandyroll_policies.decision import Warnings

DOWN = "records are not reaching Redis; spooling"
AOF = ("--appendonly", "yes")
STORED = Path(__file__).parents[1] / "data/record-v1"


def recorded_ids(running):
    return sorted(record["id"] for record in running.records())


def all_arrive(running, ids):
    wait_until(lambda: len(running.records()) >= len(ids), 60)
    assert recorded_ids(running) == sorted(ids)


def entry(model, workload, backend, mark, retention=60):
    summary = summarise(toy_model.unmarked(np.random.default_rng(0), 70_000, toy_model.STORY), mark, 1)
    facts = record.Facts("weak", "stop", "chat", "exact", "warn", True, Warnings(511), 1, 10**6, 70_000, Sampling())
    value = record.encode(facts, summary, record.encode_labels(model, workload, backend, mark))
    return store.Entry("acme", record.field_of(record.new_request_id(), 0), value, retention)


def test_a_record_takes_at_most_700_bytes_in_redis(redis_url):
    client = connect(redis_url)
    alone = entry("meta-llama/Llama-3.3-70B-Instruct", "prose", "vllm-0.vllm:8000", Watermark(key="acme-1"))
    store.write(client, [alone])
    assert client.memory_usage(alone.key) <= 700

    longest = entry("m" * 300, "w" * 32, "b" * 300, Watermark(key="k" * 48, scheme="greenlist"))
    client.flushall()
    before = client.info("memory")["used_memory"]
    for _ in range(100):
        fields = (record.field_of(record.new_request_id(), 0) for _ in range(100))
        store.write(client, [store.Entry("acme", field, longest.value, 60) for field in fields])
    assert (client.info("memory")["used_memory"] - before) / 10_000 <= 700


def test_a_record_of_format_1_still_reads_the_same():
    stored = STORED.with_suffix(".bin").read_bytes()
    [read] = as_json(record.page_of("acme", [stored[:18]], [stored[18:]])[0])
    second_choice = {
        "usage": {"prompt_tokens": 0, "completion_tokens": 0},
        "caller": None,
        "user": None,
        "fingerprinted": False,
        "missing_nats": None,
        "cause": read["cause"],
    }
    assert read == json.loads(STORED.with_suffix(".json").read_text()) | second_choice
    with pytest.raises(record.UnknownVersionError):
        record.padded(b"\x09" + stored[19:])


def test_records_expire_and_what_was_served_does_not(plugin_gateway, redis_url):
    with plugin_gateway({"acme": {"watermark": {"key": "acme-1"}, "retention": "2s"}}, redis=redis_url) as running:
        assert receipt(running, chat(running))["status"] == "marked"
        wait_until(lambda: not running.records() and not connect(redis_url).keys("dandyroll:r:*"))
        report = json.loads(dandyroll("audit", "--config", running.folder, "--format", "json").stdout)
    assert [(gone["tenant"], gone["statuses"]["marked"]) for gone in report["expired"]] == [("acme", 1)]
    assert [served.watermark.key for served in store.read_served(connect(redis_url))] == ["acme-1"]


def test_the_embedded_server_is_private_durable_and_goes_with_its_last_user(tmp_path):
    with embedded_server(tmp_path) as url:
        client = connect(url)
        client.set("kept", 1)
        assert client.config_get("port", "appendonly") == {"port": "0", "appendonly": "yes"}
        assert Path(url.removeprefix("unix://")).parent.stat().st_mode & 0o077 == 0
        with embedded_server(tmp_path) as shared:
            assert shared == url
        os.kill(client.info()["process_id"], signal.SIGKILL)
        time.sleep(0.1)
        with embedded_server(tmp_path) as restarted:
            assert (restarted, connect(url).get("kept")) == (url, b"1")
        process = Path(f"/proc/{connect(url).info()['process_id']}")
    wait_until(lambda: not process.exists())
    with embedded_server(tmp_path) as url:
        assert connect(url).get("kept") == b"1"


def test_without_redis_on_the_path_the_embedded_server_is_valkeys_and_its_data_stays_readable(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        with embedded_server(tmp_path) as url:
            client = connect(url)
            assert client.info()["server_name"] == "valkey"
            stored = entry("model", "prose", "backend", Watermark(key="a"), retention=600)
            store.write(client, [stored])
            client.bgrewriteaof()
            wait_until(lambda: client.info()["aof_rewrites"] and not client.info()["aof_rewrite_in_progress"])
    with embedded_server(tmp_path) as url:
        assert connect(url).hget(stored.key, stored.field) == stored.value


async def test_kill_9_loses_no_finished_request_and_leaves_no_server(plugin_gateway):
    with plugin_gateway() as running:
        _, ids = await many([running.url], 200, 8)
        socket = (running.folder / "state/redis/socket").readlink()
        time.sleep(0.3)
        os.killpg(running.process.pid, signal.SIGKILL)
        wait_until(lambda: not socket.exists())
        with gateway(running.folder) as again:
            all_arrive(again, ids)


async def test_records_wait_out_a_dead_redis_and_a_killed_gateway(plugin_gateway, tmp_path):
    with redis_server(tmp_path, *AOF) as server, plugin_gateway(redis=server.url) as running:
        _, before = await many([running.url], 100, 8)
        server.kill()
        statuses, during = await many([running.url], 300, 8, stream=True)
        assert statuses == {200: 300}
        assert running.http("api-token-of-acme").get(f"/v1/receipts/{during[0]}").status_code == 503
        time.sleep(0.3)
        os.killpg(running.process.pid, signal.SIGKILL)
        with gateway(running.folder) as again, redis_server(tmp_path, *AOF, port=server.port):
            all_arrive(again, before + during)


async def test_records_wait_while_redis_is_full(plugin_gateway, redis_url):
    with plugin_gateway(redis=redis_url) as running:
        connect(redis_url).config_set("maxmemory", 1)
        _, ids = await many([running.url], 100, 8)
        assert "OutOfMemory" in wait_until(lambda: running.logged(DOWN))[0]["cause"]
        connect(redis_url).config_set("maxmemory", 0)
        all_arrive(running, ids)


async def test_records_that_redis_took_and_then_lost_are_sent_again(plugin_gateway, redis_url):
    with plugin_gateway(redis=redis_url, spool={"confirm_after": "4s"}) as running:
        _, ids = await many([running.url], 50, 8)
        running.receipt("acme", ids[-1])
        connect(redis_url).flushall()
        all_arrive(running, ids)


@pytest.mark.parametrize("when_full", ["refuse", "serve"])
@pytest.mark.slow
async def test_a_full_spool_refuses_by_default_or_else_counts_what_it_drops(plugin_gateway, tmp_path, when_full):
    spool = {"size": "100kB"} | ({"when_full": "serve"} if when_full == "serve" else {})
    with redis_server(tmp_path) as server, plugin_gateway(redis=server.url, spool=spool) as running:
        server.kill()
        _, ids = await many([running.url], 5000, 8, until=lambda: running.logged("the spool is full"))
        statuses, more = await many([running.url], 20, 1)
        assert statuses == {503 if when_full == "refuse" else 200: 20}
        assert running.http("any").get("/readyz").status_code == next(iter(statuses))
        time.sleep(0.2)
        with redis_server(tmp_path, port=server.port):
            wait_until(lambda: running.logged("the spool has room again"))
            ids += [*more, chat(running).headers["x-request-id"]]
            running.stop()
            client = connect(server.url)
            lost = sum(int(count) for key in client.keys("dandyroll:lost:*") for count in client.hvals(key))
            assert len(running.records()) + lost == len(ids)
            assert lost >= 20 if when_full == "serve" else lost == 0


def test_redis_with_tls_and_a_restricted_user(plugin_gateway, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    tls = "--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"
    user = "--user", "dandyroll", "on", ">sesame", "~dandyroll:*", "+@read", "+@write", "+@connection", "-@dangerous"
    url = f"rediss://dandyroll:sesame@127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem"
    with redis_server(tmp_path, *tls, *user), plugin_gateway(redis=url) as running:
        assert receipt(running, chat(running))["status"] == "marked"
        assert len(running.records()) == 1
        wrong = dandyroll(
            "check",
            "--config",
            running.folder,
            check=False,
            env=os.environ | {"DANDYROLL_REDIS": url.replace("sesame", "barley")},
        )
        assert "FAIL  redis" in wrong.stdout
        assert "barley" not in wrong.stdout + wrong.stderr


@pytest.mark.slow
async def test_a_sentinel_failover_to_a_replica_25_seconds_behind_loses_nothing(plugin_gateway, tmp_path, stack):
    first = stack.enter_context(redis_server(tmp_path / "first", "--repl-diskless-sync-delay", 0))
    second = stack.enter_context(redis_server(tmp_path / "second", "--replicaof", "127.0.0.1", first.port))
    wait_until(lambda: connect(second.url).info()["master_link_status"] == "up")
    port, settings = free_port(), tmp_path / "sentinel.conf"
    settings.write_text(
        f"port {port}\nbind 127.0.0.1\nsentinel monitor audit 127.0.0.1 {first.port} 1\n"
        "sentinel down-after-milliseconds audit 4000\n"  # a replica may lag by ten times that
    )
    stack.enter_context(running([first.args[0], settings, "--sentinel"], tmp_path / "sentinel.log"))
    url = f"redis+sentinel://127.0.0.1:{port}/audit"
    with plugin_gateway(redis=url, seals={"every": "1s"}) as served:
        create_signing_key(served.folder / "keys")
        _, ids = await many([served.url], 100, 8)
        wait_until(lambda: connect(second.url).keys("dandyroll:totals:*"))
        # The replica is cut off, so the old master takes writes that die with it.
        connect(second.url).config_set("masterauth", "wrong")
        connect(first.url).client_kill_filter(_type="replica")
        until = time.monotonic() + 25
        while time.monotonic() < until:
            ids += (await many([served.url], 20, 4))[1]
            time.sleep(0.5)
        assert sum(map(connect(second.url).hlen, connect(second.url).keys("dandyroll:r:*"))) <= 100
        first.kill()
        ids += (await many([served.url], 100, 8))[1]
        wait_until(lambda: connect(second.url).info()["role"] == "master")
        wait_until(lambda: served.logged("records are reaching Redis again"))
        wait_until(lambda: sum(map(connect(url).hlen, connect(url).keys("dandyroll:r:*"))) == len(ids))
        served.stop()
        all_arrive(served, ids)
        report = json.loads(dandyroll("audit", "--config", served.folder, "--full", "--format", "json").stdout)
        assert (report["seals"]["records"], report["seals"]["witnessed"]) == (len(ids), True)


@pytest.mark.slow
async def test_a_cluster_of_three_holds_records_receipts_and_limits(plugin_gateway, tmp_path, stack):
    buses = [free_port() for _ in range(3)]
    nodes = [
        stack.enter_context(redis_server(tmp_path / str(bus), "--cluster-enabled", "yes", "--cluster-port", bus))
        for bus in buses
    ]
    clients = [redis.Redis(port=node.port) for node in nodes]
    for index, client in enumerate(clients):
        client.execute_command("CLUSTER ADDSLOTSRANGE", index * 16384 // 3, (index + 1) * 16384 // 3 - 1)
        client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])
    wait_until(lambda: all(client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for client in clients))

    limited = {"watermark": {"key": "acme-1"}, "limits": {"requests_per_minute": 30}, "served_match": True}
    tenants = {f"tenant{number}": limited for number in range(6)}
    with plugin_gateway(tenants, redis=f"redis+cluster://127.0.0.1:{nodes[0].port}") as one, gateway(one.folder) as two:
        ids = []
        for tenant in tenants:
            statuses, admitted = await many([one.url, two.url], 40, 1, tenant)
            assert statuses[429] >= 9
            assert two.receipt(tenant, admitted[0])["status"] == "marked"
            ids += admitted
        all_arrive(one, ids)
    assert all(client.dbsize() for client in clients)
