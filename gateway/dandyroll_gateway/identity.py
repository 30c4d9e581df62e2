"""Who is calling: bearer tokens, a trusted proxy's headers, an OIDC issuer's tokens and sign-in, and pseudonyms."""

import asyncio
import base64
import hashlib
import hmac
import logging
import math
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus

import httpx
import jwt
import msgspec

from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.settings import Claims, ConsoleSettings, Oidc, Role, TrustedProxy, claim_values, secure_url

log = logging.getLogger(__name__)

CALLBACK = "/console/callback"
FAILURES = (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RecursionError)
"""What a request to the issuer can raise."""

_CLOCK_SKEW = 30
_LONGEST_NAME = 64
_LONGEST_USER = 1024
_ISSUER_TIMEOUT = 5
_LOG_INTERVAL = 10
_LARGEST_REPLY = 10**6
_FETCH_INTERVAL = 10
"""The least time between two fetches of the issuer's keys, whatever key ids strangers make up."""
_OUTAGE = 86_400
"""For this long, the keys last seen stand in for an issuer that is down."""
# No HMAC: anyone could sign with a public key as the secret.
_ALGORITHMS = {
    "RSA": ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"],
    "EC": ["ES256", "ES384", "ES512"],
    "OKP": ["EdDSA"],
}
_REFUSALS: dict[type[Exception], str] = {
    jwt.InvalidIssuerError: "This token's `iss` is not the issuer that this gateway trusts.",
    jwt.InvalidAudienceError: "This token's `aud` names another audience.",
    jwt.MissingRequiredClaimError: "This token lacks `iss`, `aud` or `exp`.",
    jwt.InvalidSignatureError: "This token's signature is not its issuer's.",
    jwt.ImmatureSignatureError: "This token is not valid yet.",
}

_last_logged: dict[str, float] = {}


async def identify(config: Config, headers: Mapping[str, str], *, for_verdict: bool = False) -> Caller:
    """Return the caller of a request, or raise ApiError. A verdicts-only token needs `for_verdict`."""
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    # Anthropic's clients send the token in x-api-key, and Azure's in api-key. Some put a placeholder in another header.
    offered = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""), headers.get("api-key", "")
    if not (tokens := [token.strip() for token in offered if token.strip()]):
        raise _invalid_token("Send your token as `Authorization: Bearer <token>`.")
    caller = await caller_of(config, *tokens)
    if caller.verdicts_only and not for_verdict:
        raise ApiError(403, "verdicts_only", "This token may only ask for verdicts.")
    if caller.proxy:
        return _behind_proxy(caller, caller.proxy, headers)
    for proxy in config.settings.trusted_proxies:
        if (named := headers.get(proxy.tenant_header)) and named not in caller.tenants:
            message = f"This token is not trusted to name a tenant in {proxy.tenant_header}."
            raise ApiError(403, "untrusted_token", message)
    return caller


async def caller_of(config: Config, *tokens: str) -> Caller:
    """Return the caller of the first token that the config lists or that is a JWT, or raise ApiError."""
    for token in tokens:
        if caller := config.caller(token):
            return caller
        if (oidc := config.settings.oidc) and token.count(".") == 2:
            return _caller_of_claims(config, oidc, await issuer_of(config, oidc).claims(token, oidc.audience))
    raise _invalid_token("This token is not known.")


def _behind_proxy(caller: Caller, proxy: TrustedProxy, headers: Mapping[str, str]) -> Caller:
    """Return the caller that a trusted proxy's headers describe."""
    wanted = proxy.tenant_header, proxy.workload_header, proxy.user_header
    found: dict[str, str] = {}
    for header, value in headers.items():
        if (header := header.lower()) in wanted and found.setdefault(header, value) != value:
            # One of the two may be the client's own, passed on by the proxy.
            raise ApiError(400, "repeated_header", f"The header {header} was sent twice, with different values.")
    name, workload, user = (found.get(header) or None for header in wanted)
    if name is None:
        raise ApiError(400, "tenant_required", f"This token must name a tenant in the header {proxy.tenant_header}.")
    if (tenant := caller.tenants.get(name)) is None or tenant.retired:
        raise ApiError(403, "unknown_tenant", f"The header {proxy.tenant_header} names no tenant of this token.")
    return Caller(caller.token_name, {name: tenant}, may_generate=True, may_audit=False, workload=workload, user=user)


def _caller_of_claims(config: Config, oidc: Oidc, claims: Claims, only: Role | None = None) -> Caller:
    if not (grant := oidc.grant(claims, config.tenants, only)):
        _log_refusal("No rule gives it exactly one tenant.", missing_claims=oidc.missing_claims(claims))
        message = "The token is valid, but its claims give it no tenant here, or several where it can have only one."
        raise ApiError(403, "no_tenant", message)
    role, tenants = grant
    caller = config.caller_in_role(role, _recorded_name(claims, oidc.name_claim), tenants)
    if caller.may_generate and caller.tenant.retired:
        raise ApiError(403, "no_tenant", "The token is valid, but its tenant is retired.")
    return caller


def _recorded_name(claims: Claims, claim: str) -> str:
    """Return `oidc:` and the claim's value, as the caller's name in records. A long one is cut, and ends in a hash."""
    own = next(map(str, claim_values(claims, claim)), "")
    name = "oidc:" + quote(own, safe="@:/|+", errors="surrogatepass")
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _invalid_token(message: str) -> ApiError:
    return ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def _log_refusal(cause: str, **fields: object) -> None:
    """Log each cause at most once in a while, since anyone can send a bad token."""
    if (now := time.monotonic()) - _last_logged.get(cause, -math.inf) > _LOG_INTERVAL:
        _last_logged[cause] = now
        log.warning("a token was refused", extra={"fields": {"cause": cause, **fields}})


def pseudonym(config: Config, tenant: str, user: str) -> str | None:
    """Return 16 hex digits that stand for an end user of this tenant, or None if it records no pseudonyms."""
    if not (user and tenant in config.tenants and config.tenants[tenant].pseudonyms):
        return None
    message = f"{tenant}\0{user[:_LONGEST_USER]}".encode(errors="surrogatepass")
    return hmac.digest(config.pseudonym_secret.encode(), message, "sha256")[:8].hex()


class Discovery(msgspec.Struct):
    """The fields of an issuer's discovery document that we use."""

    issuer: str
    jwks_uri: str
    authorization_endpoint: str = ""
    token_endpoint: str = ""
    userinfo_endpoint: str | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


class Issuer:
    """An OIDC issuer's published keys, kept fresh, and the check of the tokens that they signed."""

    def __init__(self, url: str, ca_file: Path | None, refresh: float) -> None:
        self._url, self._ca_file, self._refresh = url, ca_file, refresh
        self._discovery: Discovery | None = None
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._tried = self._fetched = -math.inf
        self._down = False
        self._fetching: asyncio.Task[None] | None = None

    async def claims(self, token: str, audience: str) -> Claims:
        """Return a token's claims, or raise ApiError unless it is this issuer's, for this audience, and in date."""
        try:
            if (key := await self._key(_key_id(token))) is None:
                raise self._refuse(token, audience, "This token is signed with a key that its issuer lacks.")
            claims = _verified(token, key, self._url, audience)
        except (jwt.PyJWTError, ValueError, TypeError, RecursionError) as error:
            raise self._refuse(token, audience, _REFUSALS.get(type(error), "This token is not known.")) from None
        if not (isinstance(claims["exp"], int | float) and time.time() < claims["exp"] + _CLOCK_SKEW):
            raise _invalid_token("This token has expired.")
        return claims

    async def discovery(self) -> Discovery:
        await self._freshen(lacking=self._discovery is None)
        if self._discovery is None:
            raise _unavailable()
        return self._discovery

    @asynccontextmanager
    async def client(self) -> AsyncIterator[httpx.AsyncClient]:
        """Yield an HTTP client whose requests have a few seconds in all, and raise one of FAILURES."""
        async with asyncio.timeout(_ISSUER_TIMEOUT):
            # Reading the authorities takes long enough to hold up streams.
            authorities = await asyncio.to_thread(ssl.create_default_context, cafile=self._ca_file)
            async with httpx.AsyncClient(verify=authorities) as client:
                yield client

    def _refuse(self, token: str, audience: str, cause: str) -> ApiError:
        """Log the token's issuer and audience beside those expected, which is what mends a first setup."""
        with suppress(jwt.PyJWTError, ValueError, RecursionError):
            claims = jwt.decode(token.rpartition(".")[0] + ".", options={"verify_signature": False})
            found = {name: str(claims.get(name))[:200] for name in ("iss", "aud")}
            _log_refusal(cause, **found, expected_iss=self._url, expected_aud=audience)
        return _invalid_token(cause)

    async def _key(self, key_id: str | None) -> jwt.PyJWK | None:
        """Return the key of this id, or None if the issuer has none. Raises a 503 if that cannot be known."""
        await self._freshen(lacking=key_id not in self._keys)
        if key_id in self._keys and time.monotonic() - self._fetched < max(_OUTAGE, 2 * self._refresh):
            return self._keys[key_id]
        if self._down:
            raise _unavailable()
        return None

    async def _freshen(self, *, lacking: bool) -> None:
        """Fetch the keys if that is due. Only a request that the present keys cannot answer waits for them."""
        now = time.monotonic()
        due = lacking or now - self._fetched > self._refresh
        if due and not self._fetching and now - self._tried > min(_FETCH_INTERVAL, self._refresh):
            self._fetching = asyncio.create_task(self._fetch())
        # After a quiet spell, the keys may have been withdrawn long ago.
        if self._fetching and (lacking or (now - self._fetched > 2 * self._refresh and not self._down)):
            await asyncio.shield(self._fetching)

    async def fetch_keys(self) -> int:
        """Read the discovery document and the keys, and return how many can sign. Raises one of FAILURES."""
        async with self.client() as client:
            url = f"{self._url.rstrip('/')}/.well-known/openid-configuration"
            discovery = msgspec.json.decode(await _get(client, url), type=Discovery)
            if discovery.issuer != self._url:
                raise ValueError(f"it calls itself {discovery.issuer[:200]}; set oidc.issuer to exactly that")
            published = msgspec.json.decode(await _get(client, secure_url(discovery.jwks_uri)), type=_KeySet)
        self._discovery, self._keys = discovery, _signing_keys(published)
        self._fetched, self._down = time.monotonic(), False
        return len(set(self._keys.values()))

    async def _fetch(self) -> None:
        try:
            await self.fetch_keys()
        except Exception as error:  # nobody may be waiting to hear of it
            self._down = True
            cause = f"{type(error).__name__}: {error}"
            log.error("the issuer's keys could not be read", extra={"fields": {"issuer": self._url, "cause": cause}})
        finally:
            self._tried, self._fetching = time.monotonic(), None


_issuers = lru_cache(maxsize=1)(Issuer)


def issuer_of(config: Config, oidc: Oidc) -> Issuer:
    """Return the config's issuer. It is the same object, with its keys, after a reload that does not concern it."""
    return _issuers(oidc.issuer, oidc.ca_file and config.folder / oidc.ca_file, oidc.refresh)


def _unavailable() -> ApiError:
    message = "The issuer cannot be reached, so this token cannot be checked."
    return ApiError(503, "issuer_unavailable", message, headers={"retry-after": str(_FETCH_INTERVAL)})


async def _get(client: httpx.AsyncClient, url: str, headers: Mapping[str, str] = {}) -> bytearray:
    body = bytearray()
    async with client.stream("GET", url, headers=headers) as reply:
        async for chunk in reply.raise_for_status().aiter_bytes():
            body += chunk
            if len(body) > _LARGEST_REPLY:
                raise ValueError("its reply is over 1 MB")
    return body


def _signing_keys(published: _KeySet) -> dict[str | None, jwt.PyJWK]:
    keys: dict[str | None, jwt.PyJWK] = {}
    for fields in published.keys:
        if fields.get("use", "sig") == "sig" and fields.get("kty") in _ALGORITHMS:
            with suppress(jwt.PyJWTError, ValueError):  # a kind of key that we lack must not hide the others
                keys[fields.get("kid")] = jwt.PyJWK(fields)
    if len(keys) == 1:  # a token need not name the only key
        (keys[None],) = keys.values()
    return keys


@lru_cache(maxsize=1024)
def _key_id(token: str) -> str | None:
    key_id: str | None = jwt.get_unverified_header(token).get("kid")
    return key_id


@lru_cache(maxsize=1024)
def _verified(token: str, key: jwt.PyJWK, issuer: str, audience: str) -> Claims:
    """Check everything but the expiry, so that the result can be cached."""
    options: Any = {"require": ["exp"], "verify_exp": False}
    if (algorithm := jwt.get_unverified_header(token).get("alg")) not in _ALGORITHMS[str(key.key_type)]:
        raise jwt.InvalidAlgorithmError
    bound = jwt.Key.load(key.key, algorithm)
    return jwt.decode(token, bound, options=options, issuer=issuer, audience=audience, leeway=_CLOCK_SKEW)


# Signing in to the console: the authorization code flow, with PKCE.


class _TokenReply(msgspec.Struct):
    id_token: str = ""
    access_token: str = ""
    error: str = ""
    error_description: str | None = None


_redeeming = asyncio.Semaphore(2)
"""Anyone can make up a code, and each costs a request to the issuer."""


async def authorization_url(config: Config, verifier: str, state: str) -> str:
    """Return the issuer's address to which a browser goes to sign in. `verifier` is a secret of this attempt."""
    oidc, console = _sign_in_settings(config)
    query = {
        "response_type": "code",
        "client_id": console.client_id,
        "redirect_uri": f"{console.url}{CALLBACK}",
        "scope": " ".join(dict.fromkeys(["openid", *console.scopes])),
        "state": state,
        "nonce": _sha256(f"nonce{verifier}"),
        "code_challenge": _sha256(verifier),
        "code_challenge_method": "S256",
    }
    discovery = await issuer_of(config, oidc).discovery()
    return str(httpx.URL(discovery.authorization_endpoint).copy_merge_params(query))


async def redeem(config: Config, query: Mapping[str, str], verifier: str) -> Claims:
    """Return the claims of the person whom the issuer sent back with `query`, whose `state` the caller has checked."""
    oidc, console = _sign_in_settings(config)
    if "code" not in query:
        raise _sign_in_failed(f"{query.get('error')}: {query.get('error_description')}", refused=True)
    issuer = issuer_of(config, oidc)
    discovery = await issuer.discovery()
    form = {"grant_type": "authorization_code", "code": query["code"], "code_verifier": verifier}
    form["redirect_uri"] = f"{console.url}{CALLBACK}"
    try:
        async with _redeeming, issuer.client() as client:
            tokens = await _exchange(client, discovery, form, str(console.client_id), config.console_secret)
    except FAILURES as error:
        raise _sign_in_failed(f"{type(error).__name__}: {error}".replace(query["code"] or "\0", "CODE")) from None
    claims = await issuer.claims(tokens.id_token, str(console.client_id))
    if claims.get("nonce") != _sha256(f"nonce{verifier}"):
        raise _invalid_token("This answer belongs to another sign-in. Try again.")
    try:
        return {**await _userinfo(issuer, discovery, tokens.access_token, claims.get("sub")), **claims}
    except FAILURES as error:
        if oidc.grant(claims, config.tenants, "auditor"):  # the ID token is enough
            return claims
        raise _sign_in_failed(f"userinfo: {type(error).__name__}: {error}") from None


def auditor_of_claims(config: Config, claims: Claims) -> Caller:
    """Return the auditor that claims from `redeem` make under the present config, or raise ApiError."""
    oidc, console = config.settings.oidc, config.settings.console
    if not (oidc and console and claims.get("iss") == oidc.issuer and console.client_id in claim_values(claims, "aud")):
        raise _invalid_token("The issuer has changed. Sign in again.")
    return _caller_of_claims(config, oidc, claims, only="auditor")


async def _exchange(
    client: httpx.AsyncClient, discovery: Discovery, form: dict[str, str], client_id: str, secret: str
) -> _TokenReply:
    """Trade a code for tokens. A request may authenticate in one way only (RFC 6749, section 2.3).

    The issuer does not publish which way our client was registered with, so the other is tried after a refusal.
    """
    ways: list[dict[str, Any]] = [{"data": form | {"client_id": client_id}}]
    if secret:
        ways = [
            {"data": form, "auth": (quote_plus(client_id), quote_plus(secret))},
            {"data": form | {"client_id": client_id, "client_secret": secret}},
        ]
        if "client_secret_basic" not in (discovery.token_endpoint_auth_methods_supported or ["client_secret_basic"]):
            ways.reverse()
    causes = []
    for way in ways:
        reply, tokens = await client.post(secure_url(discovery.token_endpoint), **way), _TokenReply()
        with suppress(msgspec.DecodeError):
            tokens = msgspec.json.decode(reply.content, type=_TokenReply)
        if reply.is_success and tokens.id_token:
            return tokens
        causes.append(f"{reply.status_code} {tokens.error or 'and no ID token'}: {tokens.error_description}")
        if tokens.error == "invalid_grant":  # the client was accepted, and the code was not
            break
    raise ValueError(f"the token endpoint answered {'; then '.join(causes)}".replace(secret or "\0", "SECRET"))


async def _userinfo(issuer: Issuer, discovery: Discovery, access_token: str, subject: object) -> Claims:
    """Ask for the person's claims, since some issuers leave groups and roles out of the ID token."""
    if not (discovery.userinfo_endpoint and access_token):
        return {}
    async with issuer.client() as client:
        body = await _get(client, secure_url(discovery.userinfo_endpoint), {"Authorization": f"Bearer {access_token}"})
    claims = msgspec.json.decode(body, type=dict[str, Any])
    if claims.get("sub") != subject:
        raise ValueError("it describes another person than the ID token does")
    return claims


def _sign_in_settings(config: Config) -> tuple[Oidc, ConsoleSettings]:
    oidc, console = config.settings.oidc, config.settings.console
    if not (oidc and console and console.client_id):
        raise ApiError(404, "not_found", "This console has no sign-in through an issuer.")
    return oidc, console


def _sign_in_failed(cause: str, *, refused: bool = False) -> ApiError:
    """Log the cause, which is for the operator, and return the error that the person sees."""
    log.warning("a sign-in failed", extra={"fields": {"cause": cause[:500]}})
    if refused:
        return ApiError(403, "sign_in_refused", "Your company's sign-in refused, or was cancelled.")
    return ApiError(502, "sign_in_failed", "Your company's sign-in did not confirm this. The gateway's log says why.")


def _sha256(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode(errors="replace")).digest()).decode().rstrip("=")
