"""The parts of the console that run in a job's process, which starts sooner because this imports no gateway."""

import codecs
from pathlib import Path
from typing import Any

from markupsafe import Markup

from dandyroll_gateway.audit import service
from dandyroll_gateway.audit.html import environment, report_values, with_charts
from dandyroll_gateway.audit.render import render as render_report
from dandyroll_gateway.audit.report import Tampering
from dandyroll_gateway.audit.service import Source
from dandyroll_gateway.ledger.records.selection import Selection

LIST_PATH = "/console/requests"


def render(template: str, **values: Any) -> Markup:
    return Markup(environment(str(__package__), "dandyroll_gateway.attribution").get_template(template).render(values))


def report_html(source: Source, selection: Selection, full: bool, of_all: bool, engineers_link: str | None) -> Markup:
    """Render the report's findings or, if there is no `engineers_link`, its part for engineers."""
    report = service.report(source, selection, full)
    values = report_values(report, LIST_PATH, of_all)
    if engineers_link or not report.total.responses:
        return render("findings.html", engineers_link=engineers_link, **values)
    return with_charts("engineers.html", values)


def write_download(source: Source, selection: Selection, kind: str, suffix: str, path: Path) -> list[Tampering]:
    """Write a report, a list or a bundle, and return where its records fail their seals."""
    with path.open("r+b") as file:
        if suffix == "csv":
            file.write(codecs.BOM_UTF8)  # without it, Excel guesses another encoding
        if kind == "requests":
            return service.export(source, selection, suffix.removesuffix("l"), file)[1]
        if kind == "bundle":
            return service.bundle(source, selection, file).tampering
        report = service.report(source, selection)
        file.write(render_report(report, suffix))
        return report.tampering
