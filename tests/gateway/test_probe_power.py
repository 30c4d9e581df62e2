"""The probe's verdict, on a model that stays sure of itself: 1.7 nats a token, where a small one has 8."""

import numpy as np
import pytest

from dandyroll_engine.watermark import STOCK_SCHEMES, Watermark
from dandyroll_gateway.vllm.probe import Prober
from dandyroll_harness.toy_model import marked

TRIALS = 200


def toy_prober(rng, true_mark, true_key, sampled):
    class ToyProber(Prober):
        async def sample(self, model, mark, scored, *, opt_out=False):
            sampled.append(scored)
            return marked(rng, mark.context_width + scored, 1.0, true_mark, true_key).tokens

    return ToyProber(None, None)


@pytest.mark.parametrize("scheme", STOCK_SCHEMES)
async def test_a_true_backend_passes_and_is_identified(scheme):
    rng, mark = np.random.default_rng(0), Watermark(key="a", scheme=scheme, context_width=2)
    for key in range(TRIALS):
        prober = toy_prober(rng, mark, key, [])
        assert await prober.applies("toy", mark, key, doubted=True)
        assert await prober.identify("toy", Watermark(key="b"), {"b": key + 1, "a": key}) == mark


async def test_a_backend_with_another_key_fails_and_seldom_needs_the_long_sample():
    rng, mark, sampled = np.random.default_rng(0), Watermark(key="a"), []
    for key in range(TRIALS):
        assert not await toy_prober(rng, mark, key + 1, sampled).applies("toy", mark, key, doubted=True)
    assert len(sampled) < 1.1 * TRIALS
