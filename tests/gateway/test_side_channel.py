"""With the plugin's side channel, a reply passes as the backend sent it, and its record is the same as without."""

import tracemalloc
from itertools import islice

import httpx
import numpy as np
import pytest

from dandyroll_engine import side_channel
from dandyroll_gateway.wire.tokens import Choice
from dandyroll_harness.calls import CHAT, body, chat, headers, receipt
from dandyroll_harness.processes import wait_until
from dandyroll_harness.scripted_backend import MODEL

MARK = {"key": "acme-1", "scheme": "gumbel"}
SAME = ("status", "tokens", "complete", "ending", "workload", "carrier_nats", "usage", "token_fates", "answer")


@pytest.fixture(scope="module")
def running(plugin_gateway):
    tenants = {"acme": {"watermark": MARK}, "metered": {"watermark": MARK, "limits": {"tokens_per_minute": 10**6}}}
    with plugin_gateway(tenants, backend_flags=["--side-channel", "--responses"]) as gateway:
        yield gateway


def asked_for_the_side_channel(running):
    return side_channel.HEADER in map(str.lower, running.backend.seen()["headers"])


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"stream": True, "script": {"write_size": 97}, "n": 2}])
def test_the_reply_is_untouched_and_the_record_is_the_same(running, fields):
    fields |= {"seed": 1, "max_tokens": 90}
    reply = chat(running, **fields)
    sent = running.backend.seen()["body"]
    assert asked_for_the_side_channel(running) and not sent.keys() & {"logprobs", "return_token_ids", "stream_options"}
    direct = httpx.post(running.backend.url + CHAT, json=body(**fields, vllm_xargs=sent["vllm_xargs"]))
    assert reply.content == direct.content

    without = chat(running, **fields, include_reasoning=False)
    assert not asked_for_the_side_channel(running)
    for ours, theirs in zip(receipt(running, reply)["records"], receipt(running, without)["records"], strict=True):
        assert ours["status"] == "marked"
        assert {name: ours[name] for name in SAME} == {name: theirs[name] for name in SAME}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("harmony", [False, True])
def test_a_response_has_every_token_of_its_reasoning_answer_and_tool_call(running, stream, harmony):
    script = {"output": [["reasoning", 20], ["message", 30], ["function_call", 0]], "harmony": harmony}
    request = {"model": MODEL, "input": "Hi", "stream": stream, "script": script}
    reply = httpx.post(f"{running.url}/v1/responses", json=request, headers=headers())
    record = receipt(running, reply)
    assert b"dandyroll" not in reply.content
    assert (record["status"], record["complete"], record["token_fates"]["unknown"]) == ("marked", True, 0)
    assert [record[part]["tokens"] for part in ("reasoning", "answer", "tool")] == [20, 30, 10]


def test_a_stream_that_is_cut_leaves_a_record_of_the_pieces_that_came(running):
    reply = chat(running, stream=True, max_tokens=200, script={"events": 90, "end": "reset"})
    record = receipt(running, reply)
    assert "backend_failed" in reply.text
    assert (record["status"], record["ending"], record["tokens"], record["complete"]) == (
        "marked",
        "backend_failed",
        68,
        False,
    )


def test_cutting_a_stream_between_pieces_gains_a_client_no_free_tokens(running):
    request = body(stream=True, max_tokens=200, script={"hold_after": 40})
    with httpx.stream("POST", running.url + CHAT, json=request, headers=headers("metered"), timeout=60) as reply:
        assert len(list(islice(filter(None, reply.iter_lines()), 41))) == 41
    record = receipt(running, reply, "metered")
    assert (record["ending"], record["tokens"]) == ("client_left", 36)
    charged = 10**6 - int(chat(running, "metered").headers["x-ratelimit-remaining-tokens"])
    assert 100 + 40 <= charged <= 100 + 36 + side_channel.PIECE_TOKENS  # it fades as the minute turns


def test_a_piece_whose_numbers_do_not_pair_off_is_the_backends_failure(running):
    reply = chat(running, script={"replace": [['"ends":"', '"ends":"AAAA']]})
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "backend_failed")


def test_one_reply_without_its_side_channel_does_not_end_the_side_channel(running):
    spoilt = {"replace": [[side_channel.COMMENT.decode(), ": other "]]}
    assert receipt(running, chat(running, stream=True, script=spoilt))["status"] == "unchecked"
    wait_until(lambda: chat(running) and asked_for_the_side_channel(running))


def test_an_engine_that_is_replaced_by_one_without_the_side_channel_costs_one_unchecked_record(running):
    running.backend.change(side_channel=False)
    assert receipt(running, chat(running))["status"] == "unchecked"
    assert receipt(running, chat(running))["status"] == "marked"
    assert not asked_for_the_side_channel(running)


def test_closing_a_stream_of_millions_of_tokens_makes_no_object_for_each():
    """It runs on the event loop, where a loop over the tokens would hold up other tenants."""
    count, buffer = 2_000_000, Choice(keeps_all_text=True)
    buffer.reasoning_texts.append("hmm " * (count - 10))
    buffer.add_text("yes " * 10)
    text, numbers = buffer.reasoning_texts[0] + "yes " * 10, bytes(4 * count)
    piece = side_channel.Piece(0, numbers, numbers, text, np.arange(4, 4 * count + 1, 4, dtype=np.int32).tobytes())
    tracemalloc.start()
    try:
        buffer.take_tokens(piece)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (buffer.answer_start, buffer.answer_end) == (count - 10, None)
    assert peak < 24 * count
