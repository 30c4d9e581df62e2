"""Find out what a backend really does, by having it generate a few tokens."""

from dandyroll_gateway.vllm.probe.client import Card, ProbeClient, ProbeError
from dandyroll_gateway.vllm.probe.traits import Traits

__all__ = ["Card", "ProbeClient", "ProbeError", "Traits"]
