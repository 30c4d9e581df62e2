"""What anyone may fetch: how to reach the public check, the public keys, and the keys' commitments."""

import asyncio
import time
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web

from dandyroll_engine.detect.verdict import DEFAULT_ALPHA
from dandyroll_gateway.attribution import service
from dandyroll_gateway.attribution.result import PublicResult
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.storage.connection import FAILURES
from dandyroll_gateway.ledger.storage.key_history import read_commitments
from dandyroll_gateway.wire.errors import ApiError

_CHECK, _OPENAPI = "/v1/watermark/check/{tenant}", "/v1/watermark/openapi.json"
_PUBLIC_KEY, _COMMITMENTS = "/v1/watermark/public-key", "/v1/watermark/commitments"
_FRESH_SECONDS = 5

routes = web.RouteTableDef()


@routes.get("/.well-known/dandyroll")
async def well_known(request: web.Request) -> web.Response:
    config = request.app[GATEWAY].config
    base = (config.settings.console and config.settings.console.url) or ""
    open_to_all = [name for name, tenant in config.tenants.items() if tenant.public_detections_per_minute]
    return web.json_response(
        {
            "detector": f"dandyroll {version('dandyroll')}",
            "technique": "a keyed statistical watermark in the model's choice of tokens",
            "false_positive_rate": DEFAULT_ALPHA,
            "checks": {name: base + _CHECK.format(tenant=name) for name in open_to_all},
            "openapi": base + _OPENAPI,
            "commitments": base + _COMMITMENTS,
            "public_keys": [
                {"kid": name, "pem": signing.public_pem({name: key}).decode()} for name, key in _keys(request).items()
            ],
        }
    )


@routes.get(_PUBLIC_KEY)
async def public_key(request: web.Request) -> web.Response:
    if not (keys := _keys(request)):
        raise ApiError(501, "no_signing_key", f"this gateway has no Ed25519 key in keys/{signing.PRIVATE_FILE}")
    return web.Response(body=signing.public_pem(keys), content_type="application/x-pem-file")


@routes.get(_COMMITMENTS)
async def commitments(request: web.Request) -> web.Response:
    period = time.monotonic() // _FRESH_SECONDS
    if (lines := await asyncio.shield(_shared_read(request.app[GATEWAY].redis_url, period))) is None:
        raise ApiError(503, "ledger_unavailable", "the commitments cannot be read; try again")
    return web.Response(body=lines, content_type="text/plain")


@routes.get(_OPENAPI)
async def openapi(request: web.Request) -> web.Response:
    return web.json_response(_description())


def _keys(request: web.Request) -> signing.PublicKeys:
    try:
        return signing.trusted_keys(request.app[GATEWAY].config.folder / "keys")
    except signing.SigningError:  # its message names a path
        return {}


@lru_cache(maxsize=1)
def _shared_read(redis_url: str, period: float) -> asyncio.Task[bytes | None]:
    """Start the one read of the commitments that all requests of this period share. It gives None if Redis fails."""

    def read() -> bytes | None:
        try:
            tokens = read_commitments(service.ledger_client(redis_url, timeout=5))
        except FAILURES:
            return None
        return b"".join(tokens[value] + b"\n" for value in sorted(tokens))

    return asyncio.create_task(asyncio.to_thread(read))


class PublicQuestion(msgspec.Struct, forbid_unknown_fields=True):
    """One of `text`, `token_ids` and `file`. `id` is copied to the result."""

    text: str | None = None
    token_ids: list[int] | None = None
    file: bytes | None = None
    file_name: str | None = None
    id: str | int | None = None


class Cause(msgspec.Struct):
    message: str
    type: str
    code: str
    param: str | None


class Refusal(msgspec.Struct):
    error: Cause


@cache
def _description() -> dict[str, Any]:
    """Return the OpenAPI description. The result's schema is made from the type that the route returns."""
    kinds = PublicQuestion, PublicResult, Refusal
    (check, result, refusal), schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )

    def reply(description: str, schema: object, media_type: str = "application/json") -> dict[str, Any]:
        return {"description": description, "content": {media_type: {"schema": schema}}}

    def download(name: str, description: str, media_type: str) -> dict[str, Any]:
        return {"get": {"operationId": name, "responses": {"200": reply(description, {"type": "string"}, media_type)}}}

    operation = {
        "operationId": "check",
        "summary": "Check a text for one tenant's watermark",
        "description": "The text is neither stored nor logged. A token for verdicts lifts the rate limit.",
        "security": [{}, {"verdicts": []}],
        "parameters": [{"name": "tenant", "in": "path", "required": True, "schema": {"type": "string"}}],
        "requestBody": {"required": True, **reply(f"At most {service.MAX_PUBLIC_BYTES:,} bytes.", check)},
        "responses": {
            "200": reply(
                "The verdict. `signed` is a JSON Web Signature (EdDSA) over `result`, the `sha256` of the text, "
                "the `detector` and the time `iat`.",
                result,
            ),
            "429": reply("The public limit is used up. Retry-After says for how long.", refusal),
            "default": reply("A bad request, an unknown token or tenant, or a failure of the gateway.", refusal),
        },
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Dandyroll's public watermark check", "version": version("dandyroll")},
        "paths": {
            _CHECK: {"post": operation},
            _PUBLIC_KEY: download("publicKeys", "The Ed25519 keys, newest first.", "application/x-pem-file"),
            _COMMITMENTS: download("commitments", "A signed commitment to a key on each line.", "text/plain"),
        },
        "components": {"schemas": schemas, "securitySchemes": {"verdicts": {"type": "http", "scheme": "bearer"}}},
    }
