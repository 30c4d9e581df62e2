from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option

_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "red"}


@click.command()
@config_option
@click.option("--offline", is_flag=True, help="Validate the files only.")
def command(folder: Path, offline: bool) -> None:
    """Validate the config, and probe each backend and Redis."""
    from dandyroll_policies.config import load_config

    config = load_config(folder)
    counts = f"{len(config.tenants)} tenant(s), {len(config.keys)} key(s), {len(config.settings.backends)} backend(s)"
    click.echo(f"{click.style('ok', 'green')}    config: {counts}")
    if offline:
        return

    from dandyroll_gateway.check import diagnose

    failed = False
    for level, text in diagnose(config):
        click.echo(f"{click.style(level.ljust(4), _COLOURS[level])}  " + text.replace("\n", "\n      "))
        failed |= level == "FAIL"
    raise SystemExit(int(failed))
