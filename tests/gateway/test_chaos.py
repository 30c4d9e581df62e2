"""100,000 requests while Redis freezes, dies and forgets, backends die or lose their key, workers are replaced, the
disk fills, the spool is damaged and the clock jumps. Every reply counts once, and none of it looks like tampering."""

import asyncio
import json
import os
import signal
import subprocess
from collections import Counter

import msgspec
import psutil
import pytest

from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_harness.calls import CHAT, body, headers, session
from dandyroll_harness.gateway import ensure_key, gateway, write_config
from dandyroll_harness.havoc import Clock, limit_files, spoil_a_batch
from dandyroll_harness.processes import DANDYROLL, dandyroll, redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend

pytestmark = pytest.mark.slow

REQUESTS, CLIENTS = 100_000, 32
MARK = {"key": "acme-1", "scheme": "gumbel"}
AOF = ("--appendonly", "yes")


class Seen(msgspec.Struct):
    id: str
    status: str
    backend: str
    complete: bool


def forget_latest_writes(folder):
    """As a failover to a replica that lags does."""
    log = max(folder.rglob("*.incr.aof"), key=lambda path: path.stat().st_mtime)
    os.truncate(log, max(0, log.stat().st_size - 200_000))


async def test_no_record_is_lost_or_doubled(tmp_path, stack):
    ensure_key(tmp_path, "acme-1")
    redis = stack.enter_context(redis_server(tmp_path / "redis", *AOF))
    steady, dying, forgetful = (stack.enter_context(scripted_backend(tmp_path / "keys", MARK)) for _ in range(3))
    backends = [{"url": backend.url, "watermark": MARK} for backend in (steady, dying, forgetful)]
    write_config(
        tmp_path, backends, {"acme": {"watermark": MARK, "retention": "7d"}}, redis=redis.url, seals={"every": "2s"}
    )
    create_signing_key(tmp_path / "keys")
    clock, spoiled = Clock(tmp_path), []
    running = stack.enter_context(gateway(tmp_path, "--workers", 2, env=clock.env))
    replies, numbers, memory = {}, iter(range(REQUESTS)), []

    async def client(http):
        for number in numbers:
            fields = body(stream=number % 20 == 0, max_tokens=50) | {"messages": [number]}
            async with http.post(running.url + CHAT, json=fields, headers=headers()) as reply:
                replies[reply.headers["x-request-id"]] = reply.status, b'"error"' in await reply.read()

    def workers():
        return list(dict.fromkeys(line["pid"] for line in running.logged("a backend passed its probe")))

    def at(percent):
        wait_until(lambda: len(replies) >= REQUESTS * percent / 100, 800)

    def wreak_havoc():
        at(8)
        redis.send_signal(signal.SIGSTOP)
        at(18)
        redis.send_signal(signal.SIGCONT)
        at(22)
        redis.kill()
        at(26)
        spoiled.append(spoil_a_batch(tmp_path))
        at(30)
        forget_latest_writes(tmp_path / "redis")
        stack.enter_context(redis_server(tmp_path / "redis", *AOF, port=redis.port))
        at(35)
        dying.process.kill()
        memory.append(survivor.memory_info().rss)
        at(40)
        stack.enter_context(scripted_backend(tmp_path / "keys", MARK, port=dying.port))
        at(50)
        os.kill(workers()[1], signal.SIGTERM)
        at(55)
        limit_files(running, running.log.stat().st_size + 100_000)
        at(60)
        limit_files(running, None)
        at(65)
        forgetful.change(mark="off", force={"max_tokens": 200})  # however few go out, each is plainly unmarked
        for percent, days in ((70, 8), (73, -8), (76, 0)):
            at(percent)
            clock.jump(days * 86_400)
        at(80)
        os.kill(wait_until(lambda: workers()[2:], 120)[0], signal.SIGTERM)
        at(100)
        memory.append(survivor.memory_info().rss)

    wait_until(lambda: len(workers()) == 2)
    survivor = psutil.Process(workers()[0])
    async with session() as http:
        await asyncio.gather(asyncio.to_thread(wreak_havoc), *(client(http) for _ in range(CLIENTS)))
    served_after_its_end = forgetful.seen()["served"]
    running.stop()

    with subprocess.Popen([*DANDYROLL, "audit", "--config", tmp_path, "--records"], stdout=subprocess.PIPE) as audit:
        records = [msgspec.json.decode(line, type=Seen) for line in audit.stdout]
    report = json.loads(dandyroll("audit", "--config", tmp_path, "--format", "json", "--full").stdout)
    lost = sum(loss["records"] for loss in report["lost"])
    counts, statuses = Counter(record.id for record in records), Counter(record.status for record in records)
    failed = {request for request, (status, error) in replies.items() if status != 200 or error}
    print(f"{len(replies)} replies, {len(failed)} failed; {len(records)} records, {dict(statuses)}; memory {memory}")

    assert len(replies) == REQUESTS
    assert len(failed) <= CLIENTS  # only those that the dying backend had begun to answer
    assert max(counts.values()) == 1
    assert counts.keys() <= replies.keys()
    assert len(replies.keys() - failed - counts.keys()) == lost <= spoiled[0]
    assert (audit.returncode, report["tampering"], report["seals"]["records"] + report["seals"]["unsealed"]) == (
        0,
        [],
        len(records),
    )
    assert report["seals"]["unsealed"] <= spoiled[0]
    assert running.logged("the spool was damaged") and running.logged("the spool cannot be written; using memory")
    assert all(record.complete for record in records if record.id not in failed)

    assert {record.backend for record in records if record.status == "missing"} == {f"127.0.0.1:{forgetful.port}"}
    assert statuses["missing"] < 1000
    assert (
        served_after_its_end - lost
        <= sum(record.backend.endswith(str(forgetful.port)) for record in records)
        <= served_after_its_end
        < 0.4 * REQUESTS
    )
    assert "does not mark with acme-1" in str(running.logged("a backend failed its probe"))
    true_time = dandyroll("audit", "--config", tmp_path, "--since", "1h", "--until", "0.1s").stdout
    assert f"Backend 127.0.0.1:{forgetful.port} failed to mark" in true_time
    assert memory[1] - memory[0] < 15 * 10**6  # some 3 MB are the spool that stood in for the full disk
