"""The steps of a request, in order: authenticate, admit, parse, route, relay, record, reply."""

import asyncio
import logging
from functools import partial

from aiohttp import web

from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.gateway import Gateway, authenticate
from dandyroll_gateway.proxy.admission import Call, Reservation, parse
from dandyroll_gateway.proxy.relay import Relay, Result
from dandyroll_gateway.proxy.routing import Failure, expected_announcement, plan_for, policy_for, route
from dandyroll_gateway.proxy.transport import Downstream
from dandyroll_gateway.wire.errors import ApiError

log = logging.getLogger(__name__)

_LONG_PROMPT_TOKENS = 250_000
"""A plan may rewrite the prompt, so a longer one is planned in a thread."""


async def serve(gateway: Gateway, api: type[ModelRequest], http: web.Request) -> web.StreamResponse:
    """Handle one request for a model."""
    client = Downstream(gateway, http, api)
    try:
        caller = await authenticate(http)
        if not caller.may_generate:
            raise ApiError(403, "auditor_key", "An auditor's token reads records; it cannot call a model.")

        async with Reservation(http, caller, caller.tenant.limits) as reservation:
            client.headers |= reservation.limit_headers
            call = await parse(client, reservation)
            if call.ignored:
                client.headers |= call.ignored_header
            with gateway.traces.span(api.operation, call.model, caller.name, call.id, http.headers) as trace_headers:
                call.check(can_record=not gateway.writer.refusing)
                if caller.tenant.limits:
                    client.headers |= await reservation.reserve_tokens(call.most_tokens)

                result = await _route_and_relay(client, reservation, call, trace_headers)

                reservation.charge(result.tokens)
                if result.cancelled:
                    raise asyncio.CancelledError
                if result.error:
                    raise result.error
                return await client.finish(result.reply)
    except Exception as error:
        return await client.fail(error)
    finally:
        client.stop_keep_alive()


async def _route_and_relay(
    client: Downstream, reservation: Reservation, call: Call, trace_headers: dict[str, str]
) -> Result:
    """Try backends until one takes the request. This is the only retry loop."""
    gateway, generation, failures = client.gateway, call.request.generation, list[Failure]()
    policy = await policy_for(gateway.fleet, call)
    if generation and generation.stream:
        client.keep_alive(partial(expected_announcement, gateway.fleet, call, generation, policy))
    while True:
        backend, mark = await route(gateway.fleet, call, policy, failures)
        plan = None
        if generation:
            make_plan = partial(plan_for, call, generation, policy, backend, mark, failures)
            plan = await asyncio.to_thread(make_plan) if call.prompt_tokens > _LONG_PROMPT_TOKENS else make_plan()
            client.announce(plan.announcement)
        try:
            result = await Relay(client, reservation, call, backend, trace_headers).run(plan)
        except Exception:  # a relay returns every other failure, so this is a bug in making the outcome
            gateway.recorder.lose(call.id, call.caller, call.choices)
            raise
        _record(gateway, call, backend, result)
        if not result.retry:
            return result
        failures.append(Failure(backend, result.retry))


def _record(gateway: Gateway, call: Call, backend: Backend, result: Result) -> None:
    """Hand a relay's result to the recorder, the health monitor and telemetry."""
    if outcome := result.outcome:
        gateway.recorder.add(outcome, backend)
        gateway.traces.describe(outcome)
    if result.fault:
        fields = {"id": call.id, "backend": backend.name, "error": result.fault}
        log.error("a backend failed during a request", extra={"fields": fields})
    if result.fault or result.suspected_key or result.retry not in (None, "logprobs"):
        backend.suspect(result.suspected_key)
    if result.lacks_side_channel:
        backend.doubt_side_channel()
    if result.reply and result.reply.status >= 400:
        gateway.traces.fail(f"backend_{result.reply.status}")
        gateway.metrics.count_error(f"backend_{result.reply.status}")
