"""A real `dandyroll serve`, on a config folder that the test writes."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import httpx
import openai
import psutil
import yaml

from dandyroll_engine.keys import key_path
from dandyroll_harness.processes import DANDYROLL, dandyroll, free_port, running, wait_until
from dandyroll_policies.config import token_digest


def api_token(tenant):
    return f"api-token-of-{tenant}"


def auditor_token(tenant):
    return f"auditor-token-of-{tenant}"


def ensure_key(folder, key_id):
    """Seeded by its id, so that a test meets the same marked texts on every run."""
    (folder / "keys").mkdir(parents=True, exist_ok=True)
    if not (path := key_path(folder / "keys", key_id)).exists():
        path.touch(0o600)
        path.write_text(f"{random.Random(key_id).getrandbits(64)}\n")


def write_tenant(folder, name, **fields):
    """With the two tokens above, and a new key for each id that has none."""
    for policy in (fields, *fields.get("models", {}).values()):
        if isinstance(mark := policy.get("watermark"), dict) and "key" in mark:
            ensure_key(folder, mark["key"])
    tokens = {"api_keys": [token_digest(api_token(name))], "auditor_keys": [token_digest(auditor_token(name))]}
    (folder / "tenants").mkdir(parents=True, exist_ok=True)
    (folder / "tenants" / f"{name}.yaml").write_text(yaml.safe_dump(tokens | fields))


def write_config(folder, backends, tenants, **settings):
    """`backends` is the list of dandyroll.yaml; `tenants` maps a name to the fields of its file.

    A backend is declared to be one engine, which saves probes. Give `engines: None` for the gateway's default.
    """
    declared = [{"engines": 1} | backend for backend in backends]
    backends = [{name: value for name, value in each.items() if value is not None} for each in declared]
    for name, fields in tenants.items():
        write_tenant(folder, name, **fields)
    (folder / "dandyroll.yaml").write_text(yaml.safe_dump({"backends": backends, **settings}))
    return folder


@dataclass
class RunningGateway:
    folder: Path
    url: str
    process: Popen
    log: Path

    def client(self, tenant, **options):
        options.setdefault("http_client", openai.DefaultHttpxClient(verify=False))
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_token(tenant), max_retries=0, **options)

    def http(self, token):
        """The address is plain HTTP, and loading certificates would cost 20 ms for each client."""
        return httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {token}"}, timeout=600, verify=False)

    def receipt(self, tenant, request_id):
        """With scores. Its own fields are those of the first choice; `records` has all."""
        with self.http(auditor_token(tenant)) as http:
            return http.get(f"/v1/receipts/{request_id}").raise_for_status().json()

    def records(self):
        """Those that have arrived."""
        return [
            json.loads(line) for line in dandyroll("audit", "--config", self.folder, "--records").stdout.splitlines()
        ]

    def records_of(self, ids):
        """Once each of these requests has one."""

        def arrived():
            found = [record for record in self.records() if record["id"] in wanted]
            return found if {record["id"] for record in found} == wanted else None

        wanted = set(ids)
        return wait_until(arrived)

    def logged(self, message=None):
        lines = [json.loads(line) for line in self.log.read_text().splitlines() if line.endswith("}")]
        return [line for line in lines if message in (None, line["message"])]

    def stop(self):
        """Drain and flush."""
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log.read_text()


@contextmanager
def gateway(folder, *flags, env=None, port=None, timeout=600):
    """Ready, which means that the backends have been probed."""
    port = port or free_port()
    url, log = f"http://127.0.0.1:{port}", folder / f"gateway-{port}.log"

    def ready():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz", verify=False).status_code == 200

    with running([*DANDYROLL, "serve", "--config", folder, "--listen", port, *flags], log, env) as process:
        wait_until(ready, timeout)
        yield RunningGateway(folder, url, process, log)


@contextmanager
def peak_growth(running, recursive=True):
    """Of the resident memory of the gateway's processes, each from when it was first seen. Yields a function."""
    root, first, peak, done = psutil.Process(running.process.pid), {}, [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            with suppress(psutil.Error):
                sizes = {each.pid: each.memory_info().rss for each in root.children(recursive)}
                peak.append(sum(size - first.setdefault(pid, size) for pid, size in sizes.items()))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        wait_until(lambda: first)
        try:
            yield lambda: max(peak)
        finally:
            done.set()
