"""Metrics by the GenAI conventions, and our own under `dandyroll.`.

Counters are plain dictionaries that the SDK reads when it collects, which costs a request a hundredth
of an SDK call. No label takes a value that a caller chose.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

from dandyroll_engine.figures import Summary
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.ledger.record import Facts
from dandyroll_gateway.ledger.writer import Writer
from dandyroll_gateway.telemetry import otlp
from dandyroll_gateway.wire.errors import ApiError

if TYPE_CHECKING:
    from dandyroll_gateway.proxy.recording import Exchange

_SECONDS = [0.01 * 2**power for power in range(15)]
_NATS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
_TENANT, _MODEL, _BACKEND = "dandyroll.tenant", "gen_ai.request.model", "dandyroll.backend"

Readings = Mapping[tuple[str, ...], float]


class Metrics:
    def __init__(self, fleet: Fleet, writer: Writer, *, scraped: bool) -> None:
        readers: list[MetricReader] = [PrometheusMetricReader(disable_target_info=True)] if scraped else []
        if exporter := otlp.exporter("metrics"):
            readers.append(PeriodicExportingMetricReader(exporter))
        self._enabled = bool(readers)
        self._provider = MeterProvider(readers, otlp.resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False)
        meter = self._provider.get_meter("dandyroll")

        def observed(
            create: Any, name: str, unit: str, about: str, labels: tuple[str, ...], read: Callable[[], Readings]
        ) -> None:
            def observe(_: object) -> Iterable[Observation]:
                return [Observation(value, dict(zip(labels, key, strict=True))) for key, value in dict(read()).items()]

            create(name, [observe], unit, about)

        def counter(name: str, unit: str, about: str, *labels: str) -> Counter[tuple[str, ...]]:
            counts: Counter[tuple[str, ...]] = Counter()
            observed(meter.create_observable_counter, name, unit, about, labels, lambda: counts)
            return counts

        def gauge(name: str, unit: str, about: str, read: Callable[[], Readings], *labels: str) -> None:
            observed(meter.create_observable_gauge, name, unit, about, labels, read)

        def histogram(name: str, unit: str, about: str, bounds: list[Any]) -> Any:
            return meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=bounds)

        usage = ("gen_ai.operation.name", "gen_ai.provider.name", _MODEL, _TENANT)
        self._usage_labels = usage
        self._duration = histogram("gen_ai.client.inference.duration", "s", "From request to last byte", _SECONDS)
        self._first_chunk = histogram("gen_ai.client.inference.time_to_first_chunk", "s", "For streams", _SECONDS)
        self._input = counter("gen_ai.client.inference.usage.input_tokens", "{token}", "Prompt tokens", *usage)
        self._output = counter("gen_ai.client.inference.usage.output_tokens", "{token}", "Generated tokens", *usage)

        self._carrier = histogram("dandyroll.carrier.entropy", "{nat}", "Carrier entropy of a choice", _NATS)
        self._choices = counter(
            "dandyroll.choices", "{choice}", "By status", _TENANT, _MODEL, _BACKEND, "dandyroll.status"
        )
        self._bypasses = counter("dandyroll.bypasses", "{choice}", "Not marked, by reason", _TENANT, "dandyroll.reason")
        self._errors = counter("dandyroll.errors", "{request}", "Errors that the gateway answered", "error.type")
        self.reloads = counter("dandyroll.config.reloads", "{reload}", "By result", "dandyroll.result")
        observed(
            meter.create_observable_counter,
            "dandyroll.records.lost",
            "{record}",
            "Dropped by a full spool",
            (),
            lambda: {(): writer.lost},
        )

        def per_backend(read: Callable[[Any], float]) -> Callable[[], Readings]:
            return lambda: {(backend.name,): read(backend) for backend in fleet.backends}

        gauge("dandyroll.spool.depth", "{record}", "Not yet in Redis", lambda: {(): writer.depth})
        gauge("dandyroll.spool.fill", "{share}", "Share of spool.size in use", lambda: {(): writer.fill})
        gauge("dandyroll.redis.down", "", "1 while records do not reach Redis", lambda: {(): int(not writer.redis_up)})
        gauge(
            "dandyroll.backend.failing",
            "",
            "1 while it fails a probe",
            per_backend(lambda backend: int(bool(backend.problems))),
            _BACKEND,
        )
        gauge(
            "dandyroll.backend.in_flight",
            "{request}",
            "Open requests",
            per_backend(lambda backend: backend.in_flight),
            _BACKEND,
        )

    def count_exchange(self, exchange: "Exchange") -> None:
        if not self._enabled:
            return
        call, tap = exchange.call, exchange.tap
        key = "text_completion" if call.ask.api == "completions" else "chat", "vllm", call.model, call.caller.name
        self._input[key] += max(tap.usage.prompt_tokens, 0)
        self._output[key] += tap.usage.completion_tokens or exchange.tokens_seen
        labels = dict(zip(self._usage_labels, key, strict=True))
        if exchange.first_chunk_at:
            self._first_chunk.record(exchange.first_chunk_at - call.started, labels)
        if tap.failed:
            labels = labels | {"error.type": "backend_failed"}
        self._duration.record(exchange.finished_at - call.started, labels)

    def count_choice(self, tenant: str, model: str, backend: str, facts: Facts, summary: Summary) -> None:
        if not self._enabled:
            return
        self._choices[tenant, model, backend, facts.status] += 1
        self._carrier.record(float(summary.nats[0]), {_TENANT: tenant, _MODEL: model})
        if facts.status == "bypassed":
            self._bypasses[tenant, facts.reasons.labels[0]] += 1

    def count_refusal(self, error: ApiError) -> None:
        if error.code != "not_ready":
            self._errors[error.code,] += 1

    def close(self) -> None:
        self._provider.shutdown()
