"""The `oidc` section of dandyroll.yaml, and what a token's claims come to under it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from dandyroll_policies.fields import Duration, Lowercase, Section, TenantsOrAll

Claims = Mapping[str, Any]
Role = Literal["caller", "auditor"]


def secure_url(url: str) -> str:
    parts = urlsplit(url)
    on_loopback = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
    if not (on_loopback or (parts.scheme == "https" and parts.hostname)) or parts.username or parts.port == 0:
        raise ValueError("expected an https:// address with no credentials; http:// is for loopback only")
    return url


class Rule(Section):
    when: dict[str, str | bool | int]
    """Each of these claims must be the value, or a list that holds it."""
    role: Annotated[Role, Lowercase]
    tenants: TenantsOrAll = ()
    tenant_claim: str | None = None

    @model_validator(mode="after")
    def _names_its_tenants(self) -> Self:
        if (self.tenants == ()) == (self.tenant_claim is None):
            raise ValueError("set either tenants or tenant_claim")
        if self.role == "caller" and (self.tenants is None or len(self.tenants) > 1):
            raise ValueError("a caller has one tenant")
        return self

    def matches(self, claims: Claims) -> bool:
        return all(value in claim_values(claims, name) for name, value in self.when.items())

    def reach(self, claims: Claims, known: Collection[str]) -> Collection[str]:
        if self.tenant_claim:
            return [name for name in claim_values(claims, self.tenant_claim) if isinstance(name, str) and name in known]
        return known if self.tenants is None else self.tenants


class Grant(NamedTuple):
    role: Role
    tenants: tuple[str, ...]


class Oidc(Section):
    issuer: Annotated[str, AfterValidator(secure_url)]
    audience: str = Field(min_length=1)
    rules: tuple[Rule, ...] = Field(min_length=1)
    name_claim: str = "sub"
    refresh: Duration = 300
    """How often the issuer's keys are read again."""
    ca_file: Path | None = None

    def grant(self, claims: Claims, known: Collection[str], only: Role | None = None) -> Grant | None:
        """The first rule that matches sets the role. An auditor gets the tenants of every auditor's rule that does."""
        rules = [rule for rule in self.rules if only in (None, rule.role) and rule.matches(claims)]
        if not (rules := [rule for rule in rules if rule.reach(claims, known)]):
            return None
        if rules[0].role == "caller":
            tenants = set(rules[0].reach(claims, known))
            return Grant("caller", tuple(tenants)) if len(tenants) == 1 else None
        audited = {name for rule in rules if rule.role == "auditor" for name in rule.reach(claims, known)}
        return Grant("auditor", tuple(sorted(audited)))


def claim_values(claims: Claims, name: str) -> list[Any]:
    """Dots lead into nested claims, unless a claim has them in its own name. Scopes are separated by spaces."""
    value: Any = claims
    for step in [name] if name in claims else name.split("."):
        value = value.get(step) if isinstance(value, Mapping) else None
    if name in ("scope", "scp") and isinstance(value, str):
        return value.split()
    return value if isinstance(value, list) else [] if value is None else [value]
