"""Probing, routing, failover and key rotation."""

import asyncio
import json
import shutil
import threading
import time
from contextlib import chdir
from types import SimpleNamespace

import pytest
import trustme

from dandyroll_gateway.backends.fleet import balanced
from dandyroll_harness.calls import chat, many, receipt
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import ensure_key, gateway, write_config
from dandyroll_harness.processes import dandyroll, wait_until
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from dandyroll_harness.word_tokenizer import write_tokenizer

OLD, NEW = {"key": "acme-1", "scheme": "gumbel"}, {"key": "acme-2", "scheme": "gumbel"}
ACME = {"acme": {"watermark": OLD}}
FAILED, PASSED = "a backend failed its probe", "a backend passed its probe"


@pytest.fixture
def stock(tmp_path, stack):
    def start(mark, *flags, **options):
        if isinstance(mark, dict):
            ensure_key(tmp_path, mark["key"])
        return stack.enter_context(scripted_backend(tmp_path / "keys", mark, *flags, **options))

    return start


def declared(backend, mark, **fields):
    return {"url": backend.url, "watermark": mark, **fields}


def check(folder):
    with chdir(write_tokenizer(folder).parent):
        return invoke("check", "--config", folder, check=False)


def test_check_tells_a_true_backend_from_each_kind_of_false_one(tmp_path, stock):
    backend = stock(OLD, "--raw")
    ensure_key(tmp_path, "acme-2")
    write_config(tmp_path, [declared(backend, OLD)], ACME)
    result = check(tmp_path)
    assert result.exit_code == 0
    assert "marks with acme-1 (gumbel, context width 4); raw_logprobs" in result.stdout

    for mark, found in [
        ('{"key": "acme-2", "scheme": "gumbel"}', "it marks with acme-2 (gumbel, context width 4)"),
        ('{"key": "acme-1", "context_width": 2}', "it marks with acme-1 (dual_key_gumbel, context width 2)"),
        ("off", "it marks with none of the keys"),
    ]:
        backend.change(mark=mark)
        result = check(tmp_path)
        assert result.exit_code == 1
        assert found in result.stdout
        assert (
            f'--watermark-config \'{{"algorithm": "gumbel", "key_file": "{tmp_path}/keys/acme-1.key"' in result.stdout
        )


def test_an_embedding_backend_passes_the_check(tmp_path, stock):
    generating, embedding = stock(OLD), stock("off")
    embedding.change(generates=False)
    result = check(write_config(tmp_path, [declared(generating, OLD), declared(embedding, "off")], ACME))
    assert (result.exit_code, "generates nothing" in result.stdout) == (0, True)


@pytest.mark.slow
def test_a_request_goes_only_where_its_policy_holds(tmp_path, stock):
    honest, liar, forcing = stock(OLD), stock("off"), stock(NEW)
    forcing.change(enforce=True, temperature=0)
    tenants = ACME | {
        "greedy": {"watermark": NEW},
        "wider": {"watermark": OLD | {"dedup": "all"}},
        "duped": {"watermark": {"key": "duped-1"}},
        "free": {"watermark": "off"},
    }
    backends = [declared(honest, OLD), declared(liar, {"key": "duped-1"}), declared(forcing, NEW)]
    with gateway(write_config(tmp_path, backends, tenants)) as running:
        assert receipt(running, chat(running))["status"] == "marked"
        assert chat(running, "greedy").headers["x-dandyroll-warning"] == "temperature-zero"  # the model's own default
        for tenant in ("wider", "duped"):
            refusal = chat(running, tenant)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "no_backend_for_policy")
        assert liar.seen()["served"] == 0
        for number in range(20):
            assert chat(running, "free", messages=[number]).headers["x-dandyroll-watermark"] == "off"
        assert forcing.seen()["served"] == 1


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"temperature": 1}, "missing"),
        ({}, "weak"),
        ({"temperature": 1, "min_tokens": 1}, "weak"),
        ({"temperature": 1, "script": {"status": 500, "only_with_logprobs": True}}, "weak"),
    ],
    ids=["plain", "default temperature unseen", "entropy skewed", "entropy unknown"],
)
def test_a_backend_that_stops_marking_is_out_until_it_passes(tmp_path, stock, fields, status):
    backend = stock(OLD, "--raw")
    backend.change(render=bool(fields))
    with gateway(write_config(tmp_path, [declared(backend, OLD)], ACME)) as running:
        backend.change(mark="off")
        assert receipt(running, chat(running, max_tokens=200, **fields))["status"] == status
        wait_until(lambda: running.logged(FAILED))
        assert chat(running).status_code == 503
        backend.change(mark='{"key": "acme-1", "scheme": "gumbel"}')
        wait_until(lambda: len(running.logged(PASSED)) == 2)
        assert receipt(running, chat(running))["status"] == "marked"


@pytest.mark.slow
def test_a_cool_default_that_the_backend_does_not_tell_makes_no_mark_look_missing(tmp_path, stock):
    backend = stock(OLD, "--raw")
    backend.change(temperature=0.2, render=False)
    for defaults, entropy in (({}, "skewed"), ({"temperature": 0.2, "top_p": 1, "top_k": 0}, "estimated")):
        with gateway(write_config(tmp_path, [declared(backend, OLD, defaults=defaults)], ACME)) as running:
            records = [receipt(running, chat(running, seed=seed)) for seed in range(20)]
        assert {record["entropy"] for record in records} == {entropy}
        assert {record["status"] for record in records} <= {"marked", "weak"}


def test_no_tenant_can_take_a_backend_out(tmp_path, stock):
    backend = stock(OLD)
    with gateway(write_config(tmp_path, [declared(backend, OLD)], ACME)) as running:
        probes = backend.seen()["probes"]
        other_tokens = {"replace": [['"token_ids":[', '"token_ids":[1']]}
        for _ in range(5):
            assert receipt(running, chat(running, stream=True, script=other_tokens))["status"] == "missing"
            assert chat(running, script={"status": 503}).status_code == 503
        wait_until(lambda: backend.seen()["probes"] > probes)
        assert receipt(running, chat(running))["status"] == "marked"
        assert not running.logged(FAILED)


@pytest.mark.slow
async def test_a_dead_backend_fails_no_request_and_is_probed_when_it_returns(tmp_path, stock):
    first, second = stock(OLD), stock(OLD)
    with gateway(write_config(tmp_path, [declared(first, OLD), declared(second, OLD)], ACME)) as running:
        await many([running.url], 100, 50, script={"delay": 0.05})
        assert min(first.seen()["served"], second.seen()["served"]) > 20
        first.process.kill()
        assert (await many([running.url], 100, 50, script={"delay": 0.05}))[0] == {200: 100}
        wait_until(lambda: running.logged(FAILED))
        unmarking = stock("off", port=first.port)
        wait_until(lambda: "does not mark" in str(running.logged(FAILED)))
        await many([running.url], 100, 50, script={"delay": 0.05})
        assert unmarking.seen()["served"] == 0


def test_a_prefix_stays_with_its_backend_until_that_is_overloaded():
    backends = [SimpleNamespace(name=f"gpu-{number}:8000", in_flight=0) for number in range(4)]
    prompts = [b"acme%d" % number for number in range(2000)]
    homes = [balanced(backends, prompt) for prompt in prompts]
    assert all(400 < sum(home is backend for home in homes) < 600 for backend in backends)
    backends[0].in_flight = 10
    for prompt, home in zip(prompts, homes, strict=True):
        assert (balanced(backends, prompt) is home) == (home is not backends[0])


@pytest.mark.slow
def test_a_backend_behind_tls_and_an_api_key(tmp_path, stock):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    (tmp_path / "backend.secret").write_text("sesame\n")
    backend = stock(OLD, "--certificate", tmp_path / "server.pem", "--api-key", "sesame")
    assert "certificate is not trusted" in check(write_config(tmp_path, [declared(backend, OLD)], ACME)).stdout
    assert (
        "check api_key_file" in check(write_config(tmp_path, [declared(backend, OLD, ca_file="ca.pem")], ACME)).stdout
    )
    write_config(tmp_path, [declared(backend, OLD, ca_file="ca.pem", api_key_file="backend.secret")], ACME)
    with gateway(tmp_path) as running:
        for _ in range(2):
            assert receipt(running, chat(running, stream=True, script={"pace": 0.001}))["complete"]
        assert backend.seen()["headers"]["Authorization"] == "Bearer sesame"


@pytest.mark.parametrize("kind", ["plugin", "stock"])
@pytest.mark.slow
async def test_rotation_under_load_fails_nothing_and_records_the_true_key(tmp_path, stock, kind):
    old = declared(stock("plugin"), "plugin") if kind == "plugin" else declared(stock(OLD), OLD)
    done = threading.Event()

    def list_backends(*backends):
        write_config(tmp_path, list(backends), {})

    def operate():
        try:
            dandyroll("keys", "rotate", "acme", "--config", tmp_path)
            if kind == "stock":
                wait_until(lambda: chat(running).headers.get("x-dandyroll-warning") == "previous-key")
                list_backends(old, new := declared(stock(NEW), NEW))
            wait_until(lambda: receipt(running, chat(running))["key"] == "acme-2")
            reloads = len(running.logged("the config was reloaded"))
            dandyroll("keys", "retire", "acme-1", "--config", tmp_path)
            if kind == "stock":
                list_backends(new)
            wait_until(lambda: len(running.logged("the config was reloaded")) > reloads)
        finally:
            done.set()

    with gateway(write_config(tmp_path, [old], ACME)) as running:
        load = many([running.url], 20_000, 4, until=done.is_set, stream=True, max_tokens=100, script={"delay": 0.03})
        (statuses, ids), _ = await asyncio.gather(load, asyncio.to_thread(operate))
        records = {record["id"]: record for record in running.records_of(ids)}
    assert list(statuses) == [200]
    assert {(records[request]["key"], records[request]["status"]) for request in ids} == {
        ("acme-1", "marked"),
        ("acme-2", "marked"),
    }
    assert "retired" in dandyroll("keys", "list", "--config", tmp_path).stdout


def test_an_engine_that_comes_back_under_the_new_key_unannounced_is_recorded_under_it(tmp_path, stock):
    backend = stock(OLD)
    write_config(tmp_path, [declared(backend, OLD)], {"acme": {"watermark": NEW, "previous_keys": ["acme-1"]}})
    with gateway(tmp_path) as running:
        backend.change(mark='{"key": "acme-2", "scheme": "gumbel"}')
        record = receipt(running, chat(running, max_tokens=200))
        assert (record["key"], record["status"]) == ("acme-2", "marked")


@pytest.mark.slow
def test_a_changed_ca_file_takes_effect_at_the_reload(tmp_path, stock):
    authority, stranger = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    backend = stock(OLD, "--certificate", tmp_path / "server.pem")
    with gateway(write_config(tmp_path, [declared(backend, OLD, ca_file="ca.pem")], ACME)) as running:
        time.sleep(1.5)  # the reload's first look at the folder
        stranger.cert_pem.write_to_path(tmp_path / "ca.pem")
        wait_until(lambda: "certificate is not trusted" in str(running.logged(FAILED)))
        assert chat(running).status_code == 503
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        wait_until(lambda: chat(running).is_success)


def test_a_stock_engine_with_another_dedup_scope_than_declared_fails_the_check(tmp_path, stock):
    backend = stock(OLD | {"dedup": "none"})
    result = check(write_config(tmp_path, [declared(backend, OLD)], ACME))
    assert (result.exit_code, "its dedup scope is none, not single_turn" in result.stdout) == (1, True)


def test_a_low_max_logprobs_serves_if_it_can_and_is_named_if_not(tmp_path, stock):
    processed, raw = stock(OLD), stock(OLD, "--raw")
    for backend, most, code, words in [
        (processed, 1, 0, "processed_logprobs"),
        (processed, 0, 1, "--max-logprobs 1 or more"),
        (raw, 3, 1, "--max-logprobs is under 4"),
    ]:
        backend.change(max_logprobs=most)
        result = check(write_config(tmp_path, [declared(backend, OLD)], ACME))
        assert (result.exit_code, words in result.stdout) == (code, True), result.stdout


@pytest.mark.slow
def test_responses_work_on_a_front_end_that_refuses_the_audits_fields(tmp_path, stock):
    backend = stock(OLD, "--responses")
    backend.change(refuses=["enable_response_messages", "include"])
    with gateway(write_config(tmp_path, [declared(backend, OLD)], ACME)) as running:
        for stream, tokenizes, status in [(False, False, "unchecked"), (False, True, "marked"), (True, True, "marked")]:
            backend.change(tokenizes=tokenizes)
            create = running.client("acme").responses.with_raw_response.create
            reply = create(model=MODEL, input="Hi", stream=stream)
            assert list(reply.parse())
            record = receipt(running, reply)
            assert (record["status"], record["tokens"], record["complete"]) == (status, 60, False)
        backend.change(mark="off")
        assert receipt(running, create(model=MODEL, input="Hi"))["status"] == "weak"
        backend.change(mark=json.dumps(OLD))
    assert "its /v1/responses gives no token ids" in check(tmp_path).stdout
    backend.change(refuses=["cache_salt"])
    result = check(tmp_path)
    assert (result.exit_code, "/v1/responses refuses `cache_salt`" in result.stdout) == (1, True)


def test_check_follows_an_override_to_the_models_other_names(tmp_path, stock):
    backend = stock("off", "--models", '{"chat": "weights", "alias": "weights"}')
    tenant = {"watermark": "off", "allowed_models": ["alias"], "models": {"chat": {"watermark": OLD}}}
    result = check(write_config(tmp_path, [declared(backend, "off")], {"acme": tenant}))
    assert (result.exit_code, "tenant acme: no backend can apply its policy" in result.stdout) == (1, True)
    assert "is not offered" not in result.stdout


@pytest.mark.slow
def test_check_says_which_tenants_share_a_key_and_which_key_has_changed(tmp_path, stock):
    backend = stock("plugin")
    write_config(tmp_path, [declared(backend, "plugin")], ACME | {"bolt": {"watermark": NEW}})
    with gateway(tmp_path) as running:
        receipt(running, chat(running))
        running.stop()
    result = check(tmp_path)
    assert (result.exit_code, "share" in result.stdout) == (0, False)
    shutil.copy(tmp_path / "keys/acme-2.key", tmp_path / "keys/acme-1.key")
    result = check(tmp_path)
    assert "tenants acme, bolt share the key acme-1 = acme-2" in result.stdout
    assert (result.exit_code, "FAIL  key acme-1: its value has changed" in result.stdout) == (1, True)


def test_check_fails_near_ties_on_a_backend_that_refuses_min_p(tmp_path, stock):
    backend = stock(OLD)
    backend.change(refuses=["min_p"])
    tenants = ACME | {"coder": {"watermark": OLD, "unmarkable": "near_ties"}}
    result = check(write_config(tmp_path, [declared(backend, OLD)], tenants))
    assert result.stdout.count("FAIL") == result.exit_code == 1
    assert "tenant coder: near_ties needs min_p" in result.stdout


@pytest.mark.slow
def test_near_ties_go_only_to_backends_that_take_min_p(tmp_path, stock):
    refusing, taking = stock(OLD), stock(OLD)
    refusing.change(refuses=["min_p"])
    backends = [declared(refusing, OLD), declared(taking, OLD)]
    with gateway(write_config(tmp_path, backends, {"acme": {"watermark": OLD, "unmarkable": "near_ties"}})) as running:
        assert {chat(running, temperature=0, messages=[number]).status_code for number in range(20)} == {200}
        assert (refusing.seen()["served"], taking.seen()["served"]) == (0, 20)

        taking.process.kill()
        wait_until(lambda: chat(running, temperature=0).status_code == 503)
        assert chat(running, temperature=0).json()["error"]["code"] == "no_backend_for_policy"
        assert chat(running, temperature=1).status_code == 200
