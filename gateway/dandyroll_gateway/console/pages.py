"""What all pages share: the frame, the security headers, the error page, and forms that come back filled in."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from dandyroll_gateway.audit.query import FILTERS
from dandyroll_gateway.console.rendering import render
from dandyroll_gateway.documents.files import File
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.storage.connection import FAILURES
from dandyroll_gateway.proxy.admission import Reservation
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller
from dandyroll_policies.tenant import Tenant

SESSION_COOKIE = "dandyroll-session"
SIGNED_IN_AS = web.RequestKey("signed_in_as", str)
VISITOR = Caller("", {"": Tenant.model_validate({"watermark": "off"})}, may_generate=False, may_audit=False)
"""Stands for everyone who is not signed in, so that together they get one tenant's share of memory and processes."""
MAX_FILES, MAX_VISITOR_BYTES = 50, 10**6
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_MAX_PARTS, _CHUNK = MAX_FILES + 20, 2**16
_OUTCOME_FILTERS = ("cause", "status", "warning", "entropy", "complete", "min_tokens", "max_tokens")
"""Links to the report drop these filters, since they would decide the very share that it gives."""
_DRAFT_PAGES = ("check.html", "public.html", "verify.html")
_ASSETS = {
    "css": ("text/css", "audit/templates/report.css", "attribution/templates/result.css", "console/static/console.css"),
    "js": ("text/javascript", "console/static/console.js"),
}

routes = web.RouteTableDef()


@dataclass
class Form:
    """What a browser sent, held only in memory, and the error to show on it."""

    fields: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[File]] = field(default_factory=dict)
    error: ApiError | None = None
    is_read: bool = False
    """Whether the body has been read or is to be ignored. If not, `page` reads it to show a refused form filled in."""

    def text(self, name: str) -> str:
        return self.fields.get(name, "")

    @contextmanager
    def catching(self, request: web.Request) -> Iterator[None]:
        """Keep an error of the block, to be shown beside the field that its `param` names."""
        try:
            yield
        except ApiError as error:
            self.error = error
        except FAILURES:
            self.error = ApiError(503, "ledger_unavailable", "The records cannot be read just now. Try again soon.")
        if self.error:
            request.app[GATEWAY].metrics.count_refusal(self.error)

    @asynccontextmanager
    async def received(self, request: web.Request, caller: Caller, limit: int) -> AsyncIterator[None]:
        """Read the request's body, which counts against the caller's memory until the block ends."""
        timeouts = request.app[GATEWAY].config.settings.timeouts
        async with Reservation(request, caller) as reservation:
            self.is_read = True
            try:
                async with asyncio.timeout(timeouts.idle if caller.may_audit else timeouts.stall):
                    await self._read(request, limit, reservation.hold, timeouts.stall)
            except TimeoutError:
                raise ApiError(408, "client_timeout", "The upload stalled.", headers={"Connection": "close"}) from None
            except (ValueError, KeyError, AssertionError, HttpProcessingError):
                raise ApiError(400, "invalid_form", "The form could not be read.") from None
            yield

    async def _read(self, request: web.Request, limit: int, hold: Callable[[int], None], pause: float) -> None:
        # aiohttp's own `post` would write files to disk.
        reader, size = await request.multipart(), 0
        for _ in range(_MAX_PARTS):
            if (part := await asyncio.wait_for(reader.next(), pause)) is None:
                return
            if not isinstance(part, BodyPartReader) or not part.name:
                raise ValueError
            content = bytearray()
            while not part.at_eof():
                content += (chunk := await asyncio.wait_for(part.read_chunk(_CHUNK), pause))
                if (size := size + len(chunk)) > limit:
                    message = f"That is too much at once. The limit is {limit / 10**6:g} MB in all."
                    raise ApiError(413, "body_too_large", message, param=part.name)
                hold(len(chunk))
            if part.filename:
                name = part.filename.encode(errors="replace").decode()
                self.files.setdefault(part.name, []).append(File(name, bytes(content)))
                if len(self.files[part.name]) > MAX_FILES:
                    break
            elif part.filename is None:  # an empty name is a file field with nothing chosen
                self.fields[part.name] = content.decode(errors="replace").replace("\r\n", "\n")  # as it was typed
        raise ApiError(413, "too_many_files", f"That is too many files. The limit is {MAX_FILES}.", param="files")


async def page(
    request: web.Request, title: str, template: str, form: Form | None = None, **values: Any
) -> web.Response:
    """Render a template in the frame. The reply has the status of the form's error, if there is one."""
    form, query = form or Form(), filter_in(request)
    if form.error and request.method == "POST" and not form.is_read:  # refused unread, yet it must come back
        with suppress(ApiError):
            async with form.received(request, VISITOR, MAX_VISITOR_BYTES):
                pass
    values |= {
        "title": title,
        "form": form,
        "path": request.path,
        "signed_in_as": request.get(SIGNED_IN_AS),
        "has_session": SESSION_COOKIE in request.cookies,
        "query": query_string(query),
        "report_query": query_string([pair for pair in query if pair[0] not in _OUTCOME_FILTERS]),
    }
    body = await asyncio.to_thread(lambda: render(template, **values).encode(errors="replace"))
    status, headers = (form.error.status, HEADERS | dict(form.error.headers)) if form.error else (200, HEADERS)
    if request.method == "GET" and template in _DRAFT_PAGES:
        headers = headers | {"Cache-Control": "private, no-cache"}  # with no-store, Back would find the form empty
    return web.Response(status=status, body=body, content_type="text/html", charset="utf-8", headers=headers)


async def take_turn(request: web.Request, name: str, per_minute: int) -> None:
    """Count a visitor against a limit that all visitors share, across workers and replicas."""
    try:
        await request.app[GATEWAY].limiter.take(name, per_minute)
    except ApiError as error:
        raise ApiError(429, error.code, "This page is busy. Try again in a minute.", headers=error.headers) from None


def filter_in(request: web.Request) -> list[tuple[str, str]]:
    """Return the filter in the address, which every link between the pages carries on."""
    return [(name, value.strip()) for name, value in request.query.items() if name in FILTERS and value.strip()]


def query_string(pairs: list[tuple[str, str]]) -> str:
    return f"?{urlencode(pairs, errors='replace')}" if pairs else ""


def redirect(location: str) -> web.Response:
    return web.Response(status=303, headers=HEADERS | {"Location": location})


def local_path(path: str) -> str:
    """Return the path if it is one of the console's, and else the first page, so that no redirect leaves the site."""
    return path if re.fullmatch(r"/((console|check)/[\w./-]+)?(\?[!-~]{0,1500})?", path, re.ASCII) else "/"


def for_anyone(handler: Handler) -> Handler:
    """Serve a page without sign-in, unless the console is off or a form comes from another site."""

    @wraps(handler)
    async def serve(request: web.Request) -> web.StreamResponse:
        if not request.app[GATEWAY].config.settings.console:
            raise web.HTTPNotFound
        with (failure := Form(is_read=True)).catching(request):
            if request.method == "POST" and _from_another_site(request):
                raise ApiError(403, "cross_site", "This form was sent from another site, so nothing was done.")
            return await handler(request)
        return await page(request, "That did not work", "failure.html", failure)

    return serve


def _from_another_site(request: web.Request) -> bool:
    """Read the two headers in which a browser says so, and which no page can set."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site != "same-origin"
    return "Origin" in request.headers and request.headers["Origin"].partition("://")[2] != request.host


async def error_page(request: web.Request, error: ApiError) -> web.Response | None:
    """Show a browser a page for an error that no page has handled. Any other client gets the API's JSON."""
    is_opened = request.headers.get("Sec-Fetch-Mode") == "navigate" or (
        "text/html" in request.headers.get("Accept", "") and not request.path.startswith("/v1/")
    )
    if not (request.app[GATEWAY].config.settings.console and (is_opened or request.path.startswith("/console/"))):
        return None
    if error.status in (404, 405):
        if request.method == "GET" and (tidy := request.path.rstrip("/").lower()) != request.path:
            return redirect(local_path(tidy + query_string(filter_in(request))))
        error = ApiError(error.status, error.code, "There is no page at this address.")
    return await page(request, "That did not work", "failure.html", Form(error=error, is_read=True))


@routes.get("/console")
@routes.get("/console/sign-out")
@for_anyone
async def to_the_first_page(request: web.Request) -> web.StreamResponse:
    return redirect("/")


@routes.get("/console/console.{kind:css|js}")
@for_anyone
async def asset(request: web.Request) -> web.StreamResponse:
    media_type, *paths = _ASSETS[request.match_info["kind"]]
    return web.Response(body=_joined(*paths), content_type=media_type, charset="utf-8", headers=HEADERS)


@cache
def _joined(*paths: str) -> bytes:
    return b"".join(files("dandyroll_gateway").joinpath(path).read_bytes() for path in paths)
