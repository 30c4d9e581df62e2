"""Write to a config folder: its starter files and schemas, new tenants and keys, and the log of who changed what.

Only its owner can read what is written, and git ignores the secrets. Files are written in an order that leaves the
folder valid at each step, because a running gateway may read it in between.
"""

import fcntl
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydantic.json_schema import GenerateJsonSchema

from dandyroll_engine.files import atomic_write
from dandyroll_engine.keys import create_key
from dandyroll_engine.watermark import Watermark
from dandyroll_policies.config import (
    KEYS_FILE,
    SETTINGS_FILE,
    TENANT_NAME_PATTERN,
    TENANT_NAME_RULE,
    Config,
    KeysFile,
    Need,
    load_config,
    policy_changes,
    settings_file,
    token_digest,
)
from dandyroll_policies.editing import editing, flow
from dandyroll_policies.files import DIGEST_PATTERN, ConfigError
from dandyroll_policies.settings import Settings
from dandyroll_policies.tenant import Tenant

CHANGE_LOG = "changes.log"

_IGNORED = ("*.key", "signing.pem", "*.secret", ".*.draft", "/state/", f"/{CHANGE_LOG}")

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

_KEYS_HEADER = """\
# yaml-language-server: $schema=schemas/keys.json
# Each key's tenants and dates, kept by the `dandyroll` commands. The secrets are in keys/.
"""


class TenantTokens(NamedTuple):
    api: str
    auditor: str


@contextmanager
def changing(folder: Path, command: str, need: Need = "policies") -> Iterator[Config]:
    """Yield the config under its folder's lock, then log each file that has changed, and who changed it.

    Without the lock, two commands at once could bring a revoked token back.
    """
    lock = os.open(settings_file(folder).parent, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = load_config(folder, need)
        yield before
        who = {"user": os.environ.get("SUDO_USER") or os.environ.get("USER"), "uid": os.getuid(), "command": command}
        for file, changed in policy_changes(before, load_config(folder, need="settings")):
            with open(folder / CHANGE_LOG, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
                print(json.dumps({"time": timestamp(), **who, "file": file, "changed": changed}), file=log)
    finally:
        os.close(lock)


def write_starter(
    folder: Path, tenant: str, backend_url: str, *, plugin: bool, listen: str, observe: bool = False
) -> TenantTokens:
    """Write a config with one backend and one tenant. To `observe` is to audit with no key and no mark."""
    if (folder / SETTINGS_FILE).exists():
        raise ConfigError(f"{folder / SETTINGS_FILE} exists already; nothing was changed")
    _check_name(tenant)
    for path in (folder, folder / "keys"):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    key_id = None if observe else f"{tenant}-1"
    mark = "plugin" if plugin else _mark_text(key_id)
    text = _SETTINGS.format(listen=listen, url=json.dumps(backend_url), mark=mark)
    with ExitStack() as undo:  # half a folder would be in the way of the next try
        undo.callback(_create(folder / SETTINGS_FILE, text).unlink)
        ignore_secrets(folder)
        write_schemas(folder / "schemas")
        if not (secret_file := folder / Settings().pseudonym_secret_file).exists():
            undo.callback(_create(secret_file, f"{secrets.token_hex(32)}\n").unlink)
        tokens = write_tenant(load_config(folder, need="settings"), tenant, key_id)
        undo.pop_all()
    return tokens


def write_tenant(config: Config, tenant: str, key_id: str | None) -> TenantTokens:
    """Write a tenant's file with two new tokens, and its new key unless it is only observed."""
    _check_name(tenant)
    if (path := config.tenant_paths.get(tenant, config.folder / "tenants" / f"{tenant}.yaml")).exists():
        raise ConfigError(f"{path} exists already; nothing was changed")
    path.parent.mkdir(mode=0o700, exist_ok=True)
    tokens = TenantTokens(new_token(), new_token())
    digests = {"api_digest": token_digest(tokens.api), "auditor_digest": token_digest(tokens.auditor)}
    with ExitStack() as undo:
        if key_id:
            if not (config.folder / KEYS_FILE).exists():
                undo.callback((config.folder / KEYS_FILE).unlink, missing_ok=True)
            undo.callback(add_key(config, key_id, [tenant]).unlink)
        _create(path, _TENANT.format(tenant=tenant, mark=_mark_text(key_id), **digests))
        undo.pop_all()
    return tokens


def add_key(config: Config, key_id: str, tenants: Iterable[str] = ()) -> Path:
    """Write a random key, and its entry in keys.yaml."""
    if config.info_of(key_id).created and key_id not in config.keys:
        raise ConfigError(f"{config.folder / KEYS_FILE} lists {key_id} already; a new value needs a new id")
    (config.folder / "keys").mkdir(mode=0o700, exist_ok=True)
    ignore_secrets(config.folder)
    path = create_key(config.folder / "keys", key_id)
    try:
        describe_keys(config, {key_id: {"tenants": sorted(tenants), "created": timestamp()}})
    except BaseException:
        path.unlink()
        raise
    return path


def describe_keys(config: Config, changes: Mapping[str, dict[str, Any]]) -> None:
    """Set fields in keys.yaml. Every key gets an entry with its tenants, which then outlives their policies."""
    entries = {key_id: dict(changes.get(key_id, {})) for key_id in sorted({*key_ids(config), *changes})}
    for name, tenant in config.tenants.items():
        for key_id in tenant.key_ids:
            if name not in (listed := entries[key_id].get("tenants", config.info_of(key_id).tenants)):
                entries[key_id]["tenants"] = sorted([*listed, name])
    if (path := config.folder / KEYS_FILE).exists():
        with editing(path) as document:
            for key_id, entry in entries.items():
                document.setdefault(key_id, {}).update(entry)
    else:
        _create(path, _KEYS_HEADER + "".join(f"{flow(key_id)}: {flow(entry)}\n" for key_id, entry in entries.items()))


def key_ids(config: Config) -> set[str]:
    """Return the id of every key that has a file, or that the config names."""
    return {*(path.stem for path in config.folder.glob("keys/[!.]*.key")), *config.key_info, *config.named_keys}


def next_key_id(config: Config, stem: str) -> str:
    """Return STEM-N, with a number above those of all keys that have had this stem."""
    taken = (re.fullmatch(rf"{re.escape(stem)}(?:-(\d+))?", key_id) for key_id in key_ids(config))
    return f"{stem}-{max((int(match[1] or 1) for match in taken if match), default=0) + 1}"


def default_mark(key_id: str) -> dict[str, Any]:
    """Return the fields of a new mark, as they are written into a file."""
    return Watermark(key=key_id).model_dump(include={"key", "scheme", "context_width", "dedup"})


def new_token() -> str:
    return f"dr-{secrets.token_urlsafe(32)}"


def timestamp(time: datetime | None = None) -> str:
    """Return a time, by default the present one, as it is written into a file."""
    return (time or datetime.now(UTC)).isoformat(timespec="seconds").replace("+00:00", "Z")


def ignore_secrets(folder: Path) -> None:
    """Add what the folder's .gitignore lacks to keep secrets and records out of git."""
    path = folder / ".gitignore"
    content = path.read_bytes() if path.exists() else b""
    if lacking := [pattern for pattern in _IGNORED if pattern.encode() not in content.split()]:
        lines = [""] * bool(content) + ["# Dandyroll's secrets and records", *lacking, ""]
        with atomic_write(path, private=True) as file:
            file.write(content + "\n".join(lines).encode())


def write_schemas(folder: Path) -> None:
    """Write the JSON Schemas of the config's files, for editors and for checks in a repository."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, model in (("dandyroll", Settings), ("tenant", Tenant), ("keys", KeysFile)):
        schema: dict[str, Any] = {"$schema": _ForEditors.schema_dialect}
        schema |= model.model_json_schema(schema_generator=_ForEditors)
        if model is Tenant:
            parts = schema["$defs"]
            parts["Token"].update(type=["object", "string"], pattern=DIGEST_PATTERN)  # or a bare digest
            # An override inherits what it leaves out, so nothing in it is required.
            mark = {field: part for field, part in parts["Watermark"].items() if field != "required"}
            parts["Policy"]["properties"]["watermark"]["anyOf"][0] = mark
            del parts["Policy"]["required"]
        with atomic_write(folder / f"{name}.json", private=True) as file:
            file.write(f"{json.dumps(schema, indent=2)}\n".encode())


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """Leave out a default that is not written as the model holds it, such as a duration in seconds."""
        described = super().default_schema(schema)
        if "pattern" in described or not isinstance(described.get("default"), str | int | float):
            described.pop("default", None)
        return described


def _check_name(tenant: str) -> None:
    if not re.fullmatch(TENANT_NAME_PATTERN, tenant):
        raise ConfigError(TENANT_NAME_RULE)


def _mark_text(key_id: str | None) -> str:
    return flow(default_mark(key_id)) if key_id else "off"


def _create(path: Path, text: str) -> Path:
    with atomic_write(path, private=True, replace=False) as file:
        file.write(text.encode())
    return path
