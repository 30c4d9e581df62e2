"""`dandyroll.yaml`: where to listen, the backends, where the records go, and tokens that reach several tenants."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dandyroll_engine.watermark import STOCK_SCHEMES, Watermark
from dandyroll_policies.files import ConfigModel, Duration, Lowercase, Size, TenantsOrAll, Token
from dandyroll_policies.tenant import none_if_off

Claims = Mapping[str, Any]
Role = Literal["caller", "auditor"]
Grant = tuple[Role, tuple[str, ...] | None]
"""A role and its tenants, where None stands for all."""

_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "cookie")


class Address(NamedTuple):
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


def parse_address(value: object) -> Address:
    """Read `host:port`. A bare port is on loopback."""
    match = re.fullmatch(r"(?:\[?([\w.:-]*?)\]?:)?(\d{1,5})", str(value).strip())
    if not match or int(match[2]) > 65535:
        raise ValueError("expected host:port, such as 127.0.0.1:8080")
    return Address(match[1] or "127.0.0.1", int(match[2]))


def backend_url(url: str) -> str:
    """Check a backend's URL, and return it without the /v1 that people copy from a client's settings."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected http://host:port or https://host:port")
    if parts.username or parts.password or parts.query:
        raise ValueError("takes no credentials or query; name a key in api_key_file")
    return url.rstrip("/").removesuffix("/v1")


def _redis_url(url: str) -> str:
    if not re.match(r"(rediss?(\+cluster|\+sentinel)?|unix)://", url):
        raise ValueError("expected redis://, rediss://, unix://, redis+cluster:// or redis+sentinel://")
    return url


def _origin(text: str) -> str:
    match = re.fullmatch(r"(([a-z][a-z0-9+.-]*)://[\w.\[\]:-]+?)/?", text.strip().lower(), re.ASCII)
    if not match:
        raise ValueError(
            "expected scheme://host or scheme://host:port, with no path; list each origin, since * is not taken"
        )
    return match[1].removesuffix({"http": ":80", "https": ":443"}.get(match[2], ""))  # as a browser sends it


def secure_url(url: str) -> str:
    """Return the URL, or raise ValueError if others could read or change what is sent to it."""
    parts = urlsplit(url)
    on_loopback = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
    if not (on_loopback or (parts.scheme == "https" and parts.hostname)) or parts.username or parts.port == 0:
        raise ValueError("expected an https:// address with no credentials; http:// is for loopback only")
    return url


def _archive_url(url: str) -> str:
    if "://" in url:
        parts = urlsplit(url)
        if parts.scheme != "s3" or not parts.hostname:
            raise ValueError("expected a folder, or s3://bucket/prefix")
        if parts.username or parts.password:
            raise ValueError("takes no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return url


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("expected a header's name, such as x-team")
    if name.lower() in _CREDENTIAL_HEADERS:
        raise ValueError("that header carries credentials, which must reach no record")
    return name.lower()


ListenAddress = Annotated[Address, BeforeValidator(parse_address, json_schema_input_type=str | int)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
_StockMark = Annotated[
    Watermark | None, BeforeValidator(none_if_off, json_schema_input_type=Watermark | Literal["plugin", "off", False])
]


class SamplingDefaults(ConfigModel):
    """The model's own sampling settings, where the probe cannot learn them."""

    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    min_p: float | None = Field(default=None, ge=0, le=1)


class BackendSettings(ConfigModel):
    """One vLLM, or a router in front of several."""

    url: Annotated[str, AfterValidator(backend_url)]
    watermark: _StockMark = Field(description="plugin, off, or the mark that a stock engine was started with.")
    plugin: bool = Field(default=False, description="Set by `watermark: plugin`.")
    speculative: bool | None = Field(default=None, description="Whether a stock engine decodes speculatively.")
    engines: int | None = Field(default=None, ge=1, le=256, description="The most engines that the address may hide.")
    defaults: SamplingDefaults = SamplingDefaults()
    tokenizer: str | None = Field(default=None, description="A Hub name or a folder, for detection.")
    api_key_file: Path | None = Field(default=None, description="Holds vLLM's --api-key.")
    ca_file: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_plugin(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and isinstance(kind := fields.get("watermark"), str):
            if kind.lower() == "plugin":
                return fields | {"watermark": "off", "plugin": True}
            if kind.lower() != "off":
                raise ValueError("watermark must be plugin, off, or the mapping that vLLM was started with")
        return fields

    @model_validator(mode="after")
    def _stock_can_apply_it(self) -> Self:
        if self.watermark and (self.plugin or self.watermark.scheme not in STOCK_SCHEMES):
            raise ValueError(f"stock vLLM has only {' and '.join(STOCK_SCHEMES)}; use watermark: plugin")
        return self

    @property
    def name(self) -> str:
        return self.url.partition("://")[2]


class RequestLimits(ConfigModel):
    body: Size = 32 * 10**6
    choices: int = Field(default=128, ge=1, le=65_535)
    memory: Size = Field(default=512 * 10**6, description="What one tenant's open requests may hold in one worker.")


class Timeouts(ConfigModel):
    connect: Duration = 5
    idle: Duration = Field(default=600, description="The longest silence from a backend, as before a whole reply.")
    client: Duration = 30
    drain: Duration = 120

    @property
    def stall(self) -> float:
        """The longest that a client may take to send a request's head, or pause in a body or a whole reply."""
        return min(self.client, self.idle)


class SpoolSettings(ConfigModel):
    size: Size = Field(default=10**9, ge=10**5)
    confirm_after: Duration = Field(default=60, description="When a delivered record is looked for again in Redis.")
    when_full: Annotated[Literal["refuse", "serve"], Lowercase] = "refuse"


class SealSettings(ConfigModel):
    every: Duration = Field(default=60, le=240)


class ArchiveSettings(ConfigModel):
    url: Annotated[str, AfterValidator(_archive_url)] = Field(
        min_length=1, description="A folder, or s3://BUCKET/PATH."
    )
    after: Duration = 86_400


class SharedToken(Token):
    """A token that reaches several tenants."""

    tenants: TenantsOrAll


class TrustedProxy(SharedToken):
    """The token of a gateway in front of ours, which names the tenant, workload and end user in headers."""

    tenant_header: HeaderName = "x-dandyroll-tenant"
    workload_header: HeaderName = "x-dandyroll-workload"
    user_header: HeaderName = "x-dandyroll-user"

    @model_validator(mode="after")
    def _headers_differ(self) -> Self:
        if len({self.tenant_header, self.workload_header, self.user_header}) < 3:
            raise ValueError("tenant_header, workload_header and user_header must differ")
        return self


def claim_values(claims: Claims, name: str) -> list[Any]:
    """Return a claim as a list. A dot in `name` leads into a nested claim, or is part of a claim's own name."""
    if (value := claims.get(name)) is not None:
        if name in ("scope", "scp") and isinstance(value, str):
            return value.split()
        return value if isinstance(value, list) else [value]
    for dot in reversed([index for index, character in enumerate(name) if character == "."]):
        if isinstance(inner := claims.get(name[:dot]), Mapping) and (values := claim_values(inner, name[dot + 1 :])):
            return values
    return []


class Rule(ConfigModel):
    """Gives a role and tenants to the tokens whose claims match."""

    when: dict[str, str | bool | int] = Field(description="Each claim must be the value, or a list that holds it.")
    role: Annotated[Role, Lowercase]
    tenants: TenantsOrAll = ()
    tenant_claim: str | None = None

    @model_validator(mode="after")
    def _names_its_tenants(self) -> Self:
        if (self.tenants == ()) == (self.tenant_claim is None):
            raise ValueError("set either tenants or tenant_claim")
        if self.role == "caller" and (self.tenants is None or len(self.tenants) > 1):
            raise ValueError("a caller has one tenant")
        return self

    def tenants_of(self, claims: Claims, known: Collection[str]) -> Collection[str]:
        """Return the known tenants that this rule gives to a token: none, unless its claims match."""
        if not all(value in claim_values(claims, name) for name, value in self.when.items()):
            return ()
        if self.tenant_claim:
            return [name for name in claim_values(claims, self.tenant_claim) if isinstance(name, str) and name in known]
        return known if self.tenants is None else self.tenants


class Oidc(ConfigModel):
    """An issuer whose JWTs serve as tokens."""

    issuer: Annotated[str, AfterValidator(secure_url)]
    audience: str = Field(min_length=1)
    rules: tuple[Rule, ...] = Field(min_length=1)
    name_claim: str = "sub"
    refresh: Duration = Field(default=300, description="How often the issuer's keys are read again.")
    ca_file: Path | None = None

    def grant(self, claims: Claims, known: Collection[str], only: Role | None = None) -> Grant | None:
        """Grant the role of the first rule that gives a tenant. An auditor gets the tenants of every auditor's rule."""
        rules = [rule for rule in self.rules if only in (None, rule.role) and rule.tenants_of(claims, known)]
        if not rules:
            return None
        if rules[0].role == "caller":
            tenants = set(rules[0].tenants_of(claims, known))
            return ("caller", tuple(tenants)) if len(tenants) == 1 else None
        audited = {name for rule in rules if rule.role == "auditor" for name in rule.tenants_of(claims, known)}
        return "auditor", None if any(rule.tenants is None for rule in rules) else tuple(sorted(audited))

    def missing_claims(self, claims: Claims) -> list[str]:
        """Return the claims that a rule reads and `claims` lacks."""
        read = {name for rule in self.rules for name in (*rule.when, rule.tenant_claim) if name}
        return sorted(name for name in read if not claim_values(claims, name))


class ConsoleSettings(ConfigModel):
    url: Annotated[str, AfterValidator(lambda url: secure_url(url).rstrip("/"))] | None = Field(
        default=None, description="Where browsers reach the gateway."
    )
    client_id: str | None = Field(default=None, description="The console's id at the OIDC issuer.")
    client_secret_file: Path | None = None
    scopes: tuple[str, ...] = ("profile",)

    @model_validator(mode="after")
    def _can_be_returned_to(self) -> Self:
        if self.client_id and not self.url:
            raise ValueError("client_id needs url, to which the issuer sends people back")
        return self


def _console_or_off(value: object) -> object:
    return {"false": None, "off": None, "true": {}, "on": {}}.get(str(value).lower(), value or {})


def _archive_section(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class Settings(ConfigModel):
    """The file dandyroll.yaml."""

    listen: ListenAddress = Address("127.0.0.1", 8080)
    metrics_listen: ListenAddress | None = Field(default=None, description="For Prometheus. It names every tenant.")
    redis: Annotated[str, AfterValidator(_redis_url)] | None = Field(
        default=None, repr=False, description="Left out, an embedded server runs. DANDYROLL_REDIS overrides it."
    )
    state: Path = Field(default=Path("state"), description="A writable folder that outlives the process.")
    backends: tuple[BackendSettings, ...] = ()
    limits: RequestLimits = RequestLimits()
    timeouts: Timeouts = Timeouts()
    spool: SpoolSettings = SpoolSettings()
    seals: SealSettings = SealSettings()
    archive: Annotated[
        ArchiveSettings | None, BeforeValidator(_archive_section, json_schema_input_type=ArchiveSettings | str | None)
    ] = None
    cors_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] = ()
    auditors: tuple[SharedToken, ...] = Field(default=(), description="Tokens that read these tenants' records.")
    verdict_tokens: tuple[SharedToken, ...] = Field(default=(), description="Tokens that only ask for verdicts.")
    trusted_proxies: tuple[TrustedProxy, ...] = ()
    oidc: Oidc | None = None
    console: Annotated[
        ConsoleSettings | None,
        BeforeValidator(_console_or_off, json_schema_input_type=ConsoleSettings | Literal["on", "off"] | bool | None),
    ] = ConsoleSettings()
    pseudonym_secret_file: Path = Path("pseudonyms.secret")

    def has_backend_for(self, mark: Watermark) -> bool:
        """Return whether a backend is declared that can apply this mark."""
        return any(backend.plugin or backend.watermark == mark for backend in self.backends)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if len({backend.url for backend in self.backends}) < len(self.backends):
            raise ValueError("backends: a url is listed twice")
        if self.console and self.console.client_id and not self.oidc:
            raise ValueError("console.client_id: needs the section oidc")
        return self
