"""The record of one choice, as it is stored: an 18-byte field that names it, and a value.

The value is a row of fixed size, which lets a report read a million records as arrays, and then the labels in
MessagePack. Each version only adds columns at the row's end, so an earlier record is a later one whose new columns are
zero. Names such as statuses are stored by position: append to them, never reorder.
"""

import random
import re
import time
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from itertools import compress, count
from operator import itemgetter
from typing import Literal, NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from dandyroll_engine import ExplainedError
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

NAMES: dict[str, tuple[str, ...]] = {
    "status": STATUSES,
    "ending": ENDINGS,
    "api": get_args(Api),
    "entropy": ENTROPIES,
    "unmarkable": get_args(Unmarkable),
}
"""The columns that store a name by its position."""

MAX_MODEL_BYTES, MAX_WORKLOAD_BYTES, MAX_BACKEND_BYTES = 80, 128, 48

_PARTS = len(PARTS)
_FORECAST_VIEWS = np.array([0, 1, *range(_PARTS, _PARTS + len(CHECKPOINTS))])
"""Forecasts are kept for all tokens, for the answer, and at each checkpoint."""

FIELD = np.dtype([("milliseconds", ">u8"), ("nonce", ">u8"), ("choice", ">u2")])
"""A record's name in its Redis hash: the request's id, then the choice."""

ROW = np.dtype(
    [
        ("version", "u1"),
        *((name, "u1") for name in NAMES),
        ("complete", "?"),
        ("warnings", "<u2"),
        ("choices", "<u2"),
        ("prompt_tokens", "<i4"),
        ("completion_tokens", "<i4"),
        ("sampling", "<f4", (4,)),
        ("tokens", "<u4", (_PARTS,)),
        ("scored", "<u4", (_PARTS,)),
        ("nats", "<f4", (_PARTS,)),
        ("evidence", "<f4", (_PARTS, len(TESTS))),  # -log10 of the p-value
        ("checkpoint_evidence", "<f2", (len(CHECKPOINTS), len(TESTS))),
        ("forecasts", "u1", (len(_FORECAST_VIEWS), len(TESTS), len(CANDIDATES))),  # in 255ths
        ("fates", "<u4", (len(FATES),)),
        ("repeated", "<u4"),
        ("histogram", "<u2", (len(SURPRISAL_EDGES) + 1,)),
        ("user", "<u8"),  # version 2 added the columns from here on
        ("fingerprinted", "?"),
        ("missing_nats", "u1"),
        ("writer", "<u8"),  # these two are the stamp, which the shipper fills in; zero without a signing key
        ("seal", "<u4"),
    ]
)

_OFFSETS = {name: field[1] for name, field in (ROW.fields or {}).items()}
_ROW_SIZES = {1: _OFFSETS["user"], 2: ROW.itemsize}
STATUS_BYTE, STAMP_BYTES = _OFFSETS["status"], slice(_OFFSETS["writer"], _ROW_SIZES[2])


def new_request_id() -> str:
    """Return a new id, whose time tells where its records are. It is no secret: receipts need a token."""
    return request_id_of(field_at(time.time()))


def request_id_in(text: str) -> str | None:
    """Return the request id inside a reply's id, such as `chatcmpl-req_...` or `resp_req_..._...`."""
    match = re.fullmatch(r"(?:[a-z]{1,16}[-_])?(req_00000[0-9a-f]{27})(?:[-_][0-9a-f]{1,32})?", text)
    return match[1] if match else None


def field_at(seconds: float) -> bytes:
    """Return the field of the first choice of a new request at that time."""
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
    """Return the minute in which the request began, counted from 1970."""
    return int.from_bytes(field[:8]) // 60_000


def minutes_of(fields: list[bytes]) -> Ints:
    return np.asarray(np.frombuffer(b"".join(fields), FIELD)["milliseconds"] // 60_000, np.int64)


def is_field(name: bytes) -> bool:
    return len(name) == FIELD.itemsize and minute_of(name) < 10**8


class Facts(NamedTuple):
    """What a record says beside the engine's summary."""

    status: Status
    ending: Ending
    api: Api
    entropy: Entropy
    unmarkable: Unmarkable
    complete: bool
    """The reply ended, and every token in its usage was seen with a log-probability."""
    warnings: Warnings
    choices: int
    prompt_tokens: int
    completion_tokens: int
    """The usage of the whole request; -1 where none arrived."""
    sampling: Sampling
    user: str | None = None
    """A pseudonym of sixteen hex digits."""
    fingerprinted: bool = False
    """Whether served match stored fingerprints of the text."""
    missing_nats: float = 0
    """Of a `missing` choice: the log of how many times likelier its tokens are without the mark."""


def encode(facts: Facts, summary: Summary, labels: bytes) -> bytes:
    """Return a record's value, with no stamp yet. `labels` come from `encode_labels`."""
    names = [known.index(getattr(facts, column)) for column, known in NAMES.items()]
    request = facts.warnings, facts.choices, facts.prompt_tokens, facts.completion_tokens, facts.sampling
    evidence = -np.log10(summary.p_values + 1e-300)
    by_part = summary.tokens[:_PARTS], summary.scored[:_PARTS], summary.nats[:_PARTS], evidence[:_PARTS]
    forecasts = summary.forecasts.take(_FORECAST_VIEWS, axis=0) * 255 + 0.5
    counts = summary.fates, summary.repeated, np.minimum(summary.histogram, 2**16 - 1)
    version_2 = int(facts.user or "0", 16), facts.fingerprinted, int(min(facts.missing_nats, 255)), 0, 0
    row = VERSION, *names, facts.complete, *request, *by_part, evidence[_PARTS:], forecasts, *counts, *version_2
    return np.array(row, ROW).tobytes() + labels


class Labels(msgspec.Struct, array_like=True, frozen=True):
    """The part of a record whose size varies: its names, and its watermark's settings."""

    model: str
    workload: str
    backend: str
    key: str | None = None
    scheme: int = 0
    context_width: int = 0
    dedup: int = 0
    parameters: tuple[float, ...] = ()
    caller: str = ""
    """The name of the caller's token."""


decode_labels = msgspec.msgpack.Decoder(Labels).decode


@lru_cache(maxsize=4096)
def encode_labels(model: str, workload: str, backend: str, mark: Watermark | None, caller: str = "") -> bytes:
    names = stored_model(model), stored_workload(workload), stored_backend(backend)
    if mark is None:
        return msgspec.msgpack.encode(Labels(*names, caller=caller))
    scheme, dedup = SCHEMES.index(mark.scheme), DEDUPS.index(mark.dedup)
    parameters = tuple(map(float, mark.parameters.values()))
    return msgspec.msgpack.encode(Labels(*names, mark.key, scheme, mark.context_width, dedup, parameters, caller))


@lru_cache(maxsize=4096)
def read_labels(packed: bytes) -> tuple[Labels, Watermark | None]:
    """Return the labels, and the watermark that they describe."""
    labels = decode_labels(packed)
    if labels.key is None:
        return labels, None
    scheme, dedup = SCHEMES[labels.scheme], DEDUPS[labels.dedup]
    fields = {"key": labels.key, "scheme": scheme, "context_width": labels.context_width, "dedup": dedup}
    return labels, Watermark.model_validate(fields | dict(zip(PARAMETERS[scheme], labels.parameters, strict=True)))


def stored_model(name: str) -> str:
    return name.encode()[-MAX_MODEL_BYTES:].decode(errors="ignore")


def stored_backend(name: str) -> str:
    return name.encode()[-MAX_BACKEND_BYTES:].decode(errors="ignore")


def stored_workload(label: str, version: int = VERSION) -> str:
    return label.encode()[: 32 if version == 1 else MAX_WORKLOAD_BYTES].decode(errors="ignore")


class UnknownVersionError(ExplainedError, ValueError):
    def __init__(self, version: int) -> None:
        super().__init__(f"a record has format version {version}; this Dandyroll reads up to {VERSION}")


def padded(value: bytes) -> bytes:
    """Return a record of any version, laid out as the latest. It still says which version it was."""
    if (size := _ROW_SIZES.get(value[0])) is None:
        raise UnknownVersionError(value[0])
    return value[:size] + bytes(ROW.itemsize - size) + value[size:]


Stored = tuple[list[bytes], list[bytes]]
"""The fields and the values of some records, as Redis has them."""


def subset(stored: Stored, wanted: Sequence[bool]) -> Stored:
    return stored if all(wanted) else (list(compress(stored[0], wanted)), list(compress(stored[1], wanted)))


def in_hours(stored: Stored, hours: Container[int]) -> Stored:
    return subset(stored, [minute // 60 in hours for minute in minutes_of(stored[0]).tolist()])


class Page(NamedTuple):
    """Records of one tenant, close together in time, as arrays."""

    tenant: str
    fields: NDArray[np.void]
    rows: NDArray[np.void]
    label_ids: Ints
    labels: list[bytes]
    """Each distinct value once; `label_ids` points here."""

    def take(self, positions: Ints) -> "Page":
        fields, rows = self.fields.take(positions), self.rows.take(positions)
        return Page(self.tenant, fields, rows, self.label_ids[positions], self.labels)

    def where(self, wanted: Mask) -> "Page":
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def in_order(self) -> "Page":
        return self.take(np.argsort(self.fields.view(f"S{FIELD.itemsize}")))

    def request_ids(self) -> NDArray[np.bytes_]:
        digits = self.fields.view(np.uint8).reshape(len(self.rows), -1)[:, :16].tobytes().hex()
        return np.char.add(b"req_", np.frombuffer(digits.encode(), "S32"))

    def stored(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield each record's field and value, byte for byte as they were stored."""
        fields, rows = (array.view(f"V{array.itemsize}").tolist() for array in (self.fields, self.rows))
        for field, row, index in zip(fields, rows, self.label_ids.tolist(), strict=True):
            yield field, row[: _ROW_SIZES.get(row[0])] + self.labels[index]


def page_of(tenant: str, fields: list[bytes], values: list[bytes]) -> tuple[Page, list[tuple[bytes, bytes]]]:
    """Return the records as a page, and the field and value of each one that cannot be read."""
    earlier = {bytes([version]) for version in range(1, VERSION)}
    latest = [padded(value) if value[:1] in earlier else value for value in values]
    ids: dict[bytes, int] = defaultdict(count().__next__)
    tails = map(itemgetter(slice(ROW.itemsize, None)), latest)
    label_ids = np.fromiter(map(ids.__getitem__, tails), np.int64, len(latest))
    rows = np.fromiter(latest, f"S{ROW.itemsize}", len(latest)).view(ROW)

    readable = np.fromiter(map(_are_labels, ids), bool, len(ids))[label_ids]
    readable &= (rows["version"] > 0) & (rows["version"] <= VERSION) & np.isfinite(rows["nats"][:, 0])
    for column, names in NAMES.items():
        readable &= rows[column] < len(names)
    page = Page(tenant, np.frombuffer(b"".join(fields), FIELD), rows, label_ids, list(ids))
    return page.where(readable), [(fields[index], values[index]) for index in np.flatnonzero(~readable)]


def _are_labels(packed: bytes) -> bool:
    try:
        read_labels(packed)
    except (msgspec.DecodeError, ValueError, IndexError, RecursionError):
        return False
    return True
