"""A stand-in language model for statistical tests: known probabilities, drawn by the real kernel."""

import numpy as np

from dandyroll_engine.carrier import Generation
from dandyroll_engine.kernels.cpu import Draw, draw

STORY, CODE = 0.55, 0.12  # share of free positions: about 0.9 and 0.2 nats a token
_CHOICES = 12
_VOCABULARY = 256


def toy_distributions(rng, length, freedom):
    """Probabilities (length, choices): most positions all but forced, the rest open."""
    spread = np.where(rng.random((length, 1)) < freedom, 1.6, 40.0)
    logits = rng.normal(size=(length, _CHOICES)) * spread
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def as_generation(tokens, logprobs):
    tokens = np.asarray(tokens, np.int64)
    return Generation(tokens, np.asarray(logprobs, float), 0, len(tokens), tokens[:0])


def unmarked(rng, length, freedom):
    p = toy_distributions(rng, length, freedom)
    picks = (np.log(p + 1e-300) + rng.gumbel(size=p.shape)).argmax(axis=1)
    return as_generation(rng.integers(50_000, size=length), np.log(p[np.arange(length), picks]))


def redrawn(rng, logprobs, mark, key):
    """A marked text whose positions have these distributions, (length, choices), whatever came before."""
    length, choices = logprobs.shape
    positions, width, seed = np.arange(length), mark.context_width, int(rng.integers(2**63))
    logits = np.full((length, _VOCABULARY), -np.inf, np.float32)
    offered = (rng.integers(_VOCABULARY, size=(length, 1)) + np.arange(choices)) % _VOCABULARY
    logits[positions[:, None], offered] = logprobs
    tokens = np.empty(length, np.int64)
    for position in range(length):
        context = tokens[position - width : position] if position >= width else None
        (tokens[position],) = draw(logits[position : position + 1], [Draw(seed, position, mark, key, context)])
    return as_generation(tokens, logits[positions, tokens])


def marked(rng, length, freedom, mark, key):
    with np.errstate(divide="ignore"):
        return redrawn(rng, np.log(toy_distributions(rng, length, freedom)), mark, key)
