# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Context, dedup and a Gumbel-max draw in one kernel: every marked row but SynthID's keyed ones.

A few programs share a row's blocks. They meet in one 64-bit score, which orders candidates by
(allowed by a hard green list, logit plus noise, lowest id), so that an atomic maximum both picks the
winner and tells each program what it has to beat. Skipping is exact: the token never depends on
which program runs first.
"""

import triton
import triton.language as tl

from dandyroll_engine.kernels.gpu_prf import NOISE, coin_word, context_state, seeded_state, token_words, uniform
from dandyroll_engine.kernels.gpu_rows import (
    CUT,
    GUMBEL,
    HARD_GREENLIST,
    KEY,
    NEAR_TIES,
    SCHEME,
    SCOPE,
    SECOND_KEY,
    SOFT_GREENLIST,
    STRENGTH,
    SYNTHID,
    UNMARKED,
    WIDTH,
    column,
    is_keyed,
    open_text,
    read_context,
    read_logits,
    read_mark,
)

FOR_THE_TOURNAMENT = tl.constexpr(-1)

_MOST_NOISE = tl.constexpr(16.64)
_ID_BITS = tl.constexpr(30)
_LAST_ID = tl.constexpr(2**30 - 1)
_ALLOWED = tl.constexpr(2**62)


@triton.jit(do_not_specialize_on_alignment=["drawn", "slots", "positions", "inputs"])
def race_kernel(
    drawn, logits, logits_stride, vocabulary, slots, positions, inputs,
    marks, seeds, histories, history_stride, lengths, prompt_lengths,
    boards, BLOCK: tl.constexpr,
):  # fmt: skip
    """`boards` holds two zeros a row, before and after: the best score, and the programs that have finished."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    mark = read_mark(marks, slot)
    scheme = column(mark, SCHEME)
    if scheme == UNMARKED:
        return

    position, seed = tl.load(positions + row).to(tl.int32), tl.load(seeds + slot)
    width, end = column(mark, WIDTH).to(tl.int32), position + 1
    text = open_text(histories, history_stride, lengths, inputs, row, slot, end)
    context = read_context(text, end, width)
    keyed = is_keyed(text, end, tl.load(prompt_lengths + slot), context, width, column(mark, SCOPE), BLOCK)
    if keyed & (scheme == SYNTHID):
        tl.store(drawn + row, FOR_THE_TOURNAMENT)
        return

    cut = column(mark, CUT)
    second = (scheme == GUMBEL) & (coin_word(seed, position).to(tl.int64) < cut)
    key = tl.where(second, column(mark, SECOND_KEY), column(mark, KEY))
    state = context_state(key, context, width)
    noise_key, noise_state = seed, seeded_state(position, NOISE)
    if keyed & (scheme == GUMBEL):
        noise_key, noise_state = key, state
    coloured = keyed & ((scheme == SOFT_GREENLIST) | (scheme == HARD_GREENLIST))
    noisy = keyed | (column(mark, NEAR_TIES) == 0)
    penalty = column(mark, STRENGTH).to(tl.int32).to(tl.float32, bitcast=True)

    logits, board = logits + row * logits_stride, boards + 2 * row
    first, stride = tl.program_id(1) * BLOCK, tl.num_programs(1) * BLOCK
    to_beat = tl.full((), -float("inf"), tl.float32)
    ahead = read_logits(logits, first, vocabulary, BLOCK)
    for start in range(first, vocabulary, stride):
        values = ahead
        ahead = read_logits(logits, start + stride, vocabulary, BLOCK)  # in flight while this block is worked on
        if tl.max(values) + _MOST_NOISE > to_beat:
            words = token_words(noise_key, noise_state, start, BLOCK)
            if _may_beat(values, words, to_beat):
                if noisy:
                    values -= tl.log(-tl.log(uniform(words)))
                allowed = tl.full((BLOCK,), True, tl.int1)
                if coloured:
                    green = token_words(key, state, start, BLOCK) < cut.to(tl.uint32)
                    values = tl.where(green, values, values - penalty)
                    allowed = tl.where(scheme == HARD_GREENLIST, green, allowed)
                score = tl.max(_scores(values, allowed, start + tl.arange(0, BLOCK)))
                to_beat = _value_to_beat(tl.maximum(score, tl.atomic_max(board, score)))

    if tl.atomic_add(board + 1, 1) == tl.num_programs(1) - 1:
        best = tl.atomic_xchg(board, 0)
        tl.store(board + 1, 0)
        tl.store(drawn + row, tl.where(best == 0, 0, best & _LAST_ID ^ _LAST_ID))


@triton.jit
def _may_beat(values, words, to_beat):
    """One cheap exponential in place of two logarithms, since the noise -ln(-ln u) is below -ln(1 - u)."""
    one_less_u = ((words ^ 0xFFFFFFFF) >> 8).to(tl.float32) * 2.0**-24
    return tl.max(((values > -float("inf")) & (one_less_u <= tl.exp(values - to_beat))).to(tl.int32)) != 0


@triton.jit
def _ordered(bits):
    """A float's bits as an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _scores(values, allowed, tokens):
    ranks = _ordered(values.to(tl.int32, bitcast=True)).to(tl.int64) + 2**31
    scores = allowed.to(tl.int64) * _ALLOWED | ranks << _ID_BITS | (tokens ^ _LAST_ID).to(tl.int64)
    return tl.where(values > -float("inf"), scores, 0)


@triton.jit
def _value_to_beat(score):
    """A little low, so that rounding never skips a tie. Any green token beats a red one, however far behind."""
    value = _ordered((((score >> _ID_BITS) & 0xFFFFFFFF) - 2**31).to(tl.int32)).to(tl.float32, bitcast=True)
    return tl.where(score >= _ALLOWED, value - (1e-3 + 1e-6 * tl.abs(value)), -float("inf"))
