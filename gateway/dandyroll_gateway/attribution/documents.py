"""The text of a file as people save it. Lists, headings and bold come back as Markdown, as a model wrote them."""

import email
import email.policy
import hashlib
import io
import logging
import re
import zipfile
from collections.abc import Iterator
from email.message import EmailMessage
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from dandyroll_engine.detect import DetectionError

MAX_BYTES, MAX_MARKUP_BYTES, MAX_PAGES, _MAX_NESTING = 50 * 10**6, 20 * 10**6, 1000, 5
"""Of a file; of its markup once unpacked; of a PDF, or the parts of a mail; of mail within mail."""

Format = Literal["text", "html", "docx", "pdf", "eml"]

_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp874", "cp932", "cp936", "cp949", "cp950"]
_ENCODINGS += [f"cp{page}" for page in range(1250, 1259)]
_HTML = re.compile(rb"\W{0,3}\s*<(?:!doctype html|html)", re.IGNORECASE)
_MAIL = re.compile(rb"(?:From .*\n)?(?:[\w-]+:.*\n(?:[ \t].*\n)*)*?(?:MIME-Version|Message-ID):", re.IGNORECASE)
_UNREADABLE = {b"\xd0\xcf\x11\xe0": "an old or encrypted Office file", b"{\\rtf": "an RTF file"}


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
    format: Format
    unread: tuple[str, ...] = ()
    """Its parts that could hold text and could not be read, each with the reason."""


def read_document(name: str, data: bytes, nesting: int = 0) -> Document:
    """The content decides the format, and for HTML and mail the name does too."""
    suffix = PurePath(name).suffix.lower()
    _limit(len(data), MAX_BYTES, "it is")
    for start, kind in _UNREADABLE.items():
        if data.startswith(start):
            raise UnreadableError(f"{kind} cannot be read; save it as .docx or .eml")
    try:
        if data.startswith(b"%PDF-") or suffix == ".pdf":
            return _pdf(data)
        if data.startswith(b"PK\x03\x04") or suffix == ".docx":
            return Document(_word(data), "docx")
        if suffix in (".html", ".htm") or _HTML.match(data):
            return Document(_markdown(data), "html")
        if suffix == ".eml" or _MAIL.match(data[:20_000]):
            return _mail(data, nesting)
    except UnreadableError:
        raise
    except Exception as error:  # parsers raise anything on a damaged file, and their messages may quote it
        raise UnreadableError(f"it is damaged, locked, or not what its name says ({type(error).__name__})") from None
    return Document(_decoded(data), "text")


def _decoded(data: bytes) -> str:
    """UTF-8 keeps its BOM and line ends, so that a place in the text is a place in the file."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        from charset_normalizer import from_bytes

        text = str(from_bytes(data, cp_isolation=_ENCODINGS).best() or "\0")
    if "\0" in text:
        raise UnreadableError("it is not text, HTML, mail, Word or PDF")
    return text


def _limit(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise UnreadableError(f"{what} larger than {limit // 10**6} MB; split it")


def _markdown(html: bytes | str) -> str:
    """Lists are marked as a word processor marks them, since which marks the model chose is not known."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    _limit(len(html), MAX_MARKUP_BYTES, "its HTML is")
    converter = MarkdownConverter(
        bullets="•", heading_style="atx", escape_asterisks=False, escape_underscores=False, strip=["img"],
        code_language_callback=_language,
    )  # fmt: skip
    text = converter.convert_soup(BeautifulSoup(html, "html.parser")).replace("  \n", "\n").strip("\n")
    return re.sub(r"(?m)^([> ]*\d+\.) ", "\\1\t", text)


def _language(block: Any) -> str:
    return "".join(name.removeprefix("language-") for name in (block.code or block).get("class", [])[:1])


def _word(data: bytes) -> str:
    import mammoth

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = [part for part in archive.infolist() if not part.filename.startswith("word/media/")]
    _limit(sum(part.file_size for part in parts), MAX_MARKUP_BYTES, "unpacked, it is")
    html = mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda _: []).value
    indented = re.sub(r"(<p>|<br />)([ \t]+)", lambda match: match[1] + "\u00a0" * len(match[2].expandtabs(4)), html)
    if not (text := _markdown(indented)).strip():
        raise UnreadableError("it holds no text; if it is a scan, run OCR on it first")
    return text


def _pdf(data: bytes) -> Document:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its warnings quote the file
    pages = pypdf.PdfReader(io.BytesIO(data)).pages
    if len(pages) > MAX_PAGES:
        raise UnreadableError(f"it has more than {MAX_PAGES:,} pages; split it")
    texts, unpacked = [], 0
    for page in pages:
        unpacked += len(contents.get_data()) if (contents := page.get_contents()) is not None else 0
        _limit(unpacked, MAX_MARKUP_BYTES, "unpacked, it is")
        texts.append(page.extract_text().strip("\n"))
    if not "".join(texts).strip():
        raise UnreadableError("it holds no text; if it is a scan, run OCR on it first")
    scans = sum(not text.strip() and bool(page.images) for page, text in zip(pages, texts, strict=True))
    text = "\n".join(texts).encode(errors="replace").decode()  # a font's table can give half a surrogate pair
    return Document(text, "pdf", (f"{scans} of its pages are pictures, which need OCR",) if scans else ())


def _mail(data: bytes, nesting: int) -> Document:
    """The body, as HTML if it has that too, and then each attachment."""
    parts = list(_parts(email.message_from_bytes(data, policy=email.policy.default)))
    if nesting > _MAX_NESTING or len(parts) > MAX_PAGES:
        raise UnreadableError(f"it has more than {MAX_PAGES:,} parts, or mail more than {_MAX_NESTING} deep")
    texts: list[str] = []
    unread: list[str] = []
    for number, part in enumerate(parts, start=1):
        try:
            content = part.get_content()
            if isinstance(content, str) and not part.get_filename():
                texts.append(_markdown(content) if part.get_content_subtype() == "html" else content)
            elif part.is_attachment() or part.get_content_maintype() != "image":
                name = "mail.eml" if isinstance(content, EmailMessage) else part.get_filename("")
                packed = content.encode() if isinstance(content, str) else bytes(content)
                text, _, problems = read_document(name, packed, nesting + 1)
                texts.append(text)
                unread += problems
        except (UnreadableError, LookupError) as error:
            unread.append(
                f"part {number} of the mail: {error if isinstance(error, UnreadableError) else 'unknown charset'}"
            )
        _limit(sum(map(len, texts)), MAX_MARKUP_BYTES, "its text is")
    if unread and not "".join(texts).strip():
        raise UnreadableError(unread[0])
    return Document("\n\n".join(texts), "eml", tuple(unread))


def _parts(message: Any) -> Iterator[Any]:
    if message.get_content_maintype() != "multipart":
        yield message
    elif message.get_content_subtype() == "alternative" and (body := message.get_body(("html", "plain"))):
        yield body
    else:
        for part in message.iter_parts():
            yield from _parts(part)
