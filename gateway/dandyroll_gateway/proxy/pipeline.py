"""The steps of a request, in order: authenticate, admit, parse, route, plan, relay, record."""

import logging

from aiohttp import web

from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.call import Call
from dandyroll_gateway.gateway import Gateway, authenticate
from dandyroll_gateway.proxy.admission import Reservation, most_tokens, parse, refuse_if_unservable
from dandyroll_gateway.proxy.relay import Relay
from dandyroll_gateway.proxy.routing import Router, announcement_of, policy_for
from dandyroll_gateway.proxy.transport import Downstream, NotTakenError, send_large
from dandyroll_gateway.wire.errors import ApiError

log = logging.getLogger(__name__)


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
            operation = api.operation or http.path.rpartition("/")[2]
            with gateway.traces.span(operation, call, http.headers) as client.trace_headers:
                refuse_if_unservable(call, can_record=not gateway.writer.refusing)
                if caller.tenant.limits:
                    client.headers |= await reservation.reserve_tokens(most_tokens(call))

                response = await _route_and_relay(client, reservation, call)

                if response.status >= 400:
                    gateway.traces.fail(f"backend_{response.status}")
                    gateway.metrics.count_error(f"backend_{response.status}")
                return await send_large(http, response)
    except Exception as error:
        return await client.fail(error)
    finally:
        client.stop_keep_alive()


async def _route_and_relay(client: Downstream, reservation: Reservation, call: Call) -> web.StreamResponse:
    """Try backends until one takes the request. This is the only retry loop."""
    gateway, generation = client.gateway, call.request.generation
    router = Router(gateway.fleet, call, await policy_for(gateway.fleet, call))
    if generation and generation.stream:
        client.keep_alive(lambda: router.expected_announcement(generation))
    while True:
        backend, plan = await router.route_and_plan()
        if plan:
            client.announce(announcement_of(plan.decision))
        relay = Relay(client, reservation, call, backend, plan)
        try:
            return await relay.run()
        except NotTakenError as not_taken:
            router.note_failure(backend, not_taken.cause)
        finally:
            reservation.used_tokens = _finish_attempt(gateway, call, backend, relay)


def _finish_attempt(gateway: Gateway, call: Call, backend: Backend, relay: Relay) -> int:
    """Hand a relay's result to the recorder, the health monitor and telemetry. Returns the tokens to charge."""
    try:
        result = relay.result()
    except Exception:  # a bug of ours, which the audit must show
        gateway.recorder.lose(call, call.choices)
        raise
    if outcome := result.outcome:
        gateway.recorder.add(outcome)
        gateway.traces.describe(outcome)
        if outcome.plan.capture.side_channel and not (outcome.has_ids or outcome.failed):
            backend.doubt_side_channel()
    if result.fault:
        fields = {"id": call.id, "backend": backend.name, "error": result.fault}
        log.error("a backend failed during a request", extra={"fields": fields})
    if result.fault or result.suspected_key:
        backend.suspect(result.suspected_key)
    return result.tokens
