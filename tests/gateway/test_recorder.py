"""A bug of ours costs no more than the records that it touches, and those are counted."""

import asyncio
import json
import os
import textwrap
from contextlib import aclosing

from dandyroll_gateway.gateway import Gateway
from dandyroll_harness.calls import chat, metric, receipt
from dandyroll_harness.gateway import write_config
from dandyroll_harness.processes import dandyroll, free_port, wait_until
from dandyroll_policies.config import load_config

BUG = """
    import sys

    if "--multiprocessing-fork" in sys.orig_argv:
        import dandyroll_engine.carrier as carrier

        def summarise(generation, *arguments, sound=carrier.summarise, **options):
            assert len(generation.tokens) not in (13, 130)
            return sound(generation, *arguments, **options)

        carrier.summarise = summarise
"""


def test_a_record_that_cannot_be_built_is_counted_as_lost(plugin_gateway, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(BUG))
    port, path = free_port(), f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
    with plugin_gateway(env={"PYTHONPATH": path}, metrics_listen=port) as gateway:
        replies = [chat(gateway, max_tokens=13, n=2), chat(gateway, max_tokens=130, n=100), chat(gateway)]
        assert [reply.status_code for reply in replies] == [200] * 3
        assert receipt(gateway, replies[-1])["status"] == "marked"
        wait_until(lambda: metric(port, "dandyroll_records_lost_total") == 102)
        report = "audit", "--config", gateway.folder, "--format", "json"
        wait_until(lambda: [loss["records"] for loss in json.loads(dandyroll(*report).stdout)["lost"]] == [102])


async def test_a_background_task_that_fails_is_logged_and_started_again(tmp_path, redis_url, caplog):
    restarted, runs = asyncio.Event(), []

    async def fragile():
        runs.append(None)
        assert len(runs) > 1
        restarted.set()
        await asyncio.Event().wait()

    config = load_config(write_config(tmp_path, [], {"acme": {"watermark": "off"}}))
    async with aclosing(Gateway(config, redis_url)) as gateway:
        gateway.keep_running("fragile", fragile)
        await restarted.wait()
    assert caplog.messages.count("a background task failed") == 1
