"""A config folder, read whole and checked across its files."""

import hashlib
import os
import re
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from dandyroll_engine.keys import KeyFileError, read_key
from dandyroll_policies.files import ConfigError, Token, read_section
from dandyroll_policies.settings import Settings
from dandyroll_policies.tenant import Tenant

SETTINGS_FILE = "dandyroll.yaml"
TENANT_NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_.-]{0,39}"
TENANT_NAME_RULE = "a tenant's name is a letter, then at most 39 letters, digits, '_', '.' or '-'"
REDIS_VARIABLE = "DANDYROLL_REDIS"
"""Overrides `redis`, so that a password need not stand in the file."""

Value = TypeVar("Value")


@dataclass(frozen=True)
class Caller:
    token_name: str
    """Empty for a token with no name."""
    tenants: Mapping[str, Tenant]
    """Those whose records it may read. Only an auditor has more than one."""
    may_generate: bool
    may_audit: bool

    @cached_property
    def name(self) -> str:
        """Of the tenant that its requests count against."""
        return next(iter(self.tenants))

    @cached_property
    def tenant(self) -> Tenant:
        return self.tenants[self.name]


@dataclass(frozen=True)
class Config:
    folder: Path
    settings: Settings
    tenants: Mapping[str, Tenant]
    keys: Mapping[str, int] = field(repr=False)
    """Every key in `keys/`, retired ones too."""
    backend_tokens: Mapping[str, str] = field(repr=False)
    """By the backend's url."""
    pseudonym_secret: str = field(repr=False)
    """Empty unless a tenant records pseudonyms."""
    console_secret: str = field(repr=False)
    """Of the console as a client of the OIDC issuer. Empty for a public client."""
    _callers: Mapping[str, Caller] = field(repr=False)

    @property
    def state_folder(self) -> Path:
        return self.folder / self.settings.state

    @property
    def other_files(self) -> list[Path]:
        """Those that dandyroll.yaml names."""
        settings = self.settings
        named = [file for backend in settings.backends for file in (backend.api_key_file, backend.ca_file)]
        named += settings.pseudonym_secret_file, settings.console.client_secret_file if settings.console else None
        return [self.folder / file for file in named if file]

    def tenant_file(self, name: str) -> Path:
        if name not in self.tenants:
            raise ConfigError(f"there is no tenant {name} in {self.folder / 'tenants'}")
        return next(path for path in tenant_files(self.folder) if path.stem == name)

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
        remedy = f"name your config folder with --config, or write one with `dandyroll init {folder}`"
        raise ConfigError(f"{folder / SETTINGS_FILE}: not found; {remedy}")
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
        if backend.api_key_file and (api_key := attempt(_read_secret, folder / backend.api_key_file))
    }
    tenants = {path.stem: tenant for path, tenant in files.items()}
    wanted = any(tenant.pseudonyms for tenant in tenants.values())
    pseudonym_secret = attempt(_read_pseudonym_secret, folder / settings.pseudonym_secret_file) if wanted else None
    secret_file = settings.console.client_secret_file if settings.console else None
    console_secret = attempt(_read_secret, folder / secret_file) if secret_file else None
    problems += _tenant_problems(folder, files, keys)
    problems += _token_problems(folder, files, settings)
    problems += _backend_problems(folder, settings, keys)
    if settings.oidc:
        problems += _authority_problems(f"{folder / SETTINGS_FILE}: oidc", folder, settings.oidc.ca_file)
    if problems:
        raise ConfigError(*problems)
    return Config(
        folder,
        settings,
        tenants,
        keys,
        api_keys,
        pseudonym_secret or "",
        console_secret or "",
        dict(_callers(tenants, settings)),
    )


def _callers(tenants: Mapping[str, Tenant], settings: Settings) -> Iterator[tuple[str, Caller]]:
    for name, tenant in tenants.items():
        calling, auditing = ({token.digest for token in tokens} for tokens in (tenant.api_keys, tenant.auditor_keys))
        for token in (*tenant.auditor_keys, *tenant.api_keys):
            yield token.digest, Caller(token.name, {name: tenant}, token.digest in calling, token.digest in auditing)
    for auditor in settings.auditors:
        own = tenants if auditor.tenants is None else {name: tenants[name] for name in auditor.tenants}
        yield auditor.digest, Caller(auditor.name, own, may_generate=False, may_audit=True)


def _read_secret(path: Path) -> str:
    try:
        secret = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if not re.fullmatch(r"[!-~]+", secret):
        raise ConfigError(f"{path}: expected one secret, in ASCII")
    return secret


def _read_pseudonym_secret(path: Path) -> str:
    if not path.exists() or len(secret := _read_secret(path)) < 32:
        raise ConfigError(f"{path}: pseudonyms need 32 random characters or more here, as from `openssl rand -hex 32`")
    return secret


def _token_problems(folder: Path, files: Mapping[Path, Tenant], settings: Settings) -> Iterator[str]:
    if not settings.oidc and not any(tenant.api_keys for tenant in files.values()):
        yield f"{folder / 'tenants'}: no tenant has api_keys, and the gateway never runs without authentication"
    lists: dict[str, Sequence[Token]] = {
        f"{path}: api_keys or auditor_keys": tenant.api_keys + tenant.auditor_keys for path, tenant in files.items()
    }
    lists[auditors := f"{folder / SETTINGS_FILE}: auditors"] = settings.auditors
    owners: dict[str, str] = {}
    for where, tokens in lists.items():
        named: dict[str, str] = {}
        for token in tokens:
            if owners.setdefault(token.digest, where) != where:
                yield f"{where}: a token also belongs to {owners[token.digest].rpartition(': ')[0]}"
            if token.name and named.setdefault(token.name, token.digest) != token.digest:
                yield f"{where}: two tokens are named {token.name}"
    if len({auditor.digest for auditor in settings.auditors}) < len(settings.auditors):
        yield f"{auditors}: a token is listed twice"
    for section, entries in (
        ("auditors", settings.auditors),
        ("oidc.rules", settings.oidc.rules if settings.oidc else ()),
    ):
        for name in sorted({name for entry in entries for name in entry.tenants or ()} - {path.stem for path in files}):
            yield f"{folder / SETTINGS_FILE}: {section}: there is no tenant {name}"


def _tenant_problems(folder: Path, files: Mapping[Path, Tenant], keys: Mapping[str, int]) -> Iterator[str]:
    owners: dict[str, Path] = {}
    for path, tenant in files.items():
        if not re.fullmatch(TENANT_NAME_PATTERN, path.stem):
            yield f"{path}: {TENANT_NAME_RULE}"
        if owners.setdefault(path.stem, path) != path:
            yield f"{path}: the tenant is also defined in {owners[path.stem]}"
        if tenant.served_match and not keys:
            yield f"{path}: served_match: fingerprints are keyed, and {folder / 'keys'} holds no key"
        for key in sorted({mark.key for policy in tenant.policies for mark in policy.marks} - keys.keys()):
            yield f"{path}: watermark.key: there is no {folder / 'keys' / key}.key"


def _backend_problems(folder: Path, settings: Settings, keys: Mapping[str, int]) -> Iterator[str]:
    for index, backend in enumerate(settings.backends):
        where = f"{folder / SETTINGS_FILE}: backends[{index}]"
        if backend.watermark and backend.watermark.key not in keys:
            yield f"{where}.watermark.key: there is no {folder / 'keys' / backend.watermark.key}.key"
        yield from _authority_problems(where, folder, backend.ca_file)


def _authority_problems(where: str, folder: Path, ca_file: Path | None) -> Iterator[str]:
    try:
        if ca_file:
            ssl.create_default_context(cafile=folder / ca_file)
    except OSError as error:
        yield f"{where}.ca_file: {'no PEM certificate' if isinstance(error, ssl.SSLError) else error.strerror}"
