"""What is measured of each reply, and its mean over the prompts with a 95% interval. No I/O."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import msgspec
from scipy import special

from dandyroll_gateway.audit.curves import wilson
from dandyroll_gateway.compare.variants import UNMARKED

Values = dict[str, float]
"""Of one prompt under one policy, by the name of the measure. One that does not apply is left out."""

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
    "tokens": Measure("cost", "Length in tokens", "tokens"),
    "repetition": Measure("cost", "Repetition within a reply", "share"),
    "variety": Measure("cost", "Variety over repeats", "share"),
    "right": Measure("cost", "Has the expected answer"),
}
_RANGES = {"share": (0.0, 1.0), "nats": (-math.inf, 0.0), "tokens": (0.0, math.inf)}


class Estimate(msgspec.Struct, omit_defaults=True):
    prompts: int
    mean: float
    low: float | None
    high: float | None
    change: "Estimate | None" = None
    """From the unmarked reply to the same prompt."""


def estimates(trials: Mapping[str, Sequence[Values]]) -> dict[str, dict[str, Estimate]]:
    """By policy and measure. Each policy's trials are in the order of the prompts."""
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
    """With Student's interval, which one value does not have."""
    count, mean = len(sample), fmean(sample)
    if count < 2:
        return Estimate(count, mean, None, None)
    reach = float(special.stdtrit(count - 1, 0.975)) * stdev(sample) / count**0.5
    return Estimate(count, mean, max(mean - reach, least), min(mean + reach, most))


def change_of_share(changes: Sequence[float]) -> Estimate:
    """Each is -1, 0 or 1. Bonett and Price's interval adds a gain and a loss, so no change seen is not certainty."""
    count = len(changes) + 2
    gained, lost = (changes.count(1) + 1) / count, (changes.count(-1) + 1) / count
    centre, reach = gained - lost, 1.96 * ((gained + lost - (gained - lost) ** 2) / count) ** 0.5
    return Estimate(len(changes), fmean(changes), max(centre - reach, -1.0), min(centre + reach, 1.0))
