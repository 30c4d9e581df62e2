from pathlib import Path

import click


@click.command()
@click.option(
    "--keys",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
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

    click.echo(" ".join(serve_flags(keys)))
