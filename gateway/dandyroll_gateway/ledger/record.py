"""The record of one choice, format version 1: a row of fixed size, then its labels in MessagePack.

The fixed row lets a report read a million records as arrays. Every tuple of names below is stored
by position: append to them, and change nothing else without a new VERSION and a migration.
"""

import random
import re
import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

import msgspec
import numpy as np

from dandyroll_engine.sampling import Sampling
from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, FATES, PARTS, SURPRISAL_EDGES, TESTS, Summary
from dandyroll_engine.watermark import PARAMETERS, Dedup, SchemeName, Watermark
from dandyroll_policies.reasons import Reason
from dandyroll_policies.tenant import Unmarkable

VERSION = 1

Status = Literal["marked", "weak", "missing", "bypassed", "off", "unchecked"]
Ending = Literal["stop", "length", "tool_calls", "other", "client_left", "backend_failed", "gateway_stopped"]
Api = Literal["chat", "completions", "responses"]
Entropy = Literal["exact", "estimated", "skewed"]

STATUSES: tuple[Status, ...] = get_args(Status)
ENDINGS: tuple[Ending, ...] = get_args(Ending)
APIS: tuple[Api, ...] = get_args(Api)
ENTROPIES: tuple[Entropy, ...] = get_args(Entropy)
UNMARKABLES: tuple[Unmarkable, ...] = get_args(Unmarkable)
SCHEMES: tuple[SchemeName, ...] = get_args(SchemeName)
DEDUPS: tuple[Dedup, ...] = get_args(Dedup)

FORECAST_VIEWS = np.array([0, 1, *range(len(PARTS), len(PARTS) + len(CHECKPOINTS))])
"""Forecasts are kept for all tokens, for the answer, and at each checkpoint."""

_SHARES = [round(step / 255, 3) for step in range(256)]

MAX_MODEL_BYTES, MAX_WORKLOAD_BYTES, MAX_BACKEND_BYTES = 80, 32, 48

FIELD = np.dtype([("milliseconds", ">u8"), ("nonce", ">u8"), ("choice", ">u2")])
"""A record's name in Redis: the request's id, then the choice."""

ROW = np.dtype(
    [
        ("version", "u1"),
        ("status", "u1"),
        ("ending", "u1"),
        ("api", "u1"),
        ("entropy", "u1"),
        ("unmarkable", "u1"),
        ("complete", "?"),  # the reply ended, and every token in its usage was seen with a log-probability
        ("reasons", "<u2"),
        ("choices", "<u2"),
        ("prompt_tokens", "<i4"),  # usage of the whole request; -1 where none arrived
        ("completion_tokens", "<i4"),
        ("sampling", "<f4", 4),
        ("tokens", "<u4", len(PARTS)),
        ("scored", "<u4", len(PARTS)),
        ("nats", "<f4", len(PARTS)),
        ("evidence", "<f4", (len(PARTS), len(TESTS))),  # -log10 of the p-value
        (
            "checkpoint_evidence",
            "<f2",
            (len(CHECKPOINTS), len(TESTS)),
        ),  # reached if the answer scored as many
        ("forecasts", "u1", (len(FORECAST_VIEWS), len(TESTS), len(CANDIDATES))),  # in 255ths
        ("fates", "<u4", len(FATES)),
        ("repeated", "<u4"),
        ("histogram", "<u2", len(SURPRISAL_EDGES) + 1),  # each count stops at 65,535
    ]
)


class Labels(msgspec.Struct, array_like=True, frozen=True):
    model: str
    workload: str
    backend: str
    key: str | None = None
    scheme: int = 0
    context_width: int = 0
    dedup: int = 0
    parameters: tuple[float, ...] = ()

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


class Facts(NamedTuple):
    """What a record says beside the engine's summary."""

    status: Status
    ending: Ending
    api: Api
    entropy: Entropy
    unmarkable: Unmarkable
    complete: bool
    reasons: Reason
    choices: int
    prompt_tokens: int
    completion_tokens: int
    sampling: Sampling


def new_request_id() -> str:
    """It holds the time, which tells where its records are. It is no secret: receipts need a token."""
    return f"req_{time.time_ns() // 10**6:016x}{random.getrandbits(64):016x}"


def is_request_id(text: str) -> bool:
    return re.fullmatch(r"req_00000[0-9a-f]{27}", text) is not None


def field_of(request_id: str, choice: int) -> bytes:
    return bytes.fromhex(request_id[4:]) + choice.to_bytes(2)


def time_of(field: bytes) -> float:
    return int.from_bytes(field[:8]) / 1000


@lru_cache(maxsize=4096)
def encode_labels(model: str, workload: str, backend: str, mark: Watermark | None) -> bytes:
    names = (
        _tail(model, MAX_MODEL_BYTES),
        _tail(workload, MAX_WORKLOAD_BYTES),
        _tail(backend, MAX_BACKEND_BYTES),
    )
    if mark is None:
        return msgspec.msgpack.encode(Labels(*names))
    scheme, dedup, parameters = SCHEMES.index(mark.scheme), DEDUPS.index(mark.dedup), mark.parameters.values()
    return msgspec.msgpack.encode(
        Labels(*names, mark.key, scheme, mark.context_width, dedup, tuple(map(float, parameters)))
    )


def _tail(text: str, size: int) -> str:
    return text.encode()[-size:].decode(errors="ignore")


decode_labels = msgspec.msgpack.Decoder(Labels).decode


def encode(facts: Facts, summary: Summary, labels: bytes) -> bytes:
    parts = len(PARTS)
    evidence = -np.log10(summary.p_values + 1e-300)
    row = (
        VERSION,
        STATUSES.index(facts.status),
        ENDINGS.index(facts.ending),
        APIS.index(facts.api),
        ENTROPIES.index(facts.entropy),
        UNMARKABLES.index(facts.unmarkable),
        facts.complete,
        facts.reasons,
        facts.choices,
        facts.prompt_tokens,
        facts.completion_tokens,
        facts.sampling,
        summary.tokens[:parts],
        summary.scored[:parts],
        summary.nats[:parts],
        evidence[:parts],
        evidence[parts:],
        summary.forecasts.take(FORECAST_VIEWS, axis=0) * 255 + 0.5,
        summary.fates,
        summary.repeated,
        np.minimum(summary.histogram, 2**16 - 1),
    )
    return np.array(row, ROW).tobytes() + labels


class UnknownVersionError(ValueError):
    def __init__(self, version: int) -> None:
        super().__init__(f"a record has format version {version}; this Dandyroll reads up to {VERSION}")


def as_json(tenant: str, field: bytes, value: bytes, *, scores: bool) -> dict[str, Any]:
    """A record as users see it. Without `scores` it leaves out the p-values, which help to forge or strip a mark."""
    if value[0] != VERSION:
        raise UnknownVersionError(value[0])
    cells = np.frombuffer(value, ROW, 1).item()
    row: dict[str, Any] = {
        name: cell.tolist() if isinstance(cell, np.ndarray) else cell
        for name, cell in zip(ROW.names or (), cells, strict=True)
    }
    labels, mark, mark_fields = _read_labels(value[ROW.itemsize :])
    temperature, top_p, top_k, min_p = map(_rounded, row["sampling"])

    def p_values(evidence: list[float]) -> dict[str, float | None]:
        text, informed = (10**-figure if mark else None for figure in evidence)
        return {"p_value": text, "p_value_informed": informed} if scores else {}

    def part(index: int) -> dict[str, Any]:
        counts = {"tokens": row["tokens"][index], "scored_tokens": row["scored"][index]}
        return counts | {"carrier_nats": _rounded(row["nats"][index])} | p_values(row["evidence"][index])

    def forecast(index: int) -> dict[str, Any]:
        tests = zip(TESTS, row["forecasts"][index], strict=True)
        return {"forecast": {test: [_SHARES[power] for power in powers] for test, powers in tests}}

    checkpoints = [
        {"scored_tokens": count} | p_values(row["checkpoint_evidence"][index]) | forecast(2 + index)
        for index, count in enumerate(CHECKPOINTS)
        if count <= row["scored"][1]
    ]
    return {
        "version": VERSION,
        "id": f"req_{field[:16].hex()}",
        "choice": int.from_bytes(field[16:]),
        "choices": row["choices"],
        "time": datetime.fromtimestamp(time_of(field), UTC).isoformat(timespec="milliseconds"),
        "tenant": tenant,
        "model": labels.model,
        "workload": labels.workload,
        "backend": labels.backend,
        "api": APIS[row["api"]],
        "status": STATUSES[row["status"]],
        "warnings": Reason(row["reasons"]).labels,
        "key": labels.key,
        "watermark": mark_fields and dict(mark_fields),
        "distorts_output": bool(mark and mark.distorts and STATUSES[row["status"]] != "bypassed"),
        "unmarkable": UNMARKABLES[row["unmarkable"]],
        "sampling": Sampling(temperature, top_p, int(top_k), min_p)._asdict(),
        "ending": ENDINGS[row["ending"]],
        "complete": row["complete"],
        "usage": {name: None if row[name] < 0 else row[name] for name in ("prompt_tokens", "completion_tokens")},
        "entropy": ENTROPIES[row["entropy"]],
        **part(0),
        **forecast(0),
        "dedup_share": round(row["repeated"] / max(1, row["tokens"][0]), 4),
        "token_fates": dict(zip(FATES, row["fates"], strict=True)),
        "surprisal_histogram": {"edges": SURPRISAL_EDGES, "counts": row["histogram"]},
        "answer": part(1) | forecast(1) | {"checkpoints": checkpoints},
        "reasoning": part(2),
        "tool": part(3),
    }


@lru_cache(maxsize=4096)
def _read_labels(packed: bytes) -> tuple[Labels, Watermark | None, dict[str, Any] | None]:
    labels = decode_labels(packed)
    mark = labels.watermark
    return labels, mark, msgspec.json.decode(mark.to_json()) if mark else None


def _rounded(single_precision: float) -> float:
    return float(f"{single_precision:.6g}")
