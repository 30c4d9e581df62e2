"""A language model that reads a text and says, for each token, what else it might have written."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dandyroll_engine import DetectionError
from dandyroll_engine.arrays import Floats, Ints

RIVALS = 8
Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int | Mapping[str, Any]]
"""A text, token ids or chat messages."""

_UNKNOWN_PROMPT: Messages = [{"role": "user", "content": "Write your answer."}]
_LONGEST_WINDOW = 1024
"""A backend keeps a window's logits in memory, and its other requests wait while it reads."""


class Reading(NamedTuple):
    """Raw log-probabilities, before temperature and truncation. A row is a token of the text."""

    logprobs: Floats
    rivals: Ints
    """(tokens, RIVALS): the likeliest other tokens, in order."""
    rival_logprobs: Floats
    """(tokens, RIVALS): -inf where there is no such rival."""


class Scorer(ABC):
    """A model that re-scores texts. What it reports must not depend on any watermark key."""

    name: str
    tokenizer: str
    window: int
    """The most tokens that it reads at once."""

    @abstractmethod
    def chat_tokens(self, messages: Messages) -> list[int] | None:
        """The prompt in the model's chat template, or None if it has no template."""

    @abstractmethod
    def plain_tokens(self, prompt: str) -> list[int]: ...

    @abstractmethod
    def read_window(self, context: list[int], tokens: list[int]) -> Reading: ...

    def context(self, prompt: Prompt | None) -> list[int]:
        """The prompt's ids. A string is one user message, or without a chat template the text to continue."""
        if prompt is None:
            return self._unknown_context
        if isinstance(prompt, str):
            return self.chat_tokens([{"role": "user", "content": prompt}]) or self.plain_tokens(prompt)
        if ids := [token for token in prompt if isinstance(token, int)]:
            return ids
        if rendered := self.chat_tokens([message for message in prompt if isinstance(message, Mapping)]):
            return rendered
        raise DetectionError(f"the scorer {self.name} has no chat template; give the prompt as a string")

    @cached_property
    def _unknown_context(self) -> list[int]:
        return self.chat_tokens(_UNKNOWN_PROMPT) or self.plain_tokens("\n")

    def read(self, context: list[int], tokens: Ints) -> Reading:
        """Read a text in windows that overlap by a quarter, so that time grows in step with its length."""
        window = min(self.window, max(_LONGEST_WINDOW, len(context) + _LONGEST_WINDOW // 2))
        everything, start, parts = context + tokens.tolist(), len(context), []
        while start < len(everything):
            first = 0 if start < window else start - window // 4
            parts.append(self.read_window(everything[first:start], everything[start : first + window]))
            start = first + window
        return Reading(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))
