"""Real replies for `benchmarks.audit_estimates`, with raw and processed log-probabilities. Cached, so a run resumes."""

import json
import random
import sys
from itertools import islice
from typing import NamedTuple

from benchmarks.detect_corpus import CACHE, LARGE, SAMPLING, SMALL, secret_of
from benchmarks.detect_prompts import CHAT, PYTHON, STORIES
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.detect.local_scorer import multiply_in_bfloat16
from dandyroll_engine.local.choice import GenerationParams, logprobs_of
from dandyroll_engine.local.engine import Engine
from dandyroll_engine.sampling import NEAR_TIES_MARGIN, near_ties_sampling
from dandyroll_engine.watermark import Watermark
from dandyroll_harness.mixed_run import prompts

MARK = Watermark(key="right")
PROMPTS = {"stories": STORIES, "chat": CHAT, "code": PYTHON, "JSON": list(islice(prompts("json"), 150))}
LENGTHS = {"stories": (16, 80), "chat": (16, 100), "code": (30, 150), "JSON": (20, 100)}
"""Each prompt has a limit from this range. Longer prose is always found, which would test nothing."""


class Traffic(NamedTuple):
    model: str
    workload: str
    policy: str
    """`off` or `on`, at temperature 0.7 and top-p 0.95; or `near_ties`, for requests at temperature 0."""
    count: int

    @property
    def sampling(self):
        return near_ties_sampling(NEAR_TIES_MARGIN) if self.policy == "near_ties" else SAMPLING


OBSERVED = [Traffic(SMALL, workload, "off", 150) for workload in ("stories", "chat", "code")]
FITTED = [
    Traffic(SMALL, "chat", "on", 150),
    Traffic(SMALL, "code", "on", 150),
    Traffic(SMALL, "chat", "near_ties", 60),
    Traffic(SMALL, "code", "near_ties", 60),
]
HELD_OUT = [
    Traffic(SMALL, "stories", "on", 150),
    Traffic(SMALL, "JSON", "on", 80),
    Traffic(SMALL, "stories", "near_ties", 60),
    Traffic(LARGE, "code", "near_ties", 60),
    Traffic(LARGE, "code", "on", 60),
    Traffic(LARGE, "chat", "on", 60),
]


def replies(traffic):
    """Each prompt has a key of its own, so that no key's luck decides."""
    path = CACHE / f"audit-{traffic.model.rpartition('/')[2]}-{traffic.workload}-{traffic.policy}.jsonl"
    CACHE.mkdir(parents=True, exist_ok=True)
    path.touch()
    rows = {row["prompt"]: row for row in map(json.loads, path.read_text().splitlines())}
    wanted = PROMPTS[traffic.workload][: traffic.count]
    if missing := [prompt for prompt in wanted if prompt not in rows]:
        for row in _generate(traffic, missing):
            rows[row["prompt"]] = row
            with path.open("a") as file:
                print(json.dumps(row), file=file)
            print(f"\r{path.stem}: {len(rows)} of {traffic.count} ", end="", file=sys.stderr)
    return [rows[prompt] for prompt in wanted]


def _generate(traffic, asked):
    engine, running = Engine(traffic.model, max_batch=150, raw_logprobs=True), {}
    multiply_in_bfloat16(engine.model._network)
    for prompt in asked:
        secret = secret_of("audit", prompt)
        request = GenerationParams(
            engine.chat_prompt(prompt), random.Random(prompt).randint(*LENGTHS[traffic.workload]), traffic.sampling,
            None if traffic.policy == "off" else MARK, secret, secret_of("seed", traffic.policy, prompt),
            near_ties=traffic.policy == "near_ties", alternatives=ALTERNATIVES,
        )  # fmt: skip
        running[_keeping_logits(engine.add(request))] = {"prompt": prompt, "secret": secret, "logprobs": []}
    while running:
        for choice in engine.step():
            running[choice]["logprobs"].append(
                round(logprobs_of(choice.sampled_from, choice.tokens[-1], 0)[0].logprob, 4)
            )
            if choice.finish_reason:
                raw = [[round(each.logprob, 4) for each in step.logprobs] for step in choice.steps]
                ended = {"text": choice.text, "token_ids": choice.tokens, "ending": choice.finish_reason}
                yield running.pop(choice) | ended | {"raw": raw}


def _keeping_logits(choice):
    """The engine reports raw log-probabilities. This keeps the processed logits too, so one run gives both."""
    processed = choice.processed

    def keep(logits):
        choice.sampled_from = processed(logits)
        return choice.sampled_from

    choice.processed = keep
    return choice
