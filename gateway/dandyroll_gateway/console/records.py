"""The report, the list of requests behind each of its figures, and a request's receipt."""

import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import msgspec
from aiohttp import web
from multidict import MultiDict

from dandyroll_gateway.audit import service
from dandyroll_gateway.audit.query import MOST_LISTED, Paging, parse_paging
from dandyroll_gateway.audit.words import TERMS
from dandyroll_gateway.console import wording
from dandyroll_gateway.console.pages import for_auditors, page, redirect
from dandyroll_gateway.console.rendering import LIST_PATH, report_html
from dandyroll_gateway.gateway import GATEWAY, Gateway
from dandyroll_gateway.ledger.causes import OUTCOMES
from dandyroll_gateway.ledger.record import field_of, request_id_in, time_of
from dandyroll_gateway.ledger.selection import Selection
from dandyroll_gateway.routes.audit import ask_ledger, naming_mistakes, selection_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller

_PAGE_SIZE = 50
_CAUSES = {cause: "Yes" if cause == "detectable" else f"No: {TERMS[cause].name.lower()}" for cause in OUTCOMES}
_CAUSES["unchecked"] = "Not known"

routes = web.RouteTableDef()


def asked(request: web.Request) -> MultiDict[str]:
    """A form sends the fields that were left empty too."""
    return MultiDict((name, value) for name, value in request.query.items() if value)


def selected(request: web.Request, caller: Caller, *own: str) -> Selection:
    query = asked(request)
    return selection_of(request, caller, {name: query.getall(name) for name in query}, own)


@routes.get("/")
@routes.get("/console/engineers")
@for_auditors
async def overview(request: web.Request, caller: Caller) -> web.StreamResponse:
    values, full = _filter_values(request, caller), request.query.get("check") == "full"
    try:
        selection = selected(request, caller, "check")
    except ApiError as error:
        return await page(request, "Report", "overview.html", error.status, problem=str(error), **values)
    engineers_link = f"/console/engineers?{values['query_string']}" if request.path == "/" else None
    of_all = "tenant" not in values["query"]
    body = await ask_ledger(request, caller, report_html, selection, full, of_all, engineers_link)
    values |= {"body": body, "backends": list(_backends(request.app[GATEWAY], caller))}
    return await page(request, "Report", "overview.html", problem=None, **values)


def _backends(gateway: Gateway, caller: Caller) -> Iterator[dict[str, Any]]:
    """Those that could serve the caller's tenants, as this worker knows them. No other tenant's key is named."""
    tenants = caller.tenants.values()
    marks = {mark for tenant in tenants for policy in tenant.policies for mark in policy.marks or [None]}
    for backend in gateway.fleet.backends:
        models = [model for model in backend.models if any(tenant.allows(model) for tenant in tenants)]
        own = [mark for mark in marks if not mark or backend.settings.plugin or mark == backend.settings.watermark]
        if own and (models or not backend.models) and not backend.embeds_only:
            able = sum(map(backend.can_apply, own))
            yield {"name": backend.name, "models": models, "state": wording.backend_state(backend.up, able, len(own))}


@routes.get(LIST_PATH)
@for_auditors
async def requests(request: web.Request, caller: Caller) -> web.StreamResponse:
    values: dict[str, Any] = _filter_values(request, caller) | {"causes": _CAUSES, "wording": wording}
    try:
        selection = selected(request, caller, "after")
        with naming_mistakes():
            paging = parse_paging({"after": values["query"].getall("after", [])})._replace(limit=_PAGE_SIZE)
    except ApiError as error:
        return await page(request, "Requests", "requests.html", error.status, problem=str(error), **values)
    records, has_more = await ask_ledger(request, caller, service.records, selection, paging)
    next_query = has_more and f"{values['query_string']}&after={records[-1]['id']}:{records[-1]['choice']}"
    return await page(
        request, "Requests", "requests.html", problem=None, records=records, next_query=next_query, **values
    )


def _filter_values(request: web.Request, caller: Caller) -> dict[str, Any]:
    query = asked(request)
    filters = [(name, value) for name, value in query.items() if name not in ("after", "check")]
    return {"query": query, "query_string": urlencode(filters, errors="replace"), "tenants": list(caller.tenants)}


@routes.get("/console/receipt")
@for_auditors
async def find_receipt(request: web.Request, caller: Caller) -> web.StreamResponse:
    return redirect(f"{LIST_PATH}/{request_id_in(request.query.get('id', '').strip()) or 'unknown'}")


@routes.get(LIST_PATH + "/{id}")
@for_auditors
async def receipt(request: web.Request, caller: Caller) -> web.StreamResponse:
    if request_id := request_id_in(request.match_info["id"]):
        began = time_of(field_of(request_id, 0))
        moment = Selection(tuple(caller.tenants), since=began, until=math.nextafter(began, math.inf))
        listed, _ = await ask_ledger(request, caller, service.records, moment, Paging(MOST_LISTED, newest_first=False))
        if records := [record for record in listed if record["id"] == request_id]:
            return await page(request, "Receipt", "receipt.html", records=records, wording=wording, as_json=_as_json)
    raise ApiError(404, "receipt_not_found", "None of your tenants has a request with this id. It may have expired.")


def _as_json(record: dict[str, Any]) -> str:
    return msgspec.json.format(msgspec.json.encode(record)).decode()
