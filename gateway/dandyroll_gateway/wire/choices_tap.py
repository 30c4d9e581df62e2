"""The tap for chat and completions."""

from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from dandyroll_gateway.wire import choices_reader
from dandyroll_gateway.wire.ask import ChatAsk, ChoicesAsk
from dandyroll_gateway.wire.echo import Echo
from dandyroll_gateway.wire.sse import DATA, END, payload
from dandyroll_gateway.wire.tap import Needs, Tap, strict_json

_READ_AFTER_BYTES = 16_000  # reading chunks in bulk costs a third of reading each as it comes

_decode_shallow = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_choices = msgspec.json.Decoder(list[dict[str, Raw]]).decode
_NULL = Raw(b"null")
_PROMPT_IDS = b'"prompt_token_ids":['


class ChoicesTap(Tap):
    def __init__(
        self, ask: ChoicesAsk, needs: Needs, *, alternatives: int | None, fingerprint: str | None, echo: Echo | None
    ) -> None:
        """`alternatives` is what the backend was asked for."""
        super().__init__(needs)
        self._ask, self._fingerprint, self._echo = ask, fingerprint, echo
        # Ids and log-probabilities would spell out the reasoning.
        self._hides_reasoning = isinstance(ask, ChatAsk) and not ask.include_reasoning
        self._keeps_ids = bool(ask.return_token_ids) and not self._hides_reasoning
        self._own_alternatives = None if self._hides_reasoning else ask.own_alternatives
        self._trims = self._own_alternatives != alternatives and not ask.logprob_token_ids
        self._wants_text_only = self._own_alternatives is None and not (
            self._keeps_ids or self._hides_reasoning or ask.echo
        )
        self._unread: list[bytes] = []
        self._unread_bytes = 0

    def whole(self, body: bytes) -> bytes:
        body = self._without_prompt(body)
        self._unread.append(body)
        self.settle()
        self.ended = True
        if self._wants_text_only and len(self.tracks) == 1:
            body = _nulled(body, b'"logprobs":{', body.rfind(b'},"finish_reason":'))
        return self._restored(body) or b""

    def _without_prompt(self, data: bytes) -> bytes:
        """The prompt's ids can be most of a reply, so they go before anything parses them."""
        if self._wants_text_only and not self.needs.prompt and (start := data.rfind(_PROMPT_IDS)) > 0:
            return _nulled(data, _PROMPT_IDS, data.find(b"]", start), start)
        return data

    def settle(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        if unread:
            self.usage = choices_reader.read(unread, self.tracks, self.needs) or self.usage

    def _event(self, event: bytes) -> bytes:
        if self._wants_text_only and (passed := _blanked_token_chunk(event)):
            data = event[6:]
        elif (found := payload(event)) is None or found == b"[DONE]":
            self.ended = self.ended or found is not None
            return event + END
        else:
            restored = self._restored(data := self._without_prompt(found))
            passed = DATA + restored + END if restored else b""
        self._unread.append(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _READ_AFTER_BYTES:
            self.settle()
        return passed

    def _restored(self, data: bytes) -> bytes | None:
        """The reply or chunk as it would have been without our fields; None if it would not have been sent."""
        try:
            reply = _decode_shallow(data)
        except msgspec.DecodeError:
            reply = _decode_shallow(strict_json(data))
        if "error" in reply:
            self.failed = True
            return data
        ask = self._ask
        choices = _decode_choices(reply.get("choices") or b"[]")
        if ask.stream and not ask.wants_usage_chunk:
            if not choices and "usage" in reply:
                return None
            if self._fingerprint and any(choice.get("finish_reason", _NULL) != _NULL for choice in choices):
                reply["system_fingerprint"] = _raw(self._fingerprint)  # we moved it to the usage chunk
        if not ask.return_token_ids:
            _blank(reply, "prompt_token_ids")
        kept = [choice for choice in choices if self._restore(choice)]
        if choices and not kept:
            return None
        return msgspec.json.encode(reply | {"choices": kept} if choices else reply)

    def _restore(self, choice: dict[str, Raw]) -> bool:
        """False for a chunk that exists only to carry what we asked for."""
        if not self._keeps_ids:
            _blank(choice, "token_ids")
            if not (self._echo and self._ask.stream):  # vLLM streams the prompt's ids with an echo
                _blank(choice, "prompt_token_ids")
        if self._own_alternatives is None:
            _blank(choice, "logprobs")
        elif self._trims and (logprobs := msgspec.json.decode(choice.get("logprobs", _NULL))):
            choice["logprobs"] = _raw(_trimmed(logprobs, self._own_alternatives))
        if self._hides_reasoning:
            _hide_reasoning(choice)
        if self._echo:
            self._echo.prepend(choice)
        carries = self._keeps_ids or self._own_alternatives is not None
        return carries or choice.get("delta") != Raw(b"{}") or choice.get("finish_reason", _NULL) != _NULL


def _blanked_token_chunk(event: bytes) -> bytes | None:
    """A shortcut for the chunk that makes up nearly all of a stream, in vLLM's own spelling.

    No JSON string can hold these patterns, since its quotes are escaped.
    """
    head, _, rest = event.partition(b'"logprobs":{')
    _, found, tail = rest.partition(b'},"finish_reason":null,')
    between, _, ids = tail.partition(b'"token_ids":[')
    if not found or between not in _BETWEEN or ids.lstrip(b"0123456789,") != b"]}]}" or not head.startswith(DATA):
        return None
    if head.endswith(b'"delta":{},'):
        return None
    return b'%b"logprobs":null,"finish_reason":null,%b"token_ids":null}]}\n\n' % (head, between)


_BETWEEN = (b"", b'"stop_reason":null,"prompt_token_ids":null,')


def _nulled(data: bytes, opening: bytes, last: int, after: int = 0) -> bytes:
    """The same shortcut for a long value that begins with `opening` and ends at `last`."""
    start = data.find(opening, after)
    return b"".join((data[:start], opening[:-1], b"null", data[last + 1 :])) if 0 < start < last else data


def _raw(value: Any) -> Raw:
    return Raw(msgspec.json.encode(value))


def _blank(fields: dict[str, Raw], name: str) -> None:
    if name in fields:
        fields[name] = _NULL


def _trimmed(logprobs: dict[str, Any], count: int) -> dict[str, Any]:
    """vLLM lists the sampled token first, so a shorter list is a prefix of a longer one."""
    for entry in logprobs.get("content") or ():
        del entry["top_logprobs"][count:]
    if "top_logprobs" in logprobs:
        entries = logprobs["top_logprobs"]
        logprobs["top_logprobs"] = [entry and _first_ranks(entry, count) for entry in entries]
    return logprobs


def _first_ranks(entry: dict[str, float], count: int) -> dict[str, float]:
    """In completions the sampled token stands beside the top `count`, and may be one of them."""
    values = list(entry.values())
    among_them = count > 0 and (len(values) <= count or values[0] >= values[count])
    return dict(islice(entry.items(), count if among_them else count + 1))


def _hide_reasoning(choice: dict[str, Raw]) -> None:
    for part in choice.keys() & {"delta", "message"}:
        message = _decode_shallow(choice[part])
        _blank(message, "reasoning_content")
        if "reasoning" in message or "role" not in message:
            message["reasoning"] = _NULL
        choice[part] = _raw(message if any(value not in (_NULL, Raw(b"[]")) for value in message.values()) else {})
