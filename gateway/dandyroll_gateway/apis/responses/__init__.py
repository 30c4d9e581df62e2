"""The Responses API."""

from typing import Any

import msgspec
from pydantic import Field

from dandyroll_gateway.apis.request import Audit, GenerationRequest
from dandyroll_gateway.apis.responses.tap import ResponsesTap, Wanted
from dandyroll_gateway.wire.body import encode
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.sse import named_event
from dandyroll_gateway.wire.tap import Tap

_LOGPROBS = "message.output_text.logprobs"


class ResponsesRequest(GenerationRequest):
    api = "responses"
    operation = "chat"
    prompt_fields = ("input",)

    max_output_tokens: int | None = None
    include: list[str] | None = Field(default=None, fail_fast=True)
    top_logprobs: int | None = Field(default=0, ge=-1)
    enable_response_messages: bool = False
    background: bool | None = None
    previous_response_id: str | None = None

    @staticmethod
    def error_event(error: ApiError) -> bytes:
        # Both the API's own error event and the `error` key on which OpenAI's client raises.
        fields = msgspec.json.decode(error.body)
        return named_event("error", encode(fields["error"] | fields | {"type": "error", "sequence_number": 0}))

    @property
    def own_alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if _LOGPROBS in (self.include or ()) else None

    @property
    def longest_reply(self) -> int | None:
        return self.max_output_tokens

    @property
    def home(self) -> str | None:
        return None if self.previous_response_id is None else self.previous_response_id.rpartition("_")[2]

    def naming_fields(self, request_id: str, home: str) -> dict[str, Any]:
        return {"request_id": f"{self.request_id or f'resp_{request_id}'}_{home}"}

    def audit_fields(self, alternatives: int | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"enable_response_messages": True, "include_reasoning": True}
        if alternatives is not None:
            fields |= {"include": sorted({*(self.include or ()), _LOGPROBS}), "top_logprobs": alternatives}
        return fields

    def trail_fields(self, choices: int) -> dict[str, Any] | None:
        return {"include_reasoning": True}

    def check(self) -> None:
        if self.background:
            message = "Background responses are not served: their output could not be audited."
            raise ApiError(400, "unsupported_parameter", message, param="background")

    def tap(self, audit: Audit) -> Tap:
        wanted = Wanted(bool(self.stream), self.include_reasoning, self.enable_response_messages, self.own_alternatives)
        return ResponsesTap(wanted, audit.needs)
