"""Tables, mailboxes, slides and archives give one row for each text, named by its place."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import pickle
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_gateway.documents.files import read_document, zstd
from dandyroll_gateway.documents.rows import rows_in
from dandyroll_harness import containers
from dandyroll_harness.containers import mail, mailbox, saved, workbook, zipped

HEADER, ONE, TWO = ["Account", "Review", "model"], 'Très bon, "vraiment";\nà refaire.', "Déjà vu."
TABLE = [HEADER, ["al", ONE, "gpt-4"], ["bo", TWO, "gpt-4"]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in TABLE[1:]]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
NOTE = "This note is long enough to be a passage of its own, and it stands where no row of the table has it. " * 2


def rows(name, data, **options):
    return list(rows_in(name, io.BytesIO(data), **options))


def found(name, data, **options):
    return [(row.source, row.error or row.text) for row in rows(name, data, **options)]


def as_csv(table, encoding="utf-8", **dialect):
    csv.writer(file := io.StringIO(newline=""), **dialect).writerows(table)
    return file.getvalue().encode(encoding)


FILES = {
    "a.csv": (as_csv(TABLE), ":2", ":3"),
    "excel.CSV": (as_csv(TABLE, "utf-8-sig", quoting=csv.QUOTE_ALL), ":2", ":3"),
    "german.csv": (as_csv(TABLE, "cp1252", delimiter=";"), ":2", ":3"),
    "unicode.txt": (as_csv(TABLE, "utf-16", delimiter="\t"), ":2", ":3"),
    "titled.csv": (
        b"sep=;\r\n" + as_csv([["Reviews, May"], [], *TABLE[:2], ["", ""], TABLE[2]], delimiter=";"),
        ":4",
        ":6",
    ),
    "a.csv.gz": (gzip.compress(as_csv(TABLE)), ":2", ":3"),
    "a.xlsx": (workbook({"May": [["Reviews"], [], *TABLE]}), ":May!B4", ":May!B5"),
    "sheets.xlsx": (workbook({"A": TABLE[:2], "Empty": [], "B": TABLE[::2]}), ":A!B2", ":B!B2"),
    "a.parquet": (saved(lambda file: pq.write_table(pa.Table.from_pylist(RECORDS), file)), ":1", ":2"),
    "a.json": (json.dumps(RECORDS, indent=2).encode("utf-8-sig"), ":1", ":2"),
    "lines.json": (LINES, ":1", ":2"),
    "powershell.jsonl": (LINES.decode().replace("\n", "\r\n\r\n").encode("utf-16"), ":1", ":3"),
    "a.jsonl.gz": (gzip.compress(LINES), ":1", ":2"),
    "a.jsonl.bz2": (bz2.compress(LINES), ":1", ":2"),
    "a.jsonl.xz": (lzma.compress(LINES), ":1", ":2"),
    "a.jsonl.zst": (zstd.compress(LINES), ":1", ":2"),
    "a.zip": (
        zipped({"in/a.xlsx": workbook({"S": TABLE}), "__MACOSX/._a": "\0"}),
        "/in/a.xlsx:S!B2",
        "/in/a.xlsx:S!B3",
    ),
    "a.tgz": (containers.tarred("a.jsonl", LINES), "/a.jsonl:1", "/a.jsonl:2"),
}


class Pipe(io.RawIOBase):
    """A stream that cannot seek, and gives its pieces one at a time."""

    def __init__(self, pieces):
        self.pieces, self.piece = iter(pieces), b""

    def readable(self):
        return True

    def readinto(self, buffer):
        self.piece = self.piece or next(self.pieces, b"")
        size = min(len(buffer), len(self.piece))
        buffer[:size], self.piece = self.piece[:size], self.piece[size:]
        return size


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_rows_and_no_hints(name):
    data, *places = FILES[name]
    for file in (io.BytesIO(data), Pipe([data])):
        got = list(rows_in(name, file, text_field="review"))
        assert [(row.source, row.text, row.field("account"), row.hints) for row in got] == [
            (name + places[0], ONE, "al", {}),
            (name + places[1], TWO, "bo", {}),
        ]
        assert sum(row.size for row in got) == len(data) and pickle.loads(pickle.dumps(got)) == got


@given(
    st.lists(st.text("ab ,;\t\"'\n|é", min_size=1).map("x{}".format), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_text_survives_any_csv_dialect(texts, delimiter, line_end):
    data = as_csv([["n", "text"], *enumerate(texts)], delimiter=delimiter, lineterminator=line_end)
    assert [row.text for row in rows("a.csv", data)] == texts


def test_a_bad_row_is_named_and_the_rest_go_on():
    data = b'id,text\n1,"never closed\n2,fine\n3,one,too many\n4,"quoted, fine"\n'
    assert found("a.csv", data) == [
        ("a.csv:2", "a quote is not closed, or not doubled"),
        ("a.csv:3", "fine"),
        ("a.csv:4", "it has 3 cells, and the header has 2"),
        ("a.csv:5", "quoted, fine"),
    ]
    lines = rows("a.jsonl", b'{"text": 1}\n{"te\n7\n{"text": "caf\xe9"}\n{"body": "x"}\n{"text": "fine"}')
    causes = ["a string", "JSON object", "JSON object", "UTF-8", "--text-field. There are: body"]
    assert all(cause in row.error for cause, row in zip(causes, lines[:-1], strict=True))
    assert (lines[-1].source, lines[-1].text) == ("a.jsonl:6", "fine")


@pytest.mark.parametrize(("name", "pack"), [("a.json", bytes), ("a.jsonl.gz", gzip.compress)])
def test_a_file_that_is_cut_short_gives_its_rows_and_then_says_so(name, pack):
    records = [json.dumps({"text": f"Text {number}"}) for number in range(1000)]
    data = pack((f"[{','.join(records)}]" if name == "a.json" else "\n".join(records)).encode())
    *sound, last = rows(name, data[: len(data) // 2])
    assert len(sound) > 300 and all(row.text for row in sound) and last.error


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet"])
def test_a_missing_column_is_said_once_with_the_columns_that_there_are(name):
    (row,) = rows(name, FILES[name][0], text_field="body")
    assert "`body`" in row.error and "Account, Review, model" in row.error


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet"])
def test_without_a_text_column_all_cells_of_a_row_are_examined(name):
    assert [row.text for row in rows(name, FILES[name][0])] == [f"al\n\n{ONE}\n\ngpt-4", f"bo\n\n{TWO}\n\ngpt-4"]


def test_text_in_a_column_that_nobody_ruled_out_is_named_as_unread():
    data = as_csv([["text", "reply"], [ONE, NOTE]])
    assert "column reply" in rows("a.csv", data)[0].unread[0]
    assert rows("a.csv", data, text_field="text")[0].unread == ()


def test_a_table_without_a_header_loses_no_row():
    assert found("a.csv", as_csv([[NOTE], [TWO]])) == [("a.csv:1", NOTE), ("a.csv:2", TWO)]


def test_a_cell_that_says_text_is_no_header():
    assert found("a.csv", b",kind,body\n0,image,One\n1,text,Two") == [
        ("a.csv:2", "0\n\nimage\n\nOne"),
        ("a.csv:3", "1\n\ntext\n\nTwo"),
    ]


def test_prose_that_begins_with_from_is_no_mailbox():
    assert rows("a.txt", data := b"From Monday at 9:30 we are open.\n")[0].file == ("a.txt", data)


def test_json_has_hints_only_where_no_text_field_is_named():
    line = b'{"id": 7, "text": "a", "model": "gpt-4", "other": 1}'
    assert rows("a.jsonl", line)[0].hints == {"id": 7, "model": "gpt-4"}
    assert rows("a.jsonl", line, text_field="text")[0].hints == {"id": 7}


def test_json_without_texts_is_one_text_since_a_model_may_have_written_it():
    assert rows("a.json", data := b'[{"city": "Oslo"}]')[0].file == ("a.json", data)
    assert rows("a.json", data := b'{"choices": [{"text": "a"}]}')[0].file == ("a.json", data)
    assert found("a.json", b'{\n"id": 1,\n"text": "a"}') == [("a.json:1", "a")]
    assert found("a.json", b'["one", "two"]') == [("a.json:1", "one"), ("a.json:2", "two")]


def test_what_a_workbook_holds_besides_its_cells_is_a_row_of_its_own():
    members = {"xl/media/1.png": containers.picture(NOTE * 5), "xl/unused.xml": "<sst><si><t>A cell</t></si></sst>"}
    data = zipped(members, workbook({"A": TABLE}, comment=NOTE))
    *_, rest = rows("a.xlsx", data, text_field="Review")
    assert (rest.source, rest.text.strip()) == ("a.xlsx:other parts", NOTE.strip())
    assert rest.unread == ("xl/media/1.png: it is a picture that may show text; run OCR on it first",)


def test_a_mailbox_gives_each_message_with_its_sender():
    data = mailbox(mail("One.\n\n>From here.", sender="Al <AL@example.com>"), mail("Two.", sender="bo@example.com"))
    assert [(row.source, row.field("From"), read_document(*row.file).text.strip()) for row in rows("inbox", data)] == [
        ("inbox:message 1", "al@example.com", "One.\n\nFrom here."),
        ("inbox:message 2", "bo@example.com", "Two."),
    ]


def test_slides_come_with_their_notes_and_cells_with_their_outputs():
    deck = containers.slides("One", "Two", notes="Say")
    assert found("a.pptx", deck) == [("a.pptx:slide 1", "One"), ("a.pptx:slide 2", "Two\n\nSay")]
    deck = containers.open_document("presentation", "<draw:page><text:p>One</text:p></draw:page>" * 2)
    assert found("a.odp", deck) == [("a.odp:slide 1", "One"), ("a.odp:slide 2", "One")]
    book = containers.notebook("a = 1\nb = 2", "print(a)", outputs=[{"text": ["1"]}])
    assert found("a.ipynb", book) == [("a.ipynb:cell 1", "a = 1\nb = 2"), ("a.ipynb:cell 2", "print(a)\n\n1")]


@pytest.mark.parametrize("name", ["a.json", "powershell.jsonl"])
def test_piped_json_with_a_bom_gives_its_rows(name):
    assert [row.text for row in rows("-", FILES[name][0], text_field="review")] == [ONE, TWO]


def test_a_pipes_row_is_given_before_the_next_is_read():
    assert next(rows_in("-", Pipe(map(bytes, [b'{"text": "a"}\n', None])), jsonl=True)).text == "a"


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.jsonl", "", json.dumps({"text": NOTE * 50}) + "\n"),
        ("a.json", "[", json.dumps({"text": NOTE * 50}) + ","),
        ("a.csv", "text\n", f'"{NOTE * 50}"\n'),
        ("a.mbox", "", mailbox(mail(NOTE * 50)).decode()),
    ],
    ids=["JSON Lines", "JSON", "CSV", "mailbox"],
)
def test_memory_does_not_grow_with_the_number_of_rows(name, start, row):
    endless = rows_in(name, Pipe(itertools.chain([(start + row).encode()], itertools.repeat(row.encode()))))
    next(endless)
    tracemalloc.start()
    assert not any(each.error for each in itertools.islice(endless, 1000))  # 10 MB
    assert tracemalloc.get_traced_memory()[1] < 3 * 10**6
    tracemalloc.stop()
