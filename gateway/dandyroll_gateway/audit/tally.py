"""Pages of records and stored sums, folded into a bounded number of totals."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Floats
from dandyroll_gateway.audit import sums
from dandyroll_gateway.audit.sums import EXAMPLES, Sums
from dandyroll_gateway.audit.totals import Totals, named
from dandyroll_gateway.ledger.causes import OUTCOMES
from dandyroll_gateway.ledger.page import Page
from dandyroll_gateway.ledger.record import FIELD, SCHEMES, Labels, stored_workload
from dandyroll_gateway.ledger.selection import Selection

OBSERVED_WORKLOADS = ("prose", "code", "json", "tool_call")
MAX_WORKLOADS = 40
"""Named in one report. Clients choose the labels, so the rest share OTHER."""
OTHER = "(other)"

MAX_PERIODS = 48
_PERIODS = (10, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 2 * 86_400)
_POPULAR = 1000


class Cell(NamedTuple):
    tenant: str
    model: str
    workload: str


class KeyUse(NamedTuple):
    tenant: str
    model: str
    key: str
    scheme: str


class LongResponse(NamedTuple):
    field: bytes
    cell: Cell
    tokens: int
    outcome: str


def period_for(seconds: float) -> int:
    """The step of a report whose records span that long."""
    weeks = 604_800 * int(seconds // (604_800 * MAX_PERIODS) + 1)
    return next((period for period in _PERIODS if seconds <= period * MAX_PERIODS), weeks)


class Tally:
    def __init__(self, selection: Selection, period: int, workloads: Iterable[str] = ()) -> None:
        """The `workloads` are sure of a name; others get one while any are left."""
        self.selection, self.period = selection, period
        self.cells: dict[Cell, Totals] = defaultdict(Totals)
        self.keys: dict[KeyUse, Totals] = defaultdict(Totals)
        self.backends: dict[tuple[str, int], Totals] = defaultdict(Totals)
        self.missing: dict[tuple[str, int], tuple[float, float]] = {}
        """By backend and period, as are `backends`: the times of the first and the last `missing` record."""
        self.usage: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(3))
        """By tenant and caller."""
        self.latest_long: list[LongResponse] = []
        self._named = {*OBSERVED_WORKLOADS, *workloads}
        self._popularity: Counter[str] = Counter()

    def add_page(self, page: Page) -> None:
        labels, label_ids = sums.labels_of(page)
        labels, label_ids = sums.distinct(self._renamed(labels, np.bincount(label_ids)), label_ids)
        self._add(page.tenant, sums.sum_page(page, labels, label_ids, self.period, self.selection.alpha))

    def take_totals(self, tenant: str, content: bytes, start: int, seconds: int) -> bool:
        """In place of the records of an hour or a day, if they can stand in for them."""
        selection = self.selection
        may_be_cut = any(stored_workload(label, 1) != label for label in selection.workloads)
        if self.period % seconds or not selection.by_labels_alone or may_be_cut or not (stored := sums.decode(content)):
            return False
        wanted = np.array([selection.has_labels(labels) for labels in stored.labels])
        rows = np.flatnonzero(wanted)
        labels = self._renamed(stored.labels, named(stored.vectors)["statuses"].sum(axis=1) * wanted)
        figures = stored.vectors[rows], stored.firsts[rows], stored.lasts[rows]
        long = stored.long[wanted[stored.long["label_id"]]]
        self._add(tenant, Sums(labels, rows, np.full(len(rows), start // self.period), *figures, long))
        return True

    def _renamed(self, labels: list[Labels], counts: NDArray[Any]) -> list[Labels]:
        """With the workloads bounded. Each set of labels stands for so many records."""
        renamed = list(labels)
        for rank, index in enumerate(np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()):
            workload = labels[index].workload
            if rank < _POPULAR:
                self._popularity[workload] += int(counts[index])
            if workload not in self._named:
                if len(self._named) < MAX_WORKLOADS:
                    self._named.add(workload)
                else:
                    renamed[index] = msgspec.structs.replace(labels[index], workload=OTHER)
        if len(self._popularity) > 10 * _POPULAR:
            self._popularity = Counter(dict(self._popularity.most_common(_POPULAR)))
        return renamed

    def _add(self, tenant: str, summed: Sums) -> None:
        for label_id, period, vector, usage, (first, first_missing), (last, last_missing) in zip(
            summed.label_ids.tolist(),
            summed.periods.tolist(),
            summed.vectors,
            named(summed.vectors)["usage"],
            summed.firsts.tolist(),
            summed.lasts.tolist(),
            strict=True,
        ):
            labels = summed.labels[label_id]
            self.cells[Cell(tenant, labels.model, labels.workload)].add(vector, first, last)
            self.backends[labels.backend, period].add(vector, first, last)
            self.usage[tenant, labels.caller] += usage
            if labels.key is not None:
                self.keys[KeyUse(tenant, labels.model, labels.key, SCHEMES[labels.scheme])].add(vector, first, last)
            if first_missing <= last_missing:
                before = self.missing.get((labels.backend, period), (first_missing, last_missing))
                self.missing[labels.backend, period] = min(before[0], first_missing), max(before[1], last_missing)
        latest = np.argsort(summed.long["field"].view(f"S{FIELD.itemsize}"))[-EXAMPLES:]
        for field, label_id, tokens, outcome in summed.long[latest].tolist():
            cell = Cell(tenant, summed.labels[label_id].model, summed.labels[label_id].workload)
            self.latest_long.append(LongResponse(field, cell, tokens, OUTCOMES[outcome]))
        self.latest_long = heapq.nlargest(EXAMPLES, self.latest_long)

    def crowded_out(self) -> list[str]:
        """The commonest workloads, if rare ones that came earlier left no room for one with 1% of the records."""
        responses = sum(totals.responses for totals in self.cells.values())
        common = self._popularity.most_common(MAX_WORKLOADS - len(OBSERVED_WORKLOADS))
        rarest_named = min(self._popularity[name] for name in self._named - set(OBSERVED_WORKLOADS) or [OTHER])
        deserving = max(responses / 100, 2 * rarest_named, 2)
        unfair = any(name not in self._named and count >= deserving for name, count in common)
        return [name for name, _ in common] if unfair else []


def tally(selection: Selection, period: int, pages: Callable[[Tally], Iterable[Page]]) -> Tally:
    """`pages` reads the records. It may be called twice, and may give the tally totals in place of some."""

    def read(workloads: Iterable[str]) -> Tally:
        result = Tally(selection, period, workloads)
        for page in pages(result):
            result.add_page(page)
        return result

    result = read(())
    return read(workloads) if (workloads := result.crowded_out()) else result  # which keeps every total exact
