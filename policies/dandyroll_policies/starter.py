"""A new config folder or tenant, readable by its owner only."""

import json
import re
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from dandyroll_engine.files import atomic_write
from dandyroll_engine.keys import create_key
from dandyroll_policies.config import SETTINGS_FILE, TENANT_NAME_PATTERN, TENANT_NAME_RULE, tenant_files, token_digest
from dandyroll_policies.editing import new_token
from dandyroll_policies.files import ConfigError
from dandyroll_policies.settings import Settings

_SETTINGS = """\
listen: {listen}
# metrics_listen: 127.0.0.1:9464     # Prometheus; keep it out of the tenants' reach
# redis: redis://127.0.0.1:6379      # left out, an embedded server keeps the records in ./state

# `dandyroll check` probes each backend, and prints the `vllm serve` line for one that does not match.
backends:
  - url: {url}
    # For stock vLLM, what it was started with. For one started with `dandyroll vllm-args`, just: plugin
    watermark: {backend_mark}
    # api_key_file: backend.secret   # if vLLM runs with --api-key
"""

_TENANT = """\
# Digests of bearer tokens. `dandyroll token --tenant {tenant} --name NAME` adds another.
api_keys:
  - {{name: app, digest: "{api_digest}"}}
auditor_keys:           # may see scores, reports and the detector
  - {{name: auditor, digest: "{auditor_digest}"}}

# With a single key (scheme: gumbel), one prompt gives much the same text every time.
watermark: {mark}

# Temperature 0, top_k 1 and beam search leave no room for a mark.
unmarkable: warn        # or near_ties, raise_temperature, reject
allow_opt_out: false
retention: 90d
"""


class Tokens(NamedTuple):
    api: str
    auditor: str


def write_starter(folder: Path, tenant: str, backend_url: str, *, plugin: bool, listen: str) -> Tokens:
    settings_file = folder / SETTINGS_FILE
    if settings_file.exists():
        raise ConfigError(f"{settings_file} exists already; nothing was changed")
    backend_mark = "plugin" if plugin else _mark(tenant)
    with ExitStack() as undo:  # half a folder would be in the way of the next try
        tokens = _write_tenant(folder, tenant, undo)
        if not (secret_file := folder / Settings().pseudonym_secret_file).exists():
            _write(secret_file, f"{secrets.token_hex(32)}\n", undo)
        _write(
            settings_file, _SETTINGS.format(listen=listen, url=json.dumps(backend_url), backend_mark=backend_mark), undo
        )
        undo.pop_all()
    return tokens


def add_tenant(folder: Path, tenant: str) -> Tokens:
    """With a key and two tokens of its own."""
    with ExitStack() as undo:
        tokens = _write_tenant(folder, tenant, undo)
        undo.pop_all()
    return tokens


def _write_tenant(folder: Path, tenant: str, undo: ExitStack) -> Tokens:
    if not re.fullmatch(TENANT_NAME_PATTERN, tenant):
        raise ConfigError(TENANT_NAME_RULE)
    if taken := [path for path in tenant_files(folder) if path.stem == tenant]:
        raise ConfigError(f"{taken[0]} exists already; nothing was changed")
    for path in (folder, folder / "keys", folder / "tenants"):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    undo.callback(create_key(folder / "keys", f"{tenant}-1").unlink)
    tokens = Tokens(new_token(), new_token())
    digests = {"api_digest": token_digest(tokens.api), "auditor_digest": token_digest(tokens.auditor)}
    _write(folder / "tenants" / f"{tenant}.yaml", _TENANT.format(tenant=tenant, mark=_mark(tenant), **digests), undo)
    return tokens


def _mark(tenant: str) -> str:
    return f"{{key: {tenant}-1, scheme: dual_key_gumbel, context_width: 4, dedup: single_turn}}"


def _write(path: Path, text: str, undo: ExitStack) -> None:
    with atomic_write(path, private=True, replace=False) as file:
        file.write(text.encode())
    undo.callback(path.unlink)
