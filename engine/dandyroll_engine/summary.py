"""The summary of one response's mark, and the axes of its arrays. Light to import: reports need no compiler."""

from typing import Literal, NamedTuple

from dandyroll_engine.arrays import Floats, Ints

PARTS = ("all", "answer", "reasoning", "tool")
"""The parts of a response. Each is scored as someone who holds only that part would score it."""

CHECKPOINTS = (25, 50, 100, 200, 400)
"""Lengths of the answer, in scored tokens, at which both tests are also read."""

TESTS = ("text", "informed")
LEVEL = 0.01
CANDIDATES = (1, 10, 100)
"""Forecasts are for a false-positive rate of LEVEL, shared among this many keys."""

FATES = ("reasoning", "opening", "repeated", "unknown", "certain", "carrying")
"""What became of each token, by the first that applies: it was hidden reasoning; it came before the
first full context; its context was a repeat; it had no log-probability; it was near-certain; or it
could carry the mark."""

NEAR_CERTAIN = 0.05
"""The surprisal, in nats, below which a token is near-certain: a probability above 95%."""

SURPRISAL_EDGES = (0.01, NEAR_CERTAIN, 0.25, 0.5, 1.0, 2.0, 4.0)

Finding = Literal["marked", "weak", "missing"]


class Summary(NamedTuple):
    """How strongly one response carries a mark. A view is one of the PARTS or, after them, of the CHECKPOINTS."""

    tokens: Ints
    """(views,)"""
    scored: Ints
    """(views,); 0 at a checkpoint that the answer did not reach."""
    nats: Floats
    """(views,): carrier entropy."""
    p_values: Floats
    """(views, tests)"""
    forecasts: Floats
    """(views, tests, candidates)"""
    fates: Ints
    repeated: int
    """Tokens lost to dedup, reasoning included."""
    histogram: Ints
    """Tokens by surprisal, split at SURPRISAL_EDGES."""
    log_ratio: float
    """The informed statistic over all tokens."""

    @property
    def finding(self) -> Finding:
        text, informed = self.p_values[0].tolist()
        # Together under LEVEL, with room for the approximations in both tests.
        if informed <= 0.006 or text <= 0.001:
            return "marked"
        # A marked text has a likelihood ratio under 1/x with a chance of at most 1/x; here x is 1,100.
        return "missing" if self.log_ratio < -7 else "weak"
