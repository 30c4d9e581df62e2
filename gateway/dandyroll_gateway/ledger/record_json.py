"""Records as users see them. A page is converted a column at a time, which is what makes exports quick."""

import math
from collections.abc import Callable, Hashable, Iterable
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType
from numpy.typing import NDArray

from dandyroll_engine.sampling import Sampling
from dandyroll_engine.summary import CHECKPOINTS, FATES, SURPRISAL_EDGES
from dandyroll_gateway.ledger.causes import ALPHA, OUTCOMES, outcomes_of
from dandyroll_gateway.ledger.record import COLUMNS, STATUSES, Page, UnknownVersionError, page_of, read_labels
from dandyroll_policies.decision import Warnings

Score = float | UnsetType | None
"""Left out for anyone but an auditor, since it helps to forge or strip a mark."""


class Forecast(Struct, gc=False):
    text: list[float]
    informed: list[float]


class Scores(Struct, gc=False):
    """One part of a response, scored as if it stood alone."""

    tokens: int
    scored_tokens: int
    carrier_nats: float
    p_value: Score
    p_value_informed: Score


class Prefix(Struct, gc=False):
    """The answer up to a number of scored tokens."""

    scored_tokens: int
    p_value: Score
    p_value_informed: Score
    forecast: Forecast


class Answer(Scores, gc=False):
    forecast: Forecast
    checkpoints: list[Prefix]


class Usage(Struct, gc=False):
    prompt_tokens: int | None
    completion_tokens: int | None


class Histogram(Struct, gc=False):
    edges: tuple[float, ...]
    counts: list[int]


class Record(Struct, gc=False):
    """The record of one choice. docs/records.md describes each field."""

    version: int
    id: str
    choice: int
    choices: int
    time: str
    tenant: str
    caller: str | None
    user: str | None
    model: str
    workload: str
    backend: str
    status: str
    ending: str
    api: str
    entropy: str
    unmarkable: str
    warnings: list[str]
    key: str | None
    watermark: dict[str, Any] | None
    distorts_output: bool
    sampling: dict[str, float]
    complete: bool
    fingerprinted: bool
    missing_nats: int | UnsetType | None
    usage: Usage
    tokens: int
    scored_tokens: int
    carrier_nats: float
    p_value: Score
    p_value_informed: Score
    forecast: Forecast
    dedup_share: float
    token_fates: dict[str, int]
    surprisal_histogram: Histogram
    answer: Answer
    reasoning: Scores
    tool: Scores
    cause: str | UnsetType = UNSET
    stored: bytes | UnsetType = UNSET
    """Only in a bundle: the bytes that were sealed."""


def _objects(values: Iterable[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object)


_SHARES = _objects(round(step / 255, 3) for step in range(256))


def request_ids(page: Page) -> list[str]:
    digits = np.ascontiguousarray(page.fields.view(np.uint8).reshape(len(page.rows), -1)[:, :16]).tobytes().hex(" ", 16)
    return f"req_{digits.replace(' ', ' req_')}".split() if digits else []


def _each_distinct(values: NDArray[Any], convert: Callable[[Any], Hashable | list[Any] | dict[str, Any]]) -> list[Any]:
    distinct, positions = np.unique(values, return_inverse=True)
    return list(_objects(map(convert, distinct.tolist())).take(positions).tolist())


def _unless(absent: NDArray[np.bool_], values: NDArray[Any]) -> NDArray[np.object_]:
    return np.where(absent, np.array(None), values)


def _rounded(single_precision: NDArray[np.float32]) -> NDArray[np.float64]:
    """To six digits, which is all that they hold."""
    values = single_precision.astype(np.float64)
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(5 - np.floor(np.log10(np.abs(values))), 0, 22)
    return np.asarray(np.round(values * scale) / scale)


def _sampling(packed: bytes) -> dict[str, Any]:
    temperature, top_p, top_k, min_p = _rounded(np.frombuffer(packed, "<f4")).tolist()
    return Sampling(temperature, top_p, int(min(2**63, max(0, top_k))), min_p)._asdict()


class Columns:
    """The fields of a page's records, each as a list that is made when it is asked for."""

    def __init__(self, page: Page, alpha: float = ALPHA, *, scores: bool = True) -> None:
        self._page, self._rows, self._alpha, self._scores = page, page.rows, alpha, scores
        used, self._label_ids = np.unique(page.label_ids, return_inverse=True)
        self._labels = [read_labels(page.labels[index]) for index in used.tolist()]
        self._unmarked = np.array([mark is None for _, mark in self._labels], bool)[self._label_ids]

    def __getitem__(self, name: str) -> Iterable[Any]:
        """A field of the record, or with a dot, of its `usage`, `sampling` or `answer`."""
        rows, page = self._rows, self._page
        match name.split("."):
            case ["id"]:
                return request_ids(page)
            case ["choice"]:
                return list(page.fields["choice"].tolist())
            case ["time"]:
                times = page.fields["milliseconds"].astype("datetime64[ms]")
                return list(np.char.add(np.datetime_as_string(times), "+00:00").tolist())
            case ["tenant"]:
                return repeat(page.tenant, len(rows))
            case ["caller"]:
                return self._by_labels(labels.caller or None for labels, _ in self._labels)
            case ["model" | "workload" | "backend" | "key"]:
                return self._by_labels(getattr(labels, name) for labels, _ in self._labels)
            case ["watermark"]:
                return self._by_labels(mark and msgspec.json.decode(mark.to_json()) for _, mark in self._labels)
            case ["distorts_output"]:
                distorts = np.array([bool(mark and mark.distorts) for _, mark in self._labels], bool)[self._label_ids]
                return list((distorts & (rows["status"] != STATUSES.index("bypassed"))).tolist())
            case ["user"]:
                return _each_distinct(rows["user"], lambda user: f"{user:016x}" if user else None)
            case ["warnings"]:
                return _each_distinct(rows["warnings"], lambda bits: Warnings(bits).labels)
            case ["sampling", *part]:
                packed = np.ascontiguousarray(rows["sampling"]).view("V16")[:, 0]
                return _each_distinct(packed, lambda one: _sampling(one)[part[0]] if part else _sampling(one))
            case ["missing_nats"]:
                return self._scored(_unless(rows[name] == 0, rows[name]))
            case ["usage"]:
                return map(Usage, self["usage.prompt_tokens"], self["usage.completion_tokens"])
            case ["usage", part]:  # the first choice has the whole request's, so that records add up
                return list(_unless(rows[part] < 0, rows[part] * (page.fields["choice"] == 0)).tolist())
            case [*within, "tokens" | "scored_tokens" | "carrier_nats" | "p_value" | "p_value_informed" as field]:
                return self._of_part(field, len(within))
            case ["forecast"]:
                return self._forecasts(0)
            case ["dedup_share"]:
                return list((rows["repeated"] / np.maximum(1, rows["tokens"][:, 0])).round(4).tolist())
            case ["token_fates"]:
                return map(dict, map(zip, repeat(FATES), rows["fates"].tolist()))
            case ["surprisal_histogram"]:
                return map(Histogram, repeat(SURPRISAL_EDGES), rows["histogram"].tolist())
            case ["answer"]:
                return map(Answer, *self._part(1), self._forecasts(1), self._prefixes())
            case ["reasoning" | "tool"]:
                return map(Scores, *self._part(2 + (name == "tool")))
            case ["cause"]:
                return list(_objects(OUTCOMES).take(outcomes_of(rows, self._alpha)).tolist())
            case ["stored"]:
                return (field + value for field, value in page.stored())
        names = COLUMNS[name].names
        return list((_objects(names).take(rows[name]) if names else rows[name]).tolist())

    def _by_labels(self, values: Iterable[Any]) -> list[Any]:
        return list(_objects(values).take(self._label_ids).tolist())

    def _scored(self, values: NDArray[Any]) -> Iterable[Any]:
        return values.tolist() if self._scores else repeat(UNSET, len(values))

    def _p_values(self, evidence: NDArray[Any], wanted: Any = slice(None)) -> Iterable[Any]:
        exponents = (-np.fmax(evidence.astype(np.float64), 0)).tolist()
        p_values = _objects(map(math.pow, repeat(10.0), exponents))  # numpy's last digit depends on the processor
        return self._scored(_unless(self._unmarked[wanted], p_values))

    def _of_part(self, field: str, part: int) -> Iterable[Any]:
        if field.startswith("p_value"):
            return self._p_values(self._rows["evidence"][:, part, int(field != "p_value")])
        column = self._rows[{"tokens": "tokens", "scored_tokens": "scored", "carrier_nats": "nats"}[field]][:, part]
        return list((_rounded(column) if field == "carrier_nats" else column).tolist())

    def _part(self, part: int) -> list[Iterable[Any]]:
        return [self._of_part(field, part) for field in Scores.__struct_fields__]

    def _forecasts(self, view: int, wanted: Any = slice(None)) -> Iterable[Forecast]:
        return map(Forecast, *_SHARES.take(self._rows["forecasts"][wanted, view].swapaxes(0, 1)).tolist())

    def _prefixes(self) -> list[list[Prefix]]:
        prefixes: list[list[Prefix]] = [[] for _ in range(len(self._rows))]
        for index, length in enumerate(CHECKPOINTS):
            reached = np.flatnonzero(self._rows["scored"][:, 1] >= length)
            p_values = (self._p_values(test, reached) for test in self._rows["checkpoint_evidence"][reached, index].T)
            found = map(Prefix, repeat(length), *p_values, self._forecasts(2 + index, reached))
            for position, prefix in zip(reached.tolist(), found, strict=True):
                prefixes[position].append(prefix)
        return prefixes


def records_of(page: Page, alpha: float = ALPHA, *, scores: bool = True, stored: bool = False) -> list[Record]:
    """The page's records, each with the cause under which a report counts it, or else with its `stored` bytes."""
    if not len(page.rows):
        return []
    columns = Columns(page, alpha, scores=scores)
    unwanted = "cause" if stored else "stored"
    return list(
        map(Record, *(repeat(UNSET) if name == unwanted else columns[name] for name in Record.__struct_fields__))
    )


def as_json(tenant: str, field: bytes, value: bytes, *, scores: bool) -> dict[str, Any]:
    """One stored record as plain values, without its cause."""
    if not (records := records_of(page_of(tenant, [field], [value])[0], scores=scores)):
        raise UnknownVersionError(value[0])
    return dict(msgspec.to_builtins(msgspec.structs.replace(records[0], cause=UNSET)))
