"""The text-only test: token ids and a key, nothing else."""

from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Ints
from dandyroll_engine.contexts import scored_positions
from dandyroll_engine.prf import text_words
from dandyroll_engine.schemes import Scheme


class TextTest(NamedTuple):
    score: float
    scored_tokens: int
    p_value: float


def text_test(tokens: Ints, scheme: Scheme, key: int, width: int, *, padded: bool = False) -> TextTest:
    """With `padded`, the result is that of vLLM's detector."""
    scored = scored_positions(tokens, width, padded=padded)
    score = scheme.scores(text_words(scheme.subkeys(key), tokens, width)) @ scored
    count = np.count_nonzero(scored)
    return TextTest(float(score), int(count), float(scheme.p_value(score, np.asarray(count))))
