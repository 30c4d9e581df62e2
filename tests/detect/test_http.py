"""`POST /v1/watermark/detect` on a real gateway."""

import base64
import hashlib
import html
import re

import httpx
import jwt
import pytest

from dandyroll_engine.detect import Watermark
from dandyroll_engine.keys import read_key
from dandyroll_gateway.attribution.evidence import read_signed
from dandyroll_gateway.attribution.service import MAX_BODY_BYTES
from dandyroll_gateway.ledger.signing import create_signing_key, read_public_keys, trusted_keys
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness import copies
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config
from dandyroll_harness.processes import redis_server
from dandyroll_policies.config import token_digest

ROUTE = "/v1/watermark/detect"


@pytest.fixture(scope="module")
def running(tmp_path_factory, record_served):
    folder = tmp_path_factory.mktemp("config")
    tenants = {name: {"watermark": {"key": f"{name}-1", "scheme": "gumbel"}} for name in ("acme", "beta")}
    tenants["beta"] |= {"caller_detections_per_minute": 3, "public_detections_per_minute": 3}
    regulator = {"name": "regulator", "digest": token_digest("for-verdicts"), "tenants": "all"}
    with redis_server(folder / "redis") as server, connect(server.url) as client:
        write_config(folder, [], tenants, redis=server.url, verdict_tokens=[regulator])
        create_signing_key(folder / "keys")
        for name in tenants:
            record_served(client, name, f"{name}-1")
        with gateway(folder) as running:
            running.ledger = client
            yield running


@pytest.fixture(scope="module")
def texts(running, model):
    mark = Watermark(key="k", scheme="gumbel")
    return {name: model.text(200, mark, read_key(running.folder / "keys", f"{name}-1")) for name in ("acme", "beta")}


def post(running, token, body=None, **options):
    with running.http(token) as http:
        return http.post(ROUTE, json=body, **options)


def test_an_auditor_tests_only_their_tenants_keys(running, texts):
    token = auditor_token("acme")
    own = post(running, token, {"text": texts["acme"], "spans": True}).json()
    passages = {(span["outer_start"], span["outer_end"]) for span in own["spans"]}
    assert (own["verdict"], own["key"], own["candidates"], len(passages)) == ("watermarked", "acme-1", 1, 1)
    foreign = post(running, token, {"text": texts["beta"], "alpha": 1e-9})
    assert foreign.json()["verdict"] != "watermarked" and "beta" not in foreign.text
    assert post(running, token, {"text": texts["beta"], "tenant": "beta"}).status_code == 403
    known, unknown = (post(running, token, {"text": texts["beta"], "key": key}) for key in ("beta-1", "nobody-1"))
    assert known.status_code == 400 and known.json() == unknown.json()


def test_callers_get_nothing_unless_the_tenant_opens_the_verdict(running, texts):
    assert post(running, "unknown", {"text": "a"}).status_code == 401
    assert post(running, api_token("acme"), {"text": "a"}).status_code == 403
    token, body = api_token("beta"), {"text": texts["beta"]}
    assert post(running, token, body | {"alpha": 0.5}).status_code == 403
    answer = post(running, token, body).json()
    assert answer.keys() == {"verdict", "reason", "searched"} and answer["verdict"] == "watermarked"
    assert 429 in [post(running, token, body).status_code for _ in range(4)]
    assert post(running, auditor_token("beta"), body).status_code == 200


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff", b"[]", b"{}", b'{"text": 1}', b'{"text": "a", "txet": 1}', b'{"token_ids": [-1]}',
     b'{"text": "\\ud800"}', b'{"text": "a", "since": "soon"}', b'{"text": "a", "alpha": 1e-99}',
     b'{"text": "a", "alpha": 0.7}',
     b'{"text": "a", "scorer": "unknown"}', b'{"text": "a", "prompt": [{"a": ' + b"[" * 100_000],
    ids=lambda content: repr(content[:40]),
)  # fmt: skip
def test_a_bad_body_is_a_clear_400(running, content):
    response = post(running, auditor_token("acme"), content=content)
    assert response.status_code == 400 and response.json()["error"]["message"]


def test_a_text_over_the_limit_is_refused(running):
    token, large = auditor_token("acme"), b" " * (MAX_BODY_BYTES + 1)
    assert post(running, token, content=large).status_code == 413
    assert post(running, token, content=iter([large])).status_code == 413
    assert post(running, token, {"text": "a " * 60_000, "scorer": "any"}).status_code == 413


def test_a_result_is_signed_and_the_text_is_not_kept(running, texts):
    text, before = texts["acme"] + " xyzzy", set(running.ledger.keys())
    with running.http(auditor_token("acme")) as http:
        saved = http.post(ROUTE, json={"text": text, "sign": True}).content
        key = read_public_keys(http.get("/v1/watermark/public-key").content)
    assert read_signed(saved, key)[0].claims.sha256 == hashlib.sha256(text.encode()).hexdigest()
    assert set(running.ledger.keys()) <= before
    assert not any(b"xyzzy" in path.read_bytes() for path in running.folder.rglob("*") if path.is_file())


def test_a_file_is_read_and_the_signature_is_of_its_bytes(running, texts):
    word, token = copies.word(f"<body><pre>{html.escape(texts['acme'])}</pre></body>"), auditor_token("acme")
    answer = post(running, token, {"file": base64.b64encode(word).decode(), "sign": True}).json()
    assert (answer["key"], answer["format"]) == ("acme-1", "docx") and answer["spans"][0]["end"] <= len(answer["text"])
    assert (
        jwt.decode(answer["signed"], options={"verify_signature": False})["sha256"] == hashlib.sha256(word).hexdigest()
    )
    refused = post(running, token, {"file": base64.b64encode(word[:500]).decode()})
    assert refused.status_code == 400 and "damaged" in refused.json()["error"]["message"]


def test_json_lines_is_not_taken_for_one_text(running):
    rows = base64.b64encode(b'{"text": "One"}\n{"text": "Two"}').decode()
    refused = post(running, auditor_token("acme"), {"file": rows, "file_name": "rows.JSONL"})
    assert refused.status_code == 400 and "a row at a time" in refused.json()["error"]["message"]


def test_the_public_check_gives_a_signed_verdict_and_no_score(running, texts):
    def check(tenant, **body):
        return httpx.post(f"{running.url}/v1/watermark/check/{tenant}", json=body, timeout=600)

    assert [check("beta", text=" ").status_code for _ in range(5)] == [400] * 5  # and they use up no turn
    reply = check("beta", text=texts["beta"])
    assert reply.json().keys() == {"verdict", "reason", "searched", "key_history", "signed"}
    (signed,) = read_signed(reply.content, trusted_keys(running.folder / "keys"))
    assert signed.result.verdict == "watermarked" and signed.matches(texts["beta"].encode()) == "same"
    assert not re.search(r"\d", check("beta", text="Too short.").json()["reason"])
    assert check("beta", text="a", alpha=0.01).status_code == 403
    assert 429 in [check("beta", text="a").status_code for _ in range(4)]
    closed, unknown = check("acme", text="a"), check("nobody", text="a")
    assert closed.status_code == 404 and closed.json() == unknown.json()


def test_a_token_for_verdicts_has_no_limit_and_gets_nothing_else(running, texts):
    with running.http("for-verdicts") as http:
        paths = [ROUTE, "/v1/watermark/check/acme", *["/v1/watermark/check/beta"] * 5]
        replies = [http.post(path, json={"text": texts["acme"]}).raise_for_status() for path in paths]
        assert [reply.json()["verdict"] == "watermarked" for reply in replies] == [True] * 2 + [False] * 5
        assert "signed" in replies[0].json() and not re.search("p_value|acme|beta", replies[0].text)
        assert replies[0].json()["searched"] == {"tenants": []}
        assert (
            http.post(ROUTE, json={"text": "a", "spans": True}).status_code == http.get("/v1/audit").status_code == 403
        )


def test_each_detection_leaves_a_log_line_with_who_asked_and_no_text(running, texts):
    before = len(running.logged("detection"))
    post(running, "for-verdicts", {"text": texts["acme"]})
    post(running, auditor_token("beta"), {"text": "plugh"})
    lines = running.logged("detection")[before:]
    assert [(line["caller"], line["tenants"], line["verdict"]) for line in lines] == [
        ("regulator", "all", "watermarked"),
        ("", ["beta"], "uncertain"),
    ]
    assert "plugh" not in running.log.read_text()


def test_an_auditor_may_send_a_group(running, texts):
    words = texts["acme"].split(" ")
    body = {"texts": ["Nothing here."] + [" ".join(words[at : at + 8]) for at in range(0, len(words), 8)]}
    found = post(running, auditor_token("acme"), body).json()
    assert (found["verdict"], found["key"], found["group"]) == ("watermarked", "acme-1", "all")
    assert found["texts"] == len(set(body["texts"])) and "0" not in [each["source"] for each in found["strongest"]]
    assert post(running, auditor_token("beta"), body).json()["verdict"] != "watermarked"
    assert post(running, "for-verdicts", body).status_code == 403
    assert post(running, auditor_token("acme"), {"texts": []}).status_code == 400
