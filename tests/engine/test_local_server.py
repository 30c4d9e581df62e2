"""The local engine, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from dandyroll_engine.carrier import summarise
from dandyroll_engine.watermark import PARAMETERS, XARG, Watermark
from dandyroll_harness.local_engine import MODEL, local_engine
from dandyroll_harness.processes import wait_until
from dandyroll_harness.toy_model import as_generation

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

KEY = 2**63 + 12345
STORY = [{"role": "user", "content": "Write a story about a lighthouse keeper."}]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "acme-1.key").write_text(str(KEY))
    return folder


@pytest.fixture(scope="module")
def url(keys):
    with local_engine(keys) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(client, mark=None, extra=None, **fields):
    body = {"return_token_ids": True, "vllm_xargs": {XARG: mark.to_json()} if mark else None} | (extra or {})
    return client.chat.completions.create(**{"model": MODEL, "messages": STORY, "seed": 1} | fields, extra_body=body)


def complete(client, extra=None, **fields):
    return client.completions.create(model=MODEL, **fields, extra_body={"return_token_ids": True} | (extra or {}))


def finding(choice, mark, key):
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    return summarise(as_generation(choice.token_ids, logprobs), mark, key).finding


def test_it_names_its_model(client):
    (model,) = client.models.list()
    assert model.id == model.root == MODEL


def test_a_reply_is_named_after_the_request_id_header(client):
    assert complete(client, prompt="A", max_tokens=1, extra_headers={"X-Request-Id": "req_7"}).id == "cmpl-req_7"


def test_concurrent_requests_each_carry_their_own_mark(client, keys):
    marks = [Watermark(key=f"new-{scheme}", scheme=scheme) for scheme in PARAMETERS]
    for number, mark in enumerate(marks):
        (keys / f"{mark.key}.key").write_text(str(KEY + number))  # after the engine has started
    with ThreadPoolExecutor(5) as pool:
        *marked, plain = pool.map(lambda mark: chat(client, mark, max_tokens=70, logprobs=True), [*marks, None])
    for number, (mark, reply) in enumerate(zip(marks, marked, strict=True)):
        assert finding(reply.choices[0], mark, KEY + number) == "marked"
        assert finding(reply.choices[0], mark, KEY + 99) != "marked"
        assert finding(plain.choices[0], mark, KEY + number) != "marked"


def test_eight_runs_of_one_prompt_give_eight_texts(client):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda seed: chat(client, Watermark(key="acme-1"), max_tokens=60, seed=seed), range(8))
        assert len({reply.choices[0].message.content for reply in replies}) == 8


def test_a_stream_adds_up_to_the_whole_reply(client):
    fields = {"n": 2, "max_tokens": 10, "logprobs": True, "top_logprobs": 3, "temperature": 0.8}
    whole = chat(client, **fields)
    *chunks, last = chat(client, **fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == 20
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert whole.choices[0].token_ids != whole.choices[1].token_ids
    for choice in whole.choices:
        opening, *parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert opening.delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert all(len(entry.top_logprobs) == 3 for entry in choice.logprobs.content)


def test_logprobs_are_those_of_the_sampled_distribution(client):
    (choice,) = chat(client, max_tokens=4, logprobs=True, top_logprobs=5, extra={"top_k": 3}).choices
    for entry in choice.logprobs.content:
        logprobs = [other.logprob for other in entry.top_logprobs]
        assert (entry.top_logprobs[0].token, logprobs[3:]) == (entry.token, [-9999, -9999])
        assert np.exp(logprobs).sum() == pytest.approx(1, abs=1e-4)


def test_a_stop_string_across_tokens_is_cut_from_the_text(client):
    fields = {"prompt": "a b c d e f g", "temperature": 0, "max_tokens": 8}
    text = complete(client, **fields).choices[0].text
    stop = text[3:8]
    chunks = [chunk.choices[0] for chunk in complete(client, **fields, stop=stop, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == text[: text.index(stop)]
    assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == ("stop", stop)


def test_the_end_token_is_in_the_ids_and_not_in_the_text(client):
    (choice,) = chat(client, logit_bias={"2": 100}, extra={"min_tokens": 3}).choices
    assert (len(choice.token_ids), choice.token_ids[-1], choice.finish_reason) == (4, 2, "stop")
    assert "<|im_end|>" not in choice.message.content


def test_a_prompt_of_token_ids_is_scored_as_it_was_generated(client, url):
    prompt = httpx.post(f"{url}/tokenize", json={"model": MODEL, "messages": STORY}).json()["tokens"]
    (made,) = complete(client, prompt=prompt, max_tokens=6, logprobs=0, seed=2).choices
    (scored,) = complete(client, {"prompt_logprobs": 2}, prompt=prompt + made.token_ids, max_tokens=1).choices
    assert made.prompt_token_ids == prompt
    assert scored.prompt_logprobs[0] is None
    rows = zip(scored.prompt_logprobs[len(prompt) :], made.token_ids, strict=True)
    assert [row[str(token)]["logprob"] for row, token in rows] == pytest.approx(made.logprobs.token_logprobs, abs=1e-3)


def test_a_prompt_that_ends_in_a_broken_character_stays_out_of_the_text(client):
    (choice,) = complete(client, prompt="secret \ufffd", max_tokens=2, logit_bias={"504": 100}).choices
    assert choice.text == "TheThe"


def test_a_list_of_prompts_gives_n_choices_each(client):
    reply = complete(client, prompt=["One", "Two three"], n=2, max_tokens=2)
    assert [len(choice.prompt_token_ids) for choice in reply.choices] == [1, 1, 2, 2]
    assert reply.usage.prompt_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_generation(url, stream):
    def load():
        return httpx.get(f"{url}/load").json()["server_load"]

    body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    if stream:
        with httpx.stream("POST", f"{url}/v1/completions", json=body):
            wait_until(load)
    else:
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{url}/v1/completions", json=body, timeout=0.5)
    wait_until(lambda: load() == 0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"vllm_xargs": {XARG: '{"key": "nobody"}'}}, "nobody.key"),
        ({"vllm_xargs": {XARG: '{"key": "../acme-1"}'}}, "key"),
        ({"vllm_xargs": {XARG: '{"key": "acme-1", "scheme": "rot13"}'}}, "scheme"),
        ({"vllm_xargs": {XARG: 7}}, "JSON"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 0, "n": 2}, "n must be 1"),
        ({"max_tokens": 10**6}, "context length"),
        ({"logit_bias": {"999999": 1}}, "token ids"),
        ({"messages": []}, "messages"),
        ({"stop": [""]}, "stop"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_400_that_names_the_cause(client, fields, cause, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, extra=fields, stream=stream)
    assert cause in refusal.value.body["message"]


def test_an_unknown_model_is_a_404(client):
    with pytest.raises(openai.NotFoundError):
        chat(client, model="other")
