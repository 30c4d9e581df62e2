"""What the subcommands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from dandyroll_policies.config import Config

FOLDER = click.Path(file_okay=False, path_type=Path)

config_option = click.option(
    "--config",
    "folder",
    type=FOLDER,
    default=".",
    envvar="DANDYROLL_CONFIG",
    show_envvar=True,
    metavar="DIR",
    help="The config folder.  [default: this one]",
)

format_option = click.option("--format", "form", type=click.Choice(["table", "json"], False), default="table")


@contextmanager
def config_to_edit(folder: Path) -> Iterator["Config"]:
    from dandyroll_policies.config import load_config, load_settings
    from dandyroll_policies.editing import locked

    load_settings(folder)  # for its message, if there is no such folder
    with locked(folder):
        yield load_config(folder)


@contextmanager
def open_ledger(folder: Path) -> Iterator[Any]:
    """A client of the config folder's Redis."""
    from redis.exceptions import RedisClusterException, RedisError

    from dandyroll_gateway.ledger.connection import connect, describe, redis_url
    from dandyroll_gateway.ledger.embedded import EmbeddedServerError
    from dandyroll_gateway.ledger.record import UnknownVersionError
    from dandyroll_policies.config import load_settings

    try:
        with redis_url(folder, load_settings(folder)) as url, connect(url) as client:
            yield client
    except (EmbeddedServerError, UnknownVersionError) as error:
        raise click.ClickException(str(error)) from None
    except (RedisError, RedisClusterException) as error:
        raise click.ClickException(f"Redis: {describe(error)}") from None


def show_tokens(written: Path, tenant: str, tokens: tuple[str, str]) -> None:
    click.echo(f"Wrote {written}. These tokens of {tenant} are shown once; only their digests are kept.\n")
    click.echo("  API key:     {}\n  Auditor key: {}".format(*tokens))


def show_rows(rows: list[dict[str, Any]], form: str) -> None:
    """As JSON Lines, or as a table with the fields' names for headings."""
    import json

    from rich.console import Console
    from rich.table import Table

    if form == "json":
        click.echo("".join(f"{json.dumps(row)}\n" for row in rows), nl=False)
    elif rows:
        table = Table(*(name.replace("_", " ").capitalize() for name in rows[0]), box=None)
        for row in rows:
            table.add_row(*(", ".join(cell) if isinstance(cell, list) else str(cell or "-") for cell in row.values()))
        Console(markup=False, width=160).print(table)
