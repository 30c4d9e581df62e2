"""The marked draw on a CPU: every row of a batch under its own key, scheme and seed."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, assert_never

import numpy as np

from dandyroll_engine.arrays import Ints
from dandyroll_engine.jit import compiled
from dandyroll_engine.kernels import cpu_tournament
from dandyroll_engine.kernels.cpu_chunks import (
    CHUNK,
    MASKED,
    Logits,
    chunk_of,
    chunk_peaks,
    chunk_words,
    f32,
    word_at,
)
from dandyroll_engine.prf import Block, context_state, dual_keys, token_word, u32, uniform

if TYPE_CHECKING:  # the GPU check imports this module where there is no pydantic
    from dandyroll_engine.watermark import Watermark

_NOISE, _COIN = 0, 1
_ALL_GREEN = 2**32
_MOST_NOISE = 16.64
_ROUNDING = 1e-3


class Row(NamedTuple):
    """How to draw one token. The same row and logits always give the same token."""

    seed: int
    position: int
    """With the seed, the source of all chance that is not keyed."""
    mark: "Watermark | None" = None
    key: int = 0
    context: Ints | None = None
    """The last `context_width` tokens, or None at a position that is not keyed."""
    greedy: bool = False

    def __repr__(self) -> str:
        return f"Row(position={self.position}, mark={self.mark!r})"  # neither the key nor the text


def draw(logits: Logits, rows: Sequence[Row]) -> Ints:
    """One token for each row of `logits`, which has temperature and truncation applied and is not written to."""
    logits = np.ascontiguousarray(logits, f32)
    return np.array([_draw_row(values, row) for values, row in zip(logits, rows, strict=True)], np.int64)


def _draw_row(logits: Logits, row: Row) -> int:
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
            second = _coin(seed, row.position) < mark.alpha
            return _gumbel(logits, dual_keys(row.key)[int(second)], context)
        case "synthid":
            return _synthid(logits, key, context, mark.layers, _coin(seed, row.position))
        case "greenlist":
            penalty = math.inf if mark.hard else mark.delta
            return _greenlist(logits, key, context, int(mark.gamma * 2**32), penalty, seed, row.position)
        case _:
            assert_never(mark.scheme)


@compiled
def _seeded(position: int, use: int) -> Block:
    """What stands for a context's state when the seed stands for the key."""
    return u32(position), u32(use), u32(0), u32(0)


@compiled
def _coin(seed: np.uint64, position: int) -> float:
    return float(token_word(seed, _seeded(position, _COIN), 0) + 0.5) / 2**32


@compiled
def _likeliest(logits: Logits) -> int:
    peaks = chunk_peaks(logits)
    chunk = int(peaks.argmax())
    return chunk * CHUNK + int((chunk_of(logits, chunk) == peaks[chunk]).argmax())


@compiled
def _plain_race(logits: Logits, key: np.uint64, state: Block) -> int:
    return max(0, _race(logits, key, state, key, state, np.int64(_ALL_GREEN), 0.0))


@compiled
def _ordinary(logits: Logits, seed: np.uint64, position: int) -> int:
    return _plain_race(logits, seed, _seeded(position, _NOISE))


@compiled
def _gumbel(logits: Logits, key: np.uint64, context: Ints) -> int:
    return _plain_race(logits, key, context_state(key, context))


@compiled
def _greenlist(
    logits: Logits, key: np.uint64, context: Ints, green_below: int, penalty: float, seed: np.uint64, position: int
) -> int:
    token = _race(logits, seed, _seeded(position, _NOISE), key, context_state(key, context), green_below, penalty)
    return token if token >= 0 else _ordinary(logits, seed, position)


@compiled
def _race(
    logits: Logits, key: np.uint64, state: Block,
    green_key: np.uint64, green_state: Block, green_below: np.int64 | int, red_penalty: float,
) -> int:  # fmt: skip
    """The token with the highest logit plus Gumbel noise, in float32, the lowest id on a tie; -1 if all are masked.

    The noise is bounded and rises with the word. So a chunk far below the leader needs no words, and
    in the other chunks only the few words high enough to close the gap need their logarithms.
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
            token, value = chunk * CHUNK + i, logit - np.log(-np.log(uniform(word)))
            if value >= best and green_below < _ALL_GREEN and token_word(green_key, green_state, token) >= green_below:
                value -= f32(red_penalty)
            if value > best or (value == best and token < winner):
                best, winner = value, token
    return winner


@compiled
def _synthid(logits: Logits, key: np.uint64, context: Ints, layers: int, coin: float) -> int:
    return cpu_tournament.winner(logits, key, context_state(key, context), layers, coin)
