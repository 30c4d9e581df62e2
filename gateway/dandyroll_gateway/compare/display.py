"""A comparison as a table, as JSON, or as one HTML file with no script and nothing to fetch."""

import io
from typing import NamedTuple

import msgspec
from rich.console import Console
from rich.table import Table

from dandyroll_gateway.audit.page import environment
from dandyroll_gateway.audit.words import counted, printable
from dandyroll_gateway.compare.comparison import Comparison
from dandyroll_gateway.compare.measures import MEASURES, Estimate, Section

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
_FORMATS = {
    "yes_or_no": (100, ".0f", "%"),
    "share": (100, ".0f", "%"),
    "nats": (1, ".2f", ""),
    "tokens": (1, ".0f", ""),
}


class Cell(NamedTuple):
    figure: str
    detail: str
    """Its interval, or its change from the unmarked replies."""
    bar: Estimate | None = None
    differs: bool = False


def as_json(comparison: Comparison) -> str:
    return msgspec.json.format(msgspec.json.encode(comparison)).decode() + "\n"


def as_html(comparison: Comparison) -> str:
    template = environment(str(__package__)).get_template("compare.html")
    return template.render(comparison=comparison, scope=_scope(comparison), sections=_sections(comparison))


def as_table(comparison: Comparison, width: int) -> str:
    console = Console(file=(text := io.StringIO()), width=width, markup=False, highlight=False, emoji=False)
    console.print(printable(_scope(comparison)))
    table = Table("", box=None, pad_edge=False)
    for column in comparison.policies:
        table.add_column(printable(column.name).replace(", ", "\n"), justify="right", overflow="fold")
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


def _scope(comparison: Comparison) -> str:
    return (
        f"{counted(comparison.prompts, 'prompt')} of the tenant {comparison.tenant} on {comparison.model}. "
        f"Detection looks for one key, at {100 * comparison.alpha:g}% false positives."
    )


def _sections(comparison: Comparison) -> list[tuple[str, str, list[tuple[str, list[Cell]]]]]:
    sections = []
    for section, (title, explanation) in SECTIONS.items():
        rows = []
        for name in (name for name, measure in MEASURES.items() if measure.section == section):
            row = [column.measures.get(name) for column in comparison.policies]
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
    differs = False
    if shown.low is not None and shown.high is not None:
        parts.append(f"{scale * shown.low:{sign}z{digits}} to {scale * shown.high:{sign}z{digits}}")
        differs = bool(estimate.change) and not shown.low <= 0 <= shown.high
    if estimate.change and shown.low == shown.high == 0:
        parts = ["no change"]
    bar = estimate if measure.kind == "yes_or_no" and measure.section != "cost" else None
    return Cell(f"{scale * estimate.mean:z{digits}}{unit}", "; ".join(parts), bar, differs)
