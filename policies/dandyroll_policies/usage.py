"""Count a tenant's usage over a sliding minute, and say how much of each of its limits is left."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from dandyroll_policies.tenant import Limits

SILENCE = 15.0
"""Seconds after which a worker that has not reported is taken to hold no request."""


class LimitUsage(NamedTuple):
    """What one worker has used of a tenant's limits. Each pair counts the previous clock minute and this one."""

    as_of: float = 0
    requests: tuple[int, int] = (0, 0)
    tokens: tuple[int, int] = (0, 0)
    in_flight: int = 0
    reserved_tokens: int = 0

    def at(self, now: float) -> "LimitUsage":
        """Return this usage as of `now`, with the counts moved on by the clock minutes that have begun since."""
        minutes = int(now // 60) - int(self.as_of // 60)
        if minutes <= 0:
            return self._replace(as_of=now)
        requests, tokens = ((count[1] if minutes == 1 else 0, 0) for count in (self.requests, self.tokens))
        return self._replace(as_of=now, requests=requests, tokens=tokens)

    def plus(self, *, requests: int = 0, tokens: int = 0, in_flight: int = 0, reserved_tokens: int = 0) -> "LimitUsage":
        return LimitUsage(
            self.as_of,
            (self.requests[0], self.requests[1] + requests),
            (self.tokens[0], self.tokens[1] + tokens),
            self.in_flight + in_flight,
            self.reserved_tokens + reserved_tokens,
        )


def total(shares: Iterable[LimitUsage], now: float) -> LimitUsage:
    """Add up all workers' usage as of `now`."""
    requests, tokens, in_flight, reserved = (0, 0), (0, 0), 0, 0
    for share in shares:
        if now - share.as_of < SILENCE:
            in_flight, reserved = in_flight + share.in_flight, reserved + share.reserved_tokens
        share = share.at(now)
        requests = requests[0] + share.requests[0], requests[1] + share.requests[1]
        tokens = tokens[0] + share.tokens[0], tokens[1] + share.tokens[1]
    return LimitUsage(now, requests, tokens, in_flight, reserved)


class Allowance(NamedTuple):
    """How one of a tenant's limits stands."""

    kind: Literal["requests", "tokens", "concurrent requests"]
    limit: int
    remaining: float
    """What is left before the request at hand, which needs 1."""
    wait: float
    """Seconds until there is room."""
    reset: float
    """Seconds until all of the limit is free."""


def allowances(limits: Limits, used: LimitUsage) -> list[Allowance]:
    """Return how each limit that is set stands."""
    found = []
    second = used.as_of % 60
    if limit := limits.requests_per_minute:
        found.append(Allowance("requests", limit, *_window(limit, *used.requests, second)))
    if limit := limits.tokens_per_minute:
        previous, current = used.tokens
        found.append(Allowance("tokens", limit, *_window(limit, previous, current + used.reserved_tokens, second)))
    if limit := limits.concurrent_requests:
        found.append(Allowance("concurrent requests", limit, limit - used.in_flight, 1, 1))
    return found


def _window(limit: int, previous: int, current: int, second: float) -> tuple[float, float, float]:
    """Return remaining, wait and reset for a sliding minute, in which the previous minute's count fades evenly."""
    remaining = limit - current - previous * (1 - second / 60)
    if remaining >= 1:
        wait = 0.0
    elif current <= limit - 1:
        wait = (1 - remaining) / previous * 60
    else:
        wait = 60 - second + 60 * (1 - (limit - 1) / current)
    return remaining, math.ceil(wait * 1000) / 1000, (120 if current else 60 if previous else second) - second
