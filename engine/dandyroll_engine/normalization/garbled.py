"""Text that is not in the form in which anybody wrote it. A mark in it would not be seen."""

import re

_BASE64 = re.compile(r"(?<![\w+/-])(?:[\w+/-]{60,}\s[\w+/-]{60}|[\w+/-]{400})", re.ASCII)
_ESCAPE = re.compile(r"=[0-9A-F]{2}|=\n|= (?<=[a-z]= )|%[0-9A-F]{2}|&#?\w{2,7};|\\u[0-9a-f]{4}|\\n|\(cid:\d+\)")
_WRONG_ENCODING = re.compile(r"[\u00c2\u00c3\u00d0\u00d1][\u0080-\u00bf]|\u00e2\u20ac|[\ufffd\x00-\x08\ue000-\uefff]")
_WORDS = re.compile("[A-Za-z ]+")
_CHARACTERS_A_FAULT = 400
_LEAST_LETTERS_A_TOKEN = 2.4
"""Words in Latin letters make longer tokens than this, unless they are enciphered, reversed or spelled apart."""


def looks_garbled(text: str, tokens: int) -> bool:
    faults = len(_ESCAPE.findall(text)) + (0 if text.isascii() else len(_WRONG_ENCODING.findall(text)))
    if faults >= 3 + len(text) / _CHARACTERS_A_FAULT or _BASE64.search(text):
        return True
    return len(text) < _LEAST_LETTERS_A_TOKEN * tokens and len(_WORDS.sub("", text)) < 0.07 * len(text)
