"""What reports and seals cost.

python -m benchmarks.audit_scale reading [--records N]      a full check, beside merely reading the records from Redis
python -m benchmarks.audit_scale evidence [--records N]     exports, a bundle and its check, beside the same
python -m benchmarks.audit_scale year DIR [--records N]     a year's report; the ledger is built in DIR once, slowly
python -m benchmarks.audit_scale sizes                      the bytes of a record in the archive, and of served match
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
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, repeat
from pathlib import Path

import numpy as np

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.record import STATUS_BYTE, field_at, page_of
from dandyroll_gateway.ledger.seals import Part, Seal, leaf, sha256
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.archive import Archive
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.storage.fingerprints import fingerprint_words, write_commands
from dandyroll_gateway.ledger.writing.shipper import Shipper
from dandyroll_gateway.ledger.writing.spool import Spool
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config
from dandyroll_harness.processes import DANDYROLL, redis_server
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from dandyroll_harness.traffic import DAY, deliver, entry, keep_up, marked, mixed_entries, row, sealing_folder
from dandyroll_policies.config import load_config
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


def write_archive(folder, count, days):
    """Sealed days that end two days ago, written straight to the archive, which is much quicker than by Redis."""
    archive, key = Archive("archive", folder), signing.read_signing_key(folder / "keys")
    rng, first_day, writer = np.random.default_rng(0), int(time.time() // DAY) - 2 - days, "1" * 16
    samples = list(mixed_entries(5000, DAY))
    for tenant in ("acme", "globex"):
        values = [one.value for one in samples if one.tenant == tenant]
        page, _ = page_of(tenant, [samples[0].field] * len(values), values)
        number, previous = 0, ""
        for day in range(first_day, first_day + days):
            size = len(range(2 * (day - first_day) + (tenant == "acme"), count, 2 * days))
            own = page.take(rng.integers(len(values), size=size))
            own.fields["milliseconds"] = np.sort(rng.integers(1000 * DAY, size=size)) + 1000 * DAY * day
            own.fields["nonce"] = rng.integers(2**63, size=size)
            minutes = (own.fields["milliseconds"] // 60_000).astype(int)
            own.rows["writer"], own.rows["seal"] = int(writer, 16), number + 1 + minutes // 60 % 24
            statuses, tokens = defaultdict(dict), []
            for minute, (field, value) in zip(minutes.tolist(), own.stored(), strict=True):
                statuses[minute][leaf(field, value)] = value[STATUS_BYTE]
            for hour in range(24 * day, 24 * (day + 1)):
                parts = tuple(
                    Part.of(one, statuses[one], 0) for one in range(60 * hour, 60 * hour + 60) if statuses[one]
                )
                seal = Seal(
                    tenant, writer, number := number + 1, previous, 3600 * hour + 3599, DAY * first_day, False, parts
                )
                tokens.append(signing.sign(seal, key))
                previous = sha256(tokens[-1])
            archive.add(tenant, range(24 * day, 24 * (day + 1)), [own], tokens)


def year(scratch, count):
    """Two tenants, two models, two backends and four workloads, with a seal an hour. The last day is in Redis."""
    scratch = scratch.resolve() / str(count)
    with redis_server(scratch / "redis") as server, connect(server.url, timeout=3600) as client:
        folder = sealing_folder(scratch / "config", server.url, "10y", archive="archive")
        if not client.dbsize():
            shutil.rmtree(folder / "archive", ignore_errors=True)
            shutil.rmtree(folder / "state", ignore_errors=True)
            write_archive(folder, count - 2 * count // 365, days=363)
            deliver(folder, mixed_entries(2 * count // 365, 2 * DAY), per_seal=max(1, count // (365 * 24)))
        keep_up(folder)
        client.save()
        print(f"{client.info()['used_memory_human']} in Redis")
        for shape in ("json", "html"):
            took, peak = measure(*DANDYROLL, "audit", "--config", folder, scratch / f"report.{shape}")
            print(f"| {count:,} | {shape} | {took:.2f} s | {peak:.0f} MB |")
        assert json.loads((scratch / "report.json").read_text())["total"]["responses"] == count


def sizes():
    """No two records are alike, which would flatter the compression."""
    rng, start = np.random.default_rng(0), (time.time() // DAY - 3) * DAY
    rows = [row(marked(rng, int(rng.integers(20, 450)), rng.uniform(0.1, 0.6))) for _ in range(2740)]
    with tempfile.TemporaryDirectory() as name, redis_server(Path(name)) as server, connect(server.url) as client:
        for label, seconds, per_seal in (
            ("at a million a year, a seal an hour", DAY, 114),
            ("at a million a year, a seal a minute", DAY, 2),
            ("at a million a day, a seal a minute", 237, 694),
        ):
            client.flushall()
            folder = sealing_folder(Path(name, label), server.url, archive="archive")
            times = np.linspace(start, start + seconds, len(rows), endpoint=False)
            tenants = rng.choice(["acme", "globex"], len(rows)).tolist()
            deliver(folder, map(entry, rows, times, repeat(rng), tenants), per_seal=per_seal)
            keep_up(folder)
            size = sum(path.stat().st_size for path in (folder / "archive").rglob("*") if path.is_file())
            print(f"The archive {label}: {size / len(rows):.0f} bytes a record", flush=True)

        config, before = load_config(folder), client.info()["used_memory"]
        for number in range(5000):
            text = " ".join(f"word{number}x{word}" for word in range(400))
            packed = fingerprint_words(config, "acme", text, np.full(520, -1.0), "a-tokenizer")
            store.execute_writes(client, write_commands("acme", field_at(time.time()), packed))
        print(f"Served match: {(client.info()['used_memory'] - before) / 5000:.0f} bytes for a reply of 400 words")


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
            spool, settings = Spool(folder / "state"), load_config(folder).settings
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
    parser.add_argument("what", choices=("reading", "evidence", "year", "sizes", "sealing"))
    parser.add_argument("folder", nargs="?", type=Path, default=Path(tempfile.gettempdir(), "dandyroll-year"))
    parser.add_argument("--records", type=int, default=1_000_000)
    asked = parser.parse_args()
    if asked.what == "sealing":
        sealing()
    elif asked.what == "sizes":
        sizes()
    elif asked.what == "year":
        year(asked.folder, asked.records)
    elif asked.what == "evidence":
        evidence(asked.records)
    else:
        reading(asked.records)


if __name__ == "__main__":
    main()
