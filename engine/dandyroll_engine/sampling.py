"""The settings that shape the distribution from which a token is drawn, and the ones that mark near ties.

A request for the likeliest tokens leaves a key no freedom. Marking near ties lets the key choose among the tokens
that are nearly as likely as the likeliest. This module is light to import.
"""

import math
from typing import NamedTuple

NEAR_TIES_MARGIN = 1.4
"""The default for how many nats a tied token may lie below the likeliest."""

NEAR_TIES_TEMPERATURE = 1.5
"""Evens out the chances of the tied tokens, which is what gives the key its freedom."""

NEAR_TIES_SEED = 0
"""All chance that is not keyed comes from the seed, so a fixed one makes a reply repeat."""

NEAR_TIES_XARG = "dandyroll_near_ties"
"""The entry of `vllm_xargs` that tells the plugin to take the likeliest token wherever the key has no say."""


class Sampling(NamedTuple):
    """A request's sampling settings, with vLLM's defaults. A `top_k` of 0 means no limit."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


def near_ties_sampling(margin: float, at_least: float = 0.0) -> Sampling:
    """Return settings that leave just the tokens within `margin` nats of the likeliest, on any backend.

    A min_p of exp(-margin / t) does that at any temperature t, so a temperature of `at_least` can be kept.
    """
    temperature = max(NEAR_TIES_TEMPERATURE, at_least)
    return Sampling(temperature, min_p=math.exp(-margin / temperature))
