"""Who is calling."""

from aiohttp import web

from dandyroll_gateway.identity.callers import identify
from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_policies.config import Caller


async def authenticate(http: web.Request) -> Caller:
    gateway = http.app[GATEWAY]
    caller = await identify(gateway.config, http.headers)
    gateway.connections.trust(http.protocol)
    return caller
