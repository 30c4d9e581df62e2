"""Whole minutes of records out of Redis, with memory that does not grow with their number."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.page import Stored
from dandyroll_gateway.ledger.record import FIELD

PAGE = 24_000
"""Records at a time, give or take a round."""

ROUND = 8192
"""Records asked for in one round trip. Redis serves nobody else for the few milliseconds that it takes."""

_MAX_MINUTES_AT_ONCE = 512
_NONE_SEEN = np.empty(0, np.uint64)

Item = TypeVar("Item")


def scan(client: Client, tenant: str, minutes: Sequence[int]) -> Iterator[tuple[Stored, float]]:
    """Roughly in the order of `minutes`, with the share of them that has been read."""
    fields: list[bytes] = []
    values: list[bytes] = []
    for replies, read in _one_ahead(_rounds(client, tenant, minutes)) if minutes else ():
        for found in replies:
            fields += found
            values += found.values()
        if fields and (len(fields) >= PAGE or read == len(minutes)):
            yield (fields, values), read / len(minutes)
            fields, values = [], []


@dataclass(slots=True)
class _Walk:
    """Through one minute's hash."""

    key: str
    cursor: int = 0
    seen: NDArray[np.uint64] = field(default_factory=lambda: _NONE_SEEN)

    def advance(self, cursor: int, found: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """The new ones among `found`: a walk of several steps may be given a field twice."""
        whole, self.cursor = self.cursor == cursor == 0, cursor
        if found and (set(map(len, found)) != {FIELD.itemsize} or not store.is_field(max(found))):
            found = {name: value for name, value in found.items() if store.is_field(name)}
        if whole or not found:
            return found
        names = np.frombuffer(b"".join(found), FIELD)
        digests = names["nonce"] + (names["milliseconds"] << 16 | names["choice"]) * np.uint64(0x9E3779B97F4A7C15)
        merged = np.sort(np.concatenate((self.seen, np.sort(digests))), kind="stable")
        if (merged[1:] == merged[:-1]).any():
            fresh = ~np.isin(digests, self.seen)
            found = {name: value for (name, value), keep in zip(found.items(), fresh, strict=True) if keep}
            merged = np.unique(merged)
        self.seen = merged
        return found

    @property
    def share(self) -> float:
        """Redis counts a cursor up from its highest bit."""
        return int(f"{self.cursor:064b}"[::-1], 2) / 2**64


def _rounds(client: Client, tenant: str, minutes: Sequence[int]) -> Iterator[tuple[list[dict[bytes, bytes]], float]]:
    """What each round trip brought, and the minutes read so far. A round takes many quiet minutes or a busy one."""
    untouched = (_Walk(store.records_key(tenant, minute)) for minute in minutes)
    begun: list[_Walk] = []
    width, finished = 4, 0
    while walks := list(islice(chain(begun, untouched), width)):
        pipeline = client.pipeline(transaction=False)
        size = b"%d" % (ROUND // len(walks))
        for walk in walks:  # as bytes, since encoding is much of what a quiet minute costs
            pipeline.execute_command("HSCAN", walk.key.encode(), b"%d" % walk.cursor, b"COUNT", size)
        answers = store.execute_reads(pipeline, instead=(0, {}))
        replies = [walk.advance(*answer) for walk, answer in zip(walks, answers, strict=True)]
        unfinished = [walk for walk in walks if walk.cursor]
        begun, finished = unfinished + begun[width:], finished + len(walks) - len(unfinished)
        busy = 2 * len(unfinished) > len(walks)
        width = max(1, width // 2) if busy else min(4 * width, _MAX_MINUTES_AT_ONCE)
        yield replies, finished + sum(walk.share for walk in begun)


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """So that Redis works on the next round while we work on this one."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
