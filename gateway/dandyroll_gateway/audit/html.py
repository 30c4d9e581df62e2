"""The report as HTML: one file with no script and nothing to fetch, or the parts of it that the console shows."""

import math
import re
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup
from msgspec.structs import replace

from dandyroll_engine.summary import CANDIDATES, LEVEL
from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.inference import ENOUGH
from dandyroll_gateway.audit.query import as_options, filter_for
from dandyroll_gateway.audit.report import Point, Report, biggest_loss, utc
from dandyroll_gateway.ledger.records.aggregate import LONG, OTHER
from dandyroll_gateway.ledger.records.causes import UNMARKED

MAX_CHARTED_WORKLOADS = 8
MAX_ROWS = 200
_LONGEST_WORD = 28


def report_values(report: Report, list_path: str | None = None, of_all: bool = False) -> dict[str, Any]:
    """Return what findings.html needs. Figures link to their requests at `list_path`; without it, commands list them.

    `of_all` leaves the report's tenants out of the links, for a list that shows the same ones by default.
    """
    scope = replace(report.scope, tenants=()) if of_all else report.scope
    implied = urlencode({"tenant": report.scope.tenants if of_all else ()}, doseq=True)
    return {
        "report": report,
        "total": report.total,
        "list_path": list_path,
        "ticks": _ticks(report),
        "where": partial(filter_for, scope),
        "link": lambda query: f"{list_path}?{query.removeprefix(implied).lstrip('&')}",
    }


def with_charts(template: str, values: dict[str, Any]) -> Markup:
    """Render a template that includes engineering.html, from `report_values`."""
    from dandyroll_gateway.audit import charts  # slow to import, and the findings need none

    measured = {
        name: [replace(one, points=[point for point in one.points if point.responses >= ENOUGH]) for one in curves]
        for name, curves in values["report"].surface.items()
    }
    charted = [(name, curves) for name, curves in measured.items() if curves[0].points]
    smaller = [name for name, _ in charted[MAX_CHARTED_WORKLOADS:]]
    too_few = [name for name, curves in measured.items() if not curves[0].points]
    values |= {"charted": charted[:MAX_CHARTED_WORKLOADS], "smaller": smaller, "too_few": too_few, "charts": charts}
    with charts.style():
        return Markup(environment().get_template(template).render(values, draw=charts.Charts(values["report"])))


@cache
def environment(*packages: str) -> jinja2.Environment:
    """Return the Jinja environment for the report's templates, and for those of these packages."""
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (*packages, str(__package__))]),
        autoescape=True,
        auto_reload=False,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "percent": words.percent,
        "n": "{:,}".format,
        "code": _with_code,
        "name": _name,
        "point": _point,
        "biggest_loss": biggest_loss,
        "options": as_options,
    }
    templates.globals |= {"words": words, "terms": words.TERMS, "max_rows": MAX_ROWS, "enough": ENOUGH}
    templates.globals |= {"candidates": CANDIDATES, "level": LEVEL, "long": LONG, "unmarked": UNMARKED}
    templates.globals |= {"utc": utc, "other": OTHER}
    return templates


def _ticks(report: Report) -> list[tuple[float, str]]:
    """Return at most four labels for the columns of "Over time", each with its place from 0 to 1."""
    if not report.periods:
        return []
    start, step = report.periods[0].start.timestamp(), report.period_seconds
    count = round((report.periods[-1].start.timestamp() - start) / step) + 1
    if step * count <= 86_400:
        shape = "%H:%M:%S" if step < 60 else "%H:%M"
    else:
        shape = "%-d %b %H:%M" if step < 86_400 else "%-d %b"
    return [(index / count, f"{utc(start + index * step):{shape}}") for index in range(0, count, math.ceil(count / 4))]


def _with_code(text: str) -> Markup:
    """Set what stands between backticks as code."""
    parts, code = words.printable(text).split("`"), Markup("<code>{}</code>")
    return Markup().join(code.format(part) if index % 2 else part for index, part in enumerate(parts))


def _name(name: str) -> Markup:
    """Let a name break only after a slash or a space, unless a part is too long for a line."""
    parts = re.findall(r"[^/ ]*[/ ]?", words.printable(name))
    whole, breakable = Markup('<span class="whole">{}</span><wbr>'), Markup('<span class="breakable">{}</span>')
    return Markup().join((whole if len(part) <= _LONGEST_WORD else breakable).format(part) for part in parts if part)


def _point(point: Point) -> str:
    return f"{point.observed:.0%} ({100 * point.low:.0f} to {100 * point.high:.0f})"
