"""LiteLLM and vllm-router, installed on first use into an environment of their own in ~/.cache/dandyroll-peers."""

import fcntl
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from dandyroll_harness.processes import free_port, running, wait_until

HOME = Path.home() / ".cache/dandyroll-peers"
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LITELLM_LOG": "ERROR"}
"""Keeps LiteLLM from fetching its price list and from calling home."""


def installed(program):
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (HOME / "ready").exists():
            uv = sys.executable, "-m", "uv", "--quiet"
            subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, HOME / "venv"], check=True)
            wanted = "litellm[proxy]==1.108.*", "vllm-router==0.2.*"
            subprocess.run([*uv, "pip", "install", "--python", HOME / "venv/bin/python", *wanted], check=True)
            (HOME / "ready").touch()
    return HOME / "venv/bin" / program


@contextmanager
def serving(command, url, log, env=None, verify=False):
    """Yields the process once `url` answers with a success."""

    def answers():
        assert process.poll() is None, log.read_text()[-3000:]
        with suppress(httpx.TransportError):
            return httpx.get(url, verify=verify).is_success

    with running(command, log, OFFLINE | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})) as process:
        wait_until(answers, 600, 0.2)
        yield process


@contextmanager
def vllm_router(folder, *flags):
    """Yields the process, with its address in `.url`."""
    port, quiet = free_port(), ("--log-level", "error", "--worker-startup-check-interval", 1)
    listen = "--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()
    url = f"http://127.0.0.1:{port}"
    with serving(
        [installed("vllm-router"), *flags, *listen, *quiet], f"{url}/v1/models", folder / "router.log"
    ) as process:
        process.url = url
        yield process
