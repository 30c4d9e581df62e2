"""A backend's own count of tokens shows requests that went round the gateway, and nothing else looks like them."""

import time

import pytest

from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.gather import read_report
from dandyroll_gateway.audit.inference import token_gap
from dandyroll_gateway.ledger.reading.reader import Reader
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.backend_tokens import queue_reading, read_counts
from dandyroll_harness.traffic import DAY, entry, marked, row
from tests.audit.recount import advised, aggregate_of

START = (time.time() - DAY) // 3600 * 3600
MINUTES = 180
RECORDED = 100
"""Tokens a minute."""

READINGS = {
    "all through the gateway": (lambda minute: (RECORDED * minute, 1.5, 0), 0),
    "probes": (lambda minute: ((RECORDED + 40) * minute, 1.5, 40), 0),
    "a restart": (lambda minute: (10**6 * (minute < 90) + RECORDED * minute, None, 0), 0),
    "two engines": (lambda minute: (10**6 * (minute % 2) + RECORDED * minute // 2, 1.5 + minute % 2, 0), 0),
    "a direct client": (lambda minute: ((RECORDED + 30) * minute, 1.5, 0), 30 * MINUTES),
}
"""For each minute: the counter, its engine's start, and the probes' tokens. Then the gap."""


def report_after(client, rng, reading):
    with client.pipeline() as pipeline:
        for minute in range(MINUTES + 1):
            queue_reading(pipeline, "gpu-1:8000", *reading(minute), START + 60 * minute)
        pipeline.execute()
    story = row(marked(rng, RECORDED, 0.5))
    before_the_readings = [entry(story, START - DAY / 2, rng) for _ in range(100)]
    entries = before_the_readings + [entry(story, START + 60 * minute, rng) for minute in range(MINUTES)]
    aggregate, counts = aggregate_of(entries), read_counts(client, 0, time.time())
    return advised(aggregate, backend_tokens=[token_gap(aggregate, *count) for count in counts.items()])


@pytest.mark.parametrize("case", READINGS)
def test_only_requests_that_went_round_leave_a_gap(client, rng, case):
    reading, gap = READINGS[case]
    report = report_after(client, rng, reading)
    [count] = report.backend_tokens
    assert (count.recorded, count.gap) == (RECORDED * MINUTES, gap)
    assert any("About 5,400 are in no record" in found.text for found in words.findings(report)) == bool(gap)
    assert ("Requests went round the gateway" in [remedy.title for remedy in report.remedies]) == bool(gap)


def test_engines_that_cannot_be_told_apart_are_not_compared(client, rng):
    assert report_after(client, rng, lambda minute: (10**6 * (minute % 2), None, 0)).backend_tokens == []


def test_only_a_report_of_all_the_backends_records_has_its_count(client, rng):
    report_after(client, rng, READINGS["a direct client"][0])
    store.write(client, [entry(row(marked(rng, 70, 0.5)), START + 60, rng)])
    for selection in (Selection(), Selection(backends=("gpu-1:8000",), since=START - 1)):
        [count] = read_report(Reader(client, selection)).backend_tokens
        assert (count.recorded, count.gap) == (70, 130 * MINUTES - 70)
    for selection in (Selection(("acme",)), Selection(workloads=("prose",)), Selection(backends=("other",))):
        assert read_report(Reader(client, selection)).backend_tokens == []


def test_only_readings_inside_the_range_count(client, rng):
    report_after(client, rng, READINGS["probes"][0])
    assert read_counts(client, START + 3600, START + 7200) == {
        "gpu-1:8000": (START + 3600, START + 7140, 140 * 59, 40 * 60)
    }
