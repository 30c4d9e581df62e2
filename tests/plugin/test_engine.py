"""The plugin in a real vLLM. The tests share one engine, as a start costs half a minute."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from dandyroll_engine.carrier.text_test import text_test
from dandyroll_engine.keys import create_key, read_key
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_harness.gateway import gateway, write_config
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
from dandyroll_harness.vllm import MODEL

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    # In float32 a row's logits hardly depend on the rest of the batch.
    with plugin_engine(tmp_path_factory.mktemp("engine"), "--enable-log-requests", "--dtype=float32") as server:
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
