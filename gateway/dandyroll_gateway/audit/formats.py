"""The four shapes of a report."""

import msgspec

from dandyroll_gateway.audit.report import Report
from dandyroll_gateway.audit.table import as_csv, as_table

MEDIA_TYPES = {"table": "text/plain", "json": "application/json", "csv": "text/csv", "html": "text/html"}


def render(report: Report, shape: str) -> bytes:
    if shape == "json":
        return msgspec.json.encode(report) + b"\n"
    if shape == "html":
        from dandyroll_gateway.audit.page import as_html  # the charts are slow to import

        return as_html(report).encode()
    return (as_csv(report) if shape == "csv" else as_table(report)).encode()
