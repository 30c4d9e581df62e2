"""Limits that hold across workers and replicas.

Each worker writes its own usage to Redis and reads everyone's in the same round trip, before it
admits a request. Of two workers that race, the later sees the earlier. While Redis is away, a worker
goes by what it last saw, without waiting.
"""

import asyncio
import logging
import math
import secrets
import time
from collections import defaultdict
from contextlib import suppress

import msgspec

from dandyroll_gateway.ledger.storage.connection import Client, connect
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.tenant import Limits
from dandyroll_policies.usage import SILENCE, Allowance, LimitUsage, allowances, total

_PATIENCE = 0.25
_FORGET_AFTER = 120

log = logging.getLogger(__name__)
_decode = msgspec.msgpack.Decoder(LimitUsage).decode


class Limiter:
    """One worker's share of every tenant's limits. `run` must be running."""

    def __init__(self, url: str) -> None:
        self._url, self._worker = url, secrets.token_hex(8).encode()
        self._client: Client = None
        self._own: defaultdict[str, LimitUsage] = defaultdict(LimitUsage)
        self._others: dict[str, list[LimitUsage]] = {}
        self._changed: set[str] = set()
        self._shared = True
        self._wake, self._next_exchange = asyncio.Event(), asyncio.Event()

    async def admit(self, name: str, limits: Limits) -> dict[str, str]:
        """Count a request as open until `release`. Returns the rate-limit headers, or raises a 429."""
        return await self._claim(name, limits, requests=1, in_flight=1)

    async def reserve(self, name: str, limits: Limits, tokens: int) -> dict[str, str]:
        """Reserve tokens for an admitted request. Returns the rate-limit headers, or raises a 429."""
        try:
            return await self._claim(name, Limits(tokens_per_minute=limits.tokens_per_minute), reserved_tokens=tokens)
        except ApiError:
            self._add(name, requests=-1)
            raise

    def release(self, name: str, reserved: int, used: int) -> None:
        """End a request, and replace its reserved tokens with those that it used."""
        self._add(name, tokens=used, in_flight=-1, reserved_tokens=-reserved)

    async def take(self, name: str, per_minute: int) -> None:
        """Count one use against a plain limit per minute, or raise a 429."""
        await self._claim(name, Limits(requests_per_minute=per_minute), requests=1)

    async def _claim(self, name: str, limits: Limits, **amounts: int) -> dict[str, str]:
        before = self._own[name].at(time.time())
        _headers(allowances(limits, before))  # what this worker alone refuses needs no round trip
        self._add(name, **amounts)
        try:
            if self._shared:
                await self._next_exchange.wait()
            return _headers(allowances(limits, total([before, *self._others.get(name, ())], time.time())))
        except BaseException:
            self._add(name, **{kind: -amount for kind, amount in amounts.items()})
            raise

    def _add(self, name: str, **amounts: int) -> None:
        self._own[name] = self._own[name].at(time.time()).plus(**amounts)
        self._changed.add(name)
        self._wake.set()

    async def run(self) -> None:
        """Exchange usage whenever it changes, and often enough that open requests keep counting for the others."""
        next_heartbeat = 0.0
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(SILENCE / 6):
                        await self._wake.wait()
                self._wake.clear()
                if time.monotonic() > next_heartbeat:
                    next_heartbeat = time.monotonic() + SILENCE / 3
                    self._changed.update(name for name, usage in self._own.items() if usage.in_flight)
                await self.exchange()
                if not self._shared:
                    await asyncio.sleep(1)
        finally:
            self._shared = False
            self._next_exchange.set()
            if client := self._client:
                self._client = None
                await client.aclose()

    async def exchange(self) -> None:
        """Make one round trip to Redis, and then wake the requests that wait for it."""
        names, self._changed = list(self._changed), set()
        finished, self._next_exchange = self._next_exchange, asyncio.Event()
        try:
            if names:
                async with asyncio.timeout(_PATIENCE if self._shared else None):  # else nobody waits
                    await self._exchange(names)
                self._shared = True
        except Exception:  # whatever it is, requests must not wait for an exchange that never comes
            if self._shared:
                log.warning("Redis does not answer; limits hold for each worker alone until it does")
            self._shared = False
            self._changed.update(names)
            self._next_exchange.set()
        finally:
            finished.set()

    async def _exchange(self, names: list[str]) -> None:
        self._client = self._client or connect(self._url, timeout=2, asynchronous=True)
        now = time.time()
        pipeline = self._client.pipeline(transaction=False)
        for name in names:
            key = f"dandyroll:limits:{name}"
            pipeline.hset(key, self._worker, msgspec.msgpack.encode(self._own[name].at(now)))
            pipeline.hgetall(key)
            pipeline.expire(key, _FORGET_AFTER)
        for name, reply in zip(names, (await pipeline.execute())[1::3], strict=True):
            shares = {worker: _decode(share) for worker, share in reply.items() if worker != self._worker}
            self._others[name] = list(shares.values())
            if gone := [worker for worker, share in shares.items() if now - share.as_of > _FORGET_AFTER]:
                await self._client.hdel(f"dandyroll:limits:{name}", *gone)


def _headers(found: list[Allowance]) -> dict[str, str]:
    """Return OpenAI's rate-limit headers. Raises a 429, which carries them too, if there is no room."""
    spent = [allowance for allowance in found if allowance.remaining < 1]
    headers = {}
    for kind, limit, remaining, _, reset in found:
        if kind != "concurrent requests":
            left = remaining - (kind == "requests" and not spent)
            headers[f"x-ratelimit-limit-{kind}"] = str(limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, int(left)))
            headers[f"x-ratelimit-reset-{kind}"] = f"{math.ceil(reset)}s"
    if spent:
        kind, limit, _, wait, _ = max(spent, key=lambda allowance: allowance.wait)
        headers |= {"retry-after": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(wait * 1000))}
        per = "" if kind == "concurrent requests" else " per minute"
        message = f"You have reached your limit of {limit} {kind}{per}. Try again in {math.ceil(wait)} s."
        raise ApiError(429, "rate_limit_exceeded", message, headers=headers)
    return headers
