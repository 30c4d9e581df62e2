"""`detect`, `calibrate` and `verify`."""

import base64
import json
import os
import re
import subprocess

import pytest
from click.testing import CliRunner

from dandyroll_engine.detect import Watermark
from dandyroll_engine.keys import read_key
from dandyroll_gateway.cli import main
from dandyroll_gateway.corpus import run as corpus_run
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.gateway import write_config

GUMBEL = Watermark(key="k", scheme="gumbel")


def run(*arguments, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def rows(*arguments, **options):
    return [json.loads(line) for line in run(*arguments, "--format", "json", **options).stdout.splitlines()]


@pytest.fixture
def keys(tmp_path, model):
    """The options for a folder in which the key `k-N` is N."""
    (tmp_path / "keys").mkdir()
    for number in range(3):
        (tmp_path / "keys" / f"k-{number}.key").write_text(f"{number}\n")
    return "--keys", tmp_path / "keys", "--scheme", "gumbel", "--tokenizer", model.tokenizer


@pytest.fixture
def marked(tmp_path, model):
    (path := tmp_path / "marked.txt").write_text(model.text(200, GUMBEL, 1) + "\n", "utf-8-sig", newline="\r\n")
    return path


def test_files_folders_rows_and_standard_input(keys, marked, model, tmp_path):
    (folder := tmp_path / "texts" / "inner").mkdir(parents=True)
    (folder / "a.txt").write_text(model.text(200, GUMBEL, 2))
    (folder / ".hidden").write_bytes(b"\0")
    lines = [{"token_ids": model.write(200, GUMBEL, 0), "id": 7}, {"text": model.text(200, GUMBEL, 2), "key": "k-2"}]
    (folder / "b.JSONL").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))
    found = rows("detect", marked, folder.parent, "-", *keys, input="Too short.")
    assert [(row["key"], row["candidates"]) for row in found] == [
        ("k-1", 3),
        ("k-2", 3),
        ("k-0", 3),
        ("k-2", 1),
        (None, 3),
    ]
    assert (found[2]["id"], found[3]["source"], found[4]["verdict"]) == (7, f"{folder / 'b.JSONL'}:3", "uncertain")


def test_a_bad_input_is_named_and_the_others_are_still_examined(keys, marked, tmp_path):
    (tmp_path / "wide.txt").write_bytes(bytes(range(256)))
    (tmp_path / "rows.jsonl").write_text('{"txt": "a"}\n[1\n{"token_ids": [-1]}\n{"text": "a", "key": "nope"}\n')
    result = run("detect", tmp_path / "wide.txt", tmp_path / "rows.jsonl", marked, *keys, status=1)
    causes = ["not text", ":1: expected `text`", ":2: expected a JSON object", ":3: a token id", ":4: the key"]
    assert all(cause in line for cause, line in zip(causes, result.stderr.splitlines(), strict=True))
    assert "marked.txt: watermarked" in result.stdout


def test_highlighted_text_stays_text(keys, model, human, tmp_path):
    story = model.text(100, GUMBEL, 1) + " <script>\x1b[2J" + model.text(150, GUMBEL, 1, seed=1)
    (path := tmp_path / "<b>.txt").write_text(human[:9000] + story + human[9000:18_000])
    page = run("detect", path, *keys, "--format", "html").stdout
    assert re.search(r'class="(sure|edge)">[^<]*&lt;script&gt;', page)
    assert "<script>" not in page and "<b>.txt" not in page and "&lt;b&gt;.txt" in page
    path.write_text("\x1b[2J".join(story.split(" ", 1)))
    shown = run("detect", path, *keys, "--spans", color=True).stdout
    assert "Marked under k-1" in shown and "\x1b[2J" not in shown


def test_a_config_tries_what_was_served_and_hints_narrow_it(tmp_path, redis_url, model, record_served):
    tenants = {name: {"watermark": {"key": f"{name}-1", "scheme": "gumbel"}} for name in ("acme", "beta", "idle")}
    folder = write_config(tmp_path, [], tenants, redis=redis_url)
    with connect(redis_url) as client:
        record_served(client, "acme", "acme-1", days_ago=30)
        record_served(client, "acme", "acme-1", scheme="greenlist", model_name="large")
        record_served(client, "beta", "beta-1")

        def detect(*options, key="acme-1"):
            text = model.text(200, GUMBEL, read_key(folder / "keys", key))
            (row,) = rows("detect", "--config", folder, "--alpha", 1e-9, *options, input=text)
            return row["candidates"], row["tenants"]

        assert detect() == (4, ["acme"])
        assert detect("--tenant", "acme") == (2, ["acme"])
        assert detect("--model", "small", "--since", "7d") == (2, [])
        assert detect("--model", "small", "--since", "20d", "--until", "7d") == (1, [])
        assert detect("--model", "unheard-of") == (0, [])
        assert detect("--tenant", "idle", key="idle-1") == (1, ["idle"])
        assert "no such tenant" in run("detect", "--config", folder, "--tenant", "x", input="a", status=1).stderr

        long = json.dumps({"token_ids": list(range(60_000))})
        assert (
            rows("detect", "--config", folder, "--jsonl", "--alpha", 1e-9, input=long)[0]["verdict"]
            == "not_watermarked"
        )
        record_served(client, "beta", "deleted")
        (row,) = rows("detect", "--config", folder, "--jsonl", "--alpha", 1e-9, input=long)
        assert row["verdict"] == "uncertain" and "deleted.key" in row["untested"][0]


def test_calibration_is_stored_and_then_used(keys, marked, human, tmp_path):
    (sample := tmp_path / "human.txt").write_text(human)
    measured = rows("calibrate", sample, *keys, "--tokens", 50, "--dry-run")
    assert [row["key"] for row in measured] == ["k-0", "k-1", "k-2"] and measured[0]["passages"] > 1000
    assert all(0 < level["threshold"] <= level["nominal"] < 3 * level["interval"][1] for level in measured[0]["levels"])
    assert not rows("detect", marked, *keys)[0]["calibrated"]
    assert "95% interval" in run("calibrate", sample, *keys).stdout
    assert rows("detect", marked, *keys)[0]["calibrated"]


def test_calibration_refuses_a_small_or_marked_sample(keys, marked, human, tmp_path):
    assert "at least 100" in run("calibrate", *keys, input=human[:5000], status=1).stderr
    assert "marked.txt carries the mark" in run("calibrate", "-", marked, *keys, input=human, status=1).stderr
    assert not list((tmp_path / "keys").glob("*.json"))


def test_a_signed_result_is_checked_with_the_public_key_alone(keys, marked, tmp_path):
    assert "openssl genpkey" in run("detect", marked, *keys, "--sign", status=1).stderr
    create_signing_key(tmp_path / "keys")
    create_signing_key(tmp_path)
    saved, public = run("detect", marked, *keys, "--sign").stdout, ("--public-key", tmp_path / "keys" / "signing.pub")
    claims = json.loads(run("verify", "-", *public, "--text", marked, "--format", "json", input=saved).stdout)
    assert claims["result"]["key"] == "k-1" and claims["detector"].startswith("dandyroll ") and claims["iat"]
    signed = json.loads(saved)["signed"]
    for layout in (signed, json.dumps(json.loads(saved), indent=2), "\ufeff" + saved.replace("\n", "\r\n") * 2):
        run("verify", "-", *public, input=layout)

    assert "changed" in run("verify", "-", *public, input=saved.replace('"k-1"', '"k-2"'), status=1).stderr
    for added in ('{"verdict": "uncertain", ', '{"note": "seen", '):
        assert "changed" in run("verify", "-", *public, input=saved.replace("{", added, 1), status=1).stderr
    assert "changed" in run("verify", "-", *public, input=saved.replace("marked.txt", "other.txt"), status=1).stderr
    (resaved := tmp_path / "resaved.txt").write_text(marked.read_text("utf-8-sig"))
    assert "only in its line ends" in run("verify", "-", *public, "--text", resaved, input=saved, status=1).stderr
    assert "another key" in run("verify", "-", "--public-key", tmp_path / "signing.pub", input=saved, status=1).stderr
    assert "another text" in run("verify", "-", *public, "--text", public[1], input=saved, status=1).stderr

    message, _, signature = signed.rpartition(".")
    (tmp_path / "message").write_text(message)
    (tmp_path / "signature").write_bytes(base64.urlsafe_b64decode(signature + "=="))
    openssl = "openssl pkeyutl -verify -pubin -inkey keys/signing.pub -rawin -in message -sigfile signature"
    subprocess.run(openssl.split(), cwd=tmp_path, check=True)


@pytest.mark.parametrize("ending", [".txt", ".json", ".html"])
def test_a_file_that_cannot_be_read_is_in_every_format_with_the_reason(keys, marked, tmp_path, ending):
    (old := tmp_path / "old.doc").write_bytes(b"\xd0\xcf\x11\xe0")
    run("detect", old, marked, *keys, "-o", output := tmp_path / f"result{ending}", status=1)
    written = output.read_text()
    assert "old.doc" in written and "save it as .docx" in written and "k-1" in written
    assert written[0] == {".txt": "/", ".json": "{", ".html": "<"}[ending]


def test_a_meaningless_false_positive_rate_is_refused_and_a_changed_one_is_said(keys, marked):
    assert "1 in 20" in run("detect", marked, *keys, "--alpha", 0.7, status=2).stderr
    assert "1 time in 100. That rate was changed" in run("detect", marked, *keys, "--alpha", "1%").stdout


def test_no_format_is_written_under_anothers_name(keys, marked, tmp_path):
    assert "no format" in run("detect", marked, *keys, "-o", tmp_path / "a.pdf", status=2).stderr
    assert "differs" in run("detect", marked, *keys, "-o", tmp_path / "a.html", "--format", "json", status=2).stderr


def test_a_long_run_is_spread_over_processes_and_says_what_chance_would_find(keys, model, tmp_path, monkeypatch):
    (folder := tmp_path / "texts").mkdir()
    for number in range(100):
        (folder / f"{number:03}.txt").write_text(model.text(60, GUMBEL, number % 5, seed=number))
    alone = run("detect", folder, *keys, "--format", "json")
    assert "of 100 texts" in alone.stderr and "chance alone would find about 0.1." in alone.stderr

    examined_here, one = [], corpus_run.BatchRunner.examine
    monkeypatch.setattr(
        corpus_run.BatchRunner, "examine", lambda *arguments: examined_here.append(1) or one(*arguments)
    )
    monkeypatch.setattr(corpus_run, "_ALONE_SECONDS", -1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert run("detect", folder, *keys, "--format", "json").stdout == alone.stdout
    assert len(examined_here) == 1
