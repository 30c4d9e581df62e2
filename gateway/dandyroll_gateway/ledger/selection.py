"""Which records are asked for."""

import math
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Mask
from dandyroll_engine.summary import PARTS
from dandyroll_gateway.ledger.causes import ALPHA, OUTCOMES, outcomes_of
from dandyroll_gateway.ledger.record import (
    ENTROPIES,
    STATUSES,
    VERSION,
    Labels,
    Page,
    decode_labels,
    stored_backend,
    stored_model,
    stored_workload,
)
from dandyroll_policies.decision import Warnings


class Selection(NamedTuple):
    """An empty tuple selects all. Times are Unix times; `until` itself is outside."""

    tenants: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    since: float = 0
    until: float = math.inf
    backends: tuple[str, ...] = ()
    callers: tuple[str, ...] = ()
    statuses: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    entropies: tuple[str, ...] = ()
    pseudonyms: tuple[str, ...] = ()
    complete: bool | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    """Both count the tokens of the answer."""
    alpha: float = ALPHA
    """It tells the causes `detectable`, `short` and `predictable` apart."""

    @property
    def by_labels_alone(self) -> bool:
        """Whether it asks only for labels and times, so that totals can stand in for records."""
        return self[self._fields.index("statuses") :] == EVERYTHING[self._fields.index("statuses") :]

    def has_labels(self, labels: Labels, version: int = VERSION) -> bool:
        """Whether these labels are selected. Long names are cut when stored, so the wanted ones are cut alike."""
        wanted_and_found = (
            ([stored_model(name) for name in self.models], labels.model),
            ([stored_workload(name, version) for name in self.workloads], labels.workload),
            ([stored_backend(name) for name in self.backends], labels.backend),
            (self.keys, labels.key),
            (self.callers, labels.caller),
        )
        return all(not wanted or found in wanted for wanted, found in wanted_and_found)

    def among(self, page: Page) -> Mask:
        rows, times = page.rows, page.fields["milliseconds"] / 1000
        wanted: Mask = (times >= self.since) & (times < self.until)
        if self.models or self.workloads or self.backends or self.keys or self.callers:
            kinds, kind_ids = np.unique(page.label_ids * 256 + rows["version"], return_inverse=True)
            found = [self.has_labels(decode_labels(page.labels[kind // 256]), kind % 256) for kind in kinds.tolist()]
            wanted &= np.array(found, bool)[kind_ids]
        for names, known, column in ((self.statuses, STATUSES, "status"), (self.entropies, ENTROPIES, "entropy")):
            if names:
                wanted &= np.isin(rows[column], [index for index, name in enumerate(known) if name in names])
        if self.causes:
            wanted &= np.isin(outcomes_of(rows, self.alpha), [OUTCOMES.index(cause) for cause in self.causes])
        if self.warnings:
            wanted &= rows["warnings"] & sum(one.value for one in Warnings if one.labels[0] in self.warnings) > 0
        if self.pseudonyms:
            wanted &= np.isin(rows["user"], np.array([int(digits, 16) for digits in self.pseudonyms], np.uint64))
        if self.complete is not None:
            wanted &= rows["complete"] == self.complete
        tokens = rows["tokens"][:, PARTS.index("answer")]
        wanted &= (tokens >= (self.min_tokens or 0)) & (
            tokens <= (math.inf if self.max_tokens is None else self.max_tokens)
        )
        return wanted

    def overlaps(self, start: float, seconds: float) -> bool:
        return start < self.until and start + seconds > self.since

    def includes(self, start: float, seconds: float) -> bool:
        return self.since <= start and start + seconds <= self.until


EVERYTHING = Selection()
