"""A config folder, read whole and checked across its files."""

import hashlib
import os
import re
import ssl
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from dandyroll_engine.keys import KeyFileError, read_key
from dandyroll_policies.files import ConfigError, read_section
from dandyroll_policies.settings import Settings
from dandyroll_policies.tenant import Tenant

SETTINGS_FILE = "dandyroll.yaml"
TENANT_NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_.-]{0,39}"
TENANT_NAME_RULE = "a tenant's name is a letter, then at most 39 letters, digits, '_', '.' or '-'"
REDIS_VARIABLE = "DANDYROLL_REDIS"
"""Overrides `redis`, so that a password need not stand in the file."""

Value = TypeVar("Value")


class Caller(NamedTuple):
    name: str
    tenant: Tenant
    may_generate: bool
    may_audit: bool


@dataclass(frozen=True)
class Config:
    folder: Path
    settings: Settings
    tenants: Mapping[str, Tenant]
    keys: Mapping[str, int] = field(repr=False)
    """Every key in `keys/`, retired ones too."""
    backend_api_keys: Mapping[str, str] = field(repr=False)
    """By the backend's url."""
    _callers: Mapping[str, Caller] = field(repr=False)

    @property
    def state_folder(self) -> Path:
        return self.folder / self.settings.state

    def caller(self, token: str) -> Caller | None:
        return self._callers.get(token_digest(token))


def token_digest(token: str) -> str:
    return "sha256:" + hashlib.sha256(token.encode(errors="surrogateescape")).hexdigest()


def tenant_files(folder: Path) -> list[Path]:
    found = (folder / "tenants").glob("[!.]*")
    return sorted(path for path in found if path.suffix.lower() in (".yaml", ".yml"))


def load_settings(folder: Path) -> Settings:
    """For commands that read records only, and so need no key."""
    if not (folder / SETTINGS_FILE).exists():
        raise ConfigError(f"{folder / SETTINGS_FILE}: not found; `dandyroll init {folder}` writes one")
    settings = read_section(folder / SETTINGS_FILE, Settings)
    if url := os.environ.get(REDIS_VARIABLE):
        try:
            return settings.model_copy(update={"redis": Settings(redis=url).redis})
        except ValueError:
            raise ConfigError(f"{REDIS_VARIABLE}: not a Redis URL") from None
    return settings


def load_config(folder: Path) -> Config:
    """Raises ConfigError with every problem found."""
    problems: list[str] = []

    def attempt(read: Callable[..., Value], *arguments: object) -> Value | None:
        try:
            return read(*arguments)
        except (ConfigError, KeyFileError) as error:
            problems.extend(str(error).splitlines())
            return None

    settings = attempt(load_settings, folder)
    files = {path: tenant for path in tenant_files(folder) if (tenant := attempt(read_section, path, Tenant))}
    key_ids = [path.stem for path in (folder / "keys").glob("[!.]*.key")]
    keys = {name: key for name in key_ids if (key := attempt(read_key, folder / "keys", name)) is not None}
    if settings is None or problems:
        raise ConfigError(*problems)
    api_keys = {
        backend.url: api_key
        for backend in settings.backends
        if backend.api_key_file and (api_key := attempt(_read_api_key, folder / backend.api_key_file))
    }
    problems += [*_tenant_problems(folder, files, keys), *_backend_problems(folder, settings, keys)]
    if problems:
        raise ConfigError(*problems)
    tenants = {path.stem: tenant for path, tenant in files.items()}
    callers = {
        digest: Caller(name, tenant, digest in tenant.api_keys, digest in tenant.auditor_keys)
        for name, tenant in tenants.items()
        for digest in (*tenant.api_keys, *tenant.auditor_keys)
    }
    return Config(folder, settings, tenants, keys, api_keys, callers)


def _read_api_key(path: Path) -> str:
    try:
        api_key = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if not re.fullmatch(r"[!-~]+", api_key):
        raise ConfigError(f"{path}: expected one API key, in ASCII")
    return api_key


def _tenant_problems(folder: Path, files: Mapping[Path, Tenant], keys: Mapping[str, int]) -> Iterator[str]:
    if not any(tenant.api_keys for tenant in files.values()):
        yield f"{folder / 'tenants'}: no tenant has api_keys, and the gateway never runs without authentication"
    owners: dict[str, Path] = {}
    for path, tenant in files.items():
        if not re.fullmatch(TENANT_NAME_PATTERN, path.stem):
            yield f"{path}: {TENANT_NAME_RULE}"
        if owners.setdefault(path.stem, path) != path:
            yield f"{path}: the tenant is also defined in {owners[path.stem]}"
        for digest in (*tenant.api_keys, *tenant.auditor_keys):
            if owners.setdefault(digest, path) != path:
                yield f"{path}: api_keys or auditor_keys: a token also belongs to {owners[digest]}"
        if tenant.served_match and not keys:
            yield f"{path}: served_match: fingerprints are keyed, and {folder / 'keys'} holds no key"
        for key in sorted({mark.key for policy in tenant.policies for mark in policy.marks} - keys.keys()):
            yield f"{path}: watermark.key: there is no {folder / 'keys' / key}.key"


def _backend_problems(folder: Path, settings: Settings, keys: Mapping[str, int]) -> Iterator[str]:
    for index, backend in enumerate(settings.backends):
        where = f"{folder / SETTINGS_FILE}: backends[{index}]"
        if backend.watermark and backend.watermark.key not in keys:
            yield f"{where}.watermark.key: there is no {folder / 'keys' / backend.watermark.key}.key"
        try:
            if backend.ca_file:
                ssl.create_default_context(cafile=folder / backend.ca_file)
        except OSError as error:
            yield f"{where}.ca_file: {'no PEM certificate' if isinstance(error, ssl.SSLError) else error.strerror}"
