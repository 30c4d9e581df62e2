"""Prompts and variants as people write them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_gateway.compare.inputs import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    CompareError,
    policies_to_compare,
    read_prompts,
    read_variant,
)
from dandyroll_policies.tenant import Policy

MESSAGES = [{"role": "user", "content": "Why?"}]
PRESENT = Policy.model_validate({"watermark": {"key": "a-1", "alpha": 0.2}, "previous_keys": ["a-0"]})
BODY = {"model": "m", "messages": MESSAGES, "temperature": 0, "stream": True, "n": 3, "max_tokens": None}


def bodies(name, text):
    return [prompt.body for prompt in read_prompts(name, text)]


@pytest.mark.parametrize("text", ["Why?\nWhy?", "\ufeffWhy?\r\n\r\n  Why? \r\n", "Why?\rWhy?\r"])
def test_each_line_is_a_question(text):
    assert bodies("prompts.txt", text) == [{"messages": MESSAGES}] * 2


@pytest.mark.parametrize("name", ["prompts.JSONL", "prompts.txt"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(BODY),
        "\ufeff\r\n" + json.dumps(BODY, indent=2).replace("\n", "\r\n"),
        json.dumps([BODY], indent=2),
        json.dumps({"custom_id": "1", "method": "POST", "url": CHAT, "body": BODY}),
        json.dumps({"prompt": "Why?", "temperature": 0, "expected": 4}),
    ],
)
def test_bodies_and_batch_rows_ask_for_one_whole_reply(name, text):
    assert bodies(name, text) == [{"messages": MESSAGES, "temperature": 0}]


def test_an_expected_number_may_stand_in_quotes():
    (prompt,) = read_prompts("a", '{"prompt": "Why?", "expected": ["42", 0, "42 km"]}')
    assert prompt.expected == [42, 0, "42 km"]


def test_each_api_keeps_its_route_and_a_rows_own_settings_win():
    rows = {"model": "m", "prompt": "def f", "max_tokens": 9}, {"input": "Why?", "temperature": 1, "store": True}
    completion, response = (each.with_defaults(50, 0) for each in read_prompts("a", "\n".join(map(json.dumps, rows))))
    assert (completion.path, completion.body) == (COMPLETIONS, {"prompt": "def f", "max_tokens": 9, "temperature": 0})
    assert response.path == RESPONSES
    assert response.body == {"input": "Why?", "temperature": 1, "store": False, "max_output_tokens": 50}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "secret', "line 3 is not JSON"),
        ('{"question": "secret"}', "line 3: expected a text, or an object with `messages`"),
        ('{"url": "/v1/embeddings", "body": {"input": "secret"}}', "line 3: .* only with the `url` /v1/responses"),
        ('{"prompt": ["secret", "secret"]}', "line 3: `prompt` must be one text"),
        ('{"prompt": "secret", "expected": true}', "line 3: `expected` must be"),
        ('{"prompt": "secret", "expected": NaN}', "line 3: `expected` must be"),
        pytest.param("[" * 100_000, "line 3 is nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_and_not_quoted(row, cause):
    with pytest.raises(CompareError, match=cause) as caught:
        read_prompts("prompts.jsonl", f'"Why?"\n\n{row}')
    assert "secret" not in str(caught.value)


_NAMES = st.sampled_from(["body", "url", "model", "messages", "prompt", "input", "expected"])
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@given(st.recursive(_LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_NAMES, inner)))
def test_any_json_gives_prompts_or_a_message(value):
    try:
        assert read_prompts("prompts.jsonl", json.dumps(value))
    except CompareError as error:
        assert str(error).startswith(("line 1", "it holds no prompt"))


def changed(text, present=PRESENT):
    return list(policies_to_compare(present, [read_variant(text)]).values())[-1]


@pytest.mark.parametrize("text", ["unmarkable=near_ties,tie_margin=0.7", "Unmarkable: Near_Ties, tie-margin = 0.7"])
def test_a_variant_changes_only_what_it_names(text):
    assert changed(text).model_dump() == PRESENT.model_dump() | {"unmarkable": "near_ties", "tie_margin": 0.7}


def test_another_scheme_drops_the_old_ones_parameters():
    mark = changed("scheme=greenlist,hard=true").watermark
    assert (mark.key, mark.scheme, mark.hard) == ("a-1", "greenlist", True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("near_ties", "NAME=VALUE"), ("tie_margin=9", "tie_margin: .* 3"), ("delta=1", "belongs to the scheme greenlist")],
)
def test_a_bad_variant_says_why(text, cause):
    with pytest.raises(CompareError, match=cause):
        changed(text)


def test_a_tenant_that_does_not_mark_yet_names_a_key():
    off = Policy.model_validate({"watermark": "off"})
    assert changed("key=New-1", off).watermark.key == "New-1"
    with pytest.raises(CompareError, match="key=ID"):
        changed("scheme=gumbel", off)
