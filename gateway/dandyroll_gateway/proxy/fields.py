"""The fields that the gateway sets in a request: those that keep tenants apart, and the policy's."""

import hashlib
import re
from functools import lru_cache
from typing import Any

from msgspec import Raw

from dandyroll_engine.carrier.raw_logprobs import ALTERNATIVES
from dandyroll_engine.sampling import NEAR_TIES_XARG
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_gateway.apis.request import GenerationRequest, ModelRequest
from dandyroll_gateway.wire.body import Body, in_pieces, uuid_members
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.decision import Decision, Warnings

MAX_UUIDS = 10_000

# These can swap the prompt for another, or make the engine connect to an address of the caller's choice.
_FORBIDDEN = ("kv_transfer_params", "ec_transfer_params")
_CONTENT_PART_DEPTHS = range(3, 6)  # a tool call's arguments lie deeper
_STRING_OR_NULL = re.compile(rb'\s*(?:(")|null)')


def tenant_fields(body: Body, request: ModelRequest, tenant: str) -> dict[str, Any]:
    """The client's fields, with every name under which vLLM caches something made the tenant's own."""
    fields: dict[str, Any] = body.fields | {"cache_salt": _digest(f"{tenant}/{request.cache_salt or ''}", 16)}
    for name in (*_FORBIDDEN, "vllm_xargs"):
        fields.pop(name, None)
    if request.session_id:
        fields["session_id"] = f"{tenant}/{request.session_id}"
    if body.shape.uuids:
        fields |= {name: _with_own_uuids(fields[name], tenant) for name in request.prompt_fields if name in fields}
    return fields


def _with_own_uuids(prompt: Raw, tenant: str) -> Raw:
    """Prefix each content part's `uuid` with the tenant, since vLLM caches a picture under it with no salt."""
    members, view = uuid_members(prompt, MAX_UUIDS + 1), memoryview(prompt)
    if len(members) > MAX_UUIDS:
        raise ApiError(400, "too_many_values", f"A prompt may hold {MAX_UUIDS:,} fields named `uuid`.")
    result, done = bytearray(), 0
    for offset in (offset for depth, offset in members if depth in _CONTENT_PART_DEPTHS):
        if not (value := _STRING_OR_NULL.match(view, offset)):
            raise ApiError(400, "invalid_value", "The `uuid` of a content part must be a string.")
        if value[1]:
            _append(result, view[done : value.end()])
            result += tenant.encode() + b"/"
            done = value.end()
    _append(result, view[done:])
    return Raw(result)


def _append(target: bytearray, data: memoryview) -> None:
    """Copy in pieces, between which this thread lets the event loop run."""
    for piece in in_pieces(data):
        target += piece


@lru_cache(maxsize=65_536)
def backend_tag(tenant: str, backend: str) -> str:
    """The suffix of a stored response's id, by which only that tenant can continue it, and only on that backend."""
    return _digest(f"{tenant}/{backend}", 8)


def policy_fields(request: GenerationRequest, decision: Decision, tenant: str, *, plugin: bool) -> dict[str, Any]:
    """The fields that apply the decision. They replace whatever the client said about watermarking."""
    xargs = {
        name: f"{tenant}/{value}" if name == "session_id" else value
        for name, value in (request.vllm_xargs or {}).items()
        if XARG not in name.lower() and name not in _FORBIDDEN
    }
    if plugin and decision.mark:
        xargs[XARG] = _xarg(decision.mark)
        if Warnings.NEAR_TIES in decision.warnings:
            xargs[NEAR_TIES_XARG] = 1
    return {"vllm_xargs": xargs or None, "watermarking": bool(decision.mark) and not plugin, **decision.changes}


def alternatives_to_ask(request: GenerationRequest, *, for_the_record: bool) -> int:
    """How many alternatives satisfy both the client and the record. -1 means all."""
    own = request.own_alternatives or 0
    return max(own, ALTERNATIVES) if for_the_record and own >= 0 else own


_xarg = lru_cache(maxsize=4096)(Watermark.to_json)


def _digest(text: str, size: int) -> str:
    return hashlib.blake2s(text.encode(), digest_size=size).hexdigest()
