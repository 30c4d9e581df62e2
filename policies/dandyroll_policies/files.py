"""One YAML file into one validated section, or errors that name the file, the field and the cause."""

import difflib
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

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
