"""A scorer, which is a language model that says what else it might have written, and its reading of a text."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dandyroll_engine import DetectionError
from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.detect.tokens import Tokens, load_tokenizer, piece_of
from dandyroll_engine.normalization.layout import fence_for
from dandyroll_engine.normalization.versions import worth_reading
from dandyroll_engine.sampling import Sampling

RIVALS = 8
Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int | Mapping[str, Any]]
"""A text, token ids or chat messages."""

_UNKNOWN_PROMPT: Messages = [{"role": "user", "content": "Write your answer."}]
_LONGEST_WINDOW = 1024
"""A backend keeps a window's logits in memory, and its other requests wait while it reads."""

_LEAST_CHANCE = 0.05
"""The least weight of any version read, since the scorer may lack the prompt and a text can mix two layouts."""

_CHANCE_OF_AN_EDIT = 3e-3
"""The probability that the scorer is taken to give, on average, to a token that somebody put in."""

_LEAST_EDITS, _PREDICTABLE = 0.025, 0.6
"""A text is repaired if at least these shares of its tokens look edited, and were the scorer's first choice."""


class Hints(NamedTuple):
    """What is known of how the text was generated. Wrong hints cost power, never false positives."""

    prompt: Prompt | None = None
    sampling: Sampling | None = None


class Reading(NamedTuple):
    """Raw log-probabilities, before temperature and truncation. A row is a token of the text."""

    logprobs: Floats
    rivals: Ints
    """(tokens, RIVALS): the likeliest other tokens, in order."""
    rival_logprobs: Floats
    """(tokens, RIVALS): -inf where there is no such rival."""


class Scorer(ABC):
    """A model that re-scores texts. What it reports must not depend on any watermark key."""

    name: str
    tokenizer: str
    window: int
    """The most tokens that it reads at once."""

    @abstractmethod
    def chat_tokens(self, messages: Messages) -> list[int] | None:
        """Return the prompt in the model's chat template, or None if it has no template."""

    @abstractmethod
    def plain_tokens(self, prompt: str) -> list[int]:
        """Return the ids of a prompt that is to be continued as it is."""

    @abstractmethod
    def read_window(self, context: list[int], tokens: list[int]) -> Reading:
        """Read `tokens` after `context`. Together they fit the `window`."""

    def context(self, prompt: Prompt | None) -> list[int]:
        """Return the prompt's ids. A string is one user message, or without a chat template the text to continue."""
        if prompt is None:
            return self._unknown_context
        if isinstance(prompt, str):
            return self.chat_tokens([{"role": "user", "content": prompt}]) or self.plain_tokens(prompt)
        if ids := [token for token in prompt if isinstance(token, int)]:
            return ids
        if rendered := self.chat_tokens([message for message in prompt if isinstance(message, Mapping)]):
            return rendered
        raise DetectionError(f"the scorer {self.name} has no chat template; give the prompt as a string")

    @cached_property
    def _unknown_context(self) -> list[int]:
        return self.chat_tokens(_UNKNOWN_PROMPT) or self.plain_tokens("\n")

    def read(self, context: list[int], tokens: Ints) -> Reading:
        """Read a text in windows that overlap by a quarter, so that time grows in step with its length."""
        window = min(self.window, max(_LONGEST_WINDOW, len(context) + _LONGEST_WINDOW // 2))
        everything, start, parts = context + tokens.tolist(), len(context), []
        while start < len(everything):
            first = 0 if start < window else start - window // 4
            parts.append(self.read_window(everything[first:start], everything[start : first + window]))
            start = first + window
        return Reading(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


class ReadVersion(NamedTuple):
    """A version of a text, with a scorer's reading of it."""

    ids: Ints
    chance: float
    reading: Reading
    guesses: Floats | None = None
    """In a repaired version, below 1 where we put a word in: the chance that it is the right one."""

    def intact(self, width: int) -> Floats:
        """Return the chance that each token and its context are as the model wrote them. A repaired word gets 0."""
        guesses = 1 if self.guesses is None else self.guesses
        right = (1 - _edit_chances(self.reading.logprobs)).clip(0.01) * np.sqrt(guesses)
        return np.where(guesses == 1, np.exp(np.convolve(np.log(right), np.ones(width + 1))[: len(right)]), 0)


class TextReading(NamedTuple):
    """All that a scorer read of a text."""

    scorer: str
    hints: Hints
    versions: list[ReadVersion]
    """The most trusted first. The likeliest version is among them."""
    ends: tuple[Floats, Floats] | None = None
    """If the scorer has another vocabulary: `Tokens.ends` under its tokenizer, and under the candidates'."""


def reading_of(scorer: Scorer, tokens: Tokens, hints: Hints) -> TextReading:
    """Have a scorer read the versions of a text that are worth its time, and a repaired one if it looks edited."""
    tokenizer, context = load_tokenizer(scorer.tokenizer), scorer.context(hints.prompt or None)
    texts = worth_reading(tokens.versions) if tokens.versions else []
    if texts and not hints.prompt:
        context = context + tokenizer.encode(fence_for(texts[0]))

    def read(ids: Ints) -> Reading:
        both = np.append(context, ids)
        if both.min() < 0 or both.max() >= tokenizer.full_size:
            raise DetectionError(f"a token id is not in the vocabulary of the scorer {scorer.name}")
        return scorer.read(context, ids)

    if not tokens.shares_vocabulary(scorer.tokenizer):
        own = Tokens(texts[0], scorer.tokenizer)
        return TextReading(scorer.name, hints, [ReadVersion(tokens.ids, 1, read(own.ids))], (own.ends(), tokens.ends()))
    choices = [tokens.ids, *map(tokens.encode, texts[1:])]
    readings = list(map(read, choices))
    # The scorer knows no key, so its choice among the versions adds no false positives.
    chances = special.softmax([reading.logprobs.sum() for reading in readings]).clip(_LEAST_CHANCE)
    versions = sorted(map(ReadVersion, choices, chances, readings), key=lambda version: -version.chance)
    if looks_edited(versions[0].reading):
        ids, guesses = _repaired(versions[0].ids, versions[0].reading, scorer.tokenizer)
        versions.insert(0, ReadVersion(ids, 1, read(ids), guesses))
    return TextReading(scorer.name, hints, versions)


def _edit_chances(logprobs: Floats) -> Floats:
    """Return the chance that each token is an edit. It rises with the share of tokens that look out of place."""
    chances, rate = np.exp(logprobs), 0.05
    for _ in range(5):
        edited = rate * _CHANCE_OF_AN_EDIT / (rate * _CHANCE_OF_AN_EDIT + (1 - rate) * chances)
        rate = min(0.1, edited.sum() / (len(edited) + 1) + 1e-4)
    return edited


def looks_edited(reading: Reading) -> bool:
    foreseen = reading.logprobs > reading.rival_logprobs[:, 0]
    return bool(np.mean(_edit_chances(reading.logprobs) > 0.5) >= _LEAST_EDITS and foreseen.mean() >= _PREDICTABLE)


def _repaired(ids: Ints, reading: Reading, tokenizer: str) -> tuple[Ints, Floats]:
    """Put back the words that somebody seems to have replaced, since one wrong token spoils the next four too.

    Returns the ids and their chances of being right, which are below 1 at the start of each word that was put back.
    """
    tokens, edited = ids.tolist(), _edit_chances(reading.logprobs) > 0.5

    @cache
    def is_word(token: int) -> bool:
        return piece_of(tokenizer, token).lstrip(" ").replace("_", "a").isalnum()

    def word_end(start: int) -> int:
        end = start + 1
        while end < len(tokens) and is_word(tokens[end]) and piece_of(tokenizer, tokens[end])[0] != " ":
            end += 1
        return end

    def completed(first: int, before: list[int]) -> tuple[int, ...]:
        """Return the word that this token starts elsewhere in the text, by preference after the same token."""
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
    result += tokens[done:]
    chances = np.ones(len(result))
    chances[list(guesses)] = list(guesses.values())
    return np.array(result, np.int64), chances
