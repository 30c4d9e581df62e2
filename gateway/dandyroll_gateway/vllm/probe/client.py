"""The probe's requests. Whatever a backend answers, the result is either well formed or a ProbeError."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import httpx
import msgspec

from dandyroll_gateway.vllm.access import Access
from dandyroll_policies.settings import Timeouts

# At this temperature a small model's tokens carry about 8 nats each, so a handful leave no doubt.
# A model that is surer of itself needs longer samples.
FREE = {"temperature": 2.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
NO_PENALTY = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

# A repetition penalty applies to the prompt's tokens too, so with these common ones it soon shows.
_PROMPT = "Some random words, list {}: the, a, and, of, to, in, it, is, was. A story about them: One day,"
_FIRST_IN_LINE = -(2**31)  # counts under --scheduling-policy priority, and is ignored otherwise
_HEALTH_TIMEOUT = 15

Card = dict[str, Any]
Shape = TypeVar("Shape")
_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Alternatives = Annotated[dict[str, float], msgspec.Meta(min_length=1)]


class ProbeError(Exception):
    """The probe could not tell. The message quotes nothing that the backend said."""


class SilenceError(ProbeError):
    """The backend took the connection, and did not answer in time."""


class RefusalError(ProbeError):
    def __init__(self, path: str, response: httpx.Response) -> None:
        self.status, self._said = response.status_code, response.text
        hint = "; check api_key_file" if self.status in (401, 403) else ""
        super().__init__(f"{path} answered {self.status}{hint}")

    def blames(self, field: str) -> bool:
        return self.status == 400 and field in self._said

    @property
    def lasting(self) -> bool:
        """The backend lacks the route or the feature, as opposed to being busy or broken."""
        return self.status in (400, 403, 404, 405, 422, 501)


class Logprobs(msgspec.Struct):
    token_logprobs: list[float] = []
    top_logprobs: list[_Alternatives] = []


class Rank(msgspec.Struct):
    rank: int


class Choice(msgspec.Struct):
    token_ids: list[_Token] | None = None
    prompt_token_ids: list[_Token] | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[dict[int, Rank] | None] | None = None

    @property
    def tokens(self) -> list[int]:
        return self.token_ids or []

    @property
    def steps(self) -> list[tuple[float, dict[str, float]]]:
        """For each token, its log-probability, and those of itself and the likeliest others."""
        logprobs = self.logprobs or Logprobs()
        return list(zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=False))


class Completion(msgspec.Struct):
    choices: Annotated[list[Choice], msgspec.Meta(min_length=1)]
    system_fingerprint: str | None = None


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None


class _Cards(msgspec.Struct):
    data: list[Card]


def fresh_prompt() -> str:
    return _PROMPT.format(secrets.randbelow(10**6))


class ProbeClient:
    def __init__(self, access: Access, timeouts: Timeouts) -> None:
        self._http = httpx.AsyncClient(
            **access.httpx_options,
            timeout=httpx.Timeout(timeouts.idle, connect=timeouts.connect),
            # No limit, or probes that wait in the engine's queue would hold up the health check.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=3),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def models(self) -> dict[str, Card]:
        """By name. This is also the health check."""
        await self._request("/health", None, timeout=_HEALTH_TIMEOUT)
        cards = (await self.call("/v1/models", None, _Cards, timeout=_HEALTH_TIMEOUT)).data
        if not cards:
            raise ProbeError("/v1/models lists no model")
        try:
            return {msgspec.convert(card, _Card).id: card for card in cards}
        except msgspec.ValidationError:
            raise _malformed("/v1/models") from None

    async def completion(self, model: str, tokens: int, fields: Mapping[str, Any]) -> Completion:
        body = {"model": model, "prompt": fresh_prompt(), "max_tokens": tokens, "ignore_eos": True}
        body |= {"return_token_ids": True, "priority": _FIRST_IN_LINE, **fields}
        reply = await self.call("/v1/completions", body, Completion)
        if not all(
            each.tokens and ("logprobs" not in body or len(each.steps) == len(each.tokens)) for each in reply.choices
        ):
            raise ProbeError("/v1/completions returns no token ids or log-probabilities; is this vLLM 0.30 or later?")
        return reply

    async def complete(self, model: str, tokens: int, fields: Mapping[str, Any]) -> Choice:
        return (await self.completion(model, tokens, fields)).choices[0]

    async def unread(self, model: str, fields: Mapping[str, Any], headers: Mapping[str, str]) -> bytes:
        """A completion of one token."""
        body = {"model": model, "prompt": fresh_prompt(), "max_tokens": 1, "priority": _FIRST_IN_LINE, **fields}
        return await self._request("/v1/completions", body, headers=headers)

    async def call(self, path: str, body: Mapping[str, Any] | None, shape: type[Shape], **options: Any) -> Shape:
        try:
            return msgspec.json.decode(await self._request(path, body, **options), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise _malformed(path) from None

    async def _request(self, path: str, body: Mapping[str, Any] | None, **options: Any) -> bytes:
        try:
            response = await self._http.request("POST" if body else "GET", path, json=body, **options)
        except httpx.HTTPError as error:
            cause = "its TLS certificate is not trusted" if "CERTIFICATE" in str(error) else type(error).__name__
            raise (SilenceError if isinstance(error, httpx.ReadTimeout) else ProbeError)(
                f"no answer ({cause})"
            ) from None
        if response.status_code != 200:
            raise RefusalError(path, response)
        return response.content


def _malformed(path: str) -> ProbeError:
    return ProbeError(f"{path} did not answer in vLLM's format")
