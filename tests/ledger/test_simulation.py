"""Seeded schedules of faults, held to a simple model. `python -m dandyroll_harness.simulation` runs any number."""

import pytest

from dandyroll_harness.processes import redis_server
from dandyroll_harness.simulation import simulate

ONCE_FAILED = 1014, 1116, 1157, 60068, 70034, 72391, 73181, 73280, 73354, 73788, 74098, 76095, 77115


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("simulated")) as server:
        yield server.url


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in (*range(5, 20), *ONCE_FAILED))]
)
def test_no_schedule_hides_a_record_raises_a_false_alarm_misses_an_edit_or_outlives_retention(url, seed):
    simulate(seed, url)
