"""Results as HTML: the verdict in a sentence first, the statistics last."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from markupsafe import Markup

from dandyroll_gateway.attribution.display import chance_finds, facts, span_label
from dandyroll_gateway.attribution.search import Answer
from dandyroll_gateway.audit.page import environment

_RAREST = 10**9
"""Beyond this the odds say more about the arithmetic than about the text."""


def as_html(answers: Iterable[tuple[Answer, str | None]]) -> Iterator[str]:
    """One file with no script and nothing to fetch, for answers and their texts."""
    verdicts: list[tuple[str, float]] = []

    def sections() -> Iterator[Markup]:
        for answer, text in answers:
            if answer["verdict"]:
                verdicts.append((answer["verdict"], answer["alpha"]))
            yield as_section(answer, text)

    def summary() -> str:
        found = sum(verdict == "watermarked" for verdict, _ in verdicts)
        return chance_finds(len(verdicts), found, verdicts[0][1]) if verdicts[1:] else ""

    return environment(str(__package__)).get_template("results.html").generate(sections=sections(), summary=summary)


def as_section(
    answer: Answer, text: str | None, examined: float | None = None, more: str = "", most_shown: int | None = None
) -> Markup:
    """`more` stands under the verdict. A signed answer may be a caller's or an earlier release's, with fewer fields."""
    spans, shown = answer.get("spans", ()), (text or "")[:most_shown]
    sure = sum(len(piece) for piece, kind in _pieces(text or "", spans) if kind == "sure")
    values: dict[str, Any] = {
        "answer": answer,
        "examined": examined or time.time(),
        "pieces": list(_pieces(shown, spans)),
        "share": sure / len(text) if text else 0,
        "cut_at": len(shown) if text and shown != text else None,
        "odds": _odds,
        "statistics": [*facts(answer), *map(span_label, spans)] if "restored" in answer else [],
        "more": more,
    }
    return Markup(environment(str(__package__)).get_template("result.html").render(values))


def _odds(p_value: float) -> str:
    if p_value < 1 / _RAREST:
        return "less than once in a billion checks"
    if p_value > 0.2:
        return "often"
    checks = int(1 / p_value)
    return f"at most once in {checks - checks % 10 ** (len(str(checks)) - 1):,} checks"


def _pieces(text: str, spans: Sequence[Answer]) -> Iterator[tuple[str, str | None]]:
    """The whole text in order. A piece is `sure` to be marked, at the `edge` of such a part, or neither."""
    kinds = bytearray(len(text))
    for number, bounds in enumerate((("outer_start", "outer_end"), ("start", "end")), start=1):
        for start, end in ((span.get(bounds[0]), span.get(bounds[1])) for span in spans):
            if start is not None:
                kinds[start:end] = bytes([number]) * len(kinds[start:end])
    for run in re.finditer(rb"\x00+|\x01+|\x02+", kinds):
        yield text[run.start() : run.end()], (None, "edge", "sure")[kinds[run.start()]]
