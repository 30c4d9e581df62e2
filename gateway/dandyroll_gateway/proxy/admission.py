"""Admit a request within its tenant's limits, then read and parse its body."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Self
from urllib.parse import quote

import msgspec
from aiohttp import web

from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.record import MAX_WORKLOAD_BYTES
from dandyroll_gateway.proxy.fields import tenant_fields
from dandyroll_gateway.proxy.transport import Downstream, Headers, joined, read_pieces
from dandyroll_gateway.wire.body import split_body
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.tenant import Limits

_OPEN_REQUEST_BYTES = 64_000
"""Roughly the memory of a request with no body. Counting it also bounds the number of open requests."""
_AFFINITY_BYTES, _LONGEST_REPLY, _LONGEST_IGNORED_HEADER = 512, 10**7, 1000


class Reservation:
    """A request's share of its tenant's memory and rate limits. `async with` takes it, or raises a 429."""

    def __init__(self, http: web.Request, caller: Caller, limits: Limits | None = None) -> None:
        self.caller = caller
        self.limit_headers: Headers = {}
        """What was left of the limits at admission."""
        self._http, self._gateway, self._tenant, self._limits = http, http.app[GATEWAY], caller.name, limits
        self._bytes = self._reserved_tokens = self._used_tokens = 0

    async def __aenter__(self) -> Self:
        self.hold(_OPEN_REQUEST_BYTES)
        try:
            if self._limits:
                self.limit_headers = await self._gateway.limiter.admit(self._tenant, self._limits)
        except BaseException:
            self.hold(-self._bytes)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.hold(-self._bytes)
        if self._limits:
            self._gateway.limiter.release(self._tenant, self._reserved_tokens, self._used_tokens)

    def hold(self, size: int) -> None:
        """Count this many more bytes against the tenant's memory, or raise a 429."""
        held, limit = self._gateway.held_bytes, self._gateway.config.settings.limits.memory
        if size > 0 and held[self._tenant] + size > limit:
            message = f"Your open requests and unread replies would take more than {limit:,} bytes. Let some finish."
            raise ApiError(429, "too_much_in_flight", message, headers={"retry-after": "1"})
        held[self._tenant] += size
        self._bytes += size

    def room(self, limit: int, too_large: Callable[[int], ApiError], held: int = 0) -> Callable[[int], None]:
        """Return a function to call with a growing body's size. It holds all bytes beyond the first `held`."""

        def make_room(size: int) -> None:
            nonlocal held
            if size > limit:
                raise too_large(limit)
            if size > held:
                self.hold(size - held)
                held = size

        return make_room

    async def read_body(self, limit: int) -> bytes:
        """Read the request's body. Its declared size is held first, so that one that cannot fit is refused unread."""
        timeouts, make_room = self._gateway.config.settings.timeouts, self.room(limit, _body_too_large)
        make_room(self._http.content_length or 0)
        try:
            return await joined(await read_pieces(self._http.content, make_room, timeouts.stall, timeouts.idle))
        except TimeoutError:
            message = "The body did not arrive in time."
            raise ApiError(408, "client_timeout", message, headers={"Connection": "close"}) from None

    async def reserve_tokens(self, count: int) -> Headers:
        """Reserve the most tokens that the request may use. Returns the rate-limit headers, or raises a 429."""
        if not (self._limits and self._limits.tokens_per_minute):
            return {}
        headers = await self._gateway.limiter.reserve(self._tenant, self._limits, count)
        self._reserved_tokens = count
        return headers

    def charge(self, tokens: int) -> None:
        """Set how many tokens the request really used. They replace the reserved ones on exit."""
        self._used_tokens = tokens


class Call(msgspec.Struct, frozen=True):
    """A parsed request, with its caller and the config as it was when the request came."""

    id: str
    started: float
    config: Config
    caller: Caller
    model: str
    workload: str | None
    request: ModelRequest
    fields: dict[str, Any]
    """The body's fields, with cache and session names made the tenant's own."""
    choices: int
    prompt_tokens: int
    """An estimate from the body's size."""
    ignored: tuple[str, ...]
    """What the client sent that does not reach the model."""

    @property
    def most_tokens(self) -> int:
        longest = generation.longest_reply if (generation := self.request.generation) else 0
        return self.prompt_tokens + min(max(longest or 0, 0), _LONGEST_REPLY) * self.choices

    @property
    def affinity(self) -> bytes:
        """The start of the prompt, by which requests that share a cached prefix go to the same backend."""
        prompt = next((self.fields[name] for name in self.request.prompt_fields if name in self.fields), b"")
        return self.caller.name.encode() + memoryview(prompt)[:_AFFINITY_BYTES]

    @property
    def ignored_header(self) -> Headers:
        return {"x-dandyroll-ignored": ", ".join(map(quote, self.ignored))[:_LONGEST_IGNORED_HEADER]}

    def check(self, *, can_record: bool) -> None:
        """Refuse a request that is too large to judge, that its API rules out, or that could not be recorded."""
        if self.choices > (most := self.config.settings.limits.choices):
            message = f"`n` times the number of prompts may be at most {most}."
            raise ApiError(400, "too_many_choices", message, param="n")
        if generation := self.request.generation:
            generation.check()
            if not can_record:
                message = "The audit record cannot be stored at present, so nothing is served."
                raise ApiError(503, "audit_unavailable", message)


async def parse(client: Downstream, reservation: Reservation) -> Call:
    """Read the body and the few fields of it that the gateway needs. The prompt stays bytes."""
    gateway, api, caller, started = client.gateway, client.api, reservation.caller, time.monotonic()
    config, workload = gateway.config, _workload(caller.workload or client.http.headers.get("x-dandyroll-workload"))
    data = await reservation.read_body(config.settings.limits.body)
    read = partial(read_request, api, data, caller.name)
    request, fields, choices, tokens, ignored = await asyncio.to_thread(read) if len(data) > api.quick_bytes else read()
    model = request.model or await _only_model(gateway.fleet, caller)
    if not caller.tenant.allows(model):
        raise model_not_found()
    fields["model"] = model
    return Call(client.id, started, config, caller, model, workload, request, fields, choices, tokens, ignored)


def read_request(
    api: type[ModelRequest], data: bytes, tenant: str
) -> tuple[ModelRequest, dict[str, Any], int, int, tuple[str, ...]]:
    """Parse a body into the last five fields of a `Call`."""
    request = api.read((body := api.for_the_backend(split_body(data))).fields)
    fields = tenant_fields(body, request, tenant)
    return request, fields, request.choices(body.fields), body.estimated_tokens, body.ignored


def _workload(label: str | None) -> str | None:
    if not label:
        return None
    if len(encoded := label.encode(errors="replace")) > MAX_WORKLOAD_BYTES:
        raise ApiError(400, "invalid_value", f"The workload header may have {MAX_WORKLOAD_BYTES} bytes.")
    return encoded.decode()


async def _only_model(fleet: Fleet, caller: Caller) -> str:
    match [model for model in await fleet.known_models() if caller.tenant.allows(model)]:
        case [model]:
            return model
    raise ApiError(400, "missing_model", "Name a model; GET /v1/models lists them.", param="model")


def _body_too_large(limit: int) -> ApiError:
    return ApiError(413, "body_too_large", f"The body is larger than {limit:,} bytes.")


def model_not_found() -> ApiError:
    return ApiError(404, "model_not_found", "There is no such model, or you may not use it.", param="model")
