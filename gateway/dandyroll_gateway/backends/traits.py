"""Learn what the gateway must know of a backend: its logprobs mode, sampling defaults, fields and chat template."""

import asyncio
import math
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec

from dandyroll_engine import side_channel
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.apis.request import ChatTemplate
from dandyroll_gateway.backends.client import (
    FIRST_IN_LINE,
    FREE,
    NO_PENALTY,
    ProbeClient,
    ProbeError,
    RefusalError,
    UnsupportedError,
    fresh_prompt,
)
from dandyroll_gateway.wire.tokens import NO_VALUE
from dandyroll_policies.settings import SamplingDefaults

Defaults = dict[str, Any]
"""The sampling defaults that are known so far, by request field."""

_FEW_TOKENS, _SOME_TOKENS, _MANY_TOKENS = 8, 32, 128
_CHOICES = 4
_EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")
# A looser cut than these takes too little from the distribution to matter.
_LOOSEST_TOP_K, _LOOSEST_MIN_P = 500, 0.005
# What the gateway adds to a Responses request. It can do without the first kind, at a loss to the record.
_CAPTURE_FIELDS = {
    "enable_response_messages": True,
    "include_reasoning": True,
    "top_logprobs": 0,
    "include": ["message.output_text.logprobs"],
}
_POLICY_FIELDS = {"watermarking": False, "vllm_xargs": None, "cache_salt": "probe"}


class Traits(NamedTuple):
    """How a backend behaves, apart from its mark."""

    logprobs_mode: str
    fingerprint: str | None
    defaults: Sampling
    unseen_defaults: tuple[str, ...]
    """Request fields whose default we could not learn, and which raw log-probabilities do not show."""
    responses_refuses: frozenset[str]
    """Fields of ours that its Responses API answers with a 400, as vLLM's Rust front end does."""
    takes_min_p: bool
    """False for vLLM before 0.36 under speculative decoding."""
    side_channel: bool
    """Whether it has the plugin's side channel, and nothing on the way drops it."""
    chat_template: ChatTemplate


class _StatedDefaults(msgspec.Struct, omit_defaults=True):
    """The sampling defaults that an engine states. None where it does not."""

    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class _Rendered(msgspec.Struct):
    sampling_params: _StatedDefaults


class _ChatReply(msgspec.Struct):
    """A chat completion or a message, as far as it shows the prompt."""

    prompt_token_ids: list[int] | None = None
    usage: dict[str, Any] = {}


async def learn_traits(client: ProbeClient, declared: SamplingDefaults) -> Traits:
    (mode, fingerprint), (echoed, refused), takes_min_p, side_channel, template = await asyncio.gather(
        _logprobs_mode(client),
        _try_responses(client),
        _takes_min_p(client),
        has_side_channel(client),
        learn_chat_template(client),
    )
    known = await _rendered_defaults(client) | echoed | declared.model_dump(exclude_none=True)
    defaults, unseen = await _measure_defaults(client, known, raw=mode == "raw_logprobs")
    return Traits(mode, fingerprint, defaults, tuple(unseen), refused, takes_min_p, side_channel, template)


async def _logprobs_mode(client: ProbeClient) -> tuple[str, str | None]:
    """Return the logprobs mode and the system fingerprint. Raises if no entropy could be read in that mode."""
    for alternatives in (ALTERNATIVES, 1):
        try:
            reply = await client.complete(1, FREE | {"top_k": 1, "logprobs": alternatives})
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


async def has_side_channel(client: ProbeClient) -> bool:
    for stream in (False, True):
        body = {"prompt": fresh_prompt(), "max_tokens": 1, "stream": stream, **FIRST_IN_LINE}
        try:
            reply = await client.request("/v1/completions", body, {side_channel.HEADER: side_channel.TOKENS})
        except RefusalError:  # as from a router that expects JSON
            return False
        if side_channel.COMMENT not in reply:
            return False
    return True


async def _takes_min_p(client: ProbeClient) -> bool:
    try:
        await client.complete(1, FREE | {"min_p": 0.4})
    except RefusalError as error:
        if not error.blames("min_p"):
            raise
        return False
    return True


async def _try_responses(client: ProbeClient) -> tuple[Defaults, frozenset[str]]:
    """Return the defaults that the Responses API echoes, and the fields of ours that it refuses."""
    fields: dict[str, Any] = _CAPTURE_FIELDS | _POLICY_FIELDS
    while True:
        body = {"input": fresh_prompt(), "max_output_tokens": 1, **fields}
        try:
            echoed = await client.call("/v1/responses", body, _StatedDefaults)
            return msgspec.to_builtins(echoed), frozenset(_CAPTURE_FIELDS.keys() - fields.keys())
        except UnsupportedError as error:
            blamed = [name for name in fields if error.blames(f'"{name}"')]
            if "include" in fields and error.blames('"logprobs"'):  # gpt-oss refuses it under that name
                blamed.append("include")
        if not blamed:
            return {}, frozenset()  # no such route, or no chat template
        if blamed[0] in _POLICY_FIELDS:
            raise ProbeError(f"/v1/responses refuses `{blamed[0]}`, without which no policy can be applied")
        del fields[blamed[0]]


async def learn_chat_template(client: ProbeClient) -> ChatTemplate:
    """Compare the prompts of vLLM's own Messages route with those of chat requests, to see how it adapts them."""

    async def send(path: str, turns: list[tuple[str, str]], fields: dict[str, Any]) -> _ChatReply:
        messages = [{"role": role, "content": text} for role, text in turns]
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True, **FIRST_IN_LINE, **fields}
        try:
            return await client.call(path, body, _ChatReply)
        except RefusalError as error:
            if not (isinstance(error, UnsupportedError) or error.status == 500):  # a template's exception can be a 500
                raise
            return _ChatReply()

    async def chat_prompt(turns: list[tuple[str, str]], **fields: Any) -> list[int]:
        return (await send("/v1/chat/completions", turns, fields)).prompt_token_ids or []

    async def messages_length(turns: list[tuple[str, str]], **fields: Any) -> int:
        usage = (await send("/v1/messages", turns, fields)).usage
        return sum(count or 0 for name, count in usage.items() if name.endswith("input_tokens"))

    ask, answer, lead, reminder = ("user", "Hi"), ("assistant", "Hello"), "Be kind.", " Be brief."
    inline = [("system", lead), ask, answer, ("system", reminder), ask]
    length, merged, none, low = await asyncio.gather(
        messages_length(inline),
        chat_prompt([("system", lead + reminder), ask, answer, ask]),
        chat_prompt([ask], reasoning_effort="none"),
        chat_prompt([ask], reasoning_effort="low"),
    )
    # A system turn of its own takes more tokens. Without the route, only a refusal shows that it must be merged.
    system_first = bool(merged) and (length <= len(merged) if length else not await chat_prompt(inline))
    if none == low:
        return ChatTemplate(system_first, "low" if low else "none")

    length, higher = await asyncio.gather(
        messages_length([ask], thinking={"type": "disabled"}),
        asyncio.gather(*(chat_prompt([ask], reasoning_effort=each) for each in _EFFORTS[2:])),
    )
    # vLLM takes `low` if `none` is refused or reads as a real effort, unless its operator has named another.
    prompts = dict(zip(_EFFORTS, (none, low, *higher), strict=True))
    usual = "low" if not none or none in higher else "none"
    effort = next((each for each in (usual, *prompts) if 0 < len(prompts[each]) == length), usual)
    return ChatTemplate(system_first, effort)


async def _rendered_defaults(client: ProbeClient) -> Defaults:
    """Return all defaults if the engine was started with --enable-scale-out, and otherwise none."""
    with suppress(UnsupportedError):
        (rendered,) = await client.call("/v1/completions/render", {"prompt": fresh_prompt()}, tuple[_Rendered])
        return {**Sampling()._asdict(), **NO_PENALTY, **msgspec.to_builtins(rendered.sampling_params)}
    return {}


async def _measure_defaults(client: ProbeClient, known: Defaults, *, raw: bool) -> tuple[Sampling, list[str]]:
    """Measure the defaults that were not stated. Also return the fields that would skew an estimate of entropy."""
    if "temperature" not in known and await _is_greedy(client, {"top_k": 0, "top_p": 1}):
        known["temperature"] = 0
    if "top_k" not in known and await _is_greedy(client, {"temperature": 2.0, "top_p": 1.0, "min_p": 0.0}):
        known["top_k"] = 1
    unseen = []
    if raw:
        measures = {name: measure for name, measure in (("top_k", _top_k), ("min_p", _min_p)) if name not in known}
        values = await asyncio.gather(*(measure(client) for measure in measures.values()))
        known |= {name: value for name, value in zip(measures, values, strict=True) if value is not None}
        unseen = [name for name in Sampling._fields if name not in known]
        # At temperature 0, only a penalty can put another token before the likeliest.
        if NO_PENALTY.keys() <= known.keys() or not await _all_likeliest(client, _SOME_TOKENS, {"temperature": 0}):
            unseen += [name for name, neutral in NO_PENALTY.items() if known.get(name) != neutral]
    defaults = Sampling(**{name: known[name] for name in Sampling._fields if name in known})
    return defaults._replace(top_k=max(defaults.top_k, 0)), unseen


async def _top_k(client: ProbeClient) -> int | None:
    """Measure the default top-k, by how far into the tail the samples reach when nothing else holds them back."""

    async def worst_rank(choices: int, tokens: int, top_k: int | None = None) -> int:
        fields = FREE | NO_PENALTY | {"top_k": top_k, "n": choices, "watermarking": False}
        ranks = []
        for choice in (await client.complete(tokens // choices, fields)).choices:
            # Only a prompt's tokens come with their ranks.
            again = {"prompt": (choice.prompt_token_ids or []) + choice.tokens, "prompt_logprobs": 0}
            rows = ((await client.sample(1, again)).prompt_logprobs or [])[-len(choice.tokens) :]
            ranks += [row[token].rank for token, row in zip(choice.tokens, rows, strict=False) if row and token in row]
        return max(filter(None, ranks), default=0)

    with suppress(UnsupportedError):
        if await worst_rank(1, _FEW_TOKENS) > _LOOSEST_TOP_K:
            return 0
        if rank := await worst_rank(_CHOICES, _MANY_TOKENS):
            # If the samples reach no further with top-k switched off, the cut is the model's own.
            is_cut = rank <= _LOOSEST_TOP_K and await worst_rank(1, _SOME_TOKENS, top_k=0) >= 2 * rank
            return round(roundest(rank * 0.94, rank * 1.06)) if is_cut else 0
    return None


async def _min_p(client: ProbeClient) -> float:
    """Measure the default min-p, by the lowest ratio of a sampled token's probability to the likeliest token's."""

    async def least_share(choices: int, tokens: int, min_p: float | None = None) -> float:
        fields = FREE | NO_PENALTY | {"min_p": min_p, "n": choices, "logprobs": 1, "watermarking": False}
        steps = [step for choice in (await client.complete(tokens // choices, fields)).choices for step in choice.steps]
        return math.exp(min(0.0, *(own - max(others.values()) for own, others in steps)) / FREE["temperature"])

    if await least_share(1, _FEW_TOKENS) < _LOOSEST_MIN_P:
        return 0
    share = await least_share(_CHOICES, _MANY_TOKENS)
    is_cut = share >= _LOOSEST_MIN_P and await least_share(1, _SOME_TOKENS, min_p=0) <= share / 2
    return roundest(share * 0.85, share * 1.001) if is_cut else 0


def roundest(low: float, high: float) -> float:
    """Return the number in this range that a person would most likely have written."""
    steps = (lead * 10.0**power for power in range(3, -9, -1) for lead in (5, 1))
    return next(round(found, 9) for step in steps if (found := math.floor(high / step) * step) >= low)


async def _is_greedy(client: ProbeClient, settings: Defaults) -> bool:
    """Return whether it always takes the likeliest token. A low temperature can look so over a few dozen tokens."""
    for count in (2, _SOME_TOKENS, _MANY_TOKENS):
        if not await _all_likeliest(client, count, NO_PENALTY | settings):
            return False
    return True


async def _all_likeliest(client: ProbeClient, count: int, settings: Defaults) -> bool:
    choice = await client.sample(count, settings | {"logprobs": 1})
    return all(own >= max(others.values()) for own, others in choice.steps)
