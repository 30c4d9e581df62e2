"""What an operator could change, each with the figure that prompts it. Faults, then settings, then workloads."""

from collections.abc import Iterator, Mapping

from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.curves import ENOUGH, wilson
from dandyroll_gateway.audit.report import Curve, Figures, Report
from dandyroll_gateway.audit.totals import COOL, Totals
from dandyroll_gateway.audit.words import percent

MAX_OF_A_KIND = 4

Weighted = Iterator[tuple[float, str]]
"""Advice, each with the number of responses that it concerns."""

_BY_OUTCOME = {
    "temperature_zero": "use temperature 0, which cannot be marked. Set `unmarkable: raise_temperature` to mark them, "
    "or `reject` to refuse them.",
    "other_bypass": "use beam search, top_k=1 or near-greedy settings, which cannot be marked. "
    "Set `unmarkable: reject` to refuse them.",
    "opted_out": "are unmarked at the caller's wish. Set `allow_opt_out: false` to mark them.",
    "off": "are unmarked by policy. Name a key under `watermark` to mark them.",
}
_BY_WARNING = {
    "identical-choices": "are among several choices under a single key, which tend to be identical. "
    "Use `scheme: dual_key_gumbel`.",
    "previous-key": "were marked with an earlier key. Restart the stock backends with the current one.",
}


def advise(report: Report, tenants: Mapping[str, Totals]) -> list[str]:
    settings, workloads = [], []
    for name, figures in report.tenants.items():
        settings += [*_settings(name, figures), *_temperature(name, tenants[name], figures)]
    for name, figures in report.workloads.items():
        workloads += [*_workload(name, figures, report.surface[name])]
    largest = [text for kind in (settings, workloads) for _, text in sorted(kind, reverse=True)[:MAX_OF_A_KIND]]
    return [*_faults(report), *largest]


def _faults(report: Report) -> Iterator[str]:
    if backends := sorted({incident.backend for incident in report.incidents}):
        yield f"Run `dandyroll check`, and find out what changed on {', '.join(backends)}."
    if report.lost:
        yield "The spool filled up while Redis was away. Raise `spool.size`, or set `spool.when_full: refuse`."
    if backends := [name for name, figures in report.backends.items() if figures.estimated]:
        yield f"For exact entropy figures, start {', '.join(backends)} with `--logprobs-mode processed_logprobs`."


def _settings(tenant: str, figures: Figures) -> Weighted:
    for counts, remedies in ((figures.outcomes, _BY_OUTCOME), (figures.warnings, _BY_WARNING)):
        for cause, remedy in remedies.items():
            if count := counts[cause]:
                part = f"{percent(count, figures.responses)} of {tenant}'s responses"
                yield count, f"{part} ({count:,} of {figures.responses:,}) {remedy}"


def _temperature(tenant: str, totals: Totals, figures: Figures) -> Weighted:
    cool, cool_found = int(totals["cool"]), int(totals["cool_detectable"])
    warm, warm_found = totals.applied - cool, figures.outcomes["detectable"] - cool_found
    if min(cool, warm) >= ENOUGH and wilson(cool_found, cool)[1] < wilson(warm_found, warm)[0]:
        yield (
            cool - cool_found,
            f"{percent(cool, figures.responses)} of {tenant}'s responses use a temperature under {COOL}. "
            f"{percent(cool_found, cool)} of them are detectable from the text, against {percent(warm_found, warm)} "
            "of the warmer ones. Raise it where the task allows.",
        )


def _workload(name: str, figures: Figures, curves: list[Curve]) -> Weighted:
    applied = figures.statuses["marked"] + figures.statuses["weak"]
    found, fates = figures.outcomes["detectable"], figures.token_fates
    if applied < ENOUGH or wilson(found, applied)[1] >= 0.9:
        return
    text = next(curve.need for curve in curves if (curve.test, curve.candidates) == ("text", 1))
    advice = f"In “{name}”, the text alone shows the mark in {percent(found, applied)}"
    advice += f" of {applied:,} marked or weak responses"
    advice += f"; 95% takes {words.need(text)} scored tokens." if text else "."
    if figures.statuses["marked"] > found + applied / 10:
        verified = percent(figures.statuses["marked"], applied)
        advice += f" The gateway verified {verified}, so keep the receipts, and use `dandyroll detect --scorer`."
    if fates["reasoning"] > figures.tokens / 2:
        advice += f" {percent(fates['reasoning'], figures.tokens)} of its tokens are hidden reasoning."
    yield applied - found, advice
