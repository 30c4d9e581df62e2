"""`dandyroll demo`: start the whole product on one CPU, send four kinds of request, and show what was recorded."""

import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import textwrap
import time
import webbrowser
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from rich.console import Console

from dandyroll_engine.local import DEFAULT_MODEL
from dandyroll_gateway.jobs import end_with_parent
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_policies.admin import Tokens, write_starter
from dandyroll_policies.config import SETTINGS_FILE
from dandyroll_policies.editing import editing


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


_COMMAND = "dandyroll_gateway.cli"

console = Console(markup=False, highlight=False, soft_wrap=True)


class Example(NamedTuple):
    name: str
    temperature: float
    turns: tuple[str, ...]


EXAMPLES = (
    Example("A story", 0.9, ("Write a short story about a lighthouse keeper.",)),
    Example("Code", 0.7, ("Write a Python function that checks whether a number is prime.",)),
    Example("JSON", 0.7, ("Describe Rome in JSON.", '{"city": "Rome", "country": "Italy"}', "Describe Paris in JSON.")),
    Example("Temperature 0", 0, ("Explain in a few sentences why the sky is blue.",)),
)

_MEANINGS = {
    "marked": "the mark was found in its tokens",
    "weak": "the model had too little choice for a mark to show",
    "missing": "there was room for a mark, and it is not there",
    "bypassed": "these settings leave no room for a mark",
}


def run(folder: Path, port: int, report: Path, *, stay: bool) -> None:
    engine_port = free_port()
    engine, gateway = f"http://127.0.0.1:{engine_port}", f"http://127.0.0.1:{port}"
    tokens = write_starter(folder, "acme", engine, plugin=True, listen=f"127.0.0.1:{port}")
    with editing(folder / SETTINGS_FILE) as settings:
        settings["backends"][0]["engines"] = 1  # fewer probes, which a CPU feels
    create_signing_key(folder / "keys")
    with ExitStack() as running:
        with _step(f"1/3 Starting {DEFAULT_MODEL} on the CPU. The first run downloads 270 MB and compiles"):
            options = "--keys", folder / "keys", "--port", engine_port
            wait = running.enter_context(service("dandyroll_engine.local", *options, log=folder / "engine.log"))
            wait(f"{engine}/health")
        with _step("2/3 Starting Redis and the gateway, which probes the engine for the tenant's mark"):
            serve = "serve", "--config", folder
            wait = running.enter_context(service(_COMMAND, *serve, log=folder / "gateway.log"))
            wait(f"{gateway}/readyz")
        with _step("3/3 Sending four requests"), ThreadPoolExecutor() as pool:
            results = list(pool.map(partial(_send, gateway, tokens), EXAMPLES))
        for example, (text, receipt) in zip(EXAMPLES, results, strict=True):
            _show(example, text, receipt)

        console.rule("dandyroll audit")
        for arguments in ((), ("--format", "html", str(report))):
            subprocess.run([sys.executable, "-m", _COMMAND, "audit", "--config", folder, *arguments], check=True)
        console.rule("Your turn")
        console.print(_instructions(gateway, tokens, folder))
        console.print(f"The audit as a page: {report.resolve()}")
        if stay:
            console.print(f"The console: {gateway}/ (sign in with {tokens.auditor})")
            if sys.stdout.isatty() and any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
                webbrowser.open(gateway)  # with no screen it would start a browser in this terminal
            console.print("The gateway is running. Press Ctrl-C to stop.", style="bold")
            signal.pause()


@contextmanager
def _step(title: str) -> Iterator[None]:
    console.print(f"{title}.")
    with console.status(""):
        yield


def _send(gateway: str, tokens: Tokens, example: Example) -> tuple[str, dict[str, Any]]:
    messages = [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), example.turns)]
    body = {"model": DEFAULT_MODEL, "messages": messages, "temperature": example.temperature, "max_tokens": 150}
    with httpx.Client(base_url=f"{gateway}/v1", timeout=600, trust_env=False) as client:
        reply = client.post("/chat/completions", json=body, headers={"Authorization": f"Bearer {tokens.api}"})
        path = f"/receipts/{reply.raise_for_status().headers['x-request-id']}"
        receipt = client.get(path, headers={"Authorization": f"Bearer {tokens.auditor}"})
    return reply.json()["choices"][0]["message"]["content"], receipt.raise_for_status().json()


def _show(example: Example, text: str, receipt: dict[str, Any]) -> None:
    console.rule(example.name)
    console.print(textwrap.shorten(text, 300, placeholder=" ..."), style="dim")
    status = receipt["status"]
    console.print(f"{status}: {_MEANINGS[status]}", style="bold green" if status == "marked" else "bold yellow")
    console.print(
        f"receipt {receipt['id']}, key {receipt['key']}, warnings: {', '.join(receipt['warnings']) or 'none'}\n"
        f"{receipt['tokens']} tokens, {receipt['carrier_nats']:.0f} nats of carrier entropy, "
        f"p = {receipt['p_value']:.1g} from the text alone, {receipt['p_value_informed']:.1g} informed"
    )


def _instructions(gateway: str, tokens: Tokens, folder: Path) -> str:
    return f"""\
from openai import OpenAI

client = OpenAI(base_url="{gateway}/v1", api_key="{tokens.api}")
reply = client.chat.completions.with_raw_response.create(
    model="{DEFAULT_MODEL}", messages=[{{"role": "user", "content": "Tell me a story."}}], max_tokens=100
)
print(reply.parse().choices[0].message.content, reply.headers["x-request-id"])

curl -H "Authorization: Bearer {tokens.auditor}" {gateway}/v1/receipts/REQUEST_ID
dandyroll detect --config {folder} story.txt
"""
