"""Choices as vLLM would send them, whole or in chunks. No I/O."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from dandyroll_engine.local.bodies import Body, StreamOptions
from dandyroll_engine.local.choice import Choice, Odds, Step

Json = dict[str, Any]

_FLOOR = -9999.0


class Reply(ABC):
    _PREFIX: str
    _OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(
        self, name: str, body: Body, model: str, choices: Sequence[Choice], spell: Callable[[int], str]
    ) -> None:
        self._body, self._choices, self._spell = body, choices, spell
        self._head = {
            "id": f"{self._PREFIX}-{name}",
            "object": self._CHUNK_OBJECT if body.stream else self._OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self._options = body.stream_options or StreamOptions()
        self._sent = [0] * len(choices)

    def whole(self) -> Json:
        return self._head | {
            "choices": [self._whole_choice(index, choice) for index, choice in enumerate(self._choices)],
            "service_tier": None,
            "system_fingerprint": None,
            "usage": self._usage(),
            **self._whole_extras(),
            "kv_transfer_params": None,
            "ec_transfer_params": None,
            "metrics": None,
        }

    def opening_chunks(self) -> list[Json]:
        return []

    def new_chunks(self) -> list[Json]:
        """One for each choice that has gained tokens since the last call."""
        chunks = []
        for index, choice in enumerate(self._choices):
            if steps := choice.steps[self._sent[index] :]:
                chunk = self._head | self._chunk(index, choice, steps)
                self._sent[index] += len(steps)
                if self._options.include_usage and self._options.continuous_usage_stats:
                    chunk["usage"] = _usage(len(choice.request.prompt), self._sent[index])
                chunks.append(chunk)
        return chunks

    @property
    def all_sent(self) -> bool:
        return all(
            sent and choice.steps[sent - 1].finish_reason
            for sent, choice in zip(self._sent, self._choices, strict=True)
        )

    def closing_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._options.include_usage else []

    @abstractmethod
    def _whole_choice(self, index: int, choice: Choice) -> Json: ...

    @abstractmethod
    def _chunk(self, index: int, choice: Choice, steps: Sequence[Step]) -> Json: ...

    def _whole_extras(self) -> Json:
        return {}

    def _usage(self) -> Json:
        prompts = sum(len(choice.request.prompt) for choice in self._choices[:: self._body.n])
        return _usage(prompts, sum(len(choice.tokens) for choice in self._choices))

    def _ids(self, steps: Sequence[Step]) -> list[int] | None:
        return [step.odds[0].token for step in steps] if self._body.return_token_ids else None

    def _prompt_ids(self, choice: Choice) -> list[int] | None:
        return list(choice.request.prompt) if self._body.return_token_ids else None

    def _prompt_logprobs(self, choice: Choice) -> list[Json | None] | None:
        def entry(odds: Odds) -> Json:
            return {"logprob": _floored(odds), "rank": odds.rank, "decoded_token": self._spell(odds.token)}

        if self._body.prompt_logprobs is None:
            return None
        return [None, *({str(odds.token): entry(odds) for odds in row} for row in choice.prompt_odds)]


class ChatReply(Reply):
    _PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        prompt = {"prompt_token_ids": self._prompt_ids(self._choices[0]), "prompt_text": None}
        return [self._head | {"choices": [{"index": index} | opening]} | prompt for index in range(len(self._choices))]

    def _whole_choice(self, index: int, choice: Choice) -> Json:
        absent = dict.fromkeys(("refusal", "audio", "function_call", "reasoning"))
        return {
            "index": index,
            "message": {"role": "assistant", "content": choice.text} | absent,
            "logprobs": self._logprobs(choice.steps),
            **_ending(choice.steps),
            "token_ids": self._ids(choice.steps),
            "routed_experts": None,
        }

    def _whole_extras(self) -> Json:
        first = self._choices[0]
        return {
            "prompt_logprobs": self._prompt_logprobs(first),
            "prompt_token_ids": self._prompt_ids(first),
            "prompt_text": None,
        }

    def _chunk(self, index: int, choice: Choice, steps: Sequence[Step]) -> Json:
        ending = _ending(steps) if steps[-1].finish_reason else {"finish_reason": None}
        content = {"index": index, "delta": {"content": _text(steps)}, "logprobs": self._logprobs(steps)}
        return {"choices": [content | ending | {"token_ids": self._ids(steps)}]}

    def _logprobs(self, steps: Sequence[Step]) -> Json | None:
        def entry(odds: Odds) -> Json:
            spelling = self._spell(odds.token)
            return {"token": spelling, "logprob": _floored(odds), "bytes": list(spelling.encode())}

        if (count := self._body.alternatives) is None:
            return None
        return {
            "content": [entry(step.odds[0]) | {"top_logprobs": list(map(entry, step.odds[:count]))} for step in steps]
        }


class CompletionReply(Reply):
    _PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _whole_choice(self, index: int, choice: Choice) -> Json:
        extras = {"prompt_logprobs": self._prompt_logprobs(choice), "routed_experts": None}
        return self._content(index, choice, choice.steps) | extras

    def _chunk(self, index: int, choice: Choice, steps: Sequence[Step]) -> Json:
        return {"choices": [self._content(index, choice, steps)], "usage": None}

    def _content(self, index: int, choice: Choice, steps: Sequence[Step]) -> Json:
        earlier = choice.steps[: self._sent[index]]
        return {
            "index": index,
            "text": _text(steps),
            "logprobs": None if self._body.alternatives is None else self._logprobs(steps, len(_text(earlier))),
            **_ending(steps),
            "prompt_token_ids": None if earlier else self._prompt_ids(choice),
            "token_ids": self._ids(steps),
        }

    def _logprobs(self, steps: Sequence[Step], offset: int) -> Json:
        spellings, offsets = [self._spell(step.odds[0].token) for step in steps], []
        for spelling in spellings:
            offsets.append(offset)
            offset += len(spelling)
        return {
            "text_offset": offsets,
            "token_logprobs": [_floored(step.odds[0]) for step in steps],
            "tokens": spellings,
            "top_logprobs": [{self._spell(odds.token): _floored(odds) for odds in step.odds} for step in steps],
        }


def _text(steps: Sequence[Step]) -> str:
    return "".join(step.text for step in steps)


def _ending(steps: Sequence[Step]) -> Json:
    return {"finish_reason": steps[-1].finish_reason, "stop_reason": steps[-1].stop_reason}


def _floored(odds: Odds) -> float:
    return max(odds.logprob, _FLOOR)


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}
