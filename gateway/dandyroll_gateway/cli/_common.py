"""What the subcommands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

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


@contextmanager
def open_ledger(folder: Path) -> Iterator[Any]:
    """Yield a client of the config folder's Redis."""
    from redis.exceptions import RedisClusterException, RedisError

    from dandyroll_gateway.ledger.storage.connection import connect, describe, redis_url
    from dandyroll_policies.config import load_config

    try:
        with redis_url(folder, load_config(folder, need="settings").settings) as url, connect(url) as client:
            yield client
    except (RedisError, RedisClusterException) as error:
        raise click.ClickException(f"Redis: {describe(error)}") from None
