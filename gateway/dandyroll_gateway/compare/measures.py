"""The statistics of a comparison: each measure's mean with a 95% interval, and the policy to recommend. No I/O."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import msgspec
from scipy import special

from dandyroll_gateway.audit.inference import wilson
from dandyroll_gateway.compare.inputs import PRESENT, UNMARKED

Values = dict[str, float]
"""The result of one trial, by the name of the measure. Measures that do not apply are left out."""

Section = Literal["found", "robustness", "robustness_scorer", "rewriting", "cost"]

EDITS = {
    "copied": "Copied from a rendered page",
    "cut": "Cut to its middle half",
    "replaced": "A tenth of its words replaced",
    "look_alikes": "With look-alike letters",
    "paraphrased": "Paraphrased by the model",
    "translated": "Translated there and back",
}


class Measure(NamedTuple):
    section: Section
    label: str
    kind: Literal["yes_or_no", "share", "nats", "tokens"] = "yes_or_no"


MEASURES = {
    "verified": Measure("found", "Verified by the gateway"),
    "found": Measure("found", "Found from the text alone"),
    "found_scorer": Measure("found", "Found with a scorer"),
    "found_prompt": Measure("found", "Found with a scorer and the prompt"),
    **{edit: Measure("robustness", label) for edit, label in EDITS.items()},
    **{f"{edit}_scorer": Measure("robustness_scorer", label) for edit, label in EDITS.items()},
    "paraphrased_kept": Measure("rewriting", "After the paraphrase", "share"),
    "translated_kept": Measure("rewriting", "After the translations", "share"),
    "refused": Measure("cost", "Refused"),
    "logprob": Measure("cost", "Log-probability a token, unmarked model", "nats"),
    "logprob_hotter": Measure("cost", "The same at a higher temperature, for scale", "nats"),
    "tokens": Measure("cost", "Length in tokens", "tokens"),
    "cut_off": Measure("cost", "Cut off at the limit"),
    "repetition": Measure("cost", "Repetition within a reply", "share"),
    "variety": Measure("cost", "Variety over repeats", "share"),
    "right": Measure("cost", "Has the expected answer"),
}
_RANGES = {"share": (0.0, 1.0), "nats": (-math.inf, 0.0), "tokens": (0.0, math.inf)}
_PRECISION = 0.1
"""A difference in the share traced is worth more prompts only if it could be this large."""


class Estimate(msgspec.Struct, omit_defaults=True):
    prompts: int
    mean: float
    low: float | None
    high: float | None
    change: "Estimate | None" = None
    """The paired difference from the unmarked reply to the same prompt."""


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


def estimates(trials: Mapping[str, Sequence[Values]]) -> dict[str, dict[str, Estimate]]:
    """Return the estimates by policy and measure. Each policy's trials must be in the order of the prompts."""
    return {
        policy: {
            name: _estimate(name, own, () if policy == UNMARKED else trials[UNMARKED])
            for name in MEASURES
            if any(name in values for values in own)
        }
        for policy, own in trials.items()
    }


def _estimate(name: str, own: Sequence[Values], unmarked: Sequence[Values]) -> Estimate:
    section, _, kind = MEASURES[name]
    sample = [values[name] for values in own if name in values]
    estimate = share_of(sample) if kind == "yes_or_no" else mean_of(sample, *_RANGES[kind])
    pairs = zip(own, unmarked if section == "cost" else (), strict=False)
    if changes := [after[name] - before[name] for after, before in pairs if name in after and name in before]:
        most = 1 if kind == "share" else math.inf
        estimate.change = change_of_share(changes) if kind == "yes_or_no" else mean_of(changes, -most, most)
    return estimate


def share_of(outcomes: Sequence[float]) -> Estimate:
    return Estimate(len(outcomes), fmean(outcomes), *wilson(round(sum(outcomes)), len(outcomes)))


def mean_of(sample: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Return the mean with Student's interval. A single value has no interval."""
    count, mean = len(sample), fmean(sample)
    if count < 2:
        return Estimate(count, mean, None, None)
    reach = float(special.stdtrit(count - 1, 0.975)) * stdev(sample) / count**0.5
    return Estimate(count, mean, max(mean - reach, least), min(mean + reach, most))


def change_of_share(changes: Sequence[float]) -> Estimate:
    """Return the mean of paired changes of -1, 0 or 1, with Bonett and Price's interval, which is never empty."""
    count = len(changes) + 2
    gained, lost = (changes.count(1) + 1) / count, (changes.count(-1) + 1) / count
    centre, reach = gained - lost, 1.96 * ((gained + lost - (gained - lost) ** 2) / count) ** 0.5
    return Estimate(len(changes), fmean(changes), max(centre - reach, -1.0), min(centre + reach, 1.0))


def reference_temperature(temperature: float) -> float:
    """Return the higher temperature whose cost in log-probability is the scale for a policy's."""
    return max(0.7, round(temperature + 0.3, 2))


def recommend(trials: Mapping[str, Sequence[Values]], marking: Sequence[str]) -> Recommendation:
    """Choose the harmless policy that traces most. The present one stays unless another beats it beyond chance."""
    measured = estimates(trials)
    measure = "found_scorer" if "found_scorer" in measured[UNMARKED] else "found"
    # A prompt that a policy refused gives no reply to trace.
    traced = {policy: [values.get(measure, 0.0) for values in own] for policy, own in trials.items()}
    harms = {policy: found for policy in marking if (found := _harms(trials, measured, policy))}

    def lead(policy: str, rival: str) -> Estimate:
        return change_of_share([own - other for own, other in zip(traced[policy], traced[rival], strict=True)])

    ranked = sorted(dict.fromkeys([PRESENT, *marking]), key=lambda policy: -sum(traced[policy]))
    ranked = [policy for policy in ranked if policy not in harms] or [PRESENT]
    best = ranked[0] if PRESENT not in ranked or _above(lead(ranked[0], PRESENT), 0) else PRESENT
    rival = next((policy for policy in (*ranked, PRESENT) if policy != best), None)
    ahead = lead(best, rival) if rival else None
    needed = _prompts_needed(ahead, 0) if ahead and rival in ranked else _prompts_needed(share_of(traced[best]), None)
    return Recommendation(best, measure, harms, rival, ahead, needed)


def _harms(
    trials: Mapping[str, Sequence[Values]], measured: Mapping[str, Mapping[str, Estimate]], policy: str
) -> list[str]:
    """Return the measures on which the policy is worse than no mark, beyond chance and by enough to matter."""
    change = {name: estimate.change for name, estimate in measured[policy].items()}
    pairs = zip(trials[UNMARKED], trials[policy], strict=True)
    beyond_scale = [
        unmarked["logprob_hotter"] - own["logprob"]
        for unmarked, own in pairs
        if "logprob_hotter" in unmarked and "logprob" in own
    ]
    right = change.get("right")
    worse = {
        "right": bool(right and right.high is not None and right.high < 0),
        "refused": _above(change.get("refused"), 0),
        "repetition": _above(change.get("repetition"), 0.05),
        "logprob": bool(beyond_scale) and _above(mean_of(beyond_scale), 0),
    }
    return [name for name, is_worse in worse.items() if is_worse]


def _above(estimate: Estimate | None, bound: float) -> bool:
    return bool(estimate and estimate.low is not None and estimate.low > bound)


def _prompts_needed(estimate: Estimate, null: float | None) -> int | None:
    """Return None if the interval is narrow or excludes `null`. Its width falls with the root of the sample size."""
    assert estimate.low is not None and estimate.high is not None
    reach = (estimate.high - estimate.low) / 2
    if reach <= _PRECISION or (null is not None and estimate.low > null):
        return None
    wanted = _PRECISION if null is None else max(_PRECISION, abs(estimate.mean) / 1.5)
    return 10 * math.ceil(estimate.prompts * max(2, (reach / wanted) ** 2) / 10)
