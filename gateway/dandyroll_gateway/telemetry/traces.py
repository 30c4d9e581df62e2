"""One span a request, named by the GenAI conventions."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dandyroll_gateway.telemetry import otlp
from dandyroll_gateway.wire.errors import ApiError

if TYPE_CHECKING:
    from dandyroll_gateway.proxy.call import Call
    from dandyroll_gateway.proxy.recording import Exchange

_PROPAGATOR = TraceContextTextMapPropagator()


class Traces:
    def __init__(self) -> None:
        self._provider: TracerProvider | None = None
        self._tracer: trace.Tracer | None = None
        if exporter := otlp.exporter("traces"):
            self._provider = TracerProvider(resource=otlp.resource(), shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
            self._tracer = self._provider.get_tracer("dandyroll")

    def span(self, operation: str, call: "Call[Any]") -> AbstractContextManager[None]:
        """With or without spans of our own, the caller's trace goes on to the backend."""
        headers = call.request.headers
        if self._tracer:
            return self._span(self._tracer, operation, call)
        if "traceparent" in headers:
            _PROPAGATOR.inject(call.upstream_headers, _PROPAGATOR.extract(headers))
        return nullcontext()

    @contextmanager
    def _span(self, tracer: trace.Tracer, operation: str, call: "Call[Any]") -> Iterator[None]:
        # Until a backend is found for it, the model's name is the caller's text.
        model = call.model if call.model in call.gateway.fleet.models else "unknown"
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": model,
            "dandyroll.tenant": call.caller.name,
            "dandyroll.request.id": call.id,
        }
        with tracer.start_as_current_span(
            f"{operation} {model}",
            _PROPAGATOR.extract(call.request.headers),
            trace.SpanKind.CLIENT,
            attributes,
            record_exception=False,  # its message could quote the request
            set_status_on_exception=False,
        ):
            _PROPAGATOR.inject(call.upstream_headers)
            try:
                yield
            except asyncio.CancelledError:
                self.fail("gateway_stopped" if call.gateway.session.closed else "client_left")
                raise
            except Exception as error:
                self.fail(error.code if isinstance(error, ApiError) else "internal_error")
                raise

    def describe(self, exchange: "Exchange") -> None:
        if not self._tracer or not (span := trace.get_current_span()).is_recording():
            return
        call, decision, tap = exchange.call, exchange.decision, exchange.tap
        url = exchange.backend.url_of("")
        attributes = {
            "server.address": url.host,
            "server.port": url.port,
            "gen_ai.request.stream": bool(call.ask.stream),
            "gen_ai.request.max_tokens": call.ask.longest_reply,
            "gen_ai.request.choice.count": call.choices,
            "gen_ai.request.temperature": decision.sampling.temperature,
            "gen_ai.request.top_p": decision.sampling.top_p,
            "gen_ai.request.top_k": decision.sampling.top_k or None,
            "gen_ai.response.model": call.model,
            "gen_ai.response.finish_reasons": [track.finish_reason or "error" for track in tap.tracks.values()],
            "gen_ai.response.time_to_first_chunk": exchange.first_chunk_at and exchange.first_chunk_at - call.started,
            "gen_ai.usage.input_tokens": tap.usage.prompt_tokens if tap.usage.prompt_tokens >= 0 else None,
            "gen_ai.usage.output_tokens": tap.usage.completion_tokens,
            "dandyroll.watermark": decision.state,
            "dandyroll.key.id": decision.mark and decision.mark.key,
            "dandyroll.warnings": decision.reasons.labels or None,
        }
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if tap.failed:
            self.fail("backend_failed")

    def fail(self, kind: str) -> None:
        """Mark this request's span, if it has one."""
        span = trace.get_current_span()
        span.set_attribute("error.type", kind)
        span.set_status(trace.StatusCode.ERROR)

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()
