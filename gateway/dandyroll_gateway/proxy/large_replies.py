"""ResponseFilter a large reply in another process. Its bytes go there and back in a file that exists in memory only."""

import asyncio
import os
from pathlib import Path
from typing import Literal

from dandyroll_gateway.jobs import Jobs
from dandyroll_gateway.wire.filter import ResponseFilter

Method = Literal["whole", "events"]


async def tapped_elsewhere(jobs: Jobs, tenant: str, tap: ResponseFilter, method: Method, pieces: list[bytes]) -> bytes:
    """What that method of `tap` returns for the joined pieces, with the same effect on `tap`. Empties `pieces`."""
    with os.fdopen(os.memfd_create("reply"), "r+b") as file:
        await asyncio.to_thread(file.writelines, pieces)
        file.flush()
        pieces.clear()
        path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        vars(tap).update(vars(await jobs.run(tenant, _tap_file, tap, method, path)))
        return await asyncio.to_thread(path.read_bytes)


def _tap_file(tap: ResponseFilter, method: Method, path: Path) -> ResponseFilter:
    path.write_bytes(getattr(tap, method)(_taken(path)))
    return tap


def _taken(path: Path) -> bytes:
    data = path.read_bytes()
    os.truncate(path, 0)
    return data
