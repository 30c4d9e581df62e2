# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The PRF in Triton, word for word the same as in `prf`. A state is four 32-bit scalars."""

import triton
import triton.language as tl

from dandyroll_engine import prf

LONGEST_CONTEXT = tl.constexpr(16)
NOISE, COIN = tl.constexpr(0), tl.constexpr(1)

_CONTEXT_DOMAIN = tl.constexpr(prf.CONTEXT_DOMAIN)
_TOKEN_DOMAIN = tl.constexpr(prf.TOKEN_DOMAIN << 32)


@triton.jit
def lane_of(context, index):
    return tl.sum(tl.where(tl.arange(0, LONGEST_CONTEXT) == index, context, 0))


@triton.jit
def context_state(key, context, width):
    """`context` has LONGEST_CONTEXT lanes, of which the first `width` count."""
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
    """What stands for a context's state when the request's seed stands for the key."""
    zero = tl.zeros((), tl.uint32)
    return position.to(tl.uint32), zero + use, zero, zero


@triton.jit
def _token_blocks(key, state, blocks):
    zeros = tl.zeros_like(blocks).to(tl.uint32)
    token_key = key ^ state[3].to(tl.int64) ^ _TOKEN_DOMAIN
    return tl.philox(token_key, blocks.to(tl.uint32), zeros + state[0], zeros + state[1], zeros + state[2])


@triton.jit
def token_words(key, state, start, COUNT: tl.constexpr):
    """The words of COUNT tokens from `start`, a multiple of four."""
    a, b, c, d = _token_blocks(key, state, start // 4 + tl.arange(0, COUNT // 4))
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def coin_word(seed, position):
    return _token_blocks(seed, seeded_state(position, COIN), tl.zeros((), tl.int32))[0]


@triton.jit
def uniform(words):
    """The float32 just below (top 24 bits + 1) / 2**24, which is what `prf.uniform` rounds to."""
    above = ((words >> 8) + 1).to(tl.float32) * 2.0**-24
    return (above.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
