"""From `init --observe` to marking, beside a gateway that keeps running."""

import json
import re

import pytest

from dandyroll_harness.calls import CHAT, body
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import gateway
from dandyroll_harness.processes import wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_harness.word_tokenizer import write_tokenizer


@pytest.mark.slow
def test_a_tenant_is_observed_then_refused_until_the_engine_marks_and_others_carry_on(tmp_path, monkeypatch):
    def run(*arguments):
        return invoke(*arguments, "--config", tmp_path).stdout

    def state(token):
        with running.http(token) as http:
            reply = http.post(CHAT, json=body(max_tokens=200))
        return reply.headers["x-dandyroll-watermark"] if reply.is_success else reply.status_code

    monkeypatch.chdir(write_tokenizer(tmp_path).parent)
    with scripted_backend(tmp_path / "keys", "off", "--raw") as backend:
        acme, _ = re.findall(r"dr-\S+", invoke("init", tmp_path, "--observe", "--backend", backend.url).stdout)
        news, auditor = re.findall(r"dr-\S+", run("tenants", "add", "news", "--observe"))
        assert "marks nothing" in run("check") and not list(tmp_path.glob("keys/*.key"))
        with gateway(tmp_path) as running, running.http(auditor) as http:
            assert (state(acme), state(news)) == ("off", "off")
            assert wait_until(lambda: http.get("/v1/audit").json()["headline"]["if_marked"])

            run("tenants", "mark", "acme")
            wait_until(lambda: state(acme) == 503 and state(news) == "off")
            backend.change(mark='{"key": "acme-1"}')
            assert "marks with acme-1" in run("check")
            wait_until(lambda: state(acme) == "on", 90, interval=0.5)
            assert state(news) == "off"
            key = json.loads(run("keys", "list", "--format", "json"))
            assert (key["key"], key["state"], key["tenants"], key["committed"]) == ("acme-1", "current", ["acme"], True)
