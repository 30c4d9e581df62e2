"""A backend that stops marking is out within a minute, whatever its traffic and however its probe fares."""

import asyncio
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, chdir, closing, suppress
from itertools import chain, cycle

import httpx
import numpy as np
import pytest

from dandyroll_engine.carrier import summarise
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends import backend as backend_module
from dandyroll_gateway.backends import fleet as fleet_module
from dandyroll_gateway.backends import monitor
from dandyroll_gateway.backends.client import ProbeClient
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.ledger.storage.backend_tokens import read_counts
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.calls import CHAT, body, chat, receipt
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import api_token, ensure_key, gateway, write_config
from dandyroll_harness.processes import free_port, wait_until
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from dandyroll_harness.toy_model import marked
from dandyroll_harness.word_tokenizer import write_tokenizer
from dandyroll_policies.config import load_config

MARK = {"key": "acme-1", "scheme": "gumbel"}
ACME = {"acme": {"watermark": MARK}}
FAILED = "a backend failed its probe"
HELD = {"script": {"hold": True}}


@pytest.fixture
def start(tmp_path, stack):
    ensure_key(tmp_path, "acme-1")
    return lambda mark=MARK, *flags: stack.enter_context(scripted_backend(tmp_path / "keys", mark, *flags))


def configure(folder, *backends, mark=MARK, tenants=ACME):
    return write_config(folder, [{"url": backend.url, "watermark": mark} for backend in backends], tenants)


def test_short_replies_together_get_a_backend_probed(tmp_path, start):
    backend = start()
    with gateway(configure(tmp_path, backend)) as running:
        backend.change(mark="off")
        replies = [chat(running, max_tokens=7, seed=seed) for seed in range(40)]
        assert {receipt(running, reply)["status"] for reply in replies if reply.is_success} == {"weak"}
        wait_until(lambda: running.logged(FAILED), monitor.ROUTINE_INTERVAL / 2)
        assert chat(running).status_code == 503


@pytest.mark.slow
def test_a_backend_whose_traffic_shows_nothing_is_out_within_a_minute(tmp_path, start):
    backend = start()
    with gateway(configure(tmp_path, backend)) as running:
        backend.change(mark="off")
        wait_until(lambda: chat(running, max_tokens=3).status_code == 503, 60, interval=1)


@pytest.mark.slow
def test_others_take_the_traffic_while_a_suspect_waits_for_its_probe(tmp_path, start):
    sound, failing = start(), start()
    with gateway(configure(tmp_path, sound, failing)) as running:
        failing.change(mark="off", probes=HELD)
        for number in range(40):
            receipt(running, chat(running, max_tokens=200, messages=[number]))
        assert failing.seen()["served"] == 1
        assert not running.logged(FAILED)
        failing.change(probes={}, release=True)
        wait_until(lambda: running.logged(FAILED))


@pytest.mark.parametrize("garbage", ['"top_logprobs":[null],"x":[', '"top_logprobs":[{}],"x":['])
@pytest.mark.slow
def test_the_monitor_outlives_a_reply_that_it_cannot_read(tmp_path, start, garbage):
    sound, odd = start(), start()
    odd.change(probes={"script": {"replace": [['"top_logprobs":[', garbage]]}})
    with gateway(configure(tmp_path, sound, odd), timeout=60) as running:
        assert "did not answer in vLLM's format" in str(running.logged(FAILED))
        odd.change(probes={})
        numbers = iter(range(10**6))
        wait_until(lambda: chat(running, messages=[next(numbers)]) and odd.seen()["served"])


@pytest.fixture
def hasty(monkeypatch):
    """The monitor in this process, with its minute cut to two seconds."""
    monkeypatch.setattr(backend_module, "PROOF_LASTS", 2.0)
    monkeypatch.setattr(monitor, "ROUTINE_INTERVAL", 0.5)
    monkeypatch.setattr(monitor, "HEALTH_INTERVAL", 0.05)

    @asynccontextmanager
    async def watching(folder):
        fleet = Fleet()
        fleet.adopt(load_config(folder))
        try:
            await until(lambda: fleet.probed)
            yield fleet
        finally:
            await fleet.close()

    return watching


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def chosen(fleet, mark=Watermark(**MARK)):  # noqa: B008
    return fleet.choose(MODEL, [mark], b"")


@pytest.mark.slow
async def test_a_probe_stuck_in_the_queue_holds_marked_requests_unless_the_traffic_proves_the_mark(
    tmp_path, start, hasty
):
    engine, mark, rng = start(), Watermark(**MARK), np.random.default_rng(0)
    async with hasty(configure(tmp_path, engine)) as fleet:
        (backend,), key = fleet.backends, fleet.backends[0].keys["acme-1"]
        engine.change(probes=HELD)
        await until(lambda: not chosen(fleet))
        assert fleet.awaits_probe(MODEL) and chosen(fleet, None)
        assert not fleet.awaits_probe(MODEL, excluded={backend})
        assert engine.seen()["open"] <= 3

        backend.observe(mark, summarise(marked(rng, 200, 1.0, mark, key), mark, key))
        assert chosen(fleet)
        await until(lambda: not chosen(fleet))
        engine.change(probes={}, release=True)
        await until(lambda: chosen(fleet) and not backend.problems)


QUICK_KEEP_ALIVE = "from dandyroll_gateway.proxy import transport", "transport.KEEP_ALIVE_SECONDS = 1"


def begun_stream(running, **fields):
    """Returns as soon as the headers have come."""
    http = running.http(api_token("acme"))
    return http.send(http.build_request("POST", CHAT, json=body(stream=True, **fields)), stream=True)


@pytest.mark.slow
def test_a_held_request_is_served_when_the_probe_answers(tmp_path, start, patched):
    """With the minute cut to three seconds, and no patience for any other wait."""
    backend = start()
    env = patched(
        "from dandyroll_gateway.backends import backend, fleet, monitor",
        "backend.PROOF_LASTS, monitor.ROUTINE_INTERVAL, fleet.PATIENCE = 3, 0.5, 0.1",
        *QUICK_KEEP_ALIVE,
    )
    with gateway(configure(tmp_path, backend), env=env) as running, ThreadPoolExecutor() as pool:
        wait_until(lambda: running.logged("a backend passed its probe"))
        backend.change(probes=HELD)
        wait_until(lambda: "no probe has shown its mark" in str(running.logged(FAILED)))
        waiting, stream = pool.submit(chat, running), begun_stream(running, temperature=0)
        assert not waiting.done() and backend.seen()["served"] == 0
        backend.change(probes={}, release=True)
        assert receipt(running, waiting.result())["status"] == "marked"

        assert stream.read().startswith(b": keep-alive\n\n") and "error" not in stream.text
        announced = stream.headers["x-dandyroll-watermark"], [stream.headers["x-dandyroll-warning"]]
        assert announced == tuple(map(receipt(running, stream).get, ("status", "warnings")))


async def test_a_fleet_has_not_started_while_its_only_backend_is_still_probed(tmp_path, start, monkeypatch):
    answered = asyncio.Event()
    monkeypatch.setattr(fleet_module, "PATIENCE", 0)
    monkeypatch.setattr(monitor.MarkProbe, "proves_mark", lambda _: answered.wait())
    fleet = Fleet()
    fleet.adopt(load_config(configure(tmp_path, start("plugin"), mark="plugin")))
    await until(lambda: fleet.backends[0].traits)
    assert not fleet.started
    answered.set()
    await until(lambda: fleet.started)
    assert chosen(fleet)
    await fleet.close()


def test_a_slow_first_probe_holds_up_only_the_requests_that_need_its_backend(tmp_path, start, patched):
    quick, slow = start(), start(MARK, "--models", '{"large": "large"}')
    slow.change(probes=HELD)
    env = patched("from dandyroll_gateway.backends import fleet", "fleet.PATIENCE = 0.1")
    with gateway(configure(tmp_path, quick, slow), env=env) as running, ThreadPoolExecutor() as pool:
        assert chat(running).is_success
        waiting = pool.submit(chat, running, model="large")
        time.sleep(1)
        assert not waiting.done()
        slow.change(probes={}, release=True)
        assert receipt(running, waiting.result())["status"] == "marked"


def test_a_queued_stream_gets_comments_and_then_its_reply_or_its_error(tmp_path, start, patched):
    backend = start()
    with gateway(configure(tmp_path, backend), env=patched(*QUICK_KEEP_ALIVE)) as running:
        served, refused = (begun_stream(running, script={"hold": True} | more) for more in ({}, {"status": 400}))
        wait_until(lambda: backend.seen()["open"] >= 2)
        backend.change(release=True)
        assert served.headers["x-dandyroll-watermark"] == "on"
        assert served.read().startswith(b": keep-alive\n\n") and served.text.count('"content":" w') == 60
        assert refused.read().startswith(b": keep-alive\n\n") and '"message":"scripted"' in refused.text
        assert receipt(running, served)["complete"]


@pytest.mark.slow
def test_the_watermark_headers_are_true_of_the_backend_that_answers(tmp_path, start, patched):
    """The first backend has the current key and a greedy default. The second has the previous key."""
    ensure_key(tmp_path, "acme-2")
    first, second = start(new := MARK | {"key": "acme-2"}), start()
    first.change(temperature=0, force={"script": {"status": 503}})
    backends = [{"url": first.url, "watermark": new}, {"url": second.url, "watermark": MARK}]
    tenants = {"acme": {"watermark": new, "previous_keys": ["acme-1"]}}
    with gateway(write_config(tmp_path, backends, tenants), env=patched(*QUICK_KEEP_ALIVE)) as running:
        for stream in (False, True):
            headers = chat(running, stream=stream).headers
            assert (headers["x-dandyroll-watermark"], headers["x-dandyroll-warning"]) == ("on", "previous-key")
        first.change(force={"script": {"status": 503, "hold": True}})
        served, early = second.seen()["served"], begun_stream(running)
        wait_until(lambda: first.seen()["open"])
        first.change(release=True)
        assert early.headers["x-dandyroll-watermark"] == "bypassed"
        assert b"backend_changed" in early.read() and second.seen()["served"] == served


async def test_a_bug_in_a_probe_is_logged_and_the_monitor_goes_on(tmp_path, start, hasty, monkeypatch, caplog):
    async with hasty(configure(tmp_path, start())) as fleet:
        with monkeypatch.context() as patch:
            patch.setattr(monitor.MarkProbe, "length_that_shows", lambda *_: 1 / 0)
            await until(lambda: not chosen(fleet))
            assert "its probe broke with ZeroDivisionError" in fleet.backends[0].problems
            assert not fleet.awaits_probe(MODEL)
        await until(lambda: chosen(fleet) and not fleet.backends[0].problems)
    assert caplog.messages.count("a probe broke") == 1


@pytest.mark.slow
async def test_the_cost_of_monitoring_does_not_grow_with_the_keys(tmp_path, start, hasty):
    engine = start("plugin")
    tenants = {f"t{number}": {"watermark": {"key": f"k{number}"}} for number in range(200)}
    async with hasty(configure(tmp_path, engine, mark="plugin", tenants=tenants)) as fleet:
        (backend,) = fleet.backends
        assert len(backend.verified) == 200
        before, started = engine.seen()["probes"], time.monotonic()
        await until(lambda: engine.seen()["probes"] >= before + 4)
        assert engine.seen()["probes"] - before <= 3 * (1 + (time.monotonic() - started) / monitor.ROUTINE_INTERVAL)

        before = engine.seen()["probes"]
        engine.change(mark="off")
        await until(lambda: not backend.verified)
        assert engine.seen()["probes"] - before < 50

        engine.change(mark="plugin")
        await until(lambda: len(backend.verified) == 200)


async def test_one_key_that_a_plugin_gets_wrong_leaves_the_others_in(tmp_path, start, hasty):
    engine = start("plugin")
    tenants = {f"t{number}": {"watermark": {"key": f"k{number}"}} for number in range(20)}
    async with hasty(configure(tmp_path, engine, mark="plugin", tenants=tenants)) as fleet:
        (backend,) = fleet.backends
        engine.change(wrong_keys=["k7"])
        backend.suspect("k7")
        await until(lambda: backend.failed)
        proved_at = backend.proved_at
        await until(lambda: backend.proved_at > proved_at + 1)
        assert (list(backend.failed), len(backend.verified)) == (["k7"], 19)


@asynccontextmanager
async def service(ports):
    """Like a Kubernetes Service, it joins each connection to one of the engines at random."""
    rng = random.Random(0)

    async def pipe(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def join(reader, writer):
        engine_reader, engine_writer = await asyncio.open_connection("127.0.0.1", rng.choice(ports))
        await asyncio.gather(pipe(reader, engine_writer), pipe(engine_reader, writer))

    async with await asyncio.start_server(join, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.slow
async def test_one_engine_in_eight_behind_a_service_takes_all_keys_out_until_it_marks_again(tmp_path, start, hasty):
    ports = [free_port() for _ in range(8)]
    engine = start("plugin", "--more-ports", *ports)
    tenants = {f"t{number}": {"watermark": {"key": f"k{number}"}} for number in range(12)}
    async with service(ports) as url:
        write_config(tmp_path, [{"url": url, "watermark": "plugin", "engines": 8}], tenants)
        async with hasty(tmp_path) as fleet:
            (backend,) = fleet.backends
            assert len(backend.verified) == 12
            engine.change(off_at_ports=ports[:1])
            await until(lambda: not backend.verified)
            await until(lambda: backend.verified or "an engine behind this address" in str(backend.problems))
            assert not backend.verified
            engine.change(off_at_ports=[])
            await until(lambda: len(backend.verified) == 12)


async def test_a_backends_own_count_of_tokens_is_stored_with_the_probes_share(
    tmp_path, start, hasty, redis_url, monkeypatch
):
    monkeypatch.setattr(fleet_module, "TOKEN_COUNT_INTERVAL", 0.05)
    monkeypatch.setattr(monitor, "ROUTINE_INTERVAL", 600)
    engine, client = start(), connect(redis_url)
    async with hasty(configure(tmp_path, engine)) as fleet:
        storing, name = asyncio.create_task(fleet.store_token_counts(redis_url)), fleet.backends[0].name
        await until(lambda: read_counts(client, 0, math.inf))
        for tokens in (70, 1):
            httpx.post(engine.url + CHAT, json=body(max_tokens=tokens), verify=False).raise_for_status()
        await until(lambda: read_counts(client, 0, math.inf)[name].generated)
        count = read_counts(client, 0, math.inf)[name]
        assert count.generated == 70 and count.probes > 0
        storing.cancel()


@pytest.mark.parametrize("mark", ["plugin", MARK])
def test_check_names_one_unmarked_engine_even_if_the_first_samples_reach_it(tmp_path, start, monkeypatch, mark):
    engine, reaches_it = start(mark), chain([True] * 3, cycle([False] * 7 + [True]))
    write_config(tmp_path, [{"url": engine.url, "watermark": mark, "engines": 8}], ACME)

    async def routed(client, tokens, fields, sample=ProbeClient.sample):
        if (fields.get("vllm_xargs") or fields.get("watermarking")) and next(reaches_it):
            fields = fields | {"vllm_xargs": None, "watermarking": False}
        return await sample(client, tokens, fields)

    monkeypatch.setattr(ProbeClient, "sample", routed)
    with chdir(write_tokenizer(tmp_path).parent):
        result = invoke("check", "--config", tmp_path, check=False)
    assert "in every reply: an engine behind this address does not\n" in result.stdout
