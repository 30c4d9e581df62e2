"""Tokens from a real issuer, at a real gateway."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from dandyroll_harness.calls import CHAT, body, chat
from dandyroll_harness.gateway import gateway, write_config
from dandyroll_harness.issuer import AUDIENCE, Issuer
from dandyroll_harness.processes import redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend

pytestmark = pytest.mark.slow

CLAIMS = {
    "billing": {"groups": ["staff", "acme-apps"]},
    "compliance": {"groups": ["auditors"]},
    "stranger": {"groups": ["staff"]},
    "news-bot": {"org": {"team": "news"}},
}
RULES = [
    {"when": {"groups": "acme-apps"}, "role": "caller", "tenants": ["acme"]},
    {"when": {"groups": "auditors"}, "role": "auditor", "tenants": "all"},
    {"when": {}, "role": "caller", "tenant_claim": "org.team"},
]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oidc")
    tenants = {name: {"watermark": {"key": f"{name}-1"}} for name in ("acme", "news")}

    @contextmanager
    def start(**oidc):
        issuer = Issuer(tmp_path_factory.mktemp("issuer"), CLAIMS)
        oidc |= {"issuer": issuer.url, "audience": AUDIENCE, "rules": RULES}
        write_config(folder, [{"url": backend.url, "watermark": "plugin"}], tenants, redis=redis.url, oidc=oidc)
        with gateway(folder) as running:
            yield running, issuer

    with scripted_backend(folder / "keys") as backend, redis_server(folder / "redis") as redis:
        yield start


def call(running, token):
    with running.http(token) as http:
        return http.post(CHAT, json=body(max_tokens=5))


def signed(issuer, key=None, algorithm="RS256", kid="one", **changes):
    claims = {"iss": issuer.url, "aud": AUDIENCE, "exp": time.time() + 600, **CLAIMS["billing"]} | changes
    key = None if algorithm == "none" else jwt.Key.load(key or issuer.keys["one"], algorithm)
    return jwt.encode({name: value for name, value in claims.items() if value}, key, algorithm, {"kid": kid})


def test_claims_decide_the_tenant_and_role_and_nothing_else_is_let_in(start):
    with start() as (running, issuer), issuer.running("one"):
        tokens = {name: issuer.token(name) for name in CLAIMS}
        for name, tenant in (("billing", "acme"), ("news-bot", "news")):
            assert running.receipt(tenant, call(running, tokens[name]).headers["x-request-id"])["key"] == f"{tenant}-1"
        assert [call(running, tokens[name]).status_code for name in ("compliance", "stranger")] == [403, 403]
        for name, status in (("compliance", 200), ("billing", 403)):
            with running.http(tokens[name]) as http:
                assert http.get("/v1/audit").status_code == status

        assert call(running, signed(issuer)).status_code == 200
        refused = [
            issuer.token("billing", audience="urn:other"),
            signed(issuer, exp=time.time() - 60),
            signed(issuer, exp=None),
            signed(issuer, exp="never"),
            signed(issuer, nbf=time.time() + 600),
            signed(issuer, iss="https://other.example"),
            signed(issuer, rsa.generate_private_key(65537, 2048)),
            signed(issuer, algorithm="none"),
            signed(issuer, "x" * 32, "HS256"),
            "a.b.c",
            "..",
        ]
        assert call(running, signed(issuer, aud="urn:damaged") + '"').status_code == 401  # each cause is logged once
        assert [call(running, token).status_code for token in refused] == [401] * len(refused)
        assert "`aud`" in call(running, refused[0]).text and "`iss`" in call(running, refused[5]).text
        logged = running.logged("a token was refused")
        assert {(line.get("iss"), line.get("aud"), line.get("expected_aud")) for line in logged} >= {
            (issuer.url, "urn:other", AUDIENCE),
            ("https://other.example", AUDIENCE, AUDIENCE),
            (issuer.url, "urn:damaged", AUDIENCE),
        }
        assert logged[0]["missing_claims"] == ["org.team"]

        before, began = issuer.key_fetches, time.monotonic()
        assert {call(running, signed(issuer, kid=f"made-up-{n}")).status_code for n in range(30)} == {401}
        assert issuer.key_fetches - before <= 1 + (time.monotonic() - began) / 10
        assert not any(part in running.log.read_text() for token in tokens.values() for part in token.split("."))


def test_keys_are_followed_as_they_rotate_and_outlast_an_outage(start):
    with start(refresh="1s") as (running, issuer), ExitStack() as up:
        with issuer.running("one"):
            old = issuer.token("billing")
        assert call(running, old).json()["error"]["code"] == "issuer_unavailable"
        assert running.logged("the issuer's keys could not be read")

        with issuer.running("two", "one"):
            new = issuer.token("billing")
            wait_until(lambda: call(running, new).status_code == call(running, old).status_code == 200)

        process = up.enter_context(issuer.running("two"))
        wait_until(lambda: call(running, old).status_code == 401)

        process.send_signal(signal.SIGSTOP)  # it takes connections and never answers
        with ThreadPoolExecutor() as pool:
            time.sleep(1.1)
            waiting = pool.submit(call, running, signed(issuer, kid="three"))
            assert chat(running, stream=True).status_code == 200
            assert not waiting.done()
            assert waiting.result().status_code == 503
        assert call(running, new).status_code == 200
