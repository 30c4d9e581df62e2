"""What `detect` and `calibrate` share: where the candidates come from, and how texts are read."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from dandyroll_gateway.cli._common import FOLDER, config_option, open_ledger

if TYPE_CHECKING:
    from dandyroll_engine.detect import Scorer
    from dandyroll_gateway.attribution.search import Search
    from dandyroll_gateway.documents.rows import Row
    from dandyroll_policies.config import Config

Command = TypeVar("Command", bound=Callable[..., Any])

_SCHEMES = click.Choice(["gumbel", "dual_key_gumbel", "synthid", "greenlist"], case_sensitive=False)
_OPTIONS = (
    click.argument("paths", nargs=-1, type=click.Path(exists=True, allow_dash=True, path_type=Path), metavar="FILE..."),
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


@contextmanager
def open_search(given: dict[str, Any], *, use_backends: bool = False, **options: Any) -> Iterator["Search"]:
    """`given` holds the values of `search_options`; `options` go to the detector."""
    from dandyroll_engine.detect import DetectionError
    from dandyroll_gateway.attribution.catalogue import Catalogue
    from dandyroll_gateway.attribution.search import Search
    from dandyroll_gateway.ledger.signing import SigningError
    from dandyroll_gateway.vllm.scorer import scorers_of
    from dandyroll_policies.config import load_config

    try:
        if given["keys"]:
            catalogue = Catalogue.of_keys(given["keys"], given["tokenizer"], _mark_fields(given))
            yield Search(catalogue, options | {"scorer": _scorer(given, None)})
            return
        if given["scheme"] or given["context_width"] or given["parameters"]:
            raise click.UsageError("--scheme, --context-width and --parameter go with --keys; a config knows them")
        config = load_config(given["folder"])
        scorers = scorers_of(config)
        tokenizers = {name: scorer.tokenizer for name, scorer in scorers.items()}
        with open_ledger(given["folder"]) as client:
            catalogue = Catalogue.of_config(config, client, tokenizers, tokenizer=given["tokenizer"])
            options["scorer"] = _scorer(given, config)
            yield Search(catalogue, options, client, scorers if use_backends else {})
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


def _scorer(given: dict[str, Any], config: "Config | None") -> "Scorer | None":
    if not (name := given["scorer"]):
        return None
    if name.startswith(("http://", "https://")):
        from dandyroll_gateway.vllm.scorer import scorers_at

        for model, scorer in scorers_at(name, config).items():
            if given["scorer_model"] in (None, model):
                return scorer
        raise click.ClickException("the scorer's backend does not serve that model")
    try:
        from dandyroll_engine.detect.local_scorer import LocalScorer
    except ImportError:
        raise click.ClickException("a local scorer needs Dandyroll's `local` extra") from None
    return LocalScorer(name)


def inputs_with_progress(given: dict[str, Any]) -> Iterator["Row"]:
    """The bar goes to standard error, and only to a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    from dandyroll_gateway.documents.rows import STANDARD_INPUT, files_under, read_rows

    if not given["paths"] and (not sys.stdin or sys.stdin.isatty()):
        raise click.UsageError("name a file or folder, or - for standard input")
    if not (files := files_under(given["paths"] or [STANDARD_INPUT])):
        raise click.ClickException("there is no file in that folder")
    total = None if STANDARD_INPUT in files else sum(file.stat().st_size for file in files)
    console = Console(stderr=True, soft_wrap=True)
    with Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    ) as progress:
        task, empty = progress.add_task("Reading", total=total), True
        for found in read_rows(files, jsonl=given["jsonl"]):
            yield found
            progress.advance(task, found.size)
            empty = False
    if empty:
        raise click.ClickException("the input has no rows")
