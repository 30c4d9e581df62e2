"""The statistics of a comparison: each metric's mean with a 95% interval, and the policy to recommend. No I/O."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean, stdev

import msgspec
from scipy import special

from dandyroll_gateway.audit.inference import wilson
from dandyroll_gateway.compare.inputs import PRESENT, UNMARKED
from dandyroll_gateway.compare.metrics import COSTS, METRICS, RANGES, Scores

_PRECISION = 0.1
"""A difference in the share traced is worth more prompts only if it could be this large."""


class Estimate(msgspec.Struct, omit_defaults=True):
    """A mean and its interval. The interval of a single value is infinite, which JSON shows as null."""

    prompts: int
    mean: float
    low: float
    high: float
    change: "Estimate | None" = None
    """The paired difference from the unmarked reply to the same prompt."""

    @property
    def excludes_zero(self) -> bool:
        return not self.low <= 0 <= self.high


class Recommendation(msgspec.Struct):
    policy: str
    measure: str
    """The share by which policies are ranked: what the detector finds with its default settings."""
    harms: dict[str, list[str]]
    """For each policy that was ruled out, the measures on which it is clearly worse than no mark."""
    rival: str | None
    """The best of the other policies that were not ruled out, or else the present one."""
    lead: Estimate | None
    """The paired difference in `measure` from the rival."""
    prompts_needed: int | None
    """About how many prompts would settle the choice, or None if these did."""


def estimates(scores: Mapping[str, Sequence[Scores]]) -> dict[str, dict[str, Estimate]]:
    """Return the estimates by policy and metric. Each policy's scores must be in the order of the prompts."""
    measured: dict[str, dict[str, Estimate]] = {policy: {} for policy in scores}
    for (policy, trials), name in product(scores.items(), METRICS):
        if not (sample := [trial[name] for trial in trials if name in trial]):
            continue
        estimate = measured[policy][name] = mean_of(sample, *RANGES[name]) if name in RANGES else share_of(sample)
        if policy != UNMARKED and name in COSTS and (changes := _differences(trials, name, scores[UNMARKED], name)):
            most = 1 if RANGES.get(name) == (0, 1) else math.inf
            estimate.change = mean_of(changes, -most, most) if name in RANGES else change_of_share(changes)
    return measured


def _differences(after: Sequence[Scores], name: str, before: Sequence[Scores], baseline: str) -> list[float]:
    """Return the metric `name` minus the metric `baseline`, for each prompt that has both."""
    pairs = zip(after, before, strict=True)
    return [new[name] - old[baseline] for new, old in pairs if name in new and baseline in old]


def share_of(outcomes: Sequence[float]) -> Estimate:
    """Return the share of ones, with Wilson's interval."""
    return Estimate(len(outcomes), fmean(outcomes), *wilson(round(sum(outcomes)), len(outcomes)))


def mean_of(sample: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Return the mean with Student's interval, cut to the values that are possible."""
    count, mean = len(sample), fmean(sample)
    if count < 2:
        return Estimate(count, mean, -math.inf, math.inf)
    reach = float(special.stdtrit(count - 1, 0.975)) * stdev(sample) / count**0.5
    return Estimate(count, mean, max(mean - reach, least), min(mean + reach, most))


def change_of_share(changes: Sequence[float]) -> Estimate:
    """Return the mean of paired changes of -1, 0 or 1, with Bonett and Price's interval, which is never empty."""
    count = len(changes) + 2
    gained, lost = (changes.count(1) + 1) / count, (changes.count(-1) + 1) / count
    centre, reach = gained - lost, 1.96 * ((gained + lost - (gained - lost) ** 2) / count) ** 0.5
    return Estimate(len(changes), fmean(changes), max(centre - reach, -1.0), min(centre + reach, 1.0))


def recommend(scores: Mapping[str, Sequence[Scores]], marking: Sequence[str]) -> Recommendation:
    """Choose the harmless policy that traces most. The present one stays unless another beats it beyond chance."""
    measure = "found_scorer" if any("found_scorer" in trial for trial in scores[UNMARKED]) else "found"
    # A prompt that a policy refused gives no reply to trace.
    traced = {policy: [trial.get(measure, 0.0) for trial in trials] for policy, trials in scores.items()}
    harms = {policy: found for policy in marking if (found := _harms(scores[policy], scores[UNMARKED]))}

    def lead(policy: str, rival: str) -> Estimate:
        return change_of_share([own - other for own, other in zip(traced[policy], traced[rival], strict=True)])

    ranked = sorted(dict.fromkeys([PRESENT, *marking]), key=lambda policy: -sum(traced[policy]))
    ranked = [policy for policy in ranked if policy not in harms] or [PRESENT]
    best = ranked[0] if PRESENT not in ranked or lead(ranked[0], PRESENT).low > 0 else PRESENT
    rival = next((policy for policy in (*ranked, PRESENT) if policy != best), None)
    ahead = lead(best, rival) if rival else None
    if not (ahead and rival in ranked):  # there is no choice to make, so only the share itself matters
        needed = _prompts_needed(share_of(traced[best]), _PRECISION)
    else:
        needed = None if ahead.low > 0 else _prompts_needed(ahead, max(_PRECISION, abs(ahead.mean) / 1.5))
    return Recommendation(best, measure, harms, rival, ahead, needed)


def _harms(trials: Sequence[Scores], unmarked: Sequence[Scores]) -> list[str]:
    """Return the metrics on which a policy is worse than no mark, beyond chance and by enough to matter."""
    changes = {name: _differences(trials, name, unmarked, name) for name in COSTS}
    beside_hotter = _differences(trials, "logprob", unmarked, "logprob_hotter")
    worse = {
        "right": changes["right"] and change_of_share(changes["right"]).high < 0,
        "refused": changes["refused"] and change_of_share(changes["refused"]).low > 0,
        "repetition": changes["repetition"] and mean_of(changes["repetition"]).low > 0.05,
        "logprob": beside_hotter and mean_of(beside_hotter).high < 0,
    }
    return [name for name, is_worse in worse.items() if is_worse]


def _prompts_needed(estimate: Estimate, wanted_reach: float) -> int | None:
    """Return None if the interval is narrow already. Its width falls with the root of the sample size."""
    reach = (estimate.high - estimate.low) / 2
    if reach <= _PRECISION:
        return None
    return 10 * math.ceil(estimate.prompts * max(2, (reach / wanted_reach) ** 2) / 10)
