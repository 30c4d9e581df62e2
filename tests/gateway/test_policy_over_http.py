"""Authentication, routes, policy and receipts, as a client meets them."""

import json

import httpx
import openai
import pytest

from dandyroll_gateway.ledger.records.record import new_request_id
from dandyroll_harness.calls import CHAT, body, chat, headers, receipt
from dandyroll_harness.gateway import api_token, auditor_token
from dandyroll_harness.processes import dandyroll


def marked(name, scheme="dual_key_gumbel", **fields):
    return {"watermark": {"key": f"{name}-1", "scheme": scheme}, **fields}


TENANTS = {
    "acme": marked("acme", "gumbel"),
    "strict": marked("strict", unmarkable="reject"),
    "raising": marked("raising", "synthid", unmarkable="raise_temperature"),
    "lenient": marked("lenient", "greenlist", allow_opt_out=True, stream_interval=5),
    "narrow": marked("narrow", allowed_models=["another"]),
    "special": marked(
        "special", models={"scripted": {"watermark": {"key": "own-1", "context_width": 2, "dedup": "all"}}}
    ),
    "free": {"watermark": "off"},
}
LIMITS, ORIGIN = {"body": "1MB", "choices": 4}, "https://app.example"


@pytest.fixture(scope="module")
def gateway(plugin_gateway):
    with plugin_gateway(TENANTS, backend_flags=["--raw"], limits=LIMITS, cors_origins=[ORIGIN]) as running:
        yield running


def post(gateway, content, path=CHAT):
    return httpx.post(gateway.url + path, content=content, headers=headers())


def error(reply):
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert reply.headers["x-request-id"].startswith("req_")
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer wrong", f"Basic {api_token('acme')}"])
@pytest.mark.parametrize("route", [f"POST {CHAT}", "POST /v1/embeddings", "GET /v1/models", "GET /v1/receipts/x"])
def test_nothing_is_served_without_a_token(gateway, route, authorization):
    method, path = route.split()
    reply = httpx.request(
        method, gateway.url + path, json=body(), headers={"Authorization": authorization} if authorization else {}
    )
    assert error(reply) == (401, "invalid_api_key")


def test_an_auditor_key_cannot_generate(gateway):
    assert error(gateway.http(auditor_token("acme")).post(CHAT, json=body())) == (403, "auditor_key")


@pytest.mark.parametrize(
    "path",
    ["/invocations", "/v1/messages/batches", "/v1/chat/completions/render", "/metrics", "/inference/v1/generate",
     "/collective_rpc", "/v1/load_lora_adapter", "/generative_scoring", "/cohere/v2/chat", "/v1/responses/x",
     "/v1/completions/%2e%2e/audio/transcriptions"],
)  # fmt: skip
def test_every_other_route_is_closed(gateway, path):
    assert error(post(gateway, b"{}", path))[0] == error(gateway.http(api_token("acme")).get(path))[0] == 404


def test_a_tenant_sees_and_uses_only_its_models(gateway):
    assert [model.id for model in gateway.client("acme").models.list()] == ["scripted"]
    assert gateway.client("acme").models.retrieve("scripted").id == "scripted"
    assert list(gateway.client("narrow").models.list()) == []
    assert error(chat(gateway, "narrow")) == error(chat(gateway, model="unheard-of")) == (404, "model_not_found")
    assert error(chat(gateway, "narrow", model=None)) == (400, "missing_model")


@pytest.mark.parametrize(
    ("tenant", "key"),
    [
        ("acme", "acme-1"),
        ("strict", "strict-1"),
        ("raising", "raising-1"),
        ("lenient", "lenient-1"),
        ("special", "own-1"),
    ],
)
@pytest.mark.parametrize("model", ["scripted", None])
def test_each_tenant_gets_its_own_mark(gateway, tenant, key, model):
    reply = chat(gateway, tenant, model=model, max_tokens=300, temperature=0.9)
    record = receipt(gateway, reply, tenant)
    assert (reply.headers["x-dandyroll-watermark"], record["status"], record["key"]) == ("on", "marked", key)
    assert (record["entropy"], record["distorts_output"]) == ("estimated", tenant == "lenient")
    assert "x-dandyroll-warning" not in reply.headers


@pytest.mark.parametrize(
    "zero", ["0", "0.0", "-0.0", '"0"', "false", "1e-400", '1, "temperature": 0', '1, "temp\\u0065rature": 0']
)
def test_temperature_zero_in_any_spelling_is_bypassed_with_a_warning(gateway, zero):
    reply = post(gateway, f'{{"model": "scripted", "messages": [], "temperature": {zero}}}')
    assert (reply.headers["x-dandyroll-watermark"], reply.headers["x-dandyroll-warning"]) == (
        "bypassed",
        "temperature-zero",
    )
    record = receipt(gateway, reply)
    assert (record["status"], record["warnings"], record["carrier_nats"]) == ("bypassed", ["temperature-zero"], 0)
    assert [line["warnings"] for line in gateway.logged() if line.get("id") == record["id"]] == [["temperature-zero"]]


def test_reject_is_a_400_that_reaches_no_backend(gateway):
    served = gateway.backend.seen()["served"]
    with pytest.raises(openai.BadRequestError, match="top-k-one"):
        gateway.client("strict").chat.completions.create(**body(), extra_body={"top_k": 1})
    assert gateway.backend.seen()["served"] == served


def test_raise_temperature_marks_and_says_so(gateway):
    reply = chat(gateway, "raising", temperature=0, max_tokens=150)
    assert reply.headers["x-dandyroll-warning"] == "temperature-zero, temperature-raised"
    record = receipt(gateway, reply, "raising")
    assert (record["status"], record["sampling"]["temperature"]) == ("marked", 0.7)


@pytest.mark.parametrize("no", [False, 0, 0.0, "0", "false", "F", "no", "n", "OFF"])
def test_only_a_policy_lets_a_caller_opt_out(gateway, no):
    denied, allowed = chat(gateway, watermarking=no), chat(gateway, "lenient", watermarking=no)
    assert (receipt(gateway, denied)["status"], denied.headers["x-dandyroll-warning"]) == ("marked", "opt-out-denied")
    assert (receipt(gateway, allowed, "lenient")["status"], allowed.headers["x-dandyroll-watermark"]) == ("off", "off")


def test_off_still_records_the_entropy_but_no_p_value(gateway):
    record = receipt(gateway, chat(gateway, "free"), "free")
    assert (record["status"], record["key"], record["p_value"]) == ("off", None, None)
    assert record["carrier_nats"] > 5


@pytest.mark.parametrize("tenant", ["acme", "free"])
def test_no_field_reaches_the_plugin_or_blanks_the_audit(gateway, tenant):
    theirs = {"dandyroll": '{"key": "strict-1"}', "DANDYROLL_key": "x", "kv_transfer_params": "x", "other": 1}
    fields = {"logprobs": False, "return_token_ids": False, "include_reasoning": False, "kv_transfer_params": {"a": 1}}
    reply = chat(gateway, tenant, vllm_xargs=theirs, **fields)
    sent = gateway.backend.seen()["body"]
    assert (sent["logprobs"], sent["return_token_ids"], sent["include_reasoning"]) == (True, True, True)
    assert "kv_transfer_params" not in sent
    assert json.loads(sent["vllm_xargs"].pop("dandyroll", "{}")).get("key") == {"acme": "acme-1"}.get(tenant)
    assert sent["vllm_xargs"] == {"other": 1}
    assert receipt(gateway, reply, tenant)["complete"]


def test_the_backend_sees_no_header_of_the_clients(gateway):
    chat(gateway, extra_headers={"X-Vllm-Priority": "-9", "Cookie": "a=b"})
    assert not {"X-Vllm-Priority", "Cookie", "Authorization"} & gateway.backend.seen()["headers"].keys()


def test_tenants_never_share_a_prefix_cache(gateway):
    def salt(tenant, **fields):
        chat(gateway, tenant, **fields)
        return gateway.backend.seen()["body"]["cache_salt"]

    acme = salt("acme")
    assert salt("acme") == acme
    assert len({acme, salt("acme", cache_salt="x"), salt("free"), salt("free", cache_salt=acme)}) == 4


def test_stream_interval_is_the_tenants(gateway):
    assert chat(gateway, "lenient", stream=True).text.count('"content":" w') == 60 / 5


def test_several_choices_under_one_key_get_a_warning(gateway):
    assert chat(gateway, n=2).headers["x-dandyroll-warning"] == "identical-choices"


@pytest.mark.parametrize(
    "path", ["/v1/embeddings", "/tokenize", "/detokenize", "/classify", "/score", "/v1/score", "/rerank", "/v2/rerank"]
)
def test_what_generates_nothing_passes_through_for_the_tenants_models(gateway, path):
    content = b'{"model": "scripted", "input": "a"}'
    assert post(gateway, content, path).json() == {"path": path}
    assert error(httpx.post(gateway.url + path, content=content, headers=headers("narrow")))[0] == 404
    assert error(httpx.post(gateway.url + path, content=content))[0] == 401


def test_an_evaluation_is_served_under_reject_but_gets_no_greedy_token(gateway):
    def evaluate(**fields):
        scoring = {"prompt": "a", "echo": True, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
        return httpx.post(f"{gateway.url}/v1/completions", json=scoring | fields, headers=headers("strict"))

    assert evaluate().headers["x-dandyroll-warning"] == "temperature-zero, temperature-raised"
    assert gateway.backend.seen()["body"]["temperature"] == 0.7
    assert error(evaluate(max_tokens=2)) == error(evaluate(echo=False)) == (400, "unmarkable_request")


def test_only_listed_origins_may_call_from_a_browser(gateway):
    def from_page(origin, method="OPTIONS", path=CHAT, **options):
        return httpx.request(
            method, gateway.url + path, headers={"Origin": origin} | options.pop("sent", {}), **options
        )

    allowed = from_page(ORIGIN)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (204, ORIGIN)
    for reply in (from_page(ORIGIN, "POST", json=body(stream=True), sent=headers()), from_page(ORIGIN, "POST")):
        assert reply.headers["access-control-allow-origin"] == ORIGIN
        assert "x-dandyroll-watermark" in reply.headers["access-control-expose-headers"]
    for reply in (from_page("https://elsewhere.example"), from_page(ORIGIN, path="/")):
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", (400, "invalid_json")),
        (b"[]", (400, "invalid_json")),
        (b'{"temperature": NaN}', (400, "invalid_json")),
        (b'{"model": "\xff"}', (400, "invalid_json")),
        (b'{"temperature": "hot"}', (400, "invalid_value")),
        (b'{"top_logprobs": 2}', (400, "invalid_value")),
        (b'{"n": 5}', (400, "too_many_choices")),
        (b"[" * 100_000, (400, "too_deeply_nested")),
        (b" " * 1_000_001, (413, "body_too_large")),
        (iter([b" " * 600_000] * 2), (413, "body_too_large")),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, bytes) else "",
)
def test_bad_input_gets_a_clear_error(gateway, content, expected):
    assert error(post(gateway, content)) == expected


def test_scoring_is_held_to_the_limit_on_choices(gateway):
    content = b'{"prompt": "a", "echo": true, "max_tokens": 0, "n": 5}'
    assert error(post(gateway, content, "/v1/completions")) == (400, "too_many_choices")


def test_a_backends_error_passes_and_one_in_html_gets_openais_shape(gateway):
    assert chat(gateway, script={"status": 422}).json()["error"]["message"] == "scripted"
    assert error(chat(gateway, script={"status": 504, "type": "text/html", "text": "<p>"})) == (504, "backend_error")


def test_a_reply_that_cannot_be_audited_is_not_passed_on(gateway):
    assert error(chat(gateway, script={"replace": [['"token_ids":[', '"token_ids":[[']]})) == (502, "backend_failed")


def test_a_receipt_is_its_tenants_alone_and_has_scores_for_auditors_only(gateway):
    path = f"/v1/receipts/{chat(gateway, extra_headers={'x-dandyroll-workload': 'support'}).headers['x-request-id']}"
    own, audited = (gateway.http(token("acme")).get(path) for token in (api_token, auditor_token))
    assert (own.json()["status"], own.json()["workload"]) == ("marked", "support")
    assert "p_value" not in own.text
    assert audited.json()["p_value_informed"] < 0.01
    for token, wanted in [
        (auditor_token("free"), path),
        (api_token("acme"), f"/v1/receipts/{new_request_id()}"),
        (api_token("acme"), "/v1/receipts/x"),
    ]:
        assert error(gateway.http(token).get(wanted)) == (404, "receipt_not_found")


def test_every_configuration_served_is_listed(gateway):
    receipt(gateway, chat(gateway, "special"), "special")
    rows = map(
        json.loads, dandyroll("keys", "list", "--config", gateway.folder, "--format", "json").stdout.splitlines()
    )
    (served,) = next(row for row in rows if row["key"] == "own-1")["served"]
    assert (served["tenant"], served["model"], served["tokenizer"]) == ("special", "scripted", "scripted")
    assert (served["watermark"]["context_width"], served["watermark"]["dedup"]) == (2, "all")
    assert served["first"] <= served["last"]
