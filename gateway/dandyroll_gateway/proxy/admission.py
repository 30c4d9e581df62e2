"""Admit a request within its tenant's limits, then read and parse its body."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, Self

import msgspec
from aiohttp import web

from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.record import MAX_WORKLOAD_BYTES
from dandyroll_gateway.proxy.transport import REPLY_HEADERS, REQUEST_ID, joined, read_pieces
from dandyroll_gateway.vllm.fields import tenant_fields
from dandyroll_gateway.wire.body import split_body
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.tenant import Limits

_OPEN_REQUEST_BYTES = 64_000
"""About what a request takes with no body. Counting it bounds their number too."""


class Reservation:
    """`async with` admits the request, or raises a 429."""

    def __init__(self, http: web.Request, caller: Caller, limits: Limits | None = None) -> None:
        self.caller, self.used_tokens = caller, 0
        self._http, self._gateway, self._tenant, self._limits = http, http.app[GATEWAY], caller.name, limits
        self._bytes = self._reserved_tokens = 0

    async def __aenter__(self) -> Self:
        self.hold(_OPEN_REQUEST_BYTES)
        try:
            if self._limits:
                self._http[REPLY_HEADERS].update(await self._gateway.limiter.admit(self._tenant, self._limits))
        except BaseException:
            self.hold(-self._bytes)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.hold(-self._bytes)
        if self._limits:
            self._gateway.limiter.release(self._tenant, self._reserved_tokens, self.used_tokens)

    def hold(self, size: int) -> None:
        held, limit = self._gateway.held_bytes, self._gateway.config.settings.limits.memory
        if size > 0 and held[self._tenant] + size > limit:
            message = f"Your open requests and unread replies would take more than {limit:,} bytes. Let some finish."
            raise ApiError(429, "too_much_in_flight", message, headers={"retry-after": "1"})
        held[self._tenant] += size
        self._bytes += size

    def room(self, limit: int, too_large: Callable[[int], ApiError], held: int = 0) -> Callable[[int], None]:
        """For a body that grows: a function that is told its size, and holds what that has beyond `held`."""

        def make_room(size: int) -> None:
            nonlocal held
            if size > limit:
                raise too_large(limit)
            if size > held:
                self.hold(size - held)
                held = size

        return make_room

    async def reserve_tokens(self, count: int) -> None:
        if self._limits and self._limits.tokens_per_minute:
            self._http[REPLY_HEADERS].update(await self._gateway.limiter.reserve(self._tenant, self._limits, count))
            self._reserved_tokens = count

    async def read_body(self, limit: int) -> bytes:
        """What the client declares is held at once, so that an upload which cannot fit is refused before it is sent."""
        timeouts, make_room = self._gateway.config.settings.timeouts, self.room(limit, _body_too_large)
        make_room(self._http.content_length or 0)
        try:
            return await joined(await read_pieces(self._http.content, make_room, timeouts.stall, timeouts.idle))
        except TimeoutError:
            message = "The body did not arrive in time."
            raise ApiError(408, "client_timeout", message, headers={"Connection": "close"}) from None


def _body_too_large(limit: int) -> ApiError:
    return ApiError(413, "body_too_large", f"The body is larger than {limit:,} bytes.")


_AFFINITY_BYTES = 512
_LONGEST_REPLY = 10**7


class Call(msgspec.Struct, frozen=True):
    id: str
    started: float
    config: Config
    """As it was when the request came."""
    caller: Caller
    model: str
    workload: str | None
    request: ModelRequest
    fields: dict[str, Any]
    """All that the client sent, fit to be sent on for this tenant."""
    choices: int
    prompt_tokens: int
    """An estimate."""

    @property
    def most_tokens(self) -> int:
        longest = generation.longest_reply if (generation := self.request.generation) else 0
        return self.prompt_tokens + min(max(longest or 0, 0), _LONGEST_REPLY) * self.choices

    @property
    def affinity(self) -> bytes:
        prompt = next((self.fields[name] for name in self.request.prompt_fields if name in self.fields), b"")
        return self.caller.name.encode() + memoryview(prompt)[:_AFFINITY_BYTES]

    def check(self, *, can_record: bool) -> None:
        if self.choices > (most := self.config.settings.limits.choices):
            message = f"`n` times the number of prompts may be at most {most}."
            raise ApiError(400, "too_many_choices", message, param="n")
        if generation := self.request.generation:
            generation.check()
            if not can_record:
                message = "The audit record cannot be stored at present, so nothing is served."
                raise ApiError(503, "audit_unavailable", message)


async def parse(http: web.Request, api: type[ModelRequest], reservation: Reservation) -> Call:
    gateway, caller, started = http.app[GATEWAY], reservation.caller, time.monotonic()
    config, workload = gateway.config, _workload(http)
    data = await reservation.read_body(config.settings.limits.body)
    read = partial(read_request, api, data, caller.name)
    request, fields, choices, tokens = await asyncio.to_thread(read) if len(data) > api.quick_bytes else read()
    model = request.model or await _only_model(gateway.fleet, caller)
    if not caller.tenant.allows(model):
        raise model_not_found()
    fields["model"] = model
    return Call(http[REQUEST_ID], started, config, caller, model, workload, request, fields, choices, tokens)


def read_request(api: type[ModelRequest], data: bytes, tenant: str) -> tuple[ModelRequest, dict[str, Any], int, int]:
    """The last four fields of a `Call`."""
    request = api.read((body := api.for_the_backend(split_body(data))).fields)
    return request, tenant_fields(body, request, tenant), request.choices(body.fields), body.estimated_tokens


def _workload(http: web.Request) -> str | None:
    if not (label := http.headers.get("x-dandyroll-workload")):
        return None
    if len(encoded := label.encode(errors="replace")) > MAX_WORKLOAD_BYTES:
        raise ApiError(400, "invalid_value", f"x-dandyroll-workload may have {MAX_WORKLOAD_BYTES} bytes.")
    return encoded.decode()


async def _only_model(fleet: Fleet, caller: Caller) -> str:
    match [model for model in await fleet.known_models() if caller.tenant.allows(model)]:
        case [model]:
            return model
    raise ApiError(400, "missing_model", "Name a model; GET /v1/models lists them.", param="model")


def model_not_found() -> ApiError:
    return ApiError(404, "model_not_found", "There is no such model, or you may not use it.", param="model")
