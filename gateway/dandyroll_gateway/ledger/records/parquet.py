"""Records as Parquet: columns that a query can use, from which the sealed bytes come back exactly."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dandyroll_engine.summary import PARTS, TESTS
from dandyroll_gateway.ledger.records.record import (
    FIELD,
    NAMES,
    ROW,
    Page,
    Stored,
    field_of,
    is_field,
    page_of,
    read_labels,
)

_LABELS = ("model", "workload", "backend", "key", "caller")
_BY_PART = {"tokens": "tokens", "scored": "scored_tokens", "nats": "carrier_nats"}


def _cell_names(name: str) -> list[str]:
    """Return the Parquet columns of a row's column. An array is split into its cells if queries want them."""
    prefixes = [f"{part}_".removeprefix("all_") for part in PARTS]
    if name in _BY_PART:
        return [prefix + _BY_PART[name] for prefix in prefixes]
    if name == "evidence":
        return [f"{prefix}evidence_{test}" for prefix in prefixes for test in TESTS]
    return [f"request_{name}" if name in ("prompt_tokens", "completion_tokens") else name]


def _names(page: Page) -> dict[str, pa.Array]:
    """Return the columns that say whose a record is. Most serve only queries, so `read` checks them."""
    columns = {
        "id": pa.array(page.request_ids()).cast(pa.string()),
        "choice": pa.array(page.fields["choice"].astype(np.uint16)),
        "time": pa.array(page.fields["milliseconds"].astype(np.int64), pa.timestamp("ms", "UTC")),
        "tenant": pa.repeat(page.tenant, len(page.rows)),
    }
    used, label_ids = np.unique(page.label_ids, return_inverse=True)
    labels = [page.labels[index] for index in used]
    for name in _LABELS:
        values = [getattr(read_labels(packed)[0], name) or None for packed in labels]
        columns[name] = pa.array(values, pa.string()).take(label_ids)
    return columns


def _table(page: Page) -> pa.Table:
    columns = _names(page)
    for name in ROW.names or ():
        cells, names = np.ascontiguousarray(page.rows[name]).reshape(len(page.rows), -1), _cell_names(name)
        if name in NAMES:
            columns[name] = pa.array(NAMES[name]).take(cells[:, 0])
        elif len(names) == cells.shape[1]:
            columns |= {cell: pa.array(np.ascontiguousarray(cells[:, index])) for index, cell in enumerate(names)}
        else:
            flat = cells.ravel().astype(np.float32) if cells.dtype == np.float16 else cells.ravel()
            columns[name] = pa.FixedSizeListArray.from_arrays(pa.array(flat), cells.shape[1])
    return pa.table(columns | {"labels": pa.array(page.labels, pa.binary()).take(page.label_ids)})


def write(file: IO[bytes], pages: Iterable[Page]) -> None:
    """Write a row group for each page, or nothing at all if there are no records."""
    tables = (_table(page.in_order()) for page in pages if len(page.rows))
    if (first := next(tables, None)) is None:
        return
    encodings, others = {"id": "DELTA_BYTE_ARRAY", "time": "DELTA_BINARY_PACKED"}, []
    for column in first.schema:
        is_list = pa.types.is_fixed_size_list(column.type)
        path, kind = (f"{column.name}.list.element", column.type.value_type) if is_list else (column.name, column.type)
        if pa.types.is_floating(kind):
            encodings[path] = "BYTE_STREAM_SPLIT"
        elif path not in encodings:
            others.append(path)
    options = {"compression": "zstd", "compression_level": 6, "write_statistics": ["time"], "store_schema": False}
    with pq.ParquetWriter(file, first.schema, use_dictionary=others, column_encoding=encodings, **options) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def read(file: Any, tenant: str, hours: range, since: float, until: float) -> Iterator[Stored]:
    """Yield the records of that time. Raises ValueError if the columns that a query reads disagree with them."""
    sound = True
    try:
        parquet = pq.ParquetFile(file)
        place = parquet.schema.names.index("time")
        for group in range(parquet.num_row_groups):
            times = parquet.metadata.row_group(group).column(place).statistics
            sound &= bool(times) and times.min_raw // 3_600_000 in hours and times.max_raw // 3_600_000 in hours
            if not times or (times.max_raw >= 1000 * since and times.min_raw < 1000 * until):
                table = parquet.read_row_group(group, use_threads=False)
                moments = table["time"].cast(pa.timestamp("ms", "UTC")).cast(pa.int64()).to_numpy()
                sound &= all(int(moment) // 3_600_000 in hours for moment in (moments.min(), moments.max()))
                if len(table := table.filter((moments >= 1000 * since) & (moments < 1000 * until))):
                    yield (stored := _stored(table))
                    names = _names(page_of(tenant, *stored)[0]).items()
                    sound &= all(table[name].combine_chunks().equals(column) for name, column in names)
    except (pa.ArrowException, KeyError, TypeError, OverflowError) as error:
        raise ValueError(type(error).__name__) from None
    if not sound:
        raise ValueError("its columns disagree")


def _stored(table: pa.Table) -> Stored:
    rows = np.zeros(len(table), ROW)
    for name in ROW.names or ():
        names, shape = _cell_names(name), ROW[name].shape
        if name in NAMES:
            cells = pc.index_in(table[name], pa.array(NAMES[name])).fill_null(255).to_numpy()
        elif len(names) == math.prod(shape):
            cells = np.stack([table[cell].to_numpy() for cell in names], axis=1)
        else:
            cells = pc.list_flatten(table[name]).to_numpy()
        rows[name] = cells.reshape(len(rows), *shape)
    fields = list(map(field_of, table["id"].to_pylist(), table["choice"].to_pylist()))
    if not all(map(is_field, fields)):
        raise ValueError("an id is not a request's")
    labels = table["labels"].to_pylist()
    page = Page("", np.frombuffer(b"".join(fields), FIELD), rows, np.arange(len(rows)), labels)
    return fields, [value for _, value in page.stored()]
