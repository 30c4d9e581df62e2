"""The tap for the Responses API.

vLLM sends the ids only with the finished response. Its streams carry log-probabilities for visible
text alone, and a reply with no text has none. What cannot be paired with its token counts as unknown.
"""

from typing import Any

import msgspec

from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_gateway.wire.ask import ResponsesAsk
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.sse import END, payload
from dandyroll_gateway.wire.tap import Needs, Tap, Usage, strict_json
from dandyroll_gateway.wire.track import Track, padded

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
        self._first_gap: int | None = None
        """A character of several tokens comes with the log-probability of its last alone."""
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
            if self._first_gap is None and not fields.get("delta", "").isascii():
                self._first_gap = len(self._seen.tokens)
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
        rows = [[other.get("logprob") for other in entry.get("top_logprobs") or ()] for entry in entries]
        stand_ins, sampled = list(range(count, count + len(entries))), [entry.get("logprob") for entry in entries]
        self._seen.add(stand_ins, sampled, padded(rows) if self.needs.alternatives else None)

    def _read(self, response: Json) -> None:
        usage, output = response.get("usage") or {}, response.get("output") or []
        self.usage = Usage(usage.get("input_tokens", -1), usage.get("output_tokens"))
        tokens, seen, kinds = _ids(response.get("output_messages")), self._seen, {item["type"] for item in output}
        if not tokens:
            return
        track = self.tracks[0]
        stopped = response.get("status") == "completed"
        unseen = len(tokens) - len(seen.tokens)
        paired = len(seen.tokens)
        if unseen < 0 or (unseen and kinds != {"message"}):
            paired = 0
        elif unseen and self._first_gap is not None:
            paired = self._first_gap
        elif unseen > stopped:  # the end-of-text token has no text, so a stream says nothing of it
            paired = 0
        track.tokens.fromlist(tokens[:paired])
        track.logprobs, track.alternatives = seen.logprobs[:paired], seen.alternatives[: paired * ALTERNATIVES]
        text = "".join(part.get("text", "") for part in _text_parts(output))
        track.add(tokens[len(track.tokens) :], [], [] if self.needs.alternatives else None, text)
        track.prompt = _ids(response.get("input_messages"))[-2 * MAX_HISTORY :] if self.needs.prompt else ()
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
