"""What is examined, under one tokenizer: the versions that a model may have written, and a scorer's reading of them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.copies.code import fence_for
from dandyroll_engine.copies.versions import Version
from dandyroll_engine.detect import repair, rescoring, ties
from dandyroll_engine.detect.copy_test import free_shares
from dandyroll_engine.detect.rescoring import ReadVersion
from dandyroll_engine.detect.result import DetectionError
from dandyroll_engine.detect.scorer import Prompt, Reading, Scorer
from dandyroll_engine.detect.tokenizer_files import load_tokenizer, same_vocabulary
from dandyroll_engine.detect.tokens import Content, Tokens
from dandyroll_engine.sampling import Sampling

_WORTH_READING = 0.3
"""The chance from which a version other than the likeliest is worth a scorer's time."""


class Hints(NamedTuple):
    """What is known of how the text was generated. Wrong hints cost power, never false positives."""

    prompt: Prompt | None = None
    sampling: Sampling | None = None


class Exhibit:
    def __init__(self, content: Content, versions: list[Version], tokenizer: str | None, hints: Hints) -> None:
        """Token ids have no `versions`."""
        self._texts, self._tokenizer, self._hints = versions, tokenizer, hints
        self.versions = [Tokens(version.text, tokenizer, str(content)) for version in versions]
        self.versions = self.versions or [Tokens(content, tokenizer)]
        self.chances = [version.chance for version in versions] or [1.0]
        self.likeliest = self.versions[0]
        self._read: dict[tuple[Scorer, float | None], list[ReadVersion]] = {}
        self._raw: dict[tuple[Scorer, bytes], Reading] = {}

    @cached_property
    def free_shares(self) -> list[Floats]:
        """For each version of a text."""
        return [free_shares(version.ids, str(self._tokenizer)) for version in self.versions if self._texts]

    def can_be_read_by(self, scorer: Scorer) -> bool:
        return len(self.likeliest.ids) > 0 and (bool(self._texts) or self._shares_vocabulary(scorer))

    def trust_in(self, scorer: Scorer) -> rescoring.ScorerTrust:
        informed = self._hints.prompt and self._hints.sampling and self._shares_vocabulary(scorer)
        return rescoring.WITH_PROMPT if informed else rescoring.WITHOUT_PROMPT

    def read_by(self, scorer: Scorer, tie_margin: float | None) -> list[ReadVersion]:
        """The last is the likeliest version, or the only one."""
        if (scorer, tie_margin) not in self._read:
            self._read[scorer, tie_margin] = list(self._readings(scorer, tie_margin))[::-1]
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
            return rescoring.sampled(reading, ties.likely_sampling(reading, self._hints.sampling, tie_margin))

        def version(ids: Ints, reading: Reading, chance: float, guesses: Floats | None = None) -> ReadVersion:
            return ReadVersion(ids, sampled(reading), chance, 1 - repair.edit_chances(reading.logprobs), guesses)

        ids = self.likeliest.ids
        if not self._shares_vocabulary(scorer):
            own = Tokens(self._texts[0].text, scorer.tokenizer)
            draws = rescoring.transferred(sampled(read(own.ids)), own.edges(), self.likeliest.edges())
            yield ReadVersion(ids, draws, 1, np.ones(len(ids)))
            return
        others = [each for each in zip(self.versions[1:], self.chances[1:], strict=True) if each[1] >= _WORTH_READING]
        total = self.chances[0] + sum(chance for _, chance in others)
        yield version(ids, reading := read(ids), self.chances[0] / total)
        for other, chance in others:
            yield version(other.ids, read(other.ids), chance / total)
        if not others and repair.looks_edited(reading):
            ids, guesses = repair.repaired(ids, reading, scorer.tokenizer)
            yield version(ids, read(ids), 1, guesses)

    def _shares_vocabulary(self, scorer: Scorer) -> bool:
        return not self._tokenizer or same_vocabulary(self._tokenizer, scorer.tokenizer)
