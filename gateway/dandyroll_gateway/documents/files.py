"""From a file's bytes to its text and the list of its parts that could not be read."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.documents import formats, worker
from dandyroll_gateway.documents.parts import MAX_BYTES, OCR, Section, check_size

FORMATS = "text, HTML, PDF, Word, PowerPoint, Excel, OpenDocument, EPUB, mail, mailboxes, notebooks, CSV, JSON and zip"
"""For a sentence that tells users what they can bring."""

_MOST_NAMED = 20

Result = TypeVar("Result")


class UnreadableError(DetectionError):
    """Says why, in words that anyone who brought the file may see."""


class File(NamedTuple):
    name: str
    data: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


class Document(NamedTuple):
    text: str
    """The text of all parts. Lists, headings and bold are in Markdown."""
    format: str
    unread: tuple[str, ...] = ()
    """Each part that could hold text and was not read, with the cause. Empty means that all were read."""


def read_document(name: str, data: bytes) -> Document:
    """Read the whole file as one text. If none of it can be read, raise UnreadableError."""
    form, sections = read_sections(name, data)
    named = [section for section_name, section in sections.items() if section_name]
    document = joined([*named, sections[""]], form)
    if not document.text.strip() and (document.unread or form not in ("text", "html", "eml")):
        raise UnreadableError(document.unread[0] if document.unread else f"it holds no text; if it is a scan, {OCR}")
    return document


def read_sections(name: str, data: bytes, *, cells: bool = True) -> tuple[str, dict[str, Section]]:
    """The file's format, and its slides or cells by name. The rest of the file is under the empty name."""
    if len(data) < 10**6 and formats.format_of(name, data) == "text":  # no parser runs
        return formats.read_file(name, data, cells)
    return within_limits(formats.read_file, name, data, cells)


def within_limits(function: Callable[..., Result], name: str, data: bytes, *more: Any) -> Result:
    try:
        check_size(len(data), MAX_BYTES, "it is")
        return worker.run(function, name, data, *more)
    except worker.LimitError as error:
        raise UnreadableError(str(error)) from None


def joined(sections: Iterable[Section], form: str) -> Document:
    texts, unread = [], []
    for section in sections:
        texts += section.texts
        unread += section.unread
    if len(unread) > _MOST_NAMED:
        unread[_MOST_NAMED - 1 :] = [f"{len(unread) - _MOST_NAMED + 1:,} more parts were not read"]
    return Document("\n\n".join(dict.fromkeys(texts)), form, tuple(unread))
