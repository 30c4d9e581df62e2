"""The one way in which records are added up.

A page of records becomes `Totals`, which have a row for each set of labels. Maintenance stores such totals for each
hour and day. An `Aggregate` adds pages and stored totals alike into the sums that a report is made from.
"""

import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Floats, Ints, Mask
from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, FATES, LEVEL, PARTS, SURPRISAL_EDGES, TESTS
from dandyroll_gateway.ledger import causes
from dandyroll_gateway.ledger.causes import ALPHA, OUTCOMES, UNMARKED, visible
from dandyroll_gateway.ledger.record import (
    ENTROPIES,
    FIELD,
    SCHEMES,
    STATUSES,
    Labels,
    Page,
    decode_labels,
    stored_workload,
)
from dandyroll_gateway.ledger.selection import Selection
from dandyroll_policies.decision import WARNING_LABELS, Warnings

LONG = 200
"""Tokens of the answer, above which the EU code of practice asks for a watermark."""

COOL = 0.5
"""A temperature under this one costs much of the mark."""

RESPONSE_NATS_EDGES = (1, 2, 5, 10, 20, 50, 100)

OBSTACLES = ("temperature_zero", "short", "predictable")
"""What would keep an unmarked response from being traced, if it were marked."""

EXAMPLES = 10
"""How many of the latest long, unmarked responses are kept."""

MAX_STORED_LABELS = 1000
"""Clients choose workloads. A period with more sets of labels than this gets no stored totals."""

MAX_WORKLOADS, OTHER = 40, "(other)"
"""A report names this many workloads, and adds up the rest under one name."""

MAX_PERIODS = 48

_PERIODS = (10, 30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 2 * 86_400)
_GUESSED_WORKLOADS = ("prose", "code", "json", "tool_call")
_POPULAR = 1000

_ENTROPY = np.dtype(
    [
        ("responses", "f8"),
        ("tokens", "f8"),
        ("nats", "f8"),
        ("surprisals", "f8", len(SURPRISAL_EDGES) + 1),
        ("response_nats", "f8", len(RESPONSE_NATS_EDGES) + 1),
    ]
)
_SURFACE = (1 + len(CHECKPOINTS), len(TESTS), len(CANDIDATES))

COLUMNS = np.dtype(
    [
        ("statuses", "f8", len(STATUSES)),
        ("status_tokens", "f8", len(STATUSES)),
        ("outcomes", "f8", len(OUTCOMES)),
        ("outcome_tokens", "f8", len(OUTCOMES)),
        ("long", "f8", len(OUTCOMES)),
        ("matchable", "f8", len(OUTCOMES)),
        ("long_weak", "f8"),
        ("missing_odds", "f8"),  # how many times likelier each `missing` response is without the mark
        ("warnings", "f8", len(Warnings)),
        ("incomplete", "f8"),
        ("estimated", "f8"),
        ("scored", "f8"),
        ("usage", "f8", 3),  # requests, their prompt tokens and their completion tokens
        ("nats", "f8"),  # not of skewed records
        # Of the responses that had the mark applied: `marked` and `weak`.
        ("fates", "f8", len(FATES)),
        ("skewed", "f8"),
        ("cool", "f8", 2),  # all, and the detectable ones
        ("with_scorer", "f8", OUTCOMES.index("unchecked")),  # expected finds, by outcome
        ("short_evidence", "f8", 2),  # the scored tokens and the nats of the `short` ones
        # Of those of them whose entropy is not skewed.
        ("entropy", _ENTROPY),
        ("reached", "f8", _SURFACE[0]),  # the whole response, then each checkpoint
        ("detected", "f8", _SURFACE),
        ("forecast", "f8", _SURFACE),
        # Of unmarked responses: expected finds from the text alone and with a scorer, by outcome.
        ("if_marked", "f8", (len(UNMARKED), 2)),
        ("if_near_ties", "f8", (len(UNMARKED), len(causes.NEAR_TIES_NATS), 2)),  # of the greedy ones
        # Of the `off` ones for which a forecast can be made.
        ("obstacles", "f8", len(OBSTACLES)),
        ("off_entropy", _ENTROPY),
    ]
)
"""What is summed. All are doubles, so that they add as one vector. Counts are exact up to 2**53."""

_EXAMPLE = np.dtype([("field", f"V{FIELD.itemsize}"), ("label_id", "<u4"), ("tokens", "<u4"), ("outcome", "u1")])
_FITS = causes.NEAR_TIES_NATS, causes.SCORE_PER_NAT, causes.SCORER_FIT, causes.SCORER_FORECAST_FIT
LAYOUT = zlib.crc32(repr((COLUMNS.descr, _EXAMPLE.descr, ALPHA, _FITS)).encode())
"""It changes whenever stored totals would."""

_ALL, _ANSWER = PARTS.index("all"), PARTS.index("answer")
_DETECTABLE, _SHORT, _OFF, _MISSING = (OUTCOMES.index(name) for name in ("detectable", "short", "off", "missing"))
_WEAK = STATUSES.index("weak")
_ODDS = np.expm1(np.arange(256))
_NEEDED_EVIDENCE = np.log10(np.array(CANDIDATES) / LEVEL).round(6).tolist()


class _StoredTotals(msgspec.Struct, array_like=True):
    layout: int
    labels: list[Labels]
    figures: bytes
    examples: bytes


class Totals(NamedTuple):
    """Records of one tenant added up, with a row for each set of labels and period."""

    labels: list[Labels]
    label_ids: Ints
    periods: Ints
    vectors: Floats
    """The COLUMNS."""
    times: Floats
    """The first record's, the first `missing` one's, and the last of each negated, so that `min` joins them all."""
    examples: NDArray[np.void]
    """The latest long, unmarked responses under each set of labels."""

    @staticmethod
    def of(page: Page) -> "Totals":
        """The totals of a page that is not empty, as one period."""
        return _sum_page(page, *_labels_of(page), np.zeros(len(page.rows), np.int64), ALPHA)

    @staticmethod
    def merge(parts: "Sequence[Totals]") -> "Totals":
        """One or more totals added up, as one period."""
        labels, new_ids = _distinct([one for part in parts for one in part.labels])
        own_ids = np.split(new_ids, np.cumsum([len(part.labels) for part in parts[:-1]], dtype=int))
        label_ids = np.concatenate([ids[part.label_ids] for ids, part in zip(own_ids, parts, strict=True)])
        examples = np.concatenate([part.examples for part in parts])
        examples["label_id"] = np.concatenate(
            [ids[part.examples["label_id"]] for ids, part in zip(own_ids, parts, strict=True)]
        )
        order = np.argsort(label_ids, kind="stable")
        vectors, times = (
            np.concatenate([part.vectors for part in parts]),
            np.concatenate([part.times for part in parts]),
        )
        joined = Totals(labels, label_ids[order], np.zeros_like(order), vectors[order], times[order], examples)
        return joined._fold(joined.label_ids)

    def encode(self) -> bytes | None:
        """None if there are too many labels to be worth storing."""
        if len(self.labels) > MAX_STORED_LABELS:
            return None
        figures = np.hstack((self.times, self.vectors)).astype("<f8").T  # by column, which compresses better
        return msgspec.msgpack.encode(_StoredTotals(LAYOUT, self.labels, figures.tobytes(), self.examples.tobytes()))

    @staticmethod
    def decode(content: bytes | None) -> "Totals | None":
        """None if another version laid them out otherwise. They must then be made anew from the records."""
        if content is None or (stored := msgspec.msgpack.decode(content, type=_StoredTotals)).layout != LAYOUT:
            return None
        rows = np.arange(len(stored.labels))
        figures = np.frombuffer(stored.figures, "<f8").reshape(-1, len(rows)).T
        examples = np.frombuffer(stored.examples, _EXAMPLE)
        return Totals(stored.labels, rows, np.zeros_like(rows), figures[:, 4:].copy(), figures[:, :4], examples)

    @property
    def columns(self) -> NDArray[np.void]:
        return self.vectors.view(COLUMNS)[:, 0]

    @property
    def statuses(self) -> Counter[str]:
        return +Counter[str](dict(zip(STATUSES, map(int, self.columns["statuses"].sum(axis=0)), strict=True)))

    @property
    def records(self) -> int:
        return self.statuses.total()

    def may_hold(self, selection: Selection) -> bool:
        """False if none of the records can be selected, so that a list need not read them."""
        rows = np.all(list(_upper_bounds(selection, self.columns)), axis=0)
        return any(map(selection.has_labels, compress(self.labels, rows.tolist())))

    def _fold(self, groups: Ints) -> "Totals":
        """Joins the rows of each group. The groups are in order."""
        starts = _run_starts(groups)
        examples = self.examples[np.lexsort((_names(self.examples), self.examples["label_id"]))]
        ends = np.searchsorted(examples["label_id"], examples["label_id"], side="right")
        return Totals(
            self.labels,
            self.label_ids[starts],
            self.periods[starts],
            np.add.reduceat(self.vectors, starts),
            np.minimum.reduceat(self.times, starts),
            examples[ends - np.arange(len(examples)) <= EXAMPLES],
        )


class Sum:
    """The COLUMNS of some records, by name, and the times of the first and the last."""

    __slots__ = ("times", "vector")

    def __init__(self, parts: Iterable["Sum"] = ()) -> None:
        self.vector, self.times = np.zeros(COLUMNS.itemsize // 8), [np.inf] * 4
        for part in parts:
            self.add(part.vector, part.times)

    def add(self, vector: Floats, times: list[float]) -> None:
        self.vector += vector
        own = self.times
        if times[0] < own[0] or times[1] < own[1] or times[3] < own[3]:  # rare, since records come oldest first
            own[:] = map(min, own, times)
        elif times[2] < own[2]:
            own[2] = times[2]

    def __getitem__(self, column: str) -> Any:
        return self.vector.view(COLUMNS)[0][column]

    def counts(self, column: str, names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, map(int, self[column]), strict=True))

    @property
    def responses(self) -> int:
        return int(self["statuses"].sum())

    @property
    def applied(self) -> int:
        """Responses that had the mark applied."""
        return int(self["statuses"][: _WEAK + 1].sum())

    @property
    def span(self) -> tuple[float, float]:
        return self.times[0], -self.times[2]

    @property
    def missing_span(self) -> tuple[float, float]:
        """The times of the first and the last `missing` record."""
        return self.times[1], -self.times[3]


class Group(NamedTuple):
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
    group: Group
    tokens: int
    outcome: str


class Aggregate:
    """The sums behind one report. Their number does not grow with the number of records."""

    def __init__(self, selection: Selection, period: int, workloads: Iterable[str] = ()) -> None:
        """A period lasts `period` seconds. The `workloads` are sure of a name; others get one while any are left."""
        self.selection, self.period = selection, period
        self.groups: dict[Group, Sum] = defaultdict(Sum)
        self.keys: dict[KeyUse, Sum] = defaultdict(Sum)
        self.backends: dict[tuple[str, int], Sum] = defaultdict(Sum)
        """By backend and period, counted from 1970."""
        self.usage: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(3))
        """By tenant and caller."""
        self.latest_long: list[LongResponse] = []
        self._named = {*_GUESSED_WORKLOADS, *workloads}
        self._popularity: Counter[str] = Counter()

    def add_page(self, page: Page) -> None:
        """The page holds selected records only, and at least one."""
        labels, label_ids = _labels_of(page)
        labels, new_ids = _distinct(self._with_bounded_workloads(labels, np.bincount(label_ids)))
        periods = page.fields["milliseconds"].astype(np.int64) // (1000 * self.period)
        self._add(page.tenant, _sum_page(page, labels, new_ids[label_ids], periods, self.selection.alpha))

    def takes_totals(self, seconds: int) -> bool:
        """Whether totals of that many seconds can stand in for their records."""
        may_be_cut = any(stored_workload(label, 1) != label for label in self.selection.workloads)
        return not self.period % seconds and self.selection.by_labels_alone and not may_be_cut

    def add_totals(self, tenant: str, totals: Totals, start: int, seconds: int) -> bool:
        """Adds the totals of an hour or a day that lies in the range. False if its records must be read instead."""
        if not self.takes_totals(seconds):
            return False
        wanted = np.array([self.selection.has_labels(labels) for labels in totals.labels])
        rows = np.flatnonzero(wanted)
        labels = self._with_bounded_workloads(totals.labels, totals.columns["statuses"].sum(axis=1) * wanted)
        periods, examples = (
            np.full(len(rows), start // self.period),
            totals.examples[wanted[totals.examples["label_id"]]],
        )
        self._add(tenant, Totals(labels, rows, periods, totals.vectors[rows], totals.times[rows], examples))
        return True

    def _add(self, tenant: str, totals: Totals) -> None:
        rows = totals.label_ids.tolist(), totals.periods.tolist(), totals.vectors, totals.times.tolist()
        for label_id, period, vector, times, usage in zip(*rows, totals.columns["usage"], strict=True):
            labels = totals.labels[label_id]
            self.groups[Group(tenant, labels.model, labels.workload)].add(vector, times)
            self.backends[labels.backend, period].add(vector, times)
            self.usage[tenant, labels.caller] += usage
            if labels.key is not None:
                self.keys[KeyUse(tenant, labels.model, labels.key, SCHEMES[labels.scheme])].add(vector, times)
        latest = totals.examples[np.argsort(_names(totals.examples))[-EXAMPLES:]]
        for field, label_id, tokens, outcome in latest.tolist():
            group = Group(tenant, totals.labels[label_id].model, totals.labels[label_id].workload)
            self.latest_long.append(LongResponse(field, group, tokens, OUTCOMES[outcome]))
        self.latest_long = heapq.nlargest(EXAMPLES, self.latest_long)

    def _with_bounded_workloads(self, labels: list[Labels], counts: NDArray[Any]) -> list[Labels]:
        """Puts OTHER in place of the workloads for which no name is left. `counts` are the records under each."""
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

    def crowded_out(self) -> list[str]:
        """The commonest workloads, if rare ones that came earlier left no name for one with 1% of the records."""
        responses = sum(group.responses for group in self.groups.values())
        common = self._popularity.most_common(MAX_WORKLOADS - len(_GUESSED_WORKLOADS))
        rarest_named = min(self._popularity[name] for name in self._named - set(_GUESSED_WORKLOADS) or [OTHER])
        deserving = max(responses / 100, 2 * rarest_named, 2)
        unfair = any(name not in self._named and count >= deserving for name, count in common)
        return [name for name, _ in common] if unfair else []


def aggregate(selection: Selection, period: int, read: Callable[[Aggregate], object]) -> Aggregate:
    """`read` adds the selected records. It is called a second time if rare workloads crowded out a common one."""
    read(result := Aggregate(selection, period))
    if workloads := result.crowded_out():
        read(result := Aggregate(selection, period, workloads))
    return result


def period_for(seconds: float) -> int:
    """The length of a period, in a report whose records span that many seconds."""
    weeks = 604_800 * int(seconds // (604_800 * MAX_PERIODS) + 1)
    return next((period for period in _PERIODS if seconds <= period * MAX_PERIODS), weeks)


def _labels_of(page: Page) -> tuple[list[Labels], Ints]:
    """The labels in use, and each record's position among them."""
    used = np.flatnonzero(np.bincount(page.label_ids))
    labels, new_ids = _distinct([decode_labels(page.labels[index]) for index in used.tolist()])
    positions = np.zeros(len(page.labels), np.int64)
    positions[used] = new_ids
    return labels, positions[page.label_ids]


def _distinct(labels: Sequence[Labels]) -> tuple[list[Labels], Ints]:
    ids: dict[Labels, int] = {}
    positions = np.array([ids.setdefault(one, len(ids)) for one in labels], np.int64)
    return list(ids), positions


def _names(examples: NDArray[np.void]) -> NDArray[np.bytes_]:
    return examples["field"].view(f"S{FIELD.itemsize}")


def _run_starts(ordered: Ints) -> Ints:
    return np.flatnonzero(np.diff(ordered, prepend=-1))


def _is_long(rows: NDArray[np.void]) -> Mask:
    return np.asarray(rows["tokens"][:, _ANSWER] > LONG)


def _sum_page(page: Page, labels: list[Labels], label_ids: Ints, periods: Ints, alpha: float) -> Totals:
    """Sorts the records into runs that share labels, period, status, outcome and skew, and sums each run."""
    outcomes, groups = causes.outcomes_of(page.rows, alpha), label_ids * (np.ptp(periods) + 1) + periods - periods.min()
    kinds = ((groups * len(STATUSES) + page.rows["status"]) * len(OUTCOMES) + outcomes) * 2 + causes.is_skewed(
        page.rows
    )
    order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max())), kind="stable")  # small types sort by radix
    starts, seconds = _run_starts(kinds[order]), page.fields["milliseconds"][order] / 1000
    heads = order[starts]
    runs = _Runs(page.rows.take(order), starts, outcomes[heads])
    vectors = runs.sums(page.fields["choice"][order] == 0, alpha).view(np.float64).reshape(len(starts), -1)
    times = np.minimum.reduceat(np.stack((seconds, -seconds)), starts, axis=1).T.repeat(2, axis=1)
    times[outcomes[heads] != _MISSING, 1::2] = np.inf

    positions = np.flatnonzero(_is_long(page.rows) & (outcomes >= _OFF))
    examples = np.zeros(len(positions), _EXAMPLE)
    examples["field"], examples["label_id"] = page.fields[positions].view(_EXAMPLE["field"]), label_ids[positions]
    examples["tokens"], examples["outcome"] = page.rows["tokens"][positions, _ANSWER], outcomes[positions]
    return Totals(labels, label_ids[heads], periods[heads], vectors, times, examples)._fold(groups[heads])


class _Runs:
    """Records in runs that share status, outcome and skew, so that these are looked at once for each run."""

    def __init__(self, rows: NDArray[np.void], starts: Ints, outcomes: Ints) -> None:
        self.rows, self.starts, self.outcomes = rows, starts, outcomes
        self.lengths = np.diff(starts, append=len(rows))

    def total(self, values: NDArray[Any], dtype: type = np.float64) -> NDArray[Any]:
        flat = np.add.reduceat(values.reshape(len(self.rows), -1), self.starts, dtype=dtype)  # short axes are slow
        return flat.reshape(len(self.starts), *values.shape[1:])

    def count(self, flags: NDArray[Any]) -> NDArray[Any]:
        return self.total(flags, np.uint32)

    def only(self, wanted: Mask) -> "_Runs":
        lengths = self.lengths[wanted]
        return _Runs(self.rows.compress(wanted.repeat(self.lengths)), lengths.cumsum() - lengths, self.outcomes[wanted])

    def sums(self, first_choices: Mask, alpha: float) -> NDArray[np.void]:
        """The COLUMNS of each run."""
        rows, lengths, outcome, total, count = self.rows, self.lengths, self.outcomes, self.total, self.count
        sums, runs = np.zeros(len(lengths), COLUMNS), np.arange(len(lengths))
        status, skewed = rows["status"][self.starts], causes.is_skewed(rows[self.starts])
        tokens, long, warnings = total(rows["tokens"][:, _ALL]), count(_is_long(rows)), rows["warnings"].copy()

        sums["statuses"][runs, status] = sums["outcomes"][runs, outcome] = lengths
        sums["status_tokens"][runs, status] = sums["outcome_tokens"][runs, outcome] = tokens
        sums["long"][runs, outcome], sums["long_weak"] = long, long * (status == _WEAK)
        sums["matchable"][runs, outcome] = count(rows["fingerprinted"]) * (outcome != _DETECTABLE)
        sums["missing_odds"] = total(_ODDS[rows["missing_nats"]]) * (outcome == _MISSING)
        sums["warnings"] = np.transpose([count(warnings & flag.value > 0) for flag in Warnings])
        sums["incomplete"] = lengths - count(rows["complete"])
        sums["estimated"] = count(rows["entropy"] != ENTROPIES.index("exact"))
        sums["scored"], sums["nats"] = total(rows["scored"][:, _ALL]), total(rows["nats"][:, _ALL]) * ~skewed
        usage = (np.maximum(rows[name], 0) * first_choices for name in ("prompt_tokens", "completion_tokens"))
        sums["usage"] = np.transpose([total(counts) for counts in (first_choices, *usage)])

        applied, cool = status <= _WEAK, count(rows["sampling"][:, 0] < COOL)
        sums["fates"][applied], sums["skewed"] = total(rows["fates"])[applied], lengths * (applied & skewed)
        sums["cool"] = np.transpose([cool * applied, cool * (outcome == _DETECTABLE)])
        sums["with_scorer"][:, _DETECTABLE] = sums["outcomes"][:, _DETECTABLE]
        if (faint := applied & (outcome != _DETECTABLE)).any():
            own = self.only(faint)
            sums["with_scorer"][faint, own.outcomes] = own.total(causes.chance_with_scorer(own.rows, alpha))
            evidence = np.transpose([own.total(visible(own.rows, name)) for name in ("scored", "nats")])
            sums["short_evidence"][faint] = evidence * (own.outcomes == _SHORT)[:, None]
        measured = applied & ~skewed
        for name, column in {"entropy": self._entropy(), **self._surface()}.items():
            sums[name][measured] = column[measured]
        if (unmarked := outcome >= _OFF).any():
            for name, column in self.only(unmarked)._forecasts(alpha).items():
                sums[name][unmarked] = column
        return sums

    def _entropy(self, counted: Mask | None = None) -> NDArray[np.void]:
        """Of the records that are `counted`, or of all."""
        rows, entropy = self.rows, np.zeros(len(self.starts), _ENTROPY)
        tokens, nats, surprisals = rows["tokens"][:, _ALL], rows["nats"][:, _ALL].copy(), rows["histogram"]
        if counted is not None:
            tokens, nats, surprisals = tokens * counted, nats * counted, surprisals * counted[:, None]
        responses = entropy["responses"] = self.lengths if counted is None else self.count(counted)
        entropy["tokens"], entropy["nats"], entropy["surprisals"] = map(self.total, (tokens, nats, surprisals))
        at_least = [responses, *(self.count(nats >= edge) for edge in RESPONSE_NATS_EDGES), 0 * self.lengths]
        entropy["response_nats"] = -np.diff(at_least, axis=0).T
        return entropy

    def _surface(self) -> dict[str, NDArray[Any]]:
        """Detections and their forecasts against length. An answer that ends before a checkpoint has neither there."""
        rows, scored = self.rows, self.rows["scored"][:, _ANSWER].copy()
        # Half floats compare slowly, but their bits as integers keep the order that matters here.
        whole, checkpoints = rows["evidence"][:, _ALL].T.copy(), rows["checkpoint_evidence"].view(np.int16).T.copy()
        detected = []
        for needed in _NEEDED_EVIDENCE:
            passed = (whole >= needed)[:, None], checkpoints >= np.float16(needed).view(np.int16)
            detected.append(np.add.reduceat(np.concatenate(passed, axis=1), self.starts, axis=-1, dtype=np.uint32).T)
        return {
            "reached": np.transpose([self.lengths, *(self.count(scored >= length) for length in CHECKPOINTS)]),
            "detected": np.stack(detected, axis=-1),
            "forecast": np.delete(self.count(rows["forecasts"]), _ANSWER, axis=1) / 255,
        }

    def _forecasts(self, alpha: float) -> dict[str, NDArray[Any]]:
        """What marking would give these runs, which are all unmarked."""
        scored, nats, greedy = visible(self.rows, "scored"), visible(self.rows, "nats"), causes.is_greedy(self.rows)
        free = ~greedy & ~causes.has_unknown_entropy(self.rows)
        chances = causes.chances_if_marked(scored, nats.clip(0), alpha) * free
        tied = [causes.chances_if_marked(scored, each * scored, alpha) * greedy for each in causes.NEAR_TIES_NATS]
        lost, short = (1 - chances[0]) * free, scored < causes.SHORT
        own_outcome, off = np.eye(len(UNMARKED))[self.outcomes - _OFF], self.outcomes == _OFF
        return {
            "if_marked": own_outcome[:, :, None] * self.total(chances.T)[:, None],
            "if_near_ties": own_outcome[:, :, None, None] * self.total(np.array(tied).transpose(2, 0, 1))[:, None],
            "obstacles": self.total(np.transpose([greedy, lost * short, lost * ~short])) * off[:, None],
            "off_entropy": self._entropy((greedy | free) & off.repeat(self.lengths)),
        }


def _upper_bounds(selection: Selection, columns: NDArray[np.void]) -> Iterator[Floats]:
    """Bounds on the number of selected records in each row of totals."""

    def among(column: str, known: Sequence[str], wanted: Sequence[str]) -> Floats:
        return np.asarray(columns[column][:, [known.index(name) for name in wanted or known]].sum(axis=1))

    only_long = (selection.min_tokens or 0) > LONG
    yield among("long" if only_long else "outcomes", OUTCOMES, selection.causes if selection.alpha == ALPHA else ())
    yield among("statuses", STATUSES, selection.statuses)
    if selection.warnings:
        yield among("warnings", WARNING_LABELS, selection.warnings)
    if selection.complete is False:
        yield columns["incomplete"]
    if selection.entropies and "exact" not in selection.entropies:
        yield columns["estimated"]
    if selection.entropies == ("skewed",) and set(selection.statuses or STATUSES) <= {"marked", "weak"}:
        yield columns["skewed"]
