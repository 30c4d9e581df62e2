"""A text under one tokenizer: the versions that a model may have written, and a scorer's reading of them."""

from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine import DetectionError
from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.detect import rescoring
from dandyroll_engine.detect.evidence import free_shares
from dandyroll_engine.detect.rescoring import ReadVersion
from dandyroll_engine.detect.scorer import Prompt, Reading, Scorer
from dandyroll_engine.detect.tokens import Content, Tokens, load_tokenizer, piece_of, same_vocabulary
from dandyroll_engine.normalization.layout import fence_for
from dandyroll_engine.normalization.versions import Version, worth_reading
from dandyroll_engine.sampling import Sampling

_LEAST_CHANCE = 0.05
"""The least weight of a version that a scorer read. It lacks the prompt, and a text can mix two layouts."""

_CHANCE_OF_AN_EDIT = 3e-3
"""What the scorer is taken to give a token, on average, that somebody put in."""

_LEAST_EDITS, _PREDICTABLE = 0.025, 0.6
"""Repairs are tried from this share of tokens out of place, in a text with this share that the scorer foresaw."""


class Hints(NamedTuple):
    """What is known of how the text was generated. Wrong hints cost power, never false positives."""

    prompt: Prompt | None = None
    sampling: Sampling | None = None


class Sample:
    """The token ids of each version of a text. Each family with this tokenizer is tested on the same sample."""

    wording = "the whole text", "only part of it"

    def __init__(self, content: Content, versions: list[Version], tokenizer: str | None, hints: Hints) -> None:
        """`versions` is empty where `content` is token ids."""
        self._texts, self._tokenizer, self._hints = versions, tokenizer, hints
        self.versions = [Tokens(version.text, tokenizer, str(content)) for version in versions]
        self.versions = self.versions or [Tokens(content, tokenizer)]
        self.chances = [version.chance for version in versions] or [1.0]
        self.likeliest, self.restored = self.versions[0], len(versions) > 1
        self._read: dict[tuple[Scorer, float | None], list[ReadVersion]] = {}
        self._raw: dict[tuple[Scorer, bytes], Reading] = {}

    @cached_property
    def free_shares(self) -> list[Floats]:
        """For each version of a text, the chance that each of its tokens was a free choice."""
        return [free_shares(version.ids, str(self._tokenizer)) for version in self.versions if self._texts]

    def can_be_read_by(self, scorer: Scorer) -> bool:
        return len(self.likeliest.ids) > 0 and (bool(self._texts) or self._shares_vocabulary(scorer))

    def trust_in(self, scorer: Scorer) -> rescoring.ScorerTrust:
        informed = self._hints.prompt and self._hints.sampling and self._shares_vocabulary(scorer)
        return rescoring.WITH_PROMPT if informed else rescoring.WITHOUT_PROMPT

    def read_by(self, scorer: Scorer, tie_margin: float | None) -> list[ReadVersion]:
        """The versions that the scorer read, the most trusted first. `likeliest` is among them."""
        if (scorer, tie_margin) not in self._read:
            self._read[scorer, tie_margin] = list(self._readings(scorer, tie_margin))
        return self._read[scorer, tie_margin]

    def _readings(self, scorer: Scorer, tie_margin: float | None) -> Iterator[ReadVersion]:
        context = scorer.context(self._hints.prompt or None)
        if self._texts and not self._hints.prompt:
            context = context + load_tokenizer(scorer.tokenizer).encode(fence_for(self._texts[0].text))

        def read(ids: Ints) -> Reading:
            both = np.append(context, ids)
            if both.min() < 0 or both.max() >= load_tokenizer(scorer.tokenizer).full_size:
                raise DetectionError(f"a token id is not in the vocabulary of the scorer {scorer.name}")
            if (name := (scorer, ids.tobytes())) not in self._raw:
                self._raw[name] = scorer.read(context, ids)
            return self._raw[name]

        def sampled(reading: Reading) -> rescoring.Draws:
            return rescoring.sampled(reading, rescoring.likely_sampling(reading, self._hints.sampling, tie_margin))

        def version(ids: Ints, reading: Reading, chance: float, guesses: Floats | None = None) -> ReadVersion:
            return ReadVersion(ids, sampled(reading), chance, 1 - edit_chances(reading.logprobs), guesses)

        ids = self.likeliest.ids
        if not self._shares_vocabulary(scorer):
            own = Tokens(self._texts[0].text, scorer.tokenizer)
            draws = rescoring.transferred(sampled(read(own.ids)), own.edges(), self.likeliest.edges())
            yield ReadVersion(ids, draws, 1, np.ones(len(ids)))
            return
        others = worth_reading(self._texts)[1:] if self._texts else []
        choices = [ids, *(Tokens(text, self._tokenizer, text).ids for text in others)]
        # The scorer knows no key, so its choice among them adds no false positives.
        chances = special.softmax([read(each).logprobs.sum() for each in choices]).clip(_LEAST_CHANCE)
        best = choices[chances.argmax()]
        if looks_edited(read(best)):
            mended, guesses = repaired(best, read(best), scorer.tokenizer)
            yield version(mended, read(mended), 1, guesses)
        for index in np.argsort(-chances, kind="stable"):
            yield version(choices[index], read(choices[index]), chances[index])

    def _shares_vocabulary(self, scorer: Scorer) -> bool:
        return not self._tokenizer or same_vocabulary(self._tokenizer, scorer.tokenizer)


def edit_chances(logprobs: Floats) -> Floats:
    """The chance that each token is an edit. The more of them look out of place, the sooner each is taken for one."""
    chances, rate = np.exp(logprobs), 0.05
    for _ in range(5):
        edited = rate * _CHANCE_OF_AN_EDIT / (rate * _CHANCE_OF_AN_EDIT + (1 - rate) * chances)
        rate = min(0.1, edited.sum() / (len(edited) + 1) + 1e-4)
    return edited


def looks_edited(reading: Reading) -> bool:
    foreseen = reading.logprobs > reading.rival_logprobs[:, 0]
    return bool(np.mean(edit_chances(reading.logprobs) > 0.5) >= _LEAST_EDITS and foreseen.mean() >= _PREDICTABLE)


def repaired(ids: Ints, reading: Reading, tokenizer: str) -> tuple[Ints, Floats]:
    """Put back the words that somebody seems to have replaced, since one wrong token spoils the next four too.

    Returns the ids and their chances of being right, which are below 1 at the start of each word that was put back.
    """
    tokens, edited = ids.tolist(), edit_chances(reading.logprobs) > 0.5

    @cache
    def is_word(token: int) -> bool:
        return piece_of(tokenizer, token).lstrip(" ").replace("_", "a").isalnum()

    def word_end(start: int) -> int:
        end = start + 1
        while end < len(tokens) and is_word(tokens[end]) and piece_of(tokenizer, tokens[end])[0] != " ":
            end += 1
        return end

    def completed(first: int, before: list[int]) -> tuple[int, ...]:
        """The word that this token starts elsewhere in the text, by preference after the same token."""
        words: Counter[tuple[int, ...]] = Counter()
        for place in np.flatnonzero((ids == first) & ~edited).tolist():
            words[tuple(tokens[place : word_end(place)])] += 1 + 3 * (tokens[place - 1 : place] == before)
        return max(words, key=words.__getitem__, default=(first,))

    result: list[int] = []
    guesses: dict[int, float] = {}
    done = settled = 0
    for place in np.flatnonzero(edited).tolist():
        rivals = zip(reading.rivals[place, :3].tolist(), np.exp(reading.rival_logprobs[place]), strict=False)
        rival, chance = next((pair for pair in rivals if is_word(pair[0])), (0, 0))
        if place >= settled and chance and is_word(tokens[place]):
            result += tokens[done:place]
            guesses[len(result)] = min(chance, 0.99)
            result += completed(rival, result[-1:])
            done = word_end(place)
            settled = done + 1  # the token after an edit is out of place too
    chances = np.ones(len(result := result + tokens[done:]))
    chances[list(guesses)] = list(guesses.values())
    return np.array(result, np.int64), chances
