"""SynthID's tournament in closed form, on a CPU.

Layer l multiplies a token's chance by g + (the mass with g = 0), where g is bit 31 - l of its word. So all that a
run of layers needs from the tokens is the mass of each pattern of its bits, which one pass over them gives.
"""

import numba
import numpy as np

from dandyroll_engine.arrays import Floats, Words
from dandyroll_engine.jit import compiled, inlined
from dandyroll_engine.kernels.cpu_chunks import CHUNK, MASKED, Logits, chunk_of, chunk_peaks, chunk_weights, f32
from dandyroll_engine.prf import Block, token_block, u32

_SHORT_RUN, _LONG_RUN = 10, 16
"""Layers to a pass. A long run's table pays only where there are more tokens than patterns."""


@compiled
def winner(logits: Logits, key: np.uint64, state: Block, layers: int, coin: float) -> int:
    peaks = chunk_peaks(logits)
    chunks, top = np.flatnonzero(peaks > MASKED), peaks.max()
    weights, words = np.empty(len(chunks) * CHUNK, f32), np.empty(len(chunks) * CHUNK, u32)
    weights[-CHUNK:] = 0  # the vocabulary may end within a chunk
    for slot, chunk in enumerate(chunks):
        chunk_weights(chunk_of(logits, int(chunk)), top, chunk_of(weights, slot))
        _fill_words(key, state, int(chunk), words[slot * CHUNK : (slot + 1) * CHUNK])
    tournament(weights, words, layers)
    index = _pick(weights, coin)
    return int(chunks[index // CHUNK] * CHUNK + index % CHUNK if index >= 0 else logits.argmax())


@compiled
def _fill_words(key: np.uint64, state: Block, chunk: int, words: Words) -> None:
    for i in range(len(words) // 4):
        block = token_block(key, state, chunk * (CHUNK // 4) + i)
        words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3] = block


@compiled
def tournament(weights: Logits, words: Words, layers: int) -> None:
    """Turn `weights` into each token's chance of winning, times their sum."""
    longest = _LONG_RUN if len(weights) >= 1 << _LONG_RUN else _SHORT_RUN
    runs = -(-layers // longest)
    for run in range(runs):
        first, end = run * layers // runs, (run + 1) * layers // runs
        shift, mask = u32(32 - end), u32((1 << end - first) - 1)
        masses = np.zeros(1 << end - first)
        for i in range(len(weights)):
            masses[words[i] >> shift & mask] += weights[i]
        _apply(weights, words, _losing_shares(masses, end - first), first)


@compiled
def _losing_shares(masses: Floats, layers: int) -> Logits:
    """For each layer, the share of the mass that has g = 0 when it is played. Uses up `masses`, folding it in half."""
    shares = np.empty(layers, f32)
    for layer in range(layers):
        zeros, ones = masses[: len(masses) // 2], masses[len(masses) // 2 :]
        losing, winning = _sum(zeros), _sum(ones)
        shares[layer] = share = losing / (losing + winning)
        for i in range(len(zeros)):
            zeros[i] = zeros[i] * share + ones[i] * (share + 1)
        masses = zeros
    return shares


@compiled
def _apply(weights: Logits, words: Words, shares: Logits, first: int) -> None:
    """Eight layers to a pass, spelled out so that each is one masked multiplication of a vector."""
    for done in range(0, len(shares), 8):
        eight, handicaps = shares[done : done + 8], np.ones(8, f32)
        handicaps[: len(eight)], common = eight / (eight + 1), f32((eight + 1).prod())
        a, b, c, d, e, f, g, h = handicaps
        for i in range(len(weights)):
            bits, weight = u32(words[i] << u32(first + done)), weights[i] * common
            weight = _played(_played(_played(_played(weight, bits, 0, a), bits, 1, b), bits, 2, c), bits, 3, d)
            weights[i] = _played(_played(_played(_played(weight, bits, 4, e), bits, 5, f), bits, 6, g), bits, 7, h)


@inlined
def _played(weight: f32, bits: u32, layer: int, handicap: f32) -> f32:
    return weight if u32(bits & u32(1 << 31 - layer)) else weight * handicap


@compiled
def _pick(weights: Logits, coin: float) -> int:
    """The first index at which the running sum passes the coin's share of the whole; -1 if there is no weight."""
    sums = np.array([_sum(chunk_of(weights, chunk)) for chunk in range(len(weights) // CHUNK)])
    chunk, left = _passing(sums, coin * sums.sum())
    return chunk * CHUNK + _passing(chunk_of(weights, chunk), left)[0] if chunk >= 0 else -1


@compiled
def _passing(weights: Logits | Floats, left: float) -> tuple[int, float]:
    """Where the running sum passes `left`, or the last weight if rounding keeps it short; and what is left there."""
    last, before = -1, left
    for index, weight in enumerate(weights):
        if weight > 0 and left >= 0:
            last, before, left = index, left, left - weight
    return last, before


@numba.njit(cache=True, nogil=True, fastmath={"reassoc"})  # type: ignore[untyped-decorator]
def _sum(values: Logits | Floats) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total
