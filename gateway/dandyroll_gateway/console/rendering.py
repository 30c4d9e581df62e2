"""Templates, and what a job's process makes for the console. It starts sooner for importing no gateway."""

from pathlib import Path
from typing import Any

from markupsafe import Markup

from dandyroll_gateway.audit import answers, service
from dandyroll_gateway.audit.page import engineering_values, environment, report_values
from dandyroll_gateway.audit.service import Source
from dandyroll_gateway.ledger.selection import Selection

LIST_PATH = "/console/requests"


def render(template: str, **values: Any) -> Markup:
    return Markup(environment(str(__package__)).get_template(template).render(values))


def report_html(source: Source, selection: Selection, full: bool, of_all: bool, engineers_link: str | None) -> Markup:
    """The findings, or without a link to it, the part for engineers."""
    report = service.report(source, selection, full)
    values = report_values(report, LIST_PATH, imply_tenants=of_all)
    if engineers_link or not report.total.responses:
        return render("findings.html", engineers_link=engineers_link, **values)
    with engineering_values(report) as more:
        return render("engineers.html", **values, **more)


def write_download(source: Source, selection: Selection, name: str, path: Path) -> None:
    with path.open("r+b") as file:
        match name.split("."):
            case ["report", shape]:
                file.write(answers.report(source, selection, False, shape))
            case ["requests", shape]:
                service.export(source, selection, shape.removesuffix("l"), file)
            case _:
                service.bundle(source, Selection(selection.tenants, since=selection.since, until=selection.until), file)
