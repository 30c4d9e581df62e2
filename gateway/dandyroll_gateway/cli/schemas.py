from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option


@click.command()
@config_option
def command(folder: Path) -> None:
    """Write this version's JSON Schemas of the config's files into its folder schemas/."""
    from dandyroll_policies.schemas import write_schemas

    write_schemas(folder / "schemas")
    click.echo(f"Wrote {folder / 'schemas'}.")
