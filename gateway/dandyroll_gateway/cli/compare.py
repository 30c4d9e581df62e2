import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_FORMATS = ("table", "json", "html")


@click.command()
@click.argument("source", type=click.Path(exists=True, dir_okay=False, path_type=Path), metavar="PROMPTS")
@config_option
@click.option("--tenant", required=True, help="Whose policy is the present one.")
@click.option("--variant", "variants", multiple=True, metavar="NAME=VALUE,...", help="A change to it. Repeatable.")
@click.option("--model", help="For all the prompts.  [default: the one that they name, or the only one]")
@click.option("--temperature", type=click.FloatRange(0, 2), help="For prompts that set none.  [default: the model's]")
@click.option("--max-tokens", type=click.IntRange(1), default=256, show_default=True, help="For prompts that set none.")
@click.option("--repeats", type=click.IntRange(1, 16), default=2, show_default=True, help="Replies to each prompt.")
@click.option("--robustness/--no-robustness", default=True, help="Edit and rewrite each reply, which is the slow part.")
@click.option("--languages", nargs=2, default=("English", "German"), show_default=True, metavar="OWN OTHER",
              help="For the translation there and back.")  # fmt: skip
@click.option("--alpha", type=click.FloatRange(1e-30, 0.05), default=0.001, show_default=True,
              help="The false-positive rate.")  # fmt: skip
@click.option("--concurrency", type=click.IntRange(1, 64), default=8, show_default=True, help="Trials at once.")
@click.option(
    "--journal", "journal_path", type=_FILE, help="Where finished trials are kept.  [default: PROMPTS.journal]"
)
@click.option("--fresh", is_flag=True, help="Empty the journal first.")
@click.option(
    "--format", "form", type=click.Choice(_FORMATS, False), help="[default: by the output's ending, or table]"
)
@click.option("-o", "--output", type=_FILE, help="[default: standard output]")
def command(
    source: Path, folder: Path, tenant: str, variants: tuple[str, ...], model: str | None, temperature: float | None,
    max_tokens: int, repeats: int, robustness: bool, languages: tuple[str, str], alpha: float, concurrency: int,
    journal_path: Path | None, fresh: bool, form: str | None, output: Path | None,
) -> None:  # fmt: skip
    """Recommend a policy, and show what each gains and costs, on your own prompts and backend.

    PROMPTS has one on each line, or OpenAI request bodies, or is a batch file. Each runs unmarked, under the tenant's
    present policy, and under each --variant, such as unmarkable=near_ties or scheme=synthid,layers=20.
    No policy changes and nothing is added to the ledger. A run that was stopped goes on where it was.
    """
    import asyncio
    import shutil

    from dandyroll_engine.detect import DetectionError
    from dandyroll_engine.files import atomic_write
    from dandyroll_gateway.audit.words import printable
    from dandyroll_gateway.compare import display
    from dandyroll_gateway.compare.comparison import Job, Journal, compare
    from dandyroll_gateway.compare.inputs import CompareError, read_prompts, read_variant
    from dandyroll_gateway.compare.trials import Options
    from dandyroll_gateway.documents.files import read_document
    from dandyroll_gateway.documents.parts import MAX_BYTES
    from dandyroll_policies.config import load_config

    journal_path = journal_path or source.with_name(f"{source.name}.journal")
    if output and (output.resolve() in (source.resolve(), journal_path.resolve()) or not output.parent.is_dir()):
        raise click.UsageError("--output must be in a folder that exists, and be neither the prompts nor the journal")
    try:
        with source.open("rb") as opened:
            prompts = read_prompts(source.name, read_document(source.name, opened.read(MAX_BYTES + 1)).text)
    except (CompareError, DetectionError) as error:
        raise click.ClickException(printable(f"{source}: {error}")) from None
    try:
        job = Job(
            load_config(folder), tenant, model, [prompt.with_defaults(max_tokens, temperature) for prompt in prompts],
            [read_variant(text) for text in variants], Options(repeats, alpha, robustness, languages), concurrency,
        )  # fmt: skip
        with _progress() as progress:
            comparison = asyncio.run(compare(job, Journal(journal_path, fresh=fresh), progress))
    except CompareError as error:
        raise click.ClickException(printable(str(error))) from None

    ending = output.suffix[1:].lower() if output else ""
    match form or ending:
        case "json":
            text = display.as_json(comparison)
        case "html" | "htm":
            text = display.as_html(comparison)
        case _:
            text = display.as_table(comparison, shutil.get_terminal_size((160, 0)).columns)
    if output:
        with atomic_write(output) as file:
            file.write(text.encode())
    else:
        sys.stdout.buffer.write(text.encode())


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """Report progress on standard error: as a bar on a terminal, otherwise as a line for each tenth."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Probing", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, description="Comparing", completed=done, total=total)
            if not console.is_terminal and 10 * done // total != 10 * (done - 1) // total:
                click.echo(f"{done} of {total} trials", err=True)

        yield show
