import time
from pydoc_data.topics import topics

import numpy as np
import pytest

from dandyroll_engine.detect import Candidate, Watermark
from dandyroll_engine.detect.tokens import Tokens
from dandyroll_gateway.ledger.storage import store
from dandyroll_harness.bigram import trained

_OTHER_SCRIPTS = "Việt Nam có nhiều cà phê. 한국어 문장은 짧다. Ελληνικά κείμενα εδώ. 这是 一个 句子 🙂 déjà été.\n"


@pytest.fixture(scope="session")
def human():
    """The Python language reference, with a few words in other scripts."""
    return "".join(sorted(set(topics.values()))).replace(" the object", f" {_OTHER_SCRIPTS}the object")


@pytest.fixture(scope="session")
def model(tmp_path_factory, human):
    return trained(tmp_path_factory.mktemp("tokenizer"), human, 4000)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory, human):
    """With another vocabulary."""
    return trained(tmp_path_factory.mktemp("tokenizer"), human, 2500)


@pytest.fixture(scope="session")
def human_ids(human, model):
    return Tokens(human, model.tokenizer).ids


@pytest.fixture(scope="session")
def candidates(model):
    """Key `k-N` has the secret N."""

    def make(secrets, scheme="gumbel", tokenizer=model.tokenizer):
        return [Candidate(Watermark(key=f"k-{n}", scheme=scheme), n, tokenizer) for n in np.ravel(secrets).tolist()]

    return make


@pytest.fixture(scope="session")
def record_served(model):
    """Note in a ledger that a tenant was served under a key, as the gateway does."""

    def record(client, tenant, key, *, days_ago=0, model_name="small", tokenizer=model.tokenizer, scheme="gumbel"):
        member = store.served_member(tenant, model_name, tokenizer, Watermark(key=key, scheme=scheme))
        for name in (store.FIRST_SERVED, store.LAST_SERVED):
            client.zadd(name, {member: time.time() - days_ago * 86_400})

    return record
