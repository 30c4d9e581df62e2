import base64
import json
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_gateway.apis.completions import ChatRequest, CompletionsRequest
from dandyroll_gateway.apis.responses import ResponsesRequest
from dandyroll_gateway.wire.body import MAX_NESTING, MEDIA_RUN, encode_in_pieces, shape_of, split_body
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import Capture, Framer, payload
from dandyroll_gateway.wire.tokens import observed_workload

# Text that looks like the patterns which the filter searches for.
PIECES = ['"logprobs":{', '},"finish_reason":null,', '"token_ids":[1]}]}', '"delta":{},', "\\", '"', "\n\n", "中", "a"]
texts = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.integers() | texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8
)


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


@given(st.lists(texts), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0)))
def test_events_do_not_depend_on_reads_or_line_ends(contents, newline, cuts):
    stream = b"".join(b": note%bdata: %b%b%b" % (newline, compact(text), newline, newline) for text in contents)
    framer = Framer()
    events = [event for piece in pieces(stream, cuts) for event in framer.feed(piece)]
    assert [json.loads(payload(event)) for event in events] == contents


def test_an_endless_event_is_refused(monkeypatch):
    monkeypatch.setattr("dandyroll_gateway.wire.filter.MAX_EVENT_BYTES", 100)
    framer = Framer()
    with pytest.raises(OverflowError, match="does not end"):
        for _ in range(30):
            framer.feed(b"data")


def depth(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth, children), default=0)


@given(values)
def test_nesting_ignores_brackets_in_strings(value):
    assert shape_of(compact(value)).depth == depth(value)


def counted(value):
    children = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else max(len(children), 1) + sum(map(counted, children))


@given(values)
def test_values_are_counted_without_being_built(value):
    shape = shape_of(json.dumps(value, indent=1).encode())
    assert shape.values == counted(value)
    assert shape.children == (max(len(value), 1) if isinstance(value, dict | list) else 0)


@given(st.lists(st.sampled_from(["\\", '"', "[,", "a" * 60, "a" * 123]), max_size=12).map("".join))
def test_a_long_string_ends_where_json_says_wherever_its_escapes_fall(text):
    for lead in range(6):
        shape = shape_of(compact(["a" * lead + text, [1, 2]]))
        assert (shape.depth, shape.values) == (2, 4)


def test_a_picture_counts_as_little_text_and_lines_of_words_as_all_of_theirs():
    picture = compact(base64.b64encode(random.Random(0).randbytes(100_000)).decode())
    for spelling in (picture, picture.replace(b"/", b"\\/")):
        assert shape_of(spelling).text_bytes == pytest.approx(MEDIA_RUN, abs=300)
    for text in ("word\n" * 20_000, "word " * 20_000, "中" * 20_000):
        assert shape_of(compact(text)).text_bytes == len(compact(text))


@given(st.dictionaries(texts, st.sampled_from([1, "x" * 300_000, ["y" * 200_000] * 3]), max_size=3))
def test_a_body_in_pieces_is_the_same_body(fields):
    pieces = encode_in_pieces(split_body(compact(fields)).fields | {"ours": [1]})
    assert json.loads(b"".join(pieces)) == fields | {"ours": [1]}


def test_nesting_has_a_limit():
    def nested(levels):
        return b'{"a":%b%b}' % (b"[" * (levels - 1), b"]" * (levels - 1))

    assert list(split_body(nested(MAX_NESTING)).fields) == ["a"]
    with pytest.raises(ApiError, match="128 levels"):
        split_body(nested(MAX_NESTING + 1))


@given(st.dictionaries(st.sampled_from([*ChatRequest.model_fields]), values).map(compact) | st.binary(max_size=20))
def test_any_body_is_read_or_gets_a_400(body):
    try:
        assert isinstance(ChatRequest.read(split_body(body).fields), ChatRequest)
    except ApiError as error:
        assert error.status == 400


@pytest.mark.parametrize(
    ("prompt", "count"), [("a", 2), (["a", "b", "c"], 6), ([1, 2, 3], 2), ([[1], [2]], 4), ([], 2), (None, 2)]
)
def test_choices_are_prompts_times_n(prompt, count):
    fields = split_body(json.dumps({"prompt": prompt, "n": 2}).encode()).fields
    assert CompletionsRequest.read(fields).choices(fields) == count


def filter_for(**fields):
    return ChatRequest(**fields).response_filter(Capture(alternatives=0))


def choice(part, text, token, audited, finish=None):
    logprobs = {"content": [{"token": text, "logprob": -0.5, "top_logprobs": []}]} if audited else None
    ids = [token] if audited else None
    return {"index": 0, part: {"content": text}, "logprobs": logprobs, "finish_reason": finish, "token_ids": ids}


@given(st.lists(texts), st.lists(st.integers(0)), st.sampled_from([compact, lambda value: json.dumps(value).encode()]))
def test_a_stream_loses_our_fields_and_nothing_else(contents, cuts, spell):
    def chunks(audited):
        return [{"id": "x", "choices": [choice("delta", text, token, audited)]} for token, text in enumerate(contents)]

    streaming = filter_for(stream=True)
    stream = b"".join(b"data: %b\n\n" % spell(chunk) for chunk in chunks(True))
    passed = b"".join(map(streaming.feed, pieces(stream, cuts)))
    assert [json.loads(event[6:]) for event in passed.split(b"\n\n")[:-1]] == chunks(False)
    streaming.close()
    assert list(streaming.choices[0].tokens) == list(range(len(contents)))
    assert list(streaming.choices[0].logprobs) == [-0.5] * len(contents)


@given(texts, values)
def test_a_whole_reply_loses_our_fields_and_nothing_else(text, extra):
    def reply(audited):
        return {"choices": [choice("message", text, 7, audited, "stop")], "extra": extra}

    assert json.loads(filter_for().whole(compact(reply(True)))) == reply(False)


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        ("Once upon a time; long ago.\nThe end.", "prose"),
        ("[1] is a citation, and {this} a brace.", "prose"),
        ('  {"a": 1', "json"),
        ("[1, 2, 3]", "json"),
        ('Here it is:\n```json\n{"a": 1}', "json"),
        ("Try this:\n```python\nprint(1)", "code"),
        ("def f(x):\n    y = x + 1\n    return y", "code"),
    ],
)
def test_workloads(answer, label):
    assert observed_workload(answer) == label


@pytest.mark.parametrize(
    ("deltas", "count", "known"),
    [("abcd", 4, 4), ("abcd", 5, 4), ("ab中d", 5, 2), ("ab中d", 6, 2), ("ab中d", 4, 4), ("abcd", 7, 0)],
)
def test_a_streamed_response_pairs_logprobs_with_ids_only_where_it_is_sure(deltas, count, known):
    events = [{"type": "response.output_text.delta", "delta": text, "logprobs": [{"logprob": -1}]} for text in deltas]
    ids = [{"tokens": list(range(100, 100 + count))}]
    response = {"status": "completed", "output": [{"type": "message"}], "output_messages": ids}
    streaming = ResponsesRequest(stream=True).response_filter(Capture(alternatives=0))
    for event in (*events, {"type": "response.completed", "response": response}):
        streaming.feed(b"data: %b\n\n" % compact(event))
    generation = streaming.choices[0].generation()
    assert list(generation.tokens) == ids[0]["tokens"]
    assert list(generation.logprobs == -1) == [True] * known + [False] * (count - known)


def test_a_completions_alternatives_are_cut_also_where_one_has_no_value():
    tops = [{"a": float("-inf"), "b": -1.0, "c": -2.0}, {"a": -1.0, "b": float("nan"), "c": -2.0}]
    reply = {"choices": [{"text": "aa", "logprobs": {"top_logprobs": tops}, "token_ids": [1, 1]}]}
    passed = CompletionsRequest(logprobs=1).response_filter(Capture(alternatives=2)).whole(compact(reply))
    assert json.loads(passed)["choices"][0]["logprobs"]["top_logprobs"] == [{"a": None, "b": -1.0}, {"a": -1.0}]


@pytest.mark.parametrize("side_channel", [False, True])
def test_a_cut_response_without_logprobs_keeps_its_text_for_the_record(side_channel):
    streaming = ResponsesRequest(stream=True).response_filter(Capture(side_channel=side_channel))
    for text in ("Once", " upon"):
        streaming.feed(b"data: %b\n\n" % compact({"type": "response.output_text.delta", "delta": text, "logprobs": []}))
    streaming.close()
    assert streaming.choices[0].text == "Once upon"
    assert streaming.has_ids == side_channel  # else the recorder has the backend tokenize the text
