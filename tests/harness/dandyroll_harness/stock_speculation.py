"""Stock vLLM's watermark under speculative decoding, fast enough for statistics.

`inside_vllm.py` checks it, token for token, against vLLM's own drafting and rejection sampling.
"""

import numba
import numpy as np

from dandyroll_engine.prf import context_state, token_word, uniform
from dandyroll_engine.schemes import scheme_of
from dandyroll_harness.toy_model import as_generation

WIDTH = 4


@numba.njit
def _keyed_choice(chances, first_id, key, context):
    state = context_state(key, context)
    scores = np.log(chances)
    for choice in range(len(chances)):
        scores[choice] -= np.log(-np.log(uniform(token_word(key, state, first_id + choice))))
    return scores.argmax()


@numba.njit
def speculate(target, draft, first_ids, drafts, draft_key, target_key, coins):
    """Each position's choice, given both models' chances there.

    A choice's token id is its position's `first_ids` plus its index. The first WIDTH choices are 0.
    """
    tokens, run = first_ids.copy(), 0
    for position in range(WIDTH, len(tokens)):
        p, q, context = target[position], draft[position], tokens[position - WIDTH : position]
        if run < drafts:
            choice = _keyed_choice(q, first_ids[position], draft_key, context)
            if p[choice] > coins[position] * q[choice]:
                tokens[position], run = tokens[position] + choice, run + 1
                continue
            p = np.maximum(p - q, 0)
        tokens[position], run = tokens[position] + _keyed_choice(p, first_ids[position], target_key, context), 0
    return tokens - first_ids


def response(rng, target, draft, drafts, mark, key):
    """Under plain `gumbel`, vLLM leaves the drafts unkeyed."""
    *draft_key, target_key = scheme_of(mark).subkeys(key)
    draft_key = draft_key[0] if draft_key else rng.integers(2**64, dtype=np.uint64)
    first_ids, coins = rng.integers(150_000, size=len(target)), rng.random(len(target))
    choices = speculate(target, draft, first_ids, drafts, draft_key, target_key, coins)
    with np.errstate(divide="ignore"):
        return as_generation(first_ids + choices, np.log(target[np.arange(len(target)), choices]))


def worsened(rng, chances, noise, sharpness=1.0):
    """A drafter whose logits are off by `noise`, and that is surer of itself by the factor `sharpness`."""
    logits = (np.log(chances + 1e-30) + noise * rng.normal(size=chances.shape)) * sharpness
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
