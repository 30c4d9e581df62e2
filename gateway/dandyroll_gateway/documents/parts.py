"""What every format's reader shares: the `Extraction` that it fills, and the tests of what may be text.

A reader visits all parts of its container. It may skip one only if it knows that its kind holds no text. Everything
else goes to `Extraction.add_file`, where an unknown format, or any error, makes the part unread.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import chardetng_py
import webencodings

from dandyroll_gateway.documents import LimitError, UnreadableError
from dandyroll_gateway.documents.sandbox import allow

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES, MAX_MARKUP_BYTES, MAX_UNPACKED_BYTES = 50 * 10**6, 20 * 10**6, 250 * 10**6
"""The limits on a file; on its markup, and also on its text; and on all its parts once unpacked."""
MAX_PARTS, MAX_NESTING = 10_000, 8
SHORTEST_PASSAGE = 100

OCR = "run OCR on it first"
TOO_DEEP = f"it lies more than {MAX_NESTING} files deep; unpack it"

_RUNNING_TEXT = re.compile(r"(?<![^\W\d_])(?:[^\W\d_]{1,20}[\W_]{1,3}){12}|[^\W\d_\x00-\x7f]{12}")
"""Twelve words in a row, or twelve letters of a script that may have no spaces."""
_URL = re.compile(r"(?:https?|file|mailto):\S*")


class Section(NamedTuple):
    """A slide, a notebook's cell, or the rest of the file."""

    texts: list[str]
    unread: list[str]


class Extraction:
    """Collects the text of each part of one file, or why that part was not read, and enforces the limits."""

    def __init__(self, read: Callable[["Extraction", str, bytes, str | None], str], *, skips_cells: bool) -> None:
        """`read` reads a file of any format. `skips_cells` is for a workbook whose cells are read as rows."""
        self.sections = {"": Section([], [])}
        """The sections by name. The rest of the file has the empty name."""
        self._read, self._skips_cells, self._section = read, skips_cells, self.sections[""]
        self._path: list[str] = []
        self._depth = self._parts = 0
        self._sizes = Counter[str]()

    @property
    def skips_cells(self) -> bool:
        return self._skips_cells and self._depth == 1

    def start_section(self, name: str) -> None:
        """Only the outermost file has sections."""
        if self._depth == 1:
            self._section = self.sections.setdefault(name, Section([], []))

    def add_text(self, text: str) -> None:
        if text.strip():
            self._count("its text is", len(text), MAX_MARKUP_BYTES)
            self._section.texts.append(without_surrogates(text))

    def add_if_passage(self, *values: str) -> None:
        """Add values that are seldom text, such as attributes or headers, where they could be a passage."""
        for value in filter(is_passage, values):
            self.add_text(value)

    def add_file(self, label: str, name: str, data: bytes, charset: str | None = None) -> str:
        """Read a file of any format, as the part `label`. Return its format, for which `name` is a hint."""
        with self.part(label):
            if self._depth >= MAX_NESTING:
                raise UnreadableError(TOO_DEEP)
            self._depth += 1
            try:
                return self._read(self, name, data, charset)
            finally:
                self._depth -= 1
        return "text"

    def mark_unread(self, cause: str) -> None:
        self._section.unread.append(": ".join([*filter(None, self._path), cause]))

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Name the part that the block reads. If that fails, the part is unread and the reader goes on."""
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise LimitError(f"it has more than {MAX_PARTS:,} parts; split it")
        allow(0.01)
        self._path.append(without_surrogates(name[-100:]))
        try:
            yield
        except (LimitError, MemoryError):
            raise
        except UnreadableError as error:
            self.mark_unread(str(error))
        except Exception as error:  # parsers raise anything on a damaged file, and their messages may quote it
            self.mark_unread(f"it is damaged, locked, or not what its name says ({type(error).__name__})")
        finally:
            self._path.pop()

    def count_unpacked(self, size: int) -> None:
        self._count("unpacked, it is", size, MAX_UNPACKED_BYTES)
        allow(size / 10**6)

    def count_markup(self, size: int, seconds_a_megabyte: float = 3) -> None:
        self._count("unpacked, its markup is", size, MAX_MARKUP_BYTES)
        allow(seconds_a_megabyte * size / 10**6)

    def _count(self, subject: str, size: int, limit: int) -> None:
        self._sizes[subject] += size
        check_size(subject, self._sizes[subject], limit)


def check_size(subject: str, size: int, limit: int = MAX_BYTES, error: type[Exception] = LimitError) -> None:
    if size > limit:
        raise error(f"{subject} larger than {limit // 10**6} MB; split it")


def without_surrogates(text: str) -> str:
    """JSON, PDF and file names can hold lone surrogates, which no output can encode."""
    return text.encode(errors="replace").decode()


def is_passage(value: str) -> bool:
    """Return whether a value could be text that a model wrote: it is very long, or it has running text."""
    if len(value) < SHORTEST_PASSAGE or _URL.fullmatch(value):
        return False
    return len(value) >= 1000 or bool(_RUNNING_TEXT.search(value))


def may_show_text(image: "Image") -> bool:
    """Lines of print cross many sharp edges. A picture with few such rows or columns, like a logo, shows no passage."""
    from PIL import Image, ImageChops, ImageOps

    allow(0.1 + image.width * image.height / 10**7)
    if image.width * image.height > 40 * 10**6 and image.format != "JPEG":  # too large to decode within the limit
        return True
    image.draft("L", (1600, 1600))
    layers = [image.convert("L")]
    if image.has_transparency_data:  # print can be all in the alpha channel
        layers.append(image.convert("LA").getchannel("A"))
    for layer in layers:
        layer.thumbnail((2400, 2400))
        for grey in (upright := ImageOps.autocontrast(layer), upright.transpose(Image.Transpose.TRANSPOSE)):
            edges = ImageChops.subtract(grey, ImageChops.offset(grey, 2, 0)).point(lambda step: 255 * (step > 32))
            starts = ImageChops.subtract(edges, ImageChops.offset(edges, 1, 0)).tobytes()
            if sum(starts.count(255, at, at + grey.width) >= 30 for at in range(0, len(starts), grey.width)) >= 40:
                return True
    return False


def encoding_of(data: bytes, charset: str | None = None) -> str:
    """Python's name for the encoding that a browser would use. `data` may be only the start of a file."""
    if b"\0" in data[:4096]:
        from charset_normalizer import from_bytes

        wide = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
        if match := from_bytes(data[: 4 * min(len(data) // 4, 10**5)], cp_isolation=wide).best():
            return match.encoding
    if not (charset and (known := webencodings.lookup(charset)) and known.name != "replacement"):
        detector = chardetng_py.EncodingDetector()
        detector.feed(data, last=False)
        charset = str(detector.guess(tld=None, allow_utf8=True))
    encoding = webencodings.decode(data[:3], webencodings.lookup(charset) or "windows-874")[1]  # a BOM comes first
    return str(encoding.codec_info.name)


def decode(data: bytes, charset: str | None = None) -> str:
    """Decode as a browser would. A BOM and line ends stay, so that a place in the text is a place in the file."""
    text = data.decode(encoding_of(data, charset), "replace")
    if "\0" in text:
        raise UnreadableError("it is not text, nor any format that Dandyroll reads; save it as text or PDF")
    return text
