"""Zip files of XML: Word, PowerPoint, Excel, OpenDocument and EPUB.

Every member is read, whatever refers to it, and so is the text of every element, whatever its name. Knowing a format
only adds its layout. The XML is streamed, so memory does not grow with the number of elements.
"""

import base64
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile, ZipInfo

from dandyroll_gateway.documents.html import BULLET, DRAWN, LONGEST_PATHS, NO_TEXT_ATTRIBUTES, Markdown, read_data_url
from dandyroll_gateway.documents.parts import MAX_MARKUP_BYTES, SHORTEST_PASSAGE, Extraction, is_passage

_FOLDERS = {"word": "docx", "ppt": "pptx", "xl": "xlsx"}
_MEDIA_TYPES = {b"opendocument.text": "odt", b"presentation": "odp", b"spreadsheet": "ods", b"epub": "epub"}
_XML = (".xml", ".rels", ".vml", ".rdf", ".opf", ".ncx")
_BODY = re.compile(r"word/document\d*\.xml|content\.xml")
_NO_TEXT = re.compile(r"mimetype|layout-cache|.*\.(?:odttf|fntdata|css)|.*/printerSettings\d*\.bin")
_THUMBNAIL = re.compile(r"(?:docProps|Thumbnails)/thumbnail\.\w+")
_LARGEST_THUMBNAIL = 200_000
_BOILERPLATE = re.compile(r"docProps/|ppt/\w+(?:Master|Layout)s/|(?:meta|settings)\.xml|.*\.(?:opf|ncx|rdf)$")
"""Members with properties and placeholders, which count only where they hold a passage."""
_CELLS = re.compile(rb"<(sheetData|sst|table:table-row)\b[^>]*(?<!/)>.*?(?:</\1>|\Z)", re.DOTALL)
_HEADING = re.compile(r"heading ?([1-6])", re.IGNORECASE)

_PARAGRAPHS = {"p", "h", "si", "is", "comment"}
_OFF = ("0", "false", "off")


def package_format(archive: ZipFile) -> str | None:
    """Return the format of an office file or book, or None for a plain zip file."""
    names = set(archive.namelist())
    if "[Content_Types].xml" in names:
        return next((_FOLDERS[top] for name in sorted(names) if (top := name.partition("/")[0]) in _FOLDERS), None)
    if "mimetype" not in names:
        return None
    with archive.open("mimetype") as file:
        media_type = file.read(100)
    return next((form for mark, form in _MEDIA_TYPES.items() if mark in media_type), None)


def read_package(extraction: Extraction, archive: ZipFile, form: str) -> None:
    members = [member for member in archive.infolist() if not member.is_dir()]
    extraction.count_unpacked(sum(member.file_size for member in members))
    styles, slides = _WordStyles(archive), dict(_slides(archive)) if form == "pptx" else {}
    on_slides = set().union(*slides.values())
    rest = [member for member in members if member not in on_slides]
    rest.sort(key=lambda member: not _BODY.fullmatch(member.filename))
    for section, own in (slides | {"": rest}).items():
        extraction.start_section(section)
        for member in own:
            name = member.filename
            if _NO_TEXT.fullmatch(name) or (_THUMBNAIL.fullmatch(name) and member.file_size <= _LARGEST_THUMBNAIL):
                continue
            with extraction.part(name):
                data = archive.read(member)
                if not name.lower().endswith(_XML):
                    extraction.add_file("", name, data)
                elif data:
                    data = _CELLS.sub(_notes_only, data) if extraction.skips_cells else data
                    read_xml(extraction, data, form, styles, boilerplate=bool(_BOILERPLATE.match(name)))


def read_xml(
    extraction: Extraction, data: bytes, form: str, styles: "_WordStyles | None" = None, *, boilerplate: bool = False
) -> None:
    extraction.count_markup(len(data))
    reader, parser = _Reader(extraction, form, styles or _WordStyles(None), boilerplate), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = reader.start, reader.end
    parser.CharacterDataHandler, parser.CommentHandler = reader.characters, reader.hidden.append
    parser.ProcessingInstructionHandler = lambda _, text: reader.hidden.append(text)
    try:
        parser.Parse(data, True)
    finally:
        reader.flush()


def _notes_only(cells: re.Match[bytes]) -> bytes:
    """Drop a match of `_CELLS`, unless it is an OpenDocument row with a comment or a text box inside."""
    return cells[0] if b"<office:annotation" in cells[0] or b"<draw:" in cells[0] else b"<cells/>"


def _tree(archive: ZipFile | None, name: str) -> ElementTree.Element:
    """Parse a member that only tells the layout. It counts as empty if damaged, which is reported when it is read."""
    try:
        if archive and archive.getinfo(name).file_size < MAX_MARKUP_BYTES // 10:
            return ElementTree.fromstring(archive.read(name))
    except (KeyError, ElementTree.ParseError):
        pass
    return ElementTree.Element("missing")


def _attribute(element: ElementTree.Element | None, name: str = "val") -> str:
    """Return the value of the attribute with this name in any namespace."""
    attributes = {} if element is None else element.attrib
    return next((value for key, value in attributes.items() if key.endswith("}" + name)), "")


def _slides(archive: ZipFile) -> Iterator[tuple[str, list[ZipInfo]]]:
    """Yield each slide's name and members: the slide itself, and its notes, comments, charts and pictures."""
    names = set(archive.namelist())

    def targets(name: str) -> dict[str, str]:
        folder, base = posixpath.split(name)
        links = _tree(archive, f"{folder}/_rels/{base}.rels")
        paths = {link.get("Id", ""): posixpath.join(folder, link.get("Target", "")) for link in links}
        return {key: name for key, path in paths.items() if (name := posixpath.normpath(path).lstrip("/")) in names}

    slides = targets("ppt/presentation.xml")
    for number, slide in enumerate(_tree(archive, "ppt/presentation.xml").iterfind("{*}sldIdLst/*"), start=1):
        if name := slides.get(_attribute(slide, "id")):
            linked = (each for each in targets(name).values() if not each.startswith("ppt/slide"))
            yield f"slide {number}", [archive.getinfo(each) for each in (name, *dict.fromkeys(linked))]


class _WordStyles:
    """Which of a Word file's styles are headings or lists, and which lists have numbers."""

    def __init__(self, archive: ZipFile | None) -> None:
        self.headings: dict[str, str] = {}
        self.lists: dict[str, str] = {}
        for style in _tree(archive, "word/styles.xml").iterfind("{*}style"):
            if heading := _HEADING.fullmatch(_attribute(style.find("{*}name"))):
                self.headings[_attribute(style, "styleId")] = "#" * int(heading[1]) + " "
            self.lists[_attribute(style, "styleId")] = _attribute(style.find(".//{*}numId"))
        numbering = _tree(archive, "word/numbering.xml")
        levels = {
            _attribute(kind, "abstractNumId"): [_attribute(each) for each in kind.iterfind("{*}lvl/{*}numFmt")]
            for kind in numbering.iterfind("{*}abstractNum")
        }
        self.numbered = {
            (_attribute(each, "numId"), level)
            for each in numbering.iterfind("{*}num")
            for level, form in enumerate(levels.get(_attribute(each.find("{*}abstractNumId")), ()))
            if form not in ("bullet", "none")
        }


class _Reader:
    """Turns the events of one XML member into Markdown."""

    def __init__(self, extraction: Extraction, form: str, styles: _WordStyles, boilerplate: bool) -> None:
        self.hidden: list[str] = []
        """Attributes and comments, which count only where they hold a passage."""
        self._extraction, self._form, self._styles, self._boilerplate = extraction, form, styles, boilerplate
        self._is_office_open_xml = form in _FOLDERS.values()
        self._out, self._tags, self._paragraphs = Markdown(), [""], 0
        self._loose: list[str] = []
        """Text outside the usual elements, such as deleted words, field codes or custom data."""
        self._characters: list[str] = []
        self._numbers: Counter[tuple[str, int]] = Counter()
        self._list, self._level, self._in_list = "", 0, False
        """The paragraph's list, its level there (-1 once its text has begun), and whether the last was in a list."""
        self._slides = self._paths = 0
        # OpenDocument defines its styles ahead of the text, in the same member.
        self._style, self._bold, self._numbered = "", set[str](), set[tuple[str, int]]()
        self._lists: list[str] = []
        self._outer_emphasis: list[str] = []

    def start(self, name: str, attributes: dict[str, str]) -> None:
        if self._characters:
            self._keep_loose_text()
        self._tags.append(tag := name.rpartition(":")[2])
        for key, value in attributes.items():
            if len(value) >= SHORTEST_PASSAGE and key.rpartition(":")[2] not in NO_TEXT_ATTRIBUTES:
                if key in ("d", "svg:d", "draw:enhanced-path"):
                    self._paths += len(value)
                elif value.startswith("data:"):
                    read_data_url(self._extraction, value)
                else:
                    self.hidden.append(value)
        if tag in _PARAGRAPHS:
            self._paragraphs += 1
            self._out.gap(1)
            self._list, self._level = "", 0
        elif tag in ("br", "cr", "line-break"):
            self._out.line_break()
        elif tag in ("tab", "ptab") and self._paragraphs and self._tags[-2] not in ("tabs", "tabLst"):
            self._out.write("\t")
        elif tag in ("tc", "table-cell"):
            self._out.start_cell()
        (self._start_office if self._is_office_open_xml else self._start_open_document)(tag, attributes)

    def _start_office(self, tag: str, attributes: dict[str, str]) -> None:
        out, value = self._out, attributes.get("w:val", "")
        if tag == "r":
            out.emphasis = ""
        elif (tag == "b" and value not in _OFF) or (tag == "rPr" and attributes.get("b") == "1"):
            out.emphasis = "**" if self._form != "xlsx" else ""
        elif tag == "pStyle":
            out.marker, self._list = self._styles.headings.get(value, ""), self._styles.lists.get(value, "")
        elif tag == "numId":
            self._list = value
        elif tag == "ilvl" and value.isdecimal():
            self._level = int(value[:1])
        elif tag == "noBreakHyphen":
            out.write("-")

    def _start_open_document(self, tag: str, attributes: dict[str, str]) -> None:
        out, style = self._out, attributes.get("text:style-name", "")
        if tag in ("p", "h", "span"):
            self._outer_emphasis.append(out.emphasis)
            out.emphasis = "**" if style in self._bold or style.startswith("Strong") else out.emphasis
        if tag == "h":
            out.marker = "#" * int(attributes.get("text:outline-level", "1")[:1]) + " "
        elif tag == "p" and self._tags[-2] == "list-item" and self._lists:
            self._list, self._level = self._lists[-1], len(self._lists) - 1
        elif tag == "s":
            out.write(" " * min(int(attributes.get("text:c", 1)), 100))
        elif tag in ("style", "list-style"):
            self._style = attributes.get("style:name", "")
        elif tag == "text-properties" and attributes.get("fo:font-weight") == "bold":
            self._bold.add(self._style)
        elif tag == "list-level-style-number":
            self._numbered.add((self._style, int(attributes.get("text:level", 1)) - 1))
        elif tag == "list":
            self._lists.append(style or (self._lists[-1] if self._lists else "list"))
        elif tag == "page" and self._form == "odp":
            self._slides += 1
            self._section(f"slide {self._slides}")

    def characters(self, text: str) -> None:
        tag = self._tags[-1]
        shown = tag == "t" if self._is_office_open_xml else self._paragraphs and tag != "binary-data"
        if not shown:
            self._characters.append(text)
            return
        if self._level >= 0:
            self._start_paragraph()
        self._out.write(text)

    def _start_paragraph(self) -> None:
        """Word gives a paragraph's style inside it, so the marker is known only at its first text."""
        is_item, place = self._list not in ("", "0") and not self._out.marker, (self._list, self._level)
        if is_item:
            self._numbers[place] += 1
            self._numbers.pop((self._list, self._level + 1), None)
            numbered = place in self._styles.numbered or place in self._numbered
            self._out.marker = "   " * min(self._level, 8) + (f"{self._numbers[place]}.\t" if numbered else BULLET)
        self._out.gap(1 if (is_item and self._in_list) or self._form == "pptx" else 2)
        self._in_list, self._level = is_item, -1

    def end(self, _: str) -> None:
        if self._characters:
            self._keep_loose_text()
        tag, out = self._tags.pop(), self._out
        if tag in ("p", "h", "span") and not self._is_office_open_xml:
            out.emphasis = self._outer_emphasis.pop()
        if tag in _PARAGRAPHS:
            self._paragraphs, out.marker = self._paragraphs - 1, ""
            out.gap(1)
        elif tag in ("tc", "table-cell"):
            out.end_cell()
        elif tag in ("tr", "table-row"):
            out.end_row()
        elif tag == "list" and self._lists:
            self._lists.pop()
        elif tag == "page" and self._form == "odp":
            self._section("")

    def _keep_loose_text(self) -> None:
        text, self._characters = "".join(self._characters), []
        if self._tags[-1] in ("binary-data", "binaryData", "binData"):
            self._extraction.add_file("an embedded file", "", base64.b64decode(text))
        elif self._tags[-1] not in ("f", "config-item") and any(map(str.isalpha, text)):  # no formula or setting
            self._loose.append(text)

    def _section(self, name: str) -> None:
        self.flush()
        self._extraction.start_section(name)

    def flush(self) -> None:
        text = self._out.take()
        if self._boilerplate:
            self.hidden += [*text.split("\n"), *self._loose]
        else:
            self._extraction.add_text(text)
            self.hidden.append("\n".join(self._loose))
        self._extraction.add_text("\n\n".join(filter(is_passage, dict.fromkeys(self.hidden))))
        if self._paths > LONGEST_PATHS:
            self._extraction.mark_unread(DRAWN)
        self.hidden.clear()
        self._loose, self._paths = [], 0
