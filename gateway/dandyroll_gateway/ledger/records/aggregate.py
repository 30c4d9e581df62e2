"""The one way in which records are added up.

A page of records becomes `Totals`, which have a row for each set of labels. Maintenance stores such totals for each
hour and day. An `Aggregate` adds pages and stored totals alike into the few `Sum`s that a report is made from.
"""

import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dandyroll_engine.arrays import Floats, Ints, Mask
from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, FATES, LEVEL, PARTS, SURPRISAL_EDGES, TESTS
from dandyroll_gateway.ledger.records import causes
from dandyroll_gateway.ledger.records.causes import ALPHA, OUTCOMES, UNMARKED, visible
from dandyroll_gateway.ledger.records.record import ENTROPIES, FIELD, SCHEMES, STATUSES, Labels, Page, decode_labels
from dandyroll_gateway.ledger.records.selection import Selection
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

ALL_TIME = 86_400 * 10**6
"""The length in seconds of a period that holds every record."""

_GUESSED_WORKLOADS = {"prose", "code", "json", "tool_call"}
_MOST_RANKED = 1000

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
        ("nats", "f8"),  # of the records whose entropy is not skewed
        # Of the responses that had the mark applied: `marked` and `weak`.
        ("fates", "f8", len(FATES)),
        ("skewed", "f8"),
        ("cool", "f8", 2),  # those with a temperature under COOL, and the detectable ones among them
        ("with_scorer", "f8", OUTCOMES.index("unchecked")),  # expected finds, by outcome
        ("short_evidence", "f8", 2),  # the scored tokens and the nats of the `short` ones
        # Of the `marked` and `weak` responses whose entropy is not skewed.
        ("entropy", _ENTROPY),
        ("reached", "f8", _SURFACE[0]),  # the whole response, then each checkpoint
        ("detected", "f8", _SURFACE),
        ("forecast", "f8", _SURFACE),
        # Of unmarked responses: expected finds from the text alone and with a scorer, by outcome.
        ("if_marked", "f8", (len(UNMARKED), 2)),
        ("if_near_ties", "f8", (len(UNMARKED), len(causes.NEAR_TIES_NATS), 2)),  # of the greedy ones
        # Of the `off` responses for which a forecast can be made.
        ("obstacles", "f8", len(OBSTACLES)),
        ("off_entropy", _ENTROPY),
    ]
)
"""The figures that are summed. All are doubles, so that they add as one vector. Counts are exact up to 2**53."""

_EXAMPLE = np.dtype([("field", f"V{FIELD.itemsize}"), ("label_id", "<u4"), ("tokens", "<u4"), ("outcome", "u1")])
_FITS = causes.NEAR_TIES_NATS, causes.SCORE_PER_NAT, causes.SCORER_FIT, causes.SCORER_FORECAST_FIT
LAYOUT = zlib.crc32(repr((COLUMNS.descr, _EXAMPLE.descr, ALPHA, _FITS)).encode())
"""A checksum that changes whenever stored totals would, so that another version's totals are not used."""

_ALL, _ANSWER = PARTS.index("all"), PARTS.index("answer")
_DETECTABLE, _SHORT, _OFF, _MISSING = (OUTCOMES.index(name) for name in ("detectable", "short", "off", "missing"))
_WEAK = STATUSES.index("weak")
_NEEDED_EVIDENCE = np.log10(np.array(CANDIDATES) / LEVEL).round(6).tolist()


class _StoredTotals(msgspec.Struct, array_like=True):
    layout: int
    labels: list[Labels]
    figures: bytes
    examples: bytes


class Totals(NamedTuple):
    """Records of one tenant added up, with a row for each set of labels and period."""

    labels: list[Labels]
    vectors: Floats
    """Each row's COLUMNS."""
    times: Floats
    """Each row's first record and first `missing` one, then the last of each, negated so that `min` joins all four."""
    examples: NDArray[np.void]
    """The latest long, unmarked responses of each row. Their `label_id` is the row's number."""

    @staticmethod
    def of(page: Page, period: int = ALL_TIME, alpha: float = ALPHA) -> "Totals":
        """Add up a page that is not empty. It is sorted into runs of like records, and each run is summed at once."""
        outcomes, periods = causes.outcomes_of(page.rows, alpha), page.fields["milliseconds"] // (1000 * period)
        traits = page.label_ids, periods - periods.min(), page.rows["status"], outcomes, causes.is_skewed(page.rows)
        kinds = np.ravel_multi_index(traits, [int(trait.max()) + 1 for trait in traits])
        order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max())), kind="stable")  # small types sort by radix
        page, outcomes, periods, starts = page.take(order), outcomes[order], periods[order], _run_starts(kinds[order])

        labels = [decode_labels(page.labels[index]) for index in page.label_ids[starts].tolist()]
        sums = _Runs(page.rows, starts, outcomes[starts]).sums(page.fields["choice"] == 0, alpha)
        seconds = page.fields["milliseconds"] / 1000
        times = np.minimum.reduceat(np.stack((seconds, -seconds)), starts, axis=1).T.repeat(2, axis=1)
        times[outcomes[starts] != _MISSING, 1::2] = np.inf

        long = np.flatnonzero(_is_long(page.rows) & (outcomes >= _OFF))
        examples = np.zeros(len(long), _EXAMPLE)
        examples["field"], examples["outcome"] = page.fields[long].view(_EXAMPLE["field"]), outcomes[long]
        examples["label_id"] = np.searchsorted(starts, long, side="right") - 1
        examples["tokens"] = page.rows["tokens"][long, _ANSWER]
        by_run = Totals(labels, sums.view(np.float64).reshape(len(starts), -1), times, examples)
        return by_run._joined(zip(labels, periods[starts].tolist(), strict=True))

    @staticmethod
    def merge(parts: "Sequence[Totals]") -> "Totals":
        """Add up one or more totals, as one period."""
        labels = [labels for part in parts for labels in part.labels]
        vectors, times = np.vstack([part.vectors for part in parts]), np.vstack([part.times for part in parts])
        examples = np.concatenate([part.examples for part in parts])
        first_rows = np.cumsum([0, *(len(part.labels) for part in parts[:-1])], dtype=np.uint32)
        examples["label_id"] += first_rows.repeat([len(part.examples) for part in parts])
        return Totals(labels, vectors, times, examples)._joined(labels)

    def _joined(self, keys: Iterable[Hashable]) -> "Totals":
        """Join the rows that have the same key."""
        new_rows = _numbered(keys)
        order = np.argsort(new_rows, kind="stable")
        starts = _run_starts(new_rows[order])
        examples = self.examples[np.lexsort((_names(self.examples), new_rows[self.examples["label_id"]]))]
        examples["label_id"] = new_rows[examples["label_id"]]
        ends = np.searchsorted(examples["label_id"], examples["label_id"], side="right")
        return Totals(
            [self.labels[row] for row in order[starts].tolist()],
            np.add.reduceat(self.vectors[order], starts),
            np.minimum.reduceat(self.times[order], starts),
            examples[ends - np.arange(len(examples)) <= EXAMPLES],
        )

    def encode(self) -> bytes | None:
        """Return the stored form, or None if there are too many labels to be worth storing."""
        if len(self.labels) > MAX_STORED_LABELS:
            return None
        figures = np.hstack((self.times, self.vectors)).astype("<f8").T  # by column, which compresses better
        return msgspec.msgpack.encode(_StoredTotals(LAYOUT, self.labels, figures.tobytes(), self.examples.tobytes()))

    @staticmethod
    def decode(content: bytes) -> "Totals | None":
        """Return None if another version laid the totals out otherwise. They must then be made anew."""
        stored = msgspec.msgpack.decode(content, type=_StoredTotals)
        if stored.layout != LAYOUT:
            return None
        figures = np.frombuffer(stored.figures, "<f8").reshape(-1, len(stored.labels)).T
        return Totals(stored.labels, figures[:, 4:].copy(), figures[:, :4], np.frombuffer(stored.examples, _EXAMPLE))

    @property
    def columns(self) -> NDArray[np.void]:
        return self.vectors.view(COLUMNS)[:, 0]

    @property
    def statuses(self) -> Counter[str]:
        return +Counter[str](dict(zip(STATUSES, map(int, self.columns["statuses"].sum(axis=0)), strict=True)))

    def selected(self, selection: Selection) -> tuple[int, bool]:
        """Return the most of these records that can be selected, and whether exactly so many are."""
        bounds, exact_under = zip(*_upper_bounds(selection, self.columns), strict=True)
        rows = zip(self.labels, np.min(bounds, axis=0).tolist(), strict=True)
        has = selection.has_labels  # a row may hold records of version 1, whose workloads were cut shorter
        most = int(sum(bound for labels, bound in rows if bound and (has(labels) or has(labels, version=1))))
        return most, not most or any(selection.beyond_labels <= filters for filters in exact_under)


def _upper_bounds(selection: Selection, columns: NDArray[np.void]) -> Iterator[tuple[Floats, set[str]]]:
    """Yield bounds on the selected records of each row, each with the filters under which alone it is exact."""

    def among(column: str, known: Sequence[str], wanted: Sequence[str]) -> Floats:
        return np.asarray(columns[column][:, [name in (wanted or known) for name in known]].sum(axis=1))

    outcomes = selection.causes if selection.alpha == ALPHA else ()  # totals are counted at the default rate
    yield among("statuses", STATUSES, selection.statuses), {"statuses", "alpha"}
    yield among("outcomes", OUTCOMES, outcomes), {"causes"}
    if (selection.min_tokens or 0) > LONG:
        length = {"min_tokens"} if selection.min_tokens == LONG + 1 else set()
        yield among("long", OUTCOMES, outcomes), length | {"causes"}
        if selection.statuses == ("weak",):
            yield columns["long_weak"], length | {"statuses"}
    if selection.warnings:  # a record with two of them is counted twice
        exact_under = set() if selection.warnings[1:] else {"warnings", "alpha"}
        yield among("warnings", WARNING_LABELS, selection.warnings), exact_under
    if selection.complete is False:
        yield columns["incomplete"], set()
    if selection.entropies and "exact" not in selection.entropies:
        yield columns["estimated"], set()
    if selection.entropies == ("skewed",) and set(selection.statuses or STATUSES) <= {"marked", "weak"}:
        yield columns["skewed"], set()


class Sum:
    """One row of Totals, to which others can be added. `sums[name]` is one of the COLUMNS."""

    def __init__(self, parts: Iterable["Sum"] = ()) -> None:
        self.vector, self.times = np.zeros(COLUMNS.itemsize // 8), [np.inf] * 4
        for part in parts:
            self.add(part.vector, part.times)

    def add(self, vector: Floats, times: list[float]) -> None:
        self.vector += vector
        self.times = list(map(min, self.times, times))

    def __getitem__(self, column: str) -> Any:
        return self.vector.view(COLUMNS)[0][column]

    def counts(self, column: str, names: Sequence[str]) -> dict[str, int]:
        return dict(zip(names, map(int, self[column]), strict=True))

    @property
    def responses(self) -> int:
        return int(self["statuses"].sum())

    @property
    def applied(self) -> int:
        """The number of responses that had the mark applied."""
        return int(self["statuses"][: _WEAK + 1].sum())

    def span(self, *, missing: bool = False) -> tuple[float, float]:
        """Return the times of the first and the last record, or of the first and the last `missing` one."""
        return (self.times[1], -self.times[3]) if missing else (self.times[0], -self.times[2])


class GroupKey(NamedTuple):
    tenant: str
    model: str
    workload: str


class Aggregate:
    """The sums behind one report. Their number does not grow with the number of records."""

    def __init__(self, selection: Selection, period: int, workloads: Iterable[str] = ()) -> None:
        """A period lasts `period` seconds. The `workloads` are sure of a name; others get one while any are left."""
        self.selection, self.period = selection, period
        self.groups: dict[GroupKey, Sum] = defaultdict(Sum)
        self.keys: dict[tuple[str, str, str, str], Sum] = defaultdict(Sum)
        """By tenant, model, key and scheme."""
        self.backends: dict[tuple[str, int], Sum] = defaultdict(Sum)
        """By backend and period, counted from 1970."""
        self.usage: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(3))
        """By tenant and caller."""
        self.latest_long: list[tuple[bytes, GroupKey, int, str]] = []
        """The field, group, length and outcome of the latest long, unmarked responses."""
        self._named = {*_GUESSED_WORKLOADS, *workloads}
        self._popularity: Counter[str] = Counter()

    def add_page(self, page: Page) -> None:
        """Add a page that holds selected records only, and at least one."""
        used, positions, counts = np.unique(page.label_ids, return_inverse=True, return_counts=True)
        labels = self._bounded([decode_labels(page.labels[index]) for index in used.tolist()], counts)
        distinct = list(map(msgspec.msgpack.encode, dict.fromkeys(labels)))
        page = page._replace(labels=distinct, label_ids=_numbered(labels)[positions])
        totals = Totals.of(page, self.period, self.selection.alpha)
        self._add(page.tenant, totals, np.ones(len(totals.labels), bool))

    def add_totals(self, tenant: str, totals: Totals, start: int, seconds: int) -> bool:
        """Add the totals of an hour or a day that lies in the range. Return False if its records must be read."""
        if self.period % seconds or self.selection.beyond_labels:
            return False
        wanted = np.array([self.selection.has_labels(labels) for labels in totals.labels])
        labels = self._bounded(totals.labels, totals.columns["statuses"].sum(axis=1) * wanted)
        self._add(tenant, totals._replace(labels=labels), wanted)
        return True

    def _add(self, tenant: str, totals: Totals, wanted: Mask) -> None:
        groups = [GroupKey(tenant, labels.model, labels.workload) for labels in totals.labels]
        rows = zip(groups, totals.labels, totals.vectors, totals.times.tolist(), totals.columns["usage"], strict=True)
        for group, labels, vector, times, usage in compress(rows, wanted):
            self.groups[group].add(vector, times)
            self.backends[labels.backend, int(times[0] // self.period)].add(vector, times)
            self.usage[tenant, labels.caller] += usage
            if labels.key is not None:
                self.keys[tenant, labels.model, labels.key, SCHEMES[labels.scheme]].add(vector, times)
        examples = totals.examples[wanted[totals.examples["label_id"]]]
        for field, row, tokens, outcome in examples[np.argsort(_names(examples))[-EXAMPLES:]].tolist():
            self.latest_long.append((field, groups[row], tokens, OUTCOMES[outcome]))
        self.latest_long = heapq.nlargest(EXAMPLES, self.latest_long)

    def _bounded(self, labels: list[Labels], counts: NDArray[Any]) -> list[Labels]:
        """Give the names that are left to the workloads with the highest `counts`, and rename the others to OTHER."""
        for rank, index in enumerate(np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()):
            if rank < _MOST_RANKED:
                self._popularity[labels[index].workload] += int(counts[index])
            if len(self._named) < MAX_WORKLOADS:
                self._named.add(labels[index].workload)
        if len(self._popularity) > 10 * _MOST_RANKED:
            self._popularity = Counter(dict(self._popularity.most_common(_MOST_RANKED)))
        return [one if one.workload in self._named else replace(one, workload=OTHER) for one in labels]

    def crowded_out(self) -> list[str]:
        """Return the workloads for a second count, if rare ones came first and left no name for a common one."""
        responses = sum(group.responses for group in self.groups.values())
        common = self._popularity.most_common(MAX_WORKLOADS - len(_GUESSED_WORKLOADS))
        rarest_named = min(self._popularity[name] for name in self._named - _GUESSED_WORKLOADS or [OTHER])
        deserving = max(responses / 100, 2 * rarest_named, 2)
        unfair = any(name not in self._named and count >= deserving for name, count in common)
        return [name for name, _ in common] if unfair else []


def _numbered(keys: Iterable[Hashable]) -> Ints:
    """Number the keys from 0 as they come. Equal keys get the same number."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _names(examples: NDArray[np.void]) -> NDArray[np.bytes_]:
    return examples["field"].view(f"S{FIELD.itemsize}")


def _run_starts(ordered: Ints) -> Ints:
    return np.flatnonzero(np.diff(ordered, prepend=-1))


def _is_long(rows: NDArray[np.void]) -> Mask:
    return np.asarray(rows["tokens"][:, _ANSWER] > LONG)


class _Runs:
    """Records sorted into runs that share status, outcome and skew. Each method gives a result for each run."""

    def __init__(self, rows: NDArray[np.void], starts: Ints, outcomes: Ints) -> None:
        self.rows, self.starts, self.outcomes = rows, starts, outcomes
        self.lengths = np.diff(starts, append=len(rows))

    def total(self, values: NDArray[Any], dtype: type = np.float64) -> NDArray[Any]:
        flat = np.add.reduceat(values.reshape(len(self.rows), -1), self.starts, dtype=dtype)  # short axes are slow
        return flat.reshape(len(self.starts), *values.shape[1:])

    def count(self, flags: NDArray[Any]) -> NDArray[Any]:
        return self.total(flags, np.uint32)

    def only(self, wanted: Mask) -> "_Runs":
        """Keep some of the runs, so that costly figures are worked out only where they are needed."""
        lengths = self.lengths[wanted]
        return _Runs(self.rows.compress(wanted.repeat(self.lengths)), lengths.cumsum() - lengths, self.outcomes[wanted])

    def sums(self, first_choices: Mask, alpha: float) -> NDArray[np.void]:
        """Return the COLUMNS of each run. A request's usage is counted at its first choice."""
        rows, lengths, outcome, total, count = self.rows, self.lengths, self.outcomes, self.total, self.count
        sums, runs = np.zeros(len(lengths), COLUMNS), np.arange(len(lengths))
        status, skewed = rows["status"][self.starts], causes.is_skewed(rows[self.starts])
        tokens, long, warnings = total(rows["tokens"][:, _ALL]), count(_is_long(rows)), rows["warnings"].copy()

        sums["statuses"][runs, status] = sums["outcomes"][runs, outcome] = lengths
        sums["status_tokens"][runs, status] = sums["outcome_tokens"][runs, outcome] = tokens
        sums["long"][runs, outcome], sums["long_weak"] = long, long * (status == _WEAK)
        sums["matchable"][runs, outcome] = count(rows["fingerprinted"]) * (outcome != _DETECTABLE)
        sums["missing_odds"] = total(np.expm1(rows["missing_nats"], dtype=float)) * (outcome == _MISSING)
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
        sums["entropy"] = self._entropy(measured.repeat(lengths))
        for name, column in self._surface().items():
            sums[name][measured] = column[measured]
        if (unmarked := outcome >= _OFF).any():
            for name, column in self.only(unmarked)._forecasts(alpha).items():
                sums[name][unmarked] = column
        return sums

    def _entropy(self, counted: Mask) -> NDArray[np.void]:
        """Return each run's entropy columns, of the records that are `counted`."""
        rows, entropy = self.rows, np.zeros(len(self.starts), _ENTROPY)
        nats = rows["nats"][:, _ALL] * counted
        entropy["responses"], entropy["nats"] = self.count(counted), self.total(nats)
        entropy["tokens"] = self.total(rows["tokens"][:, _ALL] * counted)
        entropy["surprisals"] = self.total(rows["histogram"] * counted[:, None])
        at_least = [entropy["responses"], *(self.count(nats >= edge) for edge in RESPONSE_NATS_EDGES), 0 * self.lengths]
        entropy["response_nats"] = -np.diff(at_least, axis=0).T
        return entropy

    def _surface(self) -> dict[str, NDArray[Any]]:
        """Count detections and their forecasts by length. An answer that ends before a checkpoint has neither there."""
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
        """Forecast what marking would give these runs, which are all unmarked."""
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
