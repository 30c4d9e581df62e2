"""The local engine as a real server: a plugin backend that needs no vLLM."""

import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from dandyroll_engine.local import DEFAULT_MODEL as MODEL
from dandyroll_harness.processes import KEEP_FREED_MEMORY, free_port, running, wait_until

__all__ = ["MODEL", "local_engine"]


@contextmanager
def local_engine(keys, *flags, port=None, log=None):
    """Yields the URL once the engine is healthy. `keys` is its folder of keys, which may grow while it runs."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "dandyroll_engine.local", "--keys", keys, "--port", port, *flags]

    def healthy():
        assert process.poll() is None, f"the local engine exited:\n{log.read_text(errors='replace')[-4000:]}"
        with suppress(httpx.TransportError):
            return client.get(f"{url}/health").is_success

    with tempfile.TemporaryDirectory() as folder, httpx.Client(trust_env=False) as client:
        log = log or Path(folder, "engine.log")
        # One thread: a second would spin on the core that the gateway and the test need.
        with running(command, log, {"OMP_NUM_THREADS": "1"} | KEEP_FREED_MEMORY) as process:
            wait_until(healthy, timeout=600, interval=0.2)
            yield url
