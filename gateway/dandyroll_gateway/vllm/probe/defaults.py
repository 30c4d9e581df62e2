"""The sampling settings that a model brings with it, which apply wherever a request leaves one out."""

import asyncio
import math
from typing import Annotated, Any

import msgspec

from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.vllm.probe.client import FREE, NO_PENALTY, ProbeClient, RefusalError, fresh_prompt

Known = dict[str, float]

_FEW_TOKENS, _SOME_TOKENS, _MANY_TOKENS = 2, 32, 128
_CHOICES = 4
# A looser cut than these takes too little from the distribution to matter.
_LOOSEST_TOP_K, _LOOSEST_MIN_P = 500, 0.005


class Told(msgspec.Struct):
    """What the engine says of them. None where it does not."""

    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    @property
    def known(self) -> Known:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


class _Rendered(msgspec.Struct):
    sampling_params: Told


async def learn_defaults(client: ProbeClient, model: str, known: Known, *, raw: bool) -> tuple[Sampling, list[str]]:
    """The defaults, and the request fields whose default raw log-probabilities hide from the estimate of entropy."""
    known = await _rendered(client, model) | known
    if "temperature" not in known and await _is_greedy(client, model, {"top_k": 0, "top_p": 1}):
        known["temperature"] = 0
    if "top_k" not in known and await _is_greedy(client, model, {"temperature": 2.0, "top_p": 1.0, "min_p": 0.0}):
        known["top_k"] = 1
    unseen = []
    if raw:
        known |= await _measured(client, model, known)
        unseen = [name for name in Sampling._fields if name not in known] + await _penalties(client, model, known)
    settings: dict[str, Any] = {name: known[name] for name in Sampling._fields if name in known}
    return Sampling(**settings | {"top_k": max(settings.get("top_k", 0), 0)}), unseen


async def _rendered(client: ProbeClient, model: str) -> Known:
    """An engine started with --enable-scale-out tells them all."""
    try:
        body = {"model": model, "prompt": fresh_prompt()}
        (rendered,) = await client.call("/v1/completions/render", body, tuple[_Rendered])
    except RefusalError as error:
        if not error.lasting:
            raise
        return {}
    return Sampling()._asdict() | NO_PENALTY | rendered.sampling_params.known


async def _measured(client: ProbeClient, model: str, known: Known) -> Known:
    """Top-k and min-p, from how far into the tail the model's samples reach when nothing else holds them back."""
    measures = {name: measure for name, measure in (("top_k", _top_k), ("min_p", _min_p)) if name not in known}
    values = await asyncio.gather(*(measure(client, model) for measure in measures.values()))
    return {name: value for name, value in zip(measures, values, strict=True) if value is not None}


async def _top_k(client: ProbeClient, model: str) -> int | None:
    async def lowest_rank(choices: int, tokens: int, top_k: int | None) -> int:
        fields = FREE | NO_PENALTY | {"top_k": top_k, "n": choices, "watermarking": False}
        ranks = []
        for choice in (await client.completion(model, tokens, fields)).choices:
            # Only a prompt's tokens come with their ranks.
            again = {"prompt": (choice.prompt_token_ids or []) + choice.tokens, "prompt_logprobs": 0}
            rows = ((await client.complete(model, 1, again)).prompt_logprobs or [])[-len(choice.tokens) :]
            ranks += [row[token].rank for token, row in zip(choice.tokens, rows, strict=False) if row and token in row]
        return max(ranks, default=0)

    try:
        if await lowest_rank(1, 4 * _FEW_TOKENS, None) > _LOOSEST_TOP_K:
            return 0
        if not (rank := await lowest_rank(_CHOICES, _MANY_TOKENS // _CHOICES, None)):
            return None
        if (
            rank > _LOOSEST_TOP_K or await lowest_rank(1, _SOME_TOKENS, 0) < 2 * rank
        ):  # then it is the model's own doing
            return 0
    except RefusalError as error:
        if not error.lasting:
            raise
        return None
    return round(roundest(rank * 0.94, rank * 1.06))


async def _min_p(client: ProbeClient, model: str) -> float:
    async def least_share(choices: int, tokens: int, min_p: float | None) -> float:
        """Of a sampled token's probability in the likeliest's."""
        fields = FREE | NO_PENALTY | {"min_p": min_p, "n": choices, "logprobs": 1, "watermarking": False}
        steps = [step for choice in (await client.completion(model, tokens, fields)).choices for step in choice.steps]
        return math.exp(min(0.0, *(own - max(others.values()) for own, others in steps)) / FREE["temperature"])

    if await least_share(1, 4 * _FEW_TOKENS, None) < _LOOSEST_MIN_P:
        return 0
    share = await least_share(_CHOICES, _MANY_TOKENS // _CHOICES, None)
    if share < _LOOSEST_MIN_P or await least_share(1, _SOME_TOKENS, 0) > share / 2:
        return 0
    return roundest(share * 0.85, share * 1.001)


def roundest(low: float, high: float) -> float:
    """The number in this range that a person would most likely have written."""
    steps = (lead * 10.0**power for power in range(3, -9, -1) for lead in (5, 1))
    return next(round(found, 9) for step in steps if (found := math.floor(high / step) * step) >= low)


async def _penalties(client: ProbeClient, model: str, known: Known) -> list[str]:
    """Those that the model may set."""
    if NO_PENALTY.keys() <= known.keys():
        return [name for name, neutral in NO_PENALTY.items() if known[name] != neutral]
    # At temperature 0, only a penalty can put another token before the likeliest.
    if await _all_likeliest(client, model, _SOME_TOKENS, {"temperature": 0}):
        return []
    return [name for name, neutral in NO_PENALTY.items() if known.get(name) != neutral]


async def _is_greedy(client: ProbeClient, model: str, settings: Known) -> bool:
    """A low temperature can pass for greedy over a few dozen tokens."""
    for count in (_FEW_TOKENS, _SOME_TOKENS, _MANY_TOKENS):
        if not await _all_likeliest(client, model, count, NO_PENALTY | settings):
            return False
    return True


async def _all_likeliest(client: ProbeClient, model: str, count: int, settings: Known) -> bool:
    choice = await client.complete(model, count, settings | {"logprobs": 1})
    return all(own >= max(others.values()) for own, others in choice.steps)
