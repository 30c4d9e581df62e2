"""Canary keys, tokens and text go through every failure path at debug level, and come out nowhere."""

import signal
import socket

import httpx
import pytest

from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.calls import CHAT, body
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config
from dandyroll_harness.otlp import otlp_receiver
from dandyroll_harness.processes import dandyroll, free_port, redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend

KEY = 8_123_456_789_012_345_678
TEXT, WRONG_TOKEN, BACKEND_KEY, PASSWORD = "canary-text", "canary-token", "canary-backend-key", "canary-password"
OUTPUT = {"replace": [['"content":" w', f'"content":"{TEXT} w']]}


def canary(**fields):
    return body() | {"messages": [{"role": "user", "content": TEXT}], "user": TEXT, "script": OUTPUT} | fields


REQUESTS = [
    canary(),
    canary(stream=True, temperature=0),
    canary(model=TEXT),
    canary(temperature=TEXT),
    canary(vllm_xargs=TEXT),
    canary(stream_options={"include_usage": TEXT}),
    canary(n=10**6),
    canary(script={"status": 500}),
    canary(script={"status": 401}),
    canary(script={"status": 504, "type": "text/html", "text": TEXT}),
    canary(script={"hold": True}),
    canary(stream=True, script=OUTPUT | {"hold_after": 3}),
    canary(stream=True, script=OUTPUT | {"events": 5, "end": "reset"}),
    canary(script={"replace": [['"index":0', f'"index":"{TEXT}"']]}),
    canary(stream=True, script={"replace": [['"content":', TEXT]]}),
    canary(stream=True, script={"replace": [['"token_ids":[', '"token_ids":[1']]}),
]
RAW_REQUESTS = [
    f"POST {CHAT} HTTP/1.1\r\nAuthorization: Bearer {WRONG_TOKEN}\0\r\n\r\n",
    f"POST {CHAT} HTTP/1.1\r\nAuthorization: Bearer {WRONG_TOKEN}{'x' * 20_000}\r\n\r\n",
    f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {api_token('acme')}\r\n"
    f"Transfer-Encoding: chunked\r\n\r\n{TEXT}\r\n",
    f"{TEXT} /{WRONG_TOKEN} nonsense\r\n\r\n",
]


@pytest.fixture
def backend(tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/acme-1.key").write_text(str(KEY))
    (tmp_path / "backend.secret").write_text(BACKEND_KEY)
    with scripted_backend(tmp_path / "keys", "plugin", "--api-key", BACKEND_KEY) as running:
        yield running


def test_no_secret_reaches_a_log_span_metric_record_or_error(tmp_path, backend, stack):
    redis = stack.enter_context(redis_server(tmp_path / "redis"))
    connect(redis.url).config_set("requirepass", PASSWORD)
    url, metrics = redis.url.replace("//", f"//:{PASSWORD}@"), free_port()
    backends = [{"url": backend.url, "watermark": "plugin", "api_key_file": "backend.secret"}]
    tenant = {"watermark": {"key": "acme-1"}, "served_match": True, "limits": {"requests_per_minute": 1000}}
    write_config(tmp_path, backends, {"acme": tenant}, redis=url, metrics_listen=metrics, timeouts={"idle": "1s"})
    receiver = stack.enter_context(otlp_receiver("http/protobuf"))
    running = stack.enter_context(gateway(tmp_path, "--log-level", "debug", env=receiver.env))
    http, auditor = running.http(api_token("acme")), running.http(auditor_token("acme"))

    replies = [http.post(CHAT, json=fields) for fields in REQUESTS]
    assert str(KEY) not in str(backend.seen())
    replies += [
        http.post(CHAT, content=f'{{"messages": {TEXT}'),
        http.post(CHAT, content=TEXT, headers={"Content-Encoding": "gzip"}),
        http.post(f"/v1/{TEXT}?key={WRONG_TOKEN}"),
        http.get(f"/v1/receipts/{TEXT}"),
        running.http(WRONG_TOKEN).post(CHAT, json=canary()),
        auditor.post("/v1/watermark/detect", json={"text": TEXT}),
        auditor.post("/v1/watermark/detect", json={"text": [TEXT]}),
    ]
    for request in RAW_REQUESTS:
        with socket.create_connection(("127.0.0.1", httpx.URL(running.url).port)) as client:
            client.sendall(request.encode())
            client.recv(1)

    (tmp_path / "keys/bad.key").write_text(f"{KEY}x")
    (tmp_path / "tenants/bad.yaml").write_text(f"api_keys: [{WRONG_TOKEN}]\nwatermark: {{key: {KEY}}}")
    wait_until(lambda: running.logged("the config was not reloaded"))
    redis.send_signal(signal.SIGSTOP)
    replies += [reply := http.post(CHAT, json=canary()), http.get(f"/v1/receipts/{reply.headers['x-request-id']}")]
    wait_until(lambda: running.logged("records are not reaching Redis; spooling"))
    redis.send_signal(signal.SIGCONT)
    backend.process.kill()
    replies.append(http.post(CHAT, json=canary()))
    scrape, check = (
        httpx.get(f"http://127.0.0.1:{metrics}/metrics").text,
        dandyroll("check", "--config", tmp_path, check=False),
    )
    running.stop()
    wait_until(lambda: "backend_timeout" in receiver.text() or "backend_failed" in receiver.text())

    client = connect(url)
    client.config_set("rdbcompression", "no")
    places = {
        "log": running.log.read_text(),
        "telemetry": receiver.text(),
        "scrape": scrape,
        "check": check.stdout + check.stderr,
        "records": str(running.records()),
        "redis": str([(key, client.dump(key)) for key in client.scan_iter()]),
        "spool": str([path.read_bytes() for path in (tmp_path / "state").glob("spool*")]),
        "errors": str([reply.text[reply.text.find('{"error"') :] for reply in replies if '{"error"' in reply.text]),
        "headers": str([reply.headers for reply in replies]),
    }
    assert TEXT in replies[0].text
    assert all(len(text) > 100 for text in places.values())
    assert {reply.status_code for reply in replies} >= {200, 400, 401, 404, 500, 502, 503, 504}
    secrets = ("canary", str(KEY), f"{KEY:x}", api_token("acme"), auditor_token("acme"))
    assert [(place, secret) for place, text in places.items() for secret in secrets if secret in text] == []
