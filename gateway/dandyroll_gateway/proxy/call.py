"""A request, parsed."""

import asyncio
import time
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from dandyroll_gateway.apis.request import ModelRequest
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.ledger.record import MAX_WORKLOAD_BYTES
from dandyroll_gateway.proxy.admission import Ticket
from dandyroll_gateway.proxy.gateway import GATEWAY
from dandyroll_gateway.proxy.transfer import REQUEST_ID
from dandyroll_gateway.vllm.fields import tenant_fields
from dandyroll_gateway.wire.body import split_body
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config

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


async def parse(http: web.Request, api: type[ModelRequest], ticket: Ticket) -> Call:
    gateway, caller, started = http.app[GATEWAY], ticket.caller, time.monotonic()
    config, workload = gateway.config, _workload(http)
    data = await ticket.read_body(config.settings.limits.body)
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
