"""How a request that reached a model ended. The ledger and telemetry see nothing else of it."""

import msgspec

from dandyroll_engine.summary import PARTS, Summary
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.causes import ALPHA
from dandyroll_gateway.ledger.record import Ending, Entropy, Facts
from dandyroll_gateway.ledger.store import Entry
from dandyroll_gateway.wire.filter import Usage
from dandyroll_gateway.wire.tokens import Choice
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.decision import Decision
from dandyroll_policies.settings import BackendSettings
from dandyroll_policies.tenant import Policy

_ANSWER, _TOOL = PARTS.index("answer"), PARTS.index("tool")


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    config: Config
    caller: Caller
    pseudonym: str | None
    api: str
    operation: str
    model: str
    workload: str | None
    """The label that the client sent, if any."""
    stream: bool
    max_tokens: int | None

    policy: Policy
    decision: Decision
    backend: BackendSettings
    tokenizer: str
    entropy: Entropy

    choices: tuple[Choice, ...]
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


class Record(msgspec.Struct, frozen=True):
    """One choice of an outcome, judged."""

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
