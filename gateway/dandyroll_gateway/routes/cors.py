"""Web pages at the listed origins may call the API. Tokens travel in headers, so no cookie is ever allowed."""

from aiohttp import web

from dandyroll_gateway.apis import APIS
from dandyroll_gateway.proxy.gateway import GATEWAY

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
