"""Signing in with an auditor's token, or through the issuer (authorization code flow with PKCE), and out."""

import asyncio
import base64
import hashlib
import hmac
import secrets

import msgspec
from aiohttp import web
from yarl import URL

from dandyroll_gateway import identity
from dandyroll_gateway.console import sessions
from dandyroll_gateway.console.forms import read_form
from dandyroll_gateway.console.pages import for_anyone, local_path, redirect, sign_in_page
from dandyroll_gateway.console.sessions import Credential
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.identity import issuer_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config
from dandyroll_policies.settings import ConsoleSettings, Oidc, secure_url

_ATTEMPT_COOKIE, _ATTEMPT_SECONDS = "dandyroll-sign-in", 600
_CALLBACK = "/console/callback"

routes = web.RouteTableDef()


class _Tokens(msgspec.Struct):
    id_token: str


@routes.post("/console/sign-in")
@for_anyone
async def with_a_token(request: web.Request) -> web.StreamResponse:
    form = await read_form(request, limit=32_000)
    try:
        return await _sign_in(request, Credential("bearer", form.text("token").strip()), form.text("next"))
    except ApiError as error:
        return await sign_in_page(request, form.text("next"), error)


@routes.get("/console/issuer")
@for_anyone
async def to_the_issuer(request: web.Request) -> web.StreamResponse:
    config = request.app[GATEWAY].config
    oidc, console = _settings(config)
    endpoints, verifier = await issuer_of(config, oidc).endpoints(), secrets.token_urlsafe(32)
    query = {
        "response_type": "code",
        "client_id": str(console.client_id),
        "redirect_uri": f"{console.url}{_CALLBACK}",
        "scope": " ".join(["openid", *console.scopes]),
        "state": _derived("state", verifier),
        "nonce": _derived("nonce", verifier),
        "code_challenge": _derived("", verifier),
        "code_challenge_method": "S256",
    }
    reply = redirect(str(URL(endpoints.authorization_endpoint).update_query(query)))
    attempt = f"{verifier}.{local_path(request.query.get('next', '')).encode().hex()}"
    sessions.set_cookie(request, reply, _ATTEMPT_COOKIE, attempt, _ATTEMPT_SECONDS)
    return reply


@routes.get(_CALLBACK)
@for_anyone
async def from_the_issuer(request: web.Request) -> web.StreamResponse:
    try:
        verifier, then = _attempt(request)
        token = await _redeem(request.app[GATEWAY].config, request.query["code"], verifier)
        reply = await _sign_in(request, Credential("id_token", token), then)
    except ApiError as error:
        reply = await sign_in_page(request, "/", error)
    reply.del_cookie(_ATTEMPT_COOKIE)
    return reply


@routes.post("/console/sign-out")
@for_anyone
async def sign_out(request: web.Request) -> web.StreamResponse:
    await sessions.end(request, reply := redirect("/"))
    return reply


async def _sign_in(request: web.Request, credential: Credential, then: str) -> web.StreamResponse:
    await sessions.auditor_of(request.app[GATEWAY].config, credential)
    await sessions.begin(request, reply := redirect(local_path(then)), credential)
    return reply


def _attempt(request: web.Request) -> tuple[str, str]:
    """The verifier of the sign-in that this browser began, and the page that it wanted."""
    verifier, _, then = request.cookies.get(_ATTEMPT_COOKIE, "").partition(".")
    state = request.query.get("state", "").encode(errors="replace")
    if not (verifier and hmac.compare_digest(state, _derived("state", verifier).encode())):
        raise ApiError(400, "invalid_state", "This sign-in took too long, or began in another browser. Try again.")
    if "code" not in request.query:
        raise ApiError(403, "sign_in_refused", "Your company's sign-in refused, or was cancelled.")
    try:
        return verifier, bytes.fromhex(then).decode()
    except ValueError:
        return verifier, "/"


async def _redeem(config: Config, code: str, verifier: str) -> str:
    oidc, console = _settings(config)
    own, client_id = issuer_of(config, oidc), str(console.client_id)
    form = {"grant_type": "authorization_code", "code": code, "code_verifier": verifier, "client_id": client_id}
    form["redirect_uri"] = f"{console.url}{_CALLBACK}"
    endpoint = (await own.endpoints()).token_endpoint
    try:
        async with _redeeming, own.client() as client:
            client.auth = identity.client_authentication(client_id, config.console_secret)
            reply = await client.post(secure_url(endpoint), data=form)
        token = msgspec.json.decode(reply.raise_for_status().content, type=_Tokens).id_token
    except identity.FAILURES:
        message = "Your company's sign-in did not confirm this. Try again, or have the console's client checked."
        raise ApiError(502, "sign_in_failed", message) from None
    if (await own.claims(token, client_id)).get("nonce") != _derived("nonce", verifier):
        raise identity.invalid_token("This answer belongs to another sign-in. Try again.")
    return token


_redeeming = asyncio.Semaphore(2)
"""Anyone can make up a code, and each is a request to the issuer."""


def _settings(config: Config) -> tuple[Oidc, ConsoleSettings]:
    oidc, console = config.settings.oidc, config.settings.console
    if not (oidc and console and console.client_id):
        raise web.HTTPNotFound
    return oidc, console


def _derived(purpose: str, verifier: str) -> str:
    digest = hashlib.sha256(f"{purpose}{verifier}".encode(errors="replace")).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")
