"""Records as users see them: JSON Lines, the cells of a CSV, and the type that a line decodes to.

A page is written a column at a time, which is what makes exports quick. Each column is an array of texts of one width,
padded with zero bytes. Setting them side by side and dropping the zeros gives the lines.
"""

import base64
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dandyroll_engine.sampling import Sampling
from dandyroll_engine.summary import CHECKPOINTS, FATES, SURPRISAL_EDGES, TESTS
from dandyroll_gateway.ledger.causes import ALPHA, OUTCOMES, outcomes_of
from dandyroll_gateway.ledger.record import NAMES, STATUSES, Page, read_labels
from dandyroll_policies.decision import Warnings

Texts = NDArray[np.bytes_]
Piece = bytes | Texts
"""A part of each line: the same for all records, or one for each."""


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
    """Under which a report counts it."""


def request_ids(page: Page) -> Texts:
    digits = page.fields.view(np.uint8).reshape(len(page.rows), -1)[:, :16].tobytes().hex()
    return np.char.add(b"req_", np.frombuffer(digits.encode(), "S32"))


def join(pieces: Iterable[Piece], size: int) -> Texts:
    """For each of `size` records, the pieces side by side. The zeros between them are still there."""
    arrays = [np.asarray(piece) for piece in pieces]
    layout = np.dtype([("", array.dtype) for array in arrays])
    constant = b"".join(bytes(array.itemsize) if array.ndim else array.tobytes() for array in arrays)
    joined = np.frombuffer(bytearray(constant) * size, layout)
    for name, array in zip(layout.names or (), arrays, strict=True):
        if array.ndim:
            joined[name] = array
    return joined.view(f"S{layout.itemsize}")


def as_bytes(texts: Texts) -> bytes:
    return texts.tobytes().translate(None, b"\0")


def _listed(items: Iterable[Iterable[Piece]], brackets: bytes = b"[]") -> Iterator[Piece]:
    for index, item in enumerate(items):
        yield from (b"," if index else brackets[:1], *item)
    yield brackets[1:]


def _object(fields: dict[str, Piece | Iterable[Piece]]) -> Iterator[Piece]:
    values = ([value] if isinstance(value, bytes | np.ndarray) else value for value in fields.values())
    return _listed(([b'"%b":' % name.encode(), *value] for name, value in zip(fields, values, strict=True)), b"{}")


def _rounded(single_precision: NDArray[Any]) -> list[float]:
    """To six digits, which is all that they hold."""
    values = single_precision.astype(np.float64)
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(5 - np.floor(np.log10(np.abs(values))), 0, 22)
    return list((np.round(values * scale) / scale).tolist())


def _p_values(evidence: NDArray[Any]) -> list[float]:
    exponents = (-np.fmax(evidence.astype(np.float64), 0)).tolist()
    return list(map(math.pow, repeat(10.0), exponents))  # the last digit of numpy's depends on the processor


def _numbers(values: NDArray[Any], convert: Callable[[NDArray[Any]], list[Any]] = np.ndarray.tolist) -> Texts:
    """Each distinct number is converted and written once. Small whole ones come from a table."""
    if (
        values.dtype.kind in "iu"
        and convert is np.ndarray.tolist
        and 0 <= values.min() <= (most := values.max()) < 10**4
    ):
        return _small_numbers(len(str(most))).take(values)
    distinct, positions = np.unique(values, return_inverse=True)
    return np.array(msgspec.json.encode(convert(distinct))[1:-1].split(b",")).take(positions.reshape(values.shape))


@cache
def _small_numbers(digits: int) -> Texts:
    return np.arange(10**digits).astype(f"S{digits}")


_SHARES = np.array([msgspec.json.encode(round(step / 255, 3)) for step in range(256)])


def _sampling(packed: bytes) -> dict[str, Any]:
    temperature, top_p, top_k, min_p = _rounded(np.frombuffer(packed, "<f4"))
    return Sampling(temperature, top_p, int(min(2**63, max(0, top_k))), min_p)._asdict()


class Columns:
    """The fields of a page's records, each as an array of texts. The page is not empty."""

    def __init__(self, page: Page, alpha: float, encode: Callable[[Any], bytes] = msgspec.json.encode) -> None:
        """`encode` writes any value but a number, an id or a time."""
        self._page, self._rows, self._alpha, self._encode = page, page.rows, alpha, encode
        used, self._label_ids = np.unique(page.label_ids, return_inverse=True)
        self._labels = [read_labels(page.labels[index]) for index in used.tolist()]
        self._unmarked = np.array([mark is None for _, mark in self._labels])[self._label_ids]

    def __getitem__(self, name: str) -> Texts:
        """A field that is no object, or with a dot, a field of `usage`, `sampling` or `answer`."""
        rows, page = self._rows, self._page
        match name.split("."):
            case ["id"]:
                return request_ids(page)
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
                return self._scores[field][len(within)]  # type: ignore[no-any-return]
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

    @cached_property
    def _scores(self) -> dict[str, Texts]:
        """The fields of Scores, each by part and then by record."""
        rows = self._rows
        p_values = self._unless(self._unmarked, _numbers(rows["evidence"].T, _p_values))
        columns = (
            *(_numbers(rows[name].T) for name in ("tokens", "scored")),
            _numbers(rows["nats"].T, _rounded),
            *p_values,
        )
        return dict(zip(Scores.__struct_fields__, columns, strict=True))

    def lines(self, *, scores: bool = True, stored: bool = False) -> bytes:
        """JSON Lines. Without `scores` they lack what helps to forge or strip a mark. `stored` replaces `cause`."""
        rows, size = self._rows, len(self._rows)
        hidden = () if scores else ("p_value", "p_value_informed", "missing_nats")
        shares = _SHARES.take(np.moveaxis(rows["forecasts"], 0, -1))
        at_lengths = self._unless(self._unmarked, _numbers(rows["checkpoint_evidence"].T.astype(np.float32), _p_values))

        def object_of(fields: dict[str, Any]) -> Iterator[Piece]:
            return _object({name: value for name, value in fields.items() if name not in hidden})

        def part(index: int) -> dict[str, Any]:
            return {name: texts[index] for name, texts in self._scores.items()}

        def forecast(view: int) -> Iterator[Piece]:
            return _object({test: _listed(zip(own)) for test, own in zip(TESTS, shares[view], strict=True)})

        def prefix(index: int, length: int) -> Texts:
            values = b"%d" % length, *at_lengths[:, index], forecast(2 + index)
            fields = object_of(dict(zip(Prefix.__struct_fields__, values, strict=True)))
            texts = join([b"," if index else b"\0", *fields], size)
            texts[rows["scored"][:, 1] < length] = b""
            return texts

        prefixes = [b"[", *(prefix(*item) for item in enumerate(CHECKPOINTS)), b"]"]
        counts = _listed(zip(_numbers(rows["histogram"].T)))
        composite = {
            "id": [b'"', self["id"], b'"'],
            "time": [b'"', self["time"], b'"'],
            "usage": _object({name: self[f"usage.{name}"] for name in Usage.__struct_fields__}),
            "forecast": forecast(0),
            "token_fates": _object(dict(zip(FATES, _numbers(rows["fates"].T), strict=True))),
            "surprisal_histogram": _object({"edges": msgspec.json.encode(SURPRISAL_EDGES), "counts": counts}),
            "answer": object_of(part(1) | {"forecast": forecast(1), "checkpoints": prefixes}),
            "reasoning": object_of(part(2)),
            "tool": object_of(part(3)),
        }
        fields: dict[str, Any] = {name: composite.get(name) or self[name] for name in Record.__struct_fields__}
        if stored:
            del fields["cause"]
            fields["stored"] = [b'"', np.array([base64.b64encode(b"".join(one)) for one in self._page.stored()]), b'"']
        return as_bytes(join([*object_of(fields), b"\n"], size))


def records_of(page: Page, alpha: float = ALPHA) -> list[Record]:
    return _RECORDS.decode_lines(Columns(page, alpha).lines()) if len(page.rows) else []


def as_json(page: Page, alpha: float = ALPHA, *, scores: bool = True) -> list[dict[str, Any]]:
    """A page's records as plain values."""
    return msgspec.json.Decoder().decode_lines(Columns(page, alpha).lines(scores=scores)) if len(page.rows) else []


_RECORDS = msgspec.json.Decoder(Record)
