import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dandyroll_gateway.cli._detecting import SearchOptions, inputs_of, progress, search_options

if TYPE_CHECKING:
    from dandyroll_gateway.corpus.run import Job, Output

_HINTS = ("tenant", "key", "model", "since", "until", "prompt", "temperature", "top_p")
_FORMATS = {
    ".txt": "table", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".html": "html", ".htm": "html",
    ".csv": "csv", ".parquet": "parquet", ".sarif": "sarif",
}  # fmt: skip


@click.command()
@search_options
@click.option("--group-by", metavar="FIELD", help="One result for each value of this field, such as an account.")
@click.option("--together", is_flag=True, help="One result for all the texts.")
@click.option(
    "--git",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="PATH",
    help="Examine what a repository's commits added, grouped by author, commit or file.",
)
@click.option("--range", "revisions", metavar="A..B", help="With --git: the commits.  [default: HEAD]")
@click.option(
    "--use-backends/--no-scorer",
    default=None,
    help="Have a backend re-score what the plain test leaves open.  [default: up to 1,000 rows]",
)
@click.option(
    "--screen/--no-screen",
    default=None,
    help="Give the full tests only to rows that a quick one passes on.  [default: beyond 1,000 rows]",
)
@click.option("--since", metavar="WHEN", help="Only what was served since this age (7d) or ISO date.")
@click.option("--until", metavar="WHEN", help="Only what was served before then.")
@click.option("--prompt", help="The user's message that produced the text, for the scorer.")
@click.option("--temperature", type=click.FloatRange(0, 100), help="With which it was sampled.")
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), help="With which it was sampled.")
@click.option("--alpha", "rate", default="0.001", show_default=True, help="The false-positive rate, at most 0.05.")
@click.option("--spans/--no-spans", default=None, help="Search for marked parts.  [default: from 256 tokens]")
@click.option(
    "--min-entropy",
    type=click.FloatRange(0, min_open=True),
    metavar="NATS",
    help="The entropy a token that not_watermarked must rule out.  [default: 0.4 for prose, else 0.12]",
)
@click.option("--sign", is_flag=True, help="Add a signed copy of each result, for `dandyroll verify`. Implies json.")
@click.option("--format", "form", type=click.Choice(list(dict.fromkeys(_FORMATS.values())), case_sensitive=False))
@click.option("-o", "--output", metavar="FILE", help="Write to this file or S3 URL, in the format of its ending.")
@click.option(
    "--keep",
    type=click.Choice(["marked", "unmarked"], case_sensitive=False),
    help="Write the rows in which a mark was found, or was not, in place of results.",
)
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster. Needs the `ray` extra.")
def command(output: str | None, ray: str | None, **given: Any) -> None:
    """Look for a watermark in files, folders, S3 URLs, a git history or standard input.

    A table gives a result for each row, or for each group of rows. An interrupted run with --output goes on
    when it is started again. The exit status is 1 if an input could not be examined, and 0 whatever the verdicts.
    """
    from functools import partial

    from dandyroll_engine.detect import DetectionError
    from dandyroll_gateway.attribution.search import Question
    from dandyroll_gateway.attribution.wording import parse_rate
    from dandyroll_gateway.corpus import files, run

    try:
        alpha = parse_rate(given["rate"])
    except DetectionError as error:
        raise click.BadParameter(str(error), param_hint="--alpha") from None
    output = None if output == "-" else output
    form = _format(given["form"], output and files.suffix_of(output), given["sign"], given["keep"])
    if given["git"] and not given["together"]:
        given["group_by"] = given["group_by"] or "author"
    _refuse_conflicts(given, form, output)
    detector_options = {"alpha": alpha, "spans": given["spans"], "min_entropy": given["min_entropy"]}
    options = SearchOptions(given, detector_options, given["use_backends"] is not False, given["sign"])

    with options.open() as search, ExitStack() as stack:
        hints = {name: given[name] for name in _HINTS if given[name] is not None}
        search.selection(Question(**hints))  # a bad option is said once, not for each text
        job = _plan(options, hints, form)
        rest = _on_ray(job, ray) if ray else partial(run.run_here, job, search)
        if output and not job.is_piped:
            name = Path(output.partition("?")[0])
            path = (Path() if files.is_url(output) else name.parent) / f".{name.name}.partial"
            identity = job.inputs, given, output, files.inputs_at(str(search.catalogue.keys_folder))
            outputs = stack.enter_context(run.journal_at(path)).resume(identity, rest)
        else:
            outputs = rest(run.START)
        file = stack.enter_context(files.writing(output)) if output else sys.stdout.buffer
        totals = _Totals(job, alpha, echo_errors=form != "table" or not file.isatty())
        job.format.write(file, totals.count(outputs), totals.summary)
    if form != "table" and totals.summary():
        click.echo(totals.summary(), err=True)
    if totals.failed:
        raise SystemExit(1)


def _format(asked: str | None, ending: str | None, sign: bool, keep: str | None) -> str:
    by_ending = _FORMATS.get(ending or "")
    if ending and not by_ending:
        raise click.UsageError(f"there is no format for {ending}; use {', '.join(_FORMATS)}")
    if len(forms := {asked, by_ending, "json" if sign else None} - {None}) > 1:
        raise click.UsageError("--sign needs --format json" if sign else "--format differs from the ending of --output")
    return next(filter(None, forms), "json" if keep else "table")


def _refuse_conflicts(given: dict[str, Any], form: str, output: str | None) -> None:
    groups = given["group_by"] or given["together"]
    conflicts = {
        "give --scorer or --no-scorer, not both": given["scorer"] and given["use_backends"] is False,
        "give --group-by or --together, not both": given["group_by"] and given["together"],
        "give files or --git, not both": given["git"] and given["paths"],
        "--range goes with --git": given["revisions"] and not given["git"],
        "a group is tested from its texts alone, without a scorer": groups
        and (given["scorer"] or given["use_backends"]),
        "--keep writes single rows, without groups or signatures": given["keep"] and (groups or given["sign"]),
        "--keep writes .jsonl, .csv or .parquet": given["keep"] and form not in ("json", "csv", "parquet"),
        "Parquet needs --output": form == "parquet" and not output,
    }
    if message := next(filter(conflicts.get, conflicts), None):
        raise click.UsageError(message)


def _plan(options: SearchOptions, hints: dict[str, Any], form: str) -> "Job":
    """Look at the first rows, to learn the run's size and columns."""
    from dataclasses import replace

    from dandyroll_gateway.corpus import files, formats, run

    given = options.given
    inputs = [files.history_at(given["git"], given["revisions"] or "HEAD")] if given["git"] else inputs_of(given)
    fields = ("text_field", "jsonl", "group_by", "together", "keep", "screen", "use_backends")
    results = formats.for_results(form, groups=bool(given["group_by"] or given["together"]))
    job = run.Job(inputs, options.open, hints, results, **{name: given[name] for name in fields})
    if job.is_piped:
        if job.keep and form != "json":
            raise click.UsageError("rows from a pipe are kept as .jsonl")
        return job
    first = job.first_rows()
    names = list(dict.fromkeys(name for row in first for name in row.fields))
    if job.group_by and not all(row.error for row in first) and all(row.field(job.group_by) is None for row in first):
        raise click.UsageError(f"no row has `{job.group_by}`. The fields are: {', '.join(map(repr, names)) or 'none'}")
    kept = formats.for_rows(form, first, inputs[0]) if job.keep else None
    return replace(job, large=len(first) > run.LARGE, format=kept or results)


def _on_ray(job: "Job", address: str) -> Any:
    if job.is_piped:
        raise click.UsageError("a Ray cluster cannot read a pipe; name files or S3 URLs")
    try:
        from dandyroll_gateway.corpus.cluster import run_on_ray
    except ImportError:
        raise click.ClickException("--ray needs Dandyroll's `ray` extra") from None
    return lambda after: run_on_ray(job, address, after)


class _Totals:
    """Counts the outputs as they pass, and shows progress and errors."""

    def __init__(self, job: "Job", alpha: float, *, echo_errors: bool) -> None:
        self._job, self._alpha, self._echo_errors = job, alpha, echo_errors
        self._noun = "groups" if job.has_groups else "texts"
        self.examined = self.found = self.screened = self.failed = 0

    def count(self, outputs: Iterable["Output"]) -> Iterator[bytes]:
        from dandyroll_gateway.audit.words import printable

        with progress(None if self._job.has_groups else self._job.total_bytes, self._noun) as advance:
            for output in outputs:
                self.examined, self.found = self.examined + output.examined, self.found + output.found
                self.screened, self.failed = self.screened + output.screened, self.failed + len(output.errors)
                for error in output.errors if self._echo_errors else ():
                    click.echo(printable(error), file=sys.stderr)
                advance(output.size, output.examined)
                yield output.data
        if not (self.examined or self.failed or self._job.inputs[0].revisions):
            raise click.ClickException("the input has no rows")

    def summary(self) -> str:
        from dandyroll_gateway.attribution.wording import chance_finds

        if self.examined == 1:
            return ""
        screened = f" A quick screen alone saw {self.screened:,}; --no-screen can clear them." * bool(self.screened)
        return chance_finds(self.examined, self.found, self._alpha, self._noun) + screened if self.examined else ""
