"""The settings that shape the distribution from which a token is drawn."""

from typing import NamedTuple


class Sampling(NamedTuple):
    """vLLM's defaults. A `top_k` of 0 means no limit."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1
