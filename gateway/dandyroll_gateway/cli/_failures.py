"""Whatever stops a command becomes one message and the exit status 1."""

import errno
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TRACEBACK_VARIABLE = "DANDYROLL_TRACEBACK"


@contextmanager
def explaining_failures() -> Iterator[None]:
    _hold_closed_streams()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            yield
        finally:
            _flush_output()
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        if not isinstance(error, BrokenPipeError):  # as after `| head`: the reader has what it wanted
            with suppress(OSError):
                print(f"Error: {_cause(error)}", file=sys.stderr, flush=True)
        sys.exit(1)


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()  # or Python would try again as it exits, and complain
        raise


def _hold_closed_streams() -> None:
    """Else the next file to be opened would take a stream's number. Input and output still fail when they are used."""
    for name, mode, flags in (("stdin", "r", os.O_WRONLY), ("stdout", "w", os.O_RDONLY), ("stderr", "w", os.O_WRONLY)):
        if getattr(sys, name) is None:
            os.set_inheritable(descriptor := os.open(os.devnull, flags), True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def _cause(error: Exception) -> str:
    """Only our own messages are quoted: a library's may hold a secret or a user's text."""
    from dandyroll_engine.keys import KeyFileError
    from dandyroll_policies.files import ConfigError

    match error:
        case ConfigError() | KeyFileError():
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
