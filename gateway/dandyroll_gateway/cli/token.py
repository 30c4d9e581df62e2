import click


@click.command()
def command() -> None:
    """Make a bearer token, and the digest to put in a tenant's file."""
    from dandyroll_policies.config import token_digest
    from dandyroll_policies.starter import new_token

    token = new_token()
    click.echo(f"Token:  {token}\nDigest: {token_digest(token)}")
