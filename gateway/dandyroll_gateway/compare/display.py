"""Show a comparison as a table, as JSON, or as one HTML file. The recommendation comes first, in plain words."""

import io
import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from rich.console import Console
from rich.table import Table

from dandyroll_gateway.audit.html import environment
from dandyroll_gateway.audit.words import counted, listed, percent, printable
from dandyroll_gateway.compare.comparison import Comparison
from dandyroll_gateway.compare.inputs import PRESENT, UNMARKED
from dandyroll_gateway.compare.measures import MEASURES, Estimate, Recommendation, Section, reference_temperature

SECTIONS: dict[Section, tuple[str, str]] = {
    "found": (
        "Can a reply be traced?",
        "The gateway verifies a reply as it serves it. Later, a detector has only the text, and perhaps the model as "
        "a scorer. What is found in unmarked replies is a false positive.",
    ),
    "cost": (
        "What does it cost?",
        "Under each figure is its change from the unmarked reply to the same prompt. A lower log-probability means "
        "less likely wording, which is not always worse. Variety is 0% where a prompt always gets the same reply.",
    ),
    "robustness": (
        "Found after a change, from the text alone",
        "Of all replies. These figures are no finding of compliance with any law or code.",
    ),
    "robustness_scorer": ("Found after a change, with a scorer", "The same texts, without their prompts."),
    "rewriting": (
        "Wording that the model's rewriting left",
        "The share of runs of four words that still stand. Where it is high, a better rewriter would remove more.",
    ),
}
_HARMS = {
    "right": "gives fewer right answers",
    "refused": "refuses more requests",
    "repetition": "repeats itself more",
    "logprob": "changes the wording more than a higher temperature would",
}
_FORMATS = {
    "yes_or_no": (100, ".0f", "%"),
    "share": (100, ".0f", "%"),
    "nats": (1, ".2f", ""),
    "tokens": (1, ".0f", ""),
}


class Cell(NamedTuple):
    figure: str
    detail: str
    """The figure's interval, or its change from the unmarked replies."""
    bar: Estimate | None = None
    differs: bool = False


def as_json(comparison: Comparison) -> str:
    return msgspec.json.format(msgspec.json.encode(comparison)).decode() + "\n"


def as_html(comparison: Comparison) -> str:
    template = environment(str(__package__)).get_template("compare.html")
    parts = {"summary": _summary(comparison), "overview": list(_overview(comparison))}
    return template.render(comparison=comparison, sections=_sections(comparison), **parts)


def as_table(comparison: Comparison, width: int) -> str:
    console = Console(file=(text := io.StringIO()), width=width, markup=False, highlight=False, emoji=False)
    for title, sentences in _summary(comparison).items():
        console.print(printable(f"{title} {' '.join(sentences)}"), end="\n\n")
    table = Table("", box=None, pad_edge=False)
    for result in comparison.policies:
        table.add_column(printable(result.name).replace(", ", "\n"), justify="right", overflow="fold")
    for title, _, rows in _sections(comparison):
        table.add_row()
        table.add_row(title)
        for label, cells in rows:
            table.add_row(
                f"  {label}", *(f"{cell.figure} ({cell.detail})" if cell.detail else cell.figure for cell in cells)
            )
    console.print(table)
    console.print("\nIn brackets: the 95% interval or, for a cost, the change from unmarked with its interval.")
    for note in comparison.notes:
        console.print(printable(note))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def _summary(comparison: Comparison) -> dict[str, list[str]]:
    """Return the answers to a decision maker's questions, each as a list of sentences."""
    measured = {result.name: result.measures for result in comparison.policies}
    weighed = _leader(comparison.recommendation)
    return {
        "Which policy should we choose?": list(_choice(comparison, measured)),
        f"What does {_named(weighed)} cost?": list(_cost(comparison, measured[weighed], measured[UNMARKED])),
        "What was run?": list(_setup(comparison, measured[UNMARKED])),
        "Were the prompts enough?": list(_certainty(comparison, measured[comparison.recommendation.policy])),
    }


def _leader(advice: Recommendation) -> str:
    """Return the harmless policy that traced most. It is not the recommended one if its lead could be chance."""
    return (
        advice.rival
        if advice.rival and advice.policy == PRESENT and advice.lead and advice.lead.mean < 0
        else advice.policy
    )


def _named(policy: str) -> str:
    return "the present policy" if policy == PRESENT else f"`{policy}`"


def _choice(comparison: Comparison, measured: dict[str, dict[str, Estimate]]) -> Iterator[str]:
    advice = comparison.recommendation

    def traced(policy: str) -> str:
        return percent(estimate.mean if (estimate := measured[policy].get(advice.measure)) else 0)

    if advice.policy in advice.harms:
        yield "None of these: each has a clear cost. Try a gentler variant."
    elif advice.policy != PRESENT:
        yield f"Change to {_named(advice.policy)}."
    else:
        yield (
            "Keep the present policy for now." if advice.prompts_needed and advice.rival else "Keep the present policy."
        )
    other = PRESENT if advice.policy != PRESENT else advice.rival
    against = f", against {traced(other)} under {_named(other)}" if other else ""
    yield f"Under {_named(advice.policy)}, {traced(advice.policy)} of replies can be traced{against}."
    if _leader(advice) != advice.policy:
        yield f"On {counted(comparison.prompts, 'prompt')}, that gain could be chance."
    if 0 in comparison.temperatures and all(each.policy["unmarkable"] != "near_ties" for each in comparison.policies):
        yield "To mark replies at temperature 0, also try `--variant unmarkable=near_ties`."
    for policy, harms in advice.harms.items():
        yield f"Ruled out: {_named(policy)}, which {listed([_HARMS[harm] for harm in harms])}."


def _cost(comparison: Comparison, own: dict[str, Estimate], unmarked: dict[str, Estimate]) -> Iterator[str]:
    change = {name: estimate.change for name, estimate in own.items() if estimate.change}
    if right := change.get("right"):
        yield f"{percent(own['right'].mean)} of answers are right, against {percent(unmarked['right'].mean)} unmarked."
        if right.mean:
            yield "That is beyond chance." if _differs(right) else "That difference could be chance."
    if wording := change.get("logprob"):
        yield f"Beside an unmarked reply, the model itself judges the words {_likelihood(wording.mean)}."
        if not (_differs(wording) or _is_nil(wording.mean)):
            yield "That difference could be chance."
    else:
        yield "The effect on the wording could not be measured."
    if wording and (hotter := unmarked.get("logprob_hotter")):
        higher = _range([reference_temperature(temperature) for temperature in comparison.temperatures])
        scale = _likelihood(hotter.mean - unmarked["logprob"].mean)
        yield f"For scale, raising the temperature to {higher} with no mark makes the words {scale}."
    for name in ("refused", "repetition", "variety", "tokens"):
        if name in change and _differs(change[name]):
            before, after = (_cell(name, measures[name]).figure for measures in (unmarked, own))
            yield f"{MEASURES[name].label}: {after}, against {before} unmarked."


def _setup(comparison: Comparison, unmarked: dict[str, Estimate]) -> Iterator[str]:
    yield (
        f"{counted(comparison.prompts, 'prompt')} of the tenant {comparison.tenant}, on {comparison.model}, "
        f"at temperature {_range(comparison.temperatures)}."
    )
    if 0 in comparison.temperatures:
        yield (
            "At temperature 0 the model always takes its likeliest word, so a policy that leaves this alone marks "
            "nothing. That says nothing of traffic at other temperatures."
        )
    if comparison.max_tokens:
        limit, words = (_range([round(share * limit) for limit in comparison.max_tokens]) for share in (1, 0.75))
        cut_off = percent(unmarked["cut_off"].mean)
        yield f"Replies were limited to {limit} tokens (about {words} words), and {cut_off} were cut off."
        if unmarked["cut_off"].mean:
            yield "Longer replies are easier to trace."
    scorer = ", with the model's help" if comparison.recommendation.measure == "found_scorer" else ""
    yield (
        f"A reply can be traced if the detector recognises an unedited copy{scorer}. "
        f"It wrongly flags at most 1 in {round(1 / comparison.alpha):,} other texts."
    )


def _certainty(comparison: Comparison, own: dict[str, Estimate]) -> Iterator[str]:
    advice = comparison.recommendation
    yield f"No: run about {advice.prompts_needed:,}." if advice.prompts_needed else "Yes, for this choice."
    if advice.measure in own:
        yield f"The true share that can be traced is likely from {_cell(advice.measure, own[advice.measure]).detail}%."
    if (lead := advice.lead) and advice.rival:
        low, high = (f"{100 * (bound or 0):+z.0f}" for bound in (lead.low, lead.high))
        yield f"The difference from {_named(advice.rival)} is likely from {low} to {high} points."
    if not (right := "right" in own and own["right"].change):
        yield "No prompt has an `expected` answer, so whether answers stay right was not measured."
    elif right.low is not None and right.low < 0:
        yield f"A loss of up to {-100 * right.low:.0f} right answers in 100 cannot be ruled out."


def _overview(comparison: Comparison) -> Iterator[tuple[str, list[Cell]]]:
    """Yield the rows of the first table, which has one figure for tracing and one for each cost."""
    rows = {
        comparison.recommendation.measure: "Can be traced",
        "right": "Right answers",
        "logprob": "Its words, beside unmarked ones",
    }
    for name, label in rows.items():
        if any(row := [result.measures.get(name) for result in comparison.policies]):
            yield (
                label,
                [_wording(each) if name == "logprob" else _cell(name, each)._replace(detail="") for each in row],
            )


def _wording(logprob: Estimate | None) -> Cell:
    if not (logprob and logprob.change):
        return Cell("-", "")
    change = logprob.change
    return Cell(_likelihood(change.mean), "" if _differs(change) or _is_nil(change.mean) else "could be chance")


def _likelihood(nats: float) -> str:
    """Turn a change in mean log-probability into the change in a typical word's probability."""
    return "just as likely" if _is_nil(nats) else f"{abs(math.expm1(nats)):.0%} {'less' if nats < 0 else 'more'} likely"


def _is_nil(nats: float) -> bool:
    return abs(nats) < 0.005


def _range(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:g}" for value in (min(values), max(values))))


def _differs(change: Estimate) -> bool:
    return change.low is not None and change.high is not None and not change.low <= 0 <= change.high


def _sections(comparison: Comparison) -> list[tuple[str, str, list[tuple[str, list[Cell]]]]]:
    sections = []
    for section, (title, explanation) in SECTIONS.items():
        rows = []
        for name in (name for name, measure in MEASURES.items() if measure.section == section):
            row = [result.measures.get(name) for result in comparison.policies]
            if any(estimate and (estimate.mean or name != "refused") for estimate in row):
                rows.append((MEASURES[name].label, [_cell(name, estimate) for estimate in row]))
        sections += [(title, explanation, rows)] if rows else []
    return sections


def _cell(name: str, estimate: Estimate | None) -> Cell:
    if estimate is None:
        return Cell("-", "")
    measure = MEASURES[name]
    scale, digits, unit = _FORMATS[measure.kind]
    shown, sign = estimate.change or estimate, "+" if estimate.change else ""
    parts = [f"{scale * shown.mean:+z{digits}}"] if estimate.change else []
    if shown.low is not None and shown.high is not None:
        parts.append(f"{scale * shown.low:{sign}z{digits}} to {scale * shown.high:{sign}z{digits}}")
    if estimate.change and shown.low == shown.high == 0:
        parts = ["no change"]
    bar = estimate if measure.kind == "yes_or_no" and measure.section != "cost" else None
    return Cell(
        f"{scale * estimate.mean:z{digits}}{unit}", "; ".join(parts), bar, bool(estimate.change) and _differs(shown)
    )
