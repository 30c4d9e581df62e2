"""Show results in a terminal or as HTML: the verdict in a sentence, the marked passages, and the statistics."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

import click
from markupsafe import Markup

from dandyroll_gateway.attribution.result import Answer, Failure, Result
from dandyroll_gateway.attribution.wording import explain, passages, statistics
from dandyroll_gateway.audit.html import environment
from dandyroll_gateway.audit.words import printable

_COLOURS = {"watermarked": "green", "not_watermarked": "blue", "uncertain": "yellow", None: "red"}
_CLASSES = {b"s": "sure", b"e": "edge", b"\0": None}
_EXCERPT = 120


def as_lines(answer: Answer, text: str | None = None) -> str:
    """Render an answer for a terminal, with an excerpt of each marked passage if the `text` is given."""
    verdict = click.style(answer.verdict or "not examined", fg=_COLOURS[answer.verdict], bold=True)
    lines = [f"{printable(answer.source or 'Result')}: {verdict}"]
    if isinstance(answer, Failure):
        return f"{lines[0]}\n  {printable(answer.error)}"
    _, headline, details, next_step = explain(answer)
    sentences = [headline, *(statistics(answer) if isinstance(answer, Result) else ())]
    lines += (f"  {printable(sentence)}" for sentence in sentences)
    for where, spans in passages(answer) if isinstance(answer, Result) else ():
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
        statistics=[*statistics(result), *(line for line, _ in passages(result))] if result else [],
    )  # fmt: skip
    return Markup(html)
