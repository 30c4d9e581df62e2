"""Show results in a terminal or as HTML: the verdict in a sentence, the marked passages, and the statistics."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import groupby

import click
from markupsafe import Markup

from dandyroll_engine.detect import Span
from dandyroll_gateway.attribution.result import Answer, Failure, Result
from dandyroll_gateway.attribution.wording import chance, explain
from dandyroll_gateway.audit.html import environment
from dandyroll_gateway.audit.words import counted, listed, printable

_COLOURS = {"watermarked": "green", "not_watermarked": "blue", "uncertain": "yellow", None: "red"}
_CLASSES = {b"s": "sure", b"e": "edge", b"\0": None}
_TESTS = {
    "text": "the text alone",
    "spans": "a search for spans",
    "rescored": "re-scoring",
    "informed": "re-scoring with the prompt",
    "rescored_spans": "a search for spans with re-scoring",
    "mixture": "a search for a few marked texts among many",
}
_EXCERPT, _KEYS_NAMED = 120, 8


def as_lines(answer: Answer, text: str | None = None) -> str:
    """Render an answer for a terminal, with an excerpt of each marked passage if the `text` is given."""
    verdict = click.style(answer.verdict or "not examined", fg=_COLOURS[answer.verdict], bold=True)
    lines = [f"{printable(answer.source or 'Result')}: {verdict}"]
    if isinstance(answer, Failure):
        return f"{lines[0]}\n  {printable(answer.error)}"
    _, headline, details, next_step = explain(answer)
    result = answer if isinstance(answer, Result) else None
    lines += (f"  {printable(sentence)}" for sentence in (headline, *(_statistics(result) if result else ())))
    for where, spans in _passages(result) if result else ():
        lines.append(f"  {printable(where)}")
        if marked := text and " […] ".join(text[span.start : span.end] for span in spans if span.end):
            if len(marked) > 2 * _EXCERPT:
                marked = f"{marked[:_EXCERPT]} […] {marked[-_EXCERPT:]}"
            lines.append(f"    {click.style(printable(' '.join(marked.split())), reverse=True)}")
    return "\n".join([*lines, *(f"  {printable(sentence)}" for sentence in (*details, next_step))])


def as_page(sections: Iterable[str], summary: Callable[[], str]) -> Iterator[str]:
    """Stream one file, with no script and nothing to fetch. `summary` is called after the last section."""
    template = environment(str(__package__)).get_template("results.html")
    return template.generate(sections=map(Markup, sections), summary=summary)


def as_section(
    answer: Answer,
    text: str | None,
    number: int | str,
    *,
    examined: datetime | None = None,
    more: str = "",
    most_shown: int | None = None,
) -> Markup:
    """Render an answer under an id made of `number`, with `more` under its verdict. A long text is cut."""
    result, text, excerpt = answer if isinstance(answer, Result) else None, text or "", None
    marks = result.highlight(text) if result else bytearray(len(text))
    if most_shown and len(text) > most_shown:
        first = min((span.start for span in result.spans if span.start is not None), default=0) if result else 0
        start = min(max(0, first - most_shown // 4), len(text) - most_shown)
        excerpt = slice(start, start + most_shown)
        text, marks = text[excerpt], marks[excerpt]
    pieces = [(text[run.start() : run.end()], _CLASSES[run[0][:1]]) for run in re.finditer(rb"s+|e+|\0+", bytes(marks))]
    kinds = [kind for _, kind in pieces]
    html = environment(str(__package__)).get_template("result.html").render(
        answer=answer,
        explanation=explain(answer),
        number=number,
        examined=examined or datetime.now(UTC),
        more=more,
        pieces=pieces,
        highlight=next((kinds.index(kind) for kind in ("sure", "edge") if kind in kinds), None),
        excerpt=excerpt,
        statistics=[*_statistics(result), *(line for line, _ in _passages(result))] if result else [],
    )  # fmt: skip
    return Markup(html)


def _statistics(result: Result) -> Iterator[str]:
    """Yield the figures behind a verdict, for an expert."""
    if result.key:
        owners = (("tenant", result.tenants), ("model", result.models))
        named = (f"{noun} {', '.join(names)}" for noun, names in owners if names)
        yield "; ".join([f"Key {result.key} ({result.scheme})", *named]) + "."
    if result.candidates:
        windows = f" and {counted(result.windows, 'window')}" if result.windows else ""
        yield (
            f"p = {chance(result.p_value)} from {_TESTS[result.test]}, on {result.scored_tokens:,} scored tokens. "
            f"Allowing for every test on {counted(result.candidates, 'candidate')}{windows} cost a factor of "
            f"{result.correction:,.1f}{', with calibration' if result.calibrated else ''}."
        )
    if result.restored:
        yield "The text looks copied, so guesses at its original form were tested too."
    if result.scorer:
        yield f"Re-scored with {result.scorer}."
    searched = result.searched
    more = max(0, len(searched.keys) - _KEYS_NAMED) + searched.keys_not_named
    if searched.keys or more:
        counts = [f"{more:,} not named here"] if more else []
        hints = [f"{name} {value}" for name in ("model", "since", "until") if (value := getattr(searched, name))]
        yield f"Keys tried: {', '.join([*searched.keys[:_KEYS_NAMED], *counts, *hints])}."


def _passages(result: Result) -> Iterator[tuple[str, list[Span]]]:
    """Yield each marked passage as a line that says where it lies, with its spans."""
    for (key, start, end, p_value), group in groupby(
        result.spans, lambda span: (span.key, span.outer_start, span.outer_end, span.p_value)
    ):
        spans, unit = list(group), "tokens" if start is None else "characters"
        sure = [f"{first:,} to {last:,}" for first, last in (span.bounds for span in spans) if first < last]
        where = f"{unit} {listed(sure)}" if sure else "no single sentence"
        edges = "" if start is None or spans[0].bounds == (start, end) else f", and perhaps {start:,} to {end:,}"
        yield f"Marked under {key}, p = {chance(p_value)}: {where}{edges}", spans
