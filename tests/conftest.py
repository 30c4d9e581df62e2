import hypothesis
import pytest

from dandyroll_harness.processes import redis_server

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_LONGEST = (
    "gateway/test_same_as_vllm.py", "gateway/test_chaos.py", "deploy/test_plain_install.py", "plugin/test_engine.py",
    "gateway/test_stock_vllm.py", "gateway/test_estimated_entropy.py",
)  # fmt: skip


def pytest_collection_modifyitems(items):
    """The longest files first, so that the workers end together. One installs vLLM while the others need none."""
    places = {f"tests/{name}": place for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.fixture
def redis_url(tmp_path):
    """A real, empty Redis."""
    with redis_server(tmp_path / "redis") as server:
        yield server.url
