"""Detection over HTTP. The event loop only checks the caller and the size; a worker process does the rest."""

from dataclasses import replace

from aiohttp import web

from dandyroll_gateway.detection import remote
from dandyroll_gateway.detection.shared_keys import configured_uses
from dandyroll_gateway.proxy.admission import Ticket
from dandyroll_gateway.proxy.authentication import authenticate
from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.wire.errors import ApiError

routes = web.RouteTableDef()


@routes.post("/v1/watermark/detect")
async def detect(request: web.Request) -> web.Response:
    gateway = request.app[GATEWAY]
    config, caller = gateway.config, await authenticate(request)
    if not caller.may_audit:
        if not (per_minute := caller.tenant.caller_detections_per_minute):
            raise ApiError(403, "auditor_key_required", "Detection needs an auditor key.")
        await gateway.limiter.take(f"{caller.name}:detections", per_minute)
    own = replace(config, tenants=caller.tenants, _callers={})
    async with Ticket(request, caller) as ticket:
        body = await ticket.read_body(remote.MAX_BODY_BYTES)
        arguments = own, configured_uses(config), gateway.redis_url, caller.may_audit, body
        status, reply = await gateway.jobs.run(caller.name, remote.respond, *arguments)
    return web.Response(status=status, body=reply, content_type="application/json")
