"""The command line that starts a backend, and the `dandyroll` command where only the plugin is installed."""

import json
import shlex
from pathlib import Path
from urllib.parse import quote

import click

from dandyroll_engine.keys import key_path
from dandyroll_engine.vllm.compatibility import KEYS_SETTING
from dandyroll_engine.watermark import Watermark


def serve_line(model: str, keys: Path, mark: Watermark | None, *, plugin: bool) -> str:
    """Return the `vllm serve` line that starts a plugin backend, or a stock one with this mark."""
    start = f"vllm serve {shlex.quote(model)}"
    if plugin:
        return f"{start} $(dandyroll vllm-args --keys {shlex.quote(str(keys.resolve()))})"
    start += " --logprobs-mode processed_logprobs"
    if mark is None:
        return start
    settings = {
        "algorithm": mark.scheme,
        "key_file": str(key_path(keys.resolve(), mark.key)),
        "context_width": mark.context_width,
        "deduplicate_contexts": mark.dedup,
    }
    return f"{start} --watermark-config {shlex.quote(json.dumps(settings | mark.parameters))}"


def serve_flags(keys: Path) -> list[str]:
    """Return the flags for `vllm serve`. The path is percent-encoded, so that a shell neither splits nor expands it."""
    return [
        "--worker-cls=dandyroll_engine.vllm.worker.Worker",
        "--middleware=dandyroll_engine.vllm.frontend.Admission",
        f"--additional-config.{KEYS_SETTING}={quote(str(keys.absolute()))}",
        "--logprobs-mode=processed_logprobs",
    ]


@click.group()
@click.version_option(package_name="dandyroll-plugin")
def main() -> None:
    """Dandyroll's vLLM plugin. The gateway and its commands are not installed here."""


@main.command()
@click.option(
    "--keys",
    type=click.Path(readable=False, path_type=Path),
    required=True,
    metavar="DIR",
    help="The folder of key files, on the machine that runs vLLM.",
)
def vllm_args(keys: Path) -> None:
    """Print the flags that make vLLM a plugin backend.

    \b
        vllm serve MODEL $(dandyroll vllm-args --keys DIR)

    The same flags serve a GPU and a CPU. The plugin must be installed in vLLM's environment.
    """
    # Printed even for a wrong folder: a shell ignores our failure, and vLLM would start without the plugin.
    click.echo(" ".join(serve_flags(keys)))
    if not keys.is_dir():
        raise click.ClickException(f"{keys} is not a folder here. vLLM will refuse to start unless it finds it.")
