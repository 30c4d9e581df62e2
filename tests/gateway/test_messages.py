"""Anthropic's API under a policy, and where the backend fails. test_same_as_vllm.py holds it against real vLLM."""

import json
from collections import defaultdict

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_gateway.apis.messages import MessagesRequest
from dandyroll_gateway.apis.request import ChatTemplate
from dandyroll_gateway.backends.client import UnsupportedError
from dandyroll_gateway.backends.traits import learn_chat_template
from dandyroll_gateway.wire.body import encode
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import Capture
from dandyroll_harness.gateway import api_token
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


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reason", ['"abort"', '"error"', "null"])
def test_a_reply_that_the_engine_gave_up_on_is_an_error_with_a_record(gateway, stream, reason):
    gateway.backend.change(force={"script": {"replace": [['"finish_reason":"length"', f'"finish_reason":{reason}']]}})
    with pytest.raises(anthropic.APIStatusError, match="cut off") as error:
        streamed(gateway) if stream else client(gateway).messages.create(**ASKED)
    assert gateway.receipt("acme", error.value.request_id)["tokens"] == 60


def test_a_strict_template_gets_its_system_text_first_in_one_call(plugin_gateway):
    turns = [*ASKED["messages"], {"role": "system", "content": "brief"}]
    with plugin_gateway(backend_settings={"system_first": True}) as gateway:
        client(gateway).messages.create(**ASKED | {"system": "Be ", "messages": turns})
        seen = gateway.backend.seen()
    assert seen["body"]["messages"] == [{"role": "system", "content": "Be brief"}, *ASKED["messages"]]
    assert seen["served"] == 1


def test_what_does_not_reach_the_model_is_named_in_a_header(gateway):
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No such file", "is_error": True}
    turns = [{"role": "assistant", "content": [{"type": "redacted_thinking"}]}, {"role": "user", "content": [result]}]
    create = client(gateway).messages.with_raw_response.create
    reply = create(**ASKED | {"messages": turns}, extra_body={"service_tier": "auto", "a\r\nb: 中": 1})
    named = "a%0D%0Ab%3A%20%E4%B8%AD, is_error, redacted_thinking, service_tier"
    assert reply.headers["x-dandyroll-ignored"] == named
    assert reply.parse()._request_id == reply.headers["x-request-id"]
    assert "x-dandyroll-ignored" not in create(**ASKED).headers


class Templated:
    """A probe client whose backend renders with `template`, and whose own Messages route adapts as it is told."""

    def __init__(self, template, merges, effort):
        self.template, self.merges, self.effort = template, merges, effort

    async def call(self, path, body, shape):
        turns, effort = [(turn["role"], turn["content"]) for turn in body["messages"]], body.get("reasoning_effort")
        if path == "/v1/messages":
            system = [("system", "".join(text for role, text in turns if role == "system"))]
            turns = system + [turn for turn in turns if turn[0] != "system"] if self.merges and turns[1:] else turns
            effort = self.effort if "thinking" in body else None
        if (prompt := self.template(turns, effort)) is None:
            raise UnsupportedError(path, 400)
        return shape(list(prompt.encode()), {"input_tokens": len(prompt) - 5, "cache_read_input_tokens": 5})


@pytest.mark.parametrize(
    ("template", "merges", "effort"),
    [
        (lambda turns, effort: f"{turns}{effort == 'none'}", False, "none"),
        (lambda turns, effort: f"{turns}{effort == 'none'}", True, "none"),
        (lambda turns, effort: f"{turns}", True, "low"),
        (lambda turns, effort: None if effort == "none" else f"{turns}{effort}", False, "low"),
        (lambda turns, effort: f"{turns}{effort if effort in ('low', 'high') else 'max'}", False, "low"),
        (lambda turns, effort: f"{turns}{effort}", False, "medium"),
    ],
    ids=["lenient", "misplaces system turns", "has no thinking", "refuses none", "takes none for max", "operator's"],
)
async def test_the_probe_learns_each_adaptation_of_vllms_own_route_apart(template, merges, effort):
    learnt = await learn_chat_template(Templated(template, merges, effort))
    assert learnt == ChatTemplate(merges, effort)
    turns = [*ASKED["messages"], {"role": "system", "content": "Be brief"}]
    fields = chat_fields({"messages": turns, "thinking": {"type": "disabled"}})
    sent = json.loads(encode(fields | MessagesRequest().template_fields(fields, learnt)))
    assert (sent["messages"], sent["reasoning_effort"]) == (turns[::-1] if merges else turns, effort)


def chat_fields(fields):
    return MessagesRequest.backend_body(json.dumps(ASKED | fields).encode()).fields


def translated(fields):
    return json.loads(encode(chat_fields(fields)))


def test_pictures_become_data_urls_also_in_a_tools_result():
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [picture]}
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}
    assert translated({"messages": [{"role": "user", "content": [result, picture]}]})["messages"] == [
        {"role": "tool", "tool_call_id": "a", "content": ""},
        *[{"role": "user", "content": [part]}] * 2,
    ]


def said(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


def test_documents_and_search_results_reach_the_model_as_text():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It rained."}}
    found = {"type": "search_result", "title": "Rome", "source": "r.org", "content": [{"type": "text", "text": "Sun"}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [document, found]}
    assert translated(said(result, document))["messages"] == [
        {"role": "tool", "tool_call_id": "a", "content": "Notes\nIt rained.\nRome\nr.org\nSun"},
        {"role": "user", "content": [{"type": "text", "text": "Notes"}, {"type": "text", "text": "It rained."}]},
    ]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (said({"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}), "base64"),
        (said({"type": "image", "source": {"type": "file", "file_id": "a"}}), "file"),
        (said({"type": "tool_result", "content": [{"type": "browser_state"}]}), "browser_state"),
        (said({"type": "server_tool_use"}, role="assistant"), "server_tool_use"),
        (said({"type": "tool_use", "name": "f"}), "tool_use"),
        (said({"type": "My private words"}), "unknown"),
        ({"system": [{"type": "image", "source": {}}]}, "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_what_cannot_be_passed_on_is_refused_by_name(fields, name):
    with pytest.raises(ApiError, match=f"`{name}`"):
        translated(fields)


def test_assistant_text_that_comes_last_is_continued():
    sent = translated({"messages": [*ASKED["messages"], {"role": "assistant", "content": "Once"}]})
    assert (sent["continue_final_message"], sent["add_generation_prompt"]) == (True, False)
    assert "continue_final_message" not in translated({})


names = st.sampled_from(["type", "role", "content", "text", "source", "input", "tool", "name", "input_schema", "data"])
words = st.sampled_from(["user", "system", "text", "image", "tool_use", "tool_result", "thinking", "tool_removal", '"'])
words |= st.sampled_from(["document", "search_result", "content", "url"])
values = st.recursive(st.none() | st.integers() | words, lambda inner: st.lists(inner) | st.dictionaries(names, inner))
blocks = st.builds(lambda kind, rest: rest | {"type": kind}, words, st.dictionaries(names, values, max_size=3))
turns = st.fixed_dictionaries({"role": st.sampled_from(["user", "system"]), "content": st.lists(blocks) | values})


@given(st.fixed_dictionaries({"messages": st.lists(turns, max_size=3)}, optional={"system": values, "tools": values}))
def test_any_request_becomes_valid_json_or_gets_a_400(fields):
    try:
        assert isinstance(translated(fields)["messages"], list)
    except ApiError as error:
        assert error.status == 400


def events_for(deltas):
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "tool_calls"}]
    chunks = [*({"choices": [choice]} for choice in choices), {"usage": {"completion_tokens": 3}}]
    streaming = MessagesRequest(stream=True).response_filter(Capture(alternatives=0))
    passed = streaming.feed(b"".join(b"data: %b\n\n" % encode(chunk) for chunk in chunks))
    return [json.loads(line[6:]) for line in passed.split(b"\n") if line.startswith(b"data: ")]


def test_text_that_comes_during_a_tool_call_follows_its_block():
    calls = [{"id": "a", "function": {"name": "f", "arguments": '{"x"'}}], [{"function": {"arguments": ":1}"}}]
    events = events_for([{"tool_calls": calls[0]}, {"content": "Done"}, {"tool_calls": calls[1]}])
    assert [
        (event["index"], *event["delta"].values()) for event in events if event["type"] == "content_block_delta"
    ] == [
        (0, "input_json_delta", '{"x"'),
        (0, "input_json_delta", ":1}"),
        (1, "text_delta", "Done"),
    ]
    assert events[-1]["delta"]["stop_reason"] == "tool_use"


@given(st.permutations([0] * 14 + [1] * 14 + [2] * 14 + ["content"] * 3 + ["reasoning"] * 3))
def test_no_interleaving_of_tool_calls_text_and_thinking_loses_anything(order):
    arguments = {index: list(f'{{"a":{{"b}}":{index}}}}}') for index in range(3)}
    deltas, begun = [], set()
    for what in order:
        if isinstance(what, str):
            deltas.append({what: "x"})
            continue
        function = {"arguments": arguments[what].pop(0), "name": None if what in begun else f"f{what}"}
        deltas.append({"tool_calls": [{"index": what, "id": f"call{what}", "function": function}]})
        begun.add(what)
    found, open_block = defaultdict(str), None
    for event in events_for(deltas):
        if event["type"] == "content_block_start":
            assert open_block is None
            open_block = event["content_block"].get("name") or event["content_block"]["type"]
        elif event["type"] == "content_block_stop":
            open_block = None
        elif event["type"] == "content_block_delta" and "signature" not in event["delta"]:
            found[open_block] += list(event["delta"].values())[1]
    assert found == {"text": "xxx", "thinking": "xxx"} | {f"f{n}": f'{{"a":{{"b}}":{n}}}}}' for n in range(3)}
