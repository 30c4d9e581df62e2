"""What `detect` and `calibrate` share: where the candidates come from, which inputs are read, and the progress."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from dandyroll_gateway.cli._common import FOLDER, config_option, open_ledger

if TYPE_CHECKING:
    from dandyroll_engine.detect import Scorer
    from dandyroll_gateway.attribution.search import Search
    from dandyroll_gateway.corpus.files import Input
    from dandyroll_policies.config import Config

Command = TypeVar("Command", bound=Callable[..., Any])

_LOG_SECONDS = 15
_SCHEMES = click.Choice(["gumbel", "dual_key_gumbel", "synthid", "greenlist"], case_sensitive=False)
_OPTIONS = (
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


def search_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class SearchOptions(NamedTuple):
    """All that it takes to open a search, here or in another process."""

    given: dict[str, Any]
    """The values of `search_options`."""
    for_detector: dict[str, Any]
    use_backends: bool = False
    sign: bool = False

    @contextmanager
    def open(self) -> Iterator["Search"]:
        from dandyroll_engine.detect import DetectionError
        from dandyroll_gateway.attribution.catalogue import Catalogue
        from dandyroll_gateway.attribution.search import Search
        from dandyroll_gateway.backends.scorer import scorers_of
        from dandyroll_gateway.ledger.signing import SigningError, read_signing_key
        from dandyroll_policies.config import load_config

        given = self.given
        if not given["keys"] and (given["scheme"] or given["context_width"] or given["parameters"]):
            raise click.UsageError("--scheme, --context-width and --parameter go with --keys; a config knows them")
        config = None if given["keys"] else load_config(given["folder"])
        try:
            with open_ledger(given["folder"]) if config else nullcontext() as client:
                scorers = scorers_of(config) if config else {}
                if config:
                    tokenizers = {name: scorer.tokenizer for name, scorer in scorers.items()}
                    catalogue = Catalogue.of_config(config, client, tokenizers, tokenizer=given["tokenizer"])
                else:
                    catalogue = Catalogue.of_keys(given["keys"], given["tokenizer"], _mark_fields(given))
                options = self.for_detector | {"scorer": open_scorer(given, config)}
                signing_key = read_signing_key(catalogue.keys_folder) if self.sign else None
                yield Search(catalogue, options, client, scorers if self.use_backends else {}, signing_key)
        except (DetectionError, SigningError) as error:
            raise click.ClickException(str(error)) from None


def _mark_fields(given: dict[str, Any]) -> dict[str, Any]:
    from pydantic import ValidationError

    from dandyroll_engine.watermark import Watermark

    if not given["scheme"]:
        raise click.UsageError("--keys needs --scheme")
    fields = dict(parameter.partition("=")[::2] for parameter in given["parameters"])
    fields |= {name: given[name] for name in ("scheme", "context_width") if given[name] is not None}
    try:
        return Watermark.model_validate(fields | {"key": "any"}).model_dump(exclude={"key"})
    except ValidationError as error:
        detail = error.errors()[0]
        raise click.UsageError(
            ": ".join([*map(str, detail["loc"]), detail["msg"].removeprefix("Value error, ")])
        ) from None


def open_scorer(given: dict[str, Any], config: "Config | None") -> "Scorer | None":
    if not (name := given["scorer"]):
        return None
    if name.startswith(("http://", "https://")):
        from dandyroll_gateway.backends.scorer import scorers_at

        for model, scorer in scorers_at(name, config).items():
            if given["scorer_model"] in (None, model):
                return scorer
        raise click.ClickException("the scorer's backend does not serve that model")
    try:
        from dandyroll_engine.detect.local_scorer import LocalScorer
    except ImportError:
        raise click.ClickException("a local scorer needs Dandyroll's `local` extra") from None
    return LocalScorer(name)


def inputs_of(given: dict[str, Any]) -> list["Input"]:
    from dandyroll_gateway.corpus.files import inputs_at

    if not given["paths"] and (not sys.stdin or sys.stdin.isatty()):
        raise click.UsageError("name a file or folder, or - for standard input")
    try:
        inputs = [each for place in given["paths"] or ["-"] for each in inputs_at(place)]
    except FileNotFoundError as error:
        raise click.UsageError(f"{error.filename} does not exist") from None
    if not inputs:
        raise click.ClickException("there is no file in that folder")
    return inputs


@contextmanager
def progress(total_bytes: int | None, noun: str, *, until_results: bool = False) -> Iterator[Callable[..., None]]:
    """Yield a function that counts bytes and things done. A terminal gets a bar, and a log a line now and then.

    With `until_results`, the bar ends at the first thing done, to make room for results on the same terminal.
    """
    from rich.console import Console
    from rich.progress import Progress

    console, done, logged = Console(stderr=True, soft_wrap=True), 0, time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task("Reading", total=total_bytes)

        def advance(size: int, count: int = 0) -> None:
            nonlocal done, logged
            done += count
            if count and until_results:
                bar.stop()
            bar.update(task, advance=size, description=f"{done:,} {noun}")
            if not console.is_terminal and time.monotonic() > logged + _LOG_SECONDS:
                share = f", {bar.tasks[0].percentage:.0f}% of the input read" if total_bytes else ""
                click.echo(f"{done:,} {noun} examined{share}", err=True)
                logged = time.monotonic()

        yield advance
