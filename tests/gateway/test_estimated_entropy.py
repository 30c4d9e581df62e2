"""On a backend with raw log-probabilities, carrier entropy lands within 10% of what processed ones give.

What the probe learns of a model is also held against real vLLM here.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dandyroll_harness.gateway import api_token, gateway, write_config
from dandyroll_harness.processes import dandyroll
from dandyroll_harness.vllm import MODEL, chat_template, vllm_server

pytestmark = pytest.mark.vllm

PROMPTS = {
    "story": [f"Write a story about a {hero}." for hero in ("fox", "sailor", "robot")],
    "code": [f"Write a Python function to {task}." for task in ("sort a list", "parse a date", "count words")],
}
SETTINGS = [
    {"temperature": 0.3},
    {"temperature": 0.7},
    {"temperature": 0.7, "top_p": 0.95},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 1.0, "min_p": 0.05},
    {"temperature": 1.2, "top_k": 50},
]
MODELS_OWN = {"top_k": 5, "min_p": 0.1}
"""vLLM does not tell these, so the probe has to measure them."""
LEFT_TO_THE_MODEL = [{"temperature": 1.2, "min_p": 0}, {"temperature": 1.2, "top_k": 0}]
CASES = [
    (kind, settings)
    for kind in PROMPTS
    for settings in [*({"top_k": 0, "min_p": 0} | own for own in SETTINGS), *LEFT_TO_THE_MODEL]
]


def run(mode, folder):
    """For each case and prompt, the text and its record. In float32, one seed gives both engines the same text."""
    # A seeded request whose prompt is split between steps stops this CPU engine.
    flags = "--logprobs-mode", mode, "--dtype", "float32", "--max-num-batched-tokens", 8192
    flags += "--override-generation-config", json.dumps(MODELS_OWN)
    with vllm_server("fast", *flags, log=folder / "vllm.log") as vllm:
        write_config(folder, [{"url": vllm.url, "watermark": "off"}], {"acme": {"watermark": "off"}})
        with gateway(folder) as running, ThreadPoolExecutor(64) as pool:
            create = running.client("acme").chat.completions.with_raw_response.create

            def ask(prompt, settings):
                messages = [{"role": "user", "content": prompt}]
                reply = create(model=MODEL, messages=messages, seed=1, max_tokens=50, extra_body=settings)
                return reply.parse().choices[0].message.content, running.receipt("acme", reply.headers["x-request-id"])

            asked = [[pool.submit(ask, prompt, settings) for prompt in PROMPTS[kind]] for kind, settings in CASES]
            return [[future.result() for future in case] for case in asked]


def test_the_estimate_is_within_a_tenth(tmp_path_factory):
    exact, estimated = (run(mode, tmp_path_factory.mktemp(mode)) for mode in ("processed_logprobs", "raw_logprobs"))
    errors = []
    for case, left, right in zip(CASES, exact, estimated, strict=True):
        pairs = [(one, other) for (text, one), (same, other) in zip(left, right, strict=True) if text == same]
        assert len(pairs) >= 2
        assert {(one["entropy"], other["entropy"]) for one, other in pairs} == {("exact", "estimated")}
        truth, estimate = (sum(record["carrier_nats"] for record in records) for records in zip(*pairs, strict=True))
        errors.append(estimate / truth - 1)
        print(f"{case}: {truth:.1f} nats, estimated {errors[-1]:+.1%}")
    assert max(map(abs, errors)) < 0.1


@pytest.fixture(scope="module")
def odd_model(tmp_path_factory):
    """A model with a default penalty, whose template takes later system turns and reads the effort `none` as `max`."""
    folder, defaults = tmp_path_factory.mktemp("odd"), '{"repetition_penalty": 1.05, "top_k": 1}'
    template = chat_template(last="{{ 'Briefly:' if reasoning_effort == 'low' else 'At the greatest length:' }}")
    flags = "--dtype", "float32", "--override-generation-config", defaults, *template
    with vllm_server("fast", *flags, log=folder / "vllm.log") as vllm:
        write_config(folder, [{"url": vllm.url, "watermark": "off"}], {"acme": {"watermark": "off"}})
        with gateway(folder) as running:
            running.vllm = vllm
            yield running


def test_a_penalty_among_the_models_defaults_is_found_and_recorded(odd_model):
    notes = dandyroll("check", "--config", odd_model.folder).stdout
    assert "skewed where a request leaves repetition_penalty " in notes
    assert "the model's default is greedy" in notes
    create = odd_model.client("acme").completions.with_raw_response.create
    reply = create(model=MODEL, prompt="Once", max_tokens=5, extra_body={"top_k": 20})
    assert odd_model.receipt("acme", reply.headers["x-request-id"])["entropy"] == "skewed"


def test_a_message_has_the_prompt_of_vllms_own_route_under_an_odd_template(odd_model):
    turns = [{"role": role, "content": "Tell me about Paris"} for role in ("user", "system", "user")]
    fields = {"model": MODEL, "messages": turns, "max_tokens": 6, "thinking": {"type": "disabled"}}
    with odd_model.http(api_token("acme")) as http:
        ours, theirs = (http.post(f"{url}/v1/messages", json=fields).json() for url in ("", odd_model.vllm.url))
    assert (ours["usage"], ours["content"]) == (theirs["usage"], theirs["content"])
