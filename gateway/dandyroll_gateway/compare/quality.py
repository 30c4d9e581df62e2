"""What can be said of a reply's quality without a judge. No I/O."""

import math
import re
from collections.abc import Hashable, Sequence
from itertools import combinations
from statistics import fmean

from dandyroll_gateway.compare.prompts import Expected

_RUN = 4
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def _runs(items: Sequence[Hashable]) -> list[tuple[Hashable, ...]]:
    """A reply shorter than a run is one run."""
    return [tuple(items[start : start + _RUN]) for start in range(max(1, len(items) - _RUN + 1))]


def repetition(tokens: Sequence[int]) -> float:
    """The share of its runs of four tokens that stood earlier in it."""
    runs = _runs(tokens)
    return 1 - len(set(runs)) / len(runs)


def variety(replies: Sequence[Sequence[int]]) -> float:
    """The share of their runs of four tokens that two replies do not have in common, over all pairs."""
    runs = [set(_runs(tokens)) for tokens in replies]
    return fmean(len(first ^ second) / len(first | second) for first, second in combinations(runs, 2))


def wording_kept(text: str, rewritten: str) -> float:
    """The share of the text's runs of four words that still stand."""
    before = set(_runs(text.split()))
    return len(before.intersection(_runs(rewritten.split()))) / len(before)


def is_right(reply: str, expected: Expected) -> bool:
    """A number must be the reply's last. A text must stand in it as whole words, in any case."""
    numbers, words = _NUMBER.findall(reply), " ".join(reply.casefold().split())
    return any(
        re.search(rf"(?<!\w){re.escape(' '.join(answer.casefold().split()))}(?!\w)", words)
        if isinstance(answer, str)
        else numbers and math.isclose(float(numbers[-1].replace(",", "")), answer)
        for answer in expected
    )
