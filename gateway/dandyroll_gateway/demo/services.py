"""The demo's own servers, which end when it does."""

import multiprocessing
import os
import runpy
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from dandyroll_gateway.proxy.jobs import end_with_parent


class ServiceError(RuntimeError):
    pass


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def service(module: str, *arguments: object, log: Path) -> Iterator[Callable[[str], None]]:
    """Run `python -m module`. Yields a function that waits until a URL of it answers."""
    process = multiprocessing.get_context("spawn").Process(target=_run, args=(module, list(map(str, arguments)), log))
    process.start()

    def wait_for(url: str) -> None:
        while process.is_alive():
            with suppress(httpx.TransportError):
                if httpx.get(url, trust_env=False).is_success:
                    return
            time.sleep(0.2)
        raise ServiceError(f"{module} did not start:\n{log.read_text(errors='replace')[-2000:]}")

    try:
        yield wait_for
    finally:
        process.terminate()
        process.join()


def _run(module: str, arguments: list[str], log: Path) -> None:
    os.setsid()  # Ctrl-C is for the demo, which stops us in order
    end_with_parent()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
