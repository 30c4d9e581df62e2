"""HTML, and the Markdown that it and office files are turned into: headings, lists and bold as a model wrote them."""

import base64
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from dandyroll_gateway.documents.parts import OCR, SHORTEST_PASSAGE, Extraction, decode

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode

BULLET = "• "
"""Lists are marked as a word processor marks them, since the marks that the model chose are not known."""

NO_TEXT_ATTRIBUTES = {"class", "style", "srcset", "sizes", "points", "transform", "integrity", "gfxdata"}
LONGEST_PATHS = 100_000
"""Characters of SVG outlines. More could draw a page of print."""
DRAWN = f"it has a drawing that may show text; {OCR}"

_LONGEST_CELL = 200
_SPACES = re.compile(r"[ \t\r\n\f]+")
_CHARSET = re.compile(rb"<(?:meta[^>]{0,200}charset|\?xml[^>]{0,50}encoding)\s*=\s*[\"']?([\w-]+)", re.IGNORECASE)
_WHITE_SPACE = re.compile(r"white-space(?:-collapse)?\s*:\s*(?:pre|break-spaces)", re.IGNORECASE)
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|\'(?:[^\'\\\n]|\\.)*+\'?|`[^`]*+`?')
_DATA_URL = re.compile(r"\s*data:([^,]{0,100}),(.*)", re.DOTALL | re.IGNORECASE)
_EMPHASIS = {"b": "**", "strong": "**", "i": "*", "em": "*", "code": "`", "kbd": "`", "samp": "`"}
_HEADINGS = {f"h{level}": "#" * level + " " for level in range(1, 7)}
_BLOCKS = {
    *_HEADINGS, "p", "div", "pre", "table", "blockquote", "hr", "title", "section", "article", "aside", "header",
    "footer", "main", "nav", "form", "fieldset", "figure", "figcaption", "caption", "address", "details", "summary",
    "dl", "textarea", "center", "xmp", "plaintext", "listing",
}  # fmt: skip
_LINES = {"li", "dt", "dd", "option", "text", "button"}
_KEEP_SPACES = {"pre", "textarea", "xmp", "plaintext", "listing"}


class Markdown:
    """Collects text. Gaps, markers and emphasis are held back until text follows, so empty elements leave no trace."""

    def __init__(self) -> None:
        self.marker = self.indent = self.emphasis = ""
        """The start of the next line, the start of every other line, and the signs around the text that follows."""
        self._pieces: list[str] = []
        self._newlines = 0
        self._space = self._open = ""
        self._line_start = 0
        self._cell: int | None = None
        """The length of the open table cell, while it may still fit in a row of Markdown."""
        self._columns = 0
        self._next_column = False

    def write(self, text: str, *, keep_spaces: bool = True) -> None:
        text = text if keep_spaces else _SPACES.sub(" ", text)
        words = text.strip(" \t")
        lead = text[: len(text) - len(text.lstrip(" \t"))]
        if keep_spaces:
            self._space += lead
        elif lead and not self._newlines and self._pieces:
            self._space = " "
        if not words:
            return
        if self._next_column:
            self._newlines, self._space = 0, " | "
            self._pieces[self._line_start] = "| "
            self._columns, self._next_column = self._columns + 1, False
        if self._newlines or self.emphasis != self._open:
            self._close_emphasis()
        if self._newlines or not self._pieces:
            self._pieces += ["\n" * self._newlines, "", self.marker or self.indent]
            self._line_start, self._newlines, self.marker = len(self._pieces) - 2, 0, ""
            self._cell = None if self._cell else self._cell
        self._pieces += [self._space, "" if self._open else self.emphasis, words]
        self._open, self._space = self.emphasis, text[len(lead) + len(words) :]
        self._cell = None if self._cell is None else self._cell + len(words)

    def gap(self, newlines: int) -> None:
        """Put at least this many line ends before the next text."""
        if not (self._newlines and self._cell == 0):  # a cell's first paragraph does not start a line
            self._newlines, self._space = max(self._newlines, newlines), ""

    def line_break(self) -> None:
        self._newlines, self._space = self._newlines + 1, ""

    def start_cell(self) -> None:
        self._cell = 0

    def end_cell(self) -> None:
        """Short cells share a line. A cell with several lines or a long text belongs to a table used for layout."""
        if self._cell != 0:
            self._next_column = self._cell is not None and self._cell <= _LONGEST_CELL
            self._newlines, self._space = 0 if self._next_column else 2, ""
        self._cell = None

    def end_row(self, *, header: bool = False) -> None:
        if self._columns:
            self._close_emphasis()
            self._pieces.append(" |" + ("\n|" + " --- |" * (self._columns + 1) if header else ""))
        self._newlines, self._space = 1 if self._columns else 2, ""
        self._columns, self._next_column = 0, False

    def take(self) -> str:
        """Return the text so far, and start again."""
        self._close_emphasis()
        text, self._pieces, self._next_column = "".join(self._pieces), [], False
        return text.strip("\n")

    def _close_emphasis(self) -> None:
        if self._open:
            self._pieces.append(self._open)
            self._open = ""


def read_html(extraction: Extraction, data: bytes, charset: str | None) -> None:
    """Read everything but style sheets: what is shown, then what is hidden in attributes, comments and scripts."""
    from selectolax.lexbor import LexborHTMLParser, SelectolaxError

    extraction.count_markup(len(data))
    declared = _CHARSET.search(data[:4096])
    text = decode(data, charset or (declared[1].decode() if declared else None)).removeprefix("\ufeff")
    try:
        page, document = _Page(), LexborHTMLParser(text).root
    except SelectolaxError:  # any text is valid to an HTML5 parser
        raise MemoryError from None
    assert document and document.parent
    walks = [page.children(document.parent, "", keeps_spaces=False)]
    while walks:
        if inner := next(walks[-1], None):
            walks.append(inner)
        else:
            walks.pop()
    extraction.add_text(page.markdown.take())
    extraction.add_if_passage(*dict.fromkeys(page.hidden))
    for label, markup in page.frames:
        extraction.add_file(label, ".html", markup.encode(), "utf-8")
    for url in dict.fromkeys(page.data_urls):
        read_data_url(extraction, url)
    if page.paths > LONGEST_PATHS:
        extraction.mark_unread(DRAWN)


def read_data_url(extraction: Extraction, url: str) -> None:
    with extraction.part("a file embedded in the page"):
        if match := _DATA_URL.match(url):
            content = unquote_to_bytes(match[2])
            content = base64.b64decode(content + b"==") if "base64" in match[1] else content
            extraction.add_file("", ".html" if "html" in match[1] else "", content)


_Walk = Iterator["_Walk"]
"""A recursive call, written as a generator that yields its own inner calls, so that a page may be of any depth."""


class _Page:
    """Sorts a page's content into its visible text, hidden values, inner pages and embedded files."""

    def __init__(self) -> None:
        self.markdown = Markdown()
        self.hidden: list[str] = []
        self.frames: list[tuple[str, str]] = []
        self.data_urls: list[str] = []
        self.paths = 0
        self._lists: list[Iterator[int] | None] = []
        """For each open list, its numbers if it has any."""
        self._in_pre, self._has_header = 0, False

    def children(self, parent: "LexborNode", tag: str, keeps_spaces: bool) -> _Walk:
        for node in parent.iter(include_text=True):
            if node.is_element_node:
                yield self._element(node, keeps_spaces)
            elif node.is_text_node:
                self._text(node.text_content or "", tag, keeps_spaces)
            elif node.is_comment_node and "[if " not in (comment := node.comment_content or "")[:10]:
                self.hidden.append(comment)
            elif node.is_comment_node:  # markup that only Outlook and Word show
                self.hidden += re.split(r"<style.*?</style>|<[^<>]*>", comment, flags=re.DOTALL)

    def _element(self, node: "LexborNode", keeps_spaces: bool) -> _Walk:
        out, tag, attributes = self.markdown, node.tag or "", node.attributes
        self._attributes(attributes)
        styled = f"{attributes.get('style')} {attributes.get('class')}" if attributes else ""
        keeps_spaces |= tag in _KEEP_SPACES or "whitespace-pre" in styled or bool(_WHITE_SPACE.search(styled))
        content, emphasis, indent = self.children(node, tag, keeps_spaces), out.emphasis, out.indent
        self._gap(tag)
        if tag in _EMPHASIS and not self._in_pre and "font-weight:normal" not in styled:  # Google Docs wraps all in <b>
            out.emphasis = emphasis or _EMPHASIS[tag]
            yield content
            out.emphasis = emphasis
        elif tag in _HEADINGS:
            out.marker = _HEADINGS[tag]
            yield content
            out.marker = ""
        elif tag in ("ol", "ul"):
            start = attributes.get("start") or ""
            first = int(start) if start.isdecimal() and len(start) < 9 else 1
            self._lists.append(itertools.count(first) if tag == "ol" else None)
            yield content
            self._lists.pop()
        elif tag == "li":
            numbers = self._lists[-1] if self._lists else None
            out.marker = indent + (f"{next(numbers)}.\t" if numbers else BULLET)
            out.indent = (indent + ("   " if numbers else "  "))[:24]
            yield content
            out.marker, out.indent = "", indent
        elif tag == "tr":
            yield content
            out.end_row(header=self._has_header)
        elif tag in ("td", "th"):
            out.start_cell()
            self._has_header = tag == "th"
            yield content
            out.end_cell()
        elif tag == "pre":
            classes = node.first_child.attributes.get("class") if node.first_child is not None else None
            language = re.search(r"language-(\S+)", classes or "")
            out.write("```" + (language[1] if language else ""))
            out.gap(1)
            self._in_pre += 1
            yield content
            self._in_pre -= 1
            out.gap(1)
            out.write("```")
        else:
            if tag == "br":
                out.line_break()
            elif tag == "template":
                self.frames.append(("a template", (node.html or "").partition(">")[2]))
            yield content
        self._gap(tag)

    def _gap(self, tag: str) -> None:
        if tag in _BLOCKS or tag in ("ol", "ul"):
            self.markdown.gap(1 if self._in_pre or (self._lists and tag in ("ol", "ul")) else 2)
        elif tag in _LINES:
            self.markdown.gap(1)

    def _text(self, text: str, parent: str, keeps_spaces: bool) -> None:
        if parent == "script":
            self.hidden += _in_script(text)
        elif parent in ("iframe", "noembed", "noframes"):
            self.frames.append(("a frame", text))
        elif parent == "style":
            self.data_urls += re.findall(r"data:image/[^\"')]+", text)
        elif keeps_spaces:
            for number, line in enumerate(text.split("\n")):
                if number:
                    self.markdown.line_break()
                self.markdown.write(line)
        else:
            self.markdown.write(text, keep_spaces=False)

    def _attributes(self, attributes: dict[str, str | None]) -> None:
        for name, value in attributes.items():
            if not value or len(value) < SHORTEST_PASSAGE:
                continue
            if name == "srcdoc":
                self.frames.append(("a frame", value))
            elif name == "d":
                self.paths += len(value)
            elif name.rpartition(":")[2] in NO_TEXT_ATTRIBUTES:
                self.data_urls += re.findall(r"data:image/[^\"')\s]+", value)
            else:
                (self.data_urls if _DATA_URL.match(value) else self.hidden).append(value)


def _in_script(script: str) -> list[str]:
    """Return the script unless it is minified, and its long strings, where a saved chat keeps its text."""
    strings = [script] if len(script) < 200 * script.count("\n") else []
    for match in _STRING.finditer(script):
        if len(string := match[0]) >= SHORTEST_PASSAGE:
            with suppress(ValueError):
                string = json.loads(string)
            strings.append(string)
    return strings
