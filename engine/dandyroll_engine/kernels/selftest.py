"""Check a device's kernels against a plain reference, before they draw anything for a user.

A wrong kernel would distort every reply while the mark still showed, so no later test would notice it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from dandyroll_engine import prf
from dandyroll_engine.arrays import Floats, Ints, Mask, Words
from dandyroll_engine.kernels.batch import Batch, Marker, Requests
from dandyroll_engine.kernels.cpu import Draw, next_draw

if TYPE_CHECKING:  # the GPU check imports this module where there is no pydantic
    from dandyroll_engine.watermark import Watermark

UNTOUCHED = -7
"""What a row without a mark holds before the draw, and must hold after it."""

_ROUNDING = 1e-3
"""How far float32 may move a logit plus its noise, or a running sum of probabilities."""


class WrongDrawError(RuntimeError):
    pass


class Case(NamedTuple):
    """A request in the middle of its reply. It has one row in a batch, and one more for each draft."""

    mark: "Watermark | None"
    key: int
    seed: int
    prompt: Ints
    output: Ints
    drafts: Ints
    near_ties: bool = False


def self_test(new_marker: Callable[[int], Marker], device: torch.device, vocabulary: int, repeats: int = 12) -> int:
    """Draw fixed batches under every scheme, and return the number of tokens checked. Raises WrongDrawError."""
    from dandyroll_engine.watermark import PARAMETERS, Watermark

    schemes = [*(Watermark(key="test", scheme=name) for name in PARAMETERS), None]
    schemes += [Watermark(key="test", alpha=0.5), Watermark(key="test", scheme="greenlist", hard=True)]
    rng, checked = np.random.default_rng(0), 0
    # In a small batch several programs share a row, and in a large one they do not. Drafts take a third path.
    for marks, drafts in (schemes, 0), (schemes, 2), (schemes * repeats, 0):
        requests = [random_request(rng, mark, drafts) for mark in marks]
        rows = list(draws_of(requests))
        logits, marker = random_logits(rng, len(rows), vocabulary), new_marker(len(requests))
        for slot, request in enumerate(reversed(requests)):
            marker.assign(slot, request.mark, request.key, request.near_ties)
        marker.upload()
        drawn = torch.full((len(rows),), UNTOUCHED, device=device)
        marker.draw(drawn, *as_tensors(requests, logits.to(device)), np.arange(len(requests)))
        for row, values, token in zip(rows, logits.numpy(), drawn.tolist(), strict=True):
            if token not in (np.flatnonzero(right_tokens(values, row)) if row.mark else [UNTOUCHED]):
                scheme = row.mark.scheme if row.mark else "no mark"
                raise WrongDrawError(f"its {marker.kernels} kernels on {device} drew a wrong token under {scheme}")
        checked += len(rows)
    return checked


def right_tokens(logits: Floats, row: Draw) -> Mask:
    """Draw in float64 and with no shortcut. Several tokens are right only where rounding could decide."""
    assert row.mark
    mark, seed, count = row.mark, np.uint64(row.seed % 2**64), len(logits)
    logits = np.where(np.isnan(logits), -np.inf, logits.astype(np.float64))
    if row.greedy:
        return _highest(logits)
    noise = _gumbel_noise(prf.vocabulary_words(seed, prf.seeded_state(row.position, prf.NOISE), count))
    if row.context is None:
        return _highest(logits + noise)

    coin = prf.coin(seed, row.position)
    key = prf.dual_keys(row.key)[int(coin < mark.alpha)] if mark.scheme == "dual_key_gumbel" else np.uint64(row.key)
    words = prf.vocabulary_words(key, prf.context_state(key, row.context), count)
    match mark.scheme:
        case "gumbel" | "dual_key_gumbel":
            return _highest(logits + _gumbel_noise(words))
        case "greenlist":
            red = words >= int(mark.gamma * 2**32)
            favoured = logits - np.where(red, math.inf if mark.hard else mark.delta, 0)
            return _highest((favoured if favoured.max() > -np.inf else logits) + noise)
        case "synthid":
            chances = np.exp(logits - logits.max())
            for layer in range(mark.layers):
                g, chances = words >> (31 - layer) & 1, chances / chances.sum()
                chances *= g + chances[g == 0].sum()
            ends = chances.cumsum()
            return np.asarray((logits > -np.inf) & (ends - chances - _ROUNDING <= coin) & (coin <= ends + _ROUNDING))


def _gumbel_noise(words: Words) -> Floats:
    return -np.log(-np.log(prf.uniforms(words)))


def _highest(values: Floats) -> Mask:
    return np.asarray(values >= values.max() - _ROUNDING)


def random_request(rng: np.random.Generator, mark: "Watermark | None", drafts: int = 0) -> Case:
    """Make a request with a random width and dedup scope. Some use few tokens, so that their contexts repeat."""
    if mark:
        width, dedup = rng.choice([1, 2, 3, 4, 5, 8, 9, 16]), rng.choice(["none", "single_turn", "all"])
        mark = mark.model_copy(update={"context_width": int(width), "dedup": str(dedup)})
    alphabet = rng.integers(150_000, size=rng.choice([2, 3, 500]))
    prompt, output, drafted = (rng.choice(alphabet, size) for size in (rng.integers(1, 40), rng.integers(60), drafts))
    key, seed = int(rng.integers(2**64, dtype=np.uint64)), int(rng.integers(-(2**63), 2**63))
    return Case(mark, key, seed, prompt, output, drafted, near_ties=seed % 3 == 0)


def random_logits(rng: np.random.Generator, rows: int, vocabulary: int) -> torch.Tensor:
    """Make rows that are flat or peaked, and whole or truncated, with a few NaN."""
    logits = rng.normal(size=(rows, vocabulary)) * rng.choice([0.5, 3, 12], (rows, 1)) + rng.normal(size=(rows, 1)) * 30
    for row in logits:
        row[row < np.sort(row)[-rng.choice([2, 40, vocabulary])]] = -np.inf
        row[rng.choice(np.flatnonzero(row < row.max()), 3)] = np.nan
    return torch.from_numpy(logits).float()


def draws_of(requests: Sequence[Case]) -> Iterator[Draw]:
    for mark, key, seed, prompt, output, drafts, near_ties in requests:
        for count in range(len(drafts) + 1):
            yield next_draw(prompt, np.concatenate((output, drafts[:count])), seed, mark, key, near_ties)


def as_tensors(requests: Sequence[Case], logits: torch.Tensor) -> tuple[Batch, Requests]:
    """Lay requests out as vLLM does. Slots run against the order of the rows, and junk follows each history."""

    def tensor(values: object, dtype: torch.dtype) -> torch.Tensor:
        return torch.as_tensor(np.asarray(values)).to(logits.device, dtype)

    by_slot = requests[::-1]
    texts = [np.concatenate((request.prompt, request.output)) for request in by_slot]
    histories = np.ones((len(texts), max(map(len, texts)) + 8))
    for history, text in zip(histories, texts, strict=True):
        history[: len(text)] = text
    slots, positions, inputs = np.transpose(
        [
            (slot, len(texts[slot]) - 1 + offset, token)
            for slot in reversed(range(len(texts)))
            for offset, token in enumerate([texts[slot][-1], *by_slot[slot].drafts])
        ]
    ).copy()
    drafts = tensor(inputs, torch.int32) if len(slots) > len(requests) else None
    return Batch(logits, tensor(slots, torch.int64), tensor(positions, torch.int64), drafts), Requests(
        tensor([request.seed for request in by_slot], torch.int64),
        tensor(histories, torch.int32),
        tensor([len(text) for text in texts], torch.int32),
        tensor([len(request.prompt) for request in by_slot], torch.int32),
    )
