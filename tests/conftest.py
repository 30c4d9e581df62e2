import re

import hypothesis
import numpy as np
import pytest

from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.processes import redis_server

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_LONGEST = (
    "gateway/test_same_as_vllm.py", "gateway/test_chaos.py", "deploy/test_plain_install.py", "plugin/test_engine.py",
    "gateway/test_stock_vllm.py", "gateway/test_estimated_entropy.py",
)  # fmt: skip


_NOT_QUICK = {"slow", "model", "vllm", "gpu"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=f"leave out the tests marked {', '.join(sorted(_NOT_QUICK))}")


def pytest_ignore_collect(collection_path, config):
    """A quick run does not even import a file whose tests are all left out, since it may need torch."""
    if config.getoption("quick") and collection_path.match("test_*.py"):
        marks = re.search(r"^pytestmark = (.*)", collection_path.read_text(), re.MULTILINE)
        return bool(marks and _NOT_QUICK & set(re.findall(r"mark\.(\w+)", marks[1]))) or None
    return None


def pytest_collection_modifyitems(config, items):
    """The longest files go first, so that the workers end together. One installs vLLM while the others need none."""
    if config.getoption("quick"):
        items[:] = [item for item in items if not _NOT_QUICK & {mark.name for mark in item.iter_markers()}]
    places = {f"tests/{name}": place for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.fixture
def redis_url(tmp_path):
    """A real, empty Redis."""
    with redis_server(tmp_path / "redis") as server:
        yield server.url


@pytest.fixture
def client(redis_url):
    with connect(redis_url) as client:
        yield client


@pytest.fixture
def rng():
    return np.random.default_rng(0)
