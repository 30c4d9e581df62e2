"""The alerts and the dashboard, against a real Prometheus that scrapes a real gateway."""

import json
import re
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from dandyroll_harness.calls import chat
from dandyroll_harness.gateway import gateway, write_config
from dandyroll_harness.processes import free_port, running, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_harness.tools import tool
from tests.deploy.image import DEPLOY, run

ALERTS, CASES = DEPLOY / "monitoring/alerts.yaml", Path(__file__).with_name("alert_cases.yaml")
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    program, folder = tool("prometheus"), tmp_path_factory.mktemp("monitored")
    port, metrics_port = free_port(), free_port()
    scrape = {"job_name": "dandyroll", "static_configs": [{"targets": [f"127.0.0.1:{metrics_port}"]}]}
    settings = {"global": {"scrape_interval": "300ms"}, "scrape_configs": [scrape]}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    flags = f"--config.file={folder}/prometheus.yaml --storage.tsdb.path={folder}/data"
    tenants = {"acme": {"watermark": {"key": "acme-1", "scheme": "gumbel"}}}
    with (
        running([program, *flags.split(), f"--web.listen-address=127.0.0.1:{port}"], folder / "prometheus.log"),
        scripted_backend(folder / "keys") as backend,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1") as client,
    ):
        write_config(folder, [{"url": backend.url, "watermark": "plugin"}], tenants, metrics_listen=metrics_port)

        def rates_show():
            for fields in ({"stream": True}, {"temperature": 0}, {"model": "another"}):
                chat(served, **fields)
            with suppress(httpx.HTTPError):
                return query(client, "increase(dandyroll_errors_total[1m]) > 2")

        with gateway(folder) as served:
            wait_until(rates_show, 120, interval=0.3)
            yield client


def query(prometheus, expression):
    return prometheus.get("/query", params={"query": expression}).raise_for_status().json()["data"]["result"]


def test_promtool_accepts_the_rules():
    run(tool("promtool"), "check", "rules", "--lint-fatal", ALERTS)


def test_each_alert_fires_when_it_should_and_only_then():
    run(tool("promtool"), "test", "rules", CASES)
    assert {rule["alert"] for rule in RULES} == set(re.findall(r'alertname="(\w+)"', CASES.read_text()))


def test_every_metric_and_label_that_is_named_exists(prometheus):
    texts = [*(re.sub(r'"[^"]*"', "", rule["expr"]) + str(rule["annotations"]) for rule in RULES), str(DASHBOARD)]
    series = [result["metric"] for result in query(prometheus, '{job="dandyroll"}')]
    exposed = {name for labels in series for name in (labels["__name__"], *labels)}
    assert set(re.findall(r"\b(?:dandyroll|gen_ai|error)_\w+", " ".join(texts))) <= exposed


def test_the_docs_list_every_metric_and_alert(prometheus):
    page = (DEPLOY.parent / "docs/telemetry.md").read_text()
    series = query(prometheus, '{__name__=~"dandyroll_.*|gen_ai_.*"}')
    names = {re.sub("_(bucket|count|sum)$", "", result["metric"]["__name__"]) for result in series}
    assert not [name for name in names | {rule["alert"] for rule in RULES} if f"`{name}`" not in page]


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_panel_has_something_to_show(prometheus, panel):
    for target in panel["targets"]:
        results = query(prometheus, re.sub(r"\$__\w+", "1m", target["expr"]).replace("$tenant", "acme"))
        assert results and all(result["value"][1] != "NaN" for result in results)
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= results[0]["metric"].keys()
