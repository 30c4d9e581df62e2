"""The GPU kernels against the CPU ones, token for token. Needs only torch, triton and numba.

python -m dandyroll_harness.gpu_checks                       on a GPU
TRITON_INTERPRET=1 python -m dandyroll_harness.gpu_checks    anywhere, at a small size
"""

import os
from typing import NamedTuple

import numpy as np
import torch

from dandyroll_engine.contexts import MAX_HISTORY
from dandyroll_engine.kernels import cpu
from dandyroll_engine.kernels.gpu import BLOCK, COLUMNS, GpuDraw, table_row
from dandyroll_engine.kernels.selftest import UNTOUCHED, Case, as_tensors, draws_of, random_logits, random_request

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")


class Mark(NamedTuple):
    """A Watermark's fields, without pydantic."""

    scheme: str = "gumbel"
    context_width: int = 4
    dedup: str = "single_turn"
    alpha: float = 0.1
    layers: int = 30
    gamma: float = 0.25
    delta: float = 2.0
    hard: bool = False

    def model_copy(self, update):
        return self._replace(**update)


def on_device(requests, logits):
    """The arguments of a GpuDraw."""
    blank = np.zeros(COLUMNS.value, np.int64)
    marks = [table_row(one.mark, one.key, one.near_ties) if one.mark else blank for one in reversed(requests)]
    return *as_tensors(requests, logits.to(DEVICE)), torch.from_numpy(np.array(marks)).to(DEVICE)


def compare(requests, logits, draw):
    """Returns the rows as the CPU saw them."""
    rows = list(draws_of(requests))
    expected = np.where([bool(row.mark) for row in rows], cpu.draw(logits.float().numpy(), rows), UNTOUCHED)
    batch, state, marks = on_device(requests, logits)
    before, drawn = batch.logits.clone(), torch.full((len(rows),), UNTOUCHED, device=DEVICE)
    draw(drawn, batch, state, marks, synthid=True)
    for row, token, wanted in zip(rows, drawn.tolist(), expected, strict=True):
        # Each device sums SynthID's weights in its own order, so in a long, flat row the coin can fall one token off.
        slack = not INTERPRETED and row.context is not None and row.mark.scheme == "synthid"
        assert abs(token - wanted) <= slack, (row, token, wanted)
    torch.testing.assert_close(batch.logits, before, rtol=0, atol=0, equal_nan=True)
    return rows


SCHEMES = (
    Mark("gumbel"),
    Mark("dual_key_gumbel", alpha=0.5),
    Mark("synthid", layers=30),
    Mark("synthid", layers=3),
    Mark("greenlist", gamma=0.3, delta=1.5),
    Mark("greenlist", gamma=0.2, hard=True),
    None,
)


def check_mixed_batches():
    """Small batches, where programs share a row, and a large one, where they do not."""
    rng = np.random.default_rng(0)
    block, vocabulary, sizes = (256, 1003, (1, 14, 70)) if INTERPRETED else (BLOCK, 151_936, (1, 14, 70, 300))
    draw, rows = GpuDraw(DEVICE, block), []
    for size in sizes:
        requests = [random_request(rng, SCHEMES[index % len(SCHEMES)]) for index in range(size)]
        rows += compare(requests, random_logits(rng, size, vocabulary), draw)
    assert 0.3 < np.mean([row.context is not None for row in rows]) < 0.8
    assert sum(row.greedy for row in rows if row.mark) >= 5


def check_drafts_in_bfloat16_with_padded_rows():
    rng = np.random.default_rng(1)
    requests = [random_request(rng, mark, drafts=rng.integers(1, 5)) for mark in SCHEMES * (2 if INTERPRETED else 10)]
    rows, vocabulary = sum(len(request.drafts) + 1 for request in requests), 500 if INTERPRETED else 50_257
    compare(
        requests,
        random_logits(rng, rows, vocabulary + 7).bfloat16()[:, :vocabulary].nan_to_num(-30, neginf=-30),
        GpuDraw(DEVICE),
    )


def check_the_ends_of_the_dedup_window():
    """A context that stood at the oldest position searched, just before it, in the prompt, or among the drafts."""
    rng, context, requests = np.random.default_rng(2), [7, 8], []

    def add(dedup, prompt, output, drafts=()):
        texts = (np.array(text, np.int64) for text in (prompt, output, drafts))
        requests.append(Case(Mark(context_width=2, dedup=dedup), 5, len(requests), *texts))

    for distance in (MAX_HISTORY, MAX_HISTORY + 1):
        between = range(100, 100 + distance - 2)
        add("single_turn", [1], [*context, *between, *context])
        add("all", [*context, *between], context)
    for dedup in ("single_turn", "all"):
        add(dedup, [1, 7], [8, 9, *context])
    add("single_turn", [1], [7], [8, 7, 8])
    rows = compare(requests, torch.from_numpy(rng.normal(size=(10, 999))).float(), GpuDraw(DEVICE))
    assert [int(row.context is not None) for row in rows] == [0, 0, 1, 1, 1, 0, 0, 1, 1, 0]


def check_forced_and_empty_rows():
    """One token left, in the last block or at a thinking budget's 1e9, and none left at all."""
    rng, marks = np.random.default_rng(3), [mark for mark in SCHEMES if mark]
    requests = [Case(mark, 3, 4, np.arange(3), np.arange(9), np.arange(0)) for mark in marks for _ in range(3)]
    logits = torch.full((len(requests), 5000), -torch.inf)
    logits[0::3, -1] = -2e4
    logits[1::3] = torch.from_numpy(rng.normal(size=5000)).float()
    logits[1::3, 77] = 1e9
    compare(requests, logits, GpuDraw(DEVICE))


def check_nothing_is_read_back():
    rng, draw = np.random.default_rng(4), GpuDraw(DEVICE)
    tensors = on_device([random_request(rng, mark) for mark in SCHEMES], random_logits(rng, len(SCHEMES), 151_936))
    drawn = torch.zeros(len(SCHEMES), dtype=torch.int64, device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        draw(drawn, *tensors, synthid=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def main():
    checks = [
        check_mixed_batches,
        check_drafts_in_bfloat16_with_padded_rows,
        check_the_ends_of_the_dedup_window,
        check_forced_and_empty_rows,
    ]
    for check in checks + [check_nothing_is_read_back] * (not INTERPRETED):
        with np.errstate(all="ignore"):  # the interpreter computes with numpy
            check()
        print(f"{check.__name__}: passed on {'the interpreter' if INTERPRETED else torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()
