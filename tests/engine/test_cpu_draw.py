"""The CPU kernels, against the slow and obvious way."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from dandyroll_engine.kernels.cpu import Draw, draw, tournament, truncated
from dandyroll_engine.prf import dual_keys, text_words, uniforms
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import PARAMETERS, Watermark

KEY, CONTEXT = 2**63 + 7, np.array([5, 150_000, 0, 77])
P = np.array([0.5, 0.25, 0.12, 0.08, 0.04, 0.01])
LOGITS = np.log(P).astype(np.float32)
MARKS = {scheme: Watermark(key="a", scheme=scheme) for scheme in PARAMETERS}
HARD = Watermark(key="a", scheme="greenlist", hard=True)


def words_of(key, vocabulary):
    text = np.column_stack([np.tile(CONTEXT, (vocabulary, 1)), np.arange(vocabulary)]).ravel()
    return text_words(np.array([key], np.uint64), text, 4)[0, 4::5].copy()


def gumbel_max(logits, key):
    return np.argmax(logits - np.log(-np.log(uniforms(words_of(key, len(logits))).astype(np.float32))))


def counts(logits, rows):
    return np.bincount(draw(np.tile(logits, (len(rows), 1)), rows), minlength=len(logits))


def over_seeds(logits, mark, key=KEY, runs=4000):
    return counts(logits, [Draw(seed, 9, mark, key, CONTEXT) for seed in range(runs)])


def follows(observed, p):
    """Rare tokens are judged together."""
    common = p * observed.sum() > 5
    rare = stats.binomtest(observed[~common].sum(), observed.sum(), p[~common].sum()).pvalue
    expected = p[common] / p[common].sum() * observed[common].sum()
    return rare > 1e-4 and (common.sum() == 1 or stats.chisquare(observed[common], expected).pvalue > 1e-4)


@pytest.mark.parametrize("vocabulary", [1, 3, 255, 256, 1030, 20_001])
@pytest.mark.parametrize(("spread", "offset"), [(0, 0), (1, -50), (3, 0), (12, 0), (3, 3000), (3, 2**24)])
def test_skipping_never_changes_the_gumbel_winner(vocabulary, spread, offset):
    rng = np.random.default_rng(vocabulary)
    for key, masked in zip(range(KEY, KEY + 12), itertools.cycle([0, 0.9, 0.999])):
        logits = (offset + spread * rng.normal(size=vocabulary)).astype(np.float32)
        logits[rng.random(vocabulary) < masked] = -np.inf
        before = logits.copy()
        assert draw(logits[None], [Draw(1, 1, MARKS["gumbel"], key, CONTEXT)]) == gumbel_max(logits, key)
        assert np.array_equal(logits, before)


def test_the_second_key_draws_its_share():
    logits = np.zeros(500, np.float32)
    expected = np.zeros(500)
    expected[[gumbel_max(logits, key) for key in dual_keys(KEY)]] = 0.9, 0.1
    assert follows(over_seeds(logits, MARKS["dual_key_gumbel"]), expected)


def test_unmarked_and_unkeyed_rows_follow_the_distribution():
    assert follows(over_seeds(LOGITS, None), P)
    assert follows(counts(LOGITS, [Draw(-1, position, HARD, KEY, None) for position in range(4000)]), P)


@pytest.mark.parametrize("mark", [*MARKS.values(), HARD], ids=[*MARKS, "hard"])
def test_only_the_green_list_changes_the_distribution_over_keys(mark):
    keys = np.random.default_rng(0).integers(2**63, size=20_000).tolist()
    rows = [Draw(seed, 9, mark, key, CONTEXT) for seed, key in enumerate(keys)]
    assert follows(counts(LOGITS, rows), P) != mark.distorts


@pytest.mark.parametrize("key", range(12))
def test_green_tokens_are_favoured_and_a_hard_list_with_none_draws_as_usual(key):
    green = words_of(key, len(P)) < 2**30
    assert follows(over_seeds(LOGITS, MARKS["greenlist"], key, 1500), special.softmax(LOGITS + 2.0 * green))
    assert follows(over_seeds(LOGITS, HARD, key, 1500), P * green / (P @ green) if green.any() else P)


def test_a_hard_list_finds_a_green_token_however_unlikely():
    green = words_of(KEY, 2000) < 2**30
    logits = np.where(green, -np.inf, 0).astype(np.float32)
    logits[np.flatnonzero(green)[-1]] = -500
    assert draw(logits[None], [Draw(0, 0, HARD, KEY, CONTEXT)]) == np.flatnonzero(green)[-1]


def closed_form(p, words, layers):
    weights = p.astype(np.float32)
    tournament(weights, words, layers)
    return weights.astype(float) / weights.sum(dtype=float)


def g_values(words, layers):
    return words[:, None] >> (31 - np.arange(layers)) & 1


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("key", range(4))
def test_the_closed_form_is_a_literal_tournament(layers, key):
    p, words = np.array([0.6, 0.3, 0.1]), words_of(key, 3)
    g, wins = g_values(words, layers), np.zeros(3)
    for entrants in itertools.product(range(3), repeat=2**layers):
        left = entrants
        for layer in range(layers):  # on a tie the first wins, which is a fair coin, since the order is random
            left = [max(pair, key=lambda token: g[token, layer]) for pair in zip(left[::2], left[1::2], strict=True)]
        wins[left[0]] += p[list(entrants)].prod()
    assert closed_form(p, words, layers) == pytest.approx(wins, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 10, 11, 30, 32])
@pytest.mark.parametrize("vocabulary", [3000, 70_000])
def test_the_closed_form_is_that_of_transformers(layers, vocabulary):
    import torch
    from transformers import SynthIDTextWatermarkLogitsProcessor

    processor = SynthIDTextWatermarkLogitsProcessor(5, list(range(layers)), 16, 0, 16, torch.device("cpu"))
    logits, words = 2 * np.random.default_rng(layers).normal(size=vocabulary), words_of(layers, vocabulary)
    theirs = processor.update_scores(torch.tensor(logits)[None], torch.tensor(g_values(words, layers))[None])
    assert closed_form(np.exp(logits), words, layers) == pytest.approx(theirs[0].exp().numpy(), abs=1e-6)


def test_synthid_draws_from_the_closed_form():
    logits = np.full(1100, -np.inf, np.float32)
    logits[[3, 255, 256, 800, 1024, 1099]] = LOGITS
    mark = Watermark(key="a", scheme="synthid", layers=3)
    assert follows(over_seeds(logits, mark), closed_form(np.exp(logits), words_of(KEY, 1100), 3))


def test_a_row_does_not_depend_on_its_batch():
    logits = np.random.default_rng(0).normal(size=(7, 900))
    rows = [Draw(seed, 3, mark, KEY + seed, CONTEXT) for seed, mark in enumerate([*MARKS.values(), HARD, None])]
    rows.append(Draw(0, 3, HARD, KEY, CONTEXT, greedy=True))
    together = draw(logits, rows).tolist()
    assert together == [draw(values[None], [row])[0] for values, row in zip(logits, rows, strict=True)]
    assert together[-1] == logits[-1].argmax()


@pytest.mark.parametrize("mark", [*MARKS.values(), HARD, None])
def test_broken_logits_still_give_a_token(mark):
    logits = np.full((5, 600), -np.inf, np.float32)
    logits[1], logits[2], logits[2, 400], logits[3], logits[3, 300], logits[4, 599] = np.nan, np.nan, 1, 0, np.inf, 0
    tokens = draw(logits, [Draw(0, 0, mark, KEY, CONTEXT)] * 5)
    assert tokens[[0, 1, 2, 4]].tolist() == [0, 0, 400, 599]
    assert tokens[3] == 300 or mark == HARD


def test_a_greedy_row_takes_the_first_of_the_likeliest_and_never_nan():
    logits = np.zeros((1, 900), np.float32)
    logits[0, [3, 300]], logits[0, [310, 311, 800]] = np.nan, 2
    assert draw(logits, [Draw(0, 0, greedy=True)]) == 310


def test_a_row_prints_without_its_secrets():
    assert not any(str(secret) in repr(Draw(0, 0, HARD, KEY, CONTEXT)) for secret in (KEY, 150_000))


@given(
    st.integers(0, 1000),
    st.sampled_from([2, 300, 5000]),
    st.builds(
        Sampling,
        st.sampled_from([0.01, 0.7, 1.0, 30.0]),
        st.sampled_from([1e-9, 0.3, 0.95, 1.0]),
        st.sampled_from([0, 1, 7, 200, 10**6]),
        st.sampled_from([0.0, 0.05, 1.0]),
    ),
)
def test_truncation_keeps_what_sorting_keeps(seed, vocabulary, sampling):
    logits = 3 * np.random.default_rng(seed).standard_normal(vocabulary, np.float32)
    logits[1::7] = -np.inf
    scaled = logits / np.float32(sampling.temperature)
    order = np.argsort(-scaled)[: sampling.top_k or None]
    order = order[np.isfinite(scaled[order]) & (np.exp(scaled[order] - scaled.max(), dtype=float) >= sampling.min_p)]
    p = special.softmax(scaled[order].astype(float))
    kept = order[p.cumsum() - p < sampling.top_p] if sampling.top_p < 1 else order
    result = truncated(logits, sampling)
    assert np.flatnonzero(result > -np.inf).tolist() == sorted(kept)
    assert np.array_equal(result[kept], scaled[kept])
