"""Whether a text is in a form that a model writes, and how to restore one whose case or separators were changed.

A mark rests on the exact tokens, so the same words in capitals or with dots between them hide it. There is no end to
such changes. Each block of the text must therefore pass as prose, code or data, and whatever does not is odd.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable

import regex

from dandyroll_engine.normalization.characters import UNSPACED, undisguised
from dandyroll_engine.normalization.layout import are_code, filled_lines, unquoted

_BLOCK = re.compile(r".{1,400}(?:[^\W_]{0,40})", re.DOTALL)
_MOST_ODD_IN_A_ROW, _MOST_ODD_SHARE = 3, 0.25
"""How many blocks may be odd. Three are about 200 words, which is a passage that no verdict promises to find."""

_LETTER = rf"[\p{{L}}\p{{M}}--[{UNSPACED}]]"
_SMALL = rf"[\p{{Ll}}\p{{Lo}}\p{{M}}--[{UNSPACED}]]"
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_JOINT = regex.compile(r"(?<=[\p{L}\p{M}])[^\p{L}\p{M}\p{N}]{1,8}(?=\p{L})")
_PHRASE = regex.compile(rf"\b{_LETTER}++(?:[ '\u2019]{_LETTER}++){{3,}}|[{UNSPACED}]{{3,}}", regex.VERSION1)
_ASCII_WORD, _ASCII_PHRASE = re.compile("[A-Za-z]+"), re.compile(r"\b[A-Za-z]++(?:[ '][A-Za-z]++){3,}")
"""The same patterns for a block in ASCII, where they are several times as fast."""
_PLAIN_PHRASE = regex.compile(rf"(?: {_SMALL}++){{4}} |[{UNSPACED}]{{5}}", regex.VERSION1)
_PLAIN_ASCII_PHRASE = re.compile(r" [a-z]++ [a-z]++ [a-z]++ [a-z]++ ")
_SENTENCE_START = regex.compile(r"(?<=[.!?][\"')*]{0,2} [\"*]{0,2}|(?:[.!?:]\n|\n\n)[-*# ]{0,6})\p{Ll}|(?<= )i(?=[ '])")
_MISCODED = re.compile(
    r"=[0-9A-F]{2}|=\n|= (?<=[a-z]= )|%[0-9A-F]{2}|&#?\w{2,7};|\\u[0-9a-f]{4}|\(cid:\d+\)"
    r"|[\u00c2\u00c3\u00d0\u00d1][\u0080-\u00bf]|\u00e2\u20ac|[\ufffd\x00-\x08\ue000-\uefff]"
    r"|\u00c2\s|\?[?a-z]|[a-zA-Z][\u0370-\u052f]"
)
"""Signs of an encoding that was not undone, or of a wrong one: escapes, mojibake, lost letters and mixed scripts."""
_URL = re.compile(r"https?://\S{1,150}")
_FIGURE = re.compile(r"[!-~\u2010-\u2027\u2190-\u22ff\u2500-\u25ff]")
_NOT_PROSE = re.compile(r"[][{}(<=_|`/\d]")
_COMMON_WORDS = frozenset(
    _WORD.findall(
        "the and of to that with are was you for it as be der die das und ist nicht ein zu les des est une et le la que"
        " los el en una por che di il het een van não com uma och att się nie \u0438 \u043d\u0435 \u043d\u0430 что"
    )
)
"""Running text in most languages has many of these words. Names, terms and code have few."""
_LEAST_LETTERS_A_TOKEN = 2.4
"""Words in Latin letters make longer tokens than this, unless they are enciphered, reversed or spelled apart."""
_FEWEST_WORDS = 12


def odd_form(text: str, count_tokens: Callable[[str], int]) -> str | None:
    """Say what is wrong with the form of a text as it was given. Return None if a model may have written it so."""
    odd = [_oddness(block, count_tokens) for block in _BLOCK.findall(unquoted(undisguised(text)))]
    longest = max((sum(run) for _, run in itertools.groupby(odd, bool)), default=0)
    if longest <= _MOST_ODD_IN_A_ROW and sum(odd) <= _MOST_ODD_SHARE * len(odd):
        return None
    return (
        f"{'most' if odd.count(0) < len(odd) / 2 else 'part'} of the text is not in a form that a model writes, "
        "which would hide one. It may be encoded, garbled or in changed case: decode it, or get a better copy"
    )


def _oddness(block: str, count_tokens: Callable[[str], int]) -> float:
    """0 for a usual block, also once its separators are restored, and else 1.

    A block in changed case counts as half odd, since restoring its case misses the names.
    """
    if _is_usual(block, count_tokens):
        return 0
    spaced = _respaced(block) if _is_suspect(block) else block
    if spaced != block and _is_usual(spaced, count_tokens):
        return 0
    recased = _retyped(block, first=False)
    return 0.5 if recased != spaced and _is_usual(recased, count_tokens) else 1


def retyped(text: str) -> str:
    """Return the text with spaces between its words and in sentence case, in the blocks of prose that lack them."""
    return "".join(_retyped(block, first=not number) for number, block in enumerate(_BLOCK.findall(text)))


def _words(block: str) -> list[str]:
    return (_ASCII_WORD if block.isascii() else _WORD).findall(block)


def _is_suspect(block: str) -> bool:
    """Return whether the block has few plain phrases. This quick test spares most prose the slower ones."""
    phrase = _PLAIN_ASCII_PHRASE if block.isascii() else _PLAIN_PHRASE
    return len(phrase.findall(block)) <= len(block) // 150


def _retyped(block: str, *, first: bool) -> str:
    was_recased = False
    if _is_suspect(block):
        block = _respaced(block)
        words = _words(block)
        was_recased = not _has_usual_case(words) and _is_running_text(block, words)
    is_lower_case_prose = block.islower() and len(block) > 200 and block.count(". ") >= 2 and not _is_code(block)
    if not (was_recased or is_lower_case_prose):
        return block
    block = _SENTENCE_START.sub(lambda letter: letter[0].upper(), block.lower())
    return block[0].upper() + block[1:] if first else block


def _respaced(block: str) -> str:
    """Turn separators into spaces. A separator stands between words far more often than any punctuation does."""
    joints = Counter(_JOINT.findall(block))
    total = joints.total()
    separators = [
        joint
        for joint, count in joints.items()
        if joint != " " and count >= max(4, total * (0.4 if joint in (", ", ". ", "-", "'") else 0.15))
    ]
    least_share = 0.2 if "\n" in separators else 0.4
    if not separators or sum(joints[each] for each in separators) < total * least_share:
        return block
    if _is_code(block) and _common_share(_words(block)) <= 0.2:
        return block
    spaced = block
    for separator in map(re.escape, sorted(separators, key=len, reverse=True)):
        # In `end..Next` only the last dot is a separator, and an empty line stays.
        spaced = re.sub(rf"(?<!\n){separator}(?!{separator}| )", " ", spaced)
    return spaced if _is_running_text(spaced, _words(spaced)) else block


def _is_running_text(block: str, words: list[str]) -> bool:
    """Running text has phrases, and short words among longer ones. Code and lists of names or terms do not."""
    short = sum(len(word) <= 3 for word in words)
    if len(words) < _FEWEST_WORDS or not 0.15 < short / len(words) < 0.8 or _phrase_share(block, words) < 0.5:
        return False
    is_varied = len(set(words)) > len(words) / 2
    return _common_share(words) > 0.15 or (is_varied and len(_NOT_PROSE.findall(block)) < len(words) / 10)


def _is_usual(block: str, count_tokens: Callable[[str], int]) -> bool:
    """Return whether the block is figures, prose, or code or data, and its words are ones that the tokenizer knows."""
    block = _URL.sub("", block)
    if len(_MISCODED.findall(block)) + max(0, block.count("\\n") - block.count("\n")) >= 3:
        return False
    words, signs = _words(block), "".join(block.split())
    if len(signs) < 50:
        return True
    common = _common_share(words)
    if sum(map(len, words)) < 0.3 * len(signs) and (common < 0.15 or len(words) < _FEWEST_WORDS):
        return len(_FIGURE.findall(signs)) > len(signs) / 2 and not signs.isalnum()
    is_prose = _phrase_share(block, words) >= 0.3 and _has_usual_case(words)
    if not (is_prose or (common < 0.15 and _is_code_or_data(block, words))):
        return False
    return common > 0.1 or _are_known(words, count_tokens)


def _is_code_or_data(block: str, words: list[str]) -> bool:
    """Code, tables and lists have lines, spaces and small letters."""
    has_layout = len(filled_lines(block)) >= 2 or "|" in block or '":' in block
    if not has_layout or block.count(" ") < len(words) / 10 or sum(map(len, words)) < 2 * len(words):
        return False
    mixed = "".join(word for word in words if not word.isupper())
    if sum(map(str.isupper, mixed)) > 0.35 * len(mixed):  # more than camel case has
        return False
    if _is_code(block.lower()):
        return sum(word[0].islower() for word in words) >= 0.2 * len(words)
    return sum(map(str.isupper, "".join(words))) < 0.6 * sum(map(len, words))


def _is_code(block: str) -> bool:
    return are_code(filled_lines(block))


def _phrase_share(block: str, words: list[str]) -> float:
    """About the share of the letters that stand in four or more words in a row with single spaces."""
    phrases = "".join((_ASCII_PHRASE if block.isascii() else _PHRASE).findall(block))
    return (len(phrases) - phrases.count(" ")) / max(1, sum(map(len, words)))


def _common_share(words: list[str]) -> float:
    return sum(map(_COMMON_WORDS.__contains__, map(str.lower, words))) / max(1, len(words))


def _has_usual_case(words: list[str]) -> bool:
    """Even in German, or in a list with headings, two words in five have no capital, and few have more than one."""
    capitalised = [word for word in itertools.filterfalse(str.islower, words) if word != word.lower()]
    if len(words) - len(capitalised) < 0.4 * len(words):
        return False
    return sum(word[1:] != word[1:].lower() for word in capitalised) <= 0.25 * len(words)


def _are_known(words: list[str], count_tokens: Callable[[str], int]) -> bool:
    """Return whether the words are a language's, as far as their length and their tokens tell."""
    if len(words) >= 40 and Counter(word[-1] for word in words).most_common(1)[0][1] > 0.7 * len(words):
        return False  # a letter serves as a separator
    latin = " ".join(word for word in words if word.isascii())
    if len(latin) < 0.9 * sum(map(len, words)):  # other alphabets, and accents, make short tokens
        return sum(map(len, words)) >= 2 * len(words)
    return len(latin) >= _LEAST_LETTERS_A_TOKEN * count_tokens(latin)
