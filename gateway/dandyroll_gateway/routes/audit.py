"""Reports and lists of records, for an auditor and their tenants only; and the public key, for anyone."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from dandyroll_gateway.audit import answers
from dandyroll_gateway.audit.formats import MEDIA_TYPES
from dandyroll_gateway.audit.query import FILTERS, PAGING, Parameters, QueryError, parse_filters, parse_paging
from dandyroll_gateway.audit.service import LedgerError, Source
from dandyroll_gateway.identity.pseudonyms import pseudonym
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.selection import Selection
from dandyroll_gateway.proxy.authentication import authenticate
from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller

Result = TypeVar("Result")

MAX_AT_ONCE = 4
"""Reports of one tenant, since all tenants share the workers."""

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

routes = web.RouteTableDef()
_running: Counter[str] = Counter()


@routes.get("/v1/audit")
async def audit(request: web.Request) -> web.Response:
    caller, parameters, selection = await _question(request, ("check",))
    shape = _choice(parameters, "format", ("json", *(shape for shape in MEDIA_TYPES if shape != "json")))
    full = _choice(parameters, "check", ("quick", "full")) == "full"
    if _running[caller.name] >= MAX_AT_ONCE:
        problem = f"{MAX_AT_ONCE} reports of this tenant are already under way."
        raise ApiError(429, "too_many_reports", problem, headers={"retry-after": "5"})
    _running[caller.name] += 1
    try:
        body = await ask_ledger(request, caller, answers.report, selection, full, shape)
    finally:
        _running[caller.name] -= 1
    return web.Response(body=body, content_type=MEDIA_TYPES[shape], charset="utf-8", headers=_HEADERS)


@routes.get("/v1/records")
async def records(request: web.Request) -> web.Response:
    caller, parameters, selection = await _question(request, PAGING)
    shape = _choice(parameters, "format", ("json", "csv"))
    with naming_mistakes():
        paging = parse_paging(parameters)
    body, following = await ask_ledger(request, caller, answers.records, selection, paging, shape)
    link = {"link": f'<{request.rel_url.update_query(after=following)}>; rel="next"'} if following else {}
    return web.Response(body=body, content_type=MEDIA_TYPES[shape], charset="utf-8", headers=_HEADERS | link)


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
    """In another process, where `job` gets the ledger's Source and these arguments."""
    gateway = request.app[GATEWAY]
    with naming_mistakes():
        return await gateway.jobs.run(caller.name, job, Source.of(gateway.config, gateway.redis_url), *arguments)


async def _question(request: web.Request, others: Sequence[str]) -> tuple[Caller, Parameters, Selection]:
    caller, parameters = await authenticate(request), {name: request.query.getall(name) for name in request.query}
    return caller, parameters, selection_of(request, caller, parameters, ("format", *others))


def _choice(parameters: Parameters, name: str, choices: Sequence[str]) -> str:
    """The first of the `choices` is the default."""
    if (chosen := parameters.get(name, choices)[0].lower()) not in choices:
        raise ApiError(400, "invalid_value", f"{name}: expected one of {', '.join(choices)}.", param=name)
    return chosen


def selection_of(request: web.Request, caller: Caller, parameters: Parameters, others: Sequence[str]) -> Selection:
    """Within the caller's tenants. `others` are the parameters that are allowed and no filters."""
    if not caller.may_audit:
        raise ApiError(403, "auditor_key_required", "The audit needs an auditor's token.")
    if parameters.keys() - {*others, *FILTERS}:  # a misspelt filter must not pass for a report of everything
        raise ApiError(400, "unknown_parameter", f"The parameters are {', '.join((*others, *FILTERS))}.")
    tenants = parameters.get("tenant") or list(caller.tenants)
    if not tenants or set(tenants) - caller.tenants.keys():
        raise ApiError(403, "other_tenant", "An auditor's token sees its own tenants only.", param="tenant")
    with naming_mistakes():
        return parse_filters({**parameters, "tenant": tenants}, partial(pseudonym, request.app[GATEWAY].config), ())


@contextmanager
def naming_mistakes() -> Iterator[None]:
    try:
        yield
    except QueryError as error:
        raise ApiError(400, "invalid_value", f"{error.parameter}: {error}.", param=error.parameter) from None
    except LedgerError as error:
        raise ApiError(*error.args[:3]) from None
