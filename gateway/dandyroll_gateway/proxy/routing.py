"""Which backend gets a request, or why none does."""

import asyncio
import time
from collections import Counter

from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.apis.request import GenerationRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import PATIENCE, Fleet, balanced
from dandyroll_gateway.proxy.call import Call, model_not_found
from dandyroll_gateway.proxy.upstream import Failure
from dandyroll_gateway.vllm.fields import home_of
from dandyroll_gateway.vllm.probe import Traits
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.decision import acceptable_marks, decide
from dandyroll_policies.tenant import Policy
from dandyroll_policies.warning_flags import Warnings

_MOST_BACKENDS = 3


async def policy_for(fleet: Fleet, call: Call) -> Policy:
    tenant = call.caller.tenant
    if not tenant.models:
        return tenant
    deadline = time.monotonic() + PATIENCE
    while call.model not in fleet.models and not fleet.examined and time.monotonic() < deadline:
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
        if (fleet.examined or waited > PATIENCE) and not (queued and waited < call.config.settings.timeouts.idle):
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
    if request.home is not None:
        elsewhere = {each for each in fleet.backends if home_of(call.caller.name, each.name) != request.home}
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
    lasting = fleet.examined and all(backend.up and not backend.overdue for backend in fleet.backends)
    return ApiError(503, "no_backend_for_policy", message, headers={"x-should-retry": "false"} if lasting else {})
