"""A tenant's file: who may call, within which limits, and how their output is marked."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from dandyroll_engine.sampling import NEAR_TIES_MARGIN
from dandyroll_engine.watermark import PARAMETERS, KeyId, Watermark
from dandyroll_policies.files import ConfigModel, Duration, Lowercase, Time, Token

Unmarkable = Literal["warn", "reject", "raise_temperature", "near_ties"]


def none_if_off(value: object) -> object:
    if value is False or (isinstance(value, str) and value.lower() == "off"):  # YAML reads a bare off as false
        return None
    if not isinstance(value, dict | Watermark):
        raise ValueError("expected off, or a mapping such as {key: acme-1, scheme: dual_key_gumbel}")
    return value


class Policy(ConfigModel):
    """What a tenant can set for all models, and override for one."""

    watermark: Annotated[
        Watermark | None, BeforeValidator(none_if_off, json_schema_input_type=Watermark | Literal["off", False])
    ]
    previous_keys: tuple[KeyId, ...] = Field(default=(), description="They serve where no backend has the current key.")
    unmarkable: Annotated[Unmarkable, Lowercase] = Field(default="warn", description="For greedy requests.")
    unmarkable_below: float = Field(default=0.1, gt=0, le=1, description="A lower temperature counts as greedy.")
    raised_temperature: float = Field(default=0.7, ge=0.3, le=2, description="What raise_temperature sets.")
    tie_margin: float = Field(default=NEAR_TIES_MARGIN, ge=0.2, le=3, description="For near_ties, in nats.")
    allow_opt_out: bool = Field(default=False, description='Whether a request may say "watermarking": false.')

    @cached_property
    def marks(self) -> tuple[Watermark, ...]:
        """The marks that satisfy this policy, best first. Earlier keys serve while stock engines are replaced."""
        mark = self.watermark
        return (mark, *(mark.model_copy(update={"key": key}) for key in self.previous_keys)) if mark else ()


class Limits(ConfigModel):
    requests_per_minute: int | None = Field(default=None, ge=1)
    tokens_per_minute: int | None = Field(default=None, ge=1)
    concurrent_requests: int | None = Field(default=None, ge=1)


class Tenant(Policy):
    """The file tenants/NAME.yaml."""

    api_keys: tuple[Token, ...] = Field(default=(), description="Tokens that may call models.")
    auditor_keys: tuple[Token, ...] = Field(default=(), description="Tokens that may read records and detect.")
    allowed_models: tuple[str, ...] | None = None
    models: dict[str, Policy] = Field(default_factory=dict, description="Overrides, which inherit what they leave out.")
    retention: Duration = Field(default=90 * 86_400, description="How long records are kept.")
    limits: Limits | None = None
    stream_interval: int = Field(default=1, ge=1, le=256, description="Tokens in a streamed chunk.")
    served_match: bool = Field(default=False, description="Keep keyed fingerprints of the output.")
    pseudonyms: bool = Field(default=False, description="Record a pseudonym of each request's end user.")
    metric_workloads: tuple[str, ...] = Field(default=(), description="Workload labels that may appear in metrics.")
    caller_detections_per_minute: int = Field(default=0, ge=0)
    public_detections_per_minute: int = Field(default=0, ge=0)
    retired: Time | None = Field(default=None, description="When its tokens ended. Its records and keys stay.")

    @model_validator(mode="before")
    @classmethod
    def _overrides_inherit(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(fields.get("models"), dict):
            return fields
        general = {name: fields[name] for name in Policy.model_fields if name in fields}
        return fields | {"models": {model: _inherit(general, own) for model, own in fields["models"].items()}}

    def allows(self, model: str) -> bool:
        return self.allowed_models is None or model in self.allowed_models

    def policy_for(self, model: str, aliases: Iterable[str] = ()) -> Policy:
        """Return a model's policy. An override that marks also covers the model's aliases; one that is off does not."""
        if model in self.models:
            return self.models[model]
        overrides = (self.models[name] for name in sorted(self.models.keys() & aliases))
        return next((policy for policy in overrides if policy.watermark), self)

    @property
    def policies(self) -> tuple[Policy, ...]:
        return (self, *self.models.values())

    @property
    def key_ids(self) -> set[str]:
        """The keys that any of its policies may mark with, previous ones included."""
        return {mark.key for policy in self.policies for mark in policy.marks}


def _inherit(general: dict[str, Any], own: Any) -> Any:
    """Fill in what a model's override leaves out. Another scheme's parameters are not inherited."""
    if not isinstance(own, dict):
        return own
    merged = general | own
    base, change = general.get("watermark"), own.get("watermark")
    if isinstance(base, dict) and isinstance(change, dict):
        if change.get("scheme", base.get("scheme")) != base.get("scheme"):
            base = {name: base[name] for name in base if all(name not in names for names in PARAMETERS.values())}
        merged["watermark"] = base | change
        if "key" in change:  # the earlier keys belong to the key that is not inherited
            merged["previous_keys"] = own.get("previous_keys", ())
    return merged
