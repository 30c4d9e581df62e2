"""Lists of log-probabilities, as chat and Responses write them. They can be a hundred times the size of the text."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_gateway.wire.body import raw
from dandyroll_gateway.wire.tokens import Values, padded


class Alternative(Struct, gc=False):
    logprob: float | None = None


class Scored(Struct, gc=False):
    logprob: float | None = None
    top_logprobs: tuple[Alternative, ...] | None = ()


class Spelt(Struct, gc=False):
    token: str = ""
    spelling: Raw = msgspec.field(default=Raw(b"null"), name="bytes")

    @property
    def text(self) -> str:
        """The token's text, from its bytes if the client asked for tokens as ids."""
        if self.token.startswith("token_id:") and (spelling := msgspec.json.decode(self.spelling)):
            return bytes(spelling).decode(errors="replace")
        return self.token


decode_entries = msgspec.json.Decoder(list[Raw] | None).decode


def alternatives_of(entries: Sequence[Scored]) -> Values:
    values = [other.logprob for entry in entries for other in entry.top_logprobs or ()]
    if len(values) == len(entries) * ALTERNATIVES:
        return values
    return padded([[other.logprob for other in entry.top_logprobs or ()] for entry in entries])


def each_entry(entries: Raw, change: Callable[[Any], Any]) -> Raw:
    """Change a JSON list's entries one at a time, since as objects they would take ten times the memory."""
    if not (items := decode_entries(entries)):
        return entries
    for index, item in enumerate(items):
        items[index] = raw(change(msgspec.json.decode(item)))
    return raw(items)


def first_alternatives(entries: Raw, count: int) -> Raw:
    """Cut each entry to `count` alternatives. In vLLM a shorter list is a prefix of a longer one."""
    return each_entry(entries, lambda entry: entry | {"top_logprobs": entry["top_logprobs"][:count]})
