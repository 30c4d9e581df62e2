"""Requests that generate nothing, and so need no mark and leave no record."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import balanced
from dandyroll_gateway.proxy.call import Call, occupying
from dandyroll_gateway.proxy.relay import BACKEND_FAILURES, cut_off, passed_on, timed_out
from dandyroll_gateway.vllm import fields as upstream


async def pass_through(call: Call[Any], own_fields: dict[str, Any]) -> web.Response:
    def choose() -> Backend | None:
        serving = call.gateway.fleet.serving(call.model, call.failed)
        return balanced(serving, call.affinity) if serving else None

    fields = upstream.tenant_fields(call.fields, call.ask, call.caller.name, call.model)
    fields.pop("vllm_xargs", None)
    body = msgspec.json.encode(fields | own_fields)
    estimate = len(body) // 4
    await call.admit(estimate)
    try:
        while True:
            backend = await call.find_backend(choose)
            with occupying(backend):
                async with asyncio.timeout(call.config.settings.timeouts.idle):
                    if response := await call.post(backend, body):
                        async with response:
                            call.used_tokens = estimate
                            return await passed_on(response)
    except TimeoutError:
        raise timed_out() from None
    except BACKEND_FAILURES:
        raise cut_off() from None
    finally:
        call.release(estimate)
