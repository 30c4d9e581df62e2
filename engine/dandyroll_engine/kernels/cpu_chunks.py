"""A row of logits in chunks: the unit that the CPU kernels skip, or work through with vector instructions."""

import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Words
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import Block, token_block

Logits = NDArray[np.float32]
f32 = np.float32
i32 = np.int32

CHUNK = 256
_BLOCKS = CHUNK // 4
MASKED = f32(-np.inf)


@compiled
def chunk_of(logits: Logits, chunk: int) -> Logits:
    return logits[chunk * CHUNK : (chunk + 1) * CHUNK]


@compiled
def _ordered(bits: i32) -> i32:
    """A float's bits as an integer of the same order, and back."""
    return i32(bits ^ (bits >> 31) & 0x7FFFFFFF)


@compiled
def chunk_peaks(logits: Logits) -> Logits:
    """The highest logit of each chunk. NaN counts as masked."""
    peaks = np.empty(-(-len(logits) // CHUNK), f32)
    for chunk in range(len(peaks)):
        values, peak = chunk_of(logits, chunk), i32(-(2**31))
        for i in range(len(values)):  # compared as integers, since a maximum of floats does not vectorise
            peak = max(peak, _ordered(f32(values[i] if values[i] > MASKED else MASKED).view(i32)))
        peaks[chunk] = i32(_ordered(peak)).view(f32)
    return peaks


@compiled
def chunk_words(key: np.uint64, state: Block, chunk: int, words: Words) -> None:
    """Fill `words` with the PRF's word for each token of the chunk, in the order that `word_at` undoes."""
    blocks = len(words) // 4
    a, b, c, d = words, words[blocks:], words[2 * blocks :], words[3 * blocks :]
    for i in range(blocks):
        a[i], b[i], c[i], d[i] = token_block(key, state, chunk * _BLOCKS + i)


@compiled
def word_at(offset: int) -> np.uint64:
    return np.uint64((offset & 3) * _BLOCKS + (offset >> 2))


@compiled
def weight(gap: f32) -> f32:
    """exp(gap) for a gap of at most 0, within 3e-7, in a form that vectorises. 0 for NaN and below -80."""
    clamped = gap if gap > f32(-80) else f32(-80)
    power = i32(clamped * f32(1.442695) - f32(0.5))
    x = clamped - f32(power) * f32(0.693359375) + f32(power) * f32(2.12194440e-4)  # ln 2, in two parts
    series = f32(1 / 6) + x * (f32(1 / 24) + x * (f32(1 / 120) + x * f32(1 / 720)))
    value = (f32(1) + x * (f32(1) + x * (f32(0.5) + x * series))) * i32((power + 127) << 23).view(f32)
    return value if gap > f32(-80) else f32(0)


@compiled
def chunk_weights(values: Logits, top: f32, weights: Logits) -> None:
    for i in range(len(values)):
        weights[i] = weight(values[i] - top)
