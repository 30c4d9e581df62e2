"""One attempt at one backend: send the request, pass the reply through its filter, and return what happened."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from dandyroll_engine.side_channel import PIECE_TOKENS
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.identity import pseudonym
from dandyroll_gateway.ledger.record import Ending
from dandyroll_gateway.outcome import Outcome
from dandyroll_gateway.proxy.admission import Call, Reservation
from dandyroll_gateway.proxy.routing import Plan
from dandyroll_gateway.proxy.splice import ClientStalledError, Splice
from dandyroll_gateway.proxy.transport import (
    Cause,
    Downstream,
    Headers,
    NotTakenError,
    Reply,
    Upstream,
    joined,
    post,
    read_pieces,
    write,
)
from dandyroll_gateway.wire.body import PIECE, encode_in_pieces
from dandyroll_gateway.wire.errors import ApiError, backend_error
from dandyroll_gateway.wire.filter import LARGE, UNREADABLE, LargeEventError, ResponseFilter

_BACKEND_FAILURES = (TimeoutError, aiohttp.ClientError, HttpProcessingError, *UNREADABLE)

_Method = Literal["whole", "events"]


class Result(msgspec.Struct, frozen=True):
    """What came of one attempt. With none of the first four, the reply was streamed."""

    reply: Reply | None
    error: Exception | None
    """To be raised for the client."""
    retry: Cause | None
    cancelled: bool
    """The client left, or the worker is stopping."""

    outcome: Outcome | None
    """What to record. None if nothing was generated."""
    tokens: int
    """To count against the tenant's limit."""

    fault: str | None
    """The error code, if the backend broke off or fell silent."""
    suspected_key: str | None
    """A key that the backend may have lost."""
    lacks_side_channel: bool


class Relay:
    """Used once. Its only effects are on the two connections and on the reservation's memory."""

    def __init__(
        self, client: Downstream, reservation: Reservation, call: Call, backend: Backend, headers: Headers
    ) -> None:
        self._client, self._call, self._backend, self._headers = client, call, backend, headers
        self._reservation, self._session = reservation, client.gateway.session
        self._idle = call.config.settings.timeouts.idle
        self._response: Upstream | None = None
        self._filter: ResponseFilter | None = None
        self._refused = self._failed = self._key_refused = False
        self._fault: str | None = None
        self._first_chunk_at: float | None = None

    async def run(self, plan: Plan | None) -> Result:
        """Without a plan the request generates nothing, and is passed through."""
        error: Exception | None = None
        reply, retry, cancelled = None, None, False
        self._backend.in_flight += 1
        try:
            reply = await (self._generate(plan) if plan else self._pass_through())
        except NotTakenError as not_taken:
            self._refused = True
            error, retry = (_stopped(), None) if self._session.closed else (None, not_taken.cause)
        except asyncio.CancelledError:
            cancelled = True
        except _BACKEND_FAILURES as failure:
            error = self._backend_failed(failure)
        except Exception as other:
            error = other
        finally:
            self._backend.in_flight -= 1
            if self._response:
                self._response.close()
        return self._result(plan, reply, error, retry, cancelled)

    async def _pass_through(self) -> Reply:
        response = await self._post(self._call.fields | self._call.request.pass_through_fields())
        return _passed_on(response, await joined(await self._read(response)))

    async def _generate(self, plan: Plan) -> Reply | None:
        request, capture = plan.request, plan.capture
        self._headers = self._headers | plan.headers
        if prelude := request.prelude(self._call.fields):
            if (response := await self._post(prelude)).status != 200:
                return await self._refusal(plan, response)
            capture = capture._replace(prelude=await joined(await self._read(response)))
        if (response := await self._post(plan.fields)).status != 200:
            return await self._refusal(plan, response)
        self._filter = request.response_filter(capture)
        if request.stream:
            await self._stream(response, self._filter)
            return None
        return await self._whole(response, self._filter)

    async def _whole(self, response: Upstream, filter: ResponseFilter) -> Reply:
        try:
            pieces = await self._read(response)
            if sum(map(len, pieces)) > LARGE:
                filter, body = await self._filter_in_a_process(filter, "whole", pieces)
            else:
                body = filter.whole(b"".join(pieces))
        except ApiError:  # it is too large to hold
            self._failed = True
            raise
        if filter.failed:
            raise self._backend_failed(None)
        return Reply(200, body)

    async def _stream(self, response: Upstream, filter: ResponseFilter) -> None:
        http, cause = self._client.http, None
        with suppress(ConnectionError):  # the client left
            stream = await self._client.begin_stream()
            try:
                while pieces := await self._splice(response, filter):
                    filter, events = await self._filter_in_a_process(filter, "events", pieces)
                    await write(http, stream, events)
            except (*_BACKEND_FAILURES, ApiError) as error:
                cause = error
            if not filter.ended:  # a client would take a clean end for a complete reply
                await stream.write(filter.error_event(self._client.api.error_event(self._backend_failed(cause))))

    async def _splice(self, response: Upstream, filter: ResponseFilter) -> list[bytes]:
        """Stream to the end, or up to an event that is too large to filter here. Returns that event's pieces."""
        splice = Splice(response, self._client.http, filter.feed)
        try:
            await splice.run(self._idle)
        except LargeEventError as large:
            return large.pieces
        except ClientStalledError:
            self._client.gateway.metrics.count_error("client_timeout")
            raise
        finally:
            self._first_chunk_at = self._first_chunk_at or splice.first_chunk_at
        return []

    async def _filter_in_a_process(
        self, filter: ResponseFilter, method: _Method, pieces: list[bytes]
    ) -> tuple[ResponseFilter, bytes]:
        """Return the filter's new state and its output. The bytes go both ways in a file that exists only in memory."""
        with os.fdopen(os.memfd_create("reply"), "r+b") as file:
            await asyncio.to_thread(file.writelines, pieces)
            file.flush()
            pieces.clear()
            path, jobs = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"), self._client.gateway.jobs
            self._filter = await jobs.run_for_reply(self._call.caller.name, _filter_file, filter, method, path)
            return self._filter, await asyncio.to_thread(path.read_bytes)

    async def _refusal(self, plan: Plan, response: Upstream) -> Reply:
        self._refused = True
        body, mark = await joined(await self._read(response)), plan.decision.mark
        if plan.may_have_caused(response.status, body[:PIECE]):
            raise NotTakenError("logprobs")
        self._key_refused = mark is not None and mark.key.encode() in body[:PIECE]
        self._client.stop_keep_alive()
        if self._client.stream is not None:
            raise backend_error(response.status, body)
        return _passed_on(response, plan.request.backend_error_body(response.status, body))

    async def _post(self, fields: dict[str, Any]) -> Upstream:
        if self._response:  # that of the prelude
            self._response.close()
        target = self._backend.target(self._call.request.backend_path or self._client.http.path)
        async with asyncio.timeout(self._idle):
            self._response = await post(self._session, target, encode_in_pieces(fields), self._headers)
        return self._response

    async def _read(self, response: Upstream) -> list[bytes]:
        make_room = self._reservation.room(self._call.config.settings.limits.memory, _reply_too_large, held=PIECE)
        make_room(int(response.headers.get("Content-Length", 0)))
        return await read_pieces(response.content, make_room, self._idle, self._idle)

    def _backend_failed(self, cause: Exception | None) -> ApiError:
        """Note that the reply broke off, and return the error for the client."""
        self._failed = True
        if self._session.closed:
            return _stopped()
        if isinstance(cause, TimeoutError):
            error = ApiError(504, "backend_timeout", "The backend was silent for longer than `timeouts.idle`.")
        else:
            error = ApiError(502, "backend_failed", "The backend's reply was cut off or unreadable.")
        self._fault = error.code
        return error

    def _result(
        self, plan: Plan | None, reply: Reply | None, error: Exception | None, retry: Cause | None, cancelled: bool
    ) -> Result:
        call = self._call
        if not plan:
            tokens = call.prompt_tokens if self._response else 0
            return Result(reply, error, retry, cancelled, None, tokens, self._fault, None, False)

        filter, mark = self._filter or ResponseFilter(plan.capture.needs), plan.decision.mark
        with suppress(*UNREADABLE):  # then the record says that it is incomplete
            filter.close()
        failed = self._failed or filter.failed
        suspected_key = mark.key if mark and (failed or self._key_refused) else None
        lacks_side_channel = plan.capture.needs.side_channel and not (filter.has_ids or failed)

        outcome, tokens = None, 0
        # vLLM can also refuse a stream with status 200 and an error event.
        if not (self._refused or (filter.ended and filter.failed and not filter.buffers)):
            ending: Ending = "backend_failed" if failed or filter.ended else "client_left"
            ending = "gateway_stopped" if self._session.closed else ending
            outcome = outcome_of(call, plan, self._backend, filter, ending, self._first_chunk_at, failed)
            tokens = _tokens_to_charge(call, plan, outcome)
        return Result(reply, error, retry, cancelled, outcome, tokens, self._fault, suspected_key, lacks_side_channel)


def outcome_of(
    call: Call,
    plan: Plan,
    backend: Backend,
    filter: ResponseFilter,
    interruption: Ending,
    first_chunk_at: float | None = None,
    failed: bool = False,
) -> Outcome:
    """Sum up a request whose filter has been closed."""
    request, caller = plan.request, call.caller
    count = max(call.choices, min(max(filter.buffers, default=0) + 1, call.config.settings.limits.choices))
    return Outcome(
        id=call.id,
        config=call.config,
        caller=caller,
        pseudonym=pseudonym(call.config, caller.name, caller.user or request.end_user or ""),
        api=request.api,
        operation=request.operation,
        model=call.model,
        workload=call.workload,
        stream=bool(request.stream),
        max_tokens=request.longest_reply,
        policy=plan.policy,
        decision=plan.decision,
        backend=backend.settings,
        tokenizer=backend.tokenizer(call.model),
        entropy=plan.entropy,
        choices=tuple([filter.buffers[index].choice() for index in range(count)]),
        has_ids=filter.has_ids,
        usage=filter.usage,
        failed=failed,
        interruption=interruption,
        seconds=time.monotonic() - call.started,
        seconds_to_first_chunk=first_chunk_at and first_chunk_at - call.started,
    )


def _tokens_to_charge(call: Call, plan: Plan, outcome: Outcome) -> int:
    prompt_tokens = call.prompt_tokens if outcome.usage.prompt_tokens < 0 else outcome.usage.prompt_tokens
    used = prompt_tokens + outcome.completion_tokens
    if plan.capture.needs.side_channel and outcome.interruption == "client_left":
        # The side channel lags the text, so the client may have read up to a piece more than we have counted.
        used += sum(PIECE_TOKENS for choice in outcome.choices if choice.tokens and not choice.finish_reason)
    return used


def _filter_file(filter: ResponseFilter, method: _Method, path: Path) -> ResponseFilter:
    path.write_bytes(getattr(filter, method)(_taken(path)))
    return filter


def _taken(path: Path) -> bytes:
    data = path.read_bytes()
    os.truncate(path, 0)
    return data


def _passed_on(response: Upstream, body: bytes) -> Reply:
    """A backend's reply without its headers. One that is not JSON becomes an error in the API's shape."""
    content_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if content_type not in ("application/json", "text/event-stream"):
        status = response.status if response.status >= 400 else 502
        raise ApiError(status, "backend_error", "The backend's answer was not JSON.")
    return Reply(response.status, body, content_type)


def _reply_too_large(limit: int) -> ApiError:
    return ApiError(502, "reply_too_large", f"The reply is larger than {limit:,} bytes. Stream it.")


def _stopped() -> ApiError:
    return ApiError(503, "gateway_stopped", "The gateway shut down before the reply was complete.")
