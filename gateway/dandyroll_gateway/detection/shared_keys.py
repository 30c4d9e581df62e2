"""Keys that several tenants mark with. Text that bears one cannot be credited to any of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dandyroll_policies.config import Config

Uses = Iterable[tuple[str, str]]
"""Pairs of a tenant and a key id."""


class SharedKey(NamedTuple):
    key_ids: tuple[str, ...]
    """Several, where files hold the same value."""
    tenants: tuple[str, ...]


def configured_uses(config: Config) -> list[tuple[str, str]]:
    tenants = config.tenants.items()
    return [(name, mark.key) for name, tenant in tenants for policy in tenant.policies for mark in policy.marks]


def shared_keys(uses: Uses, secrets: Mapping[str, int]) -> list[SharedKey]:
    by_secret: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for tenant, key_id in uses:
        if key_id in secrets:
            by_secret[secrets[key_id]].append((key_id, tenant))
    keys = (
        SharedKey(*(tuple(sorted(set(names))) for names in zip(*pairs, strict=True))) for pairs in by_secret.values()
    )
    return sorted(key for key in keys if len(key.tenants) > 1)
