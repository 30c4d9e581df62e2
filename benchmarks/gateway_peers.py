"""The proxies that the gateway is measured beside. Each starts one worker in front of `backend`."""

import secrets
import sys
from contextlib import contextmanager, suppress

import httpx
import yaml

from dandyroll_harness.calls import CHAT, body
from dandyroll_harness.peers import OFFLINE, installed
from dandyroll_harness.processes import free_port, running, wait_until
from dandyroll_harness.scripted_backend import MODEL

TOKEN = f"sk-{secrets.token_hex(32)}"
"""Both the gateway and LiteLLM check it."""
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}

_NGINX = """
daemon off; pid {folder}/nginx.pid; error_log stderr; worker_processes 1; worker_rlimit_nofile 8192;
events {{ worker_connections 4096; }}
http {{
    access_log off; client_max_body_size 32m; client_body_buffer_size 1m; keepalive_requests 1000000;
    upstream backend {{ server {address}; keepalive 1000; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        location / {{
            proxy_pass http://backend; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        }}
    }}
}}
"""


def litellm(folder, port, backend):
    parameters = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{backend}/v1", "api_key": "none"}
    (folder / "litellm.yaml").write_text(
        yaml.safe_dump({"model_list": [{"model_name": MODEL, "litellm_params": parameters}]})
    )
    return [installed("litellm"), "--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", port]


def router(folder, port, backend):
    quiet = (
        "--policy",
        "round_robin",
        "--log-level",
        "error",
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    )
    return [installed("vllm-router"), "--worker-urls", backend, "--host", "127.0.0.1", "--port", port, *quiet]


def nginx(folder, port, backend):
    (folder / "nginx.conf").write_text(_NGINX.format(folder=folder, port=port, address=backend.removeprefix("http://")))
    return ["nginx", "-c", folder / "nginx.conf"]


def byte_copy(folder, port, backend):
    return [sys.executable, "-m", "benchmarks.copying_proxy", port, backend]


PEERS = {"LiteLLM": litellm, "byte copy": byte_copy, "vllm-router": router, "nginx": nginx}


@contextmanager
def peer(name, folder, backend):
    """Yields the process, with its address in `.url`, once it relays a request."""
    port, log = free_port(), folder / f"{name}.log"
    env = OFFLINE | {"LITELLM_MASTER_KEY": TOKEN}

    def relays():
        assert process.poll() is None, log.read_text()[-3000:]
        with suppress(httpx.TransportError):
            return httpx.post(process.url + CHAT, json=body(), headers=AUTHORIZATION, timeout=60).is_success

    with running(PEERS[name](folder, port, backend), log, env) as process:
        process.url = f"http://127.0.0.1:{port}"
        wait_until(relays, 300, 0.5)
        yield process
