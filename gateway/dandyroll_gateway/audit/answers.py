"""The bodies that the routes send. They are made in a job's process, which starts sooner for importing no gateway."""

import msgspec

from dandyroll_gateway.audit import service
from dandyroll_gateway.audit.listing import as_csv
from dandyroll_gateway.audit.query import Paging
from dandyroll_gateway.audit.render import render
from dandyroll_gateway.audit.service import Source
from dandyroll_gateway.ledger.selection import Selection


def report(source: Source, selection: Selection, full: bool, shape: str) -> bytes:
    return render(service.report(source, selection, full), shape)


def records(source: Source, selection: Selection, paging: Paging, shape: str) -> tuple[bytes, str | None]:
    """And what the next page comes after, if there is one."""
    data, has_more, *_, tampering = service.records(source, selection, paging)
    last_id = f"{data[-1]['id']}:{data[-1]['choice']}" if data else None
    listed = {"object": "list", "data": data, "has_more": has_more, "last_id": last_id, "tampering": tampering}
    return as_csv(data) if shape == "csv" else msgspec.json.encode(listed), last_id if has_more else None
