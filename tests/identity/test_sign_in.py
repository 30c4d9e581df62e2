"""The console's sign-in, against a real issuer that is as strict as the big ones."""

from contextlib import contextmanager

import pytest

from dandyroll_gateway import identity
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import write_config
from dandyroll_harness.issuer import AUDIENCE, Issuer
from dandyroll_policies.config import load_config

pytestmark = pytest.mark.slow

CONSOLE, VERIFIER = "https://console.invalid", "v" * 43
PEOPLE = {"ann": {"groups": ["auditors"]}, "bob": {"groups": ["staff"]}}


@contextmanager
def issuer_and_config(folder, **options):
    issuer = Issuer(folder, PEOPLE, CONSOLE + identity.CALLBACK, **options)

    def config(secret="secret", **changes):
        (folder / "console.secret").write_text(secret)
        client = {"client_id": "console", "client_secret_file": "console.secret"} if secret else {"client_id": "public"}
        rules = [{"when": {"groups": "auditors"}, "role": "auditor", "tenants": "all"}]
        oidc = {"issuer": issuer.url, "audience": AUDIENCE, "rules": rules} | changes
        tenants = {"acme": {"watermark": "off"}}
        return load_config(write_config(folder, [], tenants, oidc=oidc, console={"url": CONSOLE, **client}))

    with issuer.running("one"):
        yield issuer, config


async def claims_of(issuer, config, person):
    query = issuer.sign_in(await identity.authorization_url(config, VERIFIER, "state"), person)
    return await identity.redeem(config, query, VERIFIER)


@pytest.mark.parametrize(("way", "userinfo"), [("basic", False), ("post", True)])
async def test_it_works_whichever_way_the_secret_goes_and_the_groups_come(tmp_path, caplog, way, userinfo):
    with issuer_and_config(tmp_path, way=way, userinfo=userinfo) as (issuer, config):
        for secret in ("secret", ""):
            claims = await claims_of(issuer, config(secret), "ann")
            auditor = identity.auditor_of_claims(config(secret), claims)
            assert (auditor.token_name, auditor.may_audit, auditor.all_tenants) == ("oidc:ann", True, True)
        with pytest.raises(ApiError, match="Sign in again"):
            identity.auditor_of_claims(config(), claims)
        with pytest.raises(ApiError, match="no tenant"):
            identity.auditor_of_claims(config(), await claims_of(issuer, config(), "bob"))

        with pytest.raises(ApiError, match="did not confirm"):
            await claims_of(issuer, config("barley"), "ann")
        with pytest.raises(ApiError, match="did not confirm"):
            await identity.redeem(config(), {"code": "made-up"}, VERIFIER)
        with pytest.raises(ApiError, match="refused"):
            await identity.redeem(config(), {"error": "invalid_scope"}, VERIFIER)
    causes = [record.fields["cause"] for record in caplog.records if record.message == "a sign-in failed"]
    assert all(
        word in cause for word, cause in zip(("invalid_client", "invalid_grant", "invalid_scope"), causes, strict=True)
    )
    assert "barley" not in str(causes)


def test_check_reads_the_issuers_keys_and_names_a_misspelt_issuer(tmp_path):
    with issuer_and_config(tmp_path) as (issuer, config):
        config()
        assert "ok    issuer: read 1 signing key(s)" in invoke("check", "--config", tmp_path, check=False).stdout
        config(issuer=f"{issuer.url}/")
        output = invoke("check", "--config", tmp_path, check=False).stdout
    assert f"FAIL  issuer: {issuer.url}/: it calls itself {issuer.url};" in output
