"""The record of one choice: a row of fixed size, then its labels in MessagePack.

The fixed row lets a report read a million records as arrays. Each version only adds columns at the row's end, so an
earlier record is a later one whose new columns are zero. Names are stored by position: append to them, never reorder.
"""

import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Ints, Mask
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, FATES, PARTS, SURPRISAL_EDGES, TESTS, Summary
from dandyroll_engine.watermark import PARAMETERS, Dedup, SchemeName, Watermark
from dandyroll_policies.decision import Warnings
from dandyroll_policies.tenant import Unmarkable

VERSION = 2

Status = Literal["marked", "weak", "missing", "bypassed", "off", "unchecked"]
Ending = Literal["stop", "length", "tool_calls", "other", "client_left", "backend_failed", "gateway_stopped"]
Api = Literal["chat", "completions", "responses", "messages"]
Entropy = Literal["exact", "estimated", "skewed"]

STATUSES: tuple[Status, ...] = get_args(Status)
ENDINGS: tuple[Ending, ...] = get_args(Ending)
ENTROPIES: tuple[Entropy, ...] = get_args(Entropy)
SCHEMES: tuple[SchemeName, ...] = get_args(SchemeName)
DEDUPS: tuple[Dedup, ...] = get_args(Dedup)

MAX_MODEL_BYTES, MAX_WORKLOAD_BYTES, MAX_BACKEND_BYTES = 80, 128, 48

FIELD = np.dtype([("milliseconds", ">u8"), ("nonce", ">u8"), ("choice", ">u2")])
"""A record's name in Redis: the request's id, then the choice."""


def new_request_id() -> str:
    """A new id, which holds the time and so tells where its records are. It is no secret: receipts need a token."""
    return request_id_of(field_at(time.time()))


def request_id_in(text: str) -> str | None:
    """The request id inside a reply's id, such as `chatcmpl-req_...` or `resp_req_..._...`."""
    match = re.fullmatch(r"(?:[a-z]{1,16}[-_])?(req_00000[0-9a-f]{27})(?:[-_][0-9a-f]{1,32})?", text)
    return match[1] if match else None


def field_at(seconds: float) -> bytes:
    """The field of a new request's first choice."""
    return int(seconds * 1000).to_bytes(8) + random.randbytes(8) + bytes(2)


def field_of(request_id: str, choice: int) -> bytes:
    return bytes.fromhex(request_id[4:]) + choice.to_bytes(2)


def request_id_of(field: bytes) -> str:
    return f"req_{field[:16].hex()}"


def choice_of(field: bytes) -> int:
    return int.from_bytes(field[16:])


def time_of(field: bytes) -> float:
    return int.from_bytes(field[:8]) / 1000


def minute_of(field: bytes) -> int:
    """The minute in which the request began, counted from 1970."""
    return int.from_bytes(field[:8]) // 60_000


def minutes_of(fields: list[bytes]) -> Ints:
    return np.asarray(np.frombuffer(b"".join(fields), FIELD)["milliseconds"] // 60_000, np.int64)


def is_field(name: bytes) -> bool:
    return len(name) == FIELD.itemsize and minute_of(name) < 10**8


class Column(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()
    since: int = 1
    """The version that added it."""
    stored: Callable[[Any], Any] = lambda value: value
    """Turns the fact, or the summary, into what is stored."""
    names: tuple[str, ...] = ()
    """What its numbers stand for, if they stand for names."""


class Facts(NamedTuple):
    """What a record says beside the engine's summary."""

    status: Annotated[Status, Column("u1")]
    ending: Annotated[Ending, Column("u1")]
    api: Annotated[Api, Column("u1")]
    entropy: Annotated[Entropy, Column("u1")]
    unmarkable: Annotated[Unmarkable, Column("u1")]
    complete: Annotated[bool, Column("?")]
    """The reply ended, and every token in its usage was seen with a log-probability."""
    warnings: Annotated[Warnings, Column("<u2")]
    choices: Annotated[int, Column("<u2")]
    prompt_tokens: Annotated[int, Column("<i4")]
    completion_tokens: Annotated[int, Column("<i4")]
    """The usage of the whole request; -1 where none arrived."""
    sampling: Annotated[Sampling, Column("<f4", (4,))]
    user: Annotated[str | None, Column("<u8", since=2, stored=lambda digits: int(digits or "0", 16))] = None
    """A pseudonym of sixteen hex digits."""
    fingerprinted: Annotated[bool, Column("?", since=2)] = False
    """Whether served match stored fingerprints of it."""
    missing_nats: Annotated[float, Column("u1", since=2, stored=lambda nats: int(min(nats, 255)))] = 0
    """Of a `missing` choice: the log of how many times likelier its tokens are without the mark."""


def _column_of(hint: Any) -> Column:
    kind, column = get_args(hint)
    names = get_args(kind) if get_origin(kind) is Literal else ()
    return column._replace(names=names, stored=names.index) if names else column  # type: ignore[no-any-return]


def _evidence(p_values: Any) -> Any:
    return -np.log10(p_values + 1e-300)


_PARTS = len(PARTS)
_FORECAST_VIEWS = np.array([0, 1, *range(_PARTS, _PARTS + len(CHECKPOINTS))])
"""Forecasts are kept for all tokens, for the answer, and at each checkpoint."""

_FACTS = {name: _column_of(hint) for name, hint in get_type_hints(Facts, include_extras=True).items()}
_FIGURES = {
    "tokens": Column("<u4", (_PARTS,), stored=lambda summary: summary.tokens[:_PARTS]),
    "scored": Column("<u4", (_PARTS,), stored=lambda summary: summary.scored[:_PARTS]),
    "nats": Column("<f4", (_PARTS,), stored=lambda summary: summary.nats[:_PARTS]),
    "evidence": Column("<f4", (_PARTS, len(TESTS)), stored=lambda summary: _evidence(summary.p_values[:_PARTS])),
    "checkpoint_evidence": Column(
        "<f2", (len(CHECKPOINTS), len(TESTS)), stored=lambda summary: _evidence(summary.p_values[_PARTS:])
    ),
    "forecasts": Column(
        "u1",
        (len(_FORECAST_VIEWS), len(TESTS), len(CANDIDATES)),
        stored=lambda summary: summary.forecasts.take(_FORECAST_VIEWS, axis=0) * 255 + 0.5,
    ),
    "fates": Column("<u4", (len(FATES),), stored=lambda summary: summary.fates),
    "repeated": Column("<u4", stored=lambda summary: summary.repeated),
    "histogram": Column(
        "<u2", (len(SURPRISAL_EDGES) + 1,), stored=lambda summary: np.minimum(summary.histogram, 2**16 - 1)
    ),
}
_STAMP = {
    "writer": Column("<u8", since=2, stored=lambda _: 0),
    "seal": Column("<u4", since=2, stored=lambda _: 0),
}
"""Which seal covers the record. Filled in on its way to Redis; zero where there is no signing key."""

COLUMNS = {"version": Column("u1", stored=lambda _: VERSION)} | dict(
    sorted((_FACTS | _FIGURES | _STAMP).items(), key=lambda item: item[1].since)
)
ROW = np.dtype([(name, column.dtype, column.shape) for name, column in COLUMNS.items()])


def _offset(name: str) -> int:
    return ROW.fields[name][1]  # type: ignore[index]


_ROW_SIZES = {
    version: sum(ROW[name].itemsize for name, column in COLUMNS.items() if column.since <= version)
    for version in range(1, VERSION + 1)
}
STATUS_BYTE, STAMP_BYTES = _offset("status"), slice(_offset("writer"), _offset("seal") + ROW["seal"].itemsize)


class Labels(msgspec.Struct, array_like=True, frozen=True):
    model: str
    workload: str
    backend: str
    key: str | None = None
    scheme: int = 0
    context_width: int = 0
    dedup: int = 0
    parameters: tuple[float, ...] = ()
    caller: str = ""
    """The name of the token."""

    @property
    def watermark(self) -> Watermark | None:
        if self.key is None:
            return None
        scheme = SCHEMES[self.scheme]
        fields = {
            "key": self.key,
            "scheme": scheme,
            "context_width": self.context_width,
            "dedup": DEDUPS[self.dedup],
        }
        return Watermark.model_validate(fields | dict(zip(PARAMETERS[scheme], self.parameters, strict=True)))


@lru_cache(maxsize=4096)
def encode_labels(model: str, workload: str, backend: str, mark: Watermark | None, caller: str = "") -> bytes:
    names = stored_model(model), stored_workload(workload), stored_backend(backend)
    if mark is None:
        return msgspec.msgpack.encode(Labels(*names, caller=caller))
    scheme, dedup, parameters = SCHEMES.index(mark.scheme), DEDUPS.index(mark.dedup), mark.parameters.values()
    return msgspec.msgpack.encode(
        Labels(*names, mark.key, scheme, mark.context_width, dedup, tuple(map(float, parameters)), caller)
    )


def stored_model(name: str) -> str:
    return name.encode()[-MAX_MODEL_BYTES:].decode(errors="ignore")


def stored_backend(name: str) -> str:
    return name.encode()[-MAX_BACKEND_BYTES:].decode(errors="ignore")


def stored_workload(label: str, version: int = VERSION) -> str:
    return label.encode()[: 32 if version == 1 else MAX_WORKLOAD_BYTES].decode(errors="ignore")


decode_labels = msgspec.msgpack.Decoder(Labels).decode


@lru_cache(maxsize=4096)
def read_labels(packed: bytes) -> tuple[Labels, Watermark | None]:
    labels = decode_labels(packed)
    return labels, labels.watermark


_SOURCES = [(column.stored, Facts._fields.index(name) if name in _FACTS else -1) for name, column in COLUMNS.items()]


def encode(facts: Facts, summary: Summary, labels: bytes) -> bytes:
    sources = (*facts, summary)
    return np.array(tuple([stored(sources[index]) for stored, index in _SOURCES]), ROW).tobytes() + labels


class UnknownVersionError(ValueError):
    def __init__(self, version: int) -> None:
        super().__init__(f"a record has format version {version}; this Dandyroll reads up to {VERSION}")


def padded(value: bytes) -> bytes:
    """A record of any version, laid out as the latest. It still says which version it was."""
    if (size := _ROW_SIZES.get(value[0])) is None:
        raise UnknownVersionError(value[0])
    return value[:size] + bytes(ROW.itemsize - size) + value[size:]


def unpadded(row: bytes, labels: bytes) -> bytes:
    """The record as it was stored."""
    return row[: _ROW_SIZES.get(row[0])] + labels


Stored = tuple[list[bytes], list[bytes]]
"""The fields and the values of some records, as Redis has them."""

_EARLIER = {bytes([version]) for version in range(1, VERSION)}


class Page(NamedTuple):
    """Records of one tenant, close together in time, as arrays."""

    tenant: str
    fields: NDArray[np.void]
    rows: NDArray[np.void]
    label_ids: Ints
    labels: list[bytes]
    """Each distinct value once; `label_ids` points here."""

    def take(self, positions: Ints) -> "Page":
        return self._replace(
            fields=self.fields.take(positions), rows=self.rows.take(positions), label_ids=self.label_ids[positions]
        )

    def where(self, wanted: Mask) -> "Page":
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def in_order(self) -> "Page":
        return self.take(np.argsort(self.fields.view(f"S{FIELD.itemsize}")))

    def stored(self) -> Iterator[tuple[bytes, bytes]]:
        fields, rows = (array.view(f"V{array.itemsize}").tolist() for array in (self.fields, self.rows))
        for field, row, index in zip(fields, rows, self.label_ids.tolist(), strict=True):
            yield field, unpadded(row, self.labels[index])


def page_of(tenant: str, fields: list[bytes], values: list[bytes]) -> tuple[Page, list[tuple[bytes, bytes]]]:
    """The records as a page, and the field and value of each one that cannot be read."""
    latest = [padded(value) if value[:1] in _EARLIER else value for value in values]
    ids: dict[bytes, int] = defaultdict(count().__next__)
    tails = map(itemgetter(slice(ROW.itemsize, None)), latest)
    label_ids = np.fromiter(map(ids.__getitem__, tails), np.int64, len(latest))
    rows = np.fromiter(latest, f"S{ROW.itemsize}", len(latest)).view(ROW)

    readable = np.fromiter(map(_are_labels, ids), bool, len(ids))[label_ids]
    readable &= (rows["version"] > 0) & (rows["version"] <= VERSION) & np.isfinite(rows["nats"][:, 0])
    for name, column in COLUMNS.items():
        if column.names:
            readable &= rows[name] < len(column.names)
    page = Page(tenant, np.frombuffer(b"".join(fields), FIELD), rows, label_ids, list(ids))
    return page.where(readable), [(fields[index], values[index]) for index in np.flatnonzero(~readable)]


def _are_labels(packed: bytes) -> bool:
    try:
        read_labels(packed)
    except (msgspec.DecodeError, ValueError, IndexError, RecursionError):
        return False
    return True
