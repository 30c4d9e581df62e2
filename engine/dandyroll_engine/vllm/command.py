"""The `dandyroll` command where only the plugin is installed. The full command has the same `vllm-args`."""

from pathlib import Path

import click

from dandyroll_engine.vllm import serve_flags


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
