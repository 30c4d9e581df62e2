"""Fingerprints in a real Redis."""

import math
import time
from types import SimpleNamespace

import numpy as np
import pytest

from dandyroll_engine.detect.tokens import Tokens
from dandyroll_gateway.detection.served_match import find_matches
from dandyroll_gateway.ledger.connection import connect
from dandyroll_gateway.ledger.fingerprints import fingerprints, in_use, queue_writes
from dandyroll_gateway.ledger.record import field_of, new_request_id
from dandyroll_harness.processes import free_port, redis_server, wait_until
from dandyroll_harness.toy_model import as_generation
from dandyroll_policies.tenant import Tenant

CONFIG = SimpleNamespace(tenants={"acme": Tenant(watermark="off")}, keys={"k": 7})


@pytest.fixture
def client(redis_url):
    with connect(redis_url) as client:
        yield client


def serve(client, ids, *, seconds=600, request=None):
    request, pipeline = request or new_request_id(), client.pipeline(transaction=False)
    packed = fingerprints(CONFIG, "acme", as_generation(ids, np.full(len(ids), -0.5)), "a-tokenizer")
    queue_writes(pipeline, "acme", field_of(request, 0), packed, time.time() + seconds)
    pipeline.execute()
    return request


def matches(client, content, tokenizer=None, *, tenant="acme", key=7):
    return list(find_matches(client, tenant, key, Tokens(content, tokenizer), 0, math.inf))


def test_excerpts_of_a_hundred_tokens_are_found_from_text(client, model, human):
    """The replies are cut from one manual, so they share much boilerplate."""
    replies, rng = [human[start : start + 1500] for start in range(0, 300_000, 1500)], np.random.default_rng(0)
    requests, found = [serve(client, Tokens(reply, model.tokenizer).ids) for reply in replies], []
    for request, reply in zip(requests, replies, strict=True):
        tokens = Tokens(reply, model.tokenizer)
        first = rng.integers(len(tokens.ids) - 100)
        start, end = tokens.characters(first, first + 100)
        excerpt = reply[start + 1 : end].replace("\n", "\r\n")
        found += [match for match in matches(client, excerpt, model.tokenizer) if match.request == request]
    assert len(found) >= 0.99 * len(replies)
    assert 84 <= np.median([match.tokens for match in found]) <= 100
    assert all(match.nats == match.tokens / 2 for match in found)


def test_only_the_same_words_under_the_same_tenant_and_key_match(client):
    ids = list(range(1000, 1120))
    serve(client, ids)
    (match,) = matches(client, [1, 2, 3, *ids, *ids])
    assert (match.tokens, match.nats) == (120, 60)
    assert not matches(client, ids[:20]) + matches(client, ids[::-1])
    assert not matches(client, ids, tenant="other") + matches(client, ids, key=8)


def test_a_reply_that_was_served_twice_names_both_requests(client):
    ids = list(range(300))
    requests = {serve(client, ids, request=f"req_{int(time.time() * 1000):016x}{n:016x}") for n in range(2)}
    assert {match.request for match in matches(client, ids)} == requests


def test_writes_can_be_repeated_and_hold_no_tokens(client):
    ids = list(range(70_000, 70_120))
    request, size = serve(client, ids), client.dbsize()
    serve(client, ids, request=request)
    assert client.dbsize() == size
    stored = b"".join(name + client.dump(name) for name in client.scan_iter())
    assert not any(token.to_bytes(4, order) in stored for token in ids for order in ("big", "little"))


def test_fingerprints_expire_with_their_request(client):
    serve(client, list(range(120)), seconds=1)
    assert in_use(client, "acme") == [("k", "a-tokenizer")]
    wait_until(lambda: client.keys() == [b"dandyroll:fingerprinted:acme"] and not in_use(client, "acme"))


def test_a_look_up_reads_no_more_as_the_ledger_grows(client):
    ids = list(range(120))

    def reads():
        client.config_resetstat()
        assert len(matches(client, ids)) == 1
        statistics = client.info("stats")
        return statistics["keyspace_hits"] + statistics["keyspace_misses"]

    serve(client, ids)
    before = reads()
    for start in range(1000, 61_000, 120):
        serve(client, list(range(start, start + 120)))
    assert reads() == before


def test_fingerprints_work_on_a_cluster(tmp_path):
    with redis_server(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as server:
        with connect(server.url) as node:
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            wait_until(lambda: b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO"))
        with connect(server.url.replace("redis:", "redis+cluster:")) as client:
            request = serve(client, list(range(120)))
            assert [match.request for match in matches(client, list(range(120)))] == [request]
            assert in_use(client, "acme") == [("k", "a-tokenizer")]
