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
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.client import ProbeError, RefusalError, SilenceError
from dandyroll_gateway.backends.marks import SAMPLE_LENGTHS, MarkProbe, applied_dedup, sampler
from dandyroll_gateway.backends.traits import has_side_channel, learn_traits

log = logging.getLogger(__name__)

HEALTH_INTERVAL, ROUTINE_INTERVAL = 2.0, 15.0
_LEAST_INTERVAL, _FIRST_RETRY, _LONGEST_RETRY = 0.25, 1.0, 30.0
_MOST_UNANSWERED = 3
"""The most probes that may be waiting. A late one keeps its place, and another is sent in case it was lost."""

_KEYS_AT_ONCE = 8
_SECOND_OPINIONS = 6
"""How many extra samples are drawn when a key's first ones lack the mark, in case they hit one unmarked engine."""
_OTHER_KEYS = 2
"""How many other keys are tried after one fails, to tell a wrong key from a backend that marks nothing."""

# An address may hide several engines. Three routine rounds fit into a minute with time to spare, and together they
# miss a given engine about once in 2,000 times if each sample goes to one at random. A sweep is four rounds at once.
_DEFAULT_ENGINES, _SAMPLES_PER_ENGINE, _ROUNDS_IN_A_SWEEP = 8, 2.5, 4

# A tenant can make a sound backend look suspect. So after a false alarm only the routine probes run, for at least
# this long, and for so long that the backend is avoided for at most a tenth of the time.
_LEAST_TRUST, _TRUST_PER_SECOND_OF_DOUBT = 5.0, 9


class HealthMonitor:
    """Schedules the probes. They overlap, so one that waits in the engine's queue holds up no other."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._prober = backend, Prober(backend)
        self._verifying: set[asyncio.Task[None]] = set()
        self._confirming: set[asyncio.Task[None]] = set()
        self._next_routine = self._next_retry = 0.0
        self._retry_interval = _FIRST_RETRY
        self._logged_problems: list[str] | None = None

    async def run(self) -> None:
        try:
            while True:
                self._backend.changed.clear()
                await self._run_job("monitor", self._step)
                await asyncio.sleep(_LEAST_INTERVAL)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._backend.changed.wait(), HEALTH_INTERVAL)
        finally:
            self._abandon_probes()
            await self._backend.client.aclose()

    async def _step(self) -> None:
        """Check the backend's health, and start the probes that are due."""
        backend = self._backend
        await self._prober.check_health()
        if not backend.up:
            self._abandon_probes()
            return
        now = time.monotonic()
        retry = now >= self._next_retry and bool(backend.failed or backend.faults.keys() & {"traits", "verify"})
        if not self._verifying and (retry or not backend.probed):
            self._start(self._verifying, "verify", partial(self._verify, retry))
        suspected = backend.evidence.suspects and now >= backend.trusted_until and not self._confirming
        if not backend.verified:
            self._next_routine = now + ROUTINE_INTERVAL
            backend.faults.pop("confirm", None)
        elif (suspected or now >= self._next_routine) and len(self._confirming) < _MOST_UNANSWERED:
            # From when it was due, so that the loop's delays do not add up.
            self._next_routine = min(now, max(self._next_routine, now - 2 * HEALTH_INTERVAL)) + ROUTINE_INTERVAL
            self._start(self._confirming, "confirm", self._confirm)

    async def _verify(self, retry: bool) -> None:
        self._retry_interval = min(2 * self._retry_interval, _LONGEST_RETRY) if retry else _FIRST_RETRY
        try:
            await self._prober.verify(retry=retry)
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
        group.add(task := asyncio.create_task(self._run_job(name, job)))
        task.add_done_callback(group.discard)

    def _abandon_probes(self) -> None:
        for task in self._verifying | self._confirming:
            task.cancel()
        self._next_retry, self._retry_interval = 0, _FIRST_RETRY

    async def _run_job(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        """Run a job, and log any change in the backend's problems. A job's failure stands until it next succeeds."""
        backend, fields = self._backend, {"backend": self._backend.name}
        try:
            await job()
            backend.faults.pop(name, None)
        except ProbeError as error:
            backend.faults[name] = f"its probe failed: {error}"
        except Exception as error:
            problem = f"its probe broke with {type(error).__name__}"
            if backend.faults.get(name) != problem:
                log.exception("a probe broke", extra={"fields": fields})
            backend.faults[name] = problem
        problems = backend.problems
        if problems != self._logged_problems and (backend.probed or "monitor" in backend.faults):
            self._logged_problems = problems
            level, result = (logging.ERROR, "failed") if problems else (logging.INFO, "passed")
            log.log(level, f"a backend {result} its probe", extra={"fields": fields | {"problems": problems[:10]}})


class Prober:
    """Runs the probes of one backend, and writes their results into it.

    `verify` lets keys in, on a convincing proof. `confirm` keeps them in, for as long as their samples stay plausible.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._client, self._stock_mark = backend, backend.client, backend.settings.watermark
        engines = backend.settings.engines or _DEFAULT_ENGINES
        self._round = math.ceil(_SAMPLES_PER_ENGINE * engines) if engines > 1 else 1
        self._sweep = _ROUNDS_IN_A_SWEEP * self._round if engines > 1 else 1
        self._sweeping, self._failed_sweeps = asyncio.Lock(), 0
        self._sample_length = SAMPLE_LENGTHS[0]
        """Grows for a model that is so sure of itself that the shortest samples often show nothing."""

    async def check_health(self) -> None:
        backend = self._backend
        try:
            backend.models = await self._client.models()
        except ProbeError as error:
            if not isinstance(error, SilenceError):  # one that is merely swamped is still the same engine
                backend.forget()
            backend.up, backend.faults["health"], backend.probed = False, str(error), True
        else:
            backend.faults.pop("health", None)
            if not backend.up:
                backend.up, backend.probed = True, False

    async def verify(self, *, retry: bool = False) -> None:
        """Learn the traits and try the new keys. A retry takes a few of the failed keys, and all if one passes."""
        backend, self._failed_sweeps = self._backend, 0

        async def verify_keys() -> None:
            if retry and await self._verify_keys(islice(backend.failed, _KEYS_AT_ONCE)):
                await self._verify_keys(backend.failed)
            while backend.untried:
                await self._verify_keys(backend.untried)

        if self._stock_mark:
            await self._learn_traits()
            if backend.traits:  # the probe of the dedup scope needs them
                await verify_keys()
            backend.probed = True
        else:
            learning = asyncio.create_task(self._learn_traits())
            try:
                await verify_keys()
                await learning
            finally:
                learning.cancel()
            backend.probed = not backend.untried  # a reload may have brought more

    async def _learn_traits(self) -> None:
        backend = self._backend
        if backend.traits or backend.embeds_only:
            return
        try:
            learning = learn_traits(self._client, backend.settings.defaults)
            backend.traits, backend.leaves_unmarked = await asyncio.gather(learning, self._allows_opt_out())
        except ProbeError as error:
            no_route = isinstance(error, RefusalError) and error.status in (404, 501)
            if not no_route or self._stock_mark or backend.settings.plugin:
                backend.faults["traits"] = str(error)
                return
            backend.embeds_only = True
        backend.faults.pop("traits", None)

    async def _allows_opt_out(self) -> bool:
        if not (mark := self._stock_mark):
            return True
        opted_out = MarkProbe(sampler(self._client, {"watermarking": False}), mark, self._backend.keys[mark.key])
        return not await opted_out.proves_mark(expected=False)

    async def _verify_keys(self, key_ids: Iterable[str]) -> bool:
        """Try these keys, a few at a time. Returns whether any passed."""
        probes = list(map(self._probe_of, key_ids))
        for start in range(0, len(probes), _KEYS_AT_ONCE):
            await asyncio.gather(*map(self._verify_key, probes[start : start + _KEYS_AT_ONCE]))
        return any(probe.mark.key in self._backend.verified for probe in probes)

    async def _verify_key(self, probe: MarkProbe) -> None:
        failure = self._does_not_mark(probe.mark.key)
        try:
            if not await self._on_some_engine(probe):
                problem: str | None = failure
            elif not await self._on_every_engine(probe):
                problem = f"{failure} in every reply: an engine behind this address does not"
            else:
                problem = await self._dedup_problem(probe)
        except ProbeError as error:
            problem = f"{failure}: {error}"
        if self._backend.keys.get(probe.mark.key) == probe.key:  # or the config changed meanwhile
            self._backend.settle(probe.mark.key, problem)

    async def _on_some_engine(self, probe: MarkProbe) -> bool:
        """Return whether a sample proves the mark. The first may come from the one engine that does not mark."""
        backend = self._backend
        if await probe.proves_mark():
            return True
        # More samples would only improve the problem's wording, so they are skipped once several keys have failed.
        if self._sweep == 1 or backend.too_slow or len(backend.failed) >= _KEYS_AT_ONCE:
            return False
        if proved := any(await asyncio.gather(*(probe.proves_mark() for _ in range(_SECOND_OPINIONS)))):
            backend.needs_sweep.add(probe.mark.key)
        return proved

    async def _on_every_engine(self, probe: MarkProbe) -> bool:
        """Return whether a sweep's samples all show the mark. Once a key is verified, only doubted ones are swept."""
        backend = self._backend
        async with self._sweeping:
            doubted = probe.mark.key in backend.needs_sweep
            if self._sweep == 1 or (backend.verified and not doubted):
                return True
            if self._failed_sweeps > _OTHER_KEYS and not backend.verified:
                return False
            passed = True
            if backend.too_slow and not doubted:
                passed = await self._all_show(probe, _ROUNDS_IN_A_SWEEP, _ROUNDS_IN_A_SWEEP)
            if passed and (doubted or not backend.too_slow):  # those samples may have shown that it was only cold
                passed = await self._all_show(probe, self._sweep, self._sweep)
            self._failed_sweeps += not passed
            return passed

    async def _dedup_problem(self, probe: MarkProbe) -> str | None:
        backend, mark = self._backend, self._stock_mark
        if not (mark and backend.traits) or backend.settings.speculative:  # drafts make keyed positions look unkeyed
            return None
        found = await applied_dedup(self._client, mark, probe.key, raw=backend.traits.logprobs_mode == "raw_logprobs")
        backend.dedup_confirmed = found == mark.dedup
        return None if found in (None, mark.dedup) else f"its dedup scope is {found}, not {mark.dedup}"

    async def confirm(self) -> bool:
        """Sweep the suspected keys, or else give one key a routine round. Returns whether any passed."""
        backend, evidence, started = self._backend, self._backend.evidence, time.monotonic()
        evidence.suspects = {key_id: None for key_id in evidence.suspects if key_id in backend.verified}
        if evidence.suspects:
            passes = await self._confirm_keys(islice(evidence.suspects, _KEYS_AT_ONCE), self._sweep, self._sweep)
            if all(passes):
                now = time.monotonic()
                backend.trusted_until = now + max(_LEAST_TRUST, _TRUST_PER_SECOND_OF_DOUBT * (now - started))
        else:
            in_use = [key_id for key_id in backend.in_use if key_id in backend.verified]
            counts = (1, _ROUNDS_IN_A_SWEEP) if backend.too_slow else (self._round, self._sweep)
            passes = await self._confirm_keys(in_use[:1] or self._random_keys(1), *counts)
        if False in passes and True not in passes:
            # Either these keys are wrong there, or it marks nothing. A few others tell which, however many there are.
            evidence.alarming, backend.trusted_until = True, 0
            if True not in await self._confirm_keys(self._random_keys(_OTHER_KEYS), self._sweep, self._sweep):
                for key_id in list(backend.verified):
                    backend.settle(key_id, self._does_not_mark(key_id))
        evidence.alarming &= bool(evidence.suspects)
        if backend.side_channel_in_doubt and backend.traits:
            found = await has_side_channel(self._client)
            backend.traits, backend.side_channel_in_doubt = backend.traits._replace(side_channel=found), False
        return True in passes

    async def _confirm_keys(self, key_ids: Iterable[str], first: int, later: int) -> list[bool | None]:
        """Return whether each key passed. None means that the backend refused it, which says nothing of the others."""
        backend = self._backend

        async def confirm_key(probe: MarkProbe) -> bool | None:
            key_id, passed, cause = probe.mark.key, None, ""
            backend.in_use.pop(key_id, None)
            try:
                passed = await self._all_show(probe, first, later)
            except RefusalError as error:
                if error.status != 400:
                    raise
                cause = f": {error}"
            if key_id in backend.verified and backend.keys[key_id] == probe.key:
                backend.settle(key_id, None if passed else self._does_not_mark(key_id) + cause)
            return passed

        return await asyncio.gather(*(confirm_key(self._probe_of(key_id)) for key_id in key_ids))

    def _random_keys(self, count: int) -> list[str]:
        return random.sample(sorted(self._backend.verified), min(count, len(self._backend.verified)))

    async def _all_show(self, probe: MarkProbe, first: int, later: int) -> bool:
        """Return whether every one of `first` samples shows the mark, or else every one of `later` longer ones."""
        needs_sweep = self._backend.needs_sweep
        needs_sweep.add(probe.mark.key)
        if length := await probe.length_that_shows(first, later, self._sample_length):
            needs_sweep.discard(probe.mark.key)
            if first > 1:
                self._sample_length = min(length, SAMPLE_LENGTHS[-2])
        return bool(length)

    def _probe_of(self, key_id: str) -> MarkProbe:
        # A plugin applies a key with any scheme, and this one shows soonest.
        backend, mark = self._backend, self._stock_mark or Watermark(key=key_id, scheme="gumbel", context_width=1)
        fields = {"watermarking": True} if self._stock_mark else {"vllm_xargs": {XARG: mark.to_json()}}

        async def timed_sample(count: int) -> Ints:
            started, tokens = time.monotonic(), await sampler(self._client, fields)(count)
            backend.quickest_sample = min(backend.quickest_sample, time.monotonic() - started)
            return tokens

        return MarkProbe(timed_sample, mark, backend.keys[key_id])

    def _does_not_mark(self, key_id: str) -> str:
        mark = self._stock_mark
        return f"it does not mark with {described(mark) if mark else key_id}"


def described(mark: Watermark) -> str:
    return f"{mark.key} ({mark.scheme}, context width {mark.context_width})"
