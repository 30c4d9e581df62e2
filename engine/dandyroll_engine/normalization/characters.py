"""Undo changes that a reader does not see, and map places in the result back to the text as it was given.

These are invisible characters, look-alike letters, and odd forms and spaces. Models write them too, in Russian,
Chinese or Persian, so each is undone only where it is out of place.
"""

import unicodedata
from collections.abc import Callable
from functools import cache

import numpy as np
import regex

from dandyroll_engine.arrays import Ints

_SAVED = {"\ufeff": "", "\u00ad": "", "\u00a0": " ", "\r\n": "\n", "\r": "\n"}

_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}+")
_JOINED = regex.compile(r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Arabic}\u0900-\u0dff]")
"""Emoji and the scripts in which a joiner or a variation selector changes what is shown."""

_ODD_FORM = regex.compile(r"[\p{Zs}\ufb00-\ufb06\uff01-\uff5e\U0001d400-\U0001d7ff--[ ]]+", regex.VERSION1)
_EAST_ASIAN = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_FOREIGN_LETTER = regex.compile(r"[\p{L}--\p{Latin}]", regex.VERSION1)
_WORD = regex.compile(r"\p{L}+")
_STROKE = regex.compile(r"\|")
_GAP = regex.compile(r"(?<=\S) +(?=\S)")
_DOUBLED = regex.compile(r"[\w,]  +\w")
_LONE_SPACE = regex.compile(r"(?<! ) (?! )")

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
"""The scripts that put no spaces between words."""
_PLAIN_WORD = regex.compile(rf"[{UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}--[{UNSPACED}]]+", regex.VERSION1)
_HYPHEN = regex.compile(r"(?<=\p{Ll})-(?:\n[> ]*)?(?=\p{Ll})")
_LIST_NUMBER = regex.compile(r"(?<!\w)\d{1,3}\.(?=\s)")


def tidied(text: str) -> str:
    """Undo what saving a file does: a BOM, soft hyphens, no-break spaces, other line ends, split accents."""
    for saved, plain in _SAVED.items():
        text = text.replace(saved, plain)
    return unicodedata.normalize("NFC", text)


def undisguised(text: str) -> str:
    """Tidy the text, and undo every disguise. Stored fingerprints depend on this, so it must not change."""
    text = tidied(text)
    if not text.isascii():
        text = _INVISIBLE.sub(_kept_joiner, text.replace("\u2028", "\n").replace("\u2029", "\n\n"))
        text = _in_latin_letters("\n".join(map(_in_plain_forms, text.split("\n"))))
    return _single_spaced(text)


def _kept_joiner(match: regex.Match[str]) -> str:
    before = match.string[max(0, match.start() - 1) : match.start()]
    return match[0] if _JOINED.match(before) and not match[0].strip("\u200c\u200d\ufe0f") else ""


def _in_plain_forms(line: str) -> str:
    """Replace ligatures and full-width forms, except in a line of Chinese or Japanese, where they belong."""
    if _EAST_ASIAN.search(line):
        return line
    return _ODD_FORM.sub(lambda match: unicodedata.normalize("NFKC", match[0]), line)


def _in_latin_letters(text: str) -> str:
    """Replace look-alike letters ("twins") with Latin ones, if enough words mix the two to show a disguise.

    A word of twins alone is replaced too, unless its line also has words that are really in another script.
    """
    if not _FOREIGN_LETTER.search(text):
        return text
    twins = _latin_twins()
    latin = {
        word: _STROKE.sub(_i_or_l, word.translate(twins))
        for word in set(_WORD.findall(text))
        if _FOREIGN_LETTER.search(word)
    }
    foreign = {word for word, folded in latin.items() if _FOREIGN_LETTER.search(folded)}
    mixed = {word for word in latin.keys() - foreign if _FOREIGN_LETTER.sub("", word)}
    if len(mixed) <= len(foreign) // 20:
        return text

    def restored(line: str) -> str:
        words = latin.keys() if foreign.isdisjoint(_WORD.findall(line)) else mixed
        return _WORD.sub(lambda match: latin[match[0]] if match[0] in words else match[0], line)

    return "\n".join(map(restored, text.split("\n")))


def _i_or_l(stroke: regex.Match[str]) -> str:
    word, at = stroke.string, stroke.start()
    if at == 0:
        return "l" if word[1:2] in tuple("aeiouy") else "I"
    return "I" if word[max(1, at - 3) : at + 3].isupper() else "l"


@cache
def _latin_twins() -> dict[int, str]:
    """Map each look-alike to its Latin letter. Unicode does not tell I from l, so both become `|`."""
    from confusable_homoglyphs.confusables import confusables_data

    return {
        ord(twin): "|" if letter in "Il" else letter
        for letter, entries in confusables_data.items()
        if len(letter) == 1 and letter.isascii() and letter.isalpha()
        for twin in (entry["c"].strip("\u200e") for entry in entries)
        if _FOREIGN_LETTER.fullmatch(twin)
    }


def _single_spaced(text: str) -> str:
    """Undo doubled spaces if one gap in ten has them. A model doubles only a few, before comments or in tables."""
    if "  " not in text or 10 * len(_DOUBLED.findall(text)) < len(_GAP.findall(text)) + 20:
        return text
    if _LONE_SPACE.search(text):
        return _GAP.sub(" ", text)
    return text.replace("  ", " ")  # all were doubled, the indentation too


def places_in(given: str, restored: str, bounds: Ints) -> list[tuple[int, int]]:
    """Find stretches of `restored` in `given` by counting letters, which restoring keeps in their order.

    `bounds` has a row of start and end for each stretch. Each result runs from its first letter to its last.
    """
    for counted in (str.isalnum, str.isalpha):  # digits count too, unless a list got its numbers back
        there, here = _running_count(given, counted), _running_count(restored, counted)
        if there[-1] == here[-1]:
            break
    first, last = here[bounds.clip(max=len(restored))].T
    ends = np.searchsorted(there, last).clip(max=len(given))
    starts = np.minimum(np.searchsorted(there, first, "right") - 1, ends)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _running_count(text: str, counted: Callable[[str], bool]) -> Ints:
    """Return how many letters come before each character, and in all. A ligature counts as its letters."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    letters, rare = _ascii_letters(counted).take(codes, mode="clip"), np.flatnonzero(codes > 127)
    if len(rare):
        distinct, which = np.unique(codes[rare], return_inverse=True)
        signs = ((sign, unicodedata.normalize("NFKD", sign)) for sign in map(chr, distinct.tolist()))
        letters[rare] = np.array([sum(map(counted, plain)) or counted(sign) for sign, plain in signs])[which]
    return np.concatenate(([0], letters.cumsum()))


@cache
def _ascii_letters(counted: Callable[[str], bool]) -> Ints:
    return np.array([counted(chr(code)) for code in range(128)], np.int64)


def words_of(text: str) -> list[str]:
    """Return the words in lower case, which are the same in every copy. Stored fingerprints depend on this definition.

    In a script without spaces, each character is a word.
    """
    return _PLAIN_WORD.findall(_LIST_NUMBER.sub(" ", _HYPHEN.sub("", undisguised(text))).lower())


def places_of_words(text: str, words: list[str], bounds: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return where each stretch of `words`, which are those of `text`, starts and ends in it."""
    return places_in(text, "".join(words), np.cumsum([0, *map(len, words)])[np.array(bounds)])
