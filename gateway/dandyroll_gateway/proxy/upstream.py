"""Hand a request to a backend, once."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import aiohttp

from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.proxy.transfer import one_by_one
from dandyroll_gateway.wire.body import encode_in_pieces
from dandyroll_gateway.wire.errors import ApiError

Cause = Literal["dropped", "unreachable", "overloaded", "logprobs", "wording"]
"""The last two are of our making: log-probabilities that only the gateway asked for, and a translated request."""


class Failure(NamedTuple):
    backend: Backend
    cause: Cause


class NotTakenError(Exception):
    """The backend generated nothing and the client has had nothing, so the request can be sent again."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


def stopped() -> ApiError:
    return ApiError(503, "gateway_stopped", "The gateway shut down before the reply was complete.")


async def post(
    session: aiohttp.ClientSession, backend: Backend, path: str, fields: Mapping[str, Any], headers: dict[str, str]
) -> aiohttp.ClientResponse:
    if session.closed:
        raise stopped()
    pieces, headers = encode_in_pieces(fields), backend.headers | headers
    if len(pieces) > 1:
        headers["Content-Length"] = str(sum(map(len, pieces)))
    data = one_by_one(pieces) if len(pieces) > 1 else aiohttp.BytesPayload(pieces[0], content_type="application/json")
    cause: Cause
    try:
        response = await session.request(
            "POST", backend.url_of(path), data=data, headers=headers, ssl=backend.tls, allow_redirects=False
        )
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        cause = "unreachable"
    except aiohttp.ClientError:
        cause = "dropped"
    else:
        if response.status not in (401, 502, 503) and response.status // 100 != 3:
            return response
        cause = "overloaded" if response.status == 503 else "unreachable"
        response.close()
    if session.closed:
        raise stopped()
    backend.suspect()
    raise NotTakenError(cause)
