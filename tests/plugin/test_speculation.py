"""The plugin in a real vLLM that drafts n-grams, and engines that it must refuse."""

import numpy as np
import pytest

from dandyroll_engine.sampling import NEAR_TIES_TEMPERATURE, NEAR_TIES_XARG, near_ties_sampling
from dandyroll_engine.watermark import Watermark
from dandyroll_harness.plugin_engine import (
    KEYS,
    MARKS,
    NGRAM_DRAFTS,
    assert_drawn_under,
    body,
    complete,
    distributions,
    drafts_so_far,
    plugin_engine,
    redrawn,
)
from dandyroll_harness.processes import wait_until

pytestmark = pytest.mark.vllm

REPETITIVE = {"prompt": "red fish, blue fish, red fish, blue fish, red fish, blue", "temperature": 0.7}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Without the middleware, so that a bad request gets as far as the worker."""
    with plugin_engine(tmp_path_factory.mktemp("engine"), NGRAM_DRAFTS, without="--middleware") as server:
        yield server


def test_every_token_is_the_one_that_the_mark_picks_without_drafts(engine):
    marks = [*MARKS, Watermark(key="cask-1", scheme="gumbel", context_width=1)]
    before = drafts_so_far(engine)
    choices = complete(engine, *(body(mark, max_tokens=14, **REPETITIVE) for mark in marks))
    for choice, mark in zip(choices, marks, strict=True):
        assert_drawn_under(choice, mark)
    proposed, accepted = drafts_so_far(engine) - before
    assert 5 <= accepted < proposed


def test_marked_and_unmarked_requests_share_a_step_with_drafts(engine):
    marked, greedy = complete(
        engine, body(MARKS[3], max_tokens=10, **REPETITIVE), body(max_tokens=16, **REPETITIVE | {"temperature": 0})
    )
    assert_drawn_under(marked, MARKS[3])
    assert greedy["token_ids"] == distributions(greedy).argmax(axis=1).tolist()


def test_near_ties_holds_under_every_scheme_in_steps_with_drafts(engine):
    requests = [body(mark, max_tokens=12, **REPETITIVE | near_ties_sampling(1.4)._asdict()) for mark in MARKS]
    for request in requests:
        request["vllm_xargs"][NEAR_TIES_XARG], request["top_k"] = 1, 12
    before, others_taken = drafts_so_far(engine), 0
    for choice, mark in zip(complete(engine, *requests), MARKS, strict=True):
        logprobs, (drawn, keyed) = distributions(choice), redrawn(choice, mark, KEYS[mark.key])
        assert choice["token_ids"] == np.where(keyed, drawn, logprobs.argmax(axis=1)).tolist(), mark
        gaps = (logprobs.max(axis=1, keepdims=True) - logprobs)[np.isfinite(logprobs)] * NEAR_TIES_TEMPERATURE
        assert gaps.max() <= 1.4 + 1e-3
        others_taken += np.count_nonzero(choice["token_ids"] != logprobs.argmax(axis=1))
    assert others_taken and (drafts_so_far(engine) - before)[1] >= 5


def test_a_worker_without_the_key_ends_that_request_with_no_text(engine):
    unknown = Watermark(key="nobody-1")
    refused, insistent, sound = complete(
        engine,
        body(unknown, ignore_eos=False, logprobs=None),
        body(unknown, max_tokens=3, min_tokens=3, logprobs=None),
        body(MARKS[3], max_tokens=3),
    )
    assert refused["text"] == insistent["text"] == ""
    assert_drawn_under(sound, MARKS[3])
    wait_until(lambda: "nobody-1.key: No such file" in engine.log.read_text())


def test_a_method_that_keeps_wrong_drafts_is_refused_at_start_up(tmp_path):
    flag = NGRAM_DRAFTS.replace("}", ',"rejection_sample_method":"synthetic","synthetic_acceptance_length":2}')
    with pytest.raises(AssertionError, match="vLLM exited"), plugin_engine(tmp_path, flag):
        pass
    assert (
        "cannot mark this engine's output: rejection_sample_method='synthetic'" in (tmp_path / "vllm.log").read_text()
    )
