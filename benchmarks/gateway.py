"""The gateway as users run it, beside other proxies, in front of one replaying backend on loopback.

    python -m benchmarks.gateway [--full] [--seconds 4] [--only CASE ...] [--peers NAME ...] [--beside CHECKOUT]

Needs nginx on PATH, and installs LiteLLM and vllm-router into a cache. The proxy under test has one
core; the clients, the backend and Redis have the others. By default each row varies one thing from
200 tokens, a 100-token prompt and 32 clients. --full runs every combination, for over an hour.
--beside also runs the gateway of another checkout, such as an earlier release, with this environment's libraries.
"""

import argparse
import asyncio
import itertools
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import httpx
import msgspec
import numpy as np
import psutil
import uvloop

from benchmarks.gateway_peers import AUTHORIZATION, PEERS, TOKEN, peer
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.calls import CHAT, body, metric, session
from dandyroll_harness.gateway import gateway, write_config
from dandyroll_harness.processes import free_port, redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_policies.config import token_digest

OURS, BESIDE, DIRECT = "Dandyroll", "The other checkout", "No proxy"
MARK = Watermark(key="acme-1")
BACKENDS = {"plugin": ["--side-channel"], "processed": [], "raw": ["--raw"]}
"""With the scripted backend's flags."""


class Case(NamedTuple):
    stream: bool
    backend: str = "processed"
    """Stock vLLM's logprobs mode, `processed` or `raw`; or `plugin`, which sends the side channel."""
    tokens: int = 200
    prompt: int = 100
    clients: int = 32
    plain_peers: bool = False
    """Peers get only what their clients asked for, not the gateway's longer chunks."""
    interval: int = 1
    """What a tenant's stream_interval makes vLLM send; here the peers get it too."""
    messages: bool = False
    """Through Anthropic's API, for the proxies that translate it. The others get the chat request."""

    def __str__(self):
        notes = ["streamed" if self.stream else "whole", self.backend]
        notes += [f"{self.tokens:,} tokens"] * (self.tokens != 200) + [f"prompt {self.prompt:,}"] * (self.prompt != 100)
        notes += [f"{self.clients:,} client(s)"] * (self.clients != 32) + ["plain for peers"] * self.plain_peers
        notes += ["messages"] * self.messages
        return ", ".join(notes + [f"stream_interval {self.interval}"] * (self.interval > 1))

    @property
    def pace(self):
        """Seconds between tokens: 8,000 chunks a second in all, which the backend and clients can sustain."""
        return max(self.clients / 8000, 0.001)


def cases(full):
    if full:
        return [
            Case(*values)
            for values in itertools.product((False, True), BACKENDS, (20, 200, 4000), (100, 100_000), (1, 32, 1000))
        ]
    changes = [{"backend": "plugin"}, {}, {"plain_peers": True}]
    changes += [{"backend": "raw"}, {"tokens": 4000, "clients": 8}, {"prompt": 100_000}]
    changes += [{"backend": "plugin", "messages": True, "prompt": prompt} for prompt in (100, 100_000)]
    crowd = Case(False, tokens=20, clients=1000)
    return [*(Case(stream, **change) for stream in (False, True) for change in changes), crowd, Case(True, interval=8)]


def family(process):
    return [root := psutil.Process(process.pid), *root.children(recursive=True)]


def cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in family(process))


def memory_mb(process):
    return sum(member.memory_full_info().pss for member in family(process)) / 1e6


def payload(case):
    fields = body(stream=case.stream, max_tokens=case.tokens, temperature=0.7)
    return msgspec.json.encode(fields | {"messages": [{"role": "user", "content": "the " * case.prompt}]})


async def load(url, case, seconds, translates=False):
    """Closed-loop clients. Returns each request's time to its first token."""
    firsts, data = [], payload(case)
    path, end = ("/v1/messages", b"message_stop") if case.messages and translates else (CHAT, b"[DONE]")
    own_headers = AUTHORIZATION | {"Content-Type": "application/json"}
    spread = min(case.tokens * case.pace, seconds / 2) if case.stream else case.clients / 2000

    async def client():
        await asyncio.sleep(random.uniform(0, spread))  # so that they do not all arrive in step
        while time.perf_counter() < deadline:
            start, first, tail = time.perf_counter(), None, b""
            async with http.post(url + path, data=data, headers=own_headers) as reply:
                async for chunk in reply.content.iter_any():
                    if first is None and b'" w' in chunk:
                        first = time.perf_counter() - start
                    tail = tail[-20:] + chunk
            assert reply.status == 200 and first and (end in tail or not case.stream), tail[-300:]
            firsts.append(first)

    async with session() as http:
        deadline = time.perf_counter() + seconds
        await asyncio.gather(*(client() for _ in range(case.clients)))
    return firsts


def table(title, columns, rows):
    print(f"\n{title}\n\n| Case | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for case, cells in rows:
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 3 else f"{value:.2f}"


def start_gateway(stack, folder, backend, checkout=None):
    """One worker with metrics, and sealed records in a Redis of its own. Returns its process."""
    folder.mkdir(exist_ok=True)
    redis, metrics = stack.enter_context(redis_server(folder / "redis", "--appendonly", "yes")), free_port()
    tenants = {"acme": {"watermark": {"key": MARK.key}, "api_keys": [token_digest(TOKEN)]}}
    backends = [{"url": backend.url, "watermark": "plugin", "engines": None}]
    write_config(folder, backends, tenants, redis=redis.url, metrics_listen=metrics)
    create_signing_key(folder / "keys")
    paths = [str(checkout.resolve() / part) for part in ("engine", "policies", "gateway")] if checkout else []
    running = stack.enter_context(gateway(folder, env={"PYTHONPATH": os.pathsep.join(paths)} if paths else None))

    def all_recorded():
        client = connect(redis.url)
        stored = sum(client.hlen(key) for key in client.scan_iter("dandyroll:r:*"))
        return stored == metric(metrics, "dandyroll_choices_total") > 0

    stack.callback(lambda: checkout or wait_until(all_recorded))
    running.process.url, running.process.redis = running.url, redis
    return running.process


def translates(name, proxy):
    """Whether it turns Anthropic's API into chat."""
    is_gateway = name in (OURS, BESIDE) and httpx.post(f"{proxy.url}/v1/messages").status_code != 404
    return is_gateway or name == "LiteLLM"


async def at_once(loads):
    return await asyncio.gather(*loads)


def figures(firsts, cpu=0, memory=0):
    return cpu / len(firsts) * 1000, *np.percentile(firsts, [50, 99]) * 1000, memory


def measure(kind, chosen, options, folder):
    """Yields (case, {proxy: (CPU ms, p50 ms, p99 ms, MB)})."""
    first, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [first])
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, [first, *others])
        backend = stack.enter_context(scripted_backend(folder / "keys", "plugin", *BACKENDS[kind]))
        os.sched_setaffinity(0, [first])
        proxies = {OURS: start_gateway(stack, folder, backend)}
        if options.beside:
            proxies[BESIDE] = start_gateway(stack, folder / "beside", backend, options.beside)
        for proxy in proxies.values():
            psutil.Process(proxy.redis.pid).cpu_affinity(others or [first])
        # Two gateways differ by less than a machine drifts, so they are loaded at once, on the same core.
        turns = [list(proxies), *([name] for name in options.peers)]
        proxies |= {name: stack.enter_context(peer(name, folder, backend.url)) for name in options.peers}
        translators = [name for name, proxy in proxies.items() if translates(name, proxy)]
        os.sched_setaffinity(0, others or [first])

        audited = {"logprobs": True, "top_logprobs": ALTERNATIVES * (kind == "raw"), "return_token_ids": True}
        audited |= {"vllm_xargs": {"dandyroll": MARK.to_json()}, "stream_options": {"include_usage": True}}
        if kind == "plugin":  # the gateway asks for the side channel in a header, and peers could not read it
            audited = {"vllm_xargs": audited["vllm_xargs"]}
        for case in chosen:
            force = audited | {"stream_interval": case.interval, "seed": 1}
            backend.change(pace=0, force=force)
            for name, proxy in proxies.items():  # the backend renders its reply, and everyone warms up
                uvloop.run(load(proxy.url, case._replace(clients=1), 0.1, name in translators))
            backend.change(pace=case.pace)
            results = {DIRECT: figures(uvloop.run(load(backend.url, case, options.seconds)))}
            for names in turns:
                backend.change(force={"seed": 1} if case.plain_peers and OURS not in names else force)
                print(f"{case}: {', '.join(names)}", file=sys.stderr)
                before = [cpu_seconds(proxies[name]) for name in names]
                loads = [load(proxies[name].url, case, options.seconds, name in translators) for name in names]
                times = uvloop.run(at_once(loads))
                time.sleep(0.2)
                for name, firsts, start in zip(names, times, before, strict=True):
                    results[name] = figures(firsts, cpu_seconds(proxies[name]) - start, memory_mb(proxies[name]))
            yield case, results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--only", nargs="*", default=[], help="the cases with exactly these names")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default all, or with --beside none")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    options = parser.parse_args()
    if options.peers is None:
        options.peers = [] if options.beside else list(PEERS)
    wanted = [case for case in cases(options.full) if not options.only or str(case) in options.only]
    found = {}
    for kind in sorted({case.backend for case in wanted}):
        with tempfile.TemporaryDirectory() as folder:
            found |= measure(kind, [case for case in wanted if case.backend == kind], options, Path(folder))

    names = [OURS, *[BESIDE] * bool(options.beside), *options.peers]

    def rows(cell, names=names):
        return [(case, [cell(found[case], name) for name in names]) for case in wanted]

    def cpu(results, name):
        ratio = results[OURS][0] / results[name][0]
        ours_in_theirs = f" ({ratio:.2f}x)" if ratio >= 0.5 else f" (1/{1 / ratio:.0f})"
        return figure(results[name][0]) + ours_in_theirs * (name != OURS)

    table("CPU ms a request; in brackets, the gateway's as a multiple of it", names, rows(cpu))
    latency = rows(lambda results, name: " / ".join(map(figure, results[name][1:3])), [DIRECT, *names])
    table("Ms to the first token, p50 / p99", [DIRECT, *names], latency)
    table(
        "MB in memory (PSS, all processes) after each case, in this order",
        names,
        rows(lambda results, name: figure(results[name][3])),
    )


if __name__ == "__main__":
    main()
