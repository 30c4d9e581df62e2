"""The body that goes to the backend: the client's, with the policy's fields and the audit's."""

import hashlib
from functools import lru_cache
from typing import Any

import msgspec

from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_gateway.wire.ask import Addressed, Ask
from dandyroll_gateway.wire.body import Fields
from dandyroll_policies.decision import Decision

# These can swap the prompt for another, or make the engine connect to an address of the caller's choice.
_FORBIDDEN = ("kv_transfer_params", "ec_transfer_params")


def alternatives_to_ask(ask: Ask, rebuild: bool) -> int:
    """Enough for the client and, if the log-probabilities are to be rebuilt, for us. -1 is all."""
    own = ask.own_alternatives or 0
    return max(own, ALTERNATIVES) if rebuild and own >= 0 else own


def tenant_fields(fields: Fields, ask: Addressed, tenant: str, model: str) -> dict[str, Any]:
    """For any route. No tenant shares a prefix cache with another, whatever salt it sends."""
    upstream: dict[str, Any] = fields | {"model": model, "cache_salt": _salt(tenant, ask.cache_salt)}
    for name in _FORBIDDEN:
        upstream.pop(name, None)
    return upstream


def policy_fields(ask: Ask, decision: Decision, *, plugin: bool) -> dict[str, Any]:
    xargs = {
        name: value
        for name, value in (ask.vllm_xargs or {}).items()
        if XARG not in name.lower() and name not in _FORBIDDEN
    }
    if plugin and decision.mark:
        xargs[XARG] = _xarg(decision.mark)
    return {"vllm_xargs": xargs or None, "watermarking": bool(decision.mark) and not plugin, **decision.changes}


encode = msgspec.json.Encoder().encode
_xarg = lru_cache(maxsize=4096)(Watermark.to_json)


def _salt(tenant: str, own: str | None) -> str:
    return hashlib.blake2s(f"{tenant}/{own or ''}".encode(), digest_size=16).hexdigest()
