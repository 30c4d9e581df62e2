"""Replies sampled as a policy would have them sampled, cached so that a run can resume."""

import json
import sys
from typing import NamedTuple

from benchmarks.detect_corpus import CACHE, engine_for, secret_of
from dandyroll_engine.local.choice import GenerationParams
from dandyroll_engine.sampling import Sampling
from dandyroll_policies.decision import Intent, Warnings, decide
from dandyroll_policies.tenant import Policy

_BATCH = 128


class Setup(NamedTuple):
    """What the caller asks for, and the policy that meets it."""

    name: str
    asked: Sampling
    policy: Policy

    @property
    def decision(self):
        return decide(self.policy, self.policy.watermark, Intent(self.asked))


def setup(name, asked, watermark=None, **policy):
    mark = "off" if watermark is None else {"key": "right", **watermark}
    return Setup(name, asked, Policy.model_validate({"watermark": mark, **policy}))


def replies(corpus, model, jobs, *, chat=True, **limits):
    """One for each (setup, prompt). Each prompt has a key of its own, so no key's luck decides."""
    path = CACHE / f"{corpus}.jsonl"
    CACHE.mkdir(parents=True, exist_ok=True)
    path.touch()
    rows = {(row["setup"], row["prompt"]): row for row in map(json.loads, path.read_text().splitlines())}
    waiting, running = [(each, prompt) for each, prompt in reversed(jobs) if (each.name, prompt) not in rows], {}
    while waiting or running:
        engine = engine_for(model)
        while waiting and len(running) < _BATCH:
            each, prompt = waiting.pop()
            decision, secret = each.decision, secret_of(corpus, prompt)
            request = GenerationParams(
                engine.chat_prompt(prompt) if chat else engine.tokenizer.encode(prompt),
                sampling=decision.sampling, mark=decision.mark, key=secret,
                seed=decision.changes.get("seed", secret_of("seed", each.name, prompt)),
                near_ties=Warnings.NEAR_TIES in decision.warnings, **limits,
            )  # fmt: skip
            running[engine.add(request)] = {"setup": each.name, "prompt": prompt, "secret": secret}
        for choice in engine.step():
            if choice.finish_reason:
                row = running.pop(choice) | {"text": choice.text, "token_ids": choice.tokens}
                row["logprobs"] = choice.generation.logprobs.round(4).tolist()
                rows[row["setup"], row["prompt"]] = row
                with path.open("a") as file:
                    print(json.dumps(row), file=file)
                print(f"\r{corpus}: {len(waiting) + len(running)} to go ", end="", file=sys.stderr)
    return [rows[each.name, prompt] for each, prompt in jobs]
