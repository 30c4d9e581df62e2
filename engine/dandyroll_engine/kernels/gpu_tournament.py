# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""SynthID's tournament in closed form, for the rows that the race left.

Each layer needs a sum over all tokens still in play, so one program takes a whole row. It keeps those
tokens in a list of its own, which truncation makes short from the start and each layer shortens.
"""

import triton
import triton.language as tl

from dandyroll_engine.kernels.gpu_prf import coin_word, context_state, token_words
from dandyroll_engine.kernels.gpu_race import FOR_THE_TOURNAMENT
from dandyroll_engine.kernels.gpu_rows import (
    KEY,
    STRENGTH,
    WIDTH,
    column,
    open_text,
    read_context,
    read_logits,
    read_mark,
)

# Over keys, a layer keeps a token's expected chance, so a vocabulary of 152k loses under 2e-6 in all.
_NEGLIGIBLE = tl.constexpr(1e-11)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["drawn", "slots", "positions", "inputs"])
def tournament_kernel(
    drawn, logits, logits_stride, vocabulary, slots, positions, inputs,
    marks, seeds, histories, history_stride, lengths,
    lists, rows, BLOCK: tl.constexpr,
):  # fmt: skip
    """`lists` has room for three 32-bit values a token and program."""
    ids = lists + tl.program_id(0).to(tl.int64) * 3 * vocabulary
    players = (
        ids,
        (ids + vocabulary).to(tl.pointer_type(tl.uint32)),
        (ids + 2 * vocabulary).to(tl.pointer_type(tl.float32)),
    )
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        if tl.load(drawn + row) == FOR_THE_TOURNAMENT:
            slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row).to(tl.int32)
            mark = read_mark(marks, slot)
            key, width = column(mark, KEY), column(mark, WIDTH).to(tl.int32)
            text = open_text(histories, history_stride, lengths, inputs, row, slot, position + 1)
            state = context_state(key, read_context(text, position + 1, width), width)

            values = logits + tl.cast(row, tl.int64) * logits_stride
            tally = _enter(players, values, vocabulary, key, state, BLOCK)
            for _ in range(column(mark, STRENGTH).to(tl.int32)):
                tally = _play_layer(players, tally, BLOCK)
            coin = (coin_word(tl.load(seeds + slot), position).to(tl.float32) + 0.5) * 2.0**-32
            tl.store(drawn + row, _pick(players, tally, coin, BLOCK))
            tl.debug_barrier()


@triton.jit
def _nobody():
    """A tally: how many are in play, their weight, and the weight of those whose next g-value is 0."""
    return tl.zeros((), tl.int32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)


@triton.jit
def _append(players, tally, ids, words, weights):
    """The top bit of a word is the token's next g-value."""
    count, total, losing = tally
    stays = weights > _NEGLIGIBLE
    weights, places = tl.where(stays, weights, 0.0), count + tl.cumsum(stays.to(tl.int32)) - 1
    tl.store(players[0] + places, ids, mask=stays)
    tl.store(players[1] + places, words, mask=stays)
    tl.store(players[2] + places, weights, mask=stays)
    return tl.max(places) + 1, total + tl.sum(weights), losing + tl.sum(tl.where(words >> 31 == 0, weights, 0.0))


@triton.jit
def _read(players, start, count, BLOCK: tl.constexpr):
    places = start + tl.arange(0, BLOCK)
    ids = tl.load(players[0] + places, mask=places < count, other=0)
    words = tl.load(players[1] + places, mask=places < count, other=0)
    return ids, words, tl.load(players[2] + places, mask=places < count, other=0.0)


@triton.jit
def _enter(players, logits, vocabulary, key, state, BLOCK: tl.constexpr):
    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        tops = tl.maximum(tops, read_logits(logits, start, vocabulary, BLOCK))
    top, tally = tl.maximum(tl.max(tops), -3e38), _nobody()
    for start in range(0, vocabulary, BLOCK):
        weights = tl.exp(read_logits(logits, start, vocabulary, BLOCK) - top)
        if tl.max(weights) > _NEGLIGIBLE:
            tally = _append(players, tally, start + tl.arange(0, BLOCK), token_words(key, state, start, BLOCK), weights)
    return tally


@triton.jit
def _play_layer(players, tally, BLOCK: tl.constexpr):
    """A token's chance is multiplied by its g-value plus the chance of meeting a g-value of 0."""
    count, total, losing = tally
    after = _nobody()
    tl.debug_barrier()  # other threads wrote the list
    for start in range(0, count, BLOCK):
        ids, words, weights = _read(players, start, count, BLOCK)
        tl.debug_barrier()  # it is compacted in place
        after = _append(
            players, after, ids, words << 1, weights * ((words >> 31).to(tl.float32) + losing / total) / total
        )
    return after


@triton.jit
def _pick(players, tally, coin, BLOCK: tl.constexpr):
    """The last token, in order of id, with no more than the coin's share of the weight before it."""
    count, total, _ = tally
    left, winner = coin * total, tl.zeros((), tl.int32)
    tl.debug_barrier()
    for start in range(0, count, BLOCK):
        ids, _words, weights = _read(players, start, count, BLOCK)
        winner = tl.maximum(winner, tl.max(tl.where(tl.cumsum(weights) - weights <= left, ids, 0)))
        left -= tl.sum(weights)
    return winner
