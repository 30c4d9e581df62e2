"""The config folder: load it, check it across its files, and follow it as it changes."""

import hashlib
import os
import re
import ssl
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, Field, RootModel

from dandyroll_engine.keys import KeyFileError, read_key
from dandyroll_engine.watermark import KeyId
from dandyroll_policies.files import SHORT_DIGEST, ConfigError, ConfigModel, Time, Token, read_section
from dandyroll_policies.settings import Settings, TrustedProxy
from dandyroll_policies.tenant import Tenant

SETTINGS_FILE, KEYS_FILE = "dandyroll.yaml", "keys.yaml"
TENANT_NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_.-]{0,39}"
TENANT_NAME_RULE = "a tenant's name is a letter, then at most 39 letters, digits, '_', '.' or '-'"
REDIS_VARIABLE = "DANDYROLL_REDIS"
"""Overrides `redis`, so that a password need not stand in the file."""

TENANT_TOKENS = {"caller": "api_keys", "auditor": "auditor_keys"}
SHARED_TOKENS = {"auditor": "auditors", "verdicts": "verdict_tokens", "proxy": "trusted_proxies"}
"""By role, the field that lists its tokens: in a tenant's file, and in dandyroll.yaml."""

Need = Literal["settings", "policies", "secrets"]
Value = TypeVar("Value")


class KeyInfo(ConfigModel):
    """What may be known of a key without its value."""

    tenants: tuple[str, ...] = Field(default=(), description="Whose text it marks or marked.")
    created: Time | None = None
    retired: Time | None = Field(default=None, description="When it stopped marking.")
    compromised: Time | None = Field(default=None, description="From when others may have had it.")


class KeysFile(RootModel[dict[KeyId, KeyInfo]]):
    """The file keys.yaml."""


class ListedToken(NamedTuple):
    """A token, what it gives, and where it is written."""

    token: Token
    role: str
    tenants: tuple[str, ...] | None
    """None stands for all tenants."""
    file: Path
    field: str


@dataclass(frozen=True)
class Caller:
    """Whoever sent a request, and what they may do."""

    token_name: str
    """Empty for a token with no name."""
    tenants: Mapping[str, Tenant]
    """The tenants that it reaches. A caller that may generate has exactly one."""
    may_generate: bool
    may_audit: bool
    verdicts_only: bool = False
    all_tenants: bool = False
    """It was given `all`, which also reaches tenants whose files have been removed."""
    proxy: TrustedProxy | None = None
    """Set for a trusted proxy's token, until a request's header has picked one of its tenants."""
    workload: str | None = None
    user: str | None = field(default=None, repr=False)
    """The workload and the end user, where a trusted proxy named them."""

    @cached_property
    def name(self) -> str:
        """The name of the tenant that its requests count against."""
        return next(iter(self.tenants))

    @cached_property
    def tenant(self) -> Tenant:
        return self.tenants[self.name]


@dataclass(frozen=True)
class Config:
    """A config folder as `load_config` read it."""

    folder: Path
    settings: Settings
    tenants: Mapping[str, Tenant]
    """Retired tenants too."""
    tenant_paths: Mapping[str, Path]
    key_info: Mapping[str, KeyInfo]
    keys: Mapping[str, int] = field(default_factory=dict, repr=False)
    """Every key in `keys/`, retired ones too."""
    backend_tokens: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By the backend's url."""
    pseudonym_secret: str = field(default="", repr=False)
    """Empty unless a tenant records pseudonyms."""
    console_secret: str = field(default="", repr=False)
    """The console's secret at the OIDC issuer. Empty for a public client."""

    @property
    def state_folder(self) -> Path:
        return self.folder / self.settings.state

    @property
    def active_tenants(self) -> dict[str, Tenant]:
        return {name: tenant for name, tenant in self.tenants.items() if not tenant.retired}

    @property
    def named_keys(self) -> set[str]:
        """The ids of the keys that a tenant or a backend marks with."""
        stock = {backend.watermark.key for backend in self.settings.backends if backend.watermark}
        return stock.union(*(tenant.key_ids for tenant in self.tenants.values()))

    @property
    def secret_files(self) -> list[Path]:
        """The files of secrets that serving needs beside the keys, whether or not they are here."""
        files = [backend.api_key_file for backend in self.settings.backends]
        if self.settings.console:
            files.append(self.settings.console.client_secret_file)
        if any(tenant.pseudonyms for tenant in self.tenants.values()):
            files.append(self.settings.pseudonym_secret_file)
        return [self.folder / file for file in files if file]

    @property
    def ca_files(self) -> dict[str, Path]:
        """The files of private certificate authorities, by the field that names each."""
        files = {f"backends[{index}]": backend.ca_file for index, backend in enumerate(self.settings.backends)}
        files["oidc"] = self.settings.oidc.ca_file if self.settings.oidc else None
        return {f"{section}.ca_file": self.folder / file for section, file in files.items() if file}

    def tokens(self) -> Iterator[ListedToken]:
        """Yield every token in force. Those in a retired tenant's file are not."""
        for name, tenant in self.active_tenants.items():
            for role, field_name in TENANT_TOKENS.items():
                for token in getattr(tenant, field_name):
                    yield ListedToken(token, role, (name,), self.tenant_paths[name], field_name)
        for role, field_name in SHARED_TOKENS.items():
            for token in getattr(self.settings, field_name):
                yield ListedToken(token, role, token.tenants, self.folder / SETTINGS_FILE, field_name)

    def has_caller(self, without: Collection[str] = ()) -> bool:
        """Return whether anyone can call models, leaving out the tokens whose digests are in `without`."""
        roles = {listed.role for listed in self.tokens() if listed.token.digest not in without}
        return bool(self.settings.oidc or roles & {"caller", "proxy"})

    def tenant_file(self, name: str) -> Path:
        if name not in self.tenants:
            raise ConfigError(f"there is no tenant {name} in {self.folder / 'tenants'}")
        return self.tenant_paths[name]

    def info_of(self, key_id: str) -> KeyInfo:
        """Return the key's entry in keys.yaml, or an empty one."""
        return self.key_info.get(key_id) or KeyInfo()

    def caller(self, token: str) -> Caller | None:
        """Return the holder of a token that the files list."""
        return self._callers.get(token_digest(token))

    def caller_in_role(self, role: str, token_name: str, tenants: tuple[str, ...] | None) -> Caller:
        """Return the caller who has this role for these tenants. None stands for all tenants."""
        reached = self.tenants if tenants is None else {name: self.tenants[name] for name in tenants}
        return Caller(token_name, reached, role == "caller", role == "auditor", role == "verdicts", tenants is None)

    @cached_property
    def _callers(self) -> dict[str, Caller]:
        callers: dict[str, Caller] = {}
        for token, role, tenants, *_ in self.tokens():
            caller = self.caller_in_role(role, token.name, tenants)
            if token.digest in callers:  # a tenant may list a caller's token as an auditor's too
                caller = replace(callers[token.digest], may_audit=caller.may_audit)
            callers[token.digest] = replace(caller, proxy=token) if isinstance(token, TrustedProxy) else caller
        return callers


def token_digest(token: str) -> str:
    return "sha256:" + hashlib.sha256(token.encode(errors="surrogateescape")).hexdigest()


def tenant_files(folder: Path) -> list[Path]:
    found = (folder / "tenants").glob("[!.]*")
    return sorted(path for path in found if path.suffix.lower() in (".yaml", ".yml"))


def settings_file(folder: Path) -> Path:
    """Return the path of dandyroll.yaml, or raise ConfigError if this is no config folder."""
    if not (path := folder / SETTINGS_FILE).exists():
        remedy = f"name your config folder with --config, or write one with `dandyroll init {folder}`"
        raise ConfigError(f"{path}: not found; {remedy}")
    return path


def load_config(folder: Path, need: Need = "secrets") -> Config:
    """Read a config folder, or raise ConfigError with every problem found in what the caller needs.

    - `secrets`: everything that serving takes.
    - `policies`: the same, but files of secrets may be absent, as in a clone.
    - `settings`: only dandyroll.yaml, for reading records. Invalid tenants are left out, and no secret is read.
    """
    problems: list[str] = []

    def attempt(read: Callable[..., Value], *arguments: object) -> Value | None:
        try:
            return read(*arguments)
        except (ConfigError, KeyFileError) as error:
            problems.extend(str(error).splitlines())
            return None

    def secret(file: Path | None, read: Callable[[Path], str] = _read_secret) -> str:
        if file and (need == "secrets" or (folder / file).exists()):
            return attempt(read, folder / file) or ""
        return ""

    settings = attempt(_read_settings, folder)
    files = {path: tenant for path in tenant_files(folder) if (tenant := attempt(read_section, path, Tenant))}
    listed = attempt(read_section, folder / KEYS_FILE, KeysFile) if (folder / KEYS_FILE).exists() else None
    tenants, paths = {path.stem: tenant for path, tenant in files.items()}, {path.stem: path for path in files}
    key_info = listed.root if listed else {}
    if settings and need == "settings":
        return Config(folder, settings, tenants, paths, key_info)

    key_ids = [path.stem for path in (folder / "keys").glob("[!.]*.key")]
    keys = {name: key for name in key_ids if (key := attempt(read_key, folder / "keys", name)) is not None}
    if settings is None or problems:
        raise ConfigError(*problems)
    api_keys = {backend.url: token for backend in settings.backends if (token := secret(backend.api_key_file))}
    wants_pseudonyms = any(tenant.pseudonyms for tenant in tenants.values())
    pseudonym_secret = secret(settings.pseudonym_secret_file, _read_pseudonym_secret) if wants_pseudonyms else ""
    console_secret = secret(settings.console.client_secret_file) if settings.console else ""
    config = Config(folder, settings, tenants, paths, key_info, keys, api_keys, pseudonym_secret, console_secret)
    # In a clone, keys.yaml says which keys exist. A clone with no keys.yaml and no key is taken at its word.
    known_keys = {*keys} if need == "secrets" else {*keys, *key_info} or config.named_keys
    problems += *_file_problems(config, list(files)), *_key_problems(config, known_keys), *_token_problems(config)
    if problems:
        raise ConfigError(*problems)
    return config


def _read_settings(folder: Path) -> Settings:
    settings = read_section(settings_file(folder), Settings)
    if url := os.environ.get(REDIS_VARIABLE):
        try:
            return settings.model_copy(update={"redis": Settings(redis=url).redis})
        except ValueError:
            raise ConfigError(f"{REDIS_VARIABLE}: not a Redis URL") from None
    return settings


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


def _file_problems(config: Config, tenant_paths: list[Path]) -> Iterator[str]:
    for path in tenant_paths:
        if not re.fullmatch(TENANT_NAME_PATTERN, path.stem):
            yield f"{path}: {TENANT_NAME_RULE}"
        if config.tenant_paths[path.stem] != path:
            yield f"{path}: the tenant is also defined in {config.tenant_paths[path.stem]}"
    for where, file in config.ca_files.items():
        try:
            ssl.create_default_context(cafile=file)
        except OSError as error:
            cause = "no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            yield f"{config.folder / SETTINGS_FILE}: {where}: {cause}"


def _key_problems(config: Config, known: set[str]) -> Iterator[str]:
    keys = config.folder / "keys"
    for name, tenant in config.tenants.items():
        path = config.tenant_paths[name]
        if tenant.served_match and not known:
            yield f"{path}: served_match: fingerprints are keyed, and {keys} holds no key"
        for key_id in sorted(tenant.key_ids):
            if key_id not in known:
                yield f"{path}: watermark.key: there is no {keys / key_id}.key"
            elif config.info_of(key_id).compromised and not tenant.retired:
                yield f"{path}: {KEYS_FILE} says that {key_id} is compromised, so it may mark nothing more"
    for index, backend in enumerate(config.settings.backends):
        if backend.watermark and (key_id := backend.watermark.key) not in known:
            yield f"{config.folder / SETTINGS_FILE}: backends[{index}].watermark.key: there is no {keys / key_id}.key"


def _token_problems(config: Config) -> Iterator[str]:
    settings, tokens = config.settings, list(config.tokens())
    if not config.tenants or (config.active_tenants and not config.has_caller()):
        yield f"{config.folder / 'tenants'}: no tenant has api_keys, and the gateway never runs without authentication"
    by_digest: dict[str, ListedToken] = {}
    by_name: dict[tuple[Path, str], str] = {}
    for listed in tokens:
        token, where = listed.token, f"{listed.file}: {listed.field}"
        if (first := by_digest.setdefault(token.digest, listed)).file != listed.file:
            yield f"{where}: a token also belongs to {first.file}"
        elif first is not listed and listed.field in SHARED_TOKENS.values():
            yield f"{where}: a token is listed twice"
        if token.name and by_name.setdefault((listed.file, token.name), token.digest) != token.digest:
            yield f"{where}: two tokens are named {token.name}"
    named = {(listed.field, name) for listed in tokens for name in listed.tenants or ()}
    rules = settings.oidc.rules if settings.oidc else ()
    for section, name in sorted(named | {("oidc.rules", name) for rule in rules for name in rule.tenants or ()}):
        if name not in config.tenants:
            yield f"{config.folder / SETTINGS_FILE}: {section}: there is no tenant {name}"


class ConfigWatcher:
    """Notices when the files of a config folder change."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._loaded: dict[str, tuple[int, int, int]] = {}  # empty, as the folder may have changed since it was read

    def poll(self) -> Config | None:
        """Return the new config if the folder has changed. A bad edit raises ConfigError, once. It blocks on I/O."""
        if (seen := self._stamps()) == self._loaded:
            return None
        time.sleep(0.1)  # so that an edit of several files can end
        outcome: Config | ConfigError
        try:
            outcome = load_config(self._config.folder)
        except ConfigError as error:
            outcome = error
            with suppress(ConfigError):  # watch the files that the bad edit names, since one may only be missing
                self._config = load_config(self._config.folder, need="settings")
        if self._stamps() != seen:
            return None
        is_first, self._loaded = not self._loaded, seen
        if isinstance(outcome, ConfigError):
            raise outcome
        if is_first and outcome == self._config:
            return None
        self._config = outcome
        return outcome

    def _stamps(self) -> dict[str, tuple[int, int, int]]:
        """Stat the files behind any links, since Kubernetes swaps what a link points to."""
        config, stamps = self._config, {}
        paths: list[Path | os.DirEntry[str]] = [config.folder / SETTINGS_FILE, config.folder / KEYS_FILE]
        paths += *config.secret_files, *config.ca_files.values()
        for name in ("tenants", "keys"):
            with suppress(OSError), os.scandir(config.folder / name) as entries:
                paths += entries
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                stamps[os.fspath(path)] = status.st_mtime_ns, status.st_size, status.st_ino
        return stamps


def policy_changes(old: Config, new: Config) -> Iterator[tuple[str, dict[str, list[Any]]]]:
    """Yield the name of each file that differs, with the old and new values of its changed fields, less secrets."""
    old_files, new_files = _by_file(old), _by_file(new)
    for path in sorted(old_files.keys() | new_files.keys()):
        if old_files.get(path) != new_files.get(path):
            before, after = _loggable(old_files.get(path)), _loggable(new_files.get(path))
            names = (name for name in before | after if before.get(name) != after.get(name))
            if changed := {name: [before.get(name), after.get(name)] for name in names}:
                yield str(path.relative_to(new.folder)), changed


def _by_file(config: Config) -> dict[Path, BaseModel]:
    files = {config.folder / SETTINGS_FILE: config.settings, config.folder / KEYS_FILE: KeysFile({**config.key_info})}
    return {**files, **{config.tenant_paths[name]: tenant for name, tenant in config.tenants.items()}}


def _loggable(model: BaseModel | None) -> dict[str, Any]:
    """Return a file's fields with short digests, and without Redis's URL, which may hold a password."""
    fields = model.model_dump(mode="json", exclude={"redis"}, warnings=False) if model else {}
    if not isinstance(model, KeysFile):  # whose fields are the keys' ids
        for name in fields.keys() & {*TENANT_TOKENS.values(), *SHARED_TOKENS.values()}:
            fields[name] = [token | {"digest": token["digest"][:SHORT_DIGEST]} for token in fields[name]]
    return fields
