from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option, config_to_edit, format_option, show_rows, show_tokens


@click.group()
def command() -> None:
    """Add and list tenants."""


@command.command()
@click.argument("name")
@config_option
def add(name: str, folder: Path) -> None:
    """Write a tenant's file, with a key and two tokens of its own."""
    from dandyroll_gateway.vllm.command_line import serve_line
    from dandyroll_policies.config import load_config
    from dandyroll_policies.starter import add_tenant

    with config_to_edit(folder):
        tokens = add_tenant(folder, name)
        config = load_config(folder)
    show_tokens(config.tenant_file(name), name, tokens)
    mark = config.tenants[name].watermark
    if mark and not any(backend.plugin for backend in config.settings.backends):
        click.echo("\nA stock engine has one key. Start one for this tenant, and list it in dandyroll.yaml:\n")
        click.echo(f"  {serve_line('MODEL', folder / 'keys', mark, plugin=False)}\n  watermark: {mark.to_json()}")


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
        }
        for name, tenant in load_config(folder).tenants.items()
    ]
    show_rows(rows, form)
