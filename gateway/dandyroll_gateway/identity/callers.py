"""From a request's token to its caller."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote

from dandyroll_gateway.identity.issuer import Issuer, invalid_token
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.oidc import Claims, Oidc, Role, claim_values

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
