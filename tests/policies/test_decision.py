import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_engine.sampling import Sampling
from dandyroll_policies.decision import UnmarkableError, Wish, acceptable_marks, decide
from dandyroll_policies.reasons import Reason
from dandyroll_policies.tenant import Policy

samplings = st.builds(
    Sampling,
    st.sampled_from([0, 0.01, 0.09, 0.1, 0.7, 2]),
    st.sampled_from([0.001, 0.1, 0.11, 1]),
    st.sampled_from([0, 1, 2, 50]),
    st.sampled_from([0, 0.1, 0.9, 1]),
)
wishes = st.builds(Wish, samplings, st.integers(1, 3), st.booleans(), st.booleans())


def policy(**fields):
    return Policy.model_validate({"watermark": {"key": "a-2"}} | fields)


def decided(policy, wish):
    return decide(policy, acceptable_marks(policy, wish.opt_out)[0], wish)


@pytest.mark.parametrize(
    ("wish", "warning"),
    [
        (Wish(Sampling(temperature=0)), "temperature-zero"),
        (Wish(Sampling(temperature=0.05)), "near-greedy"),
        (Wish(Sampling(top_p=0.01)), "near-greedy"),
        (Wish(Sampling(min_p=0.95)), "near-greedy"),
        (Wish(Sampling(top_k=1)), "top-k-one"),
        (Wish(Sampling(), beam_search=True), "beam-search"),
    ],
)
def test_an_unmarkable_request_follows_the_policy(wish, warning):
    warned = decided(policy(), wish)
    assert (warned.state, warned.reasons.labels, warned.changes) == ("bypassed", [warning], {})
    raised = decided(policy(unmarkable="raise_temperature"), wish)
    assert (raised.state, raised.reasons.labels) == ("on", [warning, "temperature-raised"])
    with pytest.raises(UnmarkableError, match=warning):
        decided(policy(unmarkable="reject"), wish)


@given(wishes)
def test_what_was_raised_is_markable(wish):
    raised = decided(policy(unmarkable="raise_temperature"), wish)
    again = Wish(raised.sampling, beam_search=raised.changes.get("use_beam_search", wish.beam_search))
    assert decided(policy(unmarkable="reject"), again).changes == {}


@given(wishes, st.sampled_from(["warn", "raise_temperature"]))
def test_by_default_no_wish_turns_the_mark_off_or_bypasses_it_in_silence(wish, unmarkable):
    decision = decided(policy(unmarkable=unmarkable), wish)
    assert decision.mark.key == "a-2"
    assert decision.state == "on" or decision.reasons
    assert (Reason.OPT_OUT_DENIED in decision.reasons) == wish.opt_out


@given(wishes)
def test_off_and_an_allowed_opt_out_change_nothing(wish):
    assert decided(policy(watermark="off", unmarkable="reject"), wish) == ("off", None, 0, wish.sampling, {})
    opted = decided(policy(allow_opt_out=True, unmarkable="reject"), wish._replace(opt_out=True))
    assert (opted.state, opted.reasons) == ("off", Reason.OPTED_OUT)


@pytest.mark.parametrize(("scheme", "warned"), [("gumbel", True), ("dual_key_gumbel", False), ("synthid", False)])
def test_several_choices_under_a_single_key_get_a_warning(scheme, warned):
    decision = decided(policy(watermark={"key": "a", "scheme": scheme}), Wish(Sampling(), choices=2))
    assert (Reason.IDENTICAL_CHOICES in decision.reasons) == warned


def test_a_previous_key_comes_second_and_is_flagged():
    rotating = policy(previous_keys=["a-1"])
    current, previous = acceptable_marks(rotating, False)
    assert (current.key, previous.key) == ("a-2", "a-1")
    assert decide(rotating, previous, Wish(Sampling())).reasons == Reason.PREVIOUS_KEY
