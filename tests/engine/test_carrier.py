"""A response's summary: its accounting, and its tests and forecasts as statistics."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from scipy import stats

from dandyroll_engine.carrier import summarise
from dandyroll_engine.carrier.p_values import text_test
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, FATES, LEVEL, PARTS
from dandyroll_engine.watermark import PARAMETERS, Watermark
from dandyroll_harness import toy_model
from dandyroll_harness.toy_model import CODE, STORY, as_generation

MARKS = {scheme: Watermark(key="a", scheme=scheme) for scheme in PARAMETERS}
MARKS["hard"] = Watermark(key="a", scheme="greenlist", hard=True)
GUMBEL = MARKS["gumbel"]
RIGID = 0.01

every_scheme = pytest.mark.parametrize("name", MARKS)


def at_most(count, trials, rate):
    return stats.binomtest(int(count), trials, rate, alternative="greater").pvalue > 1e-3


@cache
def marked_summaries(name, length, freedom, choices=12, texts=600):
    """With only the likeliest `choices` tokens left at each position, and top-p at 0.95."""
    rng, summaries = np.random.default_rng(length), []
    for key in range(texts):
        p = -np.sort(-toy_model.toy_distributions(rng, length, freedom))[:, :choices]
        p = np.where(p.cumsum(axis=1) - p < 0.95, p, 0)
        with np.errstate(divide="ignore"):
            text = toy_model.redrawn(rng, np.log(p / p.sum(axis=1, keepdims=True)), MARKS[name], key)
        summaries.append(summarise(text, MARKS[name], key))
    return summaries


@every_scheme
@pytest.mark.parametrize(("length", "freedom"), [(12, STORY), (60, RIGID), (200, CODE), (200, STORY)])
def test_unmarked_text_is_called_marked_at_most_once_in_a_hundred(name, length, freedom):
    rng = np.random.default_rng(length)
    texts = [toy_model.unmarked(rng, length, freedom) for _ in range(60)]
    summaries = [summarise(text, MARKS[name], key) for text in texts for key in range(100)]
    assert at_most(sum(summary.finding == "marked" for summary in summaries), len(summaries), LEVEL)
    for p_values in np.array([summary.p_values[0] for summary in summaries]).T:
        assert at_most((p_values <= LEVEL).sum(), len(summaries), LEVEL)


@every_scheme
@pytest.mark.parametrize(("scored", "logprob"), [(1, -7.0), (3, -12.0), (6, -0.5), (12, -12.0), (16, -1.0)])
def test_a_few_equally_likely_tokens_do_not_fool_it(name, scored, logprob):
    text = as_generation(np.arange(4 + scored), np.full(4 + scored, logprob))
    findings = [summarise(text, MARKS[name], key).finding for key in range(5000)]
    assert at_most(findings.count("marked"), len(findings), LEVEL)


@every_scheme
@pytest.mark.parametrize(("length", "freedom"), [(30, STORY), (100, CODE)])
def test_forecasts_are_close_to_the_observed_rates(name, length, freedom):
    summaries = marked_summaries(name, length, freedom)
    levels = LEVEL / np.array(CANDIDATES)
    observed = np.mean([summary.p_values[0, :, None] <= levels for summary in summaries], axis=0)
    forecast = np.mean([summary.forecasts[0] for summary in summaries], axis=0)
    if name == "hard":  # its strength rests on how many rivals truncation left, and the toy has more than a real model
        assert forecast[:, 0] == pytest.approx(observed[:, 0], abs=0.12)
    else:
        assert forecast == pytest.approx(observed, abs=0.08)


@every_scheme
def test_the_informed_test_finds_what_the_text_only_test_misses(name):
    text, informed = np.mean([summary.p_values[0] <= LEVEL for summary in marked_summaries(name, 100, CODE)], axis=0)
    assert informed > text + 0.3


@every_scheme
def test_marked_text_is_not_called_missing(name):
    cases = [(30, STORY), (100, CODE), (60, RIGID), (100, STORY, 2)]
    findings = Counter(summary.finding for case in cases for summary in marked_summaries(name, *case))
    assert at_most(findings["missing"], findings.total(), 0.001)


@every_scheme
def test_the_odds_against_marked_text_average_about_one_at_most(name):
    """The report calls an incident on their mean."""
    for case in [(30, STORY), (100, CODE), (60, RIGID), (100, STORY, 2)]:
        assert np.mean([np.exp(-summary.log_ratio) for summary in marked_summaries(name, *case)]) < 1.5


@every_scheme
def test_a_story_is_marked_under_its_key_and_missing_under_another(name):
    rng, mark = np.random.default_rng(0), MARKS[name]
    texts = [toy_model.marked(rng, 400, STORY, mark, key) for key in range(20)]
    assert {summarise(text, mark, key).finding for key, text in enumerate(texts)} == {"marked"}
    assert sum(summarise(text, mark, 2**64 - 1).finding == "missing" for text in texts) >= 18


@every_scheme
@pytest.mark.parametrize("length", [0, 1, 4, 5, 300])
@pytest.mark.parametrize("logprob", [0.0, np.nan])
def test_text_without_known_entropy_is_weak(name, length, logprob):
    summary = summarise(as_generation(np.arange(length), np.full(length, logprob)), MARKS[name], 1)
    assert (summary.finding, summary.nats[0]) == ("weak", 0)
    assert (summary.forecasts < 0.02).all()
    assert np.isfinite(summary.p_values).all()


@every_scheme
def test_each_part_is_scored_as_if_it_stood_alone(name):
    rng, mark = np.random.default_rng(0), MARKS[name]
    tokens, logprobs = rng.integers(5, size=300), -rng.exponential(size=300)
    summary = summarise(as_generation(tokens, logprobs)._replace(answer_start=80, answer_end=260), mark, 1)
    spans = {"all": slice(300), "answer": slice(80, 260), "reasoning": slice(80), "tool": slice(260, 300)}
    for view, part in enumerate(PARTS):
        alone = text_test(tokens[spans[part]], scheme_of(mark), 1, 4)
        assert (summary.tokens[view], summary.scored[view]) == (len(tokens[spans[part]]), alone.scored_tokens)
        assert summary.p_values[view, 0] == pytest.approx(alone.p_value)


def test_a_checkpoint_is_the_summary_of_the_answer_so_far():
    text = toy_model.marked(np.random.default_rng(0), 150, STORY, GUMBEL, 1)
    summary = summarise(text, GUMBEL, 1)
    assert summary.scored[len(PARTS) :].tolist() == [count if count < 150 else 0 for count in CHECKPOINTS]
    for view in np.flatnonzero(summary.scored)[2:]:
        end = summary.tokens[view]
        short = summarise(as_generation(text.tokens[:end], text.logprobs[:end]), GUMBEL, 1)
        for field in ("scored", "nats", "p_values", "forecasts"):
            assert getattr(summary, field)[view] == pytest.approx(getattr(short, field)[0])


def test_every_token_has_one_fate_and_only_keyed_ones_carry():
    mark = Watermark(key="a", scheme="gumbel", context_width=1)
    text = as_generation([1, 2, 3, 1, 4, 5, 6], [-1, -2, np.nan, -0.03, -8, -0.7, 0])
    summary = summarise(text, mark, 1)
    fates = {"reasoning": 0, "opening": 1, "repeated": 1, "unknown": 1, "certain": 2, "carrying": 2}
    assert dict(zip(FATES, summary.fates, strict=True)) == fates
    assert summary.nats[0] == pytest.approx(2.73)
    assert summary.histogram.tolist() == [1, 1, 0, 0, 1, 1, 1, 1]
    thought = summarise(text._replace(answer_start=5), mark, 1)
    assert (thought.fates.tolist(), thought.repeated) == ([5, 0, 0, 0, 1, 1], 1)


@pytest.mark.parametrize(("dedup", "carrying"), [("none", 16), ("single_turn", 16), ("all", 9)])
def test_only_the_scope_all_loses_the_contexts_of_the_prompt(dedup, carrying):
    text = as_generation(np.arange(20), np.full(20, -1.0))._replace(prompt=np.arange(10))
    summary = summarise(text, Watermark(key="a", dedup=dedup), 1)
    assert (summary.scored[0], summary.nats[0], summary.repeated) == (16, carrying, 16 - carrying)


def test_a_repeated_passage_is_not_new_evidence():
    text = toy_model.unmarked(np.random.default_rng(0), 30, STORY)
    twice, often = (summarise(as_generation(*(np.tile(part, n) for part in text[:2])), GUMBEL, 1) for n in (2, 50))
    assert np.array_equal(twice.p_values[0], often.p_values[0])
