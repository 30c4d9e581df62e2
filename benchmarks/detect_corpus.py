"""Marked texts and scorers' readings for the detection benchmarks, cached so that a run can resume."""

import hashlib
import json
import os
import re
import sys
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from benchmarks.detect_prompts import ABROAD, CHAT, PYTHON
from dandyroll_engine.detect import Reading, Sampling, Watermark
from dandyroll_engine.detect.local_scorer import LocalScorer, multiply_in_bfloat16
from dandyroll_engine.local.choice import GenerationParams
from dandyroll_engine.local.engine import Engine

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLING = Sampling(temperature=0.7, top_p=0.95)
TOKENS = 200
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "dandyroll-benchmarks"

_MARKDOWN = re.compile(r"^ *(?:[-*]|\d+\.|#+) |\*\*", re.MULTILINE)


@cache
def engine_for(model):
    engine = Engine(model, max_batch=128)
    multiply_in_bfloat16(engine.model._network)
    return engine


def secret_of(*names):
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:8])


def is_long(answer):
    return len(answer["token_ids"]) == TOKENS


def is_markdown(answer):
    return len(answer["token_ids"]) >= 0.8 * TOKENS and len(_MARKDOWN.findall(answer["text"])) >= 3


def chat_answers(count, scheme="gumbel", *, tuning=False):
    """The detector's constants were chosen on the `tuning` answers, whose prompts no figure uses."""
    return marked_texts("chat", LARGE, scheme, CHAT[-150:] if tuning else CHAT[:-150], count, is_markdown)


def python_answers(count, scheme="gumbel", *, tuning=False):
    return marked_texts("code", LARGE, scheme, PYTHON[-100:] if tuning else PYTHON[:-100], count)


def answers_in(language):
    prompts = ABROAD[language]
    return marked_texts(language, LARGE, "gumbel", prompts, len(prompts), lambda _: True)


def marked_texts(name, model, scheme, prompts, count, wanted=is_long):
    """The first `count` answers that are `wanted`. Each has a key of its own, so no key's luck decides."""
    path = CACHE / f"{name}-{scheme}.jsonl"
    CACHE.mkdir(parents=True, exist_ok=True)
    path.touch()
    rows = {row["prompt"]: row for row in map(json.loads, path.read_text().splitlines())}
    waiting, running = [prompt for prompt in reversed(prompts) if prompt not in rows], {}

    def full():
        return [rows[prompt] for prompt in prompts if prompt in rows and wanted(rows[prompt])]

    while running or len(full()) < count:
        engine = engine_for(model)
        while len(running) < min(128, count - len(full())):
            prompt = waiting.pop()
            secret, mark = secret_of(name, scheme, prompt), Watermark(key="right", scheme=scheme)
            request = GenerationParams(
                engine.chat_prompt(prompt), TOKENS, SAMPLING, mark, secret, secret_of("seed", prompt)
            )
            running[engine.add(request)] = {"prompt": prompt, "secret": secret}
        for choice in engine.step():
            if choice.finish_reason:
                row = running.pop(choice) | {"text": choice.text, "token_ids": choice.tokens}
                rows[row["prompt"]] = row | {"logprobs": choice.generation.logprobs.round(4).tolist()}
                with path.open("a") as file:
                    print(json.dumps(rows[row["prompt"]]), file=file)
                print(f"\r{path.stem}: {len(full())} of {count}", end="", file=sys.stderr)
    return full()[:count]


class CachedScorer(LocalScorer):
    """Loads its model only for a text that it has not read before."""

    def __init__(self, model):
        from transformers import AutoTokenizer

        self.name = self.tokenizer = model
        self.window, self._tokenizer = 8192, AutoTokenizer.from_pretrained(model)

    @cached_property
    def _loaded(self):
        return LocalScorer(self.name)

    def read_window(self, context, tokens):
        path = CACHE / "readings" / f"{secret_of(self.name, context, tokens):016x}.npz"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}.npz")
            np.savez(draft, *self._loaded.read_window(context, tokens))
            draft.replace(path)
        with np.load(path) as stored:
            return Reading(*stored.values())


def cached(make, *arguments):
    """The bytes that `make` returns. Its name and the arguments that are text say which."""
    path = CACHE / "copies" / f"{secret_of(make.__name__, *(each for each in arguments if isinstance(each, str))):016x}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make(*arguments))
    return path.read_bytes()
