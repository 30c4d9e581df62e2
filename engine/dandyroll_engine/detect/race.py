"""Replay a Gumbel-max draw against the tokens that it beat.

Gumbel-max is a race: token j finishes at -ln(u_j) / p_j, and the first wins. Take the drawn token's
-ln u, and the best of its rivals' times, scaled to be Exp(1) too. On unmarked text the log of their
ratio, the lag, is logistic whatever the probabilities are. On marked text the token won, so its lag
is below its log-odds against those rivals. That is worth up to -ln p nats of evidence, where the
token's own u is worth -ln p - (1 - p): at p = 0.9, twenty times as much.
"""

import math

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints, Keys
from dandyroll_engine.carrier.informed_test import BIN_PROBABILITIES
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import context_state, token_word, uniform

_FIRST_EDGE, _STEP, _CLASSES = -9.0, 1 / 3, 44
_EDGES = _FIRST_EDGE + _STEP * np.arange(_CLASSES - 1)


@compiled
def race_outcomes(subkeys: Keys, tokens: Ints, width: int, positions: Ints, rivals: Ints, shares: Floats) -> Ints:
    """The class of the lag, joint over a candidate's subkeys: (candidates, positions).

    `rivals` and their `shares`, which sum to 1, have a row for each of `positions`.
    """
    outcomes = np.zeros((len(subkeys), len(positions)), np.int64)
    for candidate in range(len(subkeys)):
        for key in subkeys[candidate]:
            for index, position in enumerate(positions):
                state, best = context_state(key, tokens[position - width : position]), np.inf
                for rival in range(rivals.shape[1]):
                    if shares[index, rival] > 0:
                        time = -math.log(np.float64(uniform(token_word(key, state, rivals[index, rival]))))
                        best = min(best, time / shares[index, rival])
                own = -math.log(np.float64(uniform(token_word(key, state, tokens[position]))))
                lag_class = min(max((math.log(own / best) - _FIRST_EDGE) / _STEP + 1, 0), _CLASSES - 1)
                outcomes[candidate, index] = outcomes[candidate, index] * _CLASSES + int(lag_class)
    return outcomes


def race_probabilities(blur: float, second_share: float | None) -> Floats:
    """How a marked token falls into those classes, for each bin of its chance against its rivals.

    The true log-odds are taken to differ from the scorer's by logistic noise of scale `blur`.
    """
    noise = np.linspace(-12, 12, 97)
    weights = special.expit(noise) * special.expit(-noise)
    chances = special.expit(special.logit(BIN_PROBABILITIES)[:, None] + blur * noise)
    below = np.minimum(1, special.expit(_EDGES)[:, None] / chances[:, None, :]) @ (weights / weights.sum())
    single: Floats = np.maximum(0, np.diff(below, prepend=0, append=1))
    if second_share is None:
        return single
    first = single[:, :, None] * single[0]
    return np.asarray((1 - second_share) * first + second_share * first.swapaxes(1, 2)).reshape(len(single), -1)
