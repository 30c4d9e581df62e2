"""Detection over HTTP, for auditors and for the public.

The event loop only checks the caller and the size, and a worker process does the rest.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from aiohttp import web

from dandyroll_gateway.attribution import service
from dandyroll_gateway.attribution.search import Audience
from dandyroll_gateway.gateway import GATEWAY, authenticate
from dandyroll_gateway.proxy.admission import Reservation
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller
from dandyroll_policies.tenant import Tenant

Returned = TypeVar("Returned")

log = logging.getLogger(__name__)
routes = web.RouteTableDef()


@dataclass(frozen=True)
class Outsider(Caller):
    """A member of the public, or the holder of a token for verdicts. They use up none of a tenant's memory or turns."""

    may_generate: bool = False
    may_audit: bool = False

    @property
    def name(self) -> str:
        return f"verdicts:{self.token_name}" if self.verdicts_only else f"{next(iter(self.tenants))}:public"

    @property
    def tenant(self) -> Tenant:
        return next(iter(self.tenants.values()))


@routes.post("/v1/watermark/detect")
async def detect(request: web.Request) -> web.Response:
    """Give an auditor the whole result. A token for verdicts, or a caller whose tenant allows it, gets the verdict."""
    caller = await authenticate(request, for_verdict=True)
    if caller.verdicts_only:
        caller = Outsider(caller.token_name, caller.tenants, verdicts_only=True, all_tenants=caller.all_tenants)
    elif not caller.may_audit:
        if not (per_minute := caller.tenant.caller_detections_per_minute):
            raise ApiError(403, "auditor_key_required", "Detection needs an auditor's token.")
        await request.app[GATEWAY].limiter.take(f"{caller.name}:detections", per_minute)
    async with Reservation(request, caller) as reservation:
        return await _respond(request, caller, await reservation.read_body(service.MAX_FILE_BODY_BYTES))


@routes.post("/v1/watermark/check/{tenant}")
async def check(request: web.Request) -> web.Response:
    """Serve the public check. A verdicts-only token lifts its rate limit, and needs no tenant to have opened it."""
    name = request.match_info["tenant"]
    holder = await authenticate(request, for_verdict=True) if "Authorization" in request.headers else None
    if holder and holder.verdicts_only and name in holder.tenants:
        caller = Outsider(holder.token_name, {name: holder.tenants[name]}, verdicts_only=True)
    else:
        caller = visitor(request, name)
    async with Reservation(request, caller) as reservation:
        data = await reservation.read_body(service.MAX_PUBLIC_BYTES)
        body = service.parse(data)
        if not ((body.text or "").strip() or body.token_ids or body.file):
            raise service.invalid("the text is empty", "text")
        if not caller.verdicts_only:
            await request.app[GATEWAY].limiter.take(caller.name, caller.tenant.public_detections_per_minute)
        return await _respond(request, caller, data)


def visitor(request: web.Request, tenant_name: str) -> Outsider:
    """Return the caller of a tenant's public check, or raise a 404 if it has not opened one."""
    tenant = request.app[GATEWAY].config.tenants.get(tenant_name)
    if not (tenant and tenant.public_detections_per_minute):
        raise ApiError(404, "not_found", "There is no public check at this address.")
    return Outsider("", {tenant_name: tenant})


async def ask_detector(request: web.Request, caller: Caller, job: Callable[..., Returned], *arguments: Any) -> Returned:
    """Run `job(asker, *arguments)` in a worker process, in the caller's turn."""
    gateway = request.app[GATEWAY]
    audience: Audience = "outsider" if isinstance(caller, Outsider) else "auditor" if caller.may_audit else "caller"
    tenants = None if caller.all_tenants else tuple(caller.tenants)
    config = replace(gateway.config)  # a copy leaves behind the cached table of callers, which can be large
    asker = service.Asker(config, gateway.redis_url, tenants, audience)
    return await gateway.jobs.run(caller.name, job, asker, *arguments)


def log_detection(request: web.Request, caller: Caller, verdict: str | None) -> None:
    """Log who asked. Not even a hash of the text is logged, since a short text could be guessed from it."""
    tenants = "all" if caller.all_tenants else list(caller.tenants)
    who = {"caller": caller.token_name, "tenants": tenants, "address": request.remote}
    log.info("detection", extra={"fields": who | {"path": request.path, "verdict": verdict}})


async def _respond(request: web.Request, caller: Caller, data: bytes) -> web.Response:
    status, verdict, reply = await ask_detector(request, caller, service.respond, data)
    log_detection(request, caller, verdict)
    return web.Response(status=status, body=reply, content_type="application/json")
