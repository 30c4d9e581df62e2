"""A prompt goes to a backend as the gateway would send it, and its reply is judged as the gateway would judge it.

Nothing is stored, and no limit of the tenant's is used up.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import httpx
import msgspec

from dandyroll_gateway.apis import APIS
from dandyroll_gateway.apis.request import GenerationRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.compare.prompts import CompareError, Prompt
from dandyroll_gateway.ledger.record import Status, new_request_id
from dandyroll_gateway.proxy.admission import Call, read_request
from dandyroll_gateway.proxy.relay import outcome_of
from dandyroll_gateway.proxy.routing import Plan, plan_for, route
from dandyroll_gateway.recorder import records_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.tap import UNREADABLE
from dandyroll_gateway.wire.track import Choice
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.decision import Decision
from dandyroll_policies.tenant import Policy

_SECONDS_FOR_A_REPLY = 1800


class RefusedError(Exception):
    """The policy or the backend does not take this request, and would not on another try."""


class Reply(NamedTuple):
    choice: Choice
    status: Status
    decision: Decision
    has_ids: bool

    @property
    def text(self) -> str:
        """The answer, or else the reasoning and the tools' arguments."""
        return self.choice.text or self.choice.all_text.strip()


class Asker:
    def __init__(self, config: Config, tenant: str, fleet: Fleet, clients: dict[Backend, httpx.AsyncClient]) -> None:
        self.config, self.fleet, self._clients = config, fleet, clients
        self._caller = Caller("compare", {tenant: config.tenants[tenant]}, True, False)

    async def ask(self, model: str, prompt: Prompt, policy: Policy) -> Reply:
        try:
            call, request = self._call(model, prompt)
            backend, mark = await route(self.fleet, call, policy, [])
            plan = plan_for(call, request, policy, backend, mark, [])
        except ApiError as error:
            raise (RefusedError if error.status < 500 else CompareError)(str(error)) from None
        plan = plan._replace(audit=plan.audit._replace(needs=plan.audit.needs._replace(prompt=True, text=True)))
        tap = request.tap(plan.audit)
        try:
            tap.whole(await self._post(backend, prompt.path, plan))
            tap.close()
        except (*UNREADABLE, ApiError):
            raise CompareError(f"{backend.name} sent a reply that cannot be read") from None
        outcome = outcome_of(call, plan, backend, tap, "other")
        return Reply(outcome.choices[0], records_of(outcome)[0].facts.status, plan.decision, tap.has_ids)

    def _call(self, model: str, prompt: Prompt) -> tuple[Call, GenerationRequest]:
        try:
            data = msgspec.json.encode(prompt.body | {"model": model})
        except UnicodeEncodeError:
            raise RefusedError("it holds half of a surrogate pair, which is no text") from None
        read = read_request(APIS[prompt.path], data, self._caller.name)
        call = Call(new_request_id(), time.monotonic(), self.config, self._caller, model, None, *read)
        request = call.request
        assert isinstance(request, GenerationRequest)
        request.check()
        return call, request

    async def _post(self, backend: Backend, path: str, plan: Plan) -> bytes:
        """The backend's own message is left out, as that may quote the prompt."""
        headers = plan.headers | {"Content-Type": "application/json"}
        backend.in_flight += 1
        try:
            response = await self._clients[backend].post(
                path, content=msgspec.json.encode(plan.fields), headers=headers
            )
        except httpx.HTTPError as error:
            raise CompareError(f"{backend.name} did not answer ({type(error).__name__})") from None
        finally:
            backend.in_flight -= 1
        if not response.is_success:
            kind = RefusedError if response.status_code in (400, 404, 413, 422) else CompareError
            raise kind(f"{backend.name} answered {path} with status {response.status_code}")
        return response.content


@asynccontextmanager
async def asker_for(config: Config, tenant: str) -> AsyncIterator[Asker]:
    """Once the backends have been probed. They stay watched, as behind the gateway."""
    fleet = Fleet()
    async with AsyncExitStack() as stack:
        fleet.adopt(config)
        stack.push_async_callback(fleet.close)
        timeout = httpx.Timeout(_SECONDS_FOR_A_REPLY, connect=10)
        clients = {
            backend: await stack.enter_async_context(httpx.AsyncClient(**backend.access.httpx_options, timeout=timeout))
            for backend in fleet.backends
        }
        while not fleet.examined:
            await asyncio.sleep(0.05)
        yield Asker(config, tenant, fleet, clients)
