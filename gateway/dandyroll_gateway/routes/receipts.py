"""What was recorded of one request, for its own tenant."""

import asyncio
import time
from functools import lru_cache

import msgspec
from aiohttp import web

from dandyroll_gateway.audit import service
from dandyroll_gateway.audit.listing import Record, receipt_in_redis
from dandyroll_gateway.ledger.book import MovedError
from dandyroll_gateway.ledger.connection import FAILURES, Client, connect
from dandyroll_gateway.ledger.record import field_of, request_id_in, time_of
from dandyroll_gateway.proxy.authentication import authenticate
from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.routes.audit import ask_ledger
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller

_PATIENCE = 2.0

routes = web.RouteTableDef()


@routes.get("/v1/receipts/{id}")
async def receipt(request: web.Request) -> web.Response:
    caller = await authenticate(request)
    if (request_id := request_id_in(request.match_info["id"])) and (
        choices := await _find(request, caller, request_id)
    ):
        body = msgspec.json.encode({"object": "receipt", "id": request_id, **choices[0], "records": choices})
        return web.Response(body=body, content_type="application/json")
    message = "You have no receipt with this id. Use the reply's id or x-request-id header, once the reply has ended."
    raise ApiError(404, "receipt_not_found", message)


async def _find(request: web.Request, caller: Caller, request_id: str) -> list[Record]:
    gateway, age = request.app[GATEWAY], time.time() - time_of(field_of(request_id, 0))

    def read() -> list[Record]:
        client = _reader(gateway.redis_url)
        found = (receipt_in_redis(client, tenant, request_id, scores=caller.may_audit) for tenant in caller.tenants)
        return next(filter(None, found), [])

    # A record is written just after its reply, perhaps by another replica.
    deadline = time.monotonic() + _PATIENCE * (age < 3600)
    try:
        while not (choices := await asyncio.to_thread(read)) and time.monotonic() < deadline:
            await asyncio.sleep(0.04)
    except (*FAILURES, MovedError):
        raise ApiError(503, "ledger_unavailable", "Records cannot be read at present. None is lost.") from None
    if gateway.config.settings.archive and (not choices or len(choices) < choices[0]["choices"]):
        return await ask_ledger(request, caller, service.receipt, list(caller.tenants), request_id, caller.may_audit)
    return choices


@lru_cache(maxsize=1)
def _reader(url: str) -> Client:
    return connect(url, timeout=2)
