"""How a backend is reached: its address, its API key, and the certificates that we trust for it."""

import ssl
from dataclasses import dataclass, field
from typing import Any

from dandyroll_policies.config import Config


@dataclass(frozen=True)
class Access:
    """Two are equal if they present the same key and trust the same certificates."""

    url: str
    headers: dict[str, str] = field(repr=False)
    tls: ssl.SSLContext | bool = field(compare=False)
    _trusted: bytes | None = field(repr=False)

    @classmethod
    def of(cls, url: str, config: Config | None) -> "Access":
        """A url that is none of `config`'s backends gets no key, and the system's certificates."""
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
        """For `httpx.Client` or `httpx.AsyncClient`. No proxy from the environment gets to see the traffic."""
        return {"base_url": self.url, "headers": self.headers, "verify": self.tls, "trust_env": False}
