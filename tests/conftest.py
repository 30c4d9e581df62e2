import hypothesis
import pytest

from dandyroll_harness.processes import redis_server

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def redis_url(tmp_path):
    """A real, empty Redis."""
    with redis_server(tmp_path / "redis") as server:
        yield server.url
