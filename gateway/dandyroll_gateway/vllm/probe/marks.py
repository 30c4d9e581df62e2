"""Whether a backend's text bears a mark, and if not, which one it does bear."""

from collections.abc import Awaitable, Callable, Mapping

import numpy as np

from dandyroll_engine.arrays import Ints
from dandyroll_engine.carrier.text_test import text_test
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import STOCK_SCHEMES, XARG, Watermark
from dandyroll_gateway.vllm.probe.client import FREE, ProbeClient

Sampler = Callable[[int], Awaitable[Ints]]
"""Has the backend generate this many tokens."""

_QUICK_TOKENS, _THOROUGH_TOKENS, _DECISIVE_TOKENS = 5, 32, 128
_CONVINCING, _REASSURING, _SUGGESTIVE = 1e-6, 1e-4, 0.05


def plugin_test_mark(key_id: str) -> Watermark:
    """A plugin that has a key applies it with any scheme, so use the one that shows soonest."""
    return Watermark(key=key_id, scheme="gumbel", context_width=1)


def sampler(client: ProbeClient, model: str, *, plugin_mark: Watermark | None = None, opt_out: bool = False) -> Sampler:
    fields = {"vllm_xargs": {XARG: plugin_mark.to_json()}} if plugin_mark else {"watermarking": not opt_out}

    async def sample(count: int) -> Ints:
        return np.array((await client.complete(model, count, FREE | fields)).tokens, np.int64)

    return sample


async def bears(sample: Sampler, mark: Watermark, key: int, *, expected: bool = True) -> bool:
    """A sample that only hints at the mark leads to a longer one."""
    if expected and await _sampled_p_value(sample, _QUICK_TOKENS, mark, key) < _CONVINCING:
        return True
    found = await _sampled_p_value(sample, _THOROUGH_TOKENS, mark, key)
    if _CONVINCING <= found < _SUGGESTIVE:
        found = await _sampled_p_value(sample, _DECISIVE_TOKENS, mark, key)
    return found < _CONVINCING


async def still_bears(sample: Sampler, mark: Watermark, key: int) -> bool:
    """For a backend that is in use. It is asked thousands of times a day, so one unlucky sample must not fail it."""
    for scored in (_QUICK_TOKENS, _THOROUGH_TOKENS, _DECISIVE_TOKENS):
        if await _sampled_p_value(sample, scored, mark, key) < _REASSURING:
            return True
    return False


async def identify(sample: Sampler, declared: Watermark, keys: Mapping[str, int]) -> Watermark | None:
    """The mark that a stock backend applies, if it uses one of these keys."""
    tokens = await sample(declared.context_width + _DECISIVE_TOKENS)
    guesses = (
        Watermark.model_validate({"key": name, "scheme": scheme, "context_width": width, "dedup": declared.dedup})
        for name in keys
        for scheme in STOCK_SCHEMES
        for width in range(1, 17)
    )
    return next((guess for guess in guesses if _p_value(tokens, guess, keys[guess.key]) < _CONVINCING**2), None)


async def _sampled_p_value(sample: Sampler, scored: int, mark: Watermark, key: int) -> float:
    return _p_value(await sample(mark.context_width + scored), mark, key)


def _p_value(tokens: Ints, mark: Watermark, key: int) -> float:
    return text_test(tokens, scheme_of(mark), key, mark.context_width).p_value
