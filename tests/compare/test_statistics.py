import numpy as np
import pytest

from dandyroll_gateway.compare import metrics
from dandyroll_gateway.compare.inputs import CompareError, user_message
from dandyroll_gateway.compare.report import as_html
from dandyroll_gateway.compare.run import Comparison, Journal, PolicyResult, Trial, _settings, _trial_names
from dandyroll_gateway.compare.statistics import change_of_share, estimates, mean_of, recommend
from dandyroll_gateway.compare.trials import Options
from dandyroll_policies.tenant import Policy

WORDS = " ".join(f"peace{number}" for number in range(120))


@pytest.mark.parametrize("count", [5, 40])
def test_the_interval_of_a_mean_holds_it_95_times_in_100(count):
    samples = np.random.default_rng(0).normal(3, 2, (1500, count))
    assert np.mean([(it := mean_of(row.tolist())).low <= 3 <= it.high for row in samples]) == pytest.approx(
        0.95, abs=0.02
    )


@pytest.mark.parametrize(("gained", "lost"), [(0.01, 0.05), (0.1, 0.1), (0.5, 0.05)])
def test_the_interval_of_a_change_in_a_share_holds_it_even_when_changes_are_rare(gained, lost):
    samples = np.random.default_rng(0).choice([1, -1, 0], (1500, 30), p=[gained, lost, 1 - gained - lost])
    assert np.mean([(it := change_of_share(row.tolist())).low <= gained - lost <= it.high for row in samples]) > 0.93


def test_a_cost_is_paired_by_prompt_and_a_refused_prompt_drops_out():
    unmarked = [{"tokens": 10}, {"tokens": 500}, {"tokens": 90}]
    result = estimates({"unmarked": unmarked, "other": [{"tokens": 12}, {"refused": 1.0}, {"tokens": 92}]})
    change = result["other"]["tokens"].change
    assert (change.prompts, change.mean, change.low, change.high) == (2, 2, 2, 2)
    assert result["unmarked"]["tokens"].change is None and "right" not in result["other"]


@pytest.mark.parametrize(
    ("reply", "expected", "right"),
    [
        ("It is  NEW\nYork.", ["Paris", "new york"], True),
        ("Parisian", ["Paris"], False),
        ("12 times 100 is 1,200.", [1200], True),
        ("12 times 100 is 1,200.", [12], False),
        ("x = -0.50", [-0.5], True),
        ("See 3-4", [4], True),
        ("None.", [0], False),
    ],
)
def test_an_expected_answer_is_whole_words_or_the_last_number(reply, expected, right):
    assert metrics.is_right(reply, expected) == right


def test_repetition_and_variety_run_from_none_to_all():
    fresh = list(range(100))
    assert metrics.repetition(fresh) == metrics.repetition([1]) == metrics.variety([fresh, fresh]) == 0
    assert metrics.repetition([1, 2] * 50) > 0.95 and metrics.variety([fresh, fresh[::-1]]) == 1


@pytest.mark.parametrize(("edit", "count"), [(metrics.replaced, 12), (metrics.with_look_alikes, 40)])
def test_an_edit_changes_its_share_of_the_words(edit, count):
    assert sum(map(str.__ne__, WORDS.split(), edit(WORDS).split())) == count
    assert edit("") == "" and edit("a a a a a a a a a a")


def test_a_cut_keeps_the_middle_and_a_copy_loses_its_markdown():
    assert metrics.cut(WORDS).split() == WORDS.split()[30:90]
    page = "## It's **so**\n1. \"one\"\n```python\nx = '**'\n```\nEnd"
    assert metrics.copied(page) == "It\u2019s so\n\u201cone\u201d\nx = '**'\n\nEnd"


def test_a_journal_survives_half_a_line_and_overwrites_no_other_file(tmp_path):
    Journal(path := tmp_path / "journal", fresh=False).add(Trial("a", {"found": 1}))
    path.write_bytes(path.read_bytes() + b'\n{"name":"b","val')
    Journal(path, fresh=False).add(Trial("c", {"found": 0}))
    assert list(Journal(path, fresh=False).trials) == ["a", "c"]
    assert not Journal(path, fresh=True).trials
    path.write_text("my notes")
    with pytest.raises(CompareError, match="not a journal"):
        Journal(path, fresh=True)
    assert path.read_text() == "my notes"


def test_a_trial_has_the_name_that_version_0_3_gave_it_so_that_its_journals_resume():
    policy = Policy.model_validate({"watermark": {"key": "a-1"}})
    setup = (
        "m",
        False,
        Options(2, 0.001, True, ("English", "German")),
        _settings(policy),
        policy.watermark,
        "fingerprint",
    )
    name = "6445d2b6c60a1e5c86295df250be8b65"
    assert list(_trial_names(setup, [user_message("line 1", "Why?")] * 2)) == [f"{name}-1", f"{name}-2"]


def trials(count, found, **values):
    """Trials in which the first `found` share of the replies is found."""
    return [{"found": float(index < found * count), "refused": 0.0} | values for index in range(count)]


def recommended(count, present, **variants):
    unmarked = trials(count, 0, right=1.0, logprob=-0.5, logprob_hotter=-0.9)
    return recommend({"unmarked": unmarked, "present policy": present} | variants, ["present policy", *variants])


def test_the_policy_that_traces_most_is_recommended_unless_it_does_harm():
    advice = recommended(
        40,
        trials(40, 0.1, right=1.0, logprob=-0.5),
        gentle=trials(40, 0.7, right=1.0, logprob=-0.7),
        wrong=trials(40, 1, right=0.0, logprob=-0.7),
        odd=trials(40, 1, right=1.0, logprob=-2.0),
        refusing=[{"refused": 1.0}] * 40,
    )
    assert (advice.policy, advice.rival, advice.prompts_needed) == ("gentle", "present policy", None)
    assert advice.harms == {"wrong": ["right"], "odd": ["logprob"], "refusing": ["refused"]}


def test_a_gain_within_chance_keeps_the_present_policy_and_the_prompts_asked_for_settle_it():
    few = recommended(10, trials(10, 0.4), better=trials(10, 0.6))
    assert few.policy == "present policy" and few.prompts_needed > 10
    more = recommended(count := few.prompts_needed, trials(count, 0.4), better=trials(count, 0.6))
    assert (more.policy, more.prompts_needed) == ("better", None)


def test_a_policy_that_is_no_better_is_seldom_recommended():
    rng = np.random.default_rng(0)

    def drawn():
        return [{"found": float(found)} for found in rng.random(30) < 0.5]

    assert np.mean([recommended(30, drawn(), same=drawn()).policy == "same" for _ in range(200)]) < 0.06


@pytest.mark.parametrize(
    ("variant", "sentences"),
    [
        (
            trials(40, 0.8, logprob=-0.7),
            ["Change to", "80% of replies can be traced, against 0%", "18% less likely", "33% less likely", "Yes, for"],
        ),
        (trials(40, 0.1, logprob=-0.7), ["Keep the present policy for now", "that gain could be chance", "No: run"]),
        (trials(40, 1, logprob=-2.0), ["Keep the present policy.", "Ruled out", "more than a higher temperature"]),
    ],
)
def test_the_page_opens_with_the_choice_and_its_cost_in_plain_words(variant, sentences):
    unmarked = trials(40, 0, logprob=-0.5, logprob_hotter=-0.9, cut_off=1.0)
    values = {"unmarked": unmarked, "present policy": trials(40, 0, logprob=-0.5), "other": variant}
    results = [PolicyResult(name, {"unmarkable": "warn"}, own) for name, own in estimates(values).items()]
    page = as_html(Comparison("acme", "m", 40, 1, 0.001, [0], [80], recommend(values, list(values)[1:]), results, []))
    always = ["at temperature 0.", "limited to 80 tokens", "100% were cut off", "also try", "was not measured"]
    assert [sentence for sentence in sentences + always if sentence not in page.partition("For engineers")[0]] == []
