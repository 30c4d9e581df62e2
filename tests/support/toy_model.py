"""A stand-in language model for statistical tests: thousands of texts a second, with known probabilities."""

import numpy as np

from dandyroll_engine.carrier import Generation
from dandyroll_engine.prf import text_words, uniforms
from dandyroll_engine.schemes import scheme_of

STORY, CODE = 0.55, 0.12  # share of free positions: about 0.9 and 0.2 nats a token
_CHOICES = 12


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


def gumbel_marked(rng, length, freedom, mark, key):
    """The Gumbel schemes, drawn the slow and obvious way."""
    p = toy_distributions(rng, length, freedom)
    width, subkeys = mark.context_width, scheme_of(mark).subkeys(key)
    tokens, logprobs = list(rng.integers(50_000, size=width)), [-1.0] * width
    for row in p[width:]:
        offered = rng.integers(4000) * _CHOICES + np.arange(_CHOICES)
        # One row a candidate: the context, then the candidate.
        rows = np.column_stack([np.tile(tokens[-width:], (_CHOICES, 1)), offered]).ravel()
        which = int(len(subkeys) > 1 and rng.random() < mark.alpha)
        u = uniforms(text_words(subkeys, rows, width))[which, width :: width + 1]
        pick = (np.log(row + 1e-300) - np.log(-np.log(u))).argmax()
        tokens.append(offered[pick])
        logprobs.append(np.log(row[pick]))
    return as_generation(tokens, logprobs)
