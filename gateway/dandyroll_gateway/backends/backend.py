"""One backend, and the watch that keeps what we know of it true.

Nothing a tenant sends can take a backend out. A failed request or a record without the mark only
asks for a probe, and the probe decides.
"""

import asyncio
import logging
import time
from contextlib import suppress
from functools import cache

from yarl import URL

from dandyroll_engine.summary import FATES, Summary
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.vllm.access import Access
from dandyroll_gateway.vllm.probe import Card, ProbeError, Prober, Traits, plugin_test_mark, probe_client
from dandyroll_policies.config import Config
from dandyroll_policies.settings import BackendSettings

HEALTH_INTERVAL = 2.0
LEAST_PROBE_INTERVAL, LONGEST_PROBE_INTERVAL = 0.25, 30.0
_AFTER_A_FALSE_ALARM = 5.0
_UNKNOWN, _SUSPICIOUS_UNKNOWNS = FATES.index("unknown"), 100
"""Without log-probabilities no response is `missing`, so a long one that shows no mark asks for a probe."""

log = logging.getLogger(__name__)


class Backend:
    def __init__(self, config: Config, settings: BackendSettings) -> None:
        self.settings, self.name = settings, settings.name
        self.access = Access.of(settings.url, config)
        self.headers, self.tls = self.access.headers, self.access.tls
        self.url_of = cache(lambda path: URL(settings.url + path))
        self.in_flight = 0
        self.models: dict[str, Card] = {}
        """As last seen."""
        self.up = False
        self.traits: Traits | None = None
        self.verified: set[str] = set()
        """Ids of the keys that it was seen to mark with."""
        self.embeds_only = False
        self.leaves_unmarked = False
        """It does not force its own mark on a request that is to have none."""
        self.problems: dict[str | None, str] = {}
        """Why a key is not verified; under None, what is wrong with the backend as a whole."""
        self.examined = False
        """Each of its keys has been probed since it came up, with whatever result."""
        self.prober = Prober(probe_client(self.access, config.settings.timeouts), settings)
        self._keys: dict[str, int] = {}
        self._suspected: set[str] = set()
        self._wake = asyncio.Event()
        self._next_retry, self._retry_interval, self._next_doubt = 0.0, 1.0, 0.0
        self.adopt(config)

    def adopt(self, config: Config) -> None:
        """Follow a config in which this backend's own settings are the same."""
        if self.settings.plugin:
            policies = (policy for tenant in config.tenants.values() for policy in tenant.policies)
            names = {mark.key for policy in policies for mark in policy.marks}
        else:
            names = {self.settings.watermark.key} if self.settings.watermark else set()
        keys = {name: config.keys[name] for name in names}
        self.verified = {name for name in self.verified if keys.get(name) == self._keys[name]}
        self.problems = {name: problem for name, problem in self.problems.items() if name is None or name in keys}
        self.examined &= keys.keys() <= self._keys.keys()
        self._keys, self._next_retry, self._retry_interval = keys, 0, 1
        self._wake.set()

    def can_apply(self, mark: Watermark | None) -> bool:
        if self.traits is None or not self.up:
            return False
        if mark is None:
            return self.leaves_unmarked
        return mark.key in self.verified and (self.settings.plugin or mark == self.settings.watermark)

    def tokenizer(self, model: str) -> str:
        card = self.models.get(model, {})
        base = self.models.get(card.get("parent") or model, card)  # an adapter's root is its own folder
        return self.settings.tokenizer or base.get("root") or model

    def weights(self, model: str) -> str:
        """What the name stands for. A path may hold other weights on another machine."""
        root: str = self.models[model].get("root") or model
        return f"{self.name}:{root}" if root.startswith(("/", ".")) else root

    def observe(self, mark: Watermark, summary: Summary) -> None:
        """Take note of a choice that was to bear this mark."""
        finding = summary.finding
        if finding == "missing" or (finding == "weak" and summary.fates[_UNKNOWN] >= _SUSPICIOUS_UNKNOWNS):
            self.suspect(mark.key)

    def suspect(self, key_id: str | None = None) -> None:
        if key_id:
            self._suspected.add(key_id)
        self._wake.set()

    async def watch(self) -> None:
        try:
            while True:
                self._wake.clear()
                await self.examine()
                await asyncio.sleep(LEAST_PROBE_INTERVAL)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), HEALTH_INTERVAL)
        finally:
            await self.prober.client.aclose()

    async def examine(self) -> None:
        before, keys = dict(self.problems), self._keys
        try:
            self.models = await self.prober.models()
            self.examined, self.up = self.examined and self.up, True
        except ProbeError as error:
            # It may come back with other flags.
            self.up, self.traits, self.verified, self.problems = False, None, set(), {None: str(error)}
            self._next_retry, self._retry_interval, self.embeds_only = 0, 1, False
        else:
            await self._probe(next(iter(self.models)))
        if self.problems != before or not self.examined:
            fields = {"backend": self.name, "problems": list(self.problems.values())[:10]}
            level, message = (logging.ERROR, "failed") if self.problems else (logging.INFO, "passed")
            log.log(level, f"a backend {message} its probe", extra={"fields": fields})
        self.examined = self._keys.keys() <= keys.keys()

    async def _probe(self, model: str) -> None:
        suspected: set[str] = set()
        if self._suspected and time.monotonic() >= self._next_doubt:
            suspected, self._suspected = self._suspected & self.verified, set()
            await asyncio.gather(*(self._verify(model, name) for name in suspected))
            if suspected <= self.verified:
                self._next_doubt = time.monotonic() + _AFTER_A_FALSE_ALARM
            else:  # then the others may be gone too
                await asyncio.gather(*(self._verify(model, name) for name in self.verified - suspected))
        if time.monotonic() < self._next_retry:
            return
        unverified = self._keys.keys() - self.verified - suspected
        await asyncio.gather(self._learn_traits(model), *(self._verify(model, name) for name in unverified))
        if self.problems:
            self._next_retry = time.monotonic() + self._retry_interval
            self._retry_interval = min(2 * self._retry_interval, LONGEST_PROBE_INTERVAL)

    async def _learn_traits(self, model: str) -> None:
        if self.traits or self.embeds_only:
            return
        mark = self.settings.watermark
        try:
            traits, enforces = await asyncio.gather(
                self.prober.traits(model),
                self.prober.applies(model, mark, self._keys[mark.key], opt_out=True) if mark else asyncio.sleep(0),
            )
        except ProbeError as error:
            self.problems[None] = str(error)
            if error.status in (404, 501) and not (mark or self.settings.plugin):
                self.embeds_only, self.problems = True, {}
            return
        if traits.logprobs_mode.endswith("logits"):
            self.problems[None] = f"it reports {traits.logprobs_mode}, from which no entropy can be read"
        else:
            self.traits, self.leaves_unmarked = traits, not enforces
            self.problems.pop(None, None)

    async def _verify(self, model: str, key_id: str) -> None:
        mark, key = self.settings.watermark or plugin_test_mark(key_id), self._keys.get(key_id)
        problem = f"it does not mark with {key_id}"
        if self.settings.watermark:
            problem += f" ({mark.scheme}, context width {mark.context_width})"
        try:
            passed = key is not None and await self.prober.applies(model, mark, key, doubted=key_id in self.verified)
        except ProbeError as error:
            if key_id in self.verified and error.status != 400:
                return  # a busy or dying backend is no proof
            passed, problem = False, f"{problem}: {error}"
        if self._keys.get(key_id) != key or key is None:
            return  # the config changed meanwhile
        if passed:
            self.verified.add(key_id)
            self.problems.pop(key_id, None)
        else:
            self.verified.discard(key_id)
            self.problems[key_id] = problem
