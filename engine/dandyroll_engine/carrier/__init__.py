"""What a response's tokens and log-probabilities say about its mark: its entropy, two tests and their forecasts."""

from dandyroll_engine.carrier.generation import Generation, summarise

__all__ = ["Generation", "summarise"]
