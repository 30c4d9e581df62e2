"""`dandyroll audit` against merely reading the same records from Redis, and a stream beside long jobs over HTTP.

python -m benchmarks.audit_scale [--records 1000000]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.connection import connect
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config
from dandyroll_harness.processes import DANDYROLL, redis_server
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from dandyroll_harness.traffic import DAY, mixed_entries

# It fetches every record and drops it: large hashes by scanning, small ones in pipelines.
MERELY_READ = """
import sys, redis
client, busy, records = redis.from_url(sys.argv[1], protocol=2), sys.argv[2] == "True", 0
for tenant in client.smembers("dandyroll:tenants"):
    keys = [b"dandyroll:r:%s:%s" % (tenant, minute) for minute in client.zrange(b"dandyroll:minutes:" + tenant, 0, -1)]
    for key in keys if busy else ():
        cursor = None
        while cursor != 0:
            cursor, found = client.hscan(key, cursor or 0, count=8192)
            records += len(found)
    for start in () if busy else range(0, len(keys), 512):
        pipeline = client.pipeline(transaction=False)
        for key in keys[start : start + 512]:
            pipeline.hgetall(key)
        records += sum(map(len, pipeline.execute()))
assert records == int(sys.argv[3])
"""


def fill(client, count, seconds):
    client.flushall()
    entries = mixed_entries(count, seconds)
    while batch := list(islice(entries, 20_000)):
        store.write(client, batch)


def measure(*command):
    """Seconds and peak megabytes of a whole process."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command))) as process:
        # Not rusage, whose peak starts from that of this process.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) if "VmHWM:" in status else peak
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 1000


def longest_pauses(folder):
    """In milliseconds, of a stream with a token every 10 ms: alone, beside a report, and beside detections."""

    question = json.dumps({"token_ids": random.Random(0).choices(range(50_000), k=250_000)})

    def pause():
        body = {"model": MODEL, "prompt": "x", "max_tokens": 200, "stream": True, "script": {"pace": 0.01}}
        with caller.stream("POST", "/v1/completions", json=body) as reply:
            times = [time.perf_counter() for _ in reply.raise_for_status().iter_raw()]
        return 1000 * max(later - earlier for earlier, later in pairwise(times))

    def detect():
        for _ in range(20):
            auditor.post("/v1/watermark/detect", content=question).raise_for_status()

    def beside(job):
        work, pauses = pool.submit(job), []
        while not work.done():
            pauses.append(pause())
        work.result()
        return max(pauses)

    with (
        gateway(folder) as running,
        running.http(api_token("acme")) as caller,
        running.http(auditor_token("acme")) as auditor,
        ThreadPoolExecutor() as pool,
    ):
        pause()
        return pause(), beside(lambda: auditor.get("/v1/audit?format=html").raise_for_status()), beside(detect)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    most = parser.parse_args().records
    print("| Records | Spread over | Format | Merely reading | `dandyroll audit` | Ratio | Peak memory |")
    print("|---|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as scratch,
        redis_server(Path(scratch, "redis")) as server,
        connect(server.url) as client,
        scripted_backend(Path(scratch, "keys")) as backend,
    ):
        backends, tenants = [{"url": backend.url, "watermark": "plugin"}], {"acme": {"watermark": {"key": "acme-1"}}}
        folder = write_config(Path(scratch), backends, tenants, redis=server.url)
        for spread, seconds in (("90 days", 90 * DAY), ("3 minutes", 180)):
            for count in (most // 10, most):
                fill(client, count, seconds)
                reading, _ = measure(sys.executable, "-c", MERELY_READ, server.url, seconds < DAY, count)
                for shape in ("table", "html"):
                    took, peak = measure(*DANDYROLL, "audit", "--config", folder, "--format", shape, os.devnull)
                    figures = f"{reading:.2f} s | {took:.2f} s | {took / reading:.2f} | {peak:.0f} MB"
                    print(f"| {count:,} | {spread} | {shape} | {figures} |", flush=True)
        alone, reporting, detecting = longest_pauses(folder)
    print(f"\nLongest pause in a stream with a token every 10 ms: {alone:.0f} ms alone,", end=" ")
    print(f"{reporting:.0f} ms beside a report, {detecting:.0f} ms beside detections of 250,000 tokens.")


if __name__ == "__main__":
    main()
