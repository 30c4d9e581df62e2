"""The plugin in a real vLLM. The tests share one engine, as a start costs half a minute.

It schedules asynchronously, as a GPU does. The engine of `test_speculation.py` does not.
"""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import msgspec
import numpy as np
import pytest
from tokenizers import Tokenizer

from dandyroll_engine import side_channel
from dandyroll_engine.carrier.p_values import text_test
from dandyroll_engine.keys import create_key, read_key
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_gateway.wire.tokens import joined
from dandyroll_harness.gateway import api_token, gateway, write_config
from dandyroll_harness.near_ties import AS_TOOL_CALL, assert_marked_and_repeatable, margins
from dandyroll_harness.plugin_engine import (
    KEYS,
    MARKS,
    assert_drawn_under,
    body,
    complete,
    distributions,
    plugin_engine,
    post,
    redrawn,
    run_inside_vllm,
)
from dandyroll_harness.processes import wait_until
from dandyroll_harness.vllm import MODEL

pytestmark = pytest.mark.vllm

STORY = [{"role": "user", "content": "Tell me a story."}]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    # In float32 a row's logits hardly depend on the rest of the batch.
    flags = "--enable-log-requests", "--dtype=float32", "--enable-auto-tool-choice", "--tool-call-parser=hermes"
    env = {"DANDYROLL_TEST_ASYNC": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with plugin_engine(tmp_path_factory.mktemp("engine"), *flags, "--async-scheduling", env=env) as server:
        yield server


@pytest.fixture(scope="module")
def mixed_batch(engine):
    """A choice for each of MARKS, then an unmarked one and a greedy one, drawn side by side."""
    return complete(engine, *map(body, MARKS), body(max_tokens=6), body(MARKS[0], temperature=0, max_tokens=6))


@pytest.mark.parametrize("index", range(len(MARKS)))
def test_each_request_of_a_batch_is_drawn_under_its_own_mark(mixed_batch, index):
    choice, mark = mixed_batch[index], MARKS[index]
    assert_drawn_under(choice, mark)
    assert redrawn(choice, mark, KEYS[mark.key] + 1)[0] != choice["token_ids"]


def test_logprobs_are_those_of_the_unmarked_distribution(mixed_batch):
    """The first tokens are unkeyed and the seed is shared, so each scheme reaches its first keyed token by one text."""
    compared = 0
    for choice, mark in zip(mixed_batch, MARKS, strict=False):
        assert np.exp(distributions(choice)).sum(axis=1) == pytest.approx(1, abs=1e-4)
        if mark.context_width < MARKS[2].context_width:
            position = mark.context_width  # keyed here, and not yet in the third request
            assert distributions(choice)[position] == pytest.approx(distributions(mixed_batch[2])[position], abs=1e-3)
            compared += 1
    assert compared == 4


def test_unmarked_and_greedy_requests_are_left_to_vllm(engine, mixed_batch):
    *_, unmarked, greedy = mixed_batch
    assert unmarked["token_ids"] == complete(engine, body(max_tokens=6))[0]["token_ids"]
    assert greedy["token_ids"] == distributions(greedy).argmax(axis=1).tolist()


def test_the_draw_follows_grammar_and_top_p_and_dedup_keeps_its_scope(engine):
    """Three words soon repeat a context."""
    marks = [Watermark(key="acme-1", scheme="gumbel", context_width=1, dedup=d) for d in ("none", "single_turn", "all")]
    words = complete(engine, body(prompt=" red green blue red", max_tokens=1))[0]["prompt_token_ids"]
    *choices, digits = complete(
        engine,
        *(body(mark, prompt=words, allowed_token_ids=words, max_tokens=10, top_p=0.98) for mark in marks),
        body(marks[0], structured_outputs={"regex": "[0-9]{30}"}, max_tokens=10, top_p=0.8),
    )
    for choice, mark in zip([*choices, digits], [*marks, marks[0]], strict=True):
        assert_drawn_under(choice, mark)
    none, single_turn, with_prompt = (sum(redrawn(c, m, 0)[1]) for c, m in zip(choices, marks, strict=True))
    assert none == 9 and 1 <= single_turn <= 3 and with_prompt == 0
    assert digits["text"].isdigit()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ('{"key": "nobody-1"}', "no usable key 'nobody-1'"),
        ('{"key": "spoilt-1"}', "expected one decimal integer"),
        ('{"key": "../acme-1"}', "key: String should match"),
        ('{"key": "acme-1", "scheme": "invisible-ink"}', "scheme: Input should be"),
        ('{"key": "acme-1", "context_width": 17}', "context_width: Input should be less"),
        ('{"key": "acme-1", "colour": 1}', "colour: Extra inputs"),
        ('{"key": ', "Invalid JSON"),
        ([1, 2], "should be string"),
    ],
)
def test_a_bad_mark_is_a_400_for_that_request(engine, argument, cause, stream):
    (engine.keys / "spoilt-1.key").write_text(f"0x{KEYS['acme-1']}")
    reply = post(engine, body(vllm_xargs={XARG: argument}, stream=stream))
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert str(engine.keys) not in reply.text and str(KEYS["acme-1"]) not in reply.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", {"messages": STORY}),
        ("responses", {"input": STORY}),
        ("messages", {"messages": STORY, "max_tokens": 5}),
    ],
)
def test_an_unknown_key_is_a_400_before_the_first_byte_on_every_route(engine, path, fields, stream):
    request = fields | {"model": MODEL, "stream": stream, "vllm_xargs": {XARG: '{"key": "nobody-1"}'}}
    reply = httpx.post(f"{engine.url}/v1/{path}", json=request, timeout=800)
    assert reply.status_code == 400 and "no usable key 'nobody-1'" in reply.json()["error"]["message"]


def test_under_asynchronous_scheduling_requests_that_come_and_go_are_each_drawn_under_their_mark(engine):
    """A step is scheduled before the last one's tokens are known, and a slot passes to a request with another mark."""
    config = httpx.get(f"{engine.url}/server_info?config_format=json", timeout=800).json()["vllm_config"]
    assert config["scheduler_config"]["async_scheduling"] is True

    def in_turn(first):
        marks = [MARKS[(first + turn) % len(MARKS)] for turn in range(3)]
        return [(complete(engine, body(mark, max_tokens=7 + first))[0], mark) for mark in marks]

    with ThreadPoolExecutor(3) as pool:
        for choice, mark in itertools.chain(*pool.map(in_turn, range(3))):
            assert_drawn_under(choice, mark)


@pytest.mark.parametrize("stream", [False, True])
def test_the_side_channel_has_the_ids_and_logprobs_that_vllm_would_have_put_in_the_reply(engine, stream):
    request = body(MARKS[1], n=2, max_tokens=7, logprobs=0)
    expected = post(engine, request).json()["choices"]
    bare = request | {"logprobs": None, "return_token_ids": None, "stream": stream}
    reply = httpx.post(
        f"{engine.url}/v1/completions", json=bare, headers={side_channel.HEADER: side_channel.WITH_PROMPT}, timeout=800
    )
    found = []
    for event in reply.content.split(b"\n\n"):
        if event.startswith(side_channel.COMMENT):
            found.append(msgspec.json.decode(event.removeprefix(side_channel.COMMENT), type=side_channel.Piece))
        else:
            assert b"token_logprobs" not in event
    for choice in expected:
        whole = joined([piece for piece in found if piece.index == choice["index"]])
        assert np.frombuffer(whole.tokens, "<i4").tolist() == choice["token_ids"]
        assert np.frombuffer(whole.prompt, "<i4").tolist() == choice["prompt_token_ids"]
        assert np.frombuffer(whole.logprobs, "<f4") == pytest.approx(choice["logprobs"]["token_logprobs"], abs=1e-3)
        assert (whole.text, whole.closing_tokens) == (choice["text"], 0)
        assert np.frombuffer(whole.ends, "<i4")[-1] == len(whole.text)


@pytest.fixture(scope="module")
def in_front(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "keys").mkdir()
    for keys in (folder / "keys", engine.keys):
        (keys / "lone-1.key").write_text(str(KEYS["acme-1"]))
    tenants = {"acme": {"watermark": {"key": "lone-1", "scheme": "gumbel", "context_width": 2}}}
    with gateway(write_config(folder, [{"url": engine.url, "watermark": "plugin"}], tenants)) as running:
        yield running


def test_the_anthropic_client_streams_a_marked_tool_call(in_front):
    schema = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
    client = anthropic.Anthropic(base_url=in_front.url, api_key=api_token("acme"), timeout=800)
    with client.messages.stream(
        model=MODEL,
        messages=STORY,
        tools=[{"name": "publish", "description": "A story", "strict": True, "input_schema": schema}],
        tool_choice={"type": "tool", "name": "publish"},
        max_tokens=45,
        extra_body={"temperature": 1.5, "top_k": 50},
    ) as stream:
        message = stream.get_final_message()
    assert (message.content[-1].type, message.content[-1].name) == ("tool_use", "publish")
    record = in_front.receipt("acme", stream.response.headers["x-request-id"])
    assert (record["status"], record["entropy"], record["complete"]) == ("marked", "exact", True)
    assert record["carrier_nats"] > 5 and record["tool"]["tokens"] == record["tokens"]


def test_a_streamed_responses_tool_call_has_every_log_probability(in_front):
    schema = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
    reply = in_front.client("acme", timeout=800).responses.with_raw_response.create(
        model=MODEL,
        input=STORY,
        tools=[{"type": "function", "name": "publish", "strict": True, "parameters": schema}],
        tool_choice={"type": "function", "name": "publish"},
        max_output_tokens=12,
        stream=True,
    )
    usage = list(reply.parse())[-1].response.usage
    record = in_front.receipt("acme", reply.headers["x-request-id"])
    assert (record["tokens"], record["complete"], record["token_fates"]["unknown"]) == (usage.output_tokens, True, 0)


def test_a_stop_string_and_a_client_that_leaves_are_recorded_from_the_side_channel(in_front):
    create = in_front.client("acme", timeout=800).completions.with_raw_response.create
    stopped = create(model=MODEL, prompt="1, 2, 3,", stop=[" 6,"], temperature=0, max_tokens=20, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stopped.parse()) == " 4, 5,"
    record = in_front.receipt("acme", stopped.headers["x-request-id"])
    assert (record["tokens"], record["ending"], record["complete"]) == (9, "stop", True)

    with in_front.http(api_token("acme")) as http:
        request = {"model": MODEL, "prompt": "Once", "max_tokens": 500, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=request) as reply:
            assert len(list(itertools.islice(filter(None, reply.iter_lines()), 6))) == 6
        receipt = f"/v1/receipts/{reply.headers['x-request-id']}"
        wait_until(lambda: http.get(receipt).is_success)
    record = in_front.receipt("acme", reply.headers["x-request-id"])
    assert (record["ending"], record["complete"], record["tokens"] >= 4) == ("client_left", False, True)


def test_a_key_that_the_engine_loses_is_a_400_on_a_streamed_response_and_is_then_out(engine, in_front):
    (engine.keys / "lone-1.key").unlink()
    with in_front.http(api_token("acme")) as http:
        request = {"model": MODEL, "input": "Hi", "stream": True}
        assert http.post("/v1/responses", json=request).status_code in (400, 503)  # the routine probe may be first
        wait_until(lambda: http.post("/v1/responses", json=request).status_code == 503)


def test_keys_come_and_go_without_a_restart(engine):
    mark = Watermark(key="acme-2", scheme="gumbel", context_width=1)
    assert post(engine, body(mark)).status_code == 400
    path = create_key(engine.keys, mark.key)
    assert_drawn_under(complete(engine, body(mark, max_tokens=8))[0], mark, read_key(engine.keys, mark.key))
    path.unlink()
    assert post(engine, body(mark)).status_code == 400


def test_vllm_agrees_on_tokens_and_finds_both_gumbel_schemes(mixed_batch):
    texts = [
        {"mark": mark.model_dump(), "key": KEYS[mark.key], "tokens": choice["token_ids"]}
        for mark, choice in zip(MARKS[:2], mixed_batch, strict=False)
    ]
    run_inside_vllm(Path(__file__).with_name("inside_vllm.py"), MARKED_TEXTS=json.dumps(texts))


def test_three_tenants_stream_at_once_through_the_gateway(engine, tmp_path, redis_url):
    marks = {
        "acme": Watermark(key="acme-1", scheme="gumbel", dedup="single_turn"),
        "bolt": Watermark(key="bolt-1", scheme="dual_key_gumbel", context_width=3, dedup="all"),
        "cask": Watermark(key="cask-1", scheme="synthid", context_width=2, dedup="none"),
    }
    (tmp_path / "keys").mkdir()
    for key_id, key in KEYS.items():
        (tmp_path / "keys" / f"{key_id}.key").write_text(str(key))
    tenants = {name: {"watermark": json.loads(mark.to_json())} for name, mark in marks.items()}
    write_config(tmp_path, [{"url": engine.url, "watermark": "plugin"}], tenants, redis=redis_url)
    all_streaming, arrivals = threading.Barrier(len(marks)), []

    def stream(tenant):
        client, pieces = running.client(tenant, timeout=800), []
        messages = [{"role": "user", "content": "Tell me a story."}]
        all_streaming.wait(60)
        options = {"max_tokens": 40, "temperature": 1.2, "seed": 3, "extra_body": {"top_k": 50, "min_tokens": 40}}
        for chunk in client.chat.completions.create(model=MODEL, messages=messages, stream=True, **options):
            arrivals.append(tenant)
            pieces += [choice.delta.content or "" for choice in chunk.choices]
        return "".join(pieces)

    with gateway(tmp_path) as running, ThreadPoolExecutor(len(marks)) as pool:
        texts = dict(zip(marks, pool.map(stream, marks), strict=True))
        running.stop()
        records = running.records()

    assert set(arrivals[: len(arrivals) // 2]) == set(arrivals[len(arrivals) // 2 :]) == set(marks)
    assert sorted((r["tenant"], r["key"], r["status"]) for r in records) == [(t, f"{t}-1", "marked") for t in marks]
    tokenizer = Tokenizer.from_pretrained(MODEL)
    for tenant, text in texts.items():
        tokens = np.array(tokenizer.encode(text, add_special_tokens=False).ids)
        for key_id, key in KEYS.items():
            for mark in marks.values():
                p_value = text_test(tokens, scheme_of(mark), key, mark.context_width).p_value
                if key_id != marks[tenant].key:
                    assert p_value > 1e-3, (tenant, key_id, mark.scheme)
                elif mark is marks[tenant]:
                    assert p_value < 1e-4, tenant


def test_no_key_reaches_the_log(engine, mixed_batch):
    log = engine.log.read_text()
    assert "bolt-1" in log  # requests are logged
    for key in KEYS.values():
        for secret in map(int, (key, *scheme_of(MARKS[1]).subkeys(key))):
            assert not any(form in log for form in (str(secret), str(secret - 2**64), f"{secret:x}"))


def test_near_ties_marks_temperature_zero_repeatably_also_in_a_tool_call(engine, tmp_path, redis_url):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/cask-1.key").write_text(str(KEYS["cask-1"]))
    backend, mark = {"url": engine.url, "watermark": "plugin"}, {"key": "cask-1", "scheme": "gumbel"}
    story, call = assert_marked_and_repeatable(tmp_path, backend, mark, redis_url, MODEL, AS_TOOL_CALL)
    assert margins(story)[:4] == [0] * 4
    written = "".join(entry.token for entry in call.logprobs.content)  # cut off, so not parsed as a call
    assert written.startswith('<tool_call>\n{"name": "tell"')
