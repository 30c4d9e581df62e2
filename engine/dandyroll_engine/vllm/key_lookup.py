"""Find a request's mark and key, in vLLM's worker. Nothing here may raise, as that would stop the engine."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup, ReduceOp, all_reduce

from dandyroll_engine.keys import KeyFileError, read_key
from dandyroll_engine.watermark import Watermark

logger = logging.getLogger("vllm.dandyroll")

_ABSENT = -1


class KeyLookup:
    """Reads keys from a folder, and checks that the other ranks that sample, reached through `groups`, agree."""

    def __init__(self, keys: Path, groups: Sequence[ProcessGroup] = ()) -> None:
        self._folder, self._groups = keys, groups
        self._last_read: dict[str, int] = {}

    def __call__(self, params: Any) -> tuple[Any, Watermark | None, int]:
        """Return the parameters to sample with, and the mark and key, if any."""
        try:
            mark = Watermark.from_xargs(params.extra_args)
            if mark is None or params.temperature == 0:
                return params, None, 0
            return params, mark, self._key(mark.key)
        except ValueError as error:
            # The API server let it pass: this machine lacks the key, or the request came another way.
            cause = error if isinstance(error, KeyFileError) else "its mark is not valid"
            logger.error("Dandyroll ends a request without text, as it cannot be marked: %s", cause)
            return _silenced(params), None, 0

    def _key(self, key_id: str) -> int:
        try:
            self._last_read[key_id] = read_key(self._folder, key_id)
        except KeyFileError:
            # A preempted request comes through here again, and must outlive the removal of its key.
            if key_id not in self._last_read:
                _all_ranks_hold(None, self._groups)
                raise
        if self._groups and not _all_ranks_hold(self._last_read[key_id], self._groups):
            raise KeyFileError(f"{key_id}.key is missing on another machine of this engine, or differs there")
        return self._last_read[key_id]


def _all_ranks_hold(key: int | None, groups: Sequence[ProcessGroup]) -> bool:
    """Return whether every rank has this key. Each draws on its own, so each must call this, if only with None.

    Only a 32-bit digest crosses the network.
    """
    digest = _ABSENT if key is None else int.from_bytes(hashlib.blake2s(key.to_bytes(8), digest_size=4).digest())
    extremes = torch.tensor([digest, -digest], device="cpu")
    for group in groups:
        all_reduce(extremes, ReduceOp.MAX, group)
    highest, negated_lowest = extremes.tolist()
    return bool(highest == -negated_lowest != _ABSENT)


def _silenced(params: Any) -> Any:
    """Allow a request no token but the end of text, since a worker has no way to fail one request."""
    silent = copy.copy(params)
    silent.allowed_token_ids = [
        params.eos_token_id if params.eos_token_id is not None else min(params.all_stop_token_ids, default=0)
    ]
    silent.min_tokens, silent._bad_words_token_ids = 0, None
    return silent
