"""PDF: each page's text, and every object that the file refers to, such as form fields, notes and attachments."""

import io
import logging
from collections.abc import Iterator
from typing import Any

from pypdf import PageObject, PdfReader
from pypdf.errors import DependencyError, LimitReachedError
from pypdf.generic import ArrayObject, ByteStringObject, DictionaryObject, StreamObject, TextStringObject

from dandyroll_gateway.documents import LimitError, UnreadableError
from dandyroll_gateway.documents.html import DRAWN
from dandyroll_gateway.documents.parts import OCR, Extraction, may_show_text
from dandyroll_gateway.documents.sandbox import allow

MAX_PAGES = 1000

_SECONDS_A_MEGABYTE = 20
_LITTLE_TEXT = 200
"""Characters. A scan can have this much real text: a page number, a header or a stamp."""
_CURVES_OF_A_PASSAGE = 4000
_TEXT_KEYS = ("/V", "/Contents")
"""A form field's value and a note's text."""
_NO_TEXT_KEYS = {
    "/Font", "/ColorSpace", "/Shading", "/ExtGState", "/Function", "/OutputIntents", "/DestOutputProfile", "/Group",
    "/SMask", "/Mask", "/Thumb", "/DecodeParms", "/DSS", "/URI", "/CS",
}  # fmt: skip
"""Fonts, colours, masks, previews, certificates and links."""


def read_pdf(extraction: Extraction, data: bytes) -> None:
    allow(5 * len(data) / 10**6)
    reader, content = PdfReader(io.BytesIO(data)), _Content(extraction)
    if len(reader.pages) > MAX_PAGES:
        raise LimitError(f"it has more than {MAX_PAGES:,} pages; split it")
    try:
        for number, page in enumerate(reader.pages, start=1):
            with extraction.part(f"page {number}"):
                content.read_page(page)
        if reader.pages:
            content.read_objects(reader.trailer, reader.pages[0], "")
    finally:
        extraction.add_text("\n".join(content.pages))
        extraction.add_text("\n\n".join(content.notes))
    extraction.add_if_passage(*content.strings)
    for name, attached in content.files:
        extraction.add_file(name or "an attached file", name, attached)


class _Damage(logging.Handler):
    """Notices the warning that pypdf gives where it cannot unpack a stream or follow a form, and returns the rest."""

    seen = False

    def emit(self, record: logging.LogRecord) -> None:
        self.seen |= record.name in ("pypdf.filters", "pypdf._page")


logging.getLogger("pypdf").addHandler(_damage := _Damage())


class _Drawing:
    """Counts what a page draws besides the text that comes out of it."""

    def __init__(self) -> None:
        self.shown = self.curves = self.inline_bytes = 0
        self.area = 0.0
        self.has_ocr_layer = False

    def visit(self, operator: bytes, operands: Any, matrix: list[float], _: Any) -> None:
        if operator in (b"Tj", b"TJ", b"'", b'"') and operands:
            strings = operands[-1] if isinstance(operands[-1], list) else operands[-1:]
            self.shown += sum(len(each) for each in strings if isinstance(each, str | bytes))
        elif operator in (b"c", b"v", b"y"):
            self.curves += 1
        elif operator == b"Tr":
            self.has_ocr_layer |= operands == [3]  # invisible print
        elif operator in (b"Do", b"INLINE IMAGE"):
            self.area += abs(matrix[0] * matrix[3] - matrix[1] * matrix[2])
            self.inline_bytes += len(operands["data"]) if operator != b"Do" else 0


class _Content:
    """Collects a PDF's pages, the text of its fields and notes, its other strings, and its embedded files."""

    def __init__(self, extraction: Extraction) -> None:
        self.pages: list[str] = []
        self.notes: dict[str, None] = {}
        self.strings: dict[str, None] = {}
        self.files: list[tuple[str, bytes]] = []
        self._extraction = extraction
        self._seen: dict[int, Any] = {}

    def read_page(self, page: PageObject) -> None:
        """Collect the page's content. Then raise UnreadableError if it may show more text than came out."""
        _damage.seen = False
        contents, drawing = page.get_contents(), _Drawing()
        self._extraction.count_markup(0 if contents is None else len(contents.get_data()), _SECONDS_A_MEGABYTE)
        allow(0.2)
        self.pages.append(text := page.extract_text(visitor_operand_before=drawing.visit).strip("\n"))
        others = {key: value for key, value in page.items() if key != "/Contents"}
        pictures = self.read_objects(others, page, _squeezed(text))
        length = len(text.strip())
        covered = drawing.area >= abs(page.mediabox.width * page.mediabox.height) / 4
        if length < _LITTLE_TEXT and (covered or (drawing.area and not length)):
            raise UnreadableError(f"it is a picture; {OCR}")
        if drawing.shown > 3 * len(text) + _LITTLE_TEXT:
            raise UnreadableError(f"its fonts do not say which letters they show; {OCR}")
        if drawing.curves > _CURVES_OF_A_PASSAGE:
            raise UnreadableError(DRAWN)
        if not drawing.has_ocr_layer and (drawing.inline_bytes > 10_000 or any(map(_may_show_text, pictures))):
            raise UnreadableError(f"it has a picture that may show text; {OCR}")
        if _damage.seen:
            raise UnreadableError("it is damaged; print the file to a new PDF")

    def read_objects(self, root: Any, page: PageObject, page_text: str) -> list[StreamObject]:
        """Collect what `root` refers to, except text that `page_text` has already. Return the pictures."""
        pictures = []
        for key, value in self._under(root):
            if isinstance(value, TextStringObject):
                (self.notes if key in _TEXT_KEYS else self.strings)[str(value)] = None
            elif isinstance(value, ByteStringObject) and key == "/V":
                self.files.append(("a form field", bytes(value)))
            elif isinstance(value, StreamObject) and value.get("/Subtype") == "/Image":
                pictures.append(value)
            elif isinstance(value, StreamObject):
                self._extraction.count_unpacked(len(data := value.get_data()))
                if "/BBox" not in value:
                    self.files.append((key if key[:1] != "/" else f"its {key[1:]} data", data))
                    continue
                # A form, a pattern, or the appearance of a note.
                self._extraction.count_markup(len(data), 2 * _SECONDS_A_MEGABYTE)
                if b"BT" in data and _squeezed(text := page.extract_xform_text(value)) not in page_text:  # type: ignore[arg-type]
                    self.notes[text] = None
        return pictures

    def _under(self, root: Any) -> Iterator[tuple[str, Any]]:
        """Yield each new value under `root` with its key, but no other page. An attachment has its name as key."""
        stack = [("", root)]
        while stack:
            key, value = stack.pop()
            value = value.get_object() if hasattr(value, "get_object") else value
            if not isinstance(value, dict | ArrayObject):
                yield key, value
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                allow(0.001)
                if isinstance(value, ArrayObject):
                    stack += [(key, each) for each in reversed(value)]
                elif isinstance(value, DictionaryObject) and "/EF" in value:
                    name = str(value["/UF"] if "/UF" in value else value.get("/F", "")).lstrip("/")
                    stack += [(name, each) for each in value["/EF"].values()]  # type: ignore[attr-defined]
                    stack.append(("/Desc", value.get("/Desc")))
                elif value is root or value.get("/Type") not in ("/Page", "/Pages", "/Font", "/Sig"):
                    yield key, value
                    stack += [item for item in reversed(value.items()) if item[0] not in _NO_TEXT_KEYS]


def _may_show_text(picture: StreamObject) -> bool:
    allow(int(picture["/Width"]) * int(picture["/Height"]) / 10**6)  # type: ignore[call-overload]
    try:
        image = picture.decode_as_image()
    except (DependencyError, LimitReachedError, NotImplementedError):  # JBIG2, for one, which scanners use
        return True
    finally:
        picture.decoded_self = None  # pypdf would keep every picture unpacked
    return image is None or may_show_text(image)


def _squeezed(text: str) -> str:
    return "".join(text.split())
