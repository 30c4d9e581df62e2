"""The report as one HTML file, with no script and nothing to fetch."""

from typing import Any

import jinja2
from markupsafe import Markup

from dandyroll_engine.summary import CANDIDATES, LEVEL
from dandyroll_gateway.audit import charts, curves, totals, words
from dandyroll_gateway.audit.report import Need, Point, Report

MAX_CHARTED_WORKLOADS = 8
MAX_ROWS = 200


def _visible(value: Any) -> Any:
    return words.printable(value) if type(value) is str else value


def _with_code(text: str) -> Markup:
    """What stands between backticks is set as code."""
    parts = words.printable(text).split("`")
    return Markup().join(
        Markup("<code>{}</code>" if index % 2 else "{}").format(part) for index, part in enumerate(parts)
    )


def _need(need: Need | None) -> str:
    return {"about": "≈", "at_most": "≤", "more_than": ">"}[need.bound] + str(need.scored_tokens) if need else "?"


def _heading(point: Point) -> str:
    return f"{point.scored_tokens} tokens, {words.counted(point.responses, 'answer')}"


def _point(point: Point) -> str:
    return f"{point.observed:.0%} ({100 * point.low:.0f} to {100 * point.high:.0f}), {point.forecast:.0%}"


def as_html(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "percent": words.percent,
        "n": "{:,}".format,
        "code": _with_code,
        "need": _need,
        "heading": _heading,
        "point": _point,
    }
    templates.globals |= {"words": words, "terms": words.TERMS, "charts": charts, "max_rows": MAX_ROWS}
    with_points = [(name, drawn) for name, drawn in report.surface.items() if drawn[0].points]
    with charts.charts_of(report) as draw:
        return templates.get_template("report.html").render(
            report=report,
            draw=draw,
            total=report.total,
            charted=with_points[:MAX_CHARTED_WORKLOADS],
            uncharted=len(with_points[MAX_CHARTED_WORKLOADS:]),
            candidates=CANDIDATES,
            level=LEVEL,
            enough=curves.ENOUGH,
            long=totals.LONG,
        )
