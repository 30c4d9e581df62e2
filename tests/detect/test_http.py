"""`POST /v1/watermark/detect` on a real gateway."""

import base64
import hashlib
import html

import jwt
import pytest

from dandyroll_engine.detect import Watermark
from dandyroll_engine.keys import read_key
from dandyroll_gateway.attribution import signing
from dandyroll_gateway.attribution.remote import MAX_BODY_BYTES
from dandyroll_gateway.ledger.connection import connect
from dandyroll_gateway.ledger.signing import create_signing_key, read_public_keys
from dandyroll_harness import copies
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config
from dandyroll_harness.processes import redis_server

ROUTE = "/v1/watermark/detect"


@pytest.fixture(scope="module")
def running(tmp_path_factory, record_served):
    folder = tmp_path_factory.mktemp("config")
    tenants = {name: {"watermark": {"key": f"{name}-1", "scheme": "gumbel"}} for name in ("acme", "beta")}
    tenants["beta"]["caller_detections_per_minute"] = 3
    with redis_server(folder / "redis") as server, connect(server.url) as client:
        write_config(folder, [], tenants, redis=server.url)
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
    assert (own["verdict"], own["key"], own["candidates"], len(own["spans"])) == ("watermarked", "acme-1", 1, 1)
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
        saved = http.post(ROUTE, json={"text": text, "sign": True}).json()
        key = read_public_keys(http.get("/v1/watermark/public-key").content)
    assert signing.verify_saved(saved, key)["sha256"] == hashlib.sha256(text.encode()).hexdigest()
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
