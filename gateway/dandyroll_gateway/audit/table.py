"""The report for a terminal, and as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.filters import as_options
from dandyroll_gateway.audit.report import Figures, Report
from dandyroll_gateway.audit.words import TERMS, percent, printable
from dandyroll_gateway.ledger.record import STATUSES

_BEFORE_A_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-+=@])')


def as_table(report: Report, width: int = 1000, colour: bool = False) -> str:
    output = io.StringIO()
    console = Console(file=output, width=width, force_terminal=colour, markup=False, emoji=False, highlight=False)
    for part in _parts(report, width):
        console.print(part, soft_wrap=isinstance(part, Text))
    return output.getvalue()


def _parts(report: Report, width: int) -> Iterator[RenderableType]:
    total, headline = report.total, report.headline
    yield Text(printable(words.scope(report)), "bold")
    if total.responses:
        for title, responses, tokens in (
            ("Verified as marked:", headline.marked_responses, headline.marked_tokens),
            ("Detectable from the text:", headline.detectable_responses, headline.detectable_tokens),
        ):
            yield Text(f"{title:26}{percent(responses)} of responses, {percent(tokens)} of tokens")
        if cause := headline.biggest_loss:
            part = f"{percent(total.outcomes[cause], total.responses)} of responses"
            yield Text(f"{'Biggest cause of loss:':26}{TERMS[cause].name.lower()}, {part}")
        yield from _groups(report, width)
        fates = [(TERMS[fate].name, f"{n:,}", percent(n, total.tokens)) for fate, n in total.token_fates.items() if n]
        yield from ("", _table(["where the tokens went"], ["tokens", "share"], fates))
        yield from _needs(report)
        if any(usage.caller for usage in report.usage):
            yield from ("", _usage(report))
    notes = [*words.caveats(report), words.long_unmarked(report)] if total.responses else []
    if total.near_ties:
        notes.append(
            f"{words.counted(total.near_ties, 'response')} asked for temperature 0 or near it: marked among near ties."
        )
    yield from _list("Expired", [], words.expiry(report))
    yield from _list("Integrity", words.alerts(report), notes + words.sealing(report))
    yield from _list("To list the records, add --records and", [], _listings(report))
    yield from _list("Advice", [], report.advice)


def _groups(report: Report, width: int) -> Iterator[RenderableType]:
    """One table where it fits. Else one for each tenant and model, so that no name or figure is cut."""
    statuses = [status for status in STATUSES if status != "unchecked" or report.total.statuses[status]]
    headers = ["responses", *statuses, "tokens", "nats/token", "text alone"]
    rows = [[group.tenant, group.model, group.workload, *_cells(group.figures, statuses)] for group in report.groups]
    total = [["all", "", "", *_cells(report.total, statuses)]] if len(rows) > 1 else []
    whole = _table(["tenant", "model", "workload"], headers, rows + total)
    if _fits(whole, width):
        yield from ("", whole)
        return
    for (tenant, model), group in groupby(rows, key=lambda row: row[:2]):
        yield Text(f"\n{printable(tenant)}, {printable(model)}", "bold")
        own = [row[2:] for row in group]
        if _fits(table := _table(["workload"], headers, own), width):
            yield table
        else:
            yield _table(["workload"], headers[:-3], [row[:-3] for row in own])
            yield _table(["workload"], headers[-3:], [row[:1] + row[-3:] for row in own])


def _cells(figures: Figures, statuses: Iterable[str]) -> list[str]:
    counts = figures.responses, *(figures.statuses[status] for status in statuses), figures.tokens
    nats = figures.entropy.nats_per_token
    detectable = percent(figures.outcomes["detectable"], figures.responses)
    return [*(f"{count:,}" for count in counts), "-" if nats is None else f"{nats:.2f}", detectable]


def _usage(report: Report) -> Table:
    rows = [
        (
            usage.tenant,
            usage.caller or "-",
            *map("{:,}".format, (usage.requests, usage.prompt_tokens, usage.completion_tokens)),
        )
        for usage in report.usage
    ]
    return _table(["tenant", "token"], ["requests", "prompt tokens", "completion tokens"], rows)


def _listings(report: Report) -> list[str]:
    findings = [(f"{found.kind} on {found.backend}", found.filter) for found in report.incidents]
    findings += [(found.kind.replace("_", " "), found.filter) for found in report.tampering[:5]]
    if cause := report.headline.biggest_loss:
        findings.append((TERMS[cause].name.lower(), report.filters[cause]))
    if any(report.total.long_unmarked.values()):
        findings.append(("long and unmarked", report.filters["long_unmarked"]))
    return [f"{name}: {as_options(query)}" for name, query in findings]


def _fits(table: Table, width: int) -> bool:
    return Console(width=10**4).measure(table).maximum <= width


def _needs(report: Report) -> Iterator[RenderableType]:
    rows = [
        (workload, *(words.need(curve.need) for curve in curves if curve.candidates == 1))
        for workload, curves in report.surface.items()
        if any(curve.need for curve in curves)
    ]
    if rows:
        yield from ("", _table(["scored tokens for 95% detection"], ["text alone", "informed"], rows))


def _table(names: list[str], figures: list[str], rows: Iterable[Iterable[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for header in names:
        table.add_column(header, overflow="fold")
    for header in figures:
        table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _list(title: str, urgent: list[str], plain: list[str]) -> Iterator[RenderableType]:
    if urgent or plain:
        yield Text(f"\n{title}", "bold")
        yield from (Text(f"! {printable(line)}", "red") for line in urgent)
        yield from (Text(f"- {printable(line)}") for line in plain)


def as_csv(report: Report) -> str:
    """One row a tenant, model and workload."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(["tenant", "model", "workload", *_flat(report.total)])
    for group in report.groups:
        writer.writerow([*map(inert, (group.tenant, group.model, group.workload)), *_flat(group.figures).values()])
    return output.getvalue()


def _flat(figures: Figures) -> dict[str, Any]:
    prefixes = {"statuses": "", "outcomes": "outcome_", "token_fates": "tokens_", "long_unmarked": "long_"}
    cells: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(figures).items():
        if name in prefixes:
            cells |= {prefixes[name] + part: count for part, count in value.items()}
        elif isinstance(value, int | float):
            cells[name] = value
    return cells | {name: getattr(figures.entropy, name) for name in ("nats_per_token", "nats_per_response")}


def inert(label: str) -> str:
    """No formula for a spreadsheet, not even one that splits cells at semicolons."""
    return _BEFORE_A_FORMULA.sub(lambda match: match[0] + "'", printable(label))
