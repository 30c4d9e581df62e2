"""Read one YAML file into a validated section, with the field types that the config files share."""

import difflib
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_557_600}
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9}


class Section(BaseModel):
    """Frozen, and a misspelt field is an error. Errors never quote a value, which may be a secret."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)


def _quantity(value: object, units: dict[str, int], example: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", str(value).strip().lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise ValueError(f"expected a positive number and a unit ({', '.join(units)}), such as {example}")
    return float(match[1]) * units[match[2]]


def parse_duration(value: object) -> float:
    """Seconds."""
    return _quantity(value, _SECONDS, "30d")


def _digest(value: object) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest := str(value).strip().lower()):
        raise ValueError('expected "sha256:" and the 64 hex digits of the token\'s digest, not the token')
    return digest


def token_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,39}", name):
        raise ValueError("a token's name is a letter or digit, then at most 39 of those, '_', '.', '@' or '-'")
    return name


def _none_if_all(value: object) -> object:
    if str(value).lower() == "all":
        return None
    if not (value and isinstance(value, list)):
        raise ValueError("expected all, or a list such as [acme, newsroom]")
    return value


TenantsOrAll = Annotated[tuple[str, ...] | None, BeforeValidator(_none_if_all)]
"""None for all."""
Duration = Annotated[float, BeforeValidator(parse_duration)]
Size = Annotated[int, BeforeValidator(lambda value: int(_quantity(value, _BYTES, "16MB")))]

Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Token(Section):
    """A bearer token, known by its digest alone. Written as the digest, it has no name."""

    name: Annotated[str, AfterValidator(token_name)] = ""
    digest: Annotated[str, BeforeValidator(_digest)]

    @model_validator(mode="before")
    @classmethod
    def _read_bare_digest(cls, fields: Any) -> Any:
        return fields if isinstance(fields, dict) else {"digest": _digest(fields)}


Model = TypeVar("Model", bound=BaseModel)

MAX_FILE_BYTES = 4 * 10**6


class ConfigError(ValueError):
    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class _Loader(yaml.CSafeLoader):
    """PyYAML lets the last of two equal keys win, which would silently drop a setting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


# No field is a date, and a model's name may look like one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse_yaml(content: bytes | str) -> Any:
    return yaml.load(content, _Loader)


def read_section(path: Path, model: type[Model]) -> Model:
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
        # Not str(error), which quotes the line.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ConfigError(f"{path}: {line}{error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: not UTF-8 text") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{path}: expected lines of the form `field: value`")
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise ConfigError(*(f"{path}: {_describe(detail, model)}" for detail in error.errors())) from None


def _describe(detail: ErrorDetails, model: type[BaseModel]) -> str:
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in detail["loc"]).lstrip(".")
    match detail["type"]:
        case "extra_forbidden":
            if str(detail["loc"][-1]).startswith("dr-"):
                return f"{where.rpartition('.')[0]}: expected a token's digest, not the token"
            close = difflib.get_close_matches(str(detail["loc"][-1]).lower(), _field_names(model), n=1)
            cause = f"unknown field; did you mean {close[0]}?" if close else "unknown field"
        case "string_pattern_mismatch" | "string_type" if re.search(r"(^|\.)(key|previous_keys)\b", where):
            cause = "expected a key's id, such as acme-1 for keys/acme-1.key, not the key itself"
        case "tuple_type":
            cause = "expected a list, such as [a, b]"
        case _:
            cause = detail["msg"].removeprefix("Value error, ")
    return f"{where}: {cause}" if where else cause


def _field_names(model: type[BaseModel]) -> set[str]:
    schema = model.model_json_schema()
    return {name for part in (schema, *schema.get("$defs", {}).values()) for name in part.get("properties", ())}
