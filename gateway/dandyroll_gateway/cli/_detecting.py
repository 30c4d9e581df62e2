"""What `detect` and `calibrate` do. `given` is always the values of the command's options, by name."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec
from pydantic import ValidationError
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from dandyroll_engine.detect import DetectionError, Scorer, Watermark
from dandyroll_engine.detect.calibration import Calibration, store_calibration
from dandyroll_engine.keys import read_keys
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.groups import Position
from dandyroll_gateway.attribution.search import Question, Search, question_of
from dandyroll_gateway.attribution.wording import chance_finds, parse_rate
from dandyroll_gateway.audit.words import printable
from dandyroll_gateway.backends.scorer import scorers_at, scorers_of
from dandyroll_gateway.cli._common import open_ledger
from dandyroll_gateway.corpus import formats, run, storage
from dandyroll_gateway.corpus.calibration import Calibrator
from dandyroll_gateway.documents.files import read_document
from dandyroll_gateway.documents.rows import Row
from dandyroll_gateway.ledger.signing import read_signing_key
from dandyroll_gateway.ledger.storage.store import Served
from dandyroll_policies.config import Config, load_config

Given = dict[str, Any]

_LOG_SECONDS = 15


def run_detection(given: Given, form: str, output: str | None, ray: str | None) -> None:
    """Examine the inputs, and write the results in this format to the `output` or to standard output."""
    try:
        alpha = parse_rate(given["rate"])
    except DetectionError as error:
        raise click.BadParameter(str(error), param_hint="--alpha") from None
    open_search = partial(_open_search, given, alpha=alpha, spans=given["spans"], min_entropy=given["min_entropy"])
    with open_search() as search, ExitStack() as stack:
        job, on_screen = _plan(given, open_search, form, output), not output and sys.stdout.isatty()
        noun = "groups" if job.has_groups else "texts"
        unknown_size = job.is_piped or (ray and job.has_groups)  # Ray reads a group's rows out of sight
        advance = stack.enter_context(_progress([] if unknown_size else job.inputs, noun, until_results=on_screen))
        totals = _Totals(noun, alpha, advance, echo_errors=not (on_screen and form == "table"))
        run_after = _on_ray(job, ray) if ray else partial(run.run_here, job, search, advance)
        if output and not job.is_piped:
            identity = job.inputs, given, search.catalogue.keys
            outputs = stack.enter_context(run.journaled(run_after, totals.add, output, identity))
        else:
            outputs = map(totals.add, run_after(Position()))

        def pieces() -> Iterator[bytes]:
            yield from (batch.data for batch in outputs)
            if not (totals.examined or totals.failed or given["git"]):
                raise click.ClickException("the input has no rows")

        with storage.writing(output) as file:
            job.format.write(file, pieces(), totals.summary)
    if form != "table" and totals.summary():
        click.echo(totals.summary(), err=True)
    if totals.failed:
        raise SystemExit(1)


def _plan(
    given: Given, open_search: Callable[[], AbstractContextManager[Search]], form: str, output: str | None
) -> run.CorpusRun:
    """Find the inputs, and look at their first rows to learn the run's size and columns."""
    repository, revisions = given["git"], given["revisions"] or "HEAD"
    inputs = [storage.history_at(repository, revisions)] if repository else _inputs(given["paths"])
    if output and Path(output.partition("?")[0]).resolve() in {Path(each.name).resolve() for each in inputs}:
        raise click.UsageError("--output would replace an input")
    has_groups = bool(given["group_by"] or given["together"])
    options = {name: given[name] for name in ("text_field", "jsonl", "group_by", "keep", "screen", "use_backends")}
    job = run.CorpusRun(
        inputs, open_search, formats.for_results(form, groups=has_groups), has_groups=has_groups, **options
    )
    if job.is_piped:
        if job.keep and form != "json":
            raise click.UsageError("rows from a pipe are kept as .jsonl")
        return job
    first = [_outline(row) for _, row in itertools.islice(job.rows(range(len(inputs))), run.LARGE + 1)]
    names = list(dict.fromkeys(name for row in first for name in row.fields))
    if job.group_by and not all(row.error for row in first) and all(row.field(job.group_by) is None for row in first):
        raise click.UsageError(f"no row has `{job.group_by}`. The fields are: {', '.join(map(repr, names)) or 'none'}")
    job.large = len(first) > run.LARGE
    if job.keep:
        job.format = formats.for_rows(form, first, inputs[0])
        if not job.text_field and "text" in names:
            job.text_field = "text"  # or a column such as `model` would narrow the search, and hide our text
    return job


def _outline(row: Row) -> Row:
    """Drop a row's texts to save memory. The names and types of its fields stay."""
    fields = {name: value[:0] if isinstance(value, str | bytes) else value for name, value in row.fields.items()}
    return Row(source=row.source, error=row.error, fields=fields)


def _on_ray(job: run.CorpusRun, address: str) -> Callable[[Position], Iterable[run.Output]]:
    if job.is_piped:
        raise click.UsageError("a Ray cluster cannot read a pipe; name files or S3 URLs")
    try:
        from dandyroll_gateway.corpus.cluster import run_on_ray
    except ImportError:
        raise click.ClickException("--ray needs Dandyroll's `ray` extra") from None
    return partial(run_on_ray, job, address)


@dataclass
class _Totals:
    """Counts the outputs as they pass, and shows progress and errors."""

    noun: str
    alpha: float
    advance: Callable[[int, int], None]
    echo_errors: bool
    examined: int = 0
    found: int = 0
    screened: int = 0
    failed: int = 0

    def add(self, output: run.Output) -> run.Output:
        self.examined, self.found = self.examined + output.examined, self.found + output.found
        self.screened, self.failed = self.screened + output.screened, self.failed + len(output.errors)
        self.advance(output.size, output.examined + len(output.errors))
        for error in output.errors if self.echo_errors else ():
            click.echo(printable(error), file=sys.stderr)
        return output

    def summary(self) -> str:
        if not self.examined:
            return "" if self.failed else "These commits added no new lines."
        found = chance_finds(self.examined, self.found, self.alpha, self.noun)
        if self.screened:
            found += f" {self.screened:,} got only a quick screen, which clears none; --no-screen tests them fully."
        return found if self.screened or self.examined > 1 else ""


def run_calibration(given: Given) -> None:
    """Measure each candidate on the inputs, print the rates, and store the thresholds."""
    with _open_search(given) as search:
        catalogue, selection = search.catalogue, search.selection(search.defaults)
        candidates, untested = catalogue.candidates(catalogue.narrowed(selection), for_text=True)
        for problem in untested:
            click.echo(f"Not calibrated: {problem}", err=True)
        if not candidates:
            raise DetectionError("there is no key to calibrate")
        tokenizers, inputs = dict.fromkeys(each.tokenizer for each in candidates), _inputs(given["paths"])
        calibrators = [Calibrator(candidates, name, given["tokens"], search.options) for name in tokenizers]
        with _progress(inputs, "texts") as advance:
            for row in (row for each in inputs for row in each.rows(given["text_field"], given["jsonl"])):
                advance(row.size, 1)
                try:
                    content = read_document(*row.file).text if row.file else question_of(row).content
                except DetectionError as error:
                    click.echo(printable(f"Skipped {row.source}: {error}"), err=True)
                    continue
                try:
                    for calibrator in calibrators:
                        calibrator.add(row.source, content)
                except DetectionError as error:
                    raise DetectionError(printable(f"{row.source}: {error}")) from None
    results = [result for calibrator in calibrators for result in calibrator.calibrations()]
    if given["form"] == "json":
        for key_id, calibration in results:
            click.echo(msgspec.json.encode({"key": key_id} | msgspec.structs.asdict(calibration)))
    else:
        _print_rates(results)
    if not given["dry_run"]:
        for key_id, calibration in results:
            store_calibration(catalogue.keys_folder, key_id, calibration)
        click.echo(f"Stored the thresholds in {catalogue.keys_folder}.", err=True)


def _print_rates(results: list[tuple[str, Calibration]]) -> None:
    table = Table("Key", "Scheme", "Passages", "Nominal", "Measured", "95% interval", "Threshold", box=box.SIMPLE_HEAD)
    for key_id, calibration in results:
        for level in reversed(calibration.levels):
            table.add_row(
                key_id,
                calibration.scheme,
                f"{calibration.passages:,}",
                f"{level.nominal:.1%}",
                f"{level.false_positives / calibration.passages:.2%}",
                "{:.2%} to {:.2%}".format(*level.interval),
                f"{level.threshold:.2g}" if level.threshold else "too few passages",
            )
    Console(width=160).print(table)


@contextmanager
def _open_search(given: Given, **options: Any) -> Iterator[Search]:
    """Open the search of a config or of a folder of keys, here or in a worker. `options` are for the detector."""
    if not given["keys"] and (given["scheme"] or given["context_width"] or given["parameters"]):
        raise click.UsageError("--scheme, --context-width and --parameter go with --keys; a config knows them")
    config = None if given["keys"] else load_config(given["folder"])
    with open_ledger(given["folder"]) if config else nullcontext() as client:
        scorers = scorers_of(config) if config else {}
        catalogue = Catalogue.of_config(config, client, scorers, given["tokenizer"]) if config else _all_keys(given)
        options["scorer"] = open_scorer(given["scorer"], given["scorer_model"], config)
        defaults = Question(**{name: given[name] for name in given.keys() & Question.__struct_fields__})
        signing_key = read_signing_key(catalogue.keys_folder) if given.get("sign") else None
        on_call = {} if given.get("use_backends") is False else scorers
        yield Search(catalogue, options, client, on_call, defaults, signing_key)


def _all_keys(given: Given) -> Catalogue:
    """Return the catalogue of every key in the folder of --keys, under one scheme."""
    if not given["scheme"]:
        raise click.UsageError("--keys needs --scheme")
    fields = dict(parameter.partition("=")[::2] for parameter in given["parameters"])
    fields |= {name: given[name] for name in ("scheme", "context_width") if given[name] is not None}
    try:
        mark = Watermark.model_validate(fields | {"key": "any"})
    except ValidationError as error:
        place, message = error.errors()[0]["loc"], error.errors()[0]["msg"].removeprefix("Value error, ")
        raise click.UsageError(": ".join([*map(str, place), message])) from None
    if not (keys := read_keys(given["keys"])):
        raise DetectionError(f"{given['keys']}: there is no file ending in .key")
    entries = [Served("", "", "", mark.model_copy(update={"key": key_id}), 0, math.inf) for key_id in keys]
    return Catalogue(given["keys"], keys, entries, given["tokenizer"])


def open_scorer(name: str | None, model: str | None = None, config: Config | None = None) -> Scorer | None:
    """Open the scorer of --scorer: a local model, or this `model` of the vLLM server at a URL."""
    if not name:
        return None
    if name.startswith(("http://", "https://")):
        for served, scorer in scorers_at(name, config).items():
            if model in (None, served):
                return scorer
        raise click.ClickException("the scorer's backend does not serve that model")
    try:
        from dandyroll_engine.detect.local_scorer import LocalScorer
    except ImportError:
        raise click.ClickException("a local scorer needs Dandyroll's `local` extra") from None
    return LocalScorer(name)


def _inputs(places: Sequence[str]) -> list[storage.Input]:
    if not places and (not sys.stdin or sys.stdin.isatty()):
        raise click.UsageError("name a file or folder, or - for standard input")
    try:
        inputs = [each for place in places or ["-"] for each in storage.inputs_at(place)]
    except FileNotFoundError as error:
        raise click.UsageError(str(error)) from None
    if not inputs:
        raise click.ClickException("there is no file in that folder")
    return inputs


@contextmanager
def _progress(inputs: Sequence[storage.Input], noun: str, until_results: bool = False) -> Iterator[Callable[..., None]]:
    """Yield a function that counts bytes read and things done. A terminal gets a bar, and a log a line now and then.

    With `until_results`, the bar ends at the first thing done, to make room for results on the same terminal.
    """
    console, done, logged = Console(stderr=True, soft_wrap=True), 0, time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        total = sum(each.size or 0 for each in inputs) or None
        task = bar.add_task("Reading", total=total)

        def advance(size: int, count: int = 0) -> None:
            nonlocal done, logged
            done += count
            if count and until_results:
                bar.stop()
            bar.update(task, advance=size, description=f"{done:,} {noun}")
            if not console.is_terminal and time.monotonic() > logged + _LOG_SECONDS:
                share = f", {bar.tasks[0].percentage:.0f}% of the input read" if total else ""
                click.echo(f"{done:,} {noun} examined{share}", err=True)
                logged = time.monotonic()

        yield advance
