"""A real OIDC issuer on loopback."""

import json
from contextlib import contextmanager
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from dandyroll_harness.processes import free_port, running, wait_until
from dandyroll_harness.tools import node_module, tool

AUDIENCE = "urn:dandyroll"


class Issuer:
    """`claims` maps each name, which is both a machine client and a person, to the claims of its tokens.

    The client `console` must send its secret in this `way`. With `userinfo`, ID tokens leave the claims out.
    """

    def __init__(self, folder, claims, redirect="http://127.0.0.1/unused", way="basic", userinfo=False):
        self.url, self.keys = f"http://127.0.0.1:{free_port()}", {}
        self._folder, self._log = folder, folder / "issuer.log"
        self._settings = {"url": self.url, "claims": claims, "redirect": redirect, "way": way, "userinfo": userinfo}

    @contextmanager
    def running(self, *key_ids):
        """It publishes these keys, and signs with the first."""
        for key_id in set(key_ids) - self.keys.keys():
            self.keys[key_id] = rsa.generate_private_key(65537, 2048)
        keys = [RSAAlgorithm.to_jwk(self.keys[key_id], as_dict=True) | {"kid": key_id} for key_id in key_ids]
        for key in keys:
            del key["key_ops"]
        library = str(node_module("oidc-provider") / "lib/index.js")
        (settings := self._folder / "issuer.json").write_text(
            json.dumps(self._settings | {"keys": keys, "library": library})
        )
        self._log.write_text("")

        def listens():
            assert process.poll() is None, self._log.read_text()
            return "listening" in self._log.read_text()

        with running([tool("node"), Path(__file__).with_suffix(".mjs"), settings], self._log) as process:
            wait_until(listens, 120)
            yield process

    def token(self, client, audience=AUDIENCE):
        form = {"grant_type": "client_credentials", "resource": audience}
        return httpx.post(f"{self.url}/token", data=form, auth=(client, "secret"), timeout=60).json()["access_token"]

    def sign_in(self, url, person):
        """Go through its login and consent forms from `url` on. Returns the query with which it sends us back."""
        with httpx.Client(timeout=60) as browser:
            prompts = iter(("login", "consent"))
            while (url := httpx.URL(self.url).join(url)).port == httpx.URL(self.url).port:
                if "/interaction/" in url.path:
                    reply = browser.post(url, data={"prompt": next(prompts), "login": person, "password": "any"})
                else:
                    reply = browser.get(url)
                url = reply.headers["location"]
        return url.params

    @property
    def key_fetches(self):
        return self._log.read_text().count("GET /jwks")
