"""Continuous batching: each step draws one token for every running choice, and admits waiting ones."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from dandyroll_engine.kernels.cpu import Logits, draw
from dandyroll_engine.local import DEFAULT_MODEL
from dandyroll_engine.local.choice import GenerationParams, GrowingChoice, logprobs_of
from dandyroll_engine.local.model import Feed, Model
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import PARAMETERS, Watermark

_PROMPT_TOKENS_A_STEP = 512
_LOGIT_ROWS_AT_ONCE = 128
_CACHE_BYTES = 4 << 30


class Engine:
    """Generates many marked texts at once with one model.

    `add` may be called, and a choice ended by setting its `finish_reason`, while another thread is in `step`.
    """

    def __init__(self, name: str = DEFAULT_MODEL, *, max_batch: int = 64, raw_logprobs: bool = False) -> None:
        self.name, self.model, self.tokenizer = name, Model(name), AutoTokenizer.from_pretrained(name)
        self._max_batch, self._raw_logprobs = max_batch, raw_logprobs
        self._end_tokens = np.ravel(self.model.generation_defaults.get("eos_token_id", [])).tolist()
        self._waiting: deque[GrowingChoice] = deque()
        self._running: dict[GrowingChoice, Logits] = {}

    @property
    def load(self) -> int:
        return len(self._waiting) + len(self._running)

    def chat_prompt(self, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """Return the tokens of a conversation under the chat template. A string is one message from the user."""
        conversation: Any = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        options = {"add_generation_prompt": True, "return_dict": False} | options
        tokens: Any = self.tokenizer.apply_chat_template(conversation, **options)
        return list(tokens)

    def generate(self, requests: Iterable[GenerationParams]) -> Iterator[GrowingChoice]:
        """Run the requests together, and yield their finished choices in order."""
        for choice in [self.add(request) for request in requests]:
            while not choice.finish_reason:
                self.step()
            yield choice

    def warm_up(self) -> None:
        """Compile every kernel now, so that no request waits for it."""
        marks = (Watermark(key="warm-up", scheme=scheme, context_width=1) for scheme in PARAMETERS)
        requests = [GenerationParams([0, 0], 2, mark=mark, ignore_eos=True) for mark in marks]
        list(self.generate([*requests, GenerationParams([0, 0], 1, Sampling(temperature=0))]))

    def add(self, request: GenerationParams) -> GrowingChoice:
        self.check(request)
        choice = GrowingChoice(request, self.tokenizer.backend_tokenizer, self._end_tokens)
        self._waiting.append(choice)
        return choice

    def check(self, request: GenerationParams) -> None:
        """Raise ValueError for a request that would otherwise fail a whole batch."""
        length, limit = len(request.prompt), self.model.max_length
        if not length:
            raise ValueError("the prompt is empty")
        if length >= limit or length + request.max_tokens > limit:
            raise ValueError(
                f"this model's maximum context length is {limit} tokens; the prompt has {length} "
                f"and the completion may have {request.max_tokens}"
            )
        tokens = (*request.prompt, *request.stop_token_ids, *request.logit_bias)
        if min(tokens) < 0 or max(tokens) >= self.model.vocabulary:
            raise ValueError(f"token ids run from 0 to {self.model.vocabulary - 1}")

    def step(self) -> list[GrowingChoice]:
        """Draw one token for each running choice, and return those choices."""
        self._admit()
        choices = list(self._running)
        if not choices:
            return []
        feeds = [self._feed(choice) for choice in choices]
        hidden = torch.split(self.model.read(feeds), [len(feed.tokens) for feed in feeds])
        raw = self.model.logits(torch.stack([states[-1] for states in hidden]))
        for choice, states, logits in zip(choices, hidden, raw, strict=True):
            if not choice.tokens:
                self._score_prompt(choice, states)
            processed = choice.processed(logits)
            token = int(draw(processed[None], [choice.next_draw()])[0])
            choice.append(logprobs_of(logits if self._raw_logprobs else processed, token, choice.request.alternatives))
        self._drop_finished()
        return choices

    def _drop_finished(self) -> None:
        self._running = {choice: cache for choice, cache in self._running.items() if not choice.finish_reason}

    def _admit(self) -> None:
        self._drop_finished()
        budget = _PROMPT_TOKENS_A_STEP
        while self._waiting and budget > 0 and self._has_room():
            choice = self._waiting.popleft()
            if not choice.finish_reason:
                budget -= len(choice.request.prompt)
                self._running[choice] = self.model.new_cache(len(choice.request.prompt) + choice.request.max_tokens)

    def _has_room(self) -> bool:
        caches = self._running.values()
        return len(caches) < self._max_batch and sum(cache.nbytes for cache in caches) < _CACHE_BYTES

    def _feed(self, choice: GrowingChoice) -> Feed:
        prompt, cache = choice.request.prompt, self._running[choice]
        if choice.tokens:
            return Feed(choice.tokens[-1:], len(prompt) + len(choice.tokens) - 1, cache)
        return Feed(list(prompt), 0, cache)

    def _score_prompt(self, choice: GrowingChoice, states: torch.Tensor) -> None:
        prompt, alternatives = choice.request.prompt, choice.request.prompt_alternatives
        if alternatives is not None:
            rows = (row for part in torch.split(states, _LOGIT_ROWS_AT_ONCE) for row in self.model.logits(part))
            choice.prompt_logprobs = [
                logprobs_of(row, token, alternatives) for token, row in zip(prompt[1:], rows, strict=False)
            ]
