import shlex
from pathlib import Path

import click

from dandyroll_gateway.cli._common import FOLDER, backend_url, show_tokens


@click.command()
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option("--tenant", default="acme", show_default=True, help="The first tenant's name.")
@click.option("--backend", type=backend_url, default="http://127.0.0.1:8000", show_default=True, metavar="URL")
@click.option("--observe", is_flag=True, help="Audit a vLLM as it is, with no key and no mark, and forecast the gain.")
@click.option("--plugin", is_flag=True, help="The backend runs Dandyroll's plugin, not stock vLLM.")
def command(folder: Path, tenant: str, backend: str, observe: bool, plugin: bool) -> None:
    """Write a config folder with a random key and tokens."""
    from dandyroll_engine.vllm.command import serve_line
    from dandyroll_gateway.ledger.signing import create_signing_key
    from dandyroll_policies.config import load_config
    from dandyroll_policies.starter import write_starter

    tokens = write_starter(folder, tenant, backend, plugin=plugin, observe=observe, listen="127.0.0.1:8080")
    create_signing_key(folder / "keys")
    config = f"--config {shlex.quote(str(folder))}"
    steps = [f"dandyroll check {config}", f"dandyroll serve {config}"]
    if plugin or not observe:
        mark = load_config(folder, need="settings").tenants[tenant].watermark
        steps.insert(0, serve_line("MODEL", folder / "keys", mark, plugin=plugin))
    if observe:
        steps += f"dandyroll audit {config}  # what marking would give", f"dandyroll tenants mark {tenant} {config}"
    show_tokens(folder, tenant, tokens)
    click.echo("\n  ".join(["\nNext:\n", *steps]))
