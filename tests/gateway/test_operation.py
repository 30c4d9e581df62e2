"""Limits, reloads, workers and draining."""

import asyncio
import os
import signal
import socket
import time

import httpx
import openai
import psutil
import pytest

from dandyroll_harness.calls import CHAT, body, chat, events, headers, many, metric, receipt, session
from dandyroll_harness.gateway import api_token, gateway, write_config, write_tenant
from dandyroll_harness.processes import dandyroll, free_port, redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_policies.config import token_digest

MARK = {"key": "acme-1"}


def limited(**limits):
    return {"watermark": MARK, "limits": limits}


@pytest.fixture(scope="module")
def replicas(plugin_gateway, tmp_path_factory):
    """Two gateways, one with two workers, that share Redis."""
    tenants = {
        "acme": {"watermark": MARK},
        "requests": limited(requests_per_minute=20),
        "tokens": limited(tokens_per_minute=1000),
        "slots": limited(concurrent_requests=5),
        "outage": limited(requests_per_minute=10),
    }
    with (
        redis_server(tmp_path_factory.mktemp("redis")) as redis,
        plugin_gateway(tenants, redis=redis.url, flags=["--workers", 2]) as one,
        gateway(one.folder) as two,
    ):
        wait_until(lambda: len(one.logged("a backend passed its probe")) == 2)
        one.redis = redis
        yield one, two


async def test_a_request_limit_holds_across_workers_and_replicas(replicas):
    one, two = replicas
    first = chat(one, "requests").headers
    assert (first["x-ratelimit-limit-requests"], first["x-ratelimit-remaining-requests"]) == ("20", "19")
    burst, _ = await many([one.url, two.url], 60, 30, "requests")
    rest, _ = await many([one.url, two.url], 20, 1, "requests")
    assert 1 + burst[200] + rest[200] in (20, 21)  # a slot can come free as the minute turns
    with pytest.raises(openai.RateLimitError) as raised:
        for _ in range(2):
            two.client("requests").chat.completions.create(**body())
    assert raised.value.code == "rate_limit_exceeded"
    assert 0 < int(raised.value.response.headers["retry-after"]) <= 64
    assert chat(two).status_code == 200


async def test_a_token_limit_counts_prompts_and_replies(replicas):
    statuses, _ = await many([replica.url for replica in replicas], 10, 1, "tokens", max_tokens=200)
    assert statuses[200] in (4, 5)  # 300 tokens each, of which the last may be held as an estimate for a moment
    assert chat(replicas[0], "tokens").headers["x-ratelimit-remaining-tokens"] == "0"


async def test_a_concurrency_limit_holds_and_frees_its_slots(replicas):
    one, two = replicas
    urls = [one.url, two.url]
    held = asyncio.create_task(many(urls, 5, 5, "slots", script={"hold": True}))
    await asyncio.to_thread(wait_until, lambda: one.backend.seen()["open"] == 5)
    assert (await many(urls, 10, 10, "slots"))[0] == {429: 10}
    one.backend.change(release=True)
    assert (await held)[0] == {200: 5}
    await asyncio.sleep(0.2)
    assert (await many(urls, 5, 5, "slots"))[0] == {200: 5}


async def test_while_redis_is_frozen_each_worker_keeps_the_limit(replicas):
    one, two = replicas
    one.redis.send_signal(signal.SIGSTOP)
    try:
        assert (await many([two.url], 30, 1, "outage"))[0][200] in (10, 11)
    finally:
        one.redis.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_tokens_and_policies_reload_and_a_bad_edit_changes_nothing(plugin_gateway):
    with plugin_gateway(metrics_listen=(port := free_port())) as running:
        write_tenant(
            running.folder, "acme", watermark=MARK, unmarkable="reject", api_keys=[token_digest(api_token("next"))]
        )
        write_tenant(running.folder, "new", watermark={"key": "new-1"})
        wait_until(lambda: chat(running, "new").status_code == 200)
        assert (chat(running).status_code, chat(running, "next", temperature=0).status_code) == (401, 400)

        write_tenant(running.folder, "new", watermark={"key": "new-1"}, unmarkabel="warn")
        (line,) = wait_until(lambda: running.logged("the config was not reloaded"))
        assert "new.yaml: unmarkabel: unknown field" in line["problems"][0]
        assert receipt(running, chat(running, "new"), "new")["key"] == "new-1"
        assert metric(port, "dandyroll_config_rejected") == 1

        write_tenant(running.folder, "new", watermark={"key": "new-1"})
        wait_until(lambda: metric(port, "dandyroll_config_rejected") == 0)


@pytest.mark.slow
async def test_sigterm_lets_streams_finish_and_flushes_their_records(plugin_gateway):
    with plugin_gateway(flags=["--workers", 2]) as running:
        streams = asyncio.gather(
            *(asyncio.to_thread(chat, running, stream=True, script={"hold_after": 9}) for _ in range(4))
        )
        await asyncio.to_thread(wait_until, lambda: running.backend.seen()["open"] == 4)
        running.process.terminate()
        await asyncio.sleep(2.5)
        with pytest.raises(httpx.TransportError):
            chat(running)
        running.backend.change(release=True)
        assert all(events(reply)[-2]["choices"][0]["finish_reason"] == "length" for reply in await streams)
        assert running.process.wait(30) == 0
        assert [record["complete"] for record in running.records()] == [True] * 4


@pytest.mark.slow
def test_a_stream_that_outlasts_the_drain_is_told_so_and_recorded(plugin_gateway):
    with plugin_gateway(timeouts={"drain": "1s"}) as running, running.http(api_token("acme")) as http:
        with http.stream("POST", CHAT, json=body(stream=True, script={"hold_after": 9})) as reply:
            running.process.terminate()
            reply.read()
        assert events(reply)[-2]["error"]["code"] == "gateway_stopped"
        assert running.process.wait(30) == 0
        assert [(record["tokens"], record["complete"]) for record in running.records()] == [(9, False)]


@pytest.mark.slow
async def test_metrics_add_up_over_workers_even_when_one_is_replaced(plugin_gateway):
    port = free_port()
    with plugin_gateway(flags=["--workers", 2], metrics_listen=port) as running:
        workers = wait_until(lambda: len(lines := running.logged("a backend passed its probe")) == 2 and lines)
        await many([running.url], 300, 60, script={"delay": 0.01})
        os.kill(workers[0]["pid"], signal.SIGTERM)
        wait_until(lambda: len(running.logged("a backend passed its probe")) == 3)
        await many([running.url], 100, 60, temperature=0)
        wait_until(lambda: metric(port, "dandyroll_choices_total") >= 400)  # records are made after their replies
        assert metric(port, "dandyroll_choices_total", dandyroll_status="marked") == 300
        assert metric(port, "dandyroll_bypasses_total", dandyroll_reason="temperature-zero") == 100
        assert metric(port, "gen_ai_client_inference_duration_seconds_count") == 400
        assert metric(port, "gen_ai_client_inference_usage_output_tokens_total") == 400 * 60


def worker_of(running):
    return psutil.Process(running.logged("a backend passed its probe")[0]["pid"])


@pytest.mark.slow
def test_a_slow_reader_costs_bounded_memory_and_still_gets_everything(plugin_gateway):
    fat = {"replace": [['"content":" w', f'"content":"{"x" * 100_000} w']]}
    with plugin_gateway() as running, running.http(api_token("acme")) as http:
        chat(running, stream=True, max_tokens=1000)
        before = worker_of(running).memory_info().rss
        with http.stream("POST", CHAT, json=body(stream=True, max_tokens=1000, script=fat)) as reply:
            wait_until(lambda: running.backend.seen()["open"] == 1)
            time.sleep(2)
            assert running.backend.seen()["open"] == 1  # 100 MB wait at the backend, not with us
            assert worker_of(running).memory_info().rss - before < 10 * 10**6
            assert sum(map(len, reply.iter_bytes())) > 10**8
        assert receipt(running, reply)["complete"]


@pytest.mark.slow
async def test_one_worker_holds_2000_streams_at_under_100_kb_each(plugin_gateway):
    async def open_stream():
        reply = await http.post(
            running.url + CHAT, json=body(stream=True, max_tokens=60, script={"hold_after": 50}), headers=headers()
        )
        await reply.content.readany()
        return reply

    with plugin_gateway() as running:
        await many([running.url], 10, 1, stream=True)
        before = worker_of(running).memory_info().rss
        async with session() as http:
            replies = await asyncio.gather(*(open_stream() for _ in range(2000)))
            await asyncio.sleep(1)
            assert running.backend.seen()["open"] == 2000
            assert (worker_of(running).memory_info().rss - before) / 2000 < 100_000
            running.backend.change(release=True)
            assert all([(await reply.read()).endswith(b"[DONE]\n\n") for reply in replies])


def test_serve_explains_a_taken_port_and_a_missing_config(tmp_path):
    assert "dandyroll init" in dandyroll("serve", "--config", tmp_path, check=False).stderr
    dandyroll("init", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = dandyroll("serve", "--config", tmp_path, "--listen", taken.getsockname()[1], check=False)
    assert (result.returncode, "already in use" in result.stderr) == (1, True)


def test_the_gateway_loads_no_model_library(plugin_gateway):
    with plugin_gateway() as running:
        chat(running)
        assert not [
            area.path for area in worker_of(running).memory_maps() if "torch" in area.path or "triton" in area.path
        ]


@pytest.mark.slow
def test_only_the_first_start_says_that_it_compiles_also_after_check(tmp_path, redis_url):
    """`check` compiles some of the kernels, which must not make a first start look like a later one."""
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "numba")}
    write_tenant(tmp_path, "acme", watermark={"key": "acme-1"})
    with scripted_backend(tmp_path / "keys") as backend:
        write_config(tmp_path, [{"url": backend.url, "watermark": "plugin"}], {}, redis=redis_url)
        assert "marks with acme-1" in dandyroll("check", "--config", tmp_path, env=os.environ | env, check=False).stdout
        said = []
        for _ in range(2):
            with gateway(tmp_path, env=env) as running:
                said.append(any(line["message"].startswith("compiling") for line in running.logged()))
    assert said == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_first_start_leaves_no_compiler_running(tmp_path, redis_url, patched, number):
    env = patched(
        "import time",
        "from dandyroll_engine.carrier import generation",
        "generation.compile_forecasts = lambda: time.sleep(600)",  # which only the second process calls
    )
    write_config(tmp_path, [], {"acme": {"watermark": "off"}}, redis=redis_url)
    with gateway(tmp_path, env=env | {"NUMBA_CACHE_DIR": str(tmp_path / "numba")}) as running:
        children = psutil.Process(running.process.pid).children()
        (worker,) = (child for child in children if child.children())
        (compiler,) = worker.children()
        assert compiler.status() != psutil.STATUS_ZOMBIE
        worker.send_signal(number)
        wait_until(lambda: has_ended(compiler))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
