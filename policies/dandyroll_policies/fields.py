"""Field types that the config files share."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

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
