import sys
from collections.abc import Iterator
from typing import Any

import click

from dandyroll_gateway.cli._detecting import inputs_with_progress, open_search, search_options

_RATE = click.FloatRange(0, 1, min_open=True, max_open=True)
_HINTS = ("tenant", "key", "model", "since", "until", "prompt", "temperature", "top_p")


@click.command()
@search_options
@click.option("--since", metavar="WHEN", help="Only what was served since this age (7d) or ISO date.")
@click.option("--until", metavar="WHEN", help="Only what was served before then.")
@click.option("--prompt", help="The user's message that produced the text, for the scorer.")
@click.option("--temperature", type=click.FloatRange(0, 100), help="With which it was sampled.")
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), help="With which it was sampled.")
@click.option("--alpha", type=_RATE, default=0.001, show_default=True, help="The false-positive rate.")
@click.option("--spans/--no-spans", default=None, help="Search for marked parts.  [default: from 512 tokens]")
@click.option(
    "--min-entropy",
    type=click.FloatRange(0, min_open=True),
    metavar="NATS",
    help="The entropy a token that not_watermarked must rule out.  [default: 0.4 for prose, else 0.12]",
)
@click.option("--sign", is_flag=True, help="Add a signed copy of each result, for `dandyroll verify`. Implies json.")
@click.option("--format", "form", type=click.Choice(["table", "json", "html"], case_sensitive=False))
def command(
    alpha: float, spans: bool | None, min_entropy: float | None, sign: bool, form: str | None, **given: Any
) -> None:
    """Look for a watermark in files, folders or standard input.

    A .jsonl row has `text` or `token_ids`, and its hints override the options of the same names.
    The exit status is 1 if an input could not be examined, and 0 whatever the verdicts.
    """
    import msgspec

    from dandyroll_engine.detect import DetectionError
    from dandyroll_gateway.audit.words import printable
    from dandyroll_gateway.detection import display, signing
    from dandyroll_gateway.detection.question import Question
    from dandyroll_gateway.detection.search import Answer
    from dandyroll_gateway.ledger.signing import read_signing_key

    if sign and form not in (None, "json"):
        raise click.UsageError("--sign needs --format json")
    defaults, failures = {name: given[name] for name in _HINTS if given[name] is not None}, []

    with open_search(given, alpha=alpha, spans=spans, min_entropy=min_entropy) as search:
        signing_key = read_signing_key(search.catalogue.keys_folder) if sign else None
        search.selection(Question(**defaults))  # a bad option is said once, not for each text

        def answers() -> Iterator[tuple[Answer, str | None]]:
            for source, _, question in inputs_with_progress(given):
                try:
                    if isinstance(question, str):
                        raise DetectionError(question)
                    answer = search.answer(question.with_defaults(defaults))
                except DetectionError as error:
                    print(printable(f"{source}: {error}"), file=sys.stderr)
                    failures.append(source)
                    continue
                if signing_key:
                    answer["signed"] = signing.sign(answer, question.sha256, signing_key)
                yield {"source": source} | answer, question.text

        if form == "html":
            sys.stdout.buffer.writelines(piece.encode() for piece in display.page(answers()))
        else:
            for answer, text in answers():
                as_json = sign or form == "json"
                lines = [msgspec.json.encode(answer).decode()] if as_json else display.terminal_lines(answer, text)
                click.echo("\n".join(lines), file=sys.stdout)
    if failures:
        raise SystemExit(1)
