"""The report in each of its formats. The table for a terminal and the CSV are made here."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
from dandyroll_gateway.ledger.records.aggregate import OBSTACLES
from dandyroll_gateway.ledger.records.record import STATUSES

MEDIA_TYPES = {"table": "text/plain", "json": "application/json", "csv": "text/csv", "html": "text/html"}

_MOST_FINDINGS = 20
_BEFORE_A_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-+=@])')


def render(report: Report, shape: str) -> bytes:
    """Return the report in one of the formats of MEDIA_TYPES."""
    if shape == "json":
        return msgspec.json.encode(report) + b"\n"
    if shape == "html":
        from dandyroll_gateway.audit.html import report_values, with_charts  # slow to import

        return with_charts("report.html", report_values(report)).encode()
    return (as_csv(report) if shape == "csv" else as_table(report)).encode()


def as_table(report: Report, width: int = 1000, colour: bool = False) -> str:
    """Return the report as text for a terminal of this width."""
    output = io.StringIO()
    console = Console(file=output, width=width, force_terminal=colour, markup=False, emoji=False, highlight=False)
    for part in (*_headline(report), *_forecast(report), *_tables(report, width), *_notes(report)):
        console.print(part, soft_wrap=isinstance(part, Text))
    return output.getvalue()


def _headline(report: Report) -> Iterator[Text]:
    yield Text(printable(words.scope(report)), "bold")
    total, headline = report.total, report.headline
    if not total.responses or report.observing:
        return
    both = "{} of responses, {} of tokens".format
    yield Text("Verified as marked:       " + both(percent(headline.marked_responses), percent(headline.marked_tokens)))
    detectable = both(percent(headline.detectable_responses), percent(headline.detectable_tokens))
    yield Text(f"Detectable from the text: {detectable}")
    if headline.with_scorer:
        yield Text(f"With re-scoring:          about {percent(headline.with_scorer)} of responses (an estimate)")
    if cause := headline.biggest_loss:
        part = percent(total.outcomes[cause], total.responses)
        yield Text(f"Biggest cause of loss:    {TERMS[cause].name.lower()}, {part} of responses")


def _forecast(report: Report) -> Iterator[RenderableType]:
    def cells(forecast: Forecast) -> list[str]:
        counts = forecast.detectable, forecast.with_scorer, *forecast.obstacles.values()
        return [f"{forecast.responses:,}", *(percent(count, forecast.responses) for count in counts)]

    if total := report.total.if_marked:
        alone, with_scorer = cells(total)[1:3]
        unmarked = f"\nForecast for {words.counted(total.responses, 'response')} that had no mark, by policy."
        yield Text("Nothing is marked yet, so this is a forecast." if report.observing else unmarked, "bold")
        yield Text(f"If marked, traced:        about {alone} from the text alone, and {with_scorer} with re-scoring")
        headers = ["responses", "text alone", "re-scored", "temp. 0", "short", "predictable"]
        for kind, named in report.breakdowns.items():
            rows = [[name, *cells(figures.if_marked)] for name, figures in named.items() if figures.if_marked]
            yield from ("", _table([f"forecast by {kind}"], headers, rows))
    yield from map(Text, words.unforecast(report))


def _tables(report: Report, width: int) -> Iterator[RenderableType]:
    total = report.total
    if total.responses and not report.observing:
        yield from _groups(report, width)
        fates = [(TERMS[fate].name, n, percent(n, total.tokens)) for fate, n in total.token_fates.items() if n]
        yield from ("", _table(["where the tokens went"], ["tokens", "share"], fates))
        needs = [
            (workload, *(words.need(curve.need) for curve in curves if curve.candidates == 1))
            for workload, curves in report.surface.items()
            if any(curve.need for curve in curves)
        ]
        if needs:
            yield from ("", _table(["scored tokens for 95% detection"], ["text alone", "informed"], needs))
    if any(use.caller for use in report.usage):
        rows = [(u.tenant, u.caller or "-", u.requests, u.prompt_tokens, u.completion_tokens) for u in report.usage]
        yield from ("", _table(["tenant", "token"], ["requests", "prompt tokens", "completion tokens"], rows))


def _groups(report: Report, width: int) -> Iterator[RenderableType]:
    """Yield one table if it fits, and else one for each tenant and model, so that no name or figure is cut."""
    statuses = [status for status in STATUSES if status != "unchecked" or report.total.statuses[status]]

    def cells(figures: Figures) -> list[str | int]:
        counts = figures.responses, *(figures.statuses[status] for status in statuses), figures.tokens
        nats, detectable = figures.entropy.nats_per_token, figures.outcomes["detectable"]
        return [*counts, "-" if nats is None else f"{nats:.2f}", percent(detectable, figures.responses)]

    def fits(table: Table) -> bool:
        return Console(width=10**4).measure(table).maximum <= width

    headers = ["responses", *statuses, "tokens", "nats/token", "text alone"]
    rows = [[group.tenant, group.model, group.workload, *cells(group.figures)] for group in report.groups]
    total = [["all", "", "", *cells(report.total)]] if len(rows) > 1 else []
    if fits(whole := _table(["tenant", "model", "workload"], headers, rows + total)):
        yield from ("", whole)
        return
    for title, group in groupby(rows, key=lambda row: f"{row[0]}, {row[1]}"):
        yield Text(f"\n{printable(title)}", "bold")
        own = [row[2:] for row in group]
        if fits(table := _table(["workload"], headers, own)):
            yield table
        else:
            yield _table(["workload"], headers[:-3], [row[:-3] for row in own])
            yield _table(["workload"], headers[-3:], [row[:1] + row[-3:] for row in own])


def _table(names: list[str], figures: list[str], rows: Iterable[Iterable[str | int]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for header in names:
        table.add_column(header, overflow="fold")
    for header in figures:
        table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell) if isinstance(cell, str) else f"{cell:,}") for cell in row))
    return table


def _notes(report: Report) -> Iterator[Text]:
    total, notes = report.total, [caveat.text for caveat in words.caveats(report)]
    if total.responses:
        notes.append(words.long_unmarked(report))
    if total.near_ties:
        responses = words.counted(total.near_ties, "response")
        notes.append(f"{responses} asked for temperature 0 or near it: marked among near ties.")
    notes += [words.backend_tokens(count) for count in report.backend_tokens if not count.gap]

    queries = [(f"{found.kind} on {found.backend}", found.filter) for found in report.incidents]
    queries += [(found.kind.replace("_", " "), found.filter) for found in report.tampering[:5]]
    if (cause := report.headline.biggest_loss) and not report.observing:
        queries.append((TERMS[cause].name.lower(), report.filters[cause]))
    if any(total.long_unmarked.values()):
        queries.append(("long and unmarked", report.filters["long_unmarked"]))

    yield from _list("Against the range before", words.comparison(report))
    yield from _list("Expired", words.expiry(report))
    yield from _list("Integrity", notes + words.sealing(report), [fault.text for fault in words.findings(report)])
    yield from _list("To list the records, add --records and", [f"{name}: {as_options(q)}" for name, q in queries])
    yield from _list("Advice", report.advice)


def _list(title: str, lines: Sequence[str], urgent: Sequence[str] = ()) -> Iterator[Text]:
    if urgent or lines:
        yield Text(f"\n{title}", "bold")
        yield from (Text(f"! {printable(line)}", "red") for line in urgent)
        yield from (Text(f"- {printable(line)}") for line in lines)


def as_csv(report: Report) -> str:
    """Return a row for each tenant, model and workload, with the tenant's findings.

    Findings that no such row would show, as when all of a tenant's records are gone, get a row without figures.
    """
    findings: dict[str, list[str]] = defaultdict(list)
    for found in report.tampering:
        findings[found.tenant].append(words.tampering(found))
    for lost in report.lost:
        findings[lost.tenant].append(words.loss(lost))
    shared = [words.incident(incident) for incident in report.incidents]
    shared += [words.backend_tokens(count) for count in report.backend_tokens if count.gap]
    rows = [(group.tenant, group.model, group.workload, _flat(group.figures)) for group in report.groups]
    rows += [(tenant, "", "", {}) for tenant in sorted(findings.keys() - report.tenants.keys())]
    if shared and not rows:
        rows.append(("", "", "", {}))

    output, columns = io.StringIO(), list(_flat(report.total))
    writer = csv.writer(output)
    writer.writerow(["tenant", "model", "workload", *columns, "findings"])
    for *names, cells in rows:
        sentences = findings[names[0]] + shared
        if left_out := len(sentences[_MOST_FINDINGS:]):
            sentences[_MOST_FINDINGS:] = [f"The JSON format has {left_out:,} more."]
        writer.writerow([*map(inert, names), *map(cells.get, columns), inert(" ".join(sentences))])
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
    """Keep a spreadsheet from taking the label for a formula, even one that splits cells at semicolons."""
    return _BEFORE_A_FORMULA.sub(lambda match: match[0] + "'", printable(label))
