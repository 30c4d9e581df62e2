"""A request travels once, forward: authenticate, admit, parse, decide, route, relay."""

from aiohttp import web

from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.gateway import GATEWAY, Gateway, authenticate
from dandyroll_gateway.proxy.admission import Call, Reservation, parse
from dandyroll_gateway.proxy.relay import Generating, PassingThrough, Relay
from dandyroll_gateway.proxy.routing import plan_for, policy_for, route
from dandyroll_gateway.proxy.transport import ERROR_BODY, Failure, NotTakenError, deliver, kept_alive
from dandyroll_gateway.wire.errors import ApiError


async def serve(api: type[ModelRequest], http: web.Request) -> web.StreamResponse:
    gateway = http.app[GATEWAY]
    http[ERROR_BODY] = api.error_body

    caller = await authenticate(http)
    if not caller.may_generate:
        raise ApiError(403, "auditor_key", "An auditor's token reads records; it cannot call a model.")

    async with Reservation(http, caller, caller.tenant.limits) as reservation:
        call = await parse(http, api, reservation)
        request = call.request
        span = gateway.traces.span(request.operation, call.model, caller.name, call.id, http.headers)
        with span as trace_headers, kept_alive(http, request):
            call.check(can_record=not gateway.writer.refusing)
            if caller.tenant.limits:
                await reservation.reserve_tokens(call.most_tokens)

            policy = await policy_for(gateway.fleet, call)

            failures: list[Failure] = []
            while True:
                backend, mark = await route(gateway.fleet, call, policy, failures)
                relay: Relay
                if generation := request.generation:
                    plan = plan_for(call, generation, policy, backend, mark, failures)
                    relay = Generating(http, reservation, call, backend, trace_headers, plan)
                else:
                    relay = PassingThrough(http, reservation, call, backend, trace_headers)
                try:
                    reply = await relay.run()
                    break
                except NotTakenError as error:
                    failures.append(Failure(backend, error.cause))
                finally:  # also where the client left or the backend broke off
                    _hand_over(gateway, call, backend, relay)

            if reply.status >= 400:
                gateway.traces.fail(f"backend_{reply.status}")
                gateway.metrics.count_error(f"backend_{reply.status}")
            return await deliver(http, reply)


def _hand_over(gateway: Gateway, call: Call, backend: Backend, relay: Relay) -> None:
    try:
        if outcome := relay.outcome():
            gateway.traces.describe(outcome)
            gateway.recorder.add(outcome, backend, gateway.session)
    except Exception:
        gateway.recorder.lose(call.id, call.caller, call.choices)
