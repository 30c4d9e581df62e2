"""The ranks of one engine each draw the same token on their own, so they must all hold the same key."""

import hashlib
from collections.abc import Sequence

import torch
from torch import distributed

_ABSENT = -1


def all_hold(key: int | None, groups: Sequence[distributed.ProcessGroup]) -> bool:
    """Every rank must call this, with its own key or None. Only a 32-bit digest crosses the network."""
    digest = _ABSENT if key is None else int.from_bytes(hashlib.blake2s(key.to_bytes(8), digest_size=4).digest())
    extremes = torch.tensor([digest, -digest], device="cpu")
    for group in groups:
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX, group)
    highest, negated_lowest = extremes.tolist()
    return bool(highest == -negated_lowest != _ABSENT)
