"""The tap for the Responses API.

vLLM sends the ids only with the finished response. Its streams carry log-probabilities for visible
text alone, and a reply with no text has none. What cannot be paired with its token counts as unknown.
"""

from typing import Any

import msgspec

from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_gateway.wire.ask import ResponsesAsk
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.sse import END, payload
from dandyroll_gateway.wire.tap import Needs, Tap, Usage, strict_json
from dandyroll_gateway.wire.track import NO_VALUE, Track

Json = dict[str, Any]

_decode = msgspec.json.Decoder(Json).decode
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "error")


class ResponsesTap(Tap):
    def __init__(self, ask: ResponsesAsk, needs: Needs) -> None:
        super().__init__(needs)
        self._ask = ask
        self._own_alternatives = ask.own_alternatives if ask.include_reasoning else None
        self._seen = Track()
        """Streamed log-probabilities, under stand-in ids."""
        self._sent = 0
        self._hidden_items: set[int] = set()

    def whole(self, body: bytes) -> bytes:
        response = _decode(strict_json(body))
        for part in _text_parts(response.get("output") or ()):
            self._note(part.get("logprobs"))
        self._read(response)
        self._restore_response(response)
        self.ended = True
        return msgspec.json.encode(response)

    def settle(self) -> None:
        if not self.tracks and self._seen.tokens:
            self.tracks[0], self.identified = self._seen, False

    def error_event(self, error: ApiError) -> bytes:
        # Both the API's own error event and the `error` key on which OpenAI's client raises.
        fields = _decode(error.body)
        return self._framed(fields["error"] | fields | {"type": "error"})

    def _event(self, event: bytes) -> bytes:
        if (data := payload(event)) is None or data == b"[DONE]":
            return event + END
        fields = _decode(strict_json(data))
        kind = fields.get("type", "error")
        if kind == "response.output_text.delta":
            self._note(fields.get("logprobs"))
        if kind in _LAST_EVENTS:
            self.ended, self.failed = True, kind in _LAST_EVENTS[2:]
            self._read(fields.get("response") or {})
        return self._framed(fields) if self._restore_event(fields) else b""

    def _framed(self, fields: Json) -> bytes:
        fields["sequence_number"], self._sent = self._sent, self._sent + 1
        return b"event: %b\ndata: %b\n\n" % (fields.get("type", "error").encode(), msgspec.json.encode(fields))

    def _note(self, entries: list[Json] | None) -> None:
        entries, count = entries or [], len(self._seen.tokens)
        sampled = [NO_VALUE if entry.get("logprob") is None else entry["logprob"] for entry in entries]
        alternatives = [[other["logprob"] or 0.0 for other in entry.get("top_logprobs") or ()] for entry in entries]
        self._seen.add(
            list(range(count, count + len(entries))), sampled, alternatives if self.needs.alternatives else None
        )

    def _read(self, response: Json) -> None:
        usage, output = response.get("usage") or {}, response.get("output") or []
        self.usage = Usage(usage.get("input_tokens", -1), usage.get("output_tokens"))
        tokens, seen, kinds = _ids(response.get("output_messages")), self._seen, {item["type"] for item in output}
        if not tokens:
            return
        track = self.tracks[0]
        stopped = response.get("status") == "completed"
        unseen = len(tokens) - len(seen.tokens)
        # The end-of-text token has no text, so a stream says nothing of it.
        if unseen == 0 or (unseen == 1 and stopped and kinds == {"message"}):
            track.tokens.fromlist(tokens[: len(seen.tokens)])
            track.logprobs, track.alternatives = seen.logprobs, seen.alternatives
        track.add(tokens[len(track.tokens) :], [], [] if self.needs.alternatives else None)
        track.prompt = _ids(response.get("input_messages"))[-2 * MAX_HISTORY :] if self.needs.prompt else ()
        track.add_text("".join(part.get("text", "") for part in _text_parts(output)))
        track.answer_start = (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0
        if "function_call" in kinds:
            shown = len(seen.tokens) if self._ask.stream and track.text else 0
            track.answer_end = track.answer_start + shown
        track.finish_reason = "length" if not stopped else "stop" if track.answer_end is None else "tool_calls"

    def _restore_event(self, fields: Json) -> bool:
        """False for an event that the client is not to see."""
        if not self._ask.include_reasoning and "output_index" in fields:
            index = fields["output_index"]
            if fields.get("item", {}).get("type") == "reasoning":
                self._hidden_items.add(index)
            if index in self._hidden_items:
                return False
            fields["output_index"] -= sum(hidden < index for hidden in self._hidden_items)
        if "response" in fields:
            self._restore_response(fields["response"])
        for holder in (fields, fields.get("part", {}), *_text_parts([fields.get("item", {})])):
            self._restore_logprobs(holder)
        return True

    def _restore_response(self, response: Json) -> None:
        ask = self._ask
        if not ask.enable_response_messages:
            response |= dict.fromkeys(response.keys() & {"input_messages", "output_messages"})
        if "top_logprobs" in response:
            response["top_logprobs"] = ask.own_alternatives
        if not ask.include_reasoning:
            response["output"] = [item for item in response.get("output", ()) if item["type"] != "reasoning"]
        for part in _text_parts(response.get("output") or ()):
            self._restore_logprobs(part)

    def _restore_logprobs(self, holder: Json) -> None:
        if not holder.get("logprobs"):
            return
        if self._own_alternatives is None:
            holder["logprobs"] = [] if "delta" in holder else None
        elif self._own_alternatives >= 0:
            for entry in holder["logprobs"]:
                del entry["top_logprobs"][self._own_alternatives :]


def _text_parts(items: Any) -> list[Json]:
    return [part for item in items if item.get("type") == "message" for part in item.get("content") or ()]


def _ids(messages: list[Json] | None) -> list[int]:
    return [token for message in messages or () for token in message.get("tokens") or ()]
