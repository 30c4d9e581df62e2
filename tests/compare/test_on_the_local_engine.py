"""`dandyroll compare`, and the policy that it recommends, on a real model."""

import json

import pytest
import redis

from dandyroll_harness.browser import DESKTOP, PHONE, chromium, open_page
from dandyroll_harness.gateway import write_config
from dandyroll_harness.local_engine import MODEL, local_engine
from dandyroll_harness.near_ties import assert_marked_and_repeatable, margins
from dandyroll_harness.processes import dandyroll, redis_server

pytestmark = pytest.mark.model

MARK = {"key": "acme-1", "scheme": "gumbel"}
TIES = "unmarkable=near_ties"
ROWS = [
    {"prompt": "Write a long story about a lighthouse.", "expected": "lighthouse"},
    {"custom_id": "2", "url": "/v1/completions", "body": {"model": MODEL, "prompt": "Once upon a time"}},
    {"messages": [{"role": "user", "content": "My secret."}], "tools": [{"type": "function"}]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    (folder / "keys").mkdir()
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, ROWS)), encoding="utf-16")
    with local_engine(folder / "keys") as url, redis_server(folder / "redis") as server:
        write_config(folder, [{"url": url, "watermark": "plugin"}], {"acme": {"watermark": MARK}}, redis=server.url)
        (folder / "urls.json").write_text(json.dumps({"engine": url, "redis": server.url}))
        yield folder


def url_of(folder, service):
    return json.loads((folder / "urls.json").read_text())[service]


def compare(folder, *options, **how):
    usual = "--config", folder, "--tenant", "acme", "--temperature", 0, "--max-tokens", 48, "--alpha", 0.01
    return dandyroll("compare", folder / "prompts.jsonl", *usual, *options, **how)


@pytest.fixture(scope="module")
def first_run(folder):
    policy = (folder / "tenants/acme.yaml").read_bytes()
    result = compare(folder, "--variant", TIES, "--format", "json")
    assert (folder / "tenants/acme.yaml").read_bytes() == policy
    with redis.Redis.from_url(url_of(folder, "redis")) as ledger:
        assert ledger.dbsize() == 0
    return result


def test_it_shows_the_gain_of_near_ties_and_its_cost(first_run):
    comparison = json.loads(first_run.stdout)
    unmarked, present, ties = (column["measures"] for column in comparison["policies"])
    assert [column["name"] for column in comparison["policies"]] == ["unmarked", "present policy", TIES]
    assert unmarked["found"]["mean"] == present["found"]["mean"] == 0
    for name in ("found_scorer", "found_prompt"):
        assert (unmarked[name]["mean"], present[name]["mean"], ties[name]["mean"]) == (0, 0, 1), name
    assert (present["verified"]["mean"], ties["verified"]["mean"]) == (0, 1)
    assert present["logprob"]["change"]["mean"] == pytest.approx(0, abs=1e-3)
    assert -1.4 < ties["logprob"]["change"]["mean"] < -0.01
    assert ties["variety"]["mean"] == 0 and ties["right"]["prompts"] == 1
    assert ties["copied_scorer"]["mean"] > 0 and ties["translated"]["prompts"] == 2
    (note,) = comparison["notes"]
    assert note.startswith("Under every policy, 1 of 3 prompts were refused. The first, line 3")


def test_a_run_resumes_and_keeps_no_text(folder, first_run):
    journal = (folder / "prompts.jsonl.journal").read_text()
    again = compare(folder, "--variant", TIES, "--format", "json")
    assert again.stdout == first_run.stdout and again.stderr.startswith("6 of 9 trials")
    assert (folder / "prompts.jsonl.journal").read_text() == journal
    assert not any(word in journal + again.stdout + again.stderr for word in ("lighthouse", "secret"))


def test_the_table_and_the_page_show_the_same_figures(folder, first_run):
    table = compare(folder, "--variant", TIES).stdout.splitlines()
    assert next(line for line in table if "Verified by" in line).endswith("100% (34 to 100)")
    compare(folder, "--variant", TIES, "-o", folder / "comparison.html")
    with chromium() as browser:
        for viewport in (DESKTOP, PHONE):
            page = open_page(browser, folder / "comparison.html", viewport)
            assert page.locator("tr", has_text="Verified").inner_text().split()[-4:] == ["100%", "34", "to", "100"]
            assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
            assert len(page.fetched) == 1 and not page.complaints


def test_the_page_says_what_was_run_what_to_choose_and_whether_the_prompts_were_enough(folder, first_run):
    page = compare(folder, "--variant", TIES, "--format", "html").stdout
    summary = page.partition("For engineers")[0]
    assert "at temperature 0." in summary and "limited to 48 tokens" in summary and "100% were cut off" in summary
    assert "Keep the present policy for now." in summary and "against 100% under" in summary
    assert "No: run about" in summary and "raising the temperature to 0.7 with no mark" in summary
    assert summary.count("Can be traced") == 1 and "probability" not in summary


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--tenant", "nobody"), "no tenant nobody"),
        (("--model", "gpt-4o"), f"with --model: {MODEL}"),
        (("--variant", "key=acme-9"), "not in keys/"),
    ],
)
def test_a_mistake_is_named_before_anything_is_generated(folder, options, cause):
    result = compare(folder, *options, check=False)
    assert result.returncode == 1 and cause in result.stderr and "trials" not in result.stderr


def test_near_ties_marks_temperature_zero_and_opens_with_the_likeliest_tokens(folder, tmp_path, redis_url):
    backend = {"url": url_of(folder, "engine"), "watermark": "plugin"}
    (choice,) = assert_marked_and_repeatable(tmp_path, backend, MARK, redis_url, MODEL)
    assert margins(choice)[:4] == [0] * 4
