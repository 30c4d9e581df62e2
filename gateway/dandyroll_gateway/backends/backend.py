"""What is known of one backend, and so which requests it may be given. `monitor` keeps that knowledge true.

Nothing that a tenant sends can take a backend out. A failed request or a record without the mark only asks for a
probe, and the probe decides.
"""

import asyncio
import math
import time
from collections import deque
from functools import cache

from aiohttp import ClientRequest
from yarl import URL

from dandyroll_engine.summary import FATES, Summary
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends.client import ProbeClient
from dandyroll_gateway.backends.protocol import Access, Card, tokenizer_of
from dandyroll_gateway.backends.traits import Traits
from dandyroll_policies.config import Config
from dandyroll_policies.settings import BackendSettings

PROOF_LASTS = 55.0
"""Seconds for which a probe, or the traffic itself, vouches for a backend's mark."""

_SLOW_SECONDS = 1.0

# In nats of likelihood ratio. From any start, a sound backend's traffic loses x nats with a chance of at most e^-x.
_SUSPICIOUS, _ALARMING, _CONVINCING = 7.0, 14.0, 20.0
_UNKNOWN, _SUSPICIOUS_UNKNOWNS = FATES.index("unknown"), 100


class Backend:
    """One entry of the config's `backends`: a vLLM server, or a router in front of several."""

    def __init__(self, config: Config, settings: BackendSettings) -> None:
        self.settings, self.name = settings, settings.name
        self.access = Access.of(settings.url, config)
        self.client = ProbeClient(self.access, config.settings.timeouts)
        self.target = cache(self._target)
        self.in_flight = 0
        self.models: dict[str, Card] = {}
        """The model cards as last seen, by name."""
        self.up = False
        self.probed = False
        """Whether each of its keys has been probed since it came up, with whatever result."""
        self.changed = asyncio.Event()
        """Set when the health monitor has something new to do."""
        self.keys: dict[str, int] = {}
        """The keys that it should mark with, by id."""
        self.forget()
        self.adopt(config)

    def forget(self) -> None:
        """Drop all that was learnt, since a backend that went down may come back with other flags."""
        self.traits: Traits | None = None
        self.embeds_only = False
        self.leaves_unmarked = False
        """False if it forces its own mark on a request that is to have none."""
        self.dedup_confirmed = self.side_channel_in_doubt = False
        self.verified: set[str] = set()
        """Ids of the keys that it was seen to mark with."""
        self.failed: dict[str, str] = {}
        """Why each other key that was tried is not verified, in the order in which to try them again."""
        self.needs_sweep: set[str] = set()
        """Ids of the keys whose mark some samples lacked. Only a sweep, which is many samples at once, clears one."""
        self.quickest_sample = math.inf
        """The fewest seconds that a probe of the mark has taken."""
        self.faults: dict[str, str] = {}
        """What is wrong with the backend as a whole, by the job that found it."""
        self.evidence = TrafficEvidence()
        self.in_use: dict[str, None] = {}
        """Keys that have served since their last probe, the earliest first."""
        self.proved_at = self.trusted_until = 0.0

    def adopt(self, config: Config) -> None:
        """Take the keys of a config in which this backend's settings are the same. New or changed keys are untried."""
        if self.settings.plugin:
            policies = (policy for tenant in config.active_tenants.values() for policy in tenant.policies)
            names = {mark.key for policy in policies for mark in policy.marks}
        else:
            names = {self.settings.watermark.key} if self.settings.watermark else set()
        keys = {name: config.keys[name] for name in names}
        same = {name for name, key in keys.items() if self.keys.get(name) == key}
        self.verified &= same
        self.failed = {name: problem for name, problem in self.failed.items() if name in same}
        self.probed &= same == names
        self.keys = keys
        self.changed.set()

    def was_seen_to_apply(self, mark: Watermark | None) -> bool:
        """Return whether the probes showed that it applies this mark or, given None, that it leaves text unmarked."""
        if self.traits is None:
            return False
        if mark is None:
            return self.leaves_unmarked
        return mark.key in self.verified and (self.settings.plugin or mark == self.settings.watermark)

    def can_apply(self, mark: Watermark | None) -> bool:
        """Return whether it may be given a request for this mark now."""
        return self.up and self.was_seen_to_apply(mark) and not (mark and self.overdue)

    @property
    def overdue(self) -> bool:
        """Whether the last proof of its mark has run out."""
        return bool(self.verified) and time.monotonic() > self.proved_at + PROOF_LASTS

    @property
    def awaits_probe(self) -> bool:
        """Whether all that holds it back is a probe, the first or a later one, that has not been answered yet."""
        return self.up and (self.overdue or not self.probed) and not self.faults

    @property
    def doubted(self) -> bool:
        """Whether its traffic all but shows that it has stopped marking, and no probe has just said otherwise."""
        return self.evidence.alarming and time.monotonic() >= self.trusted_until

    @property
    def untried(self) -> set[str]:
        return self.keys.keys() - self.verified - self.failed.keys()

    @property
    def too_slow(self) -> bool:
        """Whether probing for several engines would swamp it, as on a CPU, and its settings declare none."""
        return self.settings.engines is None and self.quickest_sample > _SLOW_SECONDS

    @property
    def problems(self) -> list[str]:
        overdue = [f"no probe has shown its mark for {PROOF_LASTS:.0f} s"] if self.overdue else []
        return [*self.faults.values(), *overdue, *sorted(self.failed.values())]

    def _target(self, path: str) -> ClientRequest:
        """Return the address, headers and TLS settings of a POST to this path."""
        headers = self.access.headers | {"Accept-Encoding": "identity", "Content-Type": "application/json"}
        url, omitted = URL(self.settings.url + path), ("Accept", "User-Agent")
        loop = asyncio.get_running_loop()
        return ClientRequest("POST", url, headers=headers, skip_auto_headers=omitted, ssl=self.access.tls, loop=loop)

    def tokenizer(self, model: str) -> str:
        return self.settings.tokenizer or tokenizer_of(model, self.models)

    def weights(self, model: str) -> str:
        """Name the weights behind a model's name. A path gets the backend's name, as it may differ between machines."""
        root: str = self.models[model].get("root") or model
        return f"{self.name}:{root}" if root.startswith(("/", ".")) else root

    def settle(self, key_id: str, problem: str | None) -> None:
        """Take in a probe's verdict on a key."""
        self.evidence.clear(key_id)
        self.failed.pop(key_id, None)
        if problem:
            self.verified.discard(key_id)
            self.failed[key_id] = problem
        else:
            self.verified.add(key_id)
            self.proved_at = time.monotonic()

    def observe(self, mark: Watermark, summary: Summary, *, skewed: bool = False) -> None:
        """Add a served choice, which was to bear this mark, to the evidence."""
        if mark.key not in self.verified:
            return
        self.in_use[mark.key] = None
        if self.evidence.add(mark.key, summary, skewed=skewed):
            self.proved_at = time.monotonic()
        if self.evidence.suspects and time.monotonic() >= self.trusted_until:
            self.changed.set()

    def suspect(self, key_id: str | None = None) -> None:
        """Bring the health check forward, and a probe of this key."""
        if key_id and key_id in self.verified:
            self.evidence.suspects[key_id] = None
        self.changed.set()

    def doubt_side_channel(self) -> None:
        """Stop using the side channel until a probe finds it again. A reply came without it."""
        self.side_channel_in_doubt = True
        self.traits = self.traits and self.traits._replace(side_channel=False)

    def want(self, key_id: str) -> None:
        """Make a failed key the next to be tried again, since a request needs it."""
        if key_id in self.failed and next(iter(self.failed)) != key_id:
            self.failed = {key_id: self.failed[key_id]} | self.failed


class TrafficEvidence:
    """What a backend's traffic says of its mark, pooled over records that are each too short to say it.

    These are CUSUMs, which a long good past cannot blunt: one for each key, and one for all keys together.
    """

    def __init__(self) -> None:
        self.suspects: dict[str, None] = {}
        """Ids of the keys to probe, the oldest suspicion first."""
        self.alarming = False
        """Whether the case is so strong that marked requests should go elsewhere until a probe decides."""
        self._against: dict[str | None, float] = {}
        self._in_favour = 0.0
        self._recent: deque[float] = deque(maxlen=64)

    def add(self, key_id: str, summary: Summary, *, skewed: bool) -> bool:
        """Add one choice. Returns True each time that the traffic has proved the mark anew."""
        ratio = float(summary.log_ratio)
        if skewed or summary.fates[_UNKNOWN] >= _SUSPICIOUS_UNKNOWNS:
            # The ratio cannot be relied on, but a long reply that shows no mark is worth a probe.
            finding = summary.finding
            if finding == "missing" or (finding == "weak" and not ratio):
                self.suspects[key_id] = None
            return False
        for pool in (key_id, None):
            self._against[pool] = against = max(0.0, self._against.get(pool, 0.0) - ratio)
            if against > _SUSPICIOUS:
                self.suspects[key_id] = None
                self.alarming |= against > _ALARMING
        if ratio in self._recent:  # the same reply again, whose luck must not count twice
            return False
        self._recent.append(ratio)
        self._in_favour = max(0.0, self._in_favour + ratio)
        if proved := self._in_favour > _CONVINCING:
            self._in_favour = 0.0
        return proved

    def clear(self, key_id: str) -> None:
        """Clear the suspicion against a key, since a probe has decided."""
        self.suspects.pop(key_id, None)
        self._against.pop(key_id, None)
        self._against.pop(None, None)
        self.alarming = False
