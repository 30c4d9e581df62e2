"""Tables as rows of cells: CSV in any dialect, the sheets of a workbook, and where a table's header is."""

import csv
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from dandyroll_gateway.documents import UnreadableError
from dandyroll_gateway.documents.parts import MAX_BYTES
from dandyroll_gateway.documents.sandbox import allow

Cells = list[Any]

ROWS_BEFORE_THE_HEADER = 30


def csv_rows(lines: Iterator[str], text_field: str, delimiters: str) -> Iterator[Cells | str]:
    """Yield each row's cells, or what is wrong with it. After a stray quote, reading goes on with the next line."""
    csv.field_size_limit(MAX_BYTES)
    waiting = deque(itertools.islice(lines, 200))
    if waiting and (declared := re.fullmatch(r'"?sep=(.)"?\s*', waiting[0])):  # Excel's own hint
        waiting.popleft()
        delimiter = declared[1]
    else:
        delimiter = max(delimiters, key=lambda each: _fit(waiting, each, text_field))
    used: list[str] = []

    def feed() -> Iterator[str]:
        while line := waiting.popleft() if waiting else next(lines, ""):
            used.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=True):
                used.clear()
                yield cells
            return
        except csv.Error:
            waiting.extendleft(reversed(used[1:]))
            # Programs that write tab-separated files seldom quote, so a quote there is part of the text.
            yield used[0].rstrip("\r\n").split("\t") if delimiter == "\t" else "a quote is not closed, or not doubled"
            used.clear()


def _fit(lines: Iterable[str], delimiter: str, text_field: str) -> tuple[bool, int]:
    """Return whether this delimiter gives the text's column a header, and how many rows it splits evenly."""
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    widths = Counter(len(row) for row in rows if len(row) > 1)
    has_header = any(column_of(text_field, row) is not None for row in rows[:ROWS_BEFORE_THE_HEADER])
    return has_header, max(widths.values(), default=0)


def read_sheets(data: bytes) -> dict[str, list[Cells]] | None:
    """Return each sheet's rows from cell A1, hidden sheets too, or None if this is no workbook that can be opened."""
    from python_calamine import CalamineError, CalamineWorkbook, PasswordError, SheetTypeEnum

    allow(10 * len(data) / 10**6)
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ != SheetTypeEnum.ChartSheet]
        return {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except PasswordError:
        raise UnreadableError("it is locked; save it without a password") from None
    except CalamineError:
        return None


def find_header(rows: list[tuple[int, Cells]], text_field: str | None) -> tuple[int, Cells]:
    """Return the numbered row that names the text's column, or else the first that is about as wide as any."""
    widths = [sum(cell != "" for cell in cells) for _, cells in rows]
    wide = next((at for at, width in enumerate(widths) if width >= max(2, max(widths) - 1)), None)
    # Below the header, a cell can say "text" by chance.
    searched = rows if text_field or wide is None else rows[: wide + 1]
    named = (row for row in searched if column_of(text_field or "text", row[1]) is not None)
    return next(named, rows[wide or 0] if rows else (0, []))


def column_of(name: str, header: Iterable[Any]) -> int | None:
    """Return the index of the column with this name."""
    return next((index for index, cell in enumerate(header) if column_key(cell) == column_key(name)), None)


def column_key(name: Any) -> str:
    """Column names match whatever their case and padding."""
    return str(name).strip().casefold()


def column_names(header: Cells) -> list[str]:
    """Return a distinct name for each column. One whose header is empty or repeated gets its letters."""
    names: dict[str, None] = {}
    for index, cell in enumerate(header):
        name, letters = str(as_typed(cell)).strip(), column_letters(index)
        names[f"{name} ({letters})" if name in names else name or f"({letters})"] = None
    return list(names)


def column_letters(index: int) -> str:
    """Name a column as a spreadsheet does: A to Z, then AA."""
    return (column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def as_typed(cell: Any) -> Any:
    """Return a cell as it was typed, since a workbook stores 17 as 17.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
