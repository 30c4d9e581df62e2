import pytest

from tests.plugin.engines import plugin_engine


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """One for a module, as a start costs half a minute."""
    with plugin_engine(tmp_path_factory.mktemp("engine"), "--enable-log-requests") as server:
        yield server
