"""Read a YAML file into a validated model, and the field types that the config's files share."""

import difflib
import re
from collections.abc import Hashable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import ErrorDetails

from dandyroll_engine import ExplainedError

Model = TypeVar("Model", bound=BaseModel)

MAX_FILE_BYTES = 4 * 10**6
SHORT_DIGEST = len("sha256:") + 12

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_557_600}
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9}
_PASTED = {
    rb" *\t\s*[^#\s]": "it is indented with a tab; use spaces",
    rb"[^#'\"]*\xc2\xa0": "it has a no-break space; type a plain one",
    rb"```": "remove Markdown's ``` lines",
}
"""What pasting brings into a line, and how to mend it."""
DIGEST_PATTERN = "^sha256:[0-9a-f]{64}$"
_TOKEN_NAME = "^[A-Za-z0-9][A-Za-z0-9_.@-]{0,39}$"


class ConfigError(ExplainedError, ValueError):
    """One or more problems, each of which names its file and cause."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class _Loader(yaml.CSafeLoader):
    """Refuses a field that is set twice. PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


# Dates stay strings, since a model's name may look like one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse_yaml(content: bytes | str) -> Any:
    return yaml.load(content, _Loader)


def read_section(path: Path, model: type[Model]) -> Model:
    """Read one YAML file as `model`. Raises ConfigError."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than {MAX_FILE_BYTES // 10**6} MB")
    try:
        fields = parse_yaml(content)
    except (ValueError, KeyError):
        raise ConfigError(f"{path}: a value looks like a number or has a tag, but cannot be read; quote it") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}: {_syntax_problem(error, content)}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: not UTF-8 text") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{path}: expected lines of the form `field: value`")
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise ConfigError(*(f"{path}: {_describe(detail, model)}" for detail in error.errors())) from None


def _syntax_problem(error: yaml.MarkedYAMLError, content: bytes) -> str:
    """Name a syntax error's line and cause. PyYAML's own message quotes the line, which may hold a secret."""
    for number, line in enumerate(content.splitlines(), 1):
        for pattern, cause in _PASTED.items():
            if re.match(pattern, line):
                return f"line {number}: {cause}"
    return f"line {error.problem_mark.line + 1}: {error.problem}" if error.problem_mark else str(error.problem)


def _describe(detail: ErrorDetails, model: type[BaseModel]) -> str:
    """Word one of pydantic's errors as `field: cause`."""
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in detail["loc"]).lstrip(".")
    match detail["type"]:
        case "extra_forbidden":
            if str(detail["loc"][-1]).startswith("dr-"):
                return f"{where.rpartition('.')[0]}: expected a token's digest, not the token"
            schema = model.model_json_schema()
            known = {name for part in (schema, *schema["$defs"].values()) for name in part.get("properties", ())}
            close = difflib.get_close_matches(str(detail["loc"][-1]).lower(), known, n=1)
            cause = f"unknown field; did you mean {close[0]}?" if close else "unknown field"
        case "string_pattern_mismatch" | "string_type" if re.search(r"(^|\.)(key|previous_keys)\b", where):
            cause = "expected a key's id, such as acme-1 for keys/acme-1.key, not the key itself"
        case "tuple_type":
            cause = "expected a list, such as [a, b]"
        case _:
            cause = detail["msg"].removeprefix("Value error, ")
    return f"{where}: {cause}" if where else cause


class ConfigModel(BaseModel):
    """Base of the config's models. A misspelt field is an error, and no error quotes a value, which may be a secret."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)


def written_as(pattern: str) -> WithJsonSchema:
    """Tell the JSON Schema that a field which we parse ourselves is written as a string of this pattern."""
    return WithJsonSchema({"type": "string", "pattern": pattern})


def _quantity(value: object, units: dict[str, int], example: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", str(value).strip().lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise ValueError(f"expected a positive number and a unit ({', '.join(units)}), such as {example}")
    return float(match[1]) * units[match[2]]


def parse_duration(value: object) -> float:
    """Return the seconds in a duration such as `30d`."""
    return _quantity(value, _SECONDS, "30d")


def parse_time(value: object) -> datetime:
    """Read an ISO date or time, which is in UTC unless it has an offset."""
    try:
        time = datetime.fromisoformat(str(value).strip().upper())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError("expected an ISO date or time, such as 2027-01-31 or 2027-01-31T09:00Z") from None


def _digest(value: object) -> str:
    if not re.fullmatch(DIGEST_PATTERN, digest := str(value).strip().lower()):
        raise ValueError('expected "sha256:" and the 64 hex digits of the token\'s digest, not the token')
    return digest


def _token_name(name: str) -> str:
    if not re.fullmatch(_TOKEN_NAME, name):
        raise ValueError("a token's name is a letter or digit, then at most 39 of those, '_', '.', '@' or '-'")
    return name


def _none_if_all(value: object) -> object:
    if str(value).lower() == "all":
        return None
    if not (value and isinstance(value, list)):
        raise ValueError("expected all, or a list such as [acme, newsroom]")
    return value


TenantsOrAll = Annotated[
    tuple[str, ...] | None,
    BeforeValidator(_none_if_all),
    WithJsonSchema({"anyOf": [{"const": "all"}, {"type": "array", "items": {"type": "string"}, "minItems": 1}]}),
]
"""Names of tenants, or None where the file says `all`."""
Duration = Annotated[float, BeforeValidator(parse_duration), written_as(r"^\d+(\.\d+)? ?[smhdwySMHDWY]$")]
Size = Annotated[
    int,
    BeforeValidator(lambda value: int(_quantity(value, _BYTES, "16MB"))),
    written_as(r"^\d+(\.\d+)? ?[kmgKMG][bB]$"),
]
Time = Annotated[datetime, BeforeValidator(parse_time), written_as(r"^\d{4}-\d\d-\d\d")]
Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Token(ConfigModel):
    """A bearer token, of which only the digest is kept. One that is written as a bare digest has no name."""

    name: Annotated[str, AfterValidator(_token_name), written_as(_TOKEN_NAME)] = ""
    digest: Annotated[str, BeforeValidator(_digest), written_as(DIGEST_PATTERN)]

    @model_validator(mode="before")
    @classmethod
    def _read_bare_digest(cls, fields: Any) -> Any:
        return fields if isinstance(fields, dict) else {"digest": _digest(fields)}

    def is_called(self, name_or_digest: str) -> bool:
        """Return whether this is the token's name, or its digest as short as `token list` shows it or longer."""
        by_digest = len(name_or_digest) >= SHORT_DIGEST and self.digest.startswith(name_or_digest.lower())
        return by_digest or self.name == name_or_digest != ""
