"""`echo` on completions.

vLLM leaves the prompt out of the text once token ids are asked for. So a request of its own, which
generates nothing, fetches the echo, and it is put in front of each choice here.
"""

from typing import Any

import msgspec
from msgspec import Raw

from dandyroll_gateway.wire.ask import CompletionsAsk

_SHAPES_THE_ECHO = (
    "model", "prompt", "prompt_embeds", "logprobs", "prompt_logprobs", "logprob_token_ids", "cache_salt", "priority",
    "add_special_tokens", "truncate_prompt_tokens", "truncation_side", "return_tokens_as_token_ids",
)  # fmt: skip


def wants_echo(ask: CompletionsAsk) -> bool:
    return bool(ask.echo) and not ask.return_token_ids


def echo_request(fields: dict[str, Any]) -> bytes:
    kept = {name: fields[name] for name in _SHAPES_THE_ECHO if name in fields}
    return msgspec.json.encode(kept | {"echo": True, "max_tokens": 0})


class Echo:
    def __init__(self, reply: bytes, choices_per_prompt: int) -> None:
        self._prompts = msgspec.json.decode(reply)["choices"]
        self._choices_per_prompt = choices_per_prompt
        self._begun: set[int] = set()

    def prepend(self, choice: dict[str, Raw]) -> None:
        index = int(bytes(choice["index"]))
        prompt = self._prompts[index // self._choices_per_prompt]
        logprobs, before = msgspec.json.decode(choice.get("logprobs", b"null")), prompt["logprobs"]
        changes = {}
        if logprobs and before:
            shift = sum(map(len, before["tokens"]))
            changes["logprobs"] = logprobs
            logprobs["text_offset"] = [offset + shift for offset in logprobs["text_offset"]]
        if index not in self._begun:
            self._begun.add(index)
            changes["text"] = prompt["text"] + msgspec.json.decode(choice["text"])
            if logprobs and before:
                changes["logprobs"] = {name: before[name] + values for name, values in logprobs.items()}
            if "prompt_logprobs" in choice:
                changes["prompt_logprobs"] = prompt.get("prompt_logprobs")
        choice.update({name: Raw(msgspec.json.encode(value)) for name, value in changes.items()})
