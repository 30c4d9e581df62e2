"""What happens to a reply between being served and being examined. Each edit is the same every time."""

import random
import re
import textwrap
from collections.abc import Callable

_CODE_BLOCK = re.compile(r"^ *```.*\n?((?s:.*?))(?:^ *```|\Z)", re.MULTILINE)
_MARKUP = re.compile(r"^ *(?:#+|[-*]|\d+\.) +|\*\*|`", re.MULTILINE)
_TWINS = str.maketrans("aceopxy", "\u0430\u0441\u0435\u043e\u0440\u0445\u0443")

PARAPHRASE = "Rewrite the following text in your own words, keeping its meaning. Reply with the new text only.\n\n{}"
TRANSLATION = "Translate the following text into {language}. Reply with the translation only.\n\n{}"


def copied(text: str) -> str:
    """From a page that rendered its Markdown, into an editor that curls quotes and wraps lines. Code stays as it is."""
    parts = _CODE_BLOCK.split(text)
    parts[::2] = map(_copied_prose, parts[::2])
    return "".join(parts)


def _copied_prose(text: str) -> str:
    text = re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", _MARKUP.sub("", text)).replace("'", "\u2019")
    return "\n".join(textwrap.fill(line, 72, break_long_words=False) for line in text.split("\n"))


def cut(text: str) -> str:
    """The middle half of its words."""
    words = re.findall(r"\S+\s*", text)
    return "".join(words[len(words) // 4 : len(words) - len(words) // 4])


def replaced(text: str, share: float = 0.1) -> str:
    """That share of the words is replaced, each by another word of the same text."""
    chance, words = random.Random(text), sorted(set(re.findall(r"\w+", text)))
    return _changed(text, share, lambda word: chance.choice([other for other in words if other != word] or [word]))


def with_look_alikes(text: str) -> str:
    """A third of the words get Cyrillic letters that look the same."""
    return _changed(text, 1 / 3, lambda word: word.translate(_TWINS))


def _changed(text: str, share: float, change: Callable[[str], str]) -> str:
    pieces = re.split(r"(\w+)", text)
    places = range(1, len(pieces), 2)
    for place in random.Random(text).sample(places, round(share * len(places))):
        pieces[place] = change(pieces[place])
    return "".join(pieces)
