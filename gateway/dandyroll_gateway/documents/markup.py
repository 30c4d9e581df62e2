"""HTML, and the Markdown that it and office files are turned into: headings, lists and bold as a model wrote them."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from dandyroll_gateway.documents.parts import OCR, SHORTEST_ASIDE, Account, decode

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
        """For the next line; for every line; for the text that is written now."""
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
        """The text so far, which is then forgotten."""
        self._close_emphasis()
        text, self._pieces, self._next_column = "".join(self._pieces), [], False
        return text.strip("\n")

    def _close_emphasis(self) -> None:
        if self._open:
            self._pieces.append(self._open)
            self._open = ""


def read_html(account: Account, data: bytes, charset: str | None) -> None:
    """Everything but style sheets: what is shown, then what is hidden in attributes, comments and scripts."""
    from selectolax.lexbor import LexborHTMLParser, SelectolaxError

    account.count_markup(len(data))
    declared = _CHARSET.search(data[:4096])
    text = decode(data, charset or (declared[1].decode() if declared else None)).removeprefix("\ufeff")
    try:
        page, document = _Page(), LexborHTMLParser(text).root
    except SelectolaxError:  # any text is valid to an HTML5 parser
        raise MemoryError from None
    assert document and document.parent
    for node, entering in _walk(document.parent):
        page.enter(node) if entering else page.leave(node)
    account.text(page.markdown.take())
    for aside in dict.fromkeys(page.asides):
        account.aside(aside)
    for label, name, content in page.files:
        account.file(label, name, content, "utf-8" if name == ".html" else None)
    for url in dict.fromkeys(page.data_urls):
        read_data_url(account, url)
    if page.paths > LONGEST_PATHS:
        account.unread(DRAWN)


def read_data_url(account: Account, url: str) -> None:
    with account.part("a file embedded in the page"):
        if match := _DATA_URL.match(url):
            content = unquote_to_bytes(match[2])
            content = base64.b64decode(content + b"==") if "base64" in match[1] else content
            account.file("", ".html" if "html" in match[1] else "", content)


def _walk(root: "LexborNode") -> Iterator[tuple["LexborNode", bool]]:
    """Each node on the way in, and each element on the way out. It does not recurse, so any depth will do."""
    parents: list[LexborNode] = []
    node = root.first_child
    while node is not None or parents:
        if node is None:
            node = parents.pop()
            yield node, False
            node = node.next
        else:
            yield node, True
            if node.is_element_node:
                parents.append(node)
            node = node.first_child if node.is_element_node else node.next


class _Page:
    def __init__(self) -> None:
        self.markdown = Markdown()
        self.asides: list[str] = []
        self.files: list[tuple[str, str, bytes]] = []
        self.data_urls: list[str] = []
        self.paths = 0
        self._open: list[tuple[str, bool, str, str]] = [("", False, "", "")]
        """For each open element: its tag, whether it keeps spaces, and the emphasis and indent outside it."""
        self._lists: list[int | None] = []
        """For each open list, its next number."""
        self._in_pre, self._has_header = 0, False

    def enter(self, node: "LexborNode") -> None:
        out, (parent, keeps_spaces, _, _) = self.markdown, self._open[-1]
        if node.is_text_node:
            self._text(node.text_content or "", parent, keeps_spaces)
            return
        if not node.is_element_node:
            if node.is_comment_node and "[if " not in (comment := node.comment_content or "")[:10]:
                self.asides.append(comment)
            elif node.is_comment_node:  # markup that only Outlook and Word show
                self.asides += re.split(r"<style.*?</style>|<[^<>]*>", comment, flags=re.DOTALL)
            return
        tag, attributes = node.tag or "", node.attributes
        self._attributes(attributes)
        styled = f"{attributes.get('style')} {attributes.get('class')}" if attributes else ""
        keeps_spaces |= tag in _KEEP_SPACES or "whitespace-pre" in styled or bool(_WHITE_SPACE.search(styled))
        self._open.append((tag, keeps_spaces, out.emphasis, out.indent))
        self._gap(tag)
        if tag in _EMPHASIS and not self._in_pre and "font-weight:normal" not in styled:  # Google Docs wraps all in <b>
            out.emphasis = out.emphasis or _EMPHASIS[tag]
        elif tag in _HEADINGS:
            out.marker = _HEADINGS[tag]
        elif tag == "br":
            out.line_break()
        elif tag in ("ol", "ul"):
            start = attributes.get("start") or ""
            self._lists.append(None if tag == "ul" else int(start) if start.isdecimal() and len(start) < 9 else 1)
        elif tag == "li":
            number = self._lists[-1] if self._lists else None
            out.marker = out.indent + (BULLET if number is None else f"{number}.\t")
            out.indent = (out.indent + ("  " if number is None else "   "))[:24]
            if number is not None:
                self._lists[-1] = number + 1
        elif tag in ("td", "th"):
            out.start_cell()
            self._has_header = tag == "th"
        elif tag == "pre":
            self._in_pre += 1
            classes = node.first_child.attributes.get("class") if node.first_child is not None else None
            language = re.search(r"language-(\S+)", classes or "")
            out.write("```" + (language[1] if language else ""))
            out.gap(1)
        elif tag == "template":
            self.files.append(("a template", ".html", (node.html or "").partition(">")[2].encode()))

    def leave(self, _: "LexborNode") -> None:
        out = self.markdown
        tag, _keeps_spaces, out.emphasis, indent = self._open.pop()
        if tag == "pre":
            self._in_pre -= 1
            out.gap(1)
            out.write("```")
        elif tag in ("ol", "ul"):
            self._lists.pop()
        elif tag in ("td", "th"):
            out.end_cell()
        elif tag == "tr":
            out.end_row(header=self._has_header)
        elif tag == "li" or tag in _HEADINGS:
            out.marker = ""
        out.indent = indent
        self._gap(tag)

    def _gap(self, tag: str) -> None:
        if tag in _BLOCKS or tag in ("ol", "ul"):
            self.markdown.gap(1 if self._in_pre or (self._lists and tag in ("ol", "ul")) else 2)
        elif tag in _LINES:
            self.markdown.gap(1)

    def _text(self, text: str, parent: str, keeps_spaces: bool) -> None:
        if parent == "script":
            self.asides += _in_script(text)
        elif parent in ("iframe", "noembed", "noframes"):
            self.files.append(("a frame", ".html", text.encode()))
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
            if not value or len(value) < SHORTEST_ASIDE:
                continue
            if name == "srcdoc":
                self.files.append(("a frame", ".html", value.encode()))
            elif name == "d":
                self.paths += len(value)
            elif name.rpartition(":")[2] in NO_TEXT_ATTRIBUTES:
                self.data_urls += re.findall(r"data:image/[^\"')\s]+", value)
            else:
                (self.data_urls if _DATA_URL.match(value) else self.asides).append(value)


def _in_script(script: str) -> list[str]:
    """The script, if it has lines as a model writes them, and its long strings, where a saved chat keeps its text."""
    strings = [script] if len(script) < 200 * script.count("\n") else []
    for match in _STRING.finditer(script):
        if len(string := match[0]) >= SHORTEST_ASIDE:
            with suppress(ValueError):
                string = json.loads(string)
            strings.append(string)
    return strings
