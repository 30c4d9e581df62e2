"""OTLP export, by OpenTelemetry's standard environment variables. Without an endpoint there is none."""

import importlib
import os
import uuid
from functools import cache
from typing import Any, Literal

from opentelemetry.sdk.resources import Resource

_CLASSES = {"traces": ("trace_exporter", "OTLPSpanExporter"), "metrics": ("metric_exporter", "OTLPMetricExporter")}


def exporter(signal: Literal["traces", "metrics"]) -> Any:
    def setting(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}") or os.environ.get(
            f"OTEL_EXPORTER_OTLP_{name}"
        )

    chosen = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER")
    if chosen != "otlp" and (chosen or not setting("ENDPOINT")):
        return None
    module, name = _CLASSES[signal]
    transport = "grpc" if setting("PROTOCOL") == "grpc" else "http"
    return getattr(importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}"), name)()


@cache
def resource() -> Resource:
    # Each worker counts on its own, so each is an instance.
    name = os.environ.get("OTEL_SERVICE_NAME", "dandyroll")
    return Resource.create({"service.name": name, "service.instance.id": str(uuid.uuid4())})
