"""`dandyroll compare`."""

import asyncio
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from dandyroll_engine.files import atomic_write
from dandyroll_gateway.cli._common import config_option
from dandyroll_policies.config import load_config

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_FORMATS = click.Choice(["table", "json", "html"], case_sensitive=False)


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
@click.option("--journal", type=_FILE, help="Where finished trials are kept.  [default: PROMPTS.journal]")
@click.option("--fresh", is_flag=True, help="Empty the journal first.")
@click.option("--format", "form", type=_FORMATS, help="[default: by the output's ending, or table]")
@click.option("-o", "--output", type=_FILE, help="[default: standard output]")
def command(
    source: Path, folder: Path, tenant: str, variants: tuple[str, ...], model: str | None, temperature: float | None,
    max_tokens: int, concurrency: int, journal: Path | None, fresh: bool, form: str | None, output: Path | None,
    **trial_options: Any,
) -> None:  # fmt: skip
    """Recommend a policy, and show what each gains and costs, on your own prompts and backend.

    PROMPTS has one on each line, or OpenAI request bodies, or is a batch file. Each runs unmarked, under the tenant's
    present policy, and under each --variant, such as unmarkable=near_ties or scheme=synthid,layers=20.
    No policy changes and nothing is added to the ledger. A run that was stopped goes on where it was.
    """
    from dandyroll_engine.detect import DetectionError
    from dandyroll_gateway.compare import inputs, report, run, trials
    from dandyroll_gateway.documents.files import read_document
    from dandyroll_gateway.documents.parts import MAX_BYTES

    journal = journal or source.with_name(f"{source.name}.journal")
    if output and (output.resolve() in (source.resolve(), journal.resolve()) or not output.parent.is_dir()):
        raise click.UsageError("--output must be in a folder that exists, and be neither the prompts nor the journal")
    try:
        with source.open("rb") as opened:
            prompts = inputs.read_prompts(source.name, read_document(source.name, opened.read(MAX_BYTES + 1)).text)
    except (inputs.CompareError, DetectionError) as error:
        raise inputs.CompareError(f"{source}: {error}") from None
    job = run.Experiment(
        load_config(folder), tenant, model, [prompt.with_defaults(max_tokens, temperature) for prompt in prompts],
        [inputs.read_variant(text) for text in variants], trials.Options(**trial_options), concurrency,
        run.Journal(journal, fresh=fresh),
    )  # fmt: skip
    with _progress() as progress:
        comparison = asyncio.run(run.compare(job, progress))

    match form or (output and output.suffix[1:].lower()):
        case "json":
            text = report.as_json(comparison)
        case "html" | "htm":
            text = report.as_html(comparison)
        case _:
            text = report.as_table(comparison, shutil.get_terminal_size((160, 0)).columns)
    with atomic_write(output) if output else nullcontext(sys.stdout.buffer) as file:
        file.write(text.encode())


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    """Report progress on standard error: as a bar on a terminal, otherwise as a line for each tenth."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Probing", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, description="Comparing", completed=done, total=total)
            if not console.is_terminal and 10 * done // total != 10 * (done - 1) // total:
                click.echo(f"{done} of {total} trials", err=True)

        yield show
