"""Choose the policy and the backend for a request, and plan what that backend is asked."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from dandyroll_engine import side_channel
from dandyroll_engine.carrier.raw_logprobs import needs_alternatives
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.apis.request import Capture, GenerationRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import PATIENCE, Fleet, balanced
from dandyroll_gateway.backends.traits import Traits
from dandyroll_gateway.ledger.record import Entropy
from dandyroll_gateway.proxy.admission import Call, model_not_found
from dandyroll_gateway.proxy.fields import alternatives_to_ask, backend_tag, policy_fields
from dandyroll_gateway.proxy.transport import Cause, Headers
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import RecordNeeds
from dandyroll_policies.decision import Decision, UnmarkableError, Warnings, acceptable_marks, decide
from dandyroll_policies.tenant import Policy

_MOST_BACKENDS = 3


class Failure(NamedTuple):
    """An earlier attempt of the same request, which the backend did not take."""

    backend: Backend
    cause: Cause


class Plan(NamedTuple):
    """What one backend is asked, so that the reply bears the mark and can be recorded."""

    request: GenerationRequest
    policy: Policy
    decision: Decision
    entropy: Entropy
    capture: Capture
    fields: dict[str, Any]
    headers: Headers

    @property
    def announcement(self) -> Headers:
        """The headers that tell the client what was asked of the engine."""
        announcement: Headers = {"x-dandyroll-watermark": self.decision.state}
        if self.decision.warnings:
            announcement["x-dandyroll-warning"] = ", ".join(self.decision.warnings.labels)
        return announcement

    def may_have_caused(self, status: int, refusal: bytes) -> bool:
        """Whether a refusal may be due to log-probabilities that only the gateway asked for."""
        only_we_asked = self.request.own_alternatives is None and self.capture.alternatives is not None
        # vLLM answers 500 when one is not finite, and refuses them for some models.
        return only_we_asked and (status == 500 or (status == 400 and b"logprobs" in refusal))


async def policy_for(fleet: Fleet, call: Call) -> Policy:
    """Return the tenant's policy for this model, under any of the model's names."""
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
    """Return a backend and the best of the policy's marks that it can apply. Waits if a probe is under way."""
    given_up, started = _given_up(failures), time.monotonic()
    while len(given_up) < _MOST_BACKENDS:
        if chosen := _choose(fleet, call, policy, given_up):
            return chosen
        # The request would sit in the same queue as a late probe, so it waits for that probe as long.
        waited, queued = time.monotonic() - started, fleet.awaits_probe(call.model)
        if (fleet.probed or waited > PATIENCE) and not (queued and waited < call.config.settings.timeouts.idle):
            break
        await asyncio.sleep(0.05)
    raise _why_none(fleet, call.model, failures)


def expected_announcement(fleet: Fleet, call: Call, request: GenerationRequest, policy: Policy) -> Headers:
    """What the plan will announce once a backend's late probe has passed. Empty if that cannot be told yet."""
    for mark in acceptable_marks(policy, request.watermarking is False):
        for backend in fleet.serving(call.model):
            if backend.was_seen_to_apply(mark):
                with suppress(ApiError):
                    return plan_for(call, request, policy, backend, mark, []).announcement
    return {}


def plan_for(
    call: Call,
    request: GenerationRequest,
    policy: Policy,
    backend: Backend,
    mark: Watermark | None,
    failures: list[Failure],
) -> Plan:
    """Settle the sampling under this backend's defaults, and add the fields for the mark and the record. No I/O."""
    traits, name, tenant = backend.traits, call.caller.name, call.caller.tenant
    if traits is None:  # it went down after it was chosen
        raise _no_backend()
    try:
        decision = decide(policy, mark, request.intent(traits.defaults))
    except UnmarkableError as error:
        warning = {"x-dandyroll-warning": ", ".join(error.warnings.labels)}
        raise ApiError(400, "unmarkable_request", str(error), headers=warning) from None

    entropy = _entropy(traits, request, decision)
    capture_fields = request.side_channel_fields(call.choices) if traits.side_channel and entropy == "exact" else None
    needs = RecordNeeds(
        alternatives=entropy != "exact" and needs_alternatives(decision.sampling),
        prompt=mark is not None and mark.dedup == "all",
        text=tenant.served_match or capture_fields is not None,
        side_channel=capture_fields is not None,
    )
    # vLLM puts this header's value in the reply's id, unless the client has named the reply itself.
    headers = {} if request.request_id else {"X-Request-Id": call.id}
    if capture_fields is not None:
        alternatives = request.own_alternatives
        headers[side_channel.HEADER] = side_channel.WITH_PROMPT if needs.prompt else side_channel.TOKENS
    else:
        refused = traits.responses_refuses if request.api == "responses" else ()
        # Without log-probabilities the record still has the text-only test.
        no_logprobs = "include" in refused or (failures and Failure(backend, "logprobs") in failures)
        alternatives = None if no_logprobs else alternatives_to_ask(request, for_the_record=needs.alternatives)
        capture_fields = request.capture_fields(alternatives)
        for field in refused:
            capture_fields.pop(field, None)
    fields = {
        **call.fields,
        **request.template_fields(call.fields, traits.chat_template),
        **policy_fields(request, decision, name, plugin=backend.settings.plugin),
        **request.naming_fields(call.id, backend_tag(name, backend.name)),
        **request.chunking_fields(tenant.stream_interval),
        **capture_fields,
    }
    return Plan(request, policy, decision, entropy, Capture(needs, alternatives, traits.fingerprint), fields, headers)


def _entropy(traits: Traits, request: GenerationRequest, decision: Decision) -> Entropy:
    """How well the record will know the reply's entropy."""
    if decision.mark and decision.mark.dedup == "all" and not request.returns_prompt_ids:
        return "skewed"  # contexts that the prompt holds were not keyed, and we cannot tell which
    if traits.logprobs_mode != "raw_logprobs":
        return "exact"
    relies_on_unseen = any(
        getattr(request, name) is None for name in set(traits.unseen_defaults) - decision.changes.keys()
    )
    return "skewed" if relies_on_unseen or request.misleads_raw_logprobs else "estimated"


def _given_up(failures: list[Failure]) -> set[Backend]:
    """The backends not to try again. A pooled connection can die just as it is reused, so one drop is forgiven."""
    if not failures:
        return set()
    return {
        backend
        for (backend, cause), count in Counter(failures).items()
        if cause in ("unreachable", "overloaded") or count > 1
    }


def _choose(fleet: Fleet, call: Call, policy: Policy, but: set[Backend]) -> tuple[Backend, Watermark | None] | None:
    # With one backend there is nothing to balance, and the affinity is never read.
    affinity = call.affinity if len(fleet.backends) > 1 else b""
    if not (request := call.request.generation):
        serving = fleet.serving(call.model, but)
        return (balanced(serving, affinity), None) if serving else None
    if (tag := request.previous_backend_tag) is not None:
        elsewhere = {each for each in fleet.backends if backend_tag(call.caller.name, each.name) != tag}
        if len(elsewhere) == len(fleet.backends):
            message = "You have no stored response with this id."
            raise ApiError(404, "previous_response_not_found", message, param="previous_response_id")
        but = but | elsewhere
    marks = acceptable_marks(policy, request.watermarking is False)
    if policy.unmarkable == "near_ties":
        but = but | {each for each in fleet.backends if _refuses_ties(each.traits, request, policy, marks[0])}
    return fleet.choose(call.model, marks, affinity, but)


def _refuses_ties(traits: Traits | None, request: GenerationRequest, policy: Policy, mark: Watermark | None) -> bool:
    """Whether the policy would add a `min_p` that this backend refuses, and for which it would blame the client."""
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
        return _no_backend()
    message = (
        "No backend for this model can apply your watermark policy, so the request was not served. "
        "`dandyroll check` shows the operator why."
    )
    lasting = fleet.probed and all(backend.up and not backend.overdue for backend in fleet.backends)
    return ApiError(503, "no_backend_for_policy", message, headers={"x-should-retry": "false"} if lasting else {})


def _no_backend() -> ApiError:
    return ApiError(503, "no_backend", "No backend that serves this model is up.")
