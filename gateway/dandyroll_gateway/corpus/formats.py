"""The formats in which a run writes its results, or the rows that it keeps.

Workers encode each batch, and one process joins the pieces into a file.
"""

import csv
import io
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import click
import msgspec

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.attribution import render, wording
from dandyroll_gateway.attribution.result import Answer, Examined, Failure, Result, as_json
from dandyroll_gateway.audit.render import inert
from dandyroll_gateway.corpus.git import PLACE
from dandyroll_gateway.corpus.storage import Input
from dandyroll_gateway.documents.rows import Row

Record = dict[str, Any]

_COLUMNS = {
    "source": "string", "id": "string", "verdict": "string", "p_value": "double", "key": "string", "tenants": "string",
    "scored_tokens": "int64", "doubt": "string", "reason": "string", "error": "string",
}  # fmt: skip
_GROUP_COLUMNS = {
    "group": "string", "texts": "int64", "share_low": "double", "share_high": "double", "strongest": "string"
}  # fmt: skip
_ROW_GROUP_BYTES = 2**25
_encode_json = msgspec.json.Encoder(enc_hook=str).encode


class Format(NamedTuple):
    """One of `table`, `html`, `json`, `sarif`, `csv` and `parquet`."""

    name: str
    columns: Any = None
    """The names of a CSV file's columns, or the schema of a Parquet file."""

    def encode_results(self, results: Sequence[Examined]) -> bytes:
        match self.name:
            case "table":
                return "".join(f"{render.as_lines(*each)}\n" for each in results).encode(errors="replace")
            case "html":
                # A batch does not know its place in the page, so a hash numbers the anchors.
                sections = (render.as_section(*each, zlib.crc32(as_json(each.answer))) for each in results)
                return "".join(sections).encode(errors="replace")
            case "json":
                return b"".join(as_json(answer) + b"\n" for answer, _ in results)
            case "sarif":
                return b"".join(_encode_json(each) + b"\n" for answer, _ in results for each in _sarif_results(answer))
        return self._encode([_flat(answer, for_spreadsheet=self.name == "csv") for answer, _ in results])

    def encode_rows(self, rows: Sequence[Row]) -> bytes:
        """Encode rows as they were read. They are a program's data, so no cell is changed for a spreadsheet."""
        records = list(map(_record_of, rows))
        if self.name == "json":
            return b"".join(_encode_json(record) + b"\n" for record in records)
        try:
            if set().union(*records) <= set(getattr(self.columns, "names", self.columns)):
                return self._encode(records)
        except (TypeError, ValueError, OverflowError):
            pass
        raise DetectionError(f"the rows from {rows[0].source} on differ in their fields or types; keep them as .jsonl")

    def _encode(self, records: list[Record]) -> bytes:
        if self.name == "parquet":
            import pyarrow as pa

            return bytes(pa.RecordBatch.from_pylist(records, self.columns).serialize())
        csv.DictWriter(text := io.StringIO(), self.columns).writerows(records)
        return text.getvalue().encode(errors="replace")

    def write(self, file: IO[bytes], pieces: Iterable[bytes], summary: Callable[[], str]) -> None:
        """Join the encoded batches into a file. `summary` is called after the last."""
        if self.name == "parquet":
            _write_parquet(file, pieces, self.columns)
        elif self.name == "sarif":
            results = [msgspec.Raw(line) for piece in pieces for line in piece.splitlines()]
            file.write(_encode_json(_sarif_log(results, summary())) + b"\n")
        elif self.name == "html":
            file.writelines(part.encode() for part in render.as_page((piece.decode() for piece in pieces), summary))
        elif self.name == "table":
            text = io.TextIOWrapper(file, "utf-8", write_through=True)
            try:
                for piece in pieces:
                    click.echo(piece.decode(), text, nl=False)  # this drops the colours, unless it is a terminal
                click.echo(summary() and f"\n{summary()}\n", text, nl=False)
            finally:
                text.detach()
        else:
            header = [self._encode([{name: name for name in self.columns}])] if self.name == "csv" else []
            for piece in itertools.chain(header, pieces):
                file.write(piece)
                file.flush()


def for_results(name: str, *, groups: bool) -> Format:
    columns = _COLUMNS | _GROUP_COLUMNS if groups else _COLUMNS
    if name != "parquet":
        return Format(name, list(columns))
    import pyarrow as pa

    return Format(name, pa.schema(columns))


def for_rows(name: str, first_rows: Sequence[Row], first_input: Input) -> Format:
    """Return the format for kept rows. The columns are those of the first rows, and Parquet keeps its own schema."""
    records = [_record_of(row) for row in first_rows if not row.error]
    if name != "parquet":
        return Format(name, list(dict.fromkeys(column for record in records for column in record)))
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with first_input.open() as file:
            return Format(name, parquet.read_schema(file))
    except ValueError:
        try:
            return Format(name, pa.schema(list(pa.array(records or [{}]).type)))
        except (TypeError, ValueError, OverflowError):
            raise DetectionError("the rows differ in their types; keep them as .jsonl") from None


def _record_of(row: Row) -> Record:
    return row.fields or {"source": row.source}


def _flat(answer: Answer, *, for_spreadsheet: bool) -> Record:
    record = {name: getattr(answer, name, None) for name in _COLUMNS}
    if isinstance(answer, Result):
        record |= {"id": None if answer.id is None else str(answer.id), "tenants": " ".join(answer.tenants) or None}
        if answer.marked_share:
            strongest = ", ".join(member.source for member in answer.strongest or ())
            record |= zip(_GROUP_COLUMNS, (answer.group, answer.texts, *answer.marked_share, strongest), strict=True)
    return {name: inert(cell) if for_spreadsheet and isinstance(cell, str) else cell for name, cell in record.items()}


def _write_parquet(file: IO[bytes], pieces: Iterable[bytes], schema: Any) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        batches, size = [], 0
        for piece in pieces:
            batches.append(pa.ipc.read_record_batch(pa.py_buffer(piece), schema))
            if (size := size + len(piece)) > _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches, size = [], 0
        writer.write_table(pa.Table.from_batches(batches, schema))


def _sarif_results(answer: Answer) -> Iterator[Record]:
    """Yield a note for a find, placed at its strongest text, or a warning for an input that was not examined."""
    if isinstance(answer, Failure):
        rule, level, message, sources = "not-examined", "warning", answer.error, [answer.source]
    elif isinstance(answer, Result) and answer.verdict == "watermarked":
        _, headline, details, _ = wording.explain(answer)
        rule, level, message = "watermarked", "note", " ".join([f"{answer.source}:", headline, *details])
        sources = [member.source for member in answer.strongest or ()] or [answer.source]
    else:
        return
    first, *others = (_sarif_location(source or "", number) for number, source in enumerate(sources))
    message = message.translate({ord(mark): f"\\{mark}" for mark in "\\[]"})  # or an author's name could be a link
    places = {"locations": [first], "relatedLocations": others}
    yield {"ruleId": rule, "level": level, "message": {"text": message}, **places}


def _sarif_location(source: str, number: int) -> Record:
    place = PLACE.fullmatch(source)
    region = {"startLine": int(place["first"]), "endLine": int(place["last"])} if place else {"startLine": 1}
    artifact = {"uri": quote(place["file"] if place else source)}
    return {"id": number, "physicalLocation": {"artifactLocation": artifact, "region": region}}


def _sarif_log(results: list[msgspec.Raw], summary: str) -> Record:
    rules = {"watermarked": "A watermark was found", "not-examined": "An input could not be examined"}
    driver = {
        "name": "Dandyroll",
        "version": version("dandyroll"),
        "rules": [{"id": rule, "shortDescription": {"text": text}} for rule, text in rules.items()],
    }
    run = {"tool": {"driver": driver}, "results": results, "properties": {"summary": summary}}
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
