"""How long the console's pages take on a large sealed ledger, beside the same report as JSON.

python -m benchmarks.console DIR [--records 1000000] [--days 30]      the ledger is built in DIR once, slowly
"""

import argparse
import re
import statistics
import time
from pathlib import Path

import httpx
import psutil

from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.gateway import gateway
from dandyroll_harness.processes import redis_server
from dandyroll_harness.traffic import DAY, deliver, keep_up, mixed_entries, sealing_folder
from dandyroll_policies.config import token_digest

TOKEN = "auditor-of-all"


def time_pages(running):
    def cpu():
        processes = psutil.Process(running.process.pid).children(recursive=True)
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def timed(path):
        before, start = cpu(), time.perf_counter()
        http.get(path).raise_for_status()
        return time.perf_counter() - start, cpu() - before

    with running.http(TOKEN) as http:
        assert http.post("/console/sign-in", files={"token": (None, TOKEN)}).status_code == httpx.codes.SEE_OTHER
        print("| Page | Time | The gateway's CPU |\n|---|---|---|")
        print("| The first, which starts a process | {:.2f} s | {:.2f} s |".format(*timed("/")))
        listing = http.get("/console/requests").text
        receipt, older = (re.search(rf"/console/requests{end}[\w:]+", listing)[0] for end in ("/req_", r"\?after="))
        for name, path in {
            "`/v1/audit`, as JSON": "/v1/audit",
            "The report": "/",
            "The report of one workload, for 7 days": "/?workload=code&since=7d",
            "For engineers": "/console/engineers",
            "Requests": "/console/requests",
            "Their second page": older,
            "Long, unmarked requests": "/console/requests?cause=off&cause=temperature_zero&min_tokens=201",
            "Requests of one cause": "/console/requests?cause=missing",
            "Requests of one cause and status": "/console/requests?cause=short&status=weak",
            "Requests, where none fits": "/console/requests?workload=none",
            "Requests with a warning that none has": "/console/requests?warning=previous-key",
            "Requests of a user who has none": f"/console/requests?pseudonym={'f' * 16}",
            "A receipt": receipt,
        }.items():
            wall, used = map(statistics.median, zip(*(timed(path) for _ in range(3)), strict=True))
            print(f"| {name} | {wall:.2f} s | {used:.2f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=30)
    options = parser.parse_args()
    is_built = (options.folder / "redis/dump.rdb").exists()
    with redis_server(options.folder.resolve() / "redis") as server, connect(server.url, timeout=600) as client:
        folder = sealing_folder(options.folder / "config", server.url)
        if not is_built:
            deliver(folder, mixed_entries(options.records, options.days * DAY), per_seal=5000)
        keep_up(folder)
        client.save()
        auditors = [{"digest": token_digest(TOKEN), "tenants": "all"}]
        with gateway(sealing_folder(folder, server.url, seals={"every": "1m"}, auditors=auditors)) as running:
            time_pages(running)


if __name__ == "__main__":
    main()
