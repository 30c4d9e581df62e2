"""What the largest requests and replies within the limits do to another tenant's stream, and to memory.

    python -m benchmarks.gateway_isolation

The stream has one token every 4 ms, from a backend of its own. Each disturbance is sent three times, by curl.
"""

import gzip
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np

from dandyroll_harness.calls import CHAT, body, headers
from dandyroll_harness.gateway import api_token, gateway, peak_growth, write_config
from dandyroll_harness.scripted_backend import scripted_backend

MODEL = "disturbed"
REPLY = {"temperature": 0.7, "seed": 1}


def asking(content, **fields):
    return {"model": MODEL, "max_tokens": 5, "messages": [{"role": "user", "content": content}]} | fields


def disturbances():
    """Names, paths, bodies, and whether it is the reply that is large."""
    picture = {"type": "image_url", "uuid": "a", "image_url": {"url": "data:image/png;base64," + "Ab9/" * 7_500_000}}
    turns = [{"role": "user", "content": [{"type": "text", "text": "Go on. " * 80}]}] * 40_000
    yield "Nothing", CHAT, asking("Hi"), False
    yield "30 MB of text", CHAT, asking("the " * 7_500_000), False
    yield "The same, gzipped", CHAT, asking("the " * 7_500_000), False
    yield "A 30 MB picture with a `uuid`", CHAT, asking([picture]), False
    yield "A prompt of 1.9 million token ids", "/v1/completions", {"model": MODEL, "prompt": [12345] * 1_900_000}, False
    yield "7 million list items, refused", CHAT, asking("Hi", logit_bias=[[]] * 7_000_000), False
    yield "40,000 turns on `/v1/messages`", "/v1/messages", asking("", messages=turns), False
    yield "128 choices of 2,000 tokens, raw", CHAT, asking("Hi", n=128, max_tokens=2000, **REPLY), True
    own = {"logprobs": True, "top_logprobs": 2}
    yield (
        "The same, with the client's own log-probabilities",
        CHAT,
        asking("Hi", n=128, max_tokens=2000, **REPLY, **own),
        True,
    )
    streamed = {"model": MODEL, "input": "Hi", "max_output_tokens": 20_000, "stream": True}
    yield "A streamed response of 20,000 tokens, raw", "/v1/responses", streamed | REPLY, True


def send(url, file, packed):
    options = ["-H", f"Authorization: Bearer {api_token('noisy')}", *["-H", "Content-Encoding: gzip"] * packed]
    subprocess.run(
        ["curl", "-s", "-o", "/dev/null", "--noproxy", "*", *options, "--data-binary", f"@{file}", url], check=True
    )


def longest_gap(running, finished):
    gaps = []
    with httpx.Client(headers=headers(), timeout=60) as http:
        while not finished():
            with http.stream("POST", running.url + CHAT, json=body(stream=True, max_tokens=200, seed=1)) as reply:
                gaps += np.diff([time.perf_counter() for _ in reply.iter_raw()]).tolist()
    return max(gaps) * 1000


def main():
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, file = Path(scratch), Path(scratch, "body")
        steady = stack.enter_context(scripted_backend(folder / "keys", "plugin", "--pace", 0.004))
        flags = "--raw", "--responses", "--models", json.dumps({MODEL: MODEL})
        disturbed = stack.enter_context(scripted_backend(folder / "keys", "plugin", *flags))
        backends = [{"url": backend.url, "watermark": "plugin"} for backend in (steady, disturbed)]
        tenants = {name: {"watermark": {"key": f"{name}-1"}} for name in ("acme", "noisy")}
        running = stack.enter_context(gateway(write_config(folder, backends, tenants)))
        pool = stack.enter_context(ThreadPoolExecutor(1))

        print("| Beside | Its MB | Longest gap, ms | Memory over its size |\n|---|--:|--:|--:|")
        for name, path, fields, large_reply in disturbances():
            data, packed = json.dumps(fields).encode(), "gzipped" in name
            file.write_bytes(gzip.compress(data) if packed else data)
            arguments = running.url + path, file, packed
            send(*arguments)  # the backend draws its reply, and the gateway starts what it needs
            size = len(data)
            if large_reply:
                size = len(httpx.post(disturbed.url + path, json=disturbed.seen()["body"], timeout=600).content)
            with peak_growth(running) as growth:
                send(*arguments)
            sending = pool.submit(lambda arguments=arguments: [send(*arguments) for _ in range(3)] and time.sleep(1))
            gap, memory = longest_gap(running, sending.done), f"{growth() / size:.1f}x" * (size > 1e6)
            print(f"| {name} | {size / 1e6:.0f} | {gap:.0f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
