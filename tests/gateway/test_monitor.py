"""A backend that stops marking is out within a minute, whatever its traffic and however its probe fares."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import numpy as np
import pytest

from dandyroll_engine.carrier import summarise
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends import backend as backend_module
from dandyroll_gateway.backends import monitor
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_harness.calls import chat, receipt
from dandyroll_harness.gateway import ensure_key, gateway, write_config
from dandyroll_harness.processes import wait_until
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from dandyroll_harness.toy_model import marked
from dandyroll_policies.config import load_config

MARK = {"key": "acme-1", "scheme": "gumbel"}
ACME = {"acme": {"watermark": MARK}}
FAILED = "a backend failed its probe"
HELD = {"script": {"hold": True}}


@pytest.fixture
def start(tmp_path, stack):
    ensure_key(tmp_path, "acme-1")
    return lambda mark=MARK: stack.enter_context(scripted_backend(tmp_path / "keys", mark))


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


def test_a_backend_whose_traffic_shows_nothing_is_out_within_a_minute(tmp_path, start):
    backend = start()
    with gateway(configure(tmp_path, backend)) as running:
        backend.change(mark="off")
        wait_until(lambda: chat(running, max_tokens=3).status_code == 503, 60, interval=1)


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
def test_the_watch_outlives_a_reply_that_it_cannot_read(tmp_path, start, garbage):
    sound, odd = start(), start()
    odd.change(probes={"script": {"replace": [['"top_logprobs":[', garbage]]}})
    with gateway(configure(tmp_path, sound, odd), timeout=60) as running:
        assert "did not answer in vLLM's format" in str(running.logged(FAILED))
        odd.change(probes={})
        numbers = iter(range(10**6))
        wait_until(lambda: chat(running, messages=[next(numbers)]) and odd.seen()["served"])


@pytest.fixture
def hasty(monkeypatch):
    """The watch in this process, with its minute cut to two seconds."""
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


async def test_a_probe_stuck_in_the_queue_holds_marked_requests_unless_the_traffic_proves_the_mark(
    tmp_path, start, hasty
):
    engine, mark, rng = start(), Watermark(**MARK), np.random.default_rng(0)
    async with hasty(configure(tmp_path, engine)) as fleet:
        (backend,), key = fleet.backends, fleet.backends[0].keys["acme-1"]
        engine.change(probes=HELD)
        await until(lambda: not chosen(fleet))
        assert fleet.awaits_probe(MODEL) and chosen(fleet, None)
        assert engine.seen()["open"] <= 3

        backend.observe(mark, summarise(marked(rng, 200, 1.0, mark, key), mark, key))
        assert chosen(fleet)
        await until(lambda: not chosen(fleet))
        engine.change(probes={}, release=True)
        await until(lambda: chosen(fleet) and not backend.problems)


def test_a_held_request_is_served_when_the_probe_answers(tmp_path, start):
    """With the minute cut to three seconds, and no patience for any other wait."""
    backend = start()
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "from dandyroll_gateway.backends import backend, fleet, monitor\n"
        "backend.PROOF_LASTS, monitor.ROUTINE_INTERVAL, fleet.PATIENCE = 3, 0.5, 0.1\n"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])}
    with gateway(configure(tmp_path, backend), env=env) as running, ThreadPoolExecutor() as pool:
        wait_until(lambda: running.logged("a backend passed its probe"))
        backend.change(probes=HELD)
        wait_until(lambda: "no probe has shown its mark" in str(running.logged(FAILED)))
        waiting = pool.submit(chat, running)
        time.sleep(1)
        assert not waiting.done() and backend.seen()["served"] == 0
        backend.change(probes={}, release=True)
        assert receipt(running, waiting.result())["status"] == "marked"


async def test_a_bug_in_a_probe_is_logged_and_the_watch_goes_on(tmp_path, start, hasty, monkeypatch, caplog):
    async with hasty(configure(tmp_path, start())) as fleet:
        with monkeypatch.context() as patch:
            patch.setattr(monitor, "still_bears", lambda *_: 1 / 0)
            await until(lambda: not chosen(fleet))
            assert "its probe broke with ZeroDivisionError" in fleet.backends[0].problems
            assert not fleet.awaits_probe(MODEL)
        await until(lambda: chosen(fleet) and not fleet.backends[0].problems)
    assert caplog.messages.count("a probe broke") == 1


async def test_the_cost_of_watching_does_not_grow_with_the_keys(tmp_path, start, hasty):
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
