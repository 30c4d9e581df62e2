"""Real marked answers, each under a key of its own, with the distribution behind every token. Cached on disk."""

from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.detect_corpus import CACHE, secret_of
from benchmarks.detect_prompts import PYTHON, STORIES
from dandyroll_engine.carrier import Generation
from dandyroll_engine.sampling import Sampling

SAMPLING = Sampling(temperature=0.7)
WORKLOADS = {"Python": PYTHON, "story": STORIES}
KEPT = 64


class Answer(NamedTuple):
    generation: Generation
    key: int
    alternatives: np.ndarray
    """(tokens, KEPT): the highest log-probabilities at each position, in falling order."""


@cache
def _engine():
    from dandyroll_engine.local.engine import Engine

    return Engine()


def answers(name, mark, workload, count, length):
    """An answer that ends by itself is kept as it is."""
    from dandyroll_engine.local.choice import GenerationParams

    path = CACHE / f"statuses-{name}-{workload}-{count}x{length}.npz"
    keys = [secret_of(name, workload, str(number)) for number in range(count)]
    if not path.exists():
        requests = [
            GenerationParams(_engine().chat_prompt(prompt), length, SAMPLING, mark, key, seed, alternatives=KEPT)
            for seed, (prompt, key) in enumerate(zip(WORKLOADS[workload][:count], keys, strict=True))
        ]
        tables = [
            [
                [*step.logprobs[0][:2], *sorted((each.logprob for each in step.logprobs), reverse=True)[:KEPT]]
                for step in steps
            ]
            for steps in (choice.steps for choice in _engine().generate(requests))
        ]
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, *tables)
    return [
        Answer(
            Generation(table[:, 0].astype(int), table[:, 1].copy(), 0, len(table), np.zeros(0, int)), key, table[:, 2:]
        )
        for table, key in zip(np.load(path).values(), keys, strict=True)
    ]
