"""Start-up of each command, a reload with 1,000 tenants, each scheme's record, the local engine and the demo.

    python -m benchmarks.commands

There is no peer for these, so start-up is set beside a bare `python -c pass`.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from dandyroll_engine.carrier import summarise
from dandyroll_engine.watermark import PARAMETERS, Watermark
from dandyroll_harness import toy_model
from dandyroll_harness.calls import chat
from dandyroll_harness.gateway import gateway, write_config, write_tenant
from dandyroll_harness.local_engine import MODEL, local_engine
from dandyroll_harness.processes import DANDYROLL, redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_harness.word_tokenizer import write_tokenizer


def seconds(action, repeats=1):
    return statistics.median(timeit.repeat(action, number=1, repeat=repeats))


def run(*command, **options):
    return lambda: subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


def records():
    print("\n| Scheme | µs for 20 tokens | 200 | 4,000 | 100,000 |\n|---|--:|--:|--:|--:|")
    texts = [toy_model.unmarked(np.random.default_rng(0), count, toy_model.STORY) for count in (20, 200, 4000, 100_000)]
    for scheme in PARAMETERS:
        mark = Watermark(key="a", scheme=scheme)
        cells = [seconds(lambda text=text, mark=mark: summarise(text, mark, 1), 51) * 1e6 for text in texts]
        print(f"| {scheme} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |")


def commands(folder):
    bare = seconds(run(sys.executable, "-c", "pass"), 5)
    print("\n| Command | Seconds | Times a bare Python |\n|---|--:|--:|")

    def show(name, time_taken):
        print(f"| {name} | {time_taken:.2f} | {time_taken / bare:.0f} |", flush=True)

    with redis_server(folder / "redis") as redis, scripted_backend(folder / "keys") as backend:
        backends = [{"url": backend.url, "watermark": "plugin", "tokenizer": str(write_tokenizer(folder))}]
        write_config(folder, backends, {"acme": {"watermark": {"key": "acme-1"}}}, redis=redis.url)
        show("`init`", seconds(run(*DANDYROLL, "init", folder / "new")))
        config = "--config", folder
        for words, flags in [
            ("--help", ()), ("vllm-args", ("--keys", folder / "keys")), ("keys list", config), ("audit", config),
            ("check --offline", config), ("check", config),
        ]:  # fmt: skip
            show(f"`{words}`", seconds(run(*DANDYROLL, *words.split(), *flags), 3))
        start = time.perf_counter()
        with gateway(folder) as running:
            show("`serve`, until ready", time.perf_counter() - start)
            first, second = (seconds(lambda: chat(running, seed=0)) for _ in range(2))
            for number in range(1000):
                write_tenant(folder, f"t{number}", watermark={"key": "acme-1"})
            wait_until(lambda: chat(running, "t999").is_success)
            write_tenant(folder, "last", watermark={"key": "acme-1"})
            waits = []

            def served():
                waits.append(seconds(lambda: chat(running, seed=0)))
                return chat(running, "last").is_success

            show("a reload with 1,000 tenants, from edit to effect", seconds(lambda: wait_until(served, interval=0.01)))
            show("`check --offline`, 1,000 tenants", seconds(run(*DANDYROLL, "check", "--offline", *config)))
    show("`demo --exit`, model downloaded", seconds(run(*DANDYROLL, "demo", "--exit", cwd=folder)))
    first, second, slowest = (f"{wait * 1000:.0f} ms" for wait in (first, second, max(waits)))
    print(f"\nFirst request {first}, second {second}; slowest during the reload {slowest}.")


def engine(folder):
    print("\n| Local engine, one thread | Tokens/s |\n|---|--:|")
    xargs = {"dandyroll": Watermark(key="acme-1").to_json()}
    fields = {"model": MODEL, "prompt": "Once upon a time", "max_tokens": 40, "ignore_eos": True, "vllm_xargs": xargs}
    with local_engine(folder / "keys") as url, ThreadPoolExecutor(32) as pool, httpx.Client(timeout=600) as http:
        for clients in (1, 32):
            start = time.perf_counter()
            list(pool.map(lambda _: http.post(f"{url}/v1/completions", json=fields).raise_for_status(), range(clients)))
            print(f"| {clients} at once | {clients * 40 / (time.perf_counter() - start):.0f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        records()
        commands(Path(scratch))
        engine(Path(scratch))
