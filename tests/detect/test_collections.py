"""`detect` on accounts, repositories and corpora."""

import csv
import json
import os
import subprocess
import textwrap
from contextlib import suppress

import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import fs, parquet

from dandyroll_gateway.attribution import groups
from dandyroll_gateway.corpus import run as corpus_run
from dandyroll_gateway.corpus.git import patch_rows
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_harness.clusters import S3_ENV, ray_cluster, s3_server
from dandyroll_harness.gateway import write_config
from dandyroll_harness.processes import DANDYROLL, running, wait_until
from tests.detect.test_commands import GUMBEL, keys, rows, run  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(scope="module")
def sentences(human):
    words = [word for word in human.split() if word.isascii() and word.strip(".,").isalpha()]
    return [" ".join(words[start : start + 18]) for start in range(0, 27_000, 18)]


@pytest.fixture(scope="module")
def corpus(sentences, model):
    """1,500 rows of 30 accounts. Every 50th is marked, and those are all by `user 7`."""
    texts = [model.text(60, GUMBEL, 1, seed=at) if at % 50 == 7 else text for at, text in enumerate(sentences)]
    return [{"id": at, "user": f"user {7 if at % 50 == 7 else at % 30}", "text": text} for at, text in enumerate(texts)]


def save(path, records):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    else:
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def load(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    with path.open(newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def flagged(results, field="group"):
    return [result[field] for result in results if result["verdict"] == "watermarked"]


def test_a_spreadsheet_of_reviews_names_the_account(keys, sentences, model, tmp_path):
    reviews = [
        {"Account": f"guest {at % 5}", "Review": text, "model": "gpt-4"} for at, text in enumerate(sentences[:50])
    ]
    reviews += [{"Account": "=bot ", "Review": model.text(12, GUMBEL, 1, seed=at), "model": "gpt-4"} for at in range(9)]
    command = "detect", save(tmp_path / "reviews.csv", reviews), *keys, "--text-field", "review"
    results = rows(*command, "--group-by", "account")
    assert flagged(results) == ["=bot"] and [each["texts"] for each in results] == [9, 10, 10, 10, 10, 10]
    assert all(52 <= int(member["source"].rpartition(":")[2]) <= 60 for member in results[0]["strongest"])
    shown = run(*command, "--group-by", "account").stdout
    assert "1 of 6 groups" in shown and "find about 0.006" in shown and "any one of them is ours" in shown
    assert "1 of 6 groups" in run(*command, "--group-by", "account", "--format", "html").stdout
    assert flagged(rows(*command, "--together")) == ["all"]
    run(*command, "--group-by", "account", "-o", output := tmp_path / "results.csv")
    assert flagged(load(output)) == ["'=bot"]
    assert "'Account', 'Review'" in run(*command, "--group-by", "user", status=2).stderr

    create_signing_key(tmp_path / "keys")
    signed = run(*command, "--together", "--sign").stdout
    assert (
        "group of texts" in run("verify", "-", "--public-key", tmp_path / "keys" / "signing.pub", input=signed).stdout
    )


def test_a_bad_row_keeps_its_group_from_being_cleared(keys, sentences, tmp_path):
    records = [{"user": "ab"[at % 2], "text": text} for at, text in enumerate(sentences[:600])]

    def verdicts(*lines, status=1):
        (path := save(tmp_path / "rows.jsonl", records)).write_text(path.read_text() + "\n".join(lines))
        return [
            each["verdict"] for each in rows("detect", path, *keys, "--key", "k-2", "--group-by", "user", status=status)
        ]

    assert verdicts('{"text": "Of nobody."}', status=0) == ["uncertain", "not_watermarked", "not_watermarked"]
    assert verdicts('{"user": "a", "text": 5}') == [None, "uncertain", "not_watermarked"]
    assert verdicts('{"user": "a", "te') == [None, "uncertain", "uncertain"]


def test_too_large_a_group_is_sampled_whatever_its_order(keys, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "MAX_TEXTS", 500)
    forward, backward = (
        rows("detect", save(tmp_path / "rows.jsonl", records), *keys, "--together")[0]
        for records in (corpus, corpus[::-1])
    )
    assert forward["texts"] == 500 and forward["untested"] == ["only a random 500 of its 1,500 rows were examined"]
    assert forward["tokens"] == backward["tokens"] and forward["marked_share"][0] < 0.02 < forward["marked_share"][1]


@pytest.fixture
def repository(tmp_path, model, sentences):
    """Bot writes marked lines. The others move, copy, reword, merge and vendor them, or write their own."""
    (folder := tmp_path / "repository").mkdir()

    def git(*arguments, author="Nobody"):
        identity = "-c", f"user.name={author}", "-c", "user.email=team@example.org"
        env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.check_output(["git", "-C", folder, *identity, *arguments], env=env, text=True)

    def commit(author, files):
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        git("add", "-A")
        git("commit", "-m", "A change", author=author)

    def ours(seed, width=70):
        return textwrap.fill(" ".join(model.text(250, GUMBEL, 1, seed=seed).split()), width) + "\n"

    git("init", "-b", "main")
    commit("Human", {"notes.txt": "\n".join(sentences[:30]) + "\n", ".gitattributes": "gen/* linguist-generated\n"})
    git("switch", "-c", "feature")
    commit("Bot Zoë", {"new idea.txt": ours(0)})
    git("switch", "main")
    git("merge", "--no-ff", "feature", "-m", "Merge", author="Merger")
    commit("Copier", {"copy.txt": textwrap.indent(ours(0), "    ")})
    commit("Mover", {"new idea.txt": "", "notes.txt": "\n".join(sentences[:31]) + "\n" + ours(0)})
    commit("Formatter", {"copy.txt": ours(0, 50)})
    commit("Vendorer", {"vendor/library.txt": ours(1), "gen/table.txt": ours(2)})
    git.folder = folder
    return git


def test_a_history_names_the_author_and_nobody_who_only_handled_the_lines(repository, keys):
    command = "detect", "--git", repository.folder, *keys
    assert flagged(rows(*command)) == ["Bot Zoë <team@example.org>"]
    assert flagged(rows(*command, "--group-by", "file")) == ["new idea.txt"]
    assert flagged(rows(*command, "--group-by", "commit")) == [repository("rev-parse", "feature")[:12]]
    later = rows(*command, "--range", "feature..main")
    assert later and not flagged(later)
    assert "nowhere" in run(*command, "--range", "nowhere..main", status=1).stderr


def test_a_shallow_clone_credits_nobody_with_the_whole_tree(repository, keys, tmp_path):
    for depth in (1, 3):
        repository("clone", "-q", f"--depth={depth}", f"file://{repository.folder}", str(tmp_path / str(depth)))
    assert "--unshallow" in run("detect", "--git", tmp_path / "1", *keys, status=1).stderr
    assert not flagged(rows("detect", "--git", tmp_path / "3", *keys))


def test_patches_and_diffs_are_read_like_a_history(repository, keys, tmp_path):
    (patch := tmp_path / "series.patch").write_text(repository("format-patch", "--stdout", "--root"))
    assert flagged(rows("detect", patch, *keys, "--group-by", "author"))[0] == "Bot Zoë <team@example.org>"
    (diff := tmp_path / "change.DIFF").write_text("\ufeff" + repository("diff", "feature~", "feature"), newline="\r\n")
    assert flagged(rows("detect", diff, *keys, "--group-by", "file")) == ["new idea.txt"]
    diff.write_text(diff.read_text()[:-200])
    assert "cut short" in run("detect", diff, *keys, status=1).stderr


_PATCH_LINES = f"""From {"a" * 40} Mon Sep 17 00:00:00 2001|From: =?nonsense?q?Zo=EB?= <z@example.org>|commit {"b" * 40}
Author: =?utf-8?b?/?=|diff --git a/x b/x|diff --git a/x b/y|new file mode 100644
--- a/x|--- /dev/null|+++ b/x|+++ /dev/null
@@ -0,0 +1,2 @@|@@ -1 +1 @@|@@ -1,2 +0,0 @@|+one two three|+four five six|-one two three| one two|-- ||GIT binary patch
\\ No newline at end of file|Binary files a/x and b/x differ""".replace("\n", "|").split("|")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(_PATCH_LINES), max_size=8), st.integers(0, 6))
def test_a_damaged_patch_gives_only_added_lines_or_an_error(noise, at):
    lines = [_PATCH_LINES[0], "--- /dev/null", "+++ b/x", "@@ -0,0 +1,2 @@", "+one two three", "+four five six"]
    lines[at:at] = noise
    for row in patch_rows("a.patch", [f"{line}\n" for line in lines], set()):
        assert row.error or all(f"+{line}" in lines for line in row.text.splitlines())


def test_sarif_places_a_find_on_its_lines(repository, keys, tmp_path):
    run("detect", "--git", repository.folder, *keys, "-o", output := tmp_path / "marks.sarif")
    (result,) = json.loads(output.read_text())["runs"][0]["results"]
    place, lines = result["locations"][0]["physicalLocation"], repository("show", "feature:new idea.txt").count("\n")
    assert place == {"artifactLocation": {"uri": "new%20idea.txt"}, "region": {"startLine": 1, "endLine": lines}}
    assert result["message"]["text"].startswith("Bot Zoë")


def test_a_large_run_is_screened_and_finds_what_the_full_tests_do(keys, corpus, tmp_path):
    command = "detect", save(tmp_path / "rows.jsonl", corpus), *keys
    screened, full = rows(*command), rows(*command, "--no-screen")
    assert set(flagged(screened, "id")) == set(flagged(full, "id")) >= set(range(7, 1500, 50))
    assert sum(each["doubt"] == "screened" for each in screened) > 1400
    assert all(each["doubt"] != "screened" for each in full + rows("detect", save(command[1], corpus[:1000]), *keys))


@pytest.mark.parametrize(("read", "kept"), [("parquet",) * 2, ("csv",) * 2, ("jsonl", "parquet"), ("parquet", "jsonl")])
def test_kept_rows_are_as_they_were(keys, corpus, tmp_path, read, kept):
    corpus = [row | {"key": "k-0"} for row in corpus[:100]]  # as a hint, it would hide the marked rows
    command = "detect", save(tmp_path / f"rows.{read}", corpus), *keys, "--alpha", 1e-6, "--keep"
    records = [row | {"id": str(row["id"])} for row in corpus] if read == "csv" else corpus
    run(*command, "marked", "-o", marked := tmp_path / f"marked.{kept}")
    run(*command, "unmarked", "-o", unmarked := tmp_path / f"unmarked.{kept}")
    assert load(marked) == [records[7], records[57]]
    assert load(unmarked) == [record for record in records if record not in load(marked)]


@pytest.mark.parametrize("options", [(), ("--group-by", "user")])
def test_an_interrupted_run_goes_on_unless_its_input_changed(keys, corpus, tmp_path, monkeypatch, options):
    monkeypatch.setattr(corpus_run, "_SMALL_BATCH", 4)
    command = (
        "detect",
        save(tmp_path / "a.csv", corpus[:20]),
        save(tmp_path / "b.jsonl", corpus[20:60]),
        *keys,
        *options,
    )
    run(*command, "-o", whole := tmp_path / "whole.parquet")
    examine, output = corpus_run.BatchRunner.examine, tmp_path / "results.parquet"

    def batches_examined(most):
        seen = []

        def counting(worker, batch):
            if len(seen) == most:
                raise KeyboardInterrupt
            seen.append(batch)
            return examine(worker, batch)

        monkeypatch.setattr(corpus_run.BatchRunner, "examine", counting)
        run(*command, "-o", output, status=0 if most is None else 1)
        return len(seen)

    total = -(-len(load(whole)) // 4)
    assert batches_examined(6) == 6 and not output.exists()
    assert batches_examined(None) == total - 6 and load(output) == load(whole)
    assert not list(tmp_path.glob(".*"))
    batches_examined(6)
    os.utime(tmp_path / "a.csv", (0, 0))
    assert batches_examined(None) == total


@pytest.mark.slow
def test_a_bucket_is_read_and_written(keys, corpus, tmp_path, monkeypatch):
    for name, value in S3_ENV.items():
        monkeypatch.setenv(name, value)
    with s3_server(tmp_path / "s3", "corpus") as url:
        bucket, _ = fs.FileSystem.from_uri(url(""))
        parquet.write_table(pa.Table.from_pylist(corpus[:50]), "corpus/in/a.parquet", filesystem=bucket)
        for name in ("b.jsonl.gz", "_SUCCESS"):
            with bucket.open_output_stream(f"corpus/in/{name}") as file:
                file.write(save(tmp_path / "b.jsonl", corpus[50:100]).read_bytes())
        monkeypatch.chdir(tmp_path)
        run("detect", url("in/"), *keys, "--alpha", 1e-6, "-o", url("results.parquet"))
        results = parquet.read_table("corpus/results.parquet", filesystem=bucket).to_pylist()
        assert len(results) == 100
        assert flagged(results, "source") == ["s3://corpus/in/a.parquet:8", "s3://corpus/in/b.jsonl.gz:8"]
        assert "s3://corpus/none: there is no such" in run("detect", url("none"), *keys, status=1).stderr


@pytest.mark.slow
def test_a_ray_cluster_gives_the_local_results_although_a_worker_is_killed(keys, corpus, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for number in range(3):
        save(folder / f"{number}.parquet", [row | {"text": f"{row['text']} {at}"} for at in range(3) for row in corpus])
    save(folder / "3.jsonl", [*corpus[:9], {"user": "user 1", "text": 5}])
    with ray_cluster() as cluster:
        for options in ((), ("--group-by", "user")):
            command = ["detect", folder if not options else folder / "3.jsonl", *keys, *options]
            command += [save(tmp_path / "more.csv", corpus)]
            run(*command, "-o", local := tmp_path / "local.parquet", status=1)
            command = [*DANDYROLL, *command, "-o", output := tmp_path / "ray.parquet", "--ray", cluster.address]
            with running(command, log := tmp_path / "ray.log", cluster.env) as driver:
                if not options:
                    wait_until(lambda: busy_worker(cluster.process), 600).kill()
                assert driver.wait() == 1, log.read_text()
            assert output.exists(), log.read_text()
            assert load(output) == load(local)
            output.unlink()
    assert "worker died" in log.read_text()


def busy_worker(parent):
    for process in psutil.Process(parent.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "MapBatches(examine)" in " ".join(process.cmdline()):
                return process
    return None


def test_a_run_that_cannot_start_leaves_everything_as_it_was(keys, corpus, tmp_path):
    before = (path := save(tmp_path / "rows.csv", corpus[:3])).read_bytes()
    assert "replace an input" in run("detect", path, *keys, "-o", path, status=2).stderr
    assert "none/a.csv: No such" in run("detect", path, *keys, "-o", tmp_path / "none" / "a.csv", status=1).stderr
    (empty := tmp_path / "empty.jsonl").touch()
    assert "no rows" in run("detect", empty, *keys, "-o", tmp_path / "a.csv", status=1).stderr
    assert path.read_bytes() == before and set(tmp_path.iterdir()) == {empty, path, keys[1]}


def test_a_large_run_sends_no_text_to_a_backend_unless_asked(model, corpus, tmp_path, redis_url, monkeypatch):
    read, tenants = [], {"acme": {"watermark": {"key": "acme-1", "scheme": "gumbel"}}}
    monkeypatch.setattr(model, "read_window", lambda *ids, real=model.read_window: read.append(ids) or real(*ids))
    monkeypatch.setattr("dandyroll_gateway.cli._detecting.scorers_of", lambda config: {"small": model})
    monkeypatch.setattr(corpus_run, "LARGE", 5)
    config = "--config", write_config(tmp_path / "config", [], tenants, redis=redis_url)

    def sends(count, *options):
        read.clear()
        rows("detect", save(tmp_path / "rows.jsonl", corpus[:count]), *config, *options)
        return bool(read)

    assert sends(5) and sends(6, "--use-backends")
    assert not (sends(6) or sends(6, "--no-screen") or sends(5, "--no-scorer"))
