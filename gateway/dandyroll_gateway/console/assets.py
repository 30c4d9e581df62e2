"""The one style sheet and the one script."""

from functools import cache
from importlib.resources import files

from aiohttp import web

from dandyroll_gateway.console.pages import for_anyone

_SOURCES = {
    "css": ("audit/templates/report.css", "attribution/templates/result.css", "console/static/console.css"),
    "js": ("console/static/console.js",),
}
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript"}

routes = web.RouteTableDef()


@routes.get("/console/console.{kind:css|js}")
@for_anyone
async def asset(request: web.Request) -> web.StreamResponse:
    kind = request.match_info["kind"]
    return web.Response(body=_content(kind), content_type=_MEDIA_TYPES[kind], charset="utf-8")


@cache
def _content(kind: str) -> bytes:
    return b"".join(files("dandyroll_gateway").joinpath(path).read_bytes() for path in _SOURCES[kind])
