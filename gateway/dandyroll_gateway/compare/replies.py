"""Pure functions on replies: the edits that a mark should survive, and measures of quality.

Each edit is seeded by its text, so a comparison can be repeated.
"""

import math
import random
import re
import textwrap
from collections.abc import Callable, Hashable, Sequence
from itertools import combinations
from statistics import fmean

from dandyroll_gateway.compare.inputs import Expected

_N = 4
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_CODE_BLOCK = re.compile(r"^ *```.*\n?((?s:.*?))(?:^ *```|\Z)", re.MULTILINE)
_MARKUP = re.compile(r"^ *(?:#+|[-*]|\d+\.) +|\*\*|`", re.MULTILINE)
_HOMOGLYPHS = str.maketrans("aceopxy", "\u0430\u0441\u0435\u043e\u0440\u0445\u0443")

PARAPHRASE = "Rewrite the following text in your own words, keeping its meaning. Reply with the new text only.\n\n{}"
TRANSLATION = "Translate the following text into {language}. Reply with the translation only.\n\n{}"


def copied(text: str) -> str:
    """Imitate a copy from a rendered page: drop Markdown, curl quotes and wrap lines. Code stays as it is."""
    parts = _CODE_BLOCK.split(text)
    parts[::2] = map(_copied_prose, parts[::2])
    return "".join(parts)


def _copied_prose(text: str) -> str:
    text = re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", _MARKUP.sub("", text)).replace("'", "\u2019")
    return "\n".join(textwrap.fill(line, 72, break_long_words=False) for line in text.split("\n"))


def cut(text: str) -> str:
    """Keep the middle half of the words."""
    words = re.findall(r"\S+\s*", text)
    return "".join(words[len(words) // 4 : len(words) - len(words) // 4])


def replaced(text: str, share: float = 0.1) -> str:
    """Replace a share of the words, each by another word of the same text."""
    chance, words = random.Random(text), sorted(set(re.findall(r"\w+", text)))
    return _changed(text, share, lambda word: chance.choice([other for other in words if other != word] or [word]))


def with_look_alikes(text: str) -> str:
    """Give a third of the words Cyrillic letters that look like the Latin ones."""
    return _changed(text, 1 / 3, lambda word: word.translate(_HOMOGLYPHS))


def _changed(text: str, share: float, change: Callable[[str], str]) -> str:
    pieces = re.split(r"(\w+)", text)
    places = range(1, len(pieces), 2)
    for place in random.Random(text).sample(places, round(share * len(places))):
        pieces[place] = change(pieces[place])
    return "".join(pieces)


def _ngrams(items: Sequence[Hashable]) -> list[tuple[Hashable, ...]]:
    """Return every 4-gram. A shorter sequence counts as one."""
    return [tuple(items[start : start + _N]) for start in range(max(1, len(items) - _N + 1))]


def repetition(tokens: Sequence[int]) -> float:
    """Return the share of a reply's token 4-grams that repeat an earlier one."""
    ngrams = _ngrams(tokens)
    return 1 - len(set(ngrams)) / len(ngrams)


def variety(replies: Sequence[Sequence[int]]) -> float:
    """Return the mean Jaccard distance between the token 4-grams of two replies."""
    ngrams = [set(_ngrams(tokens)) for tokens in replies]
    return fmean(len(first ^ second) / len(first | second) for first, second in combinations(ngrams, 2))


def wording_kept(text: str, rewritten: str) -> float:
    """Return the share of the text's word 4-grams that survive in the rewritten text."""
    before = set(_ngrams(text.split()))
    return len(before.intersection(_ngrams(rewritten.split()))) / len(before)


def is_right(reply: str, expected: Expected) -> bool:
    """An expected number must be the reply's last number. An expected text must occur as whole words, in any case."""
    numbers, words = _NUMBER.findall(reply), " ".join(reply.casefold().split())
    return any(
        re.search(rf"(?<!\w){re.escape(' '.join(answer.casefold().split()))}(?!\w)", words)
        if isinstance(answer, str)
        else numbers and math.isclose(float(numbers[-1].replace(",", "")), answer)
        for answer in expected
    )
