"""What the gateway costs real vLLM, which must also compute and send log-probabilities and ids.

    python -m benchmarks.backend_cost [--rounds 4]

Runs vLLM's fast CPU mode once in each logprobs mode. Rounds alternate between direct and through the gateway.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.gateway import cpu_seconds
from dandyroll_harness.calls import CHAT, headers, session
from dandyroll_harness.gateway import gateway, write_config
from dandyroll_harness.vllm import MODEL, vllm_server

CLIENTS, TOKENS = 32, 48


async def tokens_a_second(url):
    async def one(number):
        messages = [{"role": "user", "content": f"Write story number {number}."}]
        fields = {"model": MODEL, "messages": messages, "stream": True, "temperature": 0.7, "max_tokens": TOKENS}
        async with http.post(url + CHAT, json=fields | {"ignore_eos": True}, headers=headers()) as reply:
            assert b'"finish_reason":"length"' in await reply.read()

    async with session() as http:
        start = time.perf_counter()
        await asyncio.gather(*map(one, range(CLIENTS)))
        return CLIENTS * TOKENS / (time.perf_counter() - start)


def measure(mode, rounds, folder):
    with vllm_server("fast", "--logprobs-mode", mode, "--dtype", "float32", log=folder / "vllm.log") as vllm:
        # With the policy off the gateway asks for the same fields, and does the same sums.
        write_config(folder, [{"url": vllm.url, "watermark": "off"}], {"acme": {"watermark": "off"}})
        with gateway(folder) as running:
            urls = vllm.url, running.url
            for url in urls:
                uvloop.run(tokens_a_second(url))
            before, rates = cpu_seconds(running.process), np.zeros((rounds, 2))
            for index in range(rounds):
                for side in (0, 1) if index % 2 else (1, 0):
                    rates[index, side] = uvloop.run(tokens_a_second(urls[side]))
            own = (cpu_seconds(running.process) - before) / (CLIENTS * TOKENS / rates[:, 1]).sum()
    changes = (rates[:, 1] / rates[:, 0] - 1) * 100
    direct, through = rates.mean(axis=0)
    error = changes.std(ddof=1) / np.sqrt(rounds)
    return f"| {mode} | {direct:.0f} | {through:.0f} | {changes.mean():+.1f}% ± {error:.1f} | {own:.1%} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4)
    rounds = parser.parse_args().rounds
    print("| Mode | Tokens/s direct | Through the gateway | Change, standard error | Gateway's share of a core |")
    print("|---|--:|--:|--:|--:|")
    for mode in ("processed_logprobs", "raw_logprobs"):
        with tempfile.TemporaryDirectory() as folder:
            print(measure(mode, rounds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
