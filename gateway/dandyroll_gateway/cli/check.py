from itertools import chain
from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option

_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "red"}


@click.command()
@config_option
@click.option("--offline", is_flag=True, help="Check the files only. Secrets may be absent, as in a clone.")
def command(folder: Path, offline: bool) -> None:
    """Validate the config, then try Redis, the archive, each backend and each tokenizer."""
    from dandyroll_policies.config import load_config
    from dandyroll_policies.review import review, review_backends

    config = load_config(folder, need="policies" if offline else "secrets")
    if offline:
        lines = chain(review(config), review_backends(config))
    else:
        from dandyroll_gateway.check import check

        lines = chain(review(config), check(config))
    failed = False
    for level, text in lines:
        click.echo(f"{click.style(level.ljust(4), _COLOURS[level])}  " + text.replace("\n", "\n      "))
        failed |= level == "FAIL"
    raise SystemExit(int(failed))
