"""The rows of cells in CSV files and workbooks."""

import csv
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from dandyroll_gateway.documents.parts import MAX_BYTES
from dandyroll_gateway.documents.worker import LimitError, allow

Cells = list[Any]

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200


def csv_rows(lines: Iterator[str], text_field: str, *, tabs: bool) -> Iterator[Cells | str]:
    """Each row's cells, or what is wrong with it. After a stray quote, reading goes on with the next line."""
    csv.field_size_limit(MAX_BYTES)
    waiting = deque(itertools.islice(lines, _SAMPLE_LINES))
    if waiting and (declared := re.fullmatch(r'"?sep=(.)"?\s*', waiting[0])):  # Excel's own hint
        waiting.popleft()
        delimiter = declared[1]
    else:
        delimiter = max("\t" if tabs else _DELIMITERS, key=lambda each: _fit(waiting, each, text_field))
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
    """Whether this delimiter gives the text's column a header, and how many rows it splits evenly."""
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return any(text_field in map(column_key, row) for row in rows[:30]), max(widths.values(), default=0)


def column_key(name: Any) -> str:
    """Column names match whatever their case and padding."""
    return str(name).strip().casefold()


def column_letters(index: int) -> str:
    """As a spreadsheet names the column: A to Z, then AA."""
    return (column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def read_sheets(_: str, data: bytes) -> dict[str, list[Cells]] | None:
    """Each sheet's rows, from cell A1 and hidden ones too. None if the file is no workbook that can be opened."""
    from python_calamine import CalamineError, CalamineWorkbook, PasswordError, SheetTypeEnum

    allow(10 * len(data) / 10**6)
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ != SheetTypeEnum.ChartSheet]
        return {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except PasswordError:
        raise LimitError("it is locked; save it without a password") from None
    except CalamineError:
        return None
