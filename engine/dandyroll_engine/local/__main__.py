from pathlib import Path

import click

from dandyroll_engine.local import DEFAULT_MODEL


@click.command()
@click.option("--keys", required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--port", default=8000, show_default=True, type=click.IntRange(1, 65535))
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A name on the Hugging Face Hub, or a folder.")
@click.option("--logprobs-mode", default="processed_logprobs", show_default=True,
              type=click.Choice(["processed_logprobs", "raw_logprobs"]))  # fmt: skip
@click.option("--max-num-seqs", default=64, show_default=True, type=click.IntRange(1), help="The largest batch.")
def main(keys: Path, port: int, model: str, logprobs_mode: str, max_num_seqs: int) -> None:
    """Serve a small model on loopback as a plugin backend, with the keys in the folder --keys."""
    try:
        from aiohttp import web

        from dandyroll_engine.local.engine import Engine
        from dandyroll_engine.local.server import Server
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error.name} is missing: pip install 'dandyroll[local]'") from None

    try:
        engine = Engine(model, max_batch=max_num_seqs, raw_logprobs=logprobs_mode == "raw_logprobs")
        engine.warm_up()
        application = Server(engine, keys).application()
        web.run_app(application, host="127.0.0.1", port=port, handler_cancellation=True, shutdown_timeout=1)
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
