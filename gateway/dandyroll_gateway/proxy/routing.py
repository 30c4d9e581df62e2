"""Choose the policy and the backend for a request, and plan what that backend is asked."""

import asyncio
import hashlib
import time
from contextlib import suppress
from functools import lru_cache, partial

from dandyroll_engine import side_channel
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES, needs_alternatives
from dandyroll_engine.sampling import NEAR_TIES_XARG
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_gateway.apis.request import GenerationRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import PATIENCE, Fleet, balanced
from dandyroll_gateway.backends.traits import Traits
from dandyroll_gateway.call import Call, Plan
from dandyroll_gateway.ledger.records.record import Entropy
from dandyroll_gateway.proxy.admission import FORBIDDEN_FIELDS, model_not_found
from dandyroll_gateway.proxy.transport import Cause, Headers
from dandyroll_gateway.wire.body import Json
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import Capture
from dandyroll_policies.decision import Decision, UnmarkableError, Warnings, acceptable_marks, decide
from dandyroll_policies.tenant import Policy

_MOST_BACKENDS, _AFFINITY_BYTES = 3, 512
_LONG_PROMPT_TOKENS = 250_000
"""A plan may rewrite the prompt, so a longer one is planned in a thread."""

_xarg = lru_cache(maxsize=4096)(Watermark.to_json)


async def policy_for(fleet: Fleet, call: Call) -> Policy:
    """Return the tenant's policy for this model, under any of the model's names."""
    tenant = call.caller.tenant
    if not tenant.models:  # with no override for any model, the tenant is its own policy
        return tenant
    deadline = time.monotonic() + PATIENCE
    while call.model not in fleet.models and not fleet.probed and time.monotonic() < deadline:
        await asyncio.sleep(0.05)  # a new backend may bring another name for a model that has an override
    if call.model not in fleet.models:
        raise _why_no_backend(fleet, call.model)
    return tenant.policy_for(call.model, fleet.aliases(call.model))


class Router:
    """Finds a backend for each attempt of one request."""

    def __init__(self, fleet: Fleet, call: Call, policy: Policy) -> None:
        self._fleet, self._call, self._policy = fleet, call, policy
        self._failures: list[tuple[Backend, Cause]] = []
        self._given_up: set[Backend] = set()

    async def route_and_plan(self) -> tuple[Backend, Plan | None]:
        """Return a backend and, if the request generates, the plan for it. Waits if a probe is under way."""
        fleet, call, started = self._fleet, self._call, time.monotonic()
        if len(self._given_up) >= _MOST_BACKENDS:
            raise self._why_none()
        while not (chosen := self._choose()):
            # A late probe is in the backend's queue, where this request would wait too, for up to `timeouts.idle`.
            waited, idle = time.monotonic() - started, call.config.settings.timeouts.idle
            awaits_first_probe = not fleet.probed and waited <= PATIENCE
            awaits_late_probe = fleet.awaits_probe(call.model, self._given_up) and waited < idle
            if not (awaits_first_probe or awaits_late_probe):
                raise self._why_none()
            await asyncio.sleep(0.05)
        backend, mark = chosen
        if not (request := call.request.generation):
            return backend, None
        plan = partial(_plan, call, request, self._policy, backend, mark, (backend, "logprobs") in self._failures)
        return backend, await asyncio.to_thread(plan) if call.prompt_tokens > _LONG_PROMPT_TOKENS else plan()

    def note_failure(self, backend: Backend, cause: Cause) -> None:
        """Give up on an unreachable or overloaded backend at once, and on any other when its failure repeats."""
        if cause in ("unreachable", "overloaded") or (backend, cause) in self._failures:
            self._given_up.add(backend)
        self._failures.append((backend, cause))
        if cause != "logprobs":
            backend.suspect()

    def expected_announcement(self, request: GenerationRequest) -> Headers:
        """Return what will be announced once a backend's late probe has passed. Empty if that cannot be told yet."""
        for mark in acceptable_marks(self._policy, request.watermarking is False):
            for backend in self._fleet.serving(self._call.model):
                if backend.traits and backend.was_seen_to_apply(mark):
                    with suppress(UnmarkableError):
                        return announcement_of(decide(self._policy, mark, request.intent(backend.traits.defaults)))
        return {}

    def _choose(self) -> tuple[Backend, Watermark | None] | None:
        """Return a backend, and the best of the policy's marks that it can apply."""
        fleet, call, policy, excluded = self._fleet, self._call, self._policy, self._given_up
        affinity = _affinity(call) if len(fleet.backends) > 1 else b""
        if not (request := call.request.generation):
            serving = fleet.serving(call.model, excluded)
            return (balanced(serving, affinity), None) if serving else None
        if (tag := request.previous_backend_tag) is not None:
            elsewhere = {each for each in fleet.backends if _backend_tag(call.caller.name, each.name) != tag}
            if len(elsewhere) == len(fleet.backends):
                message = "You have no stored response with this id."
                raise ApiError(404, "previous_response_not_found", message, param="previous_response_id")
            excluded = excluded | elsewhere
        marks = acceptable_marks(policy, request.watermarking is False)
        if policy.unmarkable == "near_ties":
            excluded = excluded | {
                each for each in fleet.backends if _refuses_ties(each.traits, request, policy, marks[0])
            }
        return fleet.choose(call.model, marks, affinity, excluded)

    def _why_none(self) -> ApiError:
        if any(cause == "overloaded" for _, cause in self._failures):
            return ApiError(503, "server_is_overloaded", "The backends for this model are overloaded.")
        if self._failures:
            return ApiError(502, "backend_unreachable", "No backend for this model answered.")
        return _why_no_backend(self._fleet, self._call.model)


def announcement_of(decision: Decision) -> Headers:
    """Return the headers that tell the client what was asked of the engine."""
    announcement: Headers = {"x-dandyroll-watermark": decision.state}
    if decision.warnings:
        announcement["x-dandyroll-warning"] = ", ".join(decision.warnings.labels)
    return announcement


def _affinity(call: Call) -> bytes:
    """Return the start of the prompt, by which requests that share a cached prefix go to the same backend."""
    prompt = next((call.fields[name] for name in call.request.prompt_fields if name in call.fields), b"")
    return call.caller.name.encode() + memoryview(prompt)[:_AFFINITY_BYTES]


@lru_cache(maxsize=65_536)
def _backend_tag(tenant: str, backend: str) -> str:
    """Return the suffix of a stored response's id, which lets only that tenant continue it, on that backend."""
    return hashlib.blake2s(f"{tenant}/{backend}".encode(), digest_size=8).hexdigest()


def _refuses_ties(traits: Traits | None, request: GenerationRequest, policy: Policy, mark: Watermark | None) -> bool:
    """Return whether the policy would add a `min_p` that this backend refuses, and would blame the client for."""
    if traits is None or traits.takes_min_p:
        return False
    return Warnings.NEAR_TIES in decide(policy, mark, request.intent(traits.defaults)).warnings


def _why_no_backend(fleet: Fleet, model: str) -> ApiError:
    if model not in fleet.models and all(backend.models for backend in fleet.backends):
        return model_not_found()
    if not fleet.serving(model):
        return _none_is_up()
    message = (
        "No backend for this model can apply your watermark policy, so the request was not served. "
        "`dandyroll check` shows the operator why."
    )
    lasting = fleet.probed and all(backend.up and not backend.overdue for backend in fleet.backends)
    return ApiError(503, "no_backend_for_policy", message, headers={"x-should-retry": "false"} if lasting else {})


def _none_is_up() -> ApiError:
    return ApiError(503, "no_backend", "No backend that serves this model is up.")


def _plan(
    call: Call, request: GenerationRequest, policy: Policy, backend: Backend, mark: Watermark | None, no_logprobs: bool
) -> Plan:
    """Settle the sampling under this backend's defaults, and add the fields for the mark and the record. No I/O."""
    traits, name, tenant = backend.traits, call.caller.name, call.caller.tenant
    if traits is None:  # it went down after it was chosen
        raise _none_is_up()
    try:
        decision = decide(policy, mark, request.intent(traits.defaults))
    except UnmarkableError as error:
        warning = {"x-dandyroll-warning": ", ".join(error.warnings.labels)}
        raise ApiError(400, "unmarkable_request", str(error), headers=warning) from None

    entropy = _entropy(traits, request, decision)
    capture, capture_fields = _capture(call, request, traits, decision, entropy, no_logprobs)
    # vLLM puts this header's value in the reply's id, unless the client has named the reply itself.
    headers = {} if request.request_id else {"X-Request-Id": call.id}
    if capture.side_channel:
        headers[side_channel.HEADER] = side_channel.WITH_PROMPT if capture.keeps_prompt else side_channel.TOKENS
    fields = {
        **call.fields,
        **request.template_fields(call.fields, traits.chat_template),
        **_policy_fields(request, decision, name, plugin=backend.settings.plugin),
        **request.naming_fields(call.id, _backend_tag(name, backend.name)),
        **request.chunking_fields(tenant.stream_interval),
        **capture_fields,
    }
    return Plan(request, policy, decision, backend.tokenizer(call.model), entropy, capture, fields, headers)


def _entropy(traits: Traits, request: GenerationRequest, decision: Decision) -> Entropy:
    """Return how well the record will know the reply's entropy."""
    if decision.mark and decision.mark.dedup == "all" and not request.returns_prompt_ids:
        return "skewed"  # contexts that the prompt holds were not keyed, and we cannot tell which
    if traits.logprobs_mode != "raw_logprobs":
        return "exact"
    unseen = set(traits.unseen_defaults) - decision.changes.keys()
    relies_on_unseen = any(getattr(request, name) is None for name in unseen)
    return "skewed" if relies_on_unseen or request.misleads_raw_logprobs else "estimated"


def _capture(
    call: Call, request: GenerationRequest, traits: Traits, decision: Decision, entropy: Entropy, no_logprobs: bool
) -> tuple[Capture, Json]:
    """Decide how the reply's tokens will reach the record. Also returns the fields that ask for them."""
    keeps_alternatives = entropy != "exact" and needs_alternatives(decision.sampling)
    keeps_prompt = decision.mark is not None and decision.mark.dedup == "all"
    alternatives = request.own_alternatives
    if traits.side_channel and entropy == "exact" and (fields := request.side_channel_fields(call.choices)) is not None:
        return Capture(alternatives, side_channel=True, keeps_prompt=keeps_prompt, keeps_text=True), fields

    refused = traits.responses_refuses if request.api == "responses" else ()
    if no_logprobs or "include" in refused:  # then the record still has the text-only test
        alternatives = None
    elif alternatives != -1:  # which means all
        alternatives = max(alternatives or 0, ALTERNATIVES if keeps_alternatives else 0)
    fields = {name: value for name, value in request.capture_fields(alternatives).items() if name not in refused}
    keeps_text = call.caller.tenant.served_match
    return Capture(alternatives, False, keeps_alternatives, keeps_prompt, keeps_text, traits.fingerprint), fields


def _policy_fields(request: GenerationRequest, decision: Decision, tenant: str, *, plugin: bool) -> Json:
    """Return the fields that apply the decision. They replace whatever the client said about watermarking."""
    xargs = {
        name: f"{tenant}/{value}" if name == "session_id" else value
        for name, value in (request.vllm_xargs or {}).items()
        if XARG not in name.lower() and name not in FORBIDDEN_FIELDS
    }
    if plugin and decision.mark:
        xargs[XARG] = _xarg(decision.mark)
        if Warnings.NEAR_TIES in decision.warnings:
            xargs[NEAR_TIES_XARG] = 1
    return {"vllm_xargs": xargs or None, "watermarking": bool(decision.mark) and not plugin, **decision.changes}
