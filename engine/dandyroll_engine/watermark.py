"""What a mark is, short of its secret. Light to import: no compiler, no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

SchemeName = Literal["gumbel", "dual_key_gumbel", "synthid", "greenlist"]
Dedup = Literal["none", "single_turn", "all"]

STOCK_SCHEMES = ("gumbel", "dual_key_gumbel")
"""The schemes that vLLM has without the plugin."""

# An id starts with a letter, so that a secret pasted in its place is refused, not logged.
KEY_ID_PATTERN = r"^[A-Za-z][A-Za-z0-9_.-]{0,47}$"
KeyId = Annotated[str, Field(pattern=KEY_ID_PATTERN)]

XARG = "dandyroll"
"""The entry of vLLM's `vllm_xargs` that carries a request's mark to the plugin."""

PARAMETERS: Mapping[SchemeName, tuple[str, ...]] = {
    "gumbel": (),
    "dual_key_gumbel": ("alpha",),
    "synthid": ("layers",),
    "greenlist": ("gamma", "delta", "hard"),
}


class Watermark(BaseModel):
    """A key's id, a scheme and its parameters: all that marking and detection must agree on."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)

    key: KeyId
    scheme: SchemeName = "dual_key_gumbel"
    context_width: int = Field(default=4, ge=1, le=16)
    dedup: Dedup = "single_turn"
    alpha: float = Field(default=0.1, ge=0, le=1, description="share of tokens drawn under the second key")
    layers: int = Field(default=30, ge=1, le=32, description="rounds of the tournament")
    gamma: float = Field(default=0.25, gt=0, lt=1, description="green share of the vocabulary")
    delta: float = Field(default=2.0, gt=0, le=20, description="bonus on a green logit")
    hard: bool = Field(default=False, description="draw green tokens only, where there is one")

    @model_validator(mode="after")
    def _parameters_belong_to_the_scheme(self) -> Self:
        for scheme, names in PARAMETERS.items():
            for name in names:
                if scheme != self.scheme and getattr(self, name) != Watermark.model_fields[name].default:
                    raise ValueError(f"{name} belongs to the scheme {scheme}, not to {self.scheme}")
        return self

    def __hash__(self) -> int:
        return hash((self.key, self.scheme))  # a request looks its mark up several times, and pydantic's own is slow

    @property
    def parameters(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in PARAMETERS[self.scheme]}

    @property
    def distorts(self) -> bool:
        """Whether the mark changes the distribution of the output, averaged over keys."""
        return self.scheme == "greenlist"

    def to_json(self) -> str:
        """Write every field that matters to this scheme, so that the meaning never rests on a default."""
        return self.model_dump_json(include={"key", "scheme", "context_width", "dedup", *self.parameters})

    @classmethod
    def from_xargs(cls, xargs: Mapping[str, Any] | None) -> Self | None:
        """Return the mark that a request asks for, if any. Raises ValueError on a bad one."""
        text = (xargs or {}).get(XARG)
        return None if text is None else cls.model_validate_json(text)
