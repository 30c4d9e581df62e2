"""Windows and dedup: which positions of a text are keyed, and which count as evidence.

The context of a position is the `width` generated tokens before it. A context that comes back
brings the same keyed values, so generation skips it (to avoid loops) and scoring counts it once.
"""

from typing import TYPE_CHECKING

import numpy as np

from dandyroll_engine.arrays import Ints, Mask
from dandyroll_engine.jit import compiled

if TYPE_CHECKING:  # the GPU check imports this module where there is no pydantic
    from dandyroll_engine.watermark import Dedup

MAX_HISTORY = 8192
"""How far back generation looks for a repeated context; vLLM's default."""

NEVER = 2**40


@compiled
def _same_context(tokens: Ints, first: int, second: int, width: int) -> bool:
    back = width
    while back and tokens[first - back] == tokens[second - back]:
        back -= 1
    return back == 0


@compiled
def repeat_distances(tokens: Ints, width: int) -> Ints:
    """Return, for each position, how far back the same full context last stood, or NEVER."""
    distances = np.zeros(len(tokens), np.int64)
    for position in range(len(tokens)):
        distances[position] = NEVER
    bits = 4
    while 1 << bits < 2 * len(tokens):
        bits += 1
    latest = np.zeros(1 << bits, np.int64)  # open addressing; 0 is free, as no full context ends there
    for position in range(width, len(tokens)):
        digest = np.uint64(0)
        for token in tokens[position - width : position]:
            digest = (digest ^ digest >> np.uint64(29) ^ np.uint64(token)) * np.uint64(0x9E3779B97F4A7C15)
        slot = np.int64(digest >> np.uint64(64 - bits))
        while latest[slot] and not _same_context(tokens, latest[slot], position, width):
            slot = (slot + 1) & (len(latest) - 1)
        if latest[slot]:
            distances[position] = position - latest[slot]
        latest[slot] = position
    return distances


def scored_positions(tokens: Ints, width: int, *, padded: bool = False) -> Mask:
    """Return a mask of the tokens that count as evidence: those whose context has not appeared earlier.

    The first `width` tokens have no full context in an excerpt, and vLLM 0.36 does not key them.
    `padded` scores them anyway, as vLLM's detector does.
    """
    scored: Mask = repeat_distances(tokens, width) == NEVER
    scored[:width] = padded
    return scored


def history_before(prompt: Ints, width: int, dedup: "Dedup") -> Ints:
    """Return the part of the prompt that generation searches for repeated contexts."""
    return prompt[-(MAX_HISTORY + width) :] if dedup == "all" else prompt[:0]


@compiled
def is_repeated(history: Ints, width: int) -> bool:
    """Return whether the context that ends `history` also stood at one of its last MAX_HISTORY positions."""
    end = len(history)
    position, oldest = end - 1, max(width, end - MAX_HISTORY)
    while position >= oldest and not _same_context(history, position, end, width):
        position -= 1
    return position >= oldest


def is_keyed(prompt: Ints, output: Ints, width: int, dedup: "Dedup") -> bool:
    """Return whether the token after `output` is drawn under the key."""
    if len(output) < width:
        return False
    history = np.concatenate((history_before(prompt, width, dedup), output))
    return dedup == "none" or not is_repeated(history, width)
