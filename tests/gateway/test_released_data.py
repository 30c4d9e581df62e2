"""What version 0.1.0 stored opens whole."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from tokenizers import Tokenizer, models

from dandyroll_gateway.audit.render import render
from dandyroll_gateway.audit.report import Report
from dandyroll_gateway.ledger.signing import rotate_signing_key
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.gateway import gateway
from dandyroll_harness.processes import dandyroll, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from tests.audit import outsider
from tests.audit.recount import check_report, report_and_records

RELEASED = Path(__file__).parents[1] / "data/released-0.1.0"
CUT_LABEL = "customer-support/billing/refunds/europe"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "config", tmp_path / "config")


def test_its_records_read_as_they_did_and_their_usage_now_adds_up(folder):
    report, records = report_and_records(folder)
    check_report(report, records)
    earlier = list(map(json.loads, (RELEASED / "records.jsonl").read_text().splitlines()))
    for then, now in zip(earlier, records, strict=True):
        usage = {"usage": {"prompt_tokens": 0, "completion_tokens": 0}} if then["choice"] else {}
        assert (then | usage).items() <= now.items()
    assert report["usage"][0]["completion_tokens"] == report["total"]["tokens"]
    assert (report["seals"]["unsealed"], report["tampering"], report["expired"]) == (7, [], [])
    [cut] = report_and_records(folder, "--workload", CUT_LABEL)[1]
    assert cut["workload"] == CUT_LABEL[:32]


def test_its_report_is_still_a_report():
    stored = (RELEASED / "report.json").read_bytes()
    report = msgspec.json.decode(stored, type=Report)
    assert report.alpha == 0.01 and report.total.responses == 7
    later = {"if_marked": None, "with_scorer": None}
    assert json.loads(render(report, "json"))["headline"] == json.loads(stored)["headline"] | later


def test_a_gateway_takes_over_its_spool_and_ledger_and_seals_from_then_on(folder):
    rotate_signing_key(folder / "keys")
    with scripted_backend(folder / "keys", "plugin") as backend:
        settings = folder / "dandyroll.yaml"
        settings.write_text(settings.read_text().replace("http://127.0.0.1:8000", backend.url))
        with gateway(folder) as running:
            client = connect(f"unix://{(folder / 'state/redis/socket').readlink()}")
            wait_until(lambda: all(client.ttl(key) == -1 for key in client.keys("dandyroll:r:*")))
            running.stop()
    assert not [line for line in running.logged() if line["level"] == "error"]
    report, records = report_and_records(folder)
    assert [record["id"] for record in records[7:]] == json.loads((RELEASED / "spooled.json").read_text())
    assert (report["seals"]["unsealed"], report["seals"]["records"], report["lost"]) == (7, 3, [])
    assert not (folder / "state/spool-1.sqlite").exists()

    dandyroll("audit", "--config", folder, "--bundle", folder / "all.zip")
    files = folder / "all.zip", folder / "keys/signing.pub"
    verified = dandyroll("verify", files[0], "--public-key", files[1])
    assert "Unsealed: 7 records" in verified.stdout and "no seal covers 7 of them" in verified.stderr
    assert outsider.check(files[0], files[1].read_bytes()) == 10


def test_its_signed_result_verifies_even_after_a_rotation(folder):
    rotate_signing_key(folder / "keys")
    result = dandyroll("verify", RELEASED / "signed.json", "--format=json", "--public-key", folder / "keys/signing.pub")
    assert json.loads(result.stdout)["result"]["verdict"] == "watermarked"


def test_its_text_is_found_with_its_calibration_and_its_fingerprints(folder, tmp_path):
    (tmp_path / "scripted").mkdir()
    Tokenizer(models.WordLevel({f"w{n}": n for n in range(2000)}, "w0")).save(str(tmp_path / "scripted/tokenizer.json"))
    command = "detect", "--config", folder, RELEASED / "text.jsonl", "--format", "json"
    then, now = json.loads((RELEASED / "signed.json").read_text()), json.loads(dandyroll(*command, cwd=tmp_path).stdout)
    assert (now["verdict"], now["tenants"], now["calibrated"]) == ("watermarked", ["acme"], True)
    assert [match["request"] for match in now["served"]] == [then["served"][0]["request"]]
