"""What is examined, under one tokenizer: the versions that a model may have written, and a scorer's reading of them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.detect import rescoring
from dandyroll_engine.detect.evidence import free_shares
from dandyroll_engine.detect.rescoring import ReadVersion
from dandyroll_engine.detect.result import DetectionError
from dandyroll_engine.detect.scorer import Prompt, Reading, Scorer
from dandyroll_engine.detect.tokens import Content, Tokens, load_tokenizer, same_vocabulary
from dandyroll_engine.normalization.layout import fence_for
from dandyroll_engine.normalization.versions import Version, worth_reading
from dandyroll_engine.sampling import Sampling

_LEAST_CHANCE = 0.05
"""Of a version that was read. The scorer lacks the prompt, and a text can mix two layouts."""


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
        """In the order in which they count. `likeliest` is among them."""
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
            return ReadVersion(ids, sampled(reading), chance, 1 - rescoring.edit_chances(reading.logprobs), guesses)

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
        if rescoring.looks_edited(read(best)):
            mended, guesses = rescoring.repaired(best, read(best), scorer.tokenizer)
            yield version(mended, read(mended), 1, guesses)
        for index in np.argsort(-chances, kind="stable"):
            yield version(choices[index], read(choices[index]), chances[index])

    def _shares_vocabulary(self, scorer: Scorer) -> bool:
        return not self._tokenizer or same_vocabulary(self._tokenizer, scorer.tokenizer)
