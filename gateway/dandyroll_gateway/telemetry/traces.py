"""One span a request, named by the GenAI conventions."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from yarl import URL

from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.outcome import Outcome
from dandyroll_gateway.telemetry import otlp
from dandyroll_gateway.wire.errors import ApiError

_PROPAGATOR = TraceContextTextMapPropagator()


class Traces:
    def __init__(self, fleet: Fleet, stopped: Callable[[], bool]) -> None:
        self._fleet, self._stopped = fleet, stopped
        self._provider: TracerProvider | None = None
        self._tracer: trace.Tracer | None = None
        if exporter := otlp.exporter("traces"):
            self._provider = TracerProvider(resource=otlp.resource(), shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
            self._tracer = self._provider.get_tracer("dandyroll")

    def span(
        self, operation: str, model: str, tenant: str, request_id: str, headers: Mapping[str, str]
    ) -> AbstractContextManager[dict[str, str]]:
        """Yields the headers for the backend. With or without spans of our own, the caller's trace goes on there."""
        if self._tracer:
            return self._span(self._tracer, operation, model, tenant, request_id, headers)
        return nullcontext(_carried(_PROPAGATOR.extract(headers)) if "traceparent" in headers else {})

    @contextmanager
    def _span(
        self, tracer: trace.Tracer, operation: str, model: str, tenant: str, request_id: str, headers: Mapping[str, str]
    ) -> Iterator[dict[str, str]]:
        # Until a backend is found for it, the model's name is the caller's text.
        model = model if model in self._fleet.models else "unknown"
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": model,
            "dandyroll.tenant": tenant,
            "dandyroll.request.id": request_id,
        }
        with tracer.start_as_current_span(
            f"{operation} {model}",
            _PROPAGATOR.extract(headers),
            trace.SpanKind.CLIENT,
            attributes,
            record_exception=False,  # its message could quote the request
            set_status_on_exception=False,
        ):
            try:
                yield _carried(None)
            except asyncio.CancelledError:
                self.fail("gateway_stopped" if self._stopped() else "client_left")
                raise
            except Exception as error:
                self.fail(error.code if isinstance(error, ApiError) else "internal_error")
                raise

    def describe(self, outcome: Outcome) -> None:
        if not self._tracer or not (span := trace.get_current_span()).is_recording():
            return
        decision, usage, url = outcome.decision, outcome.usage, URL(outcome.backend.url)
        attributes: dict[str, Any] = {
            "server.address": url.host,
            "server.port": url.port,
            "gen_ai.request.stream": outcome.stream,
            "gen_ai.request.max_tokens": outcome.max_tokens,
            "gen_ai.request.choice.count": len(outcome.choices),
            "gen_ai.request.temperature": decision.sampling.temperature,
            "gen_ai.request.top_p": decision.sampling.top_p,
            "gen_ai.request.top_k": decision.sampling.top_k or None,
            "gen_ai.response.model": outcome.model,
            "gen_ai.response.finish_reasons": [choice.finish_reason or "error" for choice in outcome.choices],
            "gen_ai.response.time_to_first_chunk": outcome.seconds_to_first_chunk,
            "gen_ai.usage.input_tokens": usage.prompt_tokens if usage.prompt_tokens >= 0 else None,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "dandyroll.watermark": decision.state,
            "dandyroll.key.id": decision.mark and decision.mark.key,
            "dandyroll.warnings": decision.warnings.labels or None,
        }
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if outcome.failed:
            self.fail("backend_failed")

    def fail(self, kind: str) -> None:
        """Mark this request's span, if it has one."""
        span = trace.get_current_span()
        span.set_attribute("error.type", kind)
        span.set_status(trace.StatusCode.ERROR)

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()


def _carried(context: Context | None) -> dict[str, str]:
    """As headers. None is the current context."""
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, context)
    return headers
