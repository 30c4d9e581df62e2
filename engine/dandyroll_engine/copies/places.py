"""Where a place in a restored text lies in the text as given. Restoring keeps the letters and their order."""

from collections.abc import Callable
from functools import cache
from unicodedata import normalize

import numpy as np

from dandyroll_engine.arrays import Ints


def places_in(given: str, restored: str, bounds: Ints) -> list[tuple[int, int]]:
    """`bounds` has a row of start and end for each stretch of `restored`. It shrinks to its first and last letter."""
    for counted in (str.isalnum, str.isalpha):  # digits count too, unless a list got its numbers back
        there, here = _running_count(given, counted), _running_count(restored, counted)
        if there[-1] == here[-1]:
            break
    first, last = here[bounds.clip(max=len(restored))].T
    ends = np.searchsorted(there, last).clip(max=len(given))
    starts = np.minimum(np.searchsorted(there, first, "right") - 1, ends)
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _running_count(text: str, counted: Callable[[str], bool]) -> Ints:
    """Before each character, and after the last. A ligature counts as its letters."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    letters, rare = _ascii_letters(counted).take(codes, mode="clip"), np.flatnonzero(codes > 127)
    if len(rare):
        distinct, which = np.unique(codes[rare], return_inverse=True)
        signs = map(chr, distinct.tolist())
        letters[rare] = np.array([sum(map(counted, normalize("NFKD", sign))) or counted(sign) for sign in signs])[which]
    return np.concatenate(([0], letters.cumsum()))


@cache
def _ascii_letters(counted: Callable[[str], bool]) -> Ints:
    return np.array([counted(chr(code)) for code in range(128)], np.int64)
