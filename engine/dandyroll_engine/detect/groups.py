"""The tests of a group of texts, such as an account's, and the share of them that is marked.

A pair of a context and a token counts once in the whole group, for the first text that has it. So a signature or a
template adds its evidence once, and on unmarked text the texts' p-values are independent. Two tests share the
false-positive rate, each with an exact null: one pools all pairs, and one looks for a few marked texts among many.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec
import numpy as np
from scipy import special

from dandyroll_engine import DetectionError
from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.detect.candidates import Family
from dandyroll_engine.detect.power import chance_of_finding
from dandyroll_engine.detect.texts import TestResult, TestRun, Text
from dandyroll_engine.detect.tokens import MAX_CHARACTERS, Content, Tokens
from dandyroll_engine.detect.verdict import Detection
from dandyroll_engine.detect.weighted import Null, Terms, WeightedTest

MAX_TEXTS = 50_000
"""The most texts in one group. Together they may be as long as one text."""

_Z_SCORES = np.arange(-1, 9.1, 0.25)
"""The edges of the classes into which a text's p-value falls."""

_SHIFTS = np.geomspace(0.5, 16, 11)
"""How far a usual mark moves the z-score of a text, from the shortest to the longest."""

_STRENGTHS = np.array([0.25, 0.5, 1, 2])
"""The strengths of marks, as multiples of the usual one. Code carries less, and a story more."""

_CUTOFFS = np.array([0.001, 0.01, 0.05, 0.2])
"""The marked share is bounded by how many texts have a p-value under each of these."""

_MISS = 0.025 / len(_CUTOFFS)
"""The chance that a bound from one cutoff is wrong."""

_STRONGEST = 5


class Member(msgspec.Struct):
    """One text of a group."""

    source: str
    p_value: float
    """Its p-value under the key that was found, not corrected: some of many unmarked texts have small ones too."""


class GroupDetection(Detection, kw_only=True):
    """The verdict on a group. It does not say that any one of the texts is marked."""

    texts: int
    """How many different texts were examined."""
    marked_share: tuple[float, float]
    """A 95% interval for the share of them that is marked. Its upper end assumes the entropy that a denial does."""
    strongest: list[Member]
    """If a mark was found: the texts that added most."""


class GroupTexts:
    """The different texts of a group, each with the versions that a model may have written."""

    def __init__(self, contents: Mapping[str, Content] | Sequence[Content]) -> None:
        if isinstance(contents, str) or not len(contents):
            raise DetectionError("a group is a list of one or more texts", "texts")
        named = contents if isinstance(contents, Mapping) else {str(at): each for at, each in enumerate(contents)}
        if len(named) > MAX_TEXTS or sum(map(len, named.values())) > MAX_CHARACTERS:
            raise DetectionError(f"a group has at most {MAX_TEXTS:,} texts and {MAX_CHARACTERS:,} characters", "texts")
        firsts: dict[str | tuple[int, ...], str] = {}
        for name, content in named.items():
            firsts.setdefault(content if isinstance(content, str) else tuple(content), name)
        self.names = list(firsts.values())
        self._texts = [Text(content) for content in firsts]
        self.content = "\n\n".join(content for content in firsts if isinstance(content, str))
        """The texts as they were given, joined for the test of their form."""
        self.likeliest = "\n\n".join(text.likeliest for text in self._texts if text.likeliest is not None)
        """Their likeliest versions, joined for the forecast of power."""

    def runs(self, families: Sequence[Family]) -> list["GroupRun"]:
        return [GroupRun(family, [text.tokens(family.tokenizer) for text in self._texts]) for family in families]


class GroupRun(TestRun):
    """Both tests of a group under one family of candidates."""

    wording = "all of these texts", "only some of them"

    def __init__(self, family: Family, texts: Sequence[Tokens]) -> None:
        pooled = WeightedTest(family, texts)
        starts = np.cumsum([0, *(sum(map(len, text.ids_by_version)) for text in texts)])
        owners = np.searchsorted(starts, pooled.pairs.positions, side="right") - 1  # the text of each pair
        likeliest_ends = starts[:-1] + [len(text.ids) for text in texts]
        self._lengths = np.bincount(owners[pooled.pairs.positions < likeliest_ends[owners]], minlength=len(texts))
        """The scored tokens of each text's likeliest version."""
        tokens, restored = sum(len(text.ids) for text in texts), any(len(text.versions) > 1 for text in texts)
        super().__init__(family, tokens, int(self._lengths.sum()), restored)

        # Each text's own p-value under each key, from the pairs that it was the first to have.
        counts = np.zeros((len(texts), len(pooled.terms.values)), np.int64)
        np.add.at(counts, (owners, pooled.bins), 1)
        sums = np.array([np.bincount(owners, pooled.values(keys[None])[0], len(texts)) for keys in family.subkeys], int)
        self._text_p_values, self._chance_rates = np.ones(sums.shape), np.zeros((len(texts), len(_CUTOFFS)))
        for index in np.flatnonzero(counts.any(axis=1)):
            null, self._chance_rates[index] = _text_null(pooled.terms, counts[index].tobytes())
            self._text_p_values[:, index] = null.p_values(sums[:, index])

        has_several = np.count_nonzero(self._lengths) > 1
        self.results["text"] = TestResult(pooled.null.p_values(sums.sum(axis=1)), 0.5 if has_several else 1)
        if has_several:
            shifts = np.sqrt(counts @ pooled.terms.log_ratios**2 @ pooled.terms.chances)
            self.results["mixture"] = TestResult(_mixture_p_values(self._text_p_values, shifts), 0.5)

    def strongest(self, key_index: int, sources: Sequence[str]) -> list[Member]:
        """Return the texts with the least p-values under one candidate."""
        p_values = self._text_p_values[key_index]
        order = np.argsort(p_values, kind="stable")[:_STRONGEST]
        return [Member(sources[index], p_values.item(index)) for index in order if p_values[index] < 0.5]

    def least_marked(self, key_index: int) -> int:
        """Return the fewest marked texts that explain a find: the others' small p-values must have come by chance."""
        texts, small = len(self._lengths), _under_cutoffs(self._text_p_values[key_index])
        marked = np.arange(1, texts + 1)[:, None]
        chances = special.bdtrc(small - marked - 1, texts - marked, _CUTOFFS)
        return 1 + int((chances < _MISS).any(axis=1).sum())

    def most_marked(self, nats: float, key_index: int | None = None) -> int:
        """Return the most texts that a mark of `nats` a token could be on, under one candidate or under any.

        The worst case is a mark on those that would show it least. Hoeffding showed that a count of unequal chances
        has lighter tails than the binomial with the same mean.
        """
        p_values = self._text_p_values if key_index is None else self._text_p_values[[key_index]]
        texts, small = len(self._lengths), _under_cutoffs(p_values)
        lengths, which = np.unique(self._lengths, return_inverse=True)
        found = np.array([[chance_of_finding(self.family.scheme, nats, n, cut) for cut in _CUTOFFS] for n in lengths])
        gains = np.sort((found[which] - self._chance_rates).clip(0), axis=0)
        means = self._chance_rates.sum(axis=0) + gains.cumsum(axis=0)
        return int((special.bdtr(small.max(axis=0), texts, means / texts) >= _MISS).all(axis=1).sum())


def _under_cutoffs(p_values: Floats) -> Ints:
    """Return how many texts have a p-value under each of _CUTOFFS."""
    return np.asarray((p_values[..., None] <= _CUTOFFS).sum(axis=-2))


@lru_cache(maxsize=2048)
def _text_null(terms: Terms, counts: bytes) -> tuple[Null, Floats]:
    """Return a text's null, and how often it gets under each cutoff: less than the cutoff where it has few tokens."""
    null = Null(terms, np.frombuffer(counts, np.int64))
    return null, null.p_values(np.ceil([null.threshold(cutoff) for cutoff in _CUTOFFS]).astype(int))


def _mixture_p_values(p_values: Floats, shifts: Floats) -> Floats:
    """Test each row of the texts' p-values for a share of marked texts, which is smaller the more there are."""
    terms = _mixture_terms(max(1, round(np.log2(len(shifts) ** 0.5 / 1.5))))
    bins = np.searchsorted(_SHIFTS[:-1], shifts) + 1
    bins[shifts == 0] = 0
    classes = np.searchsorted(_Z_SCORES, -special.ndtri(p_values.clip(max=1)))
    null = Null(terms, np.bincount(bins, minlength=len(terms.values)))
    return null.p_values(terms.values[bins, classes].sum(axis=1))


@lru_cache(maxsize=16)
def _mixture_terms(halvings: int) -> Terms:
    """Return the log likelihood ratios of a text that is marked with a chance of 0.5 ** `halvings`."""
    shifts = np.outer(np.append(0, _SHIFTS), _STRENGTHS)
    classes = -np.diff(special.ndtr(shifts[..., None] - _Z_SCORES), prepend=1, append=0).mean(axis=1)
    return Terms(classes[0] + 0.5**halvings * (classes - classes[0]))
