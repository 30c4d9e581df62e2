"""Seconds from `dandyroll serve` until the gateway is ready, with numba's cache empty and then full.

python -m benchmarks.start_up
"""

import tempfile
import time
from pathlib import Path

from dandyroll_harness.gateway import gateway, write_config, write_tenant
from dandyroll_harness.processes import redis_server
from dandyroll_harness.scripted_backend import scripted_backend


def main():
    with tempfile.TemporaryDirectory() as name, redis_server((folder := Path(name)) / "redis") as redis:
        write_tenant(folder, "acme", watermark={"key": "acme-1"})
        with scripted_backend(folder / "keys") as backend:
            write_config(folder, [{"url": backend.url, "watermark": "plugin"}], {}, redis=redis.url)
            for start in ("first", "later"):
                began = time.monotonic()
                with gateway(folder, env={"NUMBA_CACHE_DIR": str(folder / "numba")}):
                    print(f"{start} start: {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    main()
