"""Records as users see them: JSON Lines, the rows of a CSV, and the type that a line decodes to.

A page is written a column at a time, which is what makes exports quick. Each column is an array of texts of one width,
padded with zero bytes. Setting them side by side and dropping the zeros gives the lines.
"""

import base64
import json
import math
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dandyroll_engine.sampling import Sampling
from dandyroll_engine.summary import CHECKPOINTS, FATES, SURPRISAL_EDGES
from dandyroll_gateway.ledger.records.causes import ALPHA, OUTCOMES, outcomes_of
from dandyroll_gateway.ledger.records.record import NAMES, STATUSES, Page, read_labels
from dandyroll_policies.decision import Warnings

Texts = NDArray[np.bytes_]
"""One text for each record of a page."""

_SCORES = ("p_value", "p_value_informed", "missing_nats")
"""The fields that would help someone to forge or strip a mark."""

_SHARES = np.array([msgspec.json.encode(round(step / 255, 3)) for step in range(256)])


class Forecast(Struct):
    text: list[float]
    informed: list[float]


class Scores(Struct):
    """One part of a response, scored as if it stood alone."""

    tokens: int
    scored_tokens: int
    carrier_nats: float
    p_value: float | None
    p_value_informed: float | None


class Prefix(Struct):
    """The answer up to a number of scored tokens."""

    scored_tokens: int
    p_value: float | None
    p_value_informed: float | None
    forecast: Forecast


class Answer(Scores):
    forecast: Forecast
    checkpoints: list[Prefix]


class Usage(Struct):
    prompt_tokens: int | None
    completion_tokens: int | None


class Histogram(Struct):
    edges: tuple[float, ...]
    counts: list[int]


class Record(Struct):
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
    sampling: dict[str, float | int]
    complete: bool
    fingerprinted: bool
    missing_nats: int | None
    usage: Usage
    tokens: int
    scored_tokens: int
    carrier_nats: float
    p_value: float | None
    p_value_informed: float | None
    forecast: Forecast
    dedup_share: float
    token_fates: dict[str, int]
    surprisal_histogram: Histogram
    answer: Answer
    reasoning: Scores
    tool: Scores
    cause: str
    """The cause under which a report counts it."""


_RECORDS = msgspec.json.Decoder(Record)


def records_of(page: Page, alpha: float = ALPHA) -> list[Record]:
    return _RECORDS.decode_lines(json_lines(page, alpha))


def as_json(page: Page, alpha: float = ALPHA, *, scores: bool = True) -> list[dict[str, Any]]:
    """Return a page's records as plain values, with or without their scores."""
    if scores:
        return msgspec.json.Decoder().decode_lines(json_lines(page, alpha))
    return [json.loads(line, object_hook=_without_scores) for line in json_lines(page, alpha).splitlines()]


def _without_scores(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _SCORES}


def json_lines(page: Page, alpha: float = ALPHA, *, stored: bool = False) -> bytes:
    """Return a page as JSON Lines. With `stored`, each has the record's bytes in base64 in place of its cause.

    It builds a single record whose values are whole columns, and takes that record's JSON as the template of a line.
    """
    if not len(rows := page.rows):
        return b""
    columns, shares = _Columns(page, alpha, msgspec.json.encode), _SHARES.take(np.moveaxis(rows["forecasts"], 0, -1))
    forecasts = [Forecast(*map(list, view)) for view in shares]
    _, answer, reasoning, tool = (list[Any](part) for part in zip(*columns.scores.values(), strict=True))
    p_values: Any = columns.p_values(rows["checkpoint_evidence"].T.astype(np.float32))
    prefixes: list[Any] = []
    for index, length in enumerate(CHECKPOINTS):
        prefix = Prefix(length, p_values[0, index], p_values[1, index], forecasts[2 + index])
        prefixes.append(_side_by_side([b"," if index else b"", *_template(prefix)], len(rows)))
        prefixes[-1][rows["scored"][:, 1] < length] = b""  # the answer did not get that far
    answer += forecasts[1], [_side_by_side(prefixes, len(rows))]
    nested = {
        "id": _quoted(columns["id"]),
        "time": _quoted(columns["time"]),
        "usage": {name: columns[f"usage.{name}"] for name in Usage.__struct_fields__},
        "forecast": forecasts[0],
        "token_fates": dict(zip(FATES, _numbers(rows["fates"].T), strict=True)),
        "surprisal_histogram": Histogram(SURPRISAL_EDGES, list(_numbers(rows["histogram"].T))),
        "answer": Answer(*answer),
        "reasoning": Scores(*reasoning),
        "tool": Scores(*tool),
    }
    fields = {name: nested[name] if name in nested else columns[name] for name in Record.__struct_fields__}
    if stored:
        del fields["cause"]
        fields["stored"] = _quoted(np.array([base64.b64encode(field + value) for field, value in page.stored()]))
    return _joined([*_template(fields), b"\n"], len(rows))


def csv_rows(page: Page, alpha: float, names: Iterable[str], encode_cell: Callable[[Any], bytes]) -> bytes:
    """Return these fields of a page that is not empty, as the rows of a CSV."""
    columns = _Columns(page, alpha, encode_cell)
    pieces = [piece for name in names for piece in (b",", columns[name])]
    return _joined([*pieces[1:], b"\r\n"], len(page.rows))


class _Columns:
    """The fields of a page's records, each as an array of texts."""

    def __init__(self, page: Page, alpha: float, encode: Callable[[Any], bytes]) -> None:
        """`encode` writes any value but a number, an id or a time."""
        self._page, self._alpha, self._encode = page, alpha, encode
        used, self._label_ids = np.unique(page.label_ids, return_inverse=True)
        self._labels = [read_labels(page.labels[index]) for index in used.tolist()]

    def __getitem__(self, name: str) -> Texts:
        """Return a field by its name. A dot gives a field of `usage`, `sampling` or `answer`."""
        page, rows = self._page, self._page.rows
        match name.split("."):
            case ["id"]:
                return page.request_ids()
            case ["choice"]:
                return _numbers(page.fields["choice"])
            case ["time"]:
                return np.char.add(page.fields["milliseconds"].astype("datetime64[ms]").astype("S23"), b"+00:00")
            case ["tenant"]:
                return self._pick([page.tenant], np.zeros(len(rows), int))
            case ["caller"]:
                return self._pick((labels.caller or None for labels, _ in self._labels), self._label_ids)
            case ["model" | "workload" | "backend" | "key"]:
                return self._pick((getattr(labels, name) for labels, _ in self._labels), self._label_ids)
            case ["watermark"]:
                return self._pick((mark and msgspec.Raw(mark.to_json()) for _, mark in self._labels), self._label_ids)
            case ["distorts_output"]:
                distorts = np.array([bool(mark and mark.distorts) for _, mark in self._labels])[self._label_ids]
                return self._pick((False, True), distorts & (rows["status"] != STATUSES.index("bypassed")))
            case ["complete" | "fingerprinted"]:
                return self._pick((False, True), rows[name].view(np.uint8) > 0)
            case ["user"]:
                return self._each_distinct(rows["user"], lambda user: f"{user:016x}" if user else None)
            case ["warnings"]:
                return self._each_distinct(rows["warnings"], lambda bits: Warnings(bits).labels)
            case ["sampling", *part]:
                packed = np.ascontiguousarray(rows["sampling"]).view("V16")[:, 0]
                return self._each_distinct(packed, lambda one: _sampling(one)[part[0]] if part else _sampling(one))
            case ["missing_nats"]:
                return self._unless(rows[name] == 0, _numbers(rows[name]))
            case ["usage", part]:  # the first choice has the whole request's, so that records add up
                return self._unless(rows[part] < 0, _numbers(rows[part].clip(0) * (page.fields["choice"] == 0)))
            case [*within, field] if field in Scores.__struct_fields__:
                return self.scores[field][len(within)]  # type: ignore[no-any-return]
            case ["dedup_share"]:
                return _numbers((rows["repeated"] / np.maximum(1, rows["tokens"][:, 0])).round(4))
            case ["cause"]:
                return self._pick(OUTCOMES, outcomes_of(rows, self._alpha))
        return self._pick(NAMES[name], rows[name]) if name in NAMES else _numbers(rows[name])

    def _pick(self, values: Iterable[Any], positions: NDArray[Any]) -> Texts:
        return np.array(list(map(self._encode, values)), "S").take(positions)

    def _each_distinct(self, values: NDArray[Any], convert: Callable[[Any], Any]) -> Texts:
        distinct, positions = np.unique(values, return_inverse=True)
        return self._pick(map(convert, distinct.tolist()), positions)

    def _unless(self, absent: NDArray[np.bool_], texts: Texts) -> Texts:
        return np.where(absent, self._encode(None), texts) if absent.any() else texts

    def p_values(self, evidence: NDArray[Any]) -> Texts:
        """Return the p-values of evidence whose last axis is the records. A record without a watermark has none."""
        unmarked = np.array([mark is None for _, mark in self._labels])[self._label_ids]
        return self._unless(unmarked, _numbers(evidence, _p_values))

    @cached_property
    def scores(self) -> dict[str, Texts]:
        """The fields of Scores, each by part and then by record."""
        rows = self._page.rows
        counts = _numbers(rows["tokens"].T), _numbers(rows["scored"].T), _numbers(rows["nats"].T, _rounded)
        return dict(zip(Scores.__struct_fields__, (*counts, *self.p_values(rows["evidence"].T)), strict=True))


def _template(shape: Any) -> list[bytes | Texts]:
    """Return the JSON of a value with arrays of texts among its leaves: those arrays, and the text around them."""
    arrays: list[Texts] = []

    def leave_gap(array: Texts) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(b"\0")

    first, *others = msgspec.json.encode(shape, enc_hook=leave_gap).split(b"\0")
    return [first, *(piece for pair in zip(arrays, others, strict=True) for piece in pair)]


def _side_by_side(pieces: Iterable[bytes | Texts], size: int) -> Texts:
    """Return, for each of `size` records, the pieces in a row. The zeros that pad them are still there."""
    arrays = [np.asarray(piece) for piece in pieces]
    layout = np.dtype([("", array.dtype) for array in arrays])
    constant = b"".join(bytes(array.itemsize) if array.ndim else array.tobytes() for array in arrays)
    joined = np.frombuffer(bytearray(constant) * size, layout)
    for name, array in zip(layout.names or (), arrays, strict=True):
        if array.ndim:
            joined[name] = array
    return joined.view(f"S{layout.itemsize}")


def _joined(pieces: Iterable[bytes | Texts], size: int) -> bytes:
    return _side_by_side(pieces, size).tobytes().translate(None, b"\0")


def _quoted(texts: Texts) -> Texts:
    return _side_by_side([b'"', texts, b'"'], len(texts))


def _numbers(values: NDArray[Any], convert: Callable[[NDArray[Any]], list[Any]] | None = None) -> Texts:
    """Return numbers as texts. Each distinct one is written once, and small whole ones come from a table."""
    if not convert and values.dtype.kind in "iu" and 0 <= values.min() <= (most := values.max()) < 10**4:
        return _small_numbers(len(str(most))).take(values)
    distinct, positions = np.unique(values, return_inverse=True)
    texts = msgspec.json.encode(convert(distinct) if convert else distinct.tolist())[1:-1].split(b",")
    return np.array(texts).take(positions.reshape(values.shape))


@cache
def _small_numbers(digits: int) -> Texts:
    return np.arange(10**digits).astype(f"S{digits}")


def _rounded(single_precision: NDArray[Any]) -> list[float]:
    """Round to six digits, which is all that single precision holds."""
    values = single_precision.astype(np.float64)
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(5 - np.floor(np.log10(np.abs(values))), 0, 22)
    return list((np.round(values * scale) / scale).tolist())


def _p_values(evidence: NDArray[Any]) -> list[float]:
    exponents = (-np.fmax(evidence.astype(np.float64), 0)).tolist()
    return list(map(math.pow, repeat(10.0), exponents))  # numpy's last digit would depend on the processor


def _sampling(packed: bytes) -> dict[str, Any]:
    temperature, top_p, top_k, min_p = _rounded(np.frombuffer(packed, "<f4"))
    return Sampling(temperature, top_p, int(min(2**63, max(0, top_k))), min_p)._asdict()
