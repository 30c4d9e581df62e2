"""The report as HTML: one file with no script and nothing to fetch, or the parts of it that the console shows."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

import jinja2
import msgspec
from markupsafe import Markup

from dandyroll_engine.summary import CANDIDATES, LEVEL
from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.inference import ENOUGH
from dandyroll_gateway.audit.query import as_options, filter_for
from dandyroll_gateway.audit.report import Curve, Point, Report, biggest_loss, utc
from dandyroll_gateway.ledger.aggregate import LONG, OTHER
from dandyroll_gateway.ledger.causes import UNMARKED

MAX_CHARTED_WORKLOADS = 8
MAX_ROWS = 200
_LONGEST_WORD = 28


def as_html(report: Report) -> str:
    with engineering_values(report) as values:
        return environment().get_template("report.html").render(report_values(report), **values)


def report_values(report: Report, list_path: str | None = None, *, imply_tenants: bool = False) -> dict[str, Any]:
    """What findings.html needs. Figures link to their requests at `list_path`; without it, commands list them.

    `imply_tenants` leaves the report's tenants out of links, for a list that shows the same ones by default.
    """
    scope = msgspec.structs.replace(report.scope, tenants=()) if imply_tenants else report.scope
    implied = urlencode({"tenant": report.scope.tenants if imply_tenants else ()}, doseq=True)
    return {
        "report": report,
        "total": report.total,
        "list_path": list_path,
        "ticks": _ticks(report),
        "where": partial(filter_for, scope),
        "link": lambda query: f"{list_path}?{query.removeprefix(implied).lstrip('&')}",
    }


@contextmanager
def engineering_values(report: Report) -> Iterator[dict[str, Any]]:
    """What engineering.html needs beyond `report_values`."""
    from dandyroll_gateway.audit import charts  # slow to import, and the first part needs none

    measured = {name: list(map(_with_enough_answers, curves)) for name, curves in report.surface.items()}
    charted = [(name, curves) for name, curves in measured.items() if curves[0].points]
    with charts.charts_of(report) as draw:
        yield {
            "charts": charts,
            "draw": draw,
            "charted": charted[:MAX_CHARTED_WORKLOADS],
            "smaller": [name for name, _ in charted[MAX_CHARTED_WORKLOADS:]],
            "too_few": [name for name, curves in measured.items() if not curves[0].points],
        }


@cache
def environment(*packages: str) -> jinja2.Environment:
    """The Jinja environment for the report's templates, and for those of these packages."""
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (*packages, str(__package__))]),
        autoescape=True,
        auto_reload=False,
        finalize=_visible,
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
    """Labels for the columns of "Over time": at most four, each with its place from 0 to 1."""
    if not report.periods:
        return []
    start, step = report.periods[0].start.timestamp(), report.period_seconds
    count = round((report.periods[-1].start.timestamp() - start) / step) + 1
    shape = (
        "%H:%M:%S"
        if step < 60
        else "%H:%M"
        if step * count <= 86_400
        else "%-d %b %H:%M"
        if step < 86_400
        else "%-d %b"
    )
    return [(index / count, f"{utc(start + index * step):{shape}}") for index in range(0, count, math.ceil(count / 4))]


def _with_enough_answers(curve: Curve) -> Curve:
    return msgspec.structs.replace(curve, points=[point for point in curve.points if point.responses >= ENOUGH])


def _visible(value: Any) -> Any:
    return words.printable(value) if type(value) is str else value


def _with_code(text: str) -> Markup:
    """Sets what stands between backticks as code."""
    parts = words.printable(text).split("`")
    return Markup().join(
        Markup("<code>{}</code>" if index % 2 else "{}").format(part) for index, part in enumerate(parts)
    )


def _name(name: str) -> Markup:
    """Lets a name break only after a slash or a space, unless a part is too long for a line."""
    parts = re.findall(r"[^/ ]*[/ ]?", words.printable(name))
    whole, breakable = Markup('<span class="whole">{}</span><wbr>'), Markup('<span class="breakable">{}</span>')
    return Markup().join((whole if len(part) <= _LONGEST_WORD else breakable).format(part) for part in parts if part)


def _point(point: Point) -> str:
    return f"{point.observed:.0%} ({100 * point.low:.0f} to {100 * point.high:.0f})"
