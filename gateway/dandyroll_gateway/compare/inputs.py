"""The two inputs of a comparison: a file of prompts, and variants of the present policy. No I/O."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from dandyroll_engine import ExplainedError
from dandyroll_engine.watermark import PARAMETERS, Watermark
from dandyroll_gateway.audit.words import printable
from dandyroll_policies.tenant import Policy

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"

_PATH_OF_FIELD = {"messages": CHAT, "input": RESPONSES, "prompt": COMPLETIONS}
_LENGTH_FIELDS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}
_NOT_SENT = {"expected", "model", "n", "best_of", "echo", "stream", "stream_options", "background", "store"}
_SPACE = re.compile(r"[\s\ufeff]*")
_NUMBER = re.compile(r"\s*-?\d{1,15}(?:\.\d+)?\s*")
_LOOKS_LIKE_JSON = re.compile(r'[\s\ufeff]*(?:\[\s*)?\{\s*"')

UNMARKED, PRESENT = "unmarked", "present policy"
OFF = Policy.model_validate({"watermark": "off"})

_POLICY_FIELDS = tuple(name for name in Policy.model_fields if name not in ("watermark", "previous_keys"))
_SETTINGS = (*_POLICY_FIELDS, *Watermark.model_fields)

Variant = dict[str, str]
"""Changes to a policy, such as {"unmarkable": "near_ties"}."""


class CompareError(ExplainedError):
    """An error to show the operator. Its message never quotes a prompt."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class Prompt(NamedTuple):
    where: str
    """Its place in the file, such as `line 7`."""
    path: str
    body: dict[str, Any]
    """A request for one unstreamed reply, without its `model`."""
    model: str | None = None
    expected: list[str | float] | None = None
    """The answers that count as right."""

    @property
    def max_tokens(self) -> int:
        """The limit on the reply's length, or 0 if the request sets none."""
        return min((limit for limit in map(self.body.get, _LENGTH_FIELDS) if isinstance(limit, int)), default=0)

    def with_defaults(self, max_tokens: int, temperature: float | None) -> "Prompt":
        defaults: dict[str, Any] = {} if temperature is None else {"temperature": temperature}
        if not self.body.keys() & _LENGTH_FIELDS:
            defaults["max_output_tokens" if self.path == RESPONSES else "max_tokens"] = max_tokens
        return self._replace(body=defaults | self.body)


def user_message(where: str, text: str) -> Prompt:
    return Prompt(where, CHAT, {"messages": [{"role": "user", "content": text}]})


def read_prompts(name: str, text: str) -> list[Prompt]:
    """Read plain lines, OpenAI request bodies, or a batch file."""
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
    """Yield each JSON value in the text with its place. An array yields its items."""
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
    if path == COMPLETIONS and model is None and "url" not in row:  # a bare question, not a client's request
        path, sent = CHAT, sent | user_message(where, sent["prompt"]).body
        del sent["prompt"]
    if path == RESPONSES:
        sent["store"] = False
    expected = row.get("expected", body.get("expected"))
    if expected in (None, "", []):
        return Prompt(where, path, sent, model)
    answers = expected if isinstance(expected, list) else [expected]
    return Prompt(where, path, sent, model, [_answer(where, answer) for answer in answers])


def _answer(where: str, value: Any) -> str | float:
    """Read one expected answer. A number in quotes counts as a number."""
    if isinstance(value, str) and value.strip():
        return float(value) if _NUMBER.fullmatch(value) else value
    if type(value) in (int, float) and abs(value) < 1e300:
        return float(value)
    raise CompareError(f"{where}: `expected` must be a text, a number, or a list of those")


def read_variant(text: str) -> Variant:
    """Read `NAME=VALUE,...`, in any case and spacing."""
    variant = {}
    for part in re.split(r"[,\s]+", re.sub(r"\s*[=:]\s*", "=", text).strip(", ")):
        name, _, value = part.partition("=")
        if (name := name.lower().replace("-", "_")) not in _SETTINGS or not value:
            raise CompareError(f"a variant is NAME=VALUE,... with names from: {', '.join(_SETTINGS)}")
        variant[name] = value if name == "key" else value.lower()
    return variant


def policies_to_compare(present: Policy, variants: Sequence[Variant]) -> dict[str, Policy]:
    """Return the policies by title: unmarked, the present one, and each variant of it."""
    policies = {UNMARKED: OFF, PRESENT: present}
    for variant in variants:
        name = ", ".join(map("=".join, variant.items()))
        try:
            policies[name] = _changed(present, variant)
        except ValidationError as error:
            detail = error.errors()[0]
            cause = ": ".join([*map(str, detail["loc"][-1:]), detail["msg"].removeprefix("Value error, ")])
            raise CompareError(f"the variant {name}: {cause}") from None
    return policies


def _changed(present: Policy, variant: Variant) -> Policy:
    if not present.watermark and "key" not in variant:
        raise CompareError("the present policy is off, so a variant has to name a key: key=ID")
    mark: dict[str, Any] = present.watermark.model_dump() if present.watermark else {}
    if mark and variant.get("scheme", mark["scheme"]) != mark["scheme"]:
        mark = {name: value for name, value in mark.items() if name not in PARAMETERS[mark["scheme"]]}
    fields: dict[str, Any] = {name: variant.get(name, getattr(present, name)) for name in _POLICY_FIELDS}
    fields["watermark"] = mark | {name: value for name, value in variant.items() if name not in _POLICY_FIELDS}
    return Policy.model_validate(fields | {"previous_keys": () if "key" in variant else present.previous_keys})
