"""Marking a request that asked for the likeliest tokens: the key chooses only among those nearly as likely.

Temperature t with a min_p of exp(-margin / t) leaves just the tokens within `margin` nats of the likeliest,
on any backend. Light to import.
"""

import math
from collections.abc import Mapping
from typing import Any

from dandyroll_engine.sampling import Sampling

DEFAULT_MARGIN = 1.4

TEMPERATURE = 1.5
"""Evens out the chances of the tied tokens, which is what gives the key its freedom."""

SEED = 0
"""All chance that is not keyed comes from the seed, so a fixed one makes a reply repeat."""

XARG = "dandyroll_near_ties"
"""The entry of `vllm_xargs` that tells the plugin to take the likeliest token wherever the key has no say."""


def sampling(margin: float, at_least: float = 0.0) -> Sampling:
    """The margin holds at any temperature, so one of `at_least` can be kept."""
    temperature = max(TEMPERATURE, at_least)
    return Sampling(temperature, min_p=math.exp(-margin / temperature))


def asked_for(xargs: Mapping[str, Any] | None) -> bool:
    return bool(xargs and xargs.get(XARG))
