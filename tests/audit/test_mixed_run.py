"""From a real model, through the gateway, to the report."""

import pytest

from dandyroll_harness.mixed_run import Ask, mixed_run, prompts
from dandyroll_harness.traffic import config_folder
from tests.audit.recount import check_report, report_and_records


@pytest.mark.model
def test_a_mixed_run_shows_each_part_for_what_it_is(tmp_path, redis_url):
    story, code, json = map(prompts, ("story", "code", "json"))
    before = [
        *(Ask("acme", "story", next(story), 48, temperature=1.0) for _ in range(8)),
        *(Ask("acme", "code", next(code), 48) for _ in range(8)),
        *(Ask("acme", "json", next(json), 48) for _ in range(8)),
        *(Ask("acme", "greedy", next(story), 24, temperature=0) for _ in range(4)),
    ]
    after = [Ask("acme", "later", next(story), 48, temperature=1.0) for _ in range(16)]
    faulty = mixed_run(tmp_path / "config", before, after, redis_url)
    report, records = report_and_records(config_folder(tmp_path / "reader", redis_url))
    check_report(report, records)
    workloads = report["workloads"]

    assert workloads["story"]["statuses"]["marked"] >= 7 and workloads["story"]["outcomes"]["detectable"] >= 6
    nats = {name: figures["entropy"]["nats_per_token"] for name, figures in workloads.items()}
    assert nats["story"] > 1.5 * max(nats["code"], nats["json"])
    assert workloads["greedy"]["token_fates"]["temperature_zero"] == workloads["greedy"]["tokens"] > 0
    assert any(line.startswith("9% of responses (4 of 44) use temperature 0") for line in report["advice"])

    [incident] = [incident for incident in report["incidents"] if incident["kind"] == "missing"]
    assert incident["backend"] == faulty and incident["observed"] == workloads["later"]["statuses"]["missing"] >= 2
    assert workloads["later"]["statuses"]["marked"] >= 2  # from the other backend
    assert [(rotation["previous"], rotation["key"]) for rotation in report["rotations"]] == [("acme-1", "acme-2")]
