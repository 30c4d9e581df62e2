"""What the report concludes: incidents, the tokens needed, advice, and which labels get a name."""

import time

import numpy as np
import pytest
from scipy import stats

from dandyroll_gateway.audit import inference, words
from dandyroll_gateway.audit.gather import read_report
from dandyroll_gateway.audit.report import Need, Point
from dandyroll_gateway.ledger.reading.reader import Reader, ReadPass, Selection
from dandyroll_gateway.ledger.records.aggregate import MAX_WORKLOADS, OTHER
from dandyroll_gateway.ledger.records.record_json import as_json
from dandyroll_gateway.ledger.storage import store
from dandyroll_harness import toy_model
from dandyroll_harness.traffic import DAY, FREEDOMS, RETENTION, entry, marked, name_at, row

START = (time.time() - 2 * DAY) // 3600 * 3600


def report_of(client, entries):
    store.write(client, entries)
    return read_report(Reader(client))


def test_healthy_traffic_matches_its_forecast_and_raises_no_incident(client, rng):
    entries = [
        entry(row(marked(rng, 60, freedom)), START + rng.uniform(0, 3600), rng, workload=name, backend=f"b{index % 8}")
        for name, freedom in FREEDOMS.items()
        for index in range(1500)
    ]
    report = report_of(client, entries)
    assert report.incidents == []
    points = [point for drawn in report.surface.values() for curve in drawn for point in curve.points]
    assert len(points) == 4 * 6 * 2
    assert max(abs(point.observed - point.forecast) for point in points) < 0.05


def test_a_backend_that_stops_marking_is_named_with_its_times(client, rng):
    def story(second, backend):
        broken = backend == "bad" and 600 <= second <= 900
        return row(toy_model.unmarked(rng, 100, 0.6) if broken else marked(rng, 100, 0.6))

    seconds = range(0, 1500, 10)
    report = report_of(
        client, [entry(story(s, b), START + s, rng, backend=b) for s in seconds for b in ("good", "bad")]
    )
    [incident] = report.incidents
    assert (incident.kind, incident.backend, incident.observed) == ("missing", "bad", 31)
    assert (incident.first.timestamp(), incident.last.timestamp()) == (START + 600, START + 900)
    assert "dandyroll check" in report.advice[-1] and "bad" in report.advice[-1]


def test_a_fault_that_leaves_no_single_record_missing_shows_as_weaker(client, rng):
    """Short answers are only `weak` when unmarked, but too many of them go undetected."""
    rows = {"good": lambda: row(marked(rng, 30, 0.2)), "bad": lambda: row(toy_model.unmarked(rng, 30, 0.2), "weak")}
    entries = [entry(make(), START + 60 * n, rng, backend=name) for name, make in rows.items() for n in range(60)]
    [incident] = report_of(client, entries).incidents
    assert (incident.kind, incident.backend) == ("weaker", "bad")
    assert incident.observed < incident.expected / 4


def test_forecasts_that_a_penalty_inflated_are_counted_but_reach_no_figure(client, rng):
    rows = [row(toy_model.unmarked(rng, 30, 0.2), "weak", entropy="skewed") for _ in range(60)]
    report = report_of(client, [entry(one, START + 60 * index, rng) for index, one in enumerate(rows)])
    assert (report.incidents, report.total.skewed, report.total.estimated) == ([], 60, 60)
    assert report.total.entropy.nats_per_token is None and not report.surface["prose"][0].points
    assert "--logprobs-mode processed_logprobs" in report.advice[-1]


def test_the_odd_missing_record_is_counted_but_no_incident(client, rng):
    story = marked(rng, 100, 0.6)
    rows = [row(story)] * 1999 + [row(story, "missing")]
    report = report_of(client, [entry(one, START + index, rng) for index, one in enumerate(rows)])
    assert report.incidents == []
    assert words.caveats(report)[0].text.startswith("1 record (<0.1%) with the mark missing")


def test_a_backend_that_was_taken_out_after_two_plain_failures_is_named(client, rng):
    rows = [row(marked(rng, 100, 0.6))] * 5000
    rows[3000:3002] = [row(toy_model.unmarked(rng, 200, 0.6)) for _ in range(2)]
    report = report_of(client, [entry(one, START + index / 1000, rng) for index, one in enumerate(rows)])
    assert [(incident.kind, incident.observed) for incident in report.incidents] == [("missing", 2)]


def test_lost_records_show_even_where_nothing_else_is(client, rng):
    counts = [("acme", 0, b"5"), ("acme", 3600, b"1200"), ("globex", 0, b"9")]
    store.write(client, [store.Entry(t, name_at(START + s, rng), n, RETENTION, lost=True) for t, s, n in counts])
    report = read_report(Reader(client, Selection(("acme",))))
    assert report.total.responses == 0
    assert words.findings(report)[0].text.startswith("The gateway lost 1,205 records of acme from")
    assert [loss.records for loss in read_report(Reader(client, Selection(since=START + 1))).lost] == [1200]


def test_labels_are_bounded_and_a_flood_of_them_crowds_out_no_real_one(client, rng, monkeypatch):
    monkeypatch.setattr(store, "PAGE", 500)
    story = row(marked(rng, 40, 0.5))
    labels = [f"user-{index}" for index in range(12_000)] + ["support"] * 300 + ["code"]
    report = report_of(client, [entry(story, START + n, rng, workload=label) for n, label in enumerate(labels)])
    counts = {name: figures.responses for name, figures in report.workloads.items()}
    assert len(counts) <= MAX_WORKLOADS + 1 and sum(counts.values()) == len(labels)
    assert (counts["support"], counts["code"]) == (300, 1) and counts[OTHER] > 11_900


def test_keys_of_different_models_are_no_rotation(client, rng):
    story = row(marked(rng, 40, 0.5))
    uses = [("a", "one"), ("b", "two"), ("a", "one"), ("a", "three"), ("b", "three"), ("a", "one")]
    report = report_of(client, [entry(story, START + n, rng, model=m, key=k) for n, (m, k) in enumerate(uses)])
    assert [(r.time.timestamp(), r.previous, r.key) for r in report.rotations] == [(START + 3, "one", "three")]


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (1, 1), (7, 20), (950, 1000), (30, 30)])
def test_intervals_are_wilsons(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert inference.wilson(successes, trials) == pytest.approx(tuple(expected))


def test_the_tokens_needed_are_given_only_where_supported():
    def need(*points):
        return inference.need([Point(n, count, 0, 0, 0, high, forecast) for n, count, forecast, high in points])

    assert need((25, 19, 0.99, 1)) is None
    assert need((25, 20, 0.96, 1), (50, 20, 1, 1)) == Need("at_most", 25)
    assert need((25, 99, 0.5, 1), (50, 99, 0.8, 1), (100, 3, 0.99, 1)) == Need("more_than", 50)
    assert need((25, 99, 0.99, 0.6)) == Need("more_than", 25)


def test_answers_of_the_length_needed_are_detected_95_times_in_100(client, rng):
    report = report_of(client, [entry(row(marked(rng, 210, 0.25)), START, rng) for _ in range(100)])
    need = report.surface["prose"][0].need
    assert need.bound == "about"
    client.flushall()
    entries = [entry(row(marked(rng, need.scored_tokens + 4, 0.25)), START, rng) for _ in range(600)]
    store.write(client, entries)
    found = [
        record["answer"]["p_value"] <= 0.01
        for page in ReadPass(Reader(client)).pages()
        for record in as_json(page, 0.01)
    ]
    assert np.mean(found) == pytest.approx(0.95, abs=0.025)


def test_percentages_say_none_and_all_only_of_none_and_all():
    shares = np.array([0, 1, 50, 3100, 9960, 9999, 10_000]) / 10_000
    assert list(map(words.percent, shares)) == ["0%", "<0.1%", "0.5%", "31%", "99.6%", ">99.9%", "100%"]
