"""Detection over HTTP. The event loop only checks the caller and the size; a worker process does the rest."""

from dataclasses import replace

from aiohttp import web

from dandyroll_gateway.detection import remote, signing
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
    body = await _read(request)
    own = replace(config, tenants={caller.name: caller.tenant}, _callers={})  # less to send to the worker
    status, reply = await gateway.jobs.run(
        caller.name, remote.respond, own, gateway.redis_url, caller.name, caller.may_audit, body
    )
    return web.Response(status=status, body=reply, content_type="application/json")


@routes.get("/v1/watermark/public-key")
async def public_key(request: web.Request) -> web.Response:
    gateway = request.app[GATEWAY]
    await authenticate(request)
    try:
        key = signing.read_signing_key(gateway.config.folder / "keys")
    except signing.SigningError:
        raise remote.no_signing_key() from None
    return web.Response(body=signing.public_pem(key), content_type="application/x-pem-file")


async def _read(request: web.Request) -> bytes:
    body = bytearray()
    while max(len(body), request.content_length or 0) <= remote.MAX_BODY_BYTES:
        if not (chunk := await request.content.readany()):
            return bytes(body)
        body += chunk
    raise ApiError(413, "text_too_large", f"The limit for a detection is {remote.MAX_BODY_BYTES:,} bytes.")
