"""Traces and metrics as a real OTLP collector decodes them."""

import json
import secrets
import subprocess
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import httpx
import psutil
import pytest

from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.telemetry import Metrics, otlp_exporter, resource
from dandyroll_harness.calls import CHAT, body, chat, headers, metric, receipt
from dandyroll_harness.gateway import gateway as serving
from dandyroll_harness.gateway import write_config
from dandyroll_harness.otlp import otlp_receiver
from dandyroll_harness.processes import dandyroll, free_port, redis_server, wait_until
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from dandyroll_harness.tools import tool
from dandyroll_policies.config import load_config

MARK = {"key": "acme-1", "scheme": "gumbel"}
PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module", params=["http/protobuf", "grpc"])
def gateway(request, plugin_gateway):
    tenants = {name: {"watermark": MARK} for name in ("acme", "counted")}
    port = free_port()
    with (
        otlp_receiver(request.param) as receiver,
        plugin_gateway(tenants, env=receiver.env, metrics_listen=port) as running,
    ):
        running.receiver, running.metrics_port = receiver, port
        yield running


def new_trace(flags="01"):
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{PARENT}-{flags}"}


def span_with(gateway, name, value):
    def arrived():
        return [span for span in gateway.receiver.spans() if span.get(name) == value]

    (span,) = wait_until(arrived)
    return span


def span_of(gateway, reply):
    return span_with(gateway, "dandyroll.request.id", reply.headers["x-request-id"])


def sent_upstream(gateway):
    return {name.lower(): value for name, value in gateway.backend.seen()["headers"].items()}


@pytest.mark.parametrize("stream", [False, True])
def test_a_span_follows_the_genai_conventions(gateway, stream):
    span = span_of(gateway, chat(gateway, stream=stream, n=2, max_tokens=30, temperature=0.8, top_p=0.9))
    expected = {
        "Name": f"chat {MODEL}",
        "Kind": "SPAN_KIND_CLIENT",
        "Status code": "STATUS_CODE_UNSET",
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.model": MODEL,
        "gen_ai.request.stream": stream,
        "gen_ai.request.choice.count": 2,
        "gen_ai.request.max_tokens": 30,
        "gen_ai.request.temperature": 0.8,
        "gen_ai.request.top_p": 0.9,
        "gen_ai.response.finish_reasons": ["length", "length"],
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 60,
        "server.address": "127.0.0.1",
        "server.port": gateway.backend.port,
        "dandyroll.tenant": "acme",
        "dandyroll.watermark": "on",
        "dandyroll.key.id": "acme-1",
    }
    assert {name: span.get(name) for name in expected} == expected
    assert ("gen_ai.response.time_to_first_chunk" in span) == stream
    assert "service.name: Str(dandyroll)" in gateway.receiver.text()


@pytest.mark.parametrize(("path", "operation"), [("completions", "text_completion"), ("embeddings", "embeddings")])
def test_each_route_names_its_operation(gateway, path, operation):
    reply = httpx.post(f"{gateway.url}/v1/{path}", json={"model": MODEL, "prompt": "Once"}, headers=headers())
    assert span_of(gateway, reply)["Name"] == f"{operation} {MODEL}"


def test_a_bypass_is_no_error_and_gives_its_reason(gateway):
    span = span_of(gateway, chat(gateway, temperature=0))
    assert (span["dandyroll.watermark"], span["dandyroll.warnings"]) == ("bypassed", ["temperature-zero"])
    assert "error.type" not in span


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"model": "another"}, "model_not_found"),
        ({"n": 1000}, "too_many_choices"),
        ({"stream": True, "script": {"events": 5}}, "backend_failed"),
        ({"script": {"status": 500, "type": "text/plain"}}, "backend_error"),
        ({"script": {"status": 500}}, "backend_500"),
    ],
)
def test_a_failure_names_its_kind(gateway, fields, kind):
    reply = chat(gateway, **fields)
    span = span_of(gateway, reply)
    assert (span["Status code"], span.get("error.type")) == ("STATUS_CODE_ERROR", kind)
    name = "gen_ai_client_inference_duration_seconds_count" if reply.is_success else "dandyroll_errors_total"
    assert wait_until(lambda: metric(gateway.metrics_port, name, error_type=kind)) == 1


def test_a_client_that_leaves_ends_its_span(gateway):
    trace, context = new_trace()
    held = body(stream=True, script={"hold_after": 3})
    with httpx.stream("POST", gateway.url + CHAT, json=held, headers=headers() | context) as reply:
        next(reply.iter_lines())
    assert span_with(gateway, "Trace ID", trace)["error.type"] == "client_left"


def test_the_callers_trace_goes_through_our_span_to_the_backend(gateway):
    trace, context = new_trace()
    span = span_of(gateway, chat(gateway, extra_headers=context | {"tracestate": "vendor=1"}))
    assert (span["Trace ID"], span["Parent ID"]) == (trace, PARENT)
    upstream = sent_upstream(gateway)
    assert (upstream["traceparent"], upstream["tracestate"]) == (f"00-{trace}-{span['ID']}-01", "vendor=1")


def test_a_malformed_traceparent_starts_a_new_trace(gateway):
    span = span_of(gateway, chat(gateway, extra_headers={"traceparent": "00-nonsense"}))
    assert not span["Parent ID"]
    assert span["Trace ID"] in sent_upstream(gateway)["traceparent"]


def test_an_unsampled_trace_is_passed_on_and_not_exported(gateway):
    trace, context = new_trace(flags="00")
    chat(gateway, extra_headers=context)
    assert trace in sent_upstream(gateway)["traceparent"]
    span_of(gateway, chat(gateway))
    assert trace not in gateway.receiver.text()


def test_metrics_count_what_was_served(gateway):
    for fields in ({}, {"stream": True}, {"temperature": 0}):
        chat(gateway, "counted", **fields).raise_for_status()

    def latest(name, field, **labels):
        labels = {f"dandyroll.{label}": value for label, value in (labels | {"tenant": "counted"}).items()}
        points = [point for point in gateway.receiver.points(name) if labels.items() <= point.items()]
        return points[-1].get(field) if points else None

    def complete():
        return (
            latest("gen_ai.client.inference.duration", "Count") == "3"
            and latest("gen_ai.client.inference.time_to_first_chunk", "Count") == "1"
            and latest("gen_ai.client.inference.usage.input_tokens", "Value") == "300"
            and latest("gen_ai.client.inference.usage.output_tokens", "Value") == "180"
            and latest("dandyroll.choices", "Value", status="marked") == "2"
            and latest("dandyroll.choices", "Value", status="missing") == "0"
            and latest("dandyroll.bypasses", "Value", reason="temperature-zero") == "1"
            and latest("dandyroll.carrier.entropy", "Count") == "3"
        )

    wait_until(complete)
    assert float(latest("dandyroll.carrier.entropy", "Sum")) > 20
    assert gateway.receiver.points("dandyroll.spool.depth")
    assert gateway.receiver.points("dandyroll.redis.down")[-1]["Value"] == "0"


def test_prometheus_accepts_the_scrape_and_tenants_cannot_have_it(gateway):
    chat(gateway, stream=True)
    wait_until(lambda: metric(gateway.metrics_port, "dandyroll_choices_total"))
    scrape = httpx.get(f"http://127.0.0.1:{gateway.metrics_port}/metrics").text
    assert "dandyroll_carrier_entropy_bucket" in scrape
    lint = subprocess.run([tool("promtool"), "check", "metrics"], input=scrape, text=True, capture_output=True)
    assert lint.returncode == 0, lint.stderr
    assert httpx.get(f"{gateway.url}/metrics", headers=headers()).status_code == 404


def test_the_share_that_can_be_traced_is_the_reports_by_declared_or_observed_workload(plugin_gateway):
    port, tenant = free_port(), {"watermark": {"key": "acme-1"}, "metric_workloads": ["support"]}
    with plugin_gateway({"acme": tenant}, metrics_listen=port) as running:
        for label in ("support", "undeclared", ""):
            for fields in ({"max_tokens": 200}, {"max_tokens": 6}, {"max_tokens": 20}, {"temperature": 0}):
                last = chat(running, extra_headers={"x-dandyroll-workload": label}, seed=1, **fields)
        receipt(running, last)
        report = json.loads(dandyroll("audit", "--config", running.folder, "--format", "json").stdout)
        counted = partial(metric, port, "dandyroll_attribution_total", dandyroll_tenant="acme")
        assert [counted(dandyroll_workload=name) for name in ("support", "other", "prose")] == [4] * 3
        assert 0 < counted(dandyroll_traceable="true") == report["total"]["outcomes"]["detectable"] < 9


@pytest.mark.slow
def test_metrics_show_findings_a_filling_redis_stalled_maintenance_and_failing_seals(tmp_path, stack):
    redis = stack.enter_context(redis_server(tmp_path / "redis", "--maxmemory", "100mb"))
    backends = [{"url": stack.enter_context(scripted_backend(tmp_path / "keys")).url, "watermark": "plugin"}]
    port, client = free_port(), connect(redis.url)
    write_config(
        tmp_path, backends, {"acme": {"watermark": MARK}}, redis=redis.url, metrics_listen=port, seals={"every": "0.2s"}
    )
    create_signing_key(tmp_path / "keys")
    running, read = stack.enter_context(serving(tmp_path)), partial(metric, port)

    def sealed(reply):
        return wait_until(lambda: receipt(running, reply)["seal"] == "intact", 60)

    sealed(chat(running))
    wait_until(lambda: 0 < read("dandyroll_redis_fill") < 0.2)
    wait_until(lambda: read("dandyroll_ledger_findings") == read("dandyroll_seals_lag_seconds") == 0)

    client.config_set("maxmemory", 3 * client.info("memory")["used_memory"])
    wait_until(lambda: read("dandyroll_redis_fill") > 0.25)

    sealed(chat(running))
    for key in client.scan_iter("dandyroll:r:*"):
        client.delete(key)
    wait_until(lambda: read("dandyroll_ledger_findings", dandyroll_tenant="acme"), 120)

    (tmp_path / "keys/signing.pem").write_text("damaged")
    wait_until(lambda: read("dandyroll_maintenance_age_seconds") > 2)
    psutil.Process(running.logged("a backend passed its probe")[0]["pid"]).terminate()  # its successor has no key
    wait_until(lambda: read("dandyroll_seals_lag_seconds") > 2, 120)


def test_each_of_thousands_of_tenants_keeps_its_own_series(tmp_path):
    config = load_config(write_config(tmp_path, [], {"acme": {"watermark": "off"}}, metrics_listen=free_port()))
    metrics = Metrics(Fleet(), SimpleNamespace(lost=0, depth=0, fill=0, redis_up=True, seconds_unsealed=0), config)
    with closing(metrics):
        for number in range(2500):
            metrics.count_choice(f"t{number}", MODEL, "gpu", SimpleNamespace(status="weak"), SimpleNamespace(nats=[1]))
        samples = [sample for family in metrics.registry.collect() for sample in family.samples]
    for name in ("dandyroll_choices_total", "dandyroll_carrier_entropy_count"):
        assert len({sample.labels.get("dandyroll_tenant") for sample in samples if sample.name == name}) == 2500


def test_nothing_that_a_caller_wrote_is_exported(gateway):
    canary = "canary-7f3a"
    labelled = {"x-dandyroll-workload": canary, "x-request-id": canary, "baggage": f"note={canary}"}
    failure = {"status": 400, "text": f'{{"error":{{"message":"{canary}"}}}}'}
    for fields in ({"model": canary}, {"messages": [canary], "user": canary, "stop": canary}, {"script": failure}):
        span_of(gateway, chat(gateway, extra_headers=labelled, **fields))
    httpx.get(f"{gateway.url}/{canary}", headers={"Authorization": f"Bearer {canary}"})
    wait_until(lambda: any(point["error.type"] == "not_found" for point in gateway.receiver.points("dandyroll.errors")))
    assert canary not in gateway.receiver.text()


def test_a_stop_flushes_what_was_not_yet_due(plugin_gateway):
    slow = {"OTEL_BSP_SCHEDULE_DELAY": "3600000", "OTEL_METRIC_EXPORT_INTERVAL": "3600000"}
    with otlp_receiver() as receiver, plugin_gateway(env=receiver.env | slow) as gateway:
        chat(gateway)
        assert not receiver.spans()
        gateway.stop()
        wait_until(lambda: receiver.spans() and receiver.points("dandyroll.choices"))


def test_traceparent_is_passed_on_with_no_exporter(plugin_gateway):
    _, context = new_trace()
    with plugin_gateway() as gateway:
        chat(gateway, extra_headers=context)
        assert sent_upstream(gateway)["traceparent"] == context["traceparent"]
        chat(gateway)
        assert "traceparent" not in sent_upstream(gateway)


@pytest.mark.parametrize(
    ("variables", "traces", "metrics"),
    [
        ({}, None, None),
        ({"EXPORTER_OTLP_ENDPOINT": "URL"}, "http", "http"),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "URL"}, "http", None),
        ({"EXPORTER_OTLP_ENDPOINT": "URL", "EXPORTER_OTLP_METRICS_PROTOCOL": "gRPC"}, "http", "grpc"),
        (
            {"EXPORTER_OTLP_ENDPOINT": "URL", "TRACES_EXPORTER": "none", "METRICS_EXPORTER": "OTLP"},
            None,
            "http",
        ),
        ({"EXPORTER_OTLP_ENDPOINT": "URL", "SDK_DISABLED": "True"}, None, None),
    ],
)
def test_the_standard_variables_choose_the_exporters(monkeypatch, variables, traces, metrics):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value.replace("URL", f"http://127.0.0.1:{free_port()}"))
    for signal, transport in (("traces", traces), ("metrics", metrics)):
        exporter = otlp_exporter(signal)
        assert (exporter and type(exporter).__module__.split(".")[-2]) == transport


@pytest.mark.parametrize(("name", "value"), [("SERVICE_NAME", "edge"), ("RESOURCE_ATTRIBUTES", "service.name=edge")])
def test_either_standard_variable_names_the_service(monkeypatch, name, value):
    monkeypatch.setenv(f"OTEL_{name}", value)
    assert resource.__wrapped__().attributes["service.name"] == "edge"
