"""All backends, and the choice among them."""

import asyncio
import hashlib
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.client import ProbeError
from dandyroll_gateway.backends.monitor import HealthMonitor
from dandyroll_gateway.backends.protocol import Access, Card
from dandyroll_gateway.ledger.storage.backend_tokens import queue_reading
from dandyroll_gateway.ledger.storage.connection import REDIS_FAILURES, connect
from dandyroll_policies.config import Config

PATIENCE = 30.0
"""Seconds for which readiness, or a request that some backend might yet take, waits for all to be probed."""
TOKEN_COUNT_INTERVAL = 60.0

# A prompt stays with its backend, where its prefix is cached, until that one is this much busier than the idlest.
_SLACK_RATIO, _SLACK_REQUESTS = 1.25, 4


class Fleet:
    """The config's backends, each with a running health monitor."""

    def __init__(self) -> None:
        self.backends: list[Backend] = []
        self._started, self._since = False, time.monotonic()
        self._monitors: dict[Backend, asyncio.Task[None]] = {}

    def adopt(self, config: Config) -> None:
        """Follow a new config. A backend whose settings did not change keeps what is known of it."""
        known = {backend.settings: backend for backend in self.backends}
        backends = []
        for settings in config.settings.backends:
            backend = known.get(settings)
            if backend and backend.access == Access.of(settings.url, config):
                backend.adopt(config)
            else:
                backend = Backend(config, settings)
                self._monitors[backend] = asyncio.create_task(HealthMonitor(backend).run())
            backends.append(backend)
        self.backends = backends
        for gone in self._monitors.keys() - backends:
            self._monitors.pop(gone).cancel()

    async def close(self) -> None:
        for monitor in self._monitors.values():
            monitor.cancel()
        await asyncio.gather(*self._monitors.values(), return_exceptions=True)

    @property
    def probed(self) -> bool:
        return all(backend.probed for backend in self.backends)

    @property
    def started(self) -> bool:
        """Whether the first probes are over. It stays true while a reload's new backend is probed.

        One slow backend must not keep the others from serving, so after PATIENCE the probes of any one will do.
        """
        one_serves = any(backend.probed and backend.traits for backend in self.backends)
        self._started |= self.probed or (one_serves and time.monotonic() > self._since + PATIENCE)
        return self._started

    @property
    def models(self) -> dict[str, Card]:
        return {name: card for backend in self.backends for name, card in backend.models.items()}

    def aliases(self, model: str) -> set[str]:
        """Return every name under which the same weights are served."""
        weights = {backend.weights(model) for backend in self.backends if model in backend.models}
        return {name for backend in self.backends for name in backend.models if backend.weights(name) in weights}

    async def known_models(self) -> dict[str, Card]:
        """Return the models, once every backend has had its first chance to list them."""
        while not self.started and not all(backend.models or backend.probed for backend in self.backends):
            await asyncio.sleep(0.05)
        return self.models

    def serving(self, model: str, excluded: Collection[Backend] = ()) -> list[Backend]:
        """Return the backends that are up and list this model, whatever their marks."""
        return [
            backend for backend in self.backends if backend.up and model in backend.models and backend not in excluded
        ]

    def awaits_probe(self, model: str, excluded: Collection[Backend] = ()) -> bool:
        """Return whether a backend for this model is held back only by a probe that waits in its queue."""
        return any(backend.awaits_probe for backend in self.serving(model, excluded))

    def choose(
        self, model: str, marks: Sequence[Watermark | None], affinity: bytes, excluded: Collection[Backend] = ()
    ) -> tuple[Backend, Watermark | None] | None:
        """Return a backend for the first of `marks` that any can apply. One that is doubted is the last resort."""
        serving, last_resort = self.serving(model, excluded), None
        for mark in marks:
            able = [backend for backend in serving if backend.can_apply(mark)]
            if trusted := [backend for backend in able if not (mark and backend.doubted)]:
                return balanced(trusted, affinity), mark
            if able:
                last_resort = last_resort or (balanced(able, affinity), mark)
            elif mark:
                for backend in serving:
                    backend.want(mark.key)
        return last_resort

    async def store_token_counts(self, redis_url: str) -> None:
        """Every minute, store each backend's own count of generated tokens, for the report to set beside ours."""

        async def store(backend: Backend) -> None:
            client = backend.client
            with suppress(ProbeError, *REDIS_FAILURES):
                (generated, started), probes = await client.token_counter(), client.generated_tokens
                if started or (backend.settings.engines or 1) == 1:  # else the engines cannot be told apart
                    pipeline = redis.pipeline(transaction=False)
                    queue_reading(pipeline, backend.name, generated, started, probes, time.time())
                    await pipeline.execute()
                    client.generated_tokens -= probes

        async with connect(redis_url, timeout=5, asynchronous=True) as redis:
            while not self.started:
                await asyncio.sleep(0.2)
            while True:
                await asyncio.gather(*(store(backend) for backend in self.backends if backend.up))
                await asyncio.sleep(TOKEN_COUNT_INTERVAL)


def balanced(backends: Sequence[Backend], affinity: bytes) -> Backend:
    """Choose among those not overloaded by rendezvous hashing, which keeps no state and so agrees between replicas."""
    if len(backends) == 1:
        return backends[0]
    ceiling = min(backend.in_flight for backend in backends) * _SLACK_RATIO + _SLACK_REQUESTS
    idle = (backend for backend in backends if backend.in_flight < ceiling)
    return max(idle, key=lambda backend: hashlib.blake2s(backend.name.encode() + affinity).digest())
