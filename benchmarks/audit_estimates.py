"""The report's forecast and its estimate beside the truth, on real generations.

python -m benchmarks.audit_estimates [--fit]

Each reply becomes a record through the gateway's own code, and the records a report. The truth for the forecast is
the report of the same prompts with the mark on. The truth for the estimate is what the detector finds in their texts,
with the model as its scorer and no prompt. The first run takes about 15 minutes on one core, and can be resumed.
"""

import argparse
import json

import numpy as np
from scipy import optimize, stats

from benchmarks.audit_corpus import FITTED, HELD_OUT, MARK, OBSERVED, replies
from benchmarks.detect_corpus import CACHE, CachedScorer
from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES, sampled_logprobs
from dandyroll_engine.detect import Candidate, Detector
from dandyroll_engine.sampling import NEAR_TIES_MARGIN
from dandyroll_gateway.audit.build import build_report
from dandyroll_gateway.audit.inference import wilson
from dandyroll_gateway.ledger.records import causes, record
from dandyroll_gateway.ledger.records.aggregate import Aggregate
from dandyroll_gateway.ledger.records.record import page_of
from dandyroll_gateway.ledger.records.selection import EVERYTHING
from dandyroll_policies.decision import NO_WARNINGS


def page(traffic, *, raw=False):
    """Its records, as from a backend that reports raw log-probabilities or processed ones."""
    values = []
    for reply in replies(traffic):
        tokens, logprobs = np.array(reply["token_ids"]), np.array(reply["logprobs"])
        if raw:
            alternatives = np.array([row + [np.nan] * (ALTERNATIVES + 1 - len(row)) for row in reply["raw"]])
            logprobs = sampled_logprobs(alternatives[:, 0].copy(), alternatives, traffic.sampling)
        generation = Generation(tokens, logprobs, 0, len(tokens), tokens[:0], len(tokens) - (reply["ending"] == "stop"))
        summary, off = summarise(generation, MARK, reply["secret"]), traffic.policy == "off"
        facts = record.Facts(
            "off" if off else summary.finding, reply["ending"], "chat", "estimated" if raw else "exact", "warn", True,
            NO_WARNINGS, 1, 0, len(tokens), traffic.sampling,
        )  # fmt: skip
        labels = record.encode_labels(traffic.model, traffic.workload, "local", None if off else MARK)
        values.append(record.encode(facts, summary, labels))
    return page_of("acme", [record.field_at(1 + index) for index in range(len(values))], values)[0]


def report_of(traffic, *, raw=False):
    aggregate = Aggregate(EVERYTHING, 3600)
    aggregate.add_page(page(traffic, raw=raw))
    return build_report(aggregate)


def found(traffic):
    """Whether the default detector finds each reply. Delete the cached verdicts after changing the detector."""
    path = CACHE / f"audit-found-{traffic.model.rpartition('/')[2]}-{traffic.workload}-{traffic.policy}.json"
    if not path.exists():
        on_call = {traffic.model: CachedScorer(traffic.model)}
        margin = NEAR_TIES_MARGIN if traffic.policy == "near_ties" else None

        def is_found(reply):
            detector = Detector([Candidate(MARK, reply["secret"], traffic.model, tie_margin=margin)], on_call=on_call)
            return bool(reply["text"].strip()) and detector.detect(reply["text"]).verdict == "watermarked"

        path.write_text(json.dumps(list(map(is_found, replies(traffic)))))
    return np.array(json.loads(path.read_text()))


def with_interval(count, trials):
    low, high = wilson(count, trials)
    return f"{count / trials:.0%} ({100 * low:.0f} to {100 * high:.0f})"


def print_forecasts():
    print("| Workload | Forecast, processed | Forecast, raw | Detectable once marked | With scorer, forecast | Found |")
    print("|---|--:|--:|--:|--:|--:|")
    for off in OBSERVED:
        on, (processed, raw) = off._replace(policy="on"), (report_of(off, raw=raw) for raw in (False, True))
        cells = (
            f"{processed.headline.if_marked:.0%}",
            f"{raw.headline.if_marked:.0%}",
            with_interval(report_of(on).total.outcomes["detectable"], on.count),
            f"{processed.total.if_marked.with_scorer / off.count:.0%}",
            with_interval(found(on).sum(), on.count),
        )
        print(f"| {off.workload} | {' | '.join(cells)} |")


def print_estimates():
    print("| Model | Workload | Policy | Fitted to | Replies | Text alone | Estimate, processed | Raw | Found |")
    print("|---|---|---|---|--:|--:|--:|--:|--:|")
    for traffic in FITTED + HELD_OUT:
        processed, raw = (report_of(traffic, raw=raw).headline for raw in (False, True))
        names = traffic.model.split("-")[1], traffic.workload, traffic.policy, "yes" if traffic in FITTED else "no"
        shares = map("{:.0%}".format, (processed.detectable_responses, processed.with_scorer, raw.with_scorer))
        cells = *names, str(traffic.count), *shares, with_interval(found(traffic).sum(), traffic.count)
        print(f"| {' | '.join(cells)} |")


def print_fit():
    """The constants of ledger/records/causes.py, from the FITTED traffic alone."""
    pages = [page(traffic).rows for traffic in FITTED]
    rows, truth = np.concatenate(pages), np.concatenate([found(traffic) for traffic in FITTED])

    def probit(columns, outcomes):
        def loss(weights):
            z = weights[0] + weights[1:] @ np.sqrt(columns) + stats.norm.ppf(causes.ALPHA)
            return -stats.norm.logcdf(np.where(outcomes, z, -z)).sum()

        return tuple(optimize.minimize(loss, np.ones(1 + len(columns))).x.round(2).tolist())

    evidence, nats = causes.visible(rows, "evidence")[:, 1].clip(0), causes.visible(rows, "nats")
    faint = causes.outcomes_of(rows) != causes.OUTCOMES.index("detectable")
    print("SCORER_FIT =", probit([evidence[faint], nats[faint]], truth[faint]))
    print("SCORER_FORECAST_FIT =", probit([nats], truth))
    for traffic in FITTED + HELD_OUT:
        if traffic.policy == "near_ties":
            own = page(traffic).rows
            print(f"Nats a scored token, {traffic}: {own['nats'][:, 0].sum() / own['scored'][:, 0].sum():.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true", help="print the coefficients that the estimates use")
    if parser.parse_args().fit:
        return print_fit()
    print_forecasts()
    print()
    return print_estimates()


if __name__ == "__main__":
    main()
