"""The probe's verdicts as statistics. The toy model stays sure of itself: 1.7 nats a token, where a small one has 8."""

import random
from collections import Counter
from functools import cache

import msgspec
import numpy as np
import pytest

from dandyroll_engine.carrier import summarise
from dandyroll_engine.watermark import STOCK_SCHEMES, Watermark
from dandyroll_gateway.backends.backend import TrafficEvidence
from dandyroll_gateway.backends.marks import MarkProbe, applied_dedup, identify_mark
from dandyroll_gateway.backends.protocol import Completion, Sample
from dandyroll_gateway.backends.traits import roundest
from dandyroll_harness.scripted_backend import coin_tosses
from dandyroll_harness.toy_model import marked

TRIALS = 200
SCOPES = ("none", "single_turn", "all")


def toy_sampler(rng, true_mark, true_key, sampled):
    async def sample(count):
        sampled.append(count)
        return marked(rng, count, 1.0, true_mark, true_key).tokens

    return sample


@pytest.mark.parametrize("scheme", STOCK_SCHEMES)
async def test_a_true_backend_passes_stays_and_is_identified(scheme):
    rng, mark = np.random.default_rng(0), Watermark(key="a", scheme=scheme, context_width=2)
    for key in range(TRIALS):
        sample = toy_sampler(rng, mark, key, [])
        assert await MarkProbe(sample, mark, key).proves_mark()
        assert await MarkProbe(sample, mark, key).length_that_shows()
        assert await identify_mark(sample, Watermark(key="b"), {"b": key + 1, "a": key}) == mark


async def test_a_backend_with_another_key_fails_and_seldom_needs_the_long_sample():
    rng, mark, sampled = np.random.default_rng(0), Watermark(key="a"), []
    for key in range(TRIALS):
        assert not await MarkProbe(toy_sampler(rng, mark, key + 1, sampled), mark, key).proves_mark(expected=False)
        assert not await MarkProbe(toy_sampler(rng, mark, key + 1, []), mark, key).length_that_shows()
    assert len(sampled) < 1.1 * TRIALS


async def test_three_rounds_find_one_unmarked_engine_in_eight_and_never_fail_sound_ones():
    rng, mark = np.random.default_rng(0), Watermark(key="a")

    @cache
    def samples(count, key):
        return [marked(rng, count, 1.0, mark, key).tokens for _ in range(40)]

    def pool(unmarked_share):
        async def sample(count):
            return samples(count, 2 if rng.random() < unmarked_share else 1)[rng.integers(40)]

        return lambda: MarkProbe(sample, mark, 1).length_that_shows(first=20, later=80, shortest=32)

    sound, failing = pool(0), pool(1 / 8)
    assert all([await sound() for _ in range(100)])
    rounds_missed = [bool(await failing()) for _ in range(600)]
    assert np.mean(rounds_missed) ** 3 < 0.001


class CoinTosser:
    def __init__(self, mark, key, raw):
        self.tossing = mark, key, raw, np.random.default_rng(key)

    async def sample(self, tokens, fields):
        return Sample(prompt_token_ids=[7, 100, 101])

    async def complete(self, tokens, fields):
        choices = [coin_tosses(fields | {"max_tokens": tokens}, *self.tossing) for _ in range(fields["n"])]
        return msgspec.convert({"choices": choices}, Completion)


@pytest.mark.parametrize(("scheme", "width", "raw"), [("gumbel", 1, True), ("dual_key_gumbel", 4, False)])
async def test_the_dedup_scope_is_told_and_a_true_one_is_never_denied(scheme, width, raw):
    random.seed(0)
    found = Counter()
    for true in SCOPES:
        for declared in SCOPES:
            for key in range(12):
                mark = Watermark(key="a", scheme=scheme, context_width=width, dedup=declared)
                engine = CoinTosser(mark.model_copy(update={"dedup": true}), key, raw)
                verdict = await applied_dedup(engine, mark, key, raw=raw)
                found["right" if verdict == true else "untold" if verdict is None else "wrong"] += 1
    assert found["wrong"] == 0 and found["untold"] <= 5, found


def replies_until_suspected(rng, mark, true_key, most):
    evidence = TrafficEvidence()
    for count in range(1, most):
        evidence.add("a", summarise(marked(rng, 8, 0.5, mark, true_key), mark, 1), skewed=False)
        if evidence.suspects:
            return count
    return most


def test_replies_too_short_to_accuse_a_backend_alone_do_so_together_and_only_if_unmarked():
    rng, mark = np.random.default_rng(0), Watermark(key="a")
    unmarked = [replies_until_suspected(rng, mark, 2, 100) for _ in range(100)]
    assert 2 < np.median(unmarked) < 15 and max(unmarked) < 60
    assert replies_until_suspected(rng, mark, 1, 3000) == 3000


def test_one_lucky_reply_repeated_proves_nothing():
    rng, mark, evidence = np.random.default_rng(0), Watermark(key="a"), TrafficEvidence()
    summaries = [summarise(marked(rng, 8, 0.5, mark, 1), mark, 1) for _ in range(60)]
    lucky = max(summaries, key=lambda summary: summary.log_ratio)
    assert not any(evidence.add("a", lucky, skewed=False) for _ in range(100))
    assert any(evidence.add("a", summary, skewed=False) for summary in summaries)


@pytest.mark.parametrize(("low", "high", "number"), [(18.8, 21.2, 20), (6.58, 7.42, 7), (0.0437, 0.0515, 0.05)])
def test_a_measured_default_is_read_as_the_round_number_near_it(low, high, number):
    assert roundest(low, high) == number
