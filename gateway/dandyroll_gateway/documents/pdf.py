"""PDF: each page's text, and every object that the file refers to, such as form fields, notes and attachments."""

import io
import logging
from collections.abc import Iterator
from typing import Any

from pypdf import PageObject, PdfReader
from pypdf.errors import DependencyError, LimitReachedError
from pypdf.generic import ArrayObject, ByteStringObject, DictionaryObject, StreamObject, TextStringObject

from dandyroll_gateway.documents.markup import DRAWN
from dandyroll_gateway.documents.parts import OCR, Account, PartError, may_show_text
from dandyroll_gateway.documents.worker import LimitError, allow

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


def read_pdf(account: Account, data: bytes) -> None:
    allow(5 * len(data) / 10**6)
    reader = PdfReader(io.BytesIO(data))
    if len(reader.pages) > MAX_PAGES:
        raise LimitError(f"it has more than {MAX_PAGES:,} pages; split it")
    objects, texts = _Objects(account), list[str]()
    logging.getLogger("pypdf").addHandler(damage := _Damage())
    try:
        for number, page in enumerate(reader.pages, start=1):
            with account.part(f"page {number}"):
                damage.seen = False
                objects.read_page(page, texts)
                if damage.seen:
                    raise PartError("it is damaged; print the file to a new PDF")
        if reader.pages:
            objects.read(reader.trailer, reader.pages[0], "")
    finally:
        logging.getLogger("pypdf").removeHandler(damage)
        account.text("\n".join(texts))
        account.text("\n\n".join(objects.texts))
    for aside in objects.asides:
        account.aside(aside)
    for name, content in objects.files:
        account.file(name or "an attached file", name, content)


class _Damage(logging.Handler):
    """Where pypdf cannot unpack a stream or follow a form, it warns and returns the rest."""

    seen = False

    def emit(self, record: logging.LogRecord) -> None:
        self.seen |= record.name in ("pypdf.filters", "pypdf._page")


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


class _Objects:
    """Visits each object once."""

    def __init__(self, account: Account) -> None:
        self.texts: dict[str, None] = {}
        self.asides: dict[str, None] = {}
        self.files: list[tuple[str, bytes]] = []
        self._account = account
        self._seen: dict[int, Any] = {}
        self._pictures: list[StreamObject] = []

    def read_page(self, page: PageObject, texts: list[str]) -> None:
        contents, drawing = page.get_contents(), _Drawing()
        self._account.count_markup(0 if contents is None else len(contents.get_data()), _SECONDS_A_MEGABYTE)
        allow(0.2)
        texts.append(text := page.extract_text(visitor_operand_before=drawing.visit).strip("\n"))
        self._pictures = []
        self.read({key: value for key, value in page.items() if key != "/Contents"}, page, _squeezed(text))
        length = len(text.strip())
        covered = drawing.area >= abs(page.mediabox.width * page.mediabox.height) / 4
        if length < _LITTLE_TEXT and (covered or (drawing.area and not length)):
            raise PartError(f"it is a picture; {OCR}")
        if drawing.shown > 3 * len(text) + _LITTLE_TEXT:
            raise PartError(f"its fonts do not say which letters they show; {OCR}")
        if drawing.curves > _CURVES_OF_A_PASSAGE:
            raise PartError(DRAWN)
        if not drawing.has_ocr_layer and (drawing.inline_bytes > 10_000 or any(map(_may_show_text, self._pictures))):
            raise PartError(f"it has a picture that may show text; {OCR}")

    def read(self, root: Any, page: PageObject, page_text: str) -> None:
        for key, value in self._under(root):
            if isinstance(value, TextStringObject):
                (self.texts if key in _TEXT_KEYS else self.asides)[str(value)] = None
            elif isinstance(value, ByteStringObject) and key == "/V":
                self.files.append(("a form field", bytes(value)))
            elif isinstance(value, StreamObject):
                self._stream(key, value, page, page_text)

    def _stream(self, key: str, stream: StreamObject, page: PageObject, page_text: str) -> None:
        if stream.get("/Subtype") == "/Image":
            self._pictures.append(stream)
            return
        self._account.count_unpacked(len(data := stream.get_data()))
        if "/BBox" in stream:  # a form, a pattern, or the appearance of a note
            self._account.count_markup(len(data), 2 * _SECONDS_A_MEGABYTE)
            if b"BT" in data and _squeezed(text := page.extract_xform_text(stream)) not in page_text:  # type: ignore[arg-type]
                self.texts[text] = None
        else:
            self.files.append((key if key[:1] != "/" else f"its {key[1:]} data", data))

    def _under(self, root: Any) -> Iterator[tuple[str, Any]]:
        """Each value that `root` leads to, short of other pages, with its key. An attachment has its name as key."""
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
