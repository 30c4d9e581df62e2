"""A reply that came without token ids still gets the text-only test: its backend tokenizes the answer again."""

import asyncio

import aiohttp
import msgspec
import numpy as np

from dandyroll_engine.carrier import Generation
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.outcome import Outcome
from dandyroll_gateway.wire.track import Choice

_TIMEOUT = 5.0


class _Tokenized(msgspec.Struct):
    tokens: list[int]


def lacks_ids(outcome: Outcome) -> bool:
    answered = all(choice.text for choice in outcome.choices)
    return not outcome.has_ids and outcome.decision.state == "on" and answered


async def retokenized(session: aiohttp.ClientSession, backend: Backend, outcome: Outcome) -> Outcome:
    """With each choice's answer, and nothing of its other parts; or unchanged, if the backend does not oblige."""

    async def of(choice: Choice) -> Choice:
        fields = {"model": outcome.model, "prompt": choice.text, "add_special_tokens": False}
        url, body = backend.url_of("/tokenize"), msgspec.json.encode(fields)
        async with session.post(
            url, data=body, headers=backend.headers, ssl=backend.tls, allow_redirects=False
        ) as response:
            tokens = np.array(msgspec.json.decode(await response.read(), type=_Tokenized).tokens, np.int64)
        generation = Generation(tokens, np.full(len(tokens), np.nan), 0, len(tokens), tokens[:0], len(tokens))
        return choice._replace(generation=generation, alternatives=choice.alternatives[:0])

    if session.closed:
        return outcome
    try:
        async with asyncio.timeout(_TIMEOUT):
            return outcome._replace(choices=tuple([await of(choice) for choice in outcome.choices]), has_ids=True)
    except (TimeoutError, aiohttp.ClientError, msgspec.DecodeError):
        return outcome
