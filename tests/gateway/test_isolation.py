"""With no limits set, nothing that one tenant sends or leaves unread harms another."""

import gzip
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from dandyroll_harness.calls import CHAT, body, chat, events, headers, metric, receipt
from dandyroll_harness.gateway import api_token, auditor_token, gateway, peak_growth, write_config
from dandyroll_harness.processes import free_port, wait_until
from dandyroll_harness.scripted_backend import MODEL, scripted_backend

MARK = {"key": "acme-1", "scheme": "gumbel"}
TENANTS = {
    "acme": {"watermark": MARK},
    "other": {"watermark": {"key": "other-1", "scheme": "gumbel"}},
    "spent": {"watermark": MARK, "limits": {"requests_per_minute": 1}},
    "single": {"watermark": MARK, "limits": {"concurrent_requests": 1}},
    "metered": {"watermark": MARK, "limits": {"tokens_per_minute": 50_000}},
    "named": {"watermark": "off", "models": {MODEL: {"watermark": MARK}}},
}
MODELS = json.dumps({MODEL: "weights", "alias": "weights", "unrelated": "other-weights"})
METRICS = free_port()


@pytest.fixture(scope="module")
def shared(plugin_gateway):
    with plugin_gateway(TENANTS, backend_flags=["--raw", "--responses", "--models", MODELS]) as running:
        yield running


@pytest.fixture(scope="module")
def impatient(plugin_gateway):
    with plugin_gateway(TENANTS, timeouts={"idle": "3s"}, metrics_listen=METRICS) as running:
        chat(running, **LONG)  # the backend draws these tokens once
        yield running


def post(running, path, content, tenant="acme", **extra):
    return httpx.post(running.url + path, content=content, headers=headers(tenant) | extra, timeout=120)


def respond(running, tenant="acme", **fields):
    return post(running, "/v1/responses", json.dumps({"model": MODEL, "input": "Hi"} | fields), tenant)


def code(reply):
    return reply.status_code, reply.json()["error"]["code"]


def listing(name, item, count):
    return b'{"model":"scripted","%b":[%b]}' % (name, b",".join([item] * count))


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        ("/v1/responses", lambda: listing(b"include", b"0", 10**6), "field_too_large"),
        ("/v1/responses", lambda: listing(b"include", b"0", 30_000), "invalid_value"),
        (CHAT, lambda: listing(b"logit_bias", b"[]", 3 * 10**6), "too_many_values"),
        (CHAT, lambda: b"{%b}" % b",".join(b'"%d":0' % name for name in range(10**6)), "too_many_fields"),
        (CHAT, lambda: b'{"%b":0}' % (b"a" * 10**7), "too_many_fields"),
        (CHAT, lambda: listing(b"messages", b'{"content":[{"uuid":"a"}]}', 20_000), "too_many_values"),
        ("/v1/completions", lambda: listing(b"prompt", b'"a"', 1_900_000), "too_many_choices"),
    ],
)
def test_a_body_of_many_small_things_is_refused_before_they_are_built(shared, path, content, expected):
    data = content()
    with peak_growth(shared) as growth:
        assert code(post(shared, path, data)) == (400, expected)
    assert growth() < max(5 * len(data), 8e6)


def test_what_real_clients_send_is_within_the_limits(shared):
    turns = [{"role": "user", "content": [{"type": "text", "text": "Go on. " * 50}]}] * 5000
    bias = {str(token): -100 for token in range(150_000)}
    assert chat(shared, messages=turns, logit_bias=bias).status_code == 200
    assert shared.backend.seen()["body"]["messages"] == turns
    assert post(shared, "/v1/completions", listing(b"prompt", b"12345", 10**6)).status_code == 200


def test_a_tenant_over_its_limit_is_refused_before_its_body_is_read(shared):
    chat(shared, "spent")
    packed = gzip.compress(listing(b"include", b"0", 10**6))
    assert code(post(shared, "/v1/responses", packed, "spent", **{"Content-Encoding": "gzip"}))[0] == 429


MANY_CHOICES = {"n": 128, "max_tokens": 400, "seed": 1, "temperature": 0.7}


@pytest.mark.parametrize("wish", [{}, {"logprobs": True, "top_logprobs": 1}], ids=["text", "own logprobs"])
@pytest.mark.slow
def test_a_large_reply_is_recorded_whole_and_filtered_outside_the_worker(shared, wish):
    fields = MANY_CHOICES | wish
    single = chat(shared, **fields | {"n": 1}).json()["choices"][0]
    chat(shared, **fields | {"n": 16})  # starts the process that taps
    with peak_growth(shared) as growth, peak_growth(shared, recursive=False) as workers_growth:
        reply = chat(shared, **fields)
    size = len(httpx.post(shared.backend.url + CHAT, json=shared.backend.seen()["body"], timeout=60).content)
    assert reply.json()["choices"] == [single | {"index": index} for index in range(128)]
    assert [(record["status"], record["tokens"]) for record in receipt(shared, reply)["records"]] == [
        ("marked", 400)
    ] * 128
    assert size > 10**7 and growth() < 5 * size and workers_growth() < 2 * size


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.slow
def test_a_stream_goes_on_in_order_after_a_large_event(shared, newline):
    script = {"replace": [['"content":""', f'"content":"{"x" * 50}"'], *[["x" * 10, "x" * 100]] * 5, ["\n", newline]]}
    reply, plain = chat(shared, stream=True, seed=1, script=script), chat(shared, stream=True, seed=1)
    first, *rest = events(reply)
    assert (len(first["choices"][0]["delta"]["content"]), rest) == (5 * 10**6, events(plain)[1:])
    assert receipt(shared, reply)["complete"]


@pytest.mark.slow
def test_a_stream_whose_filter_is_killed_is_not_blamed_on_the_backend(shared):
    script = {"replace": [['"content":""', f'"content":"{"x" * 50}"'], *[["x" * 10, "x" * 100]] * 5]}
    chat(shared, stream=True, script=script)  # starts the pool
    workers = psutil.Process(shared.process.pid).children()
    for pooled in (child for worker in workers for child in worker.children() if "spawn_main" in str(child.cmdline())):
        pooled.kill()
    reply = chat(shared, stream=True, script=script)
    assert (events(reply)[0]["error"]["code"], receipt(shared, reply)["ending"]) == ("job_failed", "other")


def connection(running, head=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", httpx.URL(running.url).port))
    client.sendall(head)
    return client


def request_head(tenant, length):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {api_token(tenant)}\r\n"
    return f"{head}Content-Length: {length}\r\n\r\n".encode()


def timeouts():
    return metric(METRICS, "dandyroll_errors_total", error_type="client_timeout")


@pytest.mark.slow
def test_an_unfinished_upload_counts_and_times_out(impatient):
    with connection(impatient, request_head("single", 100) + b"{") as upload:
        wait_until(lambda: chat(impatient, "single").status_code == 429, timeout=3)
        assert upload.recv(4096).startswith(b"HTTP/1.1 408")
    assert chat(impatient, "single").status_code == 200


def test_uploads_hold_no_more_than_their_tenants_share_of_memory(shared):
    with ExitStack() as uploads:
        for _ in range(17):
            uploads.enter_context(connection(shared, request_head("acme", 30 * 10**6)))
        wait_until(lambda: post(shared, CHAT, b" " * 2 * 10**6).status_code == 429)
        assert code(post(shared, CHAT, b" " * 2 * 10**6)) == (429, "too_much_in_flight")
        assert chat(shared, "other", padding="a" * 3 * 10**6).status_code == 200
    wait_until(lambda: chat(shared, padding="a" * 3 * 10**6).status_code == 200)


LONG = {"n": 128, "max_tokens": 100, "logprobs": True, "top_logprobs": 20, "seed": 1}


def test_a_reply_too_large_to_hold_is_not_blamed_on_the_backend(plugin_gateway):
    with plugin_gateway(TENANTS, limits={"body": "1MB", "memory": "2MB"}) as running:
        refused = chat(running, **LONG | {"n": 32})
        assert code(refused) == (502, "reply_too_large")
        assert receipt(running, refused)["ending"] == "other"


def test_an_unread_reply_counts_and_times_out(impatient):
    before, payload = timeouts(), json.dumps(body(**LONG)).encode()
    with connection(impatient, request_head("single", len(payload)) + payload) as reader:
        assert reader.recv(12) == b"HTTP/1.1 200"
        assert chat(impatient, "single").status_code == 429
        wait_until(lambda: timeouts() > before)
        assert chat(impatient, "single").status_code == 200


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat/comp", b"GET /livez HTTP/1.1\r\nHost: a\r\n\r\n"])
@pytest.mark.slow
def test_a_connection_without_a_token_cannot_stay_open(impatient, sent):
    before = timeouts()
    with connection(impatient, sent) as silent, suppress(ConnectionResetError):
        while silent.recv(4096):
            pass
    wait_until(lambda: timeouts() > before)


def test_a_tenants_idle_connection_stays_open(impatient):
    request = f"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {api_token('acme')}\r\n\r\n".encode()
    with connection(impatient, request) as kept:
        assert kept.recv(4096).startswith(b"HTTP/1.1 200")
        with connection(impatient) as silent, suppress(ConnectionResetError):
            silent.recv(1)  # a younger one has been closed
        kept.sendall(request)
        assert kept.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.slow
def test_one_tenants_detections_leave_room_for_anothers(shared):
    question, stop = {"token_ids": [number * 7919 % 50_000 for number in range(50_000)]}, threading.Event()
    statuses = []

    def flood():
        with shared.http(auditor_token("acme")) as http:
            while not stop.is_set():
                statuses.append(http.post("/v1/watermark/detect", json=question).status_code)
                time.sleep(0.2 * (statuses[-1] != 200))

    with ThreadPoolExecutor(40) as pool, shared.http(auditor_token("other")) as http:
        try:
            for _ in range(40):
                pool.submit(flood)
            wait_until(lambda: set(statuses) - {200}, timeout=120)
            answers = [http.get("/v1/audit"), http.post("/v1/watermark/detect", json={"token_ids": [1] * 50})]
        finally:
            stop.set()
    assert [answer.status_code for answer in answers] == [200, 200]
    assert set(statuses) == {200, 429}


@pytest.mark.parametrize("name", ['"uuid"', '"\\u0075ui\\u0064" '])
def test_tenants_never_share_a_cached_picture(shared, name):
    part = f'{{"type": "image_url", {name}: "img-1"}}, {{"uuid": null}}'
    call = '{"function": {"arguments": {"uuid": "kept"}}}'
    content = f'{{"model": "{MODEL}", "messages": [{{"content": [{part}], "tool_calls": [{call}]}}]}}'

    def sent(tenant):
        post(shared, CHAT, content, tenant).raise_for_status()
        (message,) = shared.backend.seen()["body"]["messages"]
        assert message["tool_calls"] == [json.loads(call)] and message["content"][1] == {"uuid": None}
        return message["content"][0]["uuid"]

    assert sent("acme") == sent("acme") != sent("other")
    assert code(post(shared, CHAT, content.replace('"img-1"', "1"))) == (400, "invalid_value")


def test_tenants_never_share_a_session(shared):
    def sent(tenant):
        chat(shared, tenant, session_id="s", vllm_xargs={"session_id": "s"})
        fields = shared.backend.seen()["body"]
        return {fields["session_id"], fields["vllm_xargs"]["session_id"]}

    assert not sent("acme") & sent("other")


def test_a_stored_response_is_its_tenants_alone(shared):
    first, theirs = (respond(shared, tenant, request_id="mine").json()["id"] for tenant in ("acme", "other"))
    assert first != theirs
    assert respond(shared, previous_response_id=first).status_code == 200
    assert code(respond(shared, "other", previous_response_id=first)) == (404, "previous_response_not_found")


@pytest.mark.slow
def test_a_stored_response_is_continued_on_the_backend_that_has_it(tmp_path):
    with ExitStack() as stack:
        backends = [stack.enter_context(scripted_backend(tmp_path / "keys", "plugin", "--responses")) for _ in "ab"]
        listed = [{"url": backend.url, "watermark": "plugin"} for backend in backends]
        running = stack.enter_context(gateway(write_config(tmp_path, listed, {"acme": {"watermark": MARK}})))
        previous = respond(running).json()["id"]
        for turn in range(20):
            previous = (
                respond(running, input=f"Turn {turn}", previous_response_id=previous).raise_for_status().json()["id"]
            )


def test_a_picture_is_not_counted_as_a_quarter_million_tokens(shared):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "Ab9/" * 250_000}}
    held = body(stream=True, script={"hold_after": 1}) | {"messages": [{"role": "user", "content": [picture]}]}
    with httpx.stream("POST", shared.url + CHAT, json=held, headers=headers("metered")) as open_reply:
        assert open_reply.status_code == chat(shared, "metered").status_code == 200
        long = held | {"messages": [{"role": "user", "content": "the " * 250_000}]}
        with httpx.stream("POST", shared.url + CHAT, json=long, headers=headers("metered")):
            assert chat(shared, "metered").status_code == 429


@pytest.mark.parametrize(("model", "status"), [(MODEL, "marked"), ("alias", "marked"), ("unrelated", "off")])
def test_a_policy_covers_every_name_of_its_model(shared, model, status):
    assert receipt(shared, chat(shared, "named", model=model), "named")["status"] == status
