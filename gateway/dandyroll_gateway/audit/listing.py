"""Records one by one: a page of a list, a request's receipt, and the rows of a spreadsheet."""

import csv
import heapq
import math
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from operator import getitem
from typing import Any

import msgspec

from dandyroll_gateway.audit.render import inert
from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.aggregate import Totals
from dandyroll_gateway.ledger.book import Book, Site
from dandyroll_gateway.ledger.causes import OUTCOMES, outcomes_of
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.page import Page
from dandyroll_gateway.ledger.reader import Reader
from dandyroll_gateway.ledger.record import FIELD, field_of, minute_of, time_of
from dandyroll_gateway.ledger.record_json import as_json
from dandyroll_gateway.ledger.selection import Selection

Record = dict[str, Any]

CSV_COLUMNS = (
    "id", "choice", "time", "tenant", "caller", "user", "model", "workload", "backend", "api", "status", "cause",
    "warnings", "key", "ending", "complete", "usage.prompt_tokens", "usage.completion_tokens", "tokens",
    "answer.tokens", "scored_tokens", "sampling.temperature", "entropy", "carrier_nats",
    "answer.p_value", "p_value_informed",
)  # fmt: skip


def records_in(page: Page, alpha: float) -> Iterator[Record]:
    """With scores, and with the cause under which a report counts each."""
    for (field, value), outcome in zip(page.stored(), outcomes_of(page.rows, alpha).tolist(), strict=True):
        record = as_json(page.tenant, field, value, scores=True)
        record["cause"] = OUTCOMES[outcome]
        yield record


def list_records(reader: Reader, limit: int, after: bytes | None, newest_first: bool) -> tuple[list[Record], bool]:
    """So many records that follow the one with the field `after`, and whether there are more."""
    selection, best = reader.selection, heapq.nlargest if newest_first else heapq.nsmallest
    if after:
        bound = (
            {"until": min(selection.until, time_of(after) + 0.0015)}
            if newest_first
            else {"since": max(selection.since, time_of(after))}
        )
        selection = selection._replace(**bound)  # type: ignore[arg-type]
    found: list[tuple[bytes, str, Page]] = []
    for since, until in _windows(reader, selection, newest_first):
        window = selection._replace(since=max(since, selection.since), until=min(until, selection.until))
        for page in reader.pages(take_totals=partial(_holds_none, window), selection=window):
            page = page.in_order()
            if after:
                names = page.fields.view(f"S{FIELD.itemsize}")
                page = page.where(names < after if newest_first else names > after)
            positions = range(len(page.rows))
            for position in positions[-limit - 1 :] if newest_first else positions[: limit + 1]:
                found.append((page.fields[position].tobytes(), page.tenant, page.take([position])))  # type: ignore[arg-type]
            found = best(limit + 1, found, key=lambda item: item[:2])
        if len(found) > limit:
            break
    return [record for *_, page in found[:limit] for record in records_in(page, selection.alpha)], len(found) > limit


def _holds_none(selection: Selection, tenant: str, totals: bytes, start: int, seconds: int) -> bool:
    """Then the records of that day or hour need not be read."""
    return (stored := Totals.decode(totals)) is not None and not stored.may_hold(selection)


def _windows(reader: Reader, selection: Selection, newest_first: bool) -> Iterator[tuple[float, float]]:
    """They grow, so that a common kind of record is found at once, and a rare one in few steps."""
    days = {day for tenant in reader.books for day in reader.days(tenant) if selection.overlaps(86_400 * day, 86_400)}
    width = 2
    for day in sorted(days, reverse=newest_first):
        occupied = {minute for tenant in reader.books for minute in reader.minutes(tenant, day)}
        minutes = sorted((minute for minute in occupied if selection.overlaps(60 * minute, 60)), reverse=newest_first)
        while window := minutes[:width]:
            yield 60 * min(window), 60 * (max(window) + 1)
            minutes, width = minutes[width:], min(4 * width, 1440)


def receipt_in_redis(client: Client, tenant: str, request_id: str, *, scores: bool) -> list[Record]:
    """The records of one request, or none."""
    first = field_of(request_id, 0)
    key, minute = store.records_key(tenant, minute_of(first)), minute_of(first)
    if (value := client.hget(key, first)) is None:
        return []
    if minute not in store.Minutes(client, tenant):  # a record that no audit would meet is no evidence
        hour = Book(client, tenant, Site()).hours(minute // 1440).get(minute // 60)
        if not (hour and hour.in_redis and hour.minutes >> minute % 60 & 1):
            return []
    fields = [field_of(request_id, choice) for choice in range(as_json(tenant, first, value, scores=False)["choices"])]
    values = zip(fields, client.hmget(key, fields), strict=True)
    return [as_json(tenant, field, value, scores=scores) for field, value in values if value]


def receipt_anywhere(
    client: Client, site: Site, tenants: Iterable[str], request_id: str, *, scores: bool
) -> list[Record]:
    first = field_of(request_id, 0)
    moment = Selection(tuple(tenants), since=time_of(first), until=math.nextafter(time_of(first), math.inf))
    stored = ((page.tenant, *record) for page in Reader(client, moment, site).pages() for record in page.stored())
    return [as_json(*record, scores=scores) for record in sorted(stored) if record[1][:-2] == first[:-2]]


def as_csv(records: Iterable[Record]) -> Iterator[bytes]:
    """The header, then a line for each."""
    paths, lines = [column.split(".") for column in CSV_COLUMNS], csv.writer(_Echo())
    yield lines.writerow(CSV_COLUMNS)
    for record in records:
        yield lines.writerow([_cell(reduce(getitem, path, record)) for path in paths])


class _Echo:
    """A writer's `writerow` returns what this does."""

    write = staticmethod(str.encode)


def _cell(value: Any) -> Any:
    return " ".join(value) if type(value) is list else inert(value) if type(value) is str else value


def _as_lines(records: Iterable[Record]) -> Iterator[bytes]:
    return (msgspec.json.encode(record) + b"\n" for record in records)


def _as_array(records: Iterable[Record]) -> Iterator[bytes]:
    yield b"["
    for index, record in enumerate(records):
        yield (b",\n" if index else b"\n") + msgspec.json.encode(record)
    yield b"\n]\n"


SHAPES = {"json": _as_lines, "array": _as_array, "csv": as_csv}
