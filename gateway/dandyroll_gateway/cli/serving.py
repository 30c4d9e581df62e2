"""`dandyroll check` and `dandyroll serve`."""

from itertools import chain
from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option
from dandyroll_policies.config import load_config
from dandyroll_policies.review import review, review_backends
from dandyroll_policies.settings import parse_address

_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "red"}


@click.command()
@config_option
@click.option("--offline", is_flag=True, help="Check the files only. Secrets may be absent, as in a clone.")
def check(folder: Path, offline: bool) -> None:
    """Validate the config, then try Redis, the archive, each backend and each tokenizer."""
    config = load_config(folder, need="policies" if offline else "secrets")
    if offline:
        lines = review_backends(config)
    else:
        from dandyroll_gateway.check import try_everything

        lines = try_everything(config)
    failed = False
    for level, text in chain(review(config), lines):
        click.echo(f"{click.style(level.ljust(4), _COLOURS[level])}  " + text.replace("\n", "\n      "))
        failed |= level == "FAIL"
    raise SystemExit(int(failed))


@click.command()
@config_option
@click.option("--listen", metavar="HOST:PORT", help="Overrides `listen` in dandyroll.yaml.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, show_default=True, help="Processes; one a core.")
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"], False), default="info")
def serve(folder: Path, listen: str | None, workers: int, log_level: str) -> None:
    """Run the gateway."""
    from dandyroll_gateway.server.supervisor import Supervisor

    config = load_config(folder)
    try:
        address = parse_address(listen) if listen else config.settings.listen
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--listen") from None
    Supervisor(config, log_level).run(address, workers)
