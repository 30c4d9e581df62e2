"""Through the gateway, a client gets what real vLLM would have sent it, and the record sees every token."""

import json
import os
import subprocess
from pathlib import Path

import anthropic
import httpx
import pytest

from dandyroll_harness.gateway import api_token, gateway, write_config
from dandyroll_harness.vllm import MODEL, chat_template, vllm_python, vllm_server

pytestmark = pytest.mark.vllm

PARSER = Path(__file__).parents[1] / "harness/dandyroll_harness/first_sentence_parser.py"
FLAGS = (
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    *("--reasoning-parser-plugin", PARSER, "--reasoning-parser", "first_sentence"),
    "--no-enable-prefix-caching",  # a cached prefix shifts the logits a little
    *("--override-generation-config", '{"temperature": 0.8, "top_p": 0.9}'),
    # Like Qwen's, this template refuses a later system turn, and can turn thinking off.
    *chat_template(
        "{% if message.role == 'system' and not loop.first %}{{ raise_exception('System comes first') }}{% endif %}",
        "{% if enable_thinking is false %}In short:{% endif %}",
    ),
)

# No full stop in the prompt, which would count as the end of the reasoning.
MESSAGES = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Tell me about Paris"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": CITY}}]
SHORT_REASONING = {"logit_bias": {"30": 9}}  # the full stop
CALL = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}, "max_tokens": 50}

CHAT = {
    "plain": {},
    "greedy": {"temperature": 0},
    "two choices": {"n": 2},
    "own logprobs": {"logprobs": True},
    "fewer alternatives than ours": {"logprobs": True, "top_logprobs": 2},
    "more alternatives than ours": {"logprobs": True, "top_logprobs": 9},
    "chosen alternatives": {"logprobs": True, "logprob_token_ids": [30, 28]},
    "own ids": {"return_token_ids": True},
    "tokens as ids": {"logprobs": True, "top_logprobs": 1, "return_tokens_as_token_ids": True},
    "stop string": {"stop": [" the", " of"]},
    "echo": {"echo": True, "add_generation_prompt": False},
    "reasoning": SHORT_REASONING,
    "hidden reasoning": SHORT_REASONING | {"include_reasoning": False, "logprobs": True, "return_token_ids": True},
    "tool call": SHORT_REASONING | CALL,
    "unknown field": {"made_up": {"by": ["a client"]}},
}
COMPLETIONS = {
    "plain": {},
    "prompts and choices": {"prompt": ["One day", "In Paris, 中"], "n": 2},
    "own logprobs": {"logprobs": 0},
    "fewer alternatives than ours": {"logprobs": 2},
    "own ids": {"return_token_ids": True},
    "echo": {"echo": True},
    "echo of ids": {"echo": True, "prompt": [[2705, 1194], [788]], "n": 2},
    "echo with logprobs": {"echo": True, "logprobs": 0},
    "echo with ids": {"echo": True, "return_token_ids": True},
}
RESPONSES = {
    "plain": {},
    "own logprobs": SHORT_REASONING | {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
    "reasoning": SHORT_REASONING,
    "hidden reasoning": SHORT_REASONING | {"include_reasoning": False},
    "own messages": {"enable_response_messages": True},
}
BASE = {
    "chat/completions": {"messages": MESSAGES, "max_tokens": 8},
    "completions": {"prompt": "Once upon a time", "max_tokens": 6},
    "responses": {"input": MESSAGES, "max_output_tokens": 8},
}
CASES = [
    pytest.param(path, fields, id=f"{path} {name}")
    for path, cases in zip(BASE, (CHAT, COMPLETIONS, RESPONSES), strict=True)
    for name, fields in cases.items()
]


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    """A client of vLLM, a client of the gateway, and the gateway. This vLLM cannot mark, so the policy is off."""
    folder = tmp_path_factory.mktemp("same")
    with vllm_server("fast", *FLAGS, log=folder / "vllm.log") as vllm:
        write_config(folder, [{"url": vllm.url, "watermark": "off"}], {"acme": {"watermark": "off"}})
        with gateway(folder) as running, running.http(api_token("acme")) as through:
            yield httpx.Client(base_url=vllm.url, timeout=600), through, running


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(item) for item in value]
    if isinstance(value, dict):
        varying = ("id", "item_id", "call_id", "created", "created_at", "signature")
        return {name: without_ids(item) for name, item in value.items() if name not in varying}
    # Batches of another shape round differently.
    return pytest.approx(value, abs=0.3) if isinstance(value, float) else value


def read(response):
    if "event-stream" not in response.headers["content-type"]:
        return response.status_code, without_ids(response.json())
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    events = [line if line == "[DONE]" else without_ids(json.loads(line)) for line in lines]
    # Choices interleave as they please.
    return response.status_code, sorted(events, key=choice_index)


def choice_index(event):
    return event["choices"][0]["index"] if event != "[DONE]" and event.get("choices") else 1000


def both(ends, path, fields):
    direct, through, running = ends
    body = {"model": MODEL, "seed": 7} | BASE.get(path, {}) | fields
    # vLLM merges tokens into one chunk when it falls behind, so a difference must show more than once.
    for _ in range(3):
        expected, reply = read(direct.post(f"/v1/{path}", json=body)), through.post(f"/v1/{path}", json=body)
        if read(reply) == expected:
            break
    assert read(reply) == expected
    return reply, lambda: running.receipt("acme", reply.headers["x-request-id"])


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("path", "fields"), CASES)
def test_reply_is_vllms_and_the_record_has_every_token(ends, path, fields, stream):
    reply, receipt = both(ends, path, fields | {"stream": stream})
    assert reply.status_code == 200
    records = receipt()["records"]
    assert sum(record["tokens"] for record in records) == records[0]["usage"]["completion_tokens"] > 0
    assert path == "responses" or all(record["complete"] for record in records)


@pytest.mark.parametrize(
    "options",
    [
        {"include_usage": True},
        {"include_usage": True, "continuous_usage_stats": True},
        {"continuous_usage_stats": True},
    ],
)
def test_usage_in_a_stream(ends, options):
    both(ends, "chat/completions", {"stream": True, "stream_options": options})


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", {"use_beam_search": True, "n": 2, "max_tokens": 3}),
        ("completions", {"echo": True, "max_tokens": 0, "logprobs": 1}),
        ("completions", {"echo": True, "max_tokens": 0, "stream": True}),
        ("completions", {"prompt_logprobs": 1}),
    ],
)
def test_beam_search_and_scoring(ends, path, fields):
    assert both(ends, path, fields)[0].status_code == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 10**6},
        {"temperature": 0, "n": 2},
        {"logprobs": True, "top_logprobs": 100},
        {"logprobs": True, "top_logprobs": 100, "stream": True},
        {"presence_penalty": 9},
    ],
)
def test_errors_are_vllms(ends, fields):
    reply, receipt = both(ends, "chat/completions", fields)
    assert '"error"' in reply.text
    with pytest.raises(httpx.HTTPStatusError, match="404"):
        receipt()


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_answer_and_tool_call_are_counted_apart(ends, stream):
    _, through, running = ends

    def record(fields):
        body = {"model": MODEL, "seed": 7, "stream": stream, "ignore_eos": False} | BASE["chat/completions"] | fields
        return running.receipt("acme", through.post("/v1/chat/completions", json=body).headers["x-request-id"])

    whole = through.post(
        "/v1/chat/completions",
        json={"model": MODEL, "seed": 7, "return_token_ids": True} | BASE["chat/completions"] | {"max_tokens": 60},
    )
    ids = whole.json()["choices"][0]["token_ids"]
    answered = record({"max_tokens": 60})
    assert (answered["reasoning"]["tokens"], answered["tool"]["tokens"]) == (ids.index(30) + 1, 0)
    assert answered["answer"]["tokens"] == len(ids) - ids.index(30) - 1 > 0

    called = record(SHORT_REASONING | CALL)
    assert called["workload"] == "tool_call"
    assert called["answer"]["tokens"] == 0
    assert called["tool"]["tokens"] >= 5


def test_the_models_own_sampling_defaults_are_found(ends):
    sampling = both(ends, "completions", {})[1]()["sampling"]
    assert (sampling["temperature"], sampling["top_p"]) == (0.8, 0.9)


def test_a_streamed_response_says_what_vllm_left_out(ends):
    record = both(ends, "responses", SHORT_REASONING | {"stream": True, "max_output_tokens": 12})[1]()
    assert not record["complete"]
    assert record["token_fates"]["unknown"] > 0


def test_models_are_vllms(ends):
    direct, through, _ = ends
    assert without_ids(through.get("/v1/models").json()) == without_ids(direct.get("/v1/models").json())


WEATHER = {"name": "weather", "description": "Of a city", "strict": True, "input_schema": CITY}
ASKED = {"role": "user", "content": "Tell me about Paris"}
CONVERSATION = [
    {"role": "user", "content": [{"type": "text", "text": "Is it"}, {"type": "text", "text": "warm in 中?"}]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Look it up", "signature": "x"},
            {"type": "text", "text": "One moment"},
            {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Rome", "uuid": "7"}},
        ],
    },
    {
        "role": "user",
        "content": [
            {
                "type": "tool_result",
                "tool_use_id": "call_1",
                "content": [{"type": "text", "text": word} for word in "ab"],
            },
            {"type": "text", "text": "And Paris"},
        ],
    },
]
REMINDED = [ASKED, {"role": "system", "content": "In French"}, ASKED]
BILLING = {"type": "text", "text": "x-anthropic-billing-header: 1"}
ANTHROPIC = {
    "plain": {},
    "thinking, then text": {"max_tokens": 40},
    "system blocks": {"system": [BILLING, {"type": "text", "text": "Be "}, {"type": "text", "text": "brief"}]},
    "a system turn": {"messages": REMINDED},
    "stop sequence": {"stop_sequences": [" the", " of"], "max_tokens": 30},
    "a tool's result": {"messages": CONVERSATION, "tools": [WEATHER]},
    "tool call": {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 80},
    "thinking off": {"thinking": {"type": "disabled"}},
    "a system turn with thinking off": {"messages": REMINDED, "thinking": {"type": "disabled"}},
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", ANTHROPIC)
def test_a_message_is_vllms_and_has_a_whole_record(ends, case, stream):
    fields = {"system": "Be brief", "messages": [ASKED], "max_tokens": 8, "temperature": 0, "stream": stream}
    reply, receipt = both(ends, "messages", fields | ANTHROPIC[case])
    assert (reply.status_code, receipt()["api"], receipt()["complete"]) == (200, "messages", True)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_messages_error_is_vllms_under_anthropics_name_for_it(ends, stream):
    fields = {"model": MODEL, "messages": [ASKED], "max_tokens": 10**6, "stream": stream}
    (status, expected), reply = (read(end.post("/v1/messages", json=fields)) for end in ends[:2])
    expected["error"]["type"] = "invalid_request_error"  # before 0.36, vLLM gives its own exception's name
    assert reply == (status, expected) and status == 400


def test_a_message_continues_the_assistant_text_that_comes_last(ends):
    direct, through, _ = ends
    turns = [ASKED, {"role": "assistant", "content": "Paris is the capital of"}]
    fields = {"model": MODEL, "messages": turns, "max_tokens": 2, "temperature": 0}
    assert "France" in through.post("/v1/messages", json=fields).text
    assert "France" not in direct.post("/v1/messages", json=fields).text


def test_the_anthropic_client_streams_a_tool_call_and_counts_tokens(ends):
    direct, _, running = ends
    theirs, ours = (
        anthropic.Anthropic(base_url=str(url), api_key=api_token("acme")) for url in (direct.base_url, running.url)
    )
    request = {"model": MODEL, "system": "Be brief", "messages": [ASKED], "tools": [WEATHER]}
    forced = {"tool_choice": {"type": "tool", "name": "weather"}, "extra_body": {"temperature": 0}}
    with ours.messages.stream(**request, **forced, max_tokens=80) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[-1].name, *message.content[-1].input) == (
        "tool_use",
        "weather",
        "city",
    )
    assert running.receipt("acme", message.id)["tool"]["tokens"] >= 5
    assert ours.messages.count_tokens(**request) == theirs.messages.count_tokens(**request)
    with pytest.raises(anthropic.NotFoundError) as refusal:
        ours.messages.create(**request | {"model": "another"}, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 2}])
def test_a_batch_has_a_record_for_each_conversation(ends, fields):
    _, receipt = both(ends, "chat/completions/batch", {"messages": [MESSAGES, MESSAGES[1:]], "max_tokens": 6} | fields)
    assert [(record["tokens"], record["complete"]) for record in receipt()["records"]] == [(6, True)] * 2


def test_an_evaluations_scoring_request_is_answered_as_by_vllm(ends):
    scoring = {"prompt": [[2705, 1194, 28]], "echo": True, "max_tokens": 1, "temperature": 0, "logprobs": 1}
    assert both(ends, "completions", scoring)[0].status_code == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/tokenize", {"prompt": "In 中"}),
        ("/tokenize", {"messages": MESSAGES}),
        ("/detokenize", {"tokens": [2705, 28]}),
    ],
)
def test_the_tokenizer_is_vllms(ends, path, fields):
    expected, reply = (end.post(path, json={"model": MODEL} | fields).raise_for_status().json() for end in ends[:2])
    assert reply == expected


def test_vllms_own_benchmark_runs_whole(ends, tmp_path):
    python, env = vllm_python()
    options = f"--base-url {ends[2].url} --model {MODEL} --num-prompts 4 --random-input-len 16 --random-output-len 4"
    command = [*python, "-m", "vllm.entrypoints.cli.main", "bench", "serve", *options.split()]
    command += ["--save-result", "--result-filename", tmp_path / "result.json"]
    subprocess.run(command, env=os.environ | env | {"OPENAI_API_KEY": api_token("acme")}, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 16)


def test_reranking_scoring_and_classifying_are_vllms(tmp_path):
    ranker, texts = "cross-encoder/ms-marco-MiniLM-L6-v2", ["Paris is in France.", "Cats sleep."]
    flags = "--model", ranker, "--max-model-len", 512, "--dtype", "float32"
    requests = {
        "/v1/rerank": {"query": "Where is Paris?", "documents": texts},
        "/score": {"text_1": "Where is Paris?", "text_2": texts},
        "/classify": {"input": texts},
    }
    with vllm_server("fast", *flags, log=tmp_path / "vllm.log") as vllm:
        write_config(tmp_path, [{"url": vllm.url, "watermark": "off"}], {"acme": {"watermark": {"key": "acme-1"}}})
        with gateway(tmp_path) as running, running.http(api_token("acme")) as through:
            for path, fields in requests.items():
                expected = httpx.post(vllm.url + path, json=fields, timeout=600).raise_for_status()
                assert read(through.post(path, json=fields)) == read(expected)
