"""What one backend is to be asked, so that the reply bears the mark and can be recorded. No I/O."""

from typing import Any, NamedTuple

from dandyroll_engine import trail
from dandyroll_engine.carrier.raw_logprobs import needs_alternatives
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.apis.request import Audit, GenerationRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.ledger.record import Entropy
from dandyroll_gateway.proxy.call import Call
from dandyroll_gateway.proxy.upstream import Cause, Failure
from dandyroll_gateway.vllm.fields import alternatives_to_ask, home_of, policy_fields
from dandyroll_gateway.vllm.probe import Traits
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.tap import Needs
from dandyroll_policies.decision import Decision, UnmarkableError, decide
from dandyroll_policies.tenant import Policy


class Plan(NamedTuple):
    request: GenerationRequest
    policy: Policy
    decision: Decision
    entropy: Entropy
    audit: Audit
    fields: dict[str, Any]
    is_reworded: bool

    @property
    def headers(self) -> dict[str, str]:
        needs = self.audit.needs
        return {trail.HEADER: trail.WITH_PROMPT if needs.prompt else trail.TOKENS} if needs.trail else {}


def plan_for(
    call: Call,
    request: GenerationRequest,
    policy: Policy,
    backend: Backend,
    mark: Watermark | None,
    failures: list[Failure],
) -> Plan:
    traits, name, tenant = backend.traits, call.caller.name, call.caller.tenant
    assert traits, "only a probed backend is chosen"
    try:
        decision = decide(policy, mark, request.intent(traits.defaults))
    except UnmarkableError as error:
        headers = {"x-dandyroll-warning": ", ".join(error.warnings.labels)}
        raise ApiError(400, "unmarkable_request", str(error), headers=headers) from None

    entropy = _entropy(traits, request, decision)
    trail_fields = request.trail_fields(call.choices) if traits.has_trail and entropy == "exact" else None
    needs = Needs(
        alternatives=entropy != "exact" and needs_alternatives(decision.sampling),
        prompt=mark is not None and mark.dedup == "all",
        text=tenant.served_match or trail_fields is not None,
        trail=trail_fields is not None,
    )
    if trail_fields is not None:
        alternatives, audit_fields = request.own_alternatives, trail_fields
    else:
        refused = traits.responses_refuses if request.api == "responses" else ()
        # Without log-probabilities the record still has the text-only test.
        refuses_logprobs = Failure(backend, "logprobs") in failures or "include" in refused
        alternatives = None if refuses_logprobs else alternatives_to_ask(request, for_the_record=needs.alternatives)
        audit_fields = {
            name: value for name, value in request.audit_fields(alternatives).items() if name not in refused
        }
    is_reworded = Failure(backend, "wording") in failures
    fields = {
        **call.fields,
        **(request.reworded(call.fields) if is_reworded else {}),
        **policy_fields(request, decision, name, plugin=backend.settings.plugin),
        **request.naming_fields(call.id, home_of(name, backend.name)),
        **request.chunking_fields(tenant.stream_interval),
        **audit_fields,
    }
    audit = Audit(needs, alternatives, traits.fingerprint)
    return Plan(request, policy, decision, entropy, audit, fields, is_reworded)


def our_fault(call: Call, plan: Plan, status: int, refusal: bytes) -> Cause | None:
    """Why a backend's refusal may be of the plan's making, and not the client's."""
    if status not in (400, 500):
        return None
    if not plan.is_reworded and plan.request.reworded(call.fields):
        return "wording"
    # vLLM answers 500 when a log-probability is not finite, and refuses them for some models.
    only_we_asked = plan.request.own_alternatives is None and plan.audit.alternatives is not None
    return "logprobs" if only_we_asked and (status == 500 or b"logprobs" in refusal) else None


def _entropy(traits: Traits, request: GenerationRequest, decision: Decision) -> Entropy:
    if decision.mark and decision.mark.dedup == "all" and not request.returns_prompt_ids:
        return "skewed"  # contexts that the prompt holds were not keyed, and we cannot tell which
    if traits.logprobs_mode != "raw_logprobs":
        return "exact"
    relies_on_unseen = any(
        getattr(request, name) is None for name in set(traits.unseen_defaults) - decision.changes.keys()
    )
    return "skewed" if relies_on_unseen or request.misleads_raw_logprobs else "estimated"
