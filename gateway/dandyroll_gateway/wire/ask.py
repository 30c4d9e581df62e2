"""What a client asked for: the fields that bear on the mark or the audit.

They are read with pydantic's lax rules, as vLLM reads them, so that "0", "off" and false mean here
what they would mean there. All other fields pass through unread.
"""

import re
from functools import cache
from typing import Any, ClassVar, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.ledger.record import Api
from dandyroll_gateway.wire.body import Fields
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.decision import Wish

_LOWEST_SAMPLED_TEMPERATURE = 0.01  # vLLM raises anything between 0 and this to it
_RESPONSES_LOGPROBS = "message.output_text.logprobs"
_count_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class _Model(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True, allow_inf_nan=False)


class StreamOptions(_Model):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Addressed(_Model):
    """Any request for a model."""

    model: str | None = Field(default=None, max_length=1024)
    cache_salt: str | None = None
    prompt_field: ClassVar[str] = "input"

    def choices(self, fields: Fields) -> int:
        return 1


class Ask(Addressed):
    """Any request to generate."""

    api: ClassVar[Api]

    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=1e6)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    watermarking: bool | None = None
    include_reasoning: bool = True
    vllm_xargs: dict[str, Any] | None = None

    # These reshape the distribution in ways that raw log-probabilities cannot show.
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    min_tokens: Any = None
    thinking_token_budget: Any = None

    @property
    def misleads_raw_logprobs(self) -> bool:
        additive = abs(self.presence_penalty or 0) + abs(self.frequency_penalty or 0)
        forced = self.logit_bias or self.allowed_token_ids or self.bad_words or self.min_tokens
        return bool(forced or additive or self.thinking_token_budget is not None) or (self.repetition_penalty or 1) != 1

    @property
    def own_alternatives(self) -> int | None:
        """How many alternatives the client wants with each token's log-probability; None for no log-probabilities."""
        raise NotImplementedError

    @property
    def longest_reply(self) -> int | None:
        raise NotImplementedError

    def wish(self, defaults: Sampling) -> Wish:
        temperature = defaults.temperature if self.temperature is None else self.temperature
        sampling = Sampling(
            temperature and max(temperature, _LOWEST_SAMPLED_TEMPERATURE),
            defaults.top_p if self.top_p is None else self.top_p,
            defaults.top_k if self.top_k is None else max(self.top_k, 0),
            defaults.min_p if self.min_p is None else self.min_p,
        )
        return Wish(sampling, opt_out=self.watermarking is False)

    def audit_fields(self, alternatives: int | None) -> dict[str, Any]:
        """The fields that make the backend send token ids, and log-probabilities with this many alternatives."""
        raise NotImplementedError

    def check(self) -> None:
        """Refuse what our own fields would otherwise make legal, or what cannot be audited."""


class ChoicesAsk(Ask):
    """What chat and completions share."""

    n: int | None = Field(default=None, ge=1)
    max_tokens: int | None = None
    use_beam_search: bool = False
    stream_options: StreamOptions | None = None
    stream_interval: int | None = None
    return_token_ids: bool | None = None
    logprob_token_ids: list[int] | None = None
    echo: bool | None = None

    @property
    def longest_reply(self) -> int | None:
        return self.max_tokens

    @property
    def misleads_raw_logprobs(self) -> bool:
        return bool(self.logprob_token_ids) or super().misleads_raw_logprobs  # those replace the alternatives

    @property
    def wants_usage_chunk(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def choices(self, fields: Fields) -> int:
        return self.n or 1

    def wish(self, defaults: Sampling) -> Wish:
        plain = super().wish(defaults)
        return Wish(plain.sampling, self.n or 1, self.use_beam_search, plain.opt_out)

    def audit_fields(self, alternatives: int | None) -> dict[str, Any]:
        if self.stream and not self.wants_usage_chunk:
            return {"return_token_ids": True, "stream_options": {"include_usage": True}}
        return {"return_token_ids": True}

    def check(self) -> None:
        if self.logprob_token_ids and self.own_alternatives is None:
            raise ApiError(400, "invalid_value", "`logprob_token_ids` needs `logprobs`.", param="logprob_token_ids")


class ChatAsk(ChoicesAsk):
    api = "chat"
    prompt_field = "messages"

    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=0, ge=-1)
    prompt_logprobs: int | None = None

    @property
    def own_alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def longest_reply(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def audit_fields(self, alternatives: int | None) -> dict[str, Any]:
        own: dict[str, Any] = {"logprobs": alternatives is not None, "top_logprobs": alternatives or 0}
        own["include_reasoning"] = True
        if self.echo and self.prompt_logprobs is None and not self.stream:
            own["prompt_logprobs"] = self.top_logprobs  # vLLM's default with echo, which ours would replace
        return super().audit_fields(alternatives) | own

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            message = "when using `top_logprobs`, `logprobs` must be set to true."
            raise ApiError(400, "invalid_value", message, param="top_logprobs")


class CompletionsAsk(ChoicesAsk):
    api = "completions"
    prompt_field = "prompt"

    logprobs: int | None = Field(default=None, ge=-1)

    @property
    def own_alternatives(self) -> int | None:
        return self.logprobs

    def choices(self, fields: Fields) -> int:
        prompts = 0
        for name in ("prompt", "prompt_embeds"):
            if name in fields and not re.match(rb'null|\[\s*\]|""', raw := memoryview(fields[name])):
                prompts += len(_count_items(raw)) if re.match(rb'\[\s*["\[]', raw) else 1
        return max(prompts, 1) * (self.n or 1)

    def audit_fields(self, alternatives: int | None) -> dict[str, Any]:
        return super().audit_fields(alternatives) | {"logprobs": alternatives, "echo": False}

    @property
    def only_scores(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0


class ResponsesAsk(Ask):
    api = "responses"

    max_output_tokens: int | None = None
    include: list[str] | None = None
    top_logprobs: int | None = Field(default=0, ge=-1)
    enable_response_messages: bool = False
    background: bool | None = None

    @property
    def own_alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if _RESPONSES_LOGPROBS in (self.include or ()) else None

    @property
    def longest_reply(self) -> int | None:
        return self.max_output_tokens

    def audit_fields(self, alternatives: int | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"enable_response_messages": True, "include_reasoning": True}
        if alternatives is not None:
            fields |= {"include": sorted({*(self.include or ()), _RESPONSES_LOGPROBS}), "top_logprobs": alternatives}
        return fields

    def check(self) -> None:
        if self.background:
            message = "Background responses are not served: their output could not be audited."
            raise ApiError(400, "unsupported_parameter", message, param="background")


Kind = TypeVar("Kind", bound=Addressed)


@cache
def _field_names(kind: type[Addressed]) -> frozenset[str]:
    return frozenset(kind.model_fields)


def read_ask(kind: type[Kind], fields: Fields) -> Kind:
    names = _field_names(kind)
    try:
        return kind.model_validate({name: msgspec.json.decode(fields[name]) for name in fields if name in names})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise ApiError(400, "invalid_value", f"`{name}`: {problem['msg']}.", param=name) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ApiError(
            400, "invalid_json", "The body holds a number out of range, or text that is not UTF-8."
        ) from None
