"""What the taps of chat and completions share."""

import msgspec
from msgspec import Raw

from dandyroll_gateway.apis import choices_reader
from dandyroll_gateway.apis.choices import ChoicesRequest
from dandyroll_gateway.apis.request import Audit
from dandyroll_gateway.wire.body import Fields, decode_fields, encode, raw
from dandyroll_gateway.wire.sse import DATA, END, payload
from dandyroll_gateway.wire.tap import Needs, Tap, leniently

NULL = Raw(b"null")

_READ_AFTER_BYTES = 16_000  # reading chunks in bulk costs a third of reading each as it comes
_CHUNK = b'data: {"id"'
_IDS, _PROMPT_IDS = b'"token_ids":[', b'"prompt_token_ids":['
_decode_choices = msgspec.json.Decoder(list[Fields]).decode


class PassiveTap(Tap):
    """Beside the trail, a reply is as the client asked for it. It passes unchanged, and its text is read in bulk."""

    def __init__(self, needs: Needs) -> None:
        super().__init__(needs)
        self._unread: list[bytes] = []
        self._unread_bytes = 0

    def settle(self) -> None:
        unread, self._unread, self._unread_bytes = self._unread, [], 0
        if unread:
            self.usage = choices_reader.read(unread, self.tracks, self.needs) or self.usage

    def _whole(self, body: bytes) -> bytes:
        self._keep(body)
        self.settle()
        self.ended = True
        return body

    def _event(self, event: bytes) -> bytes:
        if event.startswith(_CHUNK):
            self._keep(event[6:])
        elif (data := payload(event)) == b"[DONE]":
            self.ended = True
        elif data:
            self.failed = self.failed or "error" in leniently(decode_fields, data)
            self._keep(data)
        return event + END

    def _keep(self, data: bytes) -> None:
        self._unread.append(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _READ_AFTER_BYTES:
            self.settle()


class ChoicesTap(PassiveTap):
    """Takes out of a reply what the audit's fields put into it."""

    def __init__(self, request: ChoicesRequest, audit: Audit, *, hides_reasoning: bool = False) -> None:
        super().__init__(audit.needs)
        self._request, self._fingerprint, self._hides_reasoning = request, audit.fingerprint, hides_reasoning
        # Ids and log-probabilities would spell out the reasoning.
        self._keeps_ids = bool(request.return_token_ids) and not hides_reasoning
        self._own_alternatives = None if hides_reasoning else request.own_alternatives
        self._streams_prompt_ids = False
        self._trims = self._own_alternatives != audit.alternatives and not request.logprob_token_ids
        self._wants_text_only = self._own_alternatives is None and not (
            self._keeps_ids or hides_reasoning or request.echo
        )

    def _trimmed(self, logprobs: Fields, count: int) -> Fields:
        """With no more alternatives than the client asked for."""
        raise NotImplementedError

    def _amend(self, choice: Fields) -> None:
        """Undo what else our fields did to a choice."""

    def _whole(self, body: bytes) -> bytes:
        body = super()._whole(self._without_prompt(body))
        if self._wants_text_only and len(self.tracks) == 1:
            body = _nulled(body, b'"logprobs":{', body.rfind(b'},"finish_reason":'))
            start = body.rfind(_IDS)
            plain = _nulled(body, _IDS, body.find(b"]", start), start)
            if b'"logprobs":null' in plain and b'"token_ids":null' in plain and _PROMPT_IDS not in plain:
                return plain
        return self._restored(body) or b""

    def _without_prompt(self, data: bytes) -> bytes:
        """The prompt's ids can be most of a reply, so they go before anything parses them."""
        if self._wants_text_only and not self.needs.prompt and (start := data.rfind(_PROMPT_IDS)) > 0:
            return _nulled(data, _PROMPT_IDS, data.find(b"]", start), start)
        return data

    def _event(self, event: bytes) -> bytes:
        if self._wants_text_only and (passed := _blanked_token_chunk(event)):
            data = event[6:]
        elif (found := payload(event)) is None or found == b"[DONE]":
            self.ended = self.ended or found is not None
            return event + END
        else:
            restored = self._restored(data := self._without_prompt(found))
            passed = b"".join((DATA, restored, END)) if restored else b""
        self._keep(data)
        return passed

    def _restored(self, data: bytes) -> bytes | None:
        """The reply or chunk as it would have been without our fields; None if it would not have been sent."""
        reply, request = leniently(decode_fields, data), self._request
        if "error" in reply:
            self.failed = True
            return data
        choices = _decode_choices(reply.get("choices") or b"[]")
        if request.stream and not request.wants_usage_chunk:
            if not choices and "usage" in reply:
                return None
            if self._fingerprint and any(choice.get("finish_reason", NULL) != NULL for choice in choices):
                reply["system_fingerprint"] = raw(self._fingerprint)  # we moved it to the usage chunk
        if not request.return_token_ids:
            blank(reply, "prompt_token_ids")
        kept = [choice for choice in choices if self._restore(choice)]
        if choices and not kept:
            return None
        return encode(reply | {"choices": kept} if choices else reply)

    def _restore(self, choice: Fields) -> bool:
        """False for a chunk that exists only to carry what we asked for."""
        if not self._keeps_ids:
            blank(choice, "token_ids")
            if not self._streams_prompt_ids:
                blank(choice, "prompt_token_ids")
        if self._own_alternatives is None:
            blank(choice, "logprobs")
        elif self._trims and choice.get("logprobs", NULL) != NULL:
            choice["logprobs"] = raw(self._trimmed(decode_fields(choice["logprobs"]), self._own_alternatives))
        self._amend(choice)
        carries = self._keeps_ids or self._own_alternatives is not None
        return carries or choice.get("delta") != Raw(b"{}") or choice.get("finish_reason", NULL) != NULL


def blank(fields: Fields, name: str) -> None:
    if name in fields:
        fields[name] = NULL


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
    start, view = data.find(opening, after), memoryview(data)
    return b"".join((view[:start], opening[:-1], b"null", view[last + 1 :])) if 0 < start < last else data
