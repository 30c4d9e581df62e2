"""`dandyroll audit` against merely reading the same records from Redis.

python -m benchmarks.audit_scale [--records 1000000]
"""

import argparse
import os
import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.connection import connect
from tests.audit.traffic import DAY, config_folder, mixed_entries
from tests.support.processes import DANDYROLL, redis_server


def fill(client, count, seconds):
    client.flushall()
    entries = mixed_entries(count, seconds)
    while batch := list(islice(entries, 20_000)):
        store.write(client, batch)


def merely_read(client, busy):
    """Seconds, with no start-up, to fetch every record and drop it. Large hashes are scanned, small ones pipelined."""
    start, records = time.perf_counter(), 0
    for tenant in map(bytes.decode, client.smembers(store.TENANTS)):
        keys = (store.records_key(tenant, int(minute)) for minute in client.zrange(store.minutes_key(tenant), 0, -1))
        while batch := list(islice(keys, 1 if busy else 512)):
            if busy:
                cursor = None
                while cursor != 0:
                    cursor, found = client.hscan(batch[0], cursor or 0, count=8192)
                    records += len(found)
            else:
                pipeline = client.pipeline(transaction=False)
                for key in batch:
                    pipeline.hgetall(key)
                records += sum(map(len, pipeline.execute()))
    return time.perf_counter() - start, records


def audit(folder, shape):
    """Seconds and peak megabytes of the whole command."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([*DANDYROLL, "audit", "--config", folder, "--format", shape, os.devnull]) as process:
        # Not rusage, whose peak starts from that of this process.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) if "VmHWM:" in status else peak
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    most = parser.parse_args().records
    print("| Records | Spread over | Format | Merely reading | `dandyroll audit` | Ratio | Peak memory |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, redis_server(Path(scratch)) as server, connect(server.url) as client:
        folder = config_folder(Path(scratch) / "config", server.url)
        for spread, seconds in (("3 minutes", 180), ("90 days", 90 * DAY)):
            for count in (most // 10, most):
                fill(client, count, seconds)
                reading, records = min(merely_read(client, busy=seconds < DAY) for _ in range(2))
                assert records == count
                for shape in ("table", "html"):
                    took, peak = audit(folder, shape)
                    figures = f"{reading:.2f} s | {took:.2f} s | {took / reading:.2f} | {peak:.0f} MB"
                    print(f"| {count:,} | {spread} | {shape} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
