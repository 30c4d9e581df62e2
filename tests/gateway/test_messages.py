"""Anthropic's API under a policy, and where the backend fails. test_same_as_vllm.py holds it against real vLLM."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_gateway.apis.messages import MessagesRequest
from dandyroll_gateway.apis.request import Capture
from dandyroll_gateway.wire.body import encode, split_body
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import RecordNeeds
from dandyroll_harness.calls import CHAT, body, headers
from dandyroll_harness.gateway import api_token
from dandyroll_harness.processes import wait_until
from dandyroll_harness.scripted_backend import MODEL

MARK = {"key": "acme-1", "scheme": "gumbel"}
ASKED = {"model": MODEL, "max_tokens": 60, "messages": [{"role": "user", "content": "Tell me a story."}]}


@pytest.fixture(scope="module")
def running(plugin_gateway):
    with plugin_gateway(
        {"acme": {"watermark": MARK}, "strict": {"watermark": MARK, "unmarkable": "reject"}}
    ) as gateway:
        yield gateway


@pytest.fixture
def gateway(running):
    yield running
    running.backend.change(force={}, release=True)


def client(gateway, tenant="acme"):
    return anthropic.Anthropic(base_url=gateway.url, api_key=api_token(tenant), max_retries=0)


def streamed(gateway):
    with client(gateway).messages.stream(**ASKED) as stream:
        return stream.get_final_message()


def test_a_message_is_marked_streamed_or_not_and_cannot_opt_out(gateway):
    whole = client(gateway).messages.with_raw_response.create(**ASKED, extra_body={"watermarking": False, "n": 3})
    record = gateway.receipt("acme", whole.headers["x-request-id"])
    assert (record["status"], record["choices"], record["warnings"]) == ("marked", 1, ["opt-out-denied"])
    assert len(whole.parse().content[0].text.split()) == len(streamed(gateway).content[0].text.split()) == 60


@pytest.mark.parametrize(
    ("tenant", "fields", "error"),
    [
        ("strict", {"extra_body": {"temperature": 0}}, anthropic.BadRequestError),
        ("acme", {"messages": [{"role": "robot", "content": "secret"}]}, anthropic.BadRequestError),
        ("unknown", {}, anthropic.AuthenticationError),
    ],
)
def test_our_refusals_have_anthropics_shape(gateway, tenant, fields, error):
    with pytest.raises(error) as refusal:
        client(gateway, tenant).messages.create(**ASKED | fields)
    assert refusal.value.body["type"] == "error" and refusal.value.body["error"].keys() == {"type", "message"}
    assert "robot" not in refusal.value.message


def test_a_cut_stream_raises_in_the_client(gateway):
    gateway.backend.change(force={"script": {"events": 10}})
    with pytest.raises(anthropic.APIStatusError, match="cut off"):
        streamed(gateway)


def test_system_turns_move_to_the_front_for_a_template_that_refuses_them(gateway):
    gateway.backend.change(force={"script": {"status": 400}})
    served, turns = gateway.backend.seen()["served"], [*ASKED["messages"], {"role": "system", "content": "brief"}]
    with pytest.raises(anthropic.BadRequestError, match="scripted"):
        client(gateway).messages.create(**ASKED | {"system": "Be ", "messages": turns})
    seen = gateway.backend.seen()
    assert seen["body"]["messages"] == [{"role": "system", "content": "Be brief"}, *ASKED["messages"]]
    assert seen["served"] == served + 2


def test_a_queued_stream_gets_comments_and_then_its_reply_or_its_error(gateway):
    def queued(**script):
        request = http.build_request("POST", CHAT, json=body(stream=True, script={"hold": True} | script))
        return pool.submit(http.send, request, stream=True)

    with httpx.Client(base_url=gateway.url, headers=headers(), timeout=120) as http, ThreadPoolExecutor() as pool:
        served, refused = (reply.result() for reply in [queued(), queued(status=400)])
        wait_until(lambda: gateway.backend.seen()["open"] >= 2)
        gateway.backend.change(release=True)
        assert served.headers["x-dandyroll-watermark"] == "on"
        assert served.read().startswith(b": keep-alive\n\n") and served.text.count('"content":" w') == 60
        assert refused.read().startswith(b": keep-alive\n\n") and '"message":"scripted"' in refused.text
    assert gateway.receipt("acme", served.headers["x-request-id"])["complete"]


def translated(fields):
    return json.loads(encode(MessagesRequest.for_the_backend(split_body(json.dumps(ASKED | fields).encode())).fields))


def test_pictures_become_data_urls_also_in_a_tools_result():
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [picture]}
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}
    assert translated({"messages": [{"role": "user", "content": [result, picture]}]})["messages"] == [
        {"role": "tool", "tool_call_id": "a", "content": ""},
        *[{"role": "user", "content": [part]}] * 2,
    ]


names = st.sampled_from(["type", "role", "content", "text", "source", "input", "tool", "name", "input_schema", "data"])
words = st.sampled_from(["user", "system", "text", "image", "tool_use", "tool_result", "thinking", "tool_removal", '"'])
values = st.recursive(st.none() | st.integers() | words, lambda inner: st.lists(inner) | st.dictionaries(names, inner))
blocks = st.builds(lambda kind, rest: rest | {"type": kind}, words, st.dictionaries(names, values, max_size=3))
turns = st.fixed_dictionaries({"role": st.sampled_from(["user", "system"]), "content": st.lists(blocks) | values})


@given(st.fixed_dictionaries({"messages": st.lists(turns, max_size=3)}, optional={"system": values, "tools": values}))
def test_any_request_becomes_valid_json_or_gets_a_400(fields):
    try:
        assert isinstance(translated(fields)["messages"], list)
    except ApiError as error:
        assert error.status == 400


def test_text_that_comes_during_a_tool_call_follows_its_block():
    calls = [{"id": "a", "function": {"name": "f", "arguments": '{"x"'}}], [{"function": {"arguments": ":1}"}}]
    deltas = [{"tool_calls": calls[0]}, {"content": "Done"}, {"tool_calls": calls[1]}]
    chunks = [*({"choices": [{"delta": delta}]} for delta in deltas), {"usage": {"completion_tokens": 3}}]
    passed = (
        MessagesRequest(stream=True)
        .response_filter(Capture(RecordNeeds(), 0))
        .feed(b"".join(b"data: %b\n\n" % encode(c) for c in chunks))
    )
    events = [json.loads(line[6:]) for line in passed.split(b"\n") if line.startswith(b"data: ")]
    assert [
        (event["index"], *event["delta"].values()) for event in events if event["type"] == "content_block_delta"
    ] == [
        (0, "input_json_delta", '{"x"'),
        (0, "input_json_delta", ":1}"),
        (1, "text_delta", "Done"),
    ]
    assert events[-1]["delta"]["stop_reason"] == "tool_use"
