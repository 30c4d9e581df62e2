"""A policy and a request become a decision."""

from typing import Any, Literal, NamedTuple

from dandyroll_engine import near_ties
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import Watermark
from dandyroll_policies.reasons import NO_REASON, Reason
from dandyroll_policies.tenant import Policy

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
    """An evaluation that reads the prompt's log-probabilities and throws its one token away."""


class Decision(NamedTuple):
    state: State
    mark: Watermark | None
    reasons: Reason
    sampling: Sampling
    """As it will be sampled."""
    changes: dict[str, Any]
    """Request fields that the policy overrides."""


class UnmarkableError(ValueError):
    def __init__(self, reasons: Reason, lowest_temperature: float) -> None:
        super().__init__(
            f"These sampling settings leave no room for a watermark ({', '.join(reasons.labels)}), "
            f"and your policy refuses such requests. Use a temperature of at least {lowest_temperature}, top_p above "
            f"{LOWEST_TOP_P}, min_p below {HIGHEST_MIN_P}, a top_k other than 1 and no beam search. "
            "A setting that you leave out takes the model's default."
        )
        self.reasons = reasons


def acceptable_marks(policy: Policy, opt_out: bool) -> tuple[Watermark | None, ...]:
    """What a backend must be able to apply, best first; None is no mark."""
    return (None,) if policy.watermark is None or (opt_out and policy.allow_opt_out) else policy.marks


def decide(policy: Policy, mark: Watermark | None, intent: Intent) -> Decision:
    """`mark` is the one of `acceptable_marks` that the chosen backend can apply."""
    if mark is None:
        return Decision("off", None, Reason.OPTED_OUT if policy.watermark else NO_REASON, intent.sampling, {})

    reasons, changes = _obstacles(intent, policy)
    state: State = "on"
    sampling = intent.sampling
    if reasons:
        match policy.unmarkable:
            case "reject" if not intent.scoring:
                raise UnmarkableError(reasons, policy.unmarkable_below)
            case "warn":
                state, changes = "bypassed", {}
            case "raise_temperature" | "reject":
                reasons |= Reason.TEMPERATURE_RAISED
            case "near_ties":
                reasons |= Reason.NEAR_TIES
                changes |= near_ties.sampling(policy.tie_margin, sampling.temperature)._asdict()
                changes["seed"] = near_ties.SEED  # a greedy reply does not depend on the caller's seed either
        sampling = sampling._replace(**{name: changes[name] for name in Sampling._fields if name in changes})

    if intent.opt_out:
        reasons |= Reason.OPT_OUT_DENIED
    if mark is not policy.watermark:
        reasons |= Reason.PREVIOUS_KEY
    if intent.choices > 1 and state == "on" and _one_key_decides(mark):
        reasons |= Reason.IDENTICAL_CHOICES
    return Decision(state, mark, reasons, sampling, changes)


def _obstacles(intent: Intent, policy: Policy) -> tuple[Reason, dict[str, Any]]:
    """What keeps the sampler from choosing, and the changes that would free it."""
    temperature, top_p, top_k, min_p = intent.sampling
    reasons = NO_REASON
    changes: dict[str, Any] = {}
    if temperature < policy.unmarkable_below:
        reasons |= Reason.NEAR_GREEDY if temperature else Reason.TEMPERATURE_ZERO
        changes["temperature"] = max(policy.raised_temperature, policy.unmarkable_below)
    if top_p <= LOWEST_TOP_P:
        reasons |= Reason.NEAR_GREEDY
        changes["top_p"] = 1.0
    if min_p >= HIGHEST_MIN_P:
        reasons |= Reason.NEAR_GREEDY
        changes["min_p"] = 0.0
    if top_k == 1:
        reasons |= Reason.TOP_K_ONE
        changes["top_k"] = 0
    if intent.beam_search:
        reasons |= Reason.BEAM_SEARCH
        changes["use_beam_search"] = False
    return reasons, changes


def _one_key_decides(mark: Watermark) -> bool:
    return mark.scheme == "gumbel" or (mark.scheme == "dual_key_gumbel" and mark.alpha in (0, 1))
