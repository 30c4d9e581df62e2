"""Fingerprints in a real Redis."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dandyroll_engine.detect.tokens import Tokens
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.result import Result
from dandyroll_gateway.attribution.search import Search
from dandyroll_gateway.attribution.served_match import find_matches
from dandyroll_gateway.attribution.wording import explain
from dandyroll_gateway.documents.rows import Row
from dandyroll_gateway.ledger.records.record import field_of, minute_of, new_request_id
from dandyroll_gateway.ledger.records.selection import EVERYTHING
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.storage.fingerprints import delete_hour, fingerprint_words, in_use, write_commands
from dandyroll_gateway.ledger.storage.store import execute_writes
from dandyroll_harness.gateway import write_config
from dandyroll_harness.processes import free_port, redis_server, wait_until
from dandyroll_policies.config import load_config
from dandyroll_policies.tenant import Tenant

CONFIG = SimpleNamespace(tenants={"acme": Tenant(watermark="off")}, keys={"k": 7})
RELEASED = Path(__file__).parents[1] / "data" / "fingerprints-v1.json"
"""Of the token ids 1000 to 1119, as version 0.1.0 stored them."""


@pytest.fixture
def client(redis_url):
    with connect(redis_url) as client:
        yield client


def words(start, end):
    return " ".join(f"word{number}" for number in range(start, end))


def store(client, packed, *, request=None):
    execute_writes(client, write_commands("acme", field_of(request := request or new_request_id(), 0), packed))
    return request


def serve(client, text, **options):
    """At two tokens and one nat a word."""
    logprobs = np.full(2 * len(text.split()), -0.5)
    return store(client, fingerprint_words(CONFIG, "acme", text, logprobs, "a-tokenizer"), **options)


def matches(client, content, tokenizer=None, *, tenant="acme", key=7):
    found, problems = find_matches(client, Catalogue(Path(), {"k": key}, [], tokenizer), [tenant], content, EVERYTHING)
    assert not problems
    return found


def test_excerpts_of_fifty_words_are_found(client, human):
    """The replies are cut from one manual, so they share much boilerplate."""
    replies, rng = [human[start : start + 1500] for start in range(0, 300_000, 1500)], np.random.default_rng(0)
    requests, found = [serve(client, reply) for reply in replies], []
    for request, reply in zip(requests, replies, strict=True):
        first = rng.integers(len(reply.split()) - 50)
        excerpt = " ".join(reply.split()[first : first + 50])
        found.append(request in [match.request for match in matches(client, excerpt[1:])])
    assert np.mean(found) >= 0.97


def test_only_the_same_words_under_the_same_tenant_and_key_match(client):
    serve(client, text := words(0, 80))
    (match,) = matches(client, f"They wrote: {text.upper()} {text}")
    assert (match.words, match.tokens, match.nats, match.start, match.end) == (80, 160, 80, 12, 12 + len(text))
    assert not matches(client, words(0, 15)) + matches(client, " ".join(reversed(text.split())))
    assert not matches(client, text, tenant="other") + matches(client, text, key=8)


def test_words_that_a_reply_only_quoted_are_told_apart(client):
    """The model is sure of each word that it copies from its prompt."""
    store(client, fingerprint_words(CONFIG, "acme", words(0, 400), np.full(800, -0.0125), "a-tokenizer"))
    serve(client, words(1000, 1040))
    composed, quoted = matches(client, f"{words(0, 400)} {words(1000, 1040)}")
    assert (composed.predictable, quoted.predictable, quoted.words) == (False, True, 400)
    _, _, details, _ = explain(Result("uncertain", "", 0.001, served=[composed, quoted]))
    assert details[-2].startswith("Served match") and "does not show that it composed them" in details[-1]


def test_fingerprints_are_searched_after_served_match_was_turned_off(client, redis_url, tmp_path, model):
    tenants = {"acme": {"watermark": {"key": "k", "scheme": "gumbel"}, "served_match": False}}
    write_config(tmp_path, [], tenants, redis=redis_url)
    (tmp_path / "keys" / "k.key").write_text("7")
    request = serve(client, words(0, 80))
    search = Search(Catalogue.of_config(load_config(tmp_path), client, {"small": model}), {}, client)
    result = search.examine(Row(source="reply", text=words(0, 80))).answer
    assert [match.request for match in result.served] == [request]


def test_any_31_words_in_a_row_match_and_four_in_five_passages_of_23(client):
    serve(client, words(0, 120))
    assert all(matches(client, words(start, start + 31)) for start in range(40, 80))
    assert sum(bool(matches(client, words(start, start + 23))) for start in range(40, 80)) == 32


def test_token_ids_are_matched_by_their_words(client, model, human):
    request = serve(client, human[5000:6000])
    ids = Tokens(human[5000:6000], model.tokenizer).ids.tolist()
    assert [match.request for match in matches(client, ids, model.tokenizer)] == [request]


def test_fingerprints_of_tokens_from_the_first_release_go_on_matching(client):
    request = store(client, bytes.fromhex(json.loads(RELEASED.read_text())))
    assert len(in_use(client, "acme", 1)) == 1
    (match,) = matches(client, [1, 2, 3, *range(1000, 1120)])
    assert (match.request, match.tokens, match.words, match.nats) == (request, 120, None, 60)


def test_a_reply_that_was_served_twice_names_both_requests(client):
    text = words(0, 200)
    requests = {serve(client, text, request=f"req_{int(time.time() * 1000):016x}{n:016x}") for n in range(2)}
    assert {match.request for match in matches(client, text)} == requests


def test_writes_can_be_repeated_and_hold_no_words(client):
    request, size = serve(client, words(0, 80)), client.dbsize()
    serve(client, words(0, 80), request=request)
    assert client.dbsize() == size
    assert b"word" not in b"".join(name + client.dump(name) for name in client.scan_iter())


def test_fingerprints_go_with_their_hour_and_leave_a_later_ones(client):
    earlier = serve(client, words(0, 80), request=f"req_{int(1000 * (time.time() - 3600)):016x}{0:016x}")
    later = serve(client, words(0, 80))
    delete_hour(client, "acme", minute_of(field_of(earlier, 0)) // 60)
    assert [match.request for match in matches(client, words(0, 80))] == [later]
    assert in_use(client, "acme", 2) == [("k", "a-tokenizer")]
    delete_hour(client, "acme", minute_of(field_of(later, 0)) // 60)
    assert client.keys() == []


def test_a_reply_of_400_words_takes_under_2_kb(client):
    """Redis packs its first hundred entries tightly, so the measure begins after them."""
    for number in range(1200):
        if number == 200:
            before = client.info("memory")["used_memory"]
        serve(client, words(400 * number, 400 * (number + 1)))
    size = (client.info("memory")["used_memory"] - before) / 1000
    print(f"{size:.0f} bytes a reply")
    assert size < 2000 and client.dbsize() < 5


def test_a_look_up_reads_no_more_as_the_ledger_grows(client):
    text = words(0, 120)

    def reads():
        client.config_resetstat()
        assert len(matches(client, text)) == 1
        statistics = client.info("stats")
        return statistics["keyspace_hits"] + statistics["keyspace_misses"]

    serve(client, text)
    before = reads()
    for start in range(1000, 61_000, 120):
        serve(client, words(start, start + 120))
    assert reads() == before


def test_fingerprints_work_on_a_cluster(tmp_path):
    with redis_server(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as server:
        with connect(server.url) as node:
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            wait_until(lambda: b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO"))
        with connect(server.url.replace("redis:", "redis+cluster:")) as client:
            request = serve(client, words(0, 120))
            assert [match.request for match in matches(client, words(0, 120))] == [request]
            assert in_use(client, "acme", 2) == [("k", "a-tokenizer")]
