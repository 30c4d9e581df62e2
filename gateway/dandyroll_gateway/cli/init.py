import shlex
from pathlib import Path

import click

from dandyroll_gateway.cli._common import FOLDER, show_tokens


@click.command()
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option("--tenant", default="acme", show_default=True, help="The first tenant's name.")
@click.option("--backend", default="http://127.0.0.1:8000", show_default=True, metavar="URL")
@click.option("--plugin", is_flag=True, help="The backend runs Dandyroll's plugin, not stock vLLM.")
def command(folder: Path, tenant: str, backend: str, plugin: bool) -> None:
    """Write a config folder with a random key and tokens."""
    from dandyroll_gateway.ledger.signing import create_signing_key
    from dandyroll_gateway.vllm.command_line import serve_line
    from dandyroll_policies.config import load_config
    from dandyroll_policies.settings import backend_url
    from dandyroll_policies.starter import write_starter

    try:
        backend = backend_url(backend)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--backend") from None
    tokens = write_starter(folder, tenant, backend, plugin=plugin, listen="127.0.0.1:8080")
    create_signing_key(folder / "keys")
    mark = load_config(folder).tenants[tenant].watermark
    quoted = shlex.quote(str(folder))
    show_tokens(folder, tenant, tokens)
    click.echo("\nNext:\n")
    click.echo(f"  {serve_line('MODEL', folder / 'keys', mark, plugin=plugin)}")
    click.echo(f"  dandyroll check --config {quoted}\n  dandyroll serve --config {quoted}")
