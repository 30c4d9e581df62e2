"""Which dedup scope a stock engine applies.

The engine is allowed two tokens, so contexts soon repeat, and the prompt is made of the same two. With the key and
both probabilities we know which token a keyed draw takes. That gives a likelihood ratio of keyed against unkeyed for
the contexts that stood earlier in the reply, and another for those that stood only in the prompt.
"""

import math
import random
from collections.abc import Iterator

import numpy as np
from scipy import special

from dandyroll_engine.prf import text_words, uniforms
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import Dedup, Watermark
from dandyroll_gateway.vllm.probe.client import FREE, NO_PENALTY, Choice, ProbeClient, RefusalError

WIDEST = 8
"""Longer contexts repeat too seldom."""

_TWO_WORDS = "Tossing a coin: red blue"
_CHOICES, _ROUNDS = 4, 8
_TRUST = 0.7  # allows for drafts, which a stock engine keys in another way
_TO_AGREE, _TO_DIFFER = 4.0, 12.0
"""In nats. It takes more to contradict the config than to bear it out."""

_KEYED: dict[Dedup, tuple[bool, bool]] = {"none": (True, True), "single_turn": (False, True), "all": (False, False)}
"""Whether a context is keyed if it stood earlier in the reply, and if it stood only in the prompt."""


async def applied_dedup(client: ProbeClient, model: str, mark: Watermark, key: int, *, raw: bool) -> Dedup | None:
    """None if the samples do not tell."""
    if mark.context_width > WIDEST:
        return None
    pair = ((await client.complete(model, 1, {"prompt": _TWO_WORDS})).prompt_token_ids or [])[-2:]
    if len(set(pair)) != 2:
        return None
    contexts, ratios = 2**mark.context_width, np.zeros(2)
    fields = FREE | NO_PENALTY | {"allowed_token_ids": pair, "n": _CHOICES, "watermarking": True}
    fields |= {"logprobs": 0} | ({"logprob_token_ids": pair, "return_tokens_as_token_ids": True} if raw else {})
    for _ in range(_ROUNDS):
        prompt = random.choices(pair, k=min(32 + 4 * contexts, 512))
        try:
            reply = await client.completion(
                model, mark.context_width + 4 * math.isqrt(contexts), fields | {"prompt": prompt}
            )
        except RefusalError as error:
            if not error.lasting:
                raise
            return None
        for choice in reply.choices:
            for in_prompt_only, log_ratio in _log_ratios(pair, prompt, choice, mark, key, raw):
                ratios[int(in_prompt_only)] += log_ratio
        if found := _verdict(ratios.tolist(), mark.dedup):
            return found
    return None


def _log_ratios(
    pair: list[int], prompt: list[int], choice: Choice, mark: Watermark, key: int, raw: bool
) -> Iterator[tuple[bool, float]]:
    """For each position whose context is not new: whether it stood only in the prompt, and the evidence."""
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


def _verdict(ratios: list[float], declared: Dedup) -> Dedup | None:
    def shown(scope: Dedup, margin: float) -> bool:
        return all((ratio if keyed else -ratio) >= margin for ratio, keyed in zip(ratios, _KEYED[scope], strict=True))

    if shown(declared, _TO_AGREE):
        return declared
    contradicted = any(
        (-ratio if keyed else ratio) >= _TO_DIFFER for ratio, keyed in zip(ratios, _KEYED[declared], strict=True)
    )
    return next((scope for scope in _KEYED if shown(scope, 0)), None) if contradicted else None
