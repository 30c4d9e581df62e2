"""One gateway for all of the console's tests, with a few responses of each tenant in its ledger."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import redis

from dandyroll_engine.keys import read_key
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_harness.gateway import ensure_key, gateway, write_config
from dandyroll_harness.issuer import AUDIENCE, Issuer
from dandyroll_harness.processes import free_port, redis_server
from dandyroll_harness.scripted_backend import MODEL, scripted_backend
from tests.detect.conftest import human, model  # noqa: F401

HOSTILE = '<img src=x onerror="alert(1)">'
HUMAN = f"Dear Ann, {HOSTILE} </textarea><script>alert(2)</script> see you at noon on Friday."
TENANTS = {
    "acme": {"watermark": {"key": "acme-1"}, "public_detections_per_minute": 20},
    "globex": {"watermark": {"key": "globex-1"}},
    "hooli": {"watermark": "off"},
    "initech": {"watermark": {"key": "initech-1"}, "public_detections_per_minute": 2},
}
PEOPLE = {"ann": {"groups": ["legal"], "name": "Ann Lee"}, "bob": {"groups": ["sales"]}}


@pytest.fixture(scope="session")
def site(tmp_path_factory, model):  # noqa: F811
    folder, port = tmp_path_factory.mktemp("console"), free_port()
    url = f"http://127.0.0.1:{port}"
    issuer = Issuer(folder, PEOPLE, f"{url}/console/callback")
    ensure_key(folder, "acme-1")
    create_signing_key(folder / "keys")
    (folder / "console.secret").write_text("secret")
    with ExitStack() as redis_running, scripted_backend(folder / "keys") as backend:
        store = redis_running.enter_context(redis_server(folder / "redis"))
        rules = [{"when": {"groups": "legal"}, "role": "auditor", "tenants": "all"}]
        write_config(
            folder,
            [{"url": backend.url, "watermark": "plugin", "tokenizer": model.tokenizer}],
            TENANTS,
            redis=store.url,
            seals={"every": "1s"},
            oidc={"issuer": issuer.url, "audience": AUDIENCE, "rules": rules},
            console={"url": url, "client_id": "console", "client_secret_file": "console.secret"},
        )

        @contextmanager
        def redis_down():
            with redis.from_url(store.url) as client:
                client.save()
            redis_running.close()
            try:
                yield
            finally:
                redis_running.enter_context(redis_server(folder / "redis", port=store.port))

        def marked(tokens, key="acme-1", **options):
            return model.text(tokens, Watermark(key=key), read_key(folder / "keys", key), **options)

        with gateway(folder, port=port) as running:

            def ask(tenant, workload, **fields):
                reply = running.client(tenant, timeout=600).chat.completions.with_raw_response.create(
                    model=MODEL,
                    messages=[{"role": "user", "content": "Write a story about a lighthouse keeper."}],
                    extra_headers={"x-dandyroll-workload": workload},
                    **{"temperature": 1} | fields,
                )
                return reply.headers["x-request-id"]

            ids = [
                ask("acme", "story", max_tokens=150),
                ask("globex", "private", max_tokens=3),
                ask("acme", HOSTILE, max_tokens=3, temperature=0),
                ask("acme", "titles", max_tokens=1, n=55),
                ask("hooli", "chat", max_tokens=150),
                ask("initech", "memos", max_tokens=3),
            ]
            running.records_of(ids)
            yield SimpleNamespace(
                **vars(running), issuer=issuer, redis_url=store.url, redis_down=redis_down, marked=marked,
                story=marked(150), story_id=ids[0], other_id=ids[1],
            )  # fmt: skip
