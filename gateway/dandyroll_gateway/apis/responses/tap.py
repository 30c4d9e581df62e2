"""The tap for the Responses API."""

from typing import NamedTuple

from dandyroll_gateway.apis.logprobs import first_alternatives
from dandyroll_gateway.apis.responses.reader import Json, Reader, listed, opened, text_parts
from dandyroll_gateway.wire.body import encode
from dandyroll_gateway.wire.sse import END, named_event, payload
from dandyroll_gateway.wire.tap import Needs, Tap, Usage, leniently

_FINISHED, _FAILED = ("response.completed", "response.incomplete"), ("response.failed", "error")


class Wanted(NamedTuple):
    """By the client."""

    stream: bool
    reasoning: bool = True
    messages: bool = False
    alternatives: int | None = None


class ResponsesTap(Tap):
    def __init__(self, wanted: Wanted, needs: Needs) -> None:
        super().__init__(needs)
        self._wanted, self._reader = wanted, Reader(needs, streamed=wanted.stream)
        self._own_alternatives = wanted.alternatives if wanted.reasoning else None
        self._sent = 0
        self._hidden_items: set[int] = set()

    def _whole(self, body: bytes) -> bytes:
        self._read(response := leniently(opened, body))
        self._restore_response(response)
        return encode(response)

    def settle(self) -> None:
        if not self.tracks and self._reader.seen.tokens:
            self.tracks[0], self.has_ids = self._reader.seen, False

    def error_event(self, event: bytes) -> bytes:
        return self._event(event.removesuffix(END))  # for its place in the sequence

    def _event(self, event: bytes) -> bytes:
        if (data := payload(event)) is None or data == b"[DONE]":
            return event + END
        fields = leniently(opened, data)
        kind = fields.get("type", "error")
        if kind == "response.output_text.delta":
            self._reader.read_delta(fields)
        elif kind in _FINISHED:
            self._read(fields.get("response") or {})
        elif kind in _FAILED:
            self.ended = self.failed = True
        return self._framed(fields) if self._restore_event(fields) else b""

    def _read(self, response: Json) -> None:
        usage = response.get("usage") or {}
        self.usage, self.ended = Usage(usage.get("input_tokens", -1), usage.get("output_tokens")), True
        self.has_ids = self._reader.read_response(response, self.tracks[0])

    def _framed(self, fields: Json) -> bytes:
        fields["sequence_number"], self._sent = self._sent, self._sent + 1
        return named_event(fields.get("type", "error"), encode(fields))

    def _restore_event(self, fields: Json) -> bool:
        """False for an event that the client is not to see."""
        if not self._wanted.reasoning and "output_index" in fields:
            index = fields["output_index"]
            if fields.get("item", {}).get("type") == "reasoning":
                self._hidden_items.add(index)
            if index in self._hidden_items:
                return False
            fields["output_index"] -= sum(hidden < index for hidden in self._hidden_items)
        if "response" in fields:
            self._restore_response(fields["response"])
        for holder in (fields, fields.get("part", {}), *text_parts([fields.get("item", {})])):
            self._restore_logprobs(holder)
        return True

    def _restore_response(self, response: Json) -> None:
        if not self._wanted.messages:
            response |= dict.fromkeys(response.keys() & {"input_messages", "output_messages"})
        if "top_logprobs" in response:
            response["top_logprobs"] = self._wanted.alternatives
        if not self._wanted.reasoning:
            response["output"] = [item for item in listed(response, "output") if item["type"] != "reasoning"]
        for part in text_parts(listed(response, "output")):
            self._restore_logprobs(part)

    def _restore_logprobs(self, holder: Json) -> None:
        if len(holder.get("logprobs", b"")) <= len(b"null"):
            return
        if self._own_alternatives is None:
            holder["logprobs"] = [] if "delta" in holder else None
        elif self._own_alternatives >= 0:
            holder["logprobs"] = first_alternatives(holder["logprobs"], self._own_alternatives)
