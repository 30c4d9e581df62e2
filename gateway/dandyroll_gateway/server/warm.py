"""Compile and precompute before serving, so that no request waits for it.

Only the first start on a machine has to compile. A second process then takes half of that work, and goes on to
compile the detector while the gateway serves, but no longer. The two meet in numba's cache.
"""

import logging
import multiprocessing
import os
import threading

import numpy as np

from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.carrier.generation import compile_forecasts
from dandyroll_engine.carrier.raw_logprobs import sampled_logprobs
from dandyroll_engine.jit import compiled, was_cached
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.jobs import end_with_parent
from dandyroll_gateway.wire.body import shape_of
from dandyroll_policies.config import Config

log = logging.getLogger(__name__)

_TOKENS, _LOGPROBS = np.arange(40), np.full(40, -1.0)


@compiled
def _marker() -> None:
    """Only a gateway compiles this, so numba's cache has it only if one has started here before."""


def is_first_start() -> bool:
    _marker()
    return not was_cached(_marker)


def warm_at_start(config: Config) -> None:
    if is_first_start():
        log.info("compiling the watermark's kernels for this CPU; later starts find them in the cache")
        helper = multiprocessing.get_context("spawn").Process(target=compile_second_half, daemon=True)
        helper.start()
        threading.Thread(target=helper.join, daemon=True).start()
    warm(config)


def warm(config: Config) -> None:
    """Prepare all that requests under this config need."""
    marks = [mark for tenant in config.tenants.values() for policy in tenant.policies for mark in policy.marks]
    may_speculate = any(not each.plugin and each.speculative is not False for each in config.settings.backends)
    for mark in {scheme_of(mark): mark for mark in (Watermark(key="any", scheme="gumbel"), *marks)}.values():
        for speculative in {False, may_speculate}:
            summarise(Generation(_TOKENS, _LOGPROBS, 0, len(_TOKENS), _TOKENS[:0]), mark, 0, speculative=speculative)
    sampled_logprobs(_LOGPROBS, np.full((40, 2), -1.0), Sampling(temperature=0.7))
    shape_of(b"{}")


def compile_second_half() -> None:
    """Compile the kernels that `warm` comes to last, and then those of the detector."""
    end_with_parent()
    compile_forecasts()
    shape_of(b"{}")
    os.nice(10)
    from dandyroll_engine.detect.detector import warm_detection

    warm_detection()
