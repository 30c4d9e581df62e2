"""A remedy for each cause of loss: who does what, in which file, and what it gains."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.inference import GOAL, differ
from dandyroll_gateway.audit.query import as_options, filter_for
from dandyroll_gateway.audit.report import Gain, Remedy, RemedyStep, Report
from dandyroll_gateway.audit.words import TERMS, counted, listed, percent
from dandyroll_gateway.ledger.records.aggregate import COOL, Aggregate, Sum
from dandyroll_gateway.ledger.records.causes import OUTCOMES, UNMARKED, chances_if_marked

_OPERATOR, _DEVELOPERS, _AUDITOR = "The gateway's operator", "The application's developers", "Whoever checks a text"
_TENANTS_NAMED = 3
_MOST_TOGETHER = 1000

_LOSSES = {
    "short": "are too short to show the mark",
    "predictable": "had too little choice of words, as code and data often have",
    "unchecked": "could not be checked, since the backend sent no token ids",
    "off": "are unmarked by policy",
    "opted_out": "are unmarked at the caller's wish",
    "temperature_zero": "use temperature 0, which leaves no choice to mark",
    "other_bypass": "use beam search, top_k=1 or near-greedy settings",
    "missing": "lack the mark that their backend should have applied",
}
"""Each follows the words "12% of responses"."""

_WARNINGS = {
    "identical-choices": (
        "Choices that come out alike",
        "are among several choices under a single key, which tend to be identical",
        "Under `watermark`, choose `scheme: dual_key_gumbel`, which varies.",
    ),
    "previous-key": (
        "An earlier key still in use",
        "were marked with an earlier key",
        "Start the stock backends with the current key, and list it.",
    ),
}
"""The title, the phrase and the action for each warning that has a remedy."""


def advise(report: Report, aggregate: Aggregate, marking: Collection[str] = ()) -> None:
    """Fill in a report's remedies: faults first, then the causes of loss, largest first, then what loses no mark.

    `marking` are the tenants whose present policy is known to have a mark.
    """
    advisor = _Advisor(report, Sum(aggregate.groups.values()), marking)
    losses, notes = (sorted(found, key=lambda one: -one.responses) for found in (advisor.losses(), advisor.notes()))
    report.remedies = [*advisor.faults(), *losses, *notes]
    report.advice = [" ".join(_sentences(remedy)) for remedy in report.remedies]


def _sentences(remedy: Remedy) -> Iterator[str]:
    yield remedy.finding
    for step in remedy.steps:
        yield f"{step.who}: {step.action}"
        if step.command:
            yield f"Run `{step.command}`."
        settings = [f"`{line}`" for line in (step.setting or "").splitlines()]
        if settings or step.files:
            place = f" in {listed(step.files)}" if step.files else ""
            yield f"Set {listed(settings) if settings else 'it'}{place}."
        if step.gains:
            yield words.gains(step.gains)


class _Advisor:
    """Works out the remedies from a report's figures and the sums of all its records."""

    def __init__(self, report: Report, sums: Sum, marking: Collection[str]) -> None:
        self.report, self.sums, self.total, self.marking = report, sums, report.total, marking

    def faults(self) -> Iterator[Remedy]:
        report = self.report
        if not all(found.acknowledged for found in report.tampering):
            action = "Find out who can write to Redis and the archive, and compare the places named with a backup."
            check = f"dandyroll audit --full {as_options(filter_for(report.scope))}".strip()
            known = "Once the cause is known, sign the findings as acknowledged. Reports go on showing them."
            steps = [
                RemedyStep(_OPERATOR, action, command=check),
                RemedyStep(_OPERATOR, known, command="dandyroll ledger acknowledge --reason TEXT"),
            ]
            finding = "The records differ from what the gateway sealed, so no figure here can be relied on."
            yield Remedy("The records were altered", finding, 0, None, steps)
        if backends := sorted({incident.backend for incident in report.incidents}):
            statuses = {"missing" if incident.kind == "missing" else "weak" for incident in report.incidents}
            query = filter_for(report.scope, backend=backends, status=sorted(statuses))
            count = sum(report.backends[backend].statuses[status] for backend in backends for status in statuses)
            finding = f"The mark was missing or weaker than forecast on {listed(backends)}."
            steps = list(self._steps("missing", ()))
            yield Remedy("A backend did not mark as it should", finding, count, query, steps)
        if lost := sum(loss.records for loss in report.lost):
            action = (
                "Read the gateway's log for the cause. If the spool was full, raise `spool.size` or refuse requests."
            )
            step = RemedyStep(_OPERATOR, action, ("dandyroll.yaml",), "spool: {when_full: refuse}")
            yield Remedy("Records were lost", f"{counted(lost, 'response')} left no record.", lost, None, [step])
        if backends := [count.backend for count in report.backend_tokens if count.gap]:
            finding = f"More was generated on {listed(backends)} than the gateway asked for. No figure here counts it."
            action = (
                "Find the clients that call it directly, and let only the gateway reach it. "
                "Runs of `dandyroll check` and `dandyroll compare` are among them."
            )
            yield Remedy("Requests went round the gateway", finding, 0, None, [RemedyStep(_OPERATOR, action)])

    def losses(self) -> Iterator[Remedy]:
        report = self.report
        for cause, phrase in _LOSSES.items():
            if self.total.outcomes[cause] and not (cause == "missing" and report.incidents):
                tenants = _most_first({name: figures.outcomes[cause] for name, figures in report.tenants.items()})
                workloads = {name: figures.outcomes[cause] for name, figures in report.workloads.items()}
                count, steps = self.total.outcomes[cause], list(self._steps(cause, tenants))
                finding = self._finding(count, phrase, tenants) + _mostly_in(workloads)
                yield Remedy(TERMS[cause].name, finding, count, report.filters[cause], steps)

    def notes(self) -> Iterator[Remedy]:
        report = self.report
        for warning, (title, phrase, action) in _WARNINGS.items():
            if tenants := _most_first({name: figures.warnings[warning] for name, figures in report.tenants.items()}):
                files = ("dandyroll.yaml",) if warning == "previous-key" else _files(tenants)
                count, step = (
                    self.total.warnings[warning],
                    RemedyStep(_OPERATOR, f"{action} No share here changes.", files),
                )
                yield Remedy(title, self._finding(count, phrase, tenants), count, report.filters[warning], [step])
        if backends := [name for name, figures in report.backends.items() if figures.estimated]:
            action = f"Start {listed(backends)} with `--logprobs-mode processed_logprobs`."
            finding = "The engineers' figures are estimates for some backends. No mark is lost by that."
            yield Remedy("Estimated figures", finding, 0, report.filters["estimated"], [RemedyStep(_OPERATOR, action)])

    def _finding(self, count: int, phrase: str, tenants: Sequence[str]) -> str:
        """State a count as a share of all responses, like every share in the report, even if one tenant has all."""
        responses = self.total.responses
        whose = f" All of them are {tenants[0]}'s." if len(tenants) == 1 < len(self.report.tenants) else ""
        return f"{percent(count, responses)} of responses ({count:,} of {responses:,}) {phrase}.{whose}"

    def _steps(self, cause: str, tenants: Sequence[str]) -> Iterator[RemedyStep]:
        match cause:
            case "short":
                yield from self._scorer(cause)
                yield from self._together()
                yield RemedyStep(_DEVELOPERS, "Keep each reply's `x-request-id`, to find its record.")
            case "predictable":
                yield from self._warmer()
                yield from self._scorer(cause)
                yield from self._served_match(cause, tenants)
            case "unchecked":
                action = "Call this model through `/v1/chat/completions`, where it does send them."
                gain = self._gain("detectable_responses", 0, self.total.outcomes[cause])
                yield RemedyStep(_DEVELOPERS, action, gains=gain)
            case "off":
                yield from self._turn_on(tenants)
                yield from self._near_ties(cause, tenants)
            case "opted_out":
                setting = "allow_opt_out: false"
                yield RemedyStep(
                    _OPERATOR, "Stop honouring that wish.", _files(tenants), setting, gains=self._if_marked(cause)
                )
            case "missing":
                action = "Probe the backends. The command says what to do about each that fails."
                yield RemedyStep(_OPERATOR, action, command="dandyroll check", gains=self._if_marked(cause))
            case _:
                yield from self._near_ties(cause, tenants)
                yield from self._served_match(cause, tenants)

    def _gain(self, figure: str, low: float, high: float | None = None) -> tuple[Gain, ...]:
        """Turn a number of responses, or a range of them, into a gain in their share of all."""
        responses = self.total.responses
        return (Gain(figure, float(low / responses), float((low if high is None else high) / responses)),)

    def _if_marked(self, cause: str) -> tuple[Gain, ...]:
        """Return what the mark would gain on the responses that went without it for this cause."""
        alone, with_scorer = self.sums["if_marked"][UNMARKED.index(cause)]
        return self._gain("detectable_responses", alone) + self._gain("with_scorer", with_scorer) if alone else ()

    def _turn_on(self, tenants: Sequence[str]) -> Iterator[RemedyStep]:
        """Yield a step for the tenants that have no mark, and one for those that do. The first has the whole gain."""
        gains = self._if_marked("off")
        if unmarked := [name for name in tenants if name not in self.marking]:
            action = "For each tenant, turn the mark on and start the backend again as the command says."
            yield RemedyStep(_OPERATOR, action, command=f"dandyroll tenants mark {unmarked[0]}", gains=gains)
        if marked := [name for name in tenants if name in self.marking]:
            action = (
                f"The mark is on for {listed(marked)} now. If new responses still have none, their model's override "
                "under `models` needs a `watermark` too."
            )
            yield RemedyStep(_OPERATOR, action, _files(marked), gains=() if unmarked else gains)

    def _near_ties(self, cause: str, tenants: Sequence[str]) -> Iterator[RemedyStep]:
        alone, with_scorer = self.sums["if_near_ties"][UNMARKED.index(cause)].T
        if cause != "off" or alone.any():
            action = (
                "For requests that ask for the likeliest words, let the key choose only among words that are nearly as "
                "likely, so that replies stay repeatable. Code gains least and prose most. `dandyroll compare` shows "
                "the gain and the cost on your own prompts."
            )
            gains = self._gain("detectable_responses", *alone) + self._gain("with_scorer", *with_scorer)
            yield RemedyStep(_OPERATOR, action, _files(tenants), "unmarkable: near_ties", gains=gains)

    def _served_match(self, cause: str, tenants: Sequence[str]) -> Iterator[RemedyStep]:
        if lacking := [name for name in tenants if not self.report.tenants[name].matchable]:
            action = "Turn on served match, which recognises a passage by its fingerprints. It keeps no text."
            gain = self._gain("matchable", 0, sum(self.report.tenants[name].outcomes[cause] for name in lacking))
            yield RemedyStep(_OPERATOR, action, _files(lacking), "served_match: true", gains=gain)

    def _scorer(self, cause: str) -> Iterator[RemedyStep]:
        if found := round(expected := self.sums["with_scorer"][OUTCOMES.index(cause)]):
            action = (
                "Let the detector re-read the text with the model, as it does by default, and give it the prompt if "
                f"that is known. It should find about {found:,} of these. The figure with re-scoring counts them "
                f"already, as {words.points(expected / self.total.responses)}."
            )
            yield RemedyStep(_AUDITOR, action)

    def _together(self) -> Iterator[RemedyStep]:
        """Say how many average short replies must be tested together. A group's pooled test runs at alpha / 2."""
        scored, nats = self.sums["short_evidence"] / self.total.outcomes["short"]
        sizes = np.arange(2, _MOST_TOGETHER + 1)
        chances = chances_if_marked(sizes * scored, sizes * nats, self.report.alpha / 2)[0]
        for size in sizes[chances >= GOAL][:1]:
            action = (
                f"Check an account's texts as a group. About {size} of these together would be found "
                f"{100 * GOAL:.0f} times in 100, though no share here changes."
            )
            yield RemedyStep(_AUDITOR, action, command="dandyroll detect FILE --group-by FIELD")

    def _warmer(self) -> Iterator[RemedyStep]:
        cool, cool_found = map(int, self.sums["cool"])
        warm, warm_found = self.sums.applied - cool, self.total.outcomes["detectable"] - cool_found
        if differ((cool_found, cool), (warm_found, warm)) and (more := cool * warm_found / warm - cool_found) > 0:
            action = (
                f"Raise the temperature where the task allows. {percent(cool, self.total.responses)} of responses use "
                f"one under {COOL}, and {percent(cool_found, cool)} of those can be traced, against "
                f"{percent(warm_found, warm)} of the warmer ones."
            )
            gain = self._gain("detectable_responses", 0, min(more, self.total.outcomes["predictable"]))
            yield RemedyStep(_DEVELOPERS, action, gains=gain)
            action = (
                "Or have the gateway mark cool requests among near ties, in the files of the tenants that send them."
            )
            yield RemedyStep(_OPERATOR, action, setting=f"unmarkable: near_ties\nunmarkable_below: {COOL}", gains=gain)


def _most_first(counts: Mapping[str, int]) -> list[str]:
    return sorted(filter(counts.__getitem__, counts), key=lambda name: -counts[name])


def _files(tenants: Sequence[str]) -> tuple[str, ...]:
    named, rest = (f"tenants/{name}.yaml" for name in tenants[:_TENANTS_NAMED]), len(tenants[_TENANTS_NAMED:])
    return (*named, counted(rest, "other")) if rest else tuple(named)


def _mostly_in(workloads: Mapping[str, int]) -> str:
    name = _most_first(workloads)[0]
    part = workloads[name] / sum(workloads.values())
    return f" {percent(part)} of them are in the workload “{name}”." if len(workloads) > 1 and part > 1 / 2 else ""
