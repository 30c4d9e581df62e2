"""Tests that import vLLM. `test_engine.py` runs them in vLLM's Python, under Triton's interpreter."""

import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from vllm.sampling_params import SamplingParams
from vllm.v1.watermarking import gumbel
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.watermark import philox_gumbel_sample
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from dandyroll_engine.kernels import cpu
from dandyroll_engine.kernels.gpu import GpuDraw
from dandyroll_engine.kernels.selftest import Case, draws_of, random_logits
from dandyroll_engine.prf import dual_keys
from dandyroll_engine.vllm.compatibility import UnsupportedEngineError, check_config, check_runner
from dandyroll_engine.vllm.frontend import objection
from dandyroll_engine.vllm.key_lookup import KeyLookup
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_harness.gpu_checks import Mark, on_device
from dandyroll_harness.stock_speculation import WIDTH, speculate, worsened

KEY = 2**64 - 59


@pytest.mark.parametrize("width", [1, 4, 7])
def test_gumbel_picks_the_token_that_vllms_watermarker_picks(width):
    rng, mark = np.random.default_rng(width), Mark(context_width=width, dedup="none")
    contexts, logits = (
        rng.integers(150_000, size=(64, width)),
        random_logits(rng, 64, 4000).nan_to_num(-torch.inf, neginf=-torch.inf),
    )
    requests = [Case(mark, KEY, 0, np.arange(2), context, np.arange(0)) for context in contexts]
    theirs = gumbel.GumbelWatermarker(KEY, width).sample(logits, torch.from_numpy(contexts)).token_ids.tolist()
    assert cpu.draw(logits.numpy(), list(draws_of(requests))).tolist() == theirs

    ours = torch.zeros(8, dtype=torch.int64)
    GpuDraw(ours.device)(ours, *on_device(requests[:8], logits[:8]), synthid=False)
    assert ours.tolist() == philox_gumbel_sample(logits[:8], torch.from_numpy(contexts[:8]), KEY).tolist() == theirs[:8]


@pytest.mark.parametrize("index", [0, 1])
def test_vllms_detectors_find_the_engines_text(index):
    text = json.loads(os.environ["MARKED_TEXTS"])[index]
    mark = Watermark(**text["mark"])
    detector = {"gumbel": gumbel.GumbelWatermarkDetector, "dual_key_gumbel": gumbel.DualKeyGumbelWatermarkDetector}
    right, wrong = (
        detector[mark.scheme](key, mark.context_width, **mark.parameters).detect(text["tokens"])
        for key in (text["key"], text["key"] + 1)
    )
    assert right.is_watermarked and not wrong.is_watermarked, (right, wrong)


@triton.jit
def _acceptance_coins(coins, seed, COUNT: tl.constexpr):
    tl.store(coins + tl.arange(0, COUNT), tl.rand(seed, tl.arange(0, COUNT).to(tl.int64)))


def test_the_simulation_of_stock_speculation_gives_vllms_tokens():
    rng, length, drafts, seed = np.random.default_rng(0), 64, 3, 9
    target = rng.dirichlet(np.full(8, 0.5), length + drafts)
    draft, coins = worsened(rng, target, 1.0), torch.zeros(length)
    _acceptance_coins[(1,)](coins, seed, length)
    p, q = (torch.from_numpy(np.log(chances)).float() for chances in (target, draft))
    watermarker, tokens, lengths = gumbel.DualKeyGumbelWatermarker(KEY, WIDTH), [0] * WIDTH, set()
    while (start := len(tokens)) < length:
        for position in range(start, start + drafts):
            sample = watermarker.draft_watermarker.sample(q[position, None], torch.tensor([tokens[-WIDTH:]]))
            tokens.append(int(sample.token_ids))
        rows, slots, cache = (
            torch.arange(drafts + 1),
            torch.zeros(drafts + 1, dtype=torch.int64),
            q[None, start : start + drafts],
        )
        if hasattr(rejection_sampler, "DraftLogitsCache"):
            cache = SimpleNamespace(values=cache, row_mapping=None)
        sampled, count = rejection_sampler.rejection_sample(
            p[start + rows], cache, torch.tensor(tokens[start - 1 :]), torch.tensor([0, drafts + 1]), start + rows,
            slots[:1], slots, rows, torch.ones(1), torch.tensor([seed]), drafts,
            contexts=torch.tensor(tokens[start - WIDTH :]).unfold(0, WIDTH, 1),
            watermarking=torch.ones(1, dtype=torch.bool), watermark_key=watermarker.target_watermarker.prf.key,
        )  # fmt: skip
        tokens[start:] = sampled[0, :count].tolist()
        lengths.add(int(count))
    ours = speculate(target[:length], draft[:length], np.zeros(length, int), drafts, *dual_keys(KEY), coins.numpy())
    assert ours.tolist() == tokens[:length] and {1, drafts + 1} <= lengths


def config(keys, **changes):
    speculation = SimpleNamespace(rejection_sample_method="standard")
    fields = {
        "additional_config": {"dandyroll_keys": str(keys)},
        "watermark_config": None,
        "speculative_config": speculation,
    }
    return SimpleNamespace(**fields | changes)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"additional_config": {}}, "no key folder"),
        ({"additional_config": {"dandyroll_keys": "/no/such/folder"}}, "/no/such/folder does not exist"),
        ({"watermark_config": object()}, "replaces --watermark-config"),
        ({"use_v2_model_runner": False}, "VLLM_USE_V2_MODEL_RUNNER=1"),
        ({"speculative_config": SimpleNamespace(rejection_sample_method="fly")}, "'fly' keeps drafts"),
    ],
)
def test_an_unfit_config_is_refused_with_the_reason(tmp_path, changes, reason):
    check_config(config(tmp_path))
    with pytest.raises(UnsupportedEngineError, match=reason):
        check_config(config(tmp_path, **changes))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Sampler, "_sample_random"), (Sampler, "add_request"), (rejection_sampler, "rejection_sample")],
)
def test_a_vllm_with_other_hooks_is_refused_with_the_reason(tmp_path, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda self, batch: None)
    with pytest.raises(UnsupportedEngineError, match=rf"{name} takes \(self batch\)"):
        check_config(config(tmp_path))
    monkeypatch.delattr(owner, name)
    with pytest.raises(UnsupportedEngineError, match=f"has no .*{name}"):
        check_config(config(tmp_path))


def test_a_models_own_sampler_is_refused():
    check_runner(SimpleNamespace(sampler=object.__new__(Sampler), speculative_config=None))
    with pytest.raises(UnsupportedEngineError, match="Diffusion"):
        own = object.__new__(type("Diffusion", (Sampler,), {}))
        check_runner(SimpleNamespace(sampler=own, speculative_config=None))


def test_a_resumed_request_keeps_a_key_that_has_been_removed(tmp_path):
    mark, look_up = Watermark(key="acme-1"), KeyLookup(tmp_path)
    params = SamplingParams(extra_args={XARG: mark.to_json()})
    (tmp_path / "acme-1.key").write_text(str(KEY))
    assert look_up(params) == (params, mark, KEY)
    (tmp_path / "acme-1.key").unlink()
    assert look_up(params) == (params, mark, KEY)


def test_a_replayed_trace_is_refused(tmp_path):
    params = SamplingParams(extra_args={XARG: '{"key": "acme-1"}'}, trace_decode_token_ids=[1, 2])
    assert objection(params, tmp_path) == "a replayed trace cannot be marked"
