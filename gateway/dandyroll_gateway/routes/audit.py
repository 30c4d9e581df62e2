"""Reports, records and receipts for those who may read them, and the public key for anyone."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from dandyroll_gateway.audit import answers, service
from dandyroll_gateway.audit.formats import MEDIA_TYPES
from dandyroll_gateway.audit.listing import Record, receipt_in_redis
from dandyroll_gateway.audit.query import FILTERS, PAGING, Parameters, QueryError, parse_filters, parse_paging
from dandyroll_gateway.audit.service import LedgerError, Source
from dandyroll_gateway.gateway import GATEWAY, authenticate
from dandyroll_gateway.identity import pseudonym
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.book import MovedError
from dandyroll_gateway.ledger.connection import FAILURES, Client, connect
from dandyroll_gateway.ledger.record import field_of, request_id_in, time_of
from dandyroll_gateway.ledger.selection import Selection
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


_PATIENCE = 2.0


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
    gateway, age = request.app[GATEWAY], time.time() - time_of(field_of(request_id, 0))

    def read() -> list[Record]:
        client = _reader(gateway.redis_url)
        found = (receipt_in_redis(client, tenant, request_id, scores=caller.may_audit) for tenant in caller.tenants)
        return next(filter(None, found), [])

    # A record is written just after its reply, perhaps by another replica.
    deadline = time.monotonic() + _PATIENCE * (age < 3600)
    try:
        while not (choices := await asyncio.to_thread(read)) and time.monotonic() < deadline:
            await asyncio.sleep(0.04)
    except (*FAILURES, MovedError):
        raise ApiError(503, "ledger_unavailable", "Records cannot be read at present. None is lost.") from None
    if gateway.config.settings.archive and (not choices or len(choices) < choices[0]["choices"]):
        return await ask_ledger(request, caller, service.receipt, list(caller.tenants), request_id, caller.may_audit)
    return choices


@lru_cache(maxsize=1)
def _reader(url: str) -> Client:
    return connect(url, timeout=2)
