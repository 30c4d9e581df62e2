import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO

import click

from dandyroll_gateway.cli._common import config_option, open_ledger

FORMATS = ("table", "json", "csv", "html")
UNDER_THRESHOLD = 3
"""The exit status, apart from 1 for an error and 2 for a wrong option."""


def _parse_share(text: str) -> Fraction:
    match = re.fullmatch(r"(\d*\.?\d+) ?(%?)", str(text).strip())
    if not match or float(match[1]) > 100:
        raise ValueError("expected a percentage, such as 90%")
    return Fraction(match[1]) / (100 if match[2] or float(match[1]) > 1 else 1)


@click.command("audit")
@click.argument("file", required=False, type=click.Path(dir_okay=False, writable=True, allow_dash=True))
@config_option
@click.option(
    "--tenant", "tenants", multiple=True, metavar="NAME", help="Only this tenant. Each filter can be repeated."
)
@click.option("--model", "models", multiple=True, metavar="NAME", help="Only this model.")
@click.option("--key", "keys", multiple=True, metavar="ID", help="Only responses under this key.")
@click.option("--workload", "workloads", multiple=True, metavar="LABEL", help="Only this workload.")
@click.option(
    "--since", metavar="WHEN", help="An age (90m, 24h, 7d), or an ISO date or time; UTC unless it has an offset."
)
@click.option("--until", metavar="WHEN", help="Likewise. A date includes its whole day.")
@click.option(
    "--format",
    "shape",
    type=click.Choice(FORMATS, case_sensitive=False),
    help="[default: by the file's ending, else table]",
)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, writable=True, allow_dash=True), help="The same as FILE."
)
@click.option("--records", is_flag=True, help="Print the records as JSON Lines, not a report.")
@click.option(
    "--fail-under",
    type=_parse_share,
    metavar="PERCENT",
    help=f"Exit with {UNDER_THRESHOLD} if fewer of the responses are verified as marked, or there are none.",
)
def command(
    file: str | None,
    folder: Path,
    tenants: tuple[str, ...],
    models: tuple[str, ...],
    keys: tuple[str, ...],
    workloads: tuple[str, ...],
    since: str | None,
    until: str | None,
    shape: str | None,
    output: str | None,
    records: bool,
    fail_under: Fraction | None,
) -> None:
    """Report how much output can be attributed, and why not the rest.

    Writes to FILE, or else to standard output.
    """
    import msgspec
    import rich

    from dandyroll_gateway.audit.build import build_report
    from dandyroll_gateway.audit.formats import render
    from dandyroll_gateway.audit.query import QueryError, parse_selection
    from dandyroll_gateway.audit.table import as_table
    from dandyroll_gateway.ledger.reader import Reader

    if file and output:
        raise click.UsageError("Give FILE or --output, not both.")
    if records and shape not in (None, "json"):
        raise click.UsageError(f"--records prints JSON Lines, not {shape}.")
    try:
        selection = parse_selection(tenants, models, keys, workloads, since, until)
    except QueryError as error:
        raise click.BadParameter(str(error), param_hint=f"--{error.parameter}") from None
    path = file or output or "-"
    ending = Path(path).suffix.lower()[1:]
    shape = shape or (ending if ending in FORMATS else "table")
    on_screen = path == "-" and sys.stdout.isatty()

    with open_ledger(folder) as client, _writing(path) as stream:
        reader = Reader(client, selection)
        if records:
            responses = marked = 0
            with _progress_bar(shown=not on_screen) as progress:
                for record in reader.records(progress):
                    stream.write(msgspec.json.encode(record) + b"\n")
                    responses, marked = responses + 1, marked + (record["status"] == "marked")
        else:
            with _progress_bar(shown=True) as progress:
                report = build_report(reader, progress)
            responses, marked = report.total.responses, report.total.statuses["marked"]
            if on_screen and shape == "table":
                click.echo(as_table(report, rich.get_console().width, colour=True), nl=False)
            else:
                stream.write(render(report, shape))

    if fail_under is not None and not (responses and marked >= fail_under * responses):
        found = f"{marked:,} of {responses:,} responses are verified as marked" if responses else "There are no records"
        click.echo(f"{found}: under {float(fail_under * 100):g}%.", err=True)
        sys.exit(UNDER_THRESHOLD)


@contextmanager
def _writing(path: str) -> Iterator[IO[bytes]]:
    """An earlier report stays until the new one is whole."""
    if path == "-" or (Path(path).exists() and not Path(path).is_file()):
        with click.open_file(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with partial.open("wb") as stream:
            if target.exists():
                shutil.copymode(target, partial)
            yield stream
        partial.replace(target)
    except OSError as error:
        raise click.ClickException(f"{path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Callable[[float], None]]:
    if not (shown and sys.stderr.isatty()):
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Reading records", total=1)
        yield lambda share: bar.update(task, completed=share)
