"""The routes, and what every reply has in common. Any other path is closed, whatever the backends offer."""

import logging
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from dandyroll_gateway.apis import APIS
from dandyroll_gateway.ledger.record import new_request_id
from dandyroll_gateway.proxy import pipeline
from dandyroll_gateway.proxy.event_stream import EVENT_STREAM
from dandyroll_gateway.proxy.gateway import GATEWAY, Gateway
from dandyroll_gateway.proxy.transfer import ERROR_BODY, REPLY_HEADERS, REQUEST_ID, deliver
from dandyroll_gateway.routes import audit, detect, receipts, status
from dandyroll_gateway.routes.cors import cors_headers, preflight
from dandyroll_gateway.wire.errors import ApiError

log = logging.getLogger(__name__)


def build_app(gateway: Gateway) -> web.Application:
    app = web.Application(middlewares=[_answer])
    app[GATEWAY] = gateway
    app.on_response_prepare.append(_add_headers)
    app.add_routes([web.post(path, partial(pipeline.serve, api)) for path, api in APIS.items()])
    for subject in (status, receipts, detect, audit):
        app.add_routes(subject.routes)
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
    body = request[ERROR_BODY](error) if ERROR_BODY in request else error.body
    return web.Response(status=error.status, body=body, headers=error.headers, content_type="application/json")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request.get(REPLY_HEADERS, ()))
    if request.app[GATEWAY].draining:
        response.force_close()
        response.headers["Connection"] = "close"
