"""Things that go wrong around a running gateway: its clock, its disk and its spool."""

import os
import resource
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil


class Clock:
    """Start the gateway with `.env`."""

    def __init__(self, folder):
        self._file = folder / "clock-offset"
        self.jump(0)
        paths = [str(Path(__file__).with_name("clock_site")), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.env = {"PYTHONPATH": os.pathsep.join(paths), "CLOCK_OFFSET_FILE": str(self._file)}

    def jump(self, seconds):
        """To that far from the true time."""
        self._file.with_suffix(".new").write_text(str(seconds))
        self._file.with_suffix(".new").replace(self._file)
        time.sleep(0.1)


def limit_files(running, size):
    """The kernel refuses the gateway's writes beyond `size` bytes of a file, as a full disk does. None lifts that."""
    for process in psutil.Process(running.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            process.rlimit(resource.RLIMIT_FSIZE, (size or resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def spool_of(folder):
    [path] = (folder / "state").glob("spool-*.sqlite")
    return path


def spoil_a_batch(folder):
    """One bad byte in a batch that waits for Redis. Returns the number of its records."""
    with closing(sqlite3.connect(spool_of(folder), isolation_level=None, timeout=60)) as spool:
        waiting = spool.execute("SELECT id, records, entries FROM batches WHERE NOT sent AND records").fetchall()
        batch, records, entries = waiting[len(waiting) // 3]
        spool.execute("UPDATE batches SET entries = ? WHERE id = ?", (b"\xc1" + entries[1:], batch))
    return records
