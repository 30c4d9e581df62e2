"""Windows and dedup, against their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_engine.contexts import MAX_HISTORY, NEVER, is_keyed, repeat_distances, scored_positions
from dandyroll_engine.kernels.cpu import Draw, draw
from dandyroll_engine.watermark import Watermark

texts, widths = st.lists(st.integers(0, 2), max_size=40), st.integers(1, 5)


def ints(tokens):
    return np.array(tokens, np.int64)


def contexts(tokens, width):
    """The full context of each position that has one."""
    return {at: tuple(tokens[at - width : at]) for at in range(width, len(tokens))}


@given(texts, widths)
def test_a_distance_leads_to_the_last_use_of_the_context(tokens, width):
    found = contexts(tokens, width)
    expected = [
        min((at - other for other in found if other < at and found[other] == found[at]), default=NEVER)
        for at in range(len(tokens))
    ]
    assert repeat_distances(ints(tokens), width).tolist() == expected


@given(texts, widths, st.booleans())
def test_each_context_is_scored_once(tokens, width, padded):
    found = contexts(tokens, width)
    firsts = {context: at for at, context in reversed(found.items())}
    expected = [at in firsts.values() if at >= width else padded for at in range(len(tokens))]
    assert scored_positions(ints(tokens), width, padded=padded).tolist() == expected


@given(texts, texts, widths, st.sampled_from(["none", "single_turn", "all"]))
def test_a_position_is_keyed_if_its_context_is_full_and_new_in_its_scope(prompt, output, width, dedup):
    searched = {"none": [], "single_turn": output, "all": prompt + output}[dedup]
    expected = len(output) >= width and tuple(output[-width:]) not in contexts(searched, width).values()
    assert is_keyed(ints(prompt), ints(output), width, dedup) == expected


@pytest.mark.parametrize(("distance", "keyed"), [(MAX_HISTORY, False), (MAX_HISTORY + 1, True)])
def test_generation_forgets_what_vllm_forgets(distance, keyed):
    history = np.arange(distance + 4) % distance
    assert is_keyed(history[:0], history, 4, "single_turn") == keyed
    assert is_keyed(history[:-4], history[-4:], 4, "all") == keyed


def test_dedup_breaks_a_loop():
    """After `1 +` a model goes on with `1` nine times in ten. A key that agrees once agrees for ever."""
    one, plus, two = range(3)
    after = {one: [-np.inf, 0, -np.inf], plus: [np.log(0.9), -np.inf, np.log(0.1)]}

    def never_ends(key, dedup):
        mark, tokens = Watermark(key="a", scheme="gumbel", dedup=dedup), [one, plus, one, plus]
        while len(tokens) < 300 and tokens[-1] != two:
            context = ints(tokens[-4:]) if is_keyed(ints([]), ints(tokens), 4, dedup) else None
            tokens += draw(np.array([after[tokens[-1]]]), [Draw(key + 1000, len(tokens), mark, key, context)]).tolist()
        return tokens[-1] != two

    assert sum(never_ends(key, "none") for key in range(50)) > 35
    assert sum(never_ends(key, "single_turn") for key in range(50)) == 0
