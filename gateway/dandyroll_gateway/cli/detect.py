"""The command lines of `detect` and `calibrate`. Their work is in `_detecting`, which is slow to import."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dandyroll_gateway.cli._common import FOLDER, config_option

_FORMATS = {
    ".txt": "table", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".html": "html", ".htm": "html",
    ".csv": "csv", ".parquet": "parquet", ".sarif": "sarif",
}  # fmt: skip
_SCHEMES = click.Choice(["gumbel", "dual_key_gumbel", "synthid", "greenlist"], case_sensitive=False)
_SEARCH_OPTIONS = (
    click.argument("paths", nargs=-1, metavar="FILE..."),
    click.option("--text-field", metavar="NAME", help="The column with the text. No other column is then a hint."),
    click.option("--jsonl", is_flag=True, help="Read every input as JSON Lines, whatever its name."),
    config_option,
    click.option(
        "--keys", type=FOLDER, metavar="DIR", help="Try every key in this folder, without a config or ledger."
    ),
    click.option("--scheme", type=_SCHEMES, help="With --keys."),
    click.option("--context-width", type=int, help="With --keys.  [default: 4]"),
    click.option("--parameter", "parameters", multiple=True, metavar="NAME=VALUE", help="With --keys: the scheme's."),
    click.option("--tokenizer", metavar="NAME", help="A hub name, folder or tokenizer.json. Replaces those served."),
    click.option("--scorer", metavar="MODEL|URL", help="Re-score every text, with a local model or a vLLM server."),
    click.option("--scorer-model", metavar="NAME", help="Which of that server's models.  [default: its first]"),
    click.option("--tenant", help="Only this tenant's keys."),
    click.option("--key", metavar="ID", help="Only this key."),
    click.option("--model", help="Only what was served with this model."),
)


def _search_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SEARCH_OPTIONS):
        command = option(command)
    return command


@click.command()
@_search_options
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
def detect(output: str | None, ray: str | None, **given: Any) -> None:
    """Look for a watermark in files, folders, S3 URLs, a git history or standard input.

    A table gives a result for each row, or for each group of rows. An interrupted run with --output goes on
    when it is started again. The exit status is 1 if an input could not be examined, and 0 whatever the verdicts.
    """
    from dandyroll_gateway.cli._detecting import run_detection
    from dandyroll_gateway.corpus.storage import suffix_of

    output = None if output == "-" else output
    form = _format(given["form"], output and suffix_of(output), given["sign"], given["keep"])
    if given["git"] and not given["together"]:
        given["group_by"] = given["group_by"] or "author"
    _refuse_conflicts(given, form, output)
    run_detection(given, form, output, ray)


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


@click.command()
@_search_options
@click.option("--tokens", type=click.IntRange(25), default=200, show_default=True, help="The length of a passage.")
@click.option("--dry-run", is_flag=True, help="Measure, but store nothing.")
@click.option("--format", "form", type=click.Choice(["table", "json"], case_sensitive=False), default="table")
def calibrate(**given: Any) -> None:
    """Measure each key's false-positive rate on your own unmarked text.

    The thresholds go into keys/ID.calibration.json, and detection uses them from then on.
    The 1% level needs 100 passages, and the 0.1% level 1,000; ten times as many are better.
    """
    from dandyroll_gateway.cli._detecting import run_calibration

    run_calibration(given)
