"""From a file's bytes to its text and its unread parts. A new format needs a signature and a case in `_read`."""

import base64
import bz2
import gzip
import hashlib
import io
import json
import lzma
import re
import sys
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import PurePath
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

from dandyroll_gateway.documents import UnreadableError, html, mail, office, sandbox
from dandyroll_gateway.documents.parts import MAX_BYTES, OCR, Extraction, Section, check_size, decode, may_show_text

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMATS = "text, HTML, PDF, Word, PowerPoint, Excel, OpenDocument, EPUB, mail, mailboxes, notebooks, CSV, JSON and zip"
"""For a sentence that tells users what they can bring."""

_DECOMPRESSORS: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open, "zstd": zstd.open}
ARCHIVES = ("zip", "tar", *_DECOMPRESSORS)

_SIGNATURES = {
    "pdf": rb"\s*%PDF-",
    "zip": rb"PK(?:\x03\x04|\x05\x06)",
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh\d1AY",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "tar": rb".{257}ustar(?:\0|  \0)",
    "picture": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0",
    "font": rb"wOF[F2](?:\0\x01|OTTO)|OTTO\0|\0\x01\0\0\0[\x05-\x30]",
    "parquet": rb"PAR1\x15",
    "ole": rb"\xd0\xcf\x11\xe0",
    "rtf": rb"\{\\rtf",
    "postscript": rb"%!PS",
    "7z": rb"7z\xbc\xaf|Rar!\x1a",
    "media": rb"....ftyp|ID3[\x02-\x04]|OggS\0|RIFF....(?:WAVE|AVI )|\x1a\x45\xdf\xa3",
    "metafile": rb"\x01\0\0\0.{36} EMF|\xd7\xcd\xc6\x9a|VCLMTF",
    "tnef": rb"\x78\x9f\x3e\x22",
    "mbox": mail.MAILBOX.pattern,
}
_NOT_READ = {
    "parquet": "it is a Parquet file, which holds rows; give it to `dandyroll detect` by itself",
    "ole": "an old or encrypted Office file, or an Outlook message, cannot be read; save it as .docx, .xlsx or .eml",
    "rtf": "an RTF file cannot be read; save it as .docx",
    "postscript": "a PostScript file cannot be read; convert it to PDF",
    "7z": "a 7z or RAR archive cannot be read; unpack it, or save it as .zip",
    "media": "sound, video and HEIC pictures cannot be read; give a transcript, or run OCR",
    "metafile": "a Windows drawing cannot be read; save the file as PDF",
    "tnef": "Outlook's winmail.dat cannot be read; save its attachments from Outlook",
}
_SUFFIXES = {
    "pdf": (".pdf",),
    "html": (".html", ".htm", ".xhtml", ".svg"),
    "eml": (".eml",),
    "mbox": (".mbox",),
    "ipynb": (".ipynb",),
    "zip": (".zip", ".docx", ".pptx", ".xlsx", ".odt", ".odp", ".ods"),
}
_TEXT_SIGNATURES = {
    "html": rb"(?i)\W{0,3}\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|html|svg)",
    "xml": rb"(?s)\W{0,3}<\?x.{0,500}<(?:office:document|w:wordDocument|pkg:package|x:xmpmeta|rdf:RDF)",
    "eml": rb"(?i)(?:[\w-]+:.*\n(?:[ \t].*\n)*+)*?(?:MIME-Version|Message-ID):",
    "ipynb": rb'(?s)\s*\{\s*"cells"\s*:\s*\[\s*\{.*"cell_type"',
}
_MACOS_RECORD = re.compile(r"(?:^|/)\.DS_Store\Z|^__MACOSX/(?:.*/)?\._[^/]*\Z")
_MOST_NAMED = 20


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
    if len(data) < 10**6 and format_of(name, data) == "text":  # no parser runs, so it needs no sandbox
        return Document(text if (text := decode(data)).strip() else "", "text")
    check_size("it is", len(data))
    form, slides, rest = sandbox.run(read_sections, name, data)
    document = joined(form, *slides.values(), rest)
    if not document.text and (document.unread or form not in ("text", "html", "eml")):
        raise UnreadableError(document.unread[0] if document.unread else f"it holds no text; if it is a scan, {OCR}")
    return document


def read_sections(name: str, data: bytes, skips_cells: bool = False) -> tuple[str, dict[str, Section], Section]:
    """Return the file's format, its slides or cells by name, and the rest of it. Call this in the sandbox."""
    extraction = Extraction(_read, skips_cells=skips_cells)
    extraction.count_unpacked(len(data))
    form, rest = extraction.add_file("", name, data), extraction.sections.pop("")
    return form, extraction.sections, rest


def joined(form: str, *sections: Section) -> Document:
    """Join the sections' texts, without repeats, and name their first unread parts."""
    texts = dict.fromkeys(text for section in sections for text in section.texts)
    unread = [part for section in sections for part in section.unread]
    if len(unread) > _MOST_NAMED:
        unread[_MOST_NAMED - 1 :] = [f"{len(unread) - _MOST_NAMED + 1:,} more parts were not read"]
    return Document("\n\n".join(texts), form, tuple(unread))


def format_of(name: str, head: bytes) -> str:
    """Tell a file's format by a binary signature, else by the name's ending, else by how the text begins."""
    head = head[:20_000]
    return (
        next((form for form, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)
        or next((form for form, suffixes in _SUFFIXES.items() if name.lower().endswith(suffixes)), None)
        or next((form for form, signature in _TEXT_SIGNATURES.items() if re.match(signature, head)), "text")
    )


def members_of(form: str, file: IO[bytes]) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield each file in an archive: its path, and a function that opens it. A compressed file has no path."""
    if form == "zip":
        archive = ZipFile(file)
        for member in archive.infolist():
            if not member.is_dir() and not _MACOS_RECORD.search(member.filename):
                yield member.filename, partial(archive.open, member)
    elif form == "tar":
        with tarfile.open(fileobj=file, mode="r|") as tar:
            for entry in tar:
                if entry.isfile() and not _MACOS_RECORD.search(entry.name):
                    yield entry.name, partial(tar.extractfile, entry)
    else:
        yield "", partial(_DECOMPRESSORS[form], file)


def _read(extraction: Extraction, name: str, data: bytes, charset: str | None) -> str:
    match form := format_of(name, data):
        case "text":
            extraction.add_text(decode(data, charset))
        case "html":
            html.read_html(extraction, data, charset)
        case "xml":
            office.read_xml(extraction, data, "docx" if b"<w:body" in data else "xml")
        case "eml":
            mail.read_mail(extraction, data)
        case "mbox":
            for number, message in enumerate(mail.messages_in(io.BytesIO(data)), start=1):
                extraction.add_file(f"message {number}", ".eml", message)
        case "pdf":
            from dandyroll_gateway.documents.pdf import read_pdf  # pypdf is slow to import

            read_pdf(extraction, data)
        case "ipynb":
            _read_notebook(extraction, json.loads(data))
        case "picture":
            from PIL import Image, ImageSequence

            if any(map(may_show_text, ImageSequence.Iterator(Image.open(io.BytesIO(data))))):
                extraction.mark_unread(f"it is a picture that may show text; {OCR}")
        case "zip" if package := office.package_format(archive := ZipFile(io.BytesIO(data))):
            office.read_package(extraction, archive, package)
            return package
        case _ if form in ARCHIVES:
            for path, open_member in members_of(form, io.BytesIO(data)):
                with extraction.part(path), open_member() as file:
                    extraction.count_unpacked(len(member := file.read(MAX_BYTES + 1)))
                    check_size("unpacked, it is", len(member), error=UnreadableError)
                    extraction.add_file("", path or PurePath(name).stem, member)
        case "font":
            pass
        case _:
            raise UnreadableError(_NOT_READ[form])
    return form


def _read_notebook(extraction: Extraction, notebook: dict[str, Any]) -> None:
    for number, cell in enumerate(notebook.pop("cells", ()), start=1):
        extraction.start_section(f"cell {number}")
        with extraction.part(f"cell {number}"):
            extraction.add_text("".join(cell.pop("source", "")))
            _read_notebook_value(extraction, "", cell)
    extraction.start_section("")
    _read_notebook_value(extraction, "", notebook)


def _read_notebook_value(extraction: Extraction, key: str, value: Any) -> None:
    """Outputs and attachments have their media type as key. Long strings are stored as lists of lines."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "".join(value)
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            _read_notebook_value(extraction, inner_key, inner)
    elif isinstance(value, list):
        for inner in value:
            _read_notebook_value(extraction, key, inner)
    elif not isinstance(value, str):
        return
    elif key in ("text", "text/plain", "text/markdown"):
        extraction.add_text(value)
    elif key in ("text/html", "image/svg+xml"):
        extraction.add_file(key, ".html", value.encode(errors="replace"), "utf-8")
    elif key.startswith("image/") or key == "application/pdf":
        extraction.add_file(key, "", base64.b64decode(value))
    else:
        extraction.add_if_passage(value)
