"""Records summed by their labels. Upkeep stores such sums for each hour and day, and a report adds them up."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.summary import PARTS
from dandyroll_gateway.audit.totals import SUMS, is_long, is_skewed, sum_runs
from dandyroll_gateway.ledger.causes import ALPHA, OUTCOMES, UNMARKED, outcomes_of
from dandyroll_gateway.ledger.page import Page
from dandyroll_gateway.ledger.record import FIELD, STATUSES, Labels, decode_labels

EXAMPLES = 10
"""Of long responses that went out unmarked, the latest so many are kept."""

MOST_STORED = 1000
"""Clients choose workloads. A period with more sets of labels than this has no stored sums, and is read."""

_LONG = np.dtype([("field", f"V{FIELD.itemsize}"), ("label_id", "<u4"), ("tokens", "<u4"), ("outcome", "u1")])
_LAYOUT = zlib.crc32(repr((SUMS.descr, _LONG.descr, ALPHA)).encode())
"""Sums that another version laid out otherwise are passed over, and their records read."""


class Sums(NamedTuple):
    """A row for each set of labels and period."""

    labels: list[Labels]
    label_ids: Ints
    periods: Ints
    vectors: Floats
    firsts: Floats
    lasts: Floats
    """(rows, 2), like `firsts`: the time of a record, and of a `missing` one. Infinite where there is none."""
    long: NDArray[np.void]


def labels_of(page: Page) -> tuple[list[Labels], Ints]:
    """Those in use, and which each record has."""
    used = np.flatnonzero(np.bincount(page.label_ids))
    positions = np.zeros(len(page.labels), np.int64)
    positions[used] = np.arange(len(used))
    return [decode_labels(page.labels[index]) for index in used.tolist()], positions[page.label_ids]


def distinct(labels: Sequence[Labels], label_ids: Ints) -> tuple[list[Labels], Ints]:
    ids: dict[Labels, int] = {}
    positions = np.array([ids.setdefault(one, len(ids)) for one in labels], np.int64)
    return list(ids), positions[label_ids]


def sum_page(page: Page, labels: list[Labels], label_ids: Ints, period: int, alpha: float = ALPHA) -> Sums:
    """Periods are counted from 1970, and last `period` seconds."""
    milliseconds, outcomes = page.fields["milliseconds"].astype(np.int64), outcomes_of(page.rows, alpha)
    periods = milliseconds // (1000 * period)
    groups = label_ids * (np.ptp(periods) + 1) + periods - periods.min()
    kinds = ((groups * len(STATUSES) + page.rows["status"]) * len(OUTCOMES) + outcomes) * 2 + is_skewed(page.rows)
    order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max())), kind="stable")  # small types sort by radix
    starts, times = _run_starts(kinds[order]), milliseconds[order] / 1000
    vectors = sum_runs(page.rows.take(order), starts, outcomes[order], page.fields["choice"][order] == 0)
    heads = order[starts]
    counts = np.stack((np.ones(len(starts), bool), outcomes[heads] == OUTCOMES.index("missing")), axis=1)
    firsts = np.where(counts, np.minimum.reduceat(times, starts)[:, None], np.inf)
    lasts = np.where(counts, np.maximum.reduceat(times, starts)[:, None], -np.inf)

    positions = np.flatnonzero(is_long(page.rows) & (outcomes >= OUTCOMES.index(UNMARKED[0])))
    long = np.zeros(len(positions), _LONG)
    long["field"], long["label_id"] = page.fields[positions].view(_LONG["field"]), label_ids[positions]
    long["tokens"], long["outcome"] = page.rows["tokens"][positions, PARTS.index("answer")], outcomes[positions]
    return _folded(Sums(labels, label_ids[heads], periods[heads], vectors, firsts, lasts, long), groups[heads])


def _folded(sums: Sums, groups: Ints) -> Sums:
    """With one row for each of the `groups`, which are in order."""
    starts = _run_starts(groups)
    return Sums(
        sums.labels,
        sums.label_ids[starts],
        sums.periods[starts],
        np.add.reduceat(sums.vectors, starts),
        np.minimum.reduceat(sums.firsts, starts),
        np.maximum.reduceat(sums.lasts, starts),
        _latest_of_each(sums.long),
    )


def _latest_of_each(long: NDArray[np.void]) -> NDArray[np.void]:
    long = long[np.lexsort((long["field"].view(f"S{FIELD.itemsize}"), long["label_id"]))]
    ends = np.searchsorted(long["label_id"], long["label_id"], side="right")
    return long[ends - np.arange(len(long)) <= EXAMPLES]


def _run_starts(ordered: Ints) -> Ints:
    return np.flatnonzero(np.diff(ordered, prepend=-1))


def merged(parts: Sequence[Sums | None]) -> Sums | None:
    """As one period. None if a part is, or if it is too large to store."""
    known = [part for part in parts if part is not None]
    if len(known) < len(parts) or not known:
        return None
    every = [one for part in known for one in part.labels]
    labels, new_ids = distinct(every, np.arange(len(every)))
    if len(labels) > MOST_STORED:
        return None
    offsets = np.cumsum([0, *(len(part.labels) for part in known)])
    label_ids = np.concatenate([new_ids[part.label_ids + offsets[index]] for index, part in enumerate(known)])
    long = np.concatenate([part.long for part in known])
    long["label_id"] = new_ids[long["label_id"] + np.repeat(offsets[:-1], [len(part.long) for part in known])]
    order = np.argsort(label_ids, kind="stable")
    vectors, firsts, lasts = (
        np.concatenate([getattr(part, name) for part in known])[order] for name in ("vectors", "firsts", "lasts")
    )
    return _folded(Sums(labels, label_ids[order], np.zeros_like(order), vectors, firsts, lasts, long), label_ids[order])


class _Stored(msgspec.Struct, array_like=True):
    """A row for each set of labels, in their order."""

    layout: int
    labels: list[Labels]
    figures: bytes
    long: bytes


def encode(sums: Sums) -> bytes:
    """Of what `merged` returned."""
    figures = np.hstack((sums.firsts, sums.lasts, sums.vectors)).astype("<f8").T  # by column, which compresses better
    return msgspec.msgpack.encode(_Stored(_LAYOUT, sums.labels, figures.tobytes(), sums.long.tobytes()))


def decode(content: bytes | None) -> Sums | None:
    if content is None or (stored := msgspec.msgpack.decode(content, type=_Stored)).layout != _LAYOUT:
        return None
    rows = np.arange(len(stored.labels))
    figures = np.frombuffer(stored.figures, "<f8").reshape(-1, len(rows)).T.copy()
    long = np.frombuffer(stored.long, _LONG)
    return Sums(stored.labels, rows, np.zeros_like(rows), figures[:, 4:], figures[:, :2], figures[:, 2:4], long)
