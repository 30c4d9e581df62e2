"""Who is signed in.

Redis holds the credential, encrypted under a secret that only the cookie has. So any replica knows the session, Redis
alone can neither read nor forge one, and a token that is revoked ends its sessions.
"""

import asyncio
import hashlib
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec
from aiohttp import web
from cryptography.fernet import Fernet, InvalidToken

from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.identity import caller_of, caller_of_claims, issuer_of
from dandyroll_gateway.ledger.connection import Client, connect
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config

COOKIE = "dandyroll-session"
LIFETIME = 8 * 3600


class Credential(NamedTuple):
    kind: Literal["bearer", "id_token"]
    token: str


async def auditor_of(config: Config, credential: Credential) -> Caller:
    """Raises ApiError."""
    oidc, client_id = config.settings.oidc, config.settings.console and config.settings.console.client_id
    if credential.kind == "id_token" and oidc and client_id:
        # An ID token says that someone signed in, and often ends minutes later.
        claims = await issuer_of(config, oidc).claims(credential.token, client_id, leeway=LIFETIME)
        return caller_of_claims(config, oidc, claims, only="auditor")
    caller = await caller_of(config, credential.token)
    if not caller.may_audit:
        raise ApiError(403, "auditor_key_required", "This token is for calling models. The console needs an auditor's.")
    return caller


async def begin(request: web.Request, reply: web.StreamResponse, credential: Credential) -> None:
    secret = Fernet.generate_key().decode()
    sealed = Fernet(secret).encrypt(msgspec.json.encode(credential))
    await asyncio.to_thread(lambda: _client(request).set(_name(secret), sealed, ex=LIFETIME))
    set_cookie(request, reply, COOKIE, secret.rstrip("="))


async def signed_in(request: web.Request) -> Caller | None:
    if not (secret := _secret(request)):
        return None
    sealed = await asyncio.to_thread(lambda: _client(request).get(_name(secret)))
    try:
        credential = msgspec.json.decode(Fernet(secret).decrypt(sealed or b"", LIFETIME), type=Credential)
        return await auditor_of(request.app[GATEWAY].config, credential)
    except (InvalidToken, ValueError):
        return None
    except ApiError as error:
        if error.status >= 500:
            raise
        return None


async def end(request: web.Request, reply: web.StreamResponse) -> None:
    if secret := _secret(request):
        await asyncio.to_thread(lambda: _client(request).delete(_name(secret)))
    reply.del_cookie(COOKIE)


def set_cookie(request: web.Request, reply: web.StreamResponse, name: str, value: str, age: int | None = None) -> None:
    """TLS ends in front of us, so only the browser and the config can say that it is in use."""
    console = request.app[GATEWAY].config.settings.console
    addresses = request.headers.get("Origin"), console and console.url
    secure = any(str(address).startswith("https:") for address in addresses)
    reply.set_cookie(name, value, max_age=age, httponly=True, samesite="Lax", secure=secure or None)


def _secret(request: web.Request) -> str | None:
    value = request.cookies.get(COOKIE, "")
    return f"{value}=" if value.isascii() and value else None


def _name(secret: str) -> str:
    return f"dandyroll:session:{hashlib.sha256(secret.encode()).hexdigest()}"


def _client(request: web.Request) -> Client:
    return _connected(request.app[GATEWAY].redis_url, timeout=5)


_connected = lru_cache(maxsize=1)(connect)
