"""Learn what the gateway must know of a backend: its logprobs mode, sampling defaults, fields and chat template."""

import asyncio
import math
from typing import Annotated, Any, NamedTuple

import msgspec

from dandyroll_engine import side_channel
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.apis.request import ChatTemplate
from dandyroll_gateway.backends.probe import (
    FIRST_IN_LINE,
    FREE,
    NO_PENALTY,
    ProbeClient,
    ProbeError,
    RefusalError,
    fresh_prompt,
)
from dandyroll_gateway.wire.tokens import NO_VALUE
from dandyroll_policies.settings import SamplingDefaults

Known = dict[str, float]

_FEW_TOKENS, _SOME_TOKENS, _MANY_TOKENS = 2, 32, 128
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
    defaults: Sampling
    fingerprint: str | None
    unseen_defaults: tuple[str, ...]
    """Request fields whose default we could not learn, and which raw log-probabilities do not show."""
    responses_refuses: frozenset[str] = frozenset()
    """Fields of ours that its Responses API answers with a 400, as vLLM's Rust front end does."""
    takes_min_p: bool = True
    """False for vLLM before 0.36 under speculative decoding."""
    side_channel: bool = False
    """It has the plugin's side channel, and nothing on the way drops it."""
    chat_template: ChatTemplate = ChatTemplate()


class _Stated(msgspec.Struct):
    """The sampling defaults that an engine states. None where it does not."""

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
    sampling_params: _Stated


class _Prompted(msgspec.Struct):
    """A chat reply or a message, as far as it shows the prompt."""

    prompt_token_ids: list[int] | None = None
    usage: dict[str, Any] = {}

    @property
    def message_input_tokens(self) -> int:
        return sum(count or 0 for name, count in self.usage.items() if name.endswith("input_tokens"))


async def learn_traits(client: ProbeClient, model: str, declared: SamplingDefaults) -> Traits:
    (mode, fingerprint), (echoed, refused), takes_min_p, side_channel, template = await asyncio.gather(
        _logprobs_mode(client, model),
        _responses(client, model),
        _takes_min_p(client, model),
        has_side_channel(client, model),
        learn_chat_template(client, model),
    )
    known = echoed | declared.model_dump(exclude_none=True)
    defaults, unseen = await learn_defaults(client, model, known, raw=mode == "raw_logprobs")
    return Traits(mode, defaults, fingerprint, tuple(unseen), refused, takes_min_p, side_channel, template)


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
            reply = await client.unread(model, {"stream": stream}, {side_channel.HEADER: side_channel.TOKENS})
        except RefusalError:  # as from a router that expects JSON
            return False
        if side_channel.COMMENT not in reply:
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
    fields: dict[str, Any] = _CAPTURE_FIELDS | _POLICY_FIELDS
    while True:
        body = {"model": model, "input": fresh_prompt(), "max_output_tokens": 1, **fields}
        try:
            echoed = await client.call("/v1/responses", body, _Stated)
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
            return echoed.known, frozenset(_CAPTURE_FIELDS.keys() - fields.keys())


async def learn_chat_template(client: ProbeClient, model: str) -> ChatTemplate:
    """Compare the prompts of vLLM's own Messages route with those of chat requests, to see how it adapts them."""

    async def render(path: str, turns: list[tuple[str, str]], **fields: Any) -> _Prompted:
        messages = [{"role": role, "content": text} for role, text in turns]
        body = {"model": model, "messages": messages, "max_tokens": 1, "priority": FIRST_IN_LINE, **fields}
        try:
            return await client.call(path, body | {"return_token_ids": True}, _Prompted)
        except RefusalError as error:
            if not (error.lasting or error.status == 500):  # a template's own exception can be a 500
                raise
            return _Prompted()

    async def chat(turns: list[tuple[str, str]], **fields: Any) -> list[int]:
        return (await render("/v1/chat/completions", turns, **fields)).prompt_token_ids or []

    async def own_length(turns: list[tuple[str, str]], **fields: Any) -> int:
        return (await render("/v1/messages", turns, **fields)).message_input_tokens

    ask, answer, lead, reminder = ("user", "Hi"), ("assistant", "Hello"), "Be kind.", " Be brief."
    inline = [("system", lead), ask, answer, ("system", reminder), ask]
    own, merged, none, low = await asyncio.gather(
        own_length(inline),
        chat([("system", lead + reminder), ask, answer, ask]),
        chat([ask], reasoning_effort="none"),
        chat([ask], reasoning_effort="low"),
    )
    # A system turn of its own takes more tokens. Without the route, only a refusal shows that it must be merged.
    system_first = bool(merged) and (own <= len(merged) if own else not await chat(inline))
    if none == low:
        return ChatTemplate(system_first, "low" if low else "none")

    own, higher = await asyncio.gather(
        own_length([ask], thinking={"type": "disabled"}),
        asyncio.gather(*(chat([ask], reasoning_effort=each) for each in _EFFORTS[2:])),
    )
    # vLLM takes `low` if `none` is refused or reads as a real effort, unless its operator has named another.
    prompts = dict(zip(_EFFORTS, (none, low, *higher), strict=True))
    usual = "low" if not none or none in higher else "none"
    return ChatTemplate(
        system_first, next((each for each in (usual, *prompts) if 0 < len(prompts[each]) == own), usual)
    )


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
    """All defaults, from an engine that was started with --enable-scale-out."""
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
        """The lowest ratio of a sampled token's probability to the likeliest token's."""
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
    """The penalties that the model's defaults may set."""
    if NO_PENALTY.keys() <= known.keys():
        return [name for name, neutral in NO_PENALTY.items() if known[name] != neutral]
    # At temperature 0, only a penalty can put another token before the likeliest.
    if await _all_likeliest(client, model, _SOME_TOKENS, {"temperature": 0}):
        return []
    return [name for name, neutral in NO_PENALTY.items() if known.get(name) != neutral]


async def _is_greedy(client: ProbeClient, model: str, settings: Known) -> bool:
    """Whether it always takes the likeliest token. A low temperature can look so over a few dozen tokens."""
    for count in (_FEW_TOKENS, _SOME_TOKENS, _MANY_TOKENS):
        if not await _all_likeliest(client, model, count, NO_PENALTY | settings):
            return False
    return True


async def _all_likeliest(client: ProbeClient, model: str, count: int, settings: Known) -> bool:
    choice = await client.complete(model, count, settings | {"logprobs": 1})
    return all(own >= max(others.values()) for own, others in choice.steps)
