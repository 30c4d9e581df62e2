"""How a vLLM server is reached, and the parts of its replies that the probes and the scorer read."""

import ssl
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from dandyroll_policies.config import Config

Card = dict[str, Any]
"""A model's entry in /v1/models. It is kept whole, since clients are given it."""
_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


@dataclass(frozen=True)
class Access:
    """A backend's address, API key and trusted certificates. It is equal to another if all three are."""

    url: str
    headers: dict[str, str] = field(repr=False)
    tls: ssl.SSLContext | bool = field(compare=False)
    _trusted: bytes | None = field(repr=False)

    @classmethod
    def of(cls, url: str, config: Config | None) -> "Access":
        """Look the url up among `config`'s backends. Any other url gets no key, and the system's certificates."""
        api_key = config.backend_tokens.get(url) if config else None
        backends = config.settings.backends if config else ()
        own_file = next((backend.ca_file for backend in backends if backend.url == url), None)
        ca_file = config.folder / own_file if config and own_file else None
        trusted = ca_file.read_bytes() if ca_file else None  # first, so that a change between the reads shows later
        # Plain HTTP never uses the context, and loading the system's certificates is slow.
        tls = url.lower().startswith("https") and ssl.create_default_context(cafile=ca_file)
        return cls(url, {"Authorization": f"Bearer {api_key}"} if api_key else {}, tls, trusted)

    @property
    def httpx_options(self) -> dict[str, Any]:
        """The arguments of an httpx client. No proxy from the environment gets to see the traffic."""
        return {"base_url": self.url, "headers": self.headers, "verify": self.tls, "trust_env": False}


class _CardFields(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: Any = None
    """Only a scorer reads it, so an odd one must not fail the health check."""


class ModelList(msgspec.Struct):
    data: list[Card]

    def __post_init__(self) -> None:
        msgspec.convert(self.data, list[_CardFields])  # validates the fields that we read


def tokenizer_of(model: str, cards: dict[str, Card]) -> str:
    """Name a model's tokenizer. An adapter has that of its parent, since its own root is only its folder."""
    card = cards.get(model, {})
    return cards.get(card.get("parent") or model, card).get("root") or model


class Logprobs(msgspec.Struct):
    token_logprobs: list[float] = []
    top_logprobs: list[Annotated[dict[str, float], msgspec.Meta(min_length=1)]] = []


class PromptLogprob(msgspec.Struct):
    logprob: float
    rank: int | None = None


class Sample(msgspec.Struct):
    """One choice of a completion."""

    token_ids: list[_Token] | None = None
    prompt_token_ids: list[_Token] | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[dict[int, PromptLogprob] | None] | None = None

    @property
    def tokens(self) -> list[int]:
        return self.token_ids or []

    @property
    def steps(self) -> list[tuple[float, dict[str, float]]]:
        """For each token, its log-probability, and those of itself and the likeliest others."""
        logprobs = self.logprobs or Logprobs()
        return list(zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=False))


class Completion(msgspec.Struct):
    choices: Annotated[list[Sample], msgspec.Meta(min_length=1)]
    system_fingerprint: str | None = None
