"""What a model may have written, given a copy of it: undo what can be undone, and guess the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dandyroll_engine.normalization import layout
from dandyroll_engine.normalization.characters import undisguised
from dandyroll_engine.normalization.form import retyped

_AS_GIVEN, _NOT_RETYPED = 0.1, 0.7
"""The weight of the text as given: a share of all guesses, or of the likeliest if case or spacing was restored."""

_WORTH_READING = 0.3
"""The chance from which a scorer reads a version."""

_GUESSES_UP_TO = 30_000
"""Beyond this many characters only the likeliest layout is guessed, since the search for spans uses no other."""


class Version(NamedTuple):
    """A text that a model may have written, and the chance that it was this one."""

    text: str
    chance: float


def versions_of(text: str) -> list[Version]:
    """Return the texts that a model may have written, the likeliest first. With no trace of copying there is one."""
    text = undisguised(text)
    unquoted = layout.unquoted(text)
    bare = retyped(unquoted)
    chances: dict[str, float] = defaultdict(float)
    for guess, chance in _guesses(bare, is_as_given=bare == text):
        chances[guess.strip()] += chance
        if len(text) > _GUESSES_UP_TO:
            break
    if bare == unquoted:
        chances[text.strip()] += _AS_GIVEN * sum(chances.values())
    else:  # a model may have been asked for capitals
        chances[text.strip()] += _NOT_RETYPED * max(chances.values())
    total = sum(chances.values())
    return sorted((Version(guess, chance / total) for guess, chance in chances.items()), key=lambda each: -each.chance)


def worth_reading(versions: Sequence[Version]) -> list[str]:
    """Return the likeliest version, and the other texts that are worth a scorer's time."""
    likeliest = versions[0].text
    texts = [likeliest, *(version.text for version in versions if version.chance >= _WORTH_READING)]
    if len(likeliest) <= _GUESSES_UP_TO and layout.is_mostly_code(likeliest):
        texts += layout.other_layouts(likeliest)
    return list(dict.fromkeys(texts))


def _guesses(text: str, *, is_as_given: bool) -> Iterator[tuple[str, float]]:
    """Yield guesses at the model's layout with their odds, the likeliest first."""
    if layout.is_mostly_code(text):
        bare = layout.dedented(layout.with_spaces(layout.straightened(text)))
        if layout.looks_formatted(bare):
            unformatted = layout.unformatted(bare)
            yield unformatted, 0.45
            yield layout.single_quoted(unformatted), 0.4
        yield bare, 0.15
        return
    bare = layout.unwrapped(text)
    if is_as_given and bare == text and layout.is_as_written(text):
        yield text, 1
        return
    bare = layout.straightened(bare)
    lines = layout.classified_lines(bare)
    if sum(line.kind == "item" for line in lines) >= 2:
        yield from ((layout.in_style(lines, style), style.chance) for style in layout.STYLES)
    yield bare, 0.1
