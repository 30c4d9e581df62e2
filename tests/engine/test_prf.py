"""Compatibility with vLLM, against values that its own code produced."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_engine.carrier.p_values import text_test
from dandyroll_engine.prf import PADDING, context_state, text_words, token_word, uniforms
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import Watermark

VECTORS = json.loads((Path(__file__).parents[1] / "data/vllm-vectors.json").read_text())


def word(key, context, token):
    state = tuple(map(np.uint32, context_state(np.uint64(key), np.array(context))))
    return token_word(np.uint64(key), state, token)


@pytest.mark.parametrize("case", VECTORS["prf"])
def test_uniforms_equal_vllms_bit_for_bit(case):
    words = np.array([word(int(case["key"]), case["context"], token) for token in case["tokens"]], np.uint32)
    assert uniforms(words).tolist() == case["uniforms"]


@pytest.mark.parametrize("case", VECTORS["detect"])
def test_the_text_only_test_equals_vllms_detector(case):
    scheme = scheme_of(Watermark(key="a", scheme=case["scheme"], alpha=case.get("alpha", 0.1)))
    result = text_test(np.array(case["token_ids"]), scheme, int(case["key"]), case["context_width"], padded=True)
    assert result.scored_tokens == case["scored"]
    assert result.score == pytest.approx(case["score"], rel=1e-9)
    if case["scheme"] == "gumbel":  # for two keys vLLM approximates the tail, and we do not
        assert result.p_value == pytest.approx(case["p_value"], rel=1e-9, abs=0)


def test_uniforms_stay_inside_the_open_interval():
    least, most = uniforms(np.array([0, 2**32 - 1], np.uint32))
    assert 0 < least < most < 1


@given(st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=3), st.lists(st.integers(0, 2**18)), st.integers(1, 16))
def test_the_words_of_a_text_are_those_of_its_tokens_one_by_one(keys, tokens, width):
    padded = [PADDING] * width + tokens
    expected = [[word(key, padded[at : at + width], token) for at, token in enumerate(tokens)] for key in keys]
    assert text_words(np.array(keys, np.uint64), np.array(tokens, np.int64), width).tolist() == expected
