"""Answers in words, as a terminal shows them."""

from collections.abc import Iterator

import click

from dandyroll_gateway.attribution.search import Answer
from dandyroll_gateway.audit.words import printable

_COLOURS = {"watermarked": "green", "not_watermarked": "blue", "uncertain": "yellow"}
_TESTS = {
    "text": "the text alone",
    "spans": "a search for spans",
    "rescored": "re-scoring",
    "informed": "re-scoring with the prompt",
    "rescored_spans": "a search for spans with re-scoring",
}
_EXCERPT, _KEYS_NAMED = 120, 8


def facts(answer: Answer) -> Iterator[str]:
    if answer["key"]:
        owners = (f"{name} {', '.join(answer[name + 's'])}" for name in ("tenant", "model") if answer[name + "s"])
        yield "; ".join([f"Key {answer['key']} ({answer['scheme']})", *owners]) + "."
    if count := answer["candidates"]:
        windows = f" and {answer['windows']:,} windows" if answer["windows"] else ""
        yield (
            f"p = {_chance(answer['p_value'])} from {_TESTS[answer['test']]}, on {answer['scored_tokens']:,} scored "
            f"tokens. Allowing for every test on {count:,} candidate{'s' * (count > 1)}{windows} cost a factor of "
            f"{answer['correction']:,.1f}{', with calibration' * answer['calibrated']}."
        )
    if answer["restored"]:
        yield "The text looks copied, so guesses at its first form were tested too."
    if answer["scorer"]:
        yield f"Re-scored with {answer['scorer']}."
    yield _searched(answer["searched"])
    for problem in answer["untested"]:
        yield f"Not tried: {problem}."
    for match in answer["served"]:
        size = f"{match['words']:,} words" if match["words"] else f"{match['tokens']:,} tokens"
        yield (
            f"Served match, not a watermark: at least {size} of this ({match['nats']:.1f} nats) "
            f"were served to {match['tenant']} in request {match['request']} on {match['time'][:10]}."
        )


def _searched(searched: Answer) -> str:
    keys = searched["keys"]
    named = ", ".join(keys[:_KEYS_NAMED]) + f" and {len(keys) - _KEYS_NAMED:,} more" * (len(keys) > _KEYS_NAMED)
    filters = (f", {name} {searched[name]}" for name in ("model", "since", "until") if searched[name])
    return f"Keys tried: {named or 'none'}{''.join(filters)}."


def _chance(p_value: float) -> str:
    return f"{p_value:.2g}" if p_value else "less than 1e-300"


def span_label(span: Answer) -> str:
    start, end, unit = (span["start"], span["end"], "characters")
    if start is None:
        start, end, unit = span["token_start"], span["token_end"], "tokens"
    outer = span["outer_start"], span["outer_end"]
    edges = "" if outer in ((None, None), (start, end)) else ", and perhaps {:,} to {:,}".format(*outer)
    return f"Marked under {span['key']}, p = {_chance(span['p_value'])}: {unit} {start:,} to {end:,}{edges}"


def chance_finds(examined: int, found: int, alpha: float) -> str:
    return (
        f"A mark was found in {found:,} of {examined:,} texts. "
        f"Had none been marked, chance alone would find about {examined * alpha:.2g}."
    )


def as_lines(answer: Answer, text: str | None) -> str:
    return "\n".join(_lines(answer, text))


def _lines(answer: Answer, text: str | None) -> Iterator[str]:
    if not answer["verdict"]:
        yield f"{printable(answer['source'])}: {click.style('not examined', fg='red', bold=True)}"
        yield f"  {printable(answer['error'])}"
        return
    verdict = click.style(answer["verdict"], fg=_COLOURS[answer["verdict"]], bold=True)
    yield f"{printable(answer['source'])}: {verdict}"
    yield from (f"  {printable(fact)}" for fact in facts(answer))
    for span in answer["spans"]:
        yield f"  {span_label(span)}"
        if text and span["start"] is not None:
            marked = text[span["start"] : span["end"]]
            if len(marked) > 2 * _EXCERPT:
                marked = f"{marked[:_EXCERPT]} […] {marked[-_EXCERPT:]}"
            yield f"    {click.style(printable(' '.join(marked.split())), reverse=True)}"
    yield f"  {printable(answer['reason'])}"
