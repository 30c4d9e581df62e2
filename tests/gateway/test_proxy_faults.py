"""Twenty ways in which OpenAI-compatible proxies have gone wrong. The twentieth is test_secrets.py."""

import asyncio
import json
import signal
import socket

import httpx
import openai
import pytest

from dandyroll_harness.calls import CHAT, body, chat, events, headers, many, metric, receipt, session
from dandyroll_harness.gateway import api_token
from dandyroll_harness.processes import free_port, redis_server, wait_until
from dandyroll_harness.scripted_backend import FINGERPRINT

METRICS = free_port()


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(plugin_gateway, redis):
    with plugin_gateway(redis=redis.url, metrics_listen=METRICS) as running:
        yield running


def text_of(reply):
    return "".join(choice["delta"].get("content", "") for event in events(reply)[:-1] for choice in event["choices"])


@pytest.mark.parametrize("write_size", [1, 37, 10**6])
def test_01_output_does_not_depend_on_where_reads_fall(gateway, write_size):
    expected = chat(gateway, stream=True, seed=1, max_tokens=12)
    reply = chat(gateway, stream=True, seed=1, max_tokens=12, script={"write_size": write_size, "pace": 1e-4})
    assert reply.content == expected.content
    assert receipt(gateway, reply)["tokens"] == 12


def test_02_a_character_cut_between_reads_survives(gateway):
    script = {"replace": [['"content":" w', '"content":"中 w']], "write_size": 1, "pace": 1e-4}
    assert text_of(chat(gateway, stream=True, max_tokens=3, script=script)).count("中") == 3


def test_03_only_cr_and_lf_end_a_line(gateway):
    script = {"replace": [['"content":" w', '"content":"\u2028\x85 w'], ["\n", "\r\n"]]}
    assert text_of(chat(gateway, stream=True, max_tokens=3, script=script)).count("\u2028\x85") == 3


def test_04_a_very_long_event_passes(gateway):
    script = {"replace": [['"content":""', f'"content":"{"x" * 700_000}"']]}
    assert text_of(chat(gateway, stream=True, script=script)).count("x") == 700_000


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"stream": True, "script": {"hold_after": 20}}, 20),
        ({"stream": True, "script": {"hold": True}}, 0),
        ({"script": {"hold": True}}, 0),
    ],
    ids=["mid-stream", "before the first token", "not streamed"],
)
def test_05_a_client_that_leaves_aborts_the_generation_and_leaves_a_record(gateway, request, fields, tokens):
    before, label, payload = gateway.backend.seen()["aborted"], request.node.callspec.id, json.dumps(body(**fields))
    head = (
        f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {api_token('acme')}\r\nx-dandyroll-workload: {label}"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port)) as client:
        client.sendall(f"{head}\r\nContent-Length: {len(payload)}\r\n\r\n{payload}".encode())
        wait_until(lambda: gateway.backend.seen()["open"])
        received = b""
        while received.count(b'"content":" w') < tokens:
            received += client.recv(65536)
    wait_until(lambda: gateway.backend.seen()["aborted"] == before + 1)
    (record,) = wait_until(lambda: [record for record in gateway.records() if record["workload"] == label])
    assert (record["ending"], record["tokens"], record["complete"]) == ("client_left", tokens, False)


def test_06_the_usage_chunk_reaches_only_those_who_asked(gateway):
    unasked = chat(gateway, stream=True)
    assert all(len(event["choices"]) == 1 and "usage" not in event for event in events(unasked)[:-1])
    assert events(unasked)[-2]["system_fingerprint"] == FINGERPRINT
    assert receipt(gateway, unasked)["usage"]["completion_tokens"] == 60

    running_totals = [['"choices":[{', '"usage":{"prompt_tokens":100,"completion_tokens":7},"choices":[{']]
    asked = chat(gateway, stream=True, stream_options={"include_usage": True}, script={"replace": running_totals})
    assert (
        events(asked)[-2]["usage"]["completion_tokens"] == receipt(gateway, asked)["usage"]["completion_tokens"] == 60
    )


@pytest.mark.parametrize("end", ["reset", "clean"])
def test_07_a_cut_stream_ends_with_an_error(gateway, end):
    served, script = gateway.backend.seen()["served"], {"events": 31, "end": end}
    reply = chat(gateway, stream=True, script=script)
    *chunks, error, done = events(reply)
    assert (len(chunks), error["error"]["code"], done) == (31, "backend_failed", "[DONE]")
    assert all(chunk["choices"][0]["finish_reason"] is None for chunk in chunks)
    assert gateway.backend.seen()["served"] == served + 1
    record = receipt(gateway, reply)
    assert (record["ending"], record["tokens"], record["complete"]) == ("backend_failed", 30, False)
    with pytest.raises(openai.APIError, match="cut off"):
        list(gateway.client("acme").chat.completions.create(**body(stream=True), extra_body={"script": script}))


def test_08_a_pooled_connection_that_dies_is_retried(plugin_gateway):
    with plugin_gateway() as gateway:
        replies = [chat(gateway, script={"drop_reused_connection": True}) for _ in range(3)]
        assert [reply.status_code for reply in replies] == [200] * 3
        assert gateway.backend.seen()["served"] == 5
        gateway.stop()
        assert len(gateway.records()) == 3


async def test_09_concurrency_does_not_stop_at_100(gateway):
    sending = asyncio.create_task(many([gateway.url], 150, 150, stream=True, max_tokens=5, script={"hold": True}))
    await asyncio.to_thread(wait_until, lambda: gateway.backend.seen()["open"] == 150)
    gateway.backend.change(release=True)
    assert (await sending)[0] == {200: 150}


@pytest.mark.parametrize("concurrency", [10, 500])
async def test_10_many_short_calls_all_succeed(gateway, concurrency):
    assert (await many([gateway.url], 1000, concurrency, max_tokens=1))[0] == {200: 1000}


@pytest.mark.slow
def test_11_only_silence_times_out(plugin_gateway):
    with plugin_gateway(timeouts={"idle": "2s"}) as gateway:
        slow_but_steady = chat(gateway, stream=True, max_tokens=14, script={"pace": 0.25})
        assert receipt(gateway, slow_but_steady)["complete"]
        assert events(chat(gateway, stream=True, script={"hold_after": 3}))[-2]["error"]["code"] == "backend_timeout"
        assert chat(gateway, script={"hold": True}).status_code == 504
        wait_until(lambda: gateway.backend.seen()["open"] == 0)


def test_12_a_compressed_reply_gets_its_own_length(gateway):
    reply = chat(gateway, seed=1, script={"gzip": True})
    assert gateway.backend.seen()["headers"]["Accept-Encoding"] == "identity"
    assert "content-encoding" not in reply.headers
    assert reply.content == chat(gateway, seed=1).content


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("value", ["-9999.0", "null", "NaN", "-Infinity"])
def test_13_logprobs_without_a_value_are_counted_apart(gateway, value, stream):
    script = {"replace": [['"logprob":-1.', f'"logprob":{value},"was":-1.']]}
    reply = chat(gateway, stream=stream, seed=1, max_tokens=100, script=script)
    record = receipt(gateway, reply)
    assert reply.content == chat(gateway, stream=stream, seed=1, max_tokens=100).content
    assert record["token_fates"]["unknown"] > 0
    assert (record["status"], record["complete"]) == ("marked", False)
    assert 0 < record["carrier_nats"] < 200


def test_13_a_failure_that_our_logprobs_caused_is_retried_without_them(gateway):
    reply = chat(gateway, max_tokens=200, script={"status": 500, "only_with_logprobs": True})
    record = receipt(gateway, reply)
    assert (record["status"], record["complete"], record["token_fates"]["unknown"]) == ("marked", False, 196)
    assert chat(gateway, logprobs=True, script={"status": 500, "only_with_logprobs": True}).status_code == 500


def test_14_tokens_are_counted_against_usage(gateway):
    script = {"replace": [['"completion_tokens":60', '"completion_tokens":64']]}
    record = receipt(gateway, chat(gateway, stream=True, script=script))
    assert (record["tokens"], record["usage"]["completion_tokens"], record["complete"]) == (60, 64, False)


def test_15_tool_call_chunks_keep_their_index_and_last_arguments(gateway):
    call = '"delta":{"tool_calls":[{"index":0,"function":{"arguments":"{}"}}],"was":"'
    reply = chat(gateway, stream=True, n=2, max_tokens=5, script={"replace": [['"delta":{"content":"', call]]})
    last = [event["choices"][0] for event in events(reply)[-3:-1]]
    assert [(choice["index"], choice["finish_reason"]) for choice in last] == [(0, "length"), (1, "length")]
    assert all(choice["delta"]["tool_calls"][0]["function"]["arguments"] == "{}" for choice in last)
    assert [record["tool"]["tokens"] for record in receipt(gateway, reply)["records"]] == [5, 5]


def test_16_choices_are_kept_apart(gateway):
    reply = chat(gateway, stream=True, n=2)
    assert [event["choices"][0]["index"] for event in events(reply)[2:6]] == [0, 1, 0, 1]
    records = receipt(gateway, reply)["records"]
    assert [(record["choice"], record["tokens"], record["status"]) for record in records] == [
        (0, 60, "marked"),
        (1, 60, "marked"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_17_unknown_fields_pass_both_ways(gateway, stream):
    script = {"replace": [['"index":0', '"novel":[1],"index":0'], ['"created"', '"newer":{"a":null},"created"']]}
    reply = chat(gateway, stream=stream, made_up={"big": 10**30}, script=script)
    assert gateway.backend.seen()["body"]["made_up"] == {"big": 10**30}
    for chunk in events(reply)[:-1] if stream else [reply.json()]:
        assert (chunk["newer"], chunk["choices"][0]["novel"]) == ({"a": None}, [1])


async def test_18_a_frozen_redis_holds_up_no_request(gateway, redis):
    redis.send_signal(signal.SIGSTOP)
    try:
        statuses, ids = await many([gateway.url], 300, 10)
        wait_until(lambda: metric(METRICS, "dandyroll_redis_down"))
        assert statuses == {200: 300}
        assert wait_until(lambda: metric(METRICS, "dandyroll_spool_depth") >= 300)
        assert len(gateway.logged("records are not reaching Redis; spooling")) == 1
    finally:
        redis.send_signal(signal.SIGCONT)
    wait_until(lambda: metric(METRICS, "dandyroll_spool_depth") == 0)
    assert sorted(record["id"] for record in gateway.records_of(ids)) == sorted(ids)


async def test_19_nothing_is_left_behind_by_distinct_or_aborted_requests(gateway):
    async def abort(number):
        fields = body(stream=True, script={"pace": 1}) | {"messages": [{"role": "user", "content": str(number)}]}
        async with http.post(gateway.url + CHAT, json=fields, headers=headers()) as reply:
            await reply.content.readany()
            reply.close()

    async with session() as http:
        await asyncio.gather(*map(abort, range(200)))
    wait_until(lambda: metric(METRICS, "dandyroll_backend_in_flight") == gateway.backend.seen()["open"] == 0)


def test_a_token_with_hundreds_of_groups_fits_and_a_longer_header_gets_a_json_error(gateway):
    assert chat(gateway, extra_headers={"Cookie": "g" * 60_000}).status_code == 200
    assert chat(gateway, extra_headers={"Authorization": "Bearer " + "g" * 60_000}).status_code == 401
    refusal = chat(gateway, extra_headers={"Authorization": "Bearer " + "g" * 66_000})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (431, "header_too_large")
    assert "ggg" not in refusal.text + gateway.log.read_text()
