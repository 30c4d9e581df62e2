"""What chat and completions requests share."""

from typing import Any

from pydantic import Field

from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.apis.request import GenerationRequest, Lax
from dandyroll_gateway.wire.body import Fields
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.decision import Intent


class StreamOptions(Lax):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesRequest(GenerationRequest):
    n: int | None = Field(default=None, ge=1)
    max_tokens: int | None = None
    use_beam_search: bool = False
    stream_options: StreamOptions | None = None
    stream_interval: int | None = None
    return_token_ids: bool | None = None
    logprob_token_ids: list[int] | None = Field(default=None, fail_fast=True)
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

    def intent(self, defaults: Sampling) -> Intent:
        plain = super().intent(defaults)
        return Intent(plain.sampling, self.n or 1, self.use_beam_search, plain.opt_out)

    def audit_fields(self, alternatives: int | None) -> dict[str, Any]:
        if self.stream and not self.wants_usage_chunk:
            return {"return_token_ids": True, "stream_options": {"include_usage": True}}
        return {"return_token_ids": True}

    def trail_fields(self, choices: int) -> dict[str, Any] | None:
        # The trail numbers the choices of one prompt, and its parts are found by the text that the client gets.
        plain = self.include_reasoning and not (self.echo or self.use_beam_search)
        return {} if plain and choices == (self.n or 1) else None

    def chunking_fields(self, tokens: int) -> dict[str, Any]:
        return {"stream_interval": max(tokens, self.stream_interval or 1)} if self.stream and tokens > 1 else {}

    def check(self) -> None:
        if self.logprob_token_ids and self.own_alternatives is None:
            raise ApiError(400, "invalid_value", "`logprob_token_ids` needs `logprobs`.", param="logprob_token_ids")
