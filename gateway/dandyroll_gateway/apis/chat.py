"""Chat completions, singly and in batches."""

from typing import Any

from msgspec import Raw
from pydantic import Field

from dandyroll_gateway.apis.choices import NULL, ChoicesFilter, ChoicesRequest, PassiveFilter, blank
from dandyroll_gateway.apis.logprobs import first_alternatives
from dandyroll_gateway.apis.request import Capture
from dandyroll_gateway.wire.body import Fields, decode_fields, raw, shape_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import ResponseFilter


class ChatRequest(ChoicesRequest):
    api = "chat"
    operation = "chat"
    prompt_fields = ("messages",)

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

    def capture_fields(self, alternatives: int | None) -> dict[str, Any]:
        own: dict[str, Any] = {"logprobs": alternatives is not None, "top_logprobs": alternatives or 0}
        own["include_reasoning"] = True
        if self.echo and self.prompt_logprobs is None and not self.stream:
            own["prompt_logprobs"] = self.top_logprobs  # vLLM's default with echo, which ours would replace
        return super().capture_fields(alternatives) | own

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            message = "when using `top_logprobs`, `logprobs` must be set to true."
            raise ApiError(400, "invalid_value", message, param="top_logprobs")

    def response_filter(self, capture: Capture) -> ResponseFilter:
        if capture.needs.side_channel:
            return PassiveFilter(capture.needs)
        return ChatFilter(self, capture, hides_reasoning=not self.include_reasoning)


class BatchRequest(ChatRequest):
    """Several conversations, each with one choice."""

    returns_prompt_ids = False

    def choices(self, fields: Fields) -> int:
        return shape_of(fields.get("messages", NULL)).children or 1

    def side_channel_fields(self, choices: int) -> dict[str, Any] | None:
        return None

    def check(self) -> None:
        super().check()
        if self.stream:
            raise ApiError(400, "invalid_value", "A batch cannot be streamed.", param="stream")


class ChatFilter(ChoicesFilter):
    def _trimmed(self, logprobs: Fields, count: int) -> Fields:
        return logprobs | {"content": first_alternatives(logprobs.get("content", NULL), count)}

    def _amend(self, choice: Fields) -> None:
        for part in choice.keys() & {"delta", "message"} if self._hides_reasoning else ():
            message = decode_fields(choice[part])
            blank(message, "reasoning_content")
            if "reasoning" in message or "role" not in message:
                message["reasoning"] = NULL
            choice[part] = raw(message if any(value not in (NULL, Raw(b"[]")) for value in message.values()) else {})
