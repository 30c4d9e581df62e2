"""What the gateway offers, and whether it is up."""

from aiohttp import web

from dandyroll_gateway.proxy.authentication import authenticate
from dandyroll_gateway.proxy.call import model_not_found
from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.wire.errors import ApiError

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
