"""The texts in files, folders and streams, one at a time: each row, message, slide or cell, or a whole file.

Rows are streamed, so memory does not grow with their number. What is wrong with one becomes a row with an `error`.
"""

import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import ijson
import msgspec

from dandyroll_gateway.documents import UnreadableError, files, mail, office, sandbox, tables
from dandyroll_gateway.documents.parts import (
    MAX_BYTES,
    MAX_NESTING,
    TOO_DEEP,
    check_size,
    encoding_of,
    is_passage,
    without_surrogates,
)
from dandyroll_gateway.documents.tables import Cells, column_key, column_of

_HINTS = {"id", "token_ids", "key", "tenant", "model", "since", "until", "prompt"}
_HINTS |= {"temperature", "top_p", "top_k", "min_p"}
_JSON_LINES = (".jsonl", ".ndjson")
_BUFFER_BYTES = 2**20


class Row(msgspec.Struct, kw_only=True):
    """One thing to examine. It has an `error`, a `file`, or a `text` or token ids."""

    source: str
    """Where it is: `reviews.csv:7`, `book.xlsx:Sheet1!C7`, `inbox.mbox:message 2` or `all.zip/a.txt`."""
    size: int = 0
    """The bytes of the input that were read for it, for showing progress."""
    format: str = "text"
    error: str | None = None
    file: files.File | None = None
    """A whole file or mail. It is read where it is examined, which may be in another process."""
    text: str | None = None
    unread: tuple[str, ...] = ()
    hints: dict[str, Any] = {}
    """Its id, its token ids, and what it says of how it was generated."""
    fields: dict[str, Any] = {}
    """Its columns, or a mail's headers."""

    def field(self, name: str) -> Any:
        """Return the value of a field, whatever the case of its name, or None."""
        if name in self.fields:
            return self.fields[name]
        return next((value for key, value in self.fields.items() if column_key(key) == column_key(name)), None)


def has_rows(name: str) -> bool:
    """Return whether the name is that of JSON Lines, which make no sense as one text."""
    return PurePath(name).suffix.lower() in _JSON_LINES


def rows_in(name: str, file: IO[bytes], *, text_field: str | None = None, jsonl: bool = False) -> Iterator[Row]:
    """Yield a file's rows. With a `text_field`, no other column is a hint. `jsonl` overrides the name's ending."""
    stream, counted = _Stream(file), 0
    for row in _Splitter(text_field, jsonl).rows(without_surrogates(name), name, stream):
        row.size, counted = stream.bytes_read - counted, stream.bytes_read
        yield row


class _Stream(io.RawIOBase):
    """Counts the bytes of any source. A read takes what a pipe has, but fills the buffer from a packed file."""

    def __init__(self, file: IO[bytes], *, is_packed: bool = False) -> None:
        self.file, self.bytes_read, self._is_packed = file, 0, is_packed
        self.can_seek = not is_packed and hasattr(file, "seekable") and file.seekable()
        self._read = file.read if self.can_seek else getattr(file, "read1", file.read)
        self._error: EOFError | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        while not self._error and size < len(buffer) and (self._is_packed or not size):
            try:
                data = self._read(len(buffer) - size)
            except EOFError as error:  # a compressed file was cut short, and what came before that is still good
                self._error = error
                break
            if not data:
                break
            buffer[size : size + len(data)] = data
            size += len(data)
        if self._error and not size:
            raise self._error
        self.bytes_read += size
        return size


class _Splitter(NamedTuple):
    """Splits a stream into rows, by its format."""

    text_field: str | None
    jsonl: bool
    depth: int = 0

    @property
    def field(self) -> str:
        return self.text_field or "text"

    def rows(self, source: str, name: str, stream: _Stream) -> Iterator[Row]:
        """Yield the rows, and an error that ends the file as a last row. `name` is a hint of the format."""
        try:
            if self.depth > MAX_NESTING:
                raise UnreadableError(TOO_DEEP)
            yield from self._rows(source, name, stream)
        except UnreadableError as error:
            yield Row(source=source, error=str(error))
        except Exception as error:  # parsers raise anything on a damaged file, and their messages may quote it
            cause = f"it is damaged, cut short or locked ({type(error).__name__})"
            yield Row(source=source, error=getattr(error, "strerror", None) or cause)

    def _rows(self, source: str, name: str, stream: _Stream) -> Iterator[Row]:
        file = io.BufferedReader(stream, _BUFFER_BYTES)
        head, suffix = file.peek(), PurePath(name).suffix.lower()
        form, start = files.format_of(name, head), head.decode(json.detect_encoding(head), "ignore")
        if form in ("zip", "parquet"):
            with _seekable(stream, file) as whole:
                if form == "parquet":
                    yield from self._parquet(source, whole)
                elif package := office.package_format(ZipFile(whole)):
                    whole.seek(0)
                    yield from self._document(source, name, whole, package)
                else:
                    yield from self._members(source, name, whole, form)
        elif form in files.ARCHIVES:
            yield from self._members(source, name, file, form)
        elif form == "mbox":
            for number, message in enumerate(mail.messages_in(iter(lambda: file.readline(MAX_BYTES), b"")), start=1):
                yield _whole(f"{source}:message {number}", "message.eml", message, "eml")
        elif self.jsonl or suffix in _JSON_LINES or (form == "text" and self._has_json_rows(suffix, start)):
            if opening := re.match(r"\s*(\[|\{\s*\n)", start[:1000]):  # an array, or objects over several lines
                text = io.TextIOWrapper(file, json.detect_encoding(head))
                yield from self._json_values(source, text, "item" if opening[1] == "[" else "")
            else:
                yield from self._json_lines(source, _lines(file, json.detect_encoding(head), "surrogateescape"))
        elif form == "text" and (suffix in (".csv", ".tsv") or self._starts_with_header(start)):
            lines, delimiters = _lines(file, encoding_of(head), "replace"), "\t" if suffix == ".tsv" else ",;\t|"
            yield from self._table(source, "csv", tables.csv_rows(lines, self.field, delimiters))
        else:
            yield from self._document(source, name, file, form)

    def _starts_with_header(self, start: str) -> bool:
        """Return whether the first line names the chosen field, as in a pipe or in the .txt files that Excel saves."""
        line = start[:10_000].partition("\n")[0]
        return bool(self.text_field) and column_of(self.field, re.split(r'[,;\t|"]', line)) is not None

    def _has_json_rows(self, suffix: str, start: str) -> bool:
        """JSON whose first object has no text is itself one text, since a model may have written it."""
        if self.text_field and (suffix == ".json" or (not suffix and start.lstrip().startswith(("[", "{")))):
            return True
        if suffix == ".json":
            with suppress(ijson.JSONError):
                for path, event, value in ijson.parse(start.encode()):
                    if path in ("", "item") and event in ("string", "end_map"):
                        return bool(event == "string")
                    if path in ("", "item") and event == "map_key" and column_key(value) in ("text", "token_ids"):
                        return True
        return False

    def _members(self, source: str, name: str, file: IO[bytes], form: str) -> Iterator[Row]:
        inner = self._replace(depth=self.depth + 1)
        for path, open_member in files.members_of(form, file):
            place = f"{source}/{without_surrogates(path)}" if path else source
            try:
                member = _Stream(open_member(), is_packed=True)
            except (RuntimeError, NotImplementedError):
                yield Row(source=place, error="it is locked or packed in a rare way; unpack it")
            else:
                yield from inner.rows(place, path or PurePath(name).stem, member)

    def _document(self, source: str, name: str, file: IO[bytes], form: str) -> Iterator[Row]:
        """Split a workbook into its rows, a deck into slides and a notebook into cells. Other files stay whole."""
        data, is_workbook = file.read(MAX_BYTES + 1), form in ("xlsx", "ods", "ole")
        has_sections = form in ("pptx", "odp", "ipynb")
        if is_workbook or has_sections:
            check_size("it is", len(data))
        sheets = sandbox.run(tables.read_sheets, data) if is_workbook else None
        if sheets is None and not has_sections:
            yield _whole(source, name, data, form)
            return
        for sheet, cells in (sheets or {}).items():
            yield from self._table(source, "xls" if form == "ole" else form, cells, sheet)
        if form == "ole":
            unread = "comments and text boxes: an old Excel file gives only its cells; save it as .xlsx"
            yield Row(source=f"{source}:other parts", format="xls", text="", unread=(unread,))
            return
        _, sections, rest = sandbox.run(files.read_sections, name, data, is_workbook)
        if not sections and not sheets:
            yield _whole(source, name, data, form)
            return
        for title, section in (sections | {"other parts": rest}).items():
            text, _, unread_parts = files.joined(form, section)
            if unread_parts or (is_passage(text) if section is rest else text):
                yield Row(source=f"{source}:{title}", format=form, text=text, unread=unread_parts)

    def _json_lines(self, source: str, lines: Iterator[str]) -> Iterator[Row]:
        for number, line in enumerate(lines, start=1):
            if line := line.strip(" \t\r\n\ufeff"):
                try:
                    yield self._record(f"{source}:{number}", msgspec.json.decode(line))
                except (msgspec.DecodeError, RecursionError) as error:
                    yield Row(source=f"{source}:{number}", error=f"expected a JSON object on each line: {error}")
                except UnicodeError:
                    yield Row(source=f"{source}:{number}", error="not UTF-8 text; save it as UTF-8")

    def _json_values(self, source: str, file: IO[str], prefix: str) -> Iterator[Row]:
        number = row_size = 0

        def as_utf8() -> Iterator[bytes]:
            nonlocal row_size
            while piece := file.read(2**16):
                row_size += len(piece)
                check_size("a row is", row_size)
                yield piece.encode()

        try:
            for value in ijson.items(ijson.from_iter(as_utf8()), prefix, use_float=True, multiple_values=True):
                number, row_size = number + 1, 0
                row = self._record(f"{source}:{number}", {self.field: value} if isinstance(value, str) else value)
                row.unread = self._other_texts(row.fields, row.hints)
                yield row
        except (ijson.JSONError, UnicodeError):
            yield Row(source=f"{source}:{number + 1}", error="not valid JSON in UTF-8, so the rest cannot be read")

    def _record(self, source: str, fields: Any) -> Row:
        """Make a row of a JSON object."""
        if not isinstance(fields, dict):
            return Row(source=source, error="expected a JSON object")
        row = Row(source=source, fields=fields)
        row.hints = {key: fields[key] for key in fields.keys() & (("id",) if self.text_field else _HINTS)}
        if self.text_field and not isinstance(row.hints.get("id"), str | int):
            row.hints = {}
        text = row.field(self.field)
        if isinstance(text, str):
            row.text = text
        elif text is not None:
            row.error = f"expected a string in `{self.field}`"
        elif row.hints.get("token_ids") is None:
            row.error = self._no_text(fields)
        return row

    def _no_text(self, names: Iterable[Any]) -> str:
        wanted = f"`{self.text_field}`" if self.text_field else "`text` or `token_ids`"
        listed = ", ".join(without_surrogates(str(name))[:40] for name in itertools.islice(names, 30))
        return f"expected {wanted}; name the field with --text-field. There are: {listed or 'none'}"

    def _parquet(self, source: str, file: IO[bytes]) -> Iterator[Row]:
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        names = table.schema_arrow.names
        column = column_of(self.field, names)
        if self.text_field and column is None:
            raise UnreadableError(self._no_text(names))
        batches = table.iter_batches(256, use_threads=False)
        for number, fields in enumerate((each for batch in batches for each in batch.to_pylist()), start=1):
            row = self._table_row(f"{source}:{number}", "parquet", fields, None if column is None else names[column])
            if not self.text_field and isinstance(fields.get("token_ids"), list):
                row.hints["token_ids"] = fields["token_ids"]
            yield row

    def _table(self, source: str, form: str, rows: Iterable[Cells | str], sheet: str | None = None) -> Iterator[Row]:
        """Rows are numbered as a spreadsheet shows them. Titles may stand above the header."""
        filled = ((number, cells) for number, cells in enumerate(rows, start=1) if any(cell != "" for cell in cells))
        if not (first := list(itertools.islice(filled, tables.ROWS_BEFORE_THE_HEADER))):
            return
        sound = [(number, cells) for number, cells in first if isinstance(cells, list)]
        header_number, header = tables.find_header(sound, self.text_field)
        column = column_of(self.field, header)
        if self.text_field and column is None:
            yield Row(source=f"{source}:{sheet}" if sheet else source, error=self._no_text(filter(None, header)))
            return
        if column is None and any(len(str(cell)) > 40 for cell in header):  # too long for a column's name
            header_number, header = 0, []
        names = tables.column_names(header)
        for number, cells in itertools.chain(first, filled):
            is_data = number > header_number
            letters = tables.column_letters(column) if column is not None and is_data else ""
            place = f"{source}:{sheet}!{letters}{number}" if sheet else f"{source}:{number}"
            if isinstance(cells, str):
                yield Row(source=place, error=cells)
            elif not is_data:
                if is_passage(title := "\n".join(map(str, cells))) and number != header_number:
                    yield Row(source=place, format=form, text=title)
            elif column is not None and not sheet and (any(cells[len(header) :]) or len(cells) <= column):
                yield Row(source=place, error=f"it has {len(cells)} cells, and the header has {len(header)}")
            elif cells != header:  # files that were joined repeat it
                own = names + [tables.column_letters(index) for index in range(len(names), len(cells))]
                fields = dict(zip(own, map(tables.as_typed, cells), strict=False))
                row = self._table_row(place, form, fields, None if column is None else names[column])
                row.fields = {"sheet": sheet} | fields if sheet else fields
                yield row

    def _table_row(self, source: str, form: str, fields: dict[str, Any], column: str | None) -> Row:
        """Without a column for the text, all cells that hold text are examined together."""
        row, value = Row(source=source, format=form, fields=fields), fields[column] if column else fields
        row.text = "\n\n".join(_strings(value))
        row.unread = self._other_texts(fields, ()) if column else ()
        if isinstance(row_id := fields.get("id"), str | int) and row_id != "":
            row.hints["id"] = row_id
        return row

    def _other_texts(self, fields: dict[str, Any], hints: Container[str]) -> tuple[str, ...]:
        """Unless the user chose a field, the others that hold a passage are unread parts."""
        return tuple(
            f"column {name}: it also holds text; choose one with --text-field"
            for name, value in (() if self.text_field else fields.items())
            if column_key(name) != "text" and name not in hints and is_passage("".join(_strings(value)))
        )


def _strings(value: Any) -> Iterator[str]:
    """Yield the strings in a value. They can be nested, as in a list of chat messages."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
    elif value and isinstance(value, str | bytes):
        yield value if isinstance(value, str) else value.decode(errors="replace")


def _whole(source: str, name: str, data: bytes, form: str) -> Row:
    return Row(
        source=source, format=form, file=files.File(name, data), fields=mail.fields_of(data) if form == "eml" else {}
    )


def _lines(file: IO[bytes], encoding: str, errors: str) -> Iterator[str]:
    text = io.TextIOWrapper(file, encoding, errors, newline="")
    for number, line in enumerate(iter(lambda: text.readline(MAX_BYTES + 1), ""), start=1):
        check_size(f"line {number} is", len(line))
        yield line.removeprefix("\ufeff")


@contextmanager
def _seekable(stream: _Stream, buffered: IO[bytes]) -> Iterator[IO[bytes]]:
    """Zip and Parquet files are read from their end, so a stream is first copied to a temporary file."""
    if stream.can_seek:
        stream.bytes_read = stream.file.seek(0, io.SEEK_END)
        stream.file.seek(0)
        yield stream.file
        return
    with tempfile.SpooledTemporaryFile(MAX_BYTES) as copy:
        shutil.copyfileobj(buffered, copy)
        copy.seek(0)
        yield copy
