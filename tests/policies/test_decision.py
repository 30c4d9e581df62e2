import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_engine.sampling import Sampling
from dandyroll_policies.decision import Intent, UnmarkableError, Warnings, acceptable_marks, decide
from dandyroll_policies.tenant import Policy

samplings = st.builds(
    Sampling,
    st.sampled_from([0, 0.01, 0.09, 0.1, 0.7, 2]),
    st.sampled_from([0.001, 0.1, 0.11, 1]),
    st.sampled_from([0, 1, 2, 50]),
    st.sampled_from([0, 0.1, 0.9, 1]),
)
wishes = st.builds(Intent, samplings, st.integers(1, 3), st.booleans(), st.booleans())


def policy(**fields):
    return Policy.model_validate({"watermark": {"key": "a-2"}} | fields)


def decided(policy, intent):
    return decide(policy, acceptable_marks(policy, intent.opt_out)[0], intent)


@pytest.mark.parametrize(
    ("intent", "warning"),
    [
        (Intent(Sampling(temperature=0)), "temperature-zero"),
        (Intent(Sampling(temperature=0.05)), "near-greedy"),
        (Intent(Sampling(top_p=0.01)), "near-greedy"),
        (Intent(Sampling(min_p=0.95)), "near-greedy"),
        (Intent(Sampling(top_k=1)), "top-k-one"),
        (Intent(Sampling(), beam_search=True), "beam-search"),
    ],
)
def test_an_unmarkable_request_follows_the_policy(intent, warning):
    warned = decided(policy(), intent)
    assert (warned.state, warned.warnings.labels, warned.changes) == ("bypassed", [warning], {})
    raised = decided(policy(unmarkable="raise_temperature"), intent)
    assert (raised.state, raised.warnings.labels) == ("on", [warning, "temperature-raised"])
    tied = decided(policy(unmarkable="near_ties"), intent)
    assert (tied.state, tied.warnings.labels) == ("on", [warning, "near-ties"])
    with pytest.raises(UnmarkableError, match=warning):
        decided(policy(unmarkable="reject"), intent)


@given(wishes, st.sampled_from(["raise_temperature", "near_ties"]), st.sampled_from([0.005, 0.1, 0.4, 1]))
def test_what_was_changed_is_markable_and_no_colder(intent, unmarkable, below):
    raised = decided(policy(unmarkable=unmarkable, unmarkable_below=below), intent)
    assert raised.sampling.temperature >= intent.sampling.temperature
    again = Intent(raised.sampling, beam_search=raised.changes.get("use_beam_search", intent.beam_search))
    assert decided(policy(unmarkable="reject", unmarkable_below=below), again).changes == {}


@given(wishes, st.floats(0.2, 3))
def test_near_ties_leaves_exactly_the_tokens_within_the_margin(intent, margin):
    decision = decided(policy(unmarkable="near_ties", tie_margin=margin), intent)
    if Warnings.NEAR_TIES in decision.warnings:
        temperature, top_p, top_k, min_p = (decision.changes[name] for name in Sampling._fields)
        assert (top_p, top_k, -temperature * math.log(min_p)) == (1, 0, pytest.approx(margin))
        assert decision.sampling == (temperature, top_p, top_k, min_p) and "seed" in decision.changes
    else:
        assert (decision.sampling, decision.changes) == (intent.sampling, {})


@pytest.mark.parametrize("unmarkable", ["warn", "raise_temperature", "near_ties"])
def test_the_policy_says_which_temperatures_count_as_near_greedy(unmarkable):
    cautious = policy(unmarkable=unmarkable, unmarkable_below=0.4)
    assert Warnings.NEAR_GREEDY in decided(cautious, Intent(Sampling(0.3))).warnings
    assert not decided(cautious, Intent(Sampling(0.4))).warnings
    assert not decided(policy(unmarkable=unmarkable), Intent(Sampling(0.3))).warnings


def test_a_scoring_request_is_marked_instead_of_refused():
    decision = decided(policy(unmarkable="reject"), Intent(Sampling(0), scoring=True))
    assert (decision.state, decision.changes) == ("on", {"temperature": 0.7})


def test_a_refusal_names_the_lowest_temperature_that_the_policy_takes():
    with pytest.raises(UnmarkableError, match=r"at least 0\.4"):
        decided(policy(unmarkable="reject", unmarkable_below=0.4), Intent(Sampling(0.3)))


@given(wishes, st.sampled_from(["warn", "raise_temperature", "near_ties"]))
def test_by_default_no_wish_turns_the_mark_off_or_bypasses_it_in_silence(intent, unmarkable):
    decision = decided(policy(unmarkable=unmarkable), intent)
    assert decision.mark.key == "a-2"
    assert decision.state == "on" or decision.warnings
    assert (Warnings.OPT_OUT_DENIED in decision.warnings) == intent.opt_out


@given(wishes)
def test_off_and_an_allowed_opt_out_change_nothing(intent):
    assert decided(policy(watermark="off", unmarkable="reject"), intent) == ("off", None, 0, intent.sampling, {})
    opted = decided(policy(allow_opt_out=True, unmarkable="reject"), intent._replace(opt_out=True))
    assert (opted.state, opted.warnings) == ("off", Warnings.OPTED_OUT)


@pytest.mark.parametrize(("scheme", "warned"), [("gumbel", True), ("dual_key_gumbel", False), ("synthid", False)])
def test_several_choices_under_a_single_key_get_a_warning(scheme, warned):
    decision = decided(policy(watermark={"key": "a", "scheme": scheme}), Intent(Sampling(), choices=2))
    assert (Warnings.IDENTICAL_CHOICES in decision.warnings) == warned


def test_a_previous_key_comes_second_and_is_flagged():
    rotating = policy(previous_keys=["a-1"])
    current, previous = acceptable_marks(rotating, False)
    assert (current.key, previous.key) == ("a-2", "a-1")
    assert decide(rotating, previous, Intent(Sampling())).warnings == Warnings.PREVIOUS_KEY
