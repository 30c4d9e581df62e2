"""Files as people save them, and those that cannot be read."""

# ruff: noqa: RUF001
import io
import zipfile
from email.message import EmailMessage

import pypdf
import pytest
from PIL import Image

from dandyroll_gateway.attribution import documents
from dandyroll_gateway.attribution.documents import UnreadableError, read_document
from dandyroll_harness import copies

TEXT = "“It\u2019s a café,” she said – and ordered the soup of the day, with bread and a glass of water."
RUSSIAN = "Это обычный текст на русском языке. " * 4


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def scan():
    return saved(lambda file: Image.new("L", (40, 40)).save(file, "PDF"))


def blank_pdf(pages, password=None):
    writer = pypdf.PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(10, 10)
    if password:
        writer.encrypt(password)
    return saved(writer.write)


def zipped(name, content):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, content)

    return saved(write)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(TEXT, "utf-16"), (TEXT, "utf-16-le"), (TEXT, "utf-32"), (TEXT, "cp1252"), (RUSSIAN, "cp1251")],
)
def test_text_in_any_usual_encoding(text, encoding):
    assert read_document("a.txt", text.encode(encoding)).text == text


def test_a_page_gives_its_markdown_and_nothing_of_its_scripts():
    page = "<!DOCTYPE html><script>a()</script><style>p {}</style><h2>Top</h2><ul><li><b>One</b>: a_b</li></ul>"
    assert read_document("-", page.encode()) == ("## Top\n\n\u2022 **One**: a_b", "html", ())


def test_code_in_a_word_file_keeps_its_indentation():
    word = copies.word(copies.rendered("```\nif a:\n    b()\n```"))
    assert read_document("-", word).text.replace("\u00a0", " ") == "if a:\n    b()"


def test_a_mail_gives_its_body_and_attachments_and_names_what_it_could_not_read():
    mail, forwarded = EmailMessage(), EmailMessage()
    forwarded.set_content("Forwarded.", cte="quoted-printable")
    mail.set_content("Plain.")
    mail.add_alternative("<p><b>Rich</b>.</p>", subtype="html")
    mail.add_attachment(copies.word("<body><p>Attached.</p></body>"), "application", "octet-stream", filename="a.docx")
    mail.add_attachment(scan(), "application", "pdf", filename="scan.pdf")
    mail.add_attachment(forwarded)
    text, form, (unread,) = read_document("-", bytes(mail))
    assert (text.split(), form) == (["**Rich**.", "Attached.", "Forwarded."], "eml")
    assert "part 3" in unread and "OCR" in unread


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("scan.pdf", scan, "OCR"),
        ("long.pdf", lambda: blank_pdf(documents.MAX_PAGES + 1), "1,000 pages"),
        ("locked.pdf", lambda: blank_pdf(1, "secret"), "locked"),
        ("cut.pdf", lambda: scan()[:200], "damaged"),
        ("bomb.docx", lambda: zipped("word/document.xml", " " * (documents.MAX_MARKUP_BYTES + 1)), "unpacked"),
        ("other.zip", lambda: zipped("a.txt", "text"), "not what its name says"),
        ("old.doc", lambda: b"\xd0\xcf\x11\xe0" + bytes(100), "save it as .docx"),
        ("deep.html", lambda: b"<div>" * 5000, "damaged"),
        ("photo.png", lambda: saved(lambda file: Image.new("L", (40, 40)).save(file, "PNG")), "not text"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, make, cause):
    with pytest.raises(UnreadableError, match=cause):
        read_document(name, make())
