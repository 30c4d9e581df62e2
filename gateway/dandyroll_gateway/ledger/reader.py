"""Records out of Redis, in pages of arrays, with memory that does not grow with their number."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, count, islice
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Ints, Mask
from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.record import (
    FIELD,
    ROW,
    VERSION,
    Labels,
    UnknownVersionError,
    decode_labels,
    padded,
    stored_model,
    stored_workload,
    time_of,
    unpadded,
)
from dandyroll_gateway.ledger.record_json import as_json

PAGE = 24_000
"""Records in a page, give or take a round."""

ROUND = 8192
"""Records asked for in one round trip. Redis serves nobody else for the few milliseconds that it takes."""

_MAX_MINUTES_AT_ONCE = 512
_NONE_SEEN = np.empty(0, np.uint64)

Item = TypeVar("Item")
Progress = Callable[[float], None]
"""Is told the share that has been read."""


class Selection(NamedTuple):
    """An empty tuple selects all. Times are Unix times; `until` itself is outside."""

    tenants: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    since: float = 0
    until: float = math.inf


EVERYTHING = Selection()


class Page(NamedTuple):
    """Records of one tenant, close together in time."""

    tenant: str
    fields: NDArray[np.void]
    rows: NDArray[np.void]
    label_ids: Ints
    labels: list[bytes]
    """Each distinct value once; `label_ids` points here."""

    def take(self, positions: Ints) -> "Page":
        return self._replace(
            fields=self.fields.take(positions), rows=self.rows.take(positions), label_ids=self.label_ids[positions]
        )


@dataclass(slots=True)
class _Scan:
    """A walk through one minute's hash."""

    key: str
    cursor: int = 0
    seen: NDArray[np.uint64] = field(default_factory=lambda: _NONE_SEEN)

    def advance(self, cursor: int, found: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """The new ones among `found`: a walk of several steps may be given a field twice."""
        whole, self.cursor = self.cursor == cursor == 0, cursor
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


class Reader:
    def __init__(self, client: Client, selection: Selection = EVERYTHING) -> None:
        self._client, self.selection = client, selection
        tenants = selection.tenants or map(bytes.decode, client.smembers(store.TENANTS))
        self._minutes = {tenant: self._minutes_of(tenant) for tenant in sorted(set(tenants))}
        # Long names are cut when stored, so the wanted ones are cut alike.
        self._models = {stored_model(name) for name in selection.models}
        self._workloads = {stored_workload(name, v) for name in selection.workloads for v in (1, VERSION)}

    def _minutes_of(self, tenant: str) -> Ints:
        listed = self._client.zrangebyscore(store.minutes_key(tenant), time.time(), "+inf")
        minutes = np.sort(np.fromiter(map(int, listed), np.int64))
        return minutes[((minutes + 1) * 60 > self.selection.since) & (minutes * 60 < self.selection.until)]

    @property
    def seconds(self) -> float:
        """No two of the records are further apart."""
        ends = [int(minutes[end]) for minutes in self._minutes.values() if len(minutes) for end in (0, -1)]
        return 60 * (max(ends, default=0) - min(ends, default=0) + 1)

    def pages(self, progress: Progress = lambda share: None) -> Iterator[Page]:
        """Tenant by tenant, oldest minute first."""
        done, total = 0, sum(map(len, self._minutes.values()))
        for tenant, minutes in self._minutes.items():
            fields: list[bytes] = []
            values: list[bytes] = []
            for replies, read in _one_ahead(self._rounds(tenant, minutes)):
                for found in replies:
                    fields += found
                    values += found.values()
                if fields and (len(fields) >= PAGE or read == len(minutes)):
                    if len((page := self._page(tenant, fields, values)).rows):
                        yield page
                    fields, values = [], []
                progress((done + read) / total)
            done += len(minutes)

    def _rounds(self, tenant: str, minutes: Ints) -> Iterator[tuple[list[dict[bytes, bytes]], float]]:
        """What each round trip brought, and the minutes read so far. A round takes many quiet minutes or a busy one."""
        untouched = (_Scan(store.records_key(tenant, int(minute))) for minute in minutes)
        begun: list[_Scan] = []
        width, finished = 1, 0
        while scans := list(islice(chain(begun, untouched), width)):
            pipeline = self._client.pipeline(transaction=False)
            size = b"%d" % (ROUND // len(scans))
            for scan in scans:  # as bytes, since encoding is much of what a quiet minute costs
                pipeline.execute_command("HSCAN", scan.key.encode(), b"%d" % scan.cursor, b"COUNT", size)
            replies = [scan.advance(*reply) for scan, reply in zip(scans, pipeline.execute(), strict=True)]
            unfinished = [scan for scan in scans if scan.cursor]
            begun, finished = unfinished + begun[width:], finished + len(scans) - len(unfinished)
            busy = 2 * len(unfinished) > len(scans)
            width = max(1, width // 2) if busy else min(2 * width, _MAX_MINUTES_AT_ONCE)
            yield replies, finished + sum(scan.share for scan in begun)

    def _page(self, tenant: str, fields: list[bytes], values: list[bytes]) -> Page:
        values = [padded(value) if value[0] < VERSION else value for value in values]
        ids: dict[bytes, int] = defaultdict(count().__next__)
        tails = map(itemgetter(slice(ROW.itemsize, None)), values)
        label_ids = np.fromiter(map(ids.__getitem__, tails), np.int64, len(values))
        rows = np.fromiter(values, f"S{ROW.itemsize}", len(values)).view(ROW)
        page = Page(tenant, np.frombuffer(b"".join(fields), FIELD), rows, label_ids, list(ids))

        times = page.fields["milliseconds"] / 1000
        wanted: Mask = (times >= self.selection.since) & (times < self.selection.until)
        if len(unknown := rows["version"][wanted & (rows["version"] > VERSION)]):
            raise UnknownVersionError(int(unknown[0]))
        if self._models or self._workloads or self.selection.keys:
            matches = np.zeros(len(ids), bool)
            for index in np.unique(label_ids[wanted]):
                matches[index] = self._matches(decode_labels(page.labels[index]))
            wanted &= matches[label_ids]
        return page if wanted.all() else page.take(np.flatnonzero(wanted))

    def _matches(self, labels: Labels) -> bool:
        pairs = (labels.model, self._models), (labels.workload, self._workloads), (labels.key, self.selection.keys)
        return all(not wanted or name in wanted for name, wanted in pairs)

    def records(self, progress: Progress = lambda share: None) -> Iterator[dict[str, Any]]:
        """As users see them, with scores."""
        for page in self.pages(progress):
            page = page.take(np.argsort(page.fields.view(f"S{FIELD.itemsize}")))
            for name, row, index in zip(page.fields, page.rows, page.label_ids, strict=True):
                yield as_json(page.tenant, name.tobytes(), unpadded(row.tobytes(), page.labels[index]), scores=True)

    def lost(self) -> Iterator[tuple[str, float, int]]:
        """The tenant, time and number of records that were dropped. Their labels went with them."""
        for tenant, minutes in self._minutes.items():
            for start in range(0, len(minutes), ROUND):
                keys = [store.lost_key(tenant, minute) for minute in minutes[start : start + ROUND].tolist()]
                if not self._client.exists(*keys):
                    continue
                pipeline = self._client.pipeline(transaction=False)
                for key in keys:
                    pipeline.hgetall(key)
                for counts in pipeline.execute():
                    for name, number in counts.items():
                        if self.selection.since <= time_of(name) < self.selection.until:
                            yield tenant, time_of(name), int(number)


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """So that Redis works on the next round while we work on this one."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
