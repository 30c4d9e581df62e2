"""Each recipe of docs/recipes.md, as it is written there, against the real program."""

import os
import re
import shlex
import ssl
import subprocess
import sys
from itertools import islice
from pathlib import Path

import httpx
import openai
import pytest
import trustme
import yaml

from dandyroll_harness.calls import CHAT, body, chat, headers, receipt
from dandyroll_harness.gateway import gateway, write_config
from dandyroll_harness.peers import installed, serving, vllm_router
from dandyroll_harness.processes import dandyroll, free_port, wait_until
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from dandyroll_harness.tools import tool

pytestmark = pytest.mark.slow

BLOCKS = re.findall(r"```\w+\n(.*?)```", (Path(__file__).parents[2] / "docs/recipes.md").read_text(), re.DOTALL)
TEAMS = {name: {"watermark": {"key": f"{name}-1"}, "pseudonyms": True} for name in ("acme", "bolt")}
STORY = [{"role": "user", "content": "Tell me a story."}]
FAILED = "a backend failed its probe"

KEYS_OF_LITELLM = """
from litellm.proxy._types import UserAPIKeyAuth

async def check(request, api_key):
    _, team, alias = api_key.split("-")
    return UserAPIKeyAuth(api_key=api_key, team_id=team or None, team_alias=team or None, key_alias=alias)
"""


def recipe(start, **replacements):
    (text,) = (block for block in BLOCKS if block.startswith(start))
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Eight engines with the plugin. One process serves all their ports."""
    folder, ports = tmp_path_factory.mktemp("cfg") / "cfg", [free_port() for _ in range(7)]
    with scripted_backend(
        folder / "keys", "plugin", "--side-channel", "--responses", "--more-ports", *ports
    ) as backend:
        backend.change(names_replies=True)
        backend.folder, backend.urls = folder, [f"http://127.0.0.1:{port}" for port in (backend.port, *ports)]
        yield backend


@pytest.fixture(scope="module")
def running(engines):
    """Behind it is vllm-router, so every recipe here also passes through that."""
    flags = shlex.split(recipe("vllm-router", **{"http://gpu-1:8000 http://gpu-2:8000": " ".join(engines.urls)}))[1:]
    with vllm_router(engines.folder.parent, *flags) as router:
        (backend,) = yaml.safe_load(recipe("# dandyroll.yaml", **{"http://router:30000": router.url}))["backends"]
        (engines.folder / "pseudonyms.secret").write_text("s" * 64)
        write_config(engines.folder, [backend | {"engines": None}], TEAMS, pseudonym_secret_file="pseudonyms.secret")
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        script = recipe("export DANDYROLL_TOKEN") + "echo $DANDYROLL_TOKEN"
        token = subprocess.check_output(["bash", "-ec", script], cwd=engines.folder.parent, env=env, text=True)
        with gateway(engines.folder) as running:
            running.trusted_token = token.strip()
            yield running


@pytest.fixture(scope="module")
def litellm(running, tmp_path_factory):
    """Returns a client for a key of LiteLLM's, which is spelt sk-TEAM-ALIAS."""
    folder, port = tmp_path_factory.mktemp("litellm"), free_port()
    config = recipe("# config.yaml", MODEL=MODEL, **{"http://dandyroll:8080": running.url})
    (folder / "config.yaml").write_text(
        config + "general_settings: {custom_auth: keys.check}\nrouter_settings: {num_retries: 0}\n"
    )
    (folder / "dandyroll_headers.py").write_text(recipe("# dandyroll_headers.py"))
    (folder / "keys.py").write_text(KEYS_OF_LITELLM)
    command = [installed("litellm"), "--config", folder / "config.yaml", "--host", "127.0.0.1", "--port", port]
    url, env = (
        f"http://127.0.0.1:{port}",
        {"DANDYROLL_TOKEN": running.trusted_token, "LITELLM_MASTER_KEY": "sk-" + "m" * 40},
    )
    with serving(command, f"{url}/health/liveliness", folder / "log", env):
        yield lambda key: openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("team", TEAMS)
def test_two_litellm_teams_get_their_own_marks_through_one_credential(running, litellm, team, stream):
    create = litellm(f"sk-{team}-helpdesk").chat.completions.with_raw_response.create
    reply = create(model="chat", messages=STORY, stream=stream, user="ada")
    (reply_id,) = {chunk.id for chunk in reply.parse()} if stream else {reply.parse().id}
    with running.http(running.trusted_token) as http:
        record = http.get(f"/v1/receipts/{reply_id}", headers={"x-dandyroll-tenant": team}).raise_for_status().json()
    assert (record["tenant"], record["key"], record["status"]) == (team, f"{team}-1", "marked")
    assert (record["workload"], record["caller"], bool(record["user"])) == ("helpdesk", "litellm", True)
    assert reply.headers["llm_provider-x-request-id"] == record["id"]
    assert reply.headers["llm_provider-x-dandyroll-watermark"] == "on"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("completions", {"prompt": "Once"}),
        ("responses", {"input": "Hi"}),
        ("messages", {"messages": STORY, "max_tokens": 60}),
    ],
)
def test_litellms_other_apis_are_marked_and_lead_to_a_receipt(running, litellm, path, fields, stream):
    client = litellm("sk-bolt-helpdesk")
    fields, key = fields | {"model": "chat", "stream": stream}, {"Authorization": f"Bearer {client.api_key}"}
    reply = httpx.post(f"{client.base_url}{path}", json=fields, headers=key, timeout=120)
    assert reply.is_success, reply.text
    own_id = re.search(r'"id": ?"([^"]+)"', reply.text)[1]
    record = running.receipt("bolt", reply.headers["llm_provider-x-request-id"] if path == "responses" else own_id)
    assert (record["key"], record["status"]) == ("bolt-1", "marked")


def test_no_client_of_litellm_is_served_without_its_own_tenant(running, engines, litellm):
    served, claim = engines.seen()["served"], {"X-Dandyroll-Tenant": "acme"}
    attempts = (
        {},
        {"extra_headers": claim},
        {"extra_body": {"extra_headers": claim}},
        {"extra_body": {"headers": claim}},
    )
    for key in ("sk--teamless", "sk-stranger-helpdesk"):
        for attempt in attempts:
            with pytest.raises(openai.APIStatusError, match="x-dandyroll-tenant"):
                litellm(key).chat.completions.create(model="chat", messages=STORY, **attempt)
    assert engines.seen()["served"] == served
    reply = litellm("sk-bolt-helpdesk").chat.completions.create(model="chat", messages=STORY, **attempts[2])
    assert running.receipt("bolt", reply.id)["key"] == "bolt-1"


def test_nginx_ends_tls_and_passes_streams_large_requests_and_receipts(running, engines, tmp_path):
    authority, port = trustme.CA(), free_port()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "server.key")
    places = {"443": f"127.0.0.1:{port}", "/etc/nginx/tls": tmp_path, "http://dandyroll:8080": running.url}
    temporary = " ".join(
        f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; error_log stderr; events {{}}\n"
        f"http {{ access_log off; {temporary}\n{recipe('# dandyroll.conf', **places)} }}"
    )
    authority.configure_trust(trust := ssl.create_default_context())
    url, command = f"https://127.0.0.1:{port}", [tool("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"]
    with (
        serving(command, f"{url}/readyz", tmp_path / "log", verify=trust),
        httpx.Client(base_url=url, headers=headers() | {"Cookie": "g" * 30_000}, verify=trust, timeout=120) as http,
    ):
        reply = http.post(CHAT, json=body(messages=[{"role": "user", "content": "word " * 400_000}]))
        for reply_id in (reply.json()["id"], reply.headers["x-request-id"]):
            assert http.get(f"/v1/receipts/{reply_id}").json()["status"] == "marked"

        aborted = engines.seen()["aborted"]
        with http.stream("POST", CHAT, json=body(stream=True, script={"hold_after": 5})) as stream:
            assert len(list(islice(filter(None, stream.iter_lines()), 5))) == 5  # while the engine holds the rest
        wait_until(lambda: engines.seen()["aborted"] > aborted)
        assert receipt(running, stream)["ending"] == "client_left"
    assert "temporary file" not in (tmp_path / "log").read_text()


def test_no_tenant_can_take_a_router_out(running, engines):
    probes, other_tokens = engines.seen()["probes"], {"replace": [['"token_ids":[', '"token_ids":[1']]}
    for _ in range(5):
        reply = chat(running, stream=True, include_reasoning=False, script=other_tokens)
        assert receipt(running, reply)["status"] == "missing"
    wait_until(lambda: engines.seen()["probes"] >= probes + 80, 120)
    assert receipt(running, chat(running))["status"] == "marked"
    assert not running.logged(FAILED)


def test_one_engine_in_eight_that_stops_marking_takes_the_router_out_within_a_minute(running, engines):
    """The traffic is too short to show anything, so only the routine probes can notice."""
    engines.change(off_at_ports=[httpx.URL(engines.urls[5]).port])
    wait_until(lambda: chat(running, max_tokens=3).status_code == 503, 60, interval=0.5)
    result = dandyroll("check", "--config", engines.folder, check=False)
    assert (result.returncode, "an engine behind this address does not" in result.stdout) == (1, True), result.stdout
    assert chat(running).status_code == 503  # it has been tried again meanwhile
    engines.change(off_at_ports=[])
    wait_until(lambda: chat(running).is_success, 120, interval=0.2)
