"""A report's totals, counted again from `--records` in the plainest way."""

import json
from bisect import bisect_right
from collections import Counter
from datetime import datetime, timedelta

import pytest
from msgspec.structs import replace

from dandyroll_gateway.audit.advice import advise
from dandyroll_gateway.audit.build import build_report
from dandyroll_gateway.ledger.records.aggregate import Aggregate
from dandyroll_gateway.ledger.records.record import page_of
from dandyroll_gateway.ledger.records.selection import EVERYTHING
from dandyroll_harness.commands import invoke


def pages_of(entries):
    for tenant in sorted({entry.tenant for entry in entries}):
        own = [entry for entry in entries if entry.tenant == tenant]
        yield page_of(tenant, [entry.field for entry in own], [entry.value for entry in own])[0]


def aggregate_of(entries, selection=EVERYTHING, period=3600):
    """Without a Redis."""
    aggregate = Aggregate(selection, period)
    for page in pages_of(entries):
        if (wanted := selection.among(page)).any() and page.tenant in (selection.tenants or [page.tenant]):
            aggregate.add_page(page.where(wanted))
    return aggregate


def advised(aggregate, **findings):
    """The report on an aggregate, as if the reading had also found these things."""
    advise(report := replace(build_report(aggregate), **findings), aggregate)
    return report


def report_and_records(folder, *options):
    report = json.loads(invoke("audit", "--config", folder, "--format", "json", *options).stdout)
    lines = invoke("audit", "--config", folder, "--records", *options).stdout.splitlines()
    return report, [json.loads(line) for line in lines]


def is_applied(record):
    return record["status"] in ("marked", "weak")


def is_unmarked(record):
    return record["status"] in ("missing", "bypassed", "off")


def outcome(record):
    if is_applied(record):
        visible = max(record["answer"], record["tool"], key=lambda part: part["tokens"])
        return (
            "detectable" if visible["p_value"] <= 0.001 else "short" if visible["scored_tokens"] < 50 else "predictable"
        )
    if record["status"] in ("off", "bypassed") and "opted-out" in record["warnings"]:
        return "opted_out"
    if record["status"] == "bypassed":
        return "temperature_zero" if "temperature-zero" in record["warnings"] else "other_bypass"
    return record["status"]


def check_figures(figures, records):
    unskewed = [record for record in records if record["entropy"] != "skewed"]
    applied = list(filter(is_applied, unskewed))
    long = [record for record in records if record["answer"]["tokens"] > 200]

    def total(name, among=records):
        return sum(record[name] for record in among)

    fates = Counter()
    for record in records:
        fates.update(record["token_fates"] if is_applied(record) else {outcome(record): record["tokens"]})
    assert fates.total() == total("tokens")
    expected = {
        "responses": len(records),
        "tokens": total("tokens"),
        "scored_tokens": total("scored_tokens"),
        "carrier_nats": pytest.approx(total("carrier_nats", unskewed), rel=1e-5, abs=1e-3),
        "statuses": Counter(record["status"] for record in records),
        "marked_tokens": total("tokens", [record for record in records if record["status"] == "marked"]),
        "detectable_tokens": total("tokens", [record for record in records if outcome(record) == "detectable"]),
        "outcomes": Counter(map(outcome, records)),
        "token_fates": fates,
        "warnings": Counter(warning for record in records for warning in record["warnings"]),
        "long_unmarked": Counter(outcome(record) for record in long if is_unmarked(record)),
        "long_weak": sum(record["status"] == "weak" for record in long),
        "matchable": sum(record["fingerprinted"] and outcome(record) != "detectable" for record in records),
        "near_ties": sum("near-ties" in record["warnings"] for record in records),
        "incomplete": len(records) - total("complete"),
        "estimated": sum(record["entropy"] != "exact" for record in records),
        "skewed": sum(record["entropy"] == "skewed" and record["status"] in ("marked", "weak") for record in records),
    }
    found = {name: Counter(value) if isinstance(value, dict) else value for name, value in figures.items()}
    del found["entropy"], found["with_scorer"], found["if_marked"]
    assert found == expected
    assert expected["outcomes"]["detectable"] <= figures["with_scorer"] <= sum(map(is_applied, records)) + 1e-9
    check_forecast(figures["if_marked"], [record for record in records if outcome(record) == "off"])

    nats, tokens = total("carrier_nats", applied), total("tokens", applied)
    bins = Counter(bisect_right((1, 2, 5, 10, 20, 50, 100), record["carrier_nats"]) for record in applied)
    assert figures["entropy"] == {
        "responses": len(applied),
        "nats_per_token": pytest.approx(nats / tokens, rel=1e-5) if tokens else None,
        "nats_per_response": pytest.approx(nats / len(applied), rel=1e-5) if applied else None,
        "token_histogram": [
            sum(record["surprisal_histogram"]["counts"][bin] for record in applied) for bin in range(8)
        ],
        "response_histogram": [bins[bin] for bin in range(8)],
    }


def check_forecast(forecast, off):
    def is_known(record):
        return record["entropy"] != "skewed" and 2 * sum(record["surprisal_histogram"]["counts"]) >= record["tokens"]

    greedy = [record for record in off if record["sampling"]["temperature"] < 0.1]
    covered = greedy + [record for record in off if record not in greedy and is_known(record)]
    assert bool(forecast) == bool(covered)
    if forecast:
        assert (forecast["responses"], forecast["obstacles"]["temperature_zero"]) == (len(covered), len(greedy))
        assert forecast["detectable"] + sum(forecast["obstacles"].values()) == pytest.approx(len(covered))
        assert forecast["detectable"] <= forecast["with_scorer"] <= len(covered) - len(greedy) + 1e-9
        assert forecast["entropy"]["responses"] == sum(forecast["entropy"]["response_histogram"]) == len(covered)


def check_curve(curve, records):
    measured = [record for record in records if is_applied(record) and record["entropy"] != "skewed"]
    checkpoints = [point for record in measured for point in record["answer"]["checkpoints"]]
    counts = Counter(point["scored_tokens"] for point in checkpoints)
    assert {point["scored_tokens"]: point["responses"] for point in curve["points"]} == counts
    p_value, column = (
        {"text": "p_value", "informed": "p_value_informed"}[curve["test"]],
        (1, 10, 100).index(curve["candidates"]),
    )
    for point in curve["points"]:
        same = [other for other in checkpoints if other["scored_tokens"] == point["scored_tokens"]]
        assert point["detected"] == sum(other[p_value] <= 0.01 / curve["candidates"] for other in same)
        forecasts = [other["forecast"][curve["test"]][column] for other in same]
        assert point["forecast"] == pytest.approx(sum(forecasts) / len(same), abs=5e-4)


def check_report(report, records):
    def having(**names):
        return [record for record in records if names.items() <= record.items()]

    check_figures(report["total"], records)
    for group in report["groups"]:
        check_figures(
            group["figures"], having(tenant=group["tenant"], model=group["model"], workload=group["workload"])
        )
    for kind in ("tenant", "model", "workload", "backend"):
        assert report[f"{kind}s"].keys() == {record[kind] for record in records}
        for name, figures in report[f"{kind}s"].items():
            check_figures(figures, having(**{kind: name}))
    for period in report["periods"]:
        start, step = datetime.fromisoformat(period["start"]), timedelta(seconds=report["period_seconds"])
        check_figures(
            period["figures"], [r for r in records if start <= datetime.fromisoformat(r["time"]) < start + step]
        )
    for parts in (report["groups"], report["periods"]):
        assert sum(part["figures"]["responses"] for part in parts) == len(records)
    keys = Counter((record["tenant"], record["model"], record["key"]) for record in records if record["key"])
    assert {(key["tenant"], key["model"], key["key"]): key["responses"] for key in report["keys"]} == keys
    assert all(record["cause"] == outcome(record) for record in records)
    assert {(usage["tenant"], usage["caller"] or None) for usage in report["usage"]} == {
        (r["tenant"], r["caller"]) for r in records
    }
    for usage in report["usage"]:
        own = having(tenant=usage["tenant"], caller=usage["caller"] or None)
        assert usage["requests"] == sum(record["choice"] == 0 for record in own)
        for name in ("prompt_tokens", "completion_tokens"):
            assert usage[name] == sum(record["usage"][name] or 0 for record in own)
    for workload, curves in report["surface"].items():
        assert len(curves) == 6
        for curve in curves:
            check_curve(curve, having(workload=workload))

    marked, found = having(status="marked"), [record for record in records if outcome(record) == "detectable"]
    for name, part in (("marked", marked), ("detectable", found)):
        assert report["headline"][f"{name}_responses"] == len(part) / len(records)
        assert report["headline"][f"{name}_tokens"] == sum(r["tokens"] for r in part) / report["total"]["tokens"]
    losses = Counter(outcome(record) for record in records if outcome(record) != "detectable")
    assert losses[report["headline"]["biggest_loss"]] == max(losses.values(), default=0)
