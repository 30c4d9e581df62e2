import json
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from dandyroll_gateway.audit.query import as_options
from dandyroll_gateway.audit.render import MEDIA_TYPES
from dandyroll_gateway.ledger.records.record import minute_of, request_id_of
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config
from dandyroll_harness.processes import free_port, redis_server, wait_until
from dandyroll_harness.traffic import (
    DAY,
    RETENTION,
    deliver,
    entry,
    marked,
    mixed_entries,
    name_at,
    row,
    sealing_folder,
)
from dandyroll_policies.config import token_digest

DANA = "token-of-an-auditor-of-all-tenants"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A gateway on two tenants' records. A report needs no backend, so its only one is down."""
    scratch = tmp_path_factory.mktemp("route")
    with redis_server(scratch / "redis") as server, connect(server.url) as client:
        store.write(client, list(mixed_entries(400, DAY)))
        backends = [{"url": f"http://127.0.0.1:{free_port()}", "watermark": "plugin"}]
        tenants = {name: {"watermark": {"key": f"{name}-1"}} for name in ("acme", "globex", "initech")}
        auditors = [{"name": "dana", "digest": token_digest(DANA), "tenants": "all"}]
        with gateway(
            write_config(scratch / "config", backends, tenants, redis=server.url, auditors=auditors)
        ) as running:
            running.redis, running.redis_process = client, server
            yield running


def get(served, query="", token=None):
    with served.http(token or auditor_token("acme")) as http:
        return http.get(f"/v1/audit?{query}")


def test_it_is_the_commands_report_for_that_tenant(served):
    options = ["--tenant", "acme", "--workload", "code", "--workload", "json", "--since", "2020-01-01"]
    expected = json.loads(invoke("audit", "--config", served.folder, "--format", "json", *options).stdout)
    report = get(served, "workload=code&workload=json&since=2020-01-01").json()
    assert report | {"generated": 0} == expected | {"generated": 0}
    assert report["workloads"].keys() == {"code", "json"}


@pytest.mark.parametrize("shape", MEDIA_TYPES)
def test_no_format_shows_another_tenant(served, shape):
    reply = get(served, f"format={shape}").raise_for_status()
    assert reply.headers["content-type"].startswith(MEDIA_TYPES[shape]) and reply.headers["cache-control"] == "no-store"
    assert "acme" in reply.text and "globex" not in reply.text


@pytest.mark.parametrize(
    ("query", "token", "status", "code"),
    [
        ("", "unknown", 401, "invalid_api_key"),
        ("", api_token("acme"), 403, "auditor_key_required"),
        ("tenant=acme&tenant=globex", None, 403, "other_tenant"),
        ("workloads=code", None, 400, "unknown_parameter"),
        ("format=pdf", None, 400, "invalid_value"),
        ("since=lately", None, 400, "invalid_value"),
    ],
)
def test_refusals(served, query, token, status, code):
    reply = get(served, query, token)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)


def test_an_auditor_of_all_tenants_also_gets_one_whose_file_was_removed(served, rng):
    store.write(served.redis, [old := entry(row(marked(rng, 60, 0.5)), time.time() - 7200, rng, "gone", "old")])
    for token, status in ((DANA, 200), (auditor_token("acme"), 404)):
        with served.http(token) as http:
            assert http.get(f"/v1/receipts/{request_id_of(old.field)}").status_code == status
    for query in ("model=old", "tenant=gone"):
        assert get(served, query, DANA).json()["tenants"]["gone"]["responses"] == 1
    assert get(served, "tenant=gone").status_code == get(served, "tenant=../keys", DANA).status_code == 403
    assert get(served, "model=old").json()["tenants"] == {}


def test_a_callers_receipt_says_whether_the_visible_text_can_be_traced_but_gives_no_score(served, rng):
    story = marked(rng, 200, 0.5)
    entries = [entry(row(one), time.time(), rng) for one in (story, story._replace(answer_start=197))]
    store.write(served.redis, entries)
    with served.http(api_token("acme")) as http:
        receipts = [http.get(f"/v1/receipts/{request_id_of(one.field)}") for one in entries]
    assert [(one["status"], one["traceable"], one["cause"]) for one in (reply.json() for reply in receipts)] == [
        ("marked", True, "detectable"),
        ("marked", False, "short"),
    ]
    assert "p_value" not in receipts[0].text


def test_each_export_is_logged_with_who_asked_and_no_filters_value(served):
    with served.http(DANA) as http:
        for route in ("audit", "records"):
            http.get(f"/v1/{route}?format=csv&tenant=globex&since=2020&workload=a-private-label").raise_for_status()
    lines = wait_until(
        lambda: (own := served.logged("export"))[-1:] and own[-1]["export"] == "records.csv" and own[-2:]
    )
    assert [(line["caller"], line["export"], line["tenants"], line["filters"]) for line in lines] == [
        ("dana", name, ["globex"], ["workload"]) for name in ("report.csv", "records.csv")
    ]
    assert lines[0]["since"].startswith("2020-01-01") and "private" not in served.log.read_text()


def test_an_unknown_version_is_explained(served, rng):
    store.write(served.redis, [store.Entry("initech", name_at(time.time(), rng), b"\x09later", RETENTION)])
    reply = get(served, token=auditor_token("initech"))
    assert reply.status_code == 500 and "format version 9" in reply.json()["error"]["message"]


@pytest.mark.slow
def test_the_gateway_goes_on_while_reports_wait_and_refuses_too_many(served):
    with ThreadPoolExecutor(33) as pool, served.http(api_token("acme")) as http:
        served.redis_process.send_signal(signal.SIGSTOP)
        try:
            replies = as_completed([pool.submit(get, served, "until=2020") for _ in range(33)])
            assert next(replies).result().status_code == 429
            assert http.get("/v1/models").status_code == 200
        finally:
            served.redis_process.send_signal(signal.SIGCONT)
        assert [reply.result().status_code for reply in replies] == [200] * 32


def listed(served, query):
    """Every page, by the cursor."""
    records, after = [], ""
    with served.http(auditor_token("acme")) as http:
        while True:
            page = http.get(f"/v1/records?{query}{after}").raise_for_status().json()
            records += page["data"]
            if not page["has_more"]:
                return records
            after = f"&after={page['last_id']}"


def test_pages_give_each_of_the_tenants_records_once_and_in_order(served):
    first = served.redis.hgetall(served.redis.keys("dandyroll:r:acme:*")[0]).popitem()
    siblings = [store.Entry("acme", first[0][:-2] + choice.to_bytes(2), first[1], RETENTION) for choice in range(1, 60)]
    store.write(served.redis, siblings, time.time())  # or the hour may look as it did when it was summarised
    lines = invoke("audit", "--config", served.folder, "--tenant", "acme", "--records").stdout.splitlines()
    expected = sorted(map(json.loads, lines), key=lambda record: (record["id"], record["choice"]))
    assert listed(served, "limit=37&order=asc") == expected
    assert listed(served, "limit=37") == expected[::-1]


def test_each_finding_lists_just_its_records(served):
    report = get(served, "model=smol").json()
    total = report["total"]
    counts = (
        total["outcomes"] | total["warnings"] | {name: total[name] for name in ("incomplete", "estimated", "skewed")}
    )
    counts["long_unmarked"] = sum(total["long_unmarked"].values())
    assert {name: len(listed(served, query)) for name, query in report["filters"].items()} == counts
    incidents = [incident for incident in report["incidents"] if incident["kind"] == "missing"]
    assert incidents
    for incident in incidents:
        options = shlex.split(as_options(incident["filter"]))
        lines = invoke("audit", "--config", served.folder, "--records", *options).stdout.splitlines()
        assert len(listed(served, incident["filter"])) == len(lines) == incident["observed"]


def test_filters_by_caller_and_length_and_their_mistakes(served):
    found = listed(served, "caller=web&min_tokens=70&max_tokens=130&backend=gpu-1:8000&status=weak&status=Marked")
    assert (
        found
        == [
            record
            for record in listed(served, "limit=1000")
            if (record["caller"], record["backend"]) == ("web", "gpu-1:8000")
            and 70 <= record["answer"]["tokens"] <= 130
            and record["status"] in ("weak", "marked")
        ]
        != []
    )
    with served.http(auditor_token("acme")) as http:
        sheet = http.get("/v1/records?format=csv&limit=5")
        assert len(sheet.text.splitlines()) == 6 and http.get(sheet.links["next"]["url"]).text != sheet.text
        for query in (
            "limit=0",
            "limit=1001",
            "after=req_1",
            "order=up",
            "min_tokens=-1",
            "cause=x",
            "user=ann",
            "alpha=2",
        ):
            error = http.get(f"/v1/records?{query}").json()["error"]
            assert (error["code"], error["param"]) == ("invalid_value", query.partition("=")[0])
        assert http.get("/v1/records?tenant=globex").status_code == 403
    assert served.http(api_token("acme")).get("/v1/records").status_code == 403


@pytest.mark.slow
def test_a_list_in_either_format_and_a_receipt_tell_of_a_changed_record(tmp_path, redis_url, client, rng):
    folder = sealing_folder(tmp_path / "config", redis_url)
    write_config(folder, [{"url": f"http://127.0.0.1:{free_port()}", "watermark": "plugin"}], {}, redis=redis_url)
    story = marked(rng, 60, 0.5)
    deliver(folder, [one := entry(row(story, "missing"), time.time() - 7200, rng)])
    key = store.records_key("acme", minute_of(one.field))
    client.hset(key, one.field, (value := client.hget(key, one.field))[:1] + b"\0" + value[2:])
    with gateway(folder) as running, running.http(auditor_token("acme")) as http:
        assert [found["kind"] for found in http.get("/v1/records").json()["tampering"]] == ["changed"]
        header = http.get("/v1/records?format=csv").headers["x-dandyroll-tampering"]
        receipt = running.receipt("acme", request_id_of(one.field))
    assert (header, receipt["status"], receipt["seal"]) == ("unacknowledged=1, acknowledged=0", "marked", "broken")
