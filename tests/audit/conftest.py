import pytest

from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.processes import redis_server
from dandyroll_harness.traffic import DAY, config_folder, mixed_entries


@pytest.fixture
def folder(tmp_path, redis_url):
    return config_folder(tmp_path / "config", redis_url)


@pytest.fixture(scope="session")
def mixed_folder(tmp_path_factory):
    """A config folder whose Redis holds three days of every kind of record. Not to be written to."""
    scratch = tmp_path_factory.mktemp("mixed")
    with redis_server(scratch) as server, connect(server.url) as client:
        store.write(client, list(mixed_entries(3000, 3 * DAY)))
        yield config_folder(scratch / "config", server.url)
