"""vLLM's request and reply bodies, as far as the local engine can honour them. No I/O."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from dandyroll_engine.local.choice import Delta, GenerationParams, GrowingChoice, Logprob
from dandyroll_engine.local.engine import Engine
from dandyroll_engine.sampling import NEAR_TIES_XARG, Sampling
from dandyroll_engine.watermark import Watermark

MAX_CHOICES = 256

_UNSUPPORTED = (
    "tools", "functions", "use_beam_search", "structured_outputs", "echo", "suffix", "allowed_token_ids", "bad_words",
    "prompt_embeds", "logprob_token_ids", "return_tokens_as_token_ids", "truncate_prompt_tokens", "chat_template",
)  # fmt: skip
_LEAST_TEMPERATURE = 0.01

Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1)]


class _Fields(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class _Message(_Fields):
    role: str
    content: str | list[_TextPart] = ""

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class _Format(_Fields):
    type: str


class Prompted(_Fields):
    model: str = ""

    def prompts(self, engine: Engine) -> Sequence[list[int]]:
        raise NotImplementedError


class ChatPrompt(Prompted):
    messages: list[_Message] = Field(min_length=1)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def prompts(self, engine: Engine) -> Sequence[list[int]]:
        messages = [{"role": message.role, "content": message.text} for message in self.messages]
        options = self.model_dump(include={"add_generation_prompt", "continue_final_message"})
        return [engine.chat_prompt(messages, **options)]


class TextPrompt(Prompted):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    add_special_tokens: bool = True

    def prompts(self, engine: Engine) -> Sequence[list[int]]:
        one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: Any = [self.prompt] if one else self.prompt
        encode, special = engine.tokenizer.encode, self.add_special_tokens
        return [encode(each, add_special_tokens=special) if isinstance(each, str) else each for each in prompts]


class GenerationBody(Prompted):
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    temperature: float = Field(default=1, ge=0)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**63)
    min_p: float = Field(default=0, ge=0, le=1)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[int, float] = {}
    stop: Stop | list[Stop] = []
    stop_token_ids: list[int] = Field(default=[], max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    prompt_logprobs: Alternatives | None = None
    response_format: _Format | None = None
    vllm_xargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unsupported(cls, given: Any) -> Any:
        for name in _UNSUPPORTED:
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"the local engine does not support {name}; use vLLM")
        return given

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.response_format and self.response_format.type != "text":
            raise ValueError("the local engine does not support response_format; ask in the prompt, or use vLLM")
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream")
        if self.prompt_logprobs is not None and self.stream:
            raise ValueError("prompt_logprobs cannot be streamed")
        if self.n > 1 and self.temperature == 0:
            raise ValueError("n must be 1 at temperature 0")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many alternatives to report for each token, or None if no log-probabilities are wanted."""
        raise NotImplementedError

    def _token_limit(self, room: int) -> int:
        raise NotImplementedError

    def requests(self, engine: Engine, mark: Watermark | None, key: int) -> list[GenerationParams]:
        """Return the engine's request for each choice, in the order of their indices."""
        prompts, seed = self.prompts(engine), secrets.randbits(63) if self.seed is None else self.seed
        if len(prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"a request may have at most {MAX_CHOICES} choices")
        as_given = {"min_tokens", "ignore_eos", "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens"}
        defaults = engine.model.generation_defaults
        shared: dict[str, Any] = self.model_dump(include=as_given | {"presence_penalty", "frequency_penalty"}) | {
            "sampling": self._sampling(defaults),
            "near_ties": mark is not None and bool(self.vllm_xargs.get(NEAR_TIES_XARG)),
            "repetition_penalty": self._setting("repetition_penalty", defaults),
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "logit_bias": {token: min(100.0, max(-100.0, bias)) for token, bias in self.logit_bias.items()},
            "alternatives": self.alternatives or 0,
            "prompt_alternatives": self.prompt_logprobs,
        }
        return [
            GenerationParams(
                prompt, self._token_limit(engine.model.max_length - len(prompt)), mark=mark, key=key,
                seed=seed + sample + (number * self.n if self.seed is None else 0), **shared,
            )
            for number, prompt in enumerate(prompts)
            for sample in range(self.n)
        ]  # fmt: skip

    def _setting(self, name: str, defaults: Mapping[str, Any]) -> Any:
        """Return a setting from the request, or else from the model's generation_config.json."""
        return defaults[name] if name in defaults and name not in self.model_fields_set else getattr(self, name)

    def _sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        temperature, top_p, top_k, min_p = (self._setting(name, defaults) for name in Sampling._fields)
        return Sampling(temperature and min(max(temperature, _LEAST_TEMPERATURE), 1e6), top_p, max(top_k, 0), min_p)


class ChatBody(ChatPrompt, GenerationBody):
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def _token_limit(self, room: int) -> int:
        return self.max_completion_tokens or self.max_tokens or max(room, 1)


class CompletionBody(TextPrompt, GenerationBody):
    logprobs: Alternatives | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def _token_limit(self, room: int) -> int:
        return self.max_tokens or 16


Json = dict[str, Any]

_FLOOR = -9999.0


class ReplyWriter(ABC):
    """Writes the choices of one request as a whole reply, or as chunks while they grow."""

    _PREFIX: str
    _OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(
        self, name: str, body: GenerationBody, model: str, choices: Sequence[GrowingChoice], spell: Callable[[int], str]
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
        """Return a chunk for each choice that has gained tokens since the last call."""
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
    def _whole_choice(self, index: int, choice: GrowingChoice) -> Json: ...

    @abstractmethod
    def _chunk(self, index: int, choice: GrowingChoice, steps: Sequence[Delta]) -> Json: ...

    def _whole_extras(self) -> Json:
        return {}

    def _usage(self) -> Json:
        prompts = sum(len(choice.request.prompt) for choice in self._choices[:: self._body.n])
        return _usage(prompts, sum(len(choice.tokens) for choice in self._choices))

    def _ids(self, steps: Sequence[Delta]) -> list[int] | None:
        return [step.logprobs[0].token for step in steps] if self._body.return_token_ids else None

    def _prompt_ids(self, choice: GrowingChoice) -> list[int] | None:
        return list(choice.request.prompt) if self._body.return_token_ids else None

    def _prompt_logprobs(self, choice: GrowingChoice) -> list[Json | None] | None:
        def entry(each: Logprob) -> Json:
            return {"logprob": _floored(each), "rank": each.rank, "decoded_token": self._spell(each.token)}

        if self._body.prompt_logprobs is None:
            return None
        return [None, *({str(each.token): entry(each) for each in row} for row in choice.prompt_logprobs)]


class ChatReply(ReplyWriter):
    _PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        prompt = {"prompt_token_ids": self._prompt_ids(self._choices[0]), "prompt_text": None}
        return [self._head | {"choices": [{"index": index} | opening]} | prompt for index in range(len(self._choices))]

    def _whole_choice(self, index: int, choice: GrowingChoice) -> Json:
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

    def _chunk(self, index: int, choice: GrowingChoice, steps: Sequence[Delta]) -> Json:
        ending = _ending(steps) if steps[-1].finish_reason else {"finish_reason": None}
        content = {"index": index, "delta": {"content": _text(steps)}, "logprobs": self._logprobs(steps)}
        return {"choices": [content | ending | {"token_ids": self._ids(steps)}]}

    def _logprobs(self, steps: Sequence[Delta]) -> Json | None:
        def entry(each: Logprob) -> Json:
            spelling = self._spell(each.token)
            return {"token": spelling, "logprob": _floored(each), "bytes": list(spelling.encode())}

        if (count := self._body.alternatives) is None:
            return None
        return {
            "content": [
                entry(step.logprobs[0]) | {"top_logprobs": list(map(entry, step.logprobs[:count]))} for step in steps
            ]
        }


class CompletionReply(ReplyWriter):
    _PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _whole_choice(self, index: int, choice: GrowingChoice) -> Json:
        extras = {"prompt_logprobs": self._prompt_logprobs(choice), "routed_experts": None}
        return self._content(index, choice, choice.steps) | extras

    def _chunk(self, index: int, choice: GrowingChoice, steps: Sequence[Delta]) -> Json:
        return {"choices": [self._content(index, choice, steps)], "usage": None}

    def _content(self, index: int, choice: GrowingChoice, steps: Sequence[Delta]) -> Json:
        earlier = choice.steps[: self._sent[index]]
        return {
            "index": index,
            "text": _text(steps),
            "logprobs": None if self._body.alternatives is None else self._logprobs(steps, len(_text(earlier))),
            **_ending(steps),
            "prompt_token_ids": None if earlier else self._prompt_ids(choice),
            "token_ids": self._ids(steps),
        }

    def _logprobs(self, steps: Sequence[Delta], offset: int) -> Json:
        spellings, offsets = [self._spell(step.logprobs[0].token) for step in steps], []
        for spelling in spellings:
            offsets.append(offset)
            offset += len(spelling)
        return {
            "text_offset": offsets,
            "token_logprobs": [_floored(step.logprobs[0]) for step in steps],
            "tokens": spellings,
            "top_logprobs": [{self._spell(each.token): _floored(each) for each in step.logprobs} for step in steps],
        }


def _text(steps: Sequence[Delta]) -> str:
    return "".join(step.text for step in steps)


def _ending(steps: Sequence[Delta]) -> Json:
    return {"finish_reason": steps[-1].finish_reason, "stop_reason": steps[-1].stop_reason}


def _floored(each: Logprob) -> float:
    return max(each.logprob, _FLOOR)


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}
