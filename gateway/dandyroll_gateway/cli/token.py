from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option, config_to_edit, format_option, show_rows


@click.group(invoke_without_command=True)
@config_option
@click.option("--tenant", "tenants", multiple=True, metavar="NAME", help="Whose token it is. A caller's has one.")
@click.option("--all-tenants", is_flag=True, help="It reaches every tenant, later ones too.")
@click.option("--name", help="What records, reports and the log call the token.")
@click.option("--auditor", is_flag=True, help="It reads records and detects, and cannot call models.")
@click.option("--verdicts", is_flag=True, help="For an outsider: it gets verdicts, with no limit, and nothing else.")
@click.option("--proxy", is_flag=True, help="For a gateway in front: it calls as the tenant that a header names.")
@click.option("--tenant-header", metavar="NAME", help="With --proxy.  [default: x-dandyroll-tenant]")
@click.option("--workload-header", metavar="NAME", help="With --proxy.  [default: x-dandyroll-workload]")
@click.option("--user-header", metavar="NAME", help="With --proxy.  [default: x-dandyroll-user]")
@click.pass_context
def command(
    context: click.Context, /, folder: Path, tenants: tuple[str, ...], all_tenants: bool, name: str | None, **given: str
) -> None:
    """Make a bearer token, or list or revoke them.

    With --tenant and --name, its digest goes into the config, and the token alone to standard output.
    With no option, both are printed and no file changes.
    """
    has_options = tenants or all_tenants or name or any(given.values())
    if context.invoked_subcommand:
        if has_options:
            raise click.UsageError(f"put the options after `{context.invoked_subcommand}`")
        context.default_map = {context.invoked_subcommand: {"folder": folder}}
        return

    from pydantic import ValidationError

    from dandyroll_policies.admin import issue_token, new_token
    from dandyroll_policies.config import token_digest
    from dandyroll_policies.settings import TrustedProxy

    if not has_options:
        click.echo(f"Token:  {(token := new_token())}\nDigest: {token_digest(token)}")
        return
    tenants, roles = tuple(dict.fromkeys(tenants)), [role for role in ("auditor", "verdicts", "proxy") if given[role]]
    headers = {field: value for field, value in given.items() if field.endswith("_header") and value is not None}
    if not name or bool(tenants) == all_tenants:
        raise click.UsageError("give --name, and either --tenant or --all-tenants")
    if len(roles) > 1 or (headers and roles != ["proxy"]):
        raise click.UsageError("give one of --auditor, --verdicts and --proxy at most, and headers only with --proxy")
    if len(tenants) != 1 and not roles:
        raise click.UsageError("only an --auditor, --verdicts or --proxy token can have several tenants")
    try:  # its model has the rules for the name and for the headers
        TrustedProxy.model_validate({"name": name, "digest": token_digest(""), "tenants": "all", **headers})
    except ValidationError as error:
        problem = error.errors()[0]
        option = next((f"--{field}".replace("_", "-") for field in problem["loc"]), None)
        raise click.BadParameter(problem["msg"].removeprefix("Value error, "), param_hint=option) from None
    with config_to_edit(folder) as config:
        click.echo(issue_token(config, name, roles[0] if roles else "caller", tenants or None, **headers))
    click.echo(f"Added {name}. The token is shown once; only its digest is kept.", err=True)


@command.command("list")
@config_option
@click.option("--tenant", metavar="NAME", help="Only the tokens that reach this tenant.")
@format_option
def list_tokens(folder: Path, tenant: str | None, form: str) -> None:
    """Show each token's name, role, tenants and the start of its digest."""
    from dandyroll_policies.config import load_config
    from dandyroll_policies.files import SHORT_DIGEST

    config = load_config(folder, need="policies")
    if tenant:
        config.tenant_file(tenant)  # a misspelt name must not pass for a tenant with no tokens
    rows = [
        {
            "name": token.name or None,
            "role": role,
            "tenants": list(tenants) if tenants else "all",
            "digest": token.digest[:SHORT_DIGEST],
        }
        for token, role, tenants, *_ in config.tokens()
        if not (tenant and tenants) or tenant in tenants
    ]
    show_rows(rows, form)


@command.command()
@click.argument("name")
@config_option
@click.option("--tenant", metavar="NAME", help="Needed if several tenants have a token of that name.")
def revoke(name: str, folder: Path, tenant: str | None) -> None:
    """Remove a token, by its NAME or by its digest as `list` shows it."""
    from dandyroll_policies.admin import revoke_token

    with config_to_edit(folder) as config:
        revoked = revoke_token(config, name, tenant)
    click.echo(f"Revoked {revoked.token.name or 'a token'} of {', '.join(revoked.tenants or ['all tenants'])}.")
