"""What reports and seals cost.

python -m benchmarks.audit_scale reading [--records N]      a full check, beside merely reading the records from Redis
python -m benchmarks.audit_scale evidence [--records N]     exports, a bundle and its check, beside the same
python -m benchmarks.audit_scale year DIR [--records N]     a year's report; the ledger is built in DIR once, slowly
python -m benchmarks.audit_scale sealing                    the CPU that sealing adds to a record
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path

from dandyroll_gateway.ledger.connection import connect
from dandyroll_gateway.ledger.shipper import Shipper
from dandyroll_gateway.ledger.spool import Spool
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config
from dandyroll_harness.processes import DANDYROLL, redis_server
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from dandyroll_harness.traffic import DAY, deliver, keep_up, mixed_entries, sealing_folder
from dandyroll_policies.config import load_settings
from dandyroll_policies.settings import SealSettings

# It fetches every record and drops it: large hashes by scanning, small ones in pipelines.
MERELY_READ = """
import sys, redis
client, busy, records = redis.from_url(sys.argv[1], protocol=2), sys.argv[2] == "True", 0
keys = client.keys("dandyroll:r:*")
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


def measure(*command):
    """Seconds and peak megabytes of a whole process."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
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


def reading(count):
    print(
        "| Records | Spread over | Merely reading | `audit --full` | Ratio | Peak memory |\n|---|---|---|---|---|---|"
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        redis_server(Path(scratch, "redis")) as server,
        connect(server.url) as client,
        scripted_backend(Path(scratch, "config/keys")) as backend,
    ):
        folder = sealing_folder(Path(scratch, "config"), server.url)
        for spread, seconds in (("7 days", 7 * DAY), ("3 minutes", 180)):
            client.flushall()
            shutil.rmtree(folder / "state", ignore_errors=True)
            deliver(folder, mixed_entries(count, seconds), per_seal=5000)
            keep_up(folder)
            merely, _ = measure(sys.executable, "-c", MERELY_READ, server.url, seconds < DAY, count)
            took, peak = measure(*DANDYROLL, "audit", "--config", folder, "--full", os.devnull)
            print(
                f"| {count:,} | {spread} | {merely:.2f} s | {took:.2f} s | {took / merely:.2f} | {peak:.0f} MB |",
                flush=True,
            )
        write_config(folder, [{"url": backend.url, "watermark": "plugin"}], {}, redis=server.url)
        alone, reporting, detecting = longest_pauses(folder)
    print(f"\nLongest pause in a stream with a token every 10 ms: {alone:.0f} ms alone,", end=" ")
    print(f"{reporting:.0f} ms beside a report, {detecting:.0f} ms beside detections of 250,000 tokens.")


def evidence(count):
    print("| Records | Command | Seconds | Times merely reading | Peak memory |\n|--:|---|--:|--:|--:|")
    for records in (1000, count):
        with tempfile.TemporaryDirectory() as name, redis_server(Path(name, "redis")) as server:
            folder, scratch = sealing_folder(Path(name, "config"), server.url), Path(name)
            deliver(folder, mixed_entries(records, 7 * DAY), per_seal=5000)
            keep_up(folder)
            merely, _ = measure(sys.executable, "-c", MERELY_READ, server.url, False, records)
            audit, bundle, key = ("audit", "--config", folder), scratch / "q1.zip", folder / "keys/signing.pub"
            for label, command in {
                "`audit --records`": (*audit, "--records", "-o", scratch / "records.jsonl"),
                "The same as CSV": (*audit, "--records", "-o", scratch / "records.csv"),
                "`audit --bundle`": (*audit, "--bundle", bundle),
                "`verify`": ("verify", bundle, "--public-key", key),
            }.items():
                took, peak = measure(*DANDYROLL, *command)
                print(f"| {records:,} | {label} | {took:.1f} | {took / merely:.1f} | {peak:.0f} MB |", flush=True)


def year(scratch, count, archive):
    """Two tenants, two models, two backends and four workloads. One seal an hour."""
    scratch = scratch.resolve() / str(count)
    with redis_server(scratch / "redis") as server, connect(server.url, timeout=3600) as client:
        folder = sealing_folder(scratch / "config", server.url, "10y", archive="archive" if archive else None)
        if not client.dbsize():
            entries = mixed_entries(count, 365 * DAY)
            while part := list(islice(entries, 200_000)):
                deliver(folder, part, per_seal=max(1, count // (365 * 24)))
                keep_up(folder)
            client.save()
        archived = sum(path.stat().st_size for path in (folder / "archive").rglob("*") if path.is_file())
        print(f"{archived / count:.0f} bytes a record in the archive; {client.info()['used_memory_human']} in Redis")
        for shape in ("json", "html"):
            took, peak = measure(*DANDYROLL, "audit", "--config", folder, scratch / f"report.{shape}")
            print(f"| {count:,} | {shape} | {took:.2f} s | {peak:.0f} MB |")
        assert json.loads((scratch / "report.json").read_text())["total"]["responses"] == count


def sealing(count=60_000, batch=75):
    """Batches are those of a worker at 1,500 requests a second. Maintenance counts, though another process does it."""
    entries, costs = list(mixed_entries(count, 40)), {True: [], False: []}
    for sealed in (True, False) * 3:
        with (
            tempfile.TemporaryDirectory() as scratch,
            redis_server(Path(scratch)) as server,
            connect(server.url) as client,
        ):
            folder = sealing_folder(Path(scratch, "config"), server.url)
            if not sealed:
                (folder / "keys/signing.pem").unlink()
            spool, settings = Spool(folder / "state"), load_settings(folder)
            shipper = Shipper(spool, folder, settings.model_copy(update={"seals": SealSettings()}))
            start = time.process_time()
            for first in range(0, count, batch):
                spool.append(entries[first : first + batch])
                shipper.step(client, time.time())
            while shipper.step(client, time.time(), stopping=True):
                pass
            keep_up(folder)
            costs[sealed].append((time.process_time() - start) / count * 10**6)
    sealed, unsealed = min(costs[True]), min(costs[False])
    print(f"CPU from the spool on, for each record: {sealed:.1f} µs sealed, {unsealed:.1f} µs unsealed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("reading", "evidence", "year", "sealing"))
    parser.add_argument("folder", nargs="?", type=Path, default=Path(tempfile.gettempdir(), "dandyroll-year"))
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--archive", action="store_true", help="for a year that would not fit in memory")
    asked = parser.parse_args()
    if asked.what == "sealing":
        sealing()
    elif asked.what == "year":
        year(asked.folder, asked.records, asked.archive)
    elif asked.what == "evidence":
        evidence(asked.records)
    else:
        reading(asked.records)


if __name__ == "__main__":
    main()
