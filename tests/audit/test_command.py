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
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_gateway.audit.query import QueryError, parse_filters, range_before
from dandyroll_gateway.ledger.storage import store
from dandyroll_harness.commands import invoke
from dandyroll_harness.processes import DANDYROLL, dandyroll, free_port
from dandyroll_harness.traffic import (
    DAY,
    FREEDOMS,
    HOSTILE,
    RETENTION,
    config_folder,
    deliver,
    entry,
    keep_up,
    marked,
    name_at,
    row,
    sealing_folder,
)
from tests.audit.recount import check_report, is_unmarked, report_and_records


def audit(folder, *options, status=0):
    result = invoke("audit", "--config", folder, *options, check=False)
    assert result.exit_code == status, result.output
    return result.output


def seconds(iso):
    return datetime.fromisoformat(iso).replace(tzinfo=UTC).timestamp()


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


def test_fail_under_does_not_count_a_mark_that_lies_only_in_hidden_reasoning(folder, client, rng):
    hidden = row(marked(rng, 200, 0.5)._replace(answer_start=197))
    store.write(client, [entry(hidden, time.time(), rng)])
    for options in ([], ["--records"]):
        said = audit(folder, "--fail-under", "50", *options, status=3)
        assert "0 of 1 responses are detectable" in said and ("100% of responses" in said or '"marked"' in said)


def test_a_report_is_compared_with_the_range_before_under_the_same_filters(tmp_path, redis_url, rng):
    folder, story = sealing_folder(tmp_path / "config", redis_url), marked(rng, 100, 0.5)
    noon = parse_filters({"since": "yesterday"}).since + DAY / 2
    days = [(noon - 2 * DAY, "missing"), (noon - DAY, "marked"), (noon, "off")]
    entries = [entry(row(story, status), start + n, rng) for start, status in days for n in range(30)]
    deliver(folder, [*entries, entry(row(story), noon - DAY, rng, tenant="globex")])
    keep_up(folder)
    options = "--tenant", "acme", "--since", "yesterday", "--until", "yesterday"
    previous = json.loads(audit(folder, *options, "--format", "json"))["previous"]
    assert (previous["responses"], previous["headline"]["detectable_responses"], previous["whole"]) == (30, 1, True)
    assert "The share that can be traced fell from 100% to 0%." in audit(folder, *options)
    assert json.loads(audit(folder, "--format", "json"))["previous"] is None


def test_last_months_bundle_goes_into_the_archive(tmp_path, redis_url, rng):
    folder = sealing_folder(tmp_path / "config", redis_url, archive={"url": "archive"})
    start, end = parse_filters({"since": "last-month", "until": "last-month"})[4:6]
    deliver(folder, [entry(row(marked(rng, 60, 0.5)), moment, rng) for moment in (start - 1, start, end - 1, end)])
    month = "--since", "last-month", "--until", "last-month", "--bundle-to-archive"
    assert "not mounted" in audit(folder, *month, status=1) and not (folder / "archive").exists()
    keep_up(folder)
    assert "needs --since and --until" in audit(folder, "--bundle-to-archive", status=2)
    audit(folder, *month)
    bundle = folder / f"archive/_bundles/{datetime.fromtimestamp(start, UTC):%Y-%m}.zip"
    assert "2 responses" in invoke("verify", bundle, "--public-key", folder / "keys/signing.pub").stdout
    audit(folder, "--full")


def test_a_file_takes_its_format_from_its_ending_and_survives_a_failed_run(folder, client, rng, tmp_path):
    file = tmp_path / "report.JSON"
    assert audit(folder, file) == ""
    assert json.loads(before := file.read_text())["headline"]["marked_responses"] is None
    store.write(client, [store.Entry("acme", name_at(time.time(), rng), b"\x09later", RETENTION)])
    for options in ([], ["--records"]):
        assert "format version 9; this Dandyroll reads up to 2" in audit(folder, "-o", file, *options, status=1)
    assert file.read_text() == before and not list(tmp_path.glob(".report*"))


def test_no_format_is_written_under_the_name_of_another(mixed_folder, tmp_path, monkeypatch):
    def write(*options):
        return invoke("audit", "--config", mixed_folder, "--since", "2020-01", *options, check=False)

    monkeypatch.chdir(tmp_path)
    for options in (["r.pdf"], ["r.xlsx", "--records"], ["r.csv", "--format", "json"], ["--bundle", "r.html"]):
        refused = write(*options)
        assert refused.exit_code == 2 and re.search(r"\.(pdf|xlsx|csv|html)", refused.stderr)
    assert not list(tmp_path.iterdir())
    for name in ("x.CSV", "x.json", "x.jsonl"):
        assert write("--records", "--status", "missing", "-o", name).exit_code == 0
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
        return parse_filters({"since": since, "until": until})[4:6]

    midnight = datetime(2027, 1, 31, tzinfo=UTC).timestamp()
    assert span("2027-01-31", "2027-01-31") == span("20270131", "2027-02-01t00:00z") == (midnight, midnight + DAY)
    assert span(" 2027-01-31 02:00 ", "2027-01-31T04:00+01:00") == (midnight + 7200, midnight + 10_800)
    assert span("2027-01", "2027/1") == (midnight - 30 * DAY, midnight + DAY) and span("2027", "2027") == span(
        "2027-01", "2027-12"
    )
    assert span("7D")[0] == pytest.approx(time.time() - 7 * DAY, abs=60)


@pytest.mark.parametrize(
    ("typed", "since", "until"),
    [
        ("now", "2027-03-31T10:00", "2027-03-31T10:00"),
        ("Today", "2027-03-31", "2027-04-01"),
        (" yesterday", "2027-03-30", "2027-03-31"),
        ("last-month", "2027-02-01", "2027-03-01"),
        ("Last month", "2027-02-01", "2027-03-01"),
        ("this-month", "2027-03-01", "2027-04-01"),
        ("3 Jan 2027", "2027-01-03", "2027-01-04"),
        ("January 3, 2027", "2027-01-03", "2027-01-04"),
        ("dec 2026", "2026-12-01", "2027-01-01"),
        ("2027-01-03 14:00:05 UTC", "2027-01-03T14:00:05", "2027-01-03T14:00:05"),
        ("3m", "2027-03-31T09:57", "2027-03-31T09:57"),
        ("3M", "2026-12-31T10:00", "2026-12-31T10:00"),
        ("1 month", "2027-02-28T10:00", "2027-02-28T10:00"),
        ("2 weeks ago", "2027-03-17T10:00", "2027-03-17T10:00"),
    ],
)
def test_a_time_in_words_starts_and_ends_where_people_mean(typed, since, until, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: seconds("2027-03-31T10:00"))
    assert parse_filters({"since": [typed]}).since == seconds(since)
    assert parse_filters({"until": [typed]}).until == seconds(until)


def test_the_range_before_has_as_many_months_or_seconds(monkeypatch):
    def before(since, until=None):
        return (found := range_before(parse_filters({"since": since, "until": until}))) and found[4:6]

    monkeypatch.setattr(time, "time", lambda: seconds("2027-03-31T10:00"))
    assert before("last-month", "last-month") == (seconds("2027-01-01"), seconds("2027-02-01"))
    assert before("2026", "2026") == (seconds("2025-01-01"), seconds("2026-01-01"))
    assert before("7d") == (seconds("2027-03-17T10:00"), seconds("2027-03-24T10:00"))
    assert before(None, "yesterday") is before("2030") is before("1971") is None


def test_numbers_as_people_type_them_and_no_meaningless_rate():
    assert [parse_filters({"alpha": [typed]}).alpha for typed in ("0,01", "1 %", "1e-2")] == [0.01] * 3
    assert parse_filters({"min_tokens": ["1,000"]}).min_tokens == 1000
    for typed in ("0,7", "7%", "0", "nan"):
        with pytest.raises(QueryError, match=r"at most 0\.05"):
            parse_filters({"alpha": [typed]})


@given(st.text() | st.datetimes().map(str) | st.dates().map(str) | st.from_regex(r"[0-9]{1,400}[dyM]", fullmatch=True))
def test_any_time_is_refused_or_can_be_printed(text):
    for since, until in ((text, None), (None, text)):
        with suppress(QueryError):
            start, end = parse_filters({"since": since, "until": until})[4:6]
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
