import importlib.util
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import click

from dandyroll_gateway.cli._common import FOLDER


@click.command()
@click.option("--exit", "exit_when_done", is_flag=True, help="Stop after the report, instead of serving on.")
@click.option("--port", type=click.IntRange(1, 65535), help="The gateway's.  [default: 8080, or a free one]")
@click.option("--config", "folder", type=FOLDER, metavar="DIR", help="A new folder, to keep the config and records.")
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), default="dandyroll-report.html", show_default=True
)
def command(exit_when_done: bool, port: int | None, folder: Path | None, report: Path) -> None:
    """Run a small model, Redis and the gateway on this CPU, and audit four requests."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise click.ClickException("the demo needs Dandyroll's `demo` extra: in a checkout, pip install '.[demo]'")

    from dandyroll_gateway import demo
    from dandyroll_gateway.demo import ServiceError, free_port

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="dandyroll-demo-") as scratch, suppress(KeyboardInterrupt):
            demo.run(folder or Path(scratch), port or free_port(8080), report, stay=not exit_when_done)
    except ServiceError as error:
        raise click.ClickException(str(error)) from None
