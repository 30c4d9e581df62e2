"""Results as HTML: the verdict in a sentence first, the statistics last."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from markupsafe import Markup

from dandyroll_engine.detect import Span
from dandyroll_gateway.attribution.result import Answer, Result
from dandyroll_gateway.attribution.wording import chance_finds, explain, passages, statistics
from dandyroll_gateway.audit.html import environment


def as_html(answers: Iterable[tuple[Answer, str | None]]) -> Iterator[str]:
    """One file with no script and nothing to fetch, for answers and their texts."""
    verdicts: list[tuple[str, float]] = []

    def sections() -> Iterator[Markup]:
        for answer, text in answers:
            if isinstance(answer, Result):
                verdicts.append((answer.verdict, answer.alpha))
            yield as_section(answer, text)

    def summary() -> str:
        found = sum(verdict == "watermarked" for verdict, _ in verdicts)
        return chance_finds(len(verdicts), found, verdicts[0][1]) if verdicts[1:] else ""

    return environment(str(__package__)).get_template("results.html").generate(sections=sections(), summary=summary)


def as_section(
    answer: Answer, text: str | None, examined: float | None = None, more: str = "", most_shown: int | None = None
) -> Markup:
    """One answer, with its text highlighted. `more` stands under the verdict."""
    result, shown = answer if isinstance(answer, Result) else None, (text or "")[:most_shown]
    values: dict[str, Any] = {
        "answer": answer,
        "explanation": explain(answer),
        "examined": examined or time.time(),
        "pieces": list(_pieces(shown, result.spans if result else ())),
        "cut_at": len(shown) if text and shown != text else None,
        "statistics": [*statistics(result), *(line for line, _ in passages(result))] if result else [],
        "more": more,
    }
    return Markup(environment(str(__package__)).get_template("result.html").render(values))


def _pieces(text: str, spans: Sequence[Span]) -> Iterator[tuple[str, str | None]]:
    """The whole text in order. A piece is `sure` to be marked, at the `edge` of such a part, or neither."""
    kinds = bytearray(len(text))
    edges, sure = [(span.outer_start, span.outer_end) for span in spans], [(span.start, span.end) for span in spans]
    for number, stretches in enumerate((edges, sure), start=1):
        for start, end in stretches:
            if start is not None:
                kinds[start:end] = bytes([number]) * len(kinds[start:end])
    for run in re.finditer(rb"\x00+|\x01+|\x02+", kinds):
        yield text[run.start() : run.end()], (None, "edge", "sure")[kinds[run.start()]]
