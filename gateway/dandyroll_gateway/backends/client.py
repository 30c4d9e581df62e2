"""The HTTP client that sends probes to one backend."""

import re
import secrets
from collections.abc import Mapping
from typing import Any, TypeVar

import aiohttp
import msgspec

from dandyroll_gateway.backends.protocol import Access, Card, Completion, ModelList, Sample
from dandyroll_policies.settings import Timeouts

Reply = TypeVar("Reply")

# At this temperature a small model's tokens carry about 8 nats each, so a handful leave no doubt.
FREE = {"temperature": 2.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
NO_PENALTY = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
FIRST_IN_LINE = {"priority": -(2**31)}  # counts under --scheduling-policy priority, and is ignored otherwise

_GET_TIMEOUT = 15
_UNSUPPORTED_STATUSES = 400, 403, 404, 405, 422, 501
_CAUSES = {
    aiohttp.ClientConnectorCertificateError: "its TLS certificate is not trusted",
    aiohttp.ClientConnectorError: "ConnectError",
    aiohttp.ConnectionTimeoutError: "ConnectTimeout",
}


class ProbeError(Exception):
    """The probe could not tell. The message quotes nothing that the backend said."""


class SilenceError(ProbeError):
    """The backend took the connection, and did not answer in time."""


class RefusalError(ProbeError):
    """The backend answered with an error status."""

    def __init__(self, path: str, status: int, body: bytes = b"") -> None:
        self.status, self._body = status, body
        hint = "; check api_key_file" if status in (401, 403) else ""
        super().__init__(f"{path} answered {status}{hint}")

    def blames(self, field: str) -> bool:
        return self.status == 400 and field.encode() in self._body


class UnsupportedError(RefusalError):
    """The backend lacks the route or the feature, as opposed to being busy or broken."""


def fresh_prompt() -> str:
    # The number comes first, so that a router which keeps a prefix with its engine spreads the probes over all engines.
    # A repetition penalty applies to the prompt's tokens too, so with these common ones it soon shows.
    words = "the, a, and, of, to, in, it, is, was"
    return f"{secrets.randbelow(10**6)} Some random words: {words}. A story about them: One day,"


class ProbeClient:
    """Whatever the backend answers, each method returns a well-formed result or raises a ProbeError."""

    def __init__(self, access: Access, timeouts: Timeouts) -> None:
        self._url, self._timeouts = access.url, timeouts
        # No limit, or probes that wait in the engine's queue would hold up the health check.
        # No reuse, since a Kubernetes Service picks an engine for each connection.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=access.tls)
        self._http = aiohttp.ClientSession(
            connector=connector, headers=access.headers, cookie_jar=aiohttp.DummyCookieJar()
        )
        self.model = ""
        """The model that the probes ask for: the first in the latest list."""
        self.generated_tokens = 0
        """The tokens of the probes that have not been stored yet, not counting replies of one token."""

    async def aclose(self) -> None:
        await self._http.close()

    async def models(self) -> dict[str, Card]:
        """Check the backend's health, and return its model cards by name."""
        await self.request("/health")
        if not (cards := (await self.call("/v1/models", None, ModelList)).data):
            raise ProbeError("/v1/models lists no model")
        self.model = cards[0]["id"]
        return {card["id"]: card for card in cards}

    async def token_counter(self) -> tuple[int, float | None]:
        """Read from /metrics how many tokens the engine has generated, and when it started if it says so.

        Replies of one token are left out, since those are how a detection scores a text.
        """
        text = (await self.request("/metrics")).decode(errors="replace")

        def values(series: str) -> list[float]:
            return list(map(float, re.findall(rf"^{series} (\d+(?:\.\d+)?(?:e\+\d\d?)?)$", text, re.MULTILINE)))

        if not (totals := values(r"vllm:generation_tokens_total\{.*\}")):
            raise ProbeError("/metrics did not answer in vLLM's format")
        single = values(r'vllm:request_generation_tokens_bucket\{.*le="1\.0".*\}')
        return int(sum(totals) - sum(single)), next(iter(values("process_start_time_seconds")), None)

    async def complete(self, tokens: int, fields: Mapping[str, Any]) -> Completion:
        """Generate exactly this many tokens for each choice. `fields` may replace the prompt."""
        body = {"prompt": fresh_prompt(), "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
        reply = await self.call("/v1/completions", {**body, **FIRST_IN_LINE, **fields}, Completion)
        lacks_logprobs = "logprobs" in fields and any(len(each.steps) != len(each.tokens) for each in reply.choices)
        if lacks_logprobs or not all(each.tokens for each in reply.choices):
            raise ProbeError("/v1/completions returns no token ids or log-probabilities; is this vLLM 0.30 or later?")
        return reply

    async def sample(self, tokens: int, fields: Mapping[str, Any]) -> Sample:
        return (await self.complete(tokens, fields)).choices[0]

    async def call(self, path: str, body: Mapping[str, Any] | None, shape: type[Reply]) -> Reply:
        try:
            return msgspec.json.decode(await self.request(path, body), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise ProbeError(f"{path} did not answer in vLLM's format") from None

    async def request(self, path: str, body: Mapping[str, Any] | None = None, headers: Mapping[str, str] = {}) -> bytes:
        """POST the body with the model's name added, or GET if there is no body."""
        method, patience = ("POST", self._timeouts.idle) if body else ("GET", _GET_TIMEOUT)
        timeout = aiohttp.ClientTimeout(sock_connect=self._timeouts.connect, sock_read=patience)
        fields = body and {"model": self.model, **body}
        try:
            async with self._http.request(
                method, self._url + path, json=fields, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                content = await response.read()
        except aiohttp.SocketTimeoutError:
            raise SilenceError("no answer (ReadTimeout)") from None
        except aiohttp.ClientError as error:
            cause = next((name for kind, name in _CAUSES.items() if isinstance(error, kind)), type(error).__name__)
            raise ProbeError(f"no answer ({cause})") from None
        if response.status != 200:
            kind = UnsupportedError if response.status in _UNSUPPORTED_STATUSES else RefusalError
            raise kind(path, response.status, content)
        if body and body.get("max_tokens", 0) > 1:
            self.generated_tokens += body["max_tokens"] * body.get("n", 1)
        return content
