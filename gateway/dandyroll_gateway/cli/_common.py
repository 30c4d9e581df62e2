"""What the subcommands share."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

if TYPE_CHECKING:
    from dandyroll_engine.watermark import Watermark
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


def backend_url(text: str) -> str:
    """The type of an option that names a backend."""
    from dandyroll_policies import settings

    try:
        return settings.backend_url(text)
    except ValueError as error:  # click's own message would quote the URL, which may hold a password
        raise click.BadParameter(str(error)) from None


@contextmanager
def config_to_edit(folder: Path, need: Literal["settings", "policies"] = "policies") -> Iterator["Config"]:
    """Yield the config under its folder's lock, then log what changed in it and who changed it."""
    from dandyroll_policies.admin import log_changes
    from dandyroll_policies.config import load_config
    from dandyroll_policies.editing import locked

    with locked(folder) if folder.is_dir() else nullcontext():
        yield (config := load_config(folder, need))
        log_changes(config, click.get_current_context().command_path)


@contextmanager
def open_ledger(folder: Path) -> Iterator[Any]:
    """Yield a client of the config folder's Redis."""
    from redis.exceptions import RedisClusterException, RedisError

    from dandyroll_gateway.ledger.connection import connect, describe, redis_url
    from dandyroll_gateway.ledger.embedded import EmbeddedServerError
    from dandyroll_gateway.ledger.record import UnknownVersionError
    from dandyroll_policies.config import load_config

    try:
        with redis_url(folder, load_config(folder, need="settings").settings) as url, connect(url) as client:
            yield client
    except (EmbeddedServerError, UnknownVersionError) as error:
        raise click.ClickException(str(error)) from None
    except (RedisError, RedisClusterException) as error:
        raise click.ClickException(f"Redis: {describe(error)}") from None


def show_tokens(written: Path, tenant: str, tokens: tuple[str, str]) -> None:
    click.echo(f"Wrote {written}. These tokens of {tenant} are shown once; only their digests are kept.\n")
    click.echo("  Caller token:  {}\n  Auditor token: {}".format(*tokens))


def show_stock_engine(config: "Config", mark: "Watermark | None", model: str | None = None) -> None:
    """Say how to start an engine for a new key, if no declared backend can apply it."""
    from dandyroll_engine.vllm.command import serve_line

    if mark and not config.settings.has_backend_for(mark):
        click.echo("\nA stock engine has one key. Start one with the new key, and declare it in dandyroll.yaml:\n")
        click.echo(f"  {serve_line(model or 'MODEL', config.folder / 'keys', mark, plugin=False)}")
        click.echo(f"  watermark: {mark.to_json()}\n")


def show_rows(rows: list[dict[str, Any]], form: str) -> None:
    """Print rows as JSON Lines, or as a table with the fields' names for headings."""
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
