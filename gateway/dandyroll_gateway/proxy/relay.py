"""One attempt at one backend: send the request, and pass the reply through its filter to the client."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from dandyroll_engine.side_channel import PIECE_TOKENS
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.call import Call, Outcome, Plan, outcome_of
from dandyroll_gateway.ledger.records.record import Ending
from dandyroll_gateway.proxy.admission import Reservation
from dandyroll_gateway.proxy.splice import ClientStalledError, Splice
from dandyroll_gateway.proxy.transport import Downstream, NotTakenError, Upstream, joined, post, write
from dandyroll_gateway.wire.body import PIECE, Json, encode_in_pieces
from dandyroll_gateway.wire.errors import ApiError, backend_error
from dandyroll_gateway.wire.filter import LARGE, UNREADABLE, LargeEventError, ResponseFilter

_BACKEND_FAILURES = (TimeoutError, aiohttp.ClientError, HttpProcessingError, *UNREADABLE)


class RelayResult(NamedTuple):
    """What came of one attempt, however it ended."""

    outcome: Outcome | None
    """What to record. None if nothing was generated."""
    tokens: int
    """To count against the tenant's limit."""
    fault: str | None
    """The error code, if the backend broke off or fell silent."""
    suspected_key: str | None = None
    """A key that the backend may have lost."""


class Relay:
    """Used once: `run`, then `result`. Without a plan the request generates nothing, and is passed through."""

    def __init__(
        self, client: Downstream, reservation: Reservation, call: Call, backend: Backend, plan: Plan | None
    ) -> None:
        self._client, self._reservation, self._call, self._backend = client, reservation, call, backend
        self._plan, self._headers = plan, client.trace_headers | (plan.headers if plan else {})
        self._session, self._idle = client.gateway.session, call.config.settings.timeouts.idle
        self._upstream: Upstream | None = None
        self._filter: ResponseFilter | None = None
        self._refused = False
        """No reply began, so there is nothing to record."""
        self._failed = False
        """The reply broke off or was unreadable."""
        self._dropped = False
        """The reply did not fit the tenant's memory, or our process that filtered it died. The backend is sound."""
        self._key_refused = False
        """The backend's error names the key."""
        self._fault: str | None = None
        self._first_chunk_at = 0.0

    async def run(self) -> web.StreamResponse:
        """Return the client's response; a stream has been written by then. Raises ApiError or NotTakenError."""
        self._backend.in_flight += 1
        try:
            if self._plan:
                return await self._generate(self._plan)
            upstream = await self._post(self._call.fields | self._call.request.pass_through_fields)
            return self._passed_on(upstream, await self._read(upstream))
        except NotTakenError:
            self._refused = True
            if self._session.closed:
                raise _stopped() from None
            raise
        except _BACKEND_FAILURES as failure:
            raise self._backend_failed(isinstance(failure, TimeoutError)) from None
        finally:
            self._backend.in_flight -= 1
            if self._upstream:
                self._upstream.close()

    def result(self) -> RelayResult:
        """Close the filter and sum up the attempt, also where the client left or the backend broke off."""
        call, plan = self._call, self._plan
        if not plan:
            return RelayResult(None, call.prompt_tokens if self._upstream else 0, self._fault)
        filter, mark = self._filter or ResponseFilter(plan.capture), plan.decision.mark
        with suppress(*UNREADABLE):  # then the record says that it is incomplete
            filter.close()
        # vLLM can also refuse a stream with status 200 and an error event.
        refused = self._refused or (filter.ended and filter.failed and not filter.choices)
        filter.failed |= self._failed
        suspected_key = mark.key if mark and (filter.failed or self._key_refused) else None
        if refused:
            return RelayResult(None, 0, self._fault, suspected_key)
        ending: Ending = "backend_failed" if filter.failed or filter.ended else "client_left"
        ending = "gateway_stopped" if self._session.closed else "other" if self._dropped else ending
        outcome = outcome_of(call, plan, self._backend, filter, ending, self._first_chunk_at)
        return RelayResult(outcome, _tokens_to_charge(outcome), self._fault, suspected_key)

    async def _generate(self, plan: Plan) -> web.StreamResponse:
        request, capture = plan.request, plan.capture
        if prelude := request.prelude(self._call.fields):
            if (upstream := await self._post(prelude)).status != 200:
                return await self._refusal(plan, upstream)
            capture = capture._replace(prelude=await self._read(upstream))
        if (upstream := await self._post(plan.fields)).status != 200:
            return await self._refusal(plan, upstream)
        self._filter = request.response_filter(capture)
        if request.stream:
            return await self._stream(upstream, self._filter)
        return await self._whole(upstream, self._filter)

    async def _whole(self, upstream: Upstream, filter: ResponseFilter) -> web.StreamResponse:
        try:
            pieces = await self._reservation.read_reply(upstream)
            if sum(map(len, pieces)) > LARGE:
                filter, body = await self._filter_in_a_process(filter, pieces, whole=True)
            else:
                body = filter.whole(b"".join(pieces))
        except ApiError:
            self._dropped = True
            raise
        if filter.failed:
            raise self._backend_failed()
        return self._client.response(200, body)

    async def _stream(self, upstream: Upstream, filter: ResponseFilter) -> web.StreamResponse:
        client, timed_out, own_error = self._client, False, None
        with suppress(ConnectionError):  # the client left
            stream = await client.begin_stream()
            try:
                while pieces := await self._splice(upstream, filter):
                    filter, events = await self._filter_in_a_process(filter, pieces, whole=False)
                    await write(client.http, stream, events)
            except ApiError as error:
                self._dropped, own_error = True, error
            except _BACKEND_FAILURES as error:
                timed_out = isinstance(error, TimeoutError)
            if not filter.ended:  # a client would take a clean end for a complete reply
                event = client.api.error_event(own_error or self._backend_failed(timed_out))
                await stream.write(filter.error_event(event))
        assert client.stream is not None
        return client.stream

    async def _splice(self, upstream: Upstream, filter: ResponseFilter) -> list[bytes]:
        """Stream to the end, or up to an event that is too large to filter here. Returns that event's pieces."""
        splice = Splice(upstream, self._client.http, filter.feed)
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
        self, filter: ResponseFilter, pieces: list[bytes], *, whole: bool
    ) -> tuple[ResponseFilter, bytes]:
        """Return the filter's new state and its output. The bytes go both ways in a file that exists only in memory."""
        with os.fdopen(os.memfd_create("reply"), "r+b") as file:
            await asyncio.to_thread(file.writelines, pieces)
            file.flush()
            pieces.clear()
            path, jobs = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"), self._client.gateway.jobs
            self._filter = await jobs.run_for_reply(self._call.caller.name, _filter_file, filter, path, whole)
            return self._filter, await asyncio.to_thread(path.read_bytes)

    async def _refusal(self, plan: Plan, upstream: Upstream) -> web.StreamResponse:
        """Pass on a backend's error, unless the gateway's own fields may have caused it."""
        self._refused = True
        status, body, mark = upstream.status, await self._read(upstream), plan.decision.mark
        # vLLM answers 500 when a log-probability is not finite, and refuses them for some models.
        only_we_asked = plan.request.own_alternatives is None and plan.capture.alternatives is not None
        if only_we_asked and (status == 500 or (status == 400 and b"logprobs" in body[:PIECE])):
            raise NotTakenError("logprobs")
        self._key_refused = mark is not None and mark.key.encode() in body[:PIECE]
        self._client.stop_keep_alive()
        if self._client.stream is not None:  # a keep-alive has sent status 200
            raise backend_error(status, body)
        if plan.request.backend_path:  # it is in the shape of another API
            body = plan.request.error_body(backend_error(status, body))
        return self._passed_on(upstream, body)

    async def _post(self, fields: Json) -> Upstream:
        if self._upstream:  # that of the prelude
            self._upstream.close()
        target = self._backend.target(self._call.request.backend_path or self._client.http.path)
        async with asyncio.timeout(self._idle):
            self._upstream = await post(self._session, target, encode_in_pieces(fields), self._headers)
        return self._upstream

    async def _read(self, upstream: Upstream) -> bytes:
        return await joined(await self._reservation.read_reply(upstream))

    def _passed_on(self, upstream: Upstream, body: bytes) -> web.Response:
        """Return a backend's reply without its headers. One that is not JSON becomes an error in the API's shape."""
        content_type = upstream.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if content_type not in ("application/json", "text/event-stream"):
            status = upstream.status if upstream.status >= 400 else 502
            raise ApiError(status, "backend_error", "The backend's answer was not JSON.")
        return self._client.response(upstream.status, body, content_type)

    def _backend_failed(self, timed_out: bool = False) -> ApiError:
        """Note that the reply broke off, and return the error for the client."""
        self._failed = True
        if self._session.closed:
            return _stopped()
        if timed_out:
            error = ApiError(504, "backend_timeout", "The backend was silent for longer than `timeouts.idle`.")
        else:
            error = ApiError(502, "backend_failed", "The backend's reply was cut off or unreadable.")
        self._fault = error.code
        return error


def _stopped() -> ApiError:
    return ApiError(503, "gateway_stopped", "The gateway shut down before the reply was complete.")


def _tokens_to_charge(outcome: Outcome) -> int:
    prompt_tokens = outcome.call.prompt_tokens if outcome.usage.prompt_tokens < 0 else outcome.usage.prompt_tokens
    used = prompt_tokens + outcome.completion_tokens
    if outcome.plan.capture.side_channel and outcome.interruption == "client_left":
        # The side channel lags the text, so the client may have read up to a piece more than we have counted.
        used += sum(PIECE_TOKENS for choice in outcome.choices if choice.tokens and not choice.finish_reason)
    return used


def _filter_file(filter: ResponseFilter, path: Path, whole: bool) -> ResponseFilter:
    """Replace a file's bytes with the filter's output. No variable holds them, so the filter can free them early."""
    path.write_bytes((filter.whole if whole else filter.events)(_taken(path)))
    return filter


def _taken(path: Path) -> bytes:
    data = path.read_bytes()
    os.truncate(path, 0)
    return data
