"""Issue, list and revoke bearer tokens by editing the config's files. Only a token's digest is ever written."""

import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dandyroll_policies.config import SETTINGS_FILE, Config, token_digest
from dandyroll_policies.editing import editing
from dandyroll_policies.fields import Token
from dandyroll_policies.files import ConfigError

SHORT_DIGEST = len("sha256:") + 12


class Listed(NamedTuple):
    token: Token
    tenants: tuple[str, ...] | None
    """None for all."""
    field: str
    """`api_keys` or `auditor_keys` in the tenant's file, or `auditors` in dandyroll.yaml."""


def new_token() -> str:
    return f"dr-{secrets.token_urlsafe(32)}"


def listed_tokens(config: Config) -> Iterator[Listed]:
    for name, tenant in config.tenants.items():
        yield from (Listed(token, (name,), "api_keys") for token in tenant.api_keys)
        yield from (Listed(token, (name,), "auditor_keys") for token in tenant.auditor_keys)
    yield from (Listed(auditor, auditor.tenants, "auditors") for auditor in config.settings.auditors)


def issue(config: Config, token: str, name: str, tenants: Sequence[str] | None, *, auditor: bool) -> None:
    """The token of one tenant goes into its file. That of several, or of all (None), is an auditor's."""
    paths = [config.tenant_file(tenant) for tenant in tenants or ()]
    entry: dict[str, object] = {"name": name, "digest": token_digest(token)}
    if tenants and len(tenants) == 1:
        path, field = paths[0], "auditor_keys" if auditor else "api_keys"
        beside: Sequence[Token] = config.tenants[tenants[0]].api_keys + config.tenants[tenants[0]].auditor_keys
    else:
        path, field, beside = config.folder / SETTINGS_FILE, "auditors", config.settings.auditors
        entry["tenants"] = list(tenants) if tenants else "all"
    if any(other.name == name for other in beside):
        raise ConfigError(f"{path} has a token named {name} already; revoke it, or choose another name")
    with editing(path) as fields:
        fields.setdefault(field, []).append(entry)


def revoke(config: Config, name_or_digest: str, tenant: str | None) -> Listed:
    def is_meant(listed: Listed) -> bool:
        by_digest = len(name_or_digest) >= SHORT_DIGEST and listed.token.digest.startswith(name_or_digest.lower())
        is_tenants = tenant is None or (listed.tenants == (tenant,) and listed.field != "auditors")
        return is_tenants and (by_digest or listed.token.name == name_or_digest != "")

    every = list(listed_tokens(config))
    found = list(filter(is_meant, every))
    if not found:  # what was typed is not quoted, as it may be the token itself
        raise ConfigError("no token has that name or digest; `dandyroll token list` shows them")
    if len(digests := {listed.token.digest for listed in found}) > 1:
        raise ConfigError(f"{len(digests)} tokens have that name; add --tenant, or give the digest")
    others = (listed for listed in every if listed.token.digest not in digests)
    if not (config.settings.oidc or any(listed.field == "api_keys" for listed in others)):
        raise ConfigError("this is the last token that may call models, and a config needs one; make another first")

    first = found[0]
    in_tenant = first.tenants and first.field != "auditors" and config.tenant_file(first.tenants[0])
    with editing(in_tenant or config.folder / SETTINGS_FILE) as fields:
        for field in {"auditors", "api_keys", "auditor_keys"} & fields.keys():
            fields[field] = [entry for entry in fields[field] if _digest_of(entry) not in digests]
    return first


def _digest_of(entry: str | dict[str, str]) -> str:
    return (entry if isinstance(entry, str) else entry["digest"]).strip().lower()
