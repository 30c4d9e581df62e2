"""Logs, metrics and traces. None of them is ever given a key, a token or a user's text."""

import asyncio
import importlib
import logging
import os
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackT, Meter, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import View
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import Metric
from yarl import URL

from dandyroll_engine.summary import Summary
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.call import Outcome, Record
from dandyroll_gateway.ledger.maintenance import Status, read_status
from dandyroll_gateway.ledger.record import Facts
from dandyroll_gateway.ledger.writer import Writer
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config

_OURS = "dandyroll"


class _JsonFormatter(logging.Formatter):
    """An exception's message, and the arguments of a library's, can quote a request. Both are left out."""

    def format(self, record: logging.LogRecord) -> str:
        ours = record.name.startswith(_OURS)
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage() if ours else str(record.msg).partition("\n")[0],
            "logger": record.name,
            "pid": record.process,
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[0]:
            frames = traceback.extract_tb(record.exc_info[2])
            line["exception"] = record.exc_info[0].__name__
            line["traceback"] = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
        return msgspec.json.encode(line).decode()


def configure_logs(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("dandyroll_gateway").setLevel(level.upper())
    logging.captureWarnings(True)


_CLASSES = {"traces": ("trace_exporter", "OTLPSpanExporter"), "metrics": ("metric_exporter", "OTLPMetricExporter")}


def otlp_exporter(signal: Literal["traces", "metrics"]) -> Any:
    def setting(name: str) -> str:
        return _variable(f"EXPORTER_OTLP_{signal}_{name}") or _variable(f"EXPORTER_OTLP_{name}")

    chosen = _variable(f"{signal}_EXPORTER")
    wanted = "otlp" in chosen if chosen else setting("ENDPOINT")
    if not wanted or _variable("SDK_DISABLED") == "true":
        return None
    module, name = _CLASSES[signal]
    transport = "grpc" if setting("PROTOCOL") == "grpc" else "http"
    return getattr(importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}"), name)()


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name.upper()}", "").strip().lower()


@cache
def resource() -> Resource:
    own = Resource.create({"service.instance.id": str(uuid.uuid4())})  # each worker counts on its own
    unnamed = str(own.attributes["service.name"]).startswith("unknown_service")
    return own.merge(Resource({"service.name": "dandyroll"})) if unnamed else own


Labels = tuple[str, ...]
Read = Callable[[], Mapping[Labels, float]]

_SECONDS = [0.01 * 2**power for power in range(17)]
_NATS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
_TENANT, _MODEL, _BACKEND, _ERROR = "dandyroll.tenant", "gen_ai.request.model", "dandyroll.backend", "error.type"
_CALL = "gen_ai.operation.name", "gen_ai.provider.name", _MODEL, _TENANT
_INFERENCE = "gen_ai.client.inference"

_ALL_SERIES = View(instrument_name="*", aggregation_cardinality_limit=10**6)
"""The config bounds our labels. The SDK's limit of 2,000 series would lump tenants together."""
_SUMMED_GAUGES = ("dandyroll_backend_in_flight",)
"""The other gauges describe something that the workers share, so the worst reading stands."""


class Instruments:
    """Makes instruments whose labels are given as a tuple of values."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def counter(self, name: str, unit: str, about: str, *labels: str) -> Counter[Labels]:
        """A plain dictionary that the SDK reads when it collects, so that a request makes no SDK call."""
        counts: Counter[Labels] = Counter()
        self.total(name, unit, about, counts.copy, *labels)  # copied, as another thread collects
        return counts

    def total(self, name: str, unit: str, about: str, read: Read, *labels: str) -> None:
        self._meter.create_observable_counter(name, [_callback(read, labels)], unit, about)

    def gauge(self, name: str, unit: str, about: str, read: Read, *labels: str) -> None:
        self._meter.create_observable_gauge(name, [_callback(read, labels)], unit, about)

    def histogram(
        self, name: str, unit: str, about: str, bounds: Sequence[float], *labels: str
    ) -> Callable[[float, Labels], None]:
        """Return a function that records a value. Labels at the end may be left out."""
        histogram = self._meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=bounds)
        attributes = cache(lambda key: dict(zip(labels, key, strict=False)))
        return lambda value, key: histogram.record(value, attributes(key))


def _callback(read: Read, labels: Labels) -> CallbackT:
    return lambda _: [Observation(value, dict(zip(labels, key, strict=True))) for key, value in read().items()]


class Metrics:
    """The metrics of one worker."""

    def __init__(self, fleet: Fleet, writer: Writer, config: Config) -> None:
        scraped = config.settings.metrics_listen is not None
        readers: list[MetricReader] = [PrometheusMetricReader(disable_target_info=True)] if scraped else []
        if exporter := otlp_exporter("metrics"):
            readers.append(PeriodicExportingMetricReader(exporter))
        self._enabled = bool(readers)
        self._provider = MeterProvider(
            readers, resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False, views=[_ALL_SERIES]
        )
        make = Instruments(self._provider.get_meter("dandyroll"))
        self._declare_inference(make)
        self._declare_marks(make)
        self._declare_faults(make)
        _declare_writer(make, writer)
        _declare_maintenance(make, config)
        _declare_fleet(make, fleet)

    def _declare_inference(self, make: Instruments) -> None:
        self._duration = make.histogram(f"{_INFERENCE}.duration", "s", "To the last byte", _SECONDS, *_CALL, _ERROR)
        self._first_chunk = make.histogram(f"{_INFERENCE}.time_to_first_chunk", "s", "For streams", _SECONDS, *_CALL)
        self._input = make.counter(f"{_INFERENCE}.usage.input_tokens", "{token}", "Prompt tokens", *_CALL)
        self._output = make.counter(f"{_INFERENCE}.usage.output_tokens", "{token}", "Generated tokens", *_CALL)

    def _declare_marks(self, make: Instruments) -> None:
        by_status = _TENANT, _MODEL, _BACKEND, "dandyroll.status"
        self._choices = make.counter("dandyroll.choices", "{choice}", "By status", *by_status)
        self._bypasses = make.counter("dandyroll.bypasses", "{choice}", "By reason", _TENANT, "dandyroll.reason")
        by_result = _TENANT, "dandyroll.workload", "dandyroll.traceable"
        self._attribution = make.counter("dandyroll.attribution", "{choice}", "By whether it can be traced", *by_result)
        self._carrier = make.histogram("dandyroll.carrier.entropy", "{nat}", "Of a choice", _NATS, _TENANT, _MODEL)

    def _declare_faults(self, make: Instruments) -> None:
        self._errors = make.counter("dandyroll.errors", "{request}", "Answered with an error status", _ERROR)
        self._reloads = make.counter("dandyroll.config.reloads", "{reload}", "By result", "dandyroll.result")
        self._reloads.update({("applied",): 0, ("failed",): 0})  # a rate cannot see the step that starts a series
        self._rejected = 0
        make.gauge("dandyroll.config.rejected", "", "1 while the files are invalid", lambda: {(): self._rejected})

    def count_outcome(self, outcome: Outcome, records: list[Record]) -> None:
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
            if (tenant, workload, "true") not in self._attribution:  # so that a share of 0 shows as 0
                self._attribution[tenant, workload, "true"] = 0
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

    def count_error(self, kind: str, count: int = 1) -> None:
        self._errors[kind,] += count

    def count_reload(self, *, applied: bool) -> None:
        self._reloads["applied" if applied else "failed",] += 1
        self._rejected = int(not applied)

    def close(self) -> None:
        self._provider.shutdown()


def _declare_writer(make: Instruments, writer: Writer) -> None:
    make.total("dandyroll.records.lost", "{record}", "That could not be made or kept", lambda: {(): writer.lost})
    make.gauge("dandyroll.spool.depth", "{record}", "Not yet in Redis", lambda: {(): writer.depth})
    make.gauge("dandyroll.spool.fill", "{share}", "Share of spool.size in use", lambda: {(): writer.fill})
    make.gauge("dandyroll.redis.down", "", "1 while records do not reach Redis", lambda: {(): int(not writer.redis_up)})
    make.gauge("dandyroll.seals.lag", "s", "Of the oldest unsealed record", lambda: {(): writer.seconds_unsealed})


def _declare_maintenance(make: Instruments, config: Config) -> None:
    """The supervisor maintains the ledger, and leaves its status in a file."""
    never_ran = Status(time.time())

    def status() -> Status:
        return read_status(config.state_folder) or never_ran

    def age() -> dict[Labels, float]:
        return {(): max(time.time() - status().succeeded, 0)}

    def findings() -> dict[Labels, float]:
        return {(name,): count for name, count in (dict.fromkeys(config.tenants, 0) | status().findings).items()}

    make.gauge("dandyroll.maintenance.age", "s", "Since every task of a round last worked", age)
    make.gauge("dandyroll.ledger.findings", "{finding}", "Not acknowledged", findings, _TENANT)
    make.gauge("dandyroll.redis.fill", "{share}", "Share of maxmemory in use", lambda: {(): status().redis_fill or 0})


def _declare_fleet(make: Instruments, fleet: Fleet) -> None:
    def failing() -> dict[Labels, float]:
        return {(backend.name,): int(bool(backend.problems)) for backend in fleet.backends}

    def in_flight() -> dict[Labels, float]:
        return {(backend.name,): backend.in_flight for backend in fleet.backends}

    make.gauge("dandyroll.backend.failing", "", "1 while it fails a probe", failing, _BACKEND)
    make.gauge("dandyroll.backend.in_flight", "{request}", "Open requests", in_flight, _BACKEND)


def merged(reports: Iterable[list[Metric]], *, gauges: bool) -> list[Metric]:
    """Combine the workers' Prometheus metrics into those of one gateway."""
    families: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in (family for report in reports for family in report if gauges or family.type != "gauge"):
        families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        summed = family.type != "gauge" or family.name in _SUMMED_GAUGES
        for sample in family.samples:
            labels = tuple((name, value) for name, value in sample.labels.items() if not name.startswith("otel_scope"))
            key = family.name, sample.name, labels
            values[key] = values.get(key, 0) + sample.value if summed else max(values.get(key, 0), sample.value)
    for (family_name, name, labels), value in values.items():
        families[family_name].add_sample(name, dict(labels), value)
    return list(families.values())


_PROPAGATOR = TraceContextTextMapPropagator()


class Traces:
    def __init__(self, fleet: Fleet, stopped: Callable[[], bool]) -> None:
        self._fleet, self._stopped = fleet, stopped
        self._provider: TracerProvider | None = None
        self._tracer: trace.Tracer | None = None
        if exporter := otlp_exporter("traces"):
            self._provider = TracerProvider(resource=resource(), shutdown_on_exit=False)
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
