"""The sums that a report is made from, and how a page of records becomes them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Floats, Ints, Mask
from dandyroll_engine.summary import CANDIDATES, CHECKPOINTS, FATES, LEVEL, PARTS, SURPRISAL_EDGES, TESTS
from dandyroll_gateway.ledger.causes import OUTCOMES as OUTCOMES
from dandyroll_gateway.ledger.causes import SHORT as SHORT
from dandyroll_gateway.ledger.causes import UNMARKED as UNMARKED
from dandyroll_gateway.ledger.record import ENTROPIES, STATUSES
from dandyroll_policies.decision import Warnings

LONG = 200
"""Tokens of the answer, above which the EU code of practice asks for a watermark."""

COOL = 0.5
"""A temperature under this one costs much of the carrier."""

RESPONSE_NATS_EDGES = (1, 2, 5, 10, 20, 50, 100)

_SURFACE = (1 + len(CHECKPOINTS), len(TESTS), len(CANDIDATES))

SUMS = np.dtype(
    [
        ("statuses", "f8", len(STATUSES)),
        ("status_tokens", "f8", len(STATUSES)),
        ("outcomes", "f8", len(OUTCOMES)),
        ("outcome_tokens", "f8", len(OUTCOMES)),
        ("long", "f8", len(OUTCOMES)),
        ("long_weak", "f8"),
        ("missing_odds", "f8"),  # how many times likelier each `missing` response is without the mark
        ("warnings", "f8", len(Warnings)),
        ("incomplete", "f8"),
        ("estimated", "f8"),
        ("scored", "f8"),
        ("matchable", "f8"),
        ("usage", "f8", 3),  # requests, their prompt tokens and their completion tokens
        ("nats", "f8"),  # not of skewed records, as for every figure of entropy and every forecast
        # Over the responses that had the mark applied: `marked` and `weak`.
        ("fates", "f8", len(FATES)),
        ("skewed", "f8"),
        ("cool", "f8"),
        ("cool_detectable", "f8"),
        # Over those of them whose entropy is not skewed.
        ("carrier_nats", "f8"),
        ("carrier_tokens", "f8"),
        ("surprisals", "f8", len(SURPRISAL_EDGES) + 1),
        ("response_nats", "f8", len(RESPONSE_NATS_EDGES) + 1),
        ("reached", "f8", _SURFACE[0]),  # the whole response, then each checkpoint
        ("detected", "f8", _SURFACE),
        ("forecast", "f8", _SURFACE),
    ]
)
"""Doubles throughout, so that they add as one vector. Counts are exact up to 2**53."""

_ALL, _ANSWER = PARTS.index("all"), PARTS.index("answer")
_WEAK = STATUSES.index("weak")
_APPLIED_ONLY, _MEASURED_ONLY = (
    sum(SUMS[name].itemsize for name in takewhile(first.__ne__, SUMS.names or ())) // 8
    for first in ("fates", "carrier_nats")
)
_ODDS = np.expm1(np.arange(256))
_NEEDED_EVIDENCE = np.log10(np.array(CANDIDATES) / LEVEL).round(6).tolist()


def named(vectors: Floats) -> NDArray[np.void]:
    return np.ascontiguousarray(vectors).view(SUMS)[:, 0]


def is_skewed(rows: NDArray[np.void]) -> Mask:
    return np.asarray(rows["entropy"] == ENTROPIES.index("skewed"))


def is_long(rows: NDArray[np.void]) -> Mask:
    return np.asarray(rows["tokens"][:, _ANSWER] > LONG)


def sum_runs(rows: NDArray[np.void], starts: Ints, outcomes: Ints, first_choices: Mask) -> Floats:
    """SUMS, as one vector for each run of `rows`. The rows of a run share outcome, status and `is_skewed`."""
    sums = np.zeros(len(starts), SUMS)
    runs, lengths = np.arange(len(starts)), np.diff(starts, append=len(rows))
    status, outcome = rows["status"][starts], outcomes[starts]

    def total(values: NDArray[Any], dtype: type = np.float64) -> NDArray[Any]:
        flat = np.add.reduceat(values.reshape(len(rows), -1), starts, dtype=dtype)  # numpy is slow on short axes
        return flat.reshape(len(starts), *values.shape[1:])

    def number(small: NDArray[Any]) -> NDArray[Any]:
        return total(small, np.uint32)

    tokens, long, nats = total(rows["tokens"][:, _ALL]), number(is_long(rows)), rows["nats"][:, _ALL].copy()
    sums["statuses"][runs, status] = sums["outcomes"][runs, outcome] = lengths
    sums["status_tokens"][runs, status] = sums["outcome_tokens"][runs, outcome] = tokens
    sums["long"][runs, outcome], sums["long_weak"] = long, long * (status == _WEAK)
    sums["missing_odds"] = total(_ODDS[rows["missing_nats"]]) * (status == STATUSES.index("missing"))
    warnings = rows["warnings"].copy()
    sums["warnings"] = np.transpose([number(warnings & flag.value > 0) for flag in Warnings])
    sums["incomplete"] = lengths - number(rows["complete"])
    sums["estimated"] = number(rows["entropy"] != ENTROPIES.index("exact"))
    skewed = is_skewed(rows[starts])
    sums["skewed"] = lengths * skewed
    sums["matchable"] = number(rows["fingerprinted"]) * (outcome != OUTCOMES.index("detectable"))
    sums["scored"] = total(rows["scored"][:, _ALL])
    usage = (
        first_choices,
        *(np.maximum(rows[name], 0) * first_choices for name in ("prompt_tokens", "completion_tokens")),
    )
    sums["usage"] = np.transpose([total(counts) for counts in usage])
    sums["nats"] = sums["carrier_nats"] = total(nats) * ~skewed
    sums["carrier_tokens"] = tokens

    sums["fates"], sums["surprisals"] = total(rows["fates"]), total(rows["histogram"])
    at_least = [lengths, *(number(nats >= edge) for edge in RESPONSE_NATS_EDGES), 0 * lengths]
    sums["response_nats"] = -np.diff(at_least, axis=0).T
    sums["cool"] = number(rows["sampling"][:, 0] < COOL)
    sums["cool_detectable"] = sums["cool"] * (outcome == OUTCOMES.index("detectable"))

    # An answer that ends before a checkpoint has neither evidence nor a forecast there.
    scored = rows["scored"][:, _ANSWER].copy()
    sums["reached"] = np.transpose([lengths, *(number(scored >= checkpoint) for checkpoint in CHECKPOINTS)])
    # Half floats compare slowly, but their bits as integers keep the order that matters here.
    whole, checkpoints = rows["evidence"][:, _ALL].T.copy(), rows["checkpoint_evidence"].view(np.int16).T.copy()
    for column, needed in enumerate(_NEEDED_EVIDENCE):
        passed = np.concatenate(((whole >= needed)[:, None], checkpoints >= np.float16(needed).view(np.int16)), axis=1)
        sums["detected"][..., column] = np.add.reduceat(passed, starts, axis=-1, dtype=np.uint32).T
    sums["forecast"] = np.delete(number(rows["forecasts"]), _ANSWER, axis=1) / 255

    vectors = sums.view(np.float64).reshape(len(starts), -1)
    vectors[status > _WEAK, _APPLIED_ONLY:] = 0
    vectors[skewed, _MEASURED_ONLY:] = 0
    return vectors


class Totals:
    """The SUMS of some records by name, and the times of the first and the last."""

    __slots__ = ("first", "last", "vector")

    def __init__(self) -> None:
        self.vector, self.first, self.last = np.zeros(SUMS.itemsize // 8), np.inf, -np.inf

    def add(self, vector: Floats, first: float, last: float) -> None:
        self.vector += vector
        if first < self.first:
            self.first = first
        if last > self.last:
            self.last = last

    def __getitem__(self, name: str) -> Any:
        return self.vector.view(SUMS)[0][name]

    def counts(self, name: str, labels: tuple[str, ...]) -> dict[str, int]:
        return dict(zip(labels, map(int, self[name]), strict=True))

    @property
    def responses(self) -> int:
        return int(self["statuses"].sum())

    @property
    def applied(self) -> int:
        """Responses that had the mark applied."""
        return int(self["statuses"][: _WEAK + 1].sum())

    @property
    def tokens(self) -> int:
        return int(self["status_tokens"].sum())


def combined(parts: Iterable[Totals]) -> Totals:
    whole = Totals()
    for part in parts:
        whole.add(part.vector, part.first, part.last)
    return whole


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
