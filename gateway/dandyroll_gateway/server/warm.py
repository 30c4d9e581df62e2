"""Compile and precompute before serving, so that no request waits for it."""

import numpy as np

from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.carrier.raw_logprobs import sampled_logprobs
from dandyroll_engine.detect.warm import warm_detection
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.wire.body import shape_of
from dandyroll_policies.config import Config


def warm(config: Config) -> None:
    tokens, logprobs = np.arange(40), np.full(40, -1.0)
    shape_of(b"{}")
    warm_detection()
    sampled_logprobs(logprobs, np.full((40, 2), -1.0), Sampling(temperature=0.7))
    marks = [mark for tenant in config.tenants.values() for policy in tenant.policies for mark in policy.marks]
    modes = {False, *(not backend.plugin and backend.speculative is not False for backend in config.settings.backends)}
    for mark in {scheme_of(mark): mark for mark in (Watermark(key="any", scheme="gumbel"), *marks)}.values():
        for speculative in modes:
            summarise(Generation(tokens, logprobs, 0, len(tokens), tokens[:0]), mark, 0, speculative=speculative)
