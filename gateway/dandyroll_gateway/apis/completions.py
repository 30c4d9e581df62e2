"""Completions.

vLLM leaves an `echo` out of the text once token ids are asked for. So a prelude, which generates
nothing, fetches the echo, and the filter puts it in front of each choice.
"""

import re
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw
from pydantic import Field

from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.apis.choices import NULL, ChoicesFilter, ChoicesRequest, PassiveFilter
from dandyroll_gateway.apis.logprobs import each_entry
from dandyroll_gateway.apis.request import Capture, GenerationRequest
from dandyroll_gateway.wire.body import Fields, decode_fields, raw, shape_of
from dandyroll_gateway.wire.filter import ResponseFilter
from dandyroll_policies.decision import Intent

_ONLY_SCORES = {"echo": True, "max_tokens": 0}
_SHAPES_THE_ECHO = (
    "model", "prompt", "prompt_embeds", "logprobs", "prompt_logprobs", "logprob_token_ids", "cache_salt", "priority",
    "add_special_tokens", "truncate_prompt_tokens", "truncation_side", "return_tokens_as_token_ids",
)  # fmt: skip


class CompletionsRequest(ChoicesRequest):
    api = "completions"
    operation = "text_completion"
    prompt_fields = ("prompt", "prompt_embeds")

    logprobs: int | None = Field(default=None, ge=-1)

    @property
    def generation(self) -> GenerationRequest | None:
        return None if self.echo and self.max_tokens == 0 else self

    @property
    def own_alternatives(self) -> int | None:
        return self.logprobs

    def pass_through_fields(self) -> dict[str, Any]:
        return _ONLY_SCORES

    def intent(self, defaults: Sampling) -> Intent:
        return super().intent(defaults)._replace(scoring=bool(self.echo) and self.max_tokens == 1)

    def choices(self, fields: Fields) -> int:
        prompts = 0
        for prompt in (fields[name] for name in self.prompt_fields if name in fields):
            if not re.match(rb'null|\[\s*\]|""', memoryview(prompt)):
                prompts += shape_of(prompt).children if re.match(rb'\[\s*["\[]', memoryview(prompt)) else 1
        return max(prompts, 1) * (self.n or 1)

    def capture_fields(self, alternatives: int | None) -> dict[str, Any]:
        return super().capture_fields(alternatives) | {"logprobs": alternatives, "echo": False}

    def prelude(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        if not self.echo or self.return_token_ids:
            return None
        return {name: fields[name] for name in _SHAPES_THE_ECHO if name in fields} | _ONLY_SCORES

    def response_filter(self, capture: Capture) -> ResponseFilter:
        return PassiveFilter(capture.needs) if capture.needs.side_channel else CompletionsFilter(self, capture)


class _Echo(msgspec.Struct):
    text: str
    logprobs: Fields | None = None
    prompt_logprobs: Raw = NULL


class _Echoes(msgspec.Struct):
    choices: list[_Echo]


class CompletionsFilter(ChoicesFilter):
    def __init__(self, request: CompletionsRequest, capture: Capture) -> None:
        super().__init__(request, capture)
        self._echoes = msgspec.json.decode(capture.prelude, type=_Echoes).choices if capture.prelude else []
        self._streams_prompt_ids = bool(self._echoes and request.stream)  # as vLLM does with an echo
        self._echo_lengths: dict[int, int] = {}
        """The length of the echo, for each choice that has begun."""

    def _trimmed(self, logprobs: Fields, count: int) -> Fields:
        if "top_logprobs" not in logprobs:
            return logprobs
        return logprobs | {"top_logprobs": each_entry(logprobs["top_logprobs"], lambda top: _first_ranks(top, count))}

    def _amend(self, choice: Fields) -> None:
        if not self._echoes:
            return
        index = int(bytes(choice["index"]))
        echo, begins = self._echoes[index // (self._request.n or 1)], index not in self._echo_lengths
        if begins:
            tokens = msgspec.json.decode(echo.logprobs["tokens"]) if echo.logprobs else ()
            self._echo_lengths[index] = sum(map(len, tokens))
            choice["text"] = raw(echo.text + msgspec.json.decode(choice["text"]))
            if "prompt_logprobs" in choice:
                choice["prompt_logprobs"] = echo.prompt_logprobs
        if echo.logprobs and choice.get("logprobs", NULL) != NULL:
            logprobs, shift = decode_fields(choice["logprobs"]), self._echo_lengths[index]
            logprobs["text_offset"] = raw([offset + shift for offset in msgspec.json.decode(logprobs["text_offset"])])
            if begins:
                logprobs = {name: _concatenated(echo.logprobs[name], items) for name, items in logprobs.items()}
            choice["logprobs"] = raw(logprobs)


def _concatenated(*lists: Raw) -> Raw:
    insides = (bytes(memoryview(items)[1:-1]).strip() for items in lists)
    return Raw(b"[%b]" % b",".join(filter(None, insides)))


def _first_ranks(entry: dict[str, float] | None, count: int) -> dict[str, float] | None:
    """Keep the top `count` alternatives and the sampled token, which may be one of them."""
    if not entry:
        return entry
    values = list(entry.values())
    among_them = count > 0 and (len(values) <= count or values[0] >= values[count])
    return dict(islice(entry.items(), count if among_them else count + 1))
