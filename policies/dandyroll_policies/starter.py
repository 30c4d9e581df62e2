"""Write a new config folder or tenant. Only its owner can read it, and git ignores its secrets."""

import json
import re
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from dandyroll_engine.files import atomic_write
from dandyroll_policies.admin import add_key, ignore_secrets, new_token, next_key_id
from dandyroll_policies.config import (
    KEYS_FILE,
    SETTINGS_FILE,
    TENANT_NAME_PATTERN,
    TENANT_NAME_RULE,
    Config,
    load_config,
    token_digest,
)
from dandyroll_policies.files import ConfigError
from dandyroll_policies.schemas import write_schemas
from dandyroll_policies.settings import Settings

_SETTINGS = """\
# yaml-language-server: $schema=schemas/dandyroll.json
listen: {listen}
# metrics_listen: 127.0.0.1:9464     # Prometheus; keep it out of the tenants' reach
# redis: redis://127.0.0.1:6379      # left out, an embedded server keeps the records in ./state

# `dandyroll check` probes each backend, and prints the `vllm serve` line for one that does not match.
backends:
  - url: {url}
    # For stock vLLM, the mark that it was started with, or off. For one started with `dandyroll vllm-args`: plugin
    watermark: {mark}
    # api_key_file: backend.secret   # if vLLM runs with --api-key
"""

_TENANT = """\
# yaml-language-server: $schema=../schemas/tenant.json
# Digests of bearer tokens. `dandyroll token --tenant {tenant} --name NAME` adds another.
api_keys:
  - {{name: app, digest: "{api_digest}"}}
auditor_keys:           # may see scores, reports and the detector
  - {{name: auditor, digest: "{auditor_digest}"}}

# With off, replies are audited and not marked. With scheme gumbel, one prompt gives much the same text every time.
watermark: {mark}

# Temperature 0, top_k 1 and beam search leave no room for a mark.
unmarkable: warn        # or near_ties, raise_temperature, reject
allow_opt_out: false
retention: 90d
"""


class Tokens(NamedTuple):
    api: str
    auditor: str


def write_starter(
    folder: Path, tenant: str, backend_url: str, *, plugin: bool, listen: str, observe: bool = False
) -> Tokens:
    """Write a config with one backend and one tenant. To `observe` is to audit with no key and no mark."""
    if (folder / SETTINGS_FILE).exists():
        raise ConfigError(f"{folder / SETTINGS_FILE} exists already; nothing was changed")
    _check_name(tenant)
    for path in (folder, folder / "keys"):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    mark = "plugin" if plugin else _mark(None if observe else f"{tenant}-1")
    with ExitStack() as undo:  # half a folder would be in the way of the next try
        _write(folder / SETTINGS_FILE, _SETTINGS.format(listen=listen, url=json.dumps(backend_url), mark=mark), undo)
        ignore_secrets(folder)
        write_schemas(folder / "schemas")
        if not (secret_file := folder / Settings().pseudonym_secret_file).exists():
            _write(secret_file, f"{secrets.token_hex(32)}\n", undo)
        tokens = _write_tenant(load_config(folder, need="settings"), tenant, None if observe else f"{tenant}-1")
        undo.pop_all()
    return tokens


def add_tenant(config: Config, tenant: str, *, observe: bool) -> Tokens:
    """Write a tenant's file, with two new tokens and a key of its own."""
    _check_name(tenant)
    return _write_tenant(config, tenant, None if observe else next_key_id(config, tenant))


def _write_tenant(config: Config, tenant: str, key_id: str | None) -> Tokens:
    folder, tokens = config.folder, Tokens(new_token(), new_token())
    if (path := config.tenant_paths.get(tenant, folder / "tenants" / f"{tenant}.yaml")).exists():
        raise ConfigError(f"{path} exists already; nothing was changed")
    path.parent.mkdir(mode=0o700, exist_ok=True)
    digests = {"api_digest": token_digest(tokens.api), "auditor_digest": token_digest(tokens.auditor)}
    with ExitStack() as undo:
        if key_id:
            if not (folder / KEYS_FILE).exists():
                undo.callback((folder / KEYS_FILE).unlink, missing_ok=True)
            undo.callback(add_key(config, key_id, [tenant]).unlink)
        _write(path, _TENANT.format(tenant=tenant, mark=_mark(key_id), **digests), undo)
        undo.pop_all()
    return tokens


def _check_name(tenant: str) -> None:
    if not re.fullmatch(TENANT_NAME_PATTERN, tenant):
        raise ConfigError(TENANT_NAME_RULE)


def _mark(key_id: str | None) -> str:
    return f"{{key: {key_id}, scheme: dual_key_gumbel, context_width: 4, dedup: single_turn}}" if key_id else "off"


def _write(path: Path, text: str, undo: ExitStack) -> None:
    with atomic_write(path, private=True, replace=False) as file:
        file.write(text.encode())
    undo.callback(path.unlink)
