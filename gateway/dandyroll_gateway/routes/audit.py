"""The audit over HTTP, for an auditor key and its tenant only."""

from collections import Counter

from aiohttp import web

from dandyroll_gateway.audit.build import build_report
from dandyroll_gateway.audit.formats import MEDIA_TYPES, render
from dandyroll_gateway.audit.query import QueryError, parse_selection
from dandyroll_gateway.ledger.connection import FAILURES, connect
from dandyroll_gateway.ledger.reader import Reader, Selection
from dandyroll_gateway.ledger.record import UnknownVersionError
from dandyroll_gateway.proxy.authentication import authenticate
from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.wire.errors import ApiError

MAX_AT_ONCE = 4
"""Reports of one tenant, since all tenants share the workers."""

_PARAMETERS = ("format", "tenant", "model", "key", "workload", "since", "until")

routes = web.RouteTableDef()
_running: Counter[str] = Counter()


@routes.get("/v1/audit")
async def audit(request: web.Request) -> web.Response:
    gateway = request.app[GATEWAY]
    caller = await authenticate(request)
    if not caller.may_audit:
        raise ApiError(403, "auditor_key_required", "The audit needs an auditor key.")
    selection, shape = _parse(request, caller.name)
    if _running[caller.name] >= MAX_AT_ONCE:
        problem = f"{MAX_AT_ONCE} reports of this tenant are already under way."
        raise ApiError(429, "too_many_reports", problem, headers={"retry-after": "5"})
    _running[caller.name] += 1
    try:
        body = await gateway.jobs.run(caller.name, _report, gateway.redis_url, selection, shape)
    finally:
        _running[caller.name] -= 1
    if isinstance(body, tuple):
        raise ApiError(*body)
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return web.Response(body=body, content_type=MEDIA_TYPES[shape], charset="utf-8", headers=headers)


def _parse(request: web.Request, tenant: str) -> tuple[Selection, str]:
    query = request.query
    if set(query) - set(_PARAMETERS):  # a misspelt filter must not pass for a report of everything
        raise ApiError(400, "unknown_parameter", f"The parameters are {', '.join(_PARAMETERS)}.")
    if set(query.getall("tenant", [])) - {tenant}:
        raise ApiError(403, "other_tenant", "An auditor key sees its own tenant only.", param="tenant")
    if (shape := query.get("format", "json").lower()) not in MEDIA_TYPES:
        raise ApiError(400, "invalid_value", f"format: expected one of {', '.join(MEDIA_TYPES)}.", param="format")
    models, keys, workloads = (query.getall(name, []) for name in ("model", "key", "workload"))
    try:
        return parse_selection([tenant], models, keys, workloads, query.get("since"), query.get("until")), shape
    except QueryError as error:
        raise ApiError(400, "invalid_value", f"{error.parameter}: {error}.", param=error.parameter) from None


def _report(redis_url: str, selection: Selection, shape: str) -> bytes | tuple[int, str, str]:
    """Runs in a worker. An error comes back as ApiError's arguments, which unlike the error survive pickling."""
    try:
        with connect(redis_url) as client:
            return render(build_report(Reader(client, selection)), shape)
    except UnknownVersionError as error:
        return 500, "unknown_record_version", f"The audit stopped: {error}."
    except FAILURES:
        return 503, "ledger_unavailable", "The records cannot be read at the moment."
