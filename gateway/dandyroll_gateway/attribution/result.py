"""The answer to a question about one text, as typed values. Their fields are those of the JSON."""

from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from dandyroll_engine.detect import Detection
from dandyroll_engine.detect.groups import Member
from dandyroll_engine.detect.verdict import Verdict

_LEAST_NATS, _LEAST_NATS_A_TOKEN = 7, 0.05
"""A served match with less surprisal than either is predictable. Seven nats are a chance of 1 in 1,000."""

_OPTIONAL = ("source", "id", "text", "signed", "group", "texts", "marked_share", "strongest")
"""The fields that the JSON leaves out when they are None."""


class Match(msgspec.Struct):
    """Words of the text that were served in a request. It is a fact about the ledger, not a watermark."""

    request: str
    choice: int
    tenant: str
    time: datetime
    words: int | None = None
    """At least this many words were served. None for a fingerprint of version 1."""
    tokens: int = 0
    nats: float = 0
    """The surprisal of those words to the model."""
    start: int | None = None
    end: int | None = None
    """The characters between which they lie."""
    predictable: bool = False
    """The model had almost no choice, as when it quotes its prompt, so the words may well be somebody else's."""

    def __post_init__(self) -> None:
        self.predictable = self.nats < max(_LEAST_NATS, _LEAST_NATS_A_TOKEN * self.tokens)


class KeyHistory(msgspec.Struct, frozen=True):
    """What is on record about the key that was found."""

    commitment: str
    committed: datetime | None = None
    """When the commitment was sealed. None if it never was."""
    committed_after_use: bool = False
    """The key had marked text before then."""
    first_served: datetime | None = None
    last_served: datetime | None = None
    retired: bool = False
    compromised_since: datetime | None = None


class SearchedTenants(msgspec.Struct, frozen=True):
    tenants: tuple[str, ...] = ()

    @property
    def sole_tenant(self) -> tuple[str, ...]:
        """The tenants if there is just one, and else none, since naming several would give each away to the others."""
        return self.tenants if len(self.tenants) == 1 else ()


class Searched(SearchedTenants, frozen=True):
    """What a search tried, and the hints that narrowed it."""

    keys: tuple[str, ...] = ()
    schemes: tuple[str, ...] = ()
    tokenizers: tuple[str, ...] = ()
    model: str | None = None
    since: str | None = None
    until: str | None = None
    keys_not_named: int = 0
    """In a signed result: the keys that were tried too, whose ids would give away other tenants."""


class Result(Detection, kw_only=True):
    """A detection, with what the gateway knows about the text, the key and the search."""

    source: str | None = None
    id: str | int | None = None
    format: str = "text"
    text: str | None = None
    """For a file other than plain text: the text that spans and served matches point into."""
    passage_share: float | None = None
    """The share of the text that lies within the outer bounds of a span."""
    sure_share: float | None = None
    """The share that lies in the sure part of one."""
    shared_key: bool = False
    key_history: KeyHistory | None = None
    searched: Searched = Searched()
    served: list[Match] = msgspec.field(default_factory=list)
    signed: str | None = None
    group: str | None = None
    """The name of a group. The next three fields are those of a `GroupDetection`."""
    texts: int | None = None
    marked_share: tuple[float, float] | None = None
    strongest: list[Member] | None = None

    @property
    def keys_found(self) -> set[str]:
        return {self.key, *(span.key for span in self.spans)} if self.key else set()

    def highlight(self, text: str) -> bytearray:
        """Return a byte for each character: `s` in a span's sure part, `e` at the edge of one, and else 0."""
        kinds = bytearray(len(text))
        edges = {(span.outer_start, span.outer_end) for span in self.spans}
        for kind, stretches in (b"e", edges), (b"s", {(span.start, span.end) for span in self.spans}):
            for start, end in stretches - {(None, None)}:
                kinds[start:end] = kind * len(kinds[start:end])
        return kinds


class PublicResult(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A verdict with no score and no place in the text, either of which would help to forge or strip a mark."""

    verdict: Verdict
    reason: str
    searched: SearchedTenants = SearchedTenants()
    source: str | None = None
    id: str | int | None = None
    key_history: KeyHistory | None = None
    signed: str | None = None


class Failure(msgspec.Struct, kw_only=True):
    """An input that could not be examined."""

    source: str | None = None
    verdict: None = None
    error: str


Answer = Result | PublicResult | Failure


class Examined(NamedTuple):
    answer: Answer
    text: str | None
    """The text that the answer's spans point into."""


def as_dict(answer: Answer) -> dict[str, Any]:
    """Return the fields of an answer's JSON, with its source first."""
    fields: dict[str, Any] = {"source": None} | msgspec.to_builtins(answer)
    for name in _OPTIONAL:
        if fields.get(name) is None:
            fields.pop(name, None)
    return fields


def as_json(answer: Answer) -> bytes:
    return msgspec.json.encode(as_dict(answer))
