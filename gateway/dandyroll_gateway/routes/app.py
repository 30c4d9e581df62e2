"""The routes. Any path that is not listed here is closed, whatever the backends offer."""

import asyncio
import logging
import time
from functools import lru_cache, partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.connection import FAILURES, Client, connect
from dandyroll_gateway.ledger.record import field_of, is_request_id, time_of
from dandyroll_gateway.proxy.call import REPLY_HEADERS, REQUEST_ID, begin, model_not_found, read_call
from dandyroll_gateway.proxy.gateway import GATEWAY, Gateway
from dandyroll_gateway.proxy.passthrough import pass_through
from dandyroll_gateway.proxy.relay import generate
from dandyroll_gateway.routes import audit, detect
from dandyroll_gateway.wire.ask import Addressed, Ask, ChatAsk, CompletionsAsk, ResponsesAsk
from dandyroll_gateway.wire.errors import ApiError

log = logging.getLogger(__name__)

_RECEIPT_PATIENCE = 1.0
_MODEL_ROUTES: dict[str, tuple[str, type[Addressed]]] = {
    "/v1/chat/completions": ("chat", ChatAsk),
    "/v1/completions": ("text_completion", CompletionsAsk),
    "/v1/responses": ("chat", ResponsesAsk),
    "/v1/embeddings": ("embeddings", Addressed),
}


def build_app(gateway: Gateway) -> web.Application:
    app = web.Application(middlewares=[_answer_errors], client_max_size=gateway.config.settings.limits.body)
    app[GATEWAY] = gateway
    app.on_response_prepare.append(_add_headers)
    app.add_routes([web.post(path, partial(_call_model, *route)) for path, route in _MODEL_ROUTES.items()])
    app.add_routes(
        [
            web.get("/v1/models", _models),
            web.get("/v1/models/{model:.+}", _models),
            web.get("/v1/receipts/{id}", _receipt),
            web.get("/livez", _alive),
            web.get("/readyz", _ready),
            *detect.routes,
            *audit.routes,
        ]
    )
    return app


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    gateway = request.app[GATEWAY]
    begin(request)
    gateway.in_flight += 1
    try:
        return await handler(request)
    except ApiError as raised:
        error = raised
    except web.HTTPException as raised:
        error = ApiError(raised.status, raised.reason.lower().replace(" ", "_"), f"{raised.reason}.")
    except web.RequestPayloadError:
        message = "The body does not match its Content-Encoding or Transfer-Encoding."
        error = ApiError(400, "invalid_body", message, headers={"Connection": "close"})
    except Exception:
        log.exception("a request failed", extra={"fields": {"id": request[REQUEST_ID]}})
        error = ApiError(500, "internal_error", "The gateway failed. Its log has the cause, under this request's id.")
    finally:
        gateway.in_flight -= 1
    gateway.metrics.count_refusal(error)
    return web.Response(status=error.status, body=error.body, headers=error.headers, content_type="application/json")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request.get(REPLY_HEADERS, ()))
    if request.app[GATEWAY].draining:
        response.force_close()
        response.headers["Connection"] = "close"


def _json(value: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


async def _call_model(operation: str, kind: type[Addressed], request: web.Request) -> web.StreamResponse:
    call = await read_call(request, kind)
    with call.gateway.traces.span(operation, call):
        if isinstance(call.ask, CompletionsAsk) and call.ask.only_scores:
            reply: web.StreamResponse = await pass_through(call, {"echo": True, "max_tokens": 0})
        else:
            reply = await (generate(call) if isinstance(call.ask, Ask) else pass_through(call, {}))
        if reply.status >= 400:
            call.gateway.traces.fail(f"backend_{reply.status}")
            call.gateway.metrics.count_error(f"backend_{reply.status}")
        return reply


async def _models(request: web.Request) -> web.Response:
    gateway = request.app[GATEWAY]
    tenant = gateway.caller(request).tenant
    cards = {name: card for name, card in (await gateway.fleet.known_models()).items() if tenant.allows(name)}
    if "model" not in request.match_info:
        return _json({"object": "list", "data": list(cards.values())})
    if card := cards.get(request.match_info["model"]):
        return _json(card)
    raise model_not_found()


async def _receipt(request: web.Request) -> web.Response:
    gateway, request_id = request.app[GATEWAY], request.match_info["id"]
    caller = gateway.caller(request)

    def read() -> list[dict[str, Any]]:
        return store.read_receipt(_reader(gateway.redis_url), caller.name, request_id, scores=caller.may_audit)

    # A record is written just after its reply, perhaps by another replica.
    deadline = time.monotonic() + _RECEIPT_PATIENCE
    try:
        while is_request_id(request_id):
            if choices := await asyncio.to_thread(read):
                return _json({"object": "receipt", "id": request_id, **choices[0], "records": choices})
            if time.monotonic() > deadline or time.time() - time_of(field_of(request_id, 0)) > 3600:
                break
            await asyncio.sleep(0.04)
    except FAILURES:
        raise ApiError(503, "ledger_unavailable", "Records cannot be read at present. None is lost.") from None
    message = "You have no receipt with this id. Use the reply's x-request-id header, once the reply has ended."
    raise ApiError(404, "receipt_not_found", message)


@lru_cache(maxsize=1)
def _reader(url: str) -> Client:
    return connect(url, timeout=2)


async def _alive(request: web.Request) -> web.Response:
    return _json({"status": "alive"})


async def _ready(request: web.Request) -> web.Response:
    gateway = request.app[GATEWAY]
    if gateway.draining or gateway.writer.refusing:
        raise ApiError(503, "not_ready", "Draining." if gateway.draining else "The spool is full.")
    if not gateway.fleet.started:
        raise ApiError(503, "not_ready", "Probing the backends.")
    return _json({"status": "ready"})
