"""Admit a request within its tenant's limits, then read and parse its body."""

import asyncio
import hashlib
import time
from functools import partial
from typing import Self
from urllib.parse import quote

from aiohttp import StreamReader, web
from msgspec.structs import replace

from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.call import Call
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.records.record import MAX_WORKLOAD_BYTES
from dandyroll_gateway.proxy.transport import Downstream, Headers, Upstream, joined
from dandyroll_gateway.wire.body import PIECE, Json, with_prefixed_uuids
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.tenant import Limits

FORBIDDEN_FIELDS = ("kv_transfer_params", "ec_transfer_params")
"""These can swap the prompt for another, or make the engine connect to an address of the caller's choice."""

_OPEN_REQUEST_BYTES = 64_000
"""Roughly the memory of a request with no body. Counting it also bounds the number of open requests."""
_LONGEST_REPLY, _LONGEST_IGNORED_HEADER = 10**7, 1000


class Reservation:
    """A request's share of its tenant's memory and rate limits. `async with` takes it, or raises a 429."""

    def __init__(self, http: web.Request, caller: Caller, limits: Limits | None = None) -> None:
        self.caller = caller
        self.limit_headers: Headers = {}
        """What was left of the limits at admission."""
        self.used_tokens = 0
        """The tokens to charge. On exit they replace the reserved tokens."""
        self._http, self._gateway, self._tenant, self._limits = http, http.app[GATEWAY], caller.name, limits
        self._settings = self._gateway.config.settings
        self._bytes = self._reserved_tokens = 0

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
            self._gateway.limiter.release(self._tenant, self._reserved_tokens, self.used_tokens)

    async def reserve_tokens(self, count: int) -> Headers:
        """Reserve the most tokens that the request may use. Returns the rate-limit headers, or raises a 429."""
        if not (self._limits and self._limits.tokens_per_minute):
            return {}
        headers = await self._gateway.limiter.reserve(self._tenant, self._limits, count)
        self._reserved_tokens = count
        return headers

    async def read_body(self, limit: int) -> bytes:
        """Read the request's body, of at most `limit` bytes."""
        declared, pause = self._http.content_length or 0, self._settings.timeouts.stall
        try:
            return await joined(await self._read(self._http.content, declared, limit, pause))
        except OverflowError:
            raise ApiError(413, "body_too_large", f"The body is larger than {limit:,} bytes.") from None
        except TimeoutError:
            message = "The body did not arrive in time."
            raise ApiError(408, "client_timeout", message, headers={"Connection": "close"}) from None

    async def read_reply(self, upstream: Upstream) -> list[bytes]:
        """Read a backend's whole reply. Its first PIECE bytes count against no limit. Raises TimeoutError."""
        declared, limit = int(upstream.headers.get("Content-Length", 0)), self._settings.limits.memory
        try:
            return await self._read(upstream.content, declared, limit, self._settings.timeouts.idle, held=PIECE)
        except OverflowError:
            raise ApiError(502, "reply_too_large", f"The reply is larger than {limit:,} bytes. Stream it.") from None

    async def _read(self, content: StreamReader, declared: int, limit: int, pause: float, held: int = 0) -> list[bytes]:
        """Read a body and hold its memory. The declared size is held first, so one that cannot fit is never read."""
        pieces, size, deadline = list[bytes](), 0, time.monotonic() + self._settings.timeouts.idle
        while True:
            if (needed := max(size, declared)) > limit:
                raise OverflowError
            if needed > held:
                self.hold(needed - held)
                held = needed
            if content.at_eof():
                return pieces
            if not (piece := content.read_nowait()):
                async with asyncio.timeout(min(pause, deadline - time.monotonic())):
                    piece = await content.readany()
            elif size > PIECE:  # a compressed body unpacks without ever waiting
                await asyncio.sleep(0)
            pieces.append(piece)
            size += len(piece)

    def hold(self, size: int) -> None:
        """Count this many more bytes against the tenant's memory, or raise a 429."""
        held, limit = self._gateway.held_bytes, self._settings.limits.memory
        if size > 0 and held[self._tenant] + size > limit:
            message = f"Your open requests and unread replies would take more than {limit:,} bytes. Let some finish."
            raise ApiError(429, "too_much_in_flight", message, headers={"retry-after": "1"})
        held[self._tenant] += size
        self._bytes += size


async def parse(client: Downstream, reservation: Reservation) -> Call:
    """Read the body and the few fields of it that the gateway needs. The prompt stays bytes."""
    gateway, api, caller, started = client.gateway, client.api, reservation.caller, time.monotonic()
    config, workload = gateway.config, _workload(caller.workload or client.http.headers.get("x-dandyroll-workload"))
    data = await reservation.read_body(config.settings.limits.body)
    read = partial(read_call, api, data, client.id, started, config, caller, workload)
    call = await asyncio.to_thread(read) if len(data) > api.quick_bytes else read()
    if not call.model:
        model = await _only_model(gateway.fleet, caller)
        call = replace(call, model=model, fields=call.fields | {"model": model})
    if not caller.tenant.allows(call.model):
        raise model_not_found()
    if call.ignored:
        client.headers["x-dandyroll-ignored"] = ", ".join(map(quote, call.ignored))[:_LONGEST_IGNORED_HEADER]
    return call


def read_call(
    api: type[ModelRequest], data: bytes, id: str, started: float, config: Config, caller: Caller, workload: str | None
) -> Call:
    """Parse a body, and make every name under which vLLM caches something the tenant's own. No I/O."""
    body, tenant = api.backend_body(data), caller.name
    request = api.read(body.fields)
    salt = hashlib.blake2s(f"{tenant}/{request.cache_salt or ''}".encode(), digest_size=16).hexdigest()
    fields: Json = body.fields | {"model": request.model, "cache_salt": salt}
    for name in (*FORBIDDEN_FIELDS, "vllm_xargs"):
        fields.pop(name, None)
    if request.session_id:
        fields["session_id"] = f"{tenant}/{request.session_id}"
    if body.shape.uuids:  # vLLM caches a picture under its `uuid`, with no salt
        for name in fields.keys() & api.prompt_fields:
            fields[name] = with_prefixed_uuids(fields[name], f"{tenant}/")
    model, choices, tokens = request.model or "", request.choices(body.fields), body.shape.text_bytes // 4
    return Call(id, started, config, caller, model, workload, request, fields, choices, tokens, body.ignored)


def refuse_if_unservable(call: Call, *, can_record: bool) -> None:
    """Refuse a request that is too large to judge, that its API rules out, or that could not be recorded."""
    if call.choices > (most := call.config.settings.limits.choices):
        raise ApiError(400, "too_many_choices", f"`n` times the number of prompts may be at most {most}.", param="n")
    if generation := call.request.generation:
        generation.check()
        if not can_record:
            message = "The audit record cannot be stored at present, so nothing is served."
            raise ApiError(503, "audit_unavailable", message)


def most_tokens(call: Call) -> int:
    """Return the most tokens that a call may use, prompt included."""
    longest = generation.longest_reply if (generation := call.request.generation) else 0
    return call.prompt_tokens + min(max(longest or 0, 0), _LONGEST_REPLY) * call.choices


def model_not_found() -> ApiError:
    return ApiError(404, "model_not_found", "There is no such model, or you may not use it.", param="model")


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
