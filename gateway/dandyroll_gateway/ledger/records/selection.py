"""The filter that says which records are asked for."""

import math
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Mask
from dandyroll_engine.summary import PARTS
from dandyroll_gateway.ledger.records import record
from dandyroll_gateway.ledger.records.causes import ALPHA, OUTCOMES, outcomes_of
from dandyroll_gateway.ledger.records.record import ENTROPIES, STATUSES, VERSION, Labels, Page
from dandyroll_policies.decision import Warnings

_LABELS = {"models", "keys", "workloads", "backends", "callers"}


class Selection(NamedTuple):
    """A record is selected if it passes every filter that is set. Times are Unix times, and `until` is outside."""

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
    """`min_tokens` and `max_tokens` count the tokens of the answer."""
    alpha: float = ALPHA
    """The false-positive rate, which tells the causes `detectable`, `short` and `predictable` apart."""

    @property
    def filters(self) -> set[str]:
        """The names of the fields that are set."""
        return {name for name, default in self._field_defaults.items() if getattr(self, name) != default}

    @property
    def beyond_labels(self) -> set[str]:
        """The filters that cannot be applied to stored totals by choosing among their rows."""
        beyond = self.filters - _LABELS - {"tenants", "since", "until"}
        may_be_cut = any(record.stored_workload(name, 1) != name for name in self.workloads)  # totals have no version
        return beyond | {"workloads"} if may_be_cut else beyond

    def has_labels(self, labels: Labels, version: int = VERSION) -> bool:
        """Return whether these labels are selected. Long names are cut when stored, so the wanted ones are too."""
        wanted_and_found = (
            ([record.stored_model(name) for name in self.models], labels.model),
            ([record.stored_workload(name, version) for name in self.workloads], labels.workload),
            ([record.stored_backend(name) for name in self.backends], labels.backend),
            (self.keys, labels.key),
            (self.callers, labels.caller),
        )
        return all(not wanted or found in wanted for wanted, found in wanted_and_found)

    def among(self, page: Page) -> Mask:
        """Return which of the page's records are selected. The tenant is not looked at."""
        rows, times = page.rows, page.fields["milliseconds"] / 1000
        wanted: Mask = (times >= self.since) & (times < self.until)
        if self.filters & _LABELS:
            kinds, kind_ids = np.unique(page.label_ids * 256 + rows["version"], return_inverse=True)
            found = [self.has_labels(record.decode_labels(page.labels[kind // 256]), kind % 256) for kind in kinds]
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
        if self.max_tokens is not None:
            wanted &= tokens <= self.max_tokens
        return wanted & (tokens >= (self.min_tokens or 0))

    def overlaps(self, start: float, seconds: float) -> bool:
        return start < self.until and start + seconds > self.since

    def includes(self, start: float, seconds: float) -> bool:
        return self.since <= start and start + seconds <= self.until


EVERYTHING = Selection()
