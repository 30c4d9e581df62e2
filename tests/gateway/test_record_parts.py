"""A record's parts hold the tokens of that part's text, and nothing else."""

import json

import httpx
import pytest

from dandyroll_harness.calls import chat, headers, receipt
from dandyroll_harness.processes import wait_until
from dandyroll_harness.scripted_backend import MODEL

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def gateway(plugin_gateway):
    with plugin_gateway(backend_flags=["--responses"]) as running:
        yield running


def respond(gateway, stream, **script):
    fields = {"model": MODEL, "input": "Hi", "stream": stream, "max_output_tokens": 60, "script": script}
    return httpx.post(f"{gateway.url}/v1/responses", json=fields, headers=headers(), timeout=60)


def parts(record):
    return [record[part]["tokens"] for part in ("reasoning", "answer", "tool")]


def stopped_by(reason):
    return {"replace": [['"length","stop_reason":null', f'"stop","stop_reason":{json.dumps(reason)}']]}


@both_ways
@pytest.mark.parametrize("reason", [None, 17], ids=["end of text", "stop token"])
def test_the_answer_leaves_out_the_token_that_ended_it(gateway, stream, reason):
    ended = receipt(gateway, chat(gateway, stream=stream, seed=1, max_tokens=20, script=stopped_by(reason)))
    cut = receipt(gateway, chat(gateway, stream=stream, seed=1, max_tokens=19))
    assert (ended["tokens"], parts(ended)) == (20, [0, 19, 0])
    assert ended["answer"] == cut["answer"]


@both_ways
def test_the_answer_leaves_out_a_stop_string(gateway, stream):
    words = chat(gateway, seed=1, max_tokens=20).json()["choices"][0]["message"]["content"].split()
    script = stopped_by(" ".join(words[-3:]))
    assert parts(receipt(gateway, chat(gateway, stream=stream, seed=1, max_tokens=20, script=script))) == [0, 17, 0]


@both_ways
@pytest.mark.parametrize("call", ["function_call", "custom_tool_call"])
@pytest.mark.parametrize(("thought", "said"), [(0, 0), (0, 25), (10, 25)])
def test_a_response_counts_text_and_any_tool_call_apart(gateway, stream, call, thought, said):
    output = [item for item in (["reasoning", thought], ["message", said]) if item[1]]
    record = receipt(gateway, respond(gateway, stream, output=[*output, [call, 0]]))
    assert parts(record) == [thought, said, 59 - thought - said]
    assert (record["workload"], record["ending"]) == ("tool_call", "tool_calls")


@both_ways
def test_a_response_without_ids_is_unchecked_and_asks_for_a_probe(gateway, stream):
    probes = gateway.backend.seen()["probes"]
    record = receipt(gateway, respond(gateway, stream, harmony=True))
    assert (record["status"], record["ending"], record["tokens"]) == ("unchecked", "stop", 60)
    wait_until(lambda: gateway.backend.seen()["probes"] > probes)


def test_a_workload_label_is_kept_whole_or_refused(gateway):
    label = "support/emea/" + "x" * 115
    assert receipt(gateway, chat(gateway, extra_headers={"x-dandyroll-workload": label}))["workload"] == label
    assert chat(gateway, extra_headers={"x-dandyroll-workload": label + "x"}).status_code == 400


def test_a_cut_response_from_a_front_end_without_logprobs_is_recorded_from_its_text(plugin_gateway):
    with plugin_gateway(backend_flags=["--responses"]) as running:
        running.backend.change(tokenizes=True, force={"include": None})
        record = receipt(running, respond(running, True, events=53))
    assert (record["status"], record["ending"], record["tokens"]) == ("marked", "backend_failed", 50)


@pytest.mark.parametrize("item", ["reasoning", "function_call"])
def test_a_response_that_is_cut_before_any_answer_has_a_record(gateway, item):
    record = receipt(gateway, respond(gateway, True, output=[[item, 0]], events=30))
    assert (record["status"], record["ending"]) == ("unchecked", "backend_failed")
