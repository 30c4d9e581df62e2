"""A file of prompts: plain lines, OpenAI request bodies, or a batch file. No I/O."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"

_PATH_OF_FIELD = {"messages": CHAT, "input": RESPONSES, "prompt": COMPLETIONS}
_LENGTH_FIELDS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}
_NOT_SENT = {"expected", "model", "n", "best_of", "echo", "stream", "stream_options", "background", "store"}
_SPACE = re.compile(r"[\s\ufeff]*")
_NUMBER = re.compile(r"\s*-?\d{1,15}(?:\.\d+)?\s*")
_LOOKS_LIKE_JSON = re.compile(r'[\s\ufeff]*(?:\[\s*)?\{\s*"')

Expected = list[str | float]


class CompareError(Exception):
    """Said to the operator. It quotes no prompt."""


class Prompt(NamedTuple):
    where: str
    path: str
    body: dict[str, Any]
    """For one whole reply, with no model named."""
    model: str | None = None
    expected: Expected | None = None

    def with_defaults(self, max_tokens: int, temperature: float | None) -> "Prompt":
        defaults: dict[str, Any] = {} if temperature is None else {"temperature": temperature}
        if not self.body.keys() & _LENGTH_FIELDS:
            defaults["max_output_tokens" if self.path == RESPONSES else "max_tokens"] = max_tokens
        return self._replace(body=defaults | self.body)


def user_message(where: str, text: str) -> Prompt:
    return Prompt(where, CHAT, {"messages": [{"role": "user", "content": text}]})


def read_prompts(name: str, text: str) -> list[Prompt]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if name.lower().endswith((".json", ".jsonl", ".ndjson")) or _LOOKS_LIKE_JSON.match(text):
        prompts = [_prompt(where, row) for where, row in _rows(text)]
    else:
        lines = enumerate((line.lstrip("\ufeff").strip() for line in text.split("\n")), start=1)
        prompts = [user_message(f"line {number}", line) for number, line in lines if line]
    if not prompts:
        raise CompareError("it holds no prompt")
    return prompts


def _rows(text: str) -> Iterator[tuple[str, Any]]:
    """One JSON value after another, on a line each or on several. An array stands for its items."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise CompareError(f"line {error.lineno} is not JSON: {error.msg.removesuffix(' at')}") from None
        except (RecursionError, ValueError):
            raise CompareError(f"line {line} is nested too deeply, or has too long a number") from None
        if isinstance(value, list):
            yield from ((f"line {line}, item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"line {line}", value


def _prompt(where: str, row: Any) -> Prompt:
    row = {"prompt": row} if isinstance(row, str) else row
    body = row.get("body", row) if isinstance(row, dict) else None
    if not isinstance(body, dict) or not (field := next(filter(body.get, _PATH_OF_FIELD), None)):
        raise CompareError(f"{where}: expected a text, or an object with `messages`, `prompt` or `input`")
    path, model = _PATH_OF_FIELD[field], body.get("model")
    if row.get("url", path) != path:
        raise CompareError(f"{where}: a body with `{field}` can be compared only with the `url` {path}")
    if not isinstance(model, str | None):
        raise CompareError(f"{where}: `model` must be a text")
    if field == "prompt" and not isinstance(body[field], str):
        raise CompareError(f"{where}: `prompt` must be one text")
    if field == "messages" and not isinstance(body[field], list):
        raise CompareError(f"{where}: `messages` must be a list")

    sent = {name: value for name, value in body.items() if name not in _NOT_SENT and value is not None}
    if path == COMPLETIONS and model is None and "url" not in row:  # no client's request, so a question
        path, sent = CHAT, sent | user_message(where, sent["prompt"]).body
        del sent["prompt"]
    if path == RESPONSES:
        sent["store"] = False
    return Prompt(where, path, sent, model, _expected(where, row.get("expected", body.get("expected"))))


def _expected(where: str, value: Any) -> Expected | None:
    if value in (None, "", []):
        return None
    return [_answer(where, answer) for answer in (value if isinstance(value, list) else [value])]


def _answer(where: str, value: Any) -> str | float:
    """A number in quotes is a number."""
    if isinstance(value, str) and value.strip():
        return float(value) if _NUMBER.fullmatch(value) else value
    if type(value) in (int, float) and abs(value) < 1e300:
        return float(value)
    raise CompareError(f"{where}: `expected` must be a text, a number, or a list of those")
