"""Files as people save them, and those that cannot be read."""

# ruff: noqa: RUF001
import io
import random
from email.message import EmailMessage

import pypdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from dandyroll_gateway.documents import LimitError, UnreadableError, parts, sandbox
from dandyroll_gateway.documents.files import read_document
from dandyroll_gateway.documents.pdf import MAX_PAGES
from dandyroll_harness import containers, copies
from dandyroll_harness.containers import mail, open_document, saved, word, zipped

TEXT = "“It\u2019s a café,” she said – and ordered the soup of the day, with bread and a glass of water."
RUSSIAN = "Это обычный текст на русском языке. " * 4


def scan():
    return saved(lambda file: Image.new("L", (40, 40)).save(file, "PDF"))


def blank_pdf(pages, password=None):
    writer = pypdf.PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(10, 10)
    if password:
        writer.encrypt(password)
    return saved(writer.write)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((TEXT, encoding) for encoding in ("utf-16", "utf-16-le", "utf-32", "cp1252")),
        *((text, "cp1252") for text in ("La città è bella.", "Il a été à Paris.", "Grüße aus Köln", "It’s fine")),
        (RUSSIAN, "cp1251"),
        ("これは日本語の文章です。", "cp932"),
        ("ภาษาไทยเป็นภาษาที่มีระดับเสียงของคำแน่นอน\n", "cp874"),
    ],
)
def test_text_in_any_usual_encoding(text, encoding):
    assert read_document("a.txt", text.encode(encoding)).text == text


def test_utf8_that_is_cut_inside_a_character_is_still_text():
    assert read_document("a.txt", "città è".encode()[:-1]).text == "città \ufffd"


@pytest.mark.parametrize(
    ("charset", "text", "encoding"),
    [("iso-8859-1", TEXT, "cp1252"), ("windows-874", "ไทย", "cp874"), ("", TEXT, "utf-8"), ("x-new", TEXT, "utf-8")],
)
def test_a_charset_means_what_it_does_in_a_browser(charset, text, encoding):
    declared, body = f"; charset={charset}" if charset else "", text.encode(encoding)
    assert read_document("a.eml", f"Content-Type: text/plain{declared}\n\n".encode() + body).text == text
    assert read_document("a.html", f'<meta content="text/html{declared}"><p>'.encode() + body).text == text


def test_a_page_gives_its_markdown_and_nothing_of_its_scripts():
    page = "<!DOCTYPE html><script>a()</script><style>p {}</style><h2>Top</h2><ul><li><b>One</b>: a_b</li></ul>"
    assert read_document("-", page.encode()) == ("## Top\n\n\u2022 **One**: a_b", "html", ())


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<ul><li>one<li>two</ul>", "• one\n• two"),
        ("<ol start=3><li>a<ul><li>b</ul><li>c</ol>", "3.\ta\n   • b\n4.\tc"),
        ("<p>one<p>two <i> and </i> <code>x</code>", "one\n\ntwo *and* `x`"),
        ("<p>a<br>b<br><br>c", "a\nb\n\nc"),
        ('<div style="white-space: pre-wrap">a\n  b</div>', "a\n  b"),
        ('<pre><code class="language-py">if a:\n    b\n\nc\n</code></pre>', "```py\nif a:\n    b\n\nc\n```"),
        ("<table><tr><td><p>one<p>two<td>three</table>", "one\n\ntwo\n\nthree"),
        ("<table><tr><th>a<th>b<tr><td><p>1<td><p>2</table>x", "| a | b |\n| --- | --- |\n| 1 | 2 |\n\nx"),
        pytest.param("<div>" * 5000 + "deep", "deep", id="deep"),
    ],
)
def test_html_is_laid_out_as_a_browser_does(html, text):
    assert read_document("a.html", html.encode()).text == text


TAGS = "p b i table tr td ul li pre br h1 select svg title /p /b /td /table /ul"


@settings(max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(TAGS.split())))
def test_no_nesting_of_tags_loses_a_word(tags):
    text = read_document("a.html", "".join(f"w{n}. <{tag}>" for n, tag in enumerate([*tags, "p"])).encode()).text
    assert all(f"w{n}." in text for n in range(len(tags)))


def test_a_word_file_gives_its_headings_lists_and_bold():
    saved_file = copies.word(copies.rendered("## Top\n\n1. **One**: a\n2. Two\n\nThen:\n\n- b\n- c"))
    assert read_document("-", saved_file) == ("## Top\n\n1.\t**One**: a\n2.\tTwo\n\nThen:\n\n• b\n• c", "docx", ())


def test_code_in_a_word_file_keeps_its_indentation():
    assert read_document("-", copies.word(copies.rendered("```\nif a:\n    b()\n```"))).text == "if a:\n    b()"


def test_a_carriage_return_in_word_parts_two_words():
    assert read_document("-", word("", "<w:p><w:r><w:t>a</w:t><w:cr/><w:t>b</w:t></w:r></w:p>")).text == "a\nb"


def test_an_open_document_gives_its_headings_lists_and_bold():
    body = (
        '<style:style style:name="T1"><style:text-properties fo:font-weight="bold"/></style:style>'
        '<text:list-style style:name="L1"><text:list-level-style-number text:level="1"/></text:list-style>'
        '<text:h text:outline-level="2">Top</text:h><text:list text:style-name="L1"><text:list-item><text:p>'
        '<text:span text:style-name="T1">One</text:span>:<text:s text:c="2"/>a</text:p></text:list-item></text:list>'
    )
    assert read_document("-", open_document("text", body)) == ("## Top\n\n1.\t**One**:  a", "odt", ())


def test_a_mail_gives_its_bodies_and_attachments_and_names_what_it_could_not_read():
    forwarded = EmailMessage()
    forwarded.set_content("Forwarded.", cte="quoted-printable")
    message = mail("Plain.", ("a.docx", word("Attached.")), ("scan.pdf", scan()), html="<p><b>Rich</b>.</p>")
    message.add_attachment(forwarded)
    text, form, unread = read_document("-", bytes(message))
    assert (text.split(), form) == (["**Rich**.", "Plain.", "Attached.", "Forwarded."], "eml")
    assert unread == ("scan.pdf: page 1: it is a picture; run OCR on it first",)


def test_a_page_number_does_not_hide_that_a_page_is_a_picture():
    def add_scan(writer):
        writer.append(io.BytesIO(scan()))
        writer.pages[1].merge_page(pypdf.PdfReader(io.BytesIO(containers.pdf("2"))).pages[0])

    assert read_document("-", containers.pdf(TEXT, add_scan)).unread == (
        "page 2: it is a picture; run OCR on it first",
    )


def test_a_logo_is_no_page_of_text():
    logo = Image.new("RGB", (1800, 500), "white")
    ImageDraw.Draw(logo).text((20, 100), "Acme & Sons", "navy", ImageFont.load_default(280))
    assert read_document("-", word(TEXT, "", {"word/media/1.png": saved(lambda f: logo.save(f, "PNG"))})).unread == ()


@pytest.mark.parametrize("change", ["turned", "transparent", "faint"])
def test_a_picture_of_text_is_noticed_however_it_was_saved(change):
    page = Image.open(io.BytesIO(containers.picture(TEXT * 9)))
    black = Image.new("L", page.size)
    changed = {
        "turned": page.rotate(90, expand=True),
        "transparent": Image.merge("LA", (black, page.point(lambda grey: 255 - grey))),
        "faint": page.point(lambda grey: 230 + grey // 10),
    }
    assert parts.may_show_text(changed[change])


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("scan.pdf", scan, "OCR"),
        ("long.pdf", lambda: blank_pdf(MAX_PAGES + 1), "1,000 pages"),
        ("locked.pdf", lambda: blank_pdf(1, "secret"), "locked"),
        ("cut.pdf", lambda: scan()[:200], "damaged"),
        ("bomb.docx", lambda: word(" " * parts.MAX_MARKUP_BYTES), "unpacked"),
        ("many.zip", lambda: zipped({str(n): "" for n in range(parts.MAX_PARTS)}), "10,000 parts"),
        ("other.docx", lambda: b"text", "not what its name says"),
        ("old.doc", lambda: b"\xd0\xcf\x11\xe0" + bytes(100), "save it as .docx"),
        ("a.rtf", lambda: b"{\\rtf1 text}", "RTF file cannot be read; save it as .docx"),
        ("a.7z", lambda: b"7z\xbc\xaf\x27\x1c", "unpack it"),
        ("photo.png", lambda: containers.picture(TEXT * 9), "picture that may show text; run OCR"),
        ("program", lambda: b"\x7fELF" + bytes(9) + random.Random(0).randbytes(999), "not text"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, make, cause):
    with pytest.raises(UnreadableError, match=cause):
        read_document(name, make())


@pytest.mark.parametrize("name", ["comment.docx", "stamp.pdf", "apple.eml", "output.ipynb", "member.zip", "frame.html"])
def test_a_damaged_file_is_read_or_refused_but_raises_nothing_else(name):
    rng, sound = random.Random(name), containers.PLACES[name](TEXT * 3, RUSSIAN)
    for _ in range(25):
        at = rng.randrange(len(sound))
        try:
            document = read_document(name, sound[:at] + rng.randbytes(rng.choice((0, 3))) + sound[at + 3 :])
        except UnreadableError as error:
            assert "soup" not in str(error)
        else:
            assert document.text


@pytest.mark.slow
def test_a_long_table_is_read_within_the_limit_on_memory():
    row = "<w:tr>" + "<w:tc><w:p><w:r><w:t>a</w:t></w:r></w:p></w:tc>" * 2 + "</w:tr>"
    assert read_document("-", word("", f"<w:tbl>{row * 90_000}</w:tbl>")).text.count("| a | a |") == 90_000
    assert read_document("a.html", b"<table>" + b"<tr><td>a<td>a" * 280_000).text.count("| a | a |") == 280_000


@pytest.mark.slow
def test_a_small_page_that_grows_without_bound_is_refused_and_the_next_file_is_read():
    """An HTML5 parser opens every unclosed `<b>` again in each paragraph."""
    page = "<p>" + "".join(f"<b id={n}>" for n in range(3000)) + "<p>x" * 3000
    with pytest.raises(UnreadableError, match="500 MB"):
        read_document("a.html", page.encode())
    assert read_document("a.html", b"<p>next").text == "next"


@pytest.mark.slow
def test_a_parser_that_never_ends_is_stopped():
    with pytest.raises(LimitError, match="far longer"):
        sandbox.run(sum, range(10**15))
