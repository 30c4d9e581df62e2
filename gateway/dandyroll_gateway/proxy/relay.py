"""A request travels once, forward: decide, pick a backend, relay through a tap, record."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from dandyroll_engine.carrier.raw_logprobs import needs_alternatives
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.ledger.record import Entropy
from dandyroll_gateway.proxy.call import Call, occupying, stopped
from dandyroll_gateway.proxy.recording import Exchange, record
from dandyroll_gateway.proxy.splice import Splice
from dandyroll_gateway.vllm import fields as upstream
from dandyroll_gateway.vllm.probe import Traits
from dandyroll_gateway.wire.ask import Ask, ChoicesAsk, CompletionsAsk, ResponsesAsk
from dandyroll_gateway.wire.choices_tap import ChoicesTap
from dandyroll_gateway.wire.echo import Echo, echo_request, wants_echo
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.responses_tap import ResponsesTap
from dandyroll_gateway.wire.tap import UNREADABLE, Needs, Tap
from dandyroll_policies.decision import Decision, UnmarkableError, acceptable_marks, decide

log = logging.getLogger(__name__)

_LONGEST_REPLY = 10**7
BACKEND_FAILURES = (aiohttp.ClientError, HttpProcessingError, *UNREADABLE)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def cut_off() -> ApiError:
    return ApiError(502, "backend_failed", "The backend's reply was cut off or unreadable.")


def timed_out() -> ApiError:
    return ApiError(504, "backend_timeout", "The backend was silent for longer than `timeouts.idle`.")


async def generate(call: Call[Any]) -> web.StreamResponse:
    ask: Ask = call.ask
    gateway, policy = call.gateway, call.caller.tenant.policy_for(call.model)
    ask.check()
    if gateway.writer.refusing:
        raise ApiError(503, "audit_unavailable", "The audit record cannot be stored at present, so nothing is served.")

    marks = acceptable_marks(policy, ask.watermarking is False)
    estimate = call.estimated_prompt_tokens + min(max(ask.longest_reply or 0, 0), _LONGEST_REPLY) * call.choices
    await call.admit(estimate)
    try:
        while True:
            backend, mark = await call.find_backend(
                lambda: gateway.fleet.choose(call.model, marks, call.affinity, call.failed)
            )
            assert backend.traits, "only a probed backend is chosen"
            try:
                decision = decide(policy, mark, ask.wish(backend.traits.defaults))
            except UnmarkableError as error:
                call.reply_headers["x-dandyroll-warning"] = ", ".join(error.reasons.labels)
                raise ApiError(400, "unmarkable_request", str(error)) from None
            with occupying(backend):
                if (reply := await _Attempt(call, backend, backend.traits, decision).run()) is not None:
                    return reply
    finally:
        call.release(estimate)


def _entropy(traits: Traits, ask: Ask) -> Entropy:
    if traits.logprobs_mode != "raw_logprobs":
        return "exact"
    relies_on_unseen = any(getattr(ask, name) is None for name in traits.unseen_defaults)
    return "skewed" if relies_on_unseen or ask.misleads_raw_logprobs else "estimated"


class _Attempt:
    def __init__(self, call: Call[Any], backend: Backend, traits: Traits, decision: Decision) -> None:
        self.call, self.backend, self.traits, self.decision = call, backend, traits, decision
        self.ask: Ask = call.ask
        self.idle = call.config.settings.timeouts.idle
        entropy = _entropy(traits, self.ask)
        self.needs = Needs(
            alternatives=entropy != "exact" and needs_alternatives(decision.sampling),
            prompt=decision.mark is not None and decision.mark.dedup == "all",
        )
        self.exchange = Exchange(call, backend, decision, entropy, Tap(self.needs))
        self.refused = False
        """The backend generated nothing, so there is nothing to record."""

    async def run(self) -> web.StreamResponse | None:
        """None if the backend did not take the request."""
        response = None
        try:
            async with asyncio.timeout(self.idle):
                response = await self._open()
                if response is None or response.status != 200:
                    self.refused = True
                    return await self._refusal(response) if response else None
                self._announce()
                if not self.ask.stream:
                    return web.Response(
                        body=self.exchange.tap.whole(await response.read()), content_type="application/json"
                    )
            return await self._stream(response)
        except TimeoutError:
            raise self._failed(timed_out()) from None
        except BACKEND_FAILURES:
            raise self._failed(cut_off()) from None
        finally:
            if response:
                response.close()  # if the client left, this is what aborts the generation
            if not self.refused:
                self.exchange.finish()
                tap = self.exchange.tap
                if tap.tracks or not (tap.ended and tap.failed):  # vLLM refuses a stream with its first event
                    self.call.gateway.deferred.add(record(self.exchange))

    async def _open(self) -> aiohttp.ClientResponse | None:
        call, ask = self.call, self.ask
        fields = upstream.tenant_fields(call.fields, ask, call.caller.name, call.model)
        echo = None
        if isinstance(ask, CompletionsAsk) and wants_echo(ask):
            if (response := await call.post(self.backend, echo_request(fields))) is None or response.status != 200:
                return response
            echo = Echo(await response.read(), ask.n or 1)

        fields |= upstream.policy_fields(ask, self.decision, plugin=self.backend.settings.plugin)
        if isinstance(ask, ChoicesAsk) and ask.stream and (interval := call.caller.tenant.stream_interval) > 1:
            fields["stream_interval"] = max(interval, ask.stream_interval or 1)
        if "request_id" not in fields:
            call.upstream_headers["X-Request-Id"] = call.id

        alternatives: int | None = upstream.alternatives_to_ask(ask, self.needs.alternatives)
        response = await call.post(self.backend, upstream.encode(fields | ask.audit_fields(alternatives)))
        if response and ask.own_alternatives is None and await _blames_logprobs(response):
            # The failure is of our making. Without log-probabilities the record still has the text-only test.
            alternatives = None
            response = await call.post(self.backend, upstream.encode(fields | ask.audit_fields(alternatives)))

        if isinstance(ask, ChoicesAsk):
            fingerprint = self.traits.fingerprint
            self.exchange.tap = ChoicesTap(
                ask, self.needs, alternatives=alternatives, fingerprint=fingerprint, echo=echo
            )
        elif isinstance(ask, ResponsesAsk):
            self.exchange.tap = ResponsesTap(ask, self.needs)
        return response

    async def _refusal(self, response: aiohttp.ClientResponse) -> web.Response:
        if (mark := self.decision.mark) and mark.key.encode() in await response.read():
            self.backend.suspect(mark.key)  # a plugin that has lost the key's file
        return await passed_on(response)

    def _announce(self) -> None:
        call, decision = self.call, self.decision
        call.reply_headers["x-dandyroll-watermark"] = decision.state
        if decision.reasons:
            call.reply_headers["x-dandyroll-warning"] = ", ".join(labels := decision.reasons.labels)
            fields = {"id": call.id, "tenant": call.caller.name, "watermark": decision.state, "warnings": labels}
            log.warning("served with a warning", extra={"fields": fields})

    async def _stream(self, response: aiohttp.ClientResponse) -> web.StreamResponse:
        request, tap = self.call.request, self.exchange.tap
        reply = web.StreamResponse(headers=_STREAM_HEADERS)
        with suppress(ConnectionError):  # the client left
            await reply.prepare(request)
            splice = Splice(response, request, tap.feed)
            error = cut_off()
            try:
                await splice.run(self.idle)
            except TimeoutError:
                error = timed_out()
            except BACKEND_FAILURES:
                pass
            finally:
                self.exchange.first_chunk_at = splice.first_chunk_at
            if not tap.ended:  # OpenAI's client would take a clean end for a complete reply
                await reply.write(tap.error_event(self._failed(error)))
        return reply

    def _failed(self, error: ApiError) -> ApiError:
        self.exchange.tap.failed = True
        if self.call.gateway.session.closed:
            return stopped()
        self.backend.suspect()
        fields = {"id": self.call.id, "backend": self.backend.name, "error": error.code}
        log.error("a backend failed during a request", extra={"fields": fields})
        return error


async def _blames_logprobs(response: aiohttp.ClientResponse) -> bool:
    """vLLM answers 500 when a log-probability is not finite, and refuses them for some models."""
    if response.status not in (400, 500):
        return False
    body = await response.read()
    return response.status == 500 or b"logprobs" in body


async def passed_on(response: aiohttp.ClientResponse) -> web.Response:
    """The backend's reply, with none of its headers. An error that is not JSON gets OpenAI's shape."""
    body = await response.read()
    if response.content_type not in ("application/json", "text/event-stream"):
        raise ApiError(
            response.status if response.status >= 400 else 502, "backend_error", "The backend's answer was not JSON."
        )
    return web.Response(status=response.status, body=body, content_type=response.content_type)
