"""One text being generated: what was asked, how its next token is drawn, and when it ends."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from dandyroll_engine.carrier import Generation
from dandyroll_engine.kernels.cpu import Draw, Logits, next_draw, truncated
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import Watermark

_PLAIN = Sampling()


@dataclass(frozen=True, repr=False)
class GenerationParams:
    """What to generate. The fields that vLLM also has mean what they mean there."""

    prompt: Sequence[int]
    max_tokens: int = 200
    sampling: Sampling = _PLAIN
    mark: Watermark | None = None
    key: int = 0
    seed: int = field(default_factory=lambda: secrets.randbits(63))
    near_ties: bool = False
    """Whether positions that are not keyed take the likeliest token."""
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    alternatives: int = 0
    """How many of the likeliest tokens to report beside each drawn one."""
    prompt_alternatives: int | None = None
    """How many to report beside each token of the prompt. With None, the prompt gets no log-probabilities."""


class Logprob(NamedTuple):
    token: int
    logprob: float
    rank: int


class Delta(NamedTuple):
    """What one token added to a choice."""

    logprobs: list[Logprob]
    """The drawn token, then the likeliest others."""
    text: str
    """What can now be shown. It lags the tokens while a stop string or a character may be under way."""
    finish_reason: str | None
    stop_reason: int | str | None


def logprobs_of(logits: Logits, token: int, alternatives: int) -> list[Logprob]:
    top = logits.max()
    total = float(top + np.log(np.exp(logits - top).sum()))
    logprobs = [Logprob(token, float(logits[token]) - total, int(np.count_nonzero(logits >= logits[token])))]
    if alternatives:
        likeliest = np.argpartition(-logits, alternatives)[:alternatives].tolist()
        for rank, other in enumerate(sorted(likeliest, key=lambda other: -logits[other]), start=1):
            if other != token:
                logprobs.append(Logprob(other, float(logits[other]) - total, rank))
    return logprobs


class GrowingChoice:
    def __init__(self, request: GenerationParams, tokenizer: Tokenizer, end_tokens: Sequence[int]) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.steps: list[Delta] = []
        self.prompt_logprobs: list[list[Logprob]] = []
        """The log-probabilities of each token of the prompt but the first."""
        self.finish_reason: str | None = None
        self._prompt = np.array(request.prompt, np.int64)
        self._end_tokens = [] if request.ignore_eos else end_tokens
        self._tokenizer, self._held = tokenizer, ""
        # The prompt's end decides a leading space. After a broken character it would come out as new text.
        before = list(request.prompt[-8:])
        before = [] if tokenizer.decode(before).endswith("\ufffd") else before
        self._decoder = DecodeStream(before, skip_special_tokens=request.skip_special_tokens)

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @property
    def generation(self) -> Generation:
        logprobs = np.array([step.logprobs[0].logprob for step in self.steps])
        return Generation(np.array(self.tokens, np.int64), logprobs, 0, len(self.tokens), self._prompt)

    def processed(self, logits: Logits) -> Logits:
        """Return the logits that the next token is drawn from, before the mark."""
        request, logits = self.request, logits.copy()
        for token, bias in request.logit_bias.items():
            logits[token] += bias
        if len(self.tokens) < request.min_tokens:
            logits[[*self._end_tokens, *request.stop_token_ids]] = -np.inf
        if request.repetition_penalty != 1:
            seen = [*request.prompt, *self.tokens]
            logits[seen] *= np.where(logits[seen] > 0, 1 / request.repetition_penalty, request.repetition_penalty)
        if self.tokens and (request.presence_penalty or request.frequency_penalty):
            used, counts = np.unique(self.tokens, return_counts=True)
            logits[used] -= request.presence_penalty + request.frequency_penalty * counts
        return truncated(logits, request.sampling) if request.sampling.temperature else logits

    def next_draw(self) -> Draw:
        """Say how to draw the next token. Its position counts from the prompt's end."""
        request, output = self.request, np.array(self.tokens, np.int64)
        row = next_draw(self._prompt, output, request.seed, request.mark, request.key, request.near_ties)
        return row._replace(position=len(output), greedy=row.greedy or not request.sampling.temperature)

    def append(self, logprobs: list[Logprob]) -> None:
        request, token = self.request, logprobs[0].token
        self.tokens.append(token)
        stop_reason: int | str | None = None
        if token in self._end_tokens:
            self.finish_reason = "stop"
        elif token in request.stop_token_ids:
            self.finish_reason, stop_reason = "stop", token
        if not self.finish_reason or request.include_stop_str_in_output:
            before = len(self._held)
            self._held += self._decoder.step(self._tokenizer, token) or ""
            if len(self.tokens) > request.min_tokens and (stop := self._cut_at_stop(before)):
                self.finish_reason, stop_reason = "stop", stop
        if not self.finish_reason and len(self.tokens) >= request.max_tokens:
            self.finish_reason = "length"
        keep = 0 if self.finish_reason else max(map(len, request.stop), default=1) - 1
        shown = max(0, len(self._held) - keep)
        self.steps.append(Delta(logprobs, self._held[:shown], self.finish_reason, stop_reason))
        self._held = self._held[shown:]

    def _cut_at_stop(self, searched: int) -> str | None:
        found = [(self._held.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self.request.stop]
        at, stop = min((match for match in found if match[0] >= 0), default=(0, ""))
        if stop:
            self._held = self._held[: at + len(stop) * self.request.include_stop_str_in_output]
        return stop or None
