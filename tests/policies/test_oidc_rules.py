import pytest
from pydantic import ValidationError

from dandyroll_policies.settings import Oidc, claim_values

RULES = [
    {"when": {"scope": "generate", "email_verified": True}, "role": "caller", "tenant_claim": "https://x.example/team"},
    {"when": {"realm_access.roles": "audit-a"}, "role": "auditor", "tenants": ["a"]},
    {"when": {"realm_access.roles": "audit-b"}, "role": "auditor", "tenants": ["b"]},
]
CALLER = {"scope": "openid generate", "email_verified": True, "https://x.example/team": "c"}


def section(**changes):
    return Oidc.model_validate({"issuer": "https://x.example", "audience": "d", "rules": RULES} | changes)


@pytest.mark.parametrize(
    ("claims", "grant"),
    [
        (CALLER, ("caller", ("c",))),
        (CALLER | {"realm_access": {"roles": ["audit-a"]}}, ("caller", ("c",))),
        (CALLER | {"email_verified": False}, None),
        (CALLER | {"scope": "regenerate"}, None),
        (CALLER | {"https://x.example/team": ["b", "c"]}, None),
        (CALLER | {"https://x.example/team": ["unknown", {}]}, None),
        ({"realm_access": {"roles": ["audit-b", "audit-a"]}}, ("auditor", ("a", "b"))),
        ({"realm_access": {"roles": "audit-ab"}}, None),
        ({"realm_access": "audit-a"}, None),
    ],
)
def test_claims_give_one_role_and_only_the_tenants_of_that_role(claims, grant):
    assert section().grant(claims, {"a", "b", "c"}) == grant


def test_a_dot_leads_into_a_claim_or_belongs_to_its_name():
    claims = {"kubernetes": {"io": 1}, "kubernetes.io": {"namespace": "news", "serviceaccount": {"name": "bot"}}}
    assert claim_values(claims, "kubernetes.io.namespace") == ["news"]
    assert claim_values(claims, "kubernetes.io.serviceaccount.name") == ["bot"]
    assert claim_values(
        {"resource_access": {"app.example": {"roles": ["a"]}}}, "resource_access.app.example.roles"
    ) == ["a"]
    assert claim_values(claims, "kubernetes.io.pod") == claim_values(claims, "kubernetes.io.namespace.name") == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"issuer": "http://x.example"}, "https://"),
        ({"rules": [{"role": "auditor", "tenants": "all"}]}, "when"),
        ({"rules": [{"when": {}, "role": "auditor"}]}, "either tenants or tenant_claim"),
        ({"rules": [{"when": {}, "role": "auditor", "tenants": None}]}, "expected all"),
        ({"rules": [{"when": {}, "role": "caller", "tenants": "all"}]}, "one tenant"),
    ],
)
def test_an_unsafe_section_is_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        section(**changes)
