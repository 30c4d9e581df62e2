"""What a comparison measures in a reply: the edits that its mark should survive, and metrics of its quality. No I/O.

Each edit is seeded by its text, so a comparison can be repeated.
"""

import math
import random
import re
import textwrap
from collections.abc import Callable, Hashable, Sequence
from itertools import combinations
from statistics import fmean

Scores = dict[str, float]
"""The result of one trial, by the name of the metric. Metrics that do not apply are left out."""

DETECTION = {
    "verified": "Verified by the gateway",
    "found": "Found from the text alone",
    "found_scorer": "Found with a scorer",
    "found_prompt": "Found with a scorer and the prompt",
}
EDITS = {
    "copied": "Copied from a rendered page",
    "cut": "Cut to its middle half",
    "replaced": "A tenth of its words replaced",
    "look_alikes": "With look-alike letters",
    "paraphrased": "Paraphrased by the model",
    "translated": "Translated there and back",
}
EDITS_WITH_SCORER = {f"{edit}_scorer": label for edit, label in EDITS.items()}
WORDING_KEPT = {"paraphrased_kept": "After the paraphrase", "translated_kept": "After the translations"}
COSTS = {
    "refused": "Refused",
    "logprob": "Log-probability a token, unmarked model",
    "logprob_hotter": "The same at a higher temperature, for scale",
    "tokens": "Length in tokens",
    "cut_off": "Cut off at the limit",
    "repetition": "Repetition within a reply",
    "variety": "Variety over repeats",
    "right": "Has the expected answer",
}
METRICS = DETECTION | EDITS | EDITS_WITH_SCORER | WORDING_KEPT | COSTS
"""Every metric's name and label."""
RANGES = {
    **dict.fromkeys([*WORDING_KEPT, "repetition", "variety"], (0.0, 1.0)),
    **dict.fromkeys(["logprob", "logprob_hotter"], (-math.inf, 0.0)),
    "tokens": (0.0, math.inf),
}
"""The least and greatest value of each continuous metric. All other metrics are 0 or 1."""

PARAPHRASE = "Rewrite the following text in your own words, keeping its meaning. Reply with the new text only.\n\n{}"
TRANSLATION = "Translate the following text into {language}. Reply with the translation only.\n\n{}"

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_CODE_BLOCK = re.compile(r"^ *```.*\n?((?s:.*?))(?:^ *```|\Z)", re.MULTILINE)
_MARKUP = re.compile(r"^ *(?:#+|[-*]|\d+\.) +|\*\*|`", re.MULTILINE)
_HOMOGLYPHS = str.maketrans("aceopxy", "\u0430\u0441\u0435\u043e\u0440\u0445\u0443")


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


def _four_grams(items: Sequence[Hashable]) -> list[tuple[Hashable, ...]]:
    """Return the 4-grams. A sequence of fewer than four items counts as one."""
    return [tuple(items[start : start + 4]) for start in range(max(1, len(items) - 3))]


def repetition(tokens: Sequence[int]) -> float:
    """Return the share of a reply's token 4-grams that repeat an earlier one."""
    ngrams = _four_grams(tokens)
    return 1 - len(set(ngrams)) / len(ngrams)


def variety(replies: Sequence[Sequence[int]]) -> float:
    """Return the mean Jaccard distance between the token 4-grams of two replies."""
    ngrams = [set(_four_grams(tokens)) for tokens in replies]
    return fmean(len(first ^ second) / len(first | second) for first, second in combinations(ngrams, 2))


def wording_kept(text: str, rewritten: str) -> float:
    """Return the share of the text's word 4-grams that survive in the rewritten text."""
    before = set(_four_grams(text.split()))
    return len(before.intersection(_four_grams(rewritten.split()))) / len(before)


def is_right(reply: str, expected: Sequence[str | float]) -> bool:
    """Return whether the reply's last number is an expected one, or it has an expected text as whole words."""
    numbers, words = _NUMBER.findall(reply), " ".join(reply.casefold().split())
    return any(
        re.search(rf"(?<!\w){re.escape(' '.join(answer.casefold().split()))}(?!\w)", words)
        if isinstance(answer, str)
        else numbers and math.isclose(float(numbers[-1].replace(",", "")), answer)
        for answer in expected
    )


def reference_temperature(temperature: float) -> float:
    """Return the higher temperature whose cost in log-probability is the scale for a policy's cost."""
    return max(0.7, round(temperature + 0.3, 2))
