"""A remedy for each cause of loss: who does what, and in which file. Faults first, then the largest cause."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dandyroll_gateway.audit.curves import ENOUGH, wilson
from dandyroll_gateway.audit.filters import as_options, filter_for
from dandyroll_gateway.audit.report import Figures, Remedy, Report, Step
from dandyroll_gateway.audit.totals import COOL, Totals, combined
from dandyroll_gateway.audit.words import TERMS, counted, listed, percent

_OPERATOR, _DEVELOPERS, _AUDITOR = "The gateway's operator", "The application's developers", "Whoever checks a text"
_TENANTS_NAMED = 3
_TENANT_FILE = "tenants/{}.yaml"


class _Cause(NamedTuple):
    title: str
    finding: str
    """Follows "12% of acme's responses"."""
    steps: Sequence[Step]


def _set(setting: str, action: str) -> Step:
    return Step(_OPERATOR, action, (_TENANT_FILE,), setting)


_CHECK = Step(
    _OPERATOR, "Probe the backends. The command says what to do about each that fails.", command="dandyroll check"
)
_SERVED_MATCH = _set(
    "served_match: true",
    "Turn on served match, which recognises a passage by its fingerprints and needs no mark. It keeps no text.",
)
_NEAR_TIES = _set(
    "unmarkable: near_ties",
    "Let the key choose only among words that are nearly as likely as the best, so that replies stay repeatable. "
    "`dandyroll compare` shows the gain and the cost on your own prompts.",
)
_NEW_KEY = Step(
    _OPERATOR,
    "Make a key, and name it in place of `off`. Give each tenant its own.",
    (_TENANT_FILE,),
    "watermark: {{key: {}-new}}",
    "dandyroll keys new {}-new",
)
_KEEP_THE_ID = Step(_DEVELOPERS, "No setting helps a short text. Keep each reply's `x-request-id`, to find its record.")
_OTHER_ROUTE = Step(_DEVELOPERS, "Call this model through `/v1/chat/completions`, where it does send them.")
_NO_OPT_OUT = _set("allow_opt_out: false", "Stop honouring that wish.")
_CAUSES = {
    name: _Cause(TERMS[name].name, finding, steps)
    for name, finding, steps in [
        ("short", "are too short to show the mark", [_KEEP_THE_ID]),
        ("predictable", "had too little choice of words, as code and data often have", [_SERVED_MATCH]),
        ("unchecked", "could not be checked, since the backend sent no token ids", [_OTHER_ROUTE]),
        ("off", "are unmarked by policy", [_NEW_KEY]),
        ("opted_out", "are unmarked at the caller's wish", [_NO_OPT_OUT]),
        ("temperature_zero", "use temperature 0, which leaves no choice to mark", [_NEAR_TIES, _SERVED_MATCH]),
        ("other_bypass", "use beam search, top_k=1 or near-greedy settings", [_NEAR_TIES, _SERVED_MATCH]),
        ("missing", "lack the mark that their backend should have applied", [_CHECK]),
    ]
}
_WARNINGS = {
    "identical-choices": _Cause(
        "Choices that come out alike",
        "are among several choices under a single key, which tend to be identical",
        (Step(_OPERATOR, "Under `watermark`, choose `scheme: dual_key_gumbel`, which varies.", (_TENANT_FILE,)),),
    ),
    "previous-key": _Cause(
        "An earlier key still in use",
        "were marked with an earlier key",
        (Step(_OPERATOR, "Start the stock backends with the current key, and list it.", ("dandyroll.yaml",)),),
    ),
}


def remedies(report: Report, tenants: Mapping[str, Totals]) -> list[Remedy]:
    def largest_first(found: Iterator[Remedy]) -> list[Remedy]:
        return sorted(found, key=lambda remedy: -remedy.responses)

    return [*_faults(report), *largest_first(_losses(report, tenants)), *largest_first(_notes(report))]


def as_sentences(remedy: Remedy) -> str:
    def sentences(step: Step) -> Iterator[str]:
        yield f"{step.who}: {step.action}"
        if step.command:
            yield f"Run `{step.command}`."
        settings = [f"`{line}`" for line in (step.setting or "").splitlines()]
        if settings or step.files:
            place = f" in {listed(step.files)}" if step.files else ""
            yield f"Set {listed(settings) if settings else 'it'}{place}."

    return " ".join([remedy.finding, *(sentence for step in remedy.steps for sentence in sentences(step))])


def _faults(report: Report) -> Iterator[Remedy]:
    if report.tampering:
        action = "Find out who can write to Redis and the archive, and compare the places named with a backup."
        command = f"dandyroll audit --full {as_options(filter_for(report.scope))}".strip()
        finding = "The records differ from what the gateway sealed, so no figure here can be relied on."
        yield Remedy("The records were altered", finding, 0, None, [Step(_OPERATOR, action, command=command)])
    if backends := sorted({incident.backend for incident in report.incidents}):
        statuses = {"missing" if incident.kind == "missing" else "weak" for incident in report.incidents}
        query = filter_for(report.scope, backend=backends, status=sorted(statuses))
        finding = f"The mark was missing or weaker than forecast on {listed(backends)}."
        yield Remedy("A backend did not mark as it should", finding, report.total.outcomes["missing"], query, [_CHECK])
    if lost := sum(loss.records for loss in report.lost):
        action = "Read the gateway's log for the cause. If the spool was full, raise `spool.size` or refuse requests."
        step = Step(_OPERATOR, action, ("dandyroll.yaml",), "spool: {when_full: refuse}")
        yield Remedy("Records were lost", f"{counted(lost, 'response')} left no record.", lost, None, [step])


def _losses(report: Report, tenants: Mapping[str, Totals]) -> Iterator[Remedy]:
    for name, cause in _CAUSES.items():
        if report.total.outcomes[name] and not (name == "missing" and report.incidents):
            counts = {tenant: figures.outcomes[name] for tenant, figures in report.tenants.items()}
            remedy = _remedy(report, cause, counts, filter_for(report.scope, cause=name))
            remedy.finding += _mostly_in(report.workloads, name)
            if name == "predictable":
                remedy.steps[:0] = [*_warmer(combined(tenants.values()), report.total), *_rescore(report.total)]
            yield remedy


def _notes(report: Report) -> Iterator[Remedy]:
    for name, cause in _WARNINGS.items():
        if report.total.warnings[name]:
            counts = {tenant: figures.warnings[name] for tenant, figures in report.tenants.items()}
            yield _remedy(report, cause, counts, filter_for(report.scope, warning=name))
    if backends := [name for name, figures in report.backends.items() if figures.estimated]:
        action = f"Start {listed(backends)} with `--logprobs-mode processed_logprobs`."
        finding = "The engineers' figures are estimates for some backends. No mark is lost by that."
        yield Remedy("Estimated figures", finding, 0, report.filters.get("estimated"), [Step(_OPERATOR, action)])


def _remedy(report: Report, cause: _Cause, counts: Mapping[str, int], query: str) -> Remedy:
    concerned = sorted(filter(counts.__getitem__, counts), key=lambda tenant: -counts[tenant])
    count, alone = sum(counts.values()), len(concerned) == 1
    whose, whole = (f"{concerned[0]}'s", report.tenants[concerned[0]]) if alone else ("all", report.total)
    finding = (
        f"{percent(count, whole.responses)} of {whose} responses ({count:,} of {whole.responses:,}) {cause.finding}."
    )
    steps = []
    for step in cause.steps:
        lacking = [name for name in concerned if step is not _SERVED_MATCH or not report.tenants[name].matchable]
        if step is _NEW_KEY:  # an example, for the tenant that it concerns most
            setting, command = (str(pattern).format(lacking[0]) for pattern in (step.setting, step.command))
            steps.append(Step(step.who, step.action, _files(step.files, lacking[:1]), setting, command))
        elif lacking:
            steps.append(Step(step.who, step.action, _files(step.files, lacking), step.setting, step.command))
    return Remedy(cause.title, finding, count, query, steps)


def _files(patterns: Sequence[str], tenants: Sequence[str]) -> tuple[str, ...]:
    named = tuple(dict.fromkeys(pattern.format(name) for pattern in patterns for name in tenants))
    rest = len(named[_TENANTS_NAMED:])
    return named[:_TENANTS_NAMED] + (counted(rest, "other"),) * bool(rest)


def _mostly_in(workloads: Mapping[str, Figures], cause: str) -> str:
    name, figures = max(workloads.items(), key=lambda item: item[1].outcomes[cause])
    part = figures.outcomes[cause] / sum(other.outcomes[cause] for other in workloads.values())
    return f" {percent(part)} of them are in the workload “{name}”." if len(workloads) > 1 and part >= 1 / 3 else ""


def _warmer(totals: Totals, figures: Figures) -> Iterator[Step]:
    cool, cool_found = int(totals["cool"]), int(totals["cool_detectable"])
    warm, warm_found = totals.applied - cool, figures.outcomes["detectable"] - cool_found
    if min(cool, warm) >= ENOUGH and wilson(cool_found, cool)[1] < wilson(warm_found, warm)[0]:
        yield Step(
            _DEVELOPERS,
            f"Raise the temperature where the task allows. {percent(cool, figures.responses)} of responses use one "
            f"under {COOL}, and {percent(cool_found, cool)} of those can be traced, against "
            f"{percent(warm_found, warm)} of the warmer ones.",
        )
        action = "Or have the gateway mark cool requests among near ties, in the files of the tenants that send them."
        yield Step(_OPERATOR, action, setting=f"unmarkable: near_ties\nunmarkable_below: {COOL}")


def _rescore(figures: Figures) -> Iterator[Step]:
    action = "Give the detector the prompt too, if it is known, and let it re-read the text with the model."
    if (more := figures.statuses["marked"] - figures.outcomes["detectable"]) > 0:
        action += f" That way the gateway itself found the mark in {counted(more, 'more response')}."
    yield Step(_AUDITOR, action)
