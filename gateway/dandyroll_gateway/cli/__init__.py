"""The `dandyroll` command. Each subcommand is the `command` of the module of its name.

Those modules import what is heavy inside their functions, so that `--help` stays quick.
"""

import gc
import importlib
import pkgutil
from typing import Any

import click

from dandyroll_gateway.cli._failures import explaining_failures


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        gc.set_threshold(20_000, 20, 20)  # imports make many objects and no garbage
        with explaining_failures():
            return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules(__path__))
        return sorted(name.replace("_", "-") for name in names if not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dandyroll")
def main() -> None:
    """A gateway for vLLM that applies each tenant's watermark policy and audits the result."""
