"""Words that somebody replaced, put back as the scorer expects them. One wrong token spoils the next four too.

It works where text is predictable, as code is, which is also where every token's evidence is needed.
"""

from collections import Counter
from functools import cache

import numpy as np

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.detect.scorer import Reading
from dandyroll_engine.detect.tokenizer_files import piece_of

_CHANCE_OF_AN_EDIT = 3e-3
"""What the scorer is taken to give a token, on average, that somebody put in."""

_LEAST_EDITS, _PREDICTABLE = 0.025, 0.6
"""Repairs are tried from this share of tokens out of place, in a text with this share that the scorer foresaw."""


def edit_chances(logprobs: Floats) -> Floats:
    """From raw log-probabilities. The more tokens of a text look out of place, the sooner each is taken for an edit."""
    chances, rate = np.exp(logprobs), 0.05
    for _ in range(5):
        edited = rate * _CHANCE_OF_AN_EDIT / (rate * _CHANCE_OF_AN_EDIT + (1 - rate) * chances)
        rate = min(0.1, edited.sum() / (len(edited) + 1) + 1e-4)
    return edited


def looks_edited(reading: Reading) -> bool:
    foreseen = reading.logprobs > reading.rival_logprobs[:, 0]
    return bool(np.mean(edit_chances(reading.logprobs) > 0.5) >= _LEAST_EDITS and foreseen.mean() >= _PREDICTABLE)


def repaired(ids: Ints, reading: Reading, tokenizer: str) -> tuple[Ints, Floats]:
    """From each token that is out of place to the end of its word, the likeliest word takes over.

    With the ids come their chances of being right, which are below 1 at the start of each such word.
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
        """As the text goes on from that token elsewhere, most of all after the same token."""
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
