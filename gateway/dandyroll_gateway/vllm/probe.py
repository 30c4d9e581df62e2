"""Find out what a backend really does, by having it generate a few tokens."""

import asyncio
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx
import numpy as np

from dandyroll_engine.arrays import Ints
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.carrier.text_test import text_test
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import STOCK_SCHEMES, XARG, Watermark
from dandyroll_gateway.vllm.access import Access
from dandyroll_gateway.wire.track import NO_VALUE
from dandyroll_policies.settings import BackendSettings, Timeouts

# At this temperature a small model's tokens carry about 8 nats each, so a handful leave no doubt.
# A model that is surer of itself needs the longer samples.
_FREE = {"temperature": 2.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
_QUICK_TOKENS, _THOROUGH_TOKENS, _DECISIVE_TOKENS = 5, 32, 128
_CONVINCING, _SUGGESTIVE = 1e-6, 0.05
_NO_PENALTY = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# A repetition penalty applies to the prompt's tokens too, so with these common ones it soon shows.
_PROMPT = "Some random words, list {}: the, a, and, of, to, in, it, is, was. A story about them: One day,"


Card = dict[str, Any]


class ProbeError(Exception):
    """The probe could not tell. The message quotes nothing that the backend said."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Traits(NamedTuple):
    logprobs_mode: str
    defaults: Sampling
    fingerprint: str | None
    unseen_defaults: tuple[str, ...]
    """Request fields whose default we could not learn, and which raw log-probabilities do not show."""


def probe_client(access: Access, timeouts: Timeouts) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        **access.httpx_options,
        timeout=httpx.Timeout(timeouts.idle, connect=timeouts.connect),
        limits=httpx.Limits(max_connections=16, keepalive_expiry=3),
    )


@dataclass(frozen=True)
class Prober:
    client: httpx.AsyncClient
    backend: BackendSettings

    async def models(self) -> dict[str, Card]:
        """By name. This is also the health check."""
        await self._call("/health", timeout=15)
        try:
            cards = {card["id"]: card for card in (await self._call("/v1/models", timeout=15))["data"]}
        except (KeyError, TypeError):
            raise ProbeError("/v1/models is not in OpenAI's format") from None
        if not cards:
            raise ProbeError("/v1/models lists no model")
        return cards

    async def traits(self, model: str) -> Traits:
        (mode, fingerprint), echoed, top_k = await asyncio.gather(
            self._logprobs_mode(model), self._echoed_defaults(model), self._default_top_k(model)
        )
        known = echoed | self.backend.defaults.model_dump(exclude_none=True)
        unseen: list[str] = []
        if mode == "raw_logprobs":
            if "temperature" not in known:
                unseen.append("temperature")
            # At temperature 0, only a penalty can put another token before the likeliest.
            if not await self._all_likeliest(model, _THOROUGH_TOKENS, {"temperature": 0}):
                unseen += _NO_PENALTY.keys()
        return Traits(mode, Sampling(top_k=top_k)._replace(**known), fingerprint, tuple(unseen))

    async def applies(
        self, model: str, mark: Watermark, key: int, *, opt_out: bool = False, doubted: bool = False
    ) -> bool:
        """Whether the backend's text bears this mark. A sample that only hints at it leads to a longer one."""

        async def p_value(scored: int) -> float:
            return _p_value(await self.sample(model, mark, scored, opt_out=opt_out), mark, key)

        if not (doubted or opt_out) and await p_value(_QUICK_TOKENS) < _CONVINCING:
            return True
        found = await p_value(_THOROUGH_TOKENS)
        if _CONVINCING <= found < _SUGGESTIVE:
            found = await p_value(_DECISIVE_TOKENS)
        return found < _CONVINCING

    async def identify(self, model: str, mark: Watermark, keys: Mapping[str, int]) -> Watermark | None:
        """The mark that a stock backend applies, if it uses one of these keys."""
        tokens = await self.sample(model, mark, _DECISIVE_TOKENS)
        guesses = (
            Watermark.model_validate({"key": name, "scheme": scheme, "context_width": width, "dedup": mark.dedup})
            for name in keys
            for scheme in STOCK_SCHEMES
            for width in range(1, 17)
        )
        return next((guess for guess in guesses if _p_value(tokens, guess, keys[guess.key]) < _CONVINCING**2), None)

    async def sample(self, model: str, mark: Watermark, scored: int, *, opt_out: bool = False) -> Ints:
        fields = {"vllm_xargs": {XARG: mark.to_json()}} if self.backend.plugin else {"watermarking": not opt_out}
        choice = await self._complete(model, mark.context_width + scored, _FREE | fields)
        return np.array(choice["token_ids"], np.int64)

    async def _logprobs_mode(self, model: str) -> tuple[str, str | None]:
        choice = await self._complete(model, 1, _FREE | {"top_k": 1, "logprobs": ALTERNATIVES})
        values = list(choice["logprobs"]["top_logprobs"][0].values())
        total = sum(math.exp(min(value, 1)) for value in values)
        # Processed values leave nothing to the tokens that top_k removed.
        if min(values) <= NO_VALUE or len(values) == 1:
            mode = "processed_logprobs" if abs(total - 1) < 0.01 else "processed_logits"
        else:
            mode = "raw_logprobs" if 1e-6 < total < 1.001 else "raw_logits"
        return mode, choice["fingerprint"]

    async def _echoed_defaults(self, model: str) -> dict[str, Any]:
        """Only the Responses API tells what a model's own settings are."""
        try:
            reply = await self._call(
                "/v1/responses", {"model": model, "input": _PROMPT.format(0), "max_output_tokens": 1}
            )
        except ProbeError as error:
            if error.status not in (400, 404, 405, 501):  # no such route, or no chat template
                raise
            return {"temperature": 0} if await self._is_greedy(model, {"top_k": 0, "top_p": 1}) else {}
        return {name: reply[name] for name in ("temperature", "top_p") if reply.get(name) is not None}

    async def _default_top_k(self, model: str) -> int:
        return int(await self._is_greedy(model, {"temperature": 2.0, "top_p": 1.0}))

    async def _is_greedy(self, model: str, settings: dict[str, float]) -> bool:
        """A low temperature can pass for greedy over a few dozen tokens."""
        for count in (2, _THOROUGH_TOKENS, _DECISIVE_TOKENS):
            if not await self._all_likeliest(model, count, _NO_PENALTY | settings):
                return False
        return True

    async def _all_likeliest(self, model: str, count: int, settings: dict[str, float]) -> bool:
        logprobs = (await self._complete(model, count, settings | {"logprobs": 1}))["logprobs"]
        pairs = zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
        return all(own >= max(others.values()) for own, others in pairs)

    async def _complete(self, model: str, tokens: int, fields: Mapping[str, Any]) -> dict[str, Any]:
        prompt = _PROMPT.format(secrets.randbelow(10**6))
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
        reply = await self._call("/v1/completions", body | dict(fields))
        choice = (reply.get("choices") or [{}])[0]
        if not choice.get("token_ids") or ("logprobs" in fields and not choice.get("logprobs")):
            raise ProbeError("/v1/completions returns no token ids or log-probabilities; is this vLLM 0.30 or later?")
        return dict(choice, fingerprint=reply.get("system_fingerprint"))

    async def _call(self, path: str, body: dict[str, Any] | None = None, **options: Any) -> Any:
        try:
            response = await self.client.request("POST" if body else "GET", path, json=body, **options)
            if response.status_code != 200:
                hint = "; check api_key_file" if response.status_code in (401, 403) else ""
                raise ProbeError(f"{path} answered {response.status_code}{hint}", response.status_code)
            return response.json() if path != "/health" else None
        except httpx.HTTPError as error:
            cause = "its TLS certificate is not trusted" if "CERTIFICATE" in str(error) else type(error).__name__
            raise ProbeError(f"no answer ({cause})") from None
        except ValueError:
            raise ProbeError(f"{path} did not answer in JSON") from None


def _p_value(tokens: Ints, mark: Watermark, key: int) -> float:
    return text_test(tokens, scheme_of(mark), key, mark.context_width).p_value


def plugin_test_mark(key_id: str) -> Watermark:
    """A plugin that has a key applies it with any scheme, so use the one that shows soonest."""
    return Watermark(key=key_id, scheme="gumbel", context_width=1)
