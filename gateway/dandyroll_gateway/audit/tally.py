"""Pages of records, folded into a bounded number of totals."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Ints
from dandyroll_engine.summary import PARTS
from dandyroll_gateway.audit.totals import OUTCOMES, UNMARKED, Totals, is_long, is_skewed, outcomes_of, sum_runs
from dandyroll_gateway.ledger.reader import Page, Progress, Reader
from dandyroll_gateway.ledger.record import SCHEMES, STATUSES, decode_labels

OBSERVED_WORKLOADS = ("prose", "code", "json", "tool_call")
MAX_WORKLOADS = 40
"""Named in one report. Clients choose the labels, so the rest share OTHER."""
OTHER = "(other)"

MAX_PERIODS = 48
_PERIODS = (10, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 2 * 86_400)
_EXAMPLES = 10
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
    time: float
    id: str
    choice: int
    cell: Cell
    tokens: int
    outcome: str


class _Source(NamedTuple):
    model: str
    workload: str
    backend: str
    key: str | None
    scheme: int


class Tally:
    def __init__(self, seconds: float, workloads: Iterable[str] = ()) -> None:
        """The records span `seconds`. The `workloads` are sure of a name; others get one while any are left."""
        weeks = 604_800 * int(seconds // (604_800 * MAX_PERIODS) + 1)
        self.period = next((period for period in _PERIODS if seconds <= period * MAX_PERIODS), weeks)
        self.cells: dict[Cell, Totals] = defaultdict(Totals)
        self.keys: dict[KeyUse, Totals] = defaultdict(Totals)
        self.backends: dict[tuple[str, int], Totals] = defaultdict(Totals)
        """By backend and period, as is `missing`."""
        self.missing: dict[tuple[str, int], Totals] = defaultdict(Totals)
        self.latest_long: list[LongResponse] = []
        self.lost: dict[str, tuple[int, float, float]] = {}
        """By tenant: how many records, and the times of the first and the last."""
        self._named = {*OBSERVED_WORKLOADS, *workloads}
        self._popularity: Counter[str] = Counter()

    def add(self, page: Page) -> None:
        sources, source_ids = self._sources(page)
        times, outcomes = page.fields["milliseconds"] / 1000, outcomes_of(page.rows)
        periods = page.fields["milliseconds"].astype(np.int64) // (1000 * self.period)
        self._note_long(page, outcomes, sources, source_ids)

        groups = source_ids * (np.ptp(periods) + 1) + periods - periods.min()
        kinds = (groups * len(STATUSES) + page.rows["status"]) * len(OUTCOMES) + outcomes
        kinds = 2 * kinds + is_skewed(page.rows)
        order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max())), kind="stable")  # small types sort by radix
        starts, times = _run_starts(kinds[order]), times[order]
        vectors = sum_runs(page.rows.take(order), starts, outcomes[order])
        firsts, lasts, heads = np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts), order[starts]

        for run in np.flatnonzero(outcomes[heads] == OUTCOMES.index("missing")):
            backend, period = sources[source_ids[heads[run]]].backend, int(periods[heads[run]])
            self.missing[backend, period].add(vectors[run], float(firsts[run]), float(lasts[run]))

        merged = _run_starts(groups[heads])
        for source_id, period, *figures in zip(
            source_ids[heads[merged]].tolist(),
            periods[heads[merged]].tolist(),
            np.add.reduceat(vectors, merged),
            np.minimum.reduceat(firsts, merged).tolist(),
            np.maximum.reduceat(lasts, merged).tolist(),
            strict=True,
        ):
            model, workload, backend, key, scheme = sources[source_id]
            self.cells[Cell(page.tenant, model, workload)].add(*figures)
            self.backends[backend, period].add(*figures)
            if key is not None:
                self.keys[KeyUse(page.tenant, model, key, SCHEMES[scheme])].add(*figures)

    def _sources(self, page: Page) -> tuple[list[_Source], Ints]:
        """The page's distinct labels once the workloads are bounded, and which each record has."""
        counts = np.bincount(page.label_ids, minlength=len(page.labels))
        commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        ids: dict[tuple[str, str, str, str | None, int], int] = {}
        found = []
        for rank, index in enumerate(commonest.tolist()):
            labels = decode_labels(page.labels[index])
            workload = labels.workload
            if rank < _POPULAR:
                self._popularity[workload] += int(counts[index])
            if workload not in self._named:
                if len(self._named) < MAX_WORKLOADS:
                    self._named.add(workload)
                else:
                    workload = OTHER
            found.append(ids.setdefault((labels.model, workload, labels.backend, labels.key, labels.scheme), len(ids)))
        if len(self._popularity) > 10 * _POPULAR:
            self._popularity = Counter(dict(self._popularity.most_common(_POPULAR)))
        by_label = np.zeros(len(counts), np.int64)
        by_label[commonest] = found
        return list(map(_Source._make, ids)), by_label[page.label_ids]

    def _note_long(self, page: Page, outcomes: Ints, sources: list[_Source], source_ids: Ints) -> None:
        positions = np.flatnonzero(is_long(page.rows) & (outcomes >= OUTCOMES.index(UNMARKED[0])))
        for position in positions[np.argsort(page.fields["milliseconds"][positions])[-_EXAMPLES:]]:
            (milliseconds, nonce, choice), source = page.fields[position].item(), sources[source_ids[position]]
            self.latest_long.append(
                LongResponse(
                    milliseconds / 1000,
                    f"req_{milliseconds:016x}{nonce:016x}",
                    choice,
                    Cell(page.tenant, source.model, source.workload),
                    int(page.rows["tokens"][position, PARTS.index("answer")]),
                    OUTCOMES[outcomes[position]],
                )
            )
        self.latest_long = heapq.nlargest(_EXAMPLES, self.latest_long)

    def crowded_out(self) -> list[str]:
        """The commonest workloads, if rare ones that came earlier left no room for one with 1% of the records."""
        responses = sum(totals.responses for totals in self.cells.values())
        common = self._popularity.most_common(MAX_WORKLOADS - len(OBSERVED_WORKLOADS))
        rarest_named = min(self._popularity[name] for name in self._named - set(OBSERVED_WORKLOADS) or [OTHER])
        deserving = max(responses / 100, 2 * rarest_named, 2)
        unfair = any(name not in self._named and count >= deserving for name, count in common)
        return [name for name, _ in common] if unfair else []


def _run_starts(ordered: Ints) -> Ints:
    return np.flatnonzero(np.diff(ordered, prepend=-1))


def tally(reader: Reader, progress: Progress = lambda share: None) -> Tally:
    def read(workloads: Iterable[str]) -> Tally:
        result = Tally(reader.seconds, workloads)
        for page in reader.pages(progress):
            result.add(page)
        return result

    result = read(())
    if workloads := result.crowded_out():  # a second reading keeps every total exact
        result = read(workloads)
    for tenant, time, records in reader.lost():
        before, first, last = result.lost.get(tenant, (0, time, time))
        result.lost[tenant] = before + records, min(first, time), max(last, time)
    return result
