import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dandyroll_gateway.cli._detecting import SearchOptions, inputs_of, progress, search_options

if TYPE_CHECKING:
    from dandyroll_gateway.corpus.run import Job, Output, Position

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

    with options.open() as search:
        hints = {name: given[name] for name in _HINTS if given[name] is not None}
        search.selection(Question(**hints))  # a bad option is said once, not for each text
        job, on_screen = _plan(options, hints, form, output), not output and sys.stdout.isatty()
        total_bytes = None if ray and job.has_groups else job.total_bytes  # Ray reads a group's rows out of sight
        with progress(total_bytes, "groups" if job.has_groups else "texts", until_results=on_screen) as advance:
            totals = _Totals(job, alpha, advance, echo_errors=not (on_screen and form == "table"))
            run_after = _on_ray(job, ray) if ray else partial(run.run_here, job, search, advance)
            if output and not job.is_piped:
                with run.journal_for(output, (job.inputs, given, search.catalogue.keys)) as journal:
                    deque(totals.count(journal.resume(run_after)), maxlen=0)
                    with files.writing(output) as file:
                        job.format.write(file, (each.data for each in journal.outputs()), totals.summary)
            else:
                with files.writing(output) if output else nullcontext(sys.stdout.buffer) as file:
                    job.format.write(file, totals.count(run_after(run.START)), totals.summary)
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
        "--output names a folder": output and Path(output).is_dir(),
        "Parquet needs --output": form == "parquet" and not output,
    }
    if message := next(filter(conflicts.get, conflicts), None):
        raise click.UsageError(message)


def _plan(options: SearchOptions, hints: dict[str, Any], form: str, output: str | None) -> "Job":
    """Look at the first rows, to learn the run's size and columns."""
    from dandyroll_gateway.corpus import files, formats, run

    given = options.given
    inputs = [files.history_at(given["git"], given["revisions"] or "HEAD")] if given["git"] else inputs_of(given)
    if output and Path(output.partition("?")[0]).resolve() in {Path(each.name).resolve() for each in inputs}:
        raise click.UsageError("--output would replace an input")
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
    if job.keep and not job.text_field and "text" in names:
        job = replace(job, text_field="text")  # or a column such as `model` would narrow the search, and hide our text
    kept = formats.for_rows(form, first, inputs[0]) if job.keep else None
    return replace(job, large=len(first) > run.LARGE, format=kept or results)


def _on_ray(job: "Job", address: str) -> Callable[["Position"], Iterable["Output"]]:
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

    job: "Job"
    alpha: float
    advance: Callable[[int, int], None]
    echo_errors: bool
    examined: int = 0
    found: int = 0
    screened: int = 0
    failed: int = 0

    def count(self, outputs: Iterable["Output"]) -> Iterator[bytes]:
        from dandyroll_gateway.audit.words import printable

        for output in outputs:
            self.examined, self.found = self.examined + output.examined, self.found + output.found
            self.screened, self.failed = self.screened + output.screened, self.failed + len(output.errors)
            self.advance(output.size, output.examined + len(output.errors))
            for error in output.errors if self.echo_errors else ():
                click.echo(printable(error), file=sys.stderr)
            yield output.data
        if not (self.examined or self.failed or self.job.inputs[0].revisions):
            raise click.ClickException("the input has no rows")

    def summary(self) -> str:
        from dandyroll_gateway.attribution.wording import chance_finds

        if not self.examined:
            return "" if self.failed else "These commits added no new lines."
        found = chance_finds(self.examined, self.found, self.alpha, "groups" if self.job.has_groups else "texts")
        if self.screened:
            return (
                f"{found} {self.screened:,} got only a quick screen, which clears none; --no-screen tests them fully."
            )
        return found if self.examined > 1 else ""
