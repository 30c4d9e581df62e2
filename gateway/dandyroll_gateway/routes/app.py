"""The table of routes, the status routes, and what every reply has in common. Any other path is closed."""

import logging
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from dandyroll_gateway.apis import APIS
from dandyroll_gateway.gateway import ERROR_PAGE, GATEWAY, Gateway, authenticate
from dandyroll_gateway.ledger.record import new_request_id
from dandyroll_gateway.proxy import pipeline
from dandyroll_gateway.proxy.admission import model_not_found
from dandyroll_gateway.proxy.transport import ERROR_BODY, EVENT_STREAM, REPLY_HEADERS, REQUEST_ID, deliver
from dandyroll_gateway.routes import audit, detect
from dandyroll_gateway.wire.errors import ApiError

_EXPOSED = ", ".join(
    (
        *("x-request-id", "x-dandyroll-watermark", "x-dandyroll-warning"),
        *("retry-after", "retry-after-ms", "x-should-retry"),
        *(f"x-ratelimit-{what}-{kind}" for what in ("limit", "remaining", "reset") for kind in ("requests", "tokens")),
    )
)


def cors_headers(request: web.Request) -> dict[str, str]:
    origins = request.app[GATEWAY].config.settings.cors_origins
    if not origins or not (request.path.startswith("/v1/") or request.path in APIS):
        return {}
    if (origin := request.headers.get("Origin", "")) not in origins:
        return {"Vary": "Origin"}
    return {"Vary": "Origin", "Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED}


def preflight(request: web.Request) -> web.Response | None:
    """The answer to a browser's question whether it may send a request, if this is one."""
    if request.method != "OPTIONS" or "Access-Control-Allow-Origin" not in cors_headers(request):
        return None
    # The wildcard does not cover Authorization.
    allowed = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": "Authorization, *"}
    return web.Response(status=204, headers=allowed | {"Access-Control-Max-Age": "600"})


routes = web.RouteTableDef()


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


log = logging.getLogger(__name__)


def build_app(gateway: Gateway) -> web.Application:
    app = web.Application(middlewares=[_answer])
    app[GATEWAY] = gateway
    app.on_response_prepare.append(_add_headers)
    app.add_routes([web.post(path, partial(pipeline.serve, api)) for path, api in APIS.items()])
    for table in (routes, detect.routes, audit.routes):
        app.add_routes(table)
    return app


@web.middleware
async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    gateway = request.app[GATEWAY]
    request[REQUEST_ID] = request_id = new_request_id()
    request[REPLY_HEADERS] = {"x-request-id": request_id} | cors_headers(request)
    gateway.in_flight += 1
    gateway.connections.note(request.protocol, busy=True)
    try:
        if (allowance := preflight(request)) is not None:
            return allowance
        return await deliver(request, await handler(request))
    except ApiError as raised:
        error = raised
    except web.HTTPException as raised:
        error = ApiError(raised.status, raised.reason.lower().replace(" ", "_"), f"{raised.reason}.")
    except web.RequestPayloadError:
        message = "The body does not match its Content-Encoding or Transfer-Encoding."
        error = ApiError(400, "invalid_body", message, headers={"Connection": "close"})
    except Exception:
        log.exception("a request failed", extra={"fields": {"id": request_id}})
        error = ApiError(500, "internal_error", "The gateway failed. Its log has the cause, under this request's id.")
    finally:
        gateway.in_flight -= 1
        gateway.connections.note(request.protocol, busy=False)
    gateway.metrics.count_refusal(error)
    try:
        return await _refuse(request, error)
    finally:
        del error  # its traceback holds this frame, and with it the request's body, until the next collection


async def _refuse(request: web.Request, error: ApiError) -> web.StreamResponse:
    if EVENT_STREAM in request:
        return await request[EVENT_STREAM].end_with(error)
    if (page := request.app.get(ERROR_PAGE)) and (reply := await page(request, error)) is not None:
        return reply
    body = request[ERROR_BODY](error) if ERROR_BODY in request else error.body
    return web.Response(status=error.status, body=body, headers=error.headers, content_type="application/json")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request.get(REPLY_HEADERS, ()))
    if request.app[GATEWAY].draining:
        response.force_close()
        response.headers["Connection"] = "close"
