"""The health monitor of one backend. `HealthMonitor` decides when each probe runs, and `Prober` what it means."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice

from dandyroll_engine.arrays import Ints
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.probe import (
    SAMPLE_LENGTHS,
    ProbeClient,
    ProbeError,
    RefusalError,
    Sampler,
    SilenceError,
    applied_dedup,
    bears,
    plugin_test_mark,
    sampler,
    still_bears,
)
from dandyroll_gateway.backends.traits import has_side_channel, learn_traits
from dandyroll_policies.settings import Timeouts

log = logging.getLogger(__name__)

HEALTH_INTERVAL, ROUTINE_INTERVAL = 2.0, 15.0
_LEAST_INTERVAL, _FIRST_RETRY, _LONGEST_RETRY = 0.25, 1.0, 30.0
_MOST_UNANSWERED = 3
"""The most probes that may be waiting. A late one keeps its place, and another is sent in case it was lost."""

KEYS_AT_ONCE = 8
_WITNESSES = 2
"""How many other keys are tried after one fails, to tell a wrong key from a backend that marks nothing."""

# An address may hide several engines. Three routine rounds fit into a minute with time to spare, and together they
# miss a given engine about once in 2,000 times if each sample goes to one at random. A sweep is four rounds at once.
ENGINES = 8
_SAMPLES_PER_ENGINE, _ROUNDS_IN_A_SWEEP = 2.5, 4

# A tenant can make a sound backend look suspect. So after a false alarm only the routine probes run, for at least
# this long, and for so long that the backend is avoided for at most a tenth of the time.
_LEAST_TRUST, _TRUST_PER_SECOND_OF_DOUBT = 5.0, 9


class HealthMonitor:
    """Schedules the probes. They overlap, so one that waits in the engine's queue holds up no other."""

    def __init__(self, prober: "Prober") -> None:
        self._prober, self._backend = prober, prober.backend
        self._probing: set[asyncio.Task[None]] = set()
        self._confirming: set[asyncio.Task[None]] = set()
        self._next_routine = self._next_retry = 0.0
        self._retry_interval = _FIRST_RETRY
        self._reported: list[str] | None = None

    async def run(self) -> None:
        backend = self._backend
        try:
            while True:
                backend.changed.clear()
                await self._surviving("monitor", self._step)
                await asyncio.sleep(_LEAST_INTERVAL)
                with suppress(TimeoutError):
                    await asyncio.wait_for(backend.changed.wait(), HEALTH_INTERVAL)
        finally:
            self._abandon_probes()
            await self._prober.client.close()

    async def _step(self) -> None:
        backend = self._backend
        await self._prober.check_health()
        if not backend.up:
            self._abandon_probes()
            return
        now = time.monotonic()
        retry = now >= self._next_retry and bool(backend.failed or backend.faults.keys() & {"traits", "probe"})
        if not self._probing and (retry or not backend.probed):
            self._start(self._probing, "probe", partial(self._probe, retry))
        suspected = backend.evidence.suspects and now >= backend.trusted_until and not self._confirming
        if not backend.verified:
            self._next_routine = now + ROUTINE_INTERVAL
            backend.faults.pop("confirm", None)
        elif (suspected or now >= self._next_routine) and len(self._confirming) < _MOST_UNANSWERED:
            # From when it was due, so that the loop's delays do not add up.
            self._next_routine = min(now, max(self._next_routine, now - 2 * HEALTH_INTERVAL)) + ROUTINE_INTERVAL
            self._start(self._confirming, "confirm", self._confirm)

    async def _probe(self, retry: bool) -> None:
        self._retry_interval = min(2 * self._retry_interval, _LONGEST_RETRY) if retry else _FIRST_RETRY
        try:
            await self._prober.probe_new(retry=retry)
        except Exception:
            self._backend.probed = True
            raise
        finally:
            self._next_retry = time.monotonic() + self._retry_interval
            if not self._backend.problems:
                self._retry_interval = _FIRST_RETRY

    async def _confirm(self) -> None:
        proved = False
        try:
            proved = await self._prober.confirm()
        finally:
            if not proved:  # a busy or dying backend is not failed, but its last proof is running out
                self._next_routine = min(self._next_routine, time.monotonic() + HEALTH_INTERVAL)

    def _start(self, group: set[asyncio.Task[None]], name: str, job: Callable[[], Awaitable[None]]) -> None:
        group.add(task := asyncio.create_task(self._surviving(name, job)))
        task.add_done_callback(group.discard)

    def _abandon_probes(self) -> None:
        for task in self._probing | self._confirming:
            task.cancel()
        self._next_retry, self._retry_interval = 0, _FIRST_RETRY

    async def _surviving(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        """Run a job. Its failure stands as a problem of the backend until that job next succeeds."""
        backend = self._backend
        try:
            await job()
            backend.faults.pop(name, None)
        except ProbeError as error:
            backend.faults[name] = f"its probe failed: {error}"
        except Exception as error:
            problem = f"its probe broke with {type(error).__name__}"
            if backend.faults.get(name) != problem:
                log.exception("a probe broke", extra={"fields": {"backend": backend.name}})
            backend.faults[name] = problem
        self._report()

    def _report(self) -> None:
        backend, problems = self._backend, self._backend.problems
        if problems != self._reported and (backend.probed or "monitor" in backend.faults):
            self._reported = problems
            level, message = (logging.ERROR, "failed") if problems else (logging.INFO, "passed")
            fields = {"backend": backend.name, "problems": problems[:10]}
            log.log(level, f"a backend {message} its probe", extra={"fields": fields})


class Prober:
    """Runs the probes of one backend, and writes their results into it."""

    def __init__(self, backend: Backend, timeouts: Timeouts) -> None:
        self.backend, self.client = backend, ProbeClient(backend.access, timeouts)
        self._sweeping, self._failed_sweeps = asyncio.Lock(), 0
        self._sample_length = SAMPLE_LENGTHS[0]
        """Grows for a model that is so sure of itself that the shortest samples often show nothing."""

    @property
    def model(self) -> str:
        return next(iter(self.backend.models))

    @property
    def untried(self) -> set[str]:
        return self.backend.keys.keys() - self.backend.verified - self.backend.failed.keys()

    async def check_health(self) -> None:
        backend = self.backend
        try:
            backend.models = await self.client.models()
        except ProbeError as error:
            if not isinstance(error, SilenceError):  # one that is merely swamped is still the same engine
                backend.forget()
            backend.up, backend.faults["health"], backend.probed = False, str(error), True
        else:
            backend.faults.pop("health", None)
            backend.probed, backend.up = backend.probed and backend.up, True

    async def probe_new(self, *, retry: bool = False) -> None:
        """Learn the traits and try the new keys. A retry takes a few of the failed keys, and all if one passes."""
        backend, self._failed_sweeps = self.backend, 0
        learning = asyncio.create_task(self._learn_traits())
        try:
            if backend.settings.watermark:
                await learning
                if backend.traits is None:  # the probe of the dedup scope needs them
                    backend.probed = True
                    return
            if retry and await self._verify_all(islice(backend.failed, KEYS_AT_ONCE)):
                await self._verify_all(backend.failed)
            while self.untried:
                await self._verify_all(self.untried)
            await learning
        finally:
            learning.cancel()
        backend.probed = not self.untried

    async def confirm(self) -> bool:
        """Sweep the suspected keys, or else give one key a routine round. Returns whether any passed."""
        backend, started = self.backend, time.monotonic()
        backend.evidence.suspects = {name: None for name in backend.evidence.suspects if name in backend.verified}
        suspects = list(islice(backend.evidence.suspects, KEYS_AT_ONCE))
        in_use = (name for name in backend.in_use if name in backend.verified)
        names = suspects or list(islice(in_use, 1)) or self._some_verified(1)
        outcomes = await asyncio.gather(*(self._confirm(name, routine=not suspects) for name in names))
        if suspects and all(outcomes):
            now = time.monotonic()
            backend.trusted_until = now + max(_LEAST_TRUST, _TRUST_PER_SECOND_OF_DOUBT * (now - started))
        if False in outcomes and True not in outcomes:
            # Either these keys are wrong there, or it marks nothing. A few others tell which, however many there are.
            backend.evidence.alarming, backend.trusted_until = True, 0
            witnesses = await asyncio.gather(*map(self._confirm, self._some_verified(_WITNESSES)))
            if True not in witnesses:
                for name in list(backend.verified):
                    self._record(name, self._does_not_mark(name))
        backend.evidence.alarming &= bool(backend.evidence.suspects)
        if backend.side_channel_in_doubt and backend.traits:
            found = await has_side_channel(self.client, self.model)
            backend.traits, backend.side_channel_in_doubt = backend.traits._replace(side_channel=found), False
        return True in outcomes

    def _some_verified(self, count: int) -> list[str]:
        return random.sample(sorted(self.backend.verified), min(count, len(self.backend.verified)))

    async def _confirm(self, key_id: str, *, routine: bool = False) -> bool | None:
        """Probe a key that is in use. Returns None if the backend refuses it, which says nothing of the others."""
        backend = self.backend
        backend.in_use.pop(key_id, None)
        if (key := backend.keys.get(key_id)) is None:
            return None
        first = later = self._sweep_size
        if routine:
            first, later = (1, _ROUNDS_IN_A_SWEEP) if backend.too_slow else (self._round_size, later)
        passed: bool | None
        try:
            passed, cause = await self._all_show(key_id, key, first, later), ""
        except RefusalError as error:
            if error.status != 400:
                raise
            passed, cause = None, f": {error}"
        if key_id in backend.verified and backend.keys[key_id] == key:
            self._record(key_id, None if passed else self._does_not_mark(key_id) + cause)
        return passed

    @property
    def _round_size(self) -> int:
        engines = self.backend.settings.engines or ENGINES
        return math.ceil(_SAMPLES_PER_ENGINE * engines) if engines > 1 else 1

    @property
    def _sweep_size(self) -> int:
        return _ROUNDS_IN_A_SWEEP * self._round_size if self._round_size > 1 else 1

    async def _all_show(self, key_id: str, key: int, first: int, later: int) -> bool:
        """Whether every one of `first` samples shows the mark, or failing that every one of `later` longer ones."""
        needs_sweep, sample, mark = self.backend.needs_sweep, self._sampler(key_id), self._mark(key_id)
        needs_sweep.add(key_id)
        length = await still_bears(sample, mark, key, first, later, self._sample_length)
        if length:
            needs_sweep.discard(key_id)
        if length and first > 1:
            self._sample_length = min(length, SAMPLE_LENGTHS[-2])
        return bool(length)

    async def _on_every_engine(self, key_id: str, key: int) -> bool:
        """Sweep a key that one sample has shown. One key's sweep stands for all, which bounds the cost."""
        backend = self.backend
        async with self._sweeping:
            is_doubted = key_id in backend.needs_sweep
            if self._sweep_size == 1 or (backend.verified and not is_doubted):
                return True
            if self._failed_sweeps > _WITNESSES and not backend.verified:
                return False
            passed = True
            if backend.too_slow and not is_doubted:
                passed = await self._all_show(key_id, key, _ROUNDS_IN_A_SWEEP, _ROUNDS_IN_A_SWEEP)
            if passed and (is_doubted or not backend.too_slow):  # those samples may have shown that it was only cold
                passed = await self._all_show(key_id, key, self._sweep_size, self._sweep_size)
            self._failed_sweeps += not passed
            return passed

    async def _learn_traits(self) -> None:
        backend, mark = self.backend, self.backend.settings.watermark
        if backend.traits or backend.embeds_only:
            return
        try:
            opted_out = sampler(self.client, self.model, opt_out=True)
            traits, enforces = await asyncio.gather(
                learn_traits(self.client, self.model, backend.settings.defaults),
                bears(opted_out, mark, backend.keys[mark.key], expected=False) if mark else asyncio.sleep(0),
            )
        except ProbeError as error:
            no_route = isinstance(error, RefusalError) and error.status in (404, 501)
            if not (no_route and not mark and not backend.settings.plugin):
                backend.faults["traits"] = str(error)
                return
            backend.embeds_only = True
        else:
            backend.traits, backend.leaves_unmarked = traits, not enforces
        backend.faults.pop("traits", None)

    async def _verify_all(self, key_ids: Iterable[str]) -> bool:
        """Try these keys, a few at a time. Returns whether any passed."""
        names = list(key_ids)
        for start in range(0, len(names), KEYS_AT_ONCE):
            await asyncio.gather(*map(self._verify, names[start : start + KEYS_AT_ONCE]))
        return not self.backend.verified.isdisjoint(names)

    async def _verify(self, key_id: str) -> None:
        if (key := self.backend.keys.get(key_id)) is None:
            return
        try:
            if await bears(self._sampler(key_id), self._mark(key_id), key):
                problem = await self._dedup_problem(key)
                if not (problem or await self._on_every_engine(key_id, key)):
                    problem = f"{self._does_not_mark(key_id)} in every reply: an engine behind this address does not"
            else:
                problem = self._does_not_mark(key_id)
        except ProbeError as error:
            problem = f"{self._does_not_mark(key_id)}: {error}"
        if self.backend.keys.get(key_id) == key:  # or the config changed meanwhile
            self._record(key_id, problem)

    async def _dedup_problem(self, key: int) -> str | None:
        backend, mark = self.backend, self.backend.settings.watermark
        if not (mark and backend.traits) or backend.settings.speculative:  # drafts make keyed positions look unkeyed
            return None
        raw = backend.traits.logprobs_mode == "raw_logprobs"
        found = await applied_dedup(self.client, self.model, mark, key, raw=raw)
        backend.dedup_confirmed = found == mark.dedup
        return None if found in (None, mark.dedup) else f"its dedup scope is {found}, not {mark.dedup}"

    def _record(self, key_id: str, problem: str | None) -> None:
        backend = self.backend
        backend.evidence.settle(key_id)
        backend.failed.pop(key_id, None)
        if problem:
            backend.verified.discard(key_id)
            backend.failed[key_id] = problem
        else:
            backend.verified.add(key_id)
            backend.proved_at = time.monotonic()

    def _mark(self, key_id: str) -> Watermark:
        return self.backend.settings.watermark or plugin_test_mark(key_id)

    def _sampler(self, key_id: str) -> Sampler:
        backend = self.backend
        sample = sampler(self.client, self.model, plugin_mark=self._mark(key_id) if backend.settings.plugin else None)

        async def timed(count: int) -> Ints:
            started, tokens = time.monotonic(), await sample(count)
            backend.quickest_sample = min(backend.quickest_sample, time.monotonic() - started)
            return tokens

        return timed

    def _does_not_mark(self, key_id: str) -> str:
        mark = self.backend.settings.watermark
        return f"it does not mark with {key_id}" + (
            f" ({mark.scheme}, context width {mark.context_width})" if mark else ""
        )
