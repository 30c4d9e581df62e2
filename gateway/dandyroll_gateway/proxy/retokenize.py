"""A reply that came without token ids still gets the text-only test: its backend tokenizes the answer again."""

import asyncio

import aiohttp
import msgspec

from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.outcome import Outcome
from dandyroll_gateway.wire.track import NO_VALUE, Choice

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
            tokens = msgspec.json.decode(await response.read(), type=_Tokenized).tokens
        bounds = 0, choice.answer_end and len(tokens), 0
        return Choice(
            tokens, [NO_VALUE] * len(tokens), (), (), *bounds, choice.text, choice.all_text, choice.finish_reason
        )

    if session.closed:
        return outcome
    try:
        async with asyncio.timeout(_TIMEOUT):
            return msgspec.structs.replace(
                outcome, choices=tuple([await of(each) for each in outcome.choices]), has_ids=True
            )
    except (TimeoutError, aiohttp.ClientError, msgspec.DecodeError):
        return outcome
