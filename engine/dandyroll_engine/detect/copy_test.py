"""The test of a copy without a scorer. Guesses add noise, so each pair is weighed by what it is likely to carry."""

from functools import lru_cache

import numpy as np

from dandyroll_engine.arrays import Floats, Ints, Keys, Mask
from dandyroll_engine.carrier.informed_test import BIN_PROBABILITIES
from dandyroll_engine.contexts import NEVER, repeat_distances
from dandyroll_engine.detect.candidates import Group, words_at
from dandyroll_engine.detect.lattice import Null, Terms
from dandyroll_engine.detect.pairs import Pairs
from dandyroll_engine.detect.power import FREE_TOKENS
from dandyroll_engine.detect.tokenizer_files import load_tokenizer, piece_of
from dandyroll_engine.schemes import Scheme

_STARTS_A_WORD, _OTHER, _SEEN_BEFORE = 0.6, 0.2, 0.5
"""The chance that a token was a free choice, and the factor on it where the same two tokens stood earlier."""

_FREE_SHARES = np.append(0, np.geomspace(0.02, _STARTS_A_WORD, 11))


class CopyTest:
    def __init__(self, group: Group, pairs: Pairs, free_shares: Floats) -> None:
        self._group, self._pairs, self._terms = group, pairs, _terms(group.scheme)
        self._bins = np.searchsorted(1.2 * _FREE_SHARES, pairs.chances * free_shares[pairs.positions])
        self._null = Null(self._terms, np.bincount(self._bins, minlength=len(_FREE_SHARES)))

    def p_values(self, subkeys: Keys) -> Floats:
        words = words_at(subkeys, self._pairs.tokens, self._group.width, self._pairs.positions)
        return self._null.p_values(self._terms.values[self._bins, self._group.scheme.outcomes(words)].sum(axis=1))


def free_shares(ids: Ints, tokenizer: str) -> Floats:
    """The chance that each token of one version was a free choice, with no model to ask."""
    shapes = _known_shapes(tokenizer)
    for token in set(ids[~shapes[0, ids]].tolist()):
        piece = piece_of(tokenizer, token)
        shapes[:, token] = True, piece[:1] == " ", piece.lstrip(" ")[:1].isalpha(), piece[-1:].isalpha()
    _, after_space, starts_with_letter, ends_with_letter = shapes[:, ids]
    starts_a_word = starts_with_letter & (after_space | ~np.roll(ends_with_letter, 1))
    seen = repeat_distances(np.append(ids, 0), 2)[1:] != NEVER
    return np.where(starts_a_word, _STARTS_A_WORD, _OTHER) * np.where(seen, _SEEN_BEFORE, 1)


@lru_cache(maxsize=16)
def _known_shapes(tokenizer: str) -> Mask:
    """Filled as tokens are met, since decoding a whole vocabulary takes a second."""
    return np.zeros((4, load_tokenizer(tokenizer).full_size), bool)


@lru_cache(maxsize=64)
def _terms(scheme: Scheme) -> Terms:
    outcomes = scheme.typical_probabilities(BIN_PROBABILITIES)
    return Terms(outcomes[0] + _FREE_SHARES[:, None] * (FREE_TOKENS @ outcomes - outcomes[0]))
