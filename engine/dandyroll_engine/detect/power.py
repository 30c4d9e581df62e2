"""Whether the text-only test would have found a mark.

Without a model the entropy of a text is unknown, so a low figure is assumed, and stated.
"""

import bisect
import re
from functools import lru_cache

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats
from dandyroll_engine.carrier.forecast import text_power
from dandyroll_engine.carrier.informed_test import BIN_PROBABILITIES
from dandyroll_engine.schemes import Scheme

POWER = 0.99
"""`not_watermarked` needs at least this chance that a mark would have been found."""

PROSE_NATS, OTHER_NATS = 0.4, 0.12
"""Per token. A small model at temperature 0.7 writes stories with 0.9, and Python answers with 0.17."""

_FREEST = -np.log(BIN_PROBABILITIES[1:])
FREE_TOKENS: Floats = np.append(0, _FREEST * np.exp(-_FREEST) / (_FREEST * np.exp(-_FREEST)).sum())
"""The share of each surprisal bin among tokens whose surprisal is exponential, with a mean of 1 nat."""

_NOT_PROSE = re.compile(r"[][{}()<>=_|\\/`$+^\d]")


def assumed_nats(text: str | None, tokens: int, temperature: float | None) -> float:
    """Code, data and arithmetic leave a model less freedom than prose.

    So do a low temperature, and a script that the tokenizer cuts into tokens of under four bytes.
    """
    nats = OTHER_NATS
    if text and (words := " ".join(text.split())) and _NOT_PROSE.subn("", words)[1] < 0.02 * len(words):
        nats = max(nats, round(PROSE_NATS * min(1, len(words.encode()) / max(tokens, 1) / 4), 2))
    return nats * (1 if temperature is None else min(1, temperature / 0.7))


@lru_cache(maxsize=1024)
def tokens_needed(scheme: Scheme, nats: float, level: float) -> int:
    """The scored tokens from which a mark of `nats` a token gets a p-value under `level`, with the chance POWER."""
    shares, cumulants = min(nats, 1) * FREE_TOKENS, scheme.score_cumulants(BIN_PROBABILITIES)
    shares[0] = 1 - min(nats, 1)
    z = -special.ndtri(level)

    def enough(tokens: int) -> bool:
        return text_power(np.rint(tokens * shares).astype(np.int64), cumulants, scheme.score_step, z) >= POWER

    return bisect.bisect(range(10**9), False, key=enough)
