"""Mail and mailboxes. Every part is read, also each alternative, since nothing makes two alternatives agree."""

import email
import re
from collections.abc import Iterable, Iterator
from email.errors import HeaderParseError
from email.header import decode_header, make_header
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import parseaddr

from dandyroll_gateway.documents.parts import MAX_BYTES, Extraction

MAILBOX = re.compile(rb"From \S* +(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? +\w{1,3} +\w{1,3} [\d ]+:\d\d.{0,40}\n")
"""The line before each message of a mailbox."""

_ESCAPED_FROM = re.compile(rb">+From ")
_ROUTING = re.compile(
    r"received|dkim|domainkey|arc-|authentication|autocrypt|references|to$|b?cc$|list-|content-(?:type|disposition)"
    r"|x-(?:ms|microsoft|forefront|google|gm|ymail|spam|received|sg)\b",
    re.IGNORECASE,
)
"""Headers that mail servers fill with addresses and signatures."""
_SIGNATURES = ("application/pkcs7-signature", "application/x-pkcs7-signature", "application/pgp-signature")


def read_mail(extraction: Extraction, data: bytes) -> None:
    _read_part(extraction, email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf")))


def _read_part(extraction: Extraction, part: Message) -> None:
    if part.is_multipart():
        inner = [each for each in part.get_payload() if isinstance(each, Message)]
        for each in reversed(inner) if part.get_content_subtype() == "alternative" else inner:  # the richest first
            _read_part(extraction, each)
        extraction.add_if_passage(part.preamble or "", part.epilogue or "")
    elif (kind := part.get_content_type()) not in _SIGNATURES:
        data, name = part.get_payload(decode=True), _decoded(part.get_filename(""))
        assert isinstance(data, bytes)
        label = name or f"its {kind} part"
        extraction.add_file(label, ".html" if kind == "text/html" else name, data, part.get_content_charset())
    extraction.add_if_passage(*(_decoded(value) for name, value in part.raw_items() if not _ROUTING.match(name)))


def _decoded(header: str) -> str:
    """Unfold a header and decode its encoded words. One that is malformed stays as it is."""
    header = re.sub(r"\r?\n(?=[ \t])", "", header.encode(errors="surrogateescape").decode(errors="replace"))
    try:
        return str(make_header(decode_header(header)))
    except (LookupError, ValueError, HeaderParseError):
        return header


def fields_of(data: bytes) -> dict[str, str]:
    """Return the headers that messages can be grouped by. `from` is the bare address, as the name before it varies."""
    headers = BytesHeaderParser().parsebytes(re.split(rb"\n\r?\n", data[:200_000], maxsplit=1)[0])
    fields = {name.lower(): value for name, value in headers.raw_items() if len(value) < 2000}
    sender = {"from": _decoded(parseaddr(fields["from"])[1]).lower()} if "from" in fields else {}
    return {name: _decoded(value) for name, value in fields.items()} | sender


def messages_in(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the messages of a mailbox. One that is too large is cut just past the limit."""
    message = bytearray()
    for line in lines:
        if MAILBOX.match(line[:1000]):
            if message.strip():
                yield bytes(message)
            message.clear()
        elif len(message) <= MAX_BYTES:
            message += line[1:] if _ESCAPED_FROM.match(line) else line
    if message.strip():
        yield bytes(message)
