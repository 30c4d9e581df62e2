"""An engine of two ranks: over a real process group with a key folder each, and as a real vLLM."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from torch import distributed

from dandyroll_engine.vllm.key_lookup import KeyLookup
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_harness.gateway import gateway, write_config
from dandyroll_harness.plugin_engine import KEYS, MARKS, assert_drawn_under, body, complete, plugin_engine

pytestmark = pytest.mark.slow

MARK, END = Watermark(key="acme-1"), 2
PARAMS = SimpleNamespace(extra_args={XARG: MARK.to_json()}, temperature=1, eos_token_id=END, allowed_token_ids=None)


@pytest.mark.parametrize(
    ("keys", "served"), [((7, 7), True), ((7, None), False), ((None, 7), False), ((7, 8), False), ((None, None), False)]
)
def test_ranks_mark_only_if_all_hold_the_same_key(tmp_path, monkeypatch, keys, served):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()

    def admit(rank):
        (folder := tmp_path / str(rank)).mkdir()
        if keys[rank]:
            (folder / "acme-1.key").write_text(str(keys[rank]))
        params, mark, key = KeyLookup(folder, [distributed.ProcessGroupGloo(store, rank, 2)])(copy.copy(PARAMS))
        return params.allowed_token_ids, mark, key

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(admit, range(2))) == [(None, MARK, 7) if served else ([END], None, 0)] * 2


@pytest.mark.vllm
def test_an_engine_with_two_ranks_and_two_api_servers_marks_through_the_gateway(tmp_path, redis_url):
    """Each token is the one that the mark picks, and each rank has passed the start-up test."""
    model = "distilbert/distilgpt2"  # its attention heads divide by two
    flags = "--tensor-parallel-size=2", "--api-server-count=2", "--max-model-len=512", "--dtype=float32"
    with plugin_engine(tmp_path, *flags, model=model, env={"VLLM_CPU_KVCACHE_SPACE": "1"}) as engine:
        choices = complete(engine, *(body(mark, model=model, max_tokens=10) for mark in MARKS))
        for choice, mark in zip(choices, MARKS, strict=True):
            assert_drawn_under(choice, mark)

        (keys := tmp_path / "cfg/keys").mkdir(parents=True)
        (keys / "acme-1.key").write_text(str(KEYS["acme-1"]))
        tenants = {"acme": {"watermark": {"key": "acme-1", "scheme": "gumbel"}}}
        write_config(keys.parent, [{"url": engine.url, "watermark": "plugin"}], tenants, redis=redis_url)
        with gateway(keys.parent) as running:
            create = running.client("acme", timeout=800).completions.with_raw_response.create
            reply = create(model=model, prompt="Once upon a time", max_tokens=30, seed=1, extra_body={"min_tokens": 30})
            receipt = running.receipt("acme", reply.headers["x-request-id"])
    assert (receipt["status"], receipt["entropy"]) == ("marked", "exact")
    log = engine.log.read_text()
    assert log.count("tokens of the start-up test") == 2 and "ApiServer_0" in log and "ApiServer_1" in log
