"""Decide how a request is marked under a policy, with a warning for each way in which that falls short."""

from enum import IntFlag
from typing import Any, Literal, NamedTuple

from dandyroll_engine.sampling import NEAR_TIES_SEED, Sampling, near_ties_sampling
from dandyroll_engine.watermark import Watermark
from dandyroll_policies.tenant import Policy


class Warnings(IntFlag):
    """Records store these bits: add to them, never renumber."""

    TEMPERATURE_ZERO = 1
    BEAM_SEARCH = 2
    TOP_K_ONE = 4
    NEAR_GREEDY = 8
    TEMPERATURE_RAISED = 16
    IDENTICAL_CHOICES = 32
    OPTED_OUT = 64
    OPT_OUT_DENIED = 128
    PREVIOUS_KEY = 256
    NEAR_TIES = 512

    @property
    def labels(self) -> list[str]:
        """The names used in headers, logs and receipts, such as `temperature-zero`."""
        return [str(flag.name).lower().replace("_", "-") for flag in self]


NO_WARNINGS = Warnings(0)
WARNING_LABELS = tuple((~NO_WARNINGS).labels)
"""The label of every warning, in the order of their bits."""

# Past these, nearly every token is the likeliest one, whatever the key says.
LOWEST_TOP_P, HIGHEST_MIN_P = 0.1, 0.9

State = Literal["on", "bypassed", "off"]


class Intent(NamedTuple):
    """What the caller asked for, with the model's defaults filled in."""

    sampling: Sampling
    choices: int = 1
    beam_search: bool = False
    opt_out: bool = False
    scoring: bool = False
    """Whether it is an evaluation, which reads the prompt's log-probabilities and throws its one token away."""


class Decision(NamedTuple):
    state: State
    mark: Watermark | None
    warnings: Warnings
    sampling: Sampling
    """The sampling settings after the policy's changes."""
    changes: dict[str, Any]
    """Request fields that the policy overrides."""


class UnmarkableError(ValueError):
    def __init__(self, warnings: Warnings, lowest_temperature: float) -> None:
        super().__init__(
            f"These sampling settings leave no room for a watermark ({', '.join(warnings.labels)}), "
            f"and your policy refuses such requests. Use a temperature of at least {lowest_temperature}, top_p above "
            f"{LOWEST_TOP_P}, min_p below {HIGHEST_MIN_P}, a top_k other than 1 and no beam search. "
            "A setting that you leave out takes the model's default."
        )
        self.warnings = warnings


def acceptable_marks(policy: Policy, opt_out: bool) -> tuple[Watermark | None, ...]:
    """Return the marks that may serve a request, best first. None stands for no mark."""
    return (None,) if policy.watermark is None or (opt_out and policy.allow_opt_out) else policy.marks


def decide(policy: Policy, mark: Watermark | None, intent: Intent) -> Decision:
    """Settle a request's sampling and warnings, given the acceptable mark that the chosen backend can apply."""
    if mark is None:
        return Decision("off", None, Warnings.OPTED_OUT if policy.watermark else NO_WARNINGS, intent.sampling, {})

    warnings, changes = _obstacles(intent, policy)
    state: State = "on"
    sampling = intent.sampling
    if warnings:
        match policy.unmarkable:
            case "reject" if not intent.scoring:
                raise UnmarkableError(warnings, policy.unmarkable_below)
            case "warn":
                state, changes = "bypassed", {}
            case "raise_temperature" | "reject":
                warnings |= Warnings.TEMPERATURE_RAISED
            case "near_ties":
                warnings |= Warnings.NEAR_TIES
                changes |= near_ties_sampling(policy.tie_margin, sampling.temperature)._asdict()
                changes["seed"] = NEAR_TIES_SEED  # a greedy reply does not depend on the caller's seed either
        sampling = sampling._replace(**{name: changes[name] for name in Sampling._fields if name in changes})

    if intent.opt_out:
        warnings |= Warnings.OPT_OUT_DENIED
    if mark is not policy.watermark:
        warnings |= Warnings.PREVIOUS_KEY
    if intent.choices > 1 and state == "on" and _one_key_decides(mark):
        warnings |= Warnings.IDENTICAL_CHOICES
    return Decision(state, mark, warnings, sampling, changes)


def _obstacles(intent: Intent, policy: Policy) -> tuple[Warnings, dict[str, Any]]:
    """Return the settings that leave the sampler no choice, and the changes that would give it one."""
    temperature, top_p, top_k, min_p = intent.sampling
    warnings = NO_WARNINGS
    changes: dict[str, Any] = {}
    if temperature < policy.unmarkable_below:
        warnings |= Warnings.NEAR_GREEDY if temperature else Warnings.TEMPERATURE_ZERO
        changes["temperature"] = max(policy.raised_temperature, policy.unmarkable_below)
    if top_p <= LOWEST_TOP_P:
        warnings |= Warnings.NEAR_GREEDY
        changes["top_p"] = 1.0
    if min_p >= HIGHEST_MIN_P:
        warnings |= Warnings.NEAR_GREEDY
        changes["min_p"] = 0.0
    if top_k == 1:
        warnings |= Warnings.TOP_K_ONE
        changes["top_k"] = 0
    if intent.beam_search:
        warnings |= Warnings.BEAM_SEARCH
        changes["use_beam_search"] = False
    return warnings, changes


def _one_key_decides(mark: Watermark) -> bool:
    return mark.scheme == "gumbel" or (mark.scheme == "dual_key_gumbel" and mark.alpha in (0, 1))
