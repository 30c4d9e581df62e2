from hypothesis import given
from hypothesis import strategies as st

from dandyroll_policies.tenant import Limits
from dandyroll_policies.usage import SILENCE, LimitUsage, allowances, total


@given(st.integers(1, 50), st.integers(0, 80), st.integers(0, 80), st.floats(0, 59.9))
def test_there_is_room_after_the_wait_and_none_before(limit, previous, current, second):
    limits, used = Limits(requests_per_minute=limit), LimitUsage(600 + second, (previous, current))
    (allowance,) = allowances(limits, used)

    def remaining_after(seconds):
        return allowances(limits, used.at(used.as_of + seconds))[0].remaining

    assert remaining_after(allowance.wait + 0.01) >= 1
    assert allowance.wait < 0.01 or remaining_after(allowance.wait - 0.01) < 1
    assert remaining_after(allowance.reset + 0.01) == limit


def test_a_client_that_never_pauses_gets_its_limit_a_minute():
    limits, used, admitted = Limits(requests_per_minute=30), LimitUsage(), 0
    for tenth in range(6000):
        used = used.at(6000 + tenth / 10)
        if allowances(limits, used)[0].remaining >= 1:
            used, admitted = used.plus(requests=1), admitted + 1
    assert 285 <= admitted <= 300


def test_a_silent_worker_keeps_its_count_but_loses_its_slots():
    shares = [LimitUsage(600, (0, 5), in_flight=3), LimitUsage(600 + SILENCE, (0, 1), in_flight=1)]
    used = total(shares, 601 + SILENCE)
    assert (used.requests, used.in_flight) == ((0, 6), 1)
