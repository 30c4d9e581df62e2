"""Probes of a backend's mark: have it generate a few tokens, and test them for the key and the dedup scope."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Ints
from dandyroll_engine.carrier.p_values import text_test
from dandyroll_engine.prf import text_words, uniforms
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import STOCK_SCHEMES, Dedup, Watermark
from dandyroll_gateway.backends.client import FREE, NO_PENALTY, ProbeClient, ProbeError, RefusalError, UnsupportedError
from dandyroll_gateway.backends.protocol import Sample

SAMPLE_LENGTHS = _QUICK, _, _THOROUGH, _DECISIVE = 5, 12, 32, 128
"""In scored tokens. A sample that leaves doubt is followed by a longer one."""
_CONVINCING, _REASSURING, _PLAUSIBLE, _SUGGESTIVE = 1e-6, 1e-4, 0.02, 0.05  # p-values
_SAMPLES_AT_ONCE = 20

Sampler = Callable[[int], Awaitable[Ints]]
"""Has the backend generate this many tokens."""


def sampler(client: ProbeClient, fields: Mapping[str, Any]) -> Sampler:
    async def sample(count: int) -> Ints:
        return np.array((await client.sample(count, {**FREE, **fields})).tokens, np.int64)

    return sample


class MarkProbe(NamedTuple):
    """Draws samples from a backend, and tests them for one mark under one key."""

    sample: Sampler
    mark: Watermark
    key: int

    async def proves_mark(self, *, expected: bool = True) -> bool:
        """Return whether one sample proves the mark. A sample that only hints at it leads to a longer one."""
        if expected and await self._p_value(_QUICK) < _CONVINCING:
            return True
        found = await self._p_value(_THOROUGH)
        if _CONVINCING <= found < _SUGGESTIVE:
            found = await self._p_value(_DECISIVE)
        return found < _CONVINCING

    async def length_that_shows(self, first: int = 1, later: int = 1, shortest: int = _QUICK) -> int:
        """Return the length at which every sample shows the mark, or 0 if there is none.

        Each sample may come from another engine, so one good sample does not outweigh a bad one. But a short one can
        lack the mark by chance. So `first` samples are drawn, and after any bad one `later` samples of the next length.
        """
        count = first
        for length in SAMPLE_LENGTHS[SAMPLE_LENGTHS.index(shortest) :]:
            found: list[float] = []
            for start in range(0, count, _SAMPLES_AT_ONCE):
                found += await self._p_values(length, min(_SAMPLES_AT_ONCE, count - start))
                if max(found) >= _PLAUSIBLE:
                    break
            if max(found) < _PLAUSIBLE and min(found) < _REASSURING:
                return length
            count = later
        return 0

    async def _p_values(self, length: int, count: int) -> list[float]:
        """Draw samples at once. Fewer than half may fail, since an engine that gives errors serves no unmarked text."""
        results = await asyncio.gather(*(self._p_value(length) for _ in range(count)), return_exceptions=True)
        errors = [result for result in results if isinstance(result, BaseException)]
        for error in errors:
            refuses_key = isinstance(error, RefusalError) and error.status == 400
            if refuses_key or 2 * len(errors) >= count or not isinstance(error, ProbeError):
                raise error
        return [result for result in results if not isinstance(result, BaseException)]

    async def _p_value(self, length: int) -> float:
        width = self.mark.context_width
        return text_test(await self.sample(width + length), scheme_of(self.mark), self.key, width).p_value


async def identify_mark(sample: Sampler, declared: Watermark, keys: Mapping[str, int]) -> Watermark | None:
    """Return the mark that a stock backend applies, if it uses one of these keys."""
    tokens = await sample(declared.context_width + _DECISIVE)
    for key_id, scheme, width in product(keys, STOCK_SCHEMES, range(1, 17)):
        fields = {"key": key_id, "scheme": scheme, "context_width": width, "dedup": declared.dedup}
        guess = Watermark.model_validate(fields)
        if text_test(tokens, scheme_of(guess), keys[key_id], width).p_value < _CONVINCING**2:
            return guess
    return None


_WIDEST = 8
"""The widest context whose dedup scope can be probed. Wider ones repeat too seldom."""
_DEDUP_CHOICES, _DEDUP_ROUNDS = 4, 8
_TRUST = 0.7  # allows for drafts, which a stock engine keys in another way
_TO_AGREE, _TO_DIFFER = 4.0, 12.0
"""In nats. It takes more to contradict the config than to bear it out."""
_KEYED: dict[Dedup, tuple[int, int]] = {"none": (1, 1), "single_turn": (-1, 1), "all": (-1, -1)}
"""Whether a context is keyed (1) or not (-1) if it stood earlier in the reply, and if it stood only in the prompt."""


async def applied_dedup(client: ProbeClient, mark: Watermark, key: int, *, raw: bool) -> Dedup | None:
    """Return the dedup scope that a stock engine applies, or None if the samples do not tell.

    The engine is allowed two tokens, so contexts soon repeat, and the prompt is made of the same two. With the key and
    both probabilities we know which token a keyed draw takes. That gives a likelihood ratio of keyed against unkeyed
    for the contexts that stood earlier in the reply, and another for those that stood only in the prompt.
    """
    if mark.context_width > _WIDEST:
        return None
    pair = ((await client.sample(1, {"prompt": "Tossing a coin: red blue"})).prompt_token_ids or [])[-2:]
    if len(set(pair)) != 2:
        return None
    contexts, ratios = 2**mark.context_width, np.zeros(2)
    fields = FREE | NO_PENALTY | {"allowed_token_ids": pair, "n": _DEDUP_CHOICES, "watermarking": True, "logprobs": 0}
    if raw:
        fields |= {"logprob_token_ids": pair, "return_tokens_as_token_ids": True}
    for _ in range(_DEDUP_ROUNDS):
        prompt = random.choices(pair, k=min(32 + 4 * contexts, 512))
        try:
            reply = await client.complete(mark.context_width + 4 * math.isqrt(contexts), fields | {"prompt": prompt})
        except UnsupportedError:
            return None
        for choice in reply.choices:
            for in_prompt_only, log_ratio in _log_ratios(pair, prompt, choice, mark, key, raw):
                ratios[int(in_prompt_only)] += log_ratio
        support = {scope: min(ratios * keyed) for scope, keyed in _KEYED.items()}  # by the weaker of the two ratios
        if support[mark.dedup] >= _TO_AGREE:
            return mark.dedup
        if support[mark.dedup] <= -_TO_DIFFER and (others := [scope for scope in support if support[scope] >= 0]):
            return others[0]
    return None


def _log_ratios(
    pair: list[int], prompt: list[int], choice: Sample, mark: Watermark, key: int, raw: bool
) -> Iterator[tuple[bool, float]]:
    """Yield, for each position whose context is not new, whether it stood only in the prompt, and the evidence."""
    width, tokens, subkeys = mark.context_width, choice.tokens, scheme_of(mark).subkeys(key)
    shares = np.array([1 - mark.alpha, mark.alpha] if len(subkeys) == 2 else [1.0])
    in_prompt, in_reply = {tuple(prompt[end - width : end]) for end in range(width, len(prompt))}, set()
    for end, (logprob, others) in list(enumerate(choice.steps))[width:]:
        context, rival = tuple(tokens[end - width : end]), sum(pair) - tokens[end]
        repeated = context in in_reply
        in_reply.add(context)
        if rival not in pair or not (repeated or context in in_prompt):
            continue
        if not raw:
            chance = math.exp(min(logprob, 0))
        elif (rival_logprob := others.get(f"token_id:{rival}")) is not None:
            chance = special.expit((logprob - rival_logprob) / FREE["temperature"])
        else:
            continue
        own, other = (
            uniforms(text_words(subkeys, np.array([*context, token]), width))[:, -1] for token in (tokens[end], rival)
        )
        wins = np.log(own) * (1 - chance) >= np.log(other) * chance  # the Gumbel draw, among two
        yield not repeated, math.log(1 - _TRUST + _TRUST * (shares @ wins) / max(chance, 1e-3))
