"""Every figure of a report agrees with the others, and with the list that it leads to."""

import html
import re
import time
from functools import cache
from urllib.parse import parse_qs

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.html import environment, report_values
from dandyroll_gateway.audit.query import parse_filters
from dandyroll_gateway.audit.report import utc
from dandyroll_gateway.ledger.records.aggregate import Aggregate, Sum, Totals
from dandyroll_gateway.ledger.records.causes import OUTCOMES
from dandyroll_gateway.ledger.records.record import ENTROPIES, STATUSES
from dandyroll_gateway.ledger.records.selection import EVERYTHING, Selection
from dandyroll_harness.traffic import DAY, FREEDOMS, entry, marked, mixed_entries, row
from tests.audit.recount import advised, aggregate_of, pages_of

NOW = time.time() // 3600 * 3600
CHOICES = {
    "tenant": ("acme", "globex"),
    "model": ("smol", "org/large"),
    "workload": tuple(FREEDOMS),
    "backend": ("gpu-0:8000", "gpu-1:8000"),
    "key": ("acme-1", "acme-2", "globex-1"),
    "status": STATUSES,
    "cause": OUTCOMES,
    "entropy": ENTROPIES,
    "warning": ("temperature-zero", "opted-out", "top-k-one"),
}
ONE_VALUE = {
    "complete": ("true", "false"),
    "min_tokens": ("30", "100", "250"),
    "max_tokens": ("100", "250"),
    "alpha": ("0.01", "1e-6"),
    "since": (utc(NOW - 0.7 * DAY).isoformat(),),
    "until": (utc(NOW - 0.2 * DAY).isoformat(),),
}
FILTERS = st.lists(
    st.one_of(
        *(
            st.tuples(st.just(name), st.lists(st.sampled_from(values), min_size=1, max_size=3))
            for name, values in CHOICES.items()
        ),
        *(st.tuples(st.just(name), st.tuples(st.sampled_from(values))) for name, values in ONE_VALUE.items()),
    ),
    max_size=3,
).map(dict)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), size=st.sampled_from([16, 400]), filters=FILTERS)
def test_under_any_filter_each_figure_is_what_its_list_holds(seed, size, filters):
    entries = list(mixed_entries(size, DAY, seed, NOW))
    pages, selection = list(pages_of(entries)), parse_filters(filters)
    report = advised(aggregate_of(entries, selection, 6 * 3600))
    total = report.total

    def selected(wanted):
        own = [page for page in pages if page.tenant in (wanted.tenants or [page.tenant])]
        return {field for page in own for field in page.fields[wanted.among(page)].tolist()}

    @cache
    def listed(query):
        found = selected(parse_filters(parse_qs(query)))
        assert found <= everything, f"{query} leads out of the report"
        return len(found)

    assert len(everything := selected(selection)) == total.responses
    for parts in (report.tenants, report.models, report.workloads, report.backends):
        for cause, count in total.outcomes.items():
            assert sum(figures.outcomes[cause] for figures in parts.values()) == count
        assert sum(figures.with_scorer for figures in parts.values()) == pytest.approx(total.with_scorer)

    page = environment().get_template("findings.html").render(report_values(report, "/list"), engineers_link=None)
    links = re.findall(r'<a href="/list\?([^"]*)">([^<]*)</a>', page)
    assert bool(links) == bool(total.responses)
    for query, text in links:
        count = listed(html.unescape(query))
        if number := re.match(r"([\d,]+)($| response| record)", text):
            assert int(number[1].replace(",", "")) == count, (query, text)
        assert count > 0, (query, text)

    for remedy in report.remedies:
        assert not remedy.responses or listed(remedy.filter) == remedy.responses
        if cause := next((name for name in OUTCOMES if words.TERMS[name].name == remedy.title), None):
            share = words.percent(total.outcomes[cause], total.responses)
            assert remedy.finding.startswith(f"{share} of responses ({total.outcomes[cause]} of {total.responses})")
            for step in remedy.steps:
                assert all(int(some) <= remedy.responses for some in re.findall(r"about (\d+) of these", step.action))
                assert all(
                    0 <= gain.low <= gain.high <= remedy.responses / total.responses + 1e-9 for gain in step.gains
                )


@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), cuts=st.sets(st.integers(1, 59), max_size=4))
def test_stored_totals_add_up_to_what_their_records_do_however_they_were_cut(seed, cuts):
    page = next(pages_of(list(mixed_entries(200, 3000, seed, NOW))))
    parts = [Totals.of(page.take(positions)) for positions in np.split(np.arange(len(page.rows)), sorted(cuts))]
    stored = Totals.decode(Totals.merge([Totals.decode(part.encode()) for part in parts]).encode())
    direct, from_totals = Aggregate(EVERYTHING, 3600), Aggregate(EVERYTHING, 3600)
    direct.add_page(page)
    assert from_totals.add_totals(page.tenant, stored, int(NOW) - 3600, 3600)
    for table in ("groups", "keys", "backends"):
        expected, found = getattr(direct, table), getattr(from_totals, table)
        assert found.keys() == expected.keys()
        for name, sums in expected.items():
            assert found[name].times == sums.times and np.allclose(found[name].vector, sums.vector)
    assert from_totals.latest_long == direct.latest_long
    assert stored.statuses.total() == Sum(direct.groups.values()).responses == len(page.rows)


def test_totals_do_not_rule_out_an_old_record_whose_long_workload_was_cut(rng):
    [page] = pages_of([entry(row(marked(rng, 40, 0.5)), NOW, rng, workload="w" * 32)])
    page.rows["version"] = 1
    selection = Selection(workloads=("w" * 40,))
    assert selection.among(page).all() and Totals.of(page).selected(selection) == (1, False)
    assert Totals.of(page).selected(Selection(workloads=("x" * 40,))) == (0, True)
