"""A child process for the parsers, with limits on its memory and processor time.

A small file can make any parser slow or hungry, or crash one that is written in C. Limits on the process hold for
every format. It is no `multiprocessing` child, which would import the caller's main module within those limits.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from dandyroll_gateway.documents import LimitError, UnreadableError

Result = TypeVar("Result")

_MAX_MEMORY = 370 * 10**6
"""The child's memory. With the parent's copies of the file, reading takes at most 500 MB."""
_BASE_SECONDS = 5

_lock = threading.Lock()
_children: dict[int, subprocess.Popen[bytes]] = {}
"""The child by its parent's process id, so that a forked process starts its own."""


def run(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in the child, which is started on first use and kept."""
    with _lock:
        child = _children.get(os.getpid())
        if not child or child.poll() is not None:
            child = _children[os.getpid()] = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # parsers' warnings quote the file
                start_new_session=True,  # Ctrl-C is for the parent
            )
        assert child.stdin and child.stdout
        try:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            result: Result | Exception = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            if child.wait() == -signal.SIGPROF:
                raise LimitError("it takes far longer to read than its size explains; save it as text") from None
            raise LimitError("it takes over 500 MB to read, or crashes its parser; split it or save it again") from None
        except BaseException:  # the child's reply would answer the next call
            _stop()
            raise
    if isinstance(result, Exception):
        raise result
    return result


def allow(seconds: float) -> None:
    """Give the call that runs in the child more processor time, for work that is in step with the size of the file."""
    if remaining := signal.getitimer(signal.ITIMER_PROF)[0]:
        signal.setitimer(signal.ITIMER_PROF, remaining + seconds)


@atexit.register
def _stop() -> None:
    if child := _children.pop(os.getpid(), None):
        child.kill()
        with suppress(OSError):
            child.communicate()


def _serve() -> None:
    """Answer calls until the parent closes the pipe. SIGPROF and MemoryError end the process."""
    calls, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold users' text
    with suppress(ValueError):  # a lower limit is set already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    while calls.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(calls)
        signal.setitimer(signal.ITIMER_PROF, _BASE_SECONDS)
        try:
            result = function(*arguments)
        except UnreadableError as error:
            result = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(result, replies)
        replies.flush()
        del arguments, result
