"""What one backend is to be asked, so that the reply bears the mark and can be recorded. No I/O."""

from typing import Any, NamedTuple

from dandyroll_engine.carrier.raw_logprobs import needs_alternatives
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.apis.request import Audit, GenerationRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.ledger.record import Entropy
from dandyroll_gateway.proxy.call import Call
from dandyroll_gateway.proxy.upstream import Failure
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
        headers = {"x-dandyroll-warning": ", ".join(error.reasons.labels)}
        raise ApiError(400, "unmarkable_request", str(error), headers=headers) from None

    entropy = _entropy(traits, request)
    needs = Needs(
        alternatives=entropy != "exact" and needs_alternatives(decision.sampling),
        prompt=mark is not None and mark.dedup == "all",
        text=tenant.served_match,
    )
    # Without log-probabilities the record still has the text-only test.
    refuses_logprobs = Failure(backend, "logprobs") in failures
    alternatives = None if refuses_logprobs else alternatives_to_ask(request, for_the_record=needs.alternatives)
    refused = traits.responses_refuses if request.api == "responses" else ()
    if "include" in refused:
        alternatives = None
    fields = {
        **call.fields,
        **policy_fields(request, decision, name, plugin=backend.settings.plugin),
        **request.naming_fields(call.id, home_of(name, backend.name)),
        **request.chunking_fields(tenant.stream_interval),
        **{name: value for name, value in request.audit_fields(alternatives).items() if name not in refused},
    }
    return Plan(request, policy, decision, entropy, Audit(needs, alternatives, traits.fingerprint), fields)


def _entropy(traits: Traits, request: GenerationRequest) -> Entropy:
    if traits.logprobs_mode != "raw_logprobs":
        return "exact"
    relies_on_unseen = any(getattr(request, name) is None for name in traits.unseen_defaults)
    return "skewed" if relies_on_unseen or request.misleads_raw_logprobs else "estimated"
