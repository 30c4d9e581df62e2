"""Tell a file's format, and hand it to its reader. A new format needs a signature and a case in `_read`."""

import base64
import bz2
import gzip
import io
import json
import lzma
import re
import sys
import tarfile
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any
from zipfile import ZipFile

from dandyroll_gateway.documents import mail, markup, office
from dandyroll_gateway.documents.parts import MAX_BYTES, Account, PartError, Section, decode

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 20_000
OLE = b"\xd0\xcf\x11\xe0"

DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": zstd.open,
}

_SIGNATURES = {
    form: re.compile(pattern, re.DOTALL)
    for form, pattern in {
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
        "ole": OLE,
        "rtf": rb"\{\\rtf",
        "postscript": rb"%!PS",
        "7z": rb"7z\xbc\xaf|Rar!\x1a",
        "media": rb"....ftyp|ID3[\x02-\x04]|OggS\0|RIFF....(?:WAVE|AVI )|\x1a\x45\xdf\xa3",
        "metafile": rb"\x01\0\0\0.{36} EMF|\xd7\xcd\xc6\x9a|VCLMTF",
        "tnef": rb"\x78\x9f\x3e\x22",
    }.items()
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
_SUFFIXES = {".pdf": "pdf", ".html": "html", ".htm": "html", ".xhtml": "html", ".svg": "html"}
_SUFFIXES |= {".eml": "eml", ".mbox": "mbox", ".ipynb": "ipynb"}
_SUFFIXES |= dict.fromkeys((".docx", ".pptx", ".xlsx", ".odt", ".odp", ".ods", ".zip"), "zip")
_HTML = re.compile(rb"\W{0,3}\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|html|svg)", re.IGNORECASE)
_XML = re.compile(rb"\W{0,3}<\?x.{0,500}<(?:office:document|w:wordDocument|pkg:package|x:xmpmeta|rdf:RDF)", re.DOTALL)
_MAIL = re.compile(rb"(?:[\w-]+:.*\n(?:[ \t].*\n)*+)*?(?:MIME-Version|Message-ID):", re.IGNORECASE)
_NOTEBOOK = re.compile(rb'\s*\{\s*"cells"\s*:\s*\[\s*\{.*"cell_type"', re.DOTALL)


def format_of(name: str, head: bytes) -> str:
    """The content decides. The name does where the content leaves it open."""
    head = head[:HEAD_BYTES]
    if form := next((form for form, signature in _SIGNATURES.items() if signature.match(head)), None):
        return form
    if mail.MAILBOX.match(head):
        return "mbox"
    if form := _SUFFIXES.get("." + name.rpartition(".")[2].lower() if "." in name else ""):
        return form
    sniffed = {"html": _HTML, "xml": _XML, "eml": _MAIL, "ipynb": _NOTEBOOK}
    return next((form for form, start in sniffed.items() if start.match(head)), "text")


def read_file(name: str, data: bytes, cells: bool) -> tuple[str, dict[str, Section]]:
    """The file's format and its sections."""
    account = Account(_read, cells=cells)
    account.count_unpacked(len(data))
    return account.file("", name, data), account.sections


def _read(account: Account, name: str, data: bytes, charset: str | None) -> str:
    match form := format_of(name, data):
        case "text":
            account.text(decode(data, charset))
        case "html":
            markup.read_html(account, data, charset)
        case "xml":
            office.read_xml(account, data, "docx" if b"<w:body" in data else "xml")
        case "eml":
            mail.read_mail(account, data)
        case "mbox":
            for number, message in enumerate(mail.messages_in(io.BytesIO(data)), start=1):
                account.file(f"message {number}", ".eml", message)
        case "pdf":
            from dandyroll_gateway.documents.pdf import read_pdf  # pypdf is slow to import

            read_pdf(account, data)
        case "ipynb":
            _read_notebook(account, json.loads(data))
        case "picture":
            account.picture(data)
        case "font":
            pass
        case "zip" if package := office.package_format(archive := ZipFile(io.BytesIO(data))):
            office.read_package(account, archive, package)
            return package
        case "zip" | "tar":
            for inner, opened in members_of(form, io.BytesIO(data)):
                with account.part(inner), opened() as file:
                    _read_packed(account, inner, file)
        case _ if form in DECOMPRESSORS:
            _read_packed(account, PurePath(name).stem, DECOMPRESSORS[form](io.BytesIO(data)))
        case _:
            raise PartError(_NOT_READ[form])
    return form


def members_of(form: str, file: IO[bytes]) -> Iterator[tuple[str, Callable[[], IO[bytes]]]]:
    """Each file in a zip or tar archive: its name, and a function that opens it. macOS's own records are left out."""
    if form == "zip":
        archive = ZipFile(file)
        for member in archive.infolist():
            if not member.is_dir() and not _is_from_macos(member.filename):
                yield member.filename, lambda member=member: archive.open(member)  # type: ignore[misc]
        return
    with tarfile.open(fileobj=file, mode="r|") as tar:
        for entry in tar:
            if entry.isfile() and not _is_from_macos(entry.name):
                yield entry.name, lambda entry=entry: tar.extractfile(entry)  # type: ignore[misc]


def _is_from_macos(name: str) -> bool:
    return PurePath(name).name == ".DS_Store" or (name.startswith("__MACOSX/") and PurePath(name).name[:2] == "._")


def _read_packed(account: Account, name: str, file: IO[bytes]) -> None:
    account.count_unpacked(len(data := file.read(MAX_BYTES + 1)))
    if len(data) > MAX_BYTES:
        raise PartError(f"unpacked, it is larger than {MAX_BYTES // 10**6} MB; split it")
    account.file("", name, data)


def _read_notebook(account: Account, notebook: dict[str, Any]) -> None:
    for number, cell in enumerate(notebook.pop("cells", ()), start=1):
        account.start_section(f"cell {number}")
        with account.part(f"cell {number}"):
            account.text("".join(cell.pop("source", "")))
            _read_notebook_value(account, "", cell)
    account.start_section("")
    _read_notebook_value(account, "", notebook)


def _read_notebook_value(account: Account, key: str, value: Any) -> None:
    """Outputs and attachments have their media type as key. Long strings are stored as lists of lines."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "".join(value)
    if isinstance(value, dict | list):
        for inner_key, inner in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            _read_notebook_value(account, inner_key, inner)
    elif not isinstance(value, str):
        return
    elif key in ("text", "text/plain", "text/markdown"):
        account.text(value)
    elif key in ("text/html", "image/svg+xml"):
        account.file(key, ".html", value.encode(errors="replace"), "utf-8")
    elif key.startswith("image/") or key == "application/pdf":
        account.file(key, "", base64.b64decode(value))
    else:
        account.aside(value)
