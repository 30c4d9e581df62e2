"""Stored records as arrays."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from operator import itemgetter
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Ints, Mask
from dandyroll_gateway.ledger.record import COLUMNS, FIELD, ROW, VERSION, padded, unpadded
from dandyroll_gateway.ledger.record_json import read_labels

Stored = tuple[list[bytes], list[bytes]]
"""The fields and the values of some records, as Redis has them."""

_EARLIER = {bytes([version]) for version in range(1, VERSION)}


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

    def where(self, wanted: Mask) -> "Page":
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def in_order(self) -> "Page":
        return self.take(np.argsort(self.fields.view(f"S{FIELD.itemsize}")))

    def stored(self) -> Iterator[tuple[bytes, bytes]]:
        fields, rows = (array.view(f"V{array.itemsize}").tolist() for array in (self.fields, self.rows))
        for field, row, index in zip(fields, rows, self.label_ids.tolist(), strict=True):
            yield field, unpadded(row, self.labels[index])


def minutes_of(fields: list[bytes]) -> Ints:
    return np.asarray(np.frombuffer(b"".join(fields), FIELD)["milliseconds"] // 60_000, np.int64)


def page_of(tenant: str, fields: list[bytes], values: list[bytes]) -> tuple[Page, list[tuple[bytes, bytes]]]:
    """And the field and value of each record that cannot be read."""
    latest = [padded(value) if value[:1] in _EARLIER else value for value in values]
    ids: dict[bytes, int] = defaultdict(count().__next__)
    tails = map(itemgetter(slice(ROW.itemsize, None)), latest)
    label_ids = np.fromiter(map(ids.__getitem__, tails), np.int64, len(latest))
    rows = np.fromiter(latest, f"S{ROW.itemsize}", len(latest)).view(ROW)

    readable = np.fromiter(map(_are_labels, ids), bool, len(ids))[label_ids]
    readable &= (rows["version"] > 0) & (rows["version"] <= VERSION) & np.isfinite(rows["nats"][:, 0])
    for name, column in COLUMNS.items():
        if column.names:
            readable &= rows[name] < len(column.names)
    page = Page(tenant, np.frombuffer(b"".join(fields), FIELD), rows, label_ids, list(ids))
    return page.where(readable), [(fields[index], values[index]) for index in np.flatnonzero(~readable)]


def _are_labels(packed: bytes) -> bool:
    try:
        read_labels(packed)
    except (msgspec.DecodeError, ValueError, IndexError, RecursionError):
        return False
    return True
