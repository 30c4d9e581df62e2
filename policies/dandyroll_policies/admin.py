"""The changes that commands make to a config's keys, tenants and tokens.

A key's file is never removed, since the text that it marked must stay detectable. Files are edited in an order that
leaves the folder valid at each step, because a running gateway may read it in between.
"""

import json
import os
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from dandyroll_engine.files import atomic_write
from dandyroll_engine.keys import create_key
from dandyroll_engine.watermark import Watermark
from dandyroll_policies.config import (
    KEYS_FILE,
    SETTINGS_FILE,
    SHARED_TOKENS,
    TENANT_TOKENS,
    Config,
    ListedToken,
    load_config,
    policy_changes,
    token_digest,
)
from dandyroll_policies.editing import editing, flow
from dandyroll_policies.files import SHORT_DIGEST, ConfigError
from dandyroll_policies.tenant import Policy

CHANGE_LOG = "changes.log"

_IGNORED = ("*.key", "signing.pem", "*.secret", ".*.draft", "/state/", f"/{CHANGE_LOG}")
_KEYS_HEADER = """\
# yaml-language-server: $schema=schemas/keys.json
# Each key's tenants and dates, kept by the `dandyroll` commands. The secrets are in keys/.
"""


def ignore_secrets(folder: Path) -> None:
    """Add what the folder's .gitignore lacks to keep secrets and records out of git."""
    path = folder / ".gitignore"
    content = path.read_bytes() if path.exists() else b""
    if lacking := [pattern for pattern in _IGNORED if pattern.encode() not in content.split()]:
        lines = [""] * bool(content) + ["# Dandyroll's secrets and records", *lacking, ""]
        with atomic_write(path, private=True) as file:
            file.write(content + "\n".join(lines).encode())


def log_changes(before: Config, command: str) -> None:
    """Append a line to the folder's change log for each file that now differs from `before`."""
    who = {"user": os.environ.get("SUDO_USER") or os.environ.get("USER"), "uid": os.getuid(), "command": command}
    for file, changed in policy_changes(before, load_config(before.folder, need="settings")):
        with open(before.folder / CHANGE_LOG, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
            print(json.dumps({"time": _stamp(), **who, "file": file, "changed": changed}), file=log)


def key_users(config: Config, key_id: str) -> dict[str, Literal["current", "previous"]]:
    """Return the tenants that may still mark with a key, and whether it is their current key or a previous one."""
    return {
        name: "current" if key_id in {each.marks[0].key for each in tenant.policies if each.marks} else "previous"
        for name, tenant in config.active_tenants.items()
        if key_id in tenant.key_ids
    }


def next_key_id(config: Config, stem: str) -> str:
    """Return STEM-N, with a number above those of all keys that have had this stem."""
    taken = (re.fullmatch(rf"{re.escape(stem)}(?:-(\d+))?", key_id) for key_id in _key_ids(config))
    return f"{stem}-{max((int(match[1] or 1) for match in taken if match), default=0) + 1}"


def add_key(config: Config, key_id: str, tenants: Iterable[str] = ()) -> Path:
    """Write a random key, and its entry in keys.yaml."""
    if config.info_of(key_id).created and key_id not in config.keys:
        raise ConfigError(f"{config.folder / KEYS_FILE} lists {key_id} already; a new value needs a new id")
    (config.folder / "keys").mkdir(mode=0o700, exist_ok=True)
    ignore_secrets(config.folder)
    path = create_key(config.folder / "keys", key_id)
    try:
        _describe_keys(config, {key_id: {"tenants": sorted(tenants), "created": _stamp()}})
    except BaseException:
        path.unlink()
        raise
    return path


def rotate_key(config: Config, tenant: str, model: str | None = None) -> tuple[str, str]:
    """Give a tenant a new key, and keep the old for backends that lack the new. Returns the old id and the new."""
    path = _file_of_active(config, tenant)
    if model and model not in config.tenants[tenant].models:
        raise ConfigError(f"{tenant} has no override for the model {model}")
    policy = config.tenants[tenant].policy_for(model or "")
    if policy.watermark is None:
        raise ConfigError(f"{tenant} has no key to rotate: its watermark is off. `dandyroll tenants mark` turns it on")
    old = policy.watermark.key
    others = {*key_users(config, old), *config.info_of(old).tenants, *config.tenants.keys() & {_stem(old)}} - {tenant}
    new = next_key_id(config, tenant if others and _stem(old) != tenant else _stem(old))
    add_key(config, new, [tenant])
    with editing(path) as document:
        section = document["models"][model] if model else document
        section.setdefault("watermark", {})["key"] = new
        section["previous_keys"] = [old, *policy.previous_keys]
    return old, new


def retire_key(config: Config, key_id: str) -> None:
    """Stop marking with a key that is no tenant's current one."""
    users = _users_of_known(config, key_id)
    for name, state in users.items():
        if state == "current":
            raise ConfigError(f"{key_id} is the current key of {name}; run `dandyroll keys rotate {name}` first")
        if any(_rests_on(config, policy, key_id) for policy in config.tenants[name].policies):
            raise ConfigError(f"{name} would have no backend without {key_id}; add one with its current key first")
    _describe_keys(config, {key_id: {"retired": _stamp(config.info_of(key_id).retired)}})
    _withdraw(config, users, key_id)


def compromise_key(config: Config, key_id: str, since: datetime) -> str | None:
    """Take a leaked key out of use at once. Returns the new key of the tenants whose current key it was, if any."""
    users, info = _users_of_known(config, key_id), config.info_of(key_id)
    new = None
    if current := [name for name, state in users.items() if state == "current"]:
        add_key(config, new := next_key_id(config, _stem(key_id)), current)
    _withdraw(config, users, key_id, new)
    earliest = min(since, info.compromised or since)
    _describe_keys(config, {key_id: {"retired": _stamp(info.retired), "compromised": _stamp(earliest)}})
    return new


def _withdraw(config: Config, tenants: Iterable[str], key_id: str, replacement: str | None = None) -> None:
    for name in tenants:
        with editing(config.tenant_file(name)) as document:
            for section in (document, *document.get("models", {}).values()):
                if key_id in section.get("previous_keys", ()):
                    section["previous_keys"] = [other for other in section["previous_keys"] if other != key_id]
                if isinstance(mark := section.get("watermark"), dict) and mark.get("key") == key_id:
                    mark["key"] = replacement


def _describe_keys(config: Config, changes: Mapping[str, dict[str, Any]]) -> None:
    """Set fields in keys.yaml. Every key gets an entry with its tenants, which then outlives their policies."""
    owners = {key_id: set(config.info_of(key_id).tenants) for key_id in sorted({*_key_ids(config), *changes})}
    for name, tenant in config.tenants.items():
        for key_id in tenant.key_ids:
            owners[key_id].add(name)

    def update(entries: dict[str, Any]) -> dict[str, Any]:
        for key_id, tenants in owners.items():
            entry = entries.setdefault(key_id, {})
            if tenants - {*entry.get("tenants", ())}:
                entry["tenants"] = sorted(tenants)
            entry.update(changes.get(key_id, {}))
        return entries

    if (path := config.folder / KEYS_FILE).exists():
        with editing(path) as entries:
            update(entries)
    else:
        with atomic_write(path, private=True) as file:
            lines = (f"{flow(key_id)}: {flow(entry)}\n" for key_id, entry in update({}).items())
            file.write("".join([_KEYS_HEADER, *lines]).encode())


def _key_ids(config: Config) -> set[str]:
    return {*(path.stem for path in config.folder.glob("keys/[!.]*.key")), *config.key_info, *config.named_keys}


def _users_of_known(config: Config, key_id: str) -> Mapping[str, str]:
    if key_id not in _key_ids(config):  # what was typed is not quoted, as it may be the key itself
        raise ConfigError(f"there is no key of that id in {config.folder / 'keys'}; `dandyroll keys list` shows them")
    return key_users(config, key_id)


def _rests_on(config: Config, policy: Policy, key_id: str) -> bool:
    """Return whether this is the only one of the policy's keys that a backend has."""
    return {mark.key for mark in policy.marks if config.settings.has_backend_for(mark)} == {key_id}


def _stem(key_id: str) -> str:
    return re.sub(r"-\d+$", "", key_id)[:40]


def _stamp(time: datetime | None = None) -> str:
    return (time or datetime.now(UTC)).isoformat(timespec="seconds").replace("+00:00", "Z")


def start_marking(config: Config, tenant: str, backends: Collection[str], *, plugin: bool) -> Watermark:
    """Give a tenant whose watermark is off a key, and declare that `backends`, by url, will mark with it.

    With no url, that is the only backend that is off, unless a plugin backend can mark already.
    """
    path, declared = _file_of_active(config, tenant), config.settings.backends
    if mark := config.tenants[tenant].watermark:
        raise ConfigError(f"{tenant} marks with {mark.key} already")
    choices = [each.url for each in declared if not each.plugin and (plugin or not each.watermark)]
    if not backends and not any(each.plugin for each in declared):
        backends = choices[:1] if len(choices) == 1 else ["?"]
    if not {*backends} <= {*choices}:
        remedy = f"name with --backend those that are to mark, of {', '.join(choices)}"
        raise ConfigError(remedy if choices else "every backend has its one key; add another, or use --plugin")
    mark = Watermark(key=next_key_id(config, tenant))
    add_key(config, mark.key, [tenant])
    fields = mark.model_dump(include={"key", "scheme", "context_width", "dedup"})
    if backends:
        with editing(config.folder / SETTINGS_FILE) as settings:
            for backend, entry in zip(declared, settings["backends"], strict=True):
                if backend.url in backends:
                    entry["watermark"] = "plugin" if plugin else dict(fields)
    with editing(path) as document:
        document["watermark"] = fields
    return mark


def retire_tenant(config: Config, tenant: str) -> None:
    """End a tenant's tokens. Its file and keys stay, for its records and for detection."""
    path, others = _file_of_active(config, tenant), config.active_tenants.keys() - {tenant}
    if others:
        _keep_a_caller(config, [listed for listed in config.tokens() if listed.file != path])
    own_keys = (key_id for key_id in config.tenants[tenant].key_ids if key_users(config, key_id).keys() == {tenant})
    if changes := {key_id: {"retired": _stamp()} for key_id in own_keys}:
        _describe_keys(config, changes)
    with editing(path) as document:
        document.update({field: [] for field in TENANT_TOKENS if field in document}, retired=_stamp())


def _file_of_active(config: Config, tenant: str) -> Path:
    path = config.tenant_file(tenant)
    if config.tenants[tenant].retired:
        raise ConfigError(f"{tenant} is retired; to bring it back, remove `retired` from {path}")
    return path


def new_token() -> str:
    return f"dr-{secrets.token_urlsafe(32)}"


def issue_token(config: Config, name: str, role: str, tenants: Sequence[str] | None, **fields: str) -> str:
    """Write a new token's digest and return the token. None for `tenants` stands for all.

    A caller's or auditor's token for one tenant goes into that tenant's file, and any other into dandyroll.yaml.
    """
    token = new_token()
    entry: dict[str, object] = {"name": name, "digest": token_digest(token)}
    if tenants and len(tenants) == 1 and role in TENANT_TOKENS.values():
        path, lists = _file_of_active(config, tenants[0]), TENANT_TOKENS
    else:
        for tenant in tenants or ():
            config.tenant_file(tenant)
        path, lists = config.folder / SETTINGS_FILE, SHARED_TOKENS
        entry |= {"tenants": list(tenants) if tenants else "all", **fields}
    if any(listed.file == path and listed.token.name == name for listed in config.tokens()):
        raise ConfigError(f"{path} has a token named {name} already; revoke it, or choose another name")
    with editing(path) as document:
        document.setdefault(next(field for field in lists if lists[field] == role), []).append(entry)
    return token


def revoke_token(config: Config, name_or_digest: str, tenant: str | None) -> ListedToken:
    def is_meant(listed: ListedToken) -> bool:
        by_digest = len(name_or_digest) >= SHORT_DIGEST and listed.token.digest.startswith(name_or_digest.lower())
        in_scope = tenant is None or listed.file == config.tenant_paths.get(tenant)
        return in_scope and (by_digest or listed.token.name == name_or_digest != "")

    found = list(filter(is_meant, config.tokens()))
    if not found:  # what was typed is not quoted, as it may be the token itself
        raise ConfigError("no token has that name or digest; `dandyroll token list` shows them")
    if len(digests := {listed.token.digest for listed in found}) > 1:
        raise ConfigError(f"{len(digests)} tokens have that name; add --tenant, or give the digest")
    if config.active_tenants:
        _keep_a_caller(config, [listed for listed in config.tokens() if listed.token.digest not in digests])
    with editing(found[0].file) as document:
        for field in document.keys() & {*TENANT_TOKENS, *SHARED_TOKENS}:
            document[field] = [entry for entry in document[field] if _digest_of(entry) not in digests]
    return found[0]


def _keep_a_caller(config: Config, remaining: Iterable[ListedToken]) -> None:
    if not (config.settings.oidc or any(listed.role in ("caller", "proxy") for listed in remaining)):
        raise ConfigError("this ends the last token that may call models, and a config needs one; make another first")


def _digest_of(entry: str | dict[str, str]) -> str:
    return (entry if isinstance(entry, str) else entry["digest"]).strip().lower()
