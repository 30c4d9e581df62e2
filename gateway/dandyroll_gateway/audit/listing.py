"""Records one by one: a page of a list, a request's receipt, and an export."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, islice
from operator import itemgetter
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from dandyroll_gateway.audit.gather import published
from dandyroll_gateway.audit.query import Paging
from dandyroll_gateway.audit.render import inert
from dandyroll_gateway.audit.report import Tampering
from dandyroll_gateway.ledger.reading.reader import Reader, ReadPass
from dandyroll_gateway.ledger.records.aggregate import Totals
from dandyroll_gateway.ledger.records.causes import OUTCOMES, outcomes_of
from dandyroll_gateway.ledger.records.record import (
    FIELD,
    Labels,
    Page,
    decode_labels,
    field_of,
    minute_of,
    page_of,
    time_of,
)
from dandyroll_gateway.ledger.records.record_json import as_json, csv_rows, json_lines
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.seals import Checker, stamp_of, verify_hour
from dandyroll_gateway.ledger.signing import PublicKeys
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import Client

Record = dict[str, Any]

CSV_COLUMNS = (
    "id", "choice", "time", "tenant", "caller", "user", "model", "workload", "backend", "api", "status", "cause",
    "warnings", "key", "ending", "complete", "usage.prompt_tokens", "usage.completion_tokens", "tokens",
    "answer.tokens", "scored_tokens", "sampling.temperature", "entropy", "carrier_nats",
    "answer.p_value", "p_value_informed",
)  # fmt: skip
_CSV_HEADER = ",".join(CSV_COLUMNS).encode() + b"\r\n"

ALWAYS_CHECKED = 10_000
"""A list of a range with no more records than this checks them all."""

_AT_ONCE = 2000
"""The records that are converted together, and the most that a receipt checks outside a job's process."""


class Listing(NamedTuple):
    """One page of a list of records."""

    records: list[Record]
    has_more: bool
    has_earlier: bool
    total: int | None
    tampering: list[Tampering]
    """What this pass found in the selection's time, and what maintenance had found there."""


def list_records(reader: Reader, paging: Paging, most_read: float | None = None) -> Listing:
    """Return a page of the selected records. It has their total if that takes reading at most `most_read` records."""
    (limit, after, newest_first), selection, read_pass = paging, reader.selection, ReadPass(reader)
    if after and newest_first:
        selection = selection._replace(until=min(selection.until, time_of(after) + 0.0015))
    elif after:
        selection = selection._replace(since=max(selection.since, time_of(after)))
    found: list[tuple[bytes, str, bytes]] = []
    for since, until in _windows(reader, selection, newest_first):
        window = selection._replace(since=max(since, selection.since), until=min(until, selection.until))
        for page in read_pass.pages(
            take_totals=lambda _, totals, *__: not totals.selected(selection)[0], window=window
        ):
            if after:
                names = page.fields.view(f"S{FIELD.itemsize}")
                page = page.where(names < after if newest_first else names > after)
            positions = np.arange(len(page.rows))
            page = page.in_order().take(positions[-limit - 1 :] if newest_first else positions[: limit + 1])
            found += [(field, page.tenant, value) for field, value in page.stored()]
            found = sorted(found, reverse=newest_first)[: limit + 1]
        if len(found) > limit:
            break
    records = []
    for tenant in {tenant for _, tenant, _ in found[:limit]}:
        fields, _, values = map(list, zip(*(one for one in found[:limit] if one[1] == tenant), strict=True))
        records += as_json(page_of(tenant, fields, values)[0], selection.alpha)
    records.sort(key=itemgetter("id", "choice", "tenant"), reverse=newest_first)
    total = None
    if most_read is not None:
        total = _count(read_pass, most_read)
        if total is None and not after and len(found) <= limit:  # this page holds them all
            total = len(found)
    return Listing(records, len(found) > limit, after is not None, total, published(read_pass.findings()))


def _windows(reader: Reader, selection: Selection, newest_first: bool) -> Iterator[tuple[float, float]]:
    """Yield spans of time that grow, so that a common kind of record is found at once, and a rare one in few steps."""
    spans = [span for span in reader.spans() if selection.overlaps(span[0], span[1] - span[0] + 0.001)]
    hours = sorted({int(first // 3600) for first, _ in spans}, reverse=newest_first)
    if hours:  # a busy hour is long to read, so the first one is taken in steps
        own = [span for span in spans if span[0] // 3600 == hours[0]]
        first = int(max(selection.since, 3600 * hours[0] if newest_first else min(span[0] for span in own)) // 60)
        last = int(min(selection.until, max(span[1] for span in own) if newest_first else 3600 * hours[0] + 3599) // 60)
        minutes = sorted(range(first, last + 1), reverse=newest_first)
        for part in filter(None, (minutes[:2], minutes[2:10], minutes[10:])):
            yield 60 * min(part), 60 * (max(part) + 1)
    start, width = 1, 1
    while part := hours[start : start + width]:
        yield 3600 * min(part), 3600 * (max(part) + 1)
        start, width = start + width, min(4 * width, 96)


def _count(read_pass: ReadPass, most_read: float) -> int | None:
    """Count the selected records from totals, and read the hours that those cannot tell, up to `most_read` records."""
    counted = to_read = 0

    def take(tenant: str, totals: Totals, start: int, seconds: int) -> bool:
        nonlocal counted, to_read
        most, is_exact = totals.selected(read_pass.reader.selection)
        if is_exact:
            counted += most
        elif seconds <= 3600:  # a day that is not taken is offered again by the hour
            to_read += totals.statuses.total()
        return is_exact or to_read > most_read

    pages = read_pass.pages(take_totals=take if read_pass.reader.summarised > ALWAYS_CHECKED else None)
    read = sum(len(page.rows) for page in pages)
    return counted + read if to_read <= most_read else None


class Contents(NamedTuple):
    """The names that a ledger's records bear, and the times between which they lie, for a form to offer."""

    models: Sequence[str] = ()
    workloads: Sequence[str] = ()
    callers: Sequence[str] = ()
    first: float | None = None
    last: float | None = None


def contents_of(reader: Reader) -> Contents:
    """Gather the names from each day's totals, and from the latest records, which may have no totals yet."""
    found, spans = set[Labels](), list(reader.spans())
    for snapshot in reader.snapshots.values():
        for day, summary in snapshot.summaries.items():
            digests = [summary.totals] if summary.totals else [hour.totals for hour in summary.hours.values()]
            found.update(*(totals.labels for totals in snapshot.read_totals(day, digests) if totals))
        unsummarised = [hour for hour in snapshot.hours.values() if not (hour.summary and hour.summary.totals)]
        minutes = [minute for hour in reversed(unsummarised[-24:]) for minute in sorted(hour.minutes, reverse=True)]
        for stored, _ in islice(store.read_records(reader.client, snapshot.tenant, minutes), 1):
            page, _ = page_of(snapshot.tenant, *stored)
            found.update(decode_labels(page.labels[index]) for index in np.unique(page.label_ids).tolist())
    models, workloads, callers = (
        sorted({getattr(one, name) for one in found} - {""}) for name in ("model", "workload", "caller")
    )
    times = (min(spans)[0], max(last for _, last in spans)) if spans else (None, None)
    return Contents(models, workloads, callers, *times)


def receipt_in_redis(
    client: Client, keys: PublicKeys, tenant: str, request_id: str, *, scores: bool
) -> list[Record] | None:
    """Return one request's records from Redis, checked against their seals. None if the minute is too busy."""
    first = field_of(request_id, 0)
    minute, key = minute_of(first), store.records_key(tenant, minute_of(first))
    [value] = store.execute_reads(client, [("HGET", key, first)], None)
    if value is None or not len((page := page_of(tenant, [first], [value])[0]).rows):
        return []
    checker, seals_key = Checker(lambda stamp, minute: True), store.seals_key(tenant, minute // 60)
    if any(store.execute_reads(client, [("HEXISTS", seals_key, stamp_of(value))], False)):
        if client.hlen(key) > _AT_ONCE:
            return None
        for seal in verify_hour(tenant, minute // 60, client.hvals(seals_key), keys).seals.values():
            checker.expect(seal, minute.__eq__)
        for stored, _ in store.read_records(client, tenant, [minute]):
            checker.see(*stored)
    fields = [field_of(request_id, choice) for choice in range(max(1, page.rows["choices"][0]))]
    values = client.hmget(key, fields)
    page, _ = page_of(tenant, list(compress(fields, values)), list(filter(None, values)))
    return as_receipt(page, [checker.state_of(*record) for record in page.stored()], scores)


def as_receipt(page: Page, seal_states: list[str], scores: bool) -> list[Record]:
    """Return a request's records as its receipt shows them. Without `scores` they have no p-values."""
    return [
        record | {"traceable": record["cause"] == "detectable", "seal": state}
        for record, state in zip(as_json(page, scores=scores), seal_states, strict=True)
    ]


def in_parts(page: Page) -> Iterator[Page]:
    """Yield a page in order, and in parts that are small enough for the processor's cache."""
    page = page.in_order()
    for start in range(0, len(page.rows), _AT_ONCE):
        yield page.take(np.arange(start, min(start + _AT_ONCE, len(page.rows))))


def write_records(pages: Iterable[Page], shape: str, stream: IO[bytes], alpha: float) -> Counter[str]:
    """Write JSON Lines (`json`), one JSON `array` or `csv`. Returns how many records have each cause."""
    causes, separator = Counter[str](), b"\n"
    stream.write({"json": b"", "array": b"[", "csv": _CSV_HEADER}[shape])
    for page in chain.from_iterable(map(in_parts, pages)):
        causes += Counter(dict(zip(OUTCOMES, np.bincount(outcomes_of(page.rows, alpha)).tolist(), strict=False)))
        if shape == "csv":
            stream.write(csv_rows(page, alpha, CSV_COLUMNS, _cell))
        elif shape == "json":
            stream.write(json_lines(page, alpha))
        else:
            stream.write(separator + json_lines(page, alpha)[:-1].replace(b"\n", b",\n"))
            separator = b",\n"
    if shape == "array":
        stream.write(b"\n]\n")
    return causes


def as_csv(records: Sequence[Record]) -> bytes:
    """Return the records of a Listing as `write_records` would write them."""
    paths = [name.partition(".") for name in CSV_COLUMNS]
    rows = ([one[name][part] if part else one[name] for name, _, part in paths] for one in records)
    return _CSV_HEADER + b"".join(b",".join(map(_cell, row)) + b"\r\n" for row in rows)


def _cell(value: Any) -> bytes:
    if type(value) in (int, float):
        return msgspec.json.encode(value)
    text, line = " ".join(value) if isinstance(value, list) else value, io.StringIO()
    csv.writer(line).writerow([inert(text) if isinstance(text, str) else text, ""])
    return line.getvalue().removesuffix(",\r\n").encode()
