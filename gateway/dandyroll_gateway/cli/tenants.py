import shlex
from pathlib import Path

import click

from dandyroll_gateway.cli._common import (
    backend_url,
    config_option,
    config_to_edit,
    format_option,
    show_rows,
    show_stock_engine,
    show_tokens,
)


@click.group()
def command() -> None:
    """Add, list and retire tenants, and turn on their marks."""


@command.command()
@click.argument("name")
@config_option
@click.option("--observe", is_flag=True, help="Audit it with no key and no mark.")
def add(name: str, folder: Path, observe: bool) -> None:
    """Write a tenant's file, with a key and two tokens of its own."""
    from dandyroll_policies.config import load_config
    from dandyroll_policies.starter import add_tenant

    with config_to_edit(folder) as config:
        show_tokens(folder / f"tenants/{name}.yaml", name, add_tenant(config, name, observe=observe))
    config = load_config(folder, need="settings")
    show_stock_engine(config, config.tenants[name].watermark)


@command.command()
@click.argument("name")
@config_option
@click.option(
    "--backend", "urls", type=backend_url, multiple=True, metavar="URL", help="Of several, one that will mark."
)
@click.option("--plugin", is_flag=True, help="The backend will run Dandyroll's plugin, not stock vLLM.")
def mark(name: str, folder: Path, urls: tuple[str, ...], plugin: bool) -> None:
    """Go from observing a tenant to marking: make its key, and declare it for the tenant and the backend."""
    from dandyroll_engine.vllm.command import serve_line
    from dandyroll_policies.admin import start_marking

    with config_to_edit(folder) as config:
        watermark = start_marking(config, name, urls, plugin=plugin)
    click.echo(f"{name} now marks with {watermark.key}. Its requests get a 503 until a backend does.")
    if urls or not any(backend.plugin for backend in config.settings.backends):
        line = serve_line("MODEL", folder / "keys", watermark, plugin=plugin)
        click.echo(f"Start vLLM again with these flags beside your own:\n\n  {line}")
    else:
        click.echo(f"Give the engines keys/{watermark.key}.key, unless they read this folder.\n")
    click.echo(f"  dandyroll check --config {shlex.quote(str(folder))}")


@command.command()
@click.argument("name")
@config_option
def retire(name: str, folder: Path) -> None:
    """End a tenant's tokens. Its text stays attributable, and its records readable until they expire."""
    from dandyroll_policies.admin import retire_tenant

    with config_to_edit(folder) as config:
        retire_tenant(config, name)
    click.echo(f"{name} is retired, and its tokens have ended. Keep its file and its keys.")
    click.echo("The `audit` and `detect` commands still cover it, and so do the auditors in dandyroll.yaml.")


@command.command("list")
@config_option
@format_option
def list_tenants(folder: Path, form: str) -> None:
    """Show each tenant's policy, and how many tokens it has."""
    from dandyroll_policies.config import load_config

    rows = [
        {
            "tenant": name,
            "key": tenant.watermark and tenant.watermark.key,
            "scheme": tenant.watermark and tenant.watermark.scheme,
            "unmarkable": tenant.unmarkable,
            "overrides": list(tenant.models),
            "caller_tokens": len(tenant.api_keys),
            "auditor_tokens": len(tenant.auditor_keys),
            "retired": tenant.retired and f"{tenant.retired:%Y-%m-%d}",
        }
        for name, tenant in load_config(folder, need="policies").tenants.items()
    ]
    show_rows(rows, form)
