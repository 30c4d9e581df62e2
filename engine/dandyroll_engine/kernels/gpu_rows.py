# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""What the kernels know of a row before they look at its logits: its mark, its context, and whether that is new."""

import math
from typing import TYPE_CHECKING, assert_never

import numpy as np
import triton
import triton.language as tl

from dandyroll_engine import contexts
from dandyroll_engine.kernels.gpu_prf import LONGEST_CONTEXT, lane_of
from dandyroll_engine.prf import dual_keys

if TYPE_CHECKING:
    from dandyroll_engine.watermark import Watermark

# The columns of the table of marks, which has one row a request. A row of zeros is an unmarked request.
SCHEME, WIDTH, SCOPE, KEY, SECOND_KEY, CUT, STRENGTH, NEAR_TIES, COLUMNS = map(tl.constexpr, range(9))
UNMARKED, GUMBEL, SYNTHID, SOFT_GREENLIST, HARD_GREENLIST = map(tl.constexpr, range(5))
NO_DEDUP, SINGLE_TURN, WITH_PROMPT = map(tl.constexpr, range(3))

_MAX_HISTORY = tl.constexpr(contexts.MAX_HISTORY)


def table_row(mark: "Watermark", key: int, near_ties: bool) -> "np.typing.NDArray[np.int64]":
    """Words below CUT are green, or as a coin choose the second key. STRENGTH is the layers or the red penalty."""
    row = np.zeros(COLUMNS.value, np.uint64)
    row[WIDTH], row[KEY], row[NEAR_TIES] = mark.context_width, key, near_ties
    row[SCOPE] = {"none": NO_DEDUP, "single_turn": SINGLE_TURN, "all": WITH_PROMPT}[mark.dedup].value
    match mark.scheme:
        case "gumbel":
            row[SCHEME] = GUMBEL.value
        case "dual_key_gumbel":
            row[SCHEME], row[CUT] = GUMBEL.value, math.ceil(mark.alpha * 2**32 - 0.5)
            row[KEY], row[SECOND_KEY] = dual_keys(key)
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
    """All columns in one load, as the table may lie across the bus. A negative slot is padding."""
    cells = slot * COLUMNS + tl.arange(0, COLUMNS)
    return tl.load(marks + cells, mask=cells >= 0, other=0)


@triton.jit
def open_text(histories, history_stride, lengths, inputs, row, slot, end):
    """A row's `end` tokens: the committed ones, then any drafts, which are the inputs of the rows up to this one."""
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
    """As `contexts.is_keyed`. An earlier position is read only for as long as it matches, and the newest go first."""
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
    """In float32. NaN counts as masked."""
    tokens = start + tl.arange(0, BLOCK)
    values = tl.load(logits + tokens, mask=tokens < vocabulary, other=-float("inf")).to(tl.float32)
    return tl.where(values == values, values, -float("inf"))
