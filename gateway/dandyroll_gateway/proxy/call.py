"""A request that has been authenticated and read."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import aiohttp
from aiohttp import web

from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import PATIENCE
from dandyroll_gateway.ledger.record import MAX_WORKLOAD_BYTES, new_request_id
from dandyroll_gateway.proxy.gateway import GATEWAY, Gateway
from dandyroll_gateway.wire.ask import Kind, read_ask
from dandyroll_gateway.wire.body import Fields, split_fields
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config

Chosen = TypeVar("Chosen")

REQUEST_ID = web.RequestKey("request_id", str)
REPLY_HEADERS = web.RequestKey("reply_headers", dict[str, str])

_AFFINITY_BYTES = 512
_ATTEMPTS = 3


@dataclass(slots=True)
class Call(Generic[Kind]):
    request: web.Request
    gateway: Gateway
    config: Config
    caller: Caller
    fields: Fields
    ask: Kind
    model: str
    choices: int
    started: float
    failed: list[Backend] = field(default_factory=list)
    """Backends that did not take it."""
    upstream_headers: dict[str, str] = field(default_factory=dict)
    overloaded: bool = False
    used_tokens: int | None = None

    @property
    def id(self) -> str:
        return self.request[REQUEST_ID]

    @property
    def reply_headers(self) -> dict[str, str]:
        return self.request[REPLY_HEADERS]

    @property
    def affinity(self) -> bytes:
        return self.caller.name.encode() + memoryview(self.fields.get(self.ask.prompt_field, b""))[:_AFFINITY_BYTES]

    @property
    def estimated_prompt_tokens(self) -> int:
        return (self.request.content_length or 0) // 4

    @property
    def workload(self) -> str | None:
        label = self.request.headers.get("x-dandyroll-workload")
        return label.encode(errors="replace")[:MAX_WORKLOAD_BYTES].decode(errors="ignore") if label else None

    async def find_backend(self, choose: Callable[[], Chosen | None]) -> Chosen:
        fleet, deadline = self.gateway.fleet, time.monotonic() + PATIENCE
        while len(self.failed) < _ATTEMPTS:
            if chosen := choose():
                return chosen
            if fleet.examined or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.05)  # a probe is under way
        if self.overloaded:
            raise ApiError(503, "server_is_overloaded", "The backends for this model are overloaded.")
        if self.failed:
            raise ApiError(502, "backend_unreachable", "No backend for this model answered.")
        if self.model not in fleet.models and all(backend.models for backend in fleet.backends):
            raise model_not_found()
        if not fleet.serving(self.model):
            raise ApiError(503, "no_backend", "No backend that serves this model is up.")
        message = (
            "No backend for this model can apply your watermark policy, so the request was not served. "
            "`dandyroll check` shows the operator why."
        )
        lasting = fleet.examined and all(backend.up for backend in fleet.backends)
        raise ApiError(503, "no_backend_for_policy", message, headers={"x-should-retry": "false"} if lasting else {})

    async def post(self, backend: Backend, body: bytes) -> aiohttp.ClientResponse | None:
        """None if the backend did not take the request. Nothing has gone to the client, so another may."""
        url, headers = backend.url_of(self.request.path), backend.headers | self.upstream_headers
        # A pooled connection can die just as it is reused, so a dropped one gets a second try.
        for _ in range(2):
            if self.gateway.session.closed:
                raise stopped()
            try:
                response = await self.gateway.session.post(
                    url, data=body, headers=headers, ssl=backend.tls, allow_redirects=False
                )
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                break
            except aiohttp.ClientError:
                continue
            if response.status not in (401, 502, 503) and response.status // 100 != 3:
                return response
            self.overloaded |= response.status == 503
            response.close()
            break
        backend.suspect()
        self.failed.append(backend)
        return None

    async def admit(self, estimate: int) -> None:
        if self.choices > (most := self.config.settings.limits.choices):
            raise ApiError(
                400, "too_many_choices", f"`n` times the number of prompts may be at most {most}.", param="n"
            )
        if limits := self.caller.tenant.limits:
            self.reply_headers.update(await self.gateway.limiter.admit(self.caller.name, limits, estimate))

    def release(self, estimate: int) -> None:
        if self.caller.tenant.limits:
            self.gateway.limiter.release(self.caller.name, estimate, self.used_tokens or 0)


def stopped() -> ApiError:
    return ApiError(503, "gateway_stopped", "The gateway shut down before the reply was complete.")


def model_not_found() -> ApiError:
    return ApiError(404, "model_not_found", "There is no such model, or you may not use it.", param="model")


def begin(request: web.Request) -> None:
    request[REQUEST_ID] = request_id = new_request_id()
    request[REPLY_HEADERS] = {"x-request-id": request_id}


async def read_body(request: web.Request) -> bytes:
    limit = request.app[GATEWAY].config.settings.limits.body
    try:
        if (request.content_length or 0) <= limit:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    raise ApiError(413, "body_too_large", f"The body is larger than {limit:,} bytes.")


async def read_call(request: web.Request, kind: type[Kind]) -> Call[Kind]:
    started, gateway = time.monotonic(), request.app[GATEWAY]
    config, caller = gateway.config, gateway.caller(request)
    if not caller.may_generate:
        raise ApiError(403, "auditor_key", "An auditor key reads records; it cannot call a model.")
    fields = split_fields(await read_body(request))
    ask = read_ask(kind, fields)
    model = ask.model or await _only_model(gateway, caller)
    if not caller.tenant.allows(model):
        raise model_not_found()
    return Call(request, gateway, config, caller, fields, ask, model, ask.choices(fields), started)


async def _only_model(gateway: Gateway, caller: Caller) -> str:
    match [model for model in await gateway.fleet.known_models() if caller.tenant.allows(model)]:
        case [model]:
            return model
    raise ApiError(400, "missing_model", "Name a model; GET /v1/models lists them.", param="model")


@contextmanager
def occupying(backend: Backend) -> Iterator[None]:
    backend.in_flight += 1
    try:
        yield
    finally:
        backend.in_flight -= 1
