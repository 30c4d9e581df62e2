import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from dandyroll_gateway.cli._detecting import inputs_with_progress, open_search, search_options

_HINTS = ("tenant", "key", "model", "since", "until", "prompt", "temperature", "top_p")
_FORMATS = {".txt": "table", ".json": "json", ".jsonl": "json", ".ndjson": "json", ".html": "html", ".htm": "html"}


@click.command()
@search_options
@click.option("--no-scorer", is_flag=True, help="Never send a text to a backend to be re-scored.")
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
@click.option("--format", "form", type=click.Choice(["table", "json", "html"], case_sensitive=False))
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here, in the format of its ending."
)
def command(
    rate: str, spans: bool | None, min_entropy: float | None, no_scorer: bool, sign: bool,
    form: str | None, output: Path | None, **given: Any,
) -> None:  # fmt: skip
    """Look for a watermark in files, folders or standard input: text, Word, PDF, HTML or mail.

    A .jsonl row has `text` or `token_ids`, and its hints override the options of the same names.
    The exit status is 1 if an input could not be examined, and 0 whatever the verdicts.
    """
    from dandyroll_engine.detect import DetectionError
    from dandyroll_engine.files import atomic_write
    from dandyroll_gateway.attribution import page, wording
    from dandyroll_gateway.attribution.result import Examined, Failure, as_json
    from dandyroll_gateway.attribution.search import Question
    from dandyroll_gateway.audit.words import printable
    from dandyroll_gateway.cli._examining import Examiner, Task

    try:
        alpha = wording.parse_rate(rate)
    except DetectionError as error:
        raise click.BadParameter(str(error), param_hint="--alpha") from None
    output = None if output == Path("-") else output
    form = _format(form, output, sign)
    if no_scorer and given["scorer"]:
        raise click.UsageError("give --scorer or --no-scorer, not both")
    options: dict[str, Any] = {
        "alpha": alpha,
        "spans": spans,
        "min_entropy": min_entropy,
        "use_backends": not no_scorer,
    }
    task = Task(given, options, {name: given[name] for name in _HINTS if given[name] is not None}, sign)
    verdicts: Counter[str | None] = Counter()

    with open_search(given, **options) as search, atomic_write(output) if output else nullcontext() as file:
        search.selection(Question(**task.defaults))  # a bad option is said once, not for each text
        # A pipe's next row may wait for this one's answer, and a local model uses every core by itself.
        may_spread = Path("-") not in (given["paths"] or [Path("-")]) and "://" in (given["scorer"] or "://")

        def answers() -> Iterator[Examined]:
            for answer, text in Examiner(task, search).all(inputs_with_progress(given), may_spread=may_spread):
                verdicts[answer.verdict] += 1
                if isinstance(answer, Failure) and (file or form != "table" or not sys.stdout.isatty()):
                    click.echo(printable(f"{answer.source}: {answer.error}"), file=sys.stderr)
                yield Examined(answer, text)

        def write(text: str) -> None:
            if file:
                file.write(f"{click.unstyle(text)}\n".encode())
            else:
                click.echo(text, file=sys.stdout)

        if form == "html":
            (file or sys.stdout.buffer).writelines(piece.encode() for piece in page.as_html(answers()))
        else:
            for answer, text in answers():
                write(as_json(answer).decode() if form == "json" else wording.as_lines(answer, text))
        if (examined := verdicts.total() - verdicts[None]) > 1:
            summary = wording.chance_finds(examined, verdicts["watermarked"], alpha)
            write(f"\n{summary}") if form == "table" else click.echo(summary, err=True)
    if verdicts[None]:
        raise SystemExit(1)


def _format(asked: str | None, output: Path | None, sign: bool) -> str:
    by_ending = _FORMATS.get(output.suffix.lower()) if output else None
    if output and output.suffix and not by_ending:
        raise click.UsageError(f"there is no format for {output.suffix}; use {', '.join(_FORMATS)}")
    if len(forms := {asked, by_ending, "json" if sign else None} - {None}) > 1:
        raise click.UsageError("--sign needs --format json" if sign else "--format differs from the ending of --output")
    return next(filter(None, forms), "table")
