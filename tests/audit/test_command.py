import csv
import io
import json
import os
import pty
import re
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_gateway.audit.query import QueryError, parse_selection
from dandyroll_gateway.cli.audit import command
from dandyroll_gateway.ledger import store
from dandyroll_harness.processes import DANDYROLL, dandyroll, free_port
from dandyroll_harness.traffic import DAY, FREEDOMS, HOSTILE, RETENTION, config_folder, entry, marked, name_at, row
from tests.audit.recount import check_report, is_unmarked, report_and_records


def audit(folder, *options, status=0):
    result = CliRunner().invoke(command, ["--config", str(folder), *map(str, options)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_every_total_equals_a_recount_of_the_records(mixed_folder):
    report, records = report_and_records(mixed_folder)
    assert len({record["id"] for record in records}) == len(records) == 3000
    assert all(report["total"]["outcomes"].values()) and all(report["total"]["token_fates"].values())
    assert [(r["tenant"], r["time"]) for r in records] == sorted((r["tenant"], r["time"]) for r in records)
    check_report(report, records)

    long = [r for r in records if r["answer"]["tokens"] > 200 and is_unmarked(r)]
    assert [one["id"] for one in report["latest_long_unmarked"]] == sorted((r["id"] for r in long), reverse=True)[:10]
    first_use = min(record["time"] for record in records if record["key"] == "acme-2")
    [rotation] = report["rotations"]
    assert (rotation["previous"], rotation["key"]) == ("acme-1", "acme-2")
    assert datetime.fromisoformat(rotation["time"]) == datetime.fromisoformat(first_use)


def test_filters_apply_to_report_and_records_alike(mixed_folder):
    since = datetime.fromtimestamp(time.time() - DAY, UTC).isoformat(timespec="milliseconds")
    names = {"tenant": "acme", "model": "smol", "key": "acme-2", "workload": "code"}
    report, records = report_and_records(mixed_folder, f"--since={since}", *(f"--{k}={v}" for k, v in names.items()))
    everything = map(json.loads, audit(mixed_folder, "--records").splitlines())
    assert records == [record for record in everything if names.items() <= record.items() and record["time"] >= since]
    assert len(records) > 10
    check_report(report, records)


def test_table_and_csv_hold_the_groups(mixed_folder):
    groups = json.loads(audit(mixed_folder, "--format", "JSON"))["groups"]
    lines = [line.split()[:10] for line in audit(mixed_folder).splitlines()]
    rows = list(csv.DictReader(io.StringIO(audit(mixed_folder, "--format", "csv"))))
    for group, cells in zip(groups, rows, strict=True):
        names = {name: group[name] for name in ("tenant", "model", "workload")}
        counts = {"responses": group["figures"]["responses"]} | group["figures"]["statuses"]
        expected = names | {name: str(count) for name, count in counts.items()}
        assert list(expected.values()) in lines
        assert expected.items() <= cells.items()
        assert sum(int(cell) for name, cell in cells.items() if name.startswith("tokens_")) == int(cells["tokens"])


def test_hostile_labels_stay_text(folder, client, rng):
    story = row(marked(rng, 60, 0.5))
    store.write(client, [entry(story, time.time(), rng, workload=label) for label in HOSTILE])
    assert json.loads(audit(folder, "--format", "json"))["workloads"].keys() == set(HOSTILE)

    table = audit(folder)
    assert all(line.isprintable() for line in table.splitlines())
    assert "[red]x[/]:smile:" in table and r"\x1b[2J" in table

    sheets = [audit(folder, "--format", "csv", *options) for options in ([], ["--records"])]
    for sheet, delimiter in product(sheets, ",;"):
        assert len(sheet.splitlines()) == 1 + len(HOSTILE)
        cells = [cell for line in csv.reader(io.StringIO(sheet), delimiter=delimiter) for cell in line]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


@pytest.mark.parametrize("shape", ["table", "html"])
def test_an_empty_range_says_so(mixed_folder, shape):
    said = audit(mixed_folder, "--tenant", "acme", "--until", "2020-01-01", "--format", shape)
    assert "No records for tenant acme before 2020-01-02 00:00:00 UTC." in said
    assert "Verified" not in said


def test_fail_under(folder, client, rng):
    assert "no records" in audit(folder, "--fail-under", "0", status=3)
    story = marked(rng, 60, 0.5)
    store.write(client, [entry(row(story, status), time.time(), rng) for status in ["marked"] * 7 + ["off"] * 3])
    for passing in ("70", "70%", "0.7", "1%"):
        audit(folder, "--fail-under", passing)
    for options in (["70.1"], ["0.9"], ["1"], ["71", "--records"]):
        assert "7 of 10 responses are detectable" in audit(folder, "--fail-under", *options, status=3)
    assert "expected a percentage" in audit(folder, "--fail-under", "101", status=2)


def test_a_file_takes_its_format_from_its_ending_and_survives_a_failed_run(folder, client, rng, tmp_path):
    file = tmp_path / "report.JSON"
    assert audit(folder, file) == ""
    assert json.loads(before := file.read_text())["headline"]["marked_responses"] is None
    store.write(client, [store.Entry("acme", name_at(time.time(), rng), b"\x09later", RETENTION)])
    for options in ([], ["--records"]):
        assert "format version 9; this Dandyroll reads up to 2" in audit(folder, "-o", file, *options, status=1)
    assert file.read_text() == before and not list(tmp_path.glob(".report*"))


def test_no_format_is_written_under_the_name_of_another(mixed_folder, tmp_path):
    def write(*options):
        return dandyroll("audit", "--config", mixed_folder, "--since", "2020-01", *options, check=False, cwd=tmp_path)

    for options in (["r.pdf"], ["r.xlsx", "--records"], ["r.csv", "--format", "json"], ["--bundle", "r.html"]):
        refused = write(*options)
        assert refused.returncode == 2 and re.search(r"\.(pdf|xlsx|csv|html)", refused.stderr)
    assert not list(tmp_path.iterdir())
    for name in ("x.CSV", "x.json", "x.jsonl"):
        assert write("--records", "--status", "missing", "-o", name).returncode == 0
    lines = [json.loads(line) for line in (tmp_path / "x.jsonl").read_text().splitlines()]
    assert lines == json.loads((tmp_path / "x.json").read_text()) and len(lines) > 10
    with (tmp_path / "x.CSV").open(newline="") as sheet:
        rows = [(row["id"], row["cause"], int(row["answer.tokens"])) for row in csv.DictReader(sheet)]
    assert rows == [(line["id"], "missing", line["answer"]["tokens"]) for line in lines]


def test_mistakes_are_named(folder, tmp_path):
    assert "--since: expected an age" in audit(folder, "--since", "01/02/2027", status=2)
    assert "ends before it begins" in audit(folder, "--since", "1h", "--until", "2h", status=2)
    assert "JSON Lines or CSV, not html" in audit(folder, "--records", "--format", "html", status=2)
    assert "--status: expected one of marked" in audit(folder, "--status", "good", status=2)
    assert "--tenant: it is not UTF-8" in audit(folder, "--tenant", "\udcff", status=2)
    assert "no filter but tenant" in audit(folder, "--bundle", tmp_path / "q1.zip", "--model", "smol", status=2)
    assert "signing.pem: No such file" in audit(folder, "--bundle", tmp_path / "q1.zip", status=1)
    nowhere = dandyroll("audit", "--config", folder, tmp_path / "nowhere" / "report.html", check=False)
    assert nowhere.returncode == 1 and "report.html: No such file or directory" in nowhere.stderr
    assert "Redis" in audit(config_folder(tmp_path / "down", f"redis://127.0.0.1:{free_port()}"), status=1)


def test_times_as_people_type_them():
    def span(since, until=None):
        return parse_selection([], [], [], [], since, until)[4:6]

    midnight = datetime(2027, 1, 31, tzinfo=UTC).timestamp()
    assert span("2027-01-31", "2027-01-31") == span("20270131", "2027-02-01t00:00z") == (midnight, midnight + DAY)
    assert span(" 2027-01-31 02:00 ", "2027-01-31T04:00+01:00") == (midnight + 7200, midnight + 10_800)
    assert span("2027-01", "2027/1") == (midnight - 30 * DAY, midnight + DAY) and span("2027", "2027") == span(
        "2027-01", "2027-12"
    )
    assert span("7D")[0] == pytest.approx(time.time() - 7 * DAY, abs=60)


@given(st.text() | st.datetimes().map(str) | st.dates().map(str) | st.from_regex(r"[0-9]{1,400}[dy]", fullmatch=True))
def test_any_time_is_refused_or_can_be_printed(text):
    for since, until in ((text, None), (None, text)):
        with suppress(QueryError):
            start, end = parse_selection([], [], [], [], since, until)[4:6]
            assert datetime.fromtimestamp(start if since else end, UTC).year >= 1970


def test_a_narrow_terminal_gets_a_progress_bar_and_whole_figures(mixed_folder):
    screen, terminal = pty.openpty()
    env, shown = os.environ | {"TERM": "xterm", "COLUMNS": "80"}, b""
    with subprocess.Popen([*DANDYROLL, "audit", "--config", mixed_folder], stdout=terminal, stderr=terminal, env=env):
        os.close(terminal)
        with suppress(OSError), os.fdopen(screen, "rb", 0) as output:
            while part := output.read(65_536):
                shown += part
    text = shown.decode()
    assert "Reading records" in text and "org/large" in text and "…" not in text
    rows = [line.split() for line in text.splitlines() if line.startswith(tuple(FREEDOMS))]
    assert sum(int(row[1]) for row in rows if len(row) > 7) == 3000


def test_it_loads_no_compiler_and_no_charts(mixed_folder):
    arguments = [sys.executable, "-X", "importtime", *DANDYROLL[1:], "audit", "--config", mixed_folder]
    lines = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "numpy" in loaded and not loaded & {"numba", "torch", "scipy", "matplotlib", "pyarrow"}
