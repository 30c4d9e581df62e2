"""Find out what a backend really does, by having it generate a few tokens."""

import asyncio
import math
import random
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import httpx
import msgspec
import numpy as np
from scipy import special

from dandyroll_engine import trail
from dandyroll_engine.arrays import Ints
from dandyroll_engine.carrier.p_values import text_test
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.prf import text_words, uniforms
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.schemes import scheme_of
from dandyroll_engine.watermark import STOCK_SCHEMES, XARG, Dedup, Watermark
from dandyroll_gateway.vllm.access import Access
from dandyroll_gateway.wire.tokens import NO_VALUE
from dandyroll_policies.settings import SamplingDefaults, Timeouts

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

    async def complete(self, model: str, tokens: int, fields: Mapping[str, Any]) -> Sample:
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


Known = dict[str, float]

_FEW_TOKENS, _SOME_TOKENS, _MANY_TOKENS = 2, 32, 128
_CHOICES = 4
# A looser cut than these takes too little from the distribution to matter.
_LOOSEST_TOP_K, _LOOSEST_MIN_P = 500, 0.005


class Told(msgspec.Struct):
    """What the engine says of them. None where it does not."""

    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    @property
    def known(self) -> Known:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


class _Rendered(msgspec.Struct):
    sampling_params: Told


async def learn_defaults(client: ProbeClient, model: str, known: Known, *, raw: bool) -> tuple[Sampling, list[str]]:
    """The defaults, and the request fields whose default raw log-probabilities hide from the estimate of entropy."""
    known = await _rendered(client, model) | known
    if "temperature" not in known and await _is_greedy(client, model, {"top_k": 0, "top_p": 1}):
        known["temperature"] = 0
    if "top_k" not in known and await _is_greedy(client, model, {"temperature": 2.0, "top_p": 1.0, "min_p": 0.0}):
        known["top_k"] = 1
    unseen = []
    if raw:
        known |= await _measured(client, model, known)
        unseen = [name for name in Sampling._fields if name not in known] + await _penalties(client, model, known)
    settings: dict[str, Any] = {name: known[name] for name in Sampling._fields if name in known}
    return Sampling(**settings | {"top_k": max(settings.get("top_k", 0), 0)}), unseen


async def _rendered(client: ProbeClient, model: str) -> Known:
    """An engine started with --enable-scale-out tells them all."""
    try:
        body = {"model": model, "prompt": fresh_prompt()}
        (rendered,) = await client.call("/v1/completions/render", body, tuple[_Rendered])
    except RefusalError as error:
        if not error.lasting:
            raise
        return {}
    return Sampling()._asdict() | NO_PENALTY | rendered.sampling_params.known


async def _measured(client: ProbeClient, model: str, known: Known) -> Known:
    """Top-k and min-p, from how far into the tail the model's samples reach when nothing else holds them back."""
    measures = {name: measure for name, measure in (("top_k", _top_k), ("min_p", _min_p)) if name not in known}
    values = await asyncio.gather(*(measure(client, model) for measure in measures.values()))
    return {name: value for name, value in zip(measures, values, strict=True) if value is not None}


async def _top_k(client: ProbeClient, model: str) -> int | None:
    async def lowest_rank(choices: int, tokens: int, top_k: int | None) -> int:
        fields = FREE | NO_PENALTY | {"top_k": top_k, "n": choices, "watermarking": False}
        ranks = []
        for choice in (await client.completion(model, tokens, fields)).choices:
            # Only a prompt's tokens come with their ranks.
            again = {"prompt": (choice.prompt_token_ids or []) + choice.tokens, "prompt_logprobs": 0}
            rows = ((await client.complete(model, 1, again)).prompt_logprobs or [])[-len(choice.tokens) :]
            ranks += [row[token].rank for token, row in zip(choice.tokens, rows, strict=False) if row and token in row]
        return max(ranks, default=0)

    try:
        if await lowest_rank(1, 4 * _FEW_TOKENS, None) > _LOOSEST_TOP_K:
            return 0
        if not (rank := await lowest_rank(_CHOICES, _MANY_TOKENS // _CHOICES, None)):
            return None
        if (
            rank > _LOOSEST_TOP_K or await lowest_rank(1, _SOME_TOKENS, 0) < 2 * rank
        ):  # then it is the model's own doing
            return 0
    except RefusalError as error:
        if not error.lasting:
            raise
        return None
    return round(roundest(rank * 0.94, rank * 1.06))


async def _min_p(client: ProbeClient, model: str) -> float:
    async def least_share(choices: int, tokens: int, min_p: float | None) -> float:
        """Of a sampled token's probability in the likeliest's."""
        fields = FREE | NO_PENALTY | {"min_p": min_p, "n": choices, "logprobs": 1, "watermarking": False}
        steps = [step for choice in (await client.completion(model, tokens, fields)).choices for step in choice.steps]
        return math.exp(min(0.0, *(own - max(others.values()) for own, others in steps)) / FREE["temperature"])

    if await least_share(1, 4 * _FEW_TOKENS, None) < _LOOSEST_MIN_P:
        return 0
    share = await least_share(_CHOICES, _MANY_TOKENS // _CHOICES, None)
    if share < _LOOSEST_MIN_P or await least_share(1, _SOME_TOKENS, 0) > share / 2:
        return 0
    return roundest(share * 0.85, share * 1.001)


def roundest(low: float, high: float) -> float:
    """The number in this range that a person would most likely have written."""
    steps = (lead * 10.0**power for power in range(3, -9, -1) for lead in (5, 1))
    return next(round(found, 9) for step in steps if (found := math.floor(high / step) * step) >= low)


async def _penalties(client: ProbeClient, model: str, known: Known) -> list[str]:
    """Those that the model may set."""
    if NO_PENALTY.keys() <= known.keys():
        return [name for name, neutral in NO_PENALTY.items() if known[name] != neutral]
    # At temperature 0, only a penalty can put another token before the likeliest.
    if await _all_likeliest(client, model, _SOME_TOKENS, {"temperature": 0}):
        return []
    return [name for name, neutral in NO_PENALTY.items() if known.get(name) != neutral]


async def _is_greedy(client: ProbeClient, model: str, settings: Known) -> bool:
    """A low temperature can pass for greedy over a few dozen tokens."""
    for count in (_FEW_TOKENS, _SOME_TOKENS, _MANY_TOKENS):
        if not await _all_likeliest(client, model, count, NO_PENALTY | settings):
            return False
    return True


async def _all_likeliest(client: ProbeClient, model: str, count: int, settings: Known) -> bool:
    choice = await client.complete(model, count, settings | {"logprobs": 1})
    return all(own >= max(others.values()) for own, others in choice.steps)


# What the gateway adds to a Responses request. It can do without the first kind, at a loss to the record.
_AUDIT_FIELDS = {
    "enable_response_messages": True,
    "include_reasoning": True,
    "top_logprobs": 0,
    "include": ["message.output_text.logprobs"],
}
_POLICY_FIELDS = {"watermarking": False, "vllm_xargs": None, "cache_salt": "probe"}


class Traits(NamedTuple):
    logprobs_mode: str
    defaults: Sampling
    fingerprint: str | None
    unseen_defaults: tuple[str, ...]
    """Request fields whose default we could not learn, and which raw log-probabilities do not show."""
    responses_refuses: frozenset[str] = frozenset()
    """Fields of ours that its Responses API answers with a 400, as vLLM's Rust front end does."""
    takes_min_p: bool = True
    """Before 0.36, vLLM refuses it under speculative decoding."""
    has_side_channel: bool = False
    """It has the plugin's middleware, and nothing on the way drops the trail."""


async def learn_traits(client: ProbeClient, model: str, declared: SamplingDefaults) -> Traits:
    (mode, fingerprint), (echoed, refused), takes_min_p, trailed = await asyncio.gather(
        _logprobs_mode(client, model),
        _responses(client, model),
        _takes_min_p(client, model),
        has_side_channel(client, model),
    )
    known = echoed | declared.model_dump(exclude_none=True)
    defaults, unseen = await learn_defaults(client, model, known, raw=mode == "raw_logprobs")
    return Traits(mode, defaults, fingerprint, tuple(unseen), refused, takes_min_p, trailed)


async def _logprobs_mode(client: ProbeClient, model: str) -> tuple[str, str | None]:
    for alternatives in (ALTERNATIVES, 1):
        try:
            reply = await client.completion(model, 1, FREE | {"top_k": 1, "logprobs": alternatives})
            break
        except RefusalError as error:
            if not error.blames("logprobs"):
                raise
    else:
        raise ProbeError("it refuses to give log-probabilities; start it with --max-logprobs 1 or more")
    own, others = reply.choices[0].steps[0]
    total = sum(math.exp(min(value, 1)) for value in others.values())
    # Processed values leave nothing to the tokens that top_k removed.
    if alternatives < ALTERNATIVES and abs(own) > 1e-6:
        raise ProbeError(
            f"its --max-logprobs is under {ALTERNATIVES}, too few to estimate entropy from raw log-probabilities; "
            "raise it, or use --logprobs-mode processed_logprobs"
        )
    if min(others.values()) <= NO_VALUE or len(others) == 1:
        mode = "processed_logprobs" if abs(total - 1) < 0.01 else "processed_logits"
    else:
        mode = "raw_logprobs" if 1e-6 < total < 1.001 else "raw_logits"
    if mode.endswith("logits"):
        raise ProbeError(f"it reports {mode}, from which no entropy can be read")
    return mode, reply.system_fingerprint


async def has_side_channel(client: ProbeClient, model: str) -> bool:
    for stream in (False, True):
        try:
            reply = await client.unread(model, {"stream": stream}, {trail.HEADER: trail.TOKENS})
        except RefusalError:  # as from a router that expects JSON
            return False
        if trail.COMMENT not in reply:
            return False
    return True


async def _takes_min_p(client: ProbeClient, model: str) -> bool:
    try:
        await client.complete(model, 1, FREE | {"min_p": 0.4})
    except RefusalError as error:
        if not error.blames("min_p"):
            raise
        return False
    return True


async def _responses(client: ProbeClient, model: str) -> tuple[Known, frozenset[str]]:
    """The defaults that the Responses API echoes, and the fields that it refuses."""
    fields: dict[str, Any] = _AUDIT_FIELDS | _POLICY_FIELDS
    while True:
        body = {"model": model, "input": fresh_prompt(), "max_output_tokens": 1, **fields}
        try:
            echoed = await client.call("/v1/responses", body, Told)
        except RefusalError as error:
            if not error.lasting:
                raise
            # gpt-oss refuses log-probabilities under that name.
            blamed = (
                name
                for name in fields
                if error.blames(f'"{name}"') or (name == "include" and error.blames('"logprobs"'))
            )
            if (name := next(blamed, None)) is None:
                return {}, frozenset()  # no such route, or no chat template
            if name in _POLICY_FIELDS:
                raise ProbeError(f"/v1/responses refuses `{name}`, without which no policy can be applied") from None
            del fields[name]
        else:
            return echoed.known, frozenset(_AUDIT_FIELDS.keys() - fields.keys())


Sampler = Callable[[int], Awaitable[Ints]]
"""Has the backend generate this many tokens."""

_QUICK_TOKENS, _THOROUGH_TOKENS, _DECISIVE_TOKENS = 5, 32, 128
_CONVINCING, _REASSURING, _SUGGESTIVE = 1e-6, 1e-4, 0.05


def plugin_test_mark(key_id: str) -> Watermark:
    """A plugin that has a key applies it with any scheme, so use the one that shows soonest."""
    return Watermark(key=key_id, scheme="gumbel", context_width=1)


def sampler(client: ProbeClient, model: str, *, plugin_mark: Watermark | None = None, opt_out: bool = False) -> Sampler:
    fields = {"vllm_xargs": {XARG: plugin_mark.to_json()}} if plugin_mark else {"watermarking": not opt_out}

    async def sample(count: int) -> Ints:
        return np.array((await client.complete(model, count, FREE | fields)).tokens, np.int64)

    return sample


async def bears(sample: Sampler, mark: Watermark, key: int, *, expected: bool = True) -> bool:
    """A sample that only hints at the mark leads to a longer one."""
    if expected and await _sampled_p_value(sample, _QUICK_TOKENS, mark, key) < _CONVINCING:
        return True
    found = await _sampled_p_value(sample, _THOROUGH_TOKENS, mark, key)
    if _CONVINCING <= found < _SUGGESTIVE:
        found = await _sampled_p_value(sample, _DECISIVE_TOKENS, mark, key)
    return found < _CONVINCING


async def still_bears(sample: Sampler, mark: Watermark, key: int) -> bool:
    """For a backend that is in use. It is asked thousands of times a day, so one unlucky sample must not fail it."""
    for scored in (_QUICK_TOKENS, _THOROUGH_TOKENS, _DECISIVE_TOKENS):
        if await _sampled_p_value(sample, scored, mark, key) < _REASSURING:
            return True
    return False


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
"""Longer contexts repeat too seldom."""

_TWO_WORDS = "Tossing a coin: red blue"
_DEDUP_CHOICES, _ROUNDS = 4, 8
_TRUST = 0.7  # allows for drafts, which a stock engine keys in another way
_TO_AGREE, _TO_DIFFER = 4.0, 12.0
"""In nats. It takes more to contradict the config than to bear it out."""

_KEYED: dict[Dedup, tuple[bool, bool]] = {"none": (True, True), "single_turn": (False, True), "all": (False, False)}
"""Whether a context is keyed if it stood earlier in the reply, and if it stood only in the prompt."""


async def applied_dedup(client: ProbeClient, model: str, mark: Watermark, key: int, *, raw: bool) -> Dedup | None:
    """None if the samples do not tell."""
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
