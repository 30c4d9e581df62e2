"""Real processes on loopback, gone when the test is."""

import itertools
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import redis

from dandyroll_gateway.ledger.storage.embedded import server_binary

DANDYROLL = shlex.split(os.environ.get("DANDYROLL_COMMAND", "")) or [sys.executable, "-m", "dandyroll_gateway.cli"]
"""Set DANDYROLL_COMMAND to test or time another install, such as an earlier release."""

KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""For a model's process, as tcmalloc would have it. Each step's tensors would otherwise pay for page faults."""

# Below the range from which outgoing connections take theirs, and apart for each of pytest's workers.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw7").removeprefix("gw")) % 8
_PORTS = itertools.cycle(random.sample(range(10_000 + 2000 * _WORKER, 12_000 + 2000 * _WORKER), 2000))


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


def wait_until(condition, timeout=30, interval=0.05):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(interval)
    return value


@contextmanager
def running(command, log, env=None):
    """A process in a group of its own, with its output in the file `log`."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if "COVERAGE_PROCESS_CONFIG" in os.environ:  # a process that is killed does not save what it covered
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def dandyroll(*arguments, check=True, **options):
    """Run the command as a user would."""
    result = subprocess.run([*DANDYROLL, *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@contextmanager
def redis_server(folder, *options, port=None):
    """Yields the process, with its address in `.url` and `.port`. Starting one again in `folder` keeps the data."""
    port = port or free_port()
    folder.mkdir(parents=True, exist_ok=True)
    command = [
        server_binary(),
        "--port",
        port,
        "--bind",
        "127.0.0.1",
        "--dir",
        folder,
        "--save",
        "",
        *options,
    ]

    def answers():
        with suppress(redis.ConnectionError), redis.Redis(port=port, retry=None) as client:
            return client.ping()

    with running(command, folder / "redis.log") as process:
        wait_until(answers)
        process.url, process.port = f"redis://127.0.0.1:{port}", port
        yield process
