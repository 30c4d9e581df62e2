from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option, config_to_edit, format_option, show_rows


@click.group(invoke_without_command=True)
@config_option
@click.option("--tenant", "tenants", multiple=True, metavar="NAME", help="Whose token it is. Repeat it for an auditor.")
@click.option("--all-tenants", is_flag=True, help="For an auditor of every tenant, later ones too.")
@click.option("--name", help="What records and reports call the token.")
@click.option("--auditor", is_flag=True, help="It reads records and detects, and cannot call models.")
@click.pass_context
def command(
    context: click.Context, folder: Path, tenants: tuple[str, ...], all_tenants: bool, name: str | None, auditor: bool
) -> None:
    """Make a bearer token, or list or revoke them.

    With --tenant and --name, its digest goes into the config, and the token alone to standard output.
    With no option, both are printed and no file changes.
    """
    if context.invoked_subcommand:
        if tenants or all_tenants or name or auditor:
            raise click.UsageError(f"put the options after `{context.invoked_subcommand}`")
        context.default_map = {context.invoked_subcommand: {"folder": folder}}
        return

    from dandyroll_policies.config import token_digest
    from dandyroll_policies.editing import issue, new_token
    from dandyroll_policies.files import token_name

    token, tenants = new_token(), tuple(dict.fromkeys(tenants))
    if not (tenants or all_tenants or name or auditor):
        click.echo(f"Token:  {token}\nDigest: {token_digest(token)}")
        return
    if not name or bool(tenants) == all_tenants:
        raise click.UsageError("give --name, and either --tenant or --all-tenants")
    if len(tenants) != 1 and not auditor:
        raise click.UsageError("only an --auditor can have several tenants")
    try:
        token_name(name)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--name") from None
    with config_to_edit(folder) as config:
        issue(config, token, name, tenants or None, auditor=auditor)
    click.echo(token)
    click.echo(f"Added {name}. The token is shown once; only its digest is kept.", err=True)


@command.command("list")
@config_option
@click.option("--tenant", metavar="NAME", help="Only the tokens that reach this tenant.")
@format_option
def list_tokens(folder: Path, tenant: str | None, form: str) -> None:
    """Show each token's name, role, tenants and the start of its digest."""
    from dandyroll_policies.config import load_config
    from dandyroll_policies.editing import SHORT_DIGEST, listed_tokens

    config = load_config(folder)
    if tenant:
        config.tenant_file(tenant)  # a misspelt name must not pass for a tenant with no tokens
    rows = [
        {
            "name": token.name or None,
            "role": "caller" if field == "api_keys" else "auditor",
            "tenants": list(tenants) if tenants else "all",
            "digest": token.digest[:SHORT_DIGEST],
        }
        for token, tenants, field in listed_tokens(config)
        if not (tenant and tenants) or tenant in tenants
    ]
    show_rows(rows, form)


@command.command()
@click.argument("name")
@config_option
@click.option("--tenant", metavar="NAME", help="Needed if several tenants have a token of that name.")
def revoke(name: str, folder: Path, tenant: str | None) -> None:
    """Remove a token, by its NAME or by its digest as `list` shows it."""
    from dandyroll_policies import editing

    with config_to_edit(folder) as config:
        token, tenants, _ = editing.revoke(config, name, tenant)
    click.echo(f"Revoked {token.name or 'a token'} of {', '.join(tenants or ['all tenants'])}.")
