"""What every page has in common: its frame, its headers, who may see it, and how it fails."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from dandyroll_gateway.console import sessions
from dandyroll_gateway.console.rendering import render
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.connection import FAILURES
from dandyroll_gateway.proxy.transport import REPLY_HEADERS
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller

AuditorHandler = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]

_CALLER = web.RequestKey("console_caller", Caller)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


async def page(request: web.Request, title: str, template: str, status: int = 200, **values: Any) -> web.Response:
    def html() -> bytes:
        frame = {"title": title, "caller": request.get(_CALLER), "path": request.path}
        return render(template, **frame, **values).encode(errors="replace")

    return web.Response(status=status, body=await asyncio.to_thread(html), content_type="text/html", charset="utf-8")


async def sign_in_page(request: web.Request, then: str, error: ApiError | None = None) -> web.Response:
    console = request.app[GATEWAY].config.settings.console
    values = {"then": local_path(then), "problem": error and str(error), "issuer": console and console.client_id}
    return await page(request, "Sign in", "sign_in.html", error.status if error else 200, **values)


def redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})


def local_path(path: str) -> str:
    """Where a sign-in leads. Anything but a page of the console could be another site."""
    return path if re.fullmatch(r"/(console/[\w/-]+)?(\?[!-~]{0,1500})?", path, re.ASCII) else "/"


def for_anyone(handler: Handler) -> Handler:
    @wraps(handler)
    async def serve(request: web.Request) -> web.StreamResponse:
        if not request.app[GATEWAY].config.settings.console:
            raise web.HTTPNotFound
        request[REPLY_HEADERS].update(_HEADERS)
        try:
            if request.method == "POST" and _from_another_site(request):
                raise ApiError(403, "cross_site", "This form was sent from another site, so nothing was done.")
            return await handler(request)
        except ApiError as error:
            return await _failure(request, error)
        except FAILURES:
            return await _failure(request, ApiError(503, "ledger_unavailable", "The records cannot be read just now."))

    return serve


def for_auditors(handler: AuditorHandler) -> Handler:
    @for_anyone
    @wraps(handler)
    async def serve(request: web.Request) -> web.StreamResponse:
        if not (caller := await sessions.signed_in(request)):
            return await sign_in_page(request, request.raw_path)
        request.app[GATEWAY].connections.trust(request.protocol)
        request[_CALLER] = caller
        return await handler(request, caller)

    return serve


def _from_another_site(request: web.Request) -> bool:
    """A browser says so in one of two headers, which no page can set."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site != "same-origin"
    return "Origin" in request.headers and request.headers["Origin"].partition("://")[2] != request.host


async def _failure(request: web.Request, error: ApiError) -> web.Response:
    request.app[GATEWAY].metrics.count_refusal(error)
    reply = await page(request, "That did not work", "failure.html", error.status, problem=str(error))
    reply.headers.update(error.headers)
    return reply
