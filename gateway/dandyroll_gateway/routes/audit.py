"""Reports, records and receipts for those who may read them, and the public key for anyone."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from dandyroll_gateway.audit import service
from dandyroll_gateway.audit.listing import Record, as_csv, receipt_in_redis
from dandyroll_gateway.audit.query import FILTERS, PAGING, Parameters, QueryError, parse_filters, parse_paging, scope_of
from dandyroll_gateway.audit.render import MEDIA_TYPES
from dandyroll_gateway.audit.service import LedgerError, Source
from dandyroll_gateway.gateway import GATEWAY, authenticate
from dandyroll_gateway.identity import pseudonym
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.connection import FAILURES, Client, connect
from dandyroll_gateway.ledger.record import field_of, request_id_in, time_of
from dandyroll_gateway.ledger.selection import Selection
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import TENANT_NAME_PATTERN, Caller

Result = TypeVar("Result")

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

_RECEIPT_PATIENCE = 2.0
"""Seconds to wait for a recent request's record, which is written just after its reply, perhaps by another replica."""

log = logging.getLogger(__name__)
routes = web.RouteTableDef()


@routes.get("/v1/audit")
async def audit(request: web.Request) -> web.Response:
    caller, parameters, selection = await _read_query(request, ("check",))
    shape = _choice(parameters, "format", ("json", *(shape for shape in MEDIA_TYPES if shape != "json")))
    full = _choice(parameters, "check", ("quick", "full")) == "full"
    body = await ask_ledger(request, caller, service.rendered_report, selection, full, shape)
    log_export(caller, f"report.{shape}", selection)
    return web.Response(body=body, content_type=MEDIA_TYPES[shape], charset="utf-8", headers=_HEADERS)


@routes.get("/v1/records")
async def records(request: web.Request) -> web.Response:
    caller, parameters, selection = await _read_query(request, PAGING)
    shape = _choice(parameters, "format", ("json", "csv"))
    with naming_mistakes():
        paging = parse_paging(parameters)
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


@routes.get("/v1/watermark/public-key")
async def public_key(request: web.Request) -> web.Response:
    try:
        keys = signing.trusted_keys(request.app[GATEWAY].config.folder / "keys")
    except signing.SigningError:
        keys = {}
    if not keys:
        raise ApiError(501, "no_signing_key", f"this gateway has no Ed25519 key in keys/{signing.PRIVATE_FILE}")
    return web.Response(body=signing.public_pem(keys), content_type="application/x-pem-file")


async def ask_ledger(request: web.Request, caller: Caller, job: Callable[..., Result], *arguments: Any) -> Result:
    """Runs `job(source, *arguments)` in another process, so that streams do not wait for it."""
    gateway = request.app[GATEWAY]
    with naming_mistakes():
        return await gateway.jobs.run(caller.name, job, Source.of(gateway.config, gateway.redis_url), *arguments)


def log_export(caller: Caller, what: str, selection: Selection) -> None:
    """Logs who was given which records. Of the other filters it names only the kinds, since a value may be a user."""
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


async def _read_query(request: web.Request, others: Sequence[str]) -> tuple[Caller, Parameters, Selection]:
    caller, parameters = await authenticate(request), {name: request.query.getall(name) for name in request.query}
    return caller, parameters, selection_of(request, caller, parameters, ("format", *others))


def _choice(parameters: Parameters, name: str, choices: Sequence[str]) -> str:
    """The parameter's value, which must be one of the `choices`. The first is the default."""
    if (chosen := parameters.get(name, choices)[0].lower()) not in choices:
        raise ApiError(400, "invalid_value", f"{name}: expected one of {', '.join(choices)}.", param=name)
    return chosen


def selection_of(request: web.Request, caller: Caller, parameters: Parameters, others: Sequence[str]) -> Selection:
    """The records asked for, within the caller's tenants. `others` are the allowed parameters that are not filters.

    An auditor of all tenants gets those that the ledger knows, so also one whose file has been removed.
    """
    if not caller.may_audit:
        raise ApiError(403, "auditor_key_required", "The audit needs an auditor's token.")
    if parameters.keys() - {*others, *FILTERS}:  # a misspelt filter must not pass for a report of everything
        raise ApiError(400, "unknown_parameter", f"The parameters are {', '.join((*others, *FILTERS))}.")
    tenants = parameters.get("tenant") or ([] if caller.all_tenants else list(caller.tenants))
    allowed = partial(re.fullmatch, TENANT_NAME_PATTERN) if caller.all_tenants else caller.tenants.__contains__
    if not (tenants or caller.all_tenants) or not all(map(allowed, tenants)):
        raise ApiError(403, "other_tenant", "An auditor's token sees its own tenants only.", param="tenant")
    with naming_mistakes():
        pseudonym_of = partial(pseudonym, request.app[GATEWAY].config)
        return parse_filters({**parameters, "tenant": tenants}, pseudonym_of, list(caller.tenants))


@contextmanager
def naming_mistakes() -> Iterator[None]:
    """Turns a mistake in a query, or a failure of the ledger, into the API's error."""
    try:
        yield
    except QueryError as error:
        raise ApiError(400, "invalid_value", f"{error.parameter}: {error}.", param=error.parameter) from None
    except LedgerError as error:
        raise ApiError(*error.args[:3]) from None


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
    """A request's records. Most are a look-up in Redis; a job reads the archive, a busy minute or a removed tenant."""
    gateway, age = request.app[GATEWAY], time.time() - time_of(field_of(request_id, 0))

    def read() -> list[Record] | None:
        client, keys = _client_of(gateway.redis_url), signing.trusted_keys(gateway.config.folder / "keys")
        found = (receipt_in_redis(client, keys, name, request_id, scores=caller.may_audit) for name in caller.tenants)
        return next((choices for choices in found if choices != []), [])

    deadline = time.monotonic() + _RECEIPT_PATIENCE * (age < 3600)
    try:
        while (choices := await asyncio.to_thread(read)) == [] and time.monotonic() < deadline:
            await asyncio.sleep(0.04)
    except (*FAILURES, signing.SigningError):
        raise ApiError(503, "ledger_unavailable", "Records cannot be read at present. None is lost.") from None
    is_whole = choices and len(choices) >= choices[0]["choices"]
    if choices is None or (not is_whole and (gateway.config.settings.archive or caller.all_tenants)):
        tenants = [] if caller.all_tenants else list(caller.tenants)
        return await ask_ledger(request, caller, service.receipt, tenants, request_id, caller.may_audit)
    return choices


@lru_cache(maxsize=1)
def _client_of(url: str) -> Client:
    return connect(url, timeout=2)
