"""The marked draw on a GPU: one launch for a batch, a second if it holds SynthID, and nothing read back."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
import math
from typing import TYPE_CHECKING, assert_never

import numpy as np
import torch
import triton
import triton.language as tl

from dandyroll_engine import contexts, prf
from dandyroll_engine.kernels.batch import Batch, Requests

if TYPE_CHECKING:
    from dandyroll_engine.watermark import Watermark

# The PRF, word for word the same as in `prf`. A state is four 32-bit scalars.

LONGEST_CONTEXT = tl.constexpr(16)
NOISE, COIN = tl.constexpr(prf.NOISE), tl.constexpr(prf.COIN)

_CONTEXT_DOMAIN = tl.constexpr(prf.CONTEXT_DOMAIN)
_TOKEN_DOMAIN = tl.constexpr(prf.TOKEN_DOMAIN << 32)


@triton.jit
def lane_of(context, index):
    return tl.sum(tl.where(tl.arange(0, LONGEST_CONTEXT) == index, context, 0))


@triton.jit
def context_state(key, context, width):
    """Return the PRF's state for a context of LONGEST_CONTEXT lanes, of which the first `width` count."""
    lanes = tl.arange(0, LONGEST_CONTEXT)
    padded = tl.where(lanes < width, context, -1 - lanes % 4).to(tl.uint32, bitcast=True)
    zero = tl.zeros((), tl.uint32)
    a, b, c, d = zero + _CONTEXT_DOMAIN, width.to(tl.uint32), zero, zero
    for offset in range(0, width, 4):
        a, b = a ^ lane_of(padded, offset), b ^ lane_of(padded, offset + 1)
        c, d = c ^ lane_of(padded, offset + 2), d ^ lane_of(padded, offset + 3)
        a, b, c, d = tl.philox(key ^ offset, a, b, c, d)
    return a, b, c, d


@triton.jit
def seeded_state(position, use: tl.constexpr):
    """Return the state for chance that is not keyed, as `prf.seeded_state`."""
    zero = tl.zeros((), tl.uint32)
    return position.to(tl.uint32), zero + use, zero, zero


@triton.jit
def _token_blocks(key, state, blocks):
    zeros = tl.zeros_like(blocks).to(tl.uint32)
    token_key = key ^ state[3].to(tl.int64) ^ _TOKEN_DOMAIN
    return tl.philox(token_key, blocks.to(tl.uint32), zeros + state[0], zeros + state[1], zeros + state[2])


@triton.jit
def token_words(key, state, start, COUNT: tl.constexpr):
    """Return the words of COUNT tokens from `start`, a multiple of four."""
    a, b, c, d = _token_blocks(key, state, start // 4 + tl.arange(0, COUNT // 4))
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def coin_word(seed, position):
    return _token_blocks(seed, seeded_state(position, COIN), tl.zeros((), tl.int32))[0]


@triton.jit
def uniform(words):
    """Return the float32 just below (top 24 bits + 1) / 2**24, which is what `prf.uniform` rounds to."""
    above = ((words >> 8) + 1).to(tl.float32) * 2.0**-24
    return (above.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)


# What the kernels know of a row before they look at its logits: its mark, its context, and whether that is new.

# The columns of the table of marks, which has one row a request. A row of zeros is an unmarked request.
SCHEME, WIDTH, SCOPE, KEY, SECOND_KEY, CUT, STRENGTH, NEAR_TIES, COLUMNS = map(tl.constexpr, range(9))
UNMARKED, GUMBEL, SYNTHID, SOFT_GREENLIST, HARD_GREENLIST = map(tl.constexpr, range(5))
NO_DEDUP, SINGLE_TURN, WITH_PROMPT = map(tl.constexpr, range(3))

_MAX_HISTORY = tl.constexpr(contexts.MAX_HISTORY)


def table_row(mark: "Watermark", key: int, near_ties: bool) -> "np.typing.NDArray[np.int64]":
    """Encode a request's mark for the kernels.

    A word below CUT is green, or as a coin chooses the second key. STRENGTH is the layers or the red penalty.
    """
    row = np.zeros(COLUMNS.value, np.uint64)
    row[WIDTH], row[KEY], row[NEAR_TIES] = mark.context_width, key, near_ties
    row[SCOPE] = {"none": NO_DEDUP, "single_turn": SINGLE_TURN, "all": WITH_PROMPT}[mark.dedup].value
    match mark.scheme:
        case "gumbel":
            row[SCHEME] = GUMBEL.value
        case "dual_key_gumbel":
            row[SCHEME], row[CUT] = GUMBEL.value, math.ceil(mark.alpha * 2**32 - 0.5)
            row[KEY], row[SECOND_KEY] = prf.dual_keys(key)
        case "synthid":
            row[SCHEME], row[STRENGTH] = SYNTHID.value, mark.layers
        case "greenlist":
            row[SCHEME], row[CUT] = (HARD_GREENLIST if mark.hard else SOFT_GREENLIST).value, int(mark.gamma * 2**32)
            row[STRENGTH] = np.float32(0 if mark.hard else mark.delta).view(np.uint32)
        case _:
            assert_never(mark.scheme)
    return row.view(np.int64)


@triton.jit
def column(mark, index: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, COLUMNS) == index, mark, 0))


@triton.jit
def read_mark(marks, slot):
    """Read a mark's columns in one load, as the table may lie across the bus. A negative slot is padding."""
    cells = slot * COLUMNS + tl.arange(0, COLUMNS)
    return tl.load(marks + cells, mask=cells >= 0, other=0)


@triton.jit
def open_text(histories, history_stride, lengths, inputs, row, slot, end):
    """Return a row's `end` tokens: the committed ones, then any drafts, which are the inputs of the rows so far."""
    history = histories + slot * history_stride
    if inputs is None:
        text = history, end, history
    else:
        text = history, tl.load(lengths + slot).to(tl.int32), inputs + (row + 1 - end)
    return text


@triton.jit
def _read(text, indices, wanted):
    history, committed, drafts = text
    old = tl.load(history + indices, mask=wanted & (indices < committed), other=0)
    new = tl.load(drafts + indices, mask=wanted & (indices >= committed), other=0)
    return (old | new).to(tl.int32)


@triton.jit
def read_context(text, end, width):
    indices = end - width + tl.arange(0, LONGEST_CONTEXT)
    return _read(text, indices, (indices >= 0) & (indices < end))


@triton.jit
def is_keyed(text, end, prompt_length, context, width, scope, BLOCK: tl.constexpr):
    """Decide as `contexts.is_keyed` does. Earlier positions are read newest first, and only while they match."""
    keyed = end - prompt_length >= width
    oldest = tl.maximum(tl.where(scope == WITH_PROMPT, 0, prompt_length) + width, end - _MAX_HISTORY)
    stop = tl.where(scope == NO_DEDUP, oldest, end)
    while keyed & (stop > oldest):
        positions = stop - BLOCK + tl.arange(0, BLOCK)
        same = positions >= oldest
        for lane in range(width):
            same &= _read(text, positions - width + lane, same) == lane_of(context, lane)
        keyed = tl.max(same.to(tl.int32)) == 0
        stop -= BLOCK
    return keyed


@triton.jit
def read_logits(logits, start, vocabulary, BLOCK: tl.constexpr):
    """Read a block of logits as float32. NaN counts as masked."""
    tokens = start + tl.arange(0, BLOCK)
    values = tl.load(logits + tokens, mask=tokens < vocabulary, other=-float("inf")).to(tl.float32)
    return tl.where(values == values, values, -float("inf"))


# Context, dedup and a Gumbel-max draw in one kernel: every marked row but SynthID's keyed ones.
#
# A few programs share a row's blocks. They meet in one 64-bit score, which orders candidates by
# (allowed by a hard green list, logit plus noise, lowest id), so that an atomic maximum both picks the
# winner and tells each program what it has to beat. Skipping is exact: the token never depends on
# which program runs first.


FOR_THE_TOURNAMENT = tl.constexpr(-1)

_MOST_NOISE = tl.constexpr(16.64)
_ID_BITS = tl.constexpr(30)
_LAST_ID = tl.constexpr(2**30 - 1)
_ALLOWED = tl.constexpr(2**62)


@triton.jit(do_not_specialize_on_alignment=["drawn", "slots", "positions", "inputs"])
def gumbel_kernel(
    drawn, logits, logits_stride, vocabulary, slots, positions, inputs,
    marks, seeds, histories, history_stride, lengths, prompt_lengths,
    boards, BLOCK: tl.constexpr,
):  # fmt: skip
    """Draw by Gumbel-max. `boards` holds two zeros a row, before and after: the best score, and a count of programs."""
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
    """Return whether a block may hold the winner. As -ln(-ln u) < -ln(1 - u), one exponential spares two logarithms."""
    one_less_u = ((words ^ 0xFFFFFFFF) >> 8).to(tl.float32) * 2.0**-24
    return tl.max(((values > -float("inf")) & (one_less_u <= tl.exp(values - to_beat))).to(tl.int32)) != 0


@triton.jit
def _ordered(bits):
    """Turn a float's bits into an integer of the same order, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _scores(values, allowed, tokens):
    ranks = _ordered(values.to(tl.int32, bitcast=True)).to(tl.int64) + 2**31
    scores = allowed.to(tl.int64) * _ALLOWED | ranks << _ID_BITS | (tokens ^ _LAST_ID).to(tl.int64)
    return tl.where(values > -float("inf"), scores, 0)


@triton.jit
def _value_to_beat(score):
    """Return the leader's value, a little low so that rounding never skips a tie, or -inf if the leader is red."""
    value = _ordered((((score >> _ID_BITS) & 0xFFFFFFFF) - 2**31).to(tl.int32)).to(tl.float32, bitcast=True)
    return tl.where(score >= _ALLOWED, value - (1e-3 + 1e-6 * tl.abs(value)), -float("inf"))


# SynthID's tournament in closed form, for the rows that the Gumbel kernel left.
#
# Each layer needs a sum over all tokens still in play, so one program takes a whole row. It keeps those
# tokens in a list of its own, which truncation makes short from the start and each layer shortens.


# Over keys, a layer keeps a token's expected chance, so a vocabulary of 152k loses under 2e-6 in all.
_NEGLIGIBLE = tl.constexpr(1e-11)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["drawn", "slots", "positions", "inputs"])
def tournament_kernel(
    drawn, logits, logits_stride, vocabulary, slots, positions, inputs,
    marks, seeds, histories, history_stride, lengths,
    lists, rows, BLOCK: tl.constexpr,
):  # fmt: skip
    """Draw by tournament. `lists` has room for three 32-bit values a token and program."""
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
            sums = _enter(players, values, vocabulary, key, state, BLOCK)
            for _ in range(column(mark, STRENGTH).to(tl.int32)):
                sums = _play_layer(players, sums, BLOCK)
            coin = (coin_word(tl.load(seeds + slot), position).to(tl.float32) + 0.5) * 2.0**-32
            tl.store(drawn + row, _pick(players, sums, coin, BLOCK))
            tl.debug_barrier()


@triton.jit
def _empty_sums():
    """Return the running sums: the tokens in play, their weight, and the weight of those whose next g-value is 0."""
    return tl.zeros((), tl.int32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)


@triton.jit
def _append(players, sums, ids, words, weights):
    """Add the tokens that are still in play to the list. The top bit of a word is its token's next g-value."""
    count, total, losing = sums
    stays = weights > _NEGLIGIBLE
    weights, places = tl.where(stays, weights, 0.0), count + tl.cumsum(stays.to(tl.int32)) - 1
    tl.store(players[0] + places, ids, mask=stays)
    tl.store(players[1] + places, words, mask=stays)
    tl.store(players[2] + places, weights, mask=stays)
    return tl.max(places) + 1, total + tl.sum(weights), losing + tl.sum(tl.where(words >> 31 == 0, weights, 0.0))


@triton.jit
def _read_block(players, start, count, BLOCK: tl.constexpr):
    places = start + tl.arange(0, BLOCK)
    ids = tl.load(players[0] + places, mask=places < count, other=0)
    words = tl.load(players[1] + places, mask=places < count, other=0)
    return ids, words, tl.load(players[2] + places, mask=places < count, other=0.0)


@triton.jit
def _enter(players, logits, vocabulary, key, state, BLOCK: tl.constexpr):
    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        tops = tl.maximum(tops, read_logits(logits, start, vocabulary, BLOCK))
    top, sums = tl.maximum(tl.max(tops), -3e38), _empty_sums()
    for start in range(0, vocabulary, BLOCK):
        weights = tl.exp(read_logits(logits, start, vocabulary, BLOCK) - top)
        if tl.max(weights) > _NEGLIGIBLE:
            sums = _append(players, sums, start + tl.arange(0, BLOCK), token_words(key, state, start, BLOCK), weights)
    return sums


@triton.jit
def _play_layer(players, sums, BLOCK: tl.constexpr):
    """Multiply each token's chance by its g-value plus the chance of meeting a g-value of 0."""
    count, total, losing = sums
    after = _empty_sums()
    tl.debug_barrier()  # other threads wrote the list
    for start in range(0, count, BLOCK):
        ids, words, weights = _read_block(players, start, count, BLOCK)
        tl.debug_barrier()  # it is compacted in place
        after = _append(
            players, after, ids, words << 1, weights * ((words >> 31).to(tl.float32) + losing / total) / total
        )
    return after


@triton.jit
def _pick(players, sums, coin, BLOCK: tl.constexpr):
    """Return the last token, in order of id, with no more than the coin's share of the weight before it."""
    count, total, _ = sums
    left, winner = coin * total, tl.zeros((), tl.int32)
    tl.debug_barrier()
    for start in range(0, count, BLOCK):
        ids, _words, weights = _read_block(players, start, count, BLOCK)
        winner = tl.maximum(winner, tl.max(tl.where(tl.cumsum(weights) - weights <= left, ids, 0)))
        left -= tl.sum(weights)
    return winner


BLOCK = 4096
GUMBEL_OPTIONS = {"num_warps": 8, "maxnreg": 128}  # two programs fit on a multiprocessor
TOURNAMENT_OPTIONS = {"num_warps": 16}

_PROGRAMS = 128  # about one a multiprocessor
_MOST_PROGRAMS_A_ROW = 16  # each repeats the row's dedup


class GpuDraw:
    """Launches the kernels. It owns their scratch memory, so it serves one CUDA stream."""

    def __init__(self, device: torch.device, block: int = BLOCK) -> None:
        self._block = block
        self._boards = torch.zeros(0, dtype=torch.int64, device=device)
        self._lists = torch.empty(0, dtype=torch.int32, device=device)

    def __call__(
        self, drawn: torch.Tensor, batch: Batch, requests: Requests, marks: torch.Tensor, *, synthid: bool
    ) -> None:
        """Write the token of each marked row into `drawn`, and leave the other rows as they are.

        `marks` holds a `table_row` for each slot. `synthid` says whether any row may use that scheme.
        """
        logits, slots, positions, inputs = batch
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        rows, vocabulary = logits.shape
        shared = (
            drawn, logits, logits.stride(0), vocabulary, slots.contiguous(), positions.contiguous(), inputs,
            marks, requests.seeds, requests.histories, requests.histories.stride(0), requests.lengths,
        )  # fmt: skip

        if self._boards.numel() < 2 * rows:
            self._boards = self._boards.new_zeros(2 * rows)
        grid = rows, max(1, min(_PROGRAMS // rows, _MOST_PROGRAMS_A_ROW, -(-vocabulary // self._block)))
        gumbel_kernel[grid](*shared, requests.prompt_lengths, self._boards, BLOCK=self._block, **GUMBEL_OPTIONS)

        if synthid:
            programs = min(rows, _PROGRAMS)
            if self._lists.numel() < 3 * programs * vocabulary:
                self._lists = self._lists.new_empty(3 * programs * vocabulary)
            tournament_kernel[(programs,)](*shared, self._lists, rows, BLOCK=self._block, **TOURNAMENT_OPTIONS)
