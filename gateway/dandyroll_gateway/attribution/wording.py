"""The words for a verdict. The terminal, `verify` and the console all take theirs from here."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.detect.verdict import DEFAULT_ALPHA, check_alpha
from dandyroll_gateway.attribution.result import Answer, Failure, KeyHistory, Match, PublicResult, Result
from dandyroll_gateway.audit.words import counted, listed, percent

SHARED_KEY = "Several tenants have this key, so the text is credited to none of them."
COMPROMISED = "The key has been compromised since {:%Y-%m-%d %H:%M %Z}, so others could have made this text."

_LABELS = {"watermarked": "Watermark found", "not_watermarked": "Not found", "uncertain": "Cannot be told"}
_NEXT_STEPS = {
    "unread": "Bring the part that could not be read as text, and check it by itself.",
    "untried": "Check again without narrowing the search. If that does not help, ask the operator about the keys.",
    "odd_form": "Bring the text as it was first written, or a better copy of it.",
    "near_miss": "Check any suspect part by itself, or bring more of the text.",
    "too_little": "Bring more text from the same source. Re-scoring, best with what the AI was asked, needs less.",
    "screened": "Check this text by itself: a large run gives it only a quick test.",
    None: "Bring more of the text, or a better copy of it.",
}
_NEARLY_ALL = 0.9


class Explanation(NamedTuple):
    """An answer in plain words, for someone who has never heard of tokens."""

    label: str
    """Two or three words, for a table."""
    headline: str
    details: list[str]
    next_step: str


def explain(answer: Answer) -> Explanation:
    """Put an answer into words. It needs no text, so it also serves a result that was read from a signature."""
    if isinstance(answer, Failure):
        return Explanation("Not examined", "This could not be examined.", [f"The cause: {answer.error}."], "")
    result = answer if isinstance(answer, Result) else None
    subject = "this group of texts" if result and result.group else "this text"
    if answer.verdict == "watermarked":
        headline, details = _found(answer)
        step = "Before you act on it, weigh it with other evidence: a watermark is not proof of who used the AI."
    elif answer.verdict == "not_watermarked":
        headline = f"{_whose(answer.searched.sole_tenant, 'Our')} watermark was not found in {subject}."
        details = [
            answer.reason,
            "Rewording removes the mark, some of our output never has one, and no other AI's mark was looked for.",
        ]
        step = "If you suspect one passage, check it by itself."
    else:
        headline = f"It cannot be told whether {subject} carries our watermark."
        details = [answer.reason, "This is no evidence either way."]
        step = _NEXT_STEPS[result.doubt if result else None]
        if result and result.group and result.doubt in ("near_miss", "too_little"):
            step = "Bring more texts from the same source."
    if result:
        details += _members(result)
        if answer.verdict != "watermarked" and result.alpha != DEFAULT_ALPHA:
            details.append(_rate(result.alpha))
        details += (f"Not tried: {problem.rstrip('.')}." for problem in result.untested if problem not in result.reason)
        details += map(_served, result.served)
    return Explanation(_LABELS[answer.verdict], headline, details, step)


def _found(answer: Result | PublicResult) -> tuple[str, list[str]]:
    """Return the headline and details of a find: whose mark, on how much text, at what rate, under what key."""
    subject, alpha, details = "This text, or part of it,", DEFAULT_ALPHA, []
    owners = () if SHARED_KEY in answer.reason else answer.searched.sole_tenant
    if isinstance(answer, Result):
        owners, alpha, subject = answer.tenants, answer.alpha, _extent(answer) or subject
        if answer.sure_share is not None and (answer.sure_share < 0.99 or answer.spans[1:]):
            details.append(
                f"Sentences that each show a mark by themselves make up {percent(answer.sure_share)} of the text. "
                "Any other sentence may be ours with too little of the mark, or somebody else's."
            )
        if others := sorted({span.key for span in answer.spans} - {answer.key or ""}):
            details.append(f"Other parts carry the mark of {listed(others)}.")
    details += answer.reason, _rate(alpha)
    details += _history(answer.key_history) if answer.key_history else ()
    return f"{subject} carries {_whose(owners, 'our')} watermark.", details


def _extent(result: Result) -> str | None:
    """Say how much of the text carries the mark of the key that was found, if that is known."""
    if result.group:
        return "This group of texts, taken together,"
    if not (own := [span for span in result.spans if span.key == result.key]):
        return None
    least, most = result.sure_share, result.passage_share
    if least is None or most is None or own != result.spans:
        least = most = sum(span.token_end - span.token_start for span in own) / max(1, result.tokens)
    if least >= _NEARLY_ALL:
        return "This text"
    if not least:
        return None
    if most - least < 1 - _NEARLY_ALL:
        return f"About {percent(least)} of this text"
    if most >= _NEARLY_ALL:
        return f"At least {percent(least)} of this text, and perhaps all of it,"
    return f"Between {percent(least)} and {percent(most)} of this text"


def _members(result: Result) -> Iterator[str]:
    """Say what is known of the texts in a group."""
    if not (result.texts and result.marked_share):
        return
    low, high = result.marked_share
    texts = counted(result.texts, "different text")
    if low:
        yield f"Of its {texts}, from {percent(low)} to {percent(high)} are marked, with 95% confidence."
    elif high < 1:
        yield f"It has {texts}. At most {percent(high)} of them are marked, with 95% confidence."
    else:
        yield f"It has {texts}."
    if result.strongest:
        sources = listed([member.source for member in result.strongest])
        yield f"The strongest evidence is in {sources}. That does not show that any one of them is ours."


def _whose(tenants: tuple[str, ...], otherwise: str) -> str:
    return f"{listed(tenants)}'s" if tenants else otherwise


def _rate(alpha: float) -> str:
    rate = f"1 time in {1 / alpha:,.0f}" if alpha >= 1e-9 else "1 time in a billion"
    changed = f" That rate was changed from the usual 1 in {1 / DEFAULT_ALPHA:,.0f}." if alpha != DEFAULT_ALPHA else ""
    return f"Text without the mark is wrongly flagged at most {rate}.{changed}"


def _history(history: KeyHistory) -> Iterator[str]:
    if history.retired:
        ends = ("from", history.first_served), ("until", history.last_served)
        dates = " ".join(f"{word} {time:%Y-%m-%d}" for word, time in ends if time)
        yield f"The key is retired. {f'It served {dates}.' if dates else 'When it served is not on record.'}"
    if history.committed:
        late = ", when it was already in use" if history.committed_after_use else ", before its first use"
        yield f"The key was put on record on {history.committed:%Y-%m-%d}{late} (commitment {history.commitment[:16]})."


def _served(match: Match) -> str:
    size = counted(match.words, "word") if match.words else counted(match.tokens, "token")
    fact = f"at least {size} of this were served to {match.tenant} in request {match.request} on {match.time:%Y-%m-%d}"
    if match.predictable:
        return (
            f"Quoted or predictable, not a watermark: {fact}. The model had almost no choice of words, "
            "as when it copies from its prompt, so this does not show that it composed them."
        )
    return f"Served match, not a watermark: {fact}."


def public_reason(result: Result) -> str:
    """Return the reason for an outsider, who gets no figure from which to close in on the score."""
    if result.verdict == "not_watermarked":
        return (
            "A mark on the whole text would have been found, though a short marked passage could have been missed. "
            "That does not show that a person wrote it."
        )
    if result.doubt in ("near_miss", "too_little"):
        return "No mark was found, but the evidence is too weak to rule one out."
    return re.sub(r" It was not re-scored: .*?\.(?= Several| The key|$)", "", result.reason)


def chance(p_value: float) -> str:
    """Write a p-value, which may be too small for a float."""
    return f"{p_value:.2g}" if p_value else "less than 1e-300"


def chance_finds(examined: int, found: int, alpha: float, noun: str) -> str:
    """Set the number of finds beside the number that chance alone would give."""
    return (
        f"A mark was found in {found:,} of {examined:,} {noun}. "
        f"Had none been marked, chance alone would find about {float(f'{examined * alpha:.2g}'):,g}."
    )


def parse_rate(text: str) -> float:
    """Read a false-positive rate as people type it: 0.01, 0,01, 1% or 1 in 100."""
    text = text.strip().lower()
    try:
        if odds := re.fullmatch(r"1\s*(?:in|/|:)\s*(\d[\d,. ]*)", text):
            rate = 1 / int(re.sub(r"[,. ](?=\d{3})", "", odds[1]))
        else:
            rate = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        raise DetectionError("expected a false-positive rate such as 0.001, 0.1% or 1 in 1000", "alpha") from None
    return check_alpha(rate)
