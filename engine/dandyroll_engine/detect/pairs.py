"""The evidence in several versions of a text: each distinct pair of a context and a token, once.

Which pairs there are depends on the text alone, so on unmarked text their keyed values are still independent.
Adding a version therefore needs no correction.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.contexts import NEVER, repeat_distances
from dandyroll_engine.detect.candidates import first_uses
from dandyroll_engine.jit import compiled


class Pairs(NamedTuple):
    tokens: Ints
    """The versions, one after the other."""
    positions: Ints
    """Rising, so those of the first version come first."""
    chances: Floats
    """That the model wrote each: the sum over the versions that hold it."""


def distinct_pairs(versions: Sequence[Ints], chances: Sequence[float], width: int) -> Pairs:
    tokens, starts = np.concatenate(versions), np.cumsum([0, *map(len, versions)])
    uses = [first_uses(ids, width) + start for ids, start in zip(versions, starts, strict=False)]
    weights = np.repeat(chances, list(map(len, uses)))
    return Pairs(tokens, *_merged(tokens, width, np.concatenate(uses), weights))


def one_a_context(pairs: Pairs, width: int) -> Pairs:
    """A replayed draw also reads the keyed values of rivals, so two tokens after one context would be dependent."""
    contexts = _first_places(repeat_distances(pairs.tokens, width))[pairs.positions]
    kept = np.sort(np.unique(contexts, return_index=True)[1])
    return Pairs(pairs.tokens, pairs.positions[kept], pairs.chances[kept])


@compiled
def _first_places(distances: Ints) -> Ints:
    places = np.arange(len(distances))
    for place, distance in enumerate(distances):
        if distance != NEVER:
            places[place] = places[place - distance]
    return places


@compiled
def _merged(tokens: Ints, width: int, positions: Ints, weights: Floats) -> tuple[Ints, Floats]:
    # A pair is the context, one token wider, of the position after it.
    firsts = _first_places(repeat_distances(np.append(tokens, 0), width + 1))
    slots, count = np.full(len(firsts), -1), 0
    kept, sums = np.empty_like(positions), np.zeros(len(positions))
    for index, position in enumerate(positions):
        first = firsts[position + 1]
        if slots[first] < 0:
            slots[first], kept[count], count = count, position, count + 1
        sums[slots[first]] += weights[index]
    return kept[:count], sums[:count]
