"""What there is to examine in files, folders and standard input."""

import errno
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple

import msgspec

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.attribution.documents import MAX_BYTES, File
from dandyroll_gateway.attribution.question import Question

STANDARD_INPUT = Path("-")
_decode = msgspec.json.Decoder(Question, strict=False).decode


class Row(NamedTuple):
    """A line of JSON Lines. It is parsed where it is examined, which may be in another process."""

    json: bytes

    def question(self) -> Question:
        try:
            return _decode(self.json.decode())
        except (msgspec.DecodeError, RecursionError) as error:
            raise DetectionError(f"expected a JSON object on each line: {error}") from None
        except UnicodeDecodeError:
            raise DetectionError("not UTF-8 text; save it as UTF-8") from None


class Input(NamedTuple):
    source: str
    size: int
    """In bytes, for showing progress."""
    content: bytes | Row | str
    """A whole file, a row, or what is wrong."""

    def opened(self) -> tuple[Question, File | None]:
        if isinstance(self.content, str):
            raise DetectionError(self.content)
        if isinstance(self.content, Row):
            return self.content.question(), None
        return Question(), File(self.source, self.content)


def files_under(paths: Iterable[Path]) -> list[Path]:
    """Hidden files and folders inside a folder are left out."""

    def inside(folder: Path) -> list[Path]:
        found = (path for path in folder.rglob("*") if path.is_file())
        return sorted(path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts))

    return [file for path in paths for file in (inside(path) if path != STANDARD_INPUT and path.is_dir() else [path])]


def read_inputs(files: Iterable[Path], *, jsonl: bool) -> Iterator[Input]:
    for path in files:
        source = str(path).encode(errors="replace").decode()
        try:
            if path == STANDARD_INPUT and not sys.stdin:
                raise OSError(errno.EBADF, "standard input is closed")
            with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as file:
                yield from inputs_in(source, file, jsonl=jsonl)
        except OSError as error:
            yield Input(source, 0, error.strerror or "cannot be read")


def has_rows(name: str) -> bool:
    return PurePath(name).suffix.lower() in (".jsonl", ".ndjson")


def inputs_in(source: str, file: BinaryIO, *, jsonl: bool = False) -> Iterator[Input]:
    if jsonl or has_rows(source):
        yield from _rows(source, file)
    else:
        data = file.read(MAX_BYTES + 1)
        yield Input(source, len(data), data)


def _rows(source: str, file: BinaryIO) -> Iterator[Input]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES + 1), b""), start=1):
        row = line.strip(b" \t\r\n\xef\xbb\xbf")
        if number == 1 and (row.startswith(b"[") or b"\0" in row):
            cause = "in UTF-8" if b"\0" in row else "not an array; `jq -c '.[]'` converts it"
            yield Input(source, 0, f"expected one JSON object a line, {cause}")
            return
        if len(line) > MAX_BYTES:
            yield Input(f"{source}:{number}", len(line), f"larger than {MAX_BYTES // 10**6} MB; split it")
            return
        if row:
            yield Input(f"{source}:{number}", len(line), Row(row))
