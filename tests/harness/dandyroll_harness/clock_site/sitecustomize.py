"""On PYTHONPATH, it moves the process's wall clock by the seconds in the file that CLOCK_OFFSET_FILE names."""

import os
import time
from functools import lru_cache
from pathlib import Path

_time, _time_ns = time.time, time.time_ns


@lru_cache(maxsize=1)
def _offset(tick):
    return int(Path(os.environ["CLOCK_OFFSET_FILE"]).read_text())


time.time = lambda: _time() + _offset(time.monotonic() // 0.05)
time.time_ns = lambda: _time_ns() + 10**9 * _offset(time.monotonic() // 0.05)
