"""The report, the list of requests behind each of its figures, a request's receipt, and the downloads."""

import asyncio
import math
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiohttp import web

from dandyroll_gateway.audit import service
from dandyroll_gateway.audit.listing import Contents
from dandyroll_gateway.audit.query import parse_paging
from dandyroll_gateway.audit.report import Tampering, utc
from dandyroll_gateway.audit.words import TERMS
from dandyroll_gateway.console import rendering
from dandyroll_gateway.console.pages import HEADERS, Form, filter_in, for_anyone, page, query_string, redirect
from dandyroll_gateway.console.rendering import LIST_PATH
from dandyroll_gateway.console.sessions import for_auditors, session_ended, sign_in_page, signed_in
from dandyroll_gateway.gateway import GATEWAY, Gateway
from dandyroll_gateway.ledger.records.causes import OUTCOMES
from dandyroll_gateway.ledger.records.record import request_id_in
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.proxy.transport import write
from dandyroll_gateway.routes.audit import ask_ledger, log_export, selection_of, tenants_of
from dandyroll_gateway.routes.discovery import public_key
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller

_PAGE_SIZE, _CHUNK, _CONTENTS_SECONDS = 50, 2**20, 30
_QUICK_COUNT = 5000
"""The most records that are read for a list's total, unless the reader asks for it."""
_REPORT_FIELDS = ("since", "until", "tenant", "model", "workload")
_LIST_FIELDS = (*_REPORT_FIELDS, "cause", "status", "caller")
_CHOICES = ("tenant", "cause", "status")
"""Filters whose field is a menu. It shows several values as one option, joined by commas."""
_FILTER_NAMES = {
    "min_tokens": "length in tokens at least",
    "max_tokens": "length in tokens at most",
    "caller": "token",
    "alpha": "false-alarm rate",
}
_CAUSES = {cause: f"No: {TERMS[cause].name.lower()}" for cause in OUTCOMES}
_CAUSES |= {"detectable": "Yes", "unchecked": "Not known"}
_STATUSES = {
    "marked": "Confirmed",
    "weak": "Too faint to confirm",
    "missing": "Missing",
    "bypassed": "Could not be applied",
    "off": "Not asked for",
    "unchecked": "Not checked",
}

routes = web.RouteTableDef()
_known_contents: dict[tuple[str, ...], tuple[float, Contents]] = {}


@routes.get("/")
@routes.get("/console/engineers")
@for_auditors
async def report(request: web.Request, caller: Caller) -> web.StreamResponse:
    form, values = await _filter_form(request, caller, _REPORT_FIELDS)
    with form.catching(request):
        selection, full = await _selection(request, caller, "check"), request.query.get("check") == "full"
        engineers_link = f"/console/engineers{query_string(filter_in(request))}" if request.path == "/" else None
        question = selection, full, not form.text("tenant"), engineers_link
        values["body"] = await ask_ledger(request, caller, rendering.report_html, *question)
    backends = list(_backends(request.app[GATEWAY], caller))
    return await page(request, "Report", "overview.html", form, backends=backends, **values)


def _backends(gateway: Gateway, caller: Caller) -> Iterator[dict[str, Any]]:
    """Yield the backends that could serve the caller's tenants, as this worker sees them."""
    tenants = caller.tenants.values()
    marks = {mark for tenant in tenants for policy in tenant.policies for mark in policy.marks or [None]}
    for backend in gateway.fleet.backends:
        models = [model for model in backend.models if any(tenant.allows(model) for tenant in tenants)]
        own = [mark for mark in marks if not mark or backend.settings.plugin or mark == backend.settings.watermark]
        if own and (models or not backend.models) and not backend.embeds_only:
            passed = list(map(backend.can_apply, own))
            yield {"name": backend.name, "models": models, "up": backend.up, "passed": passed}


@routes.get(LIST_PATH)
@for_auditors
async def requests(request: web.Request, caller: Caller) -> web.StreamResponse:
    form, values = await _filter_form(request, caller, _LIST_FIELDS)
    with form.catching(request):
        selection = await _selection(request, caller, "after", "order", "count")
        paging = parse_paging({name: request.query.getall(name, []) for name in ("after", "order")})
        paging, most_read = paging._replace(limit=_PAGE_SIZE), math.inf if "count" in request.query else _QUICK_COUNT
        listing = await ask_ledger(request, caller, service.records, selection, paging, most_read)
        if not paging.newest_first:  # a step back reads the other way
            records, has_newer, has_older = listing[:3]
            listing = listing._replace(records=records[::-1], has_more=has_older, has_earlier=has_newer)
        values["listing"] = listing
    return await page(request, "Requests", "requests.html", form, causes=_CAUSES, statuses=_STATUSES, **values)


async def _filter_form(request: web.Request, caller: Caller, fields: tuple[str, ...]) -> tuple[Form, dict[str, Any]]:
    """Return the filter as a form, and what its template needs. Filters that fit none of the `fields` are `extra`."""
    form, extra, asked = Form(), [], filter_in(request)
    for name, value in asked:
        same = [other for other_name, other in asked if other_name == name]
        if name in fields and (name in _CHOICES or len(same) == 1):
            form.fields[name] = ",".join(same)
        else:
            extra.append((name, value))
    labels = Contents()
    with form.catching(request):
        labels = await _contents(request, caller)
    return form, {"labels": labels, "extra": extra, "tenants": list(caller.tenants), "filter_names": _FILTER_NAMES}


async def _contents(request: web.Request, caller: Caller) -> Contents:
    """Return the names and dates in the caller's records, which a worker remembers for a short time."""
    tenants = tenants_of(caller)
    if tenants not in _known_contents or time.monotonic() > _known_contents[tenants][0] + _CONTENTS_SECONDS:
        _known_contents[tenants] = time.monotonic(), await ask_ledger(request, caller, service.contents, tenants)
    return _known_contents[tenants][1]


async def _selection(request: web.Request, caller: Caller, *others: str) -> Selection:
    """Parse the filter in the address. A name in another case stands for the one in the ledger."""
    labels = await _contents(request, caller)
    known = {"tenant": caller.tenants, "model": labels.models, "workload": labels.workloads, "caller": labels.callers}
    parameters: dict[str, list[str]] = {}
    for name, typed in request.query.items():
        for value in filter(None, map(str.strip, typed.split(",") if name in _CHOICES else [typed])):
            alike = [label for label in known.get(name, ()) if label.casefold() == value.casefold()]
            parameters.setdefault(name, []).extend(alike if alike and value not in alike else [value])
    return selection_of(request, caller, parameters, others)


@routes.get("/console/receipt")
@routes.get(LIST_PATH + "/{id}")
@for_auditors
async def receipt(request: web.Request, caller: Caller) -> web.StreamResponse:
    form, records = Form({"id": request.match_info.get("id") or request.query.get("id", "")}), []
    with form.catching(request):
        # People paste an id with whatever stood around it.
        pasted_words = re.findall(r"[\w-]+", form.text("id").lower())
        if not (request_id := next(filter(None, map(request_id_in, pasted_words)), None)):
            message = "this is not a whole id. One has `req_` followed by 32 digits and letters."
            raise ApiError(404, "receipt_not_found", message, param="id")
        if "id" not in request.match_info:
            return redirect(f"{LIST_PATH}/{request_id}")
        if not (records := await ask_ledger(request, caller, service.receipt, tenants_of(caller), request_id, True)):
            message = "none of your tenants has this request. It may be another's, or its record may have expired."
            raise ApiError(404, "receipt_not_found", message, param="id")
    return await page(request, "Receipt", "receipt.html", form, records=records)


@routes.get("/console/download/dandyroll-signing.pub")
@for_anyone
async def download_public_key(request: web.Request) -> web.StreamResponse:
    (reply := await public_key(request)).headers.update(HEADERS | {"Content-Disposition": "attachment"})
    return reply


@routes.get(r"/console/download/{name:report\.(html|csv|json)|requests\.(csv|jsonl)|bundle\.zip}", allow_head=False)
@for_anyone
async def download(request: web.Request) -> web.StreamResponse:
    """Make the whole file before sending any of it, so that a failure is a page and never a short or wrong file."""
    kind, _, suffix = request.match_info["name"].partition(".")
    if not (caller := await signed_in(request)):
        then = LIST_PATH if kind == "requests" else "/"
        return await sign_in_page(request, then + query_string(filter_in(request)), session_ended())
    selection = await _selection(request, caller)
    if kind == "bundle":
        selection = Selection(selection.tenants, since=selection.since, until=selection.until)
    with tempfile.NamedTemporaryFile(prefix="dandyroll-download-") as file:
        faults = await ask_ledger(request, caller, rendering.write_download, selection, kind, suffix, Path(file.name))
        log_export(caller, request.match_info["name"], selection)
        name = f"{_file_stem(request, kind, selection)}{_warning(faults)}.{suffix}"
        reply = web.StreamResponse(headers=HEADERS | {"Content-Disposition": f'attachment; filename="{name}"'})
        reply.content_length = Path(file.name).stat().st_size
        with suppress(ConnectionError):  # the browser has left
            await reply.prepare(request)
            while chunk := await asyncio.to_thread(file.read, _CHUNK):
                await write(request, reply, chunk)
    return reply


def _file_stem(request: web.Request, kind: str, selection: Selection) -> str:
    """Name a download by its filter and its days, such as `dandyroll-report_support_2027-01-01_to_2027-01-31`."""
    asked = [(name, value) for name, value in filter_in(request) if name not in ("since", "until", "user")]
    values = "_".join(value for name, value in asked if kind != "bundle" or name == "tenant")
    slug, end = re.sub(r"[^\w.]+", "-", values, flags=re.ASCII)[:80], min(selection.until - 1e-3, time.time())
    parts = f"dandyroll-{kind}", slug, selection.since and utc(selection.since).date(), "to", utc(end).date()
    return "_".join(str(part) for part in parts if part)


def _warning(faults: list[Tampering]) -> str:
    """Return what a file's name must say of its seals, since a list has no room for that inside."""
    if not all(fault.acknowledged for fault in faults):
        return "_SEALS-BROKEN"
    return "_ACKNOWLEDGED-LOSS" if faults else ""
