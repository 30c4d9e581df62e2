"""The `dandyroll` command. It loads one subcommand, and turns whatever stops that into one message and status 1."""

import errno
import gc
import os
import pkgutil
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from dandyroll_engine import ExplainedError

TRACEBACK_VARIABLE = "DANDYROLL_TRACEBACK"

_COMMANDS = {
    "audit": (".audit:command", "Report how much output can be attributed, and why not the rest."),
    "calibrate": (".detect:calibrate", "Measure each key's false-positive rate on your own text."),
    "check": (".serving:check", "Validate the config, then try everything that it names."),
    "compare": (".compare:command", "Recommend a policy by trying each on your own prompts."),
    "demo": (".demo:command", "Run a small model, Redis and the gateway on this CPU."),
    "detect": (".detect:detect", "Look for a watermark in files, folders or a git history."),
    "init": (".admin:init", "Write a config folder with a random key and tokens."),
    "keys": (".admin:keys", "Make, list, rotate and retire watermark keys."),
    "ledger": (".ledger:command", "Bring the ledger back to health."),
    "schemas": (".admin:schemas", "Write the JSON Schemas of the config's files."),
    "serve": (".serving:serve", "Run the gateway."),
    "tenants": (".admin:tenants", "Add, list and retire tenants, and turn on their marks."),
    "token": (".admin:token", "Make a bearer token, or list or revoke them."),
    "verify": (".verify:command", "Check an audit bundle or signed detection results."),
    "vllm-args": ("dandyroll_engine.vllm.command:vllm_args", "Print the flags that make vLLM a plugin backend."),
}
"""Where each subcommand is, and its line in `dandyroll --help`, which stays quick because it imports none of them."""


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        place, _ = _COMMANDS[cmd_name]
        command: click.Command = pkgutil.resolve_name(__name__ + place if place.startswith(".") else place)
        return command

    def main(self, *arguments: Any, **options: Any) -> Any:
        gc.set_threshold(20_000, 20, 20)  # imports make many objects and no garbage
        _hold_closed_streams()
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        try:
            try:
                return super().main(*arguments, **options)
            finally:
                _flush_output()
        except Exception as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            if not isinstance(error, BrokenPipeError):  # as after `| head`: the reader has what it wanted
                with suppress(OSError):
                    print(f"Error: {_cause(error)}", file=sys.stderr, flush=True)
            sys.exit(1)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dandyroll")
def main() -> None:
    """A gateway for vLLM that applies each tenant's watermark policy and audits the result."""


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try again as it exits, and complain
        raise


def _hold_closed_streams() -> None:
    """Keep the next file opened from taking a closed stream's number. Input and output still fail when used."""
    for name, mode, flags in (("stdin", "r", os.O_WRONLY), ("stdout", "w", os.O_RDONLY), ("stderr", "w", os.O_WRONLY)):
        if getattr(sys, name) is None:
            os.set_inheritable(descriptor := os.open(os.devnull, flags), True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def _cause(error: Exception) -> str:
    """Describe an error. Only our own messages are quoted, since a library's may hold a secret or a user's text."""
    match error:
        case ExplainedError():
            return str(error)
        case OSError(errno=errno.EBADF, filename=None):
            return "standard input or output is closed"
        case OSError(strerror=str(reason)):
            return f"{error.filename}: {reason}" if error.filename else reason
        case UnicodeError():
            return "an argument or an input is not UTF-8 text"
        case MemoryError():
            return "out of memory"
    frames = traceback.extract_tb(error.__traceback__)
    place = [frame for frame in frames if f"{os.sep}dandyroll_" in frame.filename][-1]
    return (
        f"a fault in Dandyroll: {type(error).__name__} in {Path(place.filename).name}, line {place.lineno}. "
        f"{TRACEBACK_VARIABLE}=1 shows more, which may include secrets or text."
    )
