"""The report in each of its formats. The table for a terminal and the CSV are made here."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.query import as_options
from dandyroll_gateway.audit.report import Figures, Forecast, Report
from dandyroll_gateway.audit.words import TERMS, percent, printable
from dandyroll_gateway.ledger.aggregate import OBSTACLES
from dandyroll_gateway.ledger.record import STATUSES

MEDIA_TYPES = {"table": "text/plain", "json": "application/json", "csv": "text/csv", "html": "text/html"}

_MOST_FINDINGS = 20
_BEFORE_A_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-+=@])')


def render(report: Report, shape: str) -> bytes:
    if shape == "json":
        return msgspec.json.encode(report) + b"\n"
    if shape == "html":
        from dandyroll_gateway.audit.html import as_html  # slow to import

        return as_html(report).encode()
    return (as_csv(report) if shape == "csv" else as_table(report)).encode()


def as_table(report: Report, width: int = 1000, colour: bool = False) -> str:
    output = io.StringIO()
    console = Console(file=output, width=width, force_terminal=colour, markup=False, emoji=False, highlight=False)
    for part in _parts(report, width):
        console.print(part, soft_wrap=isinstance(part, Text))
    return output.getvalue()


def _parts(report: Report, width: int) -> Iterator[RenderableType]:
    total = report.total
    yield Text(printable(words.scope(report)), "bold")
    if total.responses and not report.observing:
        yield from (Text(f"{title:26}{figures}") for title, figures in _headline(report))
    if total.if_marked:
        yield from _forecast(report, total.if_marked)
    yield from (Text(line) for line in words.unforecast(report))
    if total.responses and not report.observing:
        yield from _groups(report, width)
        fates = [(TERMS[fate].name, f"{n:,}", percent(n, total.tokens)) for fate, n in total.token_fates.items() if n]
        yield from ("", _table(["where the tokens went"], ["tokens", "share"], fates))
        yield from _needs(report)
    if any(usage.caller for usage in report.usage):
        yield from ("", _usage(report))
    notes = [caveat.text for caveat in words.caveats(report)]
    notes += [words.long_unmarked(report)] * bool(total.responses)
    if total.near_ties:
        notes.append(
            f"{words.counted(total.near_ties, 'response')} asked for temperature 0 or near it: marked among near ties."
        )
    notes += [words.backend_tokens(count) for count in report.backend_tokens if not count.gap]
    yield from _list("Against the range before", [], words.comparison(report))
    yield from _list("Expired", [], words.expiry(report))
    yield from _list("Integrity", [finding.text for finding in words.findings(report)], notes + words.sealing(report))
    yield from _list("To list the records, add --records and", [], _listings(report))
    yield from _list("Advice", [], report.advice)


def _headline(report: Report) -> Iterator[tuple[str, str]]:
    total, headline = report.total, report.headline
    both = "{} of responses, {} of tokens".format
    yield "Verified as marked:", both(percent(headline.marked_responses), percent(headline.marked_tokens))
    yield "Detectable from the text:", both(percent(headline.detectable_responses), percent(headline.detectable_tokens))
    if headline.with_scorer:
        yield "With re-scoring:", f"about {percent(headline.with_scorer)} of responses (an estimate)"
    if cause := headline.biggest_loss:
        part = percent(total.outcomes[cause], total.responses)
        yield "Biggest cause of loss:", f"{TERMS[cause].name.lower()}, {part} of responses"


def _forecast(report: Report, total: Forecast) -> Iterator[RenderableType]:
    def cells(forecast: Forecast) -> list[str]:
        counts = forecast.detectable, forecast.with_scorer, *forecast.obstacles.values()
        return [f"{forecast.responses:,}", *(percent(count, forecast.responses) for count in counts)]

    alone, with_scorer = cells(total)[1:3]
    unmarked = f"\nForecast for {words.counted(total.responses, 'response')} that had no mark, by policy."
    yield Text("Nothing is marked yet, so this is a forecast." if report.observing else unmarked, "bold")
    yield Text(f"{'If marked, traced:':26}about {alone} from the text alone, and {with_scorer} with re-scoring")
    headers = ["responses", "text alone", "re-scored", "temp. 0", "short", "predictable"]
    for kind in ("tenant", "model", "workload"):
        named: dict[str, Figures] = getattr(report, f"{kind}s")
        rows = [[name, *cells(figures.if_marked)] for name, figures in named.items() if figures.if_marked]
        yield from ("", _table([f"forecast by {kind}"], headers, rows))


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
    if (cause := report.headline.biggest_loss) and not report.observing:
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
    """A row for each tenant, model and workload, with the tenant's findings.

    Findings that no such row would show, as when all of a tenant's records are gone, get a row without figures.
    """
    findings: dict[str, list[str]] = defaultdict(list)
    for found in report.tampering:
        findings[found.tenant].append(words.tampering(found))
    for lost in report.lost:
        findings[lost.tenant].append(words.loss(lost))
    shared = [
        *map(words.incident, report.incidents),
        *(words.backend_tokens(n) for n in report.backend_tokens if n.gap),
    ]
    rows = [(group.tenant, group.model, group.workload, _flat(group.figures)) for group in report.groups]
    rows += [(tenant, "", "", {}) for tenant in sorted(findings.keys() - report.tenants.keys())]

    output, columns = io.StringIO(), list(_flat(report.total))
    writer = csv.writer(output)
    writer.writerow(["tenant", "model", "workload", *columns, "findings"])
    for *names, cells in rows or [("", "", "", {})] * bool(shared):
        sentences = [*findings[names[0]], *shared]
        more = [f"The JSON format has {len(sentences) - _MOST_FINDINGS:,} more."] * (len(sentences) > _MOST_FINDINGS)
        said = " ".join(sentences[:_MOST_FINDINGS] + more)
        writer.writerow([*map(inert, names), *map(cells.get, columns), inert(said)])
    return output.getvalue()


def _flat(figures: Figures) -> dict[str, Any]:
    prefixes = {"statuses": "", "outcomes": "outcome_", "token_fates": "tokens_", "long_unmarked": "long_"}
    cells: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(figures).items():
        if name in prefixes:
            cells |= {prefixes[name] + part: count for part, count in value.items()}
        elif isinstance(value, int | float) and name != "with_scorer":
            cells[name] = value
    cells |= {name: getattr(figures.entropy, name) for name in ("nats_per_token", "nats_per_response")}
    forecast = figures.if_marked
    expected = {name: getattr(forecast, name, None) for name in ("responses", "detectable", "with_scorer")}
    expected |= forecast.obstacles if forecast else dict.fromkeys(OBSTACLES)
    estimates = {"with_scorer": figures.with_scorer} | {f"if_marked_{name}": count for name, count in expected.items()}
    return cells | {name: count and round(count, 1) for name, count in estimates.items()}


def inert(label: str) -> str:
    """Keeps a spreadsheet from taking the label for a formula, even one that splits cells at semicolons."""
    return _BEFORE_A_FORMULA.sub(lambda match: match[0] + "'", printable(label))
