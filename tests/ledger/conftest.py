import numpy as np
import pytest

from dandyroll_gateway.ledger.connection import connect


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def client(redis_url):
    with connect(redis_url) as client:
        yield client
