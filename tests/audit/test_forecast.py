"""What the report says of traffic that is not marked yet, of a scorer, and of the range before."""

import csv
import io
import json
import re
import time

import numpy as np
import pytest

from dandyroll_engine.carrier import summarise
from dandyroll_engine.detect import Candidate, Detector
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.inference import compare
from dandyroll_gateway.audit.render import MEDIA_TYPES, render
from dandyroll_gateway.audit.report import Acknowledgement, Tampering, utc
from dandyroll_gateway.ledger.records.selection import EVERYTHING, Selection
from dandyroll_harness import toy_model
from dandyroll_harness.traffic import DAY, KEY, entry, marked, row
from tests.audit.recount import advised, aggregate_of

NOW = time.time()
DEFAULT = Watermark(key="acme-1")


def report_of(rng, rows, selection=EVERYTHING, tampering=(), **labels):
    return report_on([entry(one, NOW, rng, **labels) for one in rows], selection, tampering)


def report_on(entries, selection, tampering=()):
    return advised(aggregate_of(entries, selection), tampering=list(tampering))


def off(rng, length, freedom, **facts):
    return row(toy_model.unmarked(rng, length, freedom), "off", **facts)


@pytest.mark.parametrize(("length", "freedom", "alpha"), [(35, 0.6, 0.001), (150, 0.15, 0.001), (70, 0.2, 0.01)])
def test_the_forecast_is_what_the_default_mark_then_gives(rng, length, freedom, alpha):
    report = report_of(rng, [off(rng, length, freedom) for _ in range(300)], Selection(alpha=alpha), key=None)
    texts = (toy_model.marked(rng, length, freedom, DEFAULT, KEY) for _ in range(800))
    truth = np.mean([summarise(text, DEFAULT, KEY).p_values[1, 0] <= alpha for text in texts])
    assert 0.15 < truth < 0.85 and report.headline.if_marked == pytest.approx(truth, abs=0.05)
    assert report.headline.detectable_responses == report.headline.with_scorer == 0


def test_each_obstacle_is_named_and_what_cannot_be_known_is_left_out(rng):
    story = toy_model.unmarked(rng, 400, 0.8)
    rows = [
        *[row(story, "off")] * 4,
        row(story._replace(answer_end=0), "off"),  # a tool call
        row(story._replace(answer_start=396), "off"),  # nearly all of it is hidden reasoning
        *[off(rng, 300, 0, temperature=0)] * 3,
        off(rng, 300, 0),
        row(story, "off", entropy="skewed"),
        row(story._replace(logprobs=np.full(400, np.nan)), "off"),
    ]
    report = report_of(rng, rows, key=None)
    forecast = report.total.if_marked
    assert (forecast.responses, report.headline.if_marked) == (10, pytest.approx(0.5, abs=0.001))
    assert forecast.obstacles == pytest.approx({"temperature_zero": 3, "short": 1, "predictable": 1}, abs=0.01)
    assert "No forecast can be made for 2 unmarked responses" in render(report, "table").decode()
    mark, near_ties = report.remedies[0].steps
    assert (mark.command, mark.gains[0].low) == ("dandyroll tenants mark acme", pytest.approx(5 / 12, abs=0.001))
    assert near_ties.setting == "unmarkable: near_ties" and 0 < near_ties.gains[0].low < near_ties.gains[0].high <= 0.25


def test_every_format_opens_with_the_forecast_where_nothing_is_marked(rng):
    report = report_of(rng, [off(rng, 35, 0.6) for _ in range(40)], key=None)
    share = words.percent(report.headline.if_marked)
    table, page, sheet, data = (render(report, shape).decode() for shape in ("table", "html", "csv", "json"))
    assert "this is a forecast" in table.splitlines()[1] and f"about {share} from the text" in table.splitlines()[2]
    assert "Detectable from the text" not in table and "cannot be traced" not in page
    assert re.findall("Forecast: about <strong>(.*?)</strong>", page) == [share] and 'id="entropy"' in page
    [cells] = csv.DictReader(io.StringIO(sheet))
    assert float(cells["if_marked_detectable"]) == pytest.approx(40 * report.headline.if_marked, abs=0.05)
    assert json.loads(data)["headline"]["if_marked"] == report.headline.if_marked


def test_where_no_forecast_can_be_made_the_report_opens_with_the_reason(rng):
    report = report_of(rng, [off(rng, 35, 0.6, entropy="skewed") for _ in range(30)], key=None)
    table, page = (render(report, shape).decode() for shape in ("table", "html"))
    assert report.headline.if_marked is None and table.splitlines()[1].startswith("No forecast can be made for 30")
    assert "processed_logprobs" in page.partition('id="verified"')[0] and "<strong>" not in page


def test_the_forecast_is_never_mixed_with_what_was_verified(rng):
    stories = [row(marked(rng, 200, 0.6)) for _ in range(10)]
    report = report_of(rng, stories + [off(rng, 200, 0.6) for _ in range(30)])
    assert report.headline.detectable_responses == report.headline.with_scorer == 0.25
    assert report.headline.if_marked > 0.99 and report.total.entropy.responses == 10
    assert re.findall("<strong>(.*?)</strong>", render(report, "html").decode()) == ["25%"]
    assert report_of(rng, stories).headline.if_marked is None


def test_as_many_short_replies_as_the_remedy_says_are_found_together(rng):
    def reply():
        return toy_model.marked(rng, 14, 0.4, DEFAULT, KEY)

    report = report_of(rng, [row(reply(), "weak") for _ in range(200)])
    [size] = map(int, re.findall(r"About (\d+) of these together", " ".join(report.advice)))

    def share_found(replies):
        groups = ([reply().tokens.tolist() for _ in range(replies)] for _ in range(150))
        return np.mean([detector.detect_group(group).verdict == "watermarked" for group in groups])

    detector = Detector([Candidate(DEFAULT, KEY)])
    assert share_found(size) > 0.9 and share_found(size // 2) < 0.8


def test_a_comparison_names_what_changed_and_not_what_chance_did(rng):
    def ranges(*changed):
        def day(start, cold):
            stories = [row(marked(rng, 35, 0.6)) for _ in range(400)]
            greedy = [row(toy_model.unmarked(rng, 35, 0), "bypassed", temperature=0)] * cold
            entries = [entry(one, start, rng) for one in stories[:200]]
            entries += [entry(one, start, rng, workload="code") for one in greedy + stories[200 + cold :]]
            return report_on(entries, Selection(since=start - 1, until=start + 1))

        now, before = day(NOW, *changed), day(NOW - DAY, 0)
        now.previous = compare(now, before)
        return now

    assert words.comparison(ranges(0))[1:] == ["No share changed beyond chance."]
    report = ranges(180)
    named = [(change.figure, change.name) for change in report.previous.changes]
    assert {("detectable", None), ("other_bypass", None), ("detectable", "code")} <= set(named)
    alone = report_of(rng, [row(marked(rng, 35, 0.6))], Selection(since=NOW - 1, until=NOW + 1))
    alone.previous = compare(alone, report)
    assert words.comparison(alone)[1:] == ["There are too few responses to tell a change."]
    assert "prose" not in [name for _, name in named]
    for shape in ("table", "html"):
        assert "“Other greedy settings” rose from 0% to 45%." in render(report, shape).decode()


@pytest.mark.parametrize("shape", MEDIA_TYPES)
def test_every_format_shows_an_acknowledged_loss_even_of_a_tenant_with_no_record_left(rng, shape):
    known = Acknowledgement("dana", "Restored from Monday's backup", utc(NOW))
    losses = [
        Tampering("removed", tenant, utc(NOW), utc(NOW), count, "", "", known)
        for tenant, count in (("acme", 7), ("globex", 9))
    ]
    report = report_of(rng, [row(marked(rng, 60, 0.5))], tampering=losses)
    shown = render(report, shape).decode()
    assert shown.count("dana") >= 2 <= shown.count("Restored from Monday") and "globex" in shown
    assert "The records were altered" not in [remedy.title for remedy in report.remedies]
