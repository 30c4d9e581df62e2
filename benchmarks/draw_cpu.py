"""The marked draw on one core, beside vLLM's Gumbel watermarker on the same logits: python -m benchmarks.draw_cpu

The logits are normal with a deviation of 3. That is flatter than a language model's, so less can be skipped.
vLLM gets the rows one by one, which is its fastest: a whole batch takes it longer and gigabytes of temporaries.
"""

import importlib.util
import os
import subprocess
import sys
import time
from functools import partial

import numpy as np

from dandyroll_engine.kernels.cpu import Draw, draw, truncated
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import PARAMETERS, Watermark

VOCABULARY, KEY = 151_936, 2**63 + 1
BATCHES = (1, 32, 256)
TRUNCATIONS = {"none": Sampling(), "top-k 50, top-p 0.95": Sampling(top_k=50, top_p=0.95)}


def timed(job, seconds=0.5):
    """The median time of as many runs as fit, and the result."""
    times = []
    while sum(times) < seconds:
        start = time.process_time()
        result = job()
        times.append(time.process_time() - start)
    return np.median(times), result


def compare(rng, batch, sampling):
    import torch
    from vllm.v1.watermarking.gumbel import GumbelWatermarker

    logits = np.stack([truncated(row, sampling) for row in 3 * rng.standard_normal((batch, VOCABULARY), np.float32)])
    contexts = rng.integers(VOCABULARY, size=(batch, 4))
    watermarker = GumbelWatermarker(KEY)
    rows = list(zip(torch.from_numpy(logits).split(1), torch.from_numpy(contexts).split(1), strict=True))
    theirs, expected = timed(lambda: [watermarker.sample(*row).token_ids.item() for row in rows])
    cells = [f"{theirs * 1e3:,.0f} ms"]
    for scheme in PARAMETERS:
        mark = Watermark(key="bench", scheme=scheme)
        job = partial(draw, logits, [Draw(seed, 4, mark, KEY, context) for seed, context in enumerate(contexts)])
        job()
        ours, tokens = timed(job)
        assert scheme != "gumbel" or tokens.tolist() == expected, "vLLM drew other tokens"
        cells.append(f"{ours * 1e3:.3g} ms ({theirs / ours:,.0f}x)")
    return cells


def main():
    if not importlib.util.find_spec("vllm"):
        from dandyroll_harness.vllm import vllm_python

        python, env = vllm_python()
        env |= {"OMP_NUM_THREADS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
        sys.exit(subprocess.call([*python, "-m", __spec__.name], env=os.environ | env))
    rng = np.random.default_rng(0)
    print("| Truncation | Batch | vLLM, gumbel |", " | ".join(PARAMETERS), "|")
    print("|---" * (3 + len(PARAMETERS)) + "|")
    for name, sampling in TRUNCATIONS.items():
        for batch in BATCHES:
            print(f"| {name} | {batch} |", " | ".join(compare(rng, batch, sampling)), "|", flush=True)


if __name__ == "__main__":
    main()
