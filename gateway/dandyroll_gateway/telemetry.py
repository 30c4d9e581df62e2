"""A worker's metrics and traces, named by OpenTelemetry's GenAI conventions, with our own under `dandyroll.`.

Neither is ever given a key, a token or a user's text, and no label takes a value that a caller chose.
"""

import asyncio
import importlib
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackT, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import View
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import CollectorRegistry
from yarl import URL

from dandyroll_engine.summary import Summary
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.call import Call, NewRecord, Outcome
from dandyroll_gateway.ledger.maintenance.maintainer import Status, read_status
from dandyroll_gateway.ledger.records.record import Facts
from dandyroll_gateway.ledger.writing.writer import Writer
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config

Labels = tuple[str, ...]
Read = Callable[[], Mapping[Labels, float]]
"""Returns a metric's present values, by the values of its labels."""

_SECONDS = [0.01 * 2**power for power in range(17)]
_NATS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
_TENANT, _MODEL, _BACKEND, _ERROR = "dandyroll.tenant", "gen_ai.request.model", "dandyroll.backend", "error.type"
_CALL = "gen_ai.operation.name", "gen_ai.provider.name", _MODEL, _TENANT
_INFERENCE = "gen_ai.client.inference"
_ALL_SERIES = View(instrument_name="*", aggregation_cardinality_limit=10**6)
"""The config bounds our labels. The SDK's limit of 2,000 series would lump tenants together."""
_PROPAGATOR = TraceContextTextMapPropagator()


class Metrics:
    """The metrics of one worker. They go out over OTLP, and through `registry` to the supervisor for a scrape."""

    def __init__(self, fleet: Fleet, writer: Writer, config: Config) -> None:
        registry = self.registry = CollectorRegistry()
        readers: list[MetricReader] = []
        if config.settings.metrics_listen:
            readers = [PrometheusMetricReader(disable_target_info=True, scope_info_enabled=False, registry=registry)]
        if exporter := otlp_exporter("metrics"):
            readers.append(PeriodicExportingMetricReader(exporter))
        self._enabled = bool(readers)
        self._provider = MeterProvider(
            readers, resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False, views=[_ALL_SERIES]
        )
        self._meter = self._provider.get_meter("dandyroll")
        counter, histogram = self._counter, self._histogram

        self._duration = histogram(f"{_INFERENCE}.duration", "s", "To the last byte", _SECONDS, *_CALL, _ERROR)
        self._first_chunk = histogram(f"{_INFERENCE}.time_to_first_chunk", "s", "For streams", _SECONDS, *_CALL)
        self._input = counter(f"{_INFERENCE}.usage.input_tokens", "{token}", "Prompt tokens", *_CALL)
        self._output = counter(f"{_INFERENCE}.usage.output_tokens", "{token}", "Generated tokens", *_CALL)

        by_status = _TENANT, _MODEL, _BACKEND, "dandyroll.status"
        by_result = _TENANT, "dandyroll.workload", "dandyroll.traceable"
        self._choices = counter("dandyroll.choices", "{choice}", "By status", *by_status)
        self._bypasses = counter("dandyroll.bypasses", "{choice}", "By reason", _TENANT, "dandyroll.reason")
        self._attribution = counter("dandyroll.attribution", "{choice}", "By whether it can be traced", *by_result)
        self._carrier = histogram("dandyroll.carrier.entropy", "{nat}", "Of a choice", _NATS, _TENANT, _MODEL)

        self._errors = counter("dandyroll.errors", "{request}", "Answered with an error status", _ERROR)
        self._reloads = counter("dandyroll.config.reloads", "{reload}", "By result", "dandyroll.result")
        self._reloads.update({("applied",): 0, ("failed",): 0})  # a rate cannot see the step that starts a series
        self._rejected = 0
        self._watch(fleet, writer, config)

    def _counter(self, name: str, unit: str, about: str, *labels: str) -> Counter[Labels]:
        """Return a plain dictionary that the SDK reads when it collects, so that a request makes no SDK call."""
        counts: Counter[Labels] = Counter()
        # Copied, as another thread collects.
        self._meter.create_observable_counter(name, _callbacks(counts.copy, labels), unit, about)
        return counts

    def _histogram(
        self, name: str, unit: str, about: str, bounds: Sequence[float], *labels: str
    ) -> Callable[[float, Labels], None]:
        """Return a function that records a value. Labels at the end may be left out."""
        histogram = self._meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=bounds)
        attributes = cache(lambda key: dict(zip(labels, key, strict=False)))
        return lambda value, key: histogram.record(value, attributes(key))

    def _watch(self, fleet: Fleet, writer: Writer, config: Config) -> None:
        """Declare the metrics that are read from other objects when they are collected."""
        meter, never_ran = self._meter, Status(time.time())

        def gauge(name: str, unit: str, about: str, read: Read, *labels: str) -> None:
            meter.create_observable_gauge(f"dandyroll.{name}", _callbacks(read, labels), unit, about)

        def status() -> Status:  # the supervisor maintains the ledger, and leaves this in a file
            return read_status(config.state_folder) or never_ran

        def age() -> dict[Labels, float]:
            return {(): max(time.time() - status().succeeded, 0)}

        def findings() -> dict[Labels, float]:
            return {(name,): count for name, count in (dict.fromkeys(config.tenants, 0) | status().findings).items()}

        def failing() -> dict[Labels, float]:
            return {(backend.name,): int(bool(backend.problems)) for backend in fleet.backends}

        def in_flight() -> dict[Labels, float]:
            return {(backend.name,): backend.in_flight for backend in fleet.backends}

        lost = _callbacks(lambda: {(): writer.lost}, ())
        meter.create_observable_counter("dandyroll.records.lost", lost, "{record}", "That could not be made or kept")
        gauge("config.rejected", "", "1 while the files are invalid", lambda: {(): self._rejected})
        gauge("spool.depth", "{record}", "Not yet in Redis", lambda: {(): writer.depth})
        gauge("spool.fill", "{share}", "Share of spool.size in use", lambda: {(): writer.fill})
        gauge("redis.down", "", "1 while records do not reach Redis", lambda: {(): int(not writer.redis_up)})
        gauge("redis.fill", "{share}", "Share of maxmemory in use", lambda: {(): status().redis_fill or 0})
        gauge("seals.lag", "s", "Of the oldest unsealed record", lambda: {(): writer.seconds_unsealed})
        gauge("maintenance.age", "s", "Since every task of a round last worked", age)
        gauge("ledger.findings", "{finding}", "Not acknowledged", findings, _TENANT)
        gauge("backend.failing", "", "1 while it fails a probe", failing, _BACKEND)
        gauge("backend.in_flight", "{request}", "Open requests", in_flight, _BACKEND)

    def count_outcome(self, outcome: Outcome, records: list[NewRecord]) -> None:
        """Count a request that a backend began to generate for, and each of its choices."""
        if not self._enabled:
            return
        call = outcome.call
        tenant, model, backend = call.caller.name, call.model, outcome.backend.name
        labels: Labels = call.request.operation, "vllm", model, tenant
        self._input[labels] += max(outcome.usage.prompt_tokens, 0)
        self._output[labels] += outcome.completion_tokens
        if outcome.seconds_to_first_chunk:
            self._first_chunk(outcome.seconds_to_first_chunk, labels)
        self._duration(outcome.seconds, (*labels, "backend_failed") if outcome.failed else labels)
        for record in records:
            self.count_choice(tenant, model, backend, record.facts, record.summary)
            is_declared = not call.workload or call.workload in call.caller.tenant.metric_workloads
            workload, traceable = record.workload if is_declared else "other", record.is_traceable
            self._attribution.setdefault((tenant, workload, "true"), 0)  # so that a share of 0 shows as 0
            self._attribution[tenant, workload, "true" if traceable else "false"] += 1

    def count_choice(self, tenant: str, model: str, backend: str, facts: Facts, summary: Summary) -> None:
        self._choices.setdefault((tenant, model, backend, "missing"), 0)  # so that the first one shows in a rate
        self._choices[tenant, model, backend, facts.status] += 1
        self._carrier(float(summary.nats[0]), (tenant, model))
        if facts.status == "bypassed":
            self._bypasses[tenant, facts.warnings.labels[0]] += 1

    def count_refusal(self, error: ApiError) -> None:
        if error.code != "not_ready":
            self.count_error(error.code)

    def count_error(self, kind: str) -> None:
        self._errors[kind,] += 1

    def count_reload(self, *, applied: bool) -> None:
        self._reloads["applied" if applied else "failed",] += 1
        self._rejected = int(not applied)

    def close(self) -> None:
        self._provider.shutdown()


def _callbacks(read: Read, labels: Labels) -> list[CallbackT]:
    return [lambda _: [Observation(value, dict(zip(labels, key, strict=True))) for key, value in read().items()]]


class Traces:
    """One span for each request to a model, if there is an exporter."""

    def __init__(self, fleet: Fleet, stopped: Callable[[], bool]) -> None:
        self._fleet, self._stopped = fleet, stopped
        self._provider = TracerProvider(resource=resource(), shutdown_on_exit=False)
        self._tracer: trace.Tracer | None = None
        if exporter := otlp_exporter("traces"):
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
            self._tracer = self._provider.get_tracer("dandyroll")

    @contextmanager
    def span(self, operation: str, call: Call, headers: Mapping[str, str]) -> Iterator[dict[str, str]]:
        """Yield the headers for the backend. With or without spans of our own, the caller's trace goes on there."""
        if not self._tracer:
            yield _trace_headers(_PROPAGATOR.extract(headers)) if "traceparent" in headers else {}
            return
        # Until a backend is found for it, the model's name is the caller's text.
        model = call.model if call.model in self._fleet.models else "unknown"
        attributes = dict(zip(_CALL, (operation, "vllm", model, call.caller.name), strict=True))
        with self._tracer.start_as_current_span(
            f"{operation} {model}",
            _PROPAGATOR.extract(headers),
            trace.SpanKind.CLIENT,
            attributes | {"dandyroll.request.id": call.id},
            record_exception=False,  # its message could quote the request
            set_status_on_exception=False,
        ):
            try:
                yield _trace_headers()
            except asyncio.CancelledError:
                self.fail("gateway_stopped" if self._stopped() else "client_left")
                raise
            except Exception as error:
                self.fail(error.code if isinstance(error, ApiError) else "internal_error")
                raise

    def describe(self, outcome: Outcome) -> None:
        """Add what was asked and answered to this request's span."""
        if not self._tracer or not (span := trace.get_current_span()).is_recording():
            return
        decision, usage, url = outcome.plan.decision, outcome.usage, URL(outcome.backend.settings.url)
        attributes: dict[str, Any] = {
            "server.address": url.host,
            "server.port": url.port,
            "gen_ai.request.stream": bool(outcome.plan.request.stream),
            "gen_ai.request.max_tokens": outcome.plan.request.longest_reply,
            "gen_ai.request.choice.count": len(outcome.choices),
            "gen_ai.request.temperature": decision.sampling.temperature,
            "gen_ai.request.top_p": decision.sampling.top_p,
            "gen_ai.request.top_k": decision.sampling.top_k or None,
            "gen_ai.response.model": outcome.call.model,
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
        """Mark this request's span as failed, if it has one."""
        span = trace.get_current_span()
        span.set_attribute("error.type", kind)
        span.set_status(trace.StatusCode.ERROR)

    def close(self) -> None:
        self._provider.shutdown()


def _trace_headers(context: Context | None = None) -> dict[str, str]:
    """Return the headers that carry this trace, or by default the current one."""
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, context)
    return headers


def otlp_exporter(signal: Literal["traces", "metrics"]) -> Any:
    """Return the exporter that OpenTelemetry's standard variables choose. Without an endpoint there is none."""

    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name.upper()}", "").strip().lower()

    def setting(name: str) -> str:
        return variable(f"EXPORTER_OTLP_{signal}_{name}") or variable(f"EXPORTER_OTLP_{name}")

    chosen = variable(f"{signal}_EXPORTER")
    wanted = "otlp" in chosen if chosen else setting("ENDPOINT")
    if not wanted or variable("SDK_DISABLED") == "true":
        return None
    package = f"opentelemetry.exporter.otlp.proto.{'grpc' if setting('PROTOCOL') == 'grpc' else 'http'}"
    if signal == "traces":
        return importlib.import_module(f"{package}.trace_exporter").OTLPSpanExporter()
    return importlib.import_module(f"{package}.metric_exporter").OTLPMetricExporter()


@cache
def resource() -> Resource:
    own = Resource.create({"service.instance.id": str(uuid.uuid4())})  # each worker counts on its own
    unnamed = str(own.attributes["service.name"]).startswith("unknown_service")
    return own.merge(Resource({"service.name": "dandyroll"})) if unnamed else own
