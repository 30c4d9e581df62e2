"""What became of a response, and so why it cannot be attributed where it cannot."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dandyroll_engine.arrays import Ints
from dandyroll_engine.summary import PARTS, TESTS
from dandyroll_gateway.ledger.record import STATUSES
from dandyroll_policies.decision import Warnings

UNMARKED = ("off", "opted_out", "temperature_zero", "other_bypass", "missing")
OUTCOMES = ("detectable", "short", "predictable", "unchecked", *UNMARKED)
"""What became of a response, for someone who holds only its text. The first three had the mark applied."""

ALPHA = 0.001
"""The false-positive rate at which a response counts as detectable, as in `dandyroll detect`."""

SHORT = 50
"""Scored tokens. A longer text that goes undetected is put down to its wording, not its length."""

_ANSWER, _TOOL = PARTS.index("answer"), PARTS.index("tool")
_MISSING, _BYPASSED, _OFF = (STATUSES.index(name) for name in ("missing", "bypassed", "off"))


def outcomes_of(rows: NDArray[np.void], alpha: float = ALPHA) -> Ints:
    status, warnings, tokens = rows["status"].copy(), rows["warnings"].copy(), rows["tokens"]
    tool_call = tokens[:, _TOOL] > tokens[:, _ANSWER]

    def visible(parts: NDArray[Any]) -> NDArray[Any]:
        return np.where(tool_call, parts[:, _TOOL], parts[:, _ANSWER])

    first_that_holds = {
        "unchecked": status == STATUSES.index("unchecked"),
        "opted_out": (status >= _BYPASSED) & (warnings & Warnings.OPTED_OUT.value > 0),
        "off": status == _OFF,
        "temperature_zero": (status == _BYPASSED) & (warnings & Warnings.TEMPERATURE_ZERO.value > 0),
        "other_bypass": status == _BYPASSED,
        "missing": status == _MISSING,
        "detectable": visible(rows["evidence"][:, :, TESTS.index("text")]) >= round(-math.log10(alpha), 6),
        "short": visible(rows["scored"]) < SHORT,
    }
    numbers = [OUTCOMES.index(name) for name in first_that_holds]
    return np.select(list(first_that_holds.values()), numbers, OUTCOMES.index("predictable"))
