"""The table of routes, the status routes, and what every reply has in common. Any other path is a 404."""

import asyncio
import math
import time
from functools import partial
from typing import cast

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong
from aiohttp.typedefs import Handler

from dandyroll_gateway.apis import APIS
from dandyroll_gateway.gateway import GATEWAY, Gateway, authenticate
from dandyroll_gateway.ledger.records.record import new_request_id
from dandyroll_gateway.proxy import pipeline
from dandyroll_gateway.proxy.admission import model_not_found
from dandyroll_gateway.proxy.transport import Downstream, send_large
from dandyroll_gateway.routes import audit, detect, discovery
from dandyroll_gateway.wire.errors import ApiError

MAX_HEADER_BYTES = 65_536
"""Of one header. An OIDC token that lists hundreds of groups is far over aiohttp's default of 8 kB."""

_EXPOSED = ", ".join(
    (
        *("x-request-id", "request-id", "x-dandyroll-watermark", "x-dandyroll-warning", "x-dandyroll-ignored"),
        *("retry-after", "retry-after-ms", "x-should-retry"),
        *(f"x-ratelimit-{what}-{kind}" for what in ("limit", "remaining", "reset") for kind in ("requests", "tokens")),
    )
)
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "Authorization, *",  # the wildcard does not cover Authorization
    "Access-Control-Max-Age": "600",
}

routes = web.RouteTableDef()


def build_app(gateway: Gateway) -> web.Application:
    app = web.Application(middlewares=[_answer])
    app[GATEWAY] = gateway
    app.on_response_prepare.append(partial(_add_headers, gateway))
    app.add_routes([web.post(path, partial(pipeline.serve, gateway, api)) for path, api in APIS.items()])
    for table in (routes, detect.routes, discovery.routes, audit.routes):
        app.add_routes(table)
    return app


class ClientConnection(web.RequestHandler):
    """aiohttp's server protocol, with JSON errors for requests that are not valid HTTP."""

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # documented as the way to turn it off
            keepalive_timeout=3600,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self.idle_since = time.monotonic()
        """When it opened or last finished a request, in monotonic time. Infinite while a request is being answered."""

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        if status != 400:
            return super().handle_error(request, status, exc, message)
        error = ApiError(400, "invalid_http", "The request is not valid HTTP.")  # aiohttp's message would quote a token
        if isinstance(exc, LineTooLong):
            error = ApiError(431, "header_too_large", f"A header or the URL is longer than {MAX_HEADER_BYTES:,} bytes.")
        response = web.Response(status=error.status, body=error.body, content_type="application/json")
        response.force_close()
        return response


@web.middleware
async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Count the request as open, answer CORS preflights, and turn a route's exception into an error reply."""
    gateway, connection = request.app[GATEWAY], cast(ClientConnection, request.protocol)
    gateway.in_flight += 1
    connection.idle_since = math.inf
    try:
        if request.method == "OPTIONS" and "Access-Control-Allow-Origin" in _cors_headers(gateway, request):
            return web.Response(status=204, headers=_PREFLIGHT)
        return await send_large(request, await handler(request))
    except Exception as error:
        return await Downstream(gateway, request).fail(error)
    finally:
        gateway.in_flight -= 1
        connection.idle_since = time.monotonic()


async def _add_headers(gateway: Gateway, request: web.Request, response: web.StreamResponse) -> None:
    if "x-request-id" not in response.headers:
        response.headers["x-request-id"] = new_request_id()
    if gateway.config.settings.cors_origins:
        response.headers.update(_cors_headers(gateway, request))
    if gateway.draining:
        response.force_close()
        response.headers["Connection"] = "close"


def _cors_headers(gateway: Gateway, request: web.Request) -> dict[str, str]:
    """Let pages at the listed origins call the API. Tokens travel in headers, so cookies are never allowed."""
    if not (request.path.startswith("/v1/") or request.path in APIS):
        return {}
    if (origin := request.headers.get("Origin", "")) not in gateway.config.settings.cors_origins:
        return {"Vary": "Origin"}
    return {"Vary": "Origin", "Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED}


@routes.get("/v1/models")
@routes.get("/v1/models/{model:.+}")
async def models(request: web.Request) -> web.Response:
    tenant = (await authenticate(request)).tenant
    known = await request.app[GATEWAY].fleet.known_models()
    cards = {name: card for name, card in known.items() if tenant.allows(name)}
    if "model" not in request.match_info:
        return web.json_response({"object": "list", "data": list(cards.values())})
    if card := cards.get(request.match_info["model"]):
        return web.json_response(card)
    raise model_not_found()


@routes.get("/livez")
async def alive(request: web.Request) -> web.Response:
    return web.json_response({"status": "alive"})


@routes.get("/readyz")
@routes.get("/health")
async def ready(request: web.Request) -> web.Response:
    gateway = request.app[GATEWAY]
    if problem := "Draining." if gateway.draining else gateway.writer.problem:
        raise ApiError(503, "not_ready", problem)
    if not gateway.fleet.started:
        raise ApiError(503, "not_ready", "Probing the backends.")
    return web.json_response({"status": "ready"})
