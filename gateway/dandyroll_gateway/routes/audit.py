"""Reports, lists of records and receipts over HTTP, and who may read which."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from dandyroll_gateway.audit import service
from dandyroll_gateway.audit.listing import Record, as_csv, receipt_in_redis
from dandyroll_gateway.audit.query import FILTERS, PAGING, QueryError, parse_filters, parse_paging, scope_of
from dandyroll_gateway.audit.render import MEDIA_TYPES
from dandyroll_gateway.gateway import GATEWAY, authenticate
from dandyroll_gateway.identity import pseudonym
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.record import field_of, request_id_in, time_of
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage.connection import FAILURES, connect
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import TENANT_NAME_PATTERN, Caller

Result = TypeVar("Result")

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

_RECEIPT_PATIENCE = 2.0
"""Seconds to wait for a recent request's record, which is written just after its reply, perhaps by another replica."""

log = logging.getLogger(__name__)
routes = web.RouteTableDef()
_connect = lru_cache(maxsize=1)(connect)


@routes.get("/v1/audit")
async def audit(request: web.Request) -> web.Response:
    caller = await authenticate(request)
    selection = selection_of(request, caller, _parameters(request), ("format", "check"))
    shape = _choice(request, "format", ("json", "table", "csv", "html"))
    full = _choice(request, "check", ("quick", "full")) == "full"
    body = await ask_ledger(request, caller, service.rendered_report, selection, full, shape)
    log_export(caller, f"report.{shape}", selection)
    return web.Response(body=body, content_type=MEDIA_TYPES[shape], charset="utf-8", headers=_HEADERS)


@routes.get("/v1/records")
async def records(request: web.Request) -> web.Response:
    caller, parameters = await authenticate(request), _parameters(request)
    selection = selection_of(request, caller, parameters, ("format", *PAGING))
    shape, paging = _choice(request, "format", ("json", "csv")), parse_paging(parameters)
    data, has_more, *_, tampering = await ask_ledger(request, caller, service.records, selection, paging)
    log_export(caller, f"records.{shape}", selection)
    last_id = f"{data[-1]['id']}:{data[-1]['choice']}" if data else None
    listed = {"object": "list", "data": data, "has_more": has_more, "last_id": last_id, "tampering": tampering}
    known = sum(bool(found.acknowledged) for found in tampering)
    headers = _HEADERS | {"x-dandyroll-tampering": f"unacknowledged={len(tampering) - known}, acknowledged={known}"}
    if has_more and last_id:
        headers["link"] = f'<{request.rel_url.update_query(after=last_id)}>; rel="next"'
    body = as_csv(data) if shape == "csv" else msgspec.json.encode(listed)
    return web.Response(body=body, content_type=MEDIA_TYPES[shape], charset="utf-8", headers=headers)


@routes.get("/v1/receipts/{id}")
async def receipt(request: web.Request) -> web.Response:
    caller, request_id = await authenticate(request), request_id_in(request.match_info["id"])
    choices = await _find_receipt(request, caller, request_id) if request_id else []
    if not choices:
        how = "Use the reply's id or x-request-id header, once the reply has ended."
        raise ApiError(404, "receipt_not_found", f"You have no receipt with this id. {how}")
    body = msgspec.json.encode({"object": "receipt", "id": request_id, **choices[0], "records": choices})
    return web.Response(body=body, content_type="application/json")


async def _find_receipt(request: web.Request, caller: Caller, request_id: str) -> list[Record]:
    """Return a request's records from Redis, or by a job if they may be archived, a removed tenant's, or too many."""
    gateway, age = request.app[GATEWAY], time.time() - time_of(field_of(request_id, 0))

    def read() -> list[Record] | None:
        client, keys = _connect(gateway.redis_url, timeout=2), signing.trusted_keys(gateway.config.folder / "keys")
        found = (receipt_in_redis(client, keys, name, request_id, scores=caller.may_audit) for name in caller.tenants)
        return next((choices for choices in found if choices != []), [])

    deadline = time.monotonic() + (_RECEIPT_PATIENCE if age < 3600 else 0)
    try:
        while (choices := await asyncio.to_thread(read)) == [] and time.monotonic() < deadline:
            await asyncio.sleep(0.04)
    except (*FAILURES, signing.SigningError):
        raise ApiError(503, "ledger_unavailable", "Records cannot be read at present. None is lost.") from None
    is_whole = choices and len(choices) >= choices[0]["choices"]
    if choices is None or (not is_whole and (gateway.config.settings.archive or caller.all_tenants)):
        return await ask_ledger(request, caller, service.receipt, tenants_of(caller), request_id, caller.may_audit)
    return choices


async def ask_ledger(request: web.Request, caller: Caller, job: Callable[..., Result], *arguments: Any) -> Result:
    """Run `job(source, *arguments)` in another process, so that streams do not wait for it."""
    gateway = request.app[GATEWAY]
    source = service.Source.of(gateway.config, gateway.redis_url)
    try:
        return await gateway.jobs.run(caller.name, job, source, *arguments)
    except service.LedgerError as error:
        raise error.refusal from None


def tenants_of(caller: Caller) -> tuple[str, ...]:
    """Return the caller's tenant names. For an auditor of all it is empty, which selects removed tenants too."""
    return () if caller.all_tenants else tuple(caller.tenants)


def _parameters(request: web.Request) -> dict[str, list[str]]:
    return {name: request.query.getall(name) for name in request.query}


def selection_of(
    request: web.Request, caller: Caller, parameters: dict[str, list[str]], others: Sequence[str]
) -> Selection:
    """Parse the filters, within the caller's tenants. `others` are the allowed parameters that are not filters."""
    if not caller.may_audit:
        raise ApiError(403, "auditor_key_required", "The audit needs an auditor's token.")
    if parameters.keys() - {*others, *FILTERS}:  # a misspelt filter must not pass for a report of everything
        raise ApiError(400, "unknown_parameter", f"The parameters are {', '.join((*others, *FILTERS))}.")
    tenants = parameters.get("tenant") or tenants_of(caller)
    allowed = partial(re.fullmatch, TENANT_NAME_PATTERN) if caller.all_tenants else caller.tenants.__contains__
    if not (tenants or caller.all_tenants) or not all(map(allowed, tenants)):
        raise ApiError(403, "other_tenant", "An auditor's token sees its own tenants only.", param="tenant")
    pseudonym_of = partial(pseudonym, request.app[GATEWAY].config)
    return parse_filters({**parameters, "tenant": tenants}, pseudonym_of, caller.tenants)


def _choice(request: web.Request, name: str, choices: Sequence[str]) -> str:
    """Return the parameter's value, which must be one of the `choices`. The first is the default."""
    if (chosen := request.query.get(name, choices[0]).lower()) not in choices:
        raise QueryError(name, f"expected one of {', '.join(choices)}")
    return chosen


def log_export(caller: Caller, what: str, selection: Selection) -> None:
    """Log who was given which records. Of the other filters it names only the kinds, since a value may be a user."""
    scope = scope_of(selection)
    fields = {
        "caller": caller.token_name or None,
        "export": what,
        "tenants": list(scope.tenants) or "all",
        "since": scope.since and scope.since.isoformat(),
        "until": scope.until and scope.until.isoformat(),
        "filters": [name for name, values in scope.names.items() if values and name != "tenant"],
    }
    log.info("export", extra={"fields": fields})
