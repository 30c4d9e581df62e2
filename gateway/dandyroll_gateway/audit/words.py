"""The report's figures and findings as plain sentences, so that every format says the same."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from dandyroll_gateway.audit.inference import ENOUGH
from dandyroll_gateway.audit.report import BackendTokens, Change, Gain, Incident, Loss, Need, Report, Tampering
from dandyroll_gateway.ledger.records.aggregate import LONG
from dandyroll_gateway.ledger.records.causes import SHORT


class Term(NamedTuple):
    """An outcome of a response or a fate of a token, for a reader who knows nothing of tokens."""

    name: str
    meaning: str


class Note(NamedTuple):
    """A fault or a caveat as a sentence, with the query that lists its requests, if it has any."""

    text: str
    filter: str | None
    acknowledged: bool = False


TERMS = {
    "detectable": Term("Detectable from the text", "The text and the key are enough."),
    "short": Term("Too short", f"Under about {SHORT * 4 // 5} words, a text often ends before the mark shows."),
    "predictable": Term("Too predictable", "The model had too little choice of words for the mark to show."),
    "unchecked": Term("Not checked", "The model's server did not tell the gateway enough to look for the mark."),
    "off": Term("Off by policy", "The tenant's policy asks for no mark."),
    "opted_out": Term("Caller opted out", "The caller asked for no mark, and the policy allows that."),
    "temperature_zero": Term(
        "Temperature 0", "The application asked for the likeliest word every time, which leaves no choice to mark."
    ),
    "other_bypass": Term("Other greedy settings", "Other settings of the application left no choice of words to mark."),
    "missing": Term("Mark missing", "The model's server should have marked these, and did not."),
    "reasoning": Term("Hidden reasoning", "Not part of the answer that readers get."),
    "opening": Term("Opening tokens", "The mark depends on the tokens before, so the first few carry none."),
    "repeated": Term("Repeated contexts", "A run of tokens that comes back adds no evidence."),
    "unknown": Term("Not measured", "The backend sent no probability for these."),
    "certain": Term("Near-certain tokens", "The model was over 95% sure, so there was hardly a choice to mark."),
    "carrying": Term("Left to carry the mark", "The model had a real choice here."),
}

_FIGURES = {
    "detectable_responses": "from the text alone",
    "with_scorer": "with re-scoring",
    "matchable": "by served match",
}


def printable(text: str) -> str:
    """Spell out control and direction characters, so that a label can neither move the cursor nor reorder a line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def percent(part: float | None, whole: float = 1) -> str:
    """Give a share, rounded so that 0% means none and 100% means all."""
    if part is None or not whole:
        return "-"
    share = part / whole
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def points(low: float, high: float | None = None) -> str:
    """Give a gain in a share, or a range of gains, in percentage points."""
    least, most = round(100 * low), round(100 * (low if high is None else high))
    if not most:
        return "under 1 point"
    if least == most:
        return f"about {counted(most, 'point')}"
    return f"{least or 'up'} to {counted(most, 'point')}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 6, joiner: str = "and") -> str:
    *others, last = [*names[:most], counted(len(names[most:]), "other")] if names[most:] else names
    return f"{', '.join(others)} {joiner} {last}" if others else last


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def between(first: datetime, last: datetime) -> str:
    end = f"{last:%H:%M:%S}" if first.date() == last.date() else moment(last)
    return f"at {moment(first)} UTC" if moment(first) == moment(last) else f"from {moment(first)} to {end} UTC"


def duration(seconds: int) -> str:
    units = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
    return next(counted(seconds // size, unit) for unit, size in units.items() if seconds % size == 0)


def need(need: Need | None) -> str:
    if need is None:
        return "unknown"
    patterns = {"about": "about {}", "at_most": "{} or fewer", "more_than": "over {}"}
    return patterns[need.bound].format(need.scored_tokens)


def scope(report: Report) -> str:
    """Say in one sentence which records the report covers."""
    asked = report.scope
    limits = [f"{kind} {listed(wanted, joiner='or')}" for kind, wanted in asked.names.items() if wanted]
    times = [f" {word} {moment(time)} UTC" for word, time in (("since", asked.since), ("before", asked.until)) if time]
    selected = (f" for {', '.join(limits)}" if limits else "") + " and".join(times)
    if not (report.first and report.last):
        return f"No records{selected}."
    size = f"{counted(report.total.responses, 'response')} and {counted(report.total.tokens, 'token')}"
    return f"{size}{selected}, recorded {between(report.first, report.last)}."


def gains(expected: Sequence[Gain]) -> str:
    return f"Expected gain: {listed([f'{points(one.low, one.high)} {_FIGURES[one.figure]}' for one in expected])}."


def unforecast(report: Report) -> list[str]:
    """Give a sentence on the `off` responses that the forecast leaves out, if there are any."""
    forecast = report.total.if_marked
    if not (count := report.total.outcomes["off"] - (forecast.responses if forecast else 0)):
        return []
    return [
        f"No forecast can be made for {counted(count, 'unmarked response')}: the backend sent no log-probabilities, "
        "or raw ones that miss a penalty or a grammar. For the latter, start vLLM with "
        "`--logprobs-mode processed_logprobs`."
    ]


def comparison(report: Report) -> list[str]:
    """Describe the range before in one sentence, and then each change."""
    if not (before := report.previous):
        return []
    when = f"The range before, {between(before.since, before.until)},"
    headline = before.headline
    found = f"{percent(headline.detectable_responses)} could be traced"
    if headline.if_marked is not None:
        found += f", and the forecast for the unmarked ones was {percent(headline.if_marked)}"
    doubt = "" if before.whole else " Some of its records have expired, were lost or differ from their seals."
    enough = min(before.responses, report.total.responses) >= ENOUGH
    none = "No share changed beyond chance." if enough else "There are too few responses to tell a change."
    changes = list(map(_change, before.changes)) or [none]
    return [f"{when} had {counted(before.responses, 'response')}, of which {found}.{doubt}", *changes]


def _change(change: Change) -> str:
    verb = "rose" if change.after > change.before else "fell"
    moved = f"{verb} from {percent(change.before)} to {percent(change.after)}"
    if change.figure == "traffic":
        return f"The share of responses in the {change.of} “{change.name}” {moved}."
    figures = {"detectable": "The share that can be traced", "if_marked": "The forecast for unmarked responses"}
    where = f" in the {change.of} “{change.name}”" if change.of else ""
    return f"{figures.get(change.figure) or f'“{TERMS[change.figure].name}”'} {moved}{where}."


def backend_tokens(count: BackendTokens) -> str:
    own = f"{counted(count.generated, 'generated token')} {between(count.first, count.last)}"
    ours = f"the records hold {count.recorded:,}, and probes took {count.probes:,}"
    gap = f"About {count.gap:,} are in no record, as when requests go round the gateway." if count.gap else "No gap."
    return f"Backend {count.backend} counts {own}; {ours}. {gap}"


def incident(incident: Incident) -> str:
    where, when = f"Backend {incident.backend}", between(incident.first, incident.last)
    if incident.kind == "missing":
        return f"{where} failed to mark {counted(incident.observed, 'response')} {when}."
    detections = f"{incident.observed:,} of {incident.responses:,} responses detected, not {incident.expected:,.0f}"
    return f"{where} marked more weakly than forecast {when}: {detections}."


def loss(loss: Loss) -> str:
    records, tenant = counted(loss.records, "record"), loss.tenant or "unknown tenants"
    return f"The gateway lost {records} of {tenant} {between(loss.first, loss.last)}; no figure here counts them."


def tampering(found: Tampering) -> str:
    records, detail = counted(found.count, "record"), f" ({found.detail})" if found.detail else ""
    what = {
        "removed": f"{records} removed",
        "added": f"{records} added, with no seal",
        "changed": f"a change among {records}",
        "seals_removed": f"{counted(found.count, 'seal')} removed",
        "seal_forged": "a seal that was changed, or signed with an unknown key",
        "index_damaged": "the signed index changed or removed",
        "file_changed": "an archive file changed, added or removed",
        "loss_hidden": f"a count of {counted(found.count, 'lost record')} removed",
    }[found.kind]
    sentence = f"The ledger of {found.tenant} fails its seals {between(found.first, found.last)}: {what}{detail}."
    if known := found.acknowledged:
        sentence += f" Acknowledged by {known.by} at {moment(known.time)} UTC: “{known.reason}”"
    return sentence


def expiry(report: Report) -> list[str]:
    """Say which part of the range has expired, and what is still known of it."""
    lines = []
    for gone in report.expired:
        statuses = ", ".join(f"{count:,} {status}" for status, count in gone.statuses.items() if count)
        known = f": {counted(gone.responses, 'response')} ({statuses})" if gone.responses else ""
        lines.append(f"The records of {gone.tenant} from before {moment(gone.before)} UTC have expired{known}.")
    by_tenant_alone = {name for name, values in report.scope.names.items() if values} <= {"tenant", "alpha"}
    if by_tenant_alone and any(gone.responses for gone in report.expired):
        responses = report.total.responses + sum(gone.responses for gone in report.expired)
        marked = report.total.statuses["marked"] + sum(gone.statuses["marked"] for gone in report.expired)
        lines.append(f"With them, {percent(marked, responses)} of {counted(responses, 'response')} were verified.")
    return lines


def sealing(report: Report) -> list[str]:
    """Say how the records were checked against their seals."""
    if not (seals := report.seals):
        return []
    lines = []
    if seals.records + seals.in_totals + seals.unsealed > report.total.responses:
        lines.append(
            f"Seals cover whole minutes of a tenant, so the {counted(report.total.responses, 'selected record')} "
            "could be checked only along with the others there. The counts that follow include those."
        )
    if seals.check == "full":
        lines.append(f"{counted(seals.records, 'record')} checked against {counted(seals.seals, 'seal')}.")
    elif seals.check == "quick":
        lines.append(
            f"Quick check: {counted(seals.in_totals, 'record')} taken from signed totals, whose records were checked "
            f"when they were counted, and {seals.records:,} checked now. `dandyroll audit --full` checks them all."
        )
    if seals.unsealed:
        why = "from before seals, with no signing key, or still waiting for their seal"
        lines.append(f"Unsealed: {counted(seals.unsealed, 'record')} ({why}).")
    if seals.check != "none" and not seals.signatures:
        lines.append("No signature was checked, since there is no keys/signing.pub.")
    elif seals.check != "none" and not seals.witnessed:
        lines.append("This is no gateway's state folder, so the removal of the newest seals would not show here.")
    return lines


def verified(report: Report) -> str:
    """Say what the check of a good bundle has shown."""
    if unsealed := report.seals and report.seals.unsealed:
        return f"its records add up to its report, but no seal covers {unsealed:,} of them"
    return "its records match their seals, and add up to its report"


def findings(report: Report) -> list[Note]:
    """List every fault, with the acknowledged ones last."""
    found = [
        *(Note(tampering(one), one.filter, bool(one.acknowledged)) for one in report.tampering),
        *(Note(incident(one), one.filter) for one in report.incidents),
        *(Note(loss(one), None) for one in report.lost),
        *(Note(backend_tokens(one), None) for one in report.backend_tokens if one.gap),
    ]
    return sorted(found, key=lambda finding: finding.acknowledged)


def caveats(report: Report) -> list[Note]:
    """List what is short of perfect in the records, but no cause for alarm."""
    total = report.total
    stray = total.statuses["missing"] - sum(found.observed for found in report.incidents if found.kind == "missing")
    counts = {"missing": stray, "incomplete": total.incomplete, "estimated": total.estimated, "skewed": total.skewed}
    phrases = {
        "missing": "with the mark missing, outside any incident: too few to tell from chance",
        "incomplete": "incomplete: cut short, or with tokens that the gateway could not score",
        "estimated": "with estimated entropy: the backend reports probabilities from before temperature",
        "skewed": "with a setting that the estimate cannot see, such as a penalty: left out of entropy and forecasts",
    }
    return [
        Note(f"{counted(n, 'record')} ({percent(n, total.responses)}) {phrases[name]}.", report.filters.get(name))
        for name, n in counts.items()
        if n
    ]


def long_unmarked(report: Report) -> str:
    causes = report.total.long_unmarked
    if not any(causes.values()):
        return f"No response of over {LONG} tokens went out unmarked."
    listed = ", ".join(f"{TERMS[cause].name.lower()}: {count:,}" for cause, count in causes.items() if count)
    return f"{counted(sum(causes.values()), 'response')} of over {LONG} tokens went out unmarked ({listed})."
