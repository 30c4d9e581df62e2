"""The health monitor of one backend: its probes, when each runs, and what each result means."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice

from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.vllm.probe import (
    ProbeClient,
    ProbeError,
    RefusalError,
    Sampler,
    SilenceError,
    applied_dedup,
    bears,
    has_side_channel,
    learn_traits,
    plugin_test_mark,
    sampler,
    still_bears,
)
from dandyroll_policies.settings import Timeouts

KEYS_AT_ONCE = 8
_WITNESSES = 2

# A tenant can make a sound backend look suspect. So after a false alarm only the routine probes run, for at least
# this long, and for so long that the backend is avoided for at most a tenth of the time.
_LEAST_TRUST, _TRUST_PER_SECOND_OF_DOUBT = 5.0, 9


class Prober:
    def __init__(self, backend: Backend, timeouts: Timeouts) -> None:
        self.backend, self.client = backend, ProbeClient(backend.access, timeouts)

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
        """Learn what is not known yet. A retry takes only a few of the failed keys, unless one of those passes."""
        backend = self.backend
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
        """Probe the suspected keys, or else one other. True if any passes; ProbeError if the backend cannot say."""
        backend, started = self.backend, time.monotonic()
        backend.evidence.suspects = {name: None for name in backend.evidence.suspects if name in backend.verified}
        suspects = list(islice(backend.evidence.suspects, KEYS_AT_ONCE))
        in_use = (name for name in backend.in_use if name in backend.verified)
        names = suspects or list(islice(in_use, 1)) or self._some_verified(1)
        outcomes = await asyncio.gather(*map(self._confirm, names))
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
            backend.traits, backend.side_channel_in_doubt = backend.traits._replace(has_side_channel=found), False
        return True in outcomes

    def _some_verified(self, count: int) -> list[str]:
        return random.sample(sorted(self.backend.verified), min(count, len(self.backend.verified)))

    async def _confirm(self, key_id: str) -> bool | None:
        """None if the backend refuses the key, which says nothing of the others."""
        backend = self.backend
        backend.in_use.pop(key_id, None)
        if (key := backend.keys.get(key_id)) is None:
            return None
        passed: bool | None
        try:
            passed, cause = await still_bears(self._sampler(key_id), self._mark(key_id), key), ""
        except RefusalError as error:
            if error.status != 400:
                raise
            passed, cause = None, f": {error}"
        if key_id in backend.verified and backend.keys[key_id] == key:
            self._record(key_id, None if passed else self._does_not_mark(key_id) + cause)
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
        """Whether any passed."""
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
        return sampler(
            self.client, self.model, plugin_mark=self._mark(key_id) if self.backend.settings.plugin else None
        )

    def _does_not_mark(self, key_id: str) -> str:
        mark = self.backend.settings.watermark
        return f"it does not mark with {key_id}" + (
            f" ({mark.scheme}, context width {mark.context_width})" if mark else ""
        )


HEALTH_INTERVAL, ROUTINE_INTERVAL = 2.0, 20.0
_LEAST_INTERVAL, _FIRST_RETRY, _LONGEST_RETRY = 0.25, 1.0, 30.0
_MOST_UNANSWERED = 3
"""A probe that is late keeps its place in the queue. Another is sent all the same, in case it was lost."""

log = logging.getLogger(__name__)


class HealthMonitor:
    def __init__(self, prober: Prober) -> None:
        self._prober, self._backend = prober, prober.backend
        self._examining: set[asyncio.Task[None]] = set()
        self._confirming: set[asyncio.Task[None]] = set()
        self._next_routine = self._next_retry = 0.0
        self._retry_interval = _FIRST_RETRY
        self._reported: list[str] | None = None

    async def run(self) -> None:
        backend = self._backend
        try:
            while True:
                backend.changed.clear()
                await self._surviving("watch", self._step)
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
        retry = now >= self._next_retry and bool(backend.failed or backend.faults.keys() & {"traits", "examine"})
        if not self._examining and (retry or not backend.probed):
            self._start(self._examining, "examine", partial(self._examine, retry))
        suspected = backend.evidence.suspects and now >= backend.trusted_until and not self._confirming
        if not backend.verified:
            self._next_routine = now + ROUTINE_INTERVAL
            backend.faults.pop("confirm", None)
        elif (suspected or now >= self._next_routine) and len(self._confirming) < _MOST_UNANSWERED:
            self._next_routine = now + ROUTINE_INTERVAL
            self._start(self._confirming, "confirm", self._confirm)

    async def _examine(self, retry: bool) -> None:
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
        for task in self._examining | self._confirming:
            task.cancel()
        self._next_retry, self._retry_interval = 0, _FIRST_RETRY

    async def _surviving(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        """A job's failure stands as a problem of the backend until that job next succeeds."""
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
        if problems != self._reported and (backend.probed or "watch" in backend.faults):
            self._reported = problems
            level, message = (logging.ERROR, "failed") if problems else (logging.INFO, "passed")
            fields = {"backend": backend.name, "problems": problems[:10]}
            log.log(level, f"a backend {message} its probe", extra={"fields": fields})
