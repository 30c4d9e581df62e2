"""Anthropic's Messages API. vLLM's own route gives no ids or log-probabilities, so it gets a chat request."""

from typing import Any

import msgspec

from dandyroll_gateway.apis.chat import ChatRequest
from dandyroll_gateway.apis.messages import errors
from dandyroll_gateway.apis.messages.tap import MessagesTap
from dandyroll_gateway.apis.messages.translation import as_chat, for_a_strict_template
from dandyroll_gateway.apis.request import Audit, ModelRequest
from dandyroll_gateway.wire.body import Body
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.sse import named_event
from dandyroll_gateway.wire.tap import Tap

MAX_VALUES = 250_000
"""Lower than for other APIs, since every block is read."""


class MessagesRequest(ChatRequest):
    api = "messages"
    backend_path = "/v1/chat/completions"
    quick_bytes = 64_000

    @classmethod
    def for_the_backend(cls, body: Body) -> Body:
        if body.shape.values > MAX_VALUES:
            raise ApiError(400, "too_many_values", f"The body holds more than {MAX_VALUES:,} list items and fields.")
        return Body(as_chat(body.fields), msgspec.structs.replace(body.shape, uuids=0))

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return errors.error_body(error)

    @staticmethod
    def backend_error_body(status: int, body: bytes) -> bytes:
        return errors.backend_error_body(status, body)

    @staticmethod
    def error_event(error: ApiError) -> bytes:
        return named_event("error", errors.error_body(error))

    def audit_fields(self, alternatives: int | None) -> dict[str, Any]:
        return super().audit_fields(alternatives) | self._usage_fields

    def trail_fields(self, choices: int) -> dict[str, Any] | None:
        return self._usage_fields | {"include_reasoning": True}

    @property
    def _usage_fields(self) -> dict[str, Any]:
        """A message starts with its usage."""
        return {"stream_options": {"include_usage": True, "continuous_usage_stats": True}} if self.stream else {}

    def reworded(self, fields: dict[str, Any]) -> dict[str, Any]:
        return for_a_strict_template(fields)

    def tap(self, audit: Audit) -> Tap:
        return MessagesTap(self, audit)


class CountTokensRequest(ModelRequest):
    operation = "tokenize"
    prompt_fields = ()  # vLLM reads no `uuid` here, and a tool's input may have one

    @staticmethod
    def error_body(error: ApiError) -> bytes:
        return errors.error_body(error)
