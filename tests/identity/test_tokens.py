"""Tenants and tokens, managed by command beside a running gateway."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from multidict import CIMultiDict

from dandyroll_gateway.identity import identify, pseudonym
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_harness.calls import CHAT, body
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import gateway
from dandyroll_harness.processes import dandyroll, free_port, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_policies.config import load_config, token_digest
from dandyroll_policies.files import ConfigError

PORT = free_port()


@pytest.fixture
def run(tmp_path):
    invoke("init", tmp_path, "--plugin", "--backend", f"http://127.0.0.1:{PORT}")
    return lambda line, **options: invoke(*line.split(), "--config", tmp_path, **options)


def rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
def test_a_new_tenant_and_token_are_served_until_the_token_is_revoked(run, tmp_path):
    def status(token, header="Authorization"):
        headers = {header: f"Bearer {token}" if header == "Authorization" else token}
        return httpx.post(running.url + CHAT, json=body(max_tokens=5), headers=headers, timeout=60).status_code

    with scripted_backend(tmp_path / "keys", port=PORT), gateway(tmp_path) as running:
        first, _ = re.findall(r"dr-\S+", run("tenants add news").stdout)
        before = (tmp_path / "tenants/news.yaml").read_bytes()
        token = run("token --tenant news --name billing").stdout.strip()
        wait_until(lambda: status(token) == 200)
        assert [status(token, "x-api-key"), status(token, "api-key"), status("dr-no", "x-api-key")] == [200, 200, 401]
        assert token not in (tmp_path / "tenants/news.yaml").read_text()

        run("token revoke billing")
        wait_until(lambda: status(token) == 401)
        assert status(first) == 200
        revoked = running.logged("a policy changed")[-1]
        assert (revoked["file"], list(map(len, revoked["changed"]["api_keys"]))) == ("tenants/news.yaml", [2, 1])
        assert (tmp_path / "tenants/news.yaml").read_bytes() == before

        assert "Sign in" in httpx.get(running.url, timeout=60).text
        with (tmp_path / "dandyroll.yaml").open("a") as settings:
            settings.write("console: off\n")
        wait_until(lambda: httpx.get(running.url, timeout=60).status_code == 404)
    assert [(row["tenant"], row["key"]) for row in rows(run("tenants list --format json"))] == [
        ("acme", "acme-1"),
        ("news", "news-1"),
    ]


def test_an_auditor_reaches_the_tenants_given_and_no_others(run, tmp_path):
    run("tenants add news")
    both = run("token --tenant acme --tenant news --name legal --auditor").stdout.strip()
    every = run("token --all-tenants --name board --auditor").stdout.strip()
    run("tenants add late")
    config = load_config(tmp_path)
    assert (list(config.caller(both).tenants), len(config.caller(every).tenants)) == (["acme", "news"], 3)
    assert not config.caller(every).may_generate
    assert [row["name"] for row in rows(run("token list --tenant late --format json"))] == ["app", "auditor", "board"]
    assert "# Prometheus" in (tmp_path / "dandyroll.yaml").read_text()
    run("token revoke board")
    assert load_config(tmp_path).caller(every) is None


async def outcome(folder, token, *headers, **options):
    """The caller, or the code of the refusal."""
    try:
        return await identify(load_config(folder), CIMultiDict([("x-api-key", token), *headers]), **options)
    except ApiError as error:
        return error.code


async def test_only_a_trusted_proxy_names_the_tenant_and_only_one_of_its_own(run, tmp_path):
    for name in ("news", "gone", "other"):
        run(f"tenants add {name}")
    tenants = "--tenant acme --tenant news --tenant gone"
    proxy = run(f"token --proxy {tenants} --name edge --tenant-header X-Team --user-header x-who").stdout.strip()
    plain = run("token --tenant acme --name plain").stdout.strip()
    run("tenants retire gone")

    about = ("X-WHO", "ann"), ("x-dandyroll-workload", "mail")
    caller = await outcome(tmp_path, proxy, ("x-team", "news"), *about)
    assert (list(caller.tenants), caller.token_name, caller.user, caller.workload) == (["news"], "edge", "ann", "mail")
    assert (caller.may_generate, caller.may_audit) == (True, False)
    for name in ("other", "gone", "nobody", "acme, news"):
        assert await outcome(tmp_path, proxy, ("x-team", name)) == "unknown_tenant"
    assert await outcome(tmp_path, proxy) == await outcome(tmp_path, proxy, ("x-team", "")) == "tenant_required"
    assert await outcome(tmp_path, proxy, ("x-team", "acme"), ("X-Team", "news")) == "repeated_header"
    assert await outcome(tmp_path, plain, ("x-team", "news")) == "untrusted_token"
    assert (await outcome(tmp_path, plain, ("x-team", "acme"), *about)).user is None


async def test_a_token_for_verdicts_passes_nowhere_else(run, tmp_path):
    token = run("token --verdicts --tenant acme --name regulator").stdout.strip()
    assert await outcome(tmp_path, token) == "verdicts_only"
    caller = await outcome(tmp_path, token, for_verdict=True)
    assert (list(caller.tenants), caller.may_generate, caller.may_audit) == (["acme"], False, False)
    assert rows(run("token list --format json"))[-1]["role"] == "verdicts"
    run("token revoke regulator")
    assert await outcome(tmp_path, token, for_verdict=True) == "invalid_api_key"


def test_a_token_with_no_name_is_made_as_ever_and_revoked_by_its_digest(run, tmp_path):
    token, digest = re.fullmatch(r"Token:  (\S+)\nDigest: (\S+)\n", invoke("token").stdout).groups()
    assert digest == token_digest(token)
    (tmp_path / "tenants/old.yaml").write_text(f'api_keys: ["{digest}"]  # by hand\nwatermark: off\n')
    (listed,) = rows(run("token list --tenant old --format json"))
    run(f"token revoke {listed['digest']}")
    assert (tmp_path / "tenants/old.yaml").read_text() == "api_keys: []  # by hand\nwatermark: off\n"


def test_commands_at_once_lose_no_token(run, tmp_path):
    def issue(name):
        return dandyroll("token", "--tenant", "acme", "--name", name, "--config", tmp_path).stdout.strip()

    with ThreadPoolExecutor(4) as pool:
        tokens = list(pool.map(issue, range(4)))
    assert all(map(load_config(tmp_path).caller, tokens))


def test_a_mistake_is_named_and_changes_nothing(run, tmp_path):
    before = load_config(tmp_path)
    for line, cause in {
        "token --tenant acme --name auditor": "has a token named auditor",
        "token --tenant acne --name x": "no tenant acne",
        "token --tenant acme --name a:b": "a token's name is",
        "token --all-tenants --name x": "only an --auditor",
        "token --tenant acme --name x --proxy --auditor": "one of --auditor",
        "token --tenant acme --name x --proxy --user-header Authorization": "carries credentials",
        "token --tenant acme --name x --proxy --tenant-header a:b": "a header's name",
        "token --tenant acne --name x --verdicts": "no tenant acne",
        "token revoke app": "the last token",
        "token revoke dr-hunter2": "no token has that name",
        "tenants add acme": "exists already",
        "tenants add ../x": "a tenant's name is",
    }.items():
        result = run(line, check=False)
        assert (bool(result.exit_code), result.stdout) == (True, "")
        assert cause in result.stderr and "hunter2" not in result.stderr
    assert load_config(tmp_path) == before


def test_a_pseudonym_is_off_by_default_and_differs_by_user_tenant_and_secret(run, tmp_path):
    for name in "ab":
        (tmp_path / f"tenants/{name}.yaml").write_text("watermark: off\npseudonyms: true")
    config = load_config(tmp_path)
    assert pseudonym(config, "acme", "ann") is None
    (tmp_path / "pseudonyms.secret").write_text("x" * 32)
    other = load_config(tmp_path)
    cases = [
        (config, "a", "ann"),
        (config, "a", "ann"),
        (config, "a", "\ud800"),
        (config, "b", "ann"),
        (other, "a", "ann"),
    ]
    assert len({pseudonym(*case) for case in cases}) == 4
    (tmp_path / "pseudonyms.secret").write_text("short")
    with pytest.raises(ConfigError, match="32 random characters"):
        load_config(tmp_path)


def test_a_new_signing_key_keeps_the_earlier_public_key(run, tmp_path):
    private, public = (tmp_path / "keys/signing.pem").read_text(), (tmp_path / "keys/signing.pub").read_text()
    run("keys rotate-signing")
    assert (tmp_path / "keys/signing.pem").read_text() != private
    assert (now := (tmp_path / "keys/signing.pub").read_text()).endswith(public) and now != public
