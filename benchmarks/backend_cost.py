"""What the audit costs vLLM's API server, whose one core is a common limit in front of a GPU.

    python -m benchmarks.backend_cost [--rounds 4] [--vllm fast]

A real vLLM on a CPU, with the plugin's middleware, serves 32 chat requests at a time. Rounds take the ways of asking
in turn. The figure is the CPU time of the API server's process for each token, the median over the rounds.
"""

import argparse
import asyncio
import itertools
import tempfile
from pathlib import Path

import numpy as np
import uvloop

from dandyroll_engine import side_channel
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.vllm.command import serve_flags
from dandyroll_harness.calls import CHAT, session
from dandyroll_harness.vllm import MODEL, MODES, vllm_server

CLIENTS = 32
IN_THE_REPLY = {"return_token_ids": True, "logprobs": True}
WAYS = {
    "Nothing": ({}, {}),
    "The plugin's side channel": ({}, {side_channel.HEADER: side_channel.TOKENS}),
    "Ids and log-probabilities (stock, processed)": (IN_THE_REPLY, {}),
    "And four alternatives (stock, raw)": (IN_THE_REPLY | {"top_logprobs": ALTERNATIVES}, {}),
}


def cpu_nanoseconds(process):
    """Of its own threads. The engine is another process."""
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))


async def microseconds_a_token(vllm, tokens, stream, fields, headers):
    async def one(number):
        messages = [{"role": "user", "content": f"Write story number {number}."}]
        request = {"model": MODEL, "messages": messages, "stream": stream, "max_tokens": tokens, "ignore_eos": True}
        async with http.post(vllm.url + CHAT, json=request | {"temperature": 0.7} | fields, headers=headers) as reply:
            body = await reply.read()
        assert b'"finish_reason":"length"' in body and (side_channel.COMMENT in body) == bool(headers)

    async with session() as http:
        before = cpu_nanoseconds(vllm)
        await asyncio.gather(*map(one, range(CLIENTS)))
        return (cpu_nanoseconds(vllm) - before) / 1e3 / (CLIENTS * tokens)


def measure(vllm, tokens, rounds):
    """(rounds, ways, streamed and whole)"""
    for stream, way in itertools.product((True, False), WAYS.values()):
        uvloop.run(microseconds_a_token(vllm, 2, stream, *way))
    costs = np.zeros((rounds, len(WAYS), 2))
    for turn, column, row in np.ndindex(rounds, 2, len(WAYS)):
        way = (row + turn) % len(WAYS)
        costs[turn, way, column] = uvloop.run(microseconds_a_token(vllm, tokens, not column, *[*WAYS.values()][way]))
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--vllm", choices=MODES, default="fast")
    options = parser.parse_args()
    flags = [flag for flag in serve_flags(Path()) if flag.startswith(("--middleware", "--logprobs-mode"))]
    with (
        tempfile.TemporaryDirectory() as folder,
        vllm_server(options.vllm, *flags, log=Path(folder) / "vllm.log") as vllm,
    ):
        costs = np.median(measure(vllm, options.tokens, options.rounds), axis=0)
    print("| Asked for | Streamed, µs a token | Whole, µs a token |\n|---|--:|--:|")
    for name, row in zip(WAYS, costs, strict=True):
        print(
            f"| {name} |",
            " | ".join(f"{own:.0f} ({own / base - 1:+.0%})" for own, base in zip(row, costs[0], strict=True)),
            "|",
        )


if __name__ == "__main__":
    main()
