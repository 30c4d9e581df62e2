"""The marked draw on a CPU: every row of a batch under its own key, scheme and seed."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, assert_never

import numba
import numpy as np
from numpy.typing import NDArray

from dandyroll_engine import prf
from dandyroll_engine.arrays import Floats, Ints, Words
from dandyroll_engine.contexts import is_keyed
from dandyroll_engine.jit import compiled, inlined
from dandyroll_engine.prf import Block, context_state, seeded_state, token_block, token_word, u32
from dandyroll_engine.sampling import Sampling

if TYPE_CHECKING:  # the GPU check imports this module where there is no pydantic
    from dandyroll_engine.watermark import Watermark

Logits = NDArray[np.float32]
f32 = np.float32
i32 = np.int32

CHUNK = 256
_BLOCKS = CHUNK // 4
MASKED = f32(-np.inf)
_ALL_GREEN = 2**32
_MOST_NOISE = 16.64
_ROUNDING = 1e-3


class Draw(NamedTuple):
    """How to draw the token of one row of logits. The same `Draw` and logits always give the same token."""

    seed: int
    position: int
    """The position and the seed are the source of all chance that is not keyed."""
    mark: "Watermark | None" = None
    key: int = 0
    context: Ints | None = None
    """The last `context_width` tokens, or None at a position that is not keyed."""
    greedy: bool = False

    def __repr__(self) -> str:
        return f"Draw(position={self.position}, mark={self.mark!r})"  # neither the key nor the text


def next_draw(prompt: Ints, output: Ints, seed: int, mark: "Watermark | None", key: int, near_ties: bool) -> Draw:
    """Say how to draw the token after `output`. With `near_ties`, one that is not keyed is the likeliest."""
    keyed = mark is not None and is_keyed(prompt, output, mark.context_width, mark.dedup)
    context = output[-mark.context_width :] if mark and keyed else None
    return Draw(seed, len(prompt) + len(output) - 1, mark, key, context, greedy=near_ties and not keyed)


def draw(logits: Logits, rows: Sequence[Draw]) -> Ints:
    """Draw a token from each row of `logits`, which has temperature and truncation applied and is not written to."""
    logits = np.ascontiguousarray(logits, f32)
    return np.array([_draw_row(values, row) for values, row in zip(logits, rows, strict=True)], np.int64)


def _draw_row(logits: Logits, row: Draw) -> int:
    mark, seed = row.mark, np.uint64(row.seed % 2**64)
    if row.greedy:
        return _likeliest(logits)
    if mark is None or row.context is None:
        return _ordinary(logits, seed, row.position)
    key, context = np.uint64(row.key), np.ascontiguousarray(row.context, np.int64)
    match mark.scheme:
        case "gumbel":
            return _gumbel(logits, key, context)
        case "dual_key_gumbel":
            second = prf.coin(seed, row.position) < mark.alpha
            return _gumbel(logits, prf.dual_keys(row.key)[int(second)], context)
        case "synthid":
            return _synthid(logits, key, context, mark.layers, prf.coin(seed, row.position))
        case "greenlist":
            penalty = math.inf if mark.hard else mark.delta
            return _greenlist(logits, key, context, int(mark.gamma * 2**32), penalty, seed, row.position)
        case _:
            assert_never(mark.scheme)


# A row of logits is taken in chunks, which a kernel skips or works through with vector instructions.


@compiled
def chunk_of(logits: Logits, chunk: int) -> Logits:
    return logits[chunk * CHUNK : (chunk + 1) * CHUNK]


@compiled
def _ordered(bits: i32) -> i32:
    """Turn a float's bits into an integer of the same order, or back."""
    return i32(bits ^ (bits >> 31) & 0x7FFFFFFF)


@compiled
def chunk_peaks(logits: Logits) -> Logits:
    """Return the highest logit of each chunk. NaN counts as masked."""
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


# Temperature, min-p, top-k and top-p, in vLLM's order, without sorting the vocabulary.

_BUCKETS, _BUCKETS_A_NAT = 2048, 32


def truncated(logits: Logits, sampling: Sampling) -> Logits:
    """Return a row of logits, divided by the temperature, with -inf where a token is cut. Ties at the cut all stay."""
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
    """Return the highest logit such that those from it upwards make up the `wanted` count, or share of the mass.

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


# SynthID's tournament in closed form, on a CPU.
#
# Layer l multiplies a token's chance by g + (the mass with g = 0), where g is bit 31 - l of its word. So all that a
# run of layers needs from the tokens is the mass of each pattern of its bits, which one pass over them gives.

_SHORT_RUN, _LONG_RUN = 10, 16
"""How many layers one pass takes. A long run's table pays only where there are more tokens than patterns."""


@compiled
def _synthid(logits: Logits, key: np.uint64, context: Ints, layers: int, coin: float) -> int:
    peaks, state = chunk_peaks(logits), context_state(key, context)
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
    """Return, for each layer, the share of the mass that has g = 0 when it is played. It overwrites `masses`."""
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
    """Return the first index at which the running sum passes `coin` times the total, or -1 if all weights are 0."""
    sums = np.array([_sum(chunk_of(weights, chunk)) for chunk in range(len(weights) // CHUNK)])
    chunk, left = _passing(sums, coin * sums.sum())
    return chunk * CHUNK + _passing(chunk_of(weights, chunk), left)[0] if chunk >= 0 else -1


@compiled
def _passing(weights: Logits | Floats, left: float) -> tuple[int, float]:
    """Return where the running sum passes `left`, or the last weight if rounding keeps it short, and the remainder."""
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


# The Gumbel-max draw, which all other rows take.


@compiled
def _likeliest(logits: Logits) -> int:
    peaks = chunk_peaks(logits)
    chunk = int(peaks.argmax())
    return chunk * CHUNK + int((chunk_of(logits, chunk) == peaks[chunk]).argmax())


@compiled
def _plain_gumbel_max(logits: Logits, key: np.uint64, state: Block) -> int:
    return max(0, _gumbel_max(logits, key, state, key, state, np.int64(_ALL_GREEN), 0.0))


@compiled
def _ordinary(logits: Logits, seed: np.uint64, position: int) -> int:
    return _plain_gumbel_max(logits, seed, seeded_state(position, prf.NOISE))


@compiled
def _gumbel(logits: Logits, key: np.uint64, context: Ints) -> int:
    return _plain_gumbel_max(logits, key, context_state(key, context))


@compiled
def _greenlist(
    logits: Logits, key: np.uint64, context: Ints, green_below: int, penalty: float, seed: np.uint64, position: int
) -> int:
    token = _gumbel_max(
        logits, seed, seeded_state(position, prf.NOISE), key, context_state(key, context), green_below, penalty
    )
    return token if token >= 0 else _ordinary(logits, seed, position)


@compiled
def _gumbel_max(
    logits: Logits, key: np.uint64, state: Block,
    green_key: np.uint64, green_state: Block, green_below: np.int64 | int, red_penalty: float,
) -> int:  # fmt: skip
    """Return the token with the highest logit plus Gumbel noise, in float32, or -1 if all are masked.

    On a tie the lowest id wins. The noise is bounded and rises with the word. So a chunk far below the leader needs
    no words, and in the other chunks only the few words high enough to close the gap need their logarithms.
    """
    peaks, words = chunk_peaks(logits), np.empty(CHUNK, u32)
    best, winner, first = MASKED, -1, int(peaks.argmax())
    for turn in range(len(peaks)):
        chunk = first if turn == 0 else turn - (turn <= first)
        gap = best - peaks[chunk] - _ROUNDING * (1 + abs(peaks[first]) / 1000)
        if peaks[chunk] == MASKED or gap > _MOST_NOISE:
            continue
        chunk_words(key, state, chunk, words)
        highest = u32(0)
        for i in range(len(words)):
            highest = max(highest, words[i])
        needed = int(max(0.0, 1 - math.exp(-gap)) * 2**32) - 1024  # since -ln(-ln u) < -ln(1 - u)
        if highest < needed:
            continue
        for i, logit in enumerate(chunk_of(logits, chunk)):
            word = words[word_at(i)]
            if word < needed or not logit > MASKED:
                continue
            token, value = chunk * CHUNK + i, logit - np.log(-np.log(prf.uniform(word)))
            if value >= best and green_below < _ALL_GREEN and token_word(green_key, green_state, token) >= green_below:
                value -= f32(red_penalty)
            if value > best or (value == best and token < winner):
                best, winner = value, token
    return winner
