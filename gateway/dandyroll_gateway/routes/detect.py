"""Detection over HTTP. The event loop only checks the caller and the size; a worker process does the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from aiohttp import web

from dandyroll_gateway.attribution import remote
from dandyroll_gateway.attribution.catalogue import configured_uses
from dandyroll_gateway.gateway import GATEWAY, authenticate
from dandyroll_gateway.proxy.admission import Reservation
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller

Result = TypeVar("Result")

routes = web.RouteTableDef()


async def ask_detector(request: web.Request, caller: Caller, job: Callable[..., Result], *arguments: Any) -> Result:
    """Run `job` in the caller's turn, with a config that has only their tenants."""
    gateway = request.app[GATEWAY]
    own = replace(gateway.config, tenants=caller.tenants, _callers={})
    return await gateway.jobs.run(caller.name, job, own, configured_uses(gateway.config), gateway.redis_url, *arguments)


@routes.post("/v1/watermark/detect")
async def detect(request: web.Request) -> web.Response:
    gateway = request.app[GATEWAY]
    caller = await authenticate(request)
    if not caller.may_audit:
        if not (per_minute := caller.tenant.caller_detections_per_minute):
            raise ApiError(403, "auditor_key_required", "Detection needs an auditor's token.")
        await gateway.limiter.take(f"{caller.name}:detections", per_minute)
    async with Reservation(request, caller) as reservation:
        body = await reservation.read_body(remote.MAX_FILE_BODY_BYTES)
        status, reply = await ask_detector(request, caller, remote.respond, caller.may_audit, body)
    return web.Response(status=status, body=reply, content_type="application/json")
