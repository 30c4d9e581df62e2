from pathlib import Path

import click


@click.command()
@click.option(
    "--keys",
    type=click.Path(readable=False, path_type=Path),
    required=True,
    metavar="DIR",
    help="The folder of key files, on the machine that runs vLLM.",
)
def command(keys: Path) -> None:
    """Print the flags that make vLLM a plugin backend.

    \b
        vllm serve MODEL $(dandyroll vllm-args --keys DIR)

    The same flags serve a GPU and a CPU. vLLM's Python must be able to import dandyroll_engine.
    """
    from dandyroll_engine.vllm import serve_flags

    # Printed even for a wrong folder: a shell ignores our failure, and vLLM would start without the plugin.
    click.echo(" ".join(serve_flags(keys)))
    if not keys.is_dir():
        raise click.ClickException(f"{keys} is not a folder here. vLLM will refuse to start unless it finds it.")
