"""What was recorded of one request, for its own tenant."""

import asyncio
import time
from functools import lru_cache
from typing import Any

import msgspec
from aiohttp import web

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.connection import FAILURES, Client, connect
from dandyroll_gateway.ledger.record import field_of, is_request_id, time_of
from dandyroll_gateway.proxy.authentication import authenticate
from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.wire.errors import ApiError

_PATIENCE = 1.0

routes = web.RouteTableDef()


@routes.get("/v1/receipts/{id}")
async def receipt(request: web.Request) -> web.Response:
    gateway, request_id = request.app[GATEWAY], request.match_info["id"]
    caller = await authenticate(request)

    def read() -> list[dict[str, Any]]:
        return store.read_receipt(_reader(gateway.redis_url), caller.name, request_id, scores=caller.may_audit)

    # A record is written just after its reply, perhaps by another replica.
    deadline = time.monotonic() + _PATIENCE
    try:
        while is_request_id(request_id):
            if choices := await asyncio.to_thread(read):
                body = msgspec.json.encode({"object": "receipt", "id": request_id, **choices[0], "records": choices})
                return web.Response(body=body, content_type="application/json")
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
