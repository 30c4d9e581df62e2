"""Follow the config folder. A bad edit leaves the running config in place."""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

from dandyroll_gateway.proxy.gateway import Gateway
from dandyroll_gateway.server.warm import warm
from dandyroll_policies.config import SETTINGS_FILE, Config, load_config
from dandyroll_policies.files import ConfigError

INTERVAL = 1.0
_NEED_A_RESTART = ("listen", "metrics_listen", "redis", "state", "spool", "seals")

log = logging.getLogger(__name__)

Stamps = dict[str, tuple[int, int, int]]


def stamps(config: Config) -> Stamps:
    """Of the files themselves, behind any links, as Kubernetes swaps them."""
    folder = config.folder
    paths: list[Path | os.DirEntry[str]] = [folder / SETTINGS_FILE]
    paths += config.other_files
    for name in ("tenants", "keys"):
        with suppress(OSError), os.scandir(folder / name) as entries:
            paths += entries
    found = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            found[os.fspath(path)] = status.st_mtime_ns, status.st_size, status.st_ino
    return found


def _load(folder: Path) -> Config:
    config = load_config(folder)
    warm(config)
    return config


async def follow(gateway: Gateway) -> None:
    loaded: Stamps = {}  # the folder may have changed since the supervisor read it
    while True:
        await asyncio.sleep(INTERVAL)
        running = gateway.config
        if (seen := await asyncio.to_thread(stamps, running)) == loaded:
            continue
        await asyncio.sleep(0.1)
        try:
            config = await asyncio.to_thread(_load, running.folder)
            if await asyncio.to_thread(stamps, running) != seen:
                continue  # it is still being written
            if config == running and not loaded:
                loaded = seen
                continue
            gateway.adopt(config)
        except Exception as error:  # whatever it is, later edits must still be followed
            gateway.metrics.count_reload(applied=False)
            problems = error.problems[:20] if isinstance(error, ConfigError) else [type(error).__name__]
            log.error("the config was not reloaded", extra={"fields": {"problems": problems}})
        else:
            gateway.metrics.count_reload(applied=True)
            waiting = [
                name for name in _NEED_A_RESTART if getattr(config.settings, name) != getattr(running.settings, name)
            ]
            log.info(
                "the config was reloaded", extra={"fields": {"tenants": len(config.tenants), "needs_restart": waiting}}
            )
        loaded = seen
