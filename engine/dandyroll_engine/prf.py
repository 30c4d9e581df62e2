"""The keyed values behind every scheme: vLLM's `philox4x32-10-v1`, bit for bit.

A key and a context give a state. The state and a token id give one 32-bit word, which each scheme
reads in its own way. Changing anything here makes marked text undetectable.
"""

import hashlib
from functools import lru_cache

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Keys, Words
from dandyroll_engine.jit import compiled, inlined

MULTIPLIER_0, MULTIPLIER_1 = 0xD2511F53, 0xCD9E8D57
KEY_STEP_0, KEY_STEP_1 = 0x9E3779B9, 0xBB67AE85
ROUNDS = 10
CONTEXT_DOMAIN, TOKEN_DOMAIN = 0x574D4358, 0x574D544B
PADDING = -1
NOISE, COIN = 0, 1
"""The two uses of a request's seed."""

u32 = np.uint32
u64 = np.uint64
_HALF = u64(32)
Block = tuple[u32, u32, u32, u32]


@lru_cache(maxsize=4096)
def dual_keys(key: int) -> Keys:
    """Return the two keys that `dual_key_gumbel` derives from one."""
    digests = (hashlib.sha256(domain + key.to_bytes(8)).digest() for domain in (b"key_a", b"key_b"))
    return np.array([int.from_bytes(digest[:8]) for digest in digests], np.uint64)


@inlined
def _pair(high: u32, low: u32) -> u64:
    return u64(high) << _HALF | u64(low)


@inlined
def philox(counter: Block, key_low: u32, key_high: u32) -> Block:
    """Philox4x32-10, with two words to a 64-bit lane: vectorised, a round then needs no shuffle."""
    a, b, c, d = counter
    left, right = _pair(a, b), _pair(c, d)
    for _ in range(ROUNDS):
        left, right = (
            (right >> _HALF) * u64(MULTIPLIER_1) ^ (left ^ u64(key_low)) << _HALF,
            (left >> _HALF) * u64(MULTIPLIER_0) ^ (right ^ u64(key_high)) << _HALF,
        )
        key_low, key_high = u32(key_low + KEY_STEP_0), u32(key_high + KEY_STEP_1)
    return u32(left >> _HALF), u32(left), u32(right >> _HALF), u32(right)


@inlined
def _absorb(state: Block, group: Block, key: np.uint64, offset: int) -> Block:
    a, b, c, d = state
    counter = u32(a ^ group[0]), u32(b ^ group[1]), u32(c ^ group[2]), u32(d ^ group[3])
    return philox(counter, u32(u32(key) ^ offset), u32(key >> 32))


@inlined
def _first_state(width: int) -> Block:
    return u32(CONTEXT_DOMAIN), u32(width), u32(0), u32(0)


@inlined
def _group(tokens: Ints, start: int, count: int) -> Block:
    """Up to four tokens of a context; an unused lane i holds -1 - i."""
    at = np.uint64(start)  # unsigned, or the check for negative indices keeps callers from vectorising
    return (
        u32(tokens[at]),
        u32(tokens[at + np.uint64(1)] if count > 1 else -2),
        u32(tokens[at + np.uint64(2)] if count > 2 else -3),
        u32(tokens[at + np.uint64(3)] if count > 3 else -4),
    )


@compiled
def context_state(key: np.uint64, context: Ints) -> Block:
    state = _first_state(len(context))
    for offset in range(0, len(context), 4):
        state = _absorb(state, _group(context, offset, len(context) - offset), key, offset)
    return state


@inlined
def token_block(key: np.uint64, state: Block, block: int) -> Block:
    """Return the words of the tokens 4 * block to 4 * block + 3."""
    counter = u32(block), state[0], state[1], state[2]
    return philox(counter, u32(u32(key) ^ state[3]), u32(u32(key >> 32) ^ TOKEN_DOMAIN))


@inlined
def token_word(key: np.uint64, state: Block, token: int) -> u32:
    a, b, c, d = token_block(key, state, token >> 2)
    return (d if token & 1 else c) if token & 2 else (b if token & 1 else a)


@compiled
def uniform(word: u32) -> np.float32:
    """Return a value strictly between 0 and 1 from the word's top 24 bits."""
    return np.float32(((word >> 8) + 1) / (2**24 + 1))


def uniforms(words: Words) -> Floats:
    result = np.empty(words.shape)
    _fill_uniforms(words.ravel(), result.ravel())
    return result


@compiled
def _fill_uniforms(words: Words, result: Floats) -> None:
    for index in range(len(words)):
        result[index] = uniform(words[index])


@compiled
def text_words(keys: Keys, tokens: Ints, width: int) -> Words:
    """Return the word of every token of a text, in its own context, under each key: (keys, tokens).

    The loops run over positions innermost so that they vectorise.
    """
    count = len(tokens)
    padded = np.empty(count + width + 3, np.int64)
    for i in range(len(padded)):
        padded[i] = tokens[i - width] if width <= i < width + count else PADDING
    words = np.empty((len(keys), count), np.uint32)
    states = np.empty((4, count), np.uint32)
    a, b, c, d = states[0], states[1], states[2], states[3]
    for row in range(len(keys)):
        key = keys[row]
        for i in range(count):
            a[i], b[i], c[i], d[i] = _first_state(width)
        for offset in range(0, width, 4):
            shifted, lanes = padded[offset:], width - offset
            for i in range(count):
                group = _group(shifted, i, lanes)
                a[i], b[i], c[i], d[i] = _absorb((a[i], b[i], c[i], d[i]), group, key, offset)
        keyed = words[row]
        for i in range(count):
            keyed[i] = token_word(key, (a[i], b[i], c[i], d[i]), tokens[i])
    return words


@compiled
def vocabulary_words(key: np.uint64, state: Block, count: int) -> Words:
    """Return the words of the tokens 0 to count - 1, in one context."""
    words = np.empty(count, np.uint32)
    for token in range(count):
        words[token] = token_word(key, state, token)
    return words


@compiled
def seeded_state(position: int, use: int) -> Block:
    """Return the state for chance that is not keyed. The request's seed then takes the place of the key."""
    return u32(position), u32(use), u32(0), u32(0)


@compiled
def coin(seed: np.uint64, position: int) -> float:
    """Return a value between 0 and 1 that depends on the request's seed and the position alone."""
    return float(token_word(seed, seeded_state(position, COIN), 0) + 0.5) / 2**32
