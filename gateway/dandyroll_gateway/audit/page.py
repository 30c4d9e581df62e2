"""The report as HTML: one file with no script and nothing to fetch, or the parts of it that the console shows."""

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
from dandyroll_gateway.audit import totals, words
from dandyroll_gateway.audit.curves import ENOUGH
from dandyroll_gateway.audit.filters import as_options, filter_for
from dandyroll_gateway.audit.report import Curve, Figures, Point, Report
from dandyroll_gateway.audit.tally import OTHER

MAX_CHARTED_WORKLOADS = 8
MAX_ROWS = 200
_LONGEST_WORD = 28


def as_html(report: Report) -> str:
    with engineering_values(report) as values:
        return environment().get_template("report.html").render(report_values(report), **values)


def report_values(report: Report, list_path: str | None = None, *, imply_tenants: bool = False) -> dict[str, Any]:
    """With `list_path`, each figure links to its requests there. Without, a finding shows the command for them.

    If that list has the report's tenants by default, links leave them out: there may be more than an address holds.
    """
    scope = msgspec.structs.replace(report.scope, tenants=()) if imply_tenants else report.scope
    implied = urlencode({"tenant": report.scope.tenants if imply_tenants else ()}, doseq=True)
    return {
        "report": report,
        "total": report.total,
        "list_path": list_path,
        "where": partial(filter_for, scope),
        "link": lambda query: f"{list_path}?{query.removeprefix(implied).lstrip('&')}",
    }


@contextmanager
def engineering_values(report: Report) -> Iterator[dict[str, Any]]:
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
    """The report's templates, and those of other packages."""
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
        "biggest_loss": _biggest_loss,
        "options": as_options,
    }
    templates.globals |= {"words": words, "terms": words.TERMS, "max_rows": MAX_ROWS, "enough": ENOUGH}
    templates.globals |= {"candidates": CANDIDATES, "level": LEVEL, "long": totals.LONG, "unmarked": totals.UNMARKED}
    templates.globals |= {"utc": totals.utc, "other": OTHER}
    return templates


def _with_enough_answers(curve: Curve) -> Curve:
    return msgspec.structs.replace(curve, points=[point for point in curve.points if point.responses >= ENOUGH])


def _visible(value: Any) -> Any:
    return words.printable(value) if type(value) is str else value


def _with_code(text: str) -> Markup:
    """What stands between backticks is set as code."""
    parts = words.printable(text).split("`")
    return Markup().join(
        Markup("<code>{}</code>" if index % 2 else "{}").format(part) for index, part in enumerate(parts)
    )


def _name(name: str) -> Markup:
    """It breaks only after a slash or a space, unless a part is too long for a line."""
    parts = re.findall(r"[^/ ]*[/ ]?", words.printable(name))
    whole, breakable = Markup('<span class="whole">{}</span><wbr>'), Markup('<span class="breakable">{}</span>')
    return Markup().join((whole if len(part) <= _LONGEST_WORD else breakable).format(part) for part in parts if part)


def _point(point: Point) -> str:
    return f"{point.observed:.0%} ({100 * point.low:.0f} to {100 * point.high:.0f})"


def _biggest_loss(figures: Figures) -> str | None:
    losses = {cause: count for cause, count in figures.outcomes.items() if count and cause != "detectable"}
    return max(losses, key=losses.__getitem__, default=None)
