"""`dandyroll demo`: start the whole product on one CPU, send four kinds of request, and show what was recorded."""

import importlib.util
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
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import httpx
from rich.console import Console

from dandyroll_engine.local import DEFAULT_MODEL
from dandyroll_gateway.cli._common import FOLDER
from dandyroll_gateway.jobs import end_with_parent
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_policies.admin import TenantTokens, write_starter
from dandyroll_policies.config import SETTINGS_FILE
from dandyroll_policies.editing import editing

_CLI = "dandyroll_gateway.cli"
_EXAMPLES = {
    "A story": (0.9, ["Write a short story about a lighthouse keeper."]),
    "Code": (0.7, ["Write a Python function that checks whether a number is prime."]),
    "JSON": (0.7, ["Describe Rome in JSON.", '{"city": "Rome", "country": "Italy"}', "Describe Paris in JSON."]),
    "Temperature 0": (0, ["Explain in a few sentences why the sky is blue."]),
}
"""Each request's temperature and turns, by its title."""
_MEANINGS = {
    "marked": "the mark was found in its tokens",
    "weak": "the model had too little choice for a mark to show",
    "missing": "there was room for a mark, and it is not there",
    "bypassed": "these settings leave no room for a mark",
}

console = Console(markup=False, highlight=False, soft_wrap=True)


@click.command()
@click.option("--exit", "exit_when_done", is_flag=True, help="Stop after the report, instead of serving on.")
@click.option("--port", type=click.IntRange(1, 65535), help="The gateway's.  [default: 8080, or a free one]")
@click.option("--config", "folder", type=FOLDER, metavar="DIR", help="A new folder, to keep the config and records.")
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), default="dandyroll-report.html", show_default=True
)
def command(exit_when_done: bool, port: int | None, folder: Path | None, report: Path) -> None:
    """Run a small model, Redis and the gateway on this CPU, and audit four requests."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise click.ClickException("the demo needs Dandyroll's `demo` extra: in a checkout, pip install '.[demo]'")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="dandyroll-demo-") as scratch, suppress(KeyboardInterrupt), ExitStack() as running:
        folder = folder or Path(scratch)
        gateway, tokens = _start(running, folder, port or _free_port(8080))
        console.print("3/3 Sending four requests.")
        with console.status(""), ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda example: _send(gateway, tokens, *example), _EXAMPLES.values()))
        for title, (text, receipt) in zip(_EXAMPLES, results, strict=True):
            _show(title, text, receipt)

        console.rule("dandyroll audit")
        for arguments in ((), ("--format", "html", str(report))):
            subprocess.run([sys.executable, "-m", _CLI, "audit", "--config", folder, *arguments], check=True)
        console.rule("Your turn")
        console.print(_instructions(gateway, tokens, folder))
        console.print(f"The audit as a page: {report.resolve()}")
        if not exit_when_done:
            console.print(f"The console: {gateway}/ (sign in with {tokens.auditor})")
            if sys.stdout.isatty() and any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
                webbrowser.open(gateway)  # with no screen it would start a browser in this terminal
            console.print("The gateway is running. Press Ctrl-C to stop.", style="bold")
            signal.pause()


def _start(running: ExitStack, folder: Path, port: int) -> tuple[str, TenantTokens]:
    """Write a config, and run the engine and gateway until `running` closes. Return the gateway's URL and tokens."""

    def start(log: Path, ready_url: str, module: str, *arguments: object) -> None:
        process = multiprocessing.get_context("spawn").Process(target=_run_module, args=(module, arguments, log))
        process.start()
        running.callback(process.join)
        running.callback(process.terminate)
        with console.status(""):
            while process.is_alive():
                with suppress(httpx.TransportError):
                    if httpx.get(ready_url, trust_env=False).is_success:
                        return
                time.sleep(0.2)
        raise click.ClickException(f"{module} did not start:\n{log.read_text(errors='replace')[-2000:]}")

    engine_port, keys = _free_port(), folder / "keys"
    engine, gateway = f"http://127.0.0.1:{engine_port}", f"http://127.0.0.1:{port}"
    tokens = write_starter(folder, "acme", engine, plugin=True, listen=f"127.0.0.1:{port}")
    with editing(folder / SETTINGS_FILE) as settings:
        settings["backends"][0]["engines"] = 1  # fewer probes, which a CPU feels
    create_signing_key(keys)
    console.print(f"1/3 Starting {DEFAULT_MODEL} on the CPU. The first run downloads 270 MB and compiles.")
    start(folder / "engine.log", f"{engine}/health", "dandyroll_engine.local", "--keys", keys, "--port", engine_port)
    console.print("2/3 Starting Redis and the gateway, which probes the engine for the tenant's mark.")
    start(folder / "gateway.log", f"{gateway}/readyz", _CLI, "serve", "--config", folder)
    return gateway, tokens


def _run_module(module: str, arguments: tuple[object, ...], log: Path) -> None:
    """Do as `python -m` does, in a process that ends with the demo however the demo ends."""
    os.setsid()  # Ctrl-C is for the demo, which stops us in order
    end_with_parent()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv[1:] = map(str, arguments)
    runpy.run_module(module, run_name="__main__")


def _free_port(preferred: int = 0) -> int:
    with socket.socket() as trial:
        try:
            trial.bind(("127.0.0.1", preferred))
        except OSError:
            trial.bind(("127.0.0.1", 0))
        return int(trial.getsockname()[1])


def _send(gateway: str, tokens: TenantTokens, temperature: float, turns: list[str]) -> tuple[str, dict[str, Any]]:
    """Return the text of the reply, and its receipt."""
    messages = [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)]
    body = {"model": DEFAULT_MODEL, "messages": messages, "temperature": temperature, "max_tokens": 150}
    with httpx.Client(base_url=f"{gateway}/v1", timeout=600, trust_env=False) as client:
        reply = client.post("/chat/completions", json=body, headers={"Authorization": f"Bearer {tokens.api}"})
        path = f"/receipts/{reply.raise_for_status().headers['x-request-id']}"
        receipt = client.get(path, headers={"Authorization": f"Bearer {tokens.auditor}"})
    return reply.json()["choices"][0]["message"]["content"], receipt.raise_for_status().json()


def _show(title: str, text: str, receipt: dict[str, Any]) -> None:
    console.rule(title)
    console.print(textwrap.shorten(text, 300, placeholder=" ..."), style="dim")
    status = receipt["status"]
    console.print(f"{status}: {_MEANINGS[status]}", style="bold green" if status == "marked" else "bold yellow")
    console.print(
        f"receipt {receipt['id']}, key {receipt['key']}, warnings: {', '.join(receipt['warnings']) or 'none'}\n"
        f"{receipt['tokens']} tokens, {receipt['carrier_nats']:.0f} nats of carrier entropy, "
        f"p = {receipt['p_value']:.1g} from the text alone, {receipt['p_value_informed']:.1g} informed"
    )


def _instructions(gateway: str, tokens: TenantTokens, folder: Path) -> str:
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
