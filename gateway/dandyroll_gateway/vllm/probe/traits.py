"""What the gateway must know of a backend before it can audit its replies."""

import asyncio
import math
from typing import Any, NamedTuple

from dandyroll_engine import trail
from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.sampling import Sampling
from dandyroll_gateway.vllm.probe.client import FREE, ProbeClient, ProbeError, RefusalError, fresh_prompt
from dandyroll_gateway.vllm.probe.defaults import Known, Told, learn_defaults
from dandyroll_gateway.wire.track import NO_VALUE
from dandyroll_policies.settings import SamplingDefaults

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
    has_trail: bool = False
    """It has the plugin's middleware, and nothing on the way drops the trail."""


async def learn_traits(client: ProbeClient, model: str, declared: SamplingDefaults) -> Traits:
    (mode, fingerprint), (echoed, refused), takes_min_p, trailed = await asyncio.gather(
        _logprobs_mode(client, model), _responses(client, model), _takes_min_p(client, model), has_trail(client, model)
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


async def has_trail(client: ProbeClient, model: str) -> bool:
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
