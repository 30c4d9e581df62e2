"""Signing in with a token or through the OIDC issuer, the session that follows, and signing out.

Redis holds the credential, encrypted under a secret that only the cookie has. So any replica knows the session, Redis
alone can neither read nor forge one, and revoking a token ends its sessions.
"""

import asyncio
import base64
import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache, wraps

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from cryptography.fernet import Fernet, InvalidToken

from dandyroll_gateway import identity
from dandyroll_gateway.console.pages import (
    SESSION_COOKIE,
    SIGNED_IN_AS,
    VISITOR,
    Form,
    for_anyone,
    local_path,
    page,
    redirect,
)
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.storage.connection import FAILURES, Client, connect
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.settings import Claims

LIFETIME = 8 * 3600

_ISSUER_COOKIE, _ISSUER_SECONDS = "dandyroll-sign-in", 3600
_LONGEST_BOOKMARK = 500
"""The page to return to travels in OAuth's `state`, whose length issuers limit."""

Credential = str | Claims
"""An auditor's token, or the claims that the issuer confirmed."""

routes = web.RouteTableDef()
_connect = lru_cache(maxsize=1)(connect)


def for_auditors(handler: Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]) -> Handler:
    """Serve a page to an auditor who is signed in, and the sign-in page to anyone else."""

    @for_anyone
    @wraps(handler)
    async def serve(request: web.Request) -> web.StreamResponse:
        if caller := await signed_in(request):
            return await handler(request, caller)
        error = session_ended() if SESSION_COOKIE in request.cookies else None
        return await sign_in_page(request, request.raw_path, error)

    return serve


async def signed_in(request: web.Request) -> Caller | None:
    """Return the session's auditor, whose credential is checked again under the present config."""
    if not (secret := _secret(request)):
        return None
    gateway = request.app[GATEWAY]
    sealed = await asyncio.to_thread(lambda: _redis(request).get(_redis_key(secret)))
    try:
        credential = msgspec.json.decode(Fernet(secret).decrypt(sealed or b"", LIFETIME), type=Credential)
        caller = await _auditor(gateway.config, credential)
    except (InvalidToken, ValueError):
        return None
    except ApiError as error:
        if error.status >= 500:
            raise
        return None
    gateway.authenticated.add(request.protocol)
    request[SIGNED_IN_AS] = caller.token_name if isinstance(credential, str) else _name_in(credential)
    return caller


def session_ended() -> ApiError:
    return ApiError(401, "session_ended", "Your session has ended. Sign in again to go on.")


async def sign_in_page(request: web.Request, then: str, error: ApiError | None = None) -> web.Response:
    """Render the sign-in page. `then` is the page to open afterwards."""
    console = request.app[GATEWAY].config.settings.console
    # The issuer sends people back to `console.url`, so the cookie that ties the two steps must be set under that name.
    origin = console.url if console and console.client_id else None
    form = Form(error=error, is_read=True)
    return await page(request, "Sign in", "sign_in.html", form, then=local_path(then), origin=origin)


@routes.get("/console/sign-in")
@for_anyone
async def sign_in_form(request: web.Request) -> web.StreamResponse:
    then = local_path(request.query.get("next", ""))
    return redirect(then) if await signed_in(request) else await sign_in_page(request, then)


@routes.post("/console/sign-in")
@for_anyone
async def with_a_token(request: web.Request) -> web.StreamResponse:
    with (form := Form()).catching(request):
        async with form.received(request, VISITOR, 64_000):
            return await _begin_session(request, form.text("token").strip(), form.text("next"))
    return await sign_in_page(request, form.text("next"), form.error)


@routes.get("/console/issuer")
@for_anyone
async def to_the_issuer(request: web.Request) -> web.StreamResponse:
    """Begin the authorization code flow. A browser's tabs share one secret, and each attempt has its own salt."""
    then = local_path(request.query.get("next", ""))
    secret, salt = request.cookies.get(_ISSUER_COOKIE) or secrets.token_urlsafe(32), secrets.token_urlsafe(16)
    bookmark = then if len(then) <= _LONGEST_BOOKMARK else then.partition("?")[0]
    state = f"{salt}.{_derived(secret, 'state', salt)}.{_base64(bookmark.encode())}"
    with (form := Form()).catching(request):
        config, verifier = request.app[GATEWAY].config, _derived(secret, "verifier", salt)
        reply = redirect(await identity.authorization_url(config, verifier, state))
        _set_cookie(request, reply, _ISSUER_COOKIE, secret, _ISSUER_SECONDS)
        return reply
    return await sign_in_page(request, then, form.error)


@routes.get(identity.CALLBACK)
@for_anyone
async def from_the_issuer(request: web.Request) -> web.StreamResponse:
    salt, proof, bookmark, *_ = f"{request.query.get('state', '')}..".split(".")
    secret, then = request.cookies.get(_ISSUER_COOKIE), "/"
    with suppress(ValueError):
        then = base64.urlsafe_b64decode(f"{bookmark}==").decode()
    with (form := Form()).catching(request):
        if not (secret and proof.isascii() and hmac.compare_digest(proof, _derived(secret, "state", salt))):
            raise ApiError(400, "invalid_state", "This sign-in took too long, or began in another browser. Try again.")
        claims = await identity.redeem(request.app[GATEWAY].config, request.query, _derived(secret, "verifier", salt))
        return await _begin_session(request, claims, then)
    return await sign_in_page(request, then, form.error)


@routes.post("/console/sign-out")
@for_anyone
async def sign_out(request: web.Request) -> web.StreamResponse:
    if secret := _secret(request):
        with suppress(*FAILURES):  # what stays in Redis cannot be read without the cookie, and expires
            await asyncio.to_thread(lambda: _redis(request).delete(_redis_key(secret)))
    (reply := redirect("/")).del_cookie(SESSION_COOKIE)
    return reply


async def _begin_session(request: web.Request, credential: Credential, then: str) -> web.StreamResponse:
    await _auditor(request.app[GATEWAY].config, credential)
    secret = Fernet.generate_key().decode()
    sealed = Fernet(secret).encrypt(msgspec.json.encode(credential))
    await asyncio.to_thread(lambda: _redis(request).set(_redis_key(secret), sealed, ex=LIFETIME))
    _set_cookie(request, reply := redirect(local_path(then)), SESSION_COOKIE, secret.rstrip("="))
    return reply


async def _auditor(config: Config, credential: Credential) -> Caller:
    """Return the auditor whom the credential names, or raise an ApiError in words for that person."""
    try:
        if not isinstance(credential, str):
            return identity.auditor_of_claims(config, credential)
        caller = await identity.caller_of(config, credential)
    except ApiError as error:
        if error.code != "no_tenant":
            raise
        who = "This token" if isinstance(credential, str) else f"Your company account, {_name_in(credential)},"
        message = f"{who} has no access to this console. Ask whoever runs the gateway to make you an auditor."
        raise ApiError(403, error.code, message) from None
    if not caller.may_audit:
        raise ApiError(403, "auditor_key_required", "This token is for applications. The console needs an auditor's.")
    return caller


def _name_in(claims: Claims) -> str:
    return next((str(claims[name]) for name in ("name", "email", "preferred_username", "sub") if claims.get(name)), "")


def _set_cookie(request: web.Request, reply: web.StreamResponse, name: str, value: str, age: int | None = None) -> None:
    # TLS ends in front of the gateway, so only the browser and the config can say that it is in use.
    console = request.app[GATEWAY].config.settings.console
    addresses = request.headers.get("Origin"), console and console.url
    secure = any(str(address).startswith("https:") for address in addresses)
    reply.set_cookie(name, value, max_age=age, httponly=True, samesite="Lax", secure=secure or None)


def _secret(request: web.Request) -> str | None:
    value = request.cookies.get(SESSION_COOKIE, "")
    return f"{value}=" if value.isascii() and value else None


def _redis_key(secret: str) -> str:
    return f"dandyroll:session:{hashlib.sha256(secret.encode()).hexdigest()}"


def _redis(request: web.Request) -> Client:
    return _connect(request.app[GATEWAY].redis_url, timeout=5)


def _derived(secret: str, purpose: str, salt: str) -> str:
    return _base64(hmac.digest(secret.encode(errors="replace"), f"{purpose}.{salt}".encode(errors="replace"), "sha256"))


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
