"""A record as users see it."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from dandyroll_engine.sampling import Sampling
from dandyroll_engine.summary import CHECKPOINTS, FATES, SURPRISAL_EDGES, TESTS
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.record import (
    COLUMNS,
    ROW,
    Labels,
    choice_of,
    decode_labels,
    padded,
    request_id_of,
    time_of,
)
from dandyroll_policies.decision import Warnings

_SHARES = np.array([round(step / 255, 3) for step in range(256)])
_ARRAYS = [name for name, column in COLUMNS.items() if column.shape]
_NAMED = {name: column.names for name, column in COLUMNS.items() if column.names}


def as_json(tenant: str, field: bytes, value: bytes, *, scores: bool) -> dict[str, Any]:
    """Without `scores` it leaves out the p-values and `missing_nats`, which help to forge or strip a mark."""
    value = padded(value)
    row: dict[str, Any] = dict(zip(COLUMNS, np.frombuffer(value, ROW, 1).item(), strict=True))
    row["forecasts"] = _SHARES.take(row["forecasts"])
    for name in _ARRAYS:
        row[name] = row[name].tolist()
    named = {name: names[row[name]] for name, names in _NAMED.items()}
    labels, mark, mark_fields = read_labels(value[ROW.itemsize :])
    temperature, top_p, top_k, min_p = map(_rounded, row["sampling"])

    def p_values(evidence: list[float]) -> dict[str, float | None]:
        text, informed = (_p_value(evidence[0]), _p_value(evidence[1])) if mark else (None, None)
        return {"p_value": text, "p_value_informed": informed} if scores else {}

    def part(index: int) -> dict[str, Any]:
        tokens, scored, nats = row["tokens"][index], row["scored"][index], _rounded(row["nats"][index])
        return {"tokens": tokens, "scored_tokens": scored, "carrier_nats": nats, **p_values(row["evidence"][index])}

    def forecast(index: int) -> dict[str, Any]:
        return dict(zip(TESTS, row["forecasts"][index], strict=True))

    def usage(name: str) -> int | None:
        """The first choice has the whole request's, so that records add up."""
        return None if row[name] < 0 else 0 if choice_of(field) else row[name]

    checkpoints = [
        {"scored_tokens": count, **p_values(row["checkpoint_evidence"][index]), "forecast": forecast(2 + index)}
        for index, count in enumerate(CHECKPOINTS)
        if count <= row["scored"][1]
    ]
    return {
        "version": row["version"],
        "id": request_id_of(field),
        "choice": choice_of(field),
        "choices": row["choices"],
        "time": datetime.fromtimestamp(time_of(field), UTC).isoformat(timespec="milliseconds"),
        "tenant": tenant,
        "caller": labels.caller or None,
        "user": f"{row['user']:016x}" if row["user"] else None,
        "model": labels.model,
        "workload": labels.workload,
        "backend": labels.backend,
        **named,
        "warnings": Warnings(row["warnings"]).labels,
        "key": labels.key,
        "watermark": mark_fields and dict(mark_fields),
        "distorts_output": bool(mark and mark.distorts and named["status"] != "bypassed"),
        "sampling": Sampling(temperature, top_p, int(min(2**63, max(0, top_k))), min_p)._asdict(),
        "complete": row["complete"],
        "fingerprinted": row["fingerprinted"],
        **({"missing_nats": row["missing_nats"] or None} if scores else {}),
        "usage": {name: usage(name) for name in ("prompt_tokens", "completion_tokens")},
        **part(0),
        "forecast": forecast(0),
        "dedup_share": round(row["repeated"] / max(1, row["tokens"][0]), 4),
        "token_fates": dict(zip(FATES, row["fates"], strict=True)),
        "surprisal_histogram": {"edges": SURPRISAL_EDGES, "counts": row["histogram"]},
        "answer": part(1) | {"forecast": forecast(1), "checkpoints": checkpoints},
        "reasoning": part(2),
        "tool": part(3),
    }


@lru_cache(maxsize=4096)
def read_labels(packed: bytes) -> tuple[Labels, Watermark | None, dict[str, Any] | None]:
    labels = decode_labels(packed)
    mark = labels.watermark
    return labels, mark, msgspec.json.decode(mark.to_json()) if mark else None


def _p_value(evidence: float) -> float:
    return 10**-evidence if evidence >= 0 else 1


@lru_cache(maxsize=256)  # most are settings, or 0
def _rounded(single_precision: float) -> float:
    return float(f"{single_precision:.6g}")
