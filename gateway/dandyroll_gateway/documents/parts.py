"""The account that every reader keeps of a file: the text of each part, or why that part was not read.

A reader visits all parts of its container. It may pass over one only if it knows that its kind holds no text.
Everything else goes to `Account.file`, where a format that nobody knows, or any error, makes the part unread.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import chardetng_py
import webencodings

from dandyroll_gateway.documents.worker import LimitError, allow

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES, MAX_MARKUP_BYTES, MAX_UNPACKED_BYTES = 50 * 10**6, 20 * 10**6, 250 * 10**6
"""Of a file; of its markup, and of its text; of all its parts once unpacked."""
MAX_PARTS, MAX_NESTING = 10_000, 8

SHORTEST_ASIDE = 100
_LONG_ASIDE = 1000
_RUNNING_TEXT = re.compile(r"(?<![^\W\d_])(?:[^\W\d_]{1,20}[\W_]{1,3}){12}|[^\W\d_\x00-\x7f]{12}")
_URL = re.compile(r"(?:https?|file|mailto):\S*")
OCR = "run OCR on it first"


class PartError(Exception):
    """Says why a part cannot be read and what to do, without quoting it."""


@dataclass
class Section:
    """A slide or a notebook's cell. The one without a name has the rest of the file."""

    texts: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)


class Account:
    def __init__(self, read: Callable[["Account", str, bytes, str | None], str], *, cells: bool = True) -> None:
        """`read` reads a file of any format into an account. Without `cells`, a workbook's cells are left out."""
        self.sections = {"": Section()}
        self._read, self._cells, self._section = read, cells, self.sections[""]
        self._path: list[str] = []
        self._depth = self._parts = self._unpacked = self._markup = self._characters = 0

    @property
    def wants_cells(self) -> bool:
        return self._cells or self._depth > 1

    def text(self, text: str) -> None:
        if text.strip():
            self._characters += len(text)
            check_size(self._characters, MAX_MARKUP_BYTES, "its text is")
            self._section.texts.append(text.encode(errors="replace").decode())  # JSON and PDF can hold lone surrogates

    def aside(self, value: str) -> None:
        """Add a value that is seldom text, such as an attribute or a header, if it could be a passage."""
        if is_passage(value):
            self.text(value)

    def unread(self, cause: str) -> None:
        self._section.unread.append(": ".join([*filter(None, self._path), cause]))

    def start_section(self, name: str) -> None:
        """Only the outermost file has sections."""
        if self._depth == 1:
            self._section = self.sections.setdefault(name, Section())

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Name the part that the block reads. If that fails, the part is unread and the reader goes on."""
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise LimitError(f"it has more than {MAX_PARTS:,} parts; split it")
        allow(0.01)
        self._path.append(name[-100:].encode(errors="replace").decode())
        try:
            yield
        except (LimitError, MemoryError):
            raise
        except PartError as error:
            self.unread(str(error))
        except Exception as error:  # parsers raise anything on a damaged file, and their messages may quote it
            self.unread(f"it is damaged, locked, or not what its name says ({type(error).__name__})")
        finally:
            self._path.pop()

    def file(self, label: str, name: str, data: bytes, charset: str | None = None) -> str:
        """Read a file of any format, as the part `label`. Returns the format."""
        with self.part(label):
            if self._depth >= MAX_NESTING:
                raise PartError(f"it lies more than {MAX_NESTING} files deep; unpack it")
            self._depth += 1
            try:
                return self._read(self, name, data, charset)
            finally:
                self._depth -= 1
        return "text"

    def count_unpacked(self, size: int) -> None:
        self._unpacked += size
        check_size(self._unpacked, MAX_UNPACKED_BYTES, "unpacked, it is")
        allow(size / 10**6)

    def count_markup(self, size: int, seconds_a_megabyte: float = 3) -> None:
        self._markup += size
        check_size(self._markup, MAX_MARKUP_BYTES, "unpacked, its markup is")
        allow(seconds_a_megabyte * size / 10**6)

    def picture(self, data: bytes) -> None:
        from PIL import Image, ImageSequence

        if any(map(may_show_text, ImageSequence.Iterator(Image.open(io.BytesIO(data))))):
            self.unread(f"it is a picture that may show text; {OCR}")


def check_size(size: int, limit: int, subject: str) -> None:
    if size > limit:
        raise LimitError(f"{subject} larger than {limit // 10**6} MB; split it")


def is_passage(value: str) -> bool:
    if len(value) < SHORTEST_ASIDE or _URL.fullmatch(value):
        return False
    return len(value) >= _LONG_ASIDE or bool(_RUNNING_TEXT.search(value))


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
    """UTF-8 keeps its BOM and line ends, so that a place in the text is a place in the file."""
    text = data.decode(encoding_of(data, charset), "replace")
    if "\0" in text:
        raise PartError("it is not text, nor any format that Dandyroll reads; save it as text or PDF")
    return text
