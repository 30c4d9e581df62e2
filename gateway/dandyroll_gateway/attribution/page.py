"""Results as HTML: the verdict in a sentence first, the text with its highlight next, the statistics last."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

from markupsafe import Markup

from dandyroll_engine.detect import Span
from dandyroll_gateway.attribution.result import Answer, Result
from dandyroll_gateway.attribution.wording import explain, passages, statistics
from dandyroll_gateway.audit.html import environment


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
    spans = result.spans if result else ()
    if most_shown and len(text) > most_shown:
        first = min((span.start for span in spans if span.start is not None), default=0)
        start = min(max(0, first - most_shown // 4), len(text) - most_shown)
        excerpt = slice(start, start + most_shown)
    pieces = list(_pieces(text, spans, excerpt or slice(None)))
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


def _pieces(text: str, spans: Sequence[Span], shown: slice) -> Iterator[tuple[str, str | None]]:
    """Split the shown text into pieces that are `sure` to be marked, at the `edge` of such a part, or neither."""
    kinds = bytearray(len(text))
    edges, sure = [(span.outer_start, span.outer_end) for span in spans], [(span.start, span.end) for span in spans]
    for number, stretches in enumerate((edges, sure), start=1):
        for start, end in stretches:
            if start is not None:
                kinds[start:end] = bytes([number]) * len(kinds[start:end])
    text, kinds = text[shown], kinds[shown]
    for run in re.finditer(rb"\x00+|\x01+|\x02+", kinds):
        yield text[run.start() : run.end()], (None, "edge", "sure")[kinds[run.start()]]
