"""Rotate and retire keys by editing the tenants' files, with their comments kept.

A key's file is never removed: text that it marked must stay detectable.
"""

import itertools
import re
from typing import Literal

from dandyroll_engine.keys import create_key
from dandyroll_policies.config import Config
from dandyroll_policies.editing import editing
from dandyroll_policies.files import ConfigError
from dandyroll_policies.tenant import Policy

KeyState = Literal["current", "previous", "retired"]


def key_users(config: Config, key_id: str) -> dict[str, KeyState]:
    """The tenants whose policies name this key."""
    users: dict[str, KeyState] = {}
    for name, tenant in config.tenants.items():
        if any(policy.watermark and policy.watermark.key == key_id for policy in tenant.policies):
            users[name] = "current"
        elif any(key_id in policy.previous_keys for policy in tenant.policies):
            users[name] = "previous"
    return users


def rotate(config: Config, tenant: str, model: str | None = None) -> tuple[str, str]:
    """Give the tenant a new key; the old one serves wherever no backend has the new yet. Returns both ids."""
    path = config.tenant_file(tenant)
    if model and model not in config.tenants[tenant].models:
        raise ConfigError(f"{tenant} has no override for the model {model}")
    policy = config.tenants[tenant].policy_for(model or "")
    if policy.watermark is None:
        raise ConfigError(f"{tenant} has no key to rotate: its watermark is off")
    old = policy.watermark.key
    stem = re.sub(r"-\d+$", "", old)[:40]
    numbers = [int(match[1]) for name in config.keys if (match := re.fullmatch(rf"{re.escape(stem)}-(\d+)", name))]
    new = f"{stem}-{max(numbers, default=1) + 1}"
    create_key(config.folder / "keys", new)
    with editing(path) as document:
        section = document["models"][model] if model else document
        section.setdefault("watermark", {})["key"] = new
        section["previous_keys"] = [old, *policy.previous_keys]
    return old, new


def retire(config: Config, key_id: str) -> list[str]:
    """Stop marking with a previous key. Returns the tenants that still allowed it."""
    if key_id not in config.keys:
        raise ConfigError(f"there is no key {key_id} in {config.folder / 'keys'}")
    users = key_users(config, key_id)
    for name, state in users.items():
        if state == "current":
            raise ConfigError(f"{key_id} is the current key of {name}; run `dandyroll keys rotate {name}` first")
        if any(_rests_on(config, policy, key_id) for policy in config.tenants[name].policies):
            raise ConfigError(f"{name} would have no backend without {key_id}; add one with its current key first")
    for name in users:
        with editing(config.tenant_file(name)) as document:
            for section in itertools.chain([document], document.get("models", {}).values()):
                if key_id in section.get("previous_keys", ()):
                    section["previous_keys"].remove(key_id)
    return list(users)


def _rests_on(config: Config, policy: Policy, key_id: str) -> bool:
    backends = config.settings.backends
    available = {
        mark.key for mark in policy.marks for backend in backends if backend.plugin or backend.watermark == mark
    }
    return available == {key_id}
