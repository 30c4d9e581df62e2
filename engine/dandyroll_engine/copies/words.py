"""The words of a text, which are the same in every copy of it. Stored fingerprints rest on this definition."""

import numpy as np
import regex

from dandyroll_engine.copies.characters import undisguised
from dandyroll_engine.copies.places import places_in

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}--[{_UNSPACED}]]+", regex.VERSION1)
_HYPHEN = regex.compile(r"(?<=\p{Ll})-(?:\n[> ]*)?(?=\p{Ll})")
_LIST_NUMBER = regex.compile(r"(?<!\w)\d{1,3}\.(?=\s)")


def words_of(text: str) -> list[str]:
    """In lower case. In a script without spaces, each character is a word."""
    return _WORD.findall(_LIST_NUMBER.sub(" ", _HYPHEN.sub("", undisguised(text))).lower())


def places_of_words(text: str, words: list[str], bounds: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Where each stretch of `words`, which are those of `text`, starts and ends in it."""
    return places_in(text, "".join(words), np.cumsum([0, *map(len, words)])[np.array(bounds)])
