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
from dandyroll_gateway.compare import metrics
from dandyroll_gateway.compare.inputs import PRESENT, UNMARKED
from dandyroll_gateway.compare.run import Comparison
from dandyroll_gateway.compare.statistics import Estimate

_SECTIONS = {
    "Can a reply be traced?": (
        metrics.DETECTION,
        "The gateway verifies a reply as it serves it. Later, a detector has only the text, and perhaps the model as "
        "a scorer. What is found in unmarked replies is a false positive.",
    ),
    "What does it cost?": (
        metrics.COSTS,
        "Under each figure is its change from the unmarked reply to the same prompt. A lower log-probability means "
        "less likely wording, which is not always worse. Variety is 0% where a prompt always gets the same reply.",
    ),
    "Found after a change, from the text alone": (
        metrics.EDITS,
        "Of all replies. These figures are no finding of compliance with any law or code.",
    ),
    "Found after a change, with a scorer": (metrics.EDITS_WITH_SCORER, "The same texts, without their prompts."),
    "Wording that the model's rewriting left": (
        metrics.WORDING_KEPT,
        "The share of runs of four words that still stand. Where it is high, a better rewriter would remove more.",
    ),
}
_HARMS = {
    "right": "gives fewer right answers",
    "refused": "refuses more requests",
    "repetition": "repeats itself more",
    "logprob": "changes the wording more than a higher temperature would",
}
_DECIMALS = {"logprob": 2, "logprob_hotter": 2, "tokens": 0}
"""All other metrics are shown as percentages."""
_NO_CHANGE = 0.005
"""A smaller change in log-probability rounds to 0%."""


class Cell(NamedTuple):
    figure: str
    detail: str = ""
    """The figure's interval, or its change from the unmarked replies."""
    bar: Estimate | None = None
    differs: bool = False


Rows = list[tuple[str, list[Cell]]]
"""Each row's label, and a cell for each policy."""


def as_json(comparison: Comparison) -> str:
    return msgspec.json.format(msgspec.json.encode(comparison)).decode() + "\n"


def as_html(comparison: Comparison) -> str:
    template = environment(str(__package__)).get_template("compare.html")
    summary, overview, sections = _summary(comparison), _overview(comparison), _sections(comparison)
    return template.render(comparison=comparison, summary=summary, overview=overview, sections=sections)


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
            shown = (f"{cell.figure} ({cell.detail})" if cell.detail else cell.figure for cell in cells)
            table.add_row(f"  {label}", *shown)
    console.print(table)
    console.print("\nIn brackets: the 95% interval or, for a cost, the change from unmarked with its interval.")
    for note in comparison.notes:
        console.print(printable(note))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def _summary(comparison: Comparison) -> dict[str, list[str]]:
    """Return the answers to a decision maker's questions, each as a list of sentences."""
    measured, advice = {result.name: result.measures for result in comparison.policies}, comparison.recommendation
    # The harmless policy that traced most is not the recommended one if its lead could be chance.
    leader = advice.policy
    if advice.policy == PRESENT and advice.rival and advice.lead and advice.lead.mean < 0:
        leader = advice.rival
    return {
        "Which policy should we choose?": list(_choice(comparison, measured, leader)),
        f"What does {_named(leader)} cost?": list(_cost(comparison, measured[leader], measured[UNMARKED])),
        "What was run?": list(_setup(comparison, measured[UNMARKED])),
        "Were the prompts enough?": list(_certainty(comparison, measured[advice.policy])),
    }


def _choice(comparison: Comparison, measured: dict[str, dict[str, Estimate]], leader: str) -> Iterator[str]:
    advice = comparison.recommendation
    traced = {name: percent(own[advice.measure].mean if advice.measure in own else 0) for name, own in measured.items()}
    if advice.policy in advice.harms:
        yield "None of these: each has a clear cost. Try a gentler variant."
    elif advice.policy != PRESENT:
        yield f"Change to {_named(advice.policy)}."
    elif advice.prompts_needed and advice.rival:
        yield "Keep the present policy for now."
    else:
        yield "Keep the present policy."
    other = PRESENT if advice.policy != PRESENT else advice.rival
    against = f", against {traced[other]} under {_named(other)}" if other else ""
    yield f"Under {_named(advice.policy)}, {traced[advice.policy]} of replies can be traced{against}."
    if leader != advice.policy:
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
            yield "That is beyond chance." if right.excludes_zero else "That difference could be chance."
    if wording := change.get("logprob"):
        yield f"Beside an unmarked reply, the model itself judges the words {_likelihood(wording.mean)}."
        if _could_be_chance(wording):
            yield "That difference could be chance."
    else:
        yield "The effect on the wording could not be measured."
    if wording and (hotter := unmarked.get("logprob_hotter")):
        higher = _range([metrics.reference_temperature(temperature) for temperature in comparison.temperatures])
        scale = _likelihood(hotter.mean - unmarked["logprob"].mean)
        yield f"For scale, raising the temperature to {higher} with no mark makes the words {scale}."
    for name in ("refused", "repetition", "variety", "tokens"):
        if name in change and change[name].excludes_zero:
            before, after = (_cell(name, measures[name]).figure for measures in (unmarked, own))
            yield f"{metrics.COSTS[name]}: {after}, against {before} unmarked."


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
        low, high = f"{100 * lead.low:+z.0f}", f"{100 * lead.high:+z.0f}"
        yield f"The difference from {_named(advice.rival)} is likely from {low} to {high} points."
    if not (right := "right" in own and own["right"].change):
        yield "No prompt has an `expected` answer, so whether answers stay right was not measured."
    elif right.low < 0:
        yield f"A loss of up to {-100 * right.low:.0f} right answers in 100 cannot be ruled out."


def _overview(comparison: Comparison) -> Rows:
    """Return the page's first table, which has one figure for tracing and one for each cost."""
    figures = _rows(comparison, {comparison.recommendation.measure: "Can be traced", "right": "Right answers"})
    rows = [(label, [cell._replace(detail="") for cell in cells]) for label, cells in figures]
    if any(logprobs := [result.measures.get("logprob") for result in comparison.policies]):
        rows.append(("Its words, beside unmarked ones", [_wording(each and each.change) for each in logprobs]))
    return rows


def _sections(comparison: Comparison) -> list[tuple[str, str, Rows]]:
    return [(title, note, rows) for title, (labels, note) in _SECTIONS.items() if (rows := _rows(comparison, labels))]


def _rows(comparison: Comparison, labels: dict[str, str]) -> Rows:
    """Leave out the metrics that were not measured, and refusals if there were none."""
    rows = []
    for name, label in labels.items():
        row = [result.measures.get(name) for result in comparison.policies]
        if any(estimate and (estimate.mean or name != "refused") for estimate in row):
            rows.append((label, [_cell(name, estimate) if estimate else Cell("-") for estimate in row]))
    return rows


def _cell(name: str, estimate: Estimate) -> Cell:
    scale, digits, unit = (1, f"z.{_DECIMALS[name]}f", "") if name in _DECIMALS else (100, "z.0f", "%")
    figure, change = f"{scale * estimate.mean:{digits}}{unit}", estimate.change

    def interval(of: Estimate, form: str) -> list[str]:
        return [f"{scale * of.low:{form}} to {scale * of.high:{form}}"] if math.isfinite(of.low) else []

    if not change:
        bar = None if name in metrics.COSTS or name in metrics.RANGES else estimate
        return Cell(figure, "".join(interval(estimate, digits)), bar)
    if change.low == change.high == 0:
        return Cell(figure, "no change")
    detail = "; ".join([f"{scale * change.mean:+{digits}}", *interval(change, f"+{digits}")])
    return Cell(figure, detail, differs=change.excludes_zero)


def _wording(change: Estimate | None) -> Cell:
    if not change:
        return Cell("-")
    return Cell(_likelihood(change.mean), "could be chance" if _could_be_chance(change) else "")


def _likelihood(nats: float) -> str:
    """Turn a change in mean log-probability into the change in a typical word's probability."""
    if abs(nats) < _NO_CHANGE:
        return "just as likely"
    return f"{abs(math.expm1(nats)):.0%} {'less' if nats < 0 else 'more'} likely"


def _could_be_chance(logprob_change: Estimate) -> bool:
    return abs(logprob_change.mean) >= _NO_CHANGE and not logprob_change.excludes_zero


def _named(policy: str) -> str:
    return "the present policy" if policy == PRESENT else f"`{policy}`"


def _range(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:g}" for value in (min(values), max(values))))
