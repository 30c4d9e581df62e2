"""What was asked, planned and tapped becomes an outcome. No I/O."""

import time

from dandyroll_engine.trail import PIECE_TOKENS
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.identity.pseudonyms import pseudonym
from dandyroll_gateway.ledger.record import Ending
from dandyroll_gateway.outcome import Outcome
from dandyroll_gateway.proxy.call import Call
from dandyroll_gateway.proxy.plan import Plan
from dandyroll_gateway.wire.tap import Tap


def outcome_of(
    call: Call, plan: Plan, backend: Backend, tap: Tap, interruption: Ending, first_chunk_at: float | None = None
) -> Outcome:
    """`tap` has been closed."""
    count = max(call.choices, min(max(tap.tracks, default=0) + 1, call.config.settings.limits.choices))
    return Outcome(
        id=call.id,
        config=call.config,
        caller=call.caller,
        pseudonym=pseudonym(call.config, call.caller.name, plan.request.end_user or ""),
        api=plan.request.api,
        operation=plan.request.operation,
        model=call.model,
        workload=call.workload,
        stream=bool(plan.request.stream),
        max_tokens=plan.request.longest_reply,
        policy=plan.policy,
        decision=plan.decision,
        backend=backend.settings,
        tokenizer=backend.tokenizer(call.model),
        entropy=plan.entropy,
        choices=tuple([tap.tracks[index].ended() for index in range(count)]),
        has_ids=tap.has_ids,
        usage=tap.usage,
        failed=tap.failed,
        interruption=interruption,
        seconds=time.monotonic() - call.started,
        seconds_to_first_chunk=first_chunk_at and first_chunk_at - call.started,
    )


def tokens_to_charge(call: Call, plan: Plan, outcome: Outcome) -> int:
    """A client that cuts its stream has read up to a piece of the trail more than we have seen."""
    prompt_tokens = call.prompt_tokens if outcome.usage.prompt_tokens < 0 else outcome.usage.prompt_tokens
    used = prompt_tokens + outcome.completion_tokens
    if plan.audit.needs.trail and outcome.interruption == "client_left":
        used += sum(PIECE_TOKENS for choice in outcome.choices if choice.tokens and not choice.finish_reason)
    return used
