"""`dandyroll audit`: a report, the records or a bundle, to a file or standard output."""

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import IO

import click
import rich
from rich.console import Console
from rich.progress import Progress

from dandyroll_engine.files import atomic_write
from dandyroll_gateway.audit import service, words
from dandyroll_gateway.audit.query import QueryError, name_of_range, parse_filters
from dandyroll_gateway.audit.render import MEDIA_TYPES, as_table, render
from dandyroll_gateway.cli._common import config_option
from dandyroll_gateway.identity import pseudonym
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage.archive import Archive
from dandyroll_gateway.ledger.storage.connection import redis_url
from dandyroll_policies.config import load_config

UNDER_THRESHOLD, TAMPERED = 3, 4
"""Exit statuses, apart from 1 for an error and 2 for a wrong option."""

_REPORT_ENDINGS = {"table": (".txt", ".log", ".table"), "json": (".json",), "csv": (".csv",), "html": (".html", ".htm")}
_RECORD_ENDINGS = {"json": (".jsonl", ".ndjson", ".txt", ".log"), "array": (".json",), "csv": (".csv",)}
_BUNDLE_ENDINGS = {"zip": (".zip",)}
"""The file endings of each format. The first format is the default."""

_OUTPUT = click.Path(dir_okay=False, writable=True, allow_dash=True)
_FORMAT = click.Choice(list(MEDIA_TYPES), case_sensitive=False)

_FILTERS = {
    "tenant": ("NAME", "Only this tenant. A filter by name can be repeated."),
    "model": ("NAME", "Only this model."),
    "key": ("ID", "Only responses under this key."),
    "workload": ("LABEL", "Only this workload."),
    "backend": ("HOST:PORT", "Only this backend."),
    "caller": ("NAME", "Only requests made with the token of this name."),
    "user": ("ID", "Only requests for this end user, where the tenant records pseudonyms."),
    "pseudonym": ("HEX", "The same, by the pseudonym that a record shows."),
    "status": ("STATUS", "marked, weak, missing, bypassed, off or unchecked."),
    "cause": ("CAUSE", "As the report counts them: detectable, short, predictable, temperature_zero..."),
    "warning": ("NAME", "Only records with this warning."),
    "entropy": ("KIND", "exact, estimated or skewed."),
    "complete": ("true|false", "Whether the reply ended with every token seen."),
    "min-tokens": ("N", "Only answers of at least N tokens."),
    "max-tokens": ("N", "Only answers of at most N tokens."),
    "since": ("WHEN", "An age (90m, 24h, 7d), yesterday, last-month, or a month, date or time. UTC by default."),
    "until": ("WHEN", "Likewise. A month or date is included whole."),
    "alpha": ("RATE", "The false-positive rate at which a response counts as detectable.  [default: 0.001]"),
}


def _filter_options(function: Callable[..., None]) -> Callable[..., None]:
    for name, (metavar, text) in reversed(_FILTERS.items()):
        function = click.option(f"--{name}", multiple=True, metavar=metavar, help=text)(function)
    return function


def _parse_share(text: str) -> Fraction:
    match = re.fullmatch(r"(\d*\.?\d+) ?(%?)", str(text).strip())
    if not match or float(match[1]) > 100:
        raise ValueError("expected a percentage, such as 90%")
    return Fraction(match[1]) / (100 if match[2] or float(match[1]) > 1 else 1)


@click.command("audit")
@click.argument("file", required=False, type=_OUTPUT)
@config_option
@_filter_options
@click.option("--format", "shape", type=_FORMAT, help="[default: by the file's ending, else table]")
@click.option("-o", "--output", type=_OUTPUT, help="The same as FILE.")
@click.option("--records", is_flag=True, help="Print the records, as JSON Lines or CSV, not a report.")
@click.option("--bundle", type=_OUTPUT, help="Write a zip of the report and its evidence, which `verify` checks.")
@click.option("--bundle-to-archive", is_flag=True, help="Write the bundle into the archive, under _bundles/.")
@click.option("--full", is_flag=True, help="Check every record against its seal, however many there are.")
@click.option(
    "--fail-under",
    type=_parse_share,
    metavar="PERCENT",
    help=f"Exit with {UNDER_THRESHOLD} if fewer of the responses are detectable from their text, or there are none.",
)
def command(
    file: str | None,
    folder: Path,
    shape: str | None,
    output: str | None,
    records: bool,
    bundle: str | None,
    bundle_to_archive: bool,
    full: bool,
    fail_under: Fraction | None,
    **filters: tuple[str, ...],
) -> None:
    """Report how much output can be attributed, and why not the rest.

    Writes to FILE, or else to standard output. Exits with 4 if the ledger differs from what was sealed, and nobody
    has acknowledged that.
    """
    if file and output:
        raise click.UsageError("Give FILE or --output, not both.")
    bundled = bool(bundle or bundle_to_archive)
    if bundled and (file or output or shape or records or (bundle and bundle_to_archive)):
        raise click.UsageError("--bundle holds the report and the records; give no other file or format.")
    if records and shape not in (None, "json", "csv"):
        raise click.UsageError(f"--records prints JSON Lines or CSV, not {shape}.")
    path = bundle or file or output or "-"
    endings = _RECORD_ENDINGS if records else _REPORT_ENDINGS
    shape = _shape_of(path, shape, _BUNDLE_ENDINGS if bundled else endings)
    on_screen = path == "-" and sys.stdout.isatty()

    with (
        _opened(folder, filters) as (source, selection),
        _archiving(source, selection) if bundle_to_archive else _writing(path) as stream,
    ):
        with _progress_bar(shown=sys.stderr.isatty() and not (records and on_screen)) as progress:
            if records:
                causes, tampering = service.export(source, selection, shape, stream, progress)
            elif bundled:
                report = service.bundle(source, selection, stream, progress)
            else:
                report = service.report(source, selection, full, progress)
        if not records:
            causes, tampering = Counter(report.total.outcomes), report.tampering
        if on_screen and shape == "table":
            click.echo(as_table(report, rich.get_console().width, colour=True), nl=False)
        elif not (records or bundled):
            stream.write(render(report, shape))

    if (path, shape) != ("-", "table"):  # a table on standard output has shown them
        for found in tampering[:20]:
            click.echo(words.printable(words.tampering(found)), err=True)
    if not all(found.acknowledged for found in tampering):
        sys.exit(TAMPERED)
    responses, detectable = causes.total(), causes["detectable"]
    if fail_under is not None and not (responses and detectable >= fail_under * responses):
        share = f"{detectable:,} of {responses:,} responses are detectable from their text"
        click.echo(f"{share if responses else 'There are no records'}: under {float(fail_under * 100):g}%.", err=True)
        sys.exit(UNDER_THRESHOLD)


def _shape_of(path: str, named: str | None, endings: Mapping[str, Sequence[str]]) -> str:
    """Return the format to write, which must fit the file's ending. An ending of digits is a date, and names none."""
    ending = "" if _is_stream(path) or Path(path).suffix[1:].isdigit() else Path(path).suffix.lower()
    if named and ending in ("", ".txt", ".log", ".out", ".tmp"):
        return named
    by_ending = next((shape for shape in endings if not ending or ending in endings[shape]), None)
    if by_ending is None:
        offered = [one for own in endings.values() for one in own if one not in (".log", ".table", ".htm", ".ndjson")]
        hint = " For a PDF, print the .html file from a browser." if ending == ".pdf" and "html" in endings else ""
        raise click.UsageError(f"{ending} cannot be written; the file may end in {', '.join(offered)}.{hint}")
    if named and named != by_ending.replace("array", "json"):
        raise click.UsageError(f"--format {named} does not go into a file that ends in {ending}.")
    return by_ending


def _is_stream(path: str) -> bool:
    return path == "-" or (Path(path).exists() and not Path(path).is_file())


@contextmanager
def _opened(folder: Path, filters: dict[str, tuple[str, ...]]) -> Iterator[tuple[service.Source, Selection]]:
    """Yield the ledger and the selected records. A mistake in a filter is blamed on its option."""
    config = load_config(folder, need="secrets" if filters["user"] else "settings")  # a pseudonym takes a secret
    try:
        selection = parse_filters(filters, partial(pseudonym, config), config.tenants)
        with redis_url(folder, config.settings) as url:
            yield service.Source.of(config, url), selection
    except QueryError as error:
        raise click.BadParameter(error.problem, param_hint=f"--{error.parameter.replace('_', '-')}") from None


def _writing(path: str) -> AbstractContextManager[IO[bytes]]:
    """Open the output. An earlier file stays until the new one is whole."""
    return click.open_file(path, "wb") if _is_stream(path) else atomic_write(Path(path))


@contextmanager
def _archiving(source: service.Source, selection: Selection) -> Iterator[IO[bytes]]:
    """Yield a file that goes into the archive once it is whole, under the name of its range and tenants."""
    if not source.settings.archive:
        raise click.ClickException("dandyroll.yaml has no `archive` to write the bundle to.")
    if not (span := name_of_range(selection)):
        raise click.UsageError("--bundle-to-archive needs --since and --until, which name the file.")
    name = f"_bundles/{'_'.join((span, *sorted(selection.tenants)))}.zip"
    archive = Archive(source.settings.archive.url, source.config_folder)
    if not archive.ids():  # a bare mount point would take the file, and lose it
        raise click.ClickException("archive: it has no _id/, so it is not mounted, or no gateway has used it yet")
    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        archive.write(name, draft)
    click.echo(f"Wrote {name} in the archive.", err=True)


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Callable[[float], None]]:
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, disable=not shown) as bar:
        task = bar.add_task("Reading records", total=1)
        yield lambda share: bar.update(task, completed=share)
