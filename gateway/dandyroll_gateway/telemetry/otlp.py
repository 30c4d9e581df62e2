"""OTLP export, by OpenTelemetry's standard environment variables. Without an endpoint there is none."""

import importlib
import os
import uuid
from functools import cache
from typing import Any, Literal

from opentelemetry.sdk.resources import Resource

_CLASSES = {"traces": ("trace_exporter", "OTLPSpanExporter"), "metrics": ("metric_exporter", "OTLPMetricExporter")}


def exporter(signal: Literal["traces", "metrics"]) -> Any:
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
