"""Records of a stock backend that decodes with drafts."""

import numpy as np
import pytest

from dandyroll_engine.carrier import summarise
from dandyroll_engine.summary import LEVEL
from dandyroll_engine.watermark import Watermark
from dandyroll_harness.stock_speculation import response, worsened
from dandyroll_harness.toy_model import CODE, STORY, toy_distributions, unmarked

DUAL_KEY, GUMBEL = Watermark(key="key", scheme="dual_key_gumbel"), Watermark(key="key", scheme="gumbel")
DRAFTERS = {"exact": (0, 1), "good": (0.7, 1), "overconfident": (0.7, 4), "poor": (3, 1)}


def responses(count, length, freedom, drafter, mark, drafts=4):
    rng = np.random.default_rng(0)
    for key in range(count):
        target = toy_distributions(rng, length, freedom)
        yield response(rng, target, worsened(rng, target, *DRAFTERS[drafter]), drafts, mark, key), mark, key


def share(finding, texts, speculative):
    return np.mean([summarise(*text, speculative=speculative).finding == finding for text in texts])


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_marked_responses_are_found(drafter):
    assert share("marked", responses(200, 200, STORY, drafter, DUAL_KEY), True) > 0.95


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize(("mark", "speculative"), [(DUAL_KEY, True), (DUAL_KEY, None), (GUMBEL, True)])
def test_at_most_one_in_a_thousand_is_called_missing(drafter, mark, speculative):
    assert share("missing", responses(1000, 150, CODE * 2, drafter, mark), speculative) <= 0.001


def test_the_ordinary_reading_would_raise_false_alarms():
    assert share("missing", responses(300, 150, CODE * 2, "overconfident", DUAL_KEY), False) > 0.05


@pytest.mark.parametrize("speculative", [True, None])
def test_unmarked_text_is_missing_and_seldom_marked(speculative):
    rng = np.random.default_rng(1)
    assert share("marked", [(unmarked(rng, 60, STORY), DUAL_KEY, key) for key in range(5000)], speculative) < LEVEL
    assert share("missing", [(unmarked(rng, 200, STORY), DUAL_KEY, key) for key in range(200)], speculative) > 0.95


@pytest.mark.parametrize("mark", [DUAL_KEY, GUMBEL])
def test_forecasts_are_near_for_a_good_drafter(mark):
    """No closer, as a forecast cannot know the drafter."""
    summaries = [summarise(*text, speculative=True) for text in responses(1000, 80, CODE, "good", mark, drafts=3)]
    forecast = np.mean([summary.forecasts[0, :, 0] for summary in summaries], axis=0)
    found = np.mean([summary.p_values[0] <= LEVEL for summary in summaries], axis=0)
    assert 0.2 < found[1] < 0.95 and forecast == pytest.approx(found, abs=0.2)


def test_the_text_only_p_value_is_the_same_on_every_reading():
    (text,) = responses(1, 100, STORY, "good", DUAL_KEY)
    assert len({summarise(*text, speculative=speculative).p_values[0, 0] for speculative in (True, None, False)}) == 1
