"""How a text was sampled, where its tenant marks near-greedy requests among near ties.

The choice rests on the text and the hints, never on a key, so it costs no false positives.
"""

import numpy as np

from dandyroll_engine import near_ties
from dandyroll_engine.detect.rescoring import USUAL_SAMPLING
from dandyroll_engine.detect.scorer import Reading
from dandyroll_engine.sampling import Sampling

_COOL = 0.5
"""A request below this temperature was sampled among near ties, or else carries too little for a mistake to matter."""

_SCORER_ERROR, _MOST_OUTSIDE = 0.2, 0.06
"""A scorer that lacks the prompt puts about 3% of a tied text's tokens outside the margin by more than that error."""


def likely_sampling(reading: Reading, asked: Sampling | None, margin: float | None) -> Sampling:
    if margin and (_is_cool(asked) if asked else _looks_tied(reading, margin)):
        return near_ties.sampling(margin)
    return USUAL_SAMPLING if asked is None or asked.greedy else asked


def least_temperature(asked: Sampling | None, margin: float | None) -> float | None:
    """One that leaves no more entropy than the text may have had: 0 for greedy, and None if nothing is known."""
    if margin and (asked is None or _is_cool(asked)):
        return margin / 3  # a margin of 1.4 leaves code as much as a temperature of 0.7, and prose half as much
    return asked and (0 if asked.greedy else asked.temperature)


def _is_cool(asked: Sampling) -> bool:
    return asked.greedy or asked.temperature < _COOL


def _looks_tied(reading: Reading, margin: float) -> bool:
    return bool(np.mean(reading.rival_logprobs[:, 0] - reading.logprobs > margin + _SCORER_ERROR) <= _MOST_OUTSIDE)
