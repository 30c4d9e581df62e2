"""Changes that keep a text's words, and every place in every kind of file where a text can stand."""

import base64
import codecs
import gzip
import io
import json
import quopri
import re
import tarfile
import textwrap
import urllib.parse
import zipfile
from email.message import EmailMessage
from html import escape

import docx
import openpyxl
import pptx
from PIL import Image, ImageDraw, ImageFont
from pypdf import PdfWriter
from pypdf.annotations import Text
from pypdf.generic import ArrayObject, DecodedStreamObject, DictionaryObject, NameObject, NumberObject, TextStringObject

from dandyroll_harness import copies

SEPARATORS = ["\t", "\n", "\n\n", ".", ". ", ", ", "-", "_", "/", "|", " | ", "+", "*", "\u00b7", " \u2022 ", "0", ""]
SEPARATORS += [" " * 5, " ......... ", "\r\n", "<br>"]

CASES = {
    "capitals": lambda text, _: text.upper(),
    "lower case": lambda text, _: text.lower(),
    "title case": lambda text, _: text.title(),
    "swapped case": lambda text, _: text.swapcase(),
    "random case": lambda text, rng: "".join(rng.choice((sign.lower(), sign.upper())) for sign in text),
    "random words in capitals": lambda text, rng: re.sub(r"\w+", lambda m: rng.choice((m[0], m[0].upper())), text),
}


def _some_separators(text, rng):
    share, separators = rng.uniform(0.1, 1), rng.sample(SEPARATORS, rng.randint(1, 8))
    return re.sub(" ", lambda _: rng.choice(separators) if rng.random() < share else " ", text)


SPACINGS = {
    "one separator": lambda text, rng: text.replace(" ", rng.choice(SEPARATORS)),
    "some separators": _some_separators,
    "a narrow column": lambda text, rng: textwrap.fill(text, rng.randint(12, 50)),
    "a diff": lambda text, _: "@@ -0,0 +1,9 @@\n" + textwrap.indent(textwrap.fill(text), "+"),
    "a quoted reply": lambda text, _: textwrap.indent(textwrap.fill(text), "> "),
    "letters apart": lambda text, _: " ".join(text),
}
ENCODINGS = {
    "disguised": lambda text, _: copies.disguised(text),
    "base64": lambda text, _: base64.encodebytes(text.encode()).decode(),
    "quoted-printable": lambda text, _: quopri.encodestring(text.encode(), quotetabs=True).decode(),
    "URL": lambda text, _: urllib.parse.quote(text),
    "JSON": lambda text, _: json.dumps(text),
    "entities": lambda text, _: re.sub("[ aeiou]", lambda sign: f"&#{ord(sign[0])};", text),
    "ROT13": lambda text, _: codecs.encode(text, "rot13"),
    "mojibake": lambda text, _: text.replace(" ", "\u00a0").encode().decode("cp1252", "replace"),
}


def changed(text, rng):
    """The text with a random mix of changes, and their names."""
    names = []
    for changes, chance in ((CASES, 0.5), (SPACINGS, 0.6), (ENCODINGS, 0.25)):
        if rng.random() < chance:
            names.append(rng.choice(list(changes)))
            text = changes[names[-1]](text, rng)
    return text, names


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(members, base=None):
    """A zip file with these members, and the others of the zip file `base`."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        old = base and zipfile.ZipFile(io.BytesIO(base))
        for name, content in ({name: old.read(name) for name in (old.namelist() if old else ())} | members).items():
            archive.writestr(name, content)
    return file.getvalue()


def picture(text, form="PNG"):
    """The start of the text, printed."""
    image = Image.new("L", (700, 500), 255)
    ImageDraw.Draw(image).text((10, 10), textwrap.fill(text[:2000], 90), font=ImageFont.load_default(14))
    return saved(lambda file: image.save(file, form))


def _run(text, tag="t"):
    return f'<w:r><w:{tag} xml:space="preserve">{escape(text)}</w:{tag}></w:r>'


def word_part(root, content):
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    return f'<w:{root} xmlns:w="{namespace}">{content}</w:{root}>'


def word(text, body="", members=None):
    """A Word file of the text, with more XML in its body, and more members."""
    document = word_part("document", f"<w:body><w:p>{_run(text)}</w:p>{body}</w:body>")
    return zipped({"[Content_Types].xml": "<Types/>", "word/document.xml": document} | (members or {}))


def _word_with(add):
    def make(text, other):
        document = docx.Document()
        add(document, document.add_paragraph(other), text)
        return saved(document.save)

    return make


def slides(*texts, notes=None):
    deck = pptx.Presentation()
    for text in texts:
        (slide := deck.slides.add_slide(deck.slide_layouts[1])).placeholders[1].text = text
    if notes:
        slide.notes_slide.notes_text_frame.text = notes
    return saved(deck.save)


def workbook(sheets, comment=None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if comment:
        sheet["A1"].comment = openpyxl.comments.Comment(comment, "Al")
    return saved(book.save)


def open_document(kind, body, members=None):
    names = " ".join(f'xmlns:{name}="urn:{name}"' for name in ("office", "text", "draw", "table", "style", "fo"))
    content = f"<office:document-content {names}><office:body>{body}</office:body></office:document-content>"
    return zipped({"mimetype": f"application/vnd.oasis.opendocument.{kind}", "content.xml": content} | (members or {}))


def pdf_object(value):
    """A value for pypdf, from dictionaries, lists, numbers and strings. Bytes under `stream` make a stream."""
    if isinstance(value, dict):
        made = DecodedStreamObject() if "stream" in value else DictionaryObject()
        made.update({NameObject(f"/{key}"): pdf_object(each) for key, each in value.items() if key != "stream"})
        if "stream" in value:
            made.set_data(value["stream"])
        return made
    if isinstance(value, list):
        return ArrayObject(map(pdf_object, value))
    if isinstance(value, str):
        return NameObject(value) if re.fullmatch(r"/\w+", value) else TextStringObject(value)
    return NumberObject(value) if isinstance(value, int) else value


def _printed(text):
    lines = (line.encode("cp1252", "replace").hex() for line in text.split("\n"))
    font = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica", "Encoding": "/WinAnsiEncoding"}
    drawing = "BT /F 7 Tf 30 820 Td " + "".join(f"<{line}> Tj 0 -9 Td " for line in lines) + "ET"
    return {"Resources": {"Font": {"F": font}}, "stream": drawing.encode()}


def pdf(text, change=lambda _: None):
    writer, printed = PdfWriter(), _printed(text)
    page = writer.add_blank_page(595, 842)
    contents = writer._add_object(pdf_object({"stream": printed["stream"]}))
    page.update(pdf_object({"Resources": printed["Resources"], "Contents": contents}))
    change(writer)
    return saved(writer.write)


def _stamp(writer, text):
    look = writer._add_object(pdf_object({"Subtype": "/Form", "BBox": [0, 0, 595, 842]} | _printed(text)))
    writer.add_annotation(0, pdf_object({"Subtype": "/Stamp", "Rect": [0, 0, 595, 842], "AP": {"N": look}}))


def _in_catalog(text, key, value):
    def change(writer):
        writer.root_object[NameObject(key)] = writer._add_object(pdf_object(value))

    return pdf(text, change)


def mail(text, *attachments, html=None, sender="al@example.com", **options):
    message = EmailMessage()
    message["From"] = sender
    message.set_content(text, **options)
    if html:
        message.add_alternative(html, subtype="html")
    for name, data in attachments:
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message


def _apple_mail(text, other):
    message = mail(other, html=page(other))
    message.get_payload(1).add_attachment(word(text), "application", "octet-stream", filename="a.docx")
    return bytes(message)


def _forwarded(text, other):
    (message := mail(other)).add_attachment(mail(text))
    return bytes(message)


def mailbox(*messages):
    return b"".join(b"From al@example.com Mon Jan  4 17:09:17 2027\n" + bytes(each) + b"\n" for each in messages)


def page(text, more=""):
    return f'<!doctype html><div style="white-space: pre-wrap">{escape(text)}</div>{more}'


def notebook(*sources, outputs=()):
    cells = [{"cell_type": "code", "source": text.splitlines(True), "outputs": []} for text in sources]
    cells[-1]["outputs"] = list(outputs)
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}).encode()


def tarred(name, data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        (entry := tarfile.TarInfo(name)).size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def _in_page(markup):
    return lambda text, other: page(other, markup(text)).encode()


def _data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def _paragraph(text):
    return f"<text:p>{escape(text)}</text:p>"


def _scan(text):
    return io.BytesIO(picture(text, "PDF"))


def _opaque(text):
    return b"\0\x07\x81\0" * 50 + gzip.compress(text.encode())


PLACES = {
    "alone.txt": lambda text, _: text.encode(),
    "after.txt": lambda text, other: f"{other}\n\n{text}".encode(),
    "utf-16.txt": lambda text, other: f"{text}\n\n{other}".replace("\n", "\r\n").encode("utf-16"),
    "windows.txt": lambda text, other: f"{text}\n\n{other}".encode("cp1252", "replace"),
    "body.html": _in_page(page),
    "layout-table.html": _in_page(lambda text: f"<table><tr><td>Logo<td><pre>{escape(text)}</pre></table>"),
    "attribute.html": _in_page(lambda text: f'<img alt="{escape(text)}">'),
    "comment.html": _in_page(lambda text: f"<!-- {text.replace('>', '')} -->"),
    "script.html": _in_page(lambda text: f"<script>show({json.dumps(text).replace('<', '')})</script>"),
    "template.html": _in_page(lambda text: f"<template>{page(text)}</template>"),
    "frame.html": _in_page(lambda text: f'<iframe srcdoc="{escape(page(text))}"></iframe>'),
    "text-box.html": _in_page(lambda text: f"<textarea>{escape(text)}</textarea>"),
    "body.docx": lambda text, other: word(other, f"<w:p>{_run(text)}</w:p>"),
    "field.docx": lambda text, other: word(other, f"<w:p><w:fldSimple>{_run(text)}</w:fldSimple></w:p>"),
    "deleted.docx": lambda text, other: word(other, f"<w:p><w:del>{_run(text, 'delText')}</w:del></w:p>"),
    "new-element.docx": lambda text, other: word(other, f"<w:novel>{escape(text)}</w:novel>"),
    "footnote.docx": lambda text, other: word(other, "", {"word/footnotes.xml": word_part("footnotes", _run(text))}),
    "chunk.docx": lambda text, other: word(other, "<w:altChunk/>", {"word/chunk.html": page(text)}),
    "embedded.docx": lambda text, other: word(other, "", {"word/embeddings/a.docx": word(text)}),
    "custom.docx": lambda text, other: word(other, "", {"customXml/item1.xml": f"<a>{escape(text)}</a>"}),
    "comment.docx": _word_with(lambda document, first, text: document.add_comment(first.runs, text)),
    "header.docx": _word_with(lambda document, _, text: document.sections[0].header.add_paragraph(text)),
    "table.docx": _word_with(lambda document, _, text: document.add_table(1, 2).cell(0, 1).add_paragraph(text)),
    "slide.pptx": lambda text, other: slides(other, text),
    "notes.pptx": lambda text, other: slides(other, notes=text),
    "cell.xlsx": lambda text, other: workbook({"A": [[other]], "B": [[1, " " + text]]}),
    "comment.xlsx": lambda text, other: workbook({"A": [[other]]}, comment=text),
    "body.odt": lambda text, other: open_document("text", _paragraph(other) + _paragraph(text)),
    "header.odt": lambda text, other: open_document("text", _paragraph(other), {"styles.xml": _paragraph(text)}),
    "book.epub": lambda text, other: zipped(
        {"mimetype": "application/epub+zip", "1.xhtml": page(other), "2.xhtml": page(text)}
    ),
    "page.pdf": lambda text, other: pdf(f"{other}\n{text}"),
    "note.pdf": lambda text, other: pdf(other, lambda w: w.add_annotation(0, Text(rect=(0, 0, 9, 9), text=text))),
    "stamp.pdf": lambda text, other: pdf(other, lambda writer: _stamp(writer, text)),
    "attachment.pdf": lambda text, other: pdf(other, lambda writer: writer.add_attachment("a.docx", word(text))),
    "field.pdf": lambda text, other: _in_catalog(other, "/AcroForm", {"Fields": [{"FT": "/Tx", "V": text}]}),
    "new-object.pdf": lambda text, other: _in_catalog(other, "/Novel", {"stream": text.encode()}),
    "plain-part.eml": lambda text, other: bytes(mail(text, html=page(other), cte="quoted-printable")),
    "html-part.eml": lambda text, other: bytes(mail(other, html=page(text))),
    "attachment.eml": lambda text, other: bytes(mail(other, ("a.pdf", pdf(text)))),
    "apple.eml": _apple_mail,
    "forwarded.eml": _forwarded,
    "no-boundary.eml": lambda text, _: f'Content-Type: multipart/mixed; boundary="b"\n\n{text}'.encode(),
    "epilogue.eml": lambda text, other: bytes(mail(other, html=page(other))) + text.encode(),
    "second.mbox": lambda text, other: mailbox(mail(other), mail(text)),
    "cell.ipynb": lambda text, other: notebook(other, text),
    "output.ipynb": lambda text, other: notebook(other, outputs=[{"data": {"text/markdown": text}}]),
    "member.zip": lambda text, other: zipped({"a.txt": other, "b/c.zip": zipped({"d.docx": word(text)})}),
    "member.tar.gz": lambda text, _: tarred("a.txt", text.encode()),
}
"""By file name: a function from a text and another text to a file that has both. Dandyroll reads all of these."""

UNREAD_PLACES = {
    "picture.html": _in_page(lambda text: f'<img src="{_data_url(picture(text))}">'),
    "picture.docx": lambda text, other: word(other, "", {"word/media/image1.png": picture(text)}),
    "new-member.docx": lambda text, other: word(other, "", {"word/novel.bin": _opaque(text)}),
    "rtf-chunk.docx": lambda text, other: word(other, "<w:altChunk/>", {"word/chunk.rtf": f"{{\\rtf1 {text}}}"}),
    "scan.pdf": lambda text, other: pdf(other, lambda writer: writer.append(_scan(text))),
    "new-stream.pdf": lambda text, other: _in_catalog(other, "/Novel", {"stream": _opaque(text)}),
    "photo.eml": lambda text, other: bytes(mail(other, ("a.jpg", picture(text, "JPEG")))),
    "new-format.eml": lambda text, other: bytes(mail(other, ("a.novel", _opaque(text)))),
    "picture.ipynb": lambda text, other: notebook(
        other, outputs=[{"data": {"image/png": base64.b64encode(picture(text)).decode()}}]
    ),
}
"""The same, for places that Dandyroll does not read and must name."""
