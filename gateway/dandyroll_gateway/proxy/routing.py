"""Which backend gets a request, and what it is asked so that the reply bears the mark and can be recorded."""

import asyncio
import time
from collections import Counter
from typing import Any, NamedTuple

from dandyroll_engine import trail
from dandyroll_engine.carrier.raw_logprobs import needs_alternatives
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.apis.request import Capture, GenerationRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import PATIENCE, Fleet, balanced
from dandyroll_gateway.ledger.record import Entropy
from dandyroll_gateway.proxy.admission import Call, model_not_found
from dandyroll_gateway.proxy.transport import Cause, Failure
from dandyroll_gateway.vllm.fields import alternatives_to_ask, backend_tag, policy_fields
from dandyroll_gateway.vllm.probe import Traits
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import RecordNeeds
from dandyroll_policies.decision import Decision, UnmarkableError, Warnings, acceptable_marks, decide
from dandyroll_policies.tenant import Policy

_MOST_BACKENDS = 3


async def policy_for(fleet: Fleet, call: Call) -> Policy:
    tenant = call.caller.tenant
    if not tenant.models:
        return tenant
    deadline = time.monotonic() + PATIENCE
    while call.model not in fleet.models and not fleet.probed and time.monotonic() < deadline:
        await asyncio.sleep(0.05)  # a new backend may bring another name for a model that has an override
    if call.model not in fleet.models:
        raise _why_none(fleet, call.model, [])
    return tenant.policy_for(call.model, fleet.aliases(call.model))


async def route(fleet: Fleet, call: Call, policy: Policy, failures: list[Failure]) -> tuple[Backend, Watermark | None]:
    """A backend, and the best of the policy's marks that it can apply."""
    given_up, started = _given_up(failures), time.monotonic()
    while len(given_up) < _MOST_BACKENDS:
        if chosen := _choose(fleet, call, policy, given_up):
            return chosen
        # A request would wait in the same queue as a late probe, so it may wait for that probe as long.
        waited, queued = time.monotonic() - started, fleet.awaits_probe(call.model)
        if (fleet.probed or waited > PATIENCE) and not (queued and waited < call.config.settings.timeouts.idle):
            break
        await asyncio.sleep(0.05)  # a probe is under way
    raise _why_none(fleet, call.model, failures)


def _given_up(failures: list[Failure]) -> set[Backend]:
    """A pooled connection can die just as it is reused, so a backend may drop one."""
    if not failures:
        return set()
    return {
        backend
        for (backend, cause), count in Counter(failures).items()
        if cause in ("unreachable", "overloaded") or count > 1
    }


def _choose(fleet: Fleet, call: Call, policy: Policy, but: set[Backend]) -> tuple[Backend, Watermark | None] | None:
    if not (request := call.request.generation):
        serving = fleet.serving(call.model, but)
        return (balanced(serving, call.affinity), None) if serving else None
    if request.previous_backend_tag is not None:
        elsewhere = {
            each for each in fleet.backends if backend_tag(call.caller.name, each.name) != request.previous_backend_tag
        }
        if len(elsewhere) == len(fleet.backends):
            message = "You have no stored response with this id."
            raise ApiError(404, "previous_response_not_found", message, param="previous_response_id")
        but = but | elsewhere
    marks = acceptable_marks(policy, request.watermarking is False)
    if policy.unmarkable == "near_ties":
        but = but | {each for each in fleet.backends if _refuses_ties(each.traits, request, policy, marks[0])}
    return fleet.choose(call.model, marks, call.affinity, but)


def _refuses_ties(traits: Traits | None, request: GenerationRequest, policy: Policy, mark: Watermark | None) -> bool:
    """Its refusal would blame the client for a `min_p` that the policy added."""
    if traits is None or traits.takes_min_p:
        return False
    return Warnings.NEAR_TIES in decide(policy, mark, request.intent(traits.defaults)).warnings


def _why_none(fleet: Fleet, model: str, failures: list[Failure]) -> ApiError:
    if any(failure.cause == "overloaded" for failure in failures):
        return ApiError(503, "server_is_overloaded", "The backends for this model are overloaded.")
    if failures:
        return ApiError(502, "backend_unreachable", "No backend for this model answered.")
    if model not in fleet.models and all(backend.models for backend in fleet.backends):
        return model_not_found()
    if not fleet.serving(model):
        return ApiError(503, "no_backend", "No backend that serves this model is up.")
    message = (
        "No backend for this model can apply your watermark policy, so the request was not served. "
        "`dandyroll check` shows the operator why."
    )
    lasting = fleet.probed and all(backend.up and not backend.overdue for backend in fleet.backends)
    return ApiError(503, "no_backend_for_policy", message, headers={"x-should-retry": "false"} if lasting else {})


class Plan(NamedTuple):
    request: GenerationRequest
    policy: Policy
    decision: Decision
    entropy: Entropy
    capture: Capture
    fields: dict[str, Any]
    is_reworded: bool

    @property
    def headers(self) -> dict[str, str]:
        needs = self.capture.needs
        return {trail.HEADER: trail.WITH_PROMPT if needs.prompt else trail.TOKENS} if needs.side_channel else {}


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
    side_channel_fields = (
        request.side_channel_fields(call.choices) if traits.has_side_channel and entropy == "exact" else None
    )
    needs = RecordNeeds(
        alternatives=entropy != "exact" and needs_alternatives(decision.sampling),
        prompt=mark is not None and mark.dedup == "all",
        text=tenant.served_match or side_channel_fields is not None,
        side_channel=side_channel_fields is not None,
    )
    if side_channel_fields is not None:
        alternatives, capture_fields = request.own_alternatives, side_channel_fields
    else:
        refused = traits.responses_refuses if request.api == "responses" else ()
        # Without log-probabilities the record still has the text-only test.
        refuses_logprobs = Failure(backend, "logprobs") in failures or "include" in refused
        alternatives = None if refuses_logprobs else alternatives_to_ask(request, for_the_record=needs.alternatives)
        capture_fields = {
            name: value for name, value in request.capture_fields(alternatives).items() if name not in refused
        }
    is_reworded = Failure(backend, "wording") in failures
    fields = {
        **call.fields,
        **(request.reworded(call.fields) if is_reworded else {}),
        **policy_fields(request, decision, name, plugin=backend.settings.plugin),
        **request.naming_fields(call.id, backend_tag(name, backend.name)),
        **request.chunking_fields(tenant.stream_interval),
        **capture_fields,
    }
    capture = Capture(needs, alternatives, traits.fingerprint)
    return Plan(request, policy, decision, entropy, capture, fields, is_reworded)


def our_fault(call: Call, plan: Plan, status: int, refusal: bytes) -> Cause | None:
    """Why a backend's refusal may be of the plan's making, and not the client's."""
    if status not in (400, 500):
        return None
    if not plan.is_reworded and plan.request.reworded(call.fields):
        return "wording"
    # vLLM answers 500 when a log-probability is not finite, and refuses them for some models.
    only_we_asked = plan.request.own_alternatives is None and plan.capture.alternatives is not None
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
