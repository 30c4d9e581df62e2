"""One try at one backend: send the request, bring the reply to the client, and say how it ended."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from dandyroll_engine.trail import PIECE_TOKENS
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.identity import pseudonym
from dandyroll_gateway.ledger.record import Ending
from dandyroll_gateway.outcome import Outcome
from dandyroll_gateway.proxy.admission import Call, Reservation
from dandyroll_gateway.proxy.large_replies import Method, tapped_elsewhere
from dandyroll_gateway.proxy.routing import Plan, our_fault
from dandyroll_gateway.proxy.splice import ClientStalledError, Splice
from dandyroll_gateway.proxy.transport import (
    EVENT_STREAM,
    EventStream,
    NotTakenError,
    joined,
    post,
    read_pieces,
    stopped,
    write,
)
from dandyroll_gateway.wire.body import PIECE
from dandyroll_gateway.wire.errors import ApiError, backend_error
from dandyroll_gateway.wire.filter import LARGE, UNREADABLE, LargeEventError, ResponseFilter


def outcome_of(
    call: Call,
    plan: Plan,
    backend: Backend,
    tap: ResponseFilter,
    interruption: Ending,
    first_chunk_at: float | None = None,
) -> Outcome:
    """`tap` has been closed."""
    count = max(call.choices, min(max(tap.buffers, default=0) + 1, call.config.settings.limits.choices))
    return Outcome(
        id=call.id,
        config=call.config,
        caller=call.caller,
        pseudonym=pseudonym(call.config, call.caller.name, plan.request.end_user or ""),
        api=plan.request.api,
        operation=plan.request.operation,
        model=call.model,
        workload=call.workload,
        stream=bool(plan.request.stream),
        max_tokens=plan.request.longest_reply,
        policy=plan.policy,
        decision=plan.decision,
        backend=backend.settings,
        tokenizer=backend.tokenizer(call.model),
        entropy=plan.entropy,
        choices=tuple([tap.buffers[index].ended() for index in range(count)]),
        has_ids=tap.has_ids,
        usage=tap.usage,
        failed=tap.failed,
        interruption=interruption,
        seconds=time.monotonic() - call.started,
        seconds_to_first_chunk=first_chunk_at and first_chunk_at - call.started,
    )


def tokens_to_charge(call: Call, plan: Plan, outcome: Outcome) -> int:
    """A client that cuts its stream has read up to a piece of the trail more than we have seen."""
    prompt_tokens = call.prompt_tokens if outcome.usage.prompt_tokens < 0 else outcome.usage.prompt_tokens
    used = prompt_tokens + outcome.completion_tokens
    if plan.capture.needs.side_channel and outcome.interruption == "client_left":
        used += sum(PIECE_TOKENS for choice in outcome.choices if choice.tokens and not choice.finish_reason)
    return used


log = logging.getLogger(__name__)

_BACKEND_FAILURES = (TimeoutError, aiohttp.ClientError, HttpProcessingError, *UNREADABLE)


class Relay:
    def __init__(
        self, http: web.Request, reservation: Reservation, call: Call, backend: Backend, headers: dict[str, str]
    ) -> None:
        self._http, self._reservation, self._call, self._backend, self._headers = (
            http,
            reservation,
            call,
            backend,
            headers,
        )
        self._gateway, self._idle = http.app[GATEWAY], call.config.settings.timeouts.idle
        self._response: aiohttp.ClientResponse | None = None

    async def run(self) -> web.StreamResponse:
        """Raises NotTakenError if the request may be sent again."""
        self._backend.in_flight += 1
        try:
            return await self._exchange()
        except _BACKEND_FAILURES as error:
            raise self._failed(error) from None
        finally:
            self._backend.in_flight -= 1
            if self._response:
                self._response.close()  # if the client left, this is what aborts the generation

    def outcome(self) -> Outcome | None:
        """None where there is nothing to record."""
        return None

    async def _exchange(self) -> web.StreamResponse:
        raise NotImplementedError

    async def _post(self, fields: dict[str, Any]) -> aiohttp.ClientResponse:
        path = self._call.request.backend_path or self._http.path
        async with asyncio.timeout(self._idle):
            self._response = await post(self._gateway.session, self._backend, path, fields, self._headers)
        return self._response

    async def _read(self, response: aiohttp.ClientResponse) -> list[bytes]:
        make_room = self._reservation.room(self._call.config.settings.limits.memory, _reply_too_large, held=PIECE)
        make_room(response.content_length or 0)
        return await read_pieces(response.content, make_room, self._idle, self._idle)

    def _failed(self, cause: Exception | None) -> ApiError:
        if self._gateway.session.closed:
            return stopped()
        if isinstance(cause, TimeoutError):
            error = ApiError(504, "backend_timeout", "The backend was silent for longer than `timeouts.idle`.")
        else:
            error = ApiError(502, "backend_failed", "The backend's reply was cut off or unreadable.")
        self._backend.suspect()
        fields = {"id": self._call.id, "backend": self._backend.name, "error": error.code}
        log.error("a backend failed during a request", extra={"fields": fields})
        return error


class PassingThrough(Relay):
    """For requests that generate nothing, and so need no mark and leave no record."""

    async def _exchange(self) -> web.StreamResponse:
        response = await self._post(self._call.fields | self._call.request.pass_through_fields())
        self._reservation.used_tokens = self._call.prompt_tokens
        return _passed_on(response, await joined(await self._read(response)))


class Generating(Relay):
    def __init__(
        self,
        http: web.Request,
        reservation: Reservation,
        call: Call,
        backend: Backend,
        headers: dict[str, str],
        plan: Plan,
    ) -> None:
        # vLLM puts this header's value in the reply's id, unless the client has named the reply itself.
        named = {} if plan.request.request_id else {"X-Request-Id": call.id}
        super().__init__(http, reservation, call, backend, headers | named | plan.headers)
        self._plan, self._tap = plan, ResponseFilter(plan.capture.needs)
        self._generated = True
        """Until the backend is known to have refused."""
        self._first_chunk_at: float | None = None
        self._stream = http.get(EVENT_STREAM)
        self._announcement: dict[str, str] = {"x-dandyroll-watermark": plan.decision.state}
        if plan.decision.warnings:
            self._announcement["x-dandyroll-warning"] = ", ".join(plan.decision.warnings.labels)
        if self._stream:  # which may begin before the backend has answered
            self._stream.reply.headers.update(self._announcement)

    async def _exchange(self) -> web.StreamResponse:
        request, capture = self._plan.request, self._plan.capture
        try:
            if prelude := request.prelude(self._call.fields):
                if (response := await self._post(prelude)).status != 200:
                    return await self._refusal(response)
                capture = capture._replace(prelude=await joined(await self._read(response)))
            if (response := await self._post(self._plan.fields)).status != 200:
                return await self._refusal(response)
        except NotTakenError:
            self._generated = False
            raise
        self._tap = request.response_filter(capture)
        self._log_warnings()
        return await (self._streamed(response, self._stream) if self._stream else self._whole(response))

    async def _refusal(self, response: aiohttp.ClientResponse) -> web.Response:
        self._generated = False
        body, plan = await joined(await self._read(response)), self._plan
        if cause := our_fault(self._call, plan, response.status, body[:PIECE]):
            raise NotTakenError(cause)
        if (mark := plan.decision.mark) and mark.key.encode() in body[:PIECE]:
            self._backend.suspect(mark.key)  # a plugin that has lost the key's file
        if self._stream and self._stream.reply.prepared:
            raise backend_error(response.status, body)
        return _passed_on(response, plan.request.backend_error_body(response.status, body))

    def _log_warnings(self) -> None:
        call, decision = self._call, self._plan.decision
        if decision.warnings:
            labels = decision.warnings.labels
            fields = {"id": call.id, "tenant": call.caller.name, "watermark": decision.state, "warnings": labels}
            log.warning("served with a warning", extra={"fields": fields})

    async def _whole(self, response: aiohttp.ClientResponse) -> web.Response:
        try:
            pieces = await self._read(response)
            large = sum(map(len, pieces)) > LARGE
            body = await self._tapped_elsewhere("whole", pieces) if large else self._tap.whole(b"".join(pieces))
        except ApiError:
            self._tap.failed = True
            raise
        return web.Response(body=body, content_type="application/json", headers=self._announcement)

    async def _streamed(self, response: aiohttp.ClientResponse, stream: EventStream) -> web.StreamResponse:
        cause = None
        with suppress(ConnectionError):  # the client left
            reply = await stream.begin()
            try:
                await self._splice(response, reply)
            except (*_BACKEND_FAILURES, ApiError) as error:
                cause = error
            if not self._tap.ended:  # a client would take a clean end for a complete reply
                await reply.write(self._tap.error_event(self._plan.request.error_event(self._failed(cause))))
        return stream.reply

    async def _splice(self, response: aiohttp.ClientResponse, reply: web.StreamResponse) -> None:
        splice = Splice(response, self._http, self._tap.feed)
        try:
            while True:
                try:
                    return await splice.run(self._idle)
                except LargeEventError as large:
                    await write(self._http, reply, await self._tapped_elsewhere("events", large.pieces))
        except ClientStalledError:
            self._gateway.metrics.count_error("client_timeout")
            raise
        finally:
            self._first_chunk_at = splice.first_chunk_at

    async def _tapped_elsewhere(self, method: Method, pieces: list[bytes]) -> bytes:
        return await tapped_elsewhere(self._gateway.taps, self._call.caller.name, self._tap, method, pieces)

    def _failed(self, cause: Exception | None) -> ApiError:
        self._tap.failed = True
        return super()._failed(cause)

    def outcome(self) -> Outcome | None:
        call, plan, tap, backend = self._call, self._plan, self._tap, self._backend
        with suppress(*UNREADABLE):  # then the record says that it is incomplete
            tap.close()
        if plan.capture.needs.side_channel and not (tap.has_ids or tap.failed):
            backend.lacks_side_channel()
        if tap.failed and plan.decision.mark:
            backend.suspect(plan.decision.mark.key)
        if not self._generated or (tap.ended and tap.failed and not tap.buffers):  # vLLM refuses a stream with an event
            return None
        outcome = outcome_of(call, plan, backend, tap, self._interruption(), self._first_chunk_at)
        self._reservation.used_tokens = tokens_to_charge(call, plan, outcome)
        return outcome

    def _interruption(self) -> Ending:
        if self._gateway.session.closed:
            return "gateway_stopped"
        return "backend_failed" if self._tap.failed or self._tap.ended else "client_left"


def _reply_too_large(limit: int) -> ApiError:
    return ApiError(502, "reply_too_large", f"The reply is larger than {limit:,} bytes. Stream it.")


def _passed_on(response: aiohttp.ClientResponse, body: bytes) -> web.Response:
    """With none of the backend's headers. An error that is not JSON gets the API's shape."""
    if response.content_type not in ("application/json", "text/event-stream"):
        status = response.status if response.status >= 400 else 502
        raise ApiError(status, "backend_error", "The backend's answer was not JSON.")
    return web.Response(status=response.status, body=body, content_type=response.content_type)
