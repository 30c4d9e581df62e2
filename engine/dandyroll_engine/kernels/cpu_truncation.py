"""Temperature, min-p, top-k and top-p, in vLLM's order, without sorting the vocabulary."""

import math

import numpy as np

from dandyroll_engine.jit import compiled
from dandyroll_engine.kernels.cpu_chunks import CHUNK, MASKED, Logits, chunk_of, chunk_peaks, chunk_weights, f32
from dandyroll_engine.sampling import Sampling

_BUCKETS, _BUCKETS_A_NAT = 2048, 32


def truncated(logits: Logits, sampling: Sampling) -> Logits:
    """A row of logits, divided by the temperature, with -inf where a token is cut. Ties at the cut all stay."""
    temperature, top_p, top_k, min_p = sampling
    return _truncated(logits / f32(temperature or 1), float(top_p), int(top_k), float(min_p))


@compiled
def _truncated(logits: Logits, top_p: float, top_k: int, min_p: float) -> Logits:
    peaks = chunk_peaks(logits)
    floor = f32(peaks.max() + math.log(min_p)) if min_p > 0 else MASKED
    if 0 < top_k < len(logits):
        if top_k <= len(peaks):  # that many logits are at least this high
            floor = max(floor, np.sort(peaks)[-top_k])
        floor = max(floor, _cut(logits, peaks, floor, float(top_k), np.bool_(False)))
    if top_p < 1:
        floor = max(floor, _cut(logits, peaks, floor, top_p, np.bool_(True)))
    for i in range(len(logits)):
        logits[i] = logits[i] if logits[i] >= floor else MASKED
    return logits


@compiled
def _cut(logits: Logits, peaks: Logits, floor: f32, wanted: float, by_mass: np.bool_) -> f32:
    """The highest logit such that those from it upwards make up the `wanted` count, or share of the mass.

    A histogram finds the narrow band that holds it, and only that band is sorted.
    """
    top, weights, masses = peaks.max(), np.ones(CHUNK, f32), np.zeros(_BUCKETS)
    chunks = np.flatnonzero((peaks >= floor) & (peaks > MASKED))
    for chunk in chunks:
        values = chunk_of(logits, int(chunk))
        if by_mass:
            chunk_weights(values, top, weights)
        for i in range(len(values)):
            if values[i] >= floor:
                masses[_bucket(top - values[i])] += weights[i]
    left, band = wanted * masses.sum() if by_mass else wanted, 0
    while band < _BUCKETS - 1 and masses[band] < left:
        left, band = left - masses[band], band + 1

    members, count = np.empty(len(logits), f32), 0
    for chunk in chunks:
        if _bucket(top - peaks[chunk]) <= band:
            for value in chunk_of(logits, int(chunk)):
                if _bucket(top - value) == band and value >= floor:
                    members[count], count = value, count + 1
    cut = floor
    for cut in np.sort(members[:count])[::-1]:
        left -= math.exp(cut - top) if by_mass else 1.0
        if left <= 0:
            break
    return cut


@compiled
def _bucket(gap: f32) -> np.uint32:
    scaled = gap * f32(_BUCKETS_A_NAT)
    return np.uint32(scaled if scaled < f32(_BUCKETS - 1) else f32(_BUCKETS - 1))
