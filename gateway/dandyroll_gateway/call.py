"""A call of a model, as the immutable values that its steps hand on: Call, Plan, Outcome and NewRecord."""

import time

from msgspec import Struct
from msgspec.structs import replace

from dandyroll_engine.summary import PARTS, Summary
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.apis.request import GenerationRequest, ModelRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.ledger.records.causes import ALPHA
from dandyroll_gateway.ledger.records.record import Ending, Entropy, Facts
from dandyroll_gateway.ledger.storage.store import Entry
from dandyroll_gateway.wire.body import Json
from dandyroll_gateway.wire.filter import Capture, ResponseFilter
from dandyroll_gateway.wire.tokens import Choice, Usage
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.decision import Decision
from dandyroll_policies.tenant import Policy

_ANSWER, _TOOL = PARTS.index("answer"), PARTS.index("tool")


class Call(Struct, frozen=True):
    """A parsed request, with its caller and the config as it was when the request came."""

    id: str
    started: float
    config: Config
    caller: Caller
    model: str
    workload: str | None
    """The label that the client sent, if any."""
    request: ModelRequest
    fields: Json
    """The body's fields, with cache and session names made the tenant's own."""
    choices: int
    prompt_tokens: int
    """An estimate from the body's size."""
    ignored: tuple[str, ...]
    """What the client sent that does not reach the model."""


class Plan(Struct, frozen=True):
    """What one backend is asked, so that the reply bears the mark and can be recorded."""

    request: GenerationRequest
    policy: Policy
    decision: Decision
    tokenizer: str
    entropy: Entropy
    """How well the reply's entropy will be known: exact, estimated or skewed."""
    capture: Capture
    fields: Json
    headers: dict[str, str]


class Outcome(Struct, frozen=True):
    """How a call that reached a model ended. Its call and plan have no `fields`, so it does not hold the prompt."""

    call: Call
    plan: Plan
    backend: Backend
    choices: list[Choice]
    has_ids: bool
    """False if the backend sent no token ids, and the choices' tokens are stand-ins."""
    usage: Usage
    failed: bool
    interruption: Ending
    """The ending of a choice that did not finish."""
    seconds: float
    seconds_to_first_chunk: float | None

    @property
    def tokens_seen(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def completion_tokens(self) -> int:
        return self.usage.completion_tokens or self.tokens_seen


def outcome_of(
    call: Call, plan: Plan, backend: Backend, filter: ResponseFilter, interruption: Ending, first_chunk_at: float = 0
) -> Outcome:
    """Sum up a call whose filter has been closed."""
    count = max(call.choices, min(max(filter.choices, default=0) + 1, call.config.settings.limits.choices))
    choices = [filter.choices[index] for index in range(count)]
    seconds = time.monotonic() - call.started, first_chunk_at - call.started if first_chunk_at else None
    call, plan = replace(call, fields={}), replace(plan, fields={})
    return Outcome(call, plan, backend, choices, filter.has_ids, filter.usage, filter.failed, interruption, *seconds)


class NewRecord(Struct, frozen=True):
    """The record of one choice, tested for the mark and ready for the ledger."""

    facts: Facts
    summary: Summary
    """The choice's figures under `mark`."""
    mark: Watermark | None
    """The mark that the text bears, or was to bear."""
    workload: str
    entry: Entry

    @property
    def is_traceable(self) -> bool:
        """Whether the detector would find the mark in what a reader is given, as the report's headline counts it."""
        if self.facts.status not in ("marked", "weak"):
            return False
        tokens = self.summary.tokens
        return self.summary.p_values.item(_TOOL if tokens.item(_TOOL) > tokens.item(_ANSWER) else _ANSWER, 0) <= ALPHA
