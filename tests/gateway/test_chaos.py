"""100,000 requests while Redis freezes and dies, backends die or lose their key, and workers are replaced."""

import asyncio
import os
import signal
import subprocess
from collections import Counter

import msgspec
import psutil

from dandyroll_harness.calls import CHAT, body, headers, session
from dandyroll_harness.gateway import ensure_key, gateway, write_config
from dandyroll_harness.processes import DANDYROLL, dandyroll, redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend

REQUESTS, CLIENTS = 100_000, 32
MARK = {"key": "acme-1", "scheme": "gumbel"}
AOF = ("--appendonly", "yes")


class Seen(msgspec.Struct):
    id: str
    status: str
    backend: str
    complete: bool


async def test_no_record_is_lost_or_doubled(tmp_path, stack):
    ensure_key(tmp_path, "acme-1")
    redis = stack.enter_context(redis_server(tmp_path / "redis", *AOF))
    steady, dying, forgetful = (stack.enter_context(scripted_backend(tmp_path / "keys", MARK)) for _ in range(3))
    backends = [{"url": backend.url, "watermark": MARK} for backend in (steady, dying, forgetful)]
    write_config(tmp_path, backends, {"acme": {"watermark": MARK}}, redis=redis.url)
    running = stack.enter_context(gateway(tmp_path, "--workers", 2))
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
        at(30)
        stack.enter_context(redis_server(tmp_path / "redis", *AOF, port=redis.port))
        at(35)
        dying.process.kill()
        memory.append(survivor.memory_info().rss)
        at(40)
        stack.enter_context(scripted_backend(tmp_path / "keys", MARK, port=dying.port))
        at(50)
        os.kill(workers()[1], signal.SIGTERM)
        at(65)
        forgetful.change(mark="off")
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
    counts, statuses = Counter(record.id for record in records), Counter(record.status for record in records)
    failed = {request for request, (status, error) in replies.items() if status != 200 or error}
    print(f"{len(replies)} replies, {len(failed)} failed; {len(records)} records, {dict(statuses)}; memory {memory}")

    assert len(replies) == REQUESTS
    assert len(failed) <= CLIENTS  # only those that the dying backend had begun to answer
    assert max(counts.values()) == 1
    assert replies.keys() - failed <= counts.keys() <= replies.keys()
    assert all(record.complete for record in records if record.id not in failed)

    assert {record.backend for record in records if record.status == "missing"} == {f"127.0.0.1:{forgetful.port}"}
    assert statuses["missing"] < 1000
    assert (
        sum(record.backend.endswith(str(forgetful.port)) for record in records) == served_after_its_end < 0.4 * REQUESTS
    )
    assert "does not mark with acme-1" in str(running.logged("a backend failed its probe"))
    assert f"127.0.0.1:{forgetful.port}" in dandyroll("audit", "--config", tmp_path).stdout.partition("Integrity")[2]
    assert memory[1] - memory[0] < 10 * 10**6
