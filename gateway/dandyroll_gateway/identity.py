"""Who is calling: bearer tokens, an OIDC issuer's tokens, and pseudonyms for end users."""

import asyncio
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
from dandyroll_policies.settings import Claims, Oidc, Role, claim_values, secure_url

log = logging.getLogger(__name__)

CLOCK_SKEW = 30
_PATIENCE = 5
_FETCH_INTERVAL = 10
"""The least time between two fetches, whatever key ids strangers make up."""
_OUTAGE = 86_400
"""For this long, the keys last seen stand in for an issuer that is down."""
_LARGEST_REPLY = 10**6
# No HMAC: anyone could sign with a public key as the secret.
_ALGORITHMS = {
    "RSA": ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"],
    "EC": ["ES256", "ES384", "ES512"],
    "OKP": ["EdDSA"],
}
FAILURES = (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RecursionError)


class Endpoints(msgspec.Struct):
    issuer: str
    jwks_uri: str
    authorization_endpoint: str = ""
    token_endpoint: str = ""


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


def invalid_token(message: str) -> ApiError:
    return ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


def unavailable() -> ApiError:
    message = "The issuer cannot be reached, so this token cannot be checked."
    return ApiError(503, "issuer_unavailable", message, headers={"retry-after": str(_FETCH_INTERVAL)})


def client_authentication(client_id: str, secret: str) -> httpx.Auth:
    """RFC 6749, section 2.3.1. A public client has no secret."""
    return httpx.BasicAuth(quote_plus(client_id), quote_plus(secret)) if secret else httpx.Auth()


class Issuer:
    def __init__(self, url: str, ca_file: Path | None, refresh: float) -> None:
        self._url, self._ca_file, self._refresh = url, ca_file, refresh
        self._endpoints: Endpoints | None = None
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._tried = self._fetched = -math.inf
        self._down = False
        self._fetching: asyncio.Task[None] | None = None

    async def claims(self, token: str, audience: str, leeway: float = CLOCK_SKEW) -> Claims:
        """Raises ApiError unless the token is this issuer's, for this audience, and at most `leeway` past its end."""
        try:
            claims = _verified(token, await self._key(_key_id(token)), self._url, audience)
        except jwt.InvalidAudienceError:
            raise invalid_token("This token is meant for another audience.") from None
        except jwt.ImmatureSignatureError:
            raise invalid_token("This token is not valid yet.") from None
        except (jwt.PyJWTError, ValueError, TypeError, RecursionError):
            raise invalid_token("This token is not known.") from None
        if not (isinstance(claims["exp"], int | float) and time.time() < claims["exp"] + leeway):
            raise invalid_token("This token has expired.")
        return claims

    async def endpoints(self) -> Endpoints:
        await self._freshen(lacking=self._endpoints is None)
        if self._endpoints is None:
            raise unavailable()
        return self._endpoints

    @asynccontextmanager
    async def client(self) -> AsyncIterator[httpx.AsyncClient]:
        """Whatever is done with it has a few seconds in all. It raises one of FAILURES."""
        async with asyncio.timeout(_PATIENCE):
            # Reading the authorities takes long enough to hold up streams.
            authorities = await asyncio.to_thread(ssl.create_default_context, cafile=self._ca_file)
            async with httpx.AsyncClient(verify=authorities) as client:
                yield client

    async def _key(self, key_id: str | None) -> jwt.PyJWK:
        await self._freshen(lacking=key_id not in self._keys)
        if key_id in self._keys and time.monotonic() - self._fetched < max(_OUTAGE, 2 * self._refresh):
            return self._keys[key_id]
        raise unavailable() if self._down else invalid_token("This token is signed with a key that its issuer lacks.")

    async def _freshen(self, *, lacking: bool) -> None:
        """Only a request that the present keys cannot answer waits for the issuer."""
        now = time.monotonic()
        due = lacking or now - self._fetched > self._refresh
        if due and not self._fetching and now - self._tried > min(_FETCH_INTERVAL, self._refresh):
            self._fetching = asyncio.create_task(self._fetch())
        # After a quiet spell, the keys may have been withdrawn long ago.
        if self._fetching and (lacking or (now - self._fetched > 2 * self._refresh and not self._down)):
            await asyncio.shield(self._fetching)

    async def _fetch(self) -> None:
        try:
            async with self.client() as client:
                discovery = f"{self._url.rstrip('/')}/.well-known/openid-configuration"
                endpoints = msgspec.json.decode(await _get(client, discovery), type=Endpoints)
                if endpoints.issuer != self._url:
                    raise ValueError(f"it calls itself {endpoints.issuer[:200]}; set oidc.issuer to exactly that")
                published = msgspec.json.decode(await _get(client, secure_url(endpoints.jwks_uri)), type=_KeySet)
            self._endpoints, self._keys = endpoints, _signing_keys(published)
            self._fetched, self._down = time.monotonic(), False
        except Exception as error:  # nobody may be waiting to hear of it
            self._down = True
            cause = f"{type(error).__name__}: {error}"
            log.error("the issuer's keys could not be read", extra={"fields": {"issuer": self._url, "cause": cause}})
        finally:
            self._tried, self._fetching = time.monotonic(), None


async def _get(client: httpx.AsyncClient, url: str) -> bytearray:
    body = bytearray()
    async with client.stream("GET", url) as reply:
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
    """All but the expiry, which is the one thing that changes."""
    options: Any = {"require": ["exp"], "verify_exp": False}
    if (algorithm := jwt.get_unverified_header(token).get("alg")) not in _ALGORITHMS[str(key.key_type)]:
        raise jwt.InvalidAlgorithmError
    bound = jwt.Key.load(key.key, algorithm)
    return jwt.decode(token, bound, options=options, issuer=issuer, audience=audience, leeway=CLOCK_SKEW)


LONGEST_NAME = 64

_issuers = lru_cache(maxsize=1)(Issuer)  # so that the keys outlive a reload


async def identify(config: Config, headers: Mapping[str, str]) -> Caller:
    """Raises ApiError. Anthropic's clients send the token in x-api-key, and Azure's in api-key."""
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    bearer = bearer if scheme.lower() == "bearer" else ""
    if bearer and (caller := config.caller(bearer)):
        return caller
    offered = bearer, headers.get("x-api-key", ""), headers.get("api-key", "")
    if not (tokens := [token.strip() for token in offered if token.strip()]):
        raise invalid_token("Send your token as `Authorization: Bearer <token>`.")
    # Some clients fill a second header with a placeholder.
    return await caller_of(config, next((token for token in tokens if _may_be_known(config, token)), tokens[0]))


async def caller_of(config: Config, token: str) -> Caller:
    if caller := config.caller(token):
        return caller
    if not ((oidc := config.settings.oidc) and _may_be_known(config, token)):
        raise invalid_token("This token is not known.")
    return caller_of_claims(config, oidc, await issuer_of(config, oidc).claims(token, oidc.audience))


def issuer_of(config: Config, oidc: Oidc) -> Issuer:
    return _issuers(oidc.issuer, oidc.ca_file and config.folder / oidc.ca_file, oidc.refresh)


def caller_of_claims(config: Config, oidc: Oidc, claims: Claims, only: Role | None = None) -> Caller:
    if not (grant := oidc.grant(claims, config.tenants, only)):
        message = "The token is valid, but its claims give it no tenant here, or several where it can have only one."
        raise ApiError(403, "no_tenant", message)
    tenants = {name: config.tenants[name] for name in grant.tenants}
    return Caller(_name(claims, oidc.name_claim), tenants, grant.role == "caller", grant.role == "auditor")


def _may_be_known(config: Config, token: str) -> bool:
    return token.count(".") == 2 or config.caller(token) is not None


def _name(claims: Claims, claim: str) -> str:
    """No name in the files has a colon. A name that is cut keeps a digest of the whole, to stay apart from others."""
    own = next(map(str, claim_values(claims, claim)), "")
    name = "oidc:" + quote(own, safe="@:/|+", errors="surrogatepass")
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME - 9]}~{hashlib.sha256(name.encode()).hexdigest()[:8]}"


_LONGEST_USER = 1024


def pseudonym(config: Config, tenant: str, user: str) -> str | None:
    """Sixteen hex digits, which differ between tenants. None for a tenant that records no pseudonyms."""
    if not (user and tenant in config.tenants and config.tenants[tenant].pseudonyms):
        return None
    message = f"{tenant}\0{user[:_LONGEST_USER]}".encode(errors="surrogatepass")
    return hmac.digest(config.pseudonym_secret.encode(), message, "sha256")[:8].hex()
