"""Probes: have a backend generate a few tokens, and test them for a mark and a dedup scope."""

import asyncio
import math
import random
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

import aiohttp
import msgspec
import numpy as np
from scipy import special

from dandyroll_engine.arrays import Ints
from dandyroll_engine.carrier.p_values import text_test
from dandyroll_engine.prf import text_words, uniforms
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import STOCK_SCHEMES, XARG, Dedup, Watermark
from dandyroll_gateway.backends.access import Access
from dandyroll_policies.settings import Timeouts

# At this temperature a small model's tokens carry about 8 nats each, so a handful leave no doubt.
# A model that is surer of itself needs longer samples.
FREE = {"temperature": 2.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
NO_PENALTY = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

# The number comes first, so that a router which keeps a prefix with its engine spreads the probes over all engines.
# A repetition penalty applies to the prompt's tokens too, so with these common ones it soon shows.
_PROMPT = "{} Some random words: the, a, and, of, to, in, it, is, was. A story about them: One day,"
FIRST_IN_LINE = -(2**31)  # counts under --scheduling-policy priority, and is ignored otherwise
_HEALTH_TIMEOUT = 15
_CAUSES = {
    aiohttp.ClientConnectorCertificateError: "its TLS certificate is not trusted",
    aiohttp.ClientConnectorError: "ConnectError",
    aiohttp.ConnectionTimeoutError: "ConnectTimeout",
    aiohttp.SocketTimeoutError: "ReadTimeout",
}
_COUNTER_SERIES = (
    r"vllm:generation_tokens_total\{.*\}",
    r'vllm:request_generation_tokens_bucket\{.*le="1\.0".*\}',
    "process_start_time_seconds",
)

Card = dict[str, Any]
Sampler = Callable[[int], Awaitable[Ints]]
"""Has the backend generate this many tokens."""
Shape = TypeVar("Shape")
_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Alternatives = Annotated[dict[str, float], msgspec.Meta(min_length=1)]


class ProbeError(Exception):
    """The probe could not tell. The message quotes nothing that the backend said."""


class SilenceError(ProbeError):
    """The backend took the connection, and did not answer in time."""


class RefusalError(ProbeError):
    """The backend answered with an error status."""

    def __init__(self, path: str, status: int, said: bytes = b"") -> None:
        self.status, self._said = status, said
        hint = "; check api_key_file" if self.status in (401, 403) else ""
        super().__init__(f"{path} answered {self.status}{hint}")

    def blames(self, field: str) -> bool:
        return self.status == 400 and field.encode() in self._said

    @property
    def lasting(self) -> bool:
        """The backend lacks the route or the feature, as opposed to being busy or broken."""
        return self.status in (400, 403, 404, 405, 422, 501)


class Logprobs(msgspec.Struct):
    token_logprobs: list[float] = []
    top_logprobs: list[_Alternatives] = []


class Rank(msgspec.Struct):
    rank: int


class Sample(msgspec.Struct):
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
    choices: Annotated[list[Sample], msgspec.Meta(min_length=1)]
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
    """Sends probes to one backend. Whatever it answers, a result is either well formed or a ProbeError."""

    def __init__(self, access: Access, timeouts: Timeouts) -> None:
        self._url, self._timeouts = access.url, timeouts
        # No limit, or probes that wait in the engine's queue would hold up the health check.
        # No reuse, since a Kubernetes Service picks an engine for each connection.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=access.tls)
        self._http = aiohttp.ClientSession(
            connector=connector, headers=access.headers, cookie_jar=aiohttp.DummyCookieJar()
        )
        self.generated_tokens = 0
        """The tokens of the probes that have not been stored yet, not counting replies of one token."""

    async def close(self) -> None:
        await self._http.close()

    async def models(self) -> dict[str, Card]:
        """Check the backend's health, and return its model cards by name."""
        await self._request("/health", None, timeout=_HEALTH_TIMEOUT)
        cards = (await self.call("/v1/models", None, _Cards, timeout=_HEALTH_TIMEOUT)).data
        if not cards:
            raise ProbeError("/v1/models lists no model")
        try:
            return {msgspec.convert(card, _Card).id: card for card in cards}
        except msgspec.ValidationError:
            raise _malformed("/v1/models") from None

    async def token_counter(self) -> tuple[int, float | None]:
        """Read from /metrics how many tokens the engine has generated, and when it started if it says so.

        Replies of one token are left out, since those are how a detection scores a text.
        """
        text = (await self._request("/metrics", None, timeout=_HEALTH_TIMEOUT)).decode(errors="replace")
        total, single, started = (
            [float(value) for value in re.findall(rf"^{series} (\d+(?:\.\d+)?(?:e\+\d\d?)?)$", text, re.MULTILINE)]
            for series in _COUNTER_SERIES
        )
        if not total:
            raise _malformed("/metrics")
        return int(sum(total) - sum(single)), started[0] if started else None

    async def completion(self, model: str, tokens: int, fields: Mapping[str, Any]) -> Completion:
        body = {"model": model, "prompt": fresh_prompt(), "max_tokens": tokens, "ignore_eos": True}
        body |= {"return_token_ids": True, "priority": FIRST_IN_LINE, **fields}
        reply = await self.call("/v1/completions", body, Completion)
        if not all(
            each.tokens and ("logprobs" not in body or len(each.steps) == len(each.tokens)) for each in reply.choices
        ):
            raise ProbeError("/v1/completions returns no token ids or log-probabilities; is this vLLM 0.30 or later?")
        return reply

    async def complete(self, model: str, tokens: int, fields: Mapping[str, Any]) -> Sample:
        return (await self.completion(model, tokens, fields)).choices[0]

    async def unread(self, model: str, fields: Mapping[str, Any], headers: Mapping[str, str]) -> bytes:
        """Return the raw bytes of a completion of one token."""
        body = {"model": model, "prompt": fresh_prompt(), "max_tokens": 1, "priority": FIRST_IN_LINE, **fields}
        return await self._request("/v1/completions", body, headers=headers)

    async def call(self, path: str, body: Mapping[str, Any] | None, shape: type[Shape], **options: Any) -> Shape:
        try:
            return msgspec.json.decode(await self._request(path, body, **options), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise _malformed(path) from None

    async def _request(
        self, path: str, body: Mapping[str, Any] | None, headers: Mapping[str, str] = {}, timeout: float | None = None
    ) -> bytes:
        limits = aiohttp.ClientTimeout(sock_connect=self._timeouts.connect, sock_read=timeout or self._timeouts.idle)
        try:
            async with self._http.request(
                "POST" if body else "GET",
                self._url + path,
                json=body,
                headers=headers,
                timeout=limits,
                allow_redirects=False,
            ) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            cause = next((name for kind, name in _CAUSES.items() if isinstance(error, kind)), type(error).__name__)
            raise (SilenceError if cause == "ReadTimeout" else ProbeError)(f"no answer ({cause})") from None
        if response.status != 200:
            raise RefusalError(path, response.status, content)
        if body and body.get("max_tokens", 0) > 1:
            self.generated_tokens += body["max_tokens"] * body.get("n", 1)
        return content


def _malformed(path: str) -> ProbeError:
    return ProbeError(f"{path} did not answer in vLLM's format")


SAMPLE_LENGTHS = _QUICK_TOKENS, _, _THOROUGH_TOKENS, _DECISIVE_TOKENS = 5, 12, 32, 128
"""In scored tokens. A sample that leaves doubt is followed by a longer one."""
_CONVINCING, _REASSURING, _PLAUSIBLE, _SUGGESTIVE = 1e-6, 1e-4, 0.02, 0.05
_SAMPLES_AT_ONCE = 20


def plugin_test_mark(key_id: str) -> Watermark:
    """The mark with which to probe a plugin. It applies a key with any scheme, and this one shows soonest."""
    return Watermark(key=key_id, scheme="gumbel", context_width=1)


def sampler(client: ProbeClient, model: str, *, plugin_mark: Watermark | None = None, opt_out: bool = False) -> Sampler:
    fields = {"vllm_xargs": {XARG: plugin_mark.to_json()}} if plugin_mark else {"watermarking": not opt_out}

    async def sample(count: int) -> Ints:
        return np.array((await client.complete(model, count, FREE | fields)).tokens, np.int64)

    return sample


async def bears(sample: Sampler, mark: Watermark, key: int, *, expected: bool = True) -> bool:
    """Whether one sample proves the mark. A sample that only hints at it leads to a longer one."""
    if expected and await _sampled_p_value(sample, _QUICK_TOKENS, mark, key) < _CONVINCING:
        return True
    found = await _sampled_p_value(sample, _THOROUGH_TOKENS, mark, key)
    if _CONVINCING <= found < _SUGGESTIVE:
        found = await _sampled_p_value(sample, _DECISIVE_TOKENS, mark, key)
    return found < _CONVINCING


async def still_bears(
    sample: Sampler, mark: Watermark, key: int, first: int = 1, later: int = 1, shortest: int = _QUICK_TOKENS
) -> int:
    """Return the length at which every sample shows the mark, or 0 if there is none.

    Each sample may come from another engine, so one good sample does not outweigh a bad one. But a short sample can
    lack the mark by chance. So `first` samples are drawn, and after any bad one `later` samples of the next length.
    """
    count = first
    for scored in SAMPLE_LENGTHS[SAMPLE_LENGTHS.index(shortest) :]:
        found: list[float] = []
        for start in range(0, count, _SAMPLES_AT_ONCE):
            found += await _sampled_p_values(sample, min(_SAMPLES_AT_ONCE, count - start), scored, mark, key)
            if max(found) >= _PLAUSIBLE:
                break
        if max(found) < _PLAUSIBLE and min(found) < _REASSURING:
            return scored
        count = later
    return 0


async def identify(sample: Sampler, declared: Watermark, keys: Mapping[str, int]) -> Watermark | None:
    """The mark that a stock backend applies, if it uses one of these keys."""
    tokens = await sample(declared.context_width + _DECISIVE_TOKENS)
    guesses = (
        Watermark.model_validate({"key": name, "scheme": scheme, "context_width": width, "dedup": declared.dedup})
        for name in keys
        for scheme in STOCK_SCHEMES
        for width in range(1, 17)
    )
    return next((guess for guess in guesses if _p_value(tokens, guess, keys[guess.key]) < _CONVINCING**2), None)


async def _sampled_p_values(sample: Sampler, count: int, scored: int, mark: Watermark, key: int) -> list[float]:
    """Draw samples at once. Fewer than half may fail, since an engine that gives errors serves no unmarked text."""
    drawn = (_sampled_p_value(sample, scored, mark, key) for _ in range(count))
    results = await asyncio.gather(*drawn, return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException)]
    for error in errors:
        refuses_key = isinstance(error, RefusalError) and error.status == 400
        if refuses_key or 2 * len(errors) >= count or not isinstance(error, ProbeError):
            raise error
    return [result for result in results if not isinstance(result, BaseException)]


async def _sampled_p_value(sample: Sampler, scored: int, mark: Watermark, key: int) -> float:
    return _p_value(await sample(mark.context_width + scored), mark, key)


def _p_value(tokens: Ints, mark: Watermark, key: int) -> float:
    return text_test(tokens, scheme_of(mark), key, mark.context_width).p_value


# Which dedup scope a stock engine applies.
#
# The engine is allowed two tokens, so contexts soon repeat, and the prompt is made of the same two. With the key and
# both probabilities we know which token a keyed draw takes. That gives a likelihood ratio of keyed against unkeyed for
# the contexts that stood earlier in the reply, and another for those that stood only in the prompt.

WIDEST = 8
"""The widest context whose dedup scope can be probed. Wider ones repeat too seldom."""
_TWO_WORDS = "Tossing a coin: red blue"
_DEDUP_CHOICES, _ROUNDS = 4, 8
_TRUST = 0.7  # allows for drafts, which a stock engine keys in another way
_TO_AGREE, _TO_DIFFER = 4.0, 12.0
"""In nats. It takes more to contradict the config than to bear it out."""
_KEYED: dict[Dedup, tuple[bool, bool]] = {"none": (True, True), "single_turn": (False, True), "all": (False, False)}
"""Whether a context is keyed if it stood earlier in the reply, and if it stood only in the prompt."""


async def applied_dedup(client: ProbeClient, model: str, mark: Watermark, key: int, *, raw: bool) -> Dedup | None:
    """Return the dedup scope that a stock engine applies, or None if the samples do not tell."""
    if mark.context_width > WIDEST:
        return None
    pair = ((await client.complete(model, 1, {"prompt": _TWO_WORDS})).prompt_token_ids or [])[-2:]
    if len(set(pair)) != 2:
        return None
    contexts, ratios = 2**mark.context_width, np.zeros(2)
    fields = FREE | NO_PENALTY | {"allowed_token_ids": pair, "n": _DEDUP_CHOICES, "watermarking": True}
    fields |= {"logprobs": 0} | ({"logprob_token_ids": pair, "return_tokens_as_token_ids": True} if raw else {})
    for _ in range(_ROUNDS):
        prompt = random.choices(pair, k=min(32 + 4 * contexts, 512))
        try:
            reply = await client.completion(
                model, mark.context_width + 4 * math.isqrt(contexts), fields | {"prompt": prompt}
            )
        except RefusalError as error:
            if not error.lasting:
                raise
            return None
        for choice in reply.choices:
            for in_prompt_only, log_ratio in _log_ratios(pair, prompt, choice, mark, key, raw):
                ratios[int(in_prompt_only)] += log_ratio
        if found := _verdict(ratios.tolist(), mark.dedup):
            return found
    return None


def _log_ratios(
    pair: list[int], prompt: list[int], choice: Sample, mark: Watermark, key: int, raw: bool
) -> Iterator[tuple[bool, float]]:
    """For each position whose context is not new: whether it stood only in the prompt, and the evidence."""
    width, tokens, subkeys = mark.context_width, choice.tokens, scheme_of(mark).subkeys(key)
    shares = np.array([1 - mark.alpha, mark.alpha] if len(subkeys) == 2 else [1.0])
    in_prompt, in_reply = {tuple(prompt[end - width : end]) for end in range(width, len(prompt))}, set()
    for end, (logprob, others) in list(enumerate(choice.steps))[width:]:
        context, rival = tuple(tokens[end - width : end]), sum(pair) - tokens[end]
        repeated = context in in_reply
        in_reply.add(context)
        if rival not in pair or not (repeated or context in in_prompt):
            continue
        if not raw:
            chance = math.exp(min(logprob, 0))
        elif (rival_logprob := others.get(f"token_id:{rival}")) is not None:
            chance = special.expit((logprob - rival_logprob) / FREE["temperature"])
        else:
            continue
        own, other = (
            uniforms(text_words(subkeys, np.array([*context, token]), width))[:, -1] for token in (tokens[end], rival)
        )
        wins = np.log(own) * (1 - chance) >= np.log(other) * chance  # the Gumbel draw, among two
        yield not repeated, math.log(1 - _TRUST + _TRUST * (shares @ wins) / max(chance, 1e-3))


def _verdict(ratios: list[float], declared: Dedup) -> Dedup | None:
    def shown(scope: Dedup, margin: float) -> bool:
        return all((ratio if keyed else -ratio) >= margin for ratio, keyed in zip(ratios, _KEYED[scope], strict=True))

    if shown(declared, _TO_AGREE):
        return declared
    contradicted = any(
        (-ratio if keyed else ratio) >= _TO_DIFFER for ratio, keyed in zip(ratios, _KEYED[declared], strict=True)
    )
    return next((scope for scope in _KEYED if shown(scope, 0)), None) if contradicted else None
